"""How any terminal asks a run's supervisor for the canary, and calls it off."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from .._errors import UserError
from .folder import AttemptFolder, write_json
from .state import AttemptState


class Order(Struct, frozen=True):
    id: str
    limit: float | None = None  # Seconds that a trial may stand still, once torch is loaded.
    rounds: int | None = None


def _path(attempt: AttemptFolder) -> Path:
    return attempt.path / "canary.json"


def _receipt(attempt: AttemptFolder) -> Path:
    return attempt.path / "canary.done"


def _tuning(name: str, least: int, most: int) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and least <= int(text) <= most):
        raise UserError(f"{name}={text} is not a whole number from {least} to {most}")
    return int(text) if text else None


def new_order() -> Order:
    limit = _tuning("RANKTOP_CANARY_LIMIT", 1, 3600)
    return Order(os.urandom(4).hex(), limit, _tuning("RANKTOP_CANARY_ROUNDS", 2, 10))


def place(attempt: AttemptFolder, order: Order | None = None) -> Order:
    """Stops the attempt if it still runs. An order that is under way is joined."""
    if under_way := pending(attempt):
        return under_way
    order = order or new_order()
    # First, or the supervisor would give the allocation back when the attempt has stopped.
    write_json(_path(attempt), msgspec.to_builtins(order), durable=False)
    if not AttemptState.load(attempt).end:
        attempt.request_stop()
    return order


def pending(attempt: AttemptFolder) -> Order | None:
    with suppress(OSError, ValueError, msgspec.ValidationError):
        return msgspec.convert(json.loads(_path(attempt).read_bytes()), Order)
    return None


def cancel(attempt: AttemptFolder) -> None:
    _path(attempt).unlink(missing_ok=True)
    _receipt(attempt).unlink(missing_ok=True)


def fulfil(attempt: AttemptFolder, order: Order) -> None:
    with suppress(FileNotFoundError):  # It was called off just now.
        if pending(attempt) == order:
            os.utime(_path(attempt))
            _path(attempt).replace(_receipt(attempt))


def fulfilled_at(attempt: AttemptFolder) -> float | None:
    """A retry is likely after it, unless the run has been stopped since."""
    with suppress(OSError):
        return _receipt(attempt).stat().st_mtime
    return None


def is_busy(state: AttemptState) -> bool:
    """Whether a canary is asked for, or may still have ranks on the nodes."""
    whole = state.canary
    return bool(whole and whole.state == "running") or bool(pending(state.folder))
