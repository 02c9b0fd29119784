"""Training scripts for `ranktop demo`."""
