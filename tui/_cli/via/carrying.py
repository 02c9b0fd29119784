"""Carries a command out on another host: a login, a sync, and then the same command line."""

from __future__ import annotations

import asyncio
import os
import posixpath
import sys
from argparse import Namespace
from contextlib import closing
from pathlib import Path
from shlex import quote

from ....launchers._config import settings, trust
from ....launchers._config.loading import as_typed, merged
from ....launchers._config.settings import Options, Settings
from ....launchers._errors import NodeError, UserError
from ....launchers._spec.hosts import LOCAL
from ..loading import require_trust_in
from ..own_arguments import hide_from_ps
from ..parser import SYNC_OPTIONS, job_options
from . import installing, sending, usual_folder
from .login import Login
from .route import Route, chosen_tables
from .sending import Far, Selection
from .session import LOST, Session
from .traces import brought_back

_LAUNCHING = ("run", "submit")
# `-e NAME` takes any other from this shell. These would make no sense there.
_OF_THE_HOST = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "HOME", "USER", "TMPDIR")
# What the full screen had set when its connection broke: the other screen, the mouse, the keys.
_RESET_TERMINAL = "\x1b[<u\x1b[?1049l\x1b[?25h\x1b[?7h" + "".join(
    f"\x1b[?{mode}l" for mode in (1000, 1003, 1004, 1006, 1015, 2004)
)


def carry(route: Route, options: Namespace, arguments: list[str], if_unread: int) -> int:
    """`if_unread` is the exit status if the output's reader leaves."""
    hide_from_ps()
    is_launch = options.command in _LAUNCHING and not getattr(options, "dry_run", False)
    # Other commands get none of the settings, and so need no agreement to them.
    uses_settings = hasattr(options, "cluster") or not arguments
    if options.command == "profile":  # Only a Slurm job's nodes are reached anew.
        uses_settings = (options.run or "")[:1].isdecimal()
    if is_launch and uses_settings:
        trust.agree_to_all()
    elif not arguments:  # The picker there offers every table.
        require_trust_in(trust.all_untrusted())
    elif uses_settings or route.is_from_file:
        require_trust_in(trust.untrusted_for(chosen_tables(options)))
    if getattr(options, "save", False):
        raise UserError("--save can't write this machine's ranktop.toml from there. Use --export")
    given = _with_settings(options) if uses_settings else {}
    if options.command == "submit":  # It reads no settings, but the table with `via` may sync.
        tables = merged(Settings().layers({})) if route.is_from_file else {}
        given = merged([{k: tables[k] for k in SYNC_OPTIONS if k in tables}, job_options(options)])
    with closing(Login(route.host)) as login:
        login.greet()
        if options.command == "install":
            _install(login, options.python)
            return 0
        far = Far(login, installing.find_or_offer(login))
        if options.command == "pull":
            from .pulling import pull

            return pull(far, options)
        places = _Places(route, far.ranktop.home)
        if (folder := _prepare(far, places, options, given)) is None:
            return 0
        env = {**_variables(given), settings.VIA: LOCAL}
        if uses_settings:
            env[settings.CARRIED] = settings.to_carry(places.root_there)
        is_unattended = given.get("max_restarts") or given.get("auto_fix")
        if is_unattended and given.get("hosts") and login.settings.get("forwardagent") == "yes":
            far.say("while this machine sleeps, a new login to a node needs a key that lies there")
        session = Session(login)
        reads_input = options.command == "debug" or bool({"-", "/dev/stdin"} & set(arguments))
        with brought_back(login, options) as more:
            status = session.run([far.ranktop.program, *arguments, *more], folder, env, reads_input)
    if session.reader_has_left and status > 128:
        return if_unread
    if status == LOST:
        print(_RESET_TERMINAL * os.isatty(1), end="", flush=True)
        far.say("the connection broke, or ranktop was killed there. Any job keeps running")
        far.say(f"to watch it again: ranktop --via {route.host} attach")
        return 3
    if (is_launch or options.command == "retry") and status != 2 and not route.is_usual:
        far.say(f"the run is kept there, so begin its commands with `ranktop --via {route.host}`")
    return status


def _install(login: Login, python: str | None) -> None:
    found = installing.look(login)
    if python and found.digest and (live := Far(login, found).runs("ls", "--state=live")):
        problem = f"--python would replace the environment that watches {live[0].run}"
        raise NodeError(login.host, problem, advice="Let it end first, or leave --python out")
    installing.install(login, python)


def _with_settings(options: Namespace) -> Options:
    """The command's options over those of the settings. Only the host can make a job of them."""
    own = job_options(options) if hasattr(options, "words") else {}
    if options.command == "retry" or (options.command and not hasattr(options, "job")):
        return own
    layers = Settings().layers(own)
    command = [*merged(layers).get("command", ()), *own.get("command", ())]
    return merged([*layers, own]) | {"command": command}


def _variables(given: Options) -> dict[str, str]:
    tables = (given, *given.get("node", {}).values())
    entries = (entry for table in tables for entry in table.get("env", ()) if "=" not in entry)
    names = {entry.rpartition(":")[2] for entry in entries}.difference(_OF_THE_HOST)
    return {name: os.environ[name] for name in names if name in os.environ}


class _Places:
    """Where this machine's folders are on the host."""

    def __init__(self, route: Route, home: str) -> None:
        self.is_named = route.folder is not None
        self.here, self.home = settings.this_folder(), home
        project = trust.project_file()
        shown = (
            f for f in (self.here, *self.here.parents) if project and f.samefile(project.parent)
        )
        self._root = next(shown, project.parent if project else self.here)
        folder = route.folder or self._by_home(self._root)
        self.root_there = posixpath.normpath(home + folder[1:] if folder[0] == "~" else folder)

    @staticmethod
    def _by_home(folder: Path) -> str:
        for path, home in ((folder, Path.home()), (folder.resolve(), Path.home().resolve())):
            if path.is_relative_to(home):
                return f"~/{path.relative_to(home)}"
        return str(folder)

    def there(self, folder: Path) -> str:
        inside = os.path.relpath(folder.resolve(), self._root.resolve())
        return posixpath.normpath(posixpath.join(self.root_there, inside))


def _prepare(far: Far, places: _Places, options: Namespace, given: Options) -> str | None:
    """Returns the folder in which to run the command, or None if a dry run ends here."""
    here = places.there(places.here)
    source = Path(given.get("source") or places.here)
    folder = places.there(source)
    if options.command == "retry":
        if not _send_edits(far, options, given):
            return None
    elif given.get("sync"):
        chosen = Selection(
            str(source), given.get("sync_include", ()), given.get("sync_exclude", ())
        )
        back = usual_folder.mention(given, source, folder, places.home)
        sent = asyncio.run(sending.send(far, chosen, as_typed(folder), options, leads_back=back))
        if sent != folder:
            places.root_there = sent if sent and source != places.here else places.root_there
            return sent
    elif options.command in _LAUNCHING and "cwd" not in given:
        if far.login.run(f"test -d {quote(folder)}")[0]:
            advice = f"Send it with --sync, or name another with --via {far.login.host}:FOLDER"
            raise NodeError(far.login.host, f"there is no folder {folder}", advice=advice)
        if not (places.is_named or given.get("no_check")) and given.get("command"):
            asyncio.run(sending.refuse_stale(far, source, folder, given["command"]))
    candidates = (here, folder, places.root_there)
    return next((f for f in candidates if not far.login.run(f"test -d {quote(f)}")[0]), places.home)


def _send_edits(far: Far, options: Namespace, given: Options) -> bool:
    """To the folder of the run's launch, if --sync has filled that. False ends a dry run."""
    runs = [] if options.run else far.runs("ls", "--state=live")
    runs = runs or far.runs("status", *filter(None, [options.run]))
    folder = runs[0].launched_from if len(runs) == 1 else None  # Otherwise the host refuses.
    if not folder:
        return True
    chosen = sending.sent_to(far, folder)
    if not chosen and given.get("sync"):
        chosen = Selection(str(settings.this_folder()))
    if not chosen or "sync" in options.reset:
        return True
    if not os.path.isdir(chosen.source):  # Or all its files would be removed there.
        print(f"ranktop: {chosen.source} is gone, so no edits are sent", file=sys.stderr)
        return True
    chosen.include = list(dict.fromkeys([*chosen.include, *given.get("sync_include", ())]))
    chosen.exclude = list(dict.fromkeys([*chosen.exclude, *given.get("sync_exclude", ())]))
    return asyncio.run(sending.send(far, chosen, folder, options, runs[0].run)) is not None
