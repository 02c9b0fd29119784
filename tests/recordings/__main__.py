"""Runs real jobs on the test hosts, and stores what their nodes sent in tests/recordings/runs.

`python -m tests.recordings [NAME...]`. Without a name it refreshes them all.
"""

import argparse
import json
import lzma
import shutil
import sys
import sysconfig
import tempfile
import threading
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

from tests.benchmarks.stalls import JOBS
from tests.cluster.hosts import running_cluster
from tests.cluster.user import User
from tests.recordings.cases import CASES
from tests.recordings.replay import path_of

GIVE_UP_AFTER = 120
LINGER = 3  # Seconds after the finding, so that a replay shows that it lasts.
# The diagnosis reads only these of what a node says of itself.
NODE_FACTS = ("env", "interfaces", "gpus", "no_gpu", "master_interface", "address")


def run(user, case):
    options = case.options.format(python=sys.executable, project=user.project)
    process = user.spawn(f"run --json {options}")
    stops = [threading.Timer(seconds, user, ["stop"]) for seconds in (GIVE_UP_AFTER, LINGER)]
    stops[0].start()
    for event in map(json.loads, process.stdout):
        is_awaited = event["type"] == "finding" and event["kind"] == case.kind and not case.ends
        if is_awaited and not stops[1].ident:
            stops[1].start()
    for stop in stops:
        stop.cancel()
    return process.communicate()[1].decode()


def portable(tapped, user, shared):
    """Counts the time from the attempt's start, and leaves out this machine's paths."""
    entries = [json.loads(line) for line in tapped.read_text().splitlines()]
    entries = entries[next(index for index, entry in enumerate(entries) if "nodes" in entry) :]
    paths = {
        user.project: "/project",
        shared: "/cluster",
        Path(find_spec("torch").origin).parents[1]: "/env/site-packages",
        sysconfig.get_path("purelib"): "/env/site-packages",
        sysconfig.get_path("stdlib"): f"/env/lib/python3.{sys.version_info.minor}",
        sys.prefix: "/env",
        Path(__file__).parents[2]: "/ranktop",
    }
    for node in entries[0]["nodes"]:
        paths = {node["facts"]["spool"]: "/spool", **paths}
        kept = {name: node["facts"][name] for name in NODE_FACTS}
        node["facts"] = {"python": "python", "cwd": "/project", "spool": "/spool", **kept}
    start = entries[0]["at"]
    text = "".join(
        json.dumps({**entry, "at": round(entry["at"] - start, 2)}, separators=(",", ":")) + "\n"
        for entry in entries
    )
    for path, neutral in paths.items():
        text = text.replace(str(path), neutral)
    return text


def record(name, shared, cluster):
    folder = shared / name
    folder.mkdir()
    tapped = folder / "tapped.jsonl"
    with closing(User(folder, cluster)) as user:
        shutil.copytree(JOBS, user.project, dirs_exist_ok=True)
        user.env |= {"PYTHONPATH": str(Path(__file__).with_name("tap")), "RECORD_TO": str(tapped)}
        errors = run(user, CASES[name])
    if not tapped.exists():
        sys.exit(f"{name}: nothing was recorded\n{errors}")
    path_of(name).write_bytes(lzma.compress(portable(tapped, user, shared).encode()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    names = parser.parse_args().names or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"no such recording: {', '.join(unknown)}. See tests/recordings/cases.py")
    with tempfile.TemporaryDirectory() as folder, running_cluster(Path(folder)) as cluster:
        for name in names:
            record(name, Path(folder), cluster)
            print(f"{name}: {path_of(name).stat().st_size} bytes", flush=True)


if __name__ == "__main__":
    main()
