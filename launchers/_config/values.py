"""Reads the values of options."""

from __future__ import annotations

import argparse
import shlex
from functools import partial
from typing import Any

from .._errors import UserError


def _whole(text: str, least: int, most: int) -> int:
    if len(text) > 99 or not text.strip().isdecimal() or not least <= int(text) <= most:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
    return int(text)


ranks = partial(_whole, least=1, most=1024)
tries = partial(_whole, least=0, most=1000)
amount = partial(_whole, least=0, most=10**12)
up_to_65535 = partial(_whole, least=1, most=65535)


def signal(text: str) -> str:
    from signal import Signals

    word = text.upper().removeprefix("SIG")
    try:
        return (Signals(int(word)) if word.isdecimal() else Signals[f"SIG{word}"]).name
    except (KeyError, ValueError):
        problem = f"{text!r} is not a signal. Write it as USR1 or TERM"
        raise argparse.ArgumentTypeError(problem) from None


def metric(text: str) -> str:
    from .._spec.metric import problem_with

    if problem := problem_with(text):
        raise argparse.ArgumentTypeError(problem)
    return text


def size(text: str) -> str:
    from .._spec.sizes import in_bytes

    if (in_bytes(text) or 0) < 1 << 20:
        problem = f"{text!r} is not a size of at least 1M. Write it as 500M or 1.5G"
        raise argparse.ArgumentTypeError(problem)
    return "".join(text.split())


def words(text: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {str(error).lower()}") from None


def _amount(text: str, unit: str) -> float:
    try:
        if 0 <= float(text) <= 1e9:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of {unit}")


seconds = partial(_amount, unit="seconds")
days = partial(_amount, unit="days")


def profile_seconds(text: str) -> float:
    if not 1 <= seconds(text) <= 3600:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 1 to 3600")
    return float(text)


def stop_settings(name: object, grace: object) -> dict[str, Any]:
    """A stop's signal and time, from a form or the API. None is the default."""
    try:
        return {
            "signal": None if name is None else signal(str(getattr(name, "name", name))),
            "grace": None if grace is None else seconds(str(grace)),
        }
    except argparse.ArgumentTypeError as error:
        raise UserError(str(error)) from None


def listed(text: str, most: int = 1 << 18) -> list[int]:
    """As in 0,2-3."""
    chosen: list[int] = []
    for part in text.split(","):
        first, dash, last = part.partition("-")
        start = _whole(first, 0, most)
        chosen += range(start, _whole(last if dash else first, start, most) + 1)
    return chosen


def gpus(text: str) -> tuple[int, ...]:
    chosen = listed(text, 1023)
    if len(set(chosen)) < len(chosen):
        raise argparse.ArgumentTypeError(f"{text!r} names a GPU twice")
    return tuple(chosen)


def gpus_on(text: str) -> tuple[str, tuple[int, ...]]:
    host, _, listed = text.rpartition("=")
    if not host:
        raise argparse.ArgumentTypeError(f"{text!r}: write HOST=LIST, as in gpu1=0,2-3")
    return host, gpus(listed)
