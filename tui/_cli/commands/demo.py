"""`ranktop demo`: real ranks on this machine meet a real fault."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from msgspec.structs import replace

from ....launchers._client import control
from ....launchers._client.waiting import stop_and_wait, wait_until
from ....launchers._config.retry_layer import retry_request
from ....launchers._errors import UserError
from ....launchers._store.folder import AttemptFolder, RunFolder
from ....launchers._store.state import AttemptState
from ..._demo.scenarios import RANKS, SCENARIOS, Scenario, staged
from ..._render.json_output import JsonOutput, print_json
from ..._render.plain_output import PlainOutput
from ..following import LEFT_EARLY, follow, wants_screen
from ..parser import parse

# Seconds until a hang is stopped: time to look around on the full screen, and none without it.
_HANG_ON_SCREEN = 120
_HANG_UNATTENDED = 8


def demo(options: Namespace) -> int:
    if options.list:
        return _list(options)
    name = options.scenario or "wrong-interface"
    if name not in SCENARIOS:
        raise UserError(f"there is no demo {name!r}. `ranktop demo --list` shows them")
    if obstacle := SCENARIOS[name].obstacle():
        raise UserError(f"{name} {obstacle}" if obstacle.startswith("needs") else obstacle)
    on_screen = wants_screen(options)
    with staged(name) as (job, story):
        if name not in ("wrong-interface", "slow-input"):
            timeout = _HANG_ON_SCREEN if on_screen else _HANG_UNATTENDED
            job = replace(job, stall_after=timeout, on_stall="stop")
        first = RunFolder.create(job).latest()
        if on_screen:
            return follow(first, options, ours=True)
        if name == "slow-input":
            return _profiled(first, story, options)
        return _unattended(first, SCENARIOS[name], story, options)


def _unattended(first: AttemptFolder, scenario: Scenario, story: str, options: Namespace) -> int:
    out = JsonOutput() if options.json else PlainOutput()
    out.note(f"demo: {story}")
    status = follow(first, options, ours=True)
    state = AttemptState.load(first)
    if status == LEFT_EARLY or not state.end or (state.phase == "stopped" and not state.end.cause):
        return status  # The user has left, or stopped it.
    fix = next((fix for fix in state.fixes() if fix.applicable), None)
    if not scenario.has_automatic_fix:
        out.note("demo: no retry can fix this one, so ranktop says what to change")
    elif fix:
        out.note(f"demo: retrying with that fix, as `r` does on the full screen: {fix.title}")
        request = retry_request(state, [fix], {})
        return follow(control.submit(first, request), options, ours=True)
    return status


def _profiled(first: AttemptFolder, story: str, options: Namespace) -> int:
    """The job would succeed in the end, so it is stopped once the profile has named the cause."""
    from ..viewing.profile import profile

    out = JsonOutput() if options.json else PlainOutput()
    out.note(f"demo: {story}")
    state = control.present_state(first)
    try:
        logs = [first.log(rank, 0) for rank in range(RANKS)]
        wait_until(state, lambda: state.end or all(map(_has_trained, logs)))
        out.note("demo: running `ranktop profile --seconds 5`, as `s` does on the full screen")
        asked = parse(["profile", first.run.id, "--seconds=5", *["--json"] * options.json])
        return profile(asked)
    finally:
        stop_and_wait(state)


def _has_trained(log: Path) -> bool:
    return log.exists() and b"loss" in log.read_bytes()


def _list(options: Namespace) -> int:
    obstacles = {name: scenario.obstacle() for name, scenario in SCENARIOS.items()}
    if options.json:
        for name, obstacle in obstacles.items():
            about = {"name": name, "fault": SCENARIOS[name].fault, "reason": obstacle}
            print_json({"type": "demo", **about, "available": not obstacle})
        return 0
    width = max(map(len, SCENARIOS))
    real = [f"  {n:<{width}}  {SCENARIOS[n].fault}" for n, why in obstacles.items() if not why]
    others = [f"  {name:<{width}}  {why}" for name, why in obstacles.items() if why]
    if real:
        print("Available on this machine, with `ranktop demo NAME`:", *real, "", sep="\n")
    print("Not available here, because ranktop simulates nothing:", *others, sep="\n")
    return 0
