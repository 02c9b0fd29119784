"""Observes jobs and explains their faults. Its modules are private."""
