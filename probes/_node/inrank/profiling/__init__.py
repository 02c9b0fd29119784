"""What the hook does only while a profile is taken."""
