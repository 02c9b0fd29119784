"""The commands and their options."""

from __future__ import annotations

import argparse
from typing import NoReturn

from ...launchers._errors import UserError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from importlib.metadata import version

        print(f"ranktop {version('ranktop')}")
        parser.exit()


def _whole(text: str, least: int, most: int) -> int:
    if not text.strip().isdecimal() or not least <= int(text) <= most:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
    return int(text)


def _ranks(text: str) -> int:
    return _whole(text, 1, 1024)


def _port(text: str) -> int:
    return _whole(text, 1, 65535)


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) <= 1e9:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def _gpus(text: str) -> tuple[int, ...]:
    chosen: list[int] = []
    for part in text.split(","):
        first, dash, last = part.partition("-")
        start = _whole(first, 0, 1023)
        chosen += range(start, _whole(last if dash else first, start, 1023) + 1)
    if len(set(chosen)) < len(chosen):
        raise argparse.ArgumentTypeError(f"{text!r} names a GPU twice")
    return tuple(chosen)


def _add_output(parser: argparse.ArgumentParser) -> None:
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--plain", action="store_true", help="lines of text, not the full screen")
    mode.add_argument("--json", action="store_true", help="one JSON object a line")


def _add_detach(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--detach", action="store_true", help="return once the job has started")


def _add_run_options(run: argparse.ArgumentParser) -> None:
    add = run.add_argument_group("where").add_argument
    add("-H", "--hosts", action="append", help="as in gpu[01-04],me@box (default: this machine)")
    add("-n", "--nproc-per-node", type=_ranks, metavar="N", help="default: one for each GPU, or 1")
    add("--gpus", type=_gpus, metavar="LIST", help="the GPUs to use on each node, as in 0,2-3")
    add("-F", "--ssh-config", metavar="FILE", help="as in ssh")

    add = run.add_argument_group("how").add_argument
    add("--launcher", default="direct", metavar="NAME", help="direct (default) or torchrun")
    add("--launcher-arg", action="append", default=[], metavar="ARG", help="passed to the launcher")
    add("--master-addr", metavar="ADDRESS", help="default: one of the first host's that all reach")
    add("--master-port", type=_port, metavar="PORT", help="default: a free one")
    add("-e", "--env", action="append", default=[], metavar="K=V", help="K alone passes yours on")
    add("--python", metavar="PATH", help="the job's Python on the nodes")
    add("--setup", metavar="CMD", help="shell commands to run first, such as 'module load cuda'")
    add("--cwd", metavar="FOLDER", help="the job's folder on the nodes (default: this one)")

    add = run.add_argument_group("watching").add_argument
    add("--grace", type=_seconds, metavar="SECONDS", help="from SIGTERM to SIGKILL (default: 10)")
    add("--stall-after", type=_seconds, metavar="SECONDS", help="until a stall is an error")
    add("--on-stall", choices=("wait", "stop"), default="wait", help="what to do then")
    add("--no-hook", action="store_true", help="load nothing into the ranks: no stacks or stalls")
    add("--no-check", action="store_true", help="skip the checks that a launch can do without")
    run.add_argument("--dry-run", action="store_true", help="print the plan and start nothing")
    _add_detach(run)
    run.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT_OR_COMMAND [ARG...]")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="ranktop",
        description="Launch a PyTorch job, watch every rank, and retry with the fix at one key.",
        epilog="Example: ranktop run -H 'gpu[1-2]' -n 2 train.py --lr 3e-4",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, text: str, takes_run: bool = True) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        if takes_run:
            added.add_argument("run", nargs="?", metavar="RUN", help="default: the latest")
        if name != "logs":
            _add_output(added)
        return added

    run = command("run", "launch a job and watch it", takes_run=False)
    run.usage = "ranktop run [OPTIONS] [--] SCRIPT_OR_COMMAND [ARG...]"
    _add_run_options(run)
    demo = command("demo", "real ranks on this machine, with a real fault to fix", takes_run=False)
    demo.add_argument("scenario", nargs="?", choices=("wrong-interface",), metavar="SCENARIO")
    command("ls", "list the runs", takes_run=False)
    command("attach", "watch a run again")
    status = command("status", "show a run's ranks, GPUs and findings")
    logs = command("logs", "print a run's output")
    logs.add_argument("--rank", type=int, metavar="N", help="this rank's alone, as it was written")
    for reader in (status, logs):
        reader.add_argument("--attempt", type=int, metavar="N", help="default: the latest")
    command("stop", "stop a run on every node")
    retry = command("retry", "start a run's next attempt")
    retry.add_argument("--fix", metavar="ID", help="the fix to apply (default: none)")
    retry.add_argument("--force", action="store_true", help="even if the last may still be running")
    _add_detach(retry)
    return parser


def parse(arguments: list[str]) -> argparse.Namespace:
    return build_parser().parse_args(_bind_launcher_args(arguments))


def _bind_launcher_args(arguments: list[str]) -> list[str]:
    """argparse would take the value in `--launcher-arg --tee=3` for an option of ours."""
    bound = list(arguments)
    position = 1
    while bound[:1] == ["run"] and position < len(bound) - 1:
        word = bound[position]
        if word == "--" or not word.startswith("-"):
            break
        if word == "--launcher-arg":
            bound[position : position + 2] = [f"{word}={bound[position + 1]}"]
        takes_value = word not in _FLAGS and "=" not in bound[position]
        position += 2 if takes_value and (word.startswith("--") or len(word) == 2) else 1
    return bound


_FLAGS = ("--plain", "--json", "--detach", "--dry-run", "--no-hook", "--no-check")
