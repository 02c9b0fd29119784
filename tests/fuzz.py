"""Fuzzes one parser with atheris: `python -m tests.fuzz TARGET -max_total_time=60`.

CI does not run it. What it finds goes into tests/launchers/test_parsers.py.
"""

import io
import itertools
import shlex
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ranktop"]):
    from ranktop.launchers._config.command_layer import from_command
    from ranktop.launchers._config.pasted import understand
    from ranktop.launchers._config.settings import Settings
    from ranktop.launchers._errors import UserError
    from ranktop.launchers._spec.hostfile import read_hostfile
    from ranktop.launchers._spec.hosts import parse_hosts
    from ranktop.launchers._transports import bootstrap
    from ranktop.probes._logs import explain, files
    from ranktop.probes._logs.reader import Reader
    from ranktop.probes._node.common import wire
    from ranktop.probes._observations import Readings
    from ranktop.probes._validation import Gate, Malformed, validated
    from ranktop.tui._logs.logfile import LogFile

SCRATCH = tempfile.TemporaryDirectory()
FILE = Path(SCRATCH.name, "input")


def text(data):
    return data.decode("utf-8", "surrogateescape")


def saved(data):
    FILE.write_bytes(data)
    return FILE


def frames(data):
    Gate().event(data)
    for stream in (data, len(data).to_bytes(4, "big") + bytes(4) + data):
        with suppress(wire.WireError, Malformed):
            for message, _ in wire.Decoder().feed(stream):
                validated(message, Readings)


def hosts(data):
    found = parse_hosts(text(data))
    assert not any(host.name.startswith("-") for host in found)


def hostfile(data):
    assert not any(host.name.startswith("-") for host in read_hostfile(str(saved(data))))


def quoting(data):
    path = f"/{text(data)}"
    assert shlex.split(bootstrap._path(path)) == [path]


def pasted(data):
    words = text(data).split(" ")
    understand(words)
    from_command(words, {})


def toml(data):
    Settings([saved(data)])


def logs(data):
    reader = Reader("log", itertools.count())
    with suppress(files.Truncated, files.Unreadable):
        for chunk in files.chunks(io.BufferedReader(io.BytesIO(data))):
            reader.feed(chunk)
    explain.explain(reader.finish())
    log = LogFile(saved(data))
    assert list(log.after(0)) == list(log.before(len(data)))[::-1]


def main():
    targets = {t.__name__: t for t in (frames, hosts, hostfile, quoting, pasted, toml, logs)}
    target = targets[sys.argv.pop(1)]

    @atheris.instrument_func
    def try_one(data):
        with suppress(UserError):
            target(data)

    atheris.Setup(sys.argv, try_one)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
