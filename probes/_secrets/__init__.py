"""The forms that a secret takes in a log."""
