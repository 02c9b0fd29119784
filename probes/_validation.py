"""Validates everything that a node sends, before anything else reads it.

The message types carry the bounds (see _bounds.py), and msgspec checks them as it decodes. A
message that breaks a bound is trimmed to its type and decoded again, because a working job must not
lose its node over a long name. What makes no sense raises Malformed.
"""

from __future__ import annotations

import ipaddress
import json
import re
from collections import Counter
from collections.abc import Mapping
from functools import cache, reduce
from itertools import islice
from typing import Any, TypeVar, get_args

import msgspec
from msgspec import inspect
from msgspec.structs import replace

from ._bounds import MAX_GPUS, MAX_NUMBER, MAX_RANKS
from ._devices import GpuProcess
from ._inspection import Inspection
from ._observations import NodeEvent, NodeFacts, Readings
from ._text import one_line, visible

_T = TypeVar("_T")
MAX_EVENT_BYTES = 256 << 20
_MOST_EVENTS_OF_A_KIND = 100_000
_LONGEST_EVENT = 1 << 20
_READINGS_PER_SECOND = 4
_READINGS_AT_ONCE = 30
_HOSTNAME = re.compile(r"\w[\w.-]{0,252}")
_EVENT_TYPES = {kind.__struct_config__.tag for kind in get_args(NodeEvent)}
_type_info = cache(inspect.type_info)


class Malformed(Exception):
    pass


def validated(message: Any, shape: type[_T], asked: Mapping[str, Any] | None = None) -> _T:
    """If the message is an answer, `asked` has the fields of the question."""
    try:
        value = _decoded(message, shape)
        if asked is not None:
            _check_answer(message.get("type"), value, asked)
        if isinstance(value, NodeFacts):
            value = _facts(value)
        elif isinstance(value, Inspection):
            _check_inspection(value)
    except ValueError as error:  # msgspec's own errors among them.
        raise Malformed(one_line(str(error))) from None
    checked: _T = value
    return checked


def _decoded(message: object, shape: Any) -> Any:
    try:
        return msgspec.convert(message, shape)
    except ValueError:
        return msgspec.convert(_trimmed(message, _type_info(shape)), shape)


def _trimmed(value: Any, shape: inspect.Type) -> Any:
    """Cuts long text and lists. NaN and numbers that are too large become None."""
    match value, shape:
        case int() | float(), _:
            return value if -MAX_NUMBER <= value <= MAX_NUMBER else None
        case _, inspect.UnionType(types):
            return reduce(_trimmed, types, value)  # At most one of the types fits the value.
        case str(), inspect.StrType(max_length=most, pattern=must_be_printable):
            return visible(value[:most]) if must_be_printable else value[:most]
        case list(), inspect.CollectionType(item, max_length=most):
            return [_trimmed(each, item) for each in value[:most]]
        case list(), inspect.StructType(fields=fields, array_like=True):
            return [_trimmed(each, f.type) for each, f in zip(value, fields, strict=False)]
        case dict(), inspect.DictType(key, item, max_length=most):
            return {_trimmed(k, key): _trimmed(value[k], item) for k in islice(value, most)}
        case dict(), inspect.StructType(fields=fields, tag=tag) if tag in (None, value.get("type")):
            known = {f.encode_name: f.type for f in fields if f.encode_name in value}
            return {"type": tag} | {name: _trimmed(value[name], known[name]) for name in known}
    return value


def _check_answer(kind: str, answer: Any, asked: Mapping[str, Any]) -> None:
    """Addresses and names go on to other nodes, where `ssh` and the launchers are given them."""
    if kind == "reach" and len(answer.problems) != len(asked["calls"]):
        raise Malformed("its answers don't match the questions")
    if kind == "names":
        for name, peer in zip(answer.names, asked["peers"], strict=True):
            if name is not None and name not in peer["names"]:
                raise Malformed("it gave a name that it was not offered")
    elif kind == "route" and not answer.problem:
        ipaddress.ip_address(answer.source or "")
    elif kind == "listen" and not answer.problem and not 0 < answer.port < 65536:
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
            message = json.loads(line)
            if message["type"] not in _EVENT_TYPES:  # Such as those between agent and keepers.
                return None
            event: NodeEvent = _decoded(message, NodeEvent)
        except (ValueError, RecursionError, LookupError, TypeError):
            return None
        self._events[type(event)] += 1
        return event if self._events[type(event)] <= _MOST_EVENTS_OF_A_KIND else None

    def has_room_for_readings(self, now: float) -> bool:
        earliest = now - _READINGS_AT_ONCE / _READINGS_PER_SECOND
        due = max(self._next_readings, earliest) + 1 / _READINGS_PER_SECOND
        if due <= now:
            self._next_readings = due
        return due <= now


def own_readings(readings: Readings, own: Mapping[int, int]) -> Readings:
    """Drops whatever the readings say about other ranks. `own` gives each rank by its number there.

    That number is the rank itself in a run, and the process's pid under `watch`.
    """

    def rank_of(number: int | None) -> int | None:
        return None if number is None else own.get(number)

    def with_rank(process: GpuProcess) -> GpuProcess:
        rank = rank_of(process.rank)
        return replace(process, rank=rank, is_ours=process.is_ours or rank is not None)

    ranks = {r.rank: replace(r, rank=own[r.rank]) for r in readings.ranks if r.rank in own}
    gpus = {
        gpu.index: replace(
            gpu,
            ranks=gpu.ranks and tuple(sorted(own[number] for number in gpu.ranks if number in own)),
            processes=tuple(map(with_rank, gpu.processes)),
        )
        for gpu in readings.gpus
        if 0 <= gpu.index < MAX_GPUS
    }
    arrivals = (replace(a, known_rank=rank_of(a.known_rank)) for a in readings.arrivals)
    return replace(
        readings,
        ranks=tuple(ranks.values()),
        gpus=tuple(gpus.values()),
        pauses=tuple(replace(pause, rank=rank_of(pause.rank)) for pause in readings.pauses),
        arrivals=tuple(a for a in arrivals if (a.world_size or 0) <= MAX_RANKS),
    )
