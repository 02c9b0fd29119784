"""Shows runs and asks the user. Its modules are private."""
