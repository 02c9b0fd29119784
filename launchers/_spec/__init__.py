"""What the user asks for: the job, its hosts and its plan."""
