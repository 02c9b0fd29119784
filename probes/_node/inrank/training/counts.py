"""What a rank has done since it joined its group, for comparing it with the other ranks."""

from __future__ import annotations

import sys
from _thread import get_ident
from time import monotonic
from types import FrameType

from ...common.frames import describe, places_up_from
from ...common.light import Any, suppress
from ..recorder import groups
from ..wrapping import C10D, after_import, listen, listen_in
from .averaging import Averaging, Wrapper
from .blocks import loop_around
from .engine import on_backward
from .left_out import LeftOut
from .optimizers import Optimizers, learning_rates
from .steps import Steps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...common.frames import Places

_FIRST_PASSES = 256
_SLOW_PASS = 0.04
_PLACES_EVERY = 0.5
_FIRST_LOOK = 8  # DDP has settled its buckets by then.
_MOST_PASSES_BETWEEN_LOOKS = 400
_KEPT_RATES = 3  # The ranks' heartbeats come at different passes.
_MOST_RATES = 8
_MOST_NEW_GROUPS = 256
_LISTED_MEMBERS = 16


class _Counts:
    def __init__(self) -> None:
        self._optimizers, self._averaging = Optimizers(), Averaging()
        self._left_out, self._next_look = LeftOut(), _FIRST_LOOK
        self._rates: list[dict[str, Any]] = []
        self.steps = Steps()
        self._is_counting = self._is_listening = False
        self._backward = self._steps = self._thread = self._world_size = self._joins = 0
        self._at, self._has_all_steps = 0.0, True
        self._epoch_began: int | None = None
        self._places: Places = []  # Of a recent backward pass.
        self._places_at = 0.0
        self._new_groups: list[dict[str, Any]] = []

    def watch(self) -> None:
        averaging = self._averaging
        listen_in("torch.optim.optimizer", "Optimizer.add_param_group", self._on_optimizer)
        listen_in(
            "torch.utils.data.distributed", "DistributedSampler.__init__", averaging.on_sampler
        )
        listen_in(
            "torch.nn.parallel.distributed",
            "DistributedDataParallel._ddp_init_helper",
            averaging.on_wrapper,
        )
        # One is called for each pass over a DataLoader, and the other if its workers persist.
        for function in ("_get_distributed_settings", "_BaseDataLoaderIter._reset"):
            listen_in("torch.utils.data.dataloader", function, self._on_epoch)
        listen_in("accelerate.data_loader", "BatchSamplerShard.__init__", averaging.on_sampler)
        listen_in("torch.serialization", "_check_save_filelike", self._on_save)
        after_import(C10D, lambda c10d: listen(c10d, "_process_group_name", self._on_new_group))

    @property
    def wrappers(self) -> list[Wrapper]:
        return self._averaging.wrappers

    def joined(self, group: Any) -> None:
        self._backward, self._steps, self._new_groups = 0, 0, []
        self._epoch_began, self._has_all_steps = None, True
        self._left_out, self._next_look = LeftOut(), _FIRST_LOOK
        self._rates, self._world_size = [], group.size()
        self._joins += 1
        if self._is_counting:
            self._averaging.reset()
        elif group.size() > 1:
            self._listen()
            self._is_counting = True

    def read(self, is_still: bool) -> dict[str, Any] | None:
        """All but the numbers is needed only of a rank that has stopped."""
        if not self._is_counting:
            return None
        unsynced = self._averaging.found
        found: dict[str, Any] = {"backward": self._backward, "unsynced": unsynced}
        found["steps"] = self._steps if self._has_all_steps else None
        found["left_out"], found["rates"] = self._left_out.found, self._rates
        with suppress(Exception):
            if is_still or unsynced:
                own = [frame for frame in describe(self._places, with_source=True) if frame["own"]]
                found["backward_at"] = own[-1:]
            if is_still:
                found["new_groups"] = list(self._new_groups)
                found["epoch_began"] = self._epoch_began
                found["loop"] = _loop(self._places)
                found["has_evaluated"] = self._averaging.has_evaluated()
        return found

    def at_end(self) -> None:
        """While the rank's groups still exist. After an error, CUDA is best left alone."""
        has_failed = sys.exc_info()[0] not in (None, SystemExit) or hasattr(sys, "last_value")
        if self._thread == get_ident() and not has_failed:
            self._averaging.at_end()

    def _on_optimizer(self, optimizer: object, *_: object, **__: object) -> None:
        self._optimizers.add(optimizer)
        self._listen()

    def _listen(self) -> None:
        if not self._is_listening:
            self._is_listening = True
            on_backward(self._on_backward)

    def _on_backward(self, frame: FrameType) -> None:
        """All but the count takes tens of microseconds, which a job of quick passes would feel."""
        number = self._backward = self._backward + 1
        before, self._at = self._at, monotonic()
        has_time = self._at - before >= _SLOW_PASS or number <= _FIRST_PASSES
        if not self._is_counting:  # It trains alone.
            self.steps.on_pass(
                self._at, self._optimizers.stepped() is not None if has_time else None
            )
            return
        if number <= _FIRST_PASSES or self._at >= self._places_at + _PLACES_EVERY:
            self._places, self._thread = places_up_from(frame), get_ident()
            self._places_at = self._at
        is_wanted = number >= self._averaging.next_look
        if has_time or is_wanted:
            stepped = self._optimizers.stepped()
            self._steps += stepped is not None
            self.steps.on_pass(self._at, stepped is not None if self._optimizers else None)
            if is_wanted:
                self._averaging.before_backward(number, stepped)
        else:
            self._has_all_steps = False
            self.steps.on_pass(self._at, None)
        if number >= self._next_look or self._left_out.is_watching:
            self._look_at_parameters(number)

    def _look_at_parameters(self, number: int) -> None:
        is_due = number >= self._next_look  # At the same passes on every rank.
        if is_due:
            self._next_look = number + min(number // 2, _MOST_PASSES_BETWEEN_LOOKS)
        if wrappers := [each for each in self._averaging.wrappers if each.attributes()]:
            self._left_out.look(number, wrappers, self._optimizers.attributes())
            if is_due:
                self._note_rates(number, wrappers)

    def _note_rates(self, number: int, wrappers: list[Wrapper]) -> None:
        optimizers, rates = self._optimizers.attributes(), []
        for each in wrappers:
            if each.attributes()["process_group"].size() == self._world_size and any(each.times()):
                rates += learning_rates(optimizers, each.weights)
        if rates:
            collectives = sum(groups.counts().values())
            noted = {"backward": number, "collectives": collectives, "values": rates[:_MOST_RATES]}
            self._rates = [*self._rates[1 - _KEPT_RATES :], {**noted, "joins": self._joins}]

    def _on_save(self, file: object) -> None:
        """torch.save's first check has returned before it writes, so no traceback shows this."""
        self._averaging.on_save(sys._getframe(3), file, self._backward)

    def _on_epoch(self, *_: object, **__: object) -> None:
        self._epoch_began = self._backward
        self.steps.on_loader()

    def _on_new_group(self, ranks: Any, use_hashed_name: bool) -> None:
        """A group with a hashed name, as with `use_local_synchronization`, needs only members."""
        if not use_hashed_name and len(self._new_groups) < _MOST_NEW_GROUPS:
            members = sorted(map(int, ranks))
            self._new_groups.append({"ranks": members[:_LISTED_MEMBERS], "size": len(members)})


def _loop(places: Places) -> dict[str, Any] | None:
    """The innermost loop around a backward pass. It may be a framework's."""
    outside = [place for place in places if "/torch/" not in place[0].co_filename]
    loops = (loop_around(code.co_filename, line) for code, line in reversed(outside))
    return next(filter(None, loops), None)


COUNTS = _Counts()
