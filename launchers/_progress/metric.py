"""The job's own metric, which takes the place of the loss."""

from __future__ import annotations

import re

from ...probes._diagnosis.losses.lines import BEFORE_VALUE, COUNT, NUMBER, Name, Reading, count
from .._spec.metric import parts_of


class Metric:
    def __init__(self, pattern: str) -> None:
        texts, fields = parts_of(pattern)
        if not fields:
            self.name = pattern.strip()
            source = rf"(?<![\w/.-]){_literal(pattern)}{BEFORE_VALUE}(?P<value>{NUMBER})"
        else:
            self.name = next(field for field in fields if field not in ("step", "total"))
            groups = [
                f"(?P<{field}>{COUNT})(?!\\d)" if field != self.name else f"(?P<value>{NUMBER})"
                for field in fields
            ]
            # An atomic group, as Python 3.10 writes one: no line can make the search go back.
            pieces = [
                "".join(
                    f"(?=(?P<gap{n}_{m}>.*?{_literal(piece)}))(?P=gap{n}_{m})"
                    if m
                    else _literal(piece)
                    for m, piece in enumerate(text.split("..."))
                )
                for n, text in enumerate(texts)
            ]
            source = r"(?<![\w.])" + r"\s*".join(
                part for pair in zip(pieces, [*groups, ""], strict=True) for part in pair
            )
        self.word = max(re.findall(r"\w+", " ".join(texts).lower()), key=len, default="")
        self._pattern = re.compile(source)

    def correct(self, reading: Reading, line: str) -> None:
        """The line's loss still shows that its step is the training's."""
        reading.says_training |= reading.loss is not None
        reading.loss, reading.eval_loss, reading.rank = None, None, Name.NONE
        if found := self._pattern.search(line.lower()):
            reading.loss, reading.name, reading.rank = float(found["value"]), "own", Name.PLAIN
            fields = found.groupdict()
            if "step" in fields:
                reading.counter, reading.step = "own", count(fields["step"])
                reading.total = count(fields.get("total"))
            elif reading.is_evaluation:
                reading.step = None
            reading.is_evaluation = reading.is_summary = False


def _literal(text: str) -> str:
    return r"\s+".join(map(re.escape, text.lower().split()))
