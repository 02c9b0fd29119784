"""JSON through its C core. Importing `json` loads `re`, which nearly doubles Python's start."""

from __future__ import annotations

from types import SimpleNamespace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HOOKS = {"object_hook": None, "object_pairs_hook": None, "parse_constant": float}
_READING: Any = SimpleNamespace(strict=True, parse_float=float, parse_int=int, **_HOOKS)

try:
    import _json

    _scan: Any = _json.make_scanner(_READING)
    _writing: Any = (None, None, _json.encode_basestring_ascii, None, ":", ",", False, False, True)
    _encode: Any = _json.make_encoder(*_writing)
except Exception:  # It is private, and another Python may lack it.
    _scan = _encode = None


def loads(data: bytes | str) -> Any:
    text = data.decode() if isinstance(data, bytes) else data
    try:
        value, end = _scan(text, 0)
        if end == len(text):
            return value
    except Exception:
        pass
    import json

    return json.loads(text)


def dumps(value: object) -> str:
    try:
        return "".join(_encode(value, 0))
    except Exception:
        import json

        return json.dumps(value, separators=(",", ":"))
