"""Joins the detectors' findings into one account of an attempt, with the root cause first."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import inf

from msgspec.structs import replace

from .._findings import Evidence, Finding, manual_fix
from .._observations import (
    Exited,
    Hooked,
    NodeEvent,
    NodeSetting,
    Raised,
    Readings,
    Started,
    Stopping,
)
from .._text import name_ranks
from . import deaths, launching, network
from .deaths import Death
from .placement import Placement
from .scan import scan
from .scene import Actor, Scene, ranks_of
from .stalls import Stalls

_SEVERITIES = ("error", "warning", "info")
_FROM_READINGS = ("rank-stalled", "rank-busy", "duplicate-device")
_READINGS_BEFORE_HOOK_IS_MISSED = 8


class Diagnosis:
    def __init__(
        self,
        nodes: Sequence[NodeSetting],
        *,
        hook: bool = True,
        spawns: bool = False,
        stall_after: float | None = None,
        known: Iterable[Finding] = (),
    ) -> None:
        """`known` are an earlier supervisor's findings: the readings behind them are gone."""
        self._scene = Scene(nodes)
        self._hook = hook
        self._spawns = spawns
        self._stalls = Stalls(stall_after)
        self._placement = Placement()
        self._findings = {finding.id: finding for finding in known}
        self._deaths: dict[tuple[str, int | None], Death] = {}
        self._disturbed = False
        self._now = 0.0

    def observe(self, host: str, event: NodeEvent) -> None:
        scene = self._scene
        if isinstance(event, Stopping):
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
            death = deaths.death_of(actor, scene)
            if death:
                self._deaths[host, event.rank] = death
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
        self._scene.readings[host] = readings
        for reading in readings.ranks:
            actor = self._scene.ranks[reading.rank]
            actor.reading = reading
            actor.hook_seen |= reading.progress is not None
            actor.readings_without_hook += not actor.hook_seen
        if not self._is_ending():
            self._placement.update(self._scene, now)

    def observe_unreachable(self, host: str) -> None:
        self._scene.readings.pop(host, None)
        for rank in self._scene.nodes[host].ranks:
            self._scene.ranks[rank].reading = None

    def observe_allocation_end(self, reason: str) -> None:
        self._scene.allocation_end = reason

    def observe_lost(self, host: str, reason: str) -> None:
        self.observe_unreachable(host)
        self._scene.lost[host] = reason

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
        if actor.host in self._scene.lost:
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
        scene, self._now = self._scene, now
        died = [death for death in self._deaths.values() if not self._follows_from_stop(death)]
        # A launcher's own failure only repeats that of its ranks, where there is one.
        ranks_ended = any(a.exited and a.exited.ends_the_job for a in scene.ranks.values())
        if (ranks_ended and not self._spawns) or scene.lost or self._has_dead_rank():
            died = [death for death in died if death.actor.rank is not None]
        timed = [(-inf, finding) for finding in (*self._lost(), *network.wrong_interfaces(scene))]
        timed += [(-inf, finding) for finding in self._from_readings(now, died)]
        not_launched = [(-inf, finding) for finding in launching.failures(scene, died)]
        timed += not_launched
        if not scene.allocation_end and not not_launched:
            timed += deaths.explain([death for death in died if death.clue is None], scene)
        named = any(finding.severity == "error" for at, finding in timed if at == -inf)
        of_nccl = sorted(
            (d for d in died if d.clue and d.clue.rule.kind == "nccl-error" and not d.is_victim),
            key=lambda death: death.at,
        )
        if nccl := network.nccl_error(scene, [death.actor for death in of_nccl]):
            timed.append((of_nccl[0].at if of_nccl and not named else inf, nccl))
        timed += [(inf, finding) for finding in self._hook_missing()]
        if scene.ended and not any(f.severity == "error" and at < inf for at, f in timed):
            guess = deaths.without_culprit([death for death in died if death.is_victim], scene)
            timed += [(-inf, guess)] if guess else []
        timed.sort(key=lambda pair: (_SEVERITIES.index(pair[1].severity), pair[0]))
        return self._remember(self._fold([finding for _, finding in timed]))

    def _follows_from_stop(self, death: Death) -> bool:
        """A stop reaches one node first, and the ranks of the others lose their peers."""
        return self._scene.stopped_by_user and death.is_victim

    def _has_dead_rank(self) -> bool:
        return any(rank is not None for _, rank in self._deaths)

    def _is_ending(self) -> bool:
        return self._disturbed or self._scene.ended or bool(self._deaths or self._scene.lost)

    def _from_readings(self, now: float, died: list[Death]) -> list[Finding]:
        scene = self._scene
        duplicate = self._placement.finding(scene, now)
        if not self._is_ending():
            return [finding for finding in (duplicate, self._stalls.finding(scene)) if finding]
        # As ranks go, their readings no longer show what was wrong, so it stays as last seen.
        kept = {
            finding.id: finding
            for finding in self._findings.values()
            if finding.kind in _FROM_READINGS and finding.status == "open"
            if not finding.id.endswith("-peer")
        }
        if duplicate and (duplicate.ranks or duplicate.id not in kept):
            kept[duplicate.id] = duplicate
        first = min(died, key=lambda death: death.at, default=None)
        for finding in list(kept.values()):
            if finding.kind == "duplicate-device":
                continue
            if first and first.is_victim:  # Those who waited gave up.
                kept[finding.id] = replace(finding, severity="error")
            elif first or (scene.ended and not self._disturbed):
                del kept[finding.id]
        return list(kept.values())

    def _lost(self) -> list[Finding]:
        if reason := self._scene.allocation_end:
            advice = "Ask for more --time, or save on a warning: --slurm-arg=--signal=USR1@300."
            fix = manual_fix("more-time", "Outlast or expect the allocation's end", advice)
            evidence = (Evidence("slurm", None, None, reason),)
            summary = f"The job was ended with its allocation: {reason}"
            return [
                Finding(
                    id="killed-by-slurm",
                    kind="killed",
                    summary=summary,
                    evidence=evidence,
                    fixes=(fix,),
                )
            ]
        return [
            Finding(
                id=f"node-lost-{host}",
                kind="node-lost",
                ranks=self._scene.nodes[host].ranks,
                hosts=(host,),
                summary=f"{host} has lost {name_ranks(self._scene.nodes[host].ranks)}: {reason}",
                evidence=(Evidence("node", None, host, reason),),
            )
            for host, reason in self._scene.lost.items()
        ]

    def _hook_missing(self) -> list[Finding]:
        ranks = ranks_of(
            actor
            for actor in self._scene.ranks.values()
            if not actor.hook_seen
            and actor.readings_without_hook >= _READINGS_BEFORE_HOOK_IS_MISSED
        )
        if not ranks or not self._hook:
            return []
        text = "not Python 3.8 or newer, or run with -I, -E or -S, or with PYTHONPATH replaced"
        finding = Finding(
            id="hook-missing",
            kind="hook-missing",
            severity="info",
            ranks=ranks,
            hosts=self._scene.hosts_of(ranks),
            summary=f"No hook in {name_ranks(ranks)}: output shows, but stacks and stalls don't",
            evidence=(Evidence("process", ranks[0], self._scene.ranks[ranks[0]].host, text),),
        )
        return [finding]

    def _fold(self, findings: list[Finding]) -> list[Finding]:
        """Hangs the ranks and the NCCL errors that merely followed on the root cause."""
        if not findings or findings[0].severity != "error":
            return findings
        if findings[0].id.endswith("-peer") and not findings[0].ranks:
            return findings  # With no culprit known, nobody is cleared.
        root, *rest = findings
        suffered = {
            rank
            for rank, actor in self._scene.ranks.items()
            if (actor.exited and actor.exited.asked_by and not self._scene.stopped_by_user)
            or ((death := self._deaths.get((actor.host, rank))) and death.clue)
        }
        affected = tuple(sorted(suffered.union(root.affected_ranks).difference(root.ranks)))
        rest = [replace(f, caused_by=root.id) if f.kind == "nccl-error" else f for f in rest]
        return [replace(root, affected_ranks=affected), *rest]

    def _remember(self, present: list[Finding]) -> list[Finding]:
        ids = {finding.id for finding in present}
        past = [replace(f, status="resolved") for f in self._findings.values() if f.id not in ids]
        self._findings = {finding.id: finding for finding in (*present, *past)}
        return list(self._findings.values())
