"""`--json`: one object a line."""

from __future__ import annotations

import json
import sys
from typing import Any

from ...launchers._client.events import as_event, log_head, log_texts
from ...launchers._store import records
from ...launchers._store.records import Record
from ...launchers._store.state import AttemptState


def print_json(record: Record | dict[str, Any], state: AttemptState | None = None) -> None:
    print(json.dumps(as_event(record, state)))


class JsonOutput:
    def event(self, record: Record, state: AttemptState) -> None:
        print_json(record, state)

    def lines(self, output: records.Output, data: bytes, state: AttemptState) -> None:
        head = json.dumps(log_head(output, state))[:-1]
        sys.stdout.write(
            "".join(
                f'{head}, "seq": {seq}, "text": {json.dumps(text)}}}\n'
                for seq, text in enumerate(log_texts(data), output.seq)
            )
        )

    def note(self, text: str) -> None:
        print(f"ranktop: {text}", file=sys.stderr)
