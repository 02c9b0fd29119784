"""One job of numbered lines under random faults. docs/outages.md has the method.

python -m tests.benchmarks.soak [FAULTS [SEED [MIX]]]
"""

import json
import random
import shutil
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from subprocess import DEVNULL

import psutil

from tests.benchmarks.lab import user_with_hosts
from tests.cluster.hosts import CHECKOUT, suspended
from tests.cluster.needs import until

HOSTS, RANKS, WIDTH = ("n1", "n2"), 4, 100
ROLES = ("_runs.supervisor", "ranktop_node.link", "ranktop_agent", "rank_keeper")
MIXES = {
    "even": ("kill", "freeze", "cut", "fill", "clean", "fill_home"),
    "harsh": ("kill", "kill", "kill_all", "freeze", "fill", "clean", "clean", "clean"),
}
JOB = f"""
    import os, time
    number = 0
    while not os.path.exists("finish"):
        print(f"{{number:0{WIDTH - 1}}}")
        number += 1
        time.sleep(0.02)
    with open(f"count-{{os.environ['RANK']}}", "w") as file:
        file.write(str(number))
"""


class Faults:
    """Each begins before ranktop need have recovered from the last."""

    def __init__(self, user, seed, mix, tmp):
        self.user, self.cluster, self.tmp = user, user.cluster, tmp
        self.random = random.Random(seed)
        self.kinds = [getattr(self, name) for name in MIXES[mix]]

    def _victim(self):
        found = sorted(self.user.processes(self.random.choice(ROLES)), key=lambda p: p.pid)
        place = self.random.random()
        return [found[int(place * len(found))]] if found else None

    def _last(self):
        """One in fifty outlasts the limit on a silent link."""
        time.sleep(20 if self.random.random() < 0.02 else self.random.uniform(0, 1.5))

    def kill(self, _host):
        for process in (victim := self._victim()) or ():
            with suppress(psutil.Error):
                process.kill()
        return bool(victim)

    def kill_all(self, _host):
        """All that runs on the nodes, but for the ranks."""
        doomed = [process for role in ROLES[1:] for process in self.user.processes(role)]
        for process in doomed:
            with suppress(psutil.Error):
                process.kill()
        return bool(doomed)

    def freeze(self, _host):
        with suspended((victim := self._victim()) or ()):
            self._last()
        return bool(victim)

    def cut(self, host):
        with self.cluster.cut(host):
            self._last()
        return True

    def _fill(self, folder, host):
        self.cluster.sh(f"cat /dev/zero >{folder}/filler 2>&- || :", host)
        self._last()
        self.cluster.sh(f"rm -f {folder}/filler", host)
        return True

    def fill(self, host):
        return self._fill(self.tmp, host)

    def fill_home(self, _host):
        return self._fill(self.user.home, None)

    def clean(self, host):
        self.cluster.sh(f"rm -rf {self.tmp}/* 2>&- || :", host)
        return True

    def inject_one(self):
        """The fault's name, or None if there was no process for it."""
        kind = self.random.choice(self.kinds)
        has_struck = kind(self.random.choice(HOSTS))
        time.sleep(self.random.uniform(0, 1))
        return kind.__name__ if has_struck else None


def keep_watching(user, is_over):
    """A viewer replaces a dead supervisor. It gives up on one that keeps dying, so it is rerun."""
    while not is_over.wait(0.5):
        if user.spawn("attach --plain", stdout=DEVNULL, stderr=DEVNULL).wait() in (0, 1):
            is_over.set()  # The run has ended.


def check_lines(user):
    """Returns the number of lines that arrived, and of those in reported gaps."""
    viewer, next_number, in_gap = user.spawn("attach --json"), Counter(), Counter()
    arrived = skipped = 0
    for event in map(json.loads, viewer.stdout):
        rank = event.get("rank")
        if event["type"] == "gap":
            in_gap[rank] += event["bytes"]
        elif event["type"] == "log" and rank is not None:
            missing = int(event["text"]) - next_number[rank]
            assert len(event["text"]) == WIDTH - 1, event
            assert missing * WIDTH == in_gap.pop(rank, 0), (next_number[rank], event)
            next_number[rank] += missing + 1
            arrived, skipped = arrived + 1, skipped + missing
    for rank in range(RANKS):
        missing = int((user.project / f"count-{rank}").read_text()) - next_number[rank]
        assert missing * WIDTH == in_gap[rank], f"rank {rank} lacks its last {missing} lines"
        skipped += missing
    return arrived, skipped


def main(faults=1000, seed=1, mix="even"):
    with user_with_hosts(HOSTS) as user, ExitStack() as stack:
        user.home = stack.enter_context(user.cluster.small_disk(None, "200m"))
        user.env["RANKTOP_HOME"] = str(user.home)
        for host in HOSTS:
            tmp = stack.enter_context(user.cluster.small_disk(host, "100m"))
        # The mount hides this from ranktop. It lets us see the runs under the same path.
        (user.home / "runs").symlink_to(user.cluster.seen_from_outside(user.home / "runs"))
        kept = CHECKOUT / "build" / f"soak-{mix}-{seed}"
        shutil.rmtree(kept, ignore_errors=True)
        stack.callback(shutil.copytree, user.home / "runs", kept, ignore_dangling_symlinks=True)
        user.write("job.py", JOB)
        user.start(f"-H {','.join(HOSTS)} -n 2 --setup 'export RANKTOP_SPOOL_DIR={tmp}' job.py")
        user.await_log(RANKS - 1, "0")
        is_over, done, began = threading.Event(), Counter(), time.monotonic()
        threading.Thread(target=keep_watching, args=(user, is_over), daemon=True).start()
        injector = Faults(user, seed, mix, tmp)
        while done.total() < faults and not is_over.is_set():
            if name := injector.inject_one():
                done[name] += 1
                print(f"{time.time():.1f} {name}", file=sys.stderr)
        if not is_over.is_set():  # With no process of ours there, nobody would see a rank's end.
            until(lambda: len(user.processes("ranktop_agent")) >= len(HOSTS))
            until(lambda: len(user.processes("rank_keeper")) >= RANKS)
        is_over.set()
        user.touch("finish")
        status = user.spawn("wait").wait(300)
        logs = [log.read_text()[-4000:] for log in user.home.glob("runs/*/supervisor.log")]
        assert (status, done.total(), logs) == (0, faults, [""]), (user("status"), done, *logs)
        arrived, skipped = check_lines(user)
    print(f"{dict(done)} in {time.monotonic() - began:.0f} s. The job succeeded.")
    print(f"{arrived:,} lines arrived once and in order, and {skipped:,} lay in reported gaps.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]), *sys.argv[3:])
