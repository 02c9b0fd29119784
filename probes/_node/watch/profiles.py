"""Profiles ranks that ranktop did not start: through an installed hook, or else with py-spy."""

from __future__ import annotations

import json
import os
import re
import subprocess
import threading
from contextlib import suppress
from math import ceil
from types import SimpleNamespace
from typing import Any

from ..common.spool import Spool
from ..inrank.profiling.tally import UNSPLIT, Tally, own_line
from ..inrank.timing.parts import COMPUTE, part_of
from ..pth import beat_file
from ..system import pyspy
from ..system.processes import ProcSource
from .discovery import namespace

_RATE = 50
_MARGIN = 5
_LIBRARY = re.compile(r"/lib(?:64)?/python3\.\d+t?/(?!site-packages|dist-packages)")
_SAMPLES_IN_A_PASS = 3  # With fewer, some passes would fall between two samples.


class Profiles:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._spied: dict[tuple[int, str], dict[str, Any]] = {}
        self._recording: set[tuple[int, str]] = set()
        self._hooked: set[int] = set()

    def ask(self, pids: list[int], order: dict[str, Any]) -> dict[str, Any]:
        """py-spy hands its samples in only a moment after the end of its process."""
        has_ended = [not _lives(pid) and (pid, order["id"]) not in self._recording for pid in pids]
        return {"answers": [self._ask(pid, order) for pid in pids], "has_ended": has_ended}

    def _ask(self, pid: int, order: dict[str, Any]) -> dict[str, Any] | None:
        names = list(ProcSource().thread_names(pid).values())
        beat = beat_file.read(pid, names, {**order, "folder": self._spool.root})
        if isinstance(beat, dict) and "profile" in beat:  # An older hook has no such field.
            answer: dict[str, Any] | None = beat["profile"]
            self._hooked.add(pid)
            return answer
        key = (pid, order["id"])
        if key not in self._spied:
            if pid in self._hooked or not _lives(pid):
                return None
            program, problem = pyspy.Spy(self._spool).program()
            if not program:
                return {"id": order["id"], "problem": problem} if problem else None
            self._spied = {k: v for k, v in self._spied.items() if k[1] == order["id"]}
            answer = self._spied[key] = {"id": order["id"], "seen_by": "py-spy"}
            self._recording.add(key)
            arguments = (program, pid, order["seconds"], answer)
            threading.Thread(target=self._record, args=arguments, daemon=True).start()
        return dict(self._spied[key])

    def _record(self, program: str, pid: int, seconds: float, answer: dict[str, Any]) -> None:
        path = self._spool.path(f"profile-{pid}-{answer['id']}.json")
        root = "" if namespace(pid, "mnt") == namespace("self", "mnt") else f"/proc/{pid}/root"
        cwd = f"/proc/{pid}/cwd"
        with suppress(OSError):  # The process may be gone when its lines are read.
            cwd = root + os.readlink(cwd)
        command = [program, "record", "--nonblocking", "--idle", "--full-filenames"]
        command += ["-f", "speedscope", "-o", path, f"-r{_RATE}", f"-d{ceil(seconds)}", f"-p{pid}"]
        said = b""
        try:
            said = subprocess.run(command, capture_output=True, timeout=seconds + _MARGIN).stderr
            with open(path, "rb") as file:
                measured = measure(json.load(file), root, cwd)
            answer.update(measured, is_done=_lives(pid))
        except Exception as error:  # It would end its thread unseen.
            answer["problem"] = pyspy.problem_in(said or str(error).encode())
        with suppress(OSError):
            os.unlink(path)
        self._recording.discard((pid, answer["id"]))


def _lives(pid: int) -> bool:
    return bool(namespace(pid, "mnt"))  # A zombie has none.


def measure(recording: dict[str, Any], root: str, cwd: str) -> dict[str, Any]:
    """From py-spy's samples in speedscope's format. `root` leads into the job's container."""

    def located(file: str) -> str:
        """The job's Python need not be ours, so its standard library is known by the path."""
        if _LIBRARY.search(file) or file.startswith("<"):
            return f"<frozen {file}"
        return root + file if os.path.isabs(file) else os.path.join(cwd, file)

    frames = recording["shared"]["frames"]
    names = {located(frame["file"]): frame["file"] for frame in frames}
    places: list[Any] = [
        (
            SimpleNamespace(co_filename=located(f["file"]), co_name=f["name"], co_flags=0),
            f["line"] or 0,
        )
        for f in frames
    ]
    main = max(recording["profiles"], key=lambda p: ("MainThread" in p["name"], len(p["samples"])))
    tally, in_backward, starts, was_in = Tally(), 0, [], True
    for number, sample in enumerate(main["samples"]):
        stack = [places[index] for index in sample]
        tally.add(part_of(stack), own_line(stack), 1 / _RATE)
        is_in = any(c.co_name == "backward" and "/torch/" in c.co_filename for c, _ in stack)
        starts += [number] * (is_in and not was_in)
        in_backward, was_in = in_backward + is_in, is_in
    # From outside, a backward pass or a wait for the GPU may be either.
    measured = tally.read({COMPUTE: {UNSPLIT: 1}})
    for line in measured["lines"]:
        line["file"] = names[line["file"]]
    measured["samples"] = len(main["samples"])
    shortest = min(in_backward, len(main["samples"]) - in_backward)
    if len(starts) > 1 and shortest >= _SAMPLES_IN_A_PASS * len(starts):
        measured["step_seconds"] = (starts[-1] - starts[0]) / (len(starts) - 1) / _RATE
    return measured
