"""How an attempt is to be stopped, where the user has said more than that it is."""

from __future__ import annotations

from contextlib import suppress

import msgspec

from .folder import AttemptFolder, RunFolder, write_whole


class StopOrder(msgspec.Struct, frozen=True):
    is_interrupt: bool = False  # As by Ctrl-C, so that a script's KeyboardInterrupt handler runs.
    signal: str | None = None
    grace: float | None = None


def place(run: RunFolder, order: StopOrder) -> None:
    """Before the stop itself is requested, which works even if a full disk refuses this."""
    with suppress(OSError, ValueError):
        *earlier, last = run.attempts()
        # A retry may be waiting for the attempt before it to stop.
        for attempt in (*(a for a in earlier if a.unsettled_hosts()), last):
            write_whole(attempt.path / "stop.json", msgspec.json.encode(order), durable=False)


def read(attempt: AttemptFolder) -> StopOrder:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((attempt.path / "stop.json").read_bytes(), type=StopOrder)
    return StopOrder()


def for_node(order: StopOrder, reason: str, has_lost_rank: bool = False) -> dict[str, object]:
    return {
        "reason": "interrupt" if order.is_interrupt and reason == "request" else reason,
        "signal": order.signal,
        "grace": order.grace,
        "has_lost_rank": has_lost_rank,
    }
