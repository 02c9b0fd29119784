"""The exception that has ended the script, read without running any of the job's code."""

from __future__ import annotations

import sys

_PLAIN = (str, bytes, int, float, bool, type(None))
_OUTERMOST = (("__main__", "<module>"), ("runpy", "_run_module_as_main"))
_C_METHOD = type(object.__str__)
_ARGUMENTS = vars(BaseException)["args"]


def last() -> BaseException | None:
    """Python notes it before it calls `sys.excepthook`, whoever has replaced that.

    So do pytest and consoles for those that they catch, whose tracebacks begin further in.
    """
    error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    if not trace or trace.tb_frame.f_back:
        return None
    frame = trace.tb_frame
    return error if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _OUTERMOST else None


def message(error: BaseException) -> tuple[str, bool]:
    """And whether that is all of it: a class or an argument may word itself in Python."""
    arguments = _ARGUMENTS.__get__(error)
    if type(type(error).__str__) is _C_METHOD and all(map(_is_plain, arguments)):
        return str(error), True
    texts = (part for part in arguments if issubclass(type(part), str))
    return " ".join(texts), False


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in _PLAIN
