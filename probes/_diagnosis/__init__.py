"""Observations in, findings out. No I/O and no clock."""
