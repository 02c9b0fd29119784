"""Loaded into a supervisor while a run is recorded. It writes down what the nodes send."""

import json
import os
import sys
import time


def write(**entry):
    with open(os.environ["RECORD_TO"], "a") as file:
        file.write(json.dumps({"at": time.monotonic(), **entry}) + "\n")


def tap():
    import msgspec

    from ranktop.launchers._transports.channel import Channel
    from ranktop.probes._diagnosis.engine import Diagnosis

    receive, begin = Channel.receive, Diagnosis.__init__

    async def tapped_receive(self, *arguments, **options):
        message, data = await receive(self, *arguments, **options)
        if message["type"] in ("readings", "data"):
            write(host=self.host, message=message, data=data.decode("latin-1"))
        return message, data

    def tapped_begin(self, nodes, **options):
        kept = {name: options[name] for name in ("hook", "spawns", "stall_after")}
        write(nodes=msgspec.to_builtins(nodes), options=kept)
        begin(self, nodes, **options)

    def tapped(name, method):
        return lambda self: (write(call=name), method(self))[1]

    Channel.receive, Diagnosis.__init__ = tapped_receive, tapped_begin
    for name in ("observe_stop_request", "observe_end"):
        setattr(Diagnosis, name, tapped(name, getattr(Diagnosis, name)))


if any("_runs.supervisor" in word for word in sys.orig_argv):
    tap()
