"""Turns options and ranktop.toml into a job."""
