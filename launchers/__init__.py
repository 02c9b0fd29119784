"""Starts, stops and keeps runs. Its modules are private."""
