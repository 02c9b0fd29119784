"""Reads logs for the screen."""
