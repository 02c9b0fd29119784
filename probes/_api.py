"""The public `explain`."""

from __future__ import annotations

import os

import msgspec

from ._findings import Finding
from ._logs.saved import read_logs
from ._masking import mask_by_look, with_free_text
from ._site_rules import load_site_rules
from ._text import name_some


def explain(*paths: str | os.PathLike[str]) -> list[Finding]:
    """The findings in one job's log files, or folders of them, with the root cause first.

    Whatever looks like a secret is masked. Raises ValueError if there is no path, if a path
    can't be read as a log, or if no error was found and a log could not be read to its end.
    """
    if not paths:
        raise ValueError("explain() needs the path of a log, or of a folder of logs")
    logs = read_logs(map(os.fsdecode, paths), load_site_rules())
    if logs.unread and not any(finding.severity == "error" for finding in logs.findings):
        raise ValueError(f"{name_some(logs.unread)} could not be read to the end")
    masked = with_free_text(msgspec.to_builtins(logs.findings), mask_by_look)
    return msgspec.convert(masked, list[Finding])
