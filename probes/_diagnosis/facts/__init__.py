"""What is known of an attempt. Every detector reads it."""
