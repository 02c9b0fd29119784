"""The Python API, as a sweep script and a notebook use it."""

import json
import re
import subprocess
import sys
import textwrap

import pytest

import ranktop.launchers
from tests.cluster.hosts import CHECKOUT

PAGE = (CHECKOUT / "docs/api.md").read_text()
SWEEP, EXPLAIN = re.findall(r"(?s)```python\n(.*?)```", PAGE)
# With the highest rate it fails as NCCL does where P2P is broken, until that is turned off.
TRAIN = """
    import os, sys
    if sys.argv[2] == "1e-2" and not os.environ.get("NCCL_P2P_DISABLE"):
        print("n:1:1 [0] transport/p2p.cc:275 NCCL WARN Cuda failure "
              "'peer access is not supported between these two devices'")
        sys.exit(1)
    print("trained at", sys.argv[2])
"""
PRELUDE = """
import asyncio, json, os, signal, sys, threading
import psutil, pytest
from ranktop.launchers import Host, Run, UserError, launch, load_job
"""


def python(user, script, prelude=PRELUDE):
    """In a process of its own, with no terminal."""
    path = user.write("script.py", prelude + textwrap.dedent(script))
    done = subprocess.run(
        user.command(sys.executable, path, "--token", "s3cret-s3cret"),
        cwd=user.project,
        env=user.env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        start_new_session=True,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout


def test_the_sweep_on_the_page_runs(alone):
    alone.write("train.py", TRAIN)
    out = python(alone, SWEEP, prelude="")
    assert "lr 1e-2: p2p-failure" in out
    for number, lr in enumerate(("1e-2", "1e-3", "1e-4"), 1):
        assert f"train-{number} succeeded. Its last line: ['trained at {lr}']" in out
    assert [attempt["state"] for attempt in alone("attempts --json train-1").events()] == [
        "failed",
        "succeeded",
    ]
    alone.await_nothing_left()


def test_the_explanation_on_the_page_runs(alone):
    alone.write("slurm-1234.out", "[rank1]: torch.OutOfMemoryError: CUDA out of memory.\n")
    assert python(alone, EXPLAIN, prelude="").startswith("gpu-out-of-memory (1,)")


def test_the_page_type_checks_and_a_mistake_does_not(tmp_path):
    mistakes = "from ranktop.launchers import Run, lunch\nRun.open('a').wait('1')\n"
    for name, text in {"sweep": SWEEP, "saved": EXPLAIN, "mistakes": mistakes}.items():
        (tmp_path / f"{name}.py").write_text(text)
    command = [sys.executable, "-m", "mypy", "--cache-dir", tmp_path, *tmp_path.glob("*.py")]
    out = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True).stdout
    errors = re.findall(r"(\w+)\.py:(\d+): error", out)
    assert errors == [("mistakes", "1"), ("mistakes", "2")], out


def test_every_public_name_is_on_the_page_and_loads_only_when_asked_for(alone):
    for name in ranktop.launchers.__all__:
        assert getattr(ranktop.launchers, name).__name__ == name and f"`{name}" in PAGE
    script = "import sys, ranktop.launchers\nprint(*(m for m in sys.modules if 'ranktop.' in m))"
    assert python(alone, script, prelude="").split() == ["ranktop.launchers"]


def test_a_running_event_loop_and_threads_are_left_as_they_were(alone):
    alone.write("other/job.py", "import os; print(os.getcwd(), os.environ['N'])")
    alone.write("other/ranktop.toml", '[jobs.j]\ncommand = "job.py"')
    script = """
        def snapshot():
            me = psutil.Process()
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            own = list(sys.argv), os.getcwd(), dict(os.environ), threading.active_count()
            return handlers, own, me.cmdline(), me.children(), me.num_fds()

        def one(n):
            run = launch(load_job("j", folder="other", env={"N": n}))
            lines[n] = [event["text"] for event in run.events() if event["type"] == "log"]
            assert run.wait() == run.state == "succeeded" and run.findings() == []

        async def cell():
            before = snapshot()
            threads = [threading.Thread(target=one, args=(n,)) for n in (1, 2)]
            for thread in threads:
                thread.start()
            one(0)
            for thread in threads:
                thread.join()
            assert snapshot() == before
            assert not {"textual", "ranktop.tui"} & set(sys.modules)

        lines = {}
        asyncio.run(cell())
        assert lines == {n: [f"{os.getcwd()}/other {n}"] for n in range(3)}, lines
    """
    python(alone, script)
    alone.await_nothing_left()


def test_a_run_outlives_its_script_and_is_opened_retried_and_stopped(alone):
    alone.write("job.py", "import os, time; print(os.getenv('A'), os.getenv('B')); time.sleep(600)")
    python(alone, "launch(load_job(command='job.py', env={'A': 1}))")
    script = """
        with pytest.raises(UserError, match="no run with the id 'job'"):
            Run.open("job")
        run = Run.open("job-1")
        with pytest.raises(TimeoutError):
            run.wait(0.1)
        with pytest.raises(UserError, match="no fix 'nothing'"):
            run.retry(fixes=["nothing"])
        assert run.state == "running"
        run.retry(env={"A": None, "B": 2})
        assert next(e["text"] for e in run.events() if e["type"] == "log") == "None 2"
        run.stop()
        assert run.state == "stopped"
        print(json.dumps(list(run.events())))
    """
    assert json.loads(python(alone, script)) == alone("attach --json").events()
    alone.await_nothing_left()


def test_waiting_and_events_go_on_through_a_restart_and_secrets_stay_hidden(alone):
    alone.write(
        "job.py",
        """
        import os, time
        print(os.environ["HF_TOKEN"])
        while not os.path.exists("go"):
            time.sleep(0.05)
        raise SystemExit(os.environ["RANKTOP_ATTEMPT"] == "1")
        """,
    )
    script = """
        job = load_job(command="job.py", max_restarts=1, env={"HF_TOKEN": "s3cret-s3cret"})
        run = launch(job)
        events = run.events()
        first = next(events)
        open("go", "w").close()
        assert run.wait() == "succeeded"
        events = [first, *events]
        assert [e["state"] for e in events if e["type"] == "end"] == ["failed", "succeeded"]
        print(job, events)
    """
    assert "s3cret" not in python(alone, script)


def test_a_refused_launch_raises_and_leaves_no_run(user):
    script = """
        with pytest.raises(UserError, match="n1: .*/nowhere"):
            launch(load_job(command="count.py", hosts=[Host("n1", 1)], cwd="/nowhere"))
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        with pytest.raises(UserError, match="would not reach the ranks on n1"):
            launch(load_job(command="count.py", hosts="n1"))
    """
    python(user, script)
    assert not list(user.home.glob("runs/*"))


@pytest.mark.slow
def test_waiting_outlasts_a_killed_supervisor_and_ctrl_c_leaves_the_job_running(user):
    user.write("job.py", "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)")
    script = """
        run = launch(load_job(command="job.py", hosts=["n1", "n2"], nproc_per_node=1))
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            run.wait()
        assert run.state == "running"
    """
    python(user, script)
    (supervisor,) = user.processes("_runs.supervisor")
    supervisor.kill()
    user.touch("go")
    python(user, "assert Run.open('job-1').wait() == 'succeeded'")
    user.await_nothing_left()


def test_ctrl_c_during_a_launch_cancels_it(alone):
    script = """
        setup = f"kill -INT {os.getpid()}; sleep 600"
        with pytest.raises(KeyboardInterrupt):
            launch(load_job(command="count.py", setup=setup))
        assert Run.open("count-1").wait() == "stopped"
    """
    python(alone, script)


@pytest.mark.slow
def test_a_run_that_a_check_blocks_has_failed_with_a_fix(user, story_d):
    script = """
        run = launch(load_job(command="train.py", hosts="n[1-2]", nproc_per_node=1))
        cause = run.findings()[0]
        assert (run.state, cause.kind) == ("failed", "wrong-interface")
        run.retry(fixes=[cause.fixes[0].id])
        assert run.state in ("running", "succeeded")
        run.stop()
    """
    python(user, script)


@pytest.mark.slow
def test_a_launch_returns_while_slurm_queues_it(user, slurm):
    script = """
        run = launch(load_job(command="count.py", nodes=1, slurm_arg="--begin=now+1hour"))
        assert run.state == "queued"
        run.stop()
        assert run.state == "stopped"
    """
    python(user, script)
    user.await_nothing_left()


def test_a_stop_after_a_success_ends_what_was_left_running_before_it_returns(alone):
    alone.write(
        "job.py",
        """
        import subprocess
        helper = subprocess.Popen(["sleep", "600"])
        open("helper.pid", "w").write(str(helper.pid))
        """,
    )
    script = """
        run = launch(load_job(command=["job.py"], nproc_per_node=1))
        assert run.wait() == "succeeded"
        helper = psutil.Process(int(open("helper.pid").read()))
        run.stop()
        assert not helper.is_running() or helper.status() == psutil.STATUS_ZOMBIE
    """
    python(alone, script)
    alone.await_nothing_left()
