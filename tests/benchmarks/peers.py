"""ranktop beside mpirun and pdsh, on 4 hosts of 2 ranks. docs/performance.md has the method.

One part, briefly: python -m tests.benchmarks.peers empty --rounds 5 --only-mpirun
"""

import argparse
import re
import shutil
from statistics import median

from tests.benchmarks.lab import spread, timed, user_with_hosts
from tests.cluster.hosts import HOSTS
from tests.cluster.needs import program
from tests.cluster.user import BIN

LINES = 250_000
FLOOD = f"""
    import os, sys
    rank = os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
    sys.stdout.writelines(f"{{rank}} {{n:097}}\\n" for n in range({LINES}))
"""
BLOCKS = f"""
    import os, sys
    rank = os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
    for first in range(0, {LINES}, 1000):
        sys.stdout.write("".join(f"{{rank}} {{n:097}}\\n" for n in range(first, first + 1000)))
"""
_ROUNDS = {"empty": 11, "flood": 5, "blocks": 5}
_TAGGED = re.compile(rb"\[\w+[:,](\d)\](?: |<stdout>:)\1 (\d{97})\n")


def commands(user, script, buffered=False):
    python, hosts = str(BIN / "python"), ",".join(HOSTS)
    slots = ",".join(f"{host}:2" for host in HOSTS)
    # Left alone, ranktop makes ranks unbuffered and mpirun gives them a terminal: a write a line.
    ours = ("-e", "PYTHONUNBUFFERED=") if buffered else ()
    torchrun = f"{BIN}/torchrun --nnodes 4 --nproc-per-node 2 --node-rank %n --master-addr n1"
    return {
        "ranktop": ("ranktop", "run", "--plain", "-H", hosts, "-n", "2", *ours, script),
        "mpirun": (
            *(program("mpirun.openmpi", "openmpi-bin"), "--allow-run-as-root", "--tag-output"),
            *("--bind-to", "none", "-H", slots, "-n", "8", python, script),
        ),
        "pdsh + torchrun": (
            *(program("pdsh", "pdsh"), "-S", "-R", "ssh", "-w", hosts),
            f"cd {user.project}; OMP_NUM_THREADS=1 {torchrun} {script}",
        ),
    }


def sound_lines(path):
    """Those that are whole, under their own rank's tag and in its order."""
    last, sound = [-1] * 8, 0
    with open(path, "rb") as out:
        for match in filter(None, map(_TAGGED.fullmatch, out)):
            rank, number = int(match[1]), int(match[2])
            sound += number > last[rank]
            last[rank] = number
    return sound


def race(user, work, entrants, rounds, count_lines=False):
    """In turns, so that a busy moment weighs on all. The first round warms the caches."""
    seconds, broken = {name: [] for name in entrants}, dict.fromkeys(entrants, 0)
    for _ in range(rounds + 1):
        for name, command in entrants.items():
            seconds[name].append(timed(user, *command))
            broken[name] += 8 * LINES - sound_lines(user.project / "out") if count_lines else 0
            user.await_nothing_left()
            shutil.rmtree(user.home, ignore_errors=True)
    print(work)
    for name, (first, *times) in seconds.items():
        ratio = median(seconds["ranktop"][1:]) / median(times)
        lost = f", {broken[name] / (rounds + 1):.0f} lines broken or lost" * count_lines
        print(f"  {name}: {spread(times)} s{lost}; ranktop takes {ratio:.2f}x that", end="")
        print(f"; the first round took {first:.2f} s", flush=True)


def main(parts, rounds, only_mpirun):
    with user_with_hosts() as user:
        for part in parts or _ROUNDS:
            script = f"{part}.py"
            user.write(script, {"empty": "", "flood": FLOOD, "blocks": BLOCKS}[part])
            entrants = commands(user, script)
            if only_mpirun or part != "empty":
                del entrants["pdsh + torchrun"]
            if part == "flood" and not only_mpirun:
                entrants["ranktop, buffered"] = commands(user, script, buffered=True)["ranktop"]
            way = "line by line" if part == "flood" else "in blocks of 1,000"
            work = "An empty job" if part == "empty" else f"2 million lines of 100 bytes, {way}"
            race(user, work, entrants, rounds or _ROUNDS[part], count_lines=part != "empty")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", choices=[[], *_ROUNDS])
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--only-mpirun", action="store_true")
    main(**vars(parser.parse_args()))
