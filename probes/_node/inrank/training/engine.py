"""Hears of each backward pass, without standing between the script and torch.

torch looks up `run_backward` on its autograd engine for each pass. A property there has returned
before the pass begins, so no traceback shows it. torch.compile never traces into the engine,
whereas it would trace an optimizer's hook and compile the step again for each new count.
"""

from __future__ import annotations

import sys
from types import CodeType, FrameType

from ...common.light import Any, Callable, suppress

LISTENERS: list[Callable[[FrameType], None]] = []  # More of them, while a profile is taken.


def on_backward(listener: Callable[[FrameType], None]) -> None:
    """Not for `autograd.grad`, nor for the passes that checkpointing makes inside another."""
    variable = sys.modules["torch.autograd.variable"].Variable
    engine = variable._execution_engine
    run = engine.run_backward
    running_pass = getattr(sys.modules["torch._C"], "_current_graph_task_id", lambda: -1)

    def run_backward(_engine: object) -> Any:
        try:
            frame: Any = sys._getframe(1)
            if frame.f_code.co_name == "_engine_run_backward":
                frame = frame.f_back
            if frame.f_code.co_name == "backward" and running_pass() == -1:
                listener(frame)
                for each in LISTENERS:
                    each(frame)
        except Exception:  # The job goes on.
            return run
        return run

    with suppress(Exception):
        never_compile(run_backward.__code__)
    members = {"run_backward": property(run_backward), "__slots__": ()}
    variable._execution_engine = type(type(engine).__name__, (type(engine),), members)()


def never_compile(code: CodeType) -> None:
    """Inside a compiled function, torch.compile looks at every Python function that is called."""
    frames = sys.modules["torch._C"]._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(code)
