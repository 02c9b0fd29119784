"""Makes an attempt's spool and puts ranktop's code in it.

It runs from memory, before there is a package to import from.
"""

from __future__ import annotations

import os
import stat

# Not TMPDIR: it can differ between two logins, and is often on a network file system.
_BASES = ("/tmp", "/var/tmp", "/dev/shm")


def unpack(name: str, files: dict[str, str]) -> str:
    """Returns the code's folder. A spool that exists keeps its code, which its agent runs."""
    chosen = os.environ.get("RANKTOP_SPOOL_DIR")
    bases = (chosen,) if chosen else _BASES
    roots = [os.path.join(base, f"ranktop-{os.getuid()}") for base in bases]
    for root in roots:
        code = os.path.join(root, name, "code")
        if is_private(root) and os.path.isdir(code):
            return code
    problems = []
    for root in roots:
        try:
            return _write(root, name, files)
        except OSError as error:
            problems.append(f"{root}: {error.strerror or error}")
    raise SystemExit(
        f"no folder can hold the logs ({'; '.join(problems)}). "
        "Export RANKTOP_SPOOL_DIR in --setup to name one on the node's own disk."
    )


def is_private(folder: str) -> bool:
    try:
        info = os.lstat(folder)
    except OSError:
        return False
    return stat.S_ISDIR(info.st_mode) and info.st_uid == os.getuid() and not info.st_mode & 0o077


def _write(root: str, name: str, files: dict[str, str]) -> str:
    os.makedirs(root, 0o700, exist_ok=True)
    if not is_private(root):
        raise OSError("it is not private to this user")
    staging = os.path.join(root, name, f"code.{os.getpid()}")
    for path, source in files.items():
        target = os.path.join(staging, path)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with open(target, "w", encoding="utf-8") as file:
            file.write(source)
    code = os.path.join(root, name, "code")
    os.rename(staging, code)
    return code
