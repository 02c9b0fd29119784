"""Host lists, as `-H` takes them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice, product
from math import prod

from msgspec import Struct

from ._errors import UserError

LOCAL = "localhost"
MAX_HOSTS = 65536
_NAME = re.compile(r"(?:(?P<user>[\w.@\\$][\w.@\\$-]*)@)?(?P<name>\w[\w.%+-]*|[0-9A-Fa-f:.]+)")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


class Host(Struct, frozen=True, omit_defaults=True):
    """A node is known by the name that reached it. Hostnames are shared by containers."""

    name: str
    slots: int | None = None

    @property
    def login(self) -> tuple[str | None, str]:
        user, _, name = self.name.rpartition("@")
        return user or None, name


def parse_hosts(text: str) -> tuple[Host, ...]:
    """Expands `gpu[01-04,07],me@box`."""
    items = [item for item in re.split(r"[,\s]+(?![^\[\]]*\])", text.strip()) if item]
    names = list(islice((name for item in items for name in _expand(item)), MAX_HOSTS + 1))
    if not names:
        raise UserError("the host list is empty. Write it as: -H gpu[1-2],me@box")
    if len(names) > MAX_HOSTS:
        raise UserError(f"the host list has more than {MAX_HOSTS:,} hosts")
    seen: set[str] = set()
    for name in names:
        if not _NAME.fullmatch(name):
            raise UserError(f"{name!r} is not a host name. Write hosts as: gpu[1-2],me@box")
        if name in seen:
            raise UserError(f"{name} is listed twice. For several ranks on a host, use -n")
        seen.add(name)
    return tuple(Host(name) for name in names)


def _expand(item: str) -> Iterator[str]:
    parts = re.split(r"\[([^\[\]]*)\]", item)
    choices = [_numbers(part, item) if i % 2 else [part] for i, part in enumerate(parts)]
    if prod(map(len, choices)) > MAX_HOSTS:
        raise UserError(f"{item} is more than {MAX_HOSTS:,} hosts")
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
