"""Merges the ranks' traces into one file of Chrome's trace format, on one clock."""

from __future__ import annotations

import gzip
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from msgspec.structs import replace

from ...probes._diagnosis.profile.measured import RankTrace
from ...probes._node.inrank.profiling.trace_file import MARK

_Event = dict[str, Any]
_LEAD = 1.0  # Seconds before the first rank's mark, so that no time is negative.
_IDS_OF_A_RANK = 1000


def merge(traces: Sequence[tuple[RankTrace, Path]], path: Path) -> list[RankTrace]:
    """One rank's trace is in memory at a time. Returns them, each with any problem."""
    origin = min(trace.marked_at for trace, _ in traces) - _LEAD
    merged, gap, threads = [], "", _Numbers()
    out: IO[str]
    with gzip.open(path, "wt", 3) if path.suffix == ".gz" else path.open("w") as out:
        out.write('{"displayTimeUnit": "ms", "traceEvents": [')
        for trace, source in traces:
            try:
                events = json.loads(source.read_text("utf-8", "replace"), strict=False)
                lines = list(map(json.dumps, _moved(events["traceEvents"], trace, origin, threads)))
            except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
                merged.append(replace(trace, problem="torch.profiler's file can't be read"))
                continue
            out.write(gap + "\n" + ",\n".join(lines))
            gap = ","
            merged.append(trace)
        out.write("\n]}\n")
    return merged


class _Numbers(dict[object, int]):
    def __missing__(self, key: object) -> int:
        self[key] = len(self) + 1
        return self[key]


def _moved(
    events: list[_Event], trace: RankTrace, origin: float, ids: _Numbers
) -> Iterator[_Event]:
    """Ranks on two nodes may have the same pids, and all number their GPUs and arrows alike."""
    mark = [event for event in events if event.get("name") == MARK and event.get("ph") == "X"]
    mark.sort(key=lambda event: event.get("cat") != "user_annotation")  # Not its copy on a GPU.
    shift = (trace.marked_at - origin) * 1e6 - mark[0]["ts"] - mark[0]["dur"] / 2
    own = [e for e in events if e.get("cat") != "Trace" and isinstance(e.get("pid"), int)]
    used = sorted({e["pid"] for e in own if e.get("ph") == "X"}, key=lambda p: p != mark[0]["pid"])
    pids = {pid: (trace.rank + 1) * _IDS_OF_A_RANK + at for at, pid in enumerate(used)}
    for old, pid in pids.items():
        name = f"rank {trace.rank} on {trace.host}"
        name += "" if old == mark[0]["pid"] else f", GPU {old}" if old >= 0 else ", overhead"
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
        yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}
    for event in own:
        is_about_process = event.get("ph") == "M" and event["name"].startswith("process_")
        if event["pid"] in pids and not is_about_process:
            # Perfetto takes threads with one number for the same thread, in whichever process.
            thread = ids[trace.rank, event["pid"], event.get("tid")] + (1 << 30)
            moved = {**event, "pid": pids[event["pid"]], "tid": thread}
            moved["ts"] = 0 if event.get("ph") == "M" else round(event["ts"] + shift, 3)
            if "id" in event:
                moved["id"] = ids[trace.rank, "arrow", event.get("cat"), event["id"]]
            yield moved
