"""Why a job is slow, from made-up counters. tests/recordings has real jobs."""

from collections import Counter

import pytest

from ranktop.probes._devices import DeviceUse, GpuReading
from ranktop.probes._diagnosis.slow.wording import from_shares
from ranktop.probes._findings import Finding
from ranktop.probes._observations import Group, Progress, RankReading, Readings, Started
from ranktop.probes._timing import Cores, Saves, Timing
from tests.probes.diagnosis.job import HOSTS, Job

PARTS = ("input", "compute", "communication", "checkpoint", "gc", "other")
ALL = (0, 1, 2, 3)


class Training(Job):
    """A step computes for 0.1 s. A cost is in seconds a step, for all ranks or by rank."""

    def __init__(self, utilization=None, cpu=50, **cores):
        super().__init__()
        self.utilization, self.cpu, self.throttled = utilization, cpu, ()
        self.cores = {"allowed": 8, "first": 0, "of_node": 8, **cores}
        self.sums, self.more = [Counter() for _ in ALL], [{} for _ in ALL]
        self.raised = []

    def train(self, seconds, **costs):
        costs = {"compute": 0.1, **costs}
        own = [
            {k: c.get(r, 0) if isinstance(c, dict) else c for k, c in costs.items()} for r in ALL
        ]
        times = [sum(each.get(part, 0) for part in PARTS) for each in own]
        for _ in range(seconds):
            for sums, each, time in zip(self.sums, own, times, strict=True):
                sums.update({part: cost / max(times) for part, cost in each.items()})
                sums.update(seconds=1, steps=1 / max(times), communication=1 - time / max(times))
            self.tick()
        return self.findings()

    def pause(self, seconds, part=None):
        """One long wait. Without a part it is an evaluation."""
        for _ in range(seconds):
            self.tick()
        for sums in self.sums:
            sums.update({"seconds": seconds, part: seconds})

    def tick(self):
        self.now += 1
        for host in "ab":
            ranks = [self.reading(rank) for rank in ALL if HOSTS[rank] == host]
            load = None if self.utilization == "unknown" else self.utilization
            gpus = [
                GpuReading(
                    r.rank % 2,
                    f"GPU-{host}{r.rank % 2}",
                    utilization=load,
                    throttled=("heat",) * (r.rank in self.throttled),
                )
                for r in ranks
                if r.gpus
            ]
            self.diagnosis.observe_readings(host, Readings(tuple(ranks), tuple(gpus)), self.now)
        self.raised += [found for found in self.findings() if found not in self.raised]

    def findings(self):
        return [found for found in super().findings() if found.detector == "speed"]

    def reading(self, rank):
        sums, has_gpu = self.sums[rank], self.utilization is not None
        periods = {"periods": 10 * self.now, "throttled": 9 * self.now}
        cores = Cores(self.now, sums["waited"], **self.cores, **periods)
        steps = int(sums["steps"])
        parts = {part: sums[part] for part in ("seconds", *PARTS)}
        timing = Timing(**parts, passes=steps, steps=steps, cores=cores, **self.more[rank])
        progress = Progress(groups=(Group("0", steps),), timing=timing)
        gpus, devices = (rank % 2,) * has_gpu, DeviceUse(cuda_started=has_gpu)
        return RankReading(rank, self.cpu, gpus=gpus, devices=devices, progress=progress)

    def why_straggles(self, rank):
        found = Finding(id="s", kind="straggler", ranks=(rank,), summary="It is slow")
        (speed,) = (each for each in self.diagnosis.detectors if each.name == "speed")
        return speed.enrich(self.diagnosis.facts, found).summary


def only(findings, kind):
    (found,) = findings
    assert (found.kind, found.severity) == (kind, "warning")
    return found


def test_slow_input_gives_the_share_the_gain_and_the_workers():
    job = Training()
    job.more = [{"has_workers": False, "input_at": "data.py:7"}] * 4
    found = only(job.train(200, input=0.3), "slow-input")
    assert found.summary == (
        "The job loses 75% of its time waiting for batches at data.py:7. "
        "It could run about 4.0 times as fast"
    )
    assert "num_workers=5" in found.fixes[0].instructions
    assert job.raised == [found]


@pytest.mark.parametrize("part", ["input", "gc"])
@pytest.mark.parametrize(("busy", "lost"), [(99, None), ("unknown", None), (70, 30), (10, 50)])
def test_time_is_lost_only_as_far_as_the_gpu_is_idle(part, busy, lost):
    found = Training(busy).train(60, **{part: 0.1})
    assert [f"loses {lost}%" in each.summary for each in found] == [True] * bool(lost)


def test_a_pipelines_first_stage_may_read_while_a_later_one_is_the_limit():
    assert Training().train(90, input={0: 0.1}, compute={0: 0.05, 1: 0.3, 2: 0.2, 3: 0.2}) == []
    assert only(Training().train(90, input={0: 0.3}), "slow-input").ranks == (0,)


def test_warm_up_one_long_wait_and_evaluations_are_no_loss_and_no_slowdown():
    job = Training()
    job.train(4, input=1, gc=1)
    for part in ("gc", None, "input", None, None):
        job.train(70, input=0.01)
        job.pause(90, part)
    assert job.raised == []


@pytest.mark.parametrize(
    ("saves", "lost"),
    [
        (Saves(4, 40, 160, 5), "25%"),
        (Saves(1, 900, 3600, 5), "25%"),
        (Saves(1, 20, 40, 5), None),  # As when a script saves once early on, to try it.
        (Saves(4, 40, 160, 900), None),
        (Saves(4, 40, 4000, 5), None),
    ],
)
def test_checkpoints_count_from_one_to_the_next(saves, lost):
    job = Training(utilization=100)
    job.more[0] = {"saves": saves}
    found = [(each.ranks, f"loses {lost}" in each.summary) for each in job.train(60)]
    assert found == [((0,), True)] * bool(lost)


@pytest.mark.parametrize("in_turn", [True, False])
def test_collections_in_different_steps_add_up(in_turn):
    job = Training()
    for _ in range(30):
        for rank in ALL:
            job.more[rank] = {"gc_pauses": ((int(job.sums[0]["steps"]) + 1 + rank * in_turn, 0.3),)}
        job.train(5, gc=0.006)
    assert ["loses 24%" in each.summary for each in job.findings()] == [True] * in_turn


@pytest.mark.parametrize(
    ("job", "fix", "words"),
    [
        ({"allowed": 1}, "widen-affinity", "gives 2 ranks 1 of the node's 8 cores"),
        ({"quota": 1}, "raise-cpu-quota", "quota is 1 core for 2 ranks"),
        ({"threads": 8, "cpu": 400}, "fewer-threads", "8 threads in each rank"),
        ({"utilization": 40, "cpu": 400}, "more-cores", "keep all 8 cores busy"),
        ({"utilization": 100, "cpu": 400}, None, ""),
        ({"cpu": 400}, None, ""),  # A job on the CPU is meant to use it all.
        ({"allowed": 2, "threads": 2, "cpu": 20}, None, ""),  # Others have the cores.
        ({"quota": 4, "cpu": 20}, None, ""),
    ],
)
def test_a_want_of_cores_is_reported_where_it_is_the_jobs_own_doing(job, fix, words):
    found = Training(**job).train(60, waited=0.05)
    assert [(each.kind, each.fixes[0].id) for each in found] == [("cpu-starved", fix)] * bool(fix)
    assert all(words in each.summary and "loses 50%" in each.summary for each in found)
    if fix == "fewer-threads":
        assert found[0].fixes[0].env["*"]["OMP_NUM_THREADS"] == "4"


def test_workers_without_cores_are_not_told_to_become_more():
    job = Training(utilization=30, allowed=1, workers_waiting=0.8)
    job.more = [{"has_workers": True}] * 4
    assert "loses 53%" in only(job.train(60, input=0.2), "cpu-starved").summary


@pytest.mark.parametrize(
    ("costs", "words"),
    [
        ({"input": {2: 0.1}}, "Rank 2 spends 50% of its time waiting for batches"),
        ({"gc": {2: 0.1}}, "garbage collector"),
        ({"checkpoint": {2: 0.1}}, "saving checkpoints"),
        ({"input": {2: 0.1}, "waited": {2: 0.08}}, "waiting for a CPU core"),
        ({"input": 0.1, "other": {2: 0.1}}, None),
    ],
)
def test_a_straggler_says_what_it_does_more_than_the_others(costs, words):
    job = Training()
    job.train(15, **costs)
    assert words in job.why_straggles(2) if words else job.why_straggles(2) == "It is slow"


def test_a_straggler_and_a_slowdown_name_a_throttled_gpu():
    job = Training(utilization=100)
    job.train(60)
    job.throttled = (2,)
    found = only(job.train(45, compute=0.2), "slowdown")
    assert (found.ranks, found.fixes[0].id) == ((2,), "check-cooling")
    assert "GPU is throttled (heat)" in job.why_straggles(2)


@pytest.mark.parametrize("healthy_for", [60, 4000])
def test_a_slowdown_says_since_when_by_how_much_and_what_changed_until_it_ends(healthy_for):
    job = Training()
    job.train(healthy_for + 1)
    job.train(300, input={3: 0.1})
    (found,) = (each for each in job.raised if each.kind == "slowdown")
    assert found.summary == (
        f"Since about step {int(10 * healthy_for + 10)} of this attempt, steps take 2.0 times as "
        "long: 200 ms, and 100 ms before. Each step now spends 100 ms more waiting for batches "
        "in rank 3"
    )
    assert job.train(90) == []


def test_a_slowdown_by_the_nodes_other_users_is_only_a_note():
    job = Training()
    job.train(60)
    (found,) = job.train(60, compute=0.3, waited=0.2)
    assert (found.kind, found.severity) == ("slowdown", "info")
    assert "other processes have taken the cores" in found.summary


def test_a_loss_that_begins_late_has_its_whole_share_from_the_first():
    job = Training()
    job.train(100)
    job.train(100, input=0.1)
    assert [each.summary[:17] for each in job.raised if each.kind == "slow-input"] == [
        "The job loses 50%"
    ]


def test_a_gradual_slowdown_is_found():
    job = Training()
    for stretch in range(60):
        job.train(10, other=stretch * 0.003)
    assert "the script's other lines" in only(job.findings(), "slowdown").summary


def test_phases_a_short_dip_and_another_program_are_no_slowdown():
    job = Training()
    for _ in range(5):
        job.train(40)
        job.train(20, compute=0.2)
    job.train(45, compute=0.2)
    job.train(200)
    job.tell(*(Started(job.now, rank, 200 + rank) for rank in ALL))
    job.sums = [Counter() for _ in ALL]
    job.train(100, compute=0.5)
    assert job.raised == []


def test_shares_become_findings_with_the_largest_first():
    found = from_shares({0: {"input": 0.3, "gc": 0.5}, 1: {"input": 0.01}}, {0: "a", 1: "b"})
    assert [(each.kind, each.ranks) for each in found] == [
        ("gc-pauses", (0,)),
        ("slow-input", (0,)),
    ]
