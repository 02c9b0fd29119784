"""Masks secrets in text that is to leave the machine: known values, and all that looks like one."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from ..launchers._runs.folder import RunFolder
from ..launchers._runs.secrets import values_of
from ..launchers._secrets import secrets_in_variables
from ..probes._masking import MASK, Secrets, spans

_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)", re.DOTALL
)


class Masker:
    def __init__(self, values: Iterable[str]) -> None:
        self._known = Secrets(values)

    @classmethod
    def for_run(cls, run: RunFolder) -> Masker:
        """It knows the job's own secrets by value, wherever a log repeats them."""
        own = (value for attempt in run.attempts() for value in values_of(attempt))
        return cls([*own, *secrets_in_variables(os.environ)])

    def mask(self, text: str) -> str:
        text = _PRIVATE_KEY.sub(MASK, self._known.mask(text))
        for start, end in sorted(spans(text), reverse=True):
            text = text[:start] + MASK + text[end:]
        return text
