"""Finds faults in the ranks' choice of GPUs, and in the GPUs themselves."""
