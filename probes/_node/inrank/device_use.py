"""From inside a rank: how it chooses its GPU. It never calls CUDA.

It wraps the two calls by which a script chooses: `os.putenv`, which `os.environ` writes
through, and torch's `set_device`. An audit hook would see the first too, but slows every `id()`.
"""

from __future__ import annotations

import _thread
import os
import sys

from ..common.frames import describe, places_up_from
from ..common.light import Any, suppress
from ..common.spool import RANK, VARIABLE, Spool
from ..gpus.visibility import VARIABLES, VENDOR, chosen_list, deciding_variable
from .wrapping import C10D, listen, listen_in

_HOST_ID = "NCCL_HOSTID"
_NETWORK = ("NCCL_NET", "NCCL_NET_PLUGIN", "NCCL_IB_DISABLE", "NCCL_IB_HCA", "NCCL_MNNVL_ENABLE")
_SETTERS = {"torch.cuda": "set_device", "torch.accelerator": "set_device_index"}
_CONFINING = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_NTASKS_PER_GPU")
_SHARING = ("CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "SLURM_NTASKS_PER_GPU")
_MOST_EVENTS = 4  # A script may change devices at every step; readings carry the later changes.
_MOST_SCRIPT = 1 << 20


class DeviceWatch:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._main_thread = _thread.get_ident()
        self._vendor = os.environ.get(VENDOR, "nvidia")
        self._variables = {name: os.environ.get(name) for name in VARIABLES[self._vendor]}
        self._started_with = chosen_list(self._variables, self._vendor)
        self._first_variable = deciding_variable(self._variables, self._vendor)
        self._overridden_at: dict[str, Any] | None = None
        self._host_id = os.environ.get(_HOST_ID)
        self._network_set_at: dict[str, Any] = {}
        self._revision = 0
        self._change: dict[str, Any] = {}  # Of the visible devices.
        self._choice: dict[str, Any] = {}
        self._script_options: list[str] | None = None
        with suppress(Exception):
            self._watch_environment()
            for module, name in _SETTERS.items():
                listen_in(module, name, self._on_device)

    def read(self) -> dict[str, Any]:
        environ = os.environ
        return {
            "pid": self._pid,
            "revision": self._revision,
            "started_with": self._started_with,
            "visible": self._started_with,
            "variable": self._first_variable,
            "overridden_at": self._overridden_at,
            **self._change,
            **(self._choice or {"chosen": _device_of_group()}),
            "has_torch": "torch" in sys.modules,
            "cuda_started": _has_cuda_started(),
            "confined": any(name in environ for name in _CONFINING)
            or "gpu" in environ.get("SLURM_TRES_PER_TASK", ""),
            "may_share": environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
            or any(name in environ for name in _SHARING),
            "host_id": self._host_id and self._host_id[:256],
            "local_rank_option": self._missing_option(),
        }

    def network(self) -> dict[str, Any]:
        """The variables by which NCCL chooses its network, and the script's lines that set them."""
        settings = {name: os.environ[name][:512] for name in _NETWORK if name in os.environ}
        return {"settings": settings, "set_at": dict(self._network_set_at)}

    def _watch_environment(self) -> None:
        listen(os, "putenv", self._on_variable)
        listen(os, "unsetenv", self._on_variable)
        for mapping in (os.environ, os.environb):
            if hasattr(mapping, "putenv"):  # Python 3.8 keeps its own references.
                vars(mapping).update(putenv=os.putenv, unsetenv=os.unsetenv)

    def _on_variable(self, name: str | bytes, raw: str | bytes | None = None) -> None:
        name, value = os.fsdecode(name), None if raw is None else os.fsdecode(raw)
        if name == _HOST_ID:
            self._host_id = value
            self._report()
        elif name in _NETWORK and name not in self._network_set_at:
            if line := _own_line(_callers()):
                self._network_set_at[name] = {**line, "function": ""}
        elif name in self._variables:
            before = chosen_list(self._variables, self._vendor)
            self._variables[name] = value
            after = chosen_list(self._variables, self._vendor)
            if after != before or deciding_variable(self._variables, self._vendor) in (name, None):
                self._on_visible(name, after)
            elif value is not None and not self._overridden_at:
                self._overridden_at = _own_line(_callers())
                self._report()

    def _on_visible(self, name: str, value: str | None) -> None:
        late = _has_cuda_started()
        if late and self._change and not self._change["changed_late"]:
            return  # The earlier value is the one that CUDA read.
        if self._change and value == self._started_with != self._change["visible"]:
            self._change = {}  # Libraries set it for a child, and then put it back.
        else:
            stack = _callers()
            self._change = {
                "visible": self._started_with if late else value,
                "variable": name,
                "visible_devices_changed": True,
                "changed_at": _own_line(stack),
                "changed_by_default": any(frame["function"] == "setdefault" for frame in stack),
                "changed_late": late,
            }
        self._report()

    def _on_device(self, device: object) -> None:
        index = _index_of(device)
        # Each thread has a current device of its own.
        if index in (None, self._choice.get("chosen")) or _thread.get_ident() != self._main_thread:
            return
        is_early = self._revision < _MOST_EVENTS
        self._choice = {"chosen": index, "chosen_at": _own_line(_callers()) if is_early else None}
        self._report()

    def _report(self) -> None:
        self._revision += 1
        if self._revision <= _MOST_EVENTS and os.getpid() == self._pid and RANK in os.environ:
            rank = int(os.environ[RANK].partition(":")[0])
            Spool(os.environ[VARIABLE]).emit("chose", rank=rank, use=self.read())

    def _missing_option(self) -> str | None:
        """A script that takes --local_rank, and is given none, falls back to one GPU for all."""
        spellings = ("--local-rank", "--local_rank")
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        if self._script_options is None and script and os.path.isfile(script):
            self._script_options = []
            with suppress(OSError), open(script, "rb") as file:
                text = file.read(_MOST_SCRIPT)
                self._script_options = [word for word in spellings if word.encode() in text]
        if any(type(word) is str and word.startswith(spellings) for word in sys.argv):
            return None
        return self._script_options[0] if self._script_options else None


def _index_of(device: object) -> int | None:
    """Of 1, "cuda:1" or torch.device("cuda", 1). Never of a tensor, which may lie on a GPU."""
    if type(device) in (int, str, getattr(sys.modules.get("torch"), "device", None)):
        kind, _, index = str(device).rpartition(":")
        return int(index) if index.isdigit() and kind in ("", "cuda") else None
    return None


def _has_cuda_started() -> bool:
    return getattr(sys.modules.get("torch.cuda"), "_initialized", False) is True


def _device_of_group() -> int | None:
    """The `device_id` that init_process_group was given."""
    with suppress(Exception):
        world = sys.modules[C10D]._world
        return _index_of(world.default_pg.bound_device_id)
    return None


def _callers() -> list[dict[str, Any]]:
    return describe(places_up_from(sys._getframe()), with_source=True)


def _own_line(stack: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The user's innermost frame, else that of the installed program."""
    own = [frame for frame in stack if frame["own"]]
    frames = own or [frame for frame in stack if "-packages/" in frame["file"]]
    return {key: frames[-1][key] for key in ("file", "line", "source")} if frames else None
