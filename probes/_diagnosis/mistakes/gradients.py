"""Warns of a job whose ranks each train a model of their own. The hook judges most of it."""

from __future__ import annotations

from collections.abc import Sequence
from math import isclose

from msgspec.structs import replace

from ..._findings import Finding, Fix, manual_fix
from ..._observations import Counted, Counts, NodeEvent, Started, Unsynced
from ..._text import name_ranks
from ..facts import stacks
from ..facts.attempt import AttemptFacts
from .scene import subject

_KIND = "gradients-not-synced"
_ON_PURPOSE = "separate-models"
_PASSES_TO_SAVE = 100  # The ranks of an ensemble don't all save in the same step.
_CALL_WRAPPER = manual_fix(
    "sync-gradients",
    "Train through the DDP wrapper",
    "In the training step, call what DistributedDataParallel returned, as in model(batch). "
    "model.module, a reference to the unwrapped model and a method other than forward all bypass "
    "it. Keep those for saving and evaluation.",
)
_WRAP = manual_fix(
    "sync-gradients",
    "Wrap the model in DistributedDataParallel",
    "Set model = DistributedDataParallel(model), or pass the model to your framework's prepare() "
    "or setup(), and train through the result. Build the optimizer from that model's parameters.",
)

_LEAVE_NO_SYNC = manual_fix(
    "sync-gradients",
    "Leave no_sync before each optimizer step",
    "Make the last forward and backward pass before each step outside no_sync(), with "
    "require_backward_grad_sync on. Only those passes average what has accumulated.",
)
_WRAP_UNFROZEN = manual_fix(
    "sync-gradients",
    "Wrap the model again after unfreezing",
    "DDP averages only the parameters that require a gradient when it is made. After you unfreeze "
    "any, set model = DistributedDataParallel(model.module) on every rank, with the same options. "
    "Or leave requires_grad on from the start, and give those parameters a learning rate of 0 "
    "until they are to train.",
)
_WRAP_LAST = manual_fix(
    "sync-gradients",
    "Wrap the model after its last change",
    "DDP averages only the parameters that the model has when it is wrapped. Add or replace layers "
    "before that, or afterwards set model = DistributedDataParallel(model.module) on every rank, "
    "with the same options.",
)
_SAME_RATE = manual_fix(
    "sync-gradients",
    "Give every rank the same learning rate",
    "Step the scheduler on every rank, and load its state on every rank when you resume. If it "
    "takes a metric, as ReduceLROnPlateau does, average the metric with dist.all_reduce first.",
)


def _warning(facts: AttemptFacts, ranks: tuple[int, ...], summary: str, fix: Fix) -> Finding:
    return Finding(
        id=_KIND,
        kind=_KIND,
        severity="warning",
        confidence="likely",
        ranks=ranks,
        hosts=facts.hosts_of(ranks),
        summary=summary,
        fixes=(fix,),
    )


def _has_succeeded(facts: AttemptFacts, rank: int) -> bool:
    exited = facts.ranks[rank].exited
    return bool(exited and exited.exit_code == 0 and not exited.asked_by)


class GradientDetector:
    name = "gradients"

    def __init__(self) -> None:
        self._training: dict[int, Counts] = {}  # Kept, because a rank that is killed sends none.
        self._unequal: Finding | None = None  # The weights stay apart when the rates meet again.
        self._has_new_rates = False

    def observe(self, facts: AttemptFacts, host: str, event: NodeEvent) -> None:
        if isinstance(event, Counted):
            self._note(event.rank, event.counts)
        elif isinstance(event, Started) and event.rank is not None:
            self._training.pop(event.rank, None)

    def update(self, facts: AttemptFacts, host: str, now: float) -> None:
        for reading in facts.readings[host].ranks:
            counts = reading.progress and reading.progress.counts
            last = facts.ranks[reading.rank].last_counts  # Newer than the heartbeats before it.
            if counts and (not last or counts.backward > last.backward):
                self._note(reading.rank, counts)

    def _note(self, rank: int, counts: Counts) -> None:
        known = self._training.get(rank)
        if counts.backward and counts is not known:
            self._has_new_rates |= not known or counts.rates != known.rates
            self._training[rank] = counts

    def findings(self, facts: AttemptFacts, now: float) -> list[Finding]:
        if len(self._training) < 2:
            return []
        if self._has_new_rates:
            self._has_new_rates = False
            self._unequal = self._unequal or self._unequal_rates(facts)
        found = self._unsynced(facts) or self._left_out(facts) or self._unequal
        return [found] if found else []

    def _unsynced(self, facts: AttemptFacts) -> Finding | None:
        if not all(counts.unsynced for counts in self._training.values()):
            return None
        ranks = tuple(sorted(self._training))
        apart = {rank: own for rank in ranks if (own := self._training[rank].unsynced)}
        first = self._training[ranks[0]]
        assert first.unsynced
        place = stacks.at_place(first.backward_at)
        if first.unsynced.in_no_sync:
            fix, why = _LEAVE_NO_SYNC, f"The backward pass{place} is always under no_sync"
        elif first.unsynced.is_wrapped:
            fix = _CALL_WRAPPER
            why = f"The model is wrapped in DDP, but the backward pass{place} bypasses the wrapper"
        else:
            fix, why = _WRAP, f"The weights of the backward pass{place} are in no DDP wrapper"
        shown = stacks.show(first.backward_at)
        summary = (
            f"No gradient was averaged in {first.unsynced.steps} steps, so the weights of "
            f"{name_ranks(ranks)} diverge. {why}"
        )
        evidence = (facts.ranks[ranks[0]].evidence("stack", shown),) if shown else ()
        found = replace(_warning(facts, ranks, summary, fix), evidence=evidence)
        has_finished = all(_has_succeeded(facts, rank) for rank in ranks)
        # Local SGD trains under no_sync too, but has averaged by its end.
        if first.unsynced.is_wrapped or (first.unsynced.in_no_sync and has_finished):
            return found
        if sign := self._sign_of_one_model(facts, apart):
            return replace(found, summary=f"{summary}. {sign}")
        if len({each.model_file for each in apart.values()} - {None}) == len(ranks):
            return None
        summary += ". If that is meant, as in an ensemble or local SGD, nothing is wrong"
        # With the warning's id, a later warning takes its place and doesn't resolve it.
        return replace(found, kind=_ON_PURPOSE, severity="info", summary=summary)

    def _sign_of_one_model(self, facts: AttemptFacts, apart: dict[int, Unsynced]) -> str:
        """A job that keeps only one rank's model takes the others' for the same."""
        savers = [rank for rank, each in apart.items() if each.model_file]
        files = {apart[rank].model_file for rank in savers}
        if len(files) != 1:
            return ""
        if len(savers) == len(apart):
            return f"All ranks save their models to one file, {files.pop()}"
        due = max(apart[rank].saved_at for rank in savers) + _PASSES_TO_SAVE
        keep_nothing = all(
            not apart[rank].has_results
            and (self._training[rank].backward > due or _has_succeeded(facts, rank))
            for rank in apart.keys() - set(savers)
        )
        saves = subject(savers, "saves its model", "save their models")
        return f"Only {saves}, so the other ranks' training is lost" if keep_nothing else ""

    def _left_out(self, facts: AttemptFacts) -> Finding | None:
        ranks = tuple(sorted(self._training))
        left_out = self._training[ranks[0]].left_out
        if not left_out or not all(counts.left_out for counts in self._training.values()):
            return None
        others = f" and {left_out.count - 1} more" if left_out.count > 1 else ""
        if left_out.was_frozen:
            fix, why = _WRAP_UNFROZEN, "was frozen when the model was wrapped"
        else:
            fix, why = _WRAP_LAST, "was added after the model was wrapped"
        summary = (
            f"The optimizer steps the parameter {left_out.name}{others}, whose gradients DDP does "
            f"not average, so the weights of {name_ranks(ranks)} diverge. {left_out.name} {why}"
        )
        return _warning(facts, ranks, summary, fix)

    def _unequal_rates(self, facts: AttemptFacts) -> Finding | None:
        ranks = tuple(sorted(self._training))
        for first in self._training[ranks[0]].rates:
            step = first.joins, first.backward, first.collectives, len(first.values)
            unequal = (
                (rank, one, other)
                for rank in ranks[1:]
                for rates in self._training[rank].rates
                if (rates.joins, rates.backward, rates.collectives, len(rates.values)) == step
                for one, other in zip(first.values, rates.values, strict=True)
                if not isclose(one, other, rel_tol=1e-4)
            )
            for rank, one, other in unequal:
                summary = (
                    f"The ranks' learning rates differ, so their weights diverge although DDP "
                    f"averages the gradients. At backward pass {first.backward}, rank {ranks[0]} "
                    f"had {one:g} and rank {rank} had {other:g}"
                )
                return _warning(facts, ranks, summary, _SAME_RATE)
        return None

    def final(self, facts: AttemptFacts, now: float, known: Sequence[Finding]) -> list[Finding]:
        return self.findings(facts, now) if len(self._training) > 1 else list(known)

    def enrich(self, facts: AttemptFacts, finding: Finding) -> Finding:
        return finding
