"""A viewer's side of a profile: it asks for one, and follows the reply."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ...probes._diagnosis.profile.measured import Profile, RankTrace
from .._errors import UserError
from .._store import requests
from .._store.state import AttemptState
from . import trace

_FOR_THE_LAST_REPLY = 2.0  # After the attempt's end.
_SILENCE = 45.0
_FETCHING = 300.0
_SIGN_EVERY = 1.0


class Asked:
    def __init__(self, state: AttemptState, request: requests.TakeProfile) -> None:
        self.state, self.request = state, request
        self.profile: Profile | None = None
        self.is_over = False
        self._heard_at, self._reply_at = time.monotonic(), 0.0
        self._ended_at: float | None = None
        self._signed_at = self._heard_at
        if state.phase != "running":
            raise UserError(f"{state.folder.run.id} is not running: {state.phase}")
        if not state.folder.job.hook:
            raise UserError(f"a profile needs the hook, and {state.folder.run.id} has --no-hook")
        requests.send(state.folder, request)

    def poll(self) -> bool:
        """True once no more will come. `state` is kept up to date by the caller."""
        folder, now = self.state.folder, time.monotonic()
        if self.is_over:
            return True
        if now > self._signed_at + _SIGN_EVERY:
            self._signed_at = now
            with suppress(OSError):
                requests.keep_awaiting(folder, self.request)
        if not (reply := requests.reply_to(folder, self.request)):
            other = requests.last_reply(folder, requests.TakeProfile)  # They come one at a time.
            if other and other.at != self._reply_at:
                self._heard_at, self._reply_at = now, other.at
        if reply and reply.at != self._reply_at:
            self.profile, self._heard_at, self._reply_at = reply.profile, now, reply.at
        if self.state.end:
            self._ended_at = self._ended_at or now
        stage = self.profile.state if self.profile else None
        self.is_over = (
            stage == "done"
            or now > self._heard_at + (_FETCHING if stage == "tracing" else _SILENCE)
            or now > (self._ended_at or now) + _FOR_THE_LAST_REPLY
        )
        return self.is_over

    def result(self) -> Profile | None:
        """If the replies have broken off, the last one says so of each rank that was not done."""
        profile = self.profile
        if not (profile and self.is_over and profile.state == "sampling"):
            return profile
        ranks = (
            rank
            if rank.cut_short or (rank.measured and rank.measured.is_done)
            else replace(rank, cut_short="silent")
            for rank in profile.ranks
        )
        return Profile("done", tuple(ranks))

    def save_trace(self, path: Path) -> list[RankTrace]:
        """Each chosen rank, with any problem. The file is written if one has none."""
        traces = self.profile.traces if self.profile else ()
        stored = [
            (each, requests.trace_path(self.state.folder, self.request, each.rank))
            for each in traces
            if not each.problem
        ]
        merged = trace.merge(stored, path) if stored else []
        return [*merged, *(each for each in traces if each.problem)]

    def close(self) -> None:
        requests.remove_profile(self.state.folder, self.request)


def check_writable(path: Path) -> None:
    is_possible = path.parent.is_dir() and not path.is_dir()
    if not (is_possible and os.access(path if path.exists() else path.parent, os.W_OK)):
        raise UserError(f"the trace can't be written to {path}")
