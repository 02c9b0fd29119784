"""What is known of a training's progress. Whatever is unsure is None."""

from __future__ import annotations

import math
from typing import NamedTuple

from msgspec import Struct


class Progress(Struct, frozen=True):
    step: int | None = None  # As the log counts, which may be within the epoch.
    total_steps: int | None = None
    epoch: int | None = None
    total_epochs: int | None = None
    loss: float | None = None
    metric: str = "loss"  # What `loss` is, which the job's own pattern may change.
    eval_loss: float | None = None
    speed: str | None = None
    seconds_left: float | None = None
    is_estimate: bool = False  # Whether ranktop worked `seconds_left` out.
    left_in_epoch: bool = False  # Whether it is only until this epoch's end.

    @property
    def is_nan(self) -> bool:
        return self.loss is not None and not math.isfinite(self.loss)

    def to_json(self) -> dict[str, str | float | None]:
        """JSON has no NaN."""
        return {
            "step": self.step,
            "total_steps": self.total_steps,
            "epoch": self.epoch,
            "loss": None if self.is_nan else self.loss,
            "metric": self.metric,
            "seconds_left": self.seconds_left,
        }


class Point(NamedTuple):
    attempt: int
    step: int  # Counted through the epochs. If the log has no steps, the losses are counted.
    value: float  # A loss, or the seconds that a step took.
    time: float = 0  # 0 where it is unknown.
