"""Writes docs/findings.md from the rules: `make docs`."""

import re
from pathlib import Path

from ranktop.probes._diagnosis.rules import RULES, Role
from ranktop.probes._diagnosis.rules.base import needle_of

PAGE = Path(__file__).parents[1] / "docs" / "findings.md"
HEAD = """\
# Findings

The root cause comes first. Ranks that only waited, lost a peer or were stopped are its \
`affected_ranks`, and get no finding of their own. [Stalls](stalls.md), [GPUs](devices.md) and \
[saved logs](explain.md) say how each is found. `make docs` writes this page from the rules.

A *fix* ends the fault. A *workaround* goes round it at a cost. A *diagnostic* only makes the next \
failure say more. These three are applied by `ranktop retry --fix ID`; the others are by hand.
"""
# What each kind means, and what to do where no rule's message says.
KINDS = {
    "Progress": {
        "rank-stalled": "Others wait for a rank that does nothing, or that has left. Its stack "
        "shows where it stands.",
        "rank-busy": "They wait for a rank that works. Information only.",
        "straggler": "The others keep waiting for one rank, though the job moves. Look at its "
        "data, its CPU share and its GPU's clocks. Information only.",
        "collective-mismatch": "The ranks wait in different collectives, or disagree on sizes.",
        "collective-hang": "All ranks are inside the same collective. If it is the first, try "
        "`disable-p2p`.",
        "collective-timeout": "Ranks gave up waiting. Those that print it are not at fault.",
    },
    "Devices": {
        "duplicate-device": "Two ranks use one GPU, which NCCL refuses.",
        "stray-context": "A rank holds memory on another rank's GPU. Call `set_device` first.",
        "gpu-occupied": "Another process holds a rank's GPU.",
        "bad-device-index": "A rank asked for a GPU beyond its node's count.",
        "gpu-out-of-memory": "A GPU is full. In a live run, the evidence lists who held it.",
        "gpu-fault": "The hardware failed: an Xid, an ECC error, or a GPU off the bus.",
        "gpu-unresponsive": "A call to a node's GPU driver has not returned, so its GPUs' readings "
        "are unknown. Try `nvidia-smi` there.",
        "gpu-throttled": "Heat or its power supply slows a GPU. Have the cooling checked.",
        "cuda-error": "A CUDA call failed. Kernels run later than the line that starts them, so "
        "the stack may mislead.",
    },
    "Network": {
        "wrong-interface": "NCCL or gloo chose an interface that a node lacks, or that its peers "
        "can't reach. In a live run, `set-interface` names the right one for each host.",
        "p2p-failure": "Direct transfers between a node's GPUs fail.",
        "shm-exhausted": "`/dev/shm` is too small, as in a container by default.",
        "infiniband-failure": "The RDMA fabric or its adapter failed.",
        "nccl-error": "NCCL failed, and the cause is not shown.",
        "bad-node": "The [canary](canary.md) passes only without this node.",
        "canary-failed": "It failed, and no setting or node is proven to be the cause.",
        "canary-passed": "The network is sound, so a fault is likely in the script.",
        "node-lost": "A node went away, or has no record of the run, as after a reboot.",
    },
    "Launch": {
        "rendezvous-failure": "The ranks never all met at the master.",
        "port-in-use": "The master's port is taken. ranktop picks a free one unless you name one.",
        "launcher-mismatch": "The script expects another launcher than the one that started it, or "
        "[starts its own ranks](hook.md#a-command-that-starts-its-own-ranks). As a warning: the "
        "ranks are separate trainings.",
        "own-launcher": "The script starts its own ranks, so it runs once on each node. "
        "Information only.",
        "started-from-scratch": "A later attempt did not resume, so the checkpoints that it would "
        "have destroyed [were kept](hook.md#checkpoints-in-a-retry). Use `--retry-args`.",
        "version-mismatch": "Nodes or libraries disagree on their versions.",
        "ssh-failure": "ranktop, or a launcher, could not log in to a node.",
        "leftover-ranks": "Your ranks have lost their launcher. `ranktop check --clear` ends them.",
        "ranks-unseen": "[`watch`](watch.md) found only some of a job's ranks. Add its hosts.",
        "stacks-unreadable": "py-spy may not read the ranks, so `watch` sees no stalls.",
        "readings-stopped": "A node is connected but sends no readings, so a stall of its ranks "
        "would not be seen. The finding says why.",
        "hook-missing": "A rank isn't Python, or runs with `-I`, `-E` or `-S`, so its stack and "
        "its stalls are not seen. Information only.",
    },
    "Process": {
        "user-exception": "An exception ended a rank. Ranks that raise the same one at the same "
        "line share a finding. Mend that line.",
        "unused-parameters": "DDP could not account for every gradient.",
        "host-out-of-memory": "A node, or the job's share of it, ran out of RAM.",
        "resource-limit": "Open files, threads, disk or quota ran out.",
        "killed": "A signal ended a process: a crash, a time limit, a logout or a person.",
        "unknown": "A rank failed, and nothing above fits. The finding says what to turn on.",
    },
}


def row(rule):
    needles = (needle_of(message).strip(" :[(<,") for message in rule.messages)
    in_example = [needle for needle in needles if needle in rule.example]
    sample = re.sub(r"^(?:onnect|ailed|ut of|rror)", r"…\g<0>", in_example[0] if in_example else "")
    meaning = rule.says.replace("{who}", "A rank") or "A rank lost its peer; the fault is elsewhere"
    fixes = ", ".join(f"[`{fix.id}`](#fixes)" for fix in rule.fixes)
    return f"| `{sample.replace('`', '') or rule.example}` | {meaning}. | {fixes} |"


def fix_row(fix):
    settings = (fix.env or {}).get("*", {}).items()
    change = " ".join(f"`{k}={v}`" if v is not None else f"unset `{k}`" for k, v in settings)
    text = fix.instructions or f"{change}: a {fix.class_}. Cost: {fix.cost}."
    return f"| `{fix.id}` | {fix.title}. {text.replace('|', '&#124;')} |"


def page():
    lines = [HEAD]
    for area, kinds in KINDS.items():
        lines += [f"## {area}", ""]
        for kind, meaning in kinds.items():
            lines += [f"### `{kind}`", "", meaning, ""]
            rules = [r for r in RULES if r.kind == kind and r.role is not Role.NOISE]
            if rows := [row(rule) for rule in rules if rule.says or rule.role is Role.VICTIM]:
                lines += ["| The log has, for one | Meaning | Fixes |", "|---|---|---|", *rows, ""]
    lines += ["## Harmless", "", "| The log has, for one | Meaning |", "|---|---|"]
    lines += [row(rule).removesuffix("  |") for rule in RULES if rule.role is Role.NOISE]
    lines += ["", "## Fixes", "", "| Id | What to do |", "|---|---|"]
    lines += sorted({fix_row(fix) for rule in RULES for fix in rule.fixes})
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
