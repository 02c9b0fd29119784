"""Reads the job's script for a line that is certain to start ranks of its own.

Whatever is not certain is left to `copies`, which sees it happen.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_LARGEST = 200_000
_SHELLS = ("sh", "bash", "zsh", "dash")
_HINTS = (
    "torchrun", "distributed.run", "distributed.launch", "spawn", "start_processes", "accelerate",
    "deepspeed", "horovodrun", "colossalai",
)  # fmt: skip
# Each pattern is compiled only if it is needed, since every launch comes this way.
_LAUNCHER = (
    r"(?:\S*/)?(?:(torchrun|deepspeed|horovodrun|accelerate launch|colossalai run)"
    r"|(?:python[\d.]*|\$\{?\w+\}?)(?: -[uOB])* -m (torch\.distributed\.(?:run|launch)))(?: |$)"
)
_BEFORE_PROGRAM = r"(?:(?:\w+=\S*|exec|env|nohup|time|uv run) )*"
_SHELL_TOKEN = (
    r"""(?s)#[^\n]*|(?P<word>(?:[<>]&|&>|\\.|'[^']*'|"(?:\\.|[^"\\])*"|\$\([^)]*\)"""
    r"""|[^\s;&|()'"\\])+)|(?P<operator>&&|\|\||[\n;&|()])"""
)
_OPENING = ("if", "case", "for", "while", "until", "select", "{")
_CLOSING = ("fi", "esac", "done", "}")
_LEADING = ("then", "else", "elif", "do", "!")
_KNOWS_ITS_RANK = (
    r"""\$\{?(?:LOCAL_RANK|RANK|SLURM_PROCID|SLURM_LOCALID)\b|(?:get|getenv)\(\s*['"](?:LOCAL_)?RANK"""
    r"""|\[['"](?:LOCAL_)?RANK['"]\](?!\s*=[^=])"""
)
_KNOWS_ITS_NODE = r"""(?:\$\{?|['"])(?:NODE_RANK|GROUP_RANK)\b"""
_RUNNERS = ("run", "call", "check_call", "check_output", "Popen", "system", "execvp")


def find(cwd: str, command: list[str]) -> dict[str, Any] | None:
    with suppress(OSError, SyntaxError, ValueError, RecursionError):
        name = command and _script_of(cwd, command)
        if not name:
            return None
        with open(os.path.join(cwd, name), "rb") as file:
            content = file.read(_LARGEST + 1)
        text = content.decode("utf-8", "replace")
        is_python = name.endswith(".py")
        is_shell = name != command[0] or re.match(r"#!.*\b(ba|z|da)?sh\b", text)
        if len(content) > _LARGEST or not any(hint in text for hint in _HINTS):
            return None
        if re.search(_KNOWS_ITS_RANK, text) or not (is_python or is_shell):
            return None
        for line, launcher in _in_python(content) if is_python else _in_shell(text):
            spans_nodes = re.search(_KNOWS_ITS_NODE, text) is not None
            return {"file": name, "line": line, "name": launcher, "spans_nodes": spans_nodes}
    return None


def _script_of(cwd: str, command: list[str]) -> str | None:
    first, *rest = command
    is_python = re.fullmatch(r"python[\d.]*", os.path.basename(first))
    if is_python and rest:
        first, *rest = rest
    if first == "-m" and rest:
        stem = rest[0].replace(".", "/")
        names = [f"{stem}.py", f"{stem}/__main__.py"]
    elif os.path.basename(first) in _SHELLS:
        names = [word for word in rest if not re.fullmatch(r"-[eluvx]+", word)][:1]
    else:
        names = [first] if first.endswith(".py") or ("/" in first and not is_python) else []
    return next((name for name in names if os.path.isfile(os.path.join(cwd, name))), None)


def _launcher_in(words: list[str]) -> str | None:
    line = " ".join(re.sub(r"\s", "_", word).replace('"', "") for word in words)
    found = re.match(_BEFORE_PROGRAM + _LAUNCHER, line)
    return (found[1] or found[2]) if found and not {"-h", "--help"} & set(words) else None


def _in_shell(text: str) -> Iterator[tuple[int, str]]:
    """The launchers that run under no condition, unless the script fails first."""
    depth = 0
    for line, after, words in _commands(text):
        while words and words[0] in (*_OPENING, *_CLOSING, *_LEADING):
            depth += (words[0] in _OPENING) - (words[0] in _CLOSING)
            words = words[1:]
        depth += words[:1] == ["function"] and "{" in words
        launcher = _launcher_in(words)
        if launcher and not depth and after not in ("&&", "||"):
            yield line, launcher
        replaces_shell = words[:1] == ["exec"] and not re.match(r"\d*[<>&]", "".join(words[1:]))
        if replaces_shell or words in (["exit"], ["exit", "0"], ["exit", "$?"]):
            return
        if any("<<" in word for word in words):  # The lines that follow are no commands.
            return


def _commands(text: str) -> Iterator[tuple[int, str, list[str]]]:
    """Each with its line, and the operator before it. That after `cd` is no condition."""
    words: list[str] = []
    start, after = 0, ""
    for token in re.finditer(_SHELL_TOKEN, f"{text}\n"):
        word = (token["word"] or "").replace("\\\n", "")
        if word:
            start = start if words else token.start()
            words.append(word)
        elif token["operator"] and words:
            yield text.count("\n", 0, start) + 1, after, words
            is_plain = words[0] in ("cd", "source") and token["operator"] == "&&"
            words, after = [], after if is_plain else token["operator"]


def _in_python(content: bytes) -> Iterator[tuple[int, str]]:
    import ast

    from . import script

    tree = script.parse(content)
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}

    def joins(body: list[Any]) -> bool:
        called = map(script.name_of, script.certain_calls(body, dict(functions)))
        return "init_process_group" in called

    def words_of(node: Any) -> list[str]:
        if isinstance(node, (ast.List, ast.Tuple)):
            return [word for part in node.elts for word in words_of(part) or ["?"]]
        if isinstance(node, ast.JoinedStr) and node.values:
            return words_of(node.values[0])
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return node.value.split()
        return ["python"] if getattr(node, "attr", "") == "executable" else []

    if joins(tree.body):  # It is a rank itself, and what it starts are helpers.
        return
    for call in script.certain_calls(tree.body, dict(functions)):
        name, given = script.name_of(call), {k.arg: k.value for k in call.keywords}
        first: Any = call.args[0] if call.args else given.get("fn")
        if name in ("spawn", "start_processes"):
            worker = functions.get(getattr(first, "id", ""))
            count = call.args[2] if len(call.args) > 2 else given.get("nprocs")
            if worker and joins(worker.body) and count and getattr(count, "value", 0) != 1:
                yield call.lineno, "mp.spawn"
        elif name in _RUNNERS and (launcher := _launcher_in(words_of(first))):
            yield call.lineno, launcher
