"""Follows jobs that ranktop did not start."""
