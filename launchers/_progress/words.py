"""A training's progress in words."""

from __future__ import annotations

from .values import Progress


def number(value: float) -> str:
    return f"{value:.4g}"


def seconds(value: float) -> str:
    if value < 0.9995:
        return f"{1000 * value:.3g} ms"
    return f"{value:.3g} s" if value < 999 else f"{value:,.0f} s"


def _of(done: int, total: int | None) -> str:
    return f"{done:,}/{total:,}" if total else f"{done:,}"


def steps(progress: Progress, word: str = "") -> str:
    """As "120/200" or "epoch 2, 29/50", with the word before the step."""
    epoch, step = progress.epoch, progress.step
    parts = [] if epoch is None else [f"epoch {_of(epoch, progress.total_epochs)}"]
    parts += [] if step is None else [f"{word} {_of(step, progress.total_steps)}".lstrip()]
    return ", ".join(parts)


def time_left(progress: Progress) -> str:
    if progress.seconds_left is None:
        return ""
    minutes, seconds = divmod(int(progress.seconds_left), 60)
    hours, minutes = divmod(minutes, 60)
    amounts = ((hours // 24, "d"), (hours % 24, "h"), (minutes, "min"), (seconds, "s"))
    first = next((place for place, (amount, _) in enumerate(amounts) if amount), -1)
    span = " ".join(f"{amount} {unit}" for amount, unit in amounts[first:][:2])
    return f"{'about ' * progress.is_estimate}{span} left{' in the epoch' * progress.left_in_epoch}"


def in_a_line(progress: Progress) -> str:
    values = ((progress.metric, progress.loss), ("eval loss", progress.eval_loss))
    losses = (f"{name} {number(value)}" for name, value in values if value is not None)
    parts = (steps(progress, "step"), time_left(progress), *losses, progress.speed)
    return ", ".join(filter(None, parts))
