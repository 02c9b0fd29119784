"""For a link: guards the earlier checkpoints while `--setup` runs over another connection."""

from __future__ import annotations

import os
import time

from ...common.light import Any, suppress
from ...common.quick_json import dumps, loads
from ...common.spool import EVENTS, VARIABLE, Spool
from ..starts import EARLIER, HolderProcess
from . import stand_ins


class SetupGuard:
    def __init__(self, spool: Spool, request: dict[str, Any], sent: float) -> None:
        """The times are by the supervisor's clock, which showed `sent` just now."""
        ahead, earlier = time.time() - sent, request["earlier"]
        ran = [[start + ahead, end + ahead] for start, end in earlier["ran"]]
        period = {"since": earlier["since"] + ahead, "until": time.time(), "ran": ran}
        period.update(run=earlier["run"], attempt=earlier["attempt"])
        own = {"earlier": {**earlier, **period}, "spool": None, "hook": True}
        self.holder = HolderProcess({**request, **own})
        self._spool, self.clients = spool, None
        with suppress(OSError):
            os.close(spool.open_for_append(EVENTS))
            variables = {VARIABLE: spool.root, EARLIER: dumps(period)}
            self.clients = stand_ins.for_setup(spool.root, variables)

    def finish(self) -> list[Any]:
        """Gives what was kept, or could not be."""
        kept = self.holder.finish()
        with suppress(OSError, ValueError), open(self._spool.path(EVENTS), "rb") as events:
            kept += (loads(line.strip()) for line in events if b'"type":"setaside"' in line)
        return kept
