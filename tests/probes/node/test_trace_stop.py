import ctypes  # noqa: F401  torch has loaded it in a rank.
import os
import signal
import sys
import time
from _thread import get_ident
from types import SimpleNamespace

import pytest

from ranktop.probes._node.inrank.profiling import trace


def test_a_ctrl_c_while_a_late_trace_is_written_reaches_the_job(tmp_path, monkeypatch):
    def write(_path):
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.01)

    monkeypatch.setitem(sys.modules, "torch._C", SimpleNamespace(_current_graph_task_id=lambda: -1))
    monkeypatch.setattr(trace.engine, "never_compile", lambda _: None)
    monkeypatch.setattr(trace.engine, "LISTENERS", [])
    monkeypatch.setattr(trace.gpu, "is_in_use", lambda: False)
    monkeypatch.setattr(trace, "OPEN", [])
    late = trace.Trace(str(tmp_path), 0, 3, 0)
    late.state, late._thread = {"state": "recording"}, get_ident()
    late._profiler = SimpleNamespace(stop=lambda: None, export_chrome_trace=write)
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            late.check()
            while late._profiler:
                time.sleep(0.01)
    finally:
        signal.signal(signal.SIGUSR1, before)
