"""In a later attempt: hears of what the job does to an object store, through a Python library."""

from __future__ import annotations

import sys
from functools import partial, wraps

from ..common.bounded import Call
from ..common.light import Any, Callable, suppress
from .objects import Objects
from .stores import Boto, Connector, Fsspec, Store, protocols

# Others wrap one of these, are local, or keep their own history.
_STORES = {"s3", "gs", "gcs", "abfs", "az", "oss", "oci"}
_READ, _WRITE, _REMOVE = "read", "write", "remove"
_PATH = (0, "path")
# What each method does, and the place and name of the path that it does it to.
_FSSPEC = {
    "cat_file": [(_READ, *_PATH)],
    "get_file": [(_READ, 0, "rpath")],
    "pipe_file": [(_WRITE, *_PATH)],
    "touch": [(_WRITE, *_PATH)],
    "merge": [(_WRITE, *_PATH)],
    "put_file": [(_WRITE, 1, "rpath")],
    "cp_file": [(_WRITE, 1, "path2")],
    "mv_file": [(_REMOVE, 0, "path1"), (_WRITE, 1, "path2")],
    "mv": [(_REMOVE, 0, "path1"), (_WRITE, 1, "path2")],
    "rm_file": [(_REMOVE, *_PATH)],
    "rm": [(_REMOVE, *_PATH)],
}
_S3_WRITES = ("PutObject", "CopyObject", "CreateMultipartUpload", "DeleteObject")
# With AWS's native runtime these go past the client. Each has the place of its bucket.
_S3_TRANSFERS = {"upload_file": 1, "upload_fileobj": 1, "download_file": 0, "download_fileobj": 0}
# s3torchconnector's: what each does, and the place and the prefix of its bucket and key.
_CONNECTOR = {
    "get_object": (_READ, 0, ""),
    "put_object": (_WRITE, 0, ""),
    "delete_object": (_WRITE, 0, ""),
    "copy_object": (_WRITE, 2, "dst_"),
}


class StoreCalls:
    def __init__(self, objects: Objects, guarding: Callable[..., None]) -> None:
        self._objects, self._guarding = objects, guarding
        self._watched: set[type] = set()

    def on_file_system(self, files: Any) -> None:
        """Before fsspec makes its blocking methods from its coroutines."""
        kind = type(files)
        if kind in self._watched or not _STORES.intersection(protocols(files)):
            return
        self._watched.add(kind)
        for name in ("open", "open_async"):
            self._wrap(kind, name, self._on_open)
        for name, effects in _FSSPEC.items():
            self._wrap(kind, "_" * files.async_impl + name, partial(self._on_method, name, effects))

    def on_botocore(self, module: Any) -> None:
        self._wrap(module.BaseClient, "_make_api_call", self._on_request)

    def on_boto3(self, module: Any) -> None:
        for name, place in _S3_TRANSFERS.items():
            self._wrap(module, name, partial(self._on_transfer, place))

    def on_connector(self, module: Any) -> None:
        for name, effect in _CONNECTOR.items():
            self._wrap(module.S3Client, name, partial(self._on_connector, *effect))

    def _wrap(self, owner: Any, name: str, plan: Callable[..., list[Any]]) -> None:
        """`plan` gives the work that must come before the call."""
        from inspect import iscoroutinefunction

        function = getattr(owner, name, None)
        if function is None or hasattr(function, "_is_guarded"):
            return

        def planned(loop: Any, arguments: Any, named: Any) -> list[Any]:
            with suppress(Exception):
                return plan(loop, arguments[0], arguments[1:], named)
            return []

        @wraps(function)
        def guarded(*arguments: Any, **named: Any) -> Any:
            for work in planned(None, arguments, named):
                self._guarding(work)
            return function(*arguments, **named)

        @wraps(function)
        async def guarded_coroutine(*arguments: Any, **named: Any) -> Any:
            asyncio = sys.modules["asyncio"]
            for work in planned(asyncio.get_running_loop(), arguments, named):
                with suppress(RuntimeError):  # No thread starts while Python exits.
                    call = Call(partial(self._guarding, work))  # Its requests need this loop.
                    while not call.wait():
                        await asyncio.sleep(0.002)
                    call.result()
            return await function(*arguments, **named)

        chosen: Any = guarded_coroutine if iscoroutinefunction(function) else guarded
        chosen._is_guarded = True
        setattr(owner, name, chosen)

    def _plan(self, effect: str, store: Store, path: Any, is_recursive: bool = False) -> list[Any]:
        objects = self._objects
        if not objects.is_of_interest(store, path):
            return []
        if effect == _READ:
            objects.on_read(store, path)
            return []
        if effect == _WRITE:
            return [partial(objects.before_write, store, path)]
        return [partial(objects.before_removal, store, path, is_recursive)]

    def _on_open(self, loop: Any, files: Any, arguments: Any, named: Any) -> list[Any]:
        mode = _argument(arguments, named, 1, "mode") or "rb"
        path, effect = _argument(arguments, named, *_PATH), _WRITE if "w" in mode else _READ
        return self._plan(effect, Fsspec(files, loop), path)

    def _on_method(
        self, name: str, effects: Any, loop: Any, files: Any, arguments: Any, named: Any
    ) -> list[Any]:
        place = {"rm": 1, "mv": 2}.get(name)
        is_recursive = bool(place and _argument(arguments, named, place, "recursive"))
        store = Fsspec(files, loop)
        return [
            work
            for effect, *path in effects
            for work in self._plan(effect, store, _argument(arguments, named, *path), is_recursive)
        ]

    def _on_request(self, _loop: Any, client: Any, arguments: Any, _named: Any) -> list[Any]:
        operation, request = arguments
        if operation == "DeleteObjects":
            keys = [f"{request['Bucket']}/{each['Key']}" for each in request["Delete"]["Objects"]]
            return self._plan(_REMOVE, Boto(client), keys)
        if operation not in (*_S3_WRITES, "GetObject"):
            return []
        effect = _WRITE if operation in _S3_WRITES else _READ
        return self._plan(effect, Boto(client), f"{request['Bucket']}/{request['Key']}")

    def _on_connector(
        self, effect: str, place: int, prefix: str, _: Any, client: Any, arguments: Any, named: Any
    ) -> list[Any]:
        bucket = _argument(arguments, named, place, f"{prefix}bucket")
        key = _argument(arguments, named, place + 1, f"{prefix}key")
        return self._plan(effect, Connector(client), f"{bucket}/{key}")

    def _on_transfer(
        self, place: int, _loop: Any, client: Any, arguments: Any, named: Any
    ) -> list[Any]:
        bucket = _argument(arguments, named, place, "Bucket")
        key = f"{bucket}/{_argument(arguments, named, place + 1, 'Key')}"
        return self._plan(_WRITE if place else _READ, Boto(client), key)


def _argument(arguments: Any, named: Any, place: int, name: str) -> Any:
    return arguments[place] if len(arguments) > place else named.get(name)
