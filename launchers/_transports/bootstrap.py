"""The shell script that takes a login as far as ranktop's code running in the job's Python."""

from __future__ import annotations

import re
from posixpath import dirname
from shlex import quote

from ...probes._bundle import STUB
from ...probes._node.common.saved_env import OF_LOGIN, ROOM, ROOM_VALUE, SET_UP
from ...probes._node.common.secret_names import suggests_secret
from ...probes._node.common.spool import OWNER
from ...probes._node.common.unpack import CHOSEN_BASE
from ...probes._node.credentials import AGENT, TICKETS
from ...probes._node.sync.folder import RUNS_INSIDE
from ...probes._observations import NodeFacts
from .._errors import NodeError, NoFolder, NoPython, SetupFailed
from .._spec.job import Job
from .._spec.secrets import is_secret
from . import environment_only
from .base import shell_script

# They decide which Python is found, and whether it and NVML can load.
_EXPORTED = ("PATH", "LD_LIBRARY_PATH")
_CONTAINER_VARIABLE = (
    r"""(?<=\s)(?:-e\s*|--env[=\s]\s*)"""
    r"""((?:"[^"]*"|'[^']*'|\$\([^()]*\)|\\.|[^\s"'])+)"""
)
_CONDA_HOMES = (
    '"${CONDA_EXE%/*/*}"',
    '"$(dirname "$(command -v conda)")/.."',
    # Where `conda init` wrote it down.
    r'''"$(sed -n 's|^ *[.] "\(.*\)/etc/profile.d/conda.sh"$|\1|p' ~/.bashrc 2>/dev/null)"''',
    *(f"~/{name}" for name in ("miniforge3", "miniconda3", "anaconda3", "mambaforge")),
    "/opt/conda",
)
# So that a shell script's `python`, or llamafactory-cli, comes from --python's environment.
_ENVIRONMENT_FIRST = (
    'ranktop_bin=$(cd -- "${ranktop_python%/*}" 2>/dev/null && pwd) && '
    '{ [ -e "$ranktop_bin/../pyvenv.cfg" ] || [ -e "$ranktop_bin/../conda-meta" ]; } && '
    'export PATH="$ranktop_bin:$PATH"'
)
_FUNCTIONS = {
    "conda": [f"{home}/etc/profile.d/conda.sh" for home in _CONDA_HOMES],
    "module": ['"$MODULESHOME/init/sh"', "/etc/profile.d/lmod.sh", "/etc/profile.d/modules.sh"],
}


def script(
    job: Job,
    host: str,
    spool: str,
    marker: str,
    resumed: NodeFacts | None,
    only_environment: bool = False,
    is_ssh: bool = False,
    clients: str | None = None,
) -> bytes:
    """`resumed` is what the attempt's first connection found, so a later one needs no `--setup`.

    The job runs already then, so a missing folder is no error. `clients` is a folder of scripts
    that keep `--setup` from destroying a checkpoint in a bucket.
    """
    fail = ":" if resumed else "ranktop_fail"
    lines = [
        "{",  # The shell reads all of a group before it runs any, and leaves the rest to Python.
        f'ranktop_fail() {{ printf "\\n%s %s\\n" {marker} "$*"; exit 1; }}',
        f"cd -- {shell_path(job.cwd)} 2>/dev/null || {fail} no-folder",
        f"export {OWNER}={quote(spool)}",
        "ranktop_before=$(command -v python3)",
    ]
    if is_ssh:
        lines += (f'export {OF_LOGIN}{name}="${name}"' for name in (AGENT, TICKETS))
    if resumed:
        lines.append(f"export {CHOSEN_BASE}={quote(dirname(dirname(resumed.spool)))}")
        if resumed.library_path:
            lines.append(f"export LD_LIBRARY_PATH={quote(resumed.library_path)}")
    elif job.setup:
        lines += _shell_functions(job.setup)
        if only_environment:
            lines.append(environment_only.preparation(marker))
        setup = environment_only.commands(job.setup) if only_environment else job.setup
        lines += _first_on_path(clients, _setting_up(setup)) if clients else _setting_up(setup)
        lines += _back_to_the_copy(job)
    lines.append("ranktop_after=$(command -v python3)")
    for name, value in job.env_on(host).items():
        if name in _EXPORTED and value is not None:
            lines.append(f"export {name}={quote(value)}")
    lines += _choose_python(resumed.python if resumed else job.python, job.shell_python)
    if job.python and not (resumed or job.is_script or "PATH" in job.env_on(host)):
        lines.append(_ENVIRONMENT_FIRST)
    arguments = f'{quote(STUB)} {marker} {quote(spool)} "$PWD"'
    lines += [
        'command -v "$ranktop_python" >/dev/null 2>&1 || ranktop_fail no-python "$ranktop_python"',
        f"export {ROOM}={ROOM_VALUE}",
        f'exec "$ranktop_python" -E -s -S -c {arguments}',
        "}\n",
    ]
    return "\n".join(lines).encode("utf-8", "surrogateescape")


def _setting_up(setup: str) -> list[str]:
    run = f"eval {quote(setup)} </dev/null"
    # What it starts in the background must not die of SIGPIPE when the connection goes.
    outlasting = f"{run} > >({{ trap '' PIPE HUP; cat; exec cat >/dev/null 2>&1; }} <&0 >&2 &) 2>&1"
    return [
        # Nothing is sent until it has finished, so the end of our input means a stop.
        # The second of sleep lets its last output through, in case it has failed.
        "exec 9<&0",
        "ranktop_guard=$({ read -r _ <&9; sleep 1; kill 0; } >/dev/null 2>&1 & echo $!)",
        "exec 9<&-",
        f'if [ -n "$BASH_VERSION" ] && [ -e /dev/fd/0 ]; then ranktop_setup={quote(outlasting)}',
        f"else ranktop_setup={quote(run + ' >&2')}; fi",
        'eval "$ranktop_setup" || ranktop_fail setup $?',
        "set +eu",
        'kill -9 "$ranktop_guard"',
        f"export {SET_UP}=1",
    ]


def _first_on_path(clients: str, lines: list[str]) -> list[str]:
    """Only those that are installed, and only for these lines."""
    each, one = f"for ranktop_client in {quote(clients)}/*; do", '"$ranktop_client:"'
    return [
        f'{each} command -v "${{ranktop_client##*/}}" >/dev/null && PATH={one}$PATH; done',
        *lines,
        f"{each} case $PATH in *{one}*) PATH=${{PATH%%{one}*}}${{PATH#*{one}}};; esac; done",
        "hash -r",
    ]


def _back_to_the_copy(job: Job) -> list[str]:
    """`--setup 'cd ~/project'` means the run's code, which --sync has put beside that folder."""
    usual = job.source
    if not (job.sync and usual and job.cwd.startswith((f"{usual}.", f"{usual}/{RUNS_INSIDE}/"))):
        return []
    own, usual = quote(job.cwd), quote(usual)
    go_back = f'cd -- {own}"${{ranktop_here#{usual}}}"'
    return [
        f"ranktop_here=$(pwd -P); case $ranktop_here/ in {own}/*) ;; {usual}/*) {go_back};; esac"
    ]


def _shell_functions(setup: str) -> list[str]:
    """`conda activate` and `module` are functions, which most accounts define only for a person."""
    lines = []
    for name, files in _FUNCTIONS.items():
        if re.search(rf"\b{name}\b", setup):
            lines += [
                f"for ranktop_file in {' '.join(files)}; do",
                f"case $(LC_ALL=C type {name} 2>&1) in *function*) break;; esac",
                '[ -r "$ranktop_file" ] && . "$ranktop_file" </dev/null >&2; done',
            ]
    return lines


def greeting(marker: str) -> bytes:
    return f'printf "\\n%s shell\\n" {marker}\n'.encode()


def entering(prefix: str, host: str, marker: str, login: bool) -> bytes:
    """Replaces the shell by one behind the prefix. The marker says that our input is free again."""
    exports, prefix = _secrets_apart(prefix.replace("{host}", quote(host)))
    command = f"{exports}exec {prefix} sh -c {quote(shell_script(login))}"
    line = f'{{ printf "\\n%s entering\\n" {marker}; eval {quote(command)}; exit; }}\n'
    return line.encode("utf-8", "surrogateescape")


def _secrets_apart(prefix: str) -> tuple[str, str]:
    """`docker exec -e NAME=value` would show in `ps`. With `-e NAME` docker passes on its own."""
    exports = []

    def by_name(option: re.Match[str]) -> str:
        name, _, value = re.sub("[\"']", "", option[1]).partition("=")
        if not (value and (suggests_secret(name) or is_secret(name, value))):
            return option[0]
        exports.append(f"export {option[1]}; ")
        return f"-e {name}"

    if re.match(r"\s*(\S*/)?(docker|podman|nerdctl)\s", prefix):  # sudo would drop the variable.
        prefix = re.sub(_CONTAINER_VARIABLE, by_name, prefix)
    return "".join(exports), prefix


def _choose_python(chosen: str | None, shells: str | None) -> list[str]:
    if chosen:
        return [f"ranktop_python={shell_path(chosen)}"]
    lines = ["ranktop_python=python3"]
    if shells:
        unchanged = '[ "$ranktop_before" = "$ranktop_after" ]'
        lines.append(f"if {unchanged} && [ -x {quote(shells)} ]; then")
        lines.append(f"ranktop_python={quote(shells)}; fi")
    return lines


def shell_path(path: str) -> str:
    """`~` is the home on the node, which need not be the one here."""
    if path == "~" or path.startswith("~/"):
        return f'"$HOME"{quote(path[1:])}'
    return quote(path)


def failure(job: Job, host: str, word: str, detail: str, errors: str) -> NodeError:
    """`word` and `detail` are what the script printed as it gave up."""
    if word == "no-folder":
        advice = "Send the project with --sync, or change --cwd"
        return NoFolder(host, f"there is no folder {job.cwd}", advice=advice)
    if word == "setup":
        return SetupFailed(host, f"--setup failed with status {detail}", output=errors)
    if word == "no-python":
        advice = "Name the job's Python with --python, or load it with --setup"
        return NoPython(host, f"there is no {detail}", advice=advice)
    if word == "old-python":
        problem = f"its Python is {detail}, and ranktop needs 3.8"
        return NoPython(host, problem, advice="Name a newer one with --python")
    problem = "ranktop could not start in the job's Python"
    return NoPython(host, problem, advice="Check --python and --setup", output=errors)
