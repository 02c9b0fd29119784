"""Answers what is asked of a node before a launch."""
