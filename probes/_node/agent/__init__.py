"""Starts the ranks, keeps their output and stops them."""
