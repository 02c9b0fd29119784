"""Gets nodes from a scheduler."""
