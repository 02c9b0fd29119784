"""Explains why a job failed, from its saved logs. Only the names in `__all__` are public."""

from __future__ import annotations

TYPE_CHECKING = False  # Every command imports this package, and `typing` is slow to import.
if TYPE_CHECKING:
    from ._api import explain
    from ._diagnosis.rules import Role
    from ._findings import Evidence, Finding, Fix
    from ._site_rules import Rule

__all__ = ["Evidence", "Finding", "Fix", "Role", "Rule", "explain"]
_MODULES = {"explain": "_api", "Role": "_diagnosis.rules", "Rule": "_site_rules"}

if not TYPE_CHECKING:  # Otherwise a type checker would accept any misspelt name.

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_MODULES.get(name, '_findings')}", __name__), name)

    def __dir__() -> list[str]:
        return __all__
