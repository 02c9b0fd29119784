"""Finds that NCCL uses sockets beside a faster network, and why."""
