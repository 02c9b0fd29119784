"""Searches for the settings under which the nodes can communicate."""
