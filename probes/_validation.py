"""Validates everything that a node sends, before anything else reads it.

Readings come every second, so their types carry the bounds, and msgspec alone checks them. Readings
that break a bound, and the rare other messages, are trimmed first: a working job must not lose its
node over a long name. What makes no sense raises Malformed. docs/limits.md gives the bounds.
"""

from __future__ import annotations

import ipaddress
import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from ._bounds import MAX_GPUS, MAX_ITEMS, MAX_NAME, MAX_NUMBER, MAX_RANKS, MAX_TEXT
from ._devices import GpuReading, Xid
from ._inspection import Inspection
from ._observations import NodeEvent, NodeFacts, Readings
from ._text import one_line, visible
from ._watched import FoundProcess, ProcessSnapshot

_T = TypeVar("_T")
MAX_EVENT_BYTES = 256 << 20
_XID_CODES = 1024
_MOST_EVENTS_OF_A_KIND = 100_000
_LONGEST_EVENT = 1 << 20
_READINGS_PER_SECOND = 4
_READINGS_AT_ONCE = 30
_DEEPEST = 16
_MOST_SECONDS = 1e9

_ITEMS = {
    **dict.fromkeys(("digests", "names", "problems", "members"), MAX_RANKS),
    "unknown": 64,
    "gpus": MAX_GPUS,
    "logs": 4096,
}
# These keep their control codes: they are matched or opened, and made safe where they are shown.
_VERBATIM = {
    **dict.fromkeys(("cwd", "python", "spool", "path", "files", "programs", "modules"), 4096),
    **dict.fromkeys(("tail", "message", "problem", "visible", "started_with"), MAX_TEXT),
    **dict.fromkeys(("CUDA_VISIBLE_DEVICES", "library_path"), MAX_TEXT),
    **dict.fromkeys(("wanted", "listed"), 16 << 20),
}
_HOSTNAME = re.compile(r"\w[\w.-]{0,252}")
_MATCHING = {"reach": ("problems", "calls"), "names": ("names", "peers")}


class Malformed(Exception):
    pass


def validated(message: object, shape: type[_T], asked: Mapping[str, Any] | None = None) -> _T:
    """If the message is an answer, `asked` has the fields of the question."""
    if shape is Readings:
        with suppress(ValueError):
            return msgspec.convert(message, shape)
    fields = _trimmed(message, "", 0)
    try:
        value: Any = msgspec.convert(fields, shape)
        if asked is not None:
            _check_answer(fields, asked)
        if isinstance(value, NodeFacts):
            value = _facts(value)
        elif isinstance(value, ProcessSnapshot):
            value = _snapshot(value)
        elif isinstance(value, Inspection):
            _check_inspection(value)
        elif getattr(value, "offset", 0) < 0:
            raise Malformed("an offset is negative")
    except ValueError as error:  # msgspec's own errors among them.
        raise Malformed(one_line(str(error))) from None
    checked: _T = value
    return checked


def _trimmed(value: Any, key: str, depth: int) -> Any:
    """Cuts long text and lists. NaN and numbers that are too large become None."""
    if isinstance(value, str):
        return value[: _VERBATIM[key]] if key in _VERBATIM else visible(value[:MAX_NAME])
    if isinstance(value, int | float):
        return value if -MAX_NUMBER < value < MAX_NUMBER else None
    if depth > _DEEPEST:
        raise Malformed("it is nested too deeply")
    most = _ITEMS.get(key, MAX_ITEMS)
    if isinstance(value, list):
        return [_trimmed(item, key, depth + 1) for item in value[:most]]
    if isinstance(value, dict):
        items = value.items() if len(value) <= most else list(value.items())[:most]
        return {visible(k[:MAX_NAME]): _trimmed(v, k, depth + 1) for k, v in items}
    return value


def _check_answer(fields: dict[str, Any], asked: Mapping[str, Any]) -> None:
    """Addresses and names go on to other nodes, where `ssh` and the launchers are given them."""
    kind = fields.get("type")
    if kind in _MATCHING and len(fields[_MATCHING[kind][0]]) != len(asked[_MATCHING[kind][1]]):
        raise Malformed("its answers don't match the questions")
    if kind == "names":
        for name, peer in zip(fields["names"], asked["peers"], strict=True):
            if name is not None and name not in peer["names"]:
                raise Malformed("it gave a name that it was not offered")
    elif kind == "route" and not fields.get("problem"):
        ipaddress.ip_address(fields.get("source") or "")
    elif kind == "listen" and not fields.get("problem") and not 0 < fields.get("port", 0) < 65536:
        raise Malformed("it named no port")


def _facts(facts: NodeFacts) -> NodeFacts:
    """Resets the fields that only our side may set."""
    for path in (facts.spool, facts.cwd, facts.python, *([facts.tool.path] if facts.tool else ())):
        if "\0" in path or path.startswith("-"):
            raise Malformed(f"{one_line(path, 60)!r} is not a path")
        path.encode("utf-8", "surrogateescape")
    for addresses in facts.interfaces.values():
        for address in addresses:
            ipaddress.ip_address(address)
    return replace(
        facts,
        interfaces={name: own for name, own in facts.interfaces.items() if own},
        hostname=facts.hostname if _HOSTNAME.fullmatch(facts.hostname) else "",
        master_interface=None,
        address=None,
        peer_name=None,
    )


def _check_inspection(found: Inspection) -> None:
    addresses = [address.ip for address in found.network.addresses] if found.network else []
    for address in (*addresses, *([found.own_address] if found.own_address else ())):
        ipaddress.ip_address(address)


def _snapshot(snapshot: ProcessSnapshot) -> ProcessSnapshot:
    """A process can set its own variables, so its rank and world size may be anything."""

    def is_possible(process: FoundProcess) -> bool:
        is_in_range = 0 <= (process.rank or 0) < MAX_RANKS and 0 <= process.world_size <= MAX_RANKS
        return is_in_range and (process.is_launcher or process.rank is not None)

    processes = {
        process.pid: replace(
            process,
            age=min(max(0, process.age), _MOST_SECONDS),
            reading=replace(process.reading, rank=process.pid),
        )
        for process in filter(is_possible, snapshot.processes)
    }
    gpus = _gpus(snapshot.gpus, processes)
    return replace(snapshot, processes=tuple(processes.values()), gpus=gpus)


def _gpus(gpus: tuple[GpuReading, ...], own: Collection[int]) -> tuple[GpuReading, ...]:
    distinct = {gpu.index: gpu for gpu in gpus[:MAX_GPUS] if 0 <= gpu.index < MAX_GPUS}
    return tuple(
        replace(
            gpu,
            ranks=gpu.ranks and tuple(rank for rank in gpu.ranks if rank in own),
            processes=tuple(
                process
                if process.rank is None or process.rank in own
                else replace(process, rank=None)
                for process in gpu.processes
            ),
        )
        for gpu in distinct.values()
    )


class Gate:
    """Decodes one node's events, and limits how many events and readings it may send."""

    def __init__(self) -> None:
        self._events: Counter[type] = Counter()
        self._next_readings = float("-inf")

    def event(self, line: bytes) -> NodeEvent | None:
        """None for one that is damaged or over the limit. A replay drops the same ones."""
        if len(line) > _LONGEST_EVENT:
            return None
        try:
            event: NodeEvent = msgspec.convert(_trimmed(json.loads(line), "", 0), NodeEvent)
        except (ValueError, RecursionError, Malformed):
            return None
        self._events[type(event)] += 1
        is_possible = 0 <= (getattr(event, "rank", None) or 0) < MAX_RANKS
        if isinstance(event, Xid):
            is_possible = 0 <= event.gpu < MAX_GPUS and 0 <= event.code < _XID_CODES
        is_flood = self._events[type(event)] > _MOST_EVENTS_OF_A_KIND
        return event if is_possible and not is_flood else None

    def has_room_for_readings(self, now: float) -> bool:
        earliest = now - _READINGS_AT_ONCE / _READINGS_PER_SECOND
        due = max(self._next_readings, earliest) + 1 / _READINGS_PER_SECOND
        if due <= now:
            self._next_readings = due
        return due <= now


def own_readings(readings: Readings, own: Collection[int]) -> Readings:
    """Drops whatever the readings say about other nodes' ranks."""
    ranks = {reading.rank: reading for reading in readings.ranks if reading.rank in own}
    arrivals = (
        a if a.known_rank in own else replace(a, known_rank=None) for a in readings.arrivals
    )
    return replace(
        readings,
        ranks=tuple(ranks.values()),
        gpus=_gpus(readings.gpus, own),
        arrivals=tuple(a for a in arrivals if (a.world_size or 0) <= MAX_RANKS),
    )
