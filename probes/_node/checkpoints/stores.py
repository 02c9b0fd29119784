"""The few requests that keeping an object takes, made through the job's own client."""

from __future__ import annotations

from functools import partial

from ..common.bounded import Call
from ..common.light import Any, Callable, NamedTuple

LIMIT = 30.0
SLOWEST_COPY = 10e6  # Bytes a second.
_LARGEST_SIMPLE_COPY = 5 << 30
_TIMES = ("LastModified", "mtime", "last_modified", "created")  # S3, GCS, Azure, memory.
_COPIED_ALIKE = ("ServerSideEncryption", "SSEKMSKeyId")


class Object(NamedTuple):
    key: str  # With its bucket.
    size: int
    written: float  # By the store's clock.


class Store:
    """Each request has a limit, and raises whatever the client does."""

    scheme = "s3"

    def url(self, key: str) -> str:
        return f"{self.scheme}://{key.lstrip('/')}"

    def key(self, path: Any) -> str:
        return str(path)

    def expand(self, paths: Any, is_recursive: bool) -> list[str]:
        return list(paths)

    def look(self, key: str) -> Object:
        raise NotImplementedError

    def read(self, key: str, start: int, size: int) -> bytes:
        raise NotImplementedError

    def copy(self, source: Object, target: str) -> None:
        raise NotImplementedError

    def make_empty(self, key: str) -> None:
        raise NotImplementedError

    def remove(self, key: str) -> None:
        raise NotImplementedError


def _within(work: Callable[[], Any], size: int = 0) -> Any:
    call = Call(work)
    if not call.wait(LIMIT + size / SLOWEST_COPY):
        raise TimeoutError("the store gave no answer")
    return call.result()


class Fsspec(Store):
    def __init__(self, files: Any, loop: Any = None) -> None:
        self._files, self._loop = files, loop
        self.scheme = protocols(files)[0]

    def _ask(self, name: str, *arguments: Any, size: int = 0, **named: Any) -> Any:
        if not self._files.async_impl:
            return _within(partial(getattr(self._files, name), *arguments, **named), size)
        from asyncio import _get_running_loop, run_coroutine_threadsafe

        work = getattr(self._files, f"_{name}")
        loop = self._loop or self._files.loop
        if loop is _get_running_loop():
            raise RuntimeError("this thread would wait for itself")
        return _within(run_coroutine_threadsafe(work(*arguments, **named), loop).result, size)

    def key(self, path: Any) -> str:
        return str(self._files._strip_protocol(path))

    def expand(self, paths: Any, is_recursive: bool) -> list[str]:
        return list(self._ask("expand_path", paths, recursive=is_recursive))

    def look(self, key: str) -> Object:
        info = self._ask("info", key)
        if info["type"] != "file":
            raise IsADirectoryError(key)
        return Object(key, info["size"], next(info[n] for n in _TIMES if n in info).timestamp())

    def read(self, key: str, start: int, size: int) -> bytes:
        return bytes(self._ask("cat_file", key, start=start, end=start + size))

    def copy(self, source: Object, target: str) -> None:
        self._ask("cp_file", source.key, target, size=source.size)

    def make_empty(self, key: str) -> None:
        self._ask("pipe_file", key, b"")

    def remove(self, key: str) -> None:
        self._ask("rm_file", key)


def protocols(files: Any) -> tuple[str, ...]:
    return (files.protocol,) if isinstance(files.protocol, str) else tuple(files.protocol)


class Boto(Store):
    def __init__(self, client: Any) -> None:
        self._client = client

    def _ask(self, name: str, key: str, size: int = 0, **named: Any) -> Any:
        return _within(partial(getattr(self._client, name), **_place(key), **named), size)

    def look(self, key: str) -> Object:
        head = self._ask("head_object", key)
        return Object(key, head["ContentLength"], head["LastModified"].timestamp())

    def read(self, key: str, start: int, size: int) -> bytes:
        answer = self._ask("get_object", key, Range=f"bytes={start}-{start + size - 1}")
        return bytes(_within(answer["Body"].read))

    def copy(self, source: Object, target: str) -> None:
        head, place = self._ask("head_object", source.key), _place(source.key)
        alike = {name: head[name] for name in _COPIED_ALIKE if name in head}
        if source.size > _LARGEST_SIMPLE_COPY:
            self._ask("copy", target, source.size, CopySource=place, ExtraArgs=alike)
        else:
            self._ask("copy_object", target, source.size, CopySource=place, **alike)

    def make_empty(self, key: str) -> None:
        self._ask("put_object", key)

    def remove(self, key: str) -> None:
        self._ask("delete_object", key)


class Connector(Store):
    """s3torchconnector's native client."""

    def __init__(self, client: Any) -> None:
        self._owner = client  # It makes a new one after each fork.

    def look(self, key: str) -> Object:
        head = _within(lambda: self._owner._client.head_object(*key.split("/", 1)))
        return Object(key, head.size, head.last_modified)

    def read(self, key: str, start: int, size: int) -> bytes:
        return bytes(_within(lambda: b"".join(self._parts(key, start, start + size))))

    def copy(self, source: Object, target: str) -> None:
        if source.size > _LARGEST_SIMPLE_COPY:  # It has no copy in parts.
            _within(lambda: self._write(target, self._parts(source.key)), source.size)
        else:
            places = (*source.key.split("/", 1), *target.split("/", 1))
            _within(lambda: self._owner._client.copy_object(*places), source.size)

    def make_empty(self, key: str) -> None:
        _within(lambda: self._write(key, ()))

    def remove(self, key: str) -> None:
        _within(lambda: self._owner._client.delete_object(*key.split("/", 1)))

    def _parts(self, key: str, *span: int) -> Any:
        return self._owner._client.get_object(*key.split("/", 1), *span)

    def _write(self, key: str, parts: Any) -> None:
        stream = self._owner._client.put_object(*key.split("/", 1))
        for part in parts:
            stream.write(part)
        stream.close()


def _place(key: str) -> dict[str, str]:
    bucket, _, name = key.partition("/")
    return {"Bucket": bucket, "Key": name}
