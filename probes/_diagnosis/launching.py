"""A launcher that could not do its own part."""

from __future__ import annotations

import re
from collections.abc import Iterator

from .._findings import Finding, manual_fix
from .._text import one_line
from .deaths import Death
from .scene import Scene

# OpenSSH's own words, which mpirun passes on when it can't log in to another node.
_LOGIN_FAILED = re.compile(
    r"^.*(?:Host key verification failed|Permission denied \([a-z,-]+\)"
    r"|ssh: (?:connect to host|Could not resolve hostname)).*$",
    re.MULTILINE,
)


def failures(scene: Scene, died: list[Death]) -> Iterator[Finding]:
    for actor in (death.actor for death in died if death.actor.rank is None):
        said = _LOGIN_FAILED.search(actor.exited.tail) if actor.exited else None
        if said and len(scene.nodes) > 1:
            line = one_line(said[0])
            advice = (
                f"Give {actor.host} a key and the host keys for the other nodes, so that `ssh` "
                "there asks nothing. --launcher direct needs no login between nodes."
            )
            yield Finding(
                id="ssh-failure-launcher",
                kind="ssh-failure",
                hosts=(actor.host,),
                summary=f"The launcher on {actor.host} can't log in to a node: {line}",
                evidence=(actor.evidence("log", line),),
                fixes=(manual_fix("node-keys", "Let the nodes log in to each other", advice),),
            )
