"""Joins the detectors' findings into one list for an attempt, with the root cause first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from .._bars import without_frames
from .._findings import AllocationEnd, Finding
from .._observations import (
    Adapters,
    CheckpointMoved,
    Counted,
    Exited,
    Hooked,
    NodeEvent,
    NodeSetting,
    OldStore,
    Raised,
    Readings,
    Saving,
    Started,
    Stopping,
)
from . import check_warnings
from .breakpoints import BreakpointDetector
from .detector import Detector
from .facts import exceptions
from .facts.attempt import AttemptFacts, Process
from .failures import (
    causes,
    exits,
    from_scratch,
    infrastructure,
    network,
    unreadable,
)
from .failures.exits import Death
from .failures.own_ranks import OwnRanks
from .failures.script_steps import ScriptSteps
from .gpus.detector import GpuDetector
from .losses.finding import not_finite
from .losses.streaks import LossWatch
from .mistakes import naming
from .mistakes.gradients import GradientDetector
from .network.live import SlowNetwork
from .rules import LogRule
from .sharing.explain import with_mistakes
from .slow.detector import SpeedDetector
from .stalls.detector import StallDetector


def _as_warning(finding: Finding) -> Finding:
    """Whatever a job printed, it was no error if the job succeeded."""
    is_printed = finding.detector == "log" or finding.kind in ("wrong-interface", "nccl-error")
    return replace(finding, severity="warning") if is_printed else finding


class Diagnosis:
    def __init__(
        self,
        nodes: Sequence[NodeSetting],
        *,
        hook: bool = True,
        spawns: bool = False,
        steps: ScriptSteps | None = None,
        stall_after: float | None = None,
        max_threshold: float | None = None,
        warnings: Iterable[Finding] = (),
        known: Iterable[Finding] = (),
        site_rules: Iterable[LogRule] = (),
    ) -> None:
        """`known` are an earlier supervisor's findings: the readings behind them are gone."""
        self.facts = AttemptFacts(nodes, site_rules)
        self._hook = hook
        self._warnings = tuple(warnings)
        self._steps = steps
        self._script = self.facts.launchers[steps.host] if steps else None
        self._spawns = spawns or bool(self._script)
        if self._script:
            self._script.is_script = True
        stalls = StallDetector(stall_after, max_threshold)
        self.detectors: list[Detector] = [
            GpuDetector(self.facts),
            stalls,
            BreakpointDetector(),
            GradientDetector(),
            SpeedDetector(),
        ]
        self._own_ranks = OwnRanks()
        self._network = SlowNetwork()
        self._losses: defaultdict[tuple[str, int | None], LossWatch] = defaultdict(LossWatch)
        self._set_aside: dict[tuple[str, str], CheckpointMoved] = {}
        self._findings = {finding.id: finding for finding in known}
        self._deaths: dict[tuple[str, int | None], Death] = {}
        self._now = 0.0
        self._changed_hosts: set[str] = set()
        self._job_state: object = None

    def observe(self, host: str, event: NodeEvent) -> None:
        facts = self.facts
        self._changed_hosts.add(host)
        for detector in self.detectors:
            detector.observe(facts, host, event)
        self._own_ranks.observe(host, event)
        if isinstance(event, CheckpointMoved):
            self._set_aside.setdefault((host, event.path), event)
        elif isinstance(event, Adapters):
            self._network.observe(host, event)
        elif isinstance(event, Stopping):
            facts.stopping_at[host] = event.at
        elif isinstance(event, Counted):
            facts.process(host, event.rank).last_counts = event.counts
        elif isinstance(event, OldStore):
            facts.process(host, event.rank).old_store = event
            for each in facts.ranks.values():  # A helper may have had a group of its own before.
                each.has_communicated = False
        elif isinstance(event, Saving) and event.file:
            facts.process(host, event.rank).writing += (event.file,)
        elif isinstance(event, Hooked):
            facts.process(host, event.rank).hook_seen = True
        elif isinstance(event, Started | Raised | Exited):
            process = facts.process(host, event.rank)
            if isinstance(event, Started):
                self._note_start(process, event)
            elif isinstance(event, Raised):
                process.raised = process.raised or exceptions.original(event)
                process.hook_seen = True
            else:
                process.exited = event
                process.raised = exits.with_printed_message(process)
            if death := exits.death_of(process, facts):
                self._deaths[host, event.rank] = death
                if death.match:  # The script may have sent its own errors to a file.
                    process.note(death.match)
            else:
                self._deaths.pop((host, event.rank), None)

    def _note_start(self, process: Process, started: Started) -> None:
        if process.started:  # The launcher has restarted it.
            self._note_successor(process)
            process.matches.clear()
            process.old_store, process.has_communicated, process.writing = None, False, ()
        process.started, process.raised, process.exited, process.reading = started, None, None, None
        process.last_counts = process.at_failure = None
        if self._steps and process.rank is not None:
            self._steps.note_start(started.program)

    def _note_successor(self, process: Process) -> None:
        """A quick restart, or a script's next step, must not hide a failure."""
        if (process.host, process.rank) in self._deaths:
            findings = self.conclude(self._now)
            if self._steps:
                self._steps.keep(process, findings)

    def observe_output(self, host: str, rank: int | None, lines: bytes) -> None:
        for match in self.facts.scanner.scan(without_frames(lines)):
            self.facts.process(host, rank).note(match)
        self._losses[host, rank].feed(lines)

    def observe_readings(self, host: str, readings: Readings, now: float) -> None:
        if readings.stopped:
            self.observe_unreachable(host)
            self.facts.unread[host] = readings.stopped
            return
        self.facts.unread.pop(host, None)
        before, self.facts.readings[host] = self.facts.readings.get(host), readings
        if readings.pauses or not before or before.pauses:
            self._changed_hosts.add(host)
        for reading in readings.ranks:
            process = self.facts.ranks[reading.rank]
            process.take(reading, bool(self._deaths))
            process.hook_seen |= reading.progress is not None
            process.hook_seen &= not reading.lost_hook
            process.readings_without_hook += not process.hook_seen
        if not self._is_ending():
            for detector in self.detectors:
                detector.update(self.facts, host, now)

    def observe_gpus(self, host: str, readings: Readings, now: float) -> None:
        """Of these readings only the GPUs' are known to be true."""
        if known := self.facts.readings.get(host):
            self.observe_readings(host, replace(known, gpus=readings.gpus), now)

    def observe_unreachable(self, host: str) -> None:
        self._changed_hosts.add(host)
        self.facts.readings.pop(host, None)
        self.facts.unread.pop(host, None)
        for rank in self.facts.nodes[host].ranks:
            self.facts.ranks[rank].reading = None

    def observe_allocation_end(self, reason: AllocationEnd) -> None:
        self.facts.allocation_end = reason

    def observe_lost(self, host: str, reason: str) -> None:
        self.observe_unreachable(host)
        self.facts.lost[host] = reason

    def observe_silence(self, host: str, reason: str | None) -> None:
        """`reason` says why a node's peers can't reach it either. None means that it is back."""
        self._changed_hosts.add(host)
        self.facts.silent.pop(host, None)
        if reason:
            self.facts.silent[host] = reason

    def observe_stop_request(self) -> None:
        self.facts.stopped_by_user = True

    def observe_end(self) -> None:
        self.facts.ended = True

    def observe_rank(self, host: str, rank: int, in_turn: bool = False) -> bool:
        """A rank that the plan did not foresee there. False if it runs on another node."""
        known = self.facts.ranks.get(rank)
        self._changed_hosts.add(host)
        if known:
            self._note_successor(known)
        is_admitted = self.facts.add_rank(host, rank, in_turn)
        if known and is_admitted and known.host != host:
            self._deaths.pop((known.host, rank), None)
        return is_admitted

    def host_of(self, rank: int) -> str:
        return self.facts.ranks[rank].host

    def awaits_culprit(self) -> bool:
        """Whether all failed ranks only lost a peer, which may yet print why it exited."""
        ranks = [death for death in self._deaths.values() if death.process.rank is not None]
        are_victims = bool(ranks) and all(death.is_victim for death in ranks)
        return are_victims and not self.facts.stalled and not self.facts.paused

    def has_script_succeeded(self) -> bool:
        exited = self._script and self._script.exited
        if not self._steps or not exited or exited.exit_code != 0:
            return False
        return not self._steps.has_failure(death.process for death in self._deaths.values())

    def take_changed_hosts(self) -> set[str]:
        """Those on which `rank_state` may have changed since the last call."""
        facts, hosts = self.facts, self._changed_hosts
        ranks = map(frozenset, (facts.stalled, facts.connecting, facts.waiting))
        state = (facts.ended, facts.stopped_by_user, *ranks)
        hosts = hosts if state == self._job_state else set(facts.nodes)
        self._job_state, self._changed_hosts = state, set()
        return hosts

    def rank_state(self, rank: int) -> str:
        process = self.facts.ranks[rank]
        exited = process.exited
        if exited and not exited.was_seen:
            return "stopped" if exited.asked_by else "unknown"
        if exited and (death := self._deaths.get((process.host, rank))):
            return "stopped" if self._follows_from_stop(death) else "failed"
        if exited:
            return "stopped" if exited.asked_by else "succeeded"
        if process.host in self.facts.lost or process.host in self.facts.silent:
            return "unknown"
        launcher = self.facts.launchers[process.host].exited
        if self._spawns and not process.started and launcher and not launcher.ends_the_job:
            return "succeeded"  # The command did this rank's work unseen, or needed no such rank.
        if self.facts.ended:
            return "unknown" if process.started else "stopped"
        readings = self.facts.readings.get(process.host)
        if readings and any(pause.rank == rank for pause in readings.pauses):
            return "paused"
        if rank in self.facts.stalled:
            return "stalled"
        if rank in self.facts.connecting:
            return "connecting"
        if rank in self.facts.waiting:
            return "waiting"
        return "running" if process.started else "starting"

    def conclude(self, now: float) -> list[Finding]:
        """Every finding so far, the root cause first and the resolved ones last."""
        self._now = now
        died = self._relevant_deaths()
        facts = self.facts
        facts.has_failure, facts.first_error = bool(died), causes.first_error(died)
        ongoing = [
            *infrastructure.lost_nodes(facts),
            *network.wrong_interfaces(facts),
            *self._detected(now),
            *unreadable.findings(facts),
        ]
        overriding = self._own_ranks.cause(facts) or infrastructure.overriding_cause(facts, died)
        if overriding:
            died, ongoing = [], [overriding, *ongoing]
        findings = with_mistakes(causes.explain(facts, died, ongoing), facts)
        findings = [naming.in_failure(finding, died, facts) for finding in findings]
        if facts.ended and not causes.has_error(findings) and not self.has_script_succeeded():
            findings = [*filter(None, [exits.ended_from_outside(facts)]), *findings]
        is_cut_short = facts.allocation_end  # Ranks may save, and exit with 0.
        if self._has_succeeded() and not is_cut_short:
            findings = [_as_warning(finding) for finding in findings]
        if self._spawns and self._commands_have_succeeded() and not is_cut_short:
            findings = [
                replace(f, severity="warning") if f.severity == "error" else f for f in findings
            ]
        findings = check_warnings.with_warnings(findings, self._warnings, facts)
        findings += filter(None, [from_scratch.finding(self._set_aside)])
        findings += [*self._loss_not_finite(), *self._network.findings(facts)]
        findings += self._own_ranks.warnings(facts, findings)
        if self._hook:
            findings += filter(None, [infrastructure.missing_hook(facts)])
        for detector in self.detectors:
            findings = [
                f if f.detector == detector.name else detector.enrich(facts, f) for f in findings
            ]
        findings = causes.fold(findings, self._affected_ranks())
        return self._with_resolved(self._steps.with_earlier(findings) if self._steps else findings)

    def _loss_not_finite(self) -> list[Finding]:
        streaks = [
            (self.facts.process(*log), streak)
            for log, watch in self._losses.items()
            for streak in watch.streaks.values()
        ]
        return not_finite(streaks, self.facts.ended)

    def _has_succeeded(self) -> bool:
        ends = [p.exited for p in (*self.facts.ranks.values(), self._script) if p]
        return self.facts.ended and all(end and end.exit_code == 0 for end in ends)

    def _commands_have_succeeded(self) -> bool:
        if self._script:  # Its end stops the nodes.
            return self.has_script_succeeded()
        ends = [p.exited for p in self.facts.launchers.values()]
        return not self.facts.is_stopping and all(end and end.exit_code == 0 for end in ends)

    def _relevant_deaths(self) -> list[Death]:
        """The failures that may be causes, earliest first."""
        facts = self.facts
        died = [death for death in self._deaths.values() if not self._follows_from_stop(death)]
        # A launcher's own failure only repeats that of its ranks, where there is one.
        ranks_ended = any(a.exited and a.exited.ends_the_job for a in facts.ranks.values())
        has_dead_rank = any(rank is not None for _, rank in self._deaths)
        if (ranks_ended and not self._spawns) or facts.lost or has_dead_rank:
            died = [death for death in died if death.process.rank is not None]
        return sorted(died, key=lambda death: death.at)

    def _follows_from_stop(self, death: Death) -> bool:
        """A stop reaches one node first, and the ranks of the others lose their peers."""
        return self.facts.stopped_by_user and death.is_victim

    def _is_ending(self) -> bool:
        # A command that starts its own ranks may outlive one of them.
        has_died = any(rank is None or not self._spawns for _, rank in self._deaths)
        return self.facts.is_stopping or self.facts.ended or has_died or bool(self.facts.lost)

    def _detected(self, now: float) -> Iterator[Finding]:
        is_ending = self._is_ending()
        for detector in self.detectors:
            if is_ending:
                own = (f for f in self._findings.values() if f.detector == detector.name)
                found = detector.final(self.facts, now, [f for f in own if f.status == "open"])
            else:
                found = detector.findings(self.facts, now)
            yield from (replace(finding, detector=detector.name) for finding in found)

    def _affected_ranks(self) -> set[int]:
        return {
            rank
            for rank, process in self.facts.ranks.items()
            if (process.exited and process.exited.asked_by and not self.facts.stopped_by_user)
            or ((death := self._deaths.get((process.host, rank))) and death.is_provoked)
        }

    def _with_resolved(self, present: list[Finding]) -> list[Finding]:
        ids = {finding.id for finding in present}
        past = [replace(f, status="resolved") for f in self._findings.values() if f.id not in ids]
        self._findings = {finding.id: finding for finding in (*present, *past)}
        return list(self._findings.values())
