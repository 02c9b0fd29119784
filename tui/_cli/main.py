"""The entry point. Each command's module is imported only when it is the one to run."""

from __future__ import annotations

import gc
import io
import os
import sys
from importlib import import_module

from ...launchers._errors import ContactLost, UserError
from .parser import build_parser, parse

_MODULES = {
    "run": "starting",
    "retry": "retrying",
    "attach": "starting",
    "canary": "canary",
    "check": "checking",
    "demo": "demo",
    "ls": "asking",
    "status": "asking",
    "logs": "asking",
    "attempts": "history",
    "fixes": "history",
    "report": "reporting",
    "stop": "ordering",
    "signal": "ordering",
    "rm": "removing",
    "explain": "explaining",
    "watch": "watching",
    "trust": "agreement",
    "completion": "completion",
}


def _carry_out(arguments: list[str]) -> int:
    options = parse(arguments)
    if options.command == "run" and not options.dry_run:
        from ...launchers._runs.spawning import start_ahead

        start_ahead()
    if options.command:
        module = import_module(f"{__package__}.{_MODULES[options.command]}")
        status: int = getattr(module, getattr(options, "function", options.command))(options)
        return status
    if os.isatty(0) and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
        from .picking import pick

        return pick(_carry_out)
    build_parser().print_help()
    return 0


def main(arguments: list[str] | None = None) -> int:
    gc.set_threshold(20_000)  # Python's own would have it look for garbage all through its imports.
    if "_ARGCOMPLETE" in os.environ:
        import_module(f"{__package__}.completion").complete()
    if sys.stdout is None:  # It was closed.
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        status = _carry_out(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
        gc.freeze()  # Or the exit would look through everything once more.
    except UserError as error:
        from ...probes._text import visible
        from .own_arguments import masked

        for line in masked(str(error)).split("\n"):
            print(f"ranktop: {visible(line)}", file=sys.stderr)
        return 2
    except ContactLost as error:
        print(f"ranktop: {error}. The job itself was left alone", file=sys.stderr)
        return 3
    except OSError as error:
        # Python would try to flush once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # The reader has left, which detaches.
            return 0
        print(f"ranktop: {error}. Any job that was started keeps running", file=sys.stderr)
        return 3
    except KeyboardInterrupt:
        return 130
    return status
