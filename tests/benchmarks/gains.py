"""The gain that a profile predicts, beside the real one: `gains [LOOP:CAUSE...]`."""

import re
import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.cluster.hosts import CHECKOUT
from tests.cluster.user import User

JOB = Path(__file__).with_name("jobs") / "causes.py"
CASES = ("ddp:input", "ddp:checkpoint", "ddp:gc", "trainer:input", "lightning:gc")


def profiled(user, loop, *words, seconds=10):
    python = sys.executable if loop == "ddp" else CHECKOUT / ".venv-frameworks/bin/python"
    shutil.copy(JOB, user.project)
    user.start(f"-n 2 --python {python} {JOB.name} {loop}", *words)
    for rank in (0, 1):
        user.await_log(rank, "ready")
    result = user(f"profile --json --seconds {seconds}")
    user("stop --grace 0")
    assert result.status == 0, result
    return result


def main(*cases):
    with tempfile.TemporaryDirectory() as folder, closing(User(Path(folder))) as user:
        for loop, cause in (case.split(":") for case in cases or CASES):
            slow, fixed = profiled(user, loop, cause), profiled(user, loop, cause, "fixed")
            before, after = (r.events("profile")[0]["step_seconds"] for r in (slow, fixed))
            first = slow.findings[0]
            predicted = re.search(r"([\d.]+) times as fast", first["summary"])[1]
            print(
                f"{loop}: {first['kind']}, {predicted} times as fast. A step went from "
                f"{before * 1000:.0f} to {after * 1000:.0f} ms, {before / after:.2f} times. "
                f"Findings afterwards: {[each['kind'] for each in fixed.findings]}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
