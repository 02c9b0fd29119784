"""Host lists, as `-H` takes them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice, product
from math import ceil
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ...probes._text import one_line
from .._errors import UserError

LOCAL = "localhost"
MAX_HOSTS = 65536
_LONGEST_NAME = 512  # With its user and its port.
_NAME = re.compile(r"(?:(?P<user>[\w.@\\$][\w.@\\$-]*)@)?(?P<name>\w[\w.%+-]*|[0-9A-Fa-f:.]+)")
_WITH_NUMBER = re.compile(r"(?P<name>\[.*\]|[^:]*):(?P<number>[0-9]{1,9})")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


class Host(Struct, frozen=True, omit_defaults=True):
    """A node is known by the name that reached it. Hostnames are shared by containers."""

    name: str
    slots: int | None = None
    address: str | None = None  # Where SSH goes, if not to the name.
    # Each stands in for the job's own on this node.
    gpus: tuple[int, ...] | None = None
    python: str | None = None
    cwd: str | None = None
    setup: str | None = None
    exec_prefix: str | None = None


class Address(NamedTuple):
    user: str | None
    name: str
    port: int | None


def parse_address(text: str) -> Address:
    """me@box:2222, [fd00::1]:2222 or fd00::1."""
    if len(text) > _LONGEST_NAME:
        raise _too_long(text)
    user, _, place = text.strip().removeprefix("ssh://").rpartition("@")
    match = _WITH_NUMBER.fullmatch(place)
    name = re.sub(r"^\[(.*)\]$", r"\1", match["name"] if match else place)
    port = int(match["number"]) if match else None
    if not _NAME.fullmatch(f"{user}@{name}" if user else name) or (port or 1) > 65535:
        raise UserError(f"{text!r} is not a host name. Write hosts as: gpu[1-2],me@box")
    return Address(user or None, name, port)


def _too_long(text: str) -> UserError:
    return UserError(
        f"{one_line(text, 40)!r} is not a host name: it is over {_LONGEST_NAME} characters"
    )


def parse_hosts(text: str) -> tuple[Host, ...]:
    """Expands `gpu[01-04,07],me@box`."""
    items = re.findall(r"(?:\[[^\[\]]*\]|[^,\s])+", text)
    names = list(islice((name for item in items for name in _expand(item)), MAX_HOSTS + 1))
    if not names:
        raise UserError("the host list is empty. Write it as: -H gpu[1-2],me@box")
    if len(names) > MAX_HOSTS:
        raise UserError(f"the host list has more than {MAX_HOSTS:,} hosts")
    hosts: dict[str, Host] = {}
    for host in map(_host, names):
        if host.name in hosts:
            raise UserError(f"{host.name} is listed twice. For several ranks on a host, use -n")
        hosts[host.name] = host
    return tuple(hosts.values())


def is_port(number: int) -> bool:
    """After a colon, mpirun's users write slots and ssh's a port. Their ranges barely meet."""
    return number == 22 or number > 128


def _host(text: str) -> Host:
    number = parse_address(text).port
    if number == 0:
        raise UserError(f"{text}: 0 is neither a number of ranks nor a port")
    if number is None or is_port(number):
        return Host(text)
    return Host(text.rpartition(":")[0], number)


def _expand(item: str) -> Iterator[str]:
    parts = re.split(r"\[([^\[\]:]*)\]", item)  # With a colon, it is an IPv6 address.
    choices, count, length = [], 1, 0
    for position, part in enumerate(parts):
        choices.append(_numbers(part, item) if position % 2 else [part])
        count, length = count * len(choices[-1]), length + len(choices[-1][0])
        if count > MAX_HOSTS:
            raise UserError(f"{one_line(item)} is more than {MAX_HOSTS:,} hosts")
        if length > _LONGEST_NAME:
            raise _too_long(item)
    return map("".join, product(*choices))


def _numbers(ranges: str, item: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        match = _RANGE.fullmatch(part.strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise UserError(f"{item}: [{ranges}] is not a range. Write it as: [01-04,07]")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        if len(numbers) + len(span) > MAX_HOSTS:
            raise UserError(f"{item} is more than {MAX_HOSTS:,} hosts")
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


def share_out(hosts: tuple[Host, ...], total: int | None) -> tuple[Host, ...]:
    """A total, as in `mpirun -np 6`, fills the hosts' slots in order, or is spread evenly."""
    if not total:
        return hosts
    filled = []
    fits = sum(host.slots or 0 for host in hosts) >= total
    for position, host in enumerate(hosts):
        share = min(total, host.slots or 0) if fits else ceil(total / (len(hosts) - position))
        total -= share
        if share:
            filled.append(replace(host, slots=share))
    return tuple(filled)
