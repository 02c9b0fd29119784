"""The types of the journal's records. The public ones are the events of docs/json.md.

A field with a default is left out of the JSON while it has that value, unless its class says
`omit_defaults=False`. Annotations are not postponed here: evaluating them would slow every start.
Those that come by thousands have `gc=False`: a sweep over them would hold up a viewer's keys.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import UNSET, Struct, UnsetType

from ...probes._devices import Instance
from ...probes._findings import Finding, Fix, Variables
from .._spec.plan import Plan as LaunchPlan

_T = TypeVar("_T")
Names = tuple[str, ...]


class _Record(
    Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type", tag=str.lower
):
    # The fields that tell records of one type apart. The state keeps the latest for each key.
    KEY: ClassVar[Names] = ()
    # Private records are bookkeeping. They have no `seq`, and are never printed.
    IS_PRIVATE: ClassVar[bool] = False

    time: float = 0  # The journal sets these two.
    seq: int = 0

    def to_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(self)
        return fields


class Git(Struct, frozen=True):
    commit: str
    dirty: bool


class Run(_Record, frozen=True):
    """An attempt has begun."""

    name: str | None
    command: Names
    hosts: Names
    git: Git | None
    fix: str | None
    changes: Names
    folders: Mapping[str, str] | None = None  # The state takes these three from `Code`.
    beside: Names | None = None
    edited: Names = ()


class Code(_Record, frozen=True):
    """Corrects `Run`, once the nodes have said which code they have."""

    git: Git | UnsetType | None = UNSET
    changes: Names | None = None
    skipped: Names = ()
    differs: Names = ()
    differs_on: Names = ()
    edited: Names = ()  # Changed on a node while the ranks ran.
    folders: Mapping[str, str] | None = None
    beside: Names | None = None
    left_out: Names | None = None
    links: Names | None = None
    shared: bool | None = None  # `folders` are copies of the launching folder, on its own disk.


class Allocation(_Record, frozen=True):
    KEY = ("job_id",)
    job_id: str
    state: str
    reason: str | None
    start: str | None


class GpuChoice(_Record, frozen=True, tag="gpu_choice"):
    state: Literal["waiting", "taken", "shared"]
    gpus: Mapping[str, tuple[int, ...]]  # By host.
    reason: str | None  # The GPUs and hosts that are in the way.


class Sync(_Record, frozen=True):
    KEY = ("host",)
    host: str
    files: int
    sent: int
    bytes: int
    folder: str | None = None
    removed: Names = ()
    kept: Names = ()
    moved_aside: Names = ()


class Check(_Record, frozen=True):
    KEY = ("host", "name")
    host: str
    name: str
    state: str
    value: str
    odd: bool


class Drain(_Record, frozen=True):
    KEY = ("host",)
    host: str
    state: str
    gpus: tuple[int, ...]


class Node(_Record, frozen=True):
    KEY = ("host",)
    host: str
    state: str
    reason: str | None = None
    lost: str | None = None  # Why its ranks are known to be gone.


class PlannedCommand(Struct, frozen=True):
    rank: int | None
    argv: Names
    env: Variables


class PlannedNode(Struct, frozen=True):
    host: str
    ranks: tuple[int, ...]
    cwd: str = ""
    gpus: tuple[int, ...] = ()
    env: Variables = {}
    default_env: Variables = {}
    commands: tuple[PlannedCommand, ...] = ()


class Plan(_Record, frozen=True, omit_defaults=False):
    launcher: str
    world_size: int
    master_addr: str | None = None  # None for a job that `watch` found.
    master_port: int | None = None
    client: Names | None = None
    nodes: tuple[PlannedNode, ...] = ()

    @classmethod
    def of(cls, plan: LaunchPlan) -> "Plan":
        return msgspec.convert(plan.to_event(), cls)


class Rank(_Record, frozen=True):
    KEY = ("rank",)
    rank: int
    host: str
    state: str
    pid: int | None
    exit_code: int | None
    signal: str | None
    restart: int | None = None
    saving: str | bool | None = None  # During a stop: the file that it writes, or whether it does.
    killed: bool = False
    logs: Names | None = None  # Only `watch` sets these two.
    claims: int | None = None


class Output(_Record, frozen=True, gc=False):
    """Stands for the `log` events in a byte range of a log. Each line takes one `seq`."""

    KEY = ("file",)
    rank: int | None
    host: str
    file: str
    start: int
    end: int
    lines: int
    crc: int | None = None
    # If it joins several records: the sizes of the first and the last. `crc` is the XOR of theirs.
    joins: tuple[int, int] | None = None


class Gap(_Record, frozen=True):
    KEY = ("rank",)
    rank: int | None
    host: str
    bytes: int
    removed: str | None = None  # The log's name, if they were removed from the run folder.


class Stale(_Record, frozen=True):
    KEY = ("host",)
    host: str
    since: float | None


class Backlog(_Record, frozen=True):
    """A node's logs come late. It is repeated with zeros once they have caught up."""

    KEY = ("host",)
    host: str
    seconds: float
    bytes: int  # Those that the node has yet to send.


class Gpu(_Record, frozen=True, gc=False):
    KEY = ("host", "index")
    host: str
    index: int
    uuid: str | None
    name: str | None
    utilization: int | None
    memory_used: int | None
    memory_total: int | None
    ranks: tuple[int, ...] | None
    power: float | None
    temperature: int | None
    throttled: Names | None
    ecc_errors: int | None
    unknown: Mapping[str, str]
    lost: str | None = None
    instances: tuple[Instance, ...] = ()
    host_memory_used: int | None = None  # Only if its memory is the host's.


class RankLoad(Struct, frozen=True, omit_defaults=True, gc=False):
    rank: int
    cpu: float | None
    memory: int | None
    gpus: tuple[int, ...]
    collectives: int | None = None
    still_for: float | None = None
    step_seconds: float | None = None  # The median of its last 31 optimizer steps.


class Load(_Record, frozen=True):
    KEY = ("host",)
    host: str
    no_gpu: str | None
    loads: tuple[RankLoad, ...]


class FindingRecord(Finding, frozen=True, kw_only=True, tag_field="type", tag="finding"):
    KEY: ClassVar[Names] = ("id",)
    IS_PRIVATE: ClassVar[bool] = False
    order: int | None = None  # 0 for the root cause, and None once it is resolved.
    time: float = 0
    seq: int = 0

    @classmethod
    def of(cls, finding: Finding, order: int | None) -> "FindingRecord":
        return cls(**_finding_fields(finding), order=order)

    def finding(self) -> Finding:
        return Finding(**_finding_fields(self))

    def to_json(self) -> dict[str, Any]:
        return finding_json(self)


def _finding_fields(finding: Finding) -> dict[str, Any]:
    return {name: getattr(finding, name) for name in Finding.__struct_fields__}


def finding_json(finding: Finding) -> dict[str, Any]:
    """Leaves out the fields that don't apply to it, such as `errno`."""
    fields = msgspec.to_builtins(finding).items()
    return {k: v for k, v in fields if v is not None or k in ("caused_by", "order")}


class Stopping(_Record, frozen=True):
    reason: str
    on_stall: bool = False


class Remembered(_Record, frozen=True):
    KEY = ("id",)
    id: str
    against: str | None
    worked_in: str
    fix: Fix


class Disproved(Struct, frozen=True):
    id: str
    env: Mapping[str, Variables] | None


class Canary(_Record, frozen=True, omit_defaults=False):
    """One trial, or the whole search if `trial` is None."""

    KEY = ("trial",)
    trial: int | None
    canary: str
    state: Literal["running", "finished", "cancelled", "passed", "failed", "hung", "wrong"]
    disproved: tuple[Disproved, ...] = ()
    stage: str = ""
    started: float = 0
    hosts: Names = ()
    fixes: Names = ()
    change: str = ""
    backend: str | None = None
    bandwidth: float | None = None
    transports: Names = ()
    error: str | None = None

    def to_json(self) -> dict[str, Any]:
        shared = ("type", "time", "seq", "trial", "canary", "state")
        fields = super().to_json().items()
        return {k: v for k, v in fields if k in shared or (k == "disproved") != bool(self.trial)}


class Leftover(Struct, frozen=True):
    host: str
    pid: int
    command: str


class NextAttempt(Struct, frozen=True, omit_defaults=True):
    by: str
    reason: str
    wait: int | None = None


class End(_Record, frozen=True):
    state: str
    cause: Finding | None
    unconfirmed: Names | None = None
    left_running: tuple[Leftover, ...] = ()
    killed_on: Names = ()
    collectives: int | UnsetType | None = UNSET
    error: str | None = None
    held_back: bool = False
    next: NextAttempt | None = None
    no_retry: str | None = None
    interrupted: str | None = None  # "preempted" or "requeued", for one that Slurm made fail.

    @property
    def most_collectives(self) -> int | None:
        return None if self.collectives is UNSET else self.collectives

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"cause": self.cause and finding_json(self.cause)}


class _Private(_Record, frozen=True):
    IS_PRIVATE = True


class Versions(_Private, frozen=True):
    """A version is None if none was found, and empty if the node was not checked."""

    KEY = ("host",)
    host: str
    python: str
    torch: str | None = ""
    cuda: str | None = ""
    nccl: str | None = ""
    driver: str | None = ""


class FirstStep(_Private, frozen=True):
    """Its time is that of the first backward pass that a rank reported."""


class Notified(_Private, frozen=True):
    KEY = ("event",)
    event: str


class Clock(_Private, frozen=True):
    KEY = ("host",)
    host: str
    offset: float


class Shift(_Private, frozen=True):
    """A log's offsets on its node are now `bytes` greater than those in the run folder."""

    KEY = ("file",)
    file: str
    bytes: int
    end: int | None = None  # Where the next `Output` starts.
    removed: int = 0  # The total that the user has removed from the log.


class Drops(_Private, frozen=True):
    """How many of a node's reports of dropped output already have a `Gap`."""

    KEY = ("host",)
    host: str
    count: int


class Readings(_Private, frozen=True):
    """Only in format 1: stands for the records in a byte range of another file."""

    file: str
    start: int
    end: int


Record = (
    Run | Code | Allocation | Sync | Check | Drain | Node | Plan | Rank | Output | Gap | Stale
    | Gpu | Load | FindingRecord | Stopping | Remembered | Canary | End
    | GpuChoice | Backlog
    | Versions | FirstStep | Notified | Clock | Shift | Drops | Readings
)  # fmt: skip
_DECODER = msgspec.json.Decoder(Record)
_ENCODER = msgspec.json.Encoder()


class Timeline(Struct):
    """What an attempt has been `doing` `since` when, and the `seconds` of all that went before."""

    doing: str = ""
    since: float = 0
    seconds: dict[str, float] = {}
    hangs: set[str] = set()  # The ids of the open ones.
    is_ending: bool = False


class Snapshot(Struct):
    """The state that results from the journal up to `offset` in one of its parts."""

    format: int
    offset: int
    seq: int
    records: list[Record]
    loads: list[RankLoad]
    series: dict[str, str]
    part: int = 0
    timeline: Timeline | None = None


def key_of(record: Record) -> tuple[object, ...]:
    return tuple([getattr(record, name) for name in record.KEY])


def encode(value: Struct) -> bytes:
    """One line of JSON."""
    try:
        return msgspec.json.encode(value) + b"\n"
    except UnicodeEncodeError:  # Only the standard library takes text that was not UTF-8.
        return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode() + b"\n"


def encode_all(values: Sequence[Struct]) -> bytes:
    try:
        return _ENCODER.encode_lines(values)
    except UnicodeEncodeError:
        return b"".join(map(encode, values))


def decode_with(decoder: "msgspec.json.Decoder[_T]", data: bytes) -> _T | None:
    """None if it is damaged, or of a type that a later release has added."""
    try:
        try:
            return decoder.decode(data)
        except msgspec.DecodeError:  # As in `encode`.
            value: _T = msgspec.convert(json.loads(data), decoder.type)
            return value
    except (ValueError, msgspec.ValidationError):
        return None


def decode(line: bytes) -> Record | None:
    record: Record | None = decode_with(_DECODER, line)
    return record
