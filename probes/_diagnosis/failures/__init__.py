"""Finds the rank that failed first, and why."""
