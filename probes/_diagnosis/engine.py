"""Joins the detectors' findings into one account of an attempt, with the root cause first."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from .._findings import AllocationEnd, Finding
from .._observations import (
    Exited,
    Hooked,
    NodeEvent,
    NodeSetting,
    Raised,
    Readings,
    SetAside,
    Started,
    Stopping,
)
from . import check_warnings
from .facts.attempt import Actor, Scene
from .failures import (
    causes,
    exits,
    from_scratch,
    infrastructure,
    log_findings,
    network,
    unreadable,
    victims,
)
from .failures.exits import Death
from .failures.own_ranks import OwnRanks
from .gpus.detector import Devices
from .rules.scan import scan
from .stalls.detector import Stalls


def _is_from_logs(finding: Finding) -> bool:
    return finding.id == victims.ID or finding.id.startswith(log_findings.PREFIX)


def _outlived(finding: Finding) -> Finding:
    """Whatever a job printed, it was no error if the job succeeded."""
    is_printed = _is_from_logs(finding) or finding.kind in ("wrong-interface", "nccl-error")
    return replace(finding, severity="warning") if is_printed else finding


class Diagnosis:
    def __init__(
        self,
        nodes: Sequence[NodeSetting],
        *,
        hook: bool = True,
        spawns: bool = False,
        stall_after: float | None = None,
        most_patience: float | None = None,
        warnings: Iterable[Finding] = (),
        known: Iterable[Finding] = (),
    ) -> None:
        """`known` are an earlier supervisor's findings: the readings behind them are gone."""
        self._scene = Scene(nodes)
        self._hook = hook
        self._warnings = tuple(warnings)
        self._spawns = spawns
        self._stalls = Stalls(stall_after, most_patience)
        self._devices = Devices()
        self._own_ranks = OwnRanks()
        self._set_aside: dict[tuple[str, str], SetAside] = {}
        self._findings = {finding.id: finding for finding in known}
        self._deaths: dict[tuple[str, int | None], Death] = {}
        self._disturbed = False
        self._now = 0.0

    @property
    def scene(self) -> Scene:
        return self._scene

    def observe(self, host: str, event: NodeEvent) -> None:
        scene = self._scene
        self._stalls.observe(scene, host, event)
        self._devices.observe(scene, host, event)
        self._own_ranks.observe(host, event)
        if isinstance(event, SetAside):
            self._set_aside.setdefault((host, event.path), event)
        elif isinstance(event, Stopping):
            scene.stopping_at[host] = event.at
            self._disturbed = True
        elif isinstance(event, Hooked):
            scene.actor(host, event.rank).hook_seen = True
        elif isinstance(event, Started | Raised | Exited):
            actor = scene.actor(host, event.rank)
            if isinstance(event, Started):
                self._begin(actor, event)
            elif isinstance(event, Raised):
                actor.raised, actor.hook_seen = actor.raised or event, True
            else:
                actor.exited = event
                actor.raised = exits.with_printed_message(actor)
            death = exits.death_of(actor, scene)
            if death:
                self._deaths[host, event.rank] = death
                if death.clue:  # The script may have sent its own errors to a file.
                    actor.note(death.clue)
            else:
                self._deaths.pop((host, event.rank), None)

    def _begin(self, actor: Actor, started: Started) -> None:
        if actor.started:  # The launcher has started it anew.
            if (actor.host, actor.rank) in self._deaths:
                self.conclude(self._now)  # Or a quick restart would leave no word of why.
            actor.clues.clear()
        actor.started, actor.raised, actor.exited, actor.reading = started, None, None, None

    def observe_output(self, host: str, rank: int | None, lines: bytes) -> None:
        actor = self._scene.actor(host, rank)
        for clue in scan(lines):
            actor.note(clue)

    def observe_readings(self, host: str, readings: Readings, now: float) -> None:
        if readings.stopped:
            self.observe_unreachable(host)
            self._scene.unread[host] = readings.stopped
            return
        self._scene.unread.pop(host, None)
        self._scene.readings[host] = readings
        for reading in readings.ranks:
            actor = self._scene.ranks[reading.rank]
            actor.reading = reading
            actor.hook_seen |= reading.progress is not None
            actor.readings_without_hook += not actor.hook_seen
        if not self._is_ending():
            self._devices.update(self._scene, now)

    def observe_unreachable(self, host: str) -> None:
        self._scene.readings.pop(host, None)
        self._scene.unread.pop(host, None)
        for rank in self._scene.nodes[host].ranks:
            self._scene.ranks[rank].reading = None

    def observe_allocation_end(self, reason: AllocationEnd) -> None:
        self._scene.allocation_end = reason

    def observe_lost(self, host: str, reason: str) -> None:
        self.observe_unreachable(host)
        self._scene.lost[host] = reason

    def observe_silence(self, host: str, reason: str | None) -> None:
        """Whether its peers miss a node too."""
        self._scene.silent.pop(host, None)
        self._scene.silent.update({host: reason} if reason else {})

    def observe_stop_request(self) -> None:
        self._scene.stopped_by_user = self._disturbed = True

    def observe_end(self) -> None:
        self._scene.ended = True

    def observe_rank(self, host: str, rank: int) -> bool:
        """A rank that the plan did not foresee there. False if it runs on another node."""
        return self._scene.seat(host, rank)

    def host_of(self, rank: int) -> str:
        return self._scene.ranks[rank].host

    def awaits_culprit(self) -> bool:
        """Whether all that have died so far only lost a peer, which may yet say why it left."""
        ranks = [death for death in self._deaths.values() if death.actor.rank is not None]
        return bool(ranks) and all(death.is_victim for death in ranks) and not self._stalls.stalled

    def rank_state(self, rank: int) -> str:
        actor = self._scene.ranks[rank]
        exited = actor.exited
        if exited and not exited.was_seen:
            return "stopped" if exited.asked_by else "unknown"
        if exited and (death := self._deaths.get((actor.host, rank))):
            return "stopped" if self._follows_from_stop(death) else "failed"
        if exited:
            return "stopped" if exited.asked_by else "succeeded"
        if actor.host in self._scene.lost or actor.host in self._scene.silent:
            return "unknown"
        launcher = self._scene.launchers[actor.host].exited
        if self._spawns and not actor.started and launcher and not launcher.ends_the_job:
            return "succeeded"  # The command did this rank's work unseen, or needed no such rank.
        if self._scene.ended:
            return "unknown" if actor.started else "stopped"
        if rank in self._stalls.stalled:
            return "stalled"
        if rank in self._stalls.waiting:
            return "waiting"
        return "running" if actor.started else "starting"

    def conclude(self, now: float) -> list[Finding]:
        """Every finding so far, the root cause first and the resolved ones last."""
        self._now = now
        died = self._telling_deaths()
        scene = self._scene
        standing = [
            *infrastructure.lost_nodes(scene),
            *network.wrong_interfaces(scene),
            *self._from_readings(now, died),
            *unreadable.findings(scene),
        ]
        if overriding := self._own_ranks.cause(scene) or infrastructure.overriding_cause(
            scene, died
        ):
            findings = causes.explain(scene, [], [overriding, *standing])
        else:
            findings = causes.explain(scene, died, standing)
        if scene.ended and not causes.has_error(findings):
            findings = [*filter(None, [exits.ended_from_outside(scene)]), *findings]
        if self._has_succeeded():
            findings = [_outlived(finding) for finding in findings]
        if self._spawns and self._commands_have_succeeded():
            findings = [
                replace(f, severity="warning") if f.severity == "error" else f for f in findings
            ]
        findings = check_warnings.with_warnings(findings, self._warnings, scene)
        findings += filter(None, [from_scratch.finding(self._set_aside)])
        findings += self._own_ranks.remarks(scene, findings)
        if self._hook:
            findings += filter(None, [infrastructure.missing_hook(scene)])
        findings = [self._devices.enrich(finding, scene) for finding in findings]
        return self._remember(causes.fold(findings, self._suffered()))

    def _has_succeeded(self) -> bool:
        return self._scene.ended and all(
            actor.exited and actor.exited.exit_code == 0 for actor in self._scene.ranks.values()
        )

    def _commands_have_succeeded(self) -> bool:
        ends = [actor.exited for actor in self._scene.launchers.values()]
        return not self._disturbed and all(end and end.exit_code == 0 for end in ends)

    def _telling_deaths(self) -> list[Death]:
        """Earliest first."""
        scene = self._scene
        died = [death for death in self._deaths.values() if not self._follows_from_stop(death)]
        # A launcher's own failure only repeats that of its ranks, where there is one.
        ranks_ended = any(a.exited and a.exited.ends_the_job for a in scene.ranks.values())
        if (ranks_ended and not self._spawns) or scene.lost or self._has_dead_rank():
            died = [death for death in died if death.actor.rank is not None]
        return sorted(died, key=lambda death: death.at)

    def _follows_from_stop(self, death: Death) -> bool:
        """A stop reaches one node first, and the ranks of the others lose their peers."""
        return self._scene.stopped_by_user and death.is_victim

    def _has_dead_rank(self) -> bool:
        return any(rank is not None for _, rank in self._deaths)

    def _is_ending(self) -> bool:
        # A command that starts its own ranks may outlive one of them.
        has_died = any(rank is None or not self._spawns for _, rank in self._deaths)
        return self._disturbed or self._scene.ended or has_died or bool(self._scene.lost)

    def _from_readings(self, now: float, died: list[Death]) -> list[Finding]:
        scene = self._scene
        if not self._is_ending():
            return [*self._devices.findings(scene, now), *self._stalls.findings(scene, now)]
        known = [
            finding
            for finding in self._findings.values()
            if finding.status == "open"
            and not _is_from_logs(finding)
            and not check_warnings.is_of_checks(finding)
        ]
        finished = scene.ended and not self._disturbed
        return [
            *self._devices.last_findings(scene, now, known),
            *self._stalls.last_findings(known, died[0] if died else None, finished),
        ]

    def _suffered(self) -> set[int]:
        return {
            rank
            for rank, actor in self._scene.ranks.items()
            if (actor.exited and actor.exited.asked_by and not self._scene.stopped_by_user)
            or ((death := self._deaths.get((actor.host, rank))) and death.is_provoked)
        }

    def _remember(self, present: list[Finding]) -> list[Finding]:
        ids = {finding.id for finding in present}
        past = [replace(f, status="resolved") for f in self._findings.values() if f.id not in ids]
        self._findings = {finding.id: finding for finding in (*present, *past)}
        return list(self._findings.values())
