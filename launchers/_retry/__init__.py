"""Decides on the next attempt, and what it changes."""
