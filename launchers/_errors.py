"""The errors that reach the user as a message."""

from __future__ import annotations


class UserError(Exception):
    """Says what failed, on which host, and what to try."""


class NodeError(UserError):
    def __init__(self, host: str, problem: str, kind: str = "unknown") -> None:
        super().__init__(f"{host}: {problem}")
        self.host = host
        self.problem = problem
        self.kind = kind  # Of the finding that reports it.


class ContactLost(Exception):
    """The job may well be running, but no supervisor will stay up to tell."""
