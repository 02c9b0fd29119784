"""Diagnoses a job that ranktop did not start. It has no hook, and some ranks may be unseen."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from .._devices import VISIBLE, Device, GpuReading, Holder, visible_devices
from .._findings import Evidence, Finding, Fix, Severity, manual_fix
from .._observations import Arrival, Exited, NodeFacts, NodeSetting, Readings, Started
from .._text import capitalised, count, name_ranks, name_some
from .._watched import FoundProcess, ProcessSnapshot
from .engine import Diagnosis
from .job_grouping import Member, by_rank
from .rules import LogRule
from .stalls import stack_groups
from .stalls.waits import WaitType, find_waits

_ELSEWHERE = ""  # The host of the ranks that were not found.
_WARN_AFTER = 5.0
_USUAL_LIMIT = 60.0
_STARTED_AFTER = 60.0  # An older job gets no extra time for its start.
_NODE_RANK = (
    "Give each node its own node rank, and all the same master address: --node-rank and "
    "--master-addr. Under srun, the node rank is $SLURM_NODEID as each task sees it."
)


class ExternalJob:
    def __init__(
        self,
        hosts: Sequence[str],
        stall_after: float | None,
        once: bool,
        site_rules: tuple[LogRule, ...] = (),
    ) -> None:
        """`hosts` are all that are scanned. With `once`, no timeout is over `stall_after`."""
        self._all_hosts, self._stall_after, self._once = hosts, stall_after, once
        self._limit = _USUAL_LIMIT if stall_after is None else stall_after
        self._site_rules = site_rules
        self.ranks: dict[int, Member] = {}
        self._members: dict[tuple[str, int, float], Member] = {}
        self._pids: set[tuple[str, int]] = set()  # Of all that it has had, and of their launchers.

    def includes(self, members: Sequence[Member]) -> bool:
        """The ranks that its launcher has restarted are of the same job."""
        return any(self._pids & member.pids for member in members)

    def set_members(self, live: Sequence[Member], snapshots: Mapping[str, ProcessSnapshot]) -> bool:
        """A rank that has ended stays, until another takes its number. True if any is new."""
        taken = {member.process.rank for member in live if not member.process.is_launcher}
        before = self._members
        self._members = {
            key: m
            for key, m in before.items()
            if m.host not in snapshots
            or not live
            or not (m.process.is_launcher or m.process.rank in taken)
        } | {member.key: member for member in live}
        self._pids.update(*(member.pids for member in live))
        if has_changed := self._members.keys() != before.keys():
            self._start_diagnosis(snapshots)
        # A rank may have redirected its output since.
        self.ranks = {rank: self._members[member.key] for rank, member in self.ranks.items()}
        return has_changed

    def _start_diagnosis(self, snapshots: Mapping[str, ProcessSnapshot]) -> None:
        """The nodes measure all durations, so a new diagnosis loses little."""
        members = sorted(
            self._members.values(), key=lambda m: (self._all_hosts.index(m.host), m.process.born)
        )
        self.ranks = ranks = by_rank(m for m in members if not m.process.is_launcher)
        self._launchers = [member for member in members if member.process.is_launcher]
        self.launcher = members[0].process.launcher
        self.hosts = tuple(dict.fromkeys(m.host for m in (*ranks.values(), *self._launchers)))
        self.world_size = max((member.process.world_size for member in ranks.values()), default=0)
        self._has_duplicates = any(rank != member.process.rank for rank, member in ranks.items())
        self._unseen = tuple(rank for rank in range(self.world_size) if rank not in ranks)
        self._nodes = max((member.process.world_size for member in self._launchers), default=0)
        nodes = [self._setting(host, snapshots.get(host, ProcessSnapshot())) for host in self.hosts]
        if self._unseen or len(self._launchers) < self._nodes:
            nodes.append(NodeSetting(_ELSEWHERE, self._unseen, NodeFacts("", "", "")))
        is_old = min(member.process.age for member in members) >= _STARTED_AFTER
        most = self._stall_after if self._once and is_old else None
        self.diagnosis = Diagnosis(
            nodes,
            hook=False,
            site_rules=self._site_rules,
            stall_after=self._stall_after,
            max_threshold=most,
        )
        self._latest: dict[tuple[str, int], FoundProcess] = {}
        self._silences: dict[tuple[str, str], float] = {}
        for rank, member in ranks.items():
            self.diagnosis.observe(member.host, Started(0, rank, member.process.pid))

    def log_owners(self, host: str) -> dict[str, int | None]:
        """The rank that writes each log file there. None for a shared one, or a launcher's."""
        owners: dict[str, int | None] = {}
        for rank, (_, process) in self._on(host):
            for name in process.logs:
                owners[name] = rank if process.owns_logs and name not in owners else None
        return owners

    def _on(self, host: str) -> list[tuple[int | None, Member]]:
        members = (*self.ranks.items(), *((None, member) for member in self._launchers))
        return [(rank, member) for rank, member in members if member.host == host]

    def _setting(self, host: str, snapshot: ProcessSnapshot) -> NodeSetting:
        here = {rank: m.process for rank, m in self.ranks.items() if m.host == host}
        pids = {process.pid for process in here.values()}
        gpus = tuple(_as_device(gpu, pids) for gpu in snapshot.gpus)
        envs = [process.env for process in here.values()] or [{}]
        env = {k: v for k, v in envs[0].items() if all(other.get(k) == v for other in envs)}
        facts = NodeFacts("", "", "", env, gpus=gpus, no_gpu=snapshot.no_gpu)
        rank_env = {rank: {VISIBLE: process.env.get(VISIBLE)} for rank, process in here.items()}
        visible = visible_devices(env.get(VISIBLE), gpus)
        return NodeSetting(host, tuple(here), facts, env, visible, "none", rank_env)

    def observe(self, host: str, snapshot: ProcessSnapshot, now: float) -> Readings:
        """Returns this job's share of the snapshot, by rank."""
        self._forget(host)
        alive = {(process.pid, process.born): process for process in snapshot.processes}
        rank_of: dict[int, int] = {}
        arrivals: list[Arrival] = []
        for rank, member in self._on(host):
            if process := alive.get((member.process.pid, member.process.born)):
                self._latest[host, process.pid] = process
                arrivals += filter(None, [_arrival(process, rank, self._has_duplicates)])
                rank_of |= {} if rank is None else {process.pid: rank}
                for name in snapshot.logs.keys() & process.logs:
                    self._silences[host, name] = snapshot.logs[name].silent_for
            elif rank is not None:
                self.diagnosis.observe(host, Exited(0, rank))
        ranks = tuple(replace(self._latest[host, p].reading, rank=r) for p, r in rank_of.items())
        gpus = tuple(_with_ranks(gpu, rank_of) for gpu in snapshot.gpus)
        readings = Readings(ranks, gpus, snapshot.no_gpu, tuple(arrivals), snapshot.nvml_blocks_on)
        self.diagnosis.observe_readings(host, readings, now)
        return readings

    def observe_unreachable(self, host: str) -> None:
        self._forget(host)
        self.diagnosis.observe_unreachable(host)

    def _forget(self, host: str) -> None:
        self._latest = {key: process for key, process in self._latest.items() if key[0] != host}
        self._silences = {key: age for key, age in self._silences.items() if key[0] != host}

    def _present(self) -> dict[int, FoundProcess]:
        found = (
            (rank, self._latest.get((m.host, m.process.pid))) for rank, m in self.ranks.items()
        )
        return {rank: process for rank, process in found if process}

    def stacks(self) -> str:
        present = self._present()
        sampled = {rank: process.sampled_stack for rank, process in present.items()}
        unreadable = {
            rank: process.spy_problem for rank, process in present.items() if process.spy_problem
        }
        why = (
            f"Can't read the stack of {name_ranks(unreadable)}: {unreadable[min(unreadable)]}\n\n"
            if unreadable
            else ""
        )
        if unreadable and len(unreadable) == len(present):
            return why
        return why + stack_groups.report(self.diagnosis.facts, sampled)

    @property
    def is_moving(self) -> bool:
        """False if watching for longer could show a stall."""
        present = self._present().values()
        readings = {rank: process.reading for rank, process in self._present().items()}
        return not (
            self._launchers
            or find_waits(readings)
            or any(process.at_rendezvous or process.reading.suspended for process in present)
            or all(process.reading.idle_for >= 2 and _is_still(process) for process in present)
        )

    def conclude(self, now: float) -> list[Finding]:
        """The open findings, the root cause first."""
        found = [finding for finding in self.diagnosis.conclude(now) if finding.status == "open"]
        is_explained = any(finding.is_hang for finding in found)
        found += [*self._missing(is_explained), *self._unreadable(is_explained)]
        order = ("error", "warning", "info")
        return sorted(map(self._adjusted, found), key=lambda finding: order.index(finding.severity))

    def _adjusted(self, finding: Finding) -> Finding:
        finding = replace(finding, fixes=tuple(map(_as_manual, finding.fixes)))
        if not finding.is_hang:
            return finding
        silence = min(self._silences.values(), default=None)
        is_long = silence is not None and silence >= _USUAL_LIMIT
        if silence and is_long:
            said = Evidence("log", None, None, f"the job has printed nothing for {_span(silence)}")
            finding = replace(finding, evidence=(*finding.evidence, said))
        if finding.kind == "collective-mismatch" and finding.confidence == "certain":
            return replace(finding, confidence="likely")  # The calls' groups can't be seen.
        if finding.confidence == "possible" and self._limit < _USUAL_LIMIT and not is_long:
            return replace(finding, severity="warning")  # A long computation looks the same.
        return finding

    def _severity(self, seconds: float, is_starting: bool) -> Severity:
        is_old = all(process.age >= _STARTED_AFTER for process in self._latest.values())
        if seconds < min(_WARN_AFTER, self._limit):
            return "info"
        return "error" if seconds >= self._limit and (is_old or not is_starting) else "warning"

    def _missing(self, is_explained: bool) -> Iterator[Finding]:
        """Ranks and launchers that were not found. The stall detector never blames those."""
        advice = "Pass all of the job's hosts with -H. If you did, see why the rest never started."
        fix = manual_fix("find-ranks", "Find the rest of the job", advice)
        waiting = [process for process in self._latest.values() if process.is_launcher]
        if waiting and len(self._launchers) < self._nodes and not is_explained:
            summary = f"The launcher on {name_some(self.hosts)} waits for {self._nodes} nodes "
            summary += f"at {waiting[0].master}, and it was found on only "
            yield Finding(
                id="rendezvous-hang",
                detector="stalls",
                kind="rendezvous-failure",
                severity=self._severity(min(process.reading.idle_for for process in waiting), True),
                confidence="likely",
                hosts=tuple(self.hosts),
                summary=f"{summary}{len(self._launchers)} of them",
                fixes=(fix,),
            )
        if not self._unseen:
            return
        present = self._present()
        waits = find_waits({rank: process.reading for rank, process in present.items()})
        lack = f"{name_ranks(self._unseen)} of {self.world_size} "
        lack += f"{'is' if len(self._unseen) == 1 else 'are'} on no host that answered"
        is_starting = any(wait.type is WaitType.RENDEZVOUS for wait in waits.values())
        seconds = min((wait.seconds for wait in waits.values()), default=0)
        severity = self._severity(seconds, is_starting)
        if is_explained or len(waits) < len(present) or severity == "info":
            summary = capitalised(lack)
            yield Finding(id="ranks-unseen", kind="ranks-unseen", severity="info", summary=summary)
            return
        yield Finding(
            id=f"rank-stalled-{self._unseen[0]}",
            detector="stalls",
            kind="rendezvous-failure" if is_starting else "rank-stalled",
            severity=severity,
            confidence="likely",
            ranks=self._unseen,
            affected_ranks=tuple(sorted(waits)),
            summary=capitalised(
                f"{lack}; {stack_groups.sentence(*stack_groups.grouped(waits)[0])}"
            ),
            evidence=stack_groups.evidence(waits, {}),
            fixes=(fix,),
        )

    def _unreadable(self, is_explained: bool) -> Iterator[Finding]:
        present = self._present()
        unreadable = {
            rank: process.spy_problem for rank, process in present.items() if process.spy_problem
        }
        if not unreadable:
            return
        problem = unreadable[min(unreadable)]
        summary = f"Stalls can't be traced without the stack of {name_ranks(unreadable)}: {problem}"
        idle = min(process.reading.idle_for for process in present.values())
        is_idle = idle >= _WARN_AFTER and not is_explained
        stopped = [rank for rank, process in present.items() if process.reading.suspended]
        summary += f". Suspended: {name_ranks(stopped)}" if stopped else ""
        advice = (
            "Watch as root, or have an admin set kernel.yama.ptrace_scope=0. Give a container "
            "--cap-add SYS_PTRACE. A job that `ranktop run` starts needs neither."
        )
        yield Finding(
            id="stacks-unreadable",
            kind="stacks-unreadable",
            severity="warning" if is_idle or stopped else "info",
            hosts=self.diagnosis.facts.hosts_of(unreadable),
            summary=summary + ". All ranks are idle" * is_idle,
            fixes=(manual_fix("allow-ptrace", "Let py-spy read the ranks", advice),)
            * ("ptrace" in problem),
        )


def _is_still(process: FoundProcess) -> bool:
    return not process.reading.progress or process.reading.progress.counters_still_for >= 2


def _arrival(process: FoundProcess, rank: int | None, has_duplicates: bool) -> Arrival | None:
    progress, seconds = process.reading.progress, process.reading.idle_for
    if process.is_launcher:
        is_waiting = process.rank is not None and process.has_torch and seconds > 0
    elif progress:
        is_waiting, seconds = process.at_rendezvous, progress.stack_still_for
    else:  # Two processes with one rank can't pass the rendezvous, so no stack is needed.
        is_waiting = has_duplicates and not process.has_joined and seconds > 0
    if not is_waiting:
        return None
    stack = progress.stack if progress else ()
    return Arrival(
        process.rank, process.world_size, process.master, seconds, rank, process.is_launcher, stack
    )


def _as_device(gpu: GpuReading, pids: set[int]) -> Device:
    """It lists only the processes that are known not to be the job's."""
    others = (h for h in gpu.holders if h.command and h.rank not in pids)
    holders = tuple(replace(holder, rank=None) for holder in others)
    instances = tuple(instance.uuid for instance in gpu.instances)
    return Device(gpu.index, gpu.uuid, instances, holders, gpu.memory_total, gpu.ecc_errors)


def _with_ranks(gpu: GpuReading, rank_of: Mapping[int, int]) -> GpuReading:
    def with_rank(holder: Holder) -> Holder:
        rank = rank_of.get(holder.rank or 0)
        return replace(holder, rank=rank, is_ours=holder.is_ours or rank is not None)

    ranks = gpu.ranks and tuple(sorted(rank_of[pid] for pid in gpu.ranks if pid in rank_of))
    return replace(gpu, ranks=ranks, holders=tuple(map(with_rank, gpu.holders)))


def _as_manual(fix: Fix) -> Fix:
    """ranktop can't retry this job, so the user has to apply the fix."""
    if fix.id == "pass-node-rank":
        return replace(fix, instructions=_NODE_RANK)
    if not fix.applicable:
        return fix
    settings = [
        (f"unset {name}" if value is None else f"{name}={value}") + f" on {host}" * (host != "*")
        for host, env in (fix.env or {}).items()
        for name, value in env.items()
    ]
    how = f" with {', '.join(settings)}" if settings else " that way"
    told = f"Start the job again{how}. Cost: {fix.cost}."
    return replace(fix, applicable=False, instructions=told)


def _span(seconds: float) -> str:
    hours, minutes = divmod(int(seconds) // 60, 60)
    return count(hours, "hour") if hours > 1 else count(60 * hours + minutes, "minute")
