"""Lets the hook act on a module of the job's, without being the one that imports it.

Every Python of the job loads this, so it imports nothing.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable


def after_import(name: str, callback: Callable[[Any], None]) -> None:
    """Calls back with the module: now if it is there, and otherwise once it has been loaded."""
    if name in sys.modules:
        _call(callback, sys.modules[name])
        return
    _FINDER.callbacks.setdefault(name, []).append(callback)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def _call(callback: Callable[[Any], None], module: Any) -> None:
    try:
        callback(module)
    except Exception:  # The job's import goes on.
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
