"""Types with the bounds that a node's readings must keep. msgspec checks them as it decodes."""

from typing import Annotated, TypeVar

from msgspec import Meta

_T = TypeVar("_T")
MAX_RANKS = 1 << 18
MAX_GPUS = 128
MAX_ITEMS = 1024
MAX_NAME = 1024
MAX_TEXT = 64 << 10
MAX_NUMBER = (1 << 63) - 1
_PRINTABLE = r"\A[^\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]*\Z"

Int = Annotated[int, Meta(ge=-MAX_NUMBER, le=MAX_NUMBER)]
Float = Annotated[float, Meta(ge=-MAX_NUMBER, le=MAX_NUMBER)]
Name = Annotated[str, Meta(max_length=MAX_NAME, pattern=_PRINTABLE)]  # Safe to print.
Text = Annotated[str, Meta(max_length=MAX_TEXT)]  # May hold control codes.
Items = Annotated[tuple[_T, ...], Meta(max_length=MAX_ITEMS)]
