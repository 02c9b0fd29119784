"""What the hook costs a training step. docs/performance.md has the method."""

import json
import sys
from pathlib import Path

from tests.benchmarks.lab import spread, user_with_hosts

JOB = Path(__file__).with_name("jobs") / "steps.py"
BATCHES = (32, 4096, 16384)


def measured(user, option, batch, seconds):
    lines = user(f"run --json -H n1 -n 2 {option} {JOB} {batch} {seconds}").lines(0)
    return next(json.loads(line) for line in lines if line.startswith("{"))


def main(rounds=3, seconds=5, *batches):
    with user_with_hosts() as user:
        for batch in batches or BATCHES:
            for option in ("-e SETTLE=35", "", "--no-hook"):
                runs = [measured(user, option, batch, seconds) for _ in range(rounds)]
                shares = {name: [100 * run[name] for run in runs] for name in runs[0]}
                both = map(sum, zip(shares["passes"], shares["gil"], strict=True))
                print(
                    f"a step of {spread([1000 * run['step'] for run in runs], 1)} ms {option}: "
                    f"{spread(list(both), 3)}% is lost, {spread(shares['passes'], 3)}% in its "
                    f"backward pass and {spread(shares['gil'], 3)}% in waiting for the GIL"
                )
                if option != "--no-hook":
                    print(f"  the hook's thread: {spread(shares['thread'], 3)}% of a core")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
