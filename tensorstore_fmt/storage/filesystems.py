"""Any other file system that fsspec knows. A file is written aside and then moved into place."""

import errno
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import fsspec

from ..errors import MissingExtra
from .protocols import OutputStream
from .remote import OWN_NAMES, Fault, Found, RemoteStore, Retries
from .urls import Address


@dataclass(frozen=True)
class _Output:
    write: Callable[[bytes | memoryview], object]


class FsspecStore(RemoteStore):
    """The store for any protocol but S3's, and for chained URLs."""

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self._retry = Retries(_judge, address.scrub)
        self._is_web = address.scheme in ("http", "https")
        try:
            self._kind = fsspec.get_filesystem_class(address.scheme)
        except ImportError as error:
            raise MissingExtra(f"{address.scheme}:// needs another package: {error}.") from None
        except ValueError:
            raise ValueError(f"fsspec knows no protocol {address.scheme!r}.") from None
        url = address.before + address.private(address.path) + address.after
        self._files = self._retry(address.path, lambda: fsspec.core.url_to_fs(url)[0])

    def find(self, path: str, tail: int) -> Found:
        details = self._fresh("info", path)
        if details.get("type") == "directory":
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        if (size := details.get("size")) is None:
            raise OSError(errno.EIO, "The server does not tell its size. Download it first", path)
        data = bytearray(min(tail, size))
        if data:
            self.read(path, None, size - len(data), memoryview(data))
        return Found(size, None, bytes(data))

    def read(self, path: str, version: str | None, offset: int, out: memoryview) -> None:
        inner, end = self._inner(path), offset + len(out)
        data = self._retry(path, lambda: self._files.cat_file(inner, start=offset, end=end))
        if len(data) != len(out):
            problem = "It has changed since it was opened, or its server cannot send a part of it"
            raise OSError(errno.EIO, problem, path)
        out[:] = data

    @contextmanager
    def upload(
        self, path: str, exclusive: bool, replacing: str | None = None
    ) -> Iterator[OutputStream]:
        if self._is_web:
            raise OSError(errno.EROFS, "A web address can be read, but not written", path)
        self._refuse_existing(path, exclusive)
        directory, _, name = path.rpartition("/")
        aside = f"{directory}/.{name}.{os.urandom(8).hex()}.tsf-partial"

        def once(request: Callable[[], Any]) -> Any:
            # A stream cannot be taken up in the middle. Its library retries what it can.
            return self._retry(path, request, once=True)

        stream = self._retry(path, lambda: self._files.open(self._inner(aside), "wb"))
        try:
            yield _Output(lambda data: once(lambda: stream.write(bytes(data))))
            once(stream.close)
            self._refuse_existing(path, exclusive)
            once(lambda: self._move(aside, path))
        except BaseException:
            with suppress(OSError):
                once(stream.close)
            with suppress(OSError):
                once(lambda: self._files.rm_file(self._inner(aside)))
            raise

    def put(self, path: str, content: Callable[[], bytes]) -> None:
        with self.upload(path, exclusive=False) as output:
            output.write(content())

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
        if not self.is_directory(directory):
            self._fresh("makedirs", directory, exist_ok=True)

    def delete(self, path: str) -> None:
        self._fresh("rm_file", path)

    def move(self, path: str, target: str) -> None:
        self._retry(path, lambda: self._move(path, target))

    def clean(self, directory: str) -> None:
        names = self.names(directory)
        self._check_ownership()
        for name in names:
            if re.fullmatch(rf"\.(?:{OWN_NAMES})\.[0-9a-f]{{16}}\.tsf-partial", name):
                with suppress(FileNotFoundError):
                    self.delete(f"{directory}/{name}")

    def _move(self, path: str, target: str) -> None:
        """fsspec's general `mv` would take brackets and stars in a name for a pattern."""
        files, names = self._files, (self._inner(path), self._inner(target))
        files.invalidate_cache()
        if hasattr(files, "mv_file"):
            files.mv_file(*names)
        elif type(files).mv is not fsspec.AbstractFileSystem.mv:
            files.mv(*names)  # The file system's own rename.
        else:
            files.cp_file(*names)
            files.rm_file(names[0])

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


def _judge(error: Exception) -> Fault:
    # fsspec reports every failure of a web server as a missing file, with the truth as its cause.
    cause = error.__cause__ or error
    if type(status := getattr(cause, "status", None)) is int:
        return Fault.of_status(status, f"The server answered with status {status}")
    if type(cause).__module__.startswith("aiohttp"):
        return Fault(errno.EIO, f"{type(cause).__name__}: {cause}", passing=True)
    return Fault.of(cause if isinstance(cause, ConnectionError | TimeoutError) else error)
