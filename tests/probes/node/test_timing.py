"""The hook's account of a rank's time."""

import gc
import subprocess
import sys
import time

import pytest

from ranktop.probes._node.inrank.timing import cores, totals
from ranktop.probes._node.inrank.timing.collector import CollectorTimer
from ranktop.probes._node.inrank.timing.parts import part_of
from ranktop.probes._node.inrank.training.steps import Steps

SITE = "/env/lib/python3.11/site-packages/"
MODULE = "torch/nn/modules/module.py:_call_impl"
LOADER = "torch/utils/data/dataloader.py:__next__"
REDUCE = "torch/distributed/distributed_c10d.py:all_reduce"


def stack(tmp_path, line, *frames):
    """A frame without a file is the script's, and one that ends in * is a generator."""
    script = tmp_path / "train.py"
    script.write_text(line + "\n")
    places = []
    for frame in ("main", *frames):
        file, _, name = frame.rpartition(":")
        code = (lambda: (yield)) if name.endswith("*") else (lambda: None)
        file = SITE + file if file else str(script)
        places.append((code.__code__.replace(co_filename=file, co_name=name.rstrip("*")), 1))
    return places


@pytest.mark.parametrize(
    ("part", "line", "frames"),
    [
        ("input", "", [LOADER, "__getitem__", MODULE]),
        ("input", "", ["accelerate/data_loader.py:__iter__", REDUCE]),
        ("input", "x = data[torch.randint(9, (4,))]", ["get_batch"]),
        ("input", "text = file.read()", ["shards*"]),
        ("input", "for x in native_loader:", []),
        ("compute", "", ["training_steps*", MODULE]),
        ("compute", "", ["torch/autograd/graph.py:_engine_run_backward"]),
        ("compute", "total += loss.item()", []),
        ("communication", "", [MODULE, REDUCE]),
        ("communication", "", [REDUCE, "torch/serialization.py:save"]),
        ("communication", "work.wait()", []),
        ("checkpoint", "", ["torch/serialization.py:save"]),
        ("checkpoint", "", ["transformers/trainer.py:_save_checkpoint", REDUCE]),
        ("compute", "", ["torch/utils/checkpoint.py:checkpoint", MODULE]),
        ("other", "", ["torch/serialization.py:load"]),
        ("other", "", [MODULE, "torch/_dynamo/convert_frame.py:__call__", MODULE]),
        ("other", "log(step)", []),
    ],
)
def test_a_stack_is_sorted_into_its_part(tmp_path, part, line, frames):
    assert part_of(stack(tmp_path, line, *frames)) == part


def test_training_in_a_generator_is_no_input_and_an_import_hides_none(tmp_path):
    *outer, (code, line) = stack(tmp_path, "environment.step()", "episodes*")
    assert part_of([*outer, (code.replace(co_names=("backward",)), line)]) == "other"
    importing = code.replace(co_filename="<frozen importlib._bootstrap>")
    assert part_of([(importing, 1), *stack(tmp_path, "", LOADER)]) == "input"


def test_steps_are_counted_on_where_passes_are_too_quick_to_look():
    steps = Steps()
    for number in range(401):
        steps.on_pass(number * 0.01, number % 4 == 0 if number < 50 or number % 7 == 0 else None)
    assert (steps.passes, steps.count) == (401, 100)
    assert steps.usual_seconds() == pytest.approx(0.04)


class Rank:
    """A letter is a sample, 0.1 s after the last. | is a backward pass; E begins a loader."""

    def __init__(self, tmp_path, monkeypatch):
        self.steps, self.now = Steps(), 1.0
        monkeypatch.setattr(totals.COUNTS, "steps", self.steps)
        monkeypatch.setattr(totals, "monotonic", lambda: self.now)
        monkeypatch.setattr(totals.COLLECTOR, "start", lambda: None)
        frames = {"i": LOADER, "c": MODULE, "s": "torch/serialization.py:save"}
        self.stacks = {letter: stack(tmp_path, "", frame) for letter, frame in frames.items()}
        self.totals = totals.Totals()

    def does(self, story):
        for letter in f"|c{story}|c":
            if letter == "|":
                self.steps.on_pass(self.now, True)
            elif letter == "E":
                self.steps.on_loader()
            else:
                self.now += 0.1
                self.totals.sample(self.stacks[letter])
        return self.totals.read()


@pytest.mark.parametrize(
    ("story", "input", "passes"),
    [
        ("|iic|iic", 0.4, 3),
        ("|iic|Eiiiiiic|iic", 0.4, 3),  # An epoch begins, or an evaluation.
        ("|iic|iciciicic|iic", 0.4, 3),  # An evaluation without a DataLoader.
        ("|Eiic|Eiic|Eiic", 0.4, 3),  # `next(iter(loader))` in each step.
    ],
)
def test_evaluations_and_the_starts_of_epochs_are_left_out(
    tmp_path, monkeypatch, story, input, passes
):
    read = Rank(tmp_path, monkeypatch).does(story)
    assert (read["input"], read["passes"], read["input_at"]) == (input, passes, "train.py:1")
    assert read["seconds"] == pytest.approx(0.1 * (story.count("i") + story.count("c")))


def test_checkpoints_are_measured_from_the_end_of_the_first(tmp_path, monkeypatch):
    saves = Rank(tmp_path, monkeypatch).does("|ssssssss" + "|c|c|c|Escs" * 2)["saves"]
    assert (saves["count"], saves["seconds"], saves["within"]) == (2, 0.4, 1.2)


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, (1.5, "a/")),
        ("0::/not/shown", {"cpu.max": "200000 100000"}, (2, "")),
        ("0::/", {"cpu.max": "max 100000"}, None),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/a",
            {"cpu/a/cpu.cfs_quota_us": "50000", "cpu/a/cpu.cfs_period_us": "100000"},
            (0.5, "cpu/a/"),
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_tightest_quota_counts(tmp_path, memberships, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    expected = expected and (expected[0], f"{tmp_path}/{expected[1]}cpu.stat")
    assert cores.quota(str(tmp_path), memberships) == expected


INTERRUPTED = """
import gc, signal, time
from ranktop.probes._node.inrank.timing.collector import CollectorTimer
timer = CollectorTimer()
gc.disable()
heap = [[] for _ in range(500_000)]
timer.start()
began = time.monotonic()
gc.collect()
assert 0 < timer.seconds() <= time.monotonic() - began
signal.signal(signal.SIGALRM, signal.default_int_handler)
try:
    signal.setitimer(signal.ITIMER_REAL, 0.002)
    for _ in range(20):
        gc.collect()
except KeyboardInterrupt:
    print("interrupted")
"""


def test_a_collection_is_timed_and_swallows_no_interrupt():
    done = subprocess.run([sys.executable, "-c", INTERRUPTED], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("interrupted\n", "")


def test_a_collection_counts_while_a_finaliser_lets_another_thread_run():
    class Cycle:
        def __del__(self):
            time.sleep(0.05)
            seen.append(timer.seconds() - before)

    timer, seen, callbacks = CollectorTimer(), [], gc.callbacks[:]
    try:
        timer.start()
        before, cycle = timer.seconds(), Cycle()
        cycle.own = cycle
        del cycle
        gc.collect()
    finally:
        gc.callbacks[:] = callbacks
    assert timer.seconds() - before >= seen[0] >= 0.05
