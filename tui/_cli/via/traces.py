"""`profile --trace` with --via. The host writes the trace, which then comes to this machine."""

from __future__ import annotations

import gzip
import re
import shutil
import subprocess
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ....launchers._errors import NodeError
from .login import Login

_BEGINS = b"ranktop-trace\n"  # The host's profile may print something first.


@contextmanager
def brought_back(login: Login, options: Namespace) -> Iterator[list[str]]:
    """Gives the arguments to add to the command."""
    if options.command != "profile" or not options.trace:
        yield []
        return
    from ....launchers._profiling.asking import check_writable

    check_writable(path := Path(options.trace))
    status, folder = login.run("mktemp -d /tmp/ranktop-trace.XXXXXX")
    if status or not re.fullmatch(r"[\w/.-]+", folder):
        raise NodeError(login.host, "no folder for the trace can be made in /tmp")
    try:
        yield [f"--write-to={folder}/trace.gz"]
        with suppress(NodeError):  # The caller reports a broken connection.
            if login.run(f"test -s {folder}/trace.gz")[0]:
                return
            if not _copy(login, f"{folder}/trace.gz", path):
                raise OSError(f"the trace did not arrive whole in {path}")
    finally:
        with suppress(NodeError):
            login.run(f"rm -rf {folder}")


def _copy(login: Login, there: str, path: Path) -> bool:
    line = f"sh -c 'echo; echo ranktop-trace; exec cat {there}'"
    with login.start(line, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as ssh:
        assert ssh.stdout
        if _BEGINS not in ssh.stdout:
            return False
        with suppress(EOFError), path.open("wb") as file:
            is_packed = path.suffix == ".gz"
            shutil.copyfileobj(ssh.stdout if is_packed else gzip.GzipFile(fileobj=ssh.stdout), file)
    return not ssh.returncode
