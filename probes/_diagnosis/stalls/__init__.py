"""Finds which ranks wait, and for whom."""
