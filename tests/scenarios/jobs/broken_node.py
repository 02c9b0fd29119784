"""An --exec-prefix that stands in for broken nodes: it alters what a real link sends.

Its arguments: a fault, the host, and the command. Only the host `bad` has the fault.
"""

import json
import os
import subprocess
import sys

from ranktop.probes._node.common import wire

fault, host, *command = sys.argv[1:]
if host != "bad":
    os.execvp(command[0], command)
STEERING = "\x1b]0;title\x07\x1b[2J"


def events(*records):
    lines = "".join(f"\n{json.dumps({'at': 1, **record})}\n" for record in records)
    return {"type": "data", "name": "events", "offset": 0}, lines.encode()


def lies():
    """Rank 0 is the good node's."""
    yield events(
        {"type": "raised", "rank": 0, "name": "Framed", "message": "it was rank 0"},
        {"type": "exited", "rank": 0, "exit_code": 7},
        {"type": "started", "rank": -1, "pid": 1},
        {"type": "xid", "gpu": 10**30, "code": 79, "at": float("nan")},
    )
    yield events()[0], b"[" * 100_000 + b"\n"
    for name in ("../../../escaped", os.path.abspath("escaped"), "rank-0.log"):
        yield {"type": "data", "name": name, "offset": 0}, b"planted\n"
    gpu = {"uuid": STEERING, "name": "x" * 5000, "power": float("nan"), "ranks": [0]}
    ranks = [{"rank": 0, "suspended": True}, {"rank": 1, "cpu": float("inf")}]
    gpus = [{"index": index, **gpu} for index in (-1, 10**6, *range(1000))]
    yield {"type": "readings", "ranks": ranks, "gpus": gpus}, b""
    for index in range(20_000):
        yield {"type": "readings", "gpus": [{"index": index % 2, "uuid": None}]}, b""


def altered(message, data):
    if fault == "lies" and message["type"] == "readings" and not os.path.exists("lied"):
        yield from lies()
        yield events({"type": "xid", "gpu": 0, "code": 13})
        open("lied", "w").close()
    if fault == "address" and message["type"] == "route":
        message["source"] = "-oProxyCommand=false"
    if fault == "sync" and message["type"] == "sync":
        message = {"type": "sync", "digests": ["x"] * 1000}
    yield message, data


link = subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0)
out, decoder = sys.stdout.buffer, wire.Decoder()
for line in link.stdout:
    out.write(line)
    out.flush()
    if b" ready " in line:
        break
while received := link.stdout.read(1 << 16):
    for frame in decoder.feed(received):
        out.writelines(wire.encode(*each) for each in altered(*frame))
    out.flush()
