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
        except pynvml.NVMLError as error:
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
            except nvml.NVMLError as error:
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
        try:
            found = self._nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        except self._nvml.NVMLError_FunctionNotFound:
            found = self._processes_before_driver_510(handle)
        return {process.pid: process.usedGpuMemory for process in found}

    def _processes_before_driver_510(self, handle: Any) -> Any:
        older = getattr(self._nvml, "nvmlDeviceGetComputeRunningProcesses_v2", None)
        if older is None:
            raise self._nvml.NVMLError(self._nvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        return older(handle)
