"""Finds and reads the jobs that ranktop did not start."""
