"""What known log messages mean. The first rule that matches a line is the one that counts."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property


class Role(Enum):
    CAUSE = auto()  # Says what went wrong in the rank that printed it.
    SYMPTOM = auto()  # An error that a cause, where one is known, explains.
    VICTIM = auto()  # Says that another rank went away or never came.
    WARNING = auto()  # Evidence, but a healthy job may print it.
    NOISE = auto()


@dataclass(frozen=True)
class Rule:
    name: str
    kind: str
    role: Role
    needle: str  # Plain text in every match, so that most output is passed over cheaply.
    pattern: str
    example: str
    source: str

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.pattern)


_WARN = "[2026-01-05 10:00:00] n1:71:90 [0] {} NCCL WARN {}"

RULES = (
    Rule(
        "gloo-no-interface",
        "wrong-interface",
        Role.CAUSE,
        "Unable to find address for",
        r"ifa != nullptr\. Unable to find address for: (?P<interface>[^\s\"']*)",
        "RuntimeError: [enforce fail at device.cc:84] ifa != nullptr. "
        "Unable to find address for: ib9",
        "gloo: transport/tcp/device.cc",
    ),
    Rule(
        "nccl-no-interface",
        "wrong-interface",
        Role.CAUSE,
        " interface found",
        r"Bootstrap ?: no socket interface found|NET/Socket : no interface found",
        _WARN.format("bootstrap.cc:126", "Bootstrap : no socket interface found"),
        "NCCL: bootstrap.cc, transport/net_socket.cc",
    ),
    Rule(
        "gloo-unreachable",
        "wrong-interface",
        Role.CAUSE,
        "connectFullMesh",
        r"Gloo connectFullMesh failed.*"
        r"(?:Network is unreachable|No route to host|remote=\[(?:127\.|::1\]))",
        "RuntimeError: Gloo connectFullMesh failed with [pair.cc:152] timed out connecting: "
        "SO_ERROR: Connection refused, remote=[127.0.1.1]:4410",
        "torch: ProcessGroupGloo.cpp",
    ),
    Rule(
        "nccl-duplicate",
        "duplicate-device",
        Role.CAUSE,
        " GPU",
        r"Duplicate GPU detected : rank \d+ and rank \d+"
        r"|Multiple ranks detected using the same GPU"
        r"|Multiple Ranks are using the same GPU/Partition",
        _WARN.format(
            "init.cc:720", "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1a000"
        ),
        "NCCL: init.cc, graph/topo.cc",
    ),
    Rule(
        "nccl-peer-closed",
        "nccl-error",
        Role.VICTIM,
        "Connection ",
        r"Connection closed by remote peer"
        r"|NCCL WARN .*Call to (?:recv from|send to).*Connection reset by peer",
        _WARN.format("misc/socket.cc:58", "socketProgress: Connection closed by remote peer n2<4>"),
        "NCCL: misc/socket.cc, os/linux.cc",
    ),
    Rule(
        "nccl-remote-error",
        "nccl-error",
        Role.VICTIM,
        "remote process exit",
        r"ncclRemoteError: |NCCL error.*remote process exited",
        "ncclRemoteError: A call failed possibly due to a network error or a remote process "
        "exiting prematurely.",
        "torch: NCCLUtils.cpp",
    ),
    Rule(
        "gloo-peer-closed",
        "unknown",
        Role.VICTIM,
        "gloo",
        r"gloo/transport/.*(?:Connection closed by peer|Connection reset by peer|Broken pipe"
        r"|Socket unexpectedly closed|Socket closed|Connection refused)",
        "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.2]:4151",
        "gloo: transport/tcp/pair.cc",
    ),
    Rule(
        "store-closed",
        "unknown",
        Role.VICTIM,
        "Error: ",
        r"Dist(?:Network|Store|Backend)Error: .*"
        r"(?:[Ff]ailed to recv|Connection reset by peer|Broken pipe)",
        "torch.distributed.DistNetworkError: Failed to recv, got 0 bytes.",
        "torch: c10d/Utils.hpp",
    ),
    Rule(
        "gloo-timeout",
        "collective-timeout",
        Role.VICTIM,
        "gloo",
        r"gloo/transport/.*(?:Timed out waiting \d+ms|Application timeout caused|Read timeout)",
        "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 9000ms for "
        "recv operation to complete",
        "gloo: transport/tcp/unbound_buffer.cc",
    ),
    Rule(
        "nccl-timeout",
        "collective-timeout",
        Role.VICTIM,
        "Watchdog caught",
        r"Watchdog caught collective operation timeout",
        "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, "
        "OpType=ALLREDUCE, Timeout(ms)=600000) ran for 600021 milliseconds before timing out.",
        "torch: ProcessGroupNCCL.cpp",
    ),
    Rule(
        "store-timeout",
        "rendezvous-failure",
        Role.VICTIM,
        "Error: ",
        r"Error: .*(?:\d+/\d+ clients joined|The client socket has timed out"
        r"|wait timeout after \d+ms)",
        "torch.distributed.DistStoreError: Timed out after 31 seconds waiting for clients. "
        "3/4 clients joined.",
        "torch: TCPStore.cpp, socket.cpp",
    ),
    Rule(
        "nccl-optional-part",
        "nccl-error",
        Role.NOISE,
        "NCCL WARN",
        r"NCCL WARN (?:Failed to open libibverbs|NET/IB : Unable to open device"
        r"|Call to ibv_open_device failed|NET/OFI|NET/Plugin)",
        _WARN.format("misc/ibvwrap.cc:63", "Failed to open libibverbs.so[.1]"),
        "NCCL: misc/ibvwrap.cc, transport/net_ib.cc",
    ),
    Rule(
        "nccl-warning",
        "nccl-error",
        Role.WARNING,
        "NCCL WARN",
        r"\] \S+:\d+ (?:\(\w+\) )?NCCL WARN ",
        _WARN.format("transport/p2p.cc:250", "cudaIpcGetMemHandle failed : invalid argument"),
        "NCCL: debug.cc",
    ),
    Rule(
        "nccl-result",
        "nccl-error",
        Role.SYMPTOM,
        "nccl",
        r"\bnccl(?:UnhandledCudaError|SystemError|InternalError|InvalidArgument|InvalidUsage"
        r"|Timeout): ",
        "ncclInternalError: Internal check failed.",
        "torch: NCCLUtils.cpp",
    ),
    Rule(
        "nccl-exception",
        "nccl-error",
        Role.SYMPTOM,
        "NCCL ",
        r"NCCL [Ee]rror(?: in: |: | \d+: )|NCCL communicator was aborted",
        "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled system "
        "error (run with NCCL_DEBUG=INFO for details), NCCL version 2.27.3",
        "torch: NCCLUtils.hpp, cuda/nccl.cpp",
    ),
)
