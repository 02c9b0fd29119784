"""GPU readings from NVML. A value that cannot be read is None, with its reason."""

from __future__ import annotations

from typing import Any, Callable


class Gpus:
    def __init__(self) -> None:
        self.absent: str | None = None
        self._count = 0
        try:
            import ctypes

            # Tried first, because pynvml is large and most of its cost is in compiling it.
            ctypes.CDLL("libnvidia-ml.so.1")
        except (ImportError, OSError):
            self.absent = "no NVIDIA driver"
            return
        import pynvml

        self._nvml = pynvml
        try:
            pynvml.nvmlInit()
            self._count = pynvml.nvmlDeviceGetCount()
        except Exception as error:
            self.absent = f"NVML: {error}"
        else:
            self.absent = None if self._count else "NVML finds no GPU"

    def read(self) -> list[dict[str, Any]]:
        return [self._read_one(index) for index in range(self._count)]

    def _read_one(self, index: int) -> dict[str, Any]:
        nvml = self._nvml
        unknown: dict[str, str] = {}

        def ask(field: str, query: Callable[[Any], Any]) -> Any:
            try:
                return query(nvml.nvmlDeviceGetHandleByIndex(index))
            except Exception as error:  # Not all of pynvml's errors are NVMLError.
                unknown[field] = str(error)
                return None

        memory = ask("memory", nvml.nvmlDeviceGetMemoryInfo)
        return {
            "index": index,
            "uuid": ask("uuid", nvml.nvmlDeviceGetUUID),
            "name": ask("name", nvml.nvmlDeviceGetName),
            "utilization": ask("utilization", lambda h: nvml.nvmlDeviceGetUtilizationRates(h).gpu),
            "memory_used": None if memory is None else memory.used,
            "memory_total": None if memory is None else memory.total,
            "processes": ask("processes", self._processes),
            "unknown": unknown,
        }

    def _processes(self, handle: Any) -> dict[int, int | None]:
        """The bytes that each pid holds."""
        nvml = self._nvml
        try:
            found = nvml.nvmlDeviceGetComputeRunningProcesses_v3(handle)
        except nvml.NVMLError_FunctionNotFound:  # A driver older than 510.
            found = nvml.nvmlDeviceGetComputeRunningProcesses_v2(handle)
        return {process.pid: process.usedGpuMemory for process in found}
