"""Scores `ranktop explain` on a folder of labelled logs, and times it on a large one.

Each NAME.log has a NAME.json with `kind` (or "none"), `also_ok`, `ranks` and `fix_any`.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.probes.diagnosis.job import EXAMPLE

EXPLAIN = [sys.executable, "-m", "ranktop.tui", "explain", "--json"]


def first_error(log):
    lines = subprocess.run([*EXPLAIN, log], stdout=subprocess.PIPE, check=False).stdout.splitlines()
    return next((f for f in map(json.loads, lines) if f["severity"] == "error"), None)


def judge(label, found):
    """What is wrong with the cause, and with the fix."""
    kind = found["kind"] if found else "none"
    if kind not in (label["kind"], *label.get("also_ok", ())):
        return f"{kind}, not {label['kind']}", None
    blamed = set(found["ranks"] if found else ())
    if blamed and label.get("ranks") and blamed.isdisjoint(label["ranks"]):
        return f"blames {found['ranks']}, not {label['ranks']}", None
    answer = json.dumps(found and [found["summary"], found["fixes"]]).lower()
    wanted = label.get("fix_any")
    return None, "no fix" if wanted and not any(w.lower() in answer for w in wanted) else None


def score(folder):
    labels = {
        path.with_suffix(".log"): json.loads(path.read_text()) for path in folder.glob("*.json")
    }
    found = {log: first_error(log) for log in sorted(labels)}
    verdicts = {log: judge(labels[log], found[log]) for log in found}
    for log, problems in verdicts.items():
        if any(problems):
            print(f"  {log.name}: {next(filter(None, problems))}")

    def share(name, logs, passes):
        print(f"{name}: {sum(map(bool, map(passes, logs)))} of {len(logs)}")

    broken = [log for log in labels if labels[log]["kind"] != "none"]
    share("cause right", broken, lambda log: not verdicts[log][0])
    share("healthy logs called broken", [log for log in labels if log not in broken], found.get)
    ranked = [log for log in broken if labels[log].get("ranks")]
    share("rank named", ranked, lambda log: not verdicts[log][0] and found[log]["ranks"])
    fixable = [log for log in broken if labels[log].get("fix_any")]
    share("fix mentioned", fixable, lambda log: not any(verdicts[log]))


def speed(megabytes=500):
    line = (
        "[rank{}]: 2026-01-05 10:00:00 step {} | loss 2.4121 | lr 3.0e-04 | 1.96 s/it | grad 0.71\n"
    )
    block = "".join(line.format(n % 8, n // 8) for n in range(100_000)).encode()
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        while log.tell() < megabytes * 1e6:
            log.write(block + EXAMPLE["nccl-warning"].encode() + b"\n")
        log.write(EXAMPLE["nccl-timeout"].encode())
        log.flush()
        began = time.perf_counter()
        assert first_error(log.name)["kind"] == "collective-timeout"
        rate = log.tell() / 1e6 / (time.perf_counter() - began)
    memory = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10
    print(f"explain on {megabytes} MB: {rate:.0f} MB/s, {memory} MB")


if __name__ == "__main__":
    score(Path(sys.argv[1])) if sys.argv[1:] else speed()
