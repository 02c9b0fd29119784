"""Keeps earlier checkpoints from the command-line clients of object stores."""
