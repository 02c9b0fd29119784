"""Every screen and dialog as text, small and large, from runs and hosts that are made up here.

After a change that is meant: UPDATE_SNAPSHOTS=1, and read the difference.
"""

import asyncio
import os
import re
import time
from concurrent.futures import Future
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from ranktop.launchers._backends.planner import make_plan
from ranktop.launchers._config import trust
from ranktop.launchers._preflight.host_monitor import HostMonitor, HostStatus
from ranktop.launchers._prompts import Question
from ranktop.launchers._schedulers.slurm_nodes import parse_slurm
from ranktop.launchers._spec.hosts import Host
from ranktop.launchers._spec.job import Job
from ranktop.launchers._spec.plan import Master
from ranktop.launchers._store import records, requests
from ranktop.launchers._store.folder import RunFolder
from ranktop.launchers._store.journal import Journal
from ranktop.launchers._watch.watcher import Watcher
from ranktop.probes._devices import GpuProcess, GpuReading
from ranktop.probes._diagnosis.checks.report import Level, Report
from ranktop.probes._diagnosis.rules import fixes
from ranktop.probes._findings import Finding
from ranktop.probes._observations import NodeFacts
from ranktop.probes._watched import LogChunk, ProcessSnapshot
from ranktop.tui._app import RanktopApp
from ranktop.tui._dialogs.question import QuestionDialog
from ranktop.tui._picker import screen
from ranktop.tui._picker.app import PickerApp
from ranktop.tui._picker.choices import Form
from ranktop.tui._picker.last_choices import Choices
from ranktop.tui._watch_app import WatchApp
from tests.probes.diagnosis.test_external_job import AT_LOCK, IN_ALL_REDUCE, process
from tests.tui.picker.test_picker import SINFO
from tests.tui.runs import failing, text_of

SNAPSHOTS = Path(__file__).with_name("snapshots")
UPDATES = bool(os.environ.get("UPDATE_SNAPSHOTS"))
STACKS = """\
rank 42 on gpu5 at train.py:31:
  > /p/train.py:31 in main
        lock.acquire()

ranks 0-41, 43-63 on gpu0, gpu1, gpu2, gpu3 and 4 more at train.py:35:
    /env/torch/distributed/distributed_c10d.py:2810 in all_reduce
        work.wait()
    /env/torch/distributed/c10d_logger.py:81 in wrapper
  > /p/train.py:35 in main
        dist.all_reduce(grads["[/b]"])
"""
pytestmark = pytest.mark.parametrize(
    "size", [(80, 24), pytest.param((200, 50), marks=pytest.mark.slow)], ids=["80x24", "200x50"]
)


@pytest.fixture(autouse=True)
def nowhere(tmp_path, monkeypatch):
    """Nothing of this machine or this user may show."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    for name in ("XDG_CONFIG_HOME", "SLURM_JOB_ID", "TEXTUAL_THEME", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path.resolve()))
    monkeypatch.setenv("RANKTOP_HOME", str(tmp_path))


@asynccontextmanager
async def album(name, app, size):
    """Gives a function that presses keys, waits for a text, and compares the screen."""
    path = SNAPSHOTS / f"{name}-{size[0]}x{size[1]}.txt"
    parts = re.split(r"^== (.*)\n", "" if UPDATES else path.read_text(), flags=re.MULTILINE)
    known, shots = dict(zip(parts[1::2], parts[2::2], strict=True)), {}

    async def shoot(view, awaited, *keys):
        await pilot.press(*keys)
        deadline, settled = time.monotonic() + 60, 0
        while time.monotonic() < deadline and settled < 30:
            shot = re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", "YYYY-MM-DD hh:mm:ss", text_of(app))
            shot = re.sub(r"\d\d:\d\d:\d\d", "hh:mm:ss", shot)
            shot = re.sub(r"\b\d+:\d\d(?= )", "0:00", shot)
            shot = re.sub(r"\b\w{3} \d\d 0:00", "Jan 01 0:00", shot)
            shots[view] = "".join(f"{row.rstrip()}\n" for row in shot.split("\n"))
            if shots[view] == known.get(view):
                break
            settled += UPDATES and awaited in shot
            await asyncio.sleep(0.02)
        assert awaited in shots[view] and "\x1b" not in shots[view], shots[view]
        assert UPDATES or shots[view] == known[view]

    async with app.run_test(size=size) as pilot:
        yield shoot
    if UPDATES:
        path.write_text("".join(f"== {view}\n{shot}" for view, shot in shots.items()))
    assert UPDATES or list(shots) == list(known)
    assert "abcdefgh" not in "".join(shots.values())


async def test_a_run(recording, size):
    run = failing(recording)
    app = RanktopApp(run.run)
    async with album("run", app, size) as shoot:
        await shoot("run", "step 30")
        await shoot("search", "Search all ranks", "/")
        await shoot("merged", "step 19", "escape", "m", *"/p 1", "enter")
        await shoot("heat-map", "rank 42 on gpu5", "escape", "h")
        await shoot("lag", "[lag]", "shift+tab")
        await shoot("gpu", "power", "escape", "d")
        await shoot("training", "[training]", "tab")
        await shoot("placement", "✗8,9", "tab")
        await shoot("variables", "HF_TOKEN", "tab")
        await shoot("commands", "ssh -- HOST", "tab")
        await shoot("findings", "Mend it", "escape", "f")
        await shoot("stacks-awaited", "Asking the nodes", "p")
        assert requests.waiting(run.folder, requests.ShowStacks)
        requests.reply(run.folder, requests.ShowStacks(), requests.Reply(STACKS))
        await shoot("stacks", "c10d_logger.py")
        await shoot("own-frames", "lock.acquire()", "o")
        await shoot("retry", "By hand", "escape", "r")
        await shoot("edit", "Other options", "e")
        await shoot("attempts", "Got to", "escape", "escape", "a")
        await shoot("help", "Keys", "escape", "?")
        await shoot("stop", "interrupted", "escape", "x")
        await shoot("stop-for-canary", "for the canary?", "escape", "c")
        run.journal.add(records.End("stopped", None))
        order = requests.send_canary(run.folder)
        run.journal.add(records.Canary(None, order.id, "running"))
        for number, (change, state) in enumerate((("as is", "failed"), ("no P2P", "passed")), 1):
            trial = {"stage": "reducing", "change": change, "error": "[/dev/shm] is full"}
            run.journal.add(records.Canary(number, order.id, state, **trial, time=3))
        found = Finding(
            id="canary", kind="collective-hang", summary="P2P hangs", fixes=(fixes.DISABLE_P2P,)
        )
        run.journal.add(records.FindingRecord.of(found, 1))
        run.journal.add(records.Canary(None, order.id, "finished"))
        requests.remove_all(run.folder, requests.RunCanary)
        await shoot("ended", "■ stopped", "escape")
        run.folder.store_stacks(STACKS.replace("lock.acquire", "barrier.wait"))
        await shoot("saved-stacks", "barrier.wait()", "p")
        await shoot("canary", "P2P hangs", "escape", "c")
        await shoot("canary-closed", "■ stopped", "escape")
        app.push_screen(QuestionDialog(Question("gpu3", "Password: ", True)))
        await shoot("question", "Logging in to gpu3")


async def test_a_watched_job(tmp_path, monkeypatch, size):
    frozen = SimpleNamespace(time=time.time, monotonic=lambda: 1000.0)  # Or the readings age.
    for module in ("_watch.watched", "_store.recorder"):
        monkeypatch.setattr(f"ranktop.launchers.{module}.time", frozen)
    watcher = Watcher(Job(("-",), "/", (Host("a"), Host("b"))), None, tmp_path, once=True)
    lines = b"step 1 loss 2.5\nstep 2 loss 2.25\n"
    log = {"out": LogChunk("/w/out.log", 0, len(lines), True, 9)}
    stacks = {"a": {0: IN_ALL_REDUCE, 1: IN_ALL_REDUCE}, "b": {2: IN_ALL_REDUCE, 3: AT_LOCK}}
    for host, ranks in stacks.items():
        processes = tuple(
            process(rank, 4, stack=stack, idle_for=9, age=90, launcher="torchrun", logs=("out",))
            for rank, stack in ranks.items()
        )
        last = ProcessSnapshot(processes=processes, logs=log, no_gpu="no driver")
        watcher.take_snapshot(host, last, lines)
    await watcher.tick()
    try:
        async with album("watch", WatchApp(watcher), size) as shoot:
            await shoot("job", "step 2 loss")
            await shoot("findings", "Findings of t-100", "f")
            await shoot("stacks-awaited", "Asking the nodes", "p")
            watcher._update_jobs()
            await shoot("stacks", "lock.acquire()")
            await shoot("help", "never touched", "escape", "?")
            await shoot("palette", "key: h", "escape", "ctrl+p", *"heat map")
    finally:
        await watcher.close()


def done(result):
    future = Future()
    future.set_result(result)
    return future


def sight_of(host):
    if host == "localhost":
        return HostStatus(no_gpu="no driver")
    held = {"utilization": 90, "memory_used": 60 << 30}
    held["processes"] = (GpuProcess(7, user="ann", command="python sweep.py"),)
    idle = {"utilization": 0, "memory_used": 0, "power": 70, "temperature": 30}
    uses = (idle | held if host == "a" else idle, idle)
    gpus = (
        GpuReading(index, f"{host}{index}", "H100", memory_total=80 << 30, **use)
        for index, use in enumerate(uses)
    )
    return HostStatus(gpus=tuple(gpus))


@pytest.fixture
def made_up_hosts(monkeypatch):
    def watch(self, key, job, host):
        self.statuses[key] = sight_of(host.name)

    def plan(self, job):
        facts = [NodeFacts("python", "/p", "/spool")] * len(job.hosts)
        return done(make_plan(job, facts, Master("10.0.0.1", "29500"), "<run>", 1))

    def check(self, job):
        report = Report(["a", "b"], at_launch=False)
        for host in report.hosts:
            report.note(host, "python", "3.11")
            report.note(host, "shm", "64M" if host == "b" else "32G")
        summary, offered = "/dev/shm on b holds only 64M", (fixes.DISABLE_SHM,)
        report.fault("shm", Level.DOUBT, "shm-exhausted", ["b"], summary, offered)
        return done(report)

    async def slurm_nodes():
        return parse_slurm(SINFO, "bob|n1")

    for method in (watch, plan, check):
        monkeypatch.setattr(HostMonitor, method.__name__, method)
    monkeypatch.setattr(screen, "slurm_nodes", slurm_nodes)
    Path("ranktop.toml").write_text('[clusters.lab]\nhosts = "a,b"')
    trust.agree_to_all()
    Path("train.py").touch()


async def test_the_picker(made_up_hosts, size):
    journal = Journal(RunFolder.create(Job(("old.py",), "/p")).latest(), 1)
    journal.add(records.End("failed", None))
    journal.close()
    app = PickerApp(Choices(Form(command="train.py")), refusal="a: there is no folder /p")
    async with album("picker", app, size) as shoot:
        await shoot("refusal", "Nothing was started")
        await shoot("hosts", "3 GPUs free", "escape")
        await shoot("free", "How many free GPUs?", "2")
        await shoot("review", "holds only 64M", "enter", "enter")
        await shoot("add", "Add hosts", "escape", "+")
        await shoot("filter", "Filter", "escape", "/")
        await shoot("help", "untick all", "escape", "?")
        await shoot("demo", "$ ranktop demo", "escape", "d")
        await shoot("runs", "run again", "escape", "o")
        await shoot("again", "Run old-1 again", "r")
