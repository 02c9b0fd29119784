"""What ranktop itself concluded, where the log is the `--plain` or `--json` output of a run."""

from __future__ import annotations

import json
import re
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from .._findings import Evidence, Finding, manual_fix
from .._kinds import kind_of
from .._text import visible

_OURS = re.compile(rb"^(?:ranktop: |  Cause: |\xe2\x9c\x93 )[^\n]{1,2000}$", re.MULTILINE)
_END = re.compile(rb'\{"schema": 1, [^\n]{0,200}?"type": "end", [^\n]*')
_BEGAN = re.compile(r"ranktop: (?P<run>[\w-]+), attempt \d+: ")
_FINDING = re.compile(
    r"(?:ranktop: (?P<label>error|warning|resolved):|  Cause:) +(?P<summary>\S.*)"
    r" \[(?P<kind>[a-z0-9-]+)(?:, (?P<doubt>likely|possible))?\]"
)
_BLAMED = re.compile(r"Ranks? ((?:[0-9]{1,5}(?:-[0-9]{1,5})?(?:, )?)+)")
# In a finding of these kinds, the first ranks that are named may only have waited for another.
_NAMES_VICTIMS = ("collective-hang", "collective-timeout", "node-lost")


class OwnVerdict:
    """The run saw stacks and exit statuses, which the ranks' own lines don't show."""

    def __init__(self, file: str) -> None:
        self.latest: Finding | None = None
        self._file = file
        self._run: str | None = None

    def feed(self, chunk: bytes, lines_before: int) -> None:
        for match in _END.finditer(chunk) if b'"type": "end"' in chunk else ():
            with suppress(ValueError, LookupError, TypeError):
                cause = json.loads(match[0])["cause"]
                found = msgspec.convert(cause, Finding) if cause else None
                self.latest = replace(found, severity="error") if found else None
        if not self._run and b"ranktop: " not in chunk:
            return
        position = 0
        for match in _OURS.finditer(chunk):
            lines_before += chunk.count(b"\n", position, match.start())
            position = match.start()
            self._parse(visible(match[0].decode("utf-8", "replace").rstrip()), lines_before + 1)

    def _parse(self, line: str, number: int) -> None:
        if began := _BEGAN.match(line):
            self._run, self.latest = began["run"], None
        elif line.startswith(f"✓ {self._run} "):
            self.latest = None
        elif shown := _FINDING.fullmatch(line):
            label, known = shown["label"], self.latest
            if label == "resolved":
                self.latest = None if known and known.kind == shown["kind"] else known
            elif label == "warning":
                if not known and kind_of(shown["kind"]).is_hang:
                    self.latest = replace(self._finding(shown, number), severity="warning")
            elif not label or not known or known.severity == "warning":
                self.latest = self._finding(shown, number)

    def _finding(self, shown: re.Match[str], number: int) -> Finding:
        advice = f"Run `ranktop status {self._run or 'RUN'}` where the job was started."
        return Finding(
            id="log-ranktop",
            kind=shown["kind"],
            confidence=shown["doubt"] or "certain",  # type: ignore[arg-type]
            ranks=_blamed(shown),
            summary=shown["summary"],
            evidence=(Evidence("log", None, None, shown[0].strip(), self._file, number),),
            fixes=(manual_fix("see-run", "See the run's evidence and fixes", advice),),
        )


def _blamed(shown: re.Match[str]) -> tuple[int, ...]:
    """The ranks with which a summary begins, if its `[kind]` says that they are at fault."""
    named = _BLAMED.match(shown["summary"])
    # At this confidence, a summary may begin with the ranks that gave up waiting or lost a peer.
    of_victims = "likely" if shown["kind"] == "rendezvous-failure" else "possible"
    if not named or shown["kind"] in _NAMES_VICTIMS or shown["doubt"] == of_victims:
        return ()
    ends = ([int(n) for n in part.split("-")] for part in named[1].rstrip(", ").split(", "))
    return tuple(sorted({rank for pair in ends for rank in range(pair[0], pair[-1] + 1)}))


def with_verdict(found: list[Finding], verdict: Finding) -> list[Finding]:
    """If the two agree, the finding from the ranks' lines wins: it has evidence and fixes."""
    errors = [f for f in found if f.severity == "error" and f.status == "open"]
    if errors and verdict.severity == "warning":
        return [*found, verdict]
    own = errors[0] if errors and errors[0].kind != "unknown" else None
    if own and own.kind == verdict.kind and set(verdict.ranks) <= set(own.ranks):
        return found
    return [verdict, *(finding for finding in found if finding not in errors)]
