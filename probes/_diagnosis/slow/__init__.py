"""Says why a job that makes progress is slow."""
