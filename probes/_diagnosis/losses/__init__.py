"""Reads losses from logs, and finds the first that is not finite."""
