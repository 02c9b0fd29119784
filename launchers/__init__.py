"""Launches PyTorch jobs and follows them. docs/api.md describes the names in `__all__`."""

__all__ = ["Host", "Job", "Run", "UserError", "launch", "load_job"]

TYPE_CHECKING = False  # Every command imports this package, and `--help` needs none of the API.
if TYPE_CHECKING:
    from ._api import Run, launch
    from ._config.loading import load_job
    from ._errors import UserError
    from ._spec.hosts import Host
    from ._spec.job import Job
else:
    _MODULES = {"load_job": "_config.loading", "UserError": "_errors"}
    _MODULES |= {"Host": "_spec.hosts", "Job": "_spec.job", "Run": "_api", "launch": "_api"}

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_MODULES[name]}", __name__), name)

    def __dir__() -> list[str]:
        return __all__
