"""Decides how much of the hook a Python gets. One that is no rank loads next to nothing."""

from __future__ import annotations

import os

from .inrank.after_import import after_import

HOOKED = "RANKTOP_HOOKED"  # The pid of the first Python in a rank.
CLAIMED = "RANKTOP_CLAIMED"  # The rank that a process of the command has turned out to be.
EARLIER = "RANKTOP_EARLIER"  # The times that `Guard` takes, on the node's clock.


def install() -> None:
    role, keeper = os.environ["RANKTOP_KEEPER"].split(":")
    is_top, pid = os.getppid() == int(keeper), str(os.getpid())
    keep_compiler_out()
    if EARLIER in os.environ:
        from .checkpoints.guard import Guard

        Guard(*map(float, os.environ[EARLIER].split(":"))).install()
    if not role.isdigit():
        if CLAIMED not in os.environ:
            from .inrank.spawned import Spawned

            Spawned().install()
    elif is_top or os.environ.get(HOOKED, pid) == pid:
        os.environ[HOOKED] = pid
        _watch(int(role), is_top, is_first=True)
    else:
        after_import("torch.distributed.distributed_c10d", lambda _: _watch(int(role)))


def _watch(rank: int, is_top: bool = False, is_first: bool = False) -> None:
    from .inrank.kept_rank import KeptRank

    KeptRank(rank, is_top, is_first).install()


def keep_compiler_out() -> None:
    """torch.compile would trace our wrappers as the script's own code, and warn of them."""
    after_import("torch._dynamo.trace_rules", lambda rules: rules.add(__package__))
