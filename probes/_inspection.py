"""What a node reports to the checks, as checked types."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct

from ._bounds import MAX_ITEMS, ByName, Float, Int, Items, Name


class Packages(Struct, frozen=True):
    torch: Name | None = None
    cuda: Name | None = None  # That torch was built with.
    is_rocm: bool = False
    nccl: Name | None = None  # Of the wheel beside torch.


class Driver(Struct, frozen=True):
    version: Name
    cuda: Int | None = None  # The newest major version that it runs.


class Script(Struct, frozen=True):
    digest: Name
    # Features that it and its own modules mention.
    signs: Annotated[frozenset[Name], Meta(max_length=MAX_ITEMS)] = frozenset()
    backend: Name | None = None  # Of an init_process_group call that is certain to run.
    line: Int | None = None
    torch_line: Int | None = None  # Of an import of torch that is certain to run.


class Leftover(Struct, frozen=True):
    pid: Int
    born: Float
    command: Name
    is_certain: bool = True  # False if it may have been started by hand, with no launcher.


class Space(Struct, frozen=True):
    free: Int
    total: Int
    has_inodes: bool = True
    is_writable: bool = True


class Limits(Struct, frozen=True):
    """None is unlimited."""

    locked: Int | None
    files: Int | None


class Logout(Struct, frozen=True):
    kills: bool
    file: Name


class Address(Struct, frozen=True):
    interface: Name
    ip: Name
    is_running: bool = True


class Network(Struct, frozen=True):
    addresses: Items[Address]  # In getifaddrs order.
    env: ByName[Name] = {}
    conf: ByName[Name] = {}  # From NCCL's settings files.
    in_container: bool = False


class Inspection(Struct, frozen=True):
    """A part is None where the node has no such thing, or where `unknown` gives a reason."""

    packages: Packages | None = None
    driver: Driver | None = None
    mpi_is_configured: bool = True
    script: Script | None = None
    leftovers: Items[Leftover] | None = None
    shm: Space | None = None
    folder: Space | None = None
    spool: Space | None = None
    limits: Limits | None = None
    infiniband: ByName[Name] | None = None  # Each port's state.
    logout: Logout | None = None
    network: Network | None = None
    own_address: Name | None = None  # The address that its hostname resolves to.
    unknown: ByName[Name] = {}


class Call(Struct, frozen=True):
    """One node's attempt to reach another on a free port."""

    caller: str
    host: str
    ip: str
    problem: str | None = None


def is_behind_bridge(in_container: bool, interfaces: Iterable[str]) -> bool:
    """A container on its host's network would also see such interfaces as docker0 or ib0."""
    return in_container and all(name.startswith(("lo", "eth", "tap")) for name in interfaces)
