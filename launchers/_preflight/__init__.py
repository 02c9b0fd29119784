"""Asks the nodes about themselves before a launch."""
