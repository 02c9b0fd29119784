"""The hook: the code that runs inside a rank."""
