"""What nodes report, as checked types. The diagnosis reads nothing else.

The parts of readings have `gc=False`: they form no cycles, and a large job has a million of them.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated

from msgspec import Meta, Struct

from ._bounds import MAX_RANKS, ByName, Count, Float, Gpus, Int, Items, ManyItems, Name, Text
from ._devices import Chose, Device, DeviceUse, GpuReading, Xid
from ._timing import Timing


class RankTest(Struct, frozen=True):
    """An `if` that lets only some ranks reach a frame's line."""

    line: Int
    source: Name


class Frame(Struct, frozen=True, gc=False):
    file: Name
    line: Int
    function: Name
    own: bool = False
    source: Name = ""
    rank_test: RankTest | None = None

    @property
    def place(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.line}"

    @property
    def shown_source(self) -> str:
        """A script may spell out a key."""
        return _masked_line(self.source)


@lru_cache(maxsize=4096)
def _masked_line(line: str) -> str:
    from ._masking import mask_source

    return mask_source(line, is_python=True)


Stack = Items[Frame]  # Outermost first.


class Tool(Struct, frozen=True):
    path: Text
    version: Name = ""
    mode: Name = ""  # accelerate's distributed_type. The rest are from its config too.
    num_processes: Int | None = None
    num_machines: Int | None = None
    gpu_ids: Name = "all"


class OwnLauncher(Struct, frozen=True):
    """A line of the job's script that is certain to start ranks."""

    file: Name
    line: Int
    name: Name
    spans_nodes: bool = False  # The script asks which node it is on.


# The values that mean the same to NCCL as none.
AS_IF_UNSET = {"NCCL_IB_GID_INDEX": "-1", "NCCL_IB_HCA": ""}


class NcclConf(Struct, frozen=True):
    """NCCL's settings files, which fill in the variables that a rank's environment lacks."""

    settings: ByName[Text] = {}
    system: ByName[Text] = {}  # Those from /etc, which a job can override but not unset.
    copy: Text | None = None  # Of the user's file, without the variables that the job unsets.
    is_known: bool = True


class NodeFacts(Struct, frozen=True):
    python: Text
    cwd: Text
    spool: Text
    env: ByName[Text] = {}
    nccl_conf: NcclConf = NcclConf()
    interfaces: ByName[Items[Name]] = {}
    in_container: bool = False
    login_address: Name | None = None
    gpus: Gpus[Device] = ()
    no_gpu: Name | None = None
    nvml_blocks_on: Name | None = None  # The NVML call that has not returned.
    gpus_are_counted: bool = True
    # The files, programs and modules that were asked about and exist.
    files: Items[Text] = ()
    programs: Items[Text] = ()
    modules: Items[Text] = ()
    tool: Tool | None = None  # The launcher's program.
    hostname: Name = ""
    is_root: bool = False
    python_version: Name = ""
    library_path: Text | None = None  # LD_LIBRARY_PATH, as `--setup` left it.
    master_interface: Name | None = None
    address: Name | None = None  # The node's address on that interface.
    is_bridged: bool = False  # It is in a container, and the master is beyond the bridge.
    peer_name: Name | None = None  # The name by which `ssh` on the first node reaches it.
    secrets: Items[Name] = ()  # Fingerprints of the secrets in the node's environment.
    own_launcher: OwnLauncher | None = None
    time: Float = 0  # The node's wall clock when these facts were read.
    clock_ahead: Float = 0  # Seconds ahead of our clock, including the network's delay.


class _Event(Struct, frozen=True, tag_field="type"):
    """`at` is on the node's clock until the supervisor moves it to its own.

    Tags and field names are stored in `node-I.events`, so they must not change.
    """

    at: Float


class Launched(_Event, frozen=True, tag="launched"):
    """The node's agent has the plan."""


class Stopping(_Event, frozen=True, tag="stopping"):
    """The node's agent has begun to end the attempt."""


class Started(_Event, frozen=True, tag="started"):
    rank: Annotated[int, Meta(ge=0, le=MAX_RANKS - 1)] | None  # None is the launcher, as below.
    pid: Int
    restart: Int = 0
    # Under an sbatch script: its file or module, where its output begins in the node's log of that
    # rank, and the retry's variables to which the script has given other values.
    program: Text = ""
    log_at: Count = 0
    overridden: Items[Name] = ()


class Hooked(_Event, frozen=True, tag="hooked"):
    """The hook is in the rank's own process, and will report an exception that ends it."""

    rank: Int


class Cause(Struct, frozen=True):
    """An exception that another was raised `from`, or that a rank is still handling."""

    name: Name
    message: Text
    stack: Stack = ()


class FailedRead(Struct, frozen=True):
    """A file that was missing or incomplete, and the line of the script that writes it."""

    path: Name
    is_missing: bool = False
    write: Frame | None = None
    by: Name = ""  # Who runs that line: "all", "some", or the "rank" or "local_rank" of `number`.
    number: Int | None = None
    has_barrier: bool = False  # Between that line and the read.


class Raised(_Event, frozen=True, tag="raised"):
    """An exception reached the top of a rank."""

    rank: Int
    name: Name
    message: Text
    stack: Stack = ()
    fatal: bool = True  # False under a shell script, which may carry on.
    is_whole: bool = True  # False if the full message would need the job's own code to run.
    causes: Items[Cause] = ()  # The nearest first.
    python: Name = ""
    wrapper: Text = ""  # The exception that passed this one on.
    failed_on: Items[Int] = ()  # The ranks whose exception this is, where all ranks raise it.
    reads: Items[FailedRead] = ()
    tensors: Name = ""  # What it passed to the collective that failed, and its size.
    bytes: Int = 0


class OldStore(_Event, frozen=True, tag="oldstore"):
    """The file of a rank's file:// rendezvous already held the entries of another launch."""

    rank: Int
    path: Name
    stack: Stack = ()


class Exited(_Event, frozen=True, tag="exited"):
    """With no code and no signal, the process is gone and nobody saw how it ended."""

    rank: Int | None
    exit_code: Int | None = None
    signal: Name | None = None
    asked_by: Name | None = None  # The signal by which it had been asked to end.
    tail: Text = ""
    log_size: Int = 0

    @property
    def was_seen(self) -> bool:
        return self.exit_code is not None or self.signal is not None

    @property
    def ends_the_job(self) -> bool:
        return bool(self.exit_code or self.signal or self.asked_by)


class MpiSingleton(_Event, frozen=True, tag="lonempi"):
    """A rank has loaded mpi4py, although no MPI launcher started it."""

    rank: Int
    world_size: Int | None = None  # Of the torch group that it then formed, if any.
    stack: Stack = ()


class Dropped(_Event, frozen=True, tag="dropped"):
    """The node's disk was full, so this much of a rank's output was lost."""

    rank: Int | None
    bytes: Int


class Saving(_Event, frozen=True, tag="saving"):
    """A rank that is being stopped has started or finished writing a file."""

    rank: Int | None
    is_writing: bool
    file: Name | None = None


class Killed(_Event, frozen=True, tag="killed"):
    """A rank was still running when its time to stop was up."""

    rank: Int | None


class Command(Struct, frozen=True):
    pid: Int
    command: Name


class LeftRunning(_Event, frozen=True, tag="leftrunning"):
    """The node's ranks have succeeded, and these of the job's processes run on."""

    processes: Items[Command]


class NestedLaunch(_Event, frozen=True, tag="nested"):
    """A rank has begun to start the same ranks as another, and is held there."""

    rank: Int
    launcher: Name | None = None
    stack: Stack = ()


class TrainingSeen(_Event, frozen=True, tag="trains"):
    """A process has an optimizer or a DataLoader, and is rank 0 of a group or works without one."""

    rank: Int | None
    world_size: Int | None = None
    stack: Stack = ()
    has_optimizer: bool = True
    may_shard: bool = False  # Its script reads its rank, and never mentions a process group.


class Loop(Struct, frozen=True):
    file: Name
    first: Int
    last: Int


class NewGroup(Struct, frozen=True):
    """A call of `new_group`."""

    ranks: Items[Int]  # Only the first of a large group.
    size: Int


class Unsynced(Struct, frozen=True):
    """Optimizer steps in which no gradient was averaged."""

    steps: Int
    is_wrapped: bool  # The weights are those of a DistributedDataParallel, which is bypassed.
    in_no_sync: bool = False
    model_file: Text | None = None  # The first to which the rank has saved a model in those steps.
    saved_at: Int = 0  # Its backward passes by then.
    has_results: bool = False  # It has saved something else, or shared large tensors afterwards.


class LeftOut(Struct, frozen=True):
    """Parameters of a module in DDP that an optimizer steps, and that DDP does not average."""

    count: Int
    name: Text  # Of the first.
    was_frozen: bool  # When it was wrapped. Otherwise it was added later.


class Rates(Struct, frozen=True, gc=False):
    """The learning rates of weights that DDP averages over all ranks, as a backward pass began."""

    backward: Int
    collectives: Int  # With uneven inputs, a pass of the same number may be another step.
    values: Items[Float]
    joins: Int = 1  # A sweep may join a new group for each trial, and the counts then begin anew.


class Counts(Struct, frozen=True, gc=False):
    """What a rank has begun since it joined its group."""

    backward: Int = 0
    steps: Int | None = None  # Of its optimizers, before its last backward pass.
    unsynced: Unsynced | None = None
    left_out: LeftOut | None = None
    rates: Items[Rates] = ()  # The last few.
    # The rest is sent only by a rank that has stopped.
    backward_at: Stack = ()
    epoch_began: Int | None = None  # Its backward passes when it last began on a DataLoader.
    loop: Loop | None = None  # The innermost around its backward pass.
    new_groups: Items[NewGroup] | None = None
    has_evaluated: bool = False  # Its last forward through a DDP with buffers had no gradients.


class Counted(_Event, frozen=True, tag="counted"):
    """A rank is about to end, or to leave its group."""

    rank: Int
    counts: Counts


class CheckpointMoved(_Event, frozen=True, tag="setaside"):
    """The job was about to destroy an earlier attempt's checkpoint, which it had not loaded."""

    path: Text
    kept: Name | None = None
    problem: Text | None = None
    was_refused: bool = False  # It could not be kept, so the job was not let to destroy it.
    was_unwatched: bool = False  # Without the hook, nobody knows whether the job had loaded it.


class Program(_Event, frozen=True, tag="program"):
    """A Python that an sbatch script runs has started, was denied a pane, or is about to exit."""

    name: Text
    step: Name
    pid: Int
    number: Int | None = None  # Among its step's tasks or ranks.
    is_launcher: bool = False
    has_pane: bool | None = None  # None while it is no rank.
    exit_code: Int | None = None
    traceback: Text = ""


class WritesIn(_Event, frozen=True, tag="writes"):
    """A rank has had a file open for writing in this folder."""

    folder: Text
    file: Text = ""  # If it has a checkpoint's name.


class Pause(Struct, frozen=True):
    """A process that waits at pdb's prompt. It may be a rank's child, such as a worker."""

    pid: Int
    rank: Int | None = None
    stack: Stack = ()
    is_builtin: bool = False  # It called `breakpoint()`, which PYTHONBREAKPOINT controls.
    limit: Float | None = None  # The seconds for which it waits with no prompt open.
    collective_timeout: Float | None = None  # The shortest of its process groups'.


class Unattended(_Event, frozen=True, tag="unattended"):
    """Nobody has opened a paused process's prompt within its limit, so the job is to be stopped."""

    rank: Int | None
    pause: Pause


class KeeperLost(_Event, frozen=True, tag="keeperlost"):
    """A rank runs on without its keeper, whose death mpirun or srun will take for the rank's."""

    rank: Int


class Edited(_Event, frozen=True, tag="edited"):
    """Files of the job's code that are no longer as they were at the launch."""

    paths: Items[Text]


class Port(Struct, frozen=True):
    name: Name  # As in NCCL_IB_HCA.
    state: Name
    fabric: Name  # InfiniBand, RoCE or EFA.


class Adapters(_Event, frozen=True, tag="adapters"):
    """NCCL has connected a rank to another node, and the rank's node has RDMA adapters."""

    rank: Int
    ports: Annotated[tuple[Port, ...], Meta(min_length=1, max_length=64)]
    is_open: bool  # The rank holds an adapter's device open.
    has_devices: bool = True
    may_open: bool = True
    has_verbs: bool = True  # It has loaded libibverbs.
    can_find_verbs: bool = True
    plugin: Name | None = None
    has_nvlink_between_nodes: bool = False
    settings: ByName[Name] = {}  # Its variables that choose the network, and the lines that did.
    set_at: ByName[Frame] = {}


NodeEvent = (
    Launched | Stopping | Started | Hooked | Raised | Exited | Chose | Xid | MpiSingleton
    | NestedLaunch | TrainingSeen | CheckpointMoved | WritesIn | Dropped | Saving | Killed
    | Unattended | KeeperLost | Edited | LeftRunning | Counted | OldStore | Program
    | Adapters
)  # fmt: skip


class Operation(Struct, frozen=True, gc=False):
    name: Name
    # Among its group's collectives, or among the sends or receives with its peer. 0 is unknown.
    number: Int
    tensors: Name = ""
    elements: Int | None = None
    peer: Int | None = None  # Of a send or a receive.
    order: Int = 0  # Among the rank's unfinished work on NCCL. The parts of a batch share theirs.


class Peer(Struct, frozen=True):
    """The sends and receives that a rank has begun with another, as far as they are recorded."""

    rank: Int
    sent: Int
    received: Int


class Group(Struct, frozen=True, gc=False):
    """One rank's view of a process group. A group with two backends is reported twice."""

    name: Name
    count: Int | None  # Collectives begun. gloo and old NCCL also count sends and receives.
    ranks: Items[Int] = ()  # Empty for a large group.
    pending: bool = False  # On NCCL it means "perhaps", until the entries have been read.
    unfinished: Operation | None = None  # The oldest collective.
    backend: Name | None = None
    # The rest is known only on NCCL.
    transfers: Items[Operation] = ()  # The unfinished sends and receives, oldest first.
    peers: Items[Peer] = ()
    has_all_transfers: bool = False  # The recorder has dropped none that `peers` would count.
    is_connecting: bool = False  # Its communicator is starting, or is connecting to a peer.
    is_first: bool = False  # None of its operations has finished.
    has_started: bool | None = None  # The GPU has reached its oldest unfinished operation.


class Arguments(Struct, frozen=True, gc=False):
    """The arguments of the torch.distributed call that a rank is in."""

    group: Name | None = None
    peer: Int | None = None  # The other end of a send or a receive, or a collective's root.
    members: ManyItems[Int] = ()  # Of a new group.


class Span(Struct, frozen=True, array_like=True):
    """A few seconds in which the job made progress."""

    samples: Int
    waiting: Int  # The samples that found the rank waiting.
    seconds: Float
    operations: Int


class Worker(Struct, frozen=True):
    """A DataLoader worker."""

    pid: Int
    suspended: bool = False
    stack: Stack = ()


class Awaited(Struct, frozen=True):
    """A reason why an idle rank may go on."""

    kind: Name  # A "sleep", a "timeout", a "reply", a "back-off", or a "loop" that has an end.
    ends_in: Float | None = None
    peer: Name = ""  # Who is to reply.
    by: Name = ""  # The thread or child that waits so, unless the main thread does.


class Progress(Struct, frozen=True, gc=False):
    stack_still_for: Float = 0
    counters_still_for: Float = 0
    silent_for: Float = 0  # The hook has not run, so its counters are out of date.
    nothing_new_for: Float | None = None  # It has only been at lines that it had been at before.
    line_still_for: Float | None = None  # Even the samples between heartbeats found it there.
    stack: Stack = ()
    threads: Items[Stack] = ()  # Other threads that are in the user's code.
    workers: Items[Worker] = ()
    awaited: Items[Awaited] = ()
    handles: Cause | None = None  # It is in this exception's `except` or `finally` block.
    is_spied: bool = False  # The stack is py-spy's, and so is not out of date.
    spy_problem: Name | None = None
    groups: Items[Group] = ()
    groups_made: Int | None = None  # Including those that it is no member of.
    counts: Counts | None = None
    pending: bool | None = None
    has_entries: bool = False  # NCCL's unfinished operations have been read in this pause.
    unrecorded: Name | None = None  # Why some of its work on NCCL may not show in `groups`.
    asks_driver: bool = False  # The hook fell silent while it queried CUDA.
    backend: Name | None = None
    arguments: Arguments = Arguments()
    polls: bool = False  # It is in a loop that asks whether a collective has finished.
    is_first: bool = False  # No collective is known to have finished.
    first_reached_for: Float | None = None  # Its GPU has had no work before the first collective.
    is_leaving: bool = False  # Its script has ended.
    has_torch: bool = True
    has_mpi: bool = False
    wait_share: Items[Span] = ()  # Oldest first.
    timing: Timing | None = None


class AwaitedLock(Struct, frozen=True):
    """A lock file for which a rank waits, as its node sees it."""

    path: Name
    held_by: Name  # What shows a holder: an "open" file, the "kernel", or perhaps "nothing".
    seconds: Float = 0
    holder: Int | None = None  # A pid, with its program and its state.
    program: Name = ""
    is_suspended: bool = False
    idle_for: Float = 0  # The holder and its children have used no CPU, and moved no data.
    free_for: Float = 0  # No holder has been seen, and the file has stayed the same.
    age: Float = 0
    untouched_for: Float = 0  # No file beside it has changed either.
    names_its_holder: bool = False
    is_local: bool = False  # It is the user's, on the node's own disk.
    is_folder: bool = False


class StuckFork(Struct, frozen=True):
    """A forked child that sleeps on a lock or a condition. Its stack needs py-spy."""

    pid: Int
    seconds: Float
    stack: Stack = ()


class ThreadAtFork(Struct, frozen=True):
    stack: Stack
    holds: Stack = ()  # The lines of the `with` blocks that it was in, and of its `acquire` calls.
    is_forker: bool = False


class RankReading(Struct, frozen=True, gc=False):
    rank: Int
    cpu: Float | None = None
    memory: Int | None = None
    pid: Int | None = None  # Of its own Python.
    idle_for: Float = 0
    quiet_for: Float = 0  # It has moved no data, though it may have used the CPU.
    asleep_for: Float = 0  # Its main thread has not woken once.
    awaits_storage: bool = False
    suspended: bool = False
    gpus: Items[Int] = ()  # The one that holds most of its memory is first.
    devices: DeviceUse = DeviceUse()
    lost_hook: bool = False  # It had the hook, and then started a Python without it.
    progress: Progress | None = None
    lock: AwaitedLock | None = None
    open_files: Items[Name] = ()  # A few. Those that are named like locks come first.
    writes: Items[Name] = ()  # The files that it has open for writing.
    stuck_forks: Items[StuckFork] = ()
    at_forks: Items[ThreadAtFork] = ()  # Only with those.


class Arrival(Struct, frozen=True):
    """A process that waits at the rendezvous, with the rank that it was given."""

    rank: Int | None
    world_size: Int | None
    master: Name
    seconds: Float
    known_rank: Int | None = None  # The rank that we started it as.
    is_launcher: bool = False  # Then `rank` and `world_size` count nodes.
    stack: Stack = ()


class Readings(Struct, frozen=True, gc=False):
    ranks: Items[RankReading] = ()
    gpus: Gpus[GpuReading] = ()
    no_gpu: Name | None = None
    arrivals: Items[Arrival] = ()
    pauses: Items[Pause] = ()
    nvml_blocks_on: Name | None = None
    stopped: Name | None = None  # Why the node takes no readings. No other field is then set.


class NodeSetting(Struct, frozen=True):
    """One node's part in an attempt."""

    host: str
    ranks: tuple[int, ...]
    facts: NodeFacts
    env: Mapping[str, str] = {}  # The variables that its ranks start with, as far as known.
    gpus: tuple[Device, ...] = ()  # Those that its ranks can see.
    launcher: str = "direct"
    rank_env: Mapping[int, Mapping[str, str | None]] = {}  # Overrides `env`; None unsets.
    in_script: bool = False  # An sbatch script starts its ranks, most often with srun.
