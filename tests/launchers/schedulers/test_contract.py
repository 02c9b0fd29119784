"""What every scheduler owes, against a real one."""

import asyncio
import os
import shlex

import pytest

from ranktop.launchers._errors import UserError
from ranktop.launchers._schedulers import slurm_request
from ranktop.launchers._schedulers.base import State
from ranktop.launchers._schedulers.slurm import SlurmScheduler
from ranktop.launchers._spec.job import Job, Slurm
from ranktop.launchers._transports.command import output_of
from tests.cluster.needs import until

ALL_NODES = Job(("true",), "/", hosts=(), slurm=Slurm(nodes=2, args=("--exclusive",)))


@pytest.fixture
def make_scheduler(slurm, cluster, tmp_path):
    """Slurm's commands are found on PATH, and run on the test cluster's login node."""
    (commands := tmp_path / "login-node").mkdir()
    for name in ("sbatch", "salloc", "squeue", "scancel", "scontrol", "srun"):
        line = shlex.join([*cluster.prefix(), str(slurm.bin / name)])
        in_a_job = f'[ "$SLURM_JOB_ID" ] && exec {slurm.bin / name} "$@"'
        (commands / name).write_text(f'#!/bin/sh\n{in_a_job}\nexec {line} "$@"\n')
        (commands / name).chmod(0o700)
    environment = {
        "PATH": f"{commands}:{os.environ['PATH']}",
        "SLURM_CONF": str(slurm.config),
        "SQUEUE_PARTITION": "other",
        "SCANCEL_STATE": "SUSPENDED",
    }

    def make(name, run=output_of):
        (tmp_path / name).mkdir(exist_ok=True)
        return SlurmScheduler(environment, tmp_path / name, run)

    return make


async def test_nodes_are_granted_reached_and_given_back(make_scheduler):
    calls = []

    async def counting(*argv, **options):
        calls.append(argv[0])
        return await output_of(*argv, **options)

    first, told = make_scheduler("first"), asyncio.Queue()
    held = await first.allocate(ALL_NODES, "first", lambda _: None)
    assert (held.state, held.nodes) == (State.RUNNING, "n[1-2]")
    resumed = await make_scheduler("first").allocate(ALL_NODES, "first", lambda _: None, True)
    assert resumed.id == held.id

    pipe = await first.transport(held.id, "n2").open(login=False)
    pipe.write(b"uname -n; exit\n")
    assert await pipe.read(100) == b"n2\n"
    await pipe.close()

    second = make_scheduler("second")
    waiting = asyncio.create_task(second.allocate(ALL_NODES, "second", told.put_nowait))
    ids = [held.id, (await told.get()).id, "999999"]
    found = await make_scheduler("third", counting).status(ids)
    assert [found[each].state for each in ids] == [State.RUNNING, State.QUEUED, State.ENDED]
    assert (calls, await first.why_ended(held.id)) == (["squeue"], None)

    assert await first.release()
    assert (await waiting).id == ids[1]
    assert (await first.why_ended(held.id)).state == "CANCELLED"
    assert await second.cancel(ids[1])
    assert (await second.status(ids))[ids[1]].state.is_final


async def test_a_refusal_is_passed_on_and_silence_ends_no_job(make_scheduler):
    async def silent(*argv, **options):
        return 124, f"{argv[0]} did not answer"

    job = Job(("true",), "/", hosts=(), slurm=Slurm(args=("--partition=absent",)))
    with pytest.raises(UserError, match=r"(?i)invalid partition"):
        await make_scheduler("first").allocate(job, "first", lambda _: None)
    cut_off = make_scheduler("second", silent)
    assert (await cut_off.status(["1"]), await cut_off.why_ended("1")) == ({}, None)
    assert not await cut_off.cancel("1")


@pytest.mark.slow
@pytest.mark.waits
async def test_nodes_that_nobody_releases_are_given_back_once_they_are_idle(
    make_scheduler, slurm, monkeypatch
):
    """A step outlasts the limit, which is 4 s here."""
    monkeypatch.setattr(slurm_request, "LOOK_EVERY", 1)
    monkeypatch.setattr(slurm_request, "_MARGIN", 4)
    job = Job(("true",), "/", hosts=(), slurm=Slurm(nodes=1, keep=0))
    slurm("salloc --no-shell -N 2 --exclusive 2>&1")
    (before,) = slurm.jobs()
    told = asyncio.Queue()
    asking = asyncio.create_task(make_scheduler("first").allocate(job, "first", told.put_nowait))
    held = (await told.get()).id
    asking.cancel()
    step = (
        f"until srun -Q --jobid={held} sleep 6 2>/dev/null; do squeue -h | grep -q . || exit; done"
    )
    assert slurm(f"scancel {before}; {step}; squeue -h -j {held} -o %T") == "RUNNING"
    until(lambda: not slurm.jobs(), "the end of the idle job")


async def test_an_arrays_last_task_outlives_its_siblings(make_scheduler, slurm):
    """Its id is also the array's."""
    script = "'[ $SLURM_ARRAY_TASK_ID = 0 ] || sleep 600'"
    array = slurm(f"sbatch --parsable -o /dev/null --array=0-1 --wrap {script}")
    states = f"squeue -h -t all -j {array} -o %T"
    until(lambda: sorted(slurm(states).split()) == ["COMPLETED", "RUNNING"])
    assert await make_scheduler("first").why_ended(array) is None


async def test_every_command_goes_to_the_cluster_that_was_asked(tmp_path):
    """Elsewhere the id is another job. A second cluster would need a database."""
    calls = []

    async def noting(*argv, **options):
        calls.append(argv)
        return 0, "CLUSTER: far\n7|RUNNING|None|N/A|n1" if argv[0] == "squeue" else ""

    (sbatch := tmp_path / "sbatch").write_text(
        "#!/bin/sh\necho Submitted batch job 7 on cluster far"
    )
    (srun := tmp_path / "srun").write_text("#!/bin/sh\necho srun $1")
    for program in (sbatch, srun):
        program.chmod(0o700)
    environment = {"PATH": f"{tmp_path}:/bin"}
    job = Job(("true",), "/", hosts=(), slurm=Slurm(args=("-M", "far")))
    await SlurmScheduler(environment, tmp_path, noting).allocate(job, "run", lambda _: None)
    later = SlurmScheduler(environment, tmp_path, noting)
    pipe = await later.transport("7", "n1").open(login=False)
    step = (await pipe.read(100)).decode().split()
    await pipe.close()
    assert await later.release()
    made = {argv[:2] for argv in (*calls, tuple(step))} - {("srun", "--version")}
    assert made == {(name, "--clusters=far") for name in ("squeue", "scontrol", "srun", "scancel")}


async def test_a_slurm_that_is_too_old_is_refused_before_anything_is_asked_of_it(tmp_path):
    async def old(*argv, **options):
        return 0, "slurm-wlm 21.08.5"

    scheduler = SlurmScheduler({}, tmp_path, old)
    with pytest.raises(UserError, match=r"Slurm 21\.08\.5, and ranktop needs 22\.05"):
        await scheduler.allocate(ALL_NODES, "run", lambda _: None)
    with pytest.raises(UserError, match=r"needs 22\.05"):  # In the user's own allocation.
        await scheduler.transport("7", "n1").open(login=False)
    assert not list(tmp_path.iterdir())
