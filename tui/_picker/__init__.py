"""The picker: choose hosts, GPUs and a script, then launch."""
