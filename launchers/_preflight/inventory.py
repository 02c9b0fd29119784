"""The hosts that this machine knows of. Finding them contacts none of them."""

from __future__ import annotations

import glob
import os
import re
import shlex
from contextlib import suppress
from pathlib import Path

from .._errors import UserError
from .._spec.hosts import parse_address

_MOST_INCLUDES = 16  # Deep, as in ssh.
_SETTING = re.compile(r"\s*(host|include)(?:\s*=\s*|\s+)(.*)", re.IGNORECASE)
_HOSTFILE = re.compile(
    r"(host_?file|machine_?file|node_?file|hosts|machines|nodes)([-_]\w+)?(\.txt)?"
    r"|hostfile\.\w+|.+\.(hosts|hostfile)",
    re.IGNORECASE,
)
_FORGES = ("github.com", "gitlab.com", "bitbucket.org", "codeberg.org", "hf.co")


def ssh_aliases(config: Path, depth: int = 0) -> list[str]:
    """The names on `Host` lines that are no patterns."""
    try:
        lines = config.read_text(errors="replace").splitlines()
    except OSError:
        return []
    names: list[str] = []
    for match in filter(None, map(_SETTING.fullmatch, lines)):
        with suppress(ValueError):
            words = shlex.split(match[2], comments=True)
            if match[1].lower() == "host":
                names += filter(_is_alias, words)
            elif depth < _MOST_INCLUDES:
                for word in words:
                    pattern = Path.home() / ".ssh" / os.path.expanduser(word)
                    for path in sorted(glob.glob(str(pattern))):
                        names += ssh_aliases(Path(path), depth + 1) if path != str(config) else ()
    return list(dict.fromkeys(names))


def _is_alias(word: str) -> bool:
    with suppress(UserError):
        return parse_address(word).name == word and not word.endswith(_FORGES)
    return False


def hostfiles(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(p for p in folder.iterdir() if _HOSTFILE.fullmatch(p.name) and p.is_file())
    return []
