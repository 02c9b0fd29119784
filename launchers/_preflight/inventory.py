"""The hosts that this machine knows of. Finding them contacts none of them."""

from __future__ import annotations

import asyncio
import glob
import os
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...probes._text import one_line
from .._errors import UserError
from .._spec.hosts import parse_address, parse_hosts
from .._transports.command import output_of

_MOST_INCLUDES = 16  # Deep, as in ssh.
_SETTING = re.compile(r"\s*(host|include)(?:\s*=\s*|\s+)(.*)", re.IGNORECASE)
_HOSTFILE = re.compile(
    r"(host_?file|machine_?file|node_?file|hosts|machines|nodes)([-_]\w+)?(\.txt)?"
    r"|hostfile\.\w+|.+\.(hosts|hostfile)",
    re.IGNORECASE,
)
_FORGES = ("github.com", "gitlab.com", "bitbucket.org", "codeberg.org", "hf.co")
_SLURM_PATIENCE = 8
_COLUMNS = ("NodeList", "Partition", "StateLong", "Gres", "GresUsed")


class SlurmNode(NamedTuple):
    name: str
    partition: str
    state: str
    gpus: int
    gpus_taken: int
    users: tuple[str, ...] = ()

    @property
    def gpus_free(self) -> int:
        """A mark after the state, as in `idle*`, says that the node is not simply there."""
        return self.gpus - self.gpus_taken if self.state in ("idle", "mixed") else 0


class SlurmIsSilent(UserError):
    """There is a Slurm, so any host may be one of its nodes."""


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


async def slurm_nodes() -> list[SlurmNode]:
    """Once for each partition that a node is in."""
    columns = ",".join(f"{name}:300|" for name in _COLUMNS)
    (status, listing), (failed, jobs) = await asyncio.gather(
        output_of("sinfo", "--noheader", "--Node", "-O", columns, patience=_SLURM_PATIENCE),
        output_of("squeue", "--noheader", "-t", "R", "-o", "%u|%N", patience=_SLURM_PATIENCE),
    )
    if status:
        is_silent = status == 124 or "contact slurm controller" in listing
        raise (SlurmIsSilent if is_silent else UserError)(one_line(listing.split("\n")[-1]))
    return parse_slurm(listing, "" if failed else jobs)


def parse_slurm(listing: str, jobs: str) -> list[SlurmNode]:
    users: dict[str, dict[str, None]] = {}
    for user, _, nodes in (line.partition("|") for line in jobs.splitlines()):
        with suppress(UserError):
            for host in parse_hosts(nodes):
                users.setdefault(host.name, {})[user] = None
    rows = ([cell.strip() for cell in line.split("|")] for line in listing.splitlines())
    return [
        SlurmNode(name, part.rstrip("*"), state, _gpus(has), _gpus(used), (*users.get(name, ()),))
        for name, part, state, has, used in (row[:5] for row in rows if len(row) >= 5)
    ]


def _gpus(resources: str) -> int:
    """Slurm writes gpu:8, or gpu:a100:4(S:0-1),gpu:v100:2(IDX:0,3)."""
    items = (item.split(":") for item in re.sub(r"\(.*?\)", "", resources).split(","))
    return sum(int(item[-1]) for item in items if item[0] == "gpu" and item[-1].isdecimal())
