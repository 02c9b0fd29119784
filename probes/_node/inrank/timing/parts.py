"""Sorts a stack of the main thread into the part of a training step that it is in."""

from __future__ import annotations

import re
from functools import lru_cache

from ...common import frame_patterns
from ...common.frames import is_own, polling_loop, source

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...common.frames import Places

INPUT, COMPUTE, COMMUNICATION = "input", "compute", "communication"
CHECKPOINT, OTHER = "checkpoint", "other"
PARTS = (INPUT, COMPUTE, COMMUNICATION, CHECKPOINT, OTHER)
_GENERATOR = 0x20  # Of a code object's flags.

_LOADERS = (
    r"/torch/utils/data/|/accelerate/data_loader\.py|/loops/fetchers\.py"
    r"|-packages/(?:datasets|torchdata|webdataset|streaming|litdata|ffcv|nvidia/dali|ray/data)/"
)
_FETCHES = r"_?(?:get|next|load|fetch|read|sample)_(?:next_|train_)?batch(?:es|_samples)?$"
_SAVERS = r"/torch/(?:serialization|distributed/checkpoint/state_dict_saver)\.py|/safetensors/"
_SAVES = r"_?(?:save|write)_(?:\w+_)?(?:checkpoint|ckpt|snapshot|pretrained|model|state)$"
_COMPUTES = r"/torch/(?:nn|autograd|optim|amp|cuda|_tensor|functional)\b|/torchinductor_"
_COMPILES = r"/torch/_dynamo/convert_frame\.py|/torch/_inductor/compile_fx\.py"
# A call into C has no frame, so the line is all there is to go by.
_LINE_FETCHES = r"(?:^for .+ in |\bnext\().*(?:loader|batches|data_?iter)"
_LINE_COMPUTES = r"\b(?:torch|F)\.| @ "


def part_of(places: Places) -> str:
    """The outermost frame that tells decides, so a checkpoint's collectives count as checkpoint.

    A backward pass is compute, although DDP waits for its gradients in there.
    """
    computes = yields = False
    for code, _ in places:
        part = _of_function(code.co_filename, code.co_name)
        if part == COMPUTE:
            computes = True
        elif part:
            return part
        elif code.co_flags & _GENERATOR and code.co_name != "<genexpr>":
            yields = yields or (is_own(code.co_filename) and "backward" not in code.co_names)
    part = _of_line(places[-1][0].co_filename, places[-1][1]) if places else None
    if part == COMMUNICATION:
        return part
    # The script's own generator that runs no model is one that makes batches.
    return COMPUTE if computes else INPUT if yields else part or OTHER


def has_workers(places: Places) -> bool | None:
    """Of a stack that waits for input. None unless it is in a DataLoader."""
    names = {code.co_name for code, _ in places if "/torch/utils/data/" in code.co_filename}
    return True if "_get_data" in names else False if "fetch" in names else None


@lru_cache(maxsize=4096)
def _of_function(file: str, name: str) -> str | None:
    if re.search(_LOADERS, file) or re.match(_FETCHES, name):
        return INPUT
    if re.match(_SAVES, name) or ("save" in name and re.search(_SAVERS, file)):
        return CHECKPOINT
    if file.endswith(frame_patterns.C10D_FILE):
        return COMMUNICATION
    if re.search(_COMPILES, file):
        return OTHER
    return COMPUTE if re.search(_COMPUTES, file) else None


@lru_cache(maxsize=4096)
def _of_line(file: str, line: int) -> str | None:
    if not is_own(file) and "/torch/distributed/" not in file:
        return None
    text = source(file, line)
    if frame_patterns.awaits_handle(text) or polling_loop(file, line):
        return COMMUNICATION
    if re.search(_LINE_FETCHES, text):
        return INPUT
    is_compute = frame_patterns.awaits_device(text) or re.search(_LINE_COMPUTES, text)
    return COMPUTE if is_compute else None
