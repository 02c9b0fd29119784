"""The commands and their options."""

from __future__ import annotations

import argparse
from copy import copy
from functools import partial
from typing import Any, NoReturn

from ...launchers._config import values
from ...launchers._config.job_parser import job_option_parser
from ...launchers._errors import UserError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from importlib.metadata import version

        print(f"ranktop {version('ranktop')}")
        parser.exit()


def _add_output(parser: argparse.ArgumentParser) -> None:
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--plain", action="store_true", help="lines of text, not the full screen")
    mode.add_argument("--json", action="store_true", help="one JSON object a line")


def _add_detach(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--detach", action="store_true", help="return once the job has started")


def _share_run_options(parser: argparse.ArgumentParser, *names: str, **helps: str) -> None:
    """`helps` names more of them, each with a help text that suits this command."""
    for action in map(copy, job_option_parser()._actions):
        if action.dest in (*names, *helps):
            action.help = helps.get(action.dest, action.help)
            parser._add_action(action)


def _add_job(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-j", "--job", metavar="NAME", help="from ranktop.toml")
    parser.add_argument("-c", "--cluster", metavar="NAME", help="from ranktop.toml")
    parser.add_argument(
        "--gpus-on",
        action="append",
        type=values.gpus_on,
        metavar="HOST=LIST",
        help="one host's --gpus",
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT_OR_COMMAND [ARG...]")


def _add_run_options(run: argparse.ArgumentParser) -> None:
    run.usage = "ranktop run [OPTIONS] [--] (SCRIPT | -m MODULE | COMMAND | LAUNCHER LINE) [ARG...]"
    _add_job(run)
    run.add_argument(
        "--fix", action="append", default=[], metavar="ID", help="one that worked before"
    )
    run.add_argument("--dry-run", action="store_true", help="print the plan and start nothing")
    _add_detach(run)


def _add_check_options(check: argparse.ArgumentParser) -> None:
    check.usage = "ranktop check [OPTIONS] [--] [SCRIPT_OR_COMMAND [ARG...]]"
    _add_job(check)
    check.add_argument("--canary", action="store_true", help="also try a real all_reduce")
    check.add_argument("--clear", action="store_true", help="end your leftover ranks, unasked")


def _add_retry_options(retry: argparse.ArgumentParser) -> None:
    retry.usage = "ranktop retry [RUN] [OPTIONS] [-- ARG...]"
    add, many = retry.add_argument, partial(retry.add_argument, action="append", default=[])
    many("--fix", metavar="ID", help="a fix to apply; it can be repeated")
    many("-e", "--env", metavar="[HOST:]K=V", help="set a variable")
    many("--unset", metavar="[HOST:]K", help="unset one")
    _share_run_options(
        retry,
        *("no_check", "auto_fix", "max_restarts", "spare", "retry_args", "notify"),
        hosts="replace the last attempt's hosts",
        nproc_per_node="change the number of ranks on each node",
        launcher="change the launcher",
    )
    many("--without", metavar="HOSTS", help="leave these out")
    add("--force", action="store_true", help="even if the last may still be running")
    add("--dry-run", action="store_true", help="print what would change, and start nothing")
    _add_detach(retry)


def _add_fixes_options(fixes: argparse.ArgumentParser) -> None:
    add = fixes.add_mutually_exclusive_group().add_argument
    add("--export", action="store_true", help="print the run's fixes as export lines")
    add("--save", action="store_true", help="write them to ranktop.toml")
    add("--forget", metavar="ID", help="offer this one no more")
    fixes.add_argument(
        "--fix", action="append", default=[], metavar="ID", help="not those in force"
    )


def _add_rm_options(rm: argparse.ArgumentParser) -> None:
    add = rm.add_argument
    add("runs", nargs="*", metavar="RUN")
    add("--older-than", type=values.days, metavar="DAYS", help="those that ended so long ago")
    add("--force", action="store_true", help="even if a node never confirmed the end")
    add("--dry-run", action="store_true", help="print what would go, and remove nothing")


def _add_watch_options(watch: argparse.ArgumentParser) -> None:
    watch.add_argument("--once", action="store_true", help="give a verdict within 15 s, and return")
    watch.add_argument("-c", "--cluster", metavar="NAME", help="from ranktop.toml")
    _share_run_options(watch, "hosts", "hostfile", "python", "setup", "stall_after")
    _share_run_options(watch, "ssh_config", "jump", "transport", "exec_prefix")
    watch.set_defaults(job=None, words=["true"])


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="ranktop",
        description="Launch a PyTorch job, watch every rank, and retry with the fix at one key.",
        epilog="Example: ranktop run -H 'gpu[1-2]' -n 2 train.py --lr 3e-4",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(
        name: str, text: str, takes_run: bool = True, **more: Any
    ) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=text, description=text, allow_abbrev=False, **more)
        if takes_run:
            acts = name in ("stop", "retry", "canary")
            default = "the live one, else the latest" if acts else "the latest"
            added.add_argument("run", nargs="?", metavar="RUN", help=f"default: {default}")
        if name not in ("logs", "report", "signal", "trust", "completion"):
            _add_output(added)
        return added

    run = command(
        "run", "launch a job and watch it", takes_run=False, parents=[job_option_parser()]
    )
    _add_run_options(run)
    demo = command("demo", "real ranks on this machine, with a real fault to fix", takes_run=False)
    demo.add_argument("scenario", nargs="?", metavar="SCENARIO", help="default: wrong-interface")
    demo.add_argument("--list", action="store_true", help="the faults that this machine can show")
    canary = command("canary", "try a real all_reduce in a run's place, and find what mends it")
    canary.add_argument("--stop", action="store_true", help="stop a live run first, unasked")
    canary.set_defaults(function="canary_of_run")
    check = command(
        "check", "the checks before a launch, alone", takes_run=False, parents=[job_option_parser()]
    )
    _add_check_options(check)
    _add_watch_options(command("watch", "look into jobs started elsewhere", takes_run=False))
    command("ls", "list the runs", takes_run=False)
    command("attach", "watch a run again")
    status = command("status", "show a run's ranks, GPUs and findings")
    logs = command("logs", "print a run's output")
    logs.add_argument("--rank", type=int, metavar="N", help="this rank's alone, as it was written")
    report = command("report", "write a run as Markdown, with its secrets masked")
    report.add_argument("-o", "--output", metavar="FILE", help="default: standard output")
    for reader in (status, logs, report):
        reader.add_argument("--attempt", type=int, metavar="N", help="default: the latest")
    stop = command("stop", "stop a run on every node")
    stop.add_argument("--signal", type=values.signal, help="what the ranks get first (TERM)")
    stop.add_argument(
        "--grace", type=values.seconds, metavar="SECONDS", help="kill what is left after that time"
    )
    retry = command("retry", "start a run's next attempt")
    _add_retry_options(retry)
    _add_rm_options(command("rm", "remove runs that have ended", takes_run=False))
    command("attempts", "show a run's attempts side by side")
    _add_fixes_options(command("fixes", "list the fixes that worked; export or save a run's"))
    signal = command("signal", "send a signal to a run's ranks", takes_run=False)
    signal.add_argument("signal", type=values.signal, metavar="SIGNAL", help="such as USR1")
    signal.add_argument("run", nargs="?", metavar="RUN", help="default: the live one")
    signal.add_argument("--rank", type=int, metavar="N", help="default: all")
    explain = command("explain", "name the cause and the fix from saved logs", takes_run=False)
    explain.add_argument("logs", nargs="+", metavar="LOG", help="a file, a folder, or - for input")
    command("trust", "agree to this folder's ranktop.toml without a launch", takes_run=False)
    completion = command("completion", "print the script for a shell's completion", takes_run=False)
    completion.add_argument("shell", choices=("bash", "zsh", "fish"))
    return parser


def parse(arguments: list[str]) -> argparse.Namespace:
    if arguments[:1] == ["retry"]:
        return _parse_retry(arguments)
    return build_parser().parse_args(
        _prepared(arguments) if arguments[:1] in (["run"], ["check"]) else arguments
    )


def job_options(typed: argparse.Namespace) -> dict[str, Any]:
    """Those that were given and describe a job, as `load_job` takes them."""
    given = vars(typed)
    options = {key: given[key] for key in job_option_parser().destinations if key in given}
    others = {
        "job": given.get("job"),
        "cluster": given.get("cluster"),
        "command": typed.words[typed.words[:1] == ["--"] :],
        "node": {host: {"gpus": gpus} for host, gpus in given.get("gpus_on") or ()},
    }
    return options | {key: value for key, value in others.items() if value}


def _parse_retry(arguments: list[str]) -> argparse.Namespace:
    """What follows `--` is the script's."""
    ours, words = [], iter(arguments)
    for word in words:
        if word == "--":
            break
        ours.append(f"{word}={next(words, '')}" if word == "--retry-args" else word)
    options = build_parser().parse_args(ours)
    options.words = ["--", *words]
    return options


def _prepared(arguments: list[str]) -> list[str]:
    """argparse would take `-m`, and the value in `--launcher-arg --tee=3`, for options of ours."""
    switches = ["plain", "json", "detach", "dry_run", "canary", "clear"]
    switches += job_option_parser().switches
    words, position = list(arguments), 1
    while position < len(words) and words[position].startswith("-") and words[position] != "--":
        word = words[position]
        if word == "-m":
            return [*words[:position], "--", *words[position:]]
        if word in ("--launcher-arg", "--slurm-arg", "--retry-args") and position + 1 < len(words):
            word = f"{word}={words.pop(position + 1)}"
            words[position] = word
        has_value = "=" in word or (word[1:2] != "-" and len(word) > 2)
        position += 1 if has_value or word[2:].replace("-", "_") in switches else 2
    return words
