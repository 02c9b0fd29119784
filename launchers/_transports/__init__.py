"""Byte pipes to a shell on a node."""
