"""Packs the node's code, to be sent over a connection."""

from __future__ import annotations

import marshal
import os
import sys
import threading
import zlib
from contextlib import suppress
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER, cache_from_source, find_spec, source_hash
from pathlib import Path

from ._node.system import pyspy

_ROLES = ("agent.agent", "agent.agent_host", "agent.keeper", "agent.pumping", "script.tee")
_ENTRY = """\
import gc, os, sys
gc.set_threshold(10000)
sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
from ranktop_node.{role} import main
main()
"""

# Given to `python -c` with: a marker, the spool's name and the job's folder.
# Any Python can parse it, so that an old one can say that it is old.
STUB = """\
import sys
del sys.path[0]
import os
marker, name, cwd = sys.argv[1:]
if sys.version_info < (3, 8):
    os.write(1, ("\\n%s old-python %d.%d\\n" % ((marker,) + sys.version_info[:2])).encode())
    sys.exit(1)
import gc, hashlib, marshal
gc.set_threshold(10000)
base, packed = os.environ.get("RANKTOP_SPOOL_DIR") or "/tmp", b""
try:
    kept = os.open("%s/ranktop-%d/kept-code" % (base, os.getuid()), os.O_NONBLOCK | os.O_NOFOLLOW)
    packed = os.read(kept, 1 << 24) if os.fstat(kept).st_uid == os.getuid() else b""
    os.close(kept)
except OSError:
    pass
magic = sys.modules["_frozen_importlib_external"].MAGIC_NUMBER.hex()
digest = hashlib.sha256(packed).hexdigest()
os.write(1, ("\\n%s ready %s %s\\n" % (marker, magic, digest)).encode())
import zlib
unzip, arrived = zlib.decompressobj(), b""
while not unzip.eof:
    arrived += unzip.decompress(os.read(0, 1 << 20) or sys.exit(1))
(version, files), scope = marshal.loads(arrived or packed), {}
compiled = files.get("ranktop_node/common/__pycache__/unpack.%s.pyc" % sys.implementation.cache_tag)
exec(marshal.loads(compiled[16:]) if compiled else files["ranktop_node/common/unpack.py"], scope)
sys.path.insert(0, scope["unpack"](name, version, files))
from ranktop_node.checks import kept
from ranktop_node.link import main
if arrived and sys.path[0].startswith(os.path.join(base, "")):
    kept.offered[kept.CODE] = arrived
del files, packed, arrived
main(cwd)
"""
_MARSHAL_VERSION = 4  # Every Python from 3.4 reads it.
_UNCHECKED = (0b01).to_bytes(4, "little")  # The folder is named after the hash of its sources.
_DIGEST = 32  # Bytes.
_packing = threading.Lock()


def prepare_bundle() -> None:
    """On another core, while the logins are made."""
    threading.Thread(target=bundle, args=(MAGIC_NUMBER.hex(),), daemon=True).start()


def bundle(magic: str, kept: str = "") -> bytes:
    """With bytecode if that is the number of our own. Empty if `kept` is the SHA-256 of it all."""
    with _packing:
        packed = _bundle(magic == MAGIC_NUMBER.hex() and not sys.flags.optimize)
    return zlib.compress(b"") if packed[:_DIGEST].hex() == kept else packed[_DIGEST:]


@cache
def _bundle(with_bytecode: bool) -> bytes:
    """Packing is a tenth of the supervisor's work in a launch, so it is cached like bytecode."""
    root = Path(__file__).with_name("_node")
    paths = {
        f"ranktop_node/{path.relative_to(root).as_posix()}": path for path in root.rglob("*.py")
    }
    pynvml = find_spec("pynvml")
    assert pynvml and pynvml.origin, "nvidia-ml-py is a dependency"
    paths["pynvml.py"] = Path(pynvml.origin)
    stats = (path.stat() for path in (*paths.values(), Path(__file__)))
    key = source_hash(repr([*paths, *((s.st_ctime_ns, s.st_size) for s in stats)]).encode())
    cached = Path(cache_from_source(__file__)).with_suffix(f".packed-{with_bytecode:d}")
    with suppress(OSError):
        stored = cached.read_bytes()
        if stored[: len(key) + 4] == key + _checksum(packed := stored[len(key) + 4 :]):
            return packed
    packed, draft = _pack(paths, with_bytecode), Path(f"{cached}.{os.getpid()}")
    with suppress(OSError):
        draft.write_bytes(key + _checksum(packed) + packed)
        draft.replace(cached)
    return packed


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


def _pack(paths: dict[str, Path], with_bytecode: bool) -> bytes:
    """After its digest. Without the bytecode, compiling would be half of a node's work."""
    import hashlib

    files = {name: path.read_bytes() for name, path in paths.items()}
    for role in _ROLES:
        files[f"ranktop_{role.partition('.')[2]}.py"] = _ENTRY.format(role=role).encode()
    version = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:12]
    for name, path in paths.items() if with_bytecode else ():
        code = SourceFileLoader(name, str(path)).get_code(name)  # From our own cache.
        compiled = MAGIC_NUMBER + _UNCHECKED + source_hash(files[name]) + marshal.dumps(code)
        if name == "pynvml.py":  # It is a quarter of all, and no other Python loads it.
            del files[name]
            files["pynvml.pyc"] = compiled
        else:
            cached = f"__pycache__/{path.stem}.{sys.implementation.cache_tag}.pyc"
            files[Path(name).parent.joinpath(cached).as_posix()] = compiled
    whole = marshal.dumps((version, files), _MARSHAL_VERSION)
    return hashlib.sha256(whole).digest() + zlib.compress(whole, 1)


@cache
def spy_for(platform: str) -> tuple[bytes, str | None]:
    """Our py-spy, packed for a node that has none and needs one; or why it can't have it."""
    import sysconfig

    advice = "`pip install py-spy` in the job's Python"
    if platform != pyspy.platform():
        return b"", f"the node has no py-spy, and ours is for {pyspy.platform()}: {advice}"
    beside = Path(sysconfig.get_path("scripts"), "py-spy")
    program = beside if beside.is_file() else pyspy.installed()
    if not program:
        return b"", f"neither the node nor this machine has py-spy: {advice}"
    return zlib.compress(Path(program).read_bytes(), 1), None
