"""Replays a recording through the real validation and the real diagnosis, on its own clock.

A recording is xz-compressed JSON Lines. The first line has the nodes' settings. Each other line is
a frame from a node, or the supervisor's call to stop or end the attempt. Read one with `xzcat`.
"""

import json
import lzma
import re
from collections import defaultdict
from pathlib import Path

import msgspec

from ranktop.probes._diagnosis.engine import Diagnosis
from ranktop.probes._diagnosis.facts.summary import Summary
from ranktop.probes._node.common.spool import EVENTS
from ranktop.probes._node.summary import Summariser
from ranktop.probes._observations import NodeSetting, Readings
from ranktop.probes._validation import Gate, own_readings, validated

RUNS = Path(__file__).with_name("runs")
TICK = 0.2  # As often as a supervisor asks for the findings.


def path_of(name, backend):
    return RUNS / backend / f"{name}.jsonl.xz"


class Replay:
    def __init__(self, name, backend="gloo", as_large_job=False, **options):
        """`options` replace those that the run gave to the diagnosis."""
        self._summarisers = defaultdict(Summariser) if as_large_job else None
        self._whole = {}
        text = lzma.decompress(path_of(name, backend).read_bytes())
        head, *entries = map(json.loads, text.splitlines())
        nodes = msgspec.convert(head["nodes"], list[NodeSetting], str_keys=True)
        self.diagnosis = Diagnosis(nodes, **head["options"] | options)
        self.raised = []  # Each finding that was open at some time, in each of its forms.
        self.raised_at = {}  # By kind.
        self.longest_pause = 0  # The most seconds for which a rank began no collective.
        self._ranks = {node.host: node.ranks for node in nodes}
        self._gates = defaultdict(Gate)
        self._unfinished_lines = defaultdict(bytes)
        now = 0.0
        for entry in entries:
            while now + TICK <= entry["at"]:
                now += TICK
                self._conclude(now)
            if "call" in entry:
                getattr(self.diagnosis, entry["call"])()
            elif entry["message"]["type"] == "readings":
                self._take_readings(entry["host"], entry["message"], now)
            else:
                self._take_data(entry["host"], entry["message"]["name"], entry["data"])
        self.final = self._conclude(now)  # The open findings, with the root cause first.

    def _conclude(self, now):
        found = [finding for finding in self.diagnosis.conclude(now) if finding.status == "open"]
        for finding in found:
            self.raised_at.setdefault(finding.kind, now)
        self.raised += [finding for finding in found if finding not in self.raised]
        return found

    def _take_readings(self, host, message, now):
        kind = "readings"
        if self._summarisers is not None:
            kind, message = json.loads(json.dumps(self._summarisers[host].message(message, now)))
        if kind == "readings":
            own = {rank: rank for rank in self._ranks[host]}
            readings = self._whole[host] = own_readings(validated(message, Readings), own)
        else:
            readings = validated(message, Summary).applied_to(self._whole[host])
        is_all = message.get("is_all", True)
        observe = self.diagnosis.observe_readings if is_all else self.diagnosis.observe_gpus
        observe(host, readings, now)
        pauses = (rank.progress.counters_still_for for rank in readings.ranks if rank.progress)
        self.longest_pause = max([self.longest_pause, *pauses])

    def _take_data(self, host, name, data):
        received = self._unfinished_lines[host, name] + data.encode("latin-1")
        lines, newline, self._unfinished_lines[host, name] = received.rpartition(b"\n")
        if name == EVENTS:
            # The test hosts share one clock, so the events' times need no offset.
            for event in filter(None, map(self._gates[host].event, lines.splitlines())):
                self.diagnosis.observe(host, event)
        elif name.endswith(".log"):
            rank = re.search(r"\d+", name)
            self.diagnosis.observe_output(host, rank and int(rank[0]), lines + newline)
