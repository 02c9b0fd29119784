"""What a node reports to the checks, as checked types."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import Struct


class Packages(Struct, frozen=True):
    torch: str | None = None
    cuda: str | None = None  # That torch was built with.
    is_rocm: bool = False
    nccl: str | None = None  # Of the wheel beside torch.


class Driver(Struct, frozen=True):
    version: str
    cuda: int | None = None  # The newest major version that it runs.


class Script(Struct, frozen=True):
    digest: str
    signs: frozenset[str] = frozenset()  # Features that it and its own modules mention.
    backend: str | None = None  # Of an init_process_group call that is certain to run.
    line: int | None = None


class Leftover(Struct, frozen=True):
    pid: int
    born: float
    command: str
    is_certain: bool = True  # False if it may have been started by hand, with no launcher.


class Space(Struct, frozen=True):
    free: int
    total: int
    has_inodes: bool = True
    is_writable: bool = True


class Limits(Struct, frozen=True):
    """None is unlimited."""

    locked: int | None
    files: int | None


class Logout(Struct, frozen=True):
    kills: bool
    file: str


class Address(Struct, frozen=True):
    interface: str
    ip: str
    is_running: bool = True


class Network(Struct, frozen=True):
    addresses: tuple[Address, ...]  # In getifaddrs order.
    env: Mapping[str, str] = {}
    named_conf: Mapping[str, str] | None = None  # The file that NCCL_CONF_FILE names.
    user_conf: Mapping[str, str] = {}
    system_conf: Mapping[str, str] = {}
    in_container: bool = False


class Inspection(Struct, frozen=True):
    """A part is None where the node has no such thing, or where `unknown` gives a reason."""

    packages: Packages | None = None
    driver: Driver | None = None
    mpi_is_configured: bool = True
    script: Script | None = None
    leftovers: tuple[Leftover, ...] | None = None
    shm: Space | None = None
    folder: Space | None = None
    spool: Space | None = None
    limits: Limits | None = None
    infiniband: Mapping[str, str] | None = None  # Each port's state.
    logout: Logout | None = None
    network: Network | None = None
    own_address: str | None = None  # The address that its hostname resolves to.
    unknown: Mapping[str, str] = {}


class Call(Struct, frozen=True):
    """One node's attempt to reach another on a free port."""

    caller: str
    host: str
    ip: str
    problem: str | None = None
