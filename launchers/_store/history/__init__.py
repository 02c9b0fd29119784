"""What the state keeps of the past, beside the latest records."""
