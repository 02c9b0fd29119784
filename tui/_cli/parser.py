"""The commands and their options."""

from __future__ import annotations

import argparse
import re
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from ...launchers._config import values
from ...launchers._config.job_parser import job_option_parser
from ...launchers._errors import UserError

_AddCommand = Callable[..., argparse.ArgumentParser]
_MANY: dict[str, Any] = {"action": "append", "default": []}
_BETWEEN_VARIABLES = "\0"  # No argument can hold it.
_TAKE_AN_OPTION = ("--launcher-arg", "--slurm-arg", "--retry-args")  # As their value.
SYNC_OPTIONS = ("sync", "sync_include", "sync_exclude", "sync_overwrite")
_ONE_OUTPUT = (
    "logs", "report", "diff", "signal", "ras", "debug", "trust", "completion", "hook", "install",
)  # fmt: skip
_LIVE, _LATEST = "the live run, or else the latest", "the latest run"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from importlib.metadata import version

        print(f"ranktop {version('ranktop')}")
        parser.exit()


def _share_run_options(parser: argparse.ArgumentParser, *names: str) -> None:
    for action in job_option_parser()._actions:
        if action.dest in names:
            parser._add_action(action)


def _add_command(
    commands: Any, name: str, text: str, default_run: str | None = None, takes_job: bool = False
) -> argparse.ArgumentParser:
    """With `default_run`, the command takes a RUN. With `takes_job`, it takes `run`'s options."""
    parents = [job_option_parser()] if takes_job else []
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=text, description=text, allow_abbrev=False, parents=parents
    )
    add = parser.add_argument
    if default_run:
        add("run", nargs="?", metavar="RUN", help=f"default: {default_run}")
    if takes_job:
        add("-j", "--job", metavar="NAME", help="a job in ranktop.toml")
        add("-c", "--cluster", metavar="NAME", help="a cluster in ranktop.toml")
        for_one = "the GPUs to use on one host"
        add("--gpus-on", action="append", type=values.gpus_on, metavar="HOST=LIST", help=for_one)
    if takes_job and not default_run:
        add("words", nargs=argparse.REMAINDER, metavar="SCRIPT_OR_COMMAND [ARG...]")
    if name not in _ONE_OUTPUT:
        output = parser.add_mutually_exclusive_group().add_argument
        output("--plain", action="store_true", help="print lines of text, with no full screen")
        output("--json", action="store_true", help="print one JSON object on each line")
    if name in ("run", "submit", "retry"):
        add("--detach", action="store_true", help="return once the job has started")
    if name in ("run", "submit", "retry", "attach"):
        add("--close-when-done", action="store_true", help="leave the full screen at the run's end")
    return parser


def _add_launching_commands(command: _AddCommand) -> None:
    run = command("run", "launch a job and watch it", takes_job=True)
    run.usage = "ranktop run [OPTIONS] [--] (SCRIPT | -m MODULE | COMMAND | LAUNCHER LINE) [ARG...]"
    run.epilog = "By default it runs on this machine, with one rank for each GPU and no launcher."
    run.add_argument("--fix", **_MANY, metavar="ID", help="apply a fix that worked before")
    run.add_argument("--dry-run", action="store_true", help="print the plan and start nothing")

    submit = command("submit", "queue an unchanged sbatch script as a run, and follow it")
    submit.usage = "ranktop submit [OPTIONS] SCRIPT [ARG...]"
    submit.epilog = "Give sbatch's own options with --slurm-arg, as in --slurm-arg=--time=4:00:00."
    _share_run_options(submit, "slurm_arg", "env", "name", "metric", "grace", "no_hook")
    _share_run_options(submit, "stall_after", "on_stall", "breakpoint_timeout")
    _share_run_options(submit, "auto_fix", "max_restarts", "retry_args", "notify", "max_log_size")
    _share_run_options(submit, *SYNC_OPTIONS)
    submit.epilog += " --sync and its kin send this folder to the host of --via."
    submit.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT [ARG...]")

    add = command("demo", "start real ranks on this machine, with a real fault to fix").add_argument
    add("scenario", nargs="?", metavar="SCENARIO", help="default: wrong-interface")
    add("--list", action="store_true", help="list the faults that this machine can show")

    check = command("check", "check the nodes without launching", takes_job=True)
    check.usage = "ranktop check [OPTIONS] [--] [SCRIPT_OR_COMMAND [ARG...]]"
    check.add_argument("--canary", action="store_true", help="also try a real all_reduce")
    check.add_argument("--clear", action="store_true", help="end leftover ranks without asking")

    canary = command("canary", "try a real all_reduce on a run's nodes, and find a fix", _LIVE)
    canary.add_argument("--stop", action="store_true", help="stop a live run without asking")
    canary.set_defaults(function="canary_of_run")

    retry = command("retry", "start a run's next attempt", _LIVE, takes_job=True)
    retry.usage = "ranktop retry [RUN] [OPTIONS] [-- ARG...]"
    add = retry.add_argument
    add("--fix", **_MANY, metavar="ID", help="apply this fix; it can be repeated")
    add("--replace-args", action="store_true", help="ARG... replace the script's arguments")
    add("--replace-command", action="store_true", help="ARG... replace the whole command")
    add("--remove-arg", **_MANY, metavar="NAME", help="take out this argument, with its values")
    add("--reset", **_MANY, metavar="OPTION", help="put an option, such as setup, to its default")
    add("--unset", **_MANY, metavar="[HOST:]K", help="unset a variable")
    add("--without", **_MANY, metavar="HOSTS", help="leave these hosts out")
    add("--force", action="store_true", help="start even if the last attempt may still be running")
    add("--dry-run", action="store_true", help="print what would change, and start nothing")
    retry.epilog = (
        "Whatever you don't give stays as it was in the last attempt. ARG... are added to the "
        "command. -e HOST:K=V sets a variable on one host."
    )


def _add_listing_commands(command: _AddCommand) -> None:
    add = command("ls", "list the runs, the latest last").add_argument
    add("--state", **_MANY, metavar="STATE", help="such as failed, or live for all not yet ended")
    add("--name", **_MANY, metavar="PATTERN", help="a name or an id, in which * means any text")
    add("-H", "--host", **_MANY, metavar="HOSTS", help="those that use one of these hosts")
    add("--since", metavar="WHEN", help="those that ran since a date, or within 30m, 12h or 7d")
    add("--until", metavar="WHEN", help="those that were launched before then")
    add("--folder", metavar="PATH", help="those launched from this folder or run in it, or below")
    add("--sort", choices=("time", "loss"), default="time", help="loss puts the lowest first")
    add("-n", "--limit", type=values.amount, metavar="N", help="only the latest N, or the N best")

    add = command("jobs", "list your Slurm jobs: why they wait, and whether they move").add_argument
    add("--all", action="store_true", help="also those that ended lately, and why they failed")

    add = command("compare", "show what differed between runs, and their loss curves").add_argument
    add("runs", nargs="+", metavar="RUN", help="a name stands for all the runs that have it")


def _add_showing_commands(command: _AddCommand) -> None:
    _add_listing_commands(command)
    command("attach", "watch a run again", _LATEST)
    status = command("status", "show a run's ranks, GPUs and findings", _LATEST)
    logs = command("logs", "print a run's output", _LATEST)
    logs.add_argument("--rank", type=int, metavar="N", help="only this rank's, as it was written")
    add = logs.add_argument
    add("-f", "--follow", action="store_true", help="go on until the run ends, through restarts")
    add("--tail", type=values.amount, metavar="N", help="begin with the last N lines")
    add("--timestamps", action="store_true", help="begin each line with the time when it arrived")
    add = command(
        "wait", "wait for a run's end; the exit status is 0 on success", _LATEST
    ).add_argument
    add("--timeout", type=values.seconds, metavar="SECONDS", help="exit with 3 after this time")
    report = command("report", "write a run as Markdown, with its secrets masked", _LATEST)
    report.add_argument("-o", "--output", metavar="FILE", help="default: standard output")
    diff = command("diff", "print the uncommitted changes that a run was launched with", _LATEST)
    for reader in (status, logs, report, diff):
        reader.add_argument("--attempt", type=int, metavar="N", help="default: the latest")
    command("attempts", "show a run's attempts side by side", _LATEST)

    watch = command("watch", "watch jobs that ranktop did not start")
    watch.add_argument("job_id", nargs="?", metavar="JOBID", help="a Slurm job, in place of hosts")
    watch.add_argument("--once", action="store_true", help="give a verdict within 15 s, and return")
    watch.add_argument("-c", "--cluster", metavar="NAME", help="a cluster in ranktop.toml")
    _share_run_options(watch, "hosts", "hostfile", "python", "setup", "stall_after")
    _share_run_options(watch, "ssh_config", "jump", "transport", "exec_prefix")
    watch.set_defaults(words=["true"])

    profile = command("profile", "say where a live job's time goes, and what to change")
    add = profile.add_argument
    add("run", nargs="?", metavar="RUN|JOBID", help="a run or a Slurm job (default: the live run)")
    how_long = "sample for this long (default: 10)"
    add("--seconds", type=values.profile_seconds, default=10, metavar="S", help=how_long)
    add("--trace", metavar="FILE", help="then record three steps with torch.profiler, for Perfetto")
    some = "the ranks to trace, such as 0,8-11 (default: up to 8, or else one of each group)"
    add("--rank", "--ranks", **_MANY, type=values.listed, metavar="LIST", help=some)
    add("--write-to", help=argparse.SUPPRESS)  # Under --via, FILE is on the other machine.
    add("-c", "--cluster", metavar="NAME", help="a cluster in ranktop.toml")
    _share_run_options(profile, "python", "setup", "exec_prefix")
    profile.epilog = "-c and the options after it are for a Slurm job that ranktop did not start."
    profile.set_defaults(words=["true"])

    gpus = command("gpus", "show the hosts' GPUs and who uses them")
    late = "wait this long after the latest answer for a slower host (default: 5)"
    gpus.add_argument("--timeout", type=values.seconds, default=5, metavar="SECONDS", help=late)
    gpus.add_argument("-c", "--cluster", metavar="NAME", help="a cluster in ranktop.toml")
    _share_run_options(gpus, "hosts", "hostfile", "python", "setup")
    _share_run_options(gpus, "ssh_config", "jump", "transport", "exec_prefix")
    gpus.set_defaults(words=["true"])

    add = command("explain", "find the cause and the fix in saved logs").add_argument
    what = "a file, a folder, - for standard input, or a Slurm job's id"
    add("logs", nargs="+", metavar="LOG", help=what)


def _add_other_commands(command: _AddCommand) -> None:
    add = command("stop", "stop a run on every node", _LIVE).add_argument
    add("--signal", type=values.signal, help="the signal that the ranks get first (default: TERM)")
    add("--grace", type=values.seconds, metavar="SECONDS", help="kill what is left after this time")

    add = command("signal", "send a signal to a run's ranks").add_argument
    add("signal", type=values.signal, metavar="SIGNAL", help="such as USR1")
    add("run", nargs="?", metavar="RUN", help="default: the live one")
    add("--rank", type=int, metavar="N", help="default: all ranks")

    add = command("ras", "ask NCCL for its RAS report, which can crash the job", _LIVE).add_argument
    add("--yes", action="store_true", help="take that risk without being asked")

    add = command("debug", "open the pdb prompt of a rank at a breakpoint", _LIVE).add_argument
    add("--rank", type=int, metavar="N", help="default: the first that is paused, then the next")
    add("--continue", dest="resume", action="store_true", help="let the paused ranks run on")

    pull = command("pull", "copy what a run wrote in its folder on the nodes to this machine")
    add = pull.add_argument
    only = f"default: {_LATEST}, and its whole folder"
    add("words", nargs="*", metavar="[RUN] PATH", help=only)
    add("--to", default=".", metavar="FOLDER", help="default: this folder")
    add("-H", "--hosts", action="append", help="only from these of its hosts")
    add("--overwrite", action="store_true", help="replace the files here that differ")
    add("--all", action="store_true", help="also take the files that the run did not write")
    add("--dry-run", action="store_true", help="print what would be copied, and copy nothing")
    pull.usage = "ranktop pull [RUN] [PATH...] [OPTIONS]"

    add = command("rm", "remove runs that have ended").add_argument
    add("runs", nargs="*", metavar="RUN")
    add("--older-than", type=values.days, metavar="DAYS", help="all that ended this long ago")
    add("--force", action="store_true", help="even if a node never confirmed the end")
    add("--dry-run", action="store_true", help="print what would be removed, and remove nothing")

    add = command("trim", "cut the middle out of a run's logs, even while it runs").add_argument
    add("run", metavar="RUN")
    most = "the size of all its logs together, such as 500M"
    add("--to", type=values.size, required=True, metavar="SIZE", help=most)

    fixes = command("fixes", "list the fixes that worked, or export or save a run's", _LATEST)
    fixes.add_argument("--fix", **_MANY, metavar="ID", help="default: the fixes that are applied")
    add = fixes.add_mutually_exclusive_group().add_argument
    add("--export", action="store_true", help="print the run's fixes as export lines")
    add("--save", action="store_true", help="write the run's fixes to ranktop.toml")
    add("--forget", metavar="ID", help="stop offering this fix")

    add = command("hook", "let `watch` see the stacks of one Python, without ptrace").add_argument
    add("action", choices=("install", "remove", "status"))
    add("--python", help="the job's Python on this machine (default: this shell's python3)")

    add = command("install", "install or update ranktop on the host of --via").add_argument
    add("--python", metavar="PATH", help="a Python there, 3.10 to 3.14 (default: the first found)")

    command("trust", "agree to this folder's ranktop.toml without a launch")
    add = command("completion", "print a shell's completion script").add_argument
    add("shell", choices=("bash", "zsh", "fish"))


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="ranktop",
        description="Launch a PyTorch job, watch every rank, and retry with the fix at one key.",
        epilog="Example: ranktop run -H 'gpu[1-2]' -n 2 train.py --lr 3e-4",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    there = "carry the command out on this host, over SSH"
    parser.add_argument("--via", metavar="HOST[:FOLDER]", help=there)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for add_commands in (_add_launching_commands, _add_showing_commands, _add_other_commands):
        add_commands(partial(_add_command, commands))
    return parser


def split_via(arguments: list[str]) -> tuple[str | None, list[str]]:
    """The value of a leading --via, and the command line for that host."""
    if arguments[:1] == ["--via"] and arguments[1:]:
        return arguments[1], arguments[2:]
    if arguments and arguments[0].startswith("--via="):
        return arguments[0].partition("=")[2], arguments[1:]
    return None, arguments


def parse(arguments: list[str]) -> argparse.Namespace:
    via, arguments = split_via(arguments)
    options = _parse_command([] if via and arguments == ["--version"] else arguments)
    if options.via is not None:
        raise UserError("--via is given twice")
    options.via = via
    return options


def _parse_relay(arguments: list[str]) -> argparse.Namespace:
    """One ranktop runs it on another's host, so neither the help nor completion lists it."""
    parser = Parser(prog="ranktop relay")
    parser.add_argument("--hosts", action="append")
    parser.add_argument("--node")
    parser.add_argument("--login", action="store_true")
    parser.add_argument("words", nargs="*")
    return parser.parse_args(arguments[1:], argparse.Namespace(command="relay", via=None))


def _parse_command(arguments: list[str]) -> argparse.Namespace:
    if arguments[:1] == ["relay"]:
        return _parse_relay(arguments)
    if arguments[:1] == ["retry"]:
        return _parse_retry(arguments)
    takes_job = arguments[:1] in (["run"], ["submit"], ["check"])
    options = _parsed(_prepared(arguments) if takes_job else arguments)
    if getattr(options, "env", None):
        options.env = _BETWEEN_VARIABLES.join(options.env).split(_BETWEEN_VARIABLES)
    return options


def _parsed(arguments: list[str]) -> argparse.Namespace:
    """argparse would point to the main help, which doesn't list a command's options."""
    options, unknown = build_parser().parse_known_args(arguments)
    if options.command == "pull" and not any(word.startswith("-") for word in unknown):
        options.words += unknown  # argparse takes no more paths after an option.
    elif unknown:
        command = " ".join(filter(None, ["ranktop", options.command]))
        hint = "The script's own arguments go after `--`. " * (options.command == "retry")
        if any(word.partition("=")[0] == "--via" for word in unknown):
            hint = f"--via comes first, as in: ranktop --via HOST {options.command}. "
        raise UserError(
            f"unrecognized arguments: {' '.join(unknown)}. {hint}See `{command} --help`"
        )
    return options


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


def retry_options(typed: argparse.Namespace) -> dict[str, Any]:
    """As `retry_request` takes them."""
    options = job_options(typed)
    options["env"] = [*options.get("env", ()), *(f"-{name}" for name in typed.unset)]
    own = ("without", "reset", "remove_arg", "replace_args", "replace_command")
    return options | {key: value for key in own if (value := getattr(typed, key))}


def _parse_retry(arguments: list[str]) -> argparse.Namespace:
    """What follows `--` is the script's."""
    ours, words = [], iter(arguments)
    for word in words:
        if word == "--":
            break
        takes_option = word in (*_TAKE_AN_OPTION, "--remove-arg", "--reset")
        ours.append(f"{word}={next(words, '')}" if takes_option else word)
    options = _parsed(ours)
    options.words = ["--", *words]
    return options


def _prepared(arguments: list[str]) -> list[str]:
    """argparse would take `-m`, and the value in `--launcher-arg --tee=3`, for options of ours."""
    switches = ["plain", "json", "detach", "close_when_done", "dry_run", "canary", "clear"]
    switches += job_option_parser().switches
    ours, variables, rest = arguments[:1], [], deque(arguments[1:])
    while rest and rest[0].startswith("-") and rest[0] not in ("--", "-m"):
        word = rest.popleft()
        if word in (*_TAKE_AN_OPTION, "-e", "--env") and rest:
            word = f"{word}={rest.popleft()}"
        has_value = "=" in word or (word[1:2] != "-" and len(word) > 2)
        if has_value and (variable := re.fullmatch(r"(?s)(?:-e=?|--env=)(.*)", word)):
            variables.append(variable[1])
        elif has_value or word[2:].replace("-", "_") in switches or not rest:
            ours.append(word)
        else:
            ours += (word, rest.popleft())
    # As one option, because argparse's time grows with the square of their number.
    ours[1:1] = [f"--env={_BETWEEN_VARIABLES.join(variables)}"] * bool(variables)
    return [*ours, *["--"] * bool(rest and rest[0] == "-m"), *rest]
