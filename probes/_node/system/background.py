"""Threads that outlive their own exceptions, and tell the user of them."""

from __future__ import annotations

import threading
import time

from ..common.light import Callable, suppress
from ..common.spool import Spool, log_name

_RETRY_AFTER = 1.0


def keep_running(spool: Spool, purpose: str, work: Callable[[], object]) -> threading.Thread:
    """Calls `work` until it returns. Each new kind of exception gets a line in the node's log."""

    def run() -> None:
        name, reported = log_name(None), set()
        while True:
            try:
                work()
                return
            except Exception as error:
                line = f"ranktop: {purpose} failed, and is tried again: {error!r}\n"
                if type(error) not in reported:
                    with suppress(OSError), open(spool.open_for_append(name), "wb") as log:
                        log.write(line.encode())
                        reported.add(type(error))
            time.sleep(_RETRY_AFTER)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread
