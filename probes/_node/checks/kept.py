"""What a launch leaves beside the spools for the next one: our code, and where torch was found.

Neither is believed. The supervisor compares the code's SHA-256 with its own, and torch's place
holds only while all that Python went by to find it is unchanged.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ..common.spool import Spool, raw
from ..system import software
from ..system.resources import listed, text_of

CODE, TORCH = "kept-code", "kept-torch"
_LEAST_ROOM = 256 << 20  # On a smaller disk the job may need every byte.
_SETTLED = 2.0  # A file that is younger may have changed during the search.
# These differ from one login to the next, and tell Python nothing.
_OF_ONE_LOGIN = ("SSH_", "RANKTOP_", "SLURM", "SRUN_", "XDG_SESSION_", "KRB5CCNAME", "DBUS_")
_IMPORTED = ("torch", "sitecustomize", "usercustomize")
offered: dict[str, bytes] = {}  # By name. Only a launch stores them, so a look leaves nothing.


def _place(spool: Spool, name: str) -> str:
    return os.path.join(os.path.dirname(spool.root), name)


def store(spool: Spool) -> None:
    """A draft is made in the spool, so that it goes with that whatever happens."""
    while offered:
        name, content = offered.popitem()
        with suppress(OSError):
            disk = os.statvfs(spool.root)
            if disk.f_bavail * disk.f_frsize >= _LEAST_ROOM:
                with open(spool.path(name), "wb") as draft:
                    draft.write(content)
                os.replace(spool.path(name), _place(spool, name))
        spool.remove(name)


def packages(cwd: str, env: Mapping[str, str]) -> dict[str, Any]:
    """Only the search is saved. The versions are read anew."""
    lasting = sorted(item for item in env.items() if not item[0].startswith(_OF_ONE_LOGIN))
    # Python makes its path absolute by the real folder, and a link may since lead to another.
    inputs = sys.executable, sys.version, cwd, os.path.realpath(raw(cwd)), lasting
    asked = hashlib.sha256(ascii(inputs).encode()).hexdigest()
    with suppress(ValueError, TypeError):
        kept = offered.get(TORCH) or text_of(_place(Spool.around_this_code(), TORCH))
        question, found, stamps = json.loads(kept)
        if question == asked and _stamps(cwd, search := software.Search(*found)) == stamps:
            return software.of_torch(os.path.dirname(search.file))
    settled = (time.time() - _SETTLED) * 1e9
    search = software.search("torch", cwd, env, timeout=10)
    if not os.path.dirname(search.file):
        return {}
    stamps = _stamps(cwd, search)
    if all(stamp[-1] < settled for stamp in stamps.values()):
        offered[TORCH] = json.dumps((asked, search, stamps)).encode()
    return software.of_torch(os.path.dirname(search.file))


def _stamps(cwd: str, search: software.Search) -> dict[str, list[int]]:
    """Of those that exist. Not even root can set a file's time of change."""
    stamps = {}
    for path in _deciding(os.fsdecode(raw(cwd)), search):
        with suppress(OSError):
            info = os.stat(path)
            stamps[path] = [info.st_ino, info.st_size, info.st_ctime_ns]
    return stamps


def _deciding(cwd: str, search: software.Search) -> Iterator[str]:
    """The files whose coming, going or change could lead Python to another torch."""
    above = os.path.dirname(sys.executable)
    yield from (sys.executable, f"{above}/pyvenv.cfg", f"{os.path.dirname(above)}/pyvenv.cfg")
    yield from (os.path.join(cwd, file) for file in (search.file, *search.loaded))
    folders = [os.path.join(cwd, folder) for folder in (*search.path, *search.sites)]
    for site in search.sites:
        for file in (f"{site}/{name}" for name in listed(site) if name.endswith(".pth")):
            yield file
            # Python leaves a folder off its path for as long as that doesn't exist.
            lines = filter(None, map(str.strip, text_of(file).splitlines()))
            folders += (os.path.join(site, n) for n in lines if not n.startswith(("#", "import")))
    for folder in dict.fromkeys(folders):
        if not os.path.isdir(folder):
            yield folder  # An archive.
        names = (name for name in listed(folder) if name.partition(".")[0] in _IMPORTED)
        yield from (os.path.join(folder, name) for name in names)
