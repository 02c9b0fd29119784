"""GPU readings from NVML. A value that cannot be read is None, with its reason."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Callable

from ..common.bounded import Call
from ..common.spool import now

# Idling, power capping and set clocks slow a healthy GPU too, and are left out.
_SLOWDOWNS = {
    "HwSlowdown": "hardware slowdown",
    "SwThermalSlowdown": "heat",
    "HwThermalSlowdown": "heat",
    "HwPowerBrakeSlowdown": "power brake",
}
_NO_INSTANCE = 0xFFFFFFFF
_MEASURED = ("utilization", "power", "temperature", "throttled", "ecc_errors")
_CALL_LIMIT = 5.0
_WAKING_LIMIT = 20.0  # Without persistence mode, a healthy driver takes seconds for each GPU.
_LONGEST_WAIT = 45.0  # For an NVML that answers each call just in time.
_READING_LASTS = 3.0
_POLL = 0.1
_XID_WAIT_MS = 5000


class Nvml:
    """A faulty GPU can block any call for good, so they are all made on another thread."""

    visible_variable = "CUDA_VISIBLE_DEVICES"

    def __init__(self) -> None:
        self._absent: str | None = None
        self._is_countable = True
        self._each: list[_Gpu] = []
        self._question = _Question()
        self._opening: Call[None] | None = None
        self._reading: Call[None] | None = None
        try:
            import ctypes

            # Tried first, because pynvml is large and most of its cost is in compiling it.
            ctypes.CDLL("libnvidia-ml.so.1")
        except (ImportError, OSError):
            self._absent = "no NVIDIA driver"
            return
        import pynvml

        self._opening = Call(lambda: self._open(pynvml))

    def _open(self, nvml: Any) -> None:
        try:
            with self._question.about("the list of GPUs", _WAKING_LIMIT):
                nvml.nvmlInit()
                count = nvml.nvmlDeviceGetCount()
        except Exception as error:
            no_driver = (nvml.NVML_ERROR_DRIVER_NOT_LOADED, nvml.NVML_ERROR_LIBRARY_NOT_FOUND)
            self._is_countable = getattr(error, "value", None) in no_driver
            self._absent = f"NVML: {error}"
        else:
            self._each = [_Gpu(nvml, index, self._question) for index in range(count)]
            self._absent = None if count else "NVML finds no GPU"

    def _await(self, call: Call[None] | None, seconds: float = _LONGEST_WAIT) -> None:
        """Until so long after it began, unless NVML has stopped answering."""
        while call and not self._question.overdue() and now() < call.began + seconds:
            if call.wait(_POLL):
                return call.result()
        return None

    @property
    def absent(self) -> str | None:
        self._await(self._opening)
        return self._why_none()

    def _why_none(self) -> str | None:
        return None if self._each else self._absent or self._why_unread()

    def _why_unread(self) -> str:
        return "NVML does not answer" if self._question.overdue() else "NVML is slow to answer"

    def read(self, seconds: float = _LONGEST_WAIT) -> list[dict[str, Any]]:
        asked_at = now()
        self._await(self._opening, seconds)
        if self._each and (not self._reading or self._reading.wait()):
            self._reading = Call(self._read_each)
        self._await(self._reading, seconds)
        return [gpu.reading(asked_at - _READING_LASTS, self._why_unread()) for gpu in self._each]

    def _read_each(self) -> None:
        for gpu in self._each:  # First, so that one that blocks later hides no other's UUID.
            gpu.identify()
        for gpu in self._each:
            gpu.read()

    def condition(self) -> dict[str, Any]:
        unanswered = self._question.overdue()
        is_named = not unanswered or all(gpu.uuid for gpu in self._each)
        is_listed = bool(self._each or self._absent)
        return {
            "no_gpu": self._why_none(),
            "nvml_blocks_on": unanswered,
            "gpus_are_counted": self._is_countable and is_named and is_listed,
        }

    def driver(self) -> dict[str, Any] | None:
        if self._question.overdue():
            raise TimeoutError("NVML does not answer")
        if self.absent:
            return None
        nvml = self._each[0].nvml
        found = {"version": nvml.nvmlSystemGetDriverVersion()}
        with suppress(nvml.NVMLError):
            found["cuda"] = nvml.nvmlSystemGetCudaDriverVersion() // 1000
        return found

    def errors(self) -> Iterator[dict[str, int]]:
        """The driver's Xid errors, each once."""
        while self._opening and not self._opening.wait(_LONGEST_WAIT):
            pass
        indices, seen = {}, set()
        with suppress(Exception):
            nvml = self._each[0].nvml
            kind, events = nvml.nvmlEventTypeXidCriticalError, nvml.nvmlEventSetCreate()
            for gpu in self._each:
                with suppress(Exception):
                    nvml.nvmlDeviceRegisterEvents(gpu.handle(), kind, events)
                    indices[bytes(gpu.handle())] = gpu.index
        while indices:
            try:
                event = nvml.nvmlEventSetWait_v2(events, _XID_WAIT_MS)
                found = (indices[bytes(event.device)], event.eventData)
            except nvml.NVMLError_FunctionNotFound:
                return
            except Exception:  # The wait timed out, or a lost GPU ends each one at once.
                time.sleep(0.25)
                continue
            if event.eventType == kind and found not in seen:
                seen.add(found)
                yield {"gpu": found[0], "code": found[1]}
            else:  # A faulty GPU may repeat itself without end.
                time.sleep(0.025)


class _Question:
    """The call that NVML has yet to answer."""

    def __init__(self) -> None:
        self._open: tuple[str, float] | None = None

    @contextmanager
    def about(self, subject: str, limit: float) -> Iterator[None]:
        self._open = (subject, now() + limit)
        try:
            yield
        finally:
            self._open = None

    def overdue(self) -> str | None:
        """Its subject, if the answer is."""
        subject, due = self._open or (None, 0)
        return subject if now() >= due else None


class _Gpu:
    def __init__(self, nvml: Any, index: int, question: _Question) -> None:
        self.nvml = nvml
        self.index = index
        self._question = question
        self._handle: Any = None
        self._constants: dict[str, Any] = {}  # So that a GPU that is lost keeps its name.
        self._never: dict[str, str] = {}  # The fields that this driver or card lacks, and why.
        self._missing: set[str] = set()
        self._unknown: dict[str, str] = {}
        self._lost: str | None = None
        self._latest: tuple[float, dict[str, Any]] | None = None

    @property
    def uuid(self) -> str | None:
        return self._constants.get("uuid")

    def handle(self) -> Any:
        if self._handle is None:
            self._handle = self.nvml.nvmlDeviceGetHandleByIndex(self.index)
        return self._handle

    def reading(self, since: float, why_not: str) -> dict[str, Any]:
        """The latest, if it was begun since then. This asks NVML nothing."""
        latest = self._latest
        if latest and latest[0] >= since:
            return dict(latest[1])
        return {
            **self._identity(),
            **dict.fromkeys((*_MEASURED, "memory_used", "memory_total", "processes", "lost")),
            "instances": [{"uuid": uuid} for uuid in self._constants.get("instances") or ()],
            "unknown": dict.fromkeys((*_MEASURED, "memory", "processes"), why_not),
        }

    def _identity(self) -> dict[str, Any]:
        return {"index": self.index, "uuid": self.uuid, "name": self._constants.get("name")}

    def identify(self) -> None:
        self._unknown, self._lost = {}, None
        for field, query in (
            ("uuid", self.nvml.nvmlDeviceGetUUID),
            ("instances", self._find_instances),
            ("name", self.nvml.nvmlDeviceGetName),
        ):
            if self._constants.get(field) is None:
                self._constants[field] = self._ask(field, query)

    def read(self) -> None:
        nvml, ask, began = self.nvml, self._ask, now()
        uuid, instances = self.uuid, self._constants["instances"] or {}
        memory = ask("memory", nvml.nvmlDeviceGetMemoryInfo)
        reading = {
            **self._identity(),
            "utilization": ask("utilization", lambda h: nvml.nvmlDeviceGetUtilizationRates(h).gpu),
            "memory_used": None if memory is None else memory.used,
            "memory_total": None if memory is None else memory.total,
            "power": ask("power", lambda h: round(nvml.nvmlDeviceGetPowerUsage(h) / 1000, 1)),
            "temperature": ask("temperature", self._temperature),
            "throttled": ask("throttled", self._slowdowns),
            "ecc_errors": ask("ecc_errors", self._ecc_errors),
            "instances": [self._read_instance(*instance) for instance in instances.items()],
            "processes": ask("processes", lambda h: self._list_processes(h, uuid, instances)),
            "unknown": self._unknown,
            "lost": self._lost,
        }
        self._latest = (began, reading)

    def _ask(self, field: str, query: Callable[[Any], Any]) -> Any:
        if field in self._never:
            self._unknown[field] = self._never[field]
            return None
        nvml, limit = self.nvml, _WAKING_LIMIT if self._handle is None else _CALL_LIMIT
        try:
            with self._question.about(f"GPU {self.index}'s {field}", limit):
                return query(self.handle())
        except Exception as error:  # Not all of pynvml's errors are NVMLError.
            self._unknown[field] = str(error)
            code = getattr(error, "value", None)
            if code in (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_FUNCTION_NOT_FOUND):
                self._never[field] = str(error)
            elif code in (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED):
                self._lost = str(error)
            elif code == nvml.NVML_ERROR_UNKNOWN and self._handle is None:
                self._lost = f"no handle: {error}"  # One that fell off the bus before we came.
            return None

    def _call(self, newer: str, older: str, *arguments: Any) -> Any:
        """pynvml has no fallback to the names that older drivers know."""
        if newer not in self._missing:
            try:
                return getattr(self.nvml, f"nvmlDeviceGet{newer}")(*arguments)
            except (AttributeError, self.nvml.NVMLError_FunctionNotFound):
                self._missing.add(newer)
        return getattr(self.nvml, f"nvmlDeviceGet{older}")(*arguments)

    def _temperature(self, handle: Any) -> Any:
        return self._call("TemperatureV", "Temperature", handle, self.nvml.NVML_TEMPERATURE_GPU)

    def _slowdowns(self, handle: Any) -> list[str]:
        mask = self._call("CurrentClocksEventReasons", "CurrentClocksThrottleReasons", handle)
        bits = {name: getattr(self.nvml, f"nvmlClocksEventReason{name}") for name in _SLOWDOWNS}
        return sorted({words for name, words in _SLOWDOWNS.items() if mask & bits[name]})

    def _ecc_errors(self, handle: Any) -> Any:
        nvml = self.nvml
        uncorrected = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
        return nvml.nvmlDeviceGetTotalEccErrors(handle, uncorrected, nvml.NVML_VOLATILE_ECC)

    def _is_split(self, handle: Any) -> bool | None:
        """Whether MIG is on. None if the library can't say."""
        try:
            return bool(self.nvml.nvmlDeviceGetMigMode(handle)[0])
        except self.nvml.NVMLError_NotSupported:
            return False
        except self.nvml.NVMLError:
            return None

    def _find_instances(self, handle: Any) -> dict[str, Any]:
        """The MIG instances' handles, by UUID."""
        nvml, found = self.nvml, {}
        self._constants["split"] = self._is_split(handle)
        with suppress(nvml.NVMLError):
            slots = self._constants["split"] and nvml.nvmlDeviceGetMaxMigDeviceCount(handle)
            for slot in range(slots or 0):
                with suppress(nvml.NVMLError):  # An empty slot, or another user's instance.
                    instance = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
                    found[nvml.nvmlDeviceGetUUID(instance)] = instance
        return found

    def _read_instance(self, uuid: str, handle: Any) -> dict[str, Any]:
        try:
            with self._question.about(f"the memory of {uuid}", _CALL_LIMIT):
                memory = self.nvml.nvmlDeviceGetMemoryInfo(handle)
        except Exception as error:
            self._unknown[f"memory of {uuid}"] = str(error)
            return {"uuid": uuid}
        return {"uuid": uuid, "memory_used": memory.used, "memory_total": memory.total}

    def _list_processes(
        self, handle: Any, uuid: str | None, instances: dict[str, Any]
    ) -> list[dict[str, Any]]:
        found: list[tuple[Any, str | None]]
        if instances:  # The whole GPU's list takes privileges.
            found = [(p, name) for name, own in instances.items() for p in self._processes(own)]
        else:
            found = [(p, _instance_name(uuid, p)) for p in self._processes(handle)]
            split = self._constants.get("split")
            if split is False or (split is None and len({name for _, name in found}) < 2):
                found = [(process, None) for process, _ in found]
        return [{"pid": p.pid, "memory": p.usedGpuMemory, "instance": name} for p, name in found]

    def _processes(self, handle: Any) -> Any:
        return self._call("ComputeRunningProcesses_v3", "ComputeRunningProcesses_v2", handle)


def _instance_name(uuid: str | None, process: Any) -> str | None:
    """As CUDA_VISIBLE_DEVICES names an instance that has no UUID of its own."""
    if process.gpuInstanceId == _NO_INSTANCE:
        return None
    return f"MIG-{uuid}/{process.gpuInstanceId}/{process.computeInstanceId}"
