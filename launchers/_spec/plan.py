"""The plan: exactly what each node will start. Preview and launch read the same one."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from itertools import chain
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ...probes._devices import Device
from ...probes._findings import Finding, Variables
from ...probes._masking import Secrets
from ...probes._observations import CheckpointMoved, NodeFacts, NodeSetting
from .secrets import masked, secrets_in_variables, secrets_in_words

# Who starts the ranks: the node's agent, a launcher on each node, one launcher for all nodes, the
# user's command itself, or the user's sbatch script.
StartedBy = Literal["agent", "launcher", "remote", "command", "script"]
NO_COMMAND = ("true",)  # Of a job that is made only to have its nodes checked.

GRACE = 30.0  # As torchrun's. Without --grace, it counts from the job's last write.
LONGEST_GRACE = 900.0
_MANY_NODES = 32
_MANY_RANKS = 256
_LOGS_IN_A_SECOND = 2048
_LONGEST_TURN = 4  # Seconds.
_CULPRIT_WAIT = 10.0


class Master(Struct, frozen=True):
    address: str
    port: str


class Process(Struct, frozen=True):
    rank: int | None  # None for the launcher.
    argv: tuple[str, ...]
    env: Variables
    arguments_at: int = 0  # Where those that a launcher adds go; 0 drops them.
    added: tuple[str, ...] = ()  # Those that it is going to add, such as --local-rank=0.

    @property
    def full_argv(self) -> tuple[str, ...]:
        at = self.arguments_at
        return (*self.argv[:at], *self.added, *self.argv[at:]) if at else self.argv


class Earlier(Struct, frozen=True):
    """When and where the checkpoints were written that an attempt must not destroy unread."""

    run: str
    attempt: int
    since: float
    until: float
    ran: tuple[tuple[float, float], ...]  # Each earlier attempt's start and end.
    folders: tuple[str, ...]
    has_neighbours: bool = False  # Another run is live in the job's folder.
    kept_from_setup: tuple[CheckpointMoved, ...] = ()
    files: tuple[str, ...] = ()  # The latest checkpoints that ranks were seen to write.


class NodePlan(Struct, frozen=True):
    host: str
    facts: NodeFacts
    gpus: tuple[Device, ...]  # Those that its ranks can see, in CUDA's order.
    env: Variables
    default_env: Mapping[str, str]  # For the variables that the node's own environment lacks.
    processes: tuple[Process, ...]
    launcher: Process | None = None
    launcher_name: str = "direct"
    earlier: Earlier | None = None

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(process.rank for process in self.processes if process.rank is not None)

    def setting(self) -> NodeSetting:
        env = {**self.default_env, **self.facts.env, **self.env}
        given = {name: value for name, value in env.items() if value is not None}
        known = {**self.facts.nccl_conf.settings, **given}
        rank_env = {p.rank: p.env for p in self.processes if p.rank is not None}
        return NodeSetting(
            self.host, self.ranks, self.facts, known, self.gpus, self.launcher_name, rank_env,
            in_script=not self.processes,
        )  # fmt: skip


class Plan(Struct, frozen=True):
    launcher: str
    master: Master
    nodes: tuple[NodePlan, ...]
    hook: bool
    grace: float
    restarts: bool = False  # The launcher starts failed ranks again, so only its end counts.
    started_by: StartedBy = "agent"
    rank_variable: str = "RANK"
    files: Mapping[str, str] = {}
    client: Process | None = None  # A launcher that runs where ranktop does.
    in_slurm: bool = False
    counts_are_guessed: bool = False  # The command may well start more ranks than planned.
    # Of the checks. An info shows only if it explains a failure.
    warnings: tuple[Finding, ...] = ()
    longest_grace: float | None = None  # None where `grace` holds exactly.

    @property
    def culprit_wait(self) -> float:
        """For a rank that has yet to say why it failed, or that raised and doesn't exit."""
        return _CULPRIT_WAIT if self.longest_grace else self.grace

    @property
    def world_size(self) -> int:
        return sum(len(node.processes) for node in self.nodes)

    @property
    def is_large(self) -> bool:
        """Its nodes send one batch a second, and summaries in place of most readings."""
        return len(self.nodes) > _MANY_NODES or self.world_size > _MANY_RANKS

    def logs_in_a_batch(self, node: NodePlan) -> int:
        """Storing a log costs the same for one line as for four, so the logs take turns."""
        return max(_LOGS_IN_A_SECOND // len(self.nodes), -(-len(node.processes) // _LONGEST_TURN))

    def spec_for(self, node: NodePlan) -> dict[str, Any]:
        """What the node's agent and keepers read."""
        return {
            "cwd": node.facts.cwd,
            "env": node.env,
            "default_env": {**_own_ras_address(node.facts), **node.default_env},
            "nccl_conf": node.facts.nccl_conf.settings,
            "nccl_debug_file": node.setting().env.get("NCCL_DEBUG_FILE"),
            "ranks": msgspec.to_builtins(node.processes),
            "launcher": msgspec.to_builtins(node.launcher),
            "hook": self.hook,
            "world_size": self.world_size,
            "grace": self.grace,
            "longest_grace": self.longest_grace,
            "culprit_wait": self.culprit_wait,
            "restarts": self.restarts,
            "started_by": self.started_by,
            "rank_variable": self.rank_variable,
            "earlier": msgspec.to_builtins(node.earlier),
            "in_slurm": self.in_slurm,
            "local_ranks": [] if self.counts_are_guessed and len(self.nodes) > 1 else node.ranks,
        }

    def _secrets(self) -> Secrets:
        processes = [p for node in self.nodes for p in (node.launcher, *node.processes) if p]
        lines = {process.argv for process in (*processes, self.client) if process}
        settings = {item for node in self.nodes for item in node.env.items()}
        settings.update(*(process.env.items() for process in processes))
        of_variables = (secrets_in_variables({name: value}) for name, value in settings)
        return Secrets(chain(*of_variables, *map(secrets_in_words, lines)))

    def to_event(self) -> dict[str, Any]:
        secrets = self._secrets()
        return {
            "launcher": "sbatch" if self.started_by == "script" else self.launcher,
            "world_size": self.world_size,
            "master_addr": self.master.address,
            "master_port": int(self.master.port) if self.master.port.isdigit() else None,
            "client": self.client and list(map(secrets.mask, self.client.argv)),
            "nodes": [_node_event(node, secrets) for node in self.nodes],
        }


def _own_ras_address(facts: NodeFacts) -> dict[str, str]:
    """All of 127.0.0.0/8 is loopback. So attempts differ by address, and take no further port."""
    if "NCCL_RAS_ADDR" in facts.nccl_conf.settings or not facts.nccl_conf.is_known:
        return {}
    first, second, third, _ = zlib.crc32(ascii(facts.spool).encode()).to_bytes(4, "big")
    return {"NCCL_RAS_ADDR": f"127.{1 + first % 254}.{second}.{1 + third % 254}:28028"}


def _node_event(node: NodePlan, secrets: Secrets) -> dict[str, Any]:
    def shown(env: Variables) -> Variables:
        return {name: value and secrets.mask(masked(name, value)) for name, value in env.items()}

    launcher = [node.launcher] if node.launcher else []
    return {
        "host": node.host,
        "ranks": list(node.ranks),
        "cwd": node.facts.cwd,
        "gpus": [gpu.index for gpu in node.gpus],
        "env": shown(node.env),
        "default_env": dict(node.default_env),
        "commands": [
            {"rank": p.rank, "argv": list(map(secrets.mask, p.full_argv)), "env": shown(p.env)}
            for p in (*launcher, *node.processes)
            if p.argv
        ],
    }
