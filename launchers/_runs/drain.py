"""Before a retry: waits for the driver to take back the last attempt's GPU memory.

That can take seconds after a process has gone, and a rank that starts sooner runs out of memory.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from ...probes._bounds import Gpus
from ...probes._devices import Device
from ...probes._observations import NodeFacts
from .._spec.plan import NodePlan
from .._store import records
from .._store.journal import Journal
from .._transports.channel import Channel

_TIMEOUT = 20
_POLL = 0.25
_SLACK = 512 << 20  # What a desktop or the driver itself may have taken since.


class _Gpus(Struct):
    gpus: Gpus[Device]


async def drain(channel: Channel, facts: NodeFacts, last: NodePlan, journal: Journal) -> NodeFacts:
    """Returns the facts with the GPUs as they are afterwards."""
    held = lingering(facts.gpus, last)
    if not held:
        return facts
    journal.add(records.Drain(channel.host, "waiting", tuple(held)))
    deadline = time.monotonic() + _TIMEOUT
    while held and time.monotonic() < deadline:
        await asyncio.sleep(_POLL)
        facts = replace(facts, gpus=(await channel.ask("gpus", _Gpus)).gpus)
        unread = {gpu.index for gpu in facts.gpus if gpu.memory_total is None}
        held = sorted({*lingering(facts.gpus, last), *unread.intersection(held)})
    journal.add(records.Drain(channel.host, "held" if held else "released", tuple(held)))
    return facts


def lingering(gpus: Sequence[Device], last: NodePlan) -> list[int]:
    """The last attempt's GPUs that hold new memory which belongs to no living process."""
    used = {gpu.index for gpu in last.gpus}
    before = {gpu.index: gpu for gpu in last.facts.gpus if gpu.index in used}
    return [gpu.index for gpu in gpus if gpu.index in before and _lingers(gpu, before[gpu.index])]


def _lingers(gpu: Device, before: Device) -> bool:
    earlier = {process.pid for process in before.processes}
    if any(process.command is None and process.pid not in earlier for process in gpu.processes):
        return True
    now, then = _unlisted(gpu), _unlisted(before)
    return now is not None and then is not None and now > then + _SLACK


def _unlisted(gpu: Device) -> int | None:
    if gpu.memory_used is None or any(process.memory is None for process in gpu.processes):
        return None
    return gpu.memory_used - sum(process.memory or 0 for process in gpu.processes)
