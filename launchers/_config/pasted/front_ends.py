"""Finds a program that starts ranks of its own, also behind `uv run`, `env` or `bash -c`."""

from __future__ import annotations

import re
import shlex
from collections.abc import Container, Iterator, Sequence
from itertools import dropwhile, groupby
from posixpath import basename
from typing import Literal, NamedTuple

# launcher: ranktop parses its line. follows: it reads NNODES and NODE_RANK, and so joins the other
# nodes. alone: its own options must name the other nodes. queues: it only submits a job.
Kind = Literal["launcher", "follows", "alone", "queues"]


class Starter(NamedTuple):
    name: str
    kind: Kind
    behind: str | None = None  # The first word of the line, if that is another program.
    in_shell: bool = False


_STARTERS: dict[str, Kind] = {
    **dict.fromkeys(("torchrun", "deepspeed", "ds", "accelerate launch"), "launcher"),
    **dict.fromkeys(("accelerate-launch", "mpirun", "mpiexec", "orterun", "srun"), "launcher"),
    **dict.fromkeys(("llamafactory-cli", "lmf", "composer"), "follows"),
    **dict.fromkeys(("horovodrun", "colossalai run", "tune run", "axolotl train"), "alone"),
    **dict.fromkeys(("fabric run", "lightning run", "torchx run", "torchpack dist-run"), "alone"),
    **dict.fromkeys((f"trl {name}" for name in ("sft", "dpo", "grpo", "kto", "reward")), "alone"),
    "sbatch": "queues",
}
# These are ordinary ranks, unless one of the variables has them call torchrun.
_IF_TOLD: dict[str, Kind] = {"swift": "follows", "xtuner": "alone"}
_TELLING = ("NPROC_PER_NODE", "NNODES")
_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "deepspeed.launcher.runner": "deepspeed",
    "deepspeed.launcher.launch": "deepspeed",
    "accelerate.commands.launch": "accelerate-launch",
    "accelerate.commands.accelerate_cli": "accelerate",
    "llamafactory.cli": "llamafactory-cli",
    "composer": "composer",
    "composer.cli.launcher": "composer",
    "horovod.runner.launch": "horovodrun",
    "torchtune._cli.tune": "tune",
    "axolotl.cli.main": "axolotl",
    "trl.cli": "trl",
    "swift.cli.main": "swift",
}
# With the number of words that come before the command, besides options.
_WRAPPERS = {
    **dict.fromkeys(("env", "nohup", "time", "nice", "ionice", "stdbuf", "setsid", "sudo"), 0),
    **dict.fromkeys(("exec", "command", "numactl", "unbuffer", "uvx", "python"), 0),
    **dict.fromkeys(("timeout", "taskset", "uv", "poetry", "pdm", "hatch", "pipenv", "pixi"), 1),
    **dict.fromkeys(("conda", "mamba", "micromamba", "pipx", "nsys"), 1),
    **dict.fromkeys(("apptainer", "singularity", "docker", "podman", "enroot"), 2),
}
# Their value may well be a launcher's name, as in `conda run -n deepspeed`.
_NAMING = ("-n", "--name", "-e", "--environment", "--with", "--extra", "--group", "--from")
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_KEYWORDS = ("if", "then", "else", "elif", "while", "until", "do", "!", "{")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_DEEPEST = 8
_MOST_OPTIONS = 64


def find_starter(words: Sequence[str], variables: Container[str]) -> Starter | None:
    """`variables` are the names that the job sets."""
    in_line = any(f"{name}=" in word for name in _TELLING for word in words)
    is_told = in_line or any(name in variables for name in _TELLING)
    return _starter(words, is_told, 0)


def _starter(words: Sequence[str], is_told: bool, depth: int) -> Starter | None:
    words = list(dropwhile(_ASSIGNMENT.match, words))
    if not words or depth > _DEEPEST:
        return None
    if known := _known(words, is_told):
        return known
    program = _program(words[0])
    in_shell = program in _SHELLS
    commands = _shell_commands(words) if in_shell else _wrapped(words, is_told)
    for command in commands:
        if found := _starter(command, is_told, depth + 1):
            return found._replace(behind=program, in_shell=in_shell or found.in_shell)
    return None


def _program(word: str) -> str:
    return re.sub(r"(?<=^python)[\d.]+$|\.(hydra|mpich|openmpi)$", "", basename(word))


def _known(words: Sequence[str], is_told: bool) -> Starter | None:
    if words[0] == "-m" and len(words) > 1:
        program, rest = _MODULES.get(words[1], ""), words[2:]
    else:
        program, rest = _program(words[0]), words[1:]
    for name in (program, " ".join((program, *rest[:1]))):
        if name in _STARTERS:
            return Starter(name, _STARTERS[name])
    return Starter(program, _IF_TOLD[program]) if is_told and program in _IF_TOLD else None


def _wrapped(words: Sequence[str], is_told: bool) -> Iterator[Sequence[str]]:
    """What a wrapper runs. Only it knows which options take a value, so each reading is tried."""
    program = _program(words[0])
    if program not in _WRAPPERS:
        return
    to_pass = _WRAPPERS[program]
    for position in range(1, min(len(words), _MOST_OPTIONS)):
        before, word, rest = words[position - 1], words[position], words[position:]
        may_be_value = before.startswith("-") and before != "--" and "=" not in before
        if word == "-m" and program in ("python", "uv"):
            yield rest
            return
        if word.startswith("-") or _ASSIGNMENT.match(word) or before in _NAMING:
            continue
        if word.endswith((".py", ".sh")) or (before, program) == ("-c", "python"):
            return
        leads_on = _known(rest, is_told) or _program(word) in (*_WRAPPERS, *_SHELLS)
        if leads_on and (may_be_value or not to_pass):
            yield rest
            return
        if not may_be_value and (to_pass := to_pass - 1) < 0:
            return


def _shell_commands(words: Sequence[str]) -> Iterator[Sequence[str]]:
    flags = (n for n, word in enumerate(words[:-1]) if re.fullmatch(r"-[a-z]*c[a-z]*", word))
    at = next(flags, None)
    if at is None or any(word.endswith(".sh") for word in words[:at]):
        return
    lexer = shlex.shlex(words[at + 1].replace("\\\n", ""), posix=True, punctuation_chars=";&|()\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    try:
        tokens = list(lexer)
    except ValueError:  # The shell will say what is wrong with it.
        return
    for is_separator, command in groupby(tokens, lambda token: not token.strip(";&|()\n")):
        if not is_separator:
            yield list(dropwhile(_KEYWORDS.__contains__, command))
