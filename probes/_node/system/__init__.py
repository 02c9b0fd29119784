"""Reads the machine: its processes, GPUs, network and limits."""
