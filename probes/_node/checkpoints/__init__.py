"""Keeps a later attempt from destroying an earlier one's checkpoints unread."""
