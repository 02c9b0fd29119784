"""The entry point. Each command's module is imported only when it is the one to run."""

from __future__ import annotations

import gc
import io
import os
import sys
from importlib import import_module

from ...launchers._errors import ContactLost, UserError
from .shell import CtrlC

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace

# A command is the function of its name, in the module of its name unless this table has another.
_MODULES = {
    **{name: f"viewing.{name}" for name in ("ls", "logs", "wait", "compare", "gpus", "pull")},
    **{name: f"viewing.{name}" for name in ("status", "report", "jobs", "profile")},
    **dict.fromkeys(("attempts", "diff", "fixes"), "viewing.history"),
    **{name: f"checking.{name}" for name in ("check", "canary", "ras")},
    "signal": "commands.stop",
    "trim": "commands.rm",
    "attach": "following",
    "completion": "completion",
    "debug": "debug",
    "relay": "via.pulling",
}
# These only show something, so a reader that leaves has had what it wanted. For the others, status
# 0 says that a job succeeded or a request was carried out.
_SHOWING = (
    "attach",
    "ls",
    "jobs",
    "status",
    "logs",
    "attempts",
    "diff",
    "compare",
    "report",
    "completion",
)


def _dispatch(arguments: list[str]) -> int:
    # The supervisor's loading is the longest part of a launch, so it comes before ours.
    is_ahead = arguments[:1] == ["run"] and {"--dry-run", "--help", "-h"}.isdisjoint(arguments)
    if is_ahead:
        _start_supervisor()
    from .parser import build_parser, parse, split_via

    options = parse(arguments)
    from .via.route import drop_sync, route_of  # Not for --help.

    if (options.command or options.via or _has_screen()) and (route := route_of(options)):
        from ...launchers._spawning import let_go_ahead
        from .via.carrying import carry

        let_go_ahead()
        return carry(route, options, split_via(arguments)[1], _status_if_unread(options))
    if options.command == "submit":
        drop_sync(options)
    if options.command == "install":
        raise UserError("name the host to install on, as in: ranktop --via login install")
    if options.command == "run" and not options.dry_run and not is_ahead:
        _start_supervisor()
    if options.command:
        return _run_command(options)
    if _has_screen():
        from .commands.pick import pick

        return pick(_dispatch)
    build_parser().print_help()
    return 0


def _start_supervisor() -> None:
    from ...launchers._spawning import start_ahead

    start_ahead()


def _has_screen() -> bool:
    return os.isatty(0) and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def _status_if_unread(options: Namespace) -> int:
    is_viewer = options.command == "watch" and not options.once
    only_shows = options.command in _SHOWING or is_viewer or getattr(options, "dry_run", False)
    return 0 if only_shows else 3


def _run_command(options: Namespace) -> int:
    name = _MODULES.get(options.command, f"commands.{options.command}")
    module = import_module(f"{__package__}.{name}")
    status = _status_if_unread(options)
    try:
        status = getattr(module, getattr(options, "function", options.command))(options)
        sys.stdout.flush()
    except BrokenPipeError:
        _drop_output()
    return status


def _drop_output() -> None:
    """Python would try to flush once more at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(arguments: list[str] | None = None) -> int:
    status = _exit_status(arguments)
    CtrlC.pass_on()
    return status


def _exit_status(arguments: list[str] | None) -> int:
    gc.set_threshold(20_000)  # The default would collect garbage all through the imports.
    if "_ARGCOMPLETE" in os.environ:
        import_module(f"{__package__}.completion").complete()
    if sys.stdout is None:  # It was closed.
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        status = _dispatch(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
        gc.freeze()  # Skips one more collection at exit.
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
        _drop_output()
        if isinstance(error, BrokenPipeError):  # The reader of the help has left.
            return 0
        print(f"ranktop: {error}. Any job that was started keeps running", file=sys.stderr)
        return 3
    except KeyboardInterrupt:
        CtrlC.was_pressed = True
        return 130
    return status
