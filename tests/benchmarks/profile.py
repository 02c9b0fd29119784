"""What a profile costs a training step. docs/profile.md has the method."""

import json
import sys

from tests.benchmarks.hook import BATCHES, JOB
from tests.benchmarks.lab import spread, user_with_hosts

FRAMES = 60  # About as deep as a model's layers lie under Lightning.


def measured(user, batch, seconds):
    user.start(f"-H n1 -n 2 {JOB} {batch} {seconds} {FRAMES}")
    user.await_log(0, "ready")
    user("profile --seconds 600")  # It ends with the job.
    lines = user("logs --rank 0").out.split("\n")
    return next(json.loads(line) for line in lines if line.startswith("{"))


def main(rounds=5, seconds=5, *batches):
    with user_with_hosts() as user:
        for batch in batches or BATCHES:
            runs = [measured(user, batch, seconds) for _ in range(rounds)]
            shares = {name: [100 * run[name] for run in runs] for name in runs[0]}
            both = map(sum, zip(shares["passes"], shares["gil"], strict=True))
            print(
                f"a step of {spread([1000 * run['step'] for run in runs], 1)} ms: "
                f"{spread(list(both))}% is lost, {spread(shares['passes'])}% in its backward pass "
                f"and {spread(shares['gil'])}% in waiting for the GIL. The hook's thread takes "
                f"{spread(shares['thread'])}% of a core",
                flush=True,
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
