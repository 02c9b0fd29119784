"""In a later attempt, `rm` in `--setup` or a bash script first keeps an earlier one's checkpoints.

The hook can't see what a shell does. So `rm` is a function there, which bash passes on.
"""

from __future__ import annotations

import os
from shlex import quote

from .aside import FOLDER
from .checkpoint_files import SUFFIXES
from .spool import VARIABLE, Spool

_BASE, _KEPT = "RANKTOP_KEEP_BASE", "RANKTOP_KEEP_IN"
_NAMES = " -o ".join(f"-name '*{suffix}'" for suffix in SUFFIXES)
_RM = f"""
rm() {{
  ( set +eux; for path; do
    case $path in -*|*{FOLDER}*) continue;; esac
    found=$(find "$path" -type f \\( {_NAMES} \\) -newermt "$RANKTOP_KEEP_SINCE" \\
      ! -newermt "$RANKTOP_KEEP_UNTIL" -print -quit) && [ -n "$found" ] || continue
    path=$(realpath -s "$path"); base=${_BASE}
    case $base/ in "$path"/*) base=${{path%/*}};; esac
    [ "$(stat -c %d "$base")" = "$(stat -c %d "$path")" ] || base=${{path%/*}}
    kept=$base/${_KEPT}/${{path#"$base"/}}
    mkdir -p "${{kept%/*}}" && echo '*' >"$base/{FOLDER}/.gitignore" || continue
    cp -alnT "$path" "$kept" || cp -anT "$path" "$kept"
    [ -z "${VARIABLE}" ] || echo "ranktop: an earlier attempt's $path is kept as $kept" >&3
  done ) 3>&2 2>/dev/null </dev/null || :
  command rm "$@"
}}
[ -z "$BASH_VERSION" ] || export -f rm
export {_BASE}="$PWD" RANKTOP_KEEP_UNTIL="@$(date +%s.%N)"
"""


def script(run: str, attempt: int, since: float) -> str:
    """For the job's folder. `since` is the run's start."""
    kept = quote(f"{FOLDER}/{run}/before-attempt-{attempt}")
    return f"{_RM}export {_KEPT}={kept} RANKTOP_KEEP_SINCE=@{since:.0f}"


def report(spool: Spool) -> None:
    """Before the ranks start, so whatever is there was kept from `--setup`."""
    base = os.environ[_BASE]
    folder = os.path.join(base, os.environ[_KEPT])
    for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
        spool.emit("setaside", path=os.path.join(base, name), kept=os.path.join(folder, name))
