"""Makes an attempt's spool and puts ranktop's code in it.

It runs from memory, before there is a package to import from.
"""

from __future__ import annotations

import os
import stat

# Not TMPDIR: it can differ between two logins, and is often on a network file system.
BASES = ("/tmp", "/var/tmp", "/dev/shm")
CHOSEN_BASE = "RANKTOP_SPOOL_DIR"
_MOST_LINKS = 8
_FOR_THE_START = 512 << 10


def unpack(name: str, version: str, files: dict[str, bytes]) -> str:
    """Returns the code's folder. Each version has its own, so an upgrade disturbs no job."""
    chosen = os.environ.get(CHOSEN_BASE)
    bases = (chosen,) if chosen else BASES
    roots = [os.path.join(base, f"ranktop-{os.getuid()}") for base in bases]
    usable = (root for root in roots if is_private(root) and not exposure(root))
    with_spool = [root for root in usable if _has_code(os.path.join(root, name))]
    problems = []
    for root in with_spool[:1] or roots:
        code = os.path.join(root, name, f"code-{version}")
        try:
            claim(root)
            if not os.path.isdir(code) or exposure(code):
                if not with_spool:
                    _require_room(root, files)
                _write_here_or_link(code, files, may_link=bool(with_spool))
            elif with_spool:
                _fill_up(code, files)
            return code
        except OSError as error:
            problems.append(f"{root}: {error.strerror or error}")
    raise SystemExit(
        f"no folder can hold the logs ({'; '.join(problems)}). "
        "Export RANKTOP_SPOOL_DIR in --setup to name one on the node's own disk."
    )


def is_private(folder: str) -> bool:
    try:
        info = os.lstat(folder)
    except OSError:
        return False
    return stat.S_ISDIR(info.st_mode) and info.st_uid == os.getuid() and not info.st_mode & 0o077


def claim(folder: str) -> None:
    """Raises OSError unless the folder is then private, and can't be swapped for another."""
    problem = exposure(folder)
    if not problem:
        make_private(folder)
        problem = exposure(folder) if is_private(folder) else "it is not private to this user"
    if problem:
        raise OSError(problem)


def make_private(folder: str) -> None:
    """Its missing parents too, which `makedirs` would leave to the umask."""
    if not os.path.lexists(folder):
        make_private(os.path.dirname(os.path.abspath(folder)))
        try:
            os.mkdir(folder, 0o700)
        except FileExistsError:  # Without `contextlib`, which is slow to load into each keeper.
            return


def exposure(path: str, is_filled: bool = False, links: int = 0) -> str | None:
    """How any user of the machine could have planted the path, or could redirect it.

    With `is_filled`, also what it holds. A folder that a group shares is trusted like the group.
    """
    me, folder, is_reachable = os.geteuid(), "/", True
    for name in filter(None, os.path.join(os.getcwd() if path[:1] != "/" else "", path).split("/")):
        try:
            parent = os.stat(folder)
            entry = os.path.join(folder, name)
            is_reachable = is_reachable and bool(parent.st_mode & 0o011)
            is_shared = is_reachable and parent.st_mode & stat.S_IWOTH
            # Who can write the home has no need of ranktop, and many containers leave it open.
            if is_shared and not parent.st_mode & stat.S_ISVTX and folder != os.getenv("HOME"):
                return f"any user can replace what is in {folder}, which lacks the sticky bit"
            info = os.lstat(entry)
            if is_shared and info.st_uid not in (0, me):
                return f"{entry} belongs to another user"
            if stat.S_ISLNK(info.st_mode) and links < _MOST_LINKS:
                problem = exposure(os.path.join(folder, os.readlink(entry)), links=links + 1)
                if problem:
                    return problem
                entry, is_reachable = os.path.realpath(entry), True
            folder = entry
        except OSError:  # The rest is yet to be made, or can't be used anyway.
            return None
    is_open = is_filled and is_reachable and os.path.isdir(folder)
    return f"any user can write {folder}" if is_open and os.stat(folder).st_mode & 0o002 else None


def _require_room(root: str, files: dict[str, bytes]) -> None:
    """For the code, its backup, and the plan and events that come with the start."""
    disk = os.statvfs(root)
    size = 2 * sum(len(content) + disk.f_frsize for content in files.values()) + _FOR_THE_START
    lacks_blocks = disk.f_blocks and disk.f_bavail * disk.f_frsize < size
    if lacks_blocks or (disk.f_files and disk.f_favail < 2 * len(files)):
        raise OSError("No space left on device")


def _has_code(spool: str) -> bool:
    names = os.listdir(spool) if os.path.isdir(spool) else ()
    return any(name.startswith("code") for name in names)


def _write_here_or_link(code: str, files: dict[str, bytes], may_link: bool) -> None:
    """A live spool must be reached although its disk is full. A short symlink takes no space."""
    if os.path.islink(code):  # A cleaner has taken its target.
        os.unlink(code)
    try:
        _write(code, files)
    except OSError:
        for base in BASES if may_link else ():
            root = os.path.join(base, f"ranktop-{os.getuid()}")
            elsewhere = os.path.join(root, f"code-{os.urandom(6).hex()}")
            try:
                claim(root)
                _write(elsewhere, files)
                os.symlink(elsewhere, code)
                return
            except OSError:
                _remove(elsewhere)
        raise


def _fill_up(code: str, files: dict[str, bytes]) -> None:
    """A cleaner may have taken only some of the files."""
    for name, content in files.items():
        if not os.path.exists(path := f"{code}/{name}"):
            make_private(os.path.dirname(path))
            with open(draft := f"{path}.{os.getpid()}.draft", "wb") as file:
                file.write(content)
            os.replace(draft, path)


def _remove(folder: str) -> None:
    import shutil

    shutil.rmtree(folder, ignore_errors=True)


def _write(code: str, files: dict[str, bytes]) -> None:
    staging = os.path.join(os.path.dirname(code), f"unpacking-{os.getpid()}")
    try:
        for folder in {os.path.dirname(path) for path in files}:
            os.makedirs(os.path.join(staging, folder), exist_ok=True)
        for path, content in files.items():
            file = os.open(f"{staging}/{path}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            try:
                while content:
                    content = content[os.write(file, content) :]
            finally:
                os.close(file)
        os.rename(staging, code)
    except OSError:
        _remove(staging)  # The job needs what space there is.
        raise
