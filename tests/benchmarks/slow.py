"""Makes a job slow, takes the finding's advice, and sets the gain beside the one predicted.

`python -m tests.benchmarks.slow [--record] [--only slow|mended] [--at-once N] [NAME...]`.
The cases that compute need two quiet cores. The quota needs root and cgroups v1.
"""

import argparse
import json
import lzma
import re
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tests.benchmarks.jobs.slow.cases import CASES
from tests.cluster.hosts import CHECKOUT, running_cluster
from tests.cluster.user import User
from tests.recordings.__main__ import portable
from tests.recordings.replay import path_of
from tests.scenarios.backends import backend_named

JOBS = Path(__file__).with_name("jobs") / "slow"
FRAMEWORKS = CHECKOUT / ".venv-frameworks"


@contextmanager
def quota(cores):
    """Yields the words that start a command in a new cgroup below this process's."""
    own = re.search(r"\bcpu\b[^:]*:(.*)", Path("/proc/self/cgroup").read_text())[1]
    group = Path(tempfile.mkdtemp(dir=f"/sys/fs/cgroup/cpu{own}"))
    try:
        (group / "cpu.cfs_quota_us").write_text(str(int(cores * 100_000)))
        yield f"--setup 'echo $$ > {group}/cgroup.procs'"
    finally:
        for pid in (group / "cgroup.procs").read_text().split():
            (group.parent / "cgroup.procs").write_text(pid)
        group.rmdir()


def run(name, run, records):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        options, cluster = f"-n 2 {run.options}", None
        if "nccl" in name:
            cluster = stack.enter_context(running_cluster(folder))
            options += f" -H g1 {backend_named('nccl', cluster).options}"
        if run.quota:
            options += f" {stack.enter_context(quota(run.quota))}"
        script = "trainer.py" if "trainer" in name else "ddp.py"
        if "trainer" in name:
            options += f" --python {FRAMEWORKS}/bin/python"
        user = stack.enter_context(closing(User(folder, cluster)))
        shutil.copytree(JOBS, user.project, dirs_exist_ok=True)
        tapped = folder / "tapped.jsonl"
        user.env |= {"PYTHONPATH": str(CHECKOUT / "tests/recordings/tap"), "RECORD_TO": str(tapped)}
        result = user(f"run --json --no-check {options} {script} {run.arguments}")
        assert result.status == 0, result
        if records:
            text = portable(tapped, user, folder)
            for venv in (FRAMEWORKS.resolve(), FRAMEWORKS):
                text = text.replace(str(venv), "/env")
            path_of(name, "slow").parent.mkdir(exist_ok=True)
            path_of(name, "slow").write_bytes(lzma.compress(text.encode()))
    (step,) = (json.loads(line)["step"] for line in result.lines(0) if line.startswith('{"step'))
    raised = {found["id"]: found["summary"] for found in result.events("finding")}
    print(f"{name}: {1000 * step:.1f} ms a step", *raised.values(), sep="\n    ", flush=True)
    return step, result.findings


def compare(name, given):
    case = CASES[name]
    twins = (("slow", name, case.slow), ("mended", case.twin_of(name), case.mended))
    twins = [twin[1:] for twin in twins if twin[2] and given.only in (None, twin[0])]
    # Twins run side by side, so that the machine's other work slows both alike.
    with ThreadPoolExecutor(1 if case.kind == "cpu-starved" else 2) as pool:
        results = list(pool.map(lambda twin: run(*twin, given.record), twins))
    if len(results) == 2:
        (before, findings), (after, _) = results
        said = [f["summary"] for f in findings if f["kind"] == case.kind]
        predicted = re.search(r"([\d.]+) times as fast", said[0])[1] if said else "nothing"
        print(f"{name}: predicted {predicted}, measured {before / after:.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(CASES))
    parser.add_argument("--record", action="store_true", help="store them in tests/recordings")
    parser.add_argument("--only", choices=("slow", "mended"))
    parser.add_argument("--at-once", type=int, default=1, help="jobs to run side by side")
    given = parser.parse_args()
    with ThreadPoolExecutor(given.at_once) as pool:
        list(pool.map(lambda name: compare(name, given), given.names))


if __name__ == "__main__":
    main()
