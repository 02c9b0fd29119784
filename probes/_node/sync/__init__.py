"""Receives the files of `--sync`."""
