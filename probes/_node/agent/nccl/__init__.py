"""What the agent gets from NCCL itself."""
