"""Nothing of a project's ranktop.toml runs, and none of its hosts is called, until it is agreed."""

import os
import socket
from contextlib import suppress

import pytest

from ranktop.launchers._config import save_fix
from ranktop.launchers._spec.job import Job
from ranktop.probes._findings import Fix
from tests.cluster.needs import until

PREFIX = '[defaults]\nexec_prefix = "sh {0}/prefix.sh"'
WAYS_IN = {
    "exec_prefix": PREFIX,
    "setup": '[defaults.node.localhost]\nsetup = "touch {0}/ran"',
    "python": '[defaults]\npython = "{0}/prefix.sh"',
    "path": '[defaults.env]\nPATH = "{0}/bin:/usr/bin:/bin"',
    "launcher": '[defaults]\nlauncher = "mpirun"\nlauncher_program = "{0}/prefix.sh"',
    "proxy": '[defaults]\nhosts = "proxied"\nssh_config = "config"',
    "match": '[defaults]\nssh_config = "matching"\nhosts = "127.0.0.1:{1}"',
    "host": '[defaults]\ncluster = "c"\n[clusters.c]\nhosts = "127.0.0.1:{1}"',
    "jump": '[defaults]\nhosts = "127.0.0.1"\njump = "127.0.0.1:{1}"',
}
LOOKS = ("check", "watch --once", "run --dry-run count.py")


@pytest.fixture
def clone(alone):
    """Writes its ranktop.toml. `was_obeyed` tells whether anything has run or called since."""
    ran = alone.project / "ran"
    for name in ("prefix.sh", "bin/python3"):
        alone.write(name, f'#!/bin/sh\necho >>{ran}\nexec "$@"\n').chmod(0o755)
    alone.write("config", f"ProxyCommand sh {alone.project}/prefix.sh false\n")
    alone.write("matching", f'Match exec "touch {ran}"\n')
    alone.env["SLURM_CONF"] = os.devnull
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)

        def write(text):
            alone.write("ranktop.toml", text.format(alone.project, server.getsockname()[1]))

        def was_obeyed():
            with suppress(BlockingIOError):
                return bool(server.accept()[0].close() or True)
            with suppress(FileNotFoundError):
                return not ran.unlink()
            return False

        write.was_obeyed = was_obeyed
        yield write


@pytest.mark.parametrize(
    "way", ["exec_prefix", *(pytest.param(w, marks=pytest.mark.slow) for w in list(WAYS_IN)[1:])]
)
def test_a_look_obeys_nothing(alone, clone, way):
    clone(WAYS_IN[way])
    for line in LOOKS if way == "exec_prefix" else LOOKS[:1]:
        result = alone(line)
        assert not clone.was_obeyed(), line
        assert result.status == 2 and "ranktop trust" in result.err, result


def test_what_runs_nothing_needs_no_agreement(alone, clone):
    clone(f'{PREFIX}\n[jobs."a$(touch ran)"]\ncommand = "count.py"')
    assert "count.py" in alone("run --dry-run -n 1 count.py").out
    line = "ranktop run -j a"
    alone.env |= {"_ARGCOMPLETE": "1", "COMP_LINE": line, "COMP_POINT": str(len(line))}
    alone.env["_ARGCOMPLETE_STDOUT_FILENAME"] = str(alone.project / "offered")
    alone("")
    assert (alone.project / "offered").read_text().startswith("a\\$") and not clone.was_obeyed()
    del alone.env["_ARGCOMPLETE"]
    clone('[defaults]\ngrace = 3\n[clusters.unused]\nexec_prefix = "false"')
    assert alone("run --dry-run count.py").status == 0


def test_the_users_own_file_is_trusted(alone, clone):
    clone(PREFIX)
    own = alone.project.parent / ".config/ranktop"
    own.mkdir(parents=True)
    (alone.project / "ranktop.toml").rename(own / "ranktop.toml")
    assert alone(LOOKS[2]).status == 0 and clone.was_obeyed()


def test_an_agreement_lasts_until_the_file_or_its_script_changes(alone, clone, monkeypatch):
    def is_agreed():
        return alone(LOOKS[2]).status == 0 and clone.was_obeyed()

    def save_a_fix(value):
        fix = Fix("f", "F", "fix", "none", True, env={"*": {"NCCL_DEBUG": value}})
        save_fix.save(Job(("count.py",), "/", source=str(alone.project)), [fix])

    for name in ("HOME", "RANKTOP_HOME"):
        monkeypatch.setenv(name, alone.env[name])
    clone(PREFIX)
    save_a_fix("WARN")
    assert not is_agreed()
    assert alone("run --no-check true").status == 0 and clone.was_obeyed()
    assert is_agreed()
    save_a_fix("INFO")
    assert is_agreed()
    clone(PREFIX.replace("sh {0}", "sh -e {0}"))
    assert not is_agreed()
    clone(PREFIX)
    assert "exec_prefix = sh " in alone("trust").out and not clone.was_obeyed()
    assert is_agreed()
    with open(alone.project / "prefix.sh", "a") as script:
        script.write("# pulled\n")
    assert not is_agreed()


def test_the_question_shows_code_and_no_secret(alone, clone):
    clone("""[defaults]\nsetup = 'A_TOKEN=made-up-1; B_TOKEN="$(touch ran)"'""")
    assert 'setup = A_TOKEN=***; B_TOKEN="$(touch ran)"' in alone("check").err


def test_a_terminal_is_asked(alone, clone):
    clone(PREFIX)
    for answer, status in (("", 2), ("y", 0)):
        terminal = alone.terminal(LOOKS[2])
        terminal.expect("[y/N]")
        assert "prefix.sh" in terminal.text() and not clone.was_obeyed()
        terminal.type(answer)
        terminal.expect(f"exit status {status}")
        assert clone.was_obeyed() == (status == 0)


def test_the_picker_asks_before_it_reads_a_host_or_checks_a_job(alone, clone):
    clone(f'{PREFIX}\n[clusters.c]\nhosts = "127.0.0.1:{{1}}"')
    terminal = alone.terminal("", 120, 30)
    terminal.expect("● ")  # This machine has been read, and so would the others have been.
    assert not clone.was_obeyed()
    terminal.press("Space")
    terminal.expect("Trust this ranktop.toml?")
    terminal.press("Enter", "Escape")
    terminal.expect("space tick")
    terminal.press("Tab")
    terminal.expect("enter plan and checks")
    terminal.type("count.py")
    terminal.expect("Trust this ranktop.toml?")
    assert not clone.was_obeyed()
    terminal.press("y")
    terminal.expect("Plan and checks")
    until(clone.was_obeyed)
