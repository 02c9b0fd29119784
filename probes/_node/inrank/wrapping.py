"""Lets the hook hear of the job's imports and calls, which go ahead as they would have.

Every Python of the job loads this module, so it imports nothing at the top.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

C10D = "torch.distributed.distributed_c10d"


def listen(owner: Any, name: str, listener: Callable[..., None], after: bool = False) -> None:
    """The listener gets the call's arguments: beforehand, or `after` it has succeeded."""
    from functools import wraps

    function = getattr(owner, name, None)
    if function is None:
        return

    @wraps(function)
    def announced(*arguments: Any, **named: Any) -> Any:
        if not after:
            _call(listener, *arguments, **named)
            return function(*arguments, **named)
        result = function(*arguments, **named)
        _call(listener, *arguments, **named)
        return result

    if type(function) is type(len):  # Written in C: pickle must look for it where it is now.
        announced.__module__ = owner.__name__
    setattr(owner, name, announced)


def listen_in(module: str, path: str, listener: Callable[..., None]) -> None:
    """Listens to a module's `function` or `Class.method`, once the job has imported it."""
    owner, _, name = path.rpartition(".")
    after_import(module, lambda m: listen(getattr(m, owner) if owner else m, name, listener))


def on_joining(c10d: Any, callback: Callable[[Any], None]) -> None:
    """Calls back with each new default process group."""
    listen(c10d, "_update_default_pg", lambda pg: callback(pg) if pg else None, after=True)


def after_import(name: str, callback: Callable[[Any], None]) -> None:
    """Calls back with the module: now if it is there, and otherwise once it has been loaded."""
    if name in sys.modules:
        _call(callback, sys.modules[name])
        return
    _FINDER.callbacks.setdefault(name, []).append(callback)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def _call(callback: Callable[..., None], /, *arguments: Any, **named: Any) -> None:
    try:
        callback(*arguments, **named)
    except Exception:  # The job goes on.
        return


class _Finder:
    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[Any], None]]] = {}
        self._sought: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """What the job's own finders find, as those of an editable install."""
        if name not in self.callbacks or name in self._sought:
            return None
        self._sought.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._sought.discard(name)
        if spec and spec.loader and not isinstance(spec.loader, type):
            _call(self._follow, spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        execute, own = loader.exec_module, vars(loader).get("exec_module")

        def exec_module(module: Any) -> None:
            vars(loader).pop("exec_module", None)  # The module keeps it, and it may be pickled.
            if own:
                loader.exec_module = own
            execute(module)
            for callback in self.callbacks.pop(module.__name__, ()):
                _call(callback, module)

        loader.exec_module = exec_module


_FINDER = _Finder()
