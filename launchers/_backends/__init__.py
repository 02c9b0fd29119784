"""The launchers. Each says how a node's ranks are started, and does nothing itself."""

from __future__ import annotations

from .._errors import UserError
from .base import Backend
from .direct import Direct
from .torchrun import Torchrun

BACKENDS: dict[str, Backend] = {"direct": Direct(), "torchrun": Torchrun()}


def backend_for(name: str) -> Backend:
    if name not in BACKENDS:
        raise UserError(f"there is no launcher {name!r}. Choose from: {', '.join(BACKENDS)}")
    return BACKENDS[name]
