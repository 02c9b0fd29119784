"""Turns a profile into text."""
