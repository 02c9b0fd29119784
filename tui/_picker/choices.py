"""What is chosen in the picker, and the command line that says the same."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile

from msgspec import Struct

from ...launchers._config.loading import load_job
from ...launchers._config.settings import split_words
from ...launchers._config.trust import Table, untrusted_for
from ...launchers._errors import UserError
from ...launchers._spec.hosts import is_port
from ...launchers._spec.job import Job
from ...probes._masking import MASK
from ...probes._text import ranges
from .._cli.parser import job_options, parse
from .hosts import Entry, Group

# The ticked hosts in the order of their ranks, each with its GPUs, or None for the whole host.
# Slurm chooses a node's GPUs itself, so there only their number counts.
Ticks = dict[tuple[str, str], tuple[int, ...] | None]
_HELP = {"-h", "--help"}
_ASKS_FOR_GPUS = ("--gres", "--gpus", "-G")


class Form(Struct, frozen=True, omit_defaults=True):
    """The fields, as they are typed."""

    job: str = ""
    command: str = ""
    launcher: str = ""
    ranks: str = ""
    variables: str = ""
    setup: str = ""
    options: str = ""


def _parsed(arguments: list[str]) -> Namespace:
    if _HELP & set(takewhile(lambda word: word != "--", arguments)):
        raise UserError("Options: `ranktop run --help` in a shell lists them")
    return parse(arguments)


def job_of(arguments: list[str]) -> Job:
    """By the code that `ranktop run` uses, so that the line and the job can't differ."""
    return load_job(**job_options(_parsed(arguments)))


def untrusted_in(arguments: list[str]) -> list[Table]:
    """The picker's -H replaces nothing, for its hosts may have come from the file."""
    return untrusted_for(job_options(_parsed(arguments)) | {"hosts": None})


def arguments_for(groups: Sequence[Group], ticks: Ticks, form: Form) -> list[str]:
    """What follows `ranktop`."""
    if any(MASK in field for field in (form.command, form.variables, form.setup, form.options)):
        raise UserError(f"{MASK} stands for a secret, which was not kept. Type it again")
    by_key = {entry.key: entry for group in groups for entry in group.entries}
    chosen = {by_key[key]: gpus for key, gpus in ticks.items() if key in by_key}
    given = {"-j": form.job, "--launcher": form.launcher, "-n": form.ranks.strip()}
    words = ["run", *_where(groups, chosen)]
    words += (word for flag, value in given.items() if value for word in (flag, value))
    words += (word for item in split_words("Variables", form.variables) for word in ("-e", item))
    words += ["--setup", form.setup.strip()] if form.setup.strip() else []
    words += split_words("Options", form.options)
    command = split_words("Command", form.command)
    options = _parsed(words)
    if options.words:
        raise UserError(
            f"Options: {options.words[0]!r} is not an option. Put the script's arguments in Command"
        )
    if not command and not options.job:
        raise UserError("Tick hosts, press Enter, and type the command. Its line appears here")
    if command and (command[0].startswith("-") or _HELP & set(command)):
        command.insert(0, "--")
    return [*words, *_gpus_of_slurm(chosen, job_of([*words, *command])), *command]


def _where(groups: Sequence[Group], chosen: Mapping[Entry, tuple[int, ...] | None]) -> list[str]:
    if not chosen:
        return []
    clusters = list(dict.fromkeys(entry.cluster for entry in chosen if entry.cluster))
    if len(clusters) > 1:
        raise UserError(f"a job has one cluster. Untick {clusters[0]} or {clusters[1]}")
    words = ["-c", *clusters] if clusters else []
    if nodes := [entry.slurm for entry in chosen if entry.slurm]:
        if other := next((entry for entry in chosen if not entry.slurm), None):
            raise UserError(f"{nodes[0].name} is a Slurm node and {other.name} is not. Untick one")
        partitions = list(dict.fromkeys(node.partition for node in nodes))
        if len(partitions) > 1:
            raise UserError(f"a job has one partition. Untick {' or '.join(partitions[:2])}")
        how = ["--slurm"] if clusters else ["-p", *partitions]
        return [*words, *how, "-H", fold(node.name for node in nodes)]
    whole = next((group for group in groups if group.entries == tuple(chosen)), None)
    if any(gpus and entry.slots for entry, gpus in chosen.items()):
        whole = None  # Its slots would decide the number of ranks, and not the ticked GPUs.
    if whole and whole.file:
        words += ["--hostfile", whole.file]
    elif not (whole and clusters):
        words += ["-H", fold(_with_slots(entry, gpus) for entry, gpus in chosen.items())]
    lists = {entry.name: ranges(gpus).replace(" ", "") for entry, gpus in chosen.items() if gpus}
    alike = len(lists) == len(chosen) and len(set(lists.values())) == 1
    if alike and not any(entry.gpus for entry in chosen):  # A node's own would outrank --gpus.
        return [*words, "--gpus", next(iter(lists.values()))]
    return [*words, *(w for name, gpus in lists.items() for w in ("--gpus-on", f"{name}={gpus}"))]


def _with_slots(entry: Entry, gpus: tuple[int, ...] | None) -> str:
    if not entry.slots or gpus:
        return entry.name
    if is_port(entry.slots) or ":" in entry.name:
        raise UserError(f"-H can't give {entry.name} {entry.slots} slots. Tick all of its group")
    return f"{entry.name}:{entry.slots}"


def _gpus_of_slurm(chosen: Mapping[Entry, tuple[int, ...] | None], job: Job) -> list[str]:
    """Slurm grants no GPU that was not asked for."""
    if not job.slurm or any(word.startswith(_ASKS_FOR_GPUS) for word in job.slurm.args):
        return []
    counts = [len(gpus or ()) or entry.slurm.gpus for entry, gpus in chosen.items() if entry.slurm]
    each = min(*counts, job.nproc_per_node or counts[0]) if counts else 0
    return [f"--slurm-arg=--gres=gpu:{each}"] if each else []


def fold(names: Iterable[str]) -> str:
    """gpu[01-04],box: three or more in a row become a range, and the order stays."""
    runs: list[tuple[str, list[str]]] = []
    for name in names:
        match = re.fullmatch(r"([^:]*?)([0-9]{1,9})", name)
        stem, digits = runs[-1] if runs else ("", [])
        following = digits and str(int(digits[-1]) + 1).zfill(len(digits[0]))
        if match and (match[1], match[2]) == (stem, following):
            digits.append(match[2])
        else:
            runs.append((match[1], [match[2]]) if match else (name, []))
    return ",".join(
        f"{stem}[{digits[0]}-{digits[-1]}]"
        if len(digits) > 2
        else ",".join(stem + number for number in digits or [""])
        for stem, digits in runs
    )
