"""Runs a planned attempt until it ends. Only here are decisions made across nodes."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING

import msgspec

from ...probes._diagnosis.engine import Diagnosis
from ...probes._diagnosis.failures.script_steps import ScriptSteps
from ...probes._diagnosis.stalls import stack_groups
from ...probes._findings import Evidence, Finding
from ...probes._observations import Exited
from ...probes._site_rules import site_rules_on_demand
from .._detached import Detached
from .._progress.attempts import Training
from .._retry import known_fixes
from .._schedulers.slurm import SlurmScheduler
from .._schedulers.slurm_commands import for_ranks
from .._spec import script_lines
from .._spec.job import Job
from .._spec.plan import Plan
from .._store import records, requests, secrets
from .._store.folder import AttemptFolder
from .._store.journal import Journal
from .._transports.channel import Channel
from .._transports.connections import Access
from . import ending, notify
from .liveness import Liveness
from .node_session import NodeSession
from .requests.server import RequestServer, stop_options

if TYPE_CHECKING:
    from .script.running import ScriptRun

_TICK = 0.2
_RANKS_FOR_SLOW_TICK = 2048  # Each look at the job passes over all of its ranks.
# Time for ranks that fail for the same reason to say so before they are stopped.
_PEER_FAILURE_WAIT = 1.0
# How long an ending attempt waits for a node that is unreachable.
_UNREACHABLE_TIMEOUT = 20.0
_TASK_KILLED = 128 + 9  # As srun's exit status.
_OTHER_VERSION = Finding(
    id="other-version",
    kind="other-version",
    severity="warning",
    summary="Another version of ranktop started this attempt. Its logs and `stop` work as usual, "
    "but GPU readings, stacks, signals and stall detection return only with the next attempt",
)


class Attempt:
    def __init__(self, journal: Journal, plan: Plan, access: Access) -> None:
        self._journal = journal
        self._state = journal.state
        self._folder = journal.state.folder
        self._job = self._folder.job
        self._plan = plan
        self.tick = min(1.0, max(_TICK, plan.world_size / _RANKS_FOR_SLOW_TICK))
        self._environment = access.environment
        self._client = Detached(self._folder.path / "launcher")
        self._client_has_ended = False
        self._task_killed_at: float | None = None
        known = [record.finding() for record in self._state.all(records.FindingRecord)]
        self._diagnosis = Diagnosis(
            [node.setting() for node in plan.nodes],
            hook=plan.hook,
            spawns=plan.started_by == "command",
            steps=_script_steps(self._job, plan),
            stall_after=self._job.stall_after,
            warnings=plan.warnings,
            site_rules=site_rules_on_demand(),
            known=[finding for finding in known if finding.id != _OTHER_VERSION.id],
        )
        self._sessions = [
            NodeSession(index, plan, access, journal, self._diagnosis)
            for index in range(len(plan.nodes))
        ]
        self._script: ScriptRun | None = None
        if plan.started_by == "script":
            from .script import running  # It would slow every other launch.

            facts = self._diagnosis.facts
            self._script = running.ScriptRun(self._folder, plan, self._sessions, facts)
        self._liveness = Liveness(self._sessions, self._diagnosis, self._job)
        self._requests = RequestServer(
            self._folder,
            self._diagnosis,
            lambda: [session.requests for session in self._sessions if not session.is_settled],
        )
        self._notices = notify.Notices(journal, self._diagnosis.facts)
        self._findings: list[Finding] = []
        self._training = Training(self._state)
        self._hang_saved: Finding | None = None
        self._stops_for_hang = False
        self._fixes_are_due = known_fixes.due_at(self._state)
        self._stopping_since: float | None = None
        self._stop_reason = ""
        self._saving_sent_at = 0.0
        if not self._state.plan or self._state.end:
            # A rank that is just starting, or is being stopped, could die of an earlier signal.
            requests.remove_all(self._folder, requests.SendSignal)
        if not self._state.plan:
            journal.add(records.Plan.of(plan))

    async def run(self, channels: Sequence[Channel] = ()) -> None:
        """On an attempt that has ended, this tries again to reach the nodes that were not."""
        for session in self._sessions:
            session.replay_events()
        for session in self._sessions:
            session.replay_logs()
        self._decide()
        first, *others = self._sessions
        # A launcher that starts ranks on other nodes needs their spools, which a plan keeps there.
        if self._plan.started_by == "remote" and first.node.launcher:
            first.starts_after = [session.has_plan for session in others]
        client = asyncio.create_task(self._start_client())
        tasks = [
            asyncio.create_task(session.follow(channels[session.index] if channels else None))
            for session in self._sessions
        ]
        try:
            while not self._is_over(tasks):
                await asyncio.wait(tasks, timeout=self.tick)
                self._decide()
                if not self._state.end and self._has_only_leftovers():
                    self._finish()
                if client.done():
                    client.result()
        finally:
            for task in (*tasks, client):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)  # A full disk fails them all.
            self._requests.close()
        self._client.end()
        # A batch job's ranks may have saved and left in good order, because Slurm was ending it.
        may_be_slurm = self._job.batch and not self._folder.stop_requested()
        if (may_be_slurm or any(s.failed_at for s in self._sessions)) and not self._state.end:
            await self._sessions[0].check_allocation()
        self._finish()

    async def _start_client(self) -> None:
        if self._script and not self._state.end:
            await self._script.start(lambda: self._stopping_since is None)
        if self._plan.client and not self._client.was_started:
            for session in self._sessions:
                await session.has_plan.wait()
            if self._stopping_since is None:
                calls = SlurmScheduler(self._environment, self._folder.run.path).calls
                argv = calls.argv(*self._plan.client.argv)
                self._client.start(argv, for_ranks(calls.environment))

    def _is_over(self, tasks: Sequence[asyncio.Task[None]]) -> bool:
        for task in tasks:
            if task.done():
                task.result()
        return all(
            task.done() or self._is_given_up(session)
            for task, session in zip(tasks, self._sessions, strict=True)
        )

    def _has_only_leftovers(self) -> bool:
        """The job has succeeded. What it left running is followed on, for its output and a stop."""
        sessions = self._sessions
        if self._stopping_since is not None or any(session.failed_at for session in sessions):
            return False
        return all(s.has_ended for s in sessions) and not all(s.is_settled for s in sessions)

    def _is_given_up(self, session: NodeSession) -> bool:
        """A lost link is not a failed job: only an attempt that is ending anyway gives up."""
        if self._stopping_since is None or session.unreachable_since is None:
            return False
        waited = time.monotonic() - max(self._stopping_since, session.unreachable_since)
        return bool(self._state.end) or waited >= _UNREACHABLE_TIMEOUT

    def _decide(self) -> None:
        os.stat(self._folder.run.path / "run.json")  # Raises if the run has been deleted.
        if self._script:
            self._script.follow(is_stopping=self._stopping_since is not None)
        self._follow_sole_launcher()
        self._report()
        self._training.keep_stored()
        self._requests.poll()
        if self._stopping_since is None:
            self._act_on_hang()
            self._notices.review(self._findings, self._requests.debug.attended_at)
            self._liveness.review()
            self._remember_fixes()
        if self._stopping_since is None and (reason := self._reason_to_stop()):
            self._stopping_since = time.monotonic()
            self._stop_reason = reason
            if not self._state.get(records.Stopping) and not self._state.end:
                by_stall = reason == "request" and not self._folder.stop_requested()
                self._journal.add(records.Stopping(reason, by_stall))
            if reason == "request":
                self._diagnosis.observe_stop_request()
            if self._hang_saved and self._plan.longest_grace:
                self._requests.ask_nccl_before_kill()
        if self._stopping_since is not None:
            self._stop_nodes()

    def _stop_nodes(self) -> None:
        has_lost_rank = any(session.has_lost_rank for session in self._sessions)
        has_lost_rank |= self._stop_reason == "failure"
        options = stop_options(self._folder, self._stop_reason, has_lost_rank)
        saved_at = max(session.saved_at for session in self._sessions)
        is_news = saved_at > self._saving_sent_at
        self._saving_sent_at = time.monotonic() + 1 if is_news else self._saving_sent_at
        for session in self._sessions:
            session.stop(options, others_are_saving=is_news)

    def _act_on_hang(self) -> None:
        """The stacks are saved first, because a stop ends the ranks."""
        hang = next((f for f in self._findings if f.status == "open" and f.is_hang), None)
        if hang and hang != self._hang_saved and not self._state.end:
            stacks = stack_groups.report(self._diagnosis.facts)
            self._folder.store_stacks(secrets.of_attempt(self._folder).mask(stacks))
        self._hang_saved = hang
        self._stops_for_hang = bool(
            hang and hang.severity == "error" and self._job.on_stall == "stop"
        )

    def _remember_fixes(self) -> None:
        """A run of a week needn't end before its fix is known to have worked."""
        if self._fixes_are_due and time.time() >= self._fixes_are_due and not self._state.end:
            self._fixes_are_due = None
            if not any(f.status == "open" and f.severity == "error" for f in self._findings):
                known_fixes.record(self._folder)

    def _follow_sole_launcher(self) -> None:
        """Once the one launcher of all nodes has ended, no node need wait for ranks to come."""
        first = self._sessions[0]
        if self._plan.client and not self._client_has_ended and self._is_clients_end_due():
            self._client_has_ended = True
            first.observe(Exited(time.time(), None, self._client.status, tail=self._client.output))
        on_first = self._plan.started_by == "remote" and first.node.launcher
        has_ended = first.has_ended if on_first else self._client_has_ended
        if on_first and self._diagnosis.facts.has_lost_keeper:  # mpirun still waits for that one.
            has_ended |= first.have_all_ranks_finished()
        has_ended |= bool(self._script and self._script.status is not None)
        is_ending = self._stopping_since or any(session.failed_at for session in self._sessions)
        if has_ended and not is_ending:
            for session in self._sessions:
                session.stop(stop_options(self._folder, "finished"))

    def _is_clients_end_due(self) -> bool:
        """Only the nodes can say whether a task that was killed was a rank or just its keeper."""
        if self._client.status != _TASK_KILLED or all(s.has_ended for s in self._sessions):
            return self._client.status is not None
        self._task_killed_at = self._task_killed_at or time.monotonic()
        return time.monotonic() >= self._task_killed_at + _UNREACHABLE_TIMEOUT

    def _reason_to_stop(self) -> str | None:
        if known := self._state.get(records.Stopping):
            return known.reason
        if self._state.phase == "succeeded":  # Only what it left running is still followed.
            return "request" if self._folder.stop_requested() else None
        for session in self._sessions:
            session.notice_lingering()
        failures = [session.failed_at for session in self._sessions if session.failed_at]
        if failures:
            # A rank that failed may close its connections long before it prints why.
            awaits_culprit = self._diagnosis.awaits_culprit() and not self._folder.stop_requested()
            delay = (
                max(_PEER_FAILURE_WAIT, self._plan.culprit_wait)
                if awaits_culprit
                else _PEER_FAILURE_WAIT
            )
            return "failure" if time.monotonic() >= min(failures) + delay else None
        return "request" if self._stops_for_hang or self._folder.stop_requested() else None

    def _report(self) -> None:
        findings = self._findings if self._state.end else self._diagnosis.conclude(time.monotonic())
        findings = [known_fixes.put_first(finding, self._state) for finding in findings]
        findings = self._requests.ras.with_evidence(findings)
        if not self._state.end and any(session.is_other_version for session in self._sessions):
            findings.append(_OTHER_VERSION)
        if self._script and not self._state.end:
            findings = self._script.with_notes(findings)
        changed = self._diagnosis.take_changed_hosts()
        for session in self._sessions:
            session.keep_up_to_date()
            if session.host in changed:
                session.report_ranks()
        if findings != self._findings:
            for order, finding in enumerate(findings):
                position = order if finding.status == "open" else None
                self._journal.update(records.FindingRecord.of(finding, position))
        self._findings = findings

    def _finish(self) -> None:
        for session in self._sessions:
            session.flush()
        self._training.keep_stored(is_last=True)
        if self._diagnosis.awaits_culprit() and not self._folder.stop_requested():
            self._liveness.give_up()
        self._diagnosis.observe_end()
        self._report()
        if self._state.end:
            return
        outcome = self._outcome()
        open_findings = [finding for finding in self._findings if finding.status == "open"]
        root = open_findings[0] if open_findings and outcome != "succeeded" else None
        is_cause = root and (root.severity == "error" or root.is_hang)
        if root and root.is_hang and self._folder.stacks.exists():
            saved = Evidence("stack", None, None, f"all stacks are in {self._folder.stacks}")
            root = msgspec.structs.replace(root, evidence=(*root.evidence, saved))
        ending.end(self._journal, self._end(outcome, root if is_cause else None))

    def _end(self, outcome: str, cause: Finding | None) -> records.End:
        open_sessions = [session for session in self._sessions if not session.is_settled]
        may_run_on = self._stopping_since is None
        left = [
            records.Leftover(session.host, process.pid, process.command)
            for session in open_sessions
            for process in session.left_running
            if may_run_on
        ]
        killed = [session.host for session in self._sessions if session.was_killed]
        unconfirmed = tuple(s.host for s in open_sessions if not (may_run_on and s.left_running))
        return records.End(
            outcome, cause, unconfirmed, tuple(left), tuple(killed), self._most_collectives()
        )

    def _most_collectives(self) -> int | None:
        """The most collectives that a rank was seen to begin."""
        readings = (process.reading for process in self._diagnosis.facts.ranks.values())
        progress = (reading.progress for reading in readings if reading and reading.progress)
        return max((sum(group.count or 0 for group in p.groups) for p in progress), default=None)

    def _outcome(self) -> str:
        states = {rank.state for rank in self._state.all(records.Rank)}
        failed = any(session.failed_at for session in self._sessions)
        requested = (stopping := self._state.get(records.Stopping)) and stopping.reason == "request"
        all_succeeded = states == {"succeeded"}
        if self._plan.started_by == "command":  # It has outlived whichever of its ranks failed.
            ends = [session.command for session in self._sessions]
            all_succeeded = not failed and all(
                isinstance(e, Exited) and e.exit_code == 0 for e in ends
            )
        if self._script:
            all_succeeded = self._diagnosis.has_script_succeeded() and not self._script.has_crash
        if all_succeeded and (requested or not failed):
            return "succeeded"
        if requested:
            return "unknown" if self._folder.unsettled_hosts() else "stopped"
        return "failed" if failed or "unknown" not in states else "unknown"


def _script_steps(job: Job, plan: Plan) -> ScriptSteps | None:
    if plan.started_by != "script":
        return None
    kills = bool(script_lines.find(job, script_lines.KILLS))
    return ScriptSteps(plan.nodes[0].host, script_lines.optional_programs(job), kills)


async def settle(attempts: Sequence[AttemptFolder], access: Access) -> list[str]:
    """Tries once more the nodes that never confirmed an end. Returns those that still don't."""
    for folder in attempts:
        if (folder.unsettled_hosts() or folder.has_spools_left()) and (plan := folder.plan()):
            with closing(Journal(folder, 1)) as journal:
                await Attempt(journal, plan, access).run()
    return [host for folder in attempts for host in folder.unsettled_hosts()]
