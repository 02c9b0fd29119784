"""The table of finding kinds. Every decision that depends on a finding's kind reads it here."""

from __future__ import annotations

from typing import NamedTuple


class Kind(NamedTuple):
    name: str
    group: str = "Other"
    meaning: str = ""  # Markdown, for docs/findings.md.
    transient: bool = False  # It may not happen again, so `--max-restarts` restarts the job.
    blames_host: bool = False  # A spare node replaces the finding's hosts.
    is_hang: bool = False  # The ranks are alive, but the job makes no progress.
    urgent: bool = False  # Even a warning rings the bell and shows its evidence at once.
    suggests_canary: bool = False  # The canary may find a network setting that helps.
    distinct: bool = False  # Two findings of the kind are two faults, so both are shown.


_TABLE = (
    Kind("rank-stalled", "Progress",
         "Other ranks wait for a rank that is stuck or has exited. Its stack shows where it is.",
         transient=True, is_hang=True, urgent=True),
    Kind("at-breakpoint", "Progress",
         "A rank waits at pdb's prompt, which [`ranktop debug`](debugging.md) opens. As an error, "
         "it means that nobody came, or that the other ranks timed out meanwhile.",
         urgent=True),
    Kind("rank-busy", "Progress",
         "Ranks wait for their GPUs, or for a rank that is still working or whose own wait may "
         "end. This is for information only."),
    Kind("connecting", "Progress",
         "NCCL is starting a communicator, and no rank is missing. That can take minutes. This is "
         "for information only."),
    Kind("straggler", "Progress",
         "The job makes progress, but the other ranks keep waiting for one rank. The finding "
         "[says why](a-job-is-slow.md), where it can tell. This is for information only."),
    Kind("collective-mismatch", "Progress",
         "The ranks wait in different collectives, or pass tensors of different sizes.",
         is_hang=True, urgent=True),
    Kind("collective-hang", "Progress",
         "All ranks are inside the same collective, and it doesn't finish. If it is the job's "
         "first, try `disable-p2p`.",
         transient=True, is_hang=True, urgent=True, suggests_canary=True),
    Kind("collective-timeout", "Progress",
         "Ranks timed out in a collective. The ranks that print the error are not at fault.",
         transient=True, suggests_canary=True),

    Kind("slow-input", "Speed",
         "The job loses a fifth of its time or more [waiting for batches](a-job-is-slow.md)."),
    Kind("slow-checkpoint", "Speed",
         "The job loses a tenth of its time or more [saving checkpoints](a-job-is-slow.md)."),
    Kind("gc-pauses", "Speed",
         "The job loses a tenth of its time or more in [Python's garbage "
         "collector](a-job-is-slow.md)."),
    Kind("cpu-starved", "Speed",
         "The job loses a fifth of its time or more [waiting for a core](a-job-is-slow.md), "
         "because of its affinity, a CPU quota, or more threads than cores."),
    Kind("slowdown", "Speed",
         "Steps take at least 1.3 times as long as they did. The finding says since when, and "
         "[what changed then](a-job-is-slow.md)."),

    Kind("duplicate-device", "Devices", "Two ranks use the same GPU, which NCCL refuses."),
    Kind("stray-context", "Devices",
         "A rank holds memory on another rank's GPU. Call `set_device` before any other CUDA "
         "call."),
    Kind("gpu-occupied", "Devices", "Another process is using a rank's GPU.", transient=True),
    Kind("bad-device-index", "Devices", "A rank asked for a GPU index that its node doesn't have."),
    Kind("gpu-out-of-memory", "Devices",
         "A GPU ran out of memory. In a live run, the evidence lists the processes that held it."),
    Kind("gpu-fault", "Devices",
         "The hardware failed: there was an Xid or an ECC error, or a GPU fell off the bus.",
         transient=True, blames_host=True),
    Kind("gpu-unresponsive", "Devices",
         "A call to a node's GPU driver has not returned, so its GPUs' readings are unknown. Try "
         "`nvidia-smi` or `amd-smi` on that node."),
    Kind("gpu-throttled", "Devices",
         "A GPU is slowed down by heat or by its power supply. Have the cooling checked."),
    Kind("cuda-error", "Devices",
         "A CUDA call failed. Kernels run later than the line that starts them, so the stack may "
         "point to the wrong line.",
         transient=True),

    Kind("wrong-interface", "Network",
         "NCCL or gloo chose an interface that a node doesn't have, or that its peers can't reach. "
         "In a live run, `set-interface` names the right one for each host."),
    Kind("p2p-failure", "Network", "Direct transfers between GPUs fail."),
    Kind("shm-exhausted", "Network",
         "`/dev/shm` is too small, as it is by default in a container."),
    Kind("infiniband-failure", "Network", "The RDMA fabric or its adapter failed.",
         transient=True, suggests_canary=True),
    Kind("slow-network", "Network",
         "NCCL uses TCP sockets between nodes that have InfiniBand, RoCE or EFA. The finding gives "
         "[the reason](a-job-is-slow.md#nccl-uses-sockets). The job is not stopped."),
    Kind("nccl-error", "Network", "NCCL failed, and the log doesn't show why.",
         transient=True, suggests_canary=True),
    Kind("bad-node", "Network", "The [canary](canary.md) passes only without this node."),
    Kind("canary-failed", "Network",
         "The canary failed, and no setting or node is proven to be the cause."),
    Kind("canary-passed", "Network", "The network works, so a fault is likely in the script."),
    Kind("node-lost", "Network",
         "A node is unreachable, or has no record of the run, as after a reboot.",
         transient=True, blames_host=True),

    Kind("rendezvous-failure", "Launch", "Not all ranks connected to the master.",
         transient=True, is_hang=True, urgent=True),
    Kind("leftover-file", "Launch",
         "A killed run left behind [a lock or a rendezvous file](files-and-locks.md), which "
         "keeps this one from starting. Delete the file that the finding names.",
         is_hang=True, urgent=True),
    Kind("port-in-use", "Launch",
         "The master's port is taken. ranktop picks a free one unless you name one.",
         transient=True),
    Kind("launcher-mismatch", "Launch",
         "The script expects a different launcher from the one that started it, or "
         "[starts its own ranks](hook.md#a-command-that-starts-its-own-ranks). As a warning, it "
         "means that the ranks train separately.",
         urgent=True),
    Kind("own-launcher", "Launch",
         "The script starts its own ranks, so it runs once on each node. This is for information "
         "only."),
    Kind("no-process-group", "Launch",
         "Several ranks work without a process group, as a script may that splits its data by "
         "`RANK`. This is for information only."),
    Kind("started-from-scratch", "Launch",
         "A later attempt did not resume, so the checkpoints that it would have overwritten "
         "[were kept](hook.md#checkpoints-in-a-retry). Use `--retry-args`."),
    Kind("version-mismatch", "Launch",
         "The nodes or libraries have different versions, or a node's Python has no torch."),
    Kind("ssh-failure", "Launch", "ranktop, or a launcher, could not log in to a node.",
         transient=True, blames_host=True),
    Kind("leftover-ranks", "Launch",
         "Ranks of yours still run, but their launcher is gone. `ranktop check --clear` ends "
         "them."),
    Kind("ranks-unseen", "Launch",
         "[`watch`](watch.md) found only some of a job's ranks. Add the job's other hosts."),
    Kind("stacks-unreadable", "Launch",
         "py-spy is not allowed to read the ranks, so `watch` can't see stalls. "
         "`ranktop hook install` lets the next job report its stacks itself."),
    Kind("readings-stopped", "Launch",
         "A node is connected but sends no readings, so a stall of its ranks would not be seen. "
         "The finding says why."),
    Kind("unwatched", "Launch",
         "ranktop can't follow all of a [batch job](batch.md). The finding says what is missing."),
    Kind("other-version", "Launch",
         "ranktop was upgraded while the attempt ran. The job is not affected, but ranktop follows "
         "only its logs and exits until the next attempt."),
    Kind("fix-overridden", "Launch",
         "An sbatch script sets a variable itself, so the value that a fix or `-e` gave it has no "
         "effect. Edit the line that the finding names.",
         urgent=True, distinct=True),
    Kind("hook-missing", "Launch",
         "A rank isn't Python, or runs with `-I`, `-E` or `-S`, so ranktop can't see its stack or "
         "its stalls. Or [an sbatch script](submit.md#how-the-hook-gets-in) keeps the hook out. "
         "This is for information only."),

    Kind("user-exception", "Process",
         "An exception ended a rank. Ranks that raise the same one at the same line share a "
         "finding. Fix that line. If a package is missing, the finding names the Python that lacks "
         "it.",
         distinct=True),
    Kind("unused-parameters", "Process", "DDP did not get a gradient for every parameter."),
    Kind("gradients-not-synced", "Process",
         "The ranks take optimizer steps, and [no gradient is averaged](mistakes.md#gradients-"
         "that-are-never-averaged), so each trains a model of its own. Or DDP [leaves some "
         "parameters out](mistakes.md#parameters-that-ddp-leaves-out), or the ranks' "
         "[learning rates differ](mistakes.md#learning-rates-that-differ).",
         urgent=True),
    Kind("loss-not-finite", "Process",
         "The training's loss is NaN or infinite, and stays so. The finding names [the first step "
         "and rank](progress.md#a-loss-that-is-not-finite). The job is not stopped.",
         urgent=True),
    Kind("separate-models", "Process",
         "The ranks split the data, and [each trains a model of its own](mistakes.md#ranks-that-"
         "train-apart), which may be meant. This is for information only."),
    Kind("host-out-of-memory", "Process", "A node, or the job's share of it, ran out of RAM.",
         transient=True),
    Kind("resource-limit", "Process", "The job ran out of open files, threads, disk or quota."),
    Kind("killed", "Process",
         "A signal ended a process. It came from a crash, a time limit, a logout or a person.",
         transient=True, distinct=True),
    Kind("unknown", "Process",
         "A rank failed, and no other kind fits. The finding says which logging to turn on.",
         transient=True, distinct=True),
)  # fmt: skip

KINDS = {kind.name: kind for kind in _TABLE}


def kind_of(name: str) -> Kind:
    """A kind from a site's rule or a later version causes no restart and blames no host."""
    return KINDS.get(name) or Kind(name)
