"""What one line of a log says of a training. Its reader decides whether to believe it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import IntEnum

NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf)(?![\w…]|\.\d|\.…)"
COUNT = r"\d{1,3}(?:,\d{3}){1,3}(?!\d)|\d{1,12}"
BEFORE_VALUE = r"""["']?\]?\s{0,40}[:=|]?\s{0,40}["'\[]?(?:tensor\(\[?|np\.float\d+\()?"""
_OF = rf"(?:\s*(?:/|of)\s*(?P<total>{COUNT}))?"
_WHOLE = r"(?!\d|\.\d|%|[a-z])"
_EVALUATION = (
    r"val|valid\w*|eval\w*|test\w*|dev|predict(?:ing)?|sanity|sampling|inference|generating"
)
_QUALIFIER = rf"train\w*|total|avg|{_EVALUATION}"

_LOSS = re.compile(
    rf"(?<![\w/.-])(?P<name>(?:(?:{_QUALIFIER}|best|final|min|lm|average|mean) ){{0,2}}"
    rf"[\w/.-]{{0,40}}?loss(?:[/_ ](?:{_QUALIFIER}|step|epoch)){{0,2}})"
    rf"(?: is)?{BEFORE_VALUE}(?P<value>{NUMBER})"
)
_STEP = re.compile(
    r"(?:(?<![\w/.-])|(?<=train/)|(?<=trainer/))"
    r"(?P<word>(?:global|train|training|current|num)[_ ]?(?:steps?|updates|iters?)"
    r"|steps?|iters?|iterations?|itr?|batch(?:[_ ]idx)?|updates?)"
    rf"""(?P<between>["']?\s{{0,20}}[:=|#]?\s{{0,20}}["'\[(]?\s{{0,9}})(?P<step>{COUNT}){_WHOLE}{_OF}"""
)
_EPOCH = re.compile(
    r"""(?<![\w/.-])epoch(?:\(train\))?["']?\s{0,20}[:=|#]?\s{0,20}\[?\s*(?P<epoch>\d{1,6})"""
    r"(?!\d|\.\d|%)(?:\s*(?:/|of)\s*(?P<total>\d{1,6}))?\]?"
)
_FRACTION = re.compile(rf"(?<![\w/.:-])(?P<step>{COUNT})\s*/\s*(?P<total>{COUNT})(?![\w/.:-])")
_TQDM = re.compile(
    r"(?P<label>.*?)(?:\d{1,3}%\|[^|]*\|\s*(?P<step>[\d.]+\w?)/(?P<total>[\d.]+\w?)"
    r"|(?<!\S)(?P<count>\d+)[a-z]+|\|[^|]*\|\s*(?P<of_unknown>\d+)/\?) "
    r"\[[\d:]+(?:<(?P<left>[\d:]+|\?))?[,\]]"
)
_RICH = re.compile(
    r"(?P<label>.*?)(?:[━╸╺]+| {20}(?=[\d-]))(?: *\d+%)?"
    r"(?: *(?P<step>\d+)/(?P<total>\d+|\?|--))?"
    r"(?: +\[? ?\d+:\d\d:\d\d [•<] (?P<left>\d+:\d\d:\d\d))?"
)
_MAY_BE_RICH = re.compile(r"[━╸•]|-:--")
_LEFT = re.compile(
    r"\b(?:eta|remaining(?: time)?|time left)\W{1,3}(?:(\d{1,4}) days?, )?(\d{1,5}(?::\d\d){1,2})"
)
_SPEED = re.compile(
    r"(?<![\w.,])\d[\d,]*\.?\d* ?"
    r"(?:(?:it|steps?|batch|samples|tokens|tok|img|examples)/s|m?s/(?:it|step|batch))\b"
    r"|(?<=elapsed time per iteration \(ms\): )[\d.]+"
)
_EVALUATION_WORD = re.compile(
    rf"(?:(?<![\w/.=-])|\b(?:mode|phase|split|stage)=)(?:{_EVALUATION})(?![\w/=-]|\.\w)"
)
_EVALUATION_NAME = re.compile(rf"(?<![a-z])(?:{_EVALUATION})(?![a-z])|^(?:val|test)loss")
_EVALUATION_RUNTIME = re.compile(r"(?:eval|test|predict)_runtime")
_TRAINING_LABEL = re.compile(r"(?<![a-z])(?:train(?:ing)?|epoch|steps?|iter\w*|fine-?tuning)\b")
_OTHER_WORK = re.compile(r"load|sav|writ|generat|cach|token|process|map|filter|extract|split|shard")
_SUMMARY = re.compile(
    r"train metrics|^wandb:|\b(?:final|finished|completed?|done|summary|averaged"
    r"|best|resum(?:ed|ing)|restored|loaded|sav(?:ed|ing))\b"
    r"|\b(?:namespace|\w*config|cfg|args|\w*arguments|h\w*param\w*|options|settings) ?[:=(]"
)
_REFERENCE = re.compile(r"\b(?:at|from|to|for|after|every|until|per|of|max|total|warmup|best) $")
_PLAIN_NAME = re.compile(r"(?:train(?:ing)?[ /_])?loss(?:[ /_](?:train\w*|step))?")
_WHOLE_NAME = re.compile(
    r"(?:train\w*[ /_])?(?:total|lm|step|batch|reduced_train|avg|avr|average|mean|running)"
    r"(?: train\w*)?[ /_]loss|(?:train )?loss(?:/train)?[/_](?:total|avg)"
)


class Name(IntEnum):
    """How surely a loss of this name is the training's."""

    NONE = 0
    PART = 1  # As `mse_loss`: it counts only if it is the line's one loss.
    WHOLE = 2  # As `total_loss`.
    PLAIN = 3


@dataclass(slots=True)
class Reading:
    counter: str = ""  # What counts the steps: a word, or a bar's label.
    step: int | None = None
    total: int | None = None
    epoch: int | None = None
    total_epochs: int | None = None
    loss: float | None = None
    name: str = ""
    rank: Name = Name.NONE
    eval_loss: float | None = None
    seconds_left: float | None = None
    speed: str | None = None
    is_bar: bool = False
    says_training: bool = False  # By its label or its form, if not by a loss.
    is_setting: bool = False  # It has the form in which settings are printed too.
    is_evaluation: bool = False
    is_summary: bool = False  # Or settings, or a remark on another step.


def count(text: str | None) -> int | None:
    digits = (text or "").replace(",", "")
    return int(digits) if digits.isdecimal() and len(digits) <= 12 else None


def read(shown: str) -> Reading:
    line, reading = shown.lower(), Reading()
    first_loss = _read_losses(line, reading) if "loss" in line else len(line)
    bar = _TQDM.match(line) if " [" in line and ":" in line else None
    bar = bar or (_RICH.match(line) if _MAY_BE_RICH.search(line) else None)
    counted_at = _read_bar(bar, reading) if bar else _read_counters(line, reading)
    label = line[: counted_at if bar or reading.loss is None else first_loss]
    if _EVALUATION_WORD.search(label) or _EVALUATION_RUNTIME.search(line):
        reading.is_evaluation = True
        if reading.eval_loss is None and not bar:
            reading.eval_loss = reading.loss
    # "step 5 done" is a step like any other, but "done at step 5" is not.
    is_closing = "train_runtime" in line or _SUMMARY.search(line, 0, min(first_loss, counted_at))
    reading.is_summary = not bar and bool(is_closing)
    if reading.step is not None:
        if not bar and (left := _LEFT.search(line)):
            reading.seconds_left = 86400 * int(left[1] or 0) + _seconds(left[2])
        if "/" in line and (speed := _SPEED.search(line)):
            reading.speed = speed[0] if "/" in speed[0] else f"{speed[0]} ms/it"
    return reading


def _read_losses(line: str, reading: Reading) -> int:
    """Returns where the first one stands."""
    found, parts = list(_LOSS.finditer(line)), 0
    for loss in found:
        name = loss["name"]
        if re.search(r"(?<![a-z])(?:best|final|min)(?![a-z])", name):
            continue
        if _EVALUATION_NAME.search(name):
            is_first = reading.eval_loss is None
            reading.eval_loss = float(loss["value"]) if is_first else reading.eval_loss
            continue
        rank = _rank_of(name)
        parts += rank == Name.PART
        if rank > reading.rank:
            reading.loss, reading.name, reading.rank = float(loss["value"]), name, rank
    if reading.rank == Name.PART and parts > 1:
        reading.loss, reading.rank, reading.says_training = None, Name.NONE, True
    return found[0].start() if found else len(line)


def _rank_of(name: str) -> Name:
    if _PLAIN_NAME.fullmatch(name):
        return Name.PLAIN
    return Name.WHOLE if _WHOLE_NAME.fullmatch(name) else Name.PART


def _read_bar(bar: re.Match[str], reading: Reading) -> int:
    label, fields = bar["label"], bar.groupdict()
    words = " ".join(re.findall(r"[^\W\d]+", label.partition("loss")[0]))
    reading.is_bar = True
    step = count(fields["step"] or fields.get("count") or fields.get("of_unknown"))
    total = count(fields["total"])
    if epoch := _EPOCH.search(label):
        reading.epoch, reading.total_epochs = int(epoch["epoch"]), count(epoch["total"])
    elif re.fullmatch(r"(?:train\w* )?epochs?", words):
        reading.epoch, reading.total_epochs = step, total
        return len(label)
    is_training = bool(_TRAINING_LABEL.search(label)) and not _OTHER_WORK.search(words)
    if is_training or not words or reading.loss is not None:
        reading.step, reading.total = step, total
        reading.says_training |= is_training
        reading.counter = f"bar {words}" if words else f"bar of {total}"
        if (left := fields["left"]) and left != "?":
            reading.seconds_left = _seconds(left)
    return len(label)


def _read_counters(line: str, reading: Reading) -> int:
    """Returns where the step stands."""
    epoch = _EPOCH.search(line) if "epoch" in line else None
    if epoch and not _REFERENCE.search(line, max(0, epoch.start() - 8), epoch.start()):
        reading.epoch, reading.total_epochs = int(epoch["epoch"]), count(epoch["total"])
    has_loss = reading.loss is not None or reading.says_training
    steps = [
        step
        for step in _STEP.finditer(line)
        if has_loss or not _REFERENCE.search(line, max(0, step.start() - 8), step.start())
    ]
    # Where both are printed, an iteration is a part of a step.
    if step := min(steps, key=lambda s: (not s["total"], "step" not in s["word"]), default=None):
        reading.counter, reading.step = step["word"], count(step["step"])
        reading.total = count(step["total"])
        is_plural = step["word"].endswith("s")
        reading.is_setting = is_plural or not (step["total"] or step["between"].isspace())
        reading.says_training |= "|" in step["between"] and not is_plural  # A row of a table.
        if step["total"] or not has_loss or "step" in step["word"] or "iter" in step["word"]:
            return step.start()
    if has_loss or epoch:
        rest = _FRACTION.finditer(
            line, epoch.end() if epoch else 0, max(line.find("loss"), 0) or 99
        )
        if fraction := next(reversed(list(rest)), None):
            reading.counter, reading.is_setting = "fraction", False
            reading.step, reading.total = count(fraction["step"]), count(fraction["total"])
            return fraction.start()
    return step.start() if step else len(line)


def _seconds(clock: str) -> float:
    parts = reversed(clock.split(":")[-3:])
    return sum((count(part) or 0) * 60**place for place, part in enumerate(parts))
