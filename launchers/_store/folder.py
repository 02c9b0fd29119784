"""Where runs are kept, and the files in a run's folder. docs/run-folder.md has the format."""

from __future__ import annotations

import errno
import fcntl
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from ...probes._findings import Fix
from .._errors import UserError
from .._spec.job import Job
from .._spec.plan import Plan
from .home import guarded

FORMAT = 2
VERSION = "0.1.0"  # As in pyproject.toml. The package's metadata would be slow to read.
_LAST_LAUNCHED = "last-launched"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # As on some Lustre and NFS mounts.
_T = TypeVar("_T")


class RunInfo(Struct, frozen=True):
    created: float
    machine: str
    token: str  # Tells this run's spools from those of a namesake on another machine.
    environment: dict[str, str] | None = None  # The launching shell's, if ranks inherit it.


class Applied(Struct, frozen=True):
    fix: Fix
    against: str | None  # The kind of the finding that it answered.


class Request(Struct, frozen=True):
    job: Job
    fix: str | None = None  # The first of those that are new in this attempt.
    force: bool = False
    fixes: tuple[Applied, ...] = ()  # All that are in force.
    by: Literal["user", "auto-fix", "restart", "requeue"] = "user"
    reason: str | None = None  # Why ranktop began it.
    wait: int = 0  # Seconds before it begins.


def runs_folder() -> Path:
    return guarded(runs_path())


def runs_path() -> Path:
    """Neither made nor checked."""
    home = os.environ.get("RANKTOP_HOME")
    if not home:
        from platformdirs import user_state_dir

        home = user_state_dir("ranktop")
    return Path(home).expanduser().absolute() / "runs"


def opener_0600(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def write_json(path: Path, value: object, durable: bool = True) -> None:
    write_whole(path, json.dumps(value).encode(), durable)


def write_whole(path: Path, data: bytes, durable: bool) -> None:
    """Readers see the old file or the new one, never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(draft, "wb", opener=opener_0600) as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def store(path: Path, value: Struct) -> None:
    # Through the standard library, whose JSON can carry the bytes that are not UTF-8.
    write_json(path, {"format": FORMAT, "ranktop": VERSION, **msgspec.to_builtins(value)})


def load(path: Path, shape: type[_T]) -> _T:
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise UserError(f"{path} was written by a newer ranktop. Upgrade this one")
        return msgspec.convert(stored, shape)
    except (OSError, ValueError, LookupError, TypeError, msgspec.ValidationError) as error:
        raise UserError(f"{path} can't be read: {error}") from None


class AttemptFolder:
    def __init__(self, run: RunFolder, number: int) -> None:
        self.run = run
        self.number = number
        self.path = run.path / f"attempt-{number}"
        self.journal = self.path / "journal.jsonl"
        self.snapshot = self.path / "snapshot.json"
        self.stacks = self.path / "stacks.txt"
        self.own_diff = (
            self.path / "uncommitted.diff"
        )  # A restart has none, but runs an earlier one.
        self._launched: Job | None = None

    @cached_property
    def request(self) -> Request:
        return load(self.path / "request.json", Request)

    def is_from_other_version(self) -> bool:
        """Whether another version of ranktop asked for this attempt."""
        with suppress(OSError, ValueError, AttributeError):
            stored = json.loads((self.path / "request.json").read_bytes())
            return bool(stored.get("ranktop") != VERSION)
        return False

    def wait_left(self) -> float:
        """Seconds until a restart that backs off begins."""
        if not self.request.wait or self.journal.exists() or self.stop_requested():
            return 0
        waited = time.time() - (self.path / "request.json").stat().st_mtime
        return max(0, self.request.wait - max(0, waited))

    def plan(self) -> Plan | None:
        path = self.path / "plan.json"
        return load(path, Plan) if path.exists() else None

    @property
    def job(self) -> Job:
        """As it was launched: under Slurm, only then does it have its hosts."""
        if self._launched is None and (self.path / "job.json").exists():
            self._launched = load(self.path / "job.json", Job)
        return self._launched or self.request.job

    def store_plan(self, job: Job, plan: Plan) -> None:
        store(self.path / "job.json", job)
        store(self.path / "plan.json", plan)

    def store_stacks(self, text: str) -> None:
        write_whole(self.stacks, text.encode("utf-8", "replace"), durable=False)

    def saved_stacks(self) -> list[str]:
        """The lines of all ranks' stacks in the latest hang, if there was one."""
        with suppress(OSError):
            return self.stacks.read_text("utf-8", "replace").rstrip("\n").split("\n")
        return []

    def log(self, rank: int | None, node: int) -> Path:
        return self.path / (f"node-{node}.log" if rank is None else f"rank-{rank}.log")

    def setup_log(self, node: int) -> Path:
        """It exists only if --setup failed there."""
        return self.path / f"setup-{node}.log"

    def setup_logs(self) -> list[Path]:
        return sorted(self.path.glob("setup-*.log"), key=lambda path: _number(path.stem))

    def node_events(self, node: int) -> Path:
        return self.path / f"node-{node}.events"

    def spool_name(self, node: int) -> str:
        return f"{self.run.id}-{self.run.info.token}-{self.number}-{node}"

    def request_stop(self) -> None:
        (self.path / "stop").touch()

    def stop_requested(self) -> bool:
        """A stop that was meant for the attempt before may just have missed an automatic one."""
        if (self.path / "stop").exists():
            return True
        earlier = self.run.path / f"attempt-{self.number - 1}"
        return (earlier / "stop").exists() and self.request.by != "user"

    def mark_settled(self, node: int) -> None:
        (self.path / f"node-{node}.settled").touch()

    def is_settled(self, node: int) -> bool:
        """Whether the node has confirmed that nothing of this attempt runs there."""
        return (self.path / f"node-{node}.settled").exists()

    def spool_mark(self, node: int) -> Path:
        """It exists from when a node is settled until its spool is known to be removed."""
        return self.path / f"node-{node}.spool"

    def has_spools_left(self) -> bool:
        return any(self.path.glob("node-*.spool"))

    def unsettled_hosts(self) -> list[str]:
        if not (self.path / "plan.json").exists():
            return []
        hosts = self.job.hosts
        return [host.name for node, host in enumerate(hosts) if not self.is_settled(node)]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = path.name
        self.lock = path / "lock"
        self.supervisor_log = path / "supervisor.log"
        self.heartbeat = path / "heartbeat"
        self.ssh_agent = path / "ssh-agent"
        self.allocation_mark = path / "allocation-held"
        self.disk_full_mark = path / "disk-full"

    def reserve_number(self) -> None:
        """If its folder is deleted while the job runs, no new run takes its place."""
        mark = self.path.parent.with_name(_LAST_LAUNCHED)
        with suppress(OSError):
            if not mark.is_symlink() or _number(os.readlink(mark)) < _number(self.id):
                mark.unlink(missing_ok=True)
                mark.symlink_to(self.id)

    @contextmanager
    def try_lock(self) -> Iterator[int | None]:
        """Yields the lock's descriptor, or None if a supervisor holds it or we can only read."""
        with ExitStack() as held:
            try:
                descriptor = self._take_lock(held)
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EROFS, errno.EACCES, *_NO_LOCKS):
                    raise
                descriptor = None
            yield descriptor

    def _take_lock(self, held: ExitStack) -> int | None:
        lock = held.enter_context(open(self.lock, "ab", opener=opener_0600))  # noqa: SIM115
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return lock.fileno()

    def holds_allocation(self) -> bool:
        return self.allocation_mark.exists()

    def trouble(self) -> str | None:
        """Why the folder is out of date, if it is."""
        if self.disk_full_mark.exists():
            return "the disk here is full. The job runs on, and its nodes keep the new output"
        return None

    @classmethod
    def create(
        cls, job: Job, fixes: tuple[Applied, ...] = (), root: Path | None = None
    ) -> RunFolder:
        root = root or runs_folder()
        inherits = job.slurm or not all(map(job.uses_ssh, job.hosts))
        environment = dict(os.environ) if inherits else None
        info = RunInfo(time.time(), os.uname().nodename, os.urandom(4).hex(), environment)
        run = None
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
            run = cls(_make_numbered_folder(root, _stem(job)))
            with ExitStack() as held:
                run._take_lock(held)
            run.add_attempt(1, Request(job, fixes=fixes))
            store(run.path / "run.json", info)
        except OSError as error:
            if run:
                run.remove()
            cause = "its file system has no flock" if error.errno in _NO_LOCKS else error.strerror
            problem = f"runs can't be kept in {root}: {cause}"
            raise UserError(f"{problem}. Name another folder in RANKTOP_HOME") from None
        return run

    @cached_property
    def info(self) -> RunInfo:
        return load(self.path / "run.json", RunInfo)

    def attempts(self) -> list[AttemptFolder]:
        found: list[AttemptFolder] = []
        while (attempt := AttemptFolder(self, len(found) + 1)).path.is_dir():
            found.append(attempt)
        return found

    def latest(self) -> AttemptFolder:
        attempts = self.attempts()
        if not attempts:
            raise UserError(f"{self.path} holds no attempt. Was it removed?")
        return attempts[-1]

    def add_attempt(self, number: int, request: Request) -> AttemptFolder:
        """Of two callers with the same number, one wins."""
        attempt = AttemptFolder(self, number)
        draft = self.path / f".attempt-{number}.{os.urandom(4).hex()}"
        draft.mkdir(0o700)
        store(draft / "request.json", request)
        try:
            draft.rename(attempt.path)
        except OSError:
            shutil.rmtree(draft)
            raise UserError(
                f"attempt {number} of {self.id} has just been started elsewhere"
            ) from None
        return attempt

    def remove(self) -> None:
        """It is renamed first, or a process that still writes there would keep it from going."""
        path = self.path
        with suppress(OSError):
            path = path.rename(self.name_when_removed)
        shutil.rmtree(path, ignore_errors=True)

    @property
    def name_when_removed(self) -> Path:
        return self.path.parent.with_name(f".removed-{self.id}-{os.getpid()}")


def _stem(job: Job) -> str:
    named = next((word for word in job.command if word.endswith(".py")), job.command[0])
    if job.command[0] == "-m":
        named = job.command[1].rpartition(".")[2]
    return _as_in_ids(job.name or Path(named).stem) or "run"


def _as_in_ids(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-")[:40]


def _number(name: str) -> int:
    digits = name.rpartition("-")[2]
    return int(digits) if digits.isdecimal() else 0


def _make_numbered_folder(root: Path, stem: str) -> Path:
    number = max(map(_number, os.listdir(root)), default=0)
    with suppress(OSError):
        number = max(number, _number(os.readlink(root.with_name(_LAST_LAUNCHED))))
    while True:
        number += 1
        try:
            (root / f"{stem}-{number}").mkdir(0o700)
        except FileExistsError:
            continue
        return root / f"{stem}-{number}"


def all_runs() -> list[RunFolder]:
    """Oldest first."""
    paths = (path.parent for path in runs_folder().glob("*/run.json"))
    return [RunFolder(path) for path in sorted(paths, key=lambda path: _number(path.name))]


def runs_named(name: str | None) -> list[RunFolder]:
    """By an id, such as train-12, else by a number alone, else by a name. Oldest first."""
    runs = all_runs()
    if not runs:
        raise UserError(f"there is no run in {runs_folder()}. Start one with `ranktop run`")
    found = (
        [run for run in runs if name in (None, run.id)]
        or [run for run in runs if name == str(_number(run.id))]
        or [run for run in runs if name == run.id.rpartition("-")[0]]
        or [run for run in runs if _as_in_ids(name or "") == run.id.rpartition("-")[0]]
    )
    if not found:
        raise UserError(f"there is no run {name!r}. `ranktop ls` lists them")
    return found
