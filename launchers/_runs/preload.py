"""Loads all the code that a supervisor may yet need, since an upgrade replaces it on disk."""

from __future__ import annotations

import asyncio
import gc
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module
from importlib.util import MAGIC_NUMBER

from ...probes._bundle import bundle
from ...probes._site_rules import load_site_rules
from .._background import background
from .._transports.connections import importing_asyncssh

# A test checks that these cover all that the supervisor's modules import inside functions.
_PACKAGES = (".", ".script", ".._sync", ".._schedulers", ".._transports")
_MODULES = ("ahocorasick_rs", "hashlib", "pathspec", "platformdirs", "psutil", "sysconfig")
_WITH_DIAGNOSIS = (".._preflight.checks", ".attempt")
_loading = threading.Lock()
_OF_THE_NODE = ("...probes._node.checks.script",)


def _load_diagnosis() -> None:
    with _loading:
        try:
            for name in _WITH_DIAGNOSIS:
                import_module(name, __package__)
        finally:
            if not gc.isenabled():  # A supervisor starts so.
                gc.freeze()
                gc.set_threshold(20_000)
                gc.enable()


async def load_diagnosis(after: float = 0) -> None:
    """A launch connects without it. Two threads must not load it at once, so await this first."""
    await asyncio.sleep(after)
    await asyncio.to_thread(_load_diagnosis)


def load_everything() -> None:
    from pkgutil import iter_modules

    _load_diagnosis()
    for name in (*_MODULES, *_OF_THE_NODE):
        import_module(name, __package__)
    with importing_asyncssh():
        for package in (import_module(name, __package__) for name in _PACKAGES):
            for module in iter_modules(package.__path__, f"{package.__name__}."):
                import_module(module.name)
    load_site_rules()
    for magic in (MAGIC_NUMBER.hex(), "of another Python"):
        bundle(magic)


@asynccontextmanager
async def preloading(after: float) -> AsyncIterator[None]:
    """Loads on a thread, if the block lasts for so many seconds."""

    async def load() -> None:
        await asyncio.sleep(after)
        await asyncio.to_thread(load_everything)

    loading = background(load())
    try:
        yield
    finally:
        loading.cancel()
