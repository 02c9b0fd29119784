"""What torch.distributed and gloo say, from torch 1.8 on."""

from __future__ import annotations

from . import fixes
from .base import Weight, cause, fact, symptom, victim

_WORK = "WorkNCCL(SeqNum={number:d}, OpType={operation}, "
_COUNTS = "world_size={size:d}, {}={joined:d}"
_MEETING = (
    "/torch/distributed/rendezvous.py:",
    "/torch/distributed/elastic/rendezvous/",
    "/torch/distributed/elastic/utils/store.py:",
    ":_store_based_barrier",
    ":_new_process_group_helper",
    "/distributed_c10d.py:init_process_group",
)

_NETWORK = (
    cause(
        "gloo-no-interface",
        "wrong-interface",
        ("Unable to find address for: {interface}", "Unable to find interface for"),
        "RuntimeError: [enforce fail at device.cc:84] ifa != nullptr. "
        "Unable to find address for: ib9",
        "gloo: transport/tcp/device.cc",
        "{who} did not have the network interface that gloo was told to use",
        (fixes.NAME_GLOO_INTERFACE,),
    ),
    cause(
        "gloo-unreachable",
        "wrong-interface",
        (
            "Gloo connectFullMesh failed{}Network is unreachable",
            "Gloo connectFullMesh failed{}No route to host",
            "Gloo connectFullMesh failed{}remote=[127.",
            "Gloo connectFullMesh failed{}remote=[::1]",
            "gloo/transport/{}connect [127.",
            "gloo/transport/{}Network is unreachable",
            "gloo/transport/{}connect {}No route to host",
            "ss1.ss_family == ss2.ss_family",
        ),
        "RuntimeError: Gloo connectFullMesh failed with [pair.cc:152] timed out connecting: "
        "SO_ERROR: Connection refused, remote=[127.0.1.1]:4410",
        "torch: ProcessGroupGloo.cpp; gloo: transport/tcp/pair.cc, device.cc",
        "{who} could not reach the address that a peer's gloo offered",
        (fixes.NAME_GLOO_INTERFACE,),
        confidence="likely",
    ),
    symptom(
        "gloo-connect",
        "wrong-interface",
        ("Gloo connectFullMesh failed", "gloo/transport/{}Connect timeout"),
        "RuntimeError: Gloo connectFullMesh failed with [pair.cc:144] no error",
        "torch: ProcessGroupGloo.cpp",
        "{who} could not connect to the address that a peer's gloo offered",
        (fixes.NAME_GLOO_INTERFACE,),
        confidence="possible",
    ),
    cause(
        "port-taken",
        "port-in-use",
        (
            "Address already in use",
            "address already in use",
            "EADDRINUSE",
            "but another process is utilizing it",
        ),
        "torch.distributed.DistNetworkError: The server socket has failed to listen on any local "
        "network address. port: 29500, useIpv6: 0, code: -98, name: EADDRINUSE",
        "torch: c10d/socket.cpp, TCPStoreLibUvBackend.cpp; accelerate: utils/launch.py",
        "{who} could not listen on a port, because it was taken",
        (fixes.FREE_PORT,),
    ),
    cause(
        "master-name",
        "rendezvous-failure",
        ("Name or service not known", "Temporary failure in name resolution", "host not found"),
        "ValueError: host not found: Name or service not known",
        "torch: c10d/Utils.cpp, elastic/rendezvous/utils.py",
        "{who} could not resolve a node's name",
        (fixes.CHECK_NAME,),
        within=_MEETING,
    ),
)

_DISAGREEMENTS = (
    symptom(  # An all-gather that was aborted leaves zeros.
        "models-unheard",
        "collective-mismatch",
        ("DDP expects same model across all ranks{}has inconsistent 0 params",),
        "RuntimeError: DDP expects same model across all ranks, but Rank 1 has 8 params, while "
        "rank 0 has inconsistent 0 params.",
        "torch: c10d/reducer.cpp",
        "DDP got no parameter count from a rank: its model is empty, or the exchange failed",
        (fixes.SAME_COLLECTIVES, fixes.DISABLE_P2P, fixes.NCCL_DEBUG),
        confidence="possible",
        goes_first=True,
    ),
    cause(
        "collectives-differ",
        "collective-mismatch",
        (
            "DDP expects same model across all ranks{}while {culprits:*} has inconsistent",
            "disagreement {}between rank0 and {culprits}:",
            "Detected mismatch between collectives on ranks",
            "[{culprits:d}]: params[{:d}] in this process with {} appears not to match",
            "appears not to match sizes of the same param",
            "appears not to match strides of the same param",
            "op.preamble.length <= op.nbytes",
            "Received data size doesn't match expected size",
            "Forward order differs across ranks",
            "All shapes across devices must be valid",
        ),
        "RuntimeError: Detected mismatch between collectives on ranks. Rank 1 is running "
        "collective: CollectiveFingerPrint(OpType=BARRIER)",
        "torch: ProcessGroupWrapper.cpp, reducer.cpp, FSDP; gloo: pair.cc; DeepSpeed; accelerate",
        "The ranks disagree on their collective calls, or on the model",
        (fixes.SAME_COLLECTIVES, fixes.DEBUG_DETAIL),
    ),
    cause(
        "unused-parameters",
        "unused-parameters",
        (
            "Expected to have finished reduction in the prior iteration",
            "has parameters that were not used in producing the loss",
            "Your training graph has changed in this iteration",
        ),
        "RuntimeError: Expected to have finished reduction in the prior iteration before starting "
        "a new one.",
        "torch: c10d/reducer.cpp; Lightning",
        "{who} had parameters that were not used in the loss, so DDP could not finish the step",
        (fixes.FIND_UNUSED, fixes.DEBUG_DETAIL),
    ),
    cause(
        "ready-twice",
        "unused-parameters",
        ("Expected to mark a variable ready only once",),
        "RuntimeError: Expected to mark a variable ready only once.",
        "torch: c10d/reducer.cpp",
        "{who} had a parameter whose gradient DDP counted twice in one step",
        (fixes.MARK_ONCE, fixes.DEBUG_DETAIL),
    ),
)

_TIMEOUTS = (
    victim(
        "late-rank",
        "collective-timeout",
        (
            "Rank {culprits:d} failed to pass monitoredBarrier",
            "Ranks {culprits:*} failed to pass monitoredBarrier",
            "ranks [{culprits:*}] are the lagging ranks",
            "[{culprits:*}] finished collective #{:d}, but didn't join",
            "[{rank:d}] is setting up NCCL communicator and retrieving ncclUniqueId from "
            "[{culprits:d}]{}imeout",
            "retreiving ncclUniqueId from [{culprits:d}]{}imeout",
        ),
        "RuntimeError: [Rank 0]: Ranks 2, 3 failed to pass monitoredBarrier in 9000 ms",
        "torch: ProcessGroupGloo.cpp, TraceUtils.h, ProcessGroupNCCL.cpp",
        "The others gave up waiting for a rank that the message names",
        (fixes.LONGER_TIMEOUT,),
    ),
    victim(
        "nccl-timeout",
        "collective-timeout",
        (
            "[Rank {rank:d}] Watchdog caught collective operation timeout: "
            + _WORK
            + "NumelIn={size:d}",
            "[Rank {rank:d}] Watchdog caught collective operation timeout: " + _WORK,
            "Watchdog caught collective operation timeout",
            "Timeout at NCCL work: ",
            "NCCL timeout in communicator initialization",
        ),
        "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, "
        "OpType=ALLREDUCE, Timeout(ms)=600000) ran for 600021 milliseconds before timing out.",
        "torch: ProcessGroupNCCL.cpp",
        "A rank waited in an NCCL collective until the timeout. The fault is elsewhere",
        (fixes.DESYNC_DEBUG, fixes.LONGER_TIMEOUT),
        Weight.FATAL,
    ),
    symptom(
        "watchdog-stuck",
        "collective-timeout",
        ("watchdog got stuck for", "Heartbeat monitor timed out! Process will be"),
        "[PG ID 0 Rank 1] ProcessGroupNCCL's watchdog got stuck for 480 seconds without making "
        "progress in monitoring enqueued collectives.",
        "torch: ProcessGroupNCCL.cpp",
        "{who} hung in a CUDA or NCCL call, or held the GIL, until torch's watchdog timed out",
        (fixes.LONGER_HEARTBEAT, fixes.NCCL_DEBUG),
        Weight.FATAL,
    ),
    victim(
        "gloo-timeout",
        "collective-timeout",
        (
            "Timed out waiting {:d}ms for ",
            "Application timeout caused pair closure",
            "gloo/transport/{}Read timeout",
            "successfully reached monitoredBarrier, but received errors",
        ),
        "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 9000ms for "
        "recv operation to complete",
        "gloo: transport/tcp/unbound_buffer.cc, pair.cc",
        "A rank waited in a gloo collective until the timeout. The fault is elsewhere",
        (fixes.DEBUG_DETAIL, fixes.LONGER_TIMEOUT),
    ),
    victim(
        "store-timeout",
        "rendezvous-failure",
        (
            "{joined:d}/{size:d} clients joined",
            "Timed out initializing process group in store based barrier{}" + _COUNTS,
            "Timed out initializing process group in store based barrier",
            "The client socket has timed out after {} to connect to ({peer},",
            "The client socket has failed to connect to any network address of ({peer},",
            "wait timeout after {:d}ms",
            "RuntimeError: connect() timed out",
            "Error: Socket Timeout",
            "RendezvousTimeoutError",
        ),
        "torch.distributed.DistStoreError: Timed out after 31 seconds waiting for clients. "
        "3/4 clients joined.",
        "torch: TCPStore.cpp, socket.cpp, distributed_c10d.py, elastic/rendezvous",
        "A process waited at the rendezvous for the master, or for ranks that never joined",
        (fixes.CHECK_RENDEZVOUS,),
    ),
)

_LOST_PEERS = (
    victim(
        "master-gone",
        "node-lost",
        ("Error: ",),
        "RendezvousConnectionError: The connection to the C10d store has failed.",
        "torch: elastic/agent/server/api.py, which polls the store while the job runs",
        within=(":num_nodes_waiting", ":_keep_alive"),
    ),
    victim(
        "rendezvous-broken",
        "rendezvous-failure",
        (
            "Connection reset by peer",
            "Connection refused",
            "Connection timed out",
            "Broken pipe",
            "No route to host",
            "Network is unreachable",
            "ailed to recv",
            "Wait timeout",
            "Stop_waiting response is expected",
            "Ping failed",
            "RendezvousConnectionError",
        ),
        "RuntimeError: Connection reset by peer",
        "torch: TCPStore.cpp, elastic/rendezvous",
        "The connection to the master failed during the rendezvous",
        (fixes.CHECK_RENDEZVOUS,),
        within=_MEETING,
    ),
    victim(
        "gloo-peer-closed",
        "unknown",
        (
            "Connection closed by peer [{peer}]",
            "gloo/transport/{}error [{peer}]",
            "gloo/transport/{}Connection reset by peer",
            "gloo/transport/{}Connection refused",
            "gloo/transport/{}Connection closed by peer",
            "gloo/transport/{}Broken pipe",
            "gloo/transport/{}Socket unexpectedly closed",
            "gloo/transport/{}Socket closed",
        ),
        "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.2]:4151",
        "gloo: transport/tcp/pair.cc",
    ),
    victim(
        "store-closed",
        "node-lost",
        (
            "Error: {}ailed to recv, got 0 bytes",
            "retrieving ncclUniqueId from [",
            "retreiving ncclUniqueId from [",
            "RuntimeError: Connection reset by peer",
            "RuntimeError: Broken pipe",
            "DistNetworkError: {}Connection reset by peer",
            "DistNetworkError: {}Broken pipe",
            "DistStoreError: {}Connection reset by peer",
            "The connection to the C10d store has failed",
            "RendezvousClosedError",
        ),
        "torch.distributed.DistNetworkError: Failed to recv, got 0 bytes.",
        "torch: c10d/Utils.hpp, ProcessGroupNCCL.cpp, elastic/rendezvous",
    ),
    victim(
        "told-of-timeout",
        "collective-timeout",
        (
            "Received a dump signal{}Last enqueued NCCL work: {enqueued:d}",
            "Received a global dump signal{}Last enqueued NCCL work: {enqueued:d}",
            "Observed flight recorder dump signal from another rank",
        ),
        "[PG ID 0 Rank 2] Received a dump signal due to a collective timeout from rank 1 and we "
        "will try our best to dump the debug info. Last enqueued NCCL work: 6, last completed",
        "torch: ProcessGroupNCCL.cpp",
        "Another rank timed out, and this one says how far it had got",
        (fixes.DESYNC_DEBUG, fixes.LONGER_TIMEOUT),
    ),
)

_FACTS = (
    fact(
        "joined-barrier",
        "rendezvous-failure",
        ("Added key: store_based_barrier_key:1 to store for rank: {rank:d}",),
        "INFO:root:Added key: store_based_barrier_key:1 to store for rank: 3",
        "torch 1.8 to 2.0: distributed_c10d.py",
    ),
    victim(
        "barrier-waits",
        "rendezvous-failure",
        ("Waiting in store based barrier to initialize{}" + _COUNTS,),
        "INFO:root:Waiting in store based barrier to initialize process group for rank: 3, key: "
        "store_based_barrier_key:1 (world_size=4, worker_count=3, timeout=0:30:00)",
        "torch 1.8 to 2.0: distributed_c10d.py",
        "A rank is still waiting at the rendezvous. It counts only if the job gets no further",
        (fixes.CHECK_RENDEZVOUS,),
        Weight.LOGGED,
    ),
    fact(
        "barrier-passed",
        "rendezvous-failure",
        ("Completed store-based barrier",),
        "INFO:root:Rank 3: Completed store-based barrier for key:store_based_barrier_key:1",
        "torch 1.9 to 2.0: distributed_c10d.py",
    ),
)

RULES = (*_NETWORK, *_DISAGREEMENTS, *_TIMEOUTS, *_LOST_PEERS, *_FACTS)
