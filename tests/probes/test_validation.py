"""Events that earlier releases stored in `node-I.events`. See also test_broken_node.py."""

import json

import pytest

from ranktop.probes._validation import Gate

STORED = {
    "launched": {},
    "stopping": {},
    "started": {"rank": 0, "pid": 1},
    "hooked": {"rank": 0},
    "raised": {"rank": 0, "name": "OSError", "message": "caf\udce9\n"},
    "exited": {"rank": 0, "tail": "\x1b[0m\udcff"},
    "chose": {"rank": 0, "use": {}},
    "xid": {"gpu": 0, "code": 79},
    "lonempi": {"rank": 0},
    "nested": {"rank": 0},
    "trains": {"rank": None},
    "counted": {"rank": 0, "counts": {}},
    "setaside": {"path": "caf\udce9.pt"},
    "writes": {"folder": "/caf\udce9"},
    "dropped": {"rank": 0, "bytes": 1},
    "saving": {"rank": 0, "is_writing": True},
    "killed": {"rank": 0},
    "adapters": {"rank": 0, "is_open": False, "ports": [{"name": "", "state": "", "fabric": ""}]},
    "leftrunning": {"processes": []},
}


@pytest.mark.parametrize("tag", STORED)
def test_a_stored_event_still_reads_with_its_text_whole(tag):
    event = Gate().event(json.dumps({"type": tag, "at": 1, **STORED[tag]}).encode())
    texts = {name: value for name, value in STORED[tag].items() if isinstance(value, str)}
    assert event and {name: getattr(event, name) for name in texts} == texts
