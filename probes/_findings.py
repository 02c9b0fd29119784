"""Findings and fixes, in the shape that `--json` prints."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from ._kinds import kind_of

Severity = Literal["error", "warning", "info"]
Confidence = Literal["certain", "likely", "possible"]
Variables = Mapping[str, str | None]  # None unsets.


class Evidence(Struct, frozen=True, omit_defaults=True):
    source: str
    rank: int | None
    host: str | None
    text: str
    file: str | None = None  # Of a saved log, as is the line's number.
    line: int | None = None


class Fix(Struct, frozen=True, omit_defaults=True):
    id: str
    title: str
    class_: Literal["fix", "workaround", "diagnostic", "manual"] = field(name="class")
    cost: str
    applicable: bool
    env: Mapping[str, Variables] | None = None
    rank_env: Mapping[str, Variables] | None = None
    launcher: str | None = None
    nproc_per_node: int | None = None
    instructions: str | None = None
    without_hosts: tuple[str, ...] | None = None
    proven: bool = False  # The canary passed with it on these nodes, and failed without.


class AllocationEnd(Struct, frozen=True):
    state: str
    reason: str
    hosts: tuple[str, ...] = ()  # Those that failed, if the scheduler names them.

    def __str__(self) -> str:
        return self.reason


class Finding(Struct, frozen=True, kw_only=True):
    id: str
    kind: str
    severity: Severity = "error"
    status: Literal["open", "resolved"] = "open"
    confidence: Confidence = "certain"
    ranks: tuple[int, ...] = ()
    affected_ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    caused_by: str | None = None
    summary: str
    evidence: tuple[Evidence, ...] = ()
    fixes: tuple[Fix, ...] = ()
    # For decisions, which never read the summary: it may quote anything.
    exception: str | None = None  # The name of its class.
    errno: int | None = None
    scheduler_state: str | None = None  # In which the allocation ended, such as PREEMPTED.
    signal: str | None = None  # The name of the one that ended the process, such as SIGTERM.
    library: str | None = None  # "nccl" or "gloo", for a wrong interface.
    time_lost: float | None = None  # The share of its time that a slow job loses to it.
    check: str | None = None  # The name of the check that reported it before the launch.
    detector: str | None = None  # Its name, such as "stalls" or "gpus", or else "log".

    @property
    def is_hang(self) -> bool:
        """Whether the job was seen to hang. A log or a check can only report the same kind."""
        return self.detector == "stalls" and kind_of(self.kind).is_hang

    def to_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(self)
        return fields


def distinct_fixes(*fixes: Fix) -> tuple[Fix, ...]:
    return tuple({fix.id: fix for fix in fixes}.values())


def manual_fix(id: str, title: str, instructions: str) -> Fix:
    return Fix(id, title, "manual", "none", False, instructions=instructions)
