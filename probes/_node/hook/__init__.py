"""The folder that goes first on a rank's PYTHONPATH."""
