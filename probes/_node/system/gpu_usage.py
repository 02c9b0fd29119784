"""The GPUs' present load and who causes it, for one who is choosing where to launch."""

from __future__ import annotations

from typing import Any

from .gpu_processes import describe_process
from .nvml import BRIEF_WAIT, Gpus


def usage(gpus: Gpus) -> dict[str, Any]:
    readings = gpus.read(BRIEF_WAIT)
    for gpu in readings:
        gpu["holders"] = [{**h, **describe_process(h["pid"])} for h in gpu["holders"] or ()]
    return {"gpus": readings, **gpus.condition()}
