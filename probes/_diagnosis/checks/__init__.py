"""The checks before a launch: what the nodes report goes in, a table and findings come out."""
