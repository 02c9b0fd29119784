"""The requests that keeping an object takes, as commands of the job's own client."""

from __future__ import annotations

import calendar
import json
import os
import re
import subprocess

from ...common.bounded import Call
from ...common.light import Iterator
from ..starts import EARLIER
from ..stores import LIMIT, SLOWEST_COPY, Object, Store
from .lines import Line

# The words to list, copy, read, write from the input, and remove. {} stands for a path.
_COMMANDS = {
    "aws": (
        "s3api list-objects-v2 --output json --bucket {} --prefix {}",
        "s3 cp --only-show-errors {} {}",
        "s3 cp {} -",
        "s3 cp - {}",
        "s3 rm {}",
    ),
    "s5cmd": ("--json ls {}*", "cp --raw {} {}", "cat {}", "pipe {}", "rm --raw {}"),
    "rclone": (
        "lsjson -R --files-only --use-server-modtime --no-mimetype {}",
        "copyto {} {}",
        "cat {}",
        "rcat {}",
        "deletefile {}",
    ),
    "mc": ("ls --json -r {}", "cp {} {}", "cat {}", "pipe {}", "rm {}"),
    "gsutil": ("ls -l {} {}/**", "cp {} {}", "cat {}", "cp - {}", "rm {}"),
}
_COMMANDS["gcloud"] = tuple(f"storage {each}" for each in _COMMANDS["gsutil"])  # type: ignore[assignment]
_LIST, _COPY, _READ, _WRITE, _REMOVE = range(5)
_LONGEST_LISTING = 300.0
_URL = re.compile(r"(s3|gs)://")
_RCLONE = re.compile(r""":?[\w.+@ -]+(,(?:"[^"]*"|'[^']*'|[^:])*)?:/*""")
_TIME = re.compile(r"(\d+)-(\d+)-(\d+)T(\d+):(\d+):(\d+)[.\d]*(?:([+-])(\d\d):?(\d\d))?")


def tool_of(program: str) -> str:
    return os.path.basename(program).replace("mcli", "mc")


def remote(program: str, line: Line, word: str) -> tuple[Client, str] | None:
    """The store that the word names, and the key in it."""
    tool = tool_of(program)
    pattern = {"rclone": _RCLONE, "mc": re.compile(r"[A-Za-z][\w-]*/")}.get(tool, _URL)
    if not (found := pattern.match(word)):
        return None
    client = Client(program, line, found[0])
    return (client, word[found.end() :]) if tool != "mc" or client.is_alias() else None


class Client(Store):
    def __init__(self, program: str, line: Line, head: str) -> None:
        self._program, self._tool, self._line, self._head = program, tool_of(program), line, head
        self._listed: dict[str, Object] = {}

    def url(self, key: str) -> str:
        """Without the secrets that rclone takes in a remote's name."""
        return re.sub(r",.*:", ":", self._head) + key

    def is_alias(self) -> bool:
        name = self._head[:-1]
        if f"MC_HOST_{name}" in os.environ:
            return True
        try:
            return bool(self._run(["alias", "list", name]))
        except OSError:
            return False

    def listing(self, prefix: str) -> list[Object]:
        """The object of that name, and those in the folder of that name. It may have others too."""
        found = list(dict.fromkeys(self._list(prefix)))
        self._listed.update((each.key, each) for each in found)
        return found

    def look(self, key: str) -> Object:
        if key not in self._listed and "/" in key:
            self.listing(key)
        if key not in self._listed:
            raise FileNotFoundError(key)
        return self._listed[key]

    def read(self, key: str, start: int, size: int) -> bytes:
        return self._run(self._words(_READ, self._head + key), most=start + size)[start:]

    def copy(self, source: Object, target: str) -> None:
        *verb, old, new = self._words(_COPY, self._head + source.key, self._head + target)
        self._run([*verb, *self._line.encryption, old, new], LIMIT + source.size / SLOWEST_COPY)

    def make_empty(self, key: str) -> None:
        self._run(self._words(_WRITE, self._head + key))

    def remove(self, key: str) -> None:
        self._run(self._words(_REMOVE, self._head + key))

    def _list(self, prefix: str) -> Iterator[Object]:
        bucket, _, inner = prefix.partition("/")
        place = self._head + prefix + "/" * (self._tool == "s5cmd" and not inner)
        words = self._words(_LIST, *((bucket, inner) if self._tool == "aws" else (place, place)))
        text = self._run(words, _LONGEST_LISTING, may_fail=True).decode()
        if self._tool == "aws":
            for row in json.loads(text or "{}").get("Contents", ()):
                yield Object(f"{bucket}/{row['Key']}", row["Size"], _time(row["LastModified"]))
        elif self._tool == "rclone":
            rows = json.loads(text) if text.rstrip().endswith("]") else []
            is_file = self._is_file(prefix, [row["Path"] for row in rows])
            for row in rows:
                key = prefix if is_file else f"{prefix}/{row['Path']}"
                yield Object(key, row["Size"], _time(row["ModTime"]))
        elif self._tool in ("s5cmd", "mc"):
            for row in (json.loads(each) for each in text.splitlines() if each.startswith("{")):
                if row.get("type") == "file":
                    when = _time(row.get("last_modified") or row["lastModified"])
                    yield Object(self._key_of(row, prefix), row.get("size", 0), when)
        else:
            for size, stamp, key in re.findall(r"(?m)^ *(\d+) +(\S+) +\w+://(.*)$", text):
                yield Object(key, int(size), _time(stamp))

    def _key_of(self, row: dict[str, str], prefix: str) -> str:
        if self._tool == "s5cmd":
            return row["key"][len(self._head) :]
        # mc gives names from the folder that it has listed, which its `url` ends in.
        is_folder = row["url"].endswith("/") or "/" not in prefix
        return f"{prefix if is_folder else os.path.dirname(prefix)}/{row['key']}"

    def _is_file(self, prefix: str, names: list[str]) -> bool:
        """rclone lists a file as it would a folder with one file of the same name."""
        if names != [os.path.basename(prefix)]:
            return False
        return not json.loads(self._run(["lsjson", "--stat", self._head + prefix]))["IsDir"]

    def _words(self, command: int, *paths: str) -> list[str]:
        left = list(paths)
        words = _COMMANDS[self._tool][command].split()
        return [word.replace("{}", left.pop(0)) if "{}" in word else word for word in words]

    def _run(
        self, words: list[str], limit: float = LIMIT, most: int = -1, may_fail: bool = False
    ) -> bytes:
        """Its messages may repeat a secret from its options, so none is passed on."""
        with subprocess.Popen(
            [self._program, *self._line.login, *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if name != EARLIER},
        ) as process:
            assert process.stdout
            descriptor = os.dup(process.stdout.fileno())
            call = Call(lambda: _read(descriptor, most))
            has_answered = call.wait(limit)
            if not has_answered or most >= 0:
                process.kill()
            if not has_answered:
                raise TimeoutError("the store gave no answer")
            if process.wait(LIMIT) and most < 0 and not may_fail:
                raise OSError(f"{self._tool} ended with status {process.returncode}")
            return call.result()


def _read(descriptor: int, most: int) -> bytes:
    with open(descriptor, "rb") as file:
        return file.read(most)


def _time(text: str) -> float:
    found = _TIME.match(text)
    if not found:
        raise ValueError(text)
    *fields, sign, hours, minutes = found.groups()
    ahead = int(f"{sign}1") * (int(hours) * 3600 + int(minutes) * 60) if sign else 0
    return calendar.timegm((*map(int, fields), 0, 0, 0)) - ahead
