"""What nodes report of their GPUs, and of how ranks use them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from ._bounds import MAX_GPUS, Float, Int, Items, Name, Text
from ._node.gpus.visibility import ALL_VARIABLES, CUDA, HIP, ROCR, VARIABLES, VENDOR, chosen_list
from ._text import one_line

Vendor = Literal["nvidia", "amd"]
_Env = Mapping[str, str | None]
VISIBLE = CUDA
HOST_ID = "NCCL_HOSTID"  # To NCCL, ranks with different values are on different machines.


class GpuProcess(Struct, frozen=True):
    """A process that has a context on a GPU. In a container its pid may be the host's."""

    pid: Int
    memory: Int | None = None
    instance: Name | None = None  # The UUID of its MIG instance.
    rank: Int | None = None
    is_ours: bool = False  # Of the job, if not of a rank.
    command: Name | None = None  # None where the node has no such pid.
    user: Name | None = None
    run: Name | None = None  # The id of the user's own run that it belongs to.

    @property
    def owner(self) -> str | None:
        """None where the node has no such pid."""
        whose = f"your run {self.run}" if self.run else self.user
        return self.command and one_line(f"{self.command}, of {whose}")


class Device(Struct, frozen=True):
    """A GPU as it was before the launch. Among those that a rank sees, it may be a MIG instance."""

    index: Int
    uuid: Name | None
    instances: Items[Name] = ()
    processes: Items[GpuProcess] = field(default=(), name="holders")  # As plans store it.
    memory_total: Int | None = None
    ecc_errors: Int | None = None
    memory_used: Int | None = None
    lost: Name | None = None
    vendor: Vendor = "nvidia"
    host_memory_used: Int | None = None  # As in GpuReading.
    why_unread: Name | None = None  # Why its memory is unknown.


class Instance(Struct, frozen=True):
    """A MIG instance."""

    uuid: Name
    memory_used: Int | None = None
    memory_total: Int | None = None


class GpuReading(Struct, frozen=True, gc=False):
    index: Int
    uuid: Name | None
    name: Name | None = None
    utilization: Int | None = None
    memory_used: Int | None = None
    memory_total: Int | None = None
    ranks: Items[Int] | None = None
    power: Float | None = None  # Watts.
    temperature: Int | None = None  # Degrees Celsius.
    throttled: Items[Name] | None = None  # What slows its clocks, other than the ordinary.
    ecc_errors: Int | None = None  # Uncorrected ones, since the driver was loaded.
    unknown: Annotated[Mapping[Name, Name], Meta(max_length=64)] = {}  # Why each None is unread.
    lost: Name | None = None  # What NVML says of a GPU that no longer answers.
    instances: Items[Instance] = ()
    processes: Items[GpuProcess] = ()
    vendor: Vendor = "nvidia"
    has_mps: bool = False
    # Only for a GPU without memory of its own, whose `memory_total` is the host's, and whose
    # `memory_used` is the sum of its processes. This includes that sum.
    host_memory_used: Int | None = None
    reserved_by: Name | None = None  # A run of the user's that has been given it, but is not on it.


class Line(Struct, frozen=True):
    file: Name
    line: Int
    source: Name = ""

    @property
    def place(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.line}"


class DeviceUse(Struct, frozen=True, gc=False):
    """How one rank chooses its GPU, as its hook saw it."""

    pid: Int | None = None  # None without the hook.
    revision: Int = 0  # Rises with each choice that the process makes.
    started_with: Text | None = None  # What `chosen_gpus` gives, here as below.
    visible: Text | None = None
    variable: Name | None = None  # The one that it changed, or else the one that decides.
    overridden_at: Line | None = None  # It set a variable there that another one beats.
    visible_devices_changed: bool = False
    changed_at: Line | None = None
    changed_by_default: bool = False  # With setdefault, which yields to a setting.
    changed_late: bool = False  # After CUDA had read it.
    chosen: Int | None = None  # The index that it gave to set_device.
    chosen_at: Line | None = None
    has_torch: bool = False
    cuda_started: bool = False
    confined: bool = False  # Slurm gives it GPUs of its own, which it counts from 0.
    may_share: bool = False  # Its environment says that sharing is meant.
    host_id: Text | None = None  # NCCL_HOSTID.
    local_rank_option: Name | None = None  # As the script spells it, if it was not given one.


class Chose(Struct, frozen=True, tag_field="type", tag="chose"):
    """Sent at once, because a wrong choice may end the rank before its next reading."""

    at: Float
    rank: Int
    use: DeviceUse


class Xid(Struct, frozen=True, tag_field="type", tag="xid"):
    """The driver reported an error on a GPU."""

    at: Float
    gpu: Annotated[int, Meta(ge=0, le=MAX_GPUS - 1)]
    code: Annotated[int, Meta(ge=0, le=1023)]


def vendor_of(gpus: Sequence[Device | GpuReading]) -> Vendor:
    return gpus[0].vendor if gpus else "nvidia"


def variable_for(gpus: Sequence[Device]) -> str:
    """The one by which ranktop chooses among these GPUs."""
    return VARIABLES[vendor_of(gpus)][0]


def chooses_gpus(variables: Iterable[str]) -> bool:
    return any(name in ALL_VARIABLES for name in variables)


def chosen_gpus(env: _Env, gpus: Sequence[Device]) -> str | None:
    """The environment's choice among a node's GPUs, as one value of CUDA_VISIBLE_DEVICES."""
    return chosen_list(env, vendor_of(gpus))


def describe_choice(env: _Env, gpus: Sequence[Device]) -> str:
    names = reversed(VARIABLES[vendor_of(gpus)])
    return " ".join(f"{name}={env[name]}" for name in names if env.get(name) is not None)


def choosing(names: Sequence[str], gpus: Sequence[Device], env: _Env) -> dict[str, str | None]:
    """The variables that show these indices or UUIDs, whatever `env` has chosen before."""
    if vendor_of(gpus) == "nvidia":
        return {CUDA: ",".join(names)}
    # HIP takes no UUID before ROCm 6.2, and its indices count within ROCR_VISIBLE_DEVICES.
    indices = {gpu.uuid: str(gpu.index) for gpu in gpus}
    chosen = ",".join(indices.get(name, name) for name in names)
    return {HIP: chosen, ROCR: None} if ROCR in env else {HIP: chosen}


def vendor_mark(gpus: Sequence[Device]) -> dict[str, str]:
    """For the hook, which has to know which variables count."""
    return {VENDOR: "amd"} if vendor_of(gpus) == "amd" else {}


def visible_devices(value: str | None, gpus: Sequence[Device]) -> tuple[Device, ...]:
    """Those that a value of `chosen_gpus` shows, in the process's order."""
    if value is None:
        return tuple(gpus)
    named = [*gpus, *(Device(gpu.index, uuid) for gpu in gpus for uuid in gpu.instances)]
    visible = []
    for entry in (entry.strip() for entry in value.split(",")):
        if entry.startswith(("GPU-", "MIG-")):
            matches = [gpu for gpu in named if (gpu.uuid or "").startswith(entry)]
        else:
            matches = [gpu for gpu in gpus if entry == str(gpu.index)]
        if len(matches) != 1:  # For CUDA too, a bad entry ends the list.
            break
        visible.append(matches[0])
    return tuple(visible)
