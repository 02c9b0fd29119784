"""Turns runs into text, without Textual."""
