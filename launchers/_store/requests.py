"""The run folder's half of the request channel: any terminal asks, and the supervisor replies.

A request is a file in the attempt's `requests` folder, and its reply is a file beside it.
A new kind needs a type here and a handler in `_runs/requests/server.py`.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, NamedTuple, TypeVar

import msgspec
from msgspec import Struct, field

from ...probes._bounds import Count, Text
from ...probes._diagnosis.profile.measured import Profile
from ...probes._text import visible
from .._errors import UserError
from .folder import AttemptFolder, RunFolder, write_whole
from .state import AttemptState

_STACKS_EVERY = 1.0
_STACKS_LAST = 10.0


class Request(Struct, frozen=True, kw_only=True):
    id: str = "latest"  # A request replaces a waiting one of the same type and id.


class StopOptions(Request, frozen=True):
    """They stay for as long as the attempt does. The stop itself is the bare file `stop`."""

    is_interrupt: bool = False  # As by Ctrl-C, so that a script's KeyboardInterrupt handler runs.
    signal: str | None = None
    grace: float | None = None


class SendSignal(Request, frozen=True):
    signal: str
    rank: int | None = None
    from_slurm: bool = False  # The batch shell has got it, and so perhaps have the ranks.


class ShowStacks(Request, frozen=True):
    pass


class AskNccl(Request, frozen=True):
    """For its RAS report. A query can crash the job, so one that has waited long is not made."""

    RISK: ClassVar[str] = (
        "A RAS query can crash the job, above all while NCCL starts a communicator."
    )
    LASTS: ClassVar[float] = 30
    at: float = field(default_factory=lambda: time.time())


class RunCanary(Request, frozen=True):
    """It waits until it is replied to. Withdrawing it cancels the canary."""

    limit: float | None = None  # Seconds that a trial may go without progress, once torch loads.
    rounds: int | None = None


class TakeProfile(Request, frozen=True):
    """Its reply is renewed while the profile lasts."""

    seconds: float = 10
    wants_trace: bool = False
    traced: tuple[int, ...] = ()  # By default all of a few ranks, or else one of each group.


class PausedProcess(Struct, frozen=True):
    rank: int | None
    host: str
    pid: int

    def __str__(self) -> str:
        return f"{'the launcher' if self.rank is None else f'rank {self.rank}'} on {self.host}"


class Debug(Request, frozen=True):
    """For what a pdb has printed. Without a process, it only asks which are paused."""

    process: PausedProcess | None = None
    offset: int | None = None  # None is where the output of the present stop begins.
    line: str | None = None  # It is run if pdb waits for one, and only once for each id.
    line_id: str = ""
    interrupts: bool = False


class Resume(Request, frozen=True):
    """Types `continue` at the prompt of that rank, or of all."""

    rank: int | None = None


class PdbOutput(Struct, frozen=True):
    text: Text
    offset: Count
    prompt: Text | None  # While pdb waits for a line.
    has_line: bool  # It has taken the request's line.
    is_evaluating: bool
    has_continued: bool  # It is neither at the prompt nor stepping.


class Reply(Struct, frozen=True):
    text: str = ""
    missed_hosts: tuple[str, ...] = ()  # Those that did not answer.
    problem: str = ""  # Why the request could not be served.
    at: float = field(default_factory=lambda: time.time())
    paused: tuple[PausedProcess, ...] = ()
    pdb: PdbOutput | None = None
    profile: Profile | None = None


class RasReport(NamedTuple):
    number: int
    path: Path

    def lines(self) -> list[str]:
        with suppress(OSError):
            return list(map(visible, self.path.read_text("utf-8", "replace").splitlines()))
        return []


_R = TypeVar("_R", bound=Request)
_T = TypeVar("_T")


def new_id() -> str:
    """Later ones sort later."""
    return f"{time.time_ns():x}"


def _path(attempt: AttemptFolder, request: Request, suffix: str = "json") -> Path:
    return attempt.path / "requests" / f"{type(request).__name__}-{request.id}.{suffix}"


def _paths(attempt: AttemptFolder, kind: type[Request], suffix: str) -> list[Path]:
    return sorted((attempt.path / "requests").glob(f"{kind.__name__}-*.{suffix}"))


def _write(path: Path, value: Struct) -> None:
    path.parent.mkdir(0o700, exist_ok=True)
    write_whole(path, msgspec.json.encode(value), durable=False)


def _read(path: Path, shape: type[_T]) -> _T | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=shape)
    return None


def send(attempt: AttemptFolder, request: _R) -> _R:
    _write(_path(attempt, request), request)
    return request


def waiting(attempt: AttemptFolder, kind: type[_R]) -> _R | None:
    """The oldest request of that type."""
    return next(filter(None, (_read(path, kind) for path in _paths(attempt, kind, "json"))), None)


def remove(attempt: AttemptFolder, request: Request) -> None:
    for suffix in ("json", "reply"):
        _path(attempt, request, suffix).unlink(missing_ok=True)


def remove_all(attempt: AttemptFolder, kind: type[Request]) -> None:
    """With their replies."""
    for path in _paths(attempt, kind, "*"):
        path.unlink(missing_ok=True)


def take(attempt: AttemptFolder, request: Request) -> None:
    """No other supervisor serves it after this."""
    _path(attempt, request).unlink(missing_ok=True)


def reply(attempt: AttemptFolder, request: Request, answer: Reply) -> None:
    _write(_path(attempt, request, "reply"), answer)


def reply_to(attempt: AttemptFolder, request: Request) -> Reply | None:
    return _read(_path(attempt, request, "reply"), Reply)


def last_reply(attempt: AttemptFolder, kind: type[Request]) -> Reply | None:
    paths = _paths(attempt, kind, "reply")
    return _read(paths[-1], Reply) if paths else None


def send_signal(
    attempt: AttemptFolder, name: str, rank: int | None = None, from_slurm: bool = False
) -> SendSignal:
    return send(attempt, SendSignal(name, rank, from_slurm, id=new_id()))


def send_stop_options(run: RunFolder, options: StopOptions) -> None:
    """Call it before the stop itself, which gets through even if a full disk refuses this."""
    with suppress(OSError, ValueError):
        *earlier, last = run.attempts()
        # A retry may be waiting for the attempt before it to stop.
        for attempt in (*(a for a in earlier if a.unsettled_hosts()), last):
            send(attempt, options)


def present_stacks(attempt: AttemptFolder) -> list[str]:
    """The lines of the latest reply, if it is recent. Calling this keeps them coming."""
    answer = reply_to(attempt, ShowStacks())
    age = abs(time.time() - answer.at) if answer else _STACKS_LAST
    if age >= _STACKS_EVERY and not waiting(attempt, ShowStacks):
        with suppress(OSError):
            send(attempt, ShowStacks())
    return answer.text.rstrip("\n").split("\n") if answer and age < _STACKS_LAST else []


def ask_nccl(attempt: AttemptFolder) -> AskNccl:
    return send(attempt, AskNccl(id=new_id()))


def trace_path(attempt: AttemptFolder, request: TakeProfile, rank: int) -> Path:
    return _path(attempt, request, f"{rank}.trace")


def remove_profile(attempt: AttemptFolder, request: TakeProfile) -> None:
    """With its reply and its traces. A profile that is under way ends when it misses its reply."""
    for path in _paths(attempt, TakeProfile, "*"):
        if path.name.startswith(_path(attempt, request, "").name):
            path.unlink(missing_ok=True)


def is_awaited(attempt: AttemptFolder, request: TakeProfile) -> bool:
    return _path(attempt, request, "reply").exists()


def keep_awaiting(attempt: AttemptFolder, request: TakeProfile) -> None:
    """A command that is killed withdraws nothing, so one that lives says so again and again."""
    _write(_path(attempt, request, "awaited"), Reply())


def last_awaited(attempt: AttemptFolder, request: TakeProfile) -> float | None:
    """On the command's clock."""
    sign = _read(_path(attempt, request, "awaited"), Reply)
    return sign.at if sign else None


def last_ras_report(attempt: AttemptFolder) -> RasReport | None:
    numbered = ((path.stem.removeprefix("ras-"), path) for path in attempt.path.glob("ras-*.txt"))
    return max((RasReport(int(n), path) for n, path in numbered if n.isdecimal()), default=None)


def store_ras_report(attempt: AttemptFolder, text: str, as_json: str | None) -> Path:
    """Earlier ones stay: it is by comparing two that one sees whether the counts move."""
    last = last_ras_report(attempt)
    path = attempt.path / f"ras-{last.number + 1 if last else 1}.txt"
    for file, content in ((path.with_suffix(".json"), as_json), (path, text)):
        if content:
            write_whole(file, content.encode("utf-8", "replace"), durable=False)
    return path


def new_canary() -> RunCanary:
    def setting(name: str, least: int, most: int) -> int | None:
        text = os.environ.get(name, "").strip()
        if text and not (text.isdecimal() and least <= int(text) <= most):
            raise UserError(f"{name}={text} is not a whole number from {least} to {most}")
        return int(text) if text else None

    limit = setting("RANKTOP_CANARY_LIMIT", 1, 3600)
    return RunCanary(limit, setting("RANKTOP_CANARY_ROUNDS", 2, 10), id=new_id())


def send_canary(attempt: AttemptFolder, request: RunCanary | None = None) -> RunCanary:
    """Stops the attempt if it still runs. A canary that is under way is joined."""
    if attempt.job.batch:
        raise UserError(
            f"{attempt.run.id} is a batch run, which keeps no nodes to test. Ask for some: "
            "ranktop check --canary -N NODES -p PARTITION"
        )
    if under_way := waiting(attempt, RunCanary):
        return under_way
    # First, or the supervisor would give the allocation back when the attempt has stopped.
    request = send(attempt, request or new_canary())
    if not AttemptState.load(attempt).end:
        attempt.request_stop()
    return request


def canary_is_busy(state: AttemptState) -> bool:
    """Whether a canary is requested, or may still have ranks on the nodes."""
    is_running = state.canary and state.canary.state == "running"
    return bool(is_running or waiting(state.folder, RunCanary))
