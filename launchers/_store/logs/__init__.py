"""Logs whose middle has been trimmed away."""
