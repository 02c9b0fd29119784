"""Takes a profile of a live job, and merges its traces."""
