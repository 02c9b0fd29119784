"""Listens for the driver's Xid errors. It tells only of those that come after the launch."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from typing import Any

from ..common.spool import Spool
from .nvml import Gpus

_WAIT_MS = 5000
_PAUSE = 0.25


def listen(gpus: Gpus, spool: Spool) -> None:
    """In a thread of its own: an Xid may end the job before the next reading."""
    threading.Thread(target=_listen, args=(gpus, spool), daemon=True).start()


def _listen(node: Gpus, spool: Spool) -> None:
    gpus = node.each_once_listed()
    if not gpus:
        return
    nvml = gpus[0].nvml
    indices = {}
    with suppress(Exception):
        events = nvml.nvmlEventSetCreate()
        for gpu in gpus:
            with suppress(Exception):
                nvml.nvmlDeviceRegisterEvents(
                    gpu.handle(), nvml.nvmlEventTypeXidCriticalError, events
                )
                indices[_address(gpu.handle())] = gpu.index
    told = set()
    while indices:
        found = None
        try:
            event = nvml.nvmlEventSetWait_v2(events, _WAIT_MS)
            if event.eventType == nvml.nvmlEventTypeXidCriticalError:
                found = (indices[_address(event.device)], event.eventData)
        except nvml.NVMLError_FunctionNotFound:
            return
        except Exception:  # The wait timed out, or a lost GPU ends each one at once.
            time.sleep(_PAUSE)
        if found and found not in told:
            told.add(found)
            spool.emit("xid", gpu=found[0], code=found[1])
        elif found:  # A sick GPU may repeat itself without end.
            time.sleep(_PAUSE / 10)


def _address(handle: Any) -> int | None:
    import ctypes

    return ctypes.cast(handle, ctypes.c_void_p).value
