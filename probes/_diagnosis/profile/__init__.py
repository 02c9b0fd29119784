"""Turns what the ranks measured in a profile into groups of ranks, and losses."""
