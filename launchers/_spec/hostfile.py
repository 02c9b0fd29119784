"""Hostfiles as Open MPI, MPICH, Slurm and DeepSpeed write them, and as people save them."""

from __future__ import annotations

import ipaddress
import re
from collections import Counter
from functools import lru_cache

from ...probes._text import encoding_of, one_line
from .._errors import UserError
from .hosts import MAX_HOSTS, Host, parse_hosts

MAX_SLOTS = 1024
_MAX_BYTES = 16 << 20
_MAX_MENTIONS = 16 * MAX_HOSTS  # Repeated ranges would otherwise take minutes to expand.
_ADVICE = "Write one host on each line, as in: gpu1 slots=8"

_BINARY = re.compile(r"[\x00-\x08\x0e-\x1f]")
_INVISIBLE = re.compile("[\u200b-\u200f\u2060\ufeff]")
_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,])+")
_COUNTED = re.compile(r"(.+)[:*]([0-9]+)")

_SLOTS = {"slots", "count", "cpu"}
_MOST_SLOTS = {form for name in _SLOTS for form in (f"max_{name}", f"{name}_max")}
_USER = {"user", "username", "user_name"}
_IGNORED = {"binding", "ifhn", "boards", "sockets", "sockets_per_board", "cores_per_socket"}
_HEADINGS = {"host", "hosts", "hostname", "hostnames", "nodes", "nodelist", "name", "ip", "slots"}


def read_text(path: str, errors: str = "strict", most_bytes: int = _MAX_BYTES) -> str:
    """A UTF-8 or UTF-16 file, with no byte-order mark and with plain newlines."""
    try:
        with open(path, "rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}. Check the path") from None
    if len(data) > most_bytes:
        raise UserError(f"{path} is over {most_bytes >> 20} MB. Check that it is the right file")
    try:
        # DOS tools end a file with Ctrl-Z.
        text = re.sub(r"\r\n?", "\n", data.decode(encoding_of(data), errors)).rstrip("\x1a")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save it as UTF-8") from None
    if _BINARY.search(text):
        raise UserError(f"{path} is not a text file. Check the path, or save it as UTF-8")
    return text


def read_hostfile(path: str) -> tuple[Host, ...]:
    # A comment in a legacy encoding does no harm, and in a name the replacement is refused.
    text = _INVISIBLE.sub("", read_text(path, errors="replace"))
    if text.startswith("#!/"):
        raise UserError(f"{path}, line 1: this is a script, not a hostfile. {_ADVICE}")
    tally = _Tally()
    if text.count("\n") > _MAX_MENTIONS:
        raise UserError(f"{path} has more than {_MAX_MENTIONS:,} lines. {_ADVICE}")
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if content := line.partition("#")[0].strip():
                tally.add_line(content)
        except UserError as error:
            raise UserError(f"{path}, line {number}: {one_line(str(error))}") from None
    if not (hosts := tally.hosts()):
        raise UserError(f"{path}, line 1: the file names no hosts. {_ADVICE}")
    return hosts


def parse_host_line(line: str) -> tuple[Host, ...]:
    """Hosts as launchers take them in an option: `a:4,b:4`, `a,a,b,b` or `gpu[1-2]`."""
    tally = _Tally()
    tally.add_line(line)
    if not (hosts := tally.hosts()):
        raise UserError("the host list is empty. Write it as: gpu1:8,gpu2:8")
    return hosts


class _Tally:
    """Adds up each host's slots, in the order of first mention."""

    def __init__(self) -> None:
        self._spellings: dict[str, str] = {}
        self._slots: Counter[str] = Counter()
        self._counted: set[str] = set()
        self._line_per_slot = False
        self._mentions = 0

    def add_line(self, line: str) -> None:
        listed, *words = re.sub(r" ?([=:,*]) ?", r"\1", " ".join(line.split())).split(" ")
        slots, most, user = _options(words, line)
        for item in _ITEM.finditer(listed):
            pattern, own = _split_count(item[0])
            if own and slots and own != slots:
                raise UserError(f"{_quoted(line)} gives two slot counts. Keep one")
            count = own or slots or most
            if count is None and pattern.lower() in _HEADINGS:
                raise UserError(f"{pattern!r} looks like a heading, not a host. {_ADVICE}")
            for name in _names(pattern, user):
                self._add(name, count)

    def _add(self, name: str, count: int | None) -> None:
        key = name.lower()
        if count:
            self._counted.add(key)
        elif key in self._spellings:
            self._line_per_slot = True
        self._spellings.setdefault(key, name)
        self._slots[key] += count or 1
        self._mentions += 1
        if self._slots[key] > MAX_SLOTS:
            raise UserError(f"{name} has more than {MAX_SLOTS:,} slots. Give it one for each GPU")
        if len(self._spellings) > MAX_HOSTS or self._mentions > _MAX_MENTIONS:
            raise UserError(f"this makes more than {MAX_HOSTS:,} hosts. List only the job's")

    def hosts(self) -> tuple[Host, ...]:
        return tuple(
            Host(name, self._slots[key] if self._line_per_slot or key in self._counted else None)
            for key, name in self._spellings.items()
        )


def _options(words: list[str], line: str) -> tuple[int | None, int | None, str | None]:
    """The slots, the most slots and the user that follow a host."""
    slots = most = user = None
    for word in words:
        key, _, value = word.partition("=")
        key = key.lower().replace("-", "_")
        if not value:
            raise UserError(f"{_quoted(line)} is not a host and its options. {_ADVICE}")
        if key in _SLOTS:
            if slots not in (None, _slot_count(value)):
                raise UserError(f"{_quoted(line)} gives two slot counts. Keep one")
            slots = _slot_count(value)
        elif key in _MOST_SLOTS:
            most = value
        elif key in _USER:
            user = value
        elif key == "port":
            raise UserError("a hostfile can't set a port. Give the host a Port in ~/.ssh/config")
        elif key not in _IGNORED:
            raise UserError(f"{_quoted(key)} is not a hostfile option. {_ADVICE}")
    # As in Open MPI, the limit is the count where there is no other.
    return slots, _slot_count(most) if most and not slots else None, user


def _slot_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_SLOTS:
        raise UserError(f"{_quoted(text)} is not a slot count. Give one from 1 to {MAX_SLOTS:,}")
    return int(text)


def _split_count(item: str) -> tuple[str, int | None]:
    match = _COUNTED.fullmatch(item)
    if not match or _address(item.rpartition("@")[2]):
        return item, None
    return match[1], _slot_count(match[2])


def _address(host: str) -> str | None:
    """The IP address that this is, if any, without the brackets that IPv6 may have."""
    if ":" in host:
        host = host.removeprefix("[").removesuffix("]")
    elif not host[:1].isdigit():
        return None
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return None
    number, percent, interface = host.partition("%")
    return number.lower() + percent + interface


@lru_cache(maxsize=1)  # A host may have a line for each of its slots.
def _names(pattern: str, default_user: str | None) -> list[str]:
    user, at, host = pattern.rpartition("@")
    if "-" in (pattern[:1], host[:1]):
        raise UserError(f"{_quoted(pattern)} begins with -, so it is not a host. {_ADVICE}")
    wrong = UserError(f"{_quoted(pattern)} is not a host name. {_ADVICE}")
    address = _address(host)
    if (at and not user) or (":" in host and not address):
        raise wrong
    user = user or default_user or ""
    login = f"{user}@" if user else ""
    try:
        # An address needs no expanding, but its user is checked all the same.
        found = parse_hosts(login + ("address" if address else host.lower()))
    except UserError as error:
        raise (error if "[" in host and len(host) < 100 else wrong) from None
    if address:
        return [login + address]
    # Bare numbers are a spreadsheet's column, though the resolver would take them.
    names = (host.name.rpartition("@")[2] for host in found)
    if not all(re.search(r"[^\W\d]", name) or _address(name) for name in names):
        raise wrong
    return [h.name for h in found]


def _quoted(text: str) -> str:
    return repr(one_line(text, 60))
