"""Each job runs under plain ssh with torchrun and under ranktop, on a host with two GPUs."""

import shlex
import signal
import subprocess
from textwrap import dedent

import psutil
import pytest

from tests.cluster.needs import program, until
from tests.cluster.user import BIN
from tests.differential.jobs import JOBS, PRELUDE
from tests.scenarios.test_lifecycle import ranktop_behind

pytestmark = pytest.mark.slow
HOST = "g1"


def prepare(user, name, job):
    user.write(f"{name}/job.py", PRELUDE + dedent(job.python))
    return user.write(f"{name}/job.sh", job.shell).parent


def await_ready(folder, job):
    until(lambda: all((folder / f"ready-{rank}").exists() for rank in range(job.ranks)))


def what_is_left(folder, job):
    if job.last_file:
        until(lambda: (folder / job.last_file).exists() and (folder / job.last_file).read_text())
    files = (path for path in folder.iterdir() if path.is_file() and path.stem != "job")
    return {path.name: path.read_text() for path in files}


def under_torchrun(user, job):
    folder = prepare(user, "torchrun", job)
    script = "--no-python bash job.sh" if job.shell else "job.py"
    line = job.line or f"torchrun --standalone --nproc-per-node {job.ranks} {script}"
    remote = f"cd {folder}; export PATH={BIN}:$PATH; exec {line} 2>&1"
    command = user.command(program("ssh", "openssh-client"), "-nF", user.cluster.ssh_config, HOST)
    ssh = subprocess.Popen([*command, remote], env=user.env, stdout=subprocess.PIPE, text=True)
    if job.then:
        await_ready(folder, job)
        here = (p for p in psutil.process_iter(["cwd", "name"]) if p.info["cwd"] == str(folder))
        launcher = min(here, key=lambda process: process.create_time())
        launcher.send_signal(signal.SIGINT if job.then == "interrupt" else signal.SIGTERM)
    lines = ssh.communicate(timeout=200)[0].splitlines()
    return {"lines": lines, "files": what_is_left(folder, job), "succeeded": ssh.returncode == 0}


def under_ranktop(user, job):
    folder = prepare(user, "ranktop", job)
    line = job.line or ("bash job.sh" if job.shell else "job.py")
    options = f"--cwd {folder} --setup 'PATH={BIN}:$PATH'" + f" -n {job.ranks}" * (not job.line)
    viewer = user.spawn(f"run --json -H {HOST} {options} --", *shlex.split(line))
    if job.then:
        await_ready(folder, job)
        ranktop_behind(viewer).send_signal(signal.SIGINT) if job.then == "interrupt" else user(
            "stop"
        )
    result = user.finish(viewer)
    assert result.status in (0, 1), result
    user.await_nothing_left()
    logs = sorted(user.home.glob("runs/*/attempt-1/*.log"))
    ranks_too = (log for log in logs if job.line or log.name.startswith("rank-"))
    lines = [line for log in ranks_too for line in log.read_text().splitlines()]
    return {"lines": lines, "files": what_is_left(folder, job), "succeeded": result.status == 0}


def is_own(line):
    return line.startswith("> ")


@pytest.mark.parametrize("name", JOBS)
def test_a_job_does_what_it_does_under_torchrun(user, name):
    job = JOBS[name]
    theirs, ours = under_torchrun(user, job), under_ranktop(user, job)
    if not job.line:  # Whatever else a rank prints, such as a traceback, it prints there too.
        others = {line.replace("/torchrun/", "/ranktop/") for line in theirs["lines"]}
        assert not {line for line in ours["lines"] if not is_own(line)} - others
    for seen in (theirs, ours):
        own = list(filter(is_own, seen["lines"]))
        seen["lines"] = sorted(own) if job.ranks > 1 or job.line else own
    assert theirs["lines"] or theirs["files"], "the job must leave something to compare"
    for difference in job.differences:
        found = theirs.pop(difference.aspect), ours.pop(difference.aspect)
        assert found == (difference.torchrun, difference.ranktop), difference.reason
    assert ours == theirs
