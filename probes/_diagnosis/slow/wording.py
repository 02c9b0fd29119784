"""Puts a loss of time into words, with its advice. `profile` uses the same."""

from __future__ import annotations

from collections.abc import Mapping
from math import ceil
from statistics import median
from typing import NamedTuple

from ..._findings import Evidence, Finding, Fix, manual_fix
from ..._text import capitalised, name_ranks, name_some

KINDS = {
    "input": "slow-input",
    "checkpoint": "slow-checkpoint",
    "gc": "gc-pauses",
    "cpu": "cpu-starved",
}
LEAST = {"input": 0.2, "checkpoint": 0.1, "gc": 0.1, "cpu": 0.2}  # The share that is reported.
ACTIVITY = {
    "input": "waiting for batches",
    "checkpoint": "saving checkpoints",
    "gc": "in Python's garbage collector",
    "cpu": "waiting for a CPU core",
}
_LARGEST = 0.98  # A share of 1 only means that no sample has found the rest.


class Loss(NamedTuple):
    part: str
    share: float  # Of the job's time.
    ranks: tuple[int, ...]
    place: str = ""  # As "train.py:12".
    reason: str = ""  # It continues the summary's first sentence.
    measured: tuple[str, ...] = ()
    fixes: tuple[Fix, ...] = ()  # In place of the part's general advice.


def from_shares(
    shares: Mapping[int, Mapping[str, float]],
    hosts: Mapping[int, str],
    places: Mapping[str, str] | None = None,
) -> list[Finding]:
    """Takes the share of its time that each rank loses to each part. The largest loss is first."""
    losses = []
    for part, least in LEAST.items():
        lost = {rank: own[part] for rank, own in shares.items() if own.get(part, 0) >= least}
        if lost:
            place = (places or {}).get(part, "")
            losses.append(Loss(part, median(lost.values()), tuple(sorted(lost)), place))
    return [finding(loss, hosts) for loss in sorted(losses, key=lambda loss: -loss.share)]


def finding(loss: Loss, hosts: Mapping[int, str]) -> Finding:
    """`hosts` has every rank of the job."""
    own = tuple(dict.fromkeys(hosts[rank] for rank in loss.ranks))
    share, first = min(loss.share, _LARGEST), loss.ranks[0]
    summary = f"The job loses {share:.0%} of its time {ACTIVITY[loss.part]}"
    if loss.place:
        summary += f" at {loss.place}"
    if len(loss.ranks) < len(hosts):
        summary += f", in {name_ranks(loss.ranks)} on {name_some(own)}"
    if loss.reason:
        summary += f": {loss.reason}"
    return Finding(
        id=KINDS[loss.part],
        kind=KINDS[loss.part],
        severity="warning",
        confidence="likely",
        ranks=loss.ranks,
        hosts=own,
        summary=f"{summary}. {gain(share)}",
        time_lost=round(share, 3),
        evidence=tuple(Evidence("pace", first, hosts[first], text) for text in loss.measured),
        fixes=loss.fixes or advice(loss.part, share),
    )


def advice(part: str, share: float) -> tuple[Fix, ...]:
    return {
        "input": (more_workers(share, None), CHEAPER_BATCHES),
        "checkpoint": (_SAVE_IN_BACKGROUND, _save_less_often(share)),
        "gc": (_FREEZE, _COLLECT_TOGETHER),
        "cpu": (MORE_CORES,),
    }[part]


def more_workers(share: float, has_workers: bool | None) -> Fix:
    share = min(share, _LARGEST)
    times = ceil(1.2 / (1 - share))  # With a margin, as batches differ.
    how = {
        False: f"the DataLoader has no workers, so give it `num_workers={times}` or more",
        True: f"give the DataLoader {times} times its `num_workers`",
        None: "raise the DataLoader's `num_workers`, or load ahead in other processes",
    }[has_workers]
    return manual_fix(
        "more-workers",
        "Load more batches at once",
        f"{capitalised(how)}. In Hugging Face's Trainer that is `dataloader_num_workers`. If "
        "that doesn't help, the storage is the limit: copy the data to the node's own disk.",
    )


def _save_less_often(share: float) -> Fix:
    times = max(2, ceil(share / (1 - min(share, _LARGEST)) / 0.03))
    return manual_fix(
        "save-less-often",
        "Save less often",
        f"With {times} times as many steps between checkpoints, they would take 3% of the time. "
        "A crash then costs more steps.",
    )


CHEAPER_BATCHES = manual_fix(
    "cheaper-batches",
    "Do less work for each batch",
    "Decode, resize or tokenize the data once, before training, and store the result.",
)
MORE_CORES = manual_fix(
    "more-cores",
    "Give the job more cores",
    "Each rank needs a core, and so does each DataLoader worker that is busy. Get more cores, or "
    "run fewer ranks or workers on the node.",
)
COOLING = manual_fix(
    "check-cooling",
    "Check the cooling and the power",
    "`nvidia-smi -q -d PERFORMANCE,TEMPERATURE,POWER` has the limits.",
)
NEIGHBOURS = manual_fix(
    "find-neighbours", "See what else runs on the node", "`top` on the node shows it."
)
_SAVE_IN_BACKGROUND = manual_fix(
    "save-in-background",
    "Save in the background",
    "Use `torch.distributed.checkpoint.async_save` or Lightning's `AsyncCheckpointIO`. Or save "
    "to the node's own disk, and copy the file from there.",
)
_FREEZE = manual_fix(
    "freeze-objects",
    "Keep the collector off long-lived objects",
    "Call `gc.freeze()` once the data and the model are loaded, and take any `gc.collect()` out "
    "of the training loop.",
)
_COLLECT_TOGETHER = manual_fix(
    "collect-together",
    "Collect seldom, and on all ranks at once",
    "Call `gc.disable()` before training, and `gc.collect()` on every rank each 1,000 steps. "
    "Objects that refer to each other, and their tensors, then stay in memory for that long.",
)


def gain(lost: float) -> str:
    """Of under a twentieth that remains, too few samples tell how much it is."""
    times = f"about {1 / (1 - lost):.1f}" if lost < 0.95 else "many"
    return f"It could run {times} times as fast"
