"""`--json`: one object a line."""

from __future__ import annotations

import json
import sys
import time

from ...launchers._store.state import AttemptState, Record

SCHEMA = 1


def print_json(record: Record, state: AttemptState | None = None) -> None:
    print(json.dumps({**_envelope(record, state), **record}))


def _envelope(record: Record, state: AttemptState | None) -> Record:
    envelope = {"schema": SCHEMA, "type": record["type"], "time": round(time.time(), 3)}
    if state:
        envelope |= {"run": state.folder.run.id, "attempt": state.folder.number}
        rank = state.get("rank", record.get("rank"))
        if rank and "restart" in rank:
            envelope["restart"] = rank["restart"]
    return envelope


class JsonOutput:
    def event(self, record: Record, state: AttemptState) -> None:
        print_json(record, state)

    def lines(self, output: Record, data: bytes, state: AttemptState) -> None:
        shared = {"type": "log", **{name: output[name] for name in ("time", "rank", "host")}}
        head = json.dumps({**_envelope(output, state), **shared})[:-1]
        texts = (line.removesuffix("\r") for line in data.decode("utf-8", "replace").split("\n"))
        sys.stdout.write(
            "".join(
                f'{head}, "seq": {seq}, "text": {json.dumps(text)}}}\n'
                for seq, text in enumerate(texts, output["seq"])
            )
        )

    def note(self, text: str) -> None:
        print(f"ranktop: {text}", file=sys.stderr)
