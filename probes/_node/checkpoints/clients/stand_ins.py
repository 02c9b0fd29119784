"""In a later attempt, each installed client is started through a script that comes first on PATH.

The script keeps what the command would destroy, and then becomes the client. It lies outside the
spool, because a shell remembers where it has found a command, also after the attempt's end.
"""

from __future__ import annotations

import os
import sys

from ...common.light import Any, suppress

NAMES = ("aws", "s5cmd", "rclone", "mc", "mcli", "gsutil", "gcloud")
FOLDER = "ranktop-stand-ins"
CODE = "RANKTOP_STAND_INS"  # The package of the guard, and the folder to import it from.
REFUSED = 77
_GUARD = (
    "import os, sys; package, sys.path[0] = os.environ['RANKTOP_STAND_INS'].split(':', 1); "
    "__import__(package + '.keeping', fromlist=['main']).main()"
)
_SCRIPT = f"""\
# Written by ranktop, for the retries of a job. It may be deleted when none runs.
import _signal, os, sys
try:  # Python has changed LC_CTYPE in its own.
    with open("/proc/self/environ", "rb") as file:
        variables = dict(v.split(b"=", 1) for v in file.read().split(b"\\0") if v.find(b"=") > 0)
except OSError:
    variables = dict(os.environb)
folders = variables.get(b"PATH", b"").split(b":")
variables[b"PATH"] = b":".join(f for f in folders if b"/{FOLDER}/" not in f)
words = [os.path.basename(sys.argv[0]), *sys.argv[1:]]
try:
    guard = [sys.executable, "-E", "-s", "-S", "-c", {_GUARD!r}, *words]
    commands, passed_on = os.pipe()
    streams = [(os.POSIX_SPAWN_DUP2, passed_on, 1), (os.POSIX_SPAWN_DUP2, 2, 9)]
    streams.append((os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_RDWR, 0))
    pid = os.posix_spawn(guard[0], guard, variables, file_actions=streams)
    os.close(passed_on)
    if os.read(commands, 1):  # The guard stays, and passes on the client's input.
        os.dup2(commands, 0)
        words = words if words[-1] == "run" else words[:-1]
    elif os.waitpid(pid, 0)[1] == {REFUSED} << 8:
        sys.exit(1)
except OSError:
    pass
except KeyboardInterrupt:
    sys.exit(130)
variables[b"{CODE}"] = b""  # A client that has the hook is not guarded twice.
for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
    _signal.signal(number, _signal.SIG_DFL)
try:
    os.execvpe(words[0], words, variables)
except OSError as error:
    print(words[0] + ": " + error.strerror, file=sys.stderr)
    sys.exit(127 if error.errno == 2 else 126)
"""


def changes(path: str | None, spool: str) -> dict[str, str]:
    """To the variables. A client that is not installed must not seem to be."""
    theirs = [folder for folder in (path or "").split(":") if f"/{FOLDER}/" not in folder]
    installed = (n for n in NAMES if any(_is_program(os.path.join(f, n)) for f in theirs if f))
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    ours = list(filter(None, (_folder(name, cache, spool) for name in installed)))
    return {CODE: _code(), "PATH": ":".join(ours + theirs)} if ours else {}


def for_setup(spool: str, variables: dict[str, str]) -> str | None:
    """A folder with a folder for each client. Only their scripts get the `variables`."""
    from shlex import quote

    own = {**variables, CODE: _code()}
    settings = " ".join(f"{name}={quote(value)}" for name, value in own.items())
    top = os.path.join(spool, FOLDER, "setup")
    for name in NAMES:
        if not (folder := _folder(name, spool)) or ":" in top:
            return None
        os.makedirs(os.path.join(top, name), 0o700, exist_ok=True)
        with open(os.path.join(top, name, name), "wb") as file:
            file.write(os.fsencode(f'#!/bin/sh\n{settings} exec {quote(folder)}/{name} "$@"\n'))
        os.chmod(file.name, 0o700)
    return top


def is_refused(words: list[str], cwd: Any, variables: Any) -> bool:
    """For a client that is started past its stand-in."""
    import subprocess

    own = {os.fsdecode(k): v for k, v in (os.environ if variables is None else variables).items()}
    own.update({k: v for k, v in os.environ.items() if k.startswith("RANKTOP_")}, **{CODE: _code()})
    quiet: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    guard = [sys.executable, "-E", "-s", "-S", "-c", _GUARD, *words]
    return subprocess.call(guard, cwd=cwd, env=own, **quiet) == REFUSED


def _code() -> str:
    top = __file__
    for _ in __name__.split("."):
        top = os.path.dirname(top)
    return f"{__package__}:{top}"


def _is_program(path: str) -> bool:
    return os.access(path, os.X_OK) and os.path.isfile(path)


def _folder(name: str, *bases: str) -> str | None:
    from zlib import crc32

    first = f"#!{os.path.realpath(sys.executable)} -IS\n"
    if len(first) > 127 or len(first.split()) != 2:  # The kernel would not run it.
        return None
    text = os.fsencode(first + _SCRIPT)
    for base in (base for base in bases if os.path.isabs(base) and ":" not in base):
        folder = os.path.join(base, FOLDER, f"{name}-{crc32(text):08x}")
        script = os.path.join(folder, name)
        with suppress(OSError):
            if not os.path.exists(script):
                os.makedirs(folder, 0o700, exist_ok=True)
                with open(draft := f"{script}.{os.urandom(4).hex()}", "wb") as file:
                    file.write(text)
                os.chmod(draft, 0o700)
                os.replace(draft, script)
            if _is_program(script) and os.stat(script).st_uid == os.geteuid():
                return folder
    return None
