"""The run folder, and the supervisor that writes it."""
