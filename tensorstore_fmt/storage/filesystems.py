"""Any other file system that fsspec knows. A file is written aside and then moved into place."""

import errno
import os
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import fsspec
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.implementations.cached import CachingFileSystem

from ..errors import MissingExtra, warn
from .protocols import OutputStream, Reader
from .remote import OWN_NAMES, Found, RemoteStore, replaced
from .retries import Fault, Retries, repeat_if_lost
from .urls import Address

# The entries of `info` that change with a file's content. Others change when it is only read.
_TAGS = ("generation", "ETag", "etag", "blob_id", "sha", "modificationTime")
_TIMES = ("mtime", "Last-Modified", "modify", "created")
_SAMPLE_BYTES = 4096
# pyarrow replaces a file there by deleting it first.
_ARROW_HDFS = ("hdfs", "arrow_hdfs")
_REPLACED = ".tsf-replaced"
"""How the name ends of a file that has made way for a new one, until that is in its place."""

_has_answered: defaultdict[str, threading.Event] = defaultdict(threading.Event)


@dataclass(frozen=True)
class _Output:
    write: Callable[[bytes | memoryview], object]


class FsspecStore(RemoteStore):
    """The store for any protocol but S3's, and for chained URLs."""

    threads = 16  # Each also waits for a check of the version.

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        server = "/".join(address.path.split("/")[:3])
        self._retry = Retries(Fault.of, address.scrub, _has_answered[server])
        self._is_web = address.scheme in ("http", "https")
        try:
            self._kind = fsspec.get_filesystem_class(address.scheme)
        except ImportError as error:
            raise MissingExtra(f"{address.scheme}:// needs another package: {error}.") from None
        except ValueError:
            raise ValueError(f"fsspec knows no protocol {address.scheme!r}.") from None
        url = address.before + address.private(address.path) + address.after
        connect = Retries(Fault.of, address.scrub)  # Its success need not be a server's answer.
        self._files = connect(address.path, lambda: fsspec.core.url_to_fs(url)[0])
        if address.login and address.login in self._inner(address.path) and not self._is_web:
            raise ValueError(
                f"{address.path} is given with a login, which this protocol would take for a part "
                "of the name. Give the credentials in the environment or in fsspec's configuration."
            )
        self._archive = None
        if address.after and isinstance(self._files, AbstractArchiveFileSystem):
            self._archive = connect(address.path, lambda: fsspec.core.url_to_fs(address.after[2:]))

    def open_reader(self, path: str) -> Reader:
        try:
            return super().open_reader(path)
        except FileNotFoundError:
            with suppress(OSError):
                if not self._is_web and self._size(old := path + _REPLACED) is not None:
                    reader = super().open_reader(old)
                    warn(f"A save of {path} has not finished, so its old content, {old}, is read.")
                    return reader
            raise

    def find(self, path: str, tail: int) -> Found:
        for _ in range(2):  # Whoever opens a file, or looks at a lock, wants the newest.
            try:
                return self._find(path, tail)
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
        return self._find(path, tail)

    def _find(self, path: str, tail: int) -> Found:
        details = self._fresh("info", path)
        if details.get("type") == "directory":
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        if (size := details.get("size")) is None:
            raise OSError(errno.EIO, "The server does not tell its size. Download it first", path)
        version = self._version(path, None if self._archive else details)
        data = bytearray(min(tail, size))
        if data:
            self.read(path, version, size - len(data), memoryview(data))
        return Found(size, version, bytes(data))

    def read(self, path: str, version: str | None, offset: int, out: memoryview) -> None:
        inner, end = self._inner(path), offset + len(out)
        data = self._retry(path, lambda: self._files.cat_file(inner, start=offset, end=end))
        # fsspec has no conditional reads. But a version that is still there has given these bytes.
        if self._version(path) != version:
            raise replaced(path)
        if len(data) != len(out):
            raise OSError(errno.EIO, "Its server cannot send a part of it. Download it first", path)
        out[:] = data

    def _version(self, path: str, details: Any = None) -> str:
        """What tells the file, or the archive that holds it, from one that has replaced it."""
        files, inner = self._archive or (self._files, self._inner(path))

        def request() -> str:
            files.invalidate_cache()
            found = details or files.info(inner)
            # Azure quotes a tag in a file's properties, and not in a listing.
            if tag := next(filter(None, map(found.get, _TAGS)), None):
                return str(tag).strip('"')
            # A time may count whole seconds, or be missing.
            size, time = found.get("size"), next(filter(None, map(found.get, _TIMES)), None)
            end = size and files.cat_file(inner, start=max(0, size - _SAMPLE_BYTES), end=size)
            return repr((size, time, end))

        return self._retry(path, request)

    @contextmanager
    def upload(
        self, path: str, exclusive: bool, replacing: str | None = None, size: int = 0
    ) -> Iterator[OutputStream]:
        self._require_writable(path)
        self._refuse_existing(path, exclusive)
        directory, _, name = path.rpartition("/")
        aside = f"{directory}/.{name}.{os.urandom(8).hex()}.tsf-partial"

        def once(request: Callable[[], Any]) -> Any:
            # A stream cannot be taken up in the middle. Its library retries what it can.
            return self._retry(path, request, once=True)

        stream = self._retry(path, lambda: self._files.open(self._inner(aside), "wb"))
        is_moving = False
        try:
            yield _Output(lambda data: once(lambda: stream.write(bytes(data))))
            once(stream.close)
            self._refuse_existing(path, exclusive)
            is_moving = True
            self.move(aside, path, replaces=not exclusive)
        except BaseException as error:
            if is_moving and not isinstance(error, FileExistsError | FileNotFoundError):
                # It may be the only whole file now, or the source of a copy that goes on.
                error.add_note(f"Unless it has reached its place, the new file is {aside}.")
                raise
            with suppress(OSError):
                once(stream.close)
            with suppress(OSError):
                once(lambda: self._files.rm_file(self._inner(aside)))
            raise

    def put(self, path: str, content: Callable[[], bytes]) -> None:
        def write() -> None:
            with self.upload(path, exclusive=False) as output:
                output.write(content())

        repeat_if_lost(write)

    def is_directory(self, path: str) -> bool:
        try:
            return not self._is_web and self._fresh("info", path)["type"] == "directory"
        except FileNotFoundError:
            return False

    def names(self, directory: str) -> list[str]:
        try:
            # To list a web address, fsspec would download it and look for links.
            found = [] if self._is_web else self._fresh("ls", directory, detail=False)
        except FileNotFoundError:
            return []
        itself = self._inner(directory).strip("/")
        return [name.rstrip("/").rpartition("/")[2] for name in found if name.strip("/") != itself]

    def make_directory(self, directory: str) -> None:
        self._require_writable(directory)
        if not self.is_directory(directory):
            self._fresh("makedirs", directory, exist_ok=True)

    def delete(self, path: str) -> None:
        self._fresh("rm_file", path)

    def move(self, path: str, target: str, *, replaces: bool = True) -> None:
        try:
            if self._address.scheme in _ARROW_HDFS and self._size(target) is not None:
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target)
            self._rename(path, target, replaces)
        except FileExistsError:
            if not replaces:
                raise
            self._replace_in_two_steps(path, target)
        with suppress(OSError):  # It may be that of an earlier save, which was killed.
            if replaces and self._size(target + _REPLACED) is not None:
                self.delete(target + _REPLACED)

    def _replace_in_two_steps(self, path: str, target: str) -> None:
        """Where no rename replaces a file. At each moment, `open_reader` finds one of the two."""
        old = target + _REPLACED
        try:
            self._rename(target, old)
        except FileExistsError:  # A save was killed just before it would have deleted that.
            self.delete(old)
            self._rename(target, old)
        try:
            self._rename(path, target)
        except BaseException:
            self._rename(old, target)
            raise

    def clean(self, directory: str) -> None:
        names = self.names(directory)
        self._check_ownership()
        for name in names:
            if re.fullmatch(rf"\.(?:{OWN_NAMES})\.[0-9a-f]{{16}}\.tsf-partial", name):
                with suppress(FileNotFoundError):
                    self.delete(f"{directory}/{name}")

    def _rename(self, path: str, target: str, replaces: bool = False) -> None:
        """Return only when the file is whole under its new name, whatever the library has said."""
        size, files = self._fresh("info", path)["size"], self._files
        files = files.fs if isinstance(files, CachingFileSystem) else files
        source, destination = self._inner(path), self._inner(target)
        if replaces and "webhdfs" in files.protocol:  # Its `mv` cannot ask for this.
            options = {"destination": destination, "renameoptions": "OVERWRITE"}
            rename = partial(files._call, "RENAME", "put", source, **options)
        elif hasattr(files, "mv_file"):
            rename = partial(files.mv_file, source, destination)
        elif type(files).mv is not fsspec.AbstractFileSystem.mv:
            rename = partial(files.mv, source, destination)
        else:  # fsspec's general `mv` would take brackets and stars in a name for a pattern.
            return self._copy_and_delete(path, target, size)
        failure = None
        try:
            self._retry(target, rename)
        except OSError as error:
            failure = error  # It may only have met the work of an attempt whose answer was lost.
        is_left, there = self._size(path) is not None, self._size(target)
        if is_left and there is not None:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target)
        if there is None or (failure and there != size):
            raise failure or OSError(errno.EIO, "The server has not renamed it", target)

    def _copy_and_delete(self, path: str, target: str, size: int) -> None:
        def require_copied() -> None:
            # adlfs only starts a copy. Until it ends, the target is empty and needs its source.
            self._files.invalidate_cache()
            if self._files.info(self._inner(target))["size"] != size:
                raise TimeoutError("The server has not finished copying it")

        self._fresh("cp_file", path, self._inner(target))
        self._retry(target, require_copied)
        with suppress(FileNotFoundError):
            self.delete(path)

    def _size(self, path: str) -> int | None:
        """None if there is no such file."""
        try:
            return int(self._fresh("info", path)["size"])
        except FileNotFoundError:
            return None

    def _require_writable(self, path: str) -> None:
        if self._is_web:
            raise OSError(errno.EROFS, "A web address can be read, but not written", path)
        if self._address.query:
            raise ValueError(
                f"{path} is given with a query, which would become a part of the name. Give any "
                "credentials in the environment or in fsspec's configuration."
            )

    def _inner(self, path: str) -> str:
        return str(self._kind._strip_protocol(self._address.private(path)))

    def _fresh(self, method: str, path: str, *arguments: Any, **options: Any) -> Any:
        def request() -> Any:
            self._files.invalidate_cache()
            return getattr(self._files, method)(self._inner(path), *arguments, **options)

        return self._retry(path, request)

    def _refuse_existing(self, path: str, exclusive: bool) -> None:
        with suppress(FileNotFoundError):
            if self._fresh("info", path)["type"] == "directory":
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
            if exclusive:
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
