"""What all remote stores share: reading by ranges, and one writer without locks."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple

from ..errors import UnsupportedValue
from ..runtime.memory import Scratch
from . import locks
from .protocols import OutputStream, Reader, WriteOptions
from .urls import Address, remember

# An upload does not show whether its writer lives, so only those with a directory's own names
# count as left over: a user may be saving some other file there.
OWN_NAMES = r"[0-9]{8,}-step-[^/]+\.tsf|[0-9a-f]+-rank-[0-9]+\.tsf|\.lock|\.claim-[0-9]+"
# The footer and most manifests come with the first request.
_TAIL_BYTES = 64 << 10
_HEAD_BYTES = 512


class Found(NamedTuple):
    size: int
    version: str | None
    """What tells this content from a later one under the same name, if the store says."""
    tail: bytes


def replaced(path: str) -> OSError:
    return OSError(errno.ESTALE, "It was replaced while it was being read. Open it again", path)


class RemoteStore(ABC):
    """A `Store` whose paths are URLs without credentials. A subclass speaks one protocol."""

    writes_can_be_late = True
    requests = 8
    threads = 8
    """How many ranges are read at once."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._ownership: Ownership | None = None

    @abstractmethod
    def find(self, path: str, tail: int) -> Found:
        """An object's size and its last bytes, never from a cache."""

    @abstractmethod
    def read(self, path: str, version: str | None, offset: int, out: memoryview) -> None:
        """Fill `out` from this version of the object, or raise `replaced`."""

    @abstractmethod
    def upload(
        self, path: str, exclusive: bool, replacing: str | None = None, size: int = 0
    ) -> AbstractContextManager[OutputStream]:
        """`create`, whoever owns the directory. With `replacing`, only over that version."""

    @abstractmethod
    def put(self, path: str, content: Callable[[], bytes]) -> None:
        """Write a small object, whose content is asked for anew at each attempt."""

    @abstractmethod
    def delete(self, path: str) -> None: ...

    @abstractmethod
    def move(self, path: str, target: str) -> None: ...

    @abstractmethod
    def is_directory(self, path: str) -> bool: ...

    def open_reader(self, path: str) -> Reader:
        try:
            reader = RemoteReader(self, path, self._address.public(path))
        except FileNotFoundError:
            if self.is_directory(path):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path) from None
            raise
        remember(self._address)
        return reader

    @contextmanager
    def create(self, path: str, options: WriteOptions) -> Iterator[OutputStream]:
        exclusive, replacing = options.exclusive, None
        if self._ownership is not None and not exclusive:
            # If this write is late, it must not replace what a later owner has written.
            try:
                replacing = self.find(path, 1).version
            except FileNotFoundError:
                exclusive = True
        try:
            with self.upload(path, exclusive, replacing, options.size) as output:
                yield output
                self._check_ownership()
        except (FileExistsError, FileNotFoundError):
            self._check_ownership()  # A new owner takes names, and drops unfinished uploads.
            raise
        # A takeover between the check and the commit must not pass in silence either.
        self._check_ownership()

    def touch(self, path: str) -> None:
        self.put(path, bytes)
        self._check_ownership()

    def join(self, directory: str, name: str) -> str:
        return f"{directory}{name}" if directory.endswith("/") else f"{directory}/{name}"

    def absolute(self, path: str) -> str:
        return path

    def public(self, path: str) -> str:
        remember(self._address)
        return self._address.public(path)

    def beside(self, path: str, location: str) -> str:
        return f"{path.rpartition('/')[0]}/{location}"

    def remove(self, path: str, *, as_owner: bool = True) -> None:
        # Data files go by the thousand, and always just after `sync`, which has checked.
        if as_owner and self._ownership and path.rpartition("/")[0] == self._ownership.directory:
            self._check_ownership()
        with suppress(FileNotFoundError):
            self.delete(path)

    def rename(self, path: str, target: str) -> None:
        self._check_ownership()
        self.move(path, target)

    def sync(self, directory: str) -> None:
        """What a server has acknowledged is as durable as it will get."""
        self._check_ownership()

    def lock(self, directory: str) -> Callable[[], None]:
        if "cache" in self._address.before:
            raise ValueError(
                f"{self.public(directory)} goes through a cache, which would hide another writer. "
                f"Write to {directory} itself."
            )
        self._ownership = Ownership(self, directory)
        return self._release

    def _release(self) -> None:
        ownership, self._ownership = self._ownership, None
        if ownership is not None:
            ownership.release()

    def _check_ownership(self) -> None:
        if self._ownership is not None:
            self._ownership.check()


class RemoteReader:
    """Reads a remote file by ranges."""

    window = 4 << 20

    def __init__(self, store: RemoteStore, path: str, name: str) -> None:
        self._store, self._path = store, path
        self.name, self.requests, self.threads = name, store.requests, store.threads
        self.size, self._version, self._tail = store.find(path, _TAIL_BYTES)
        self._head = b""

    def read(self, offset: int, length: int) -> bytes:
        if offset + length <= _HEAD_BYTES:
            self._head = self._head or self._fetch(0, min(_HEAD_BYTES, self.size))
            return self._head[offset : offset + length]
        return self._fetch(offset, length)

    @contextmanager
    def view(self, offset: int, length: int, scratch: Scratch) -> Iterator[memoryview]:
        out = scratch.get("window", length)
        self.read_into(offset, out)
        yield out

    def map(self) -> memoryview:
        raise UnsupportedValue(f"{self.name} is not a local file. Load it without mmap=True.")

    def close(self) -> None:
        """Nothing is held open between requests."""

    def _fetch(self, offset: int, length: int) -> bytes:
        out = bytearray(length)
        self.read_into(offset, memoryview(out))
        return bytes(out)

    def read_into(self, offset: int, out: memoryview) -> None:
        tail_start = self.size - len(self._tail)
        remote = min(len(out), max(0, tail_start - offset))
        if remote:
            self._store.read(self._path, self._version, offset, out[:remote])
        if remote < len(out):
            start = offset + remote - tail_start
            out[remote:] = self._tail[start : start + len(out) - remote]


class Ownership(locks.Owner):
    """The right to write to a remote directory. The newest writer takes it from any other.

    An owner on the same machine can be seen to live, and is respected as a local lock's would be.
    """

    def __init__(self, store: RemoteStore, directory: str) -> None:
        super().__init__(directory)
        self._store, self._path = store, f"{directory}/{locks.LOCK_NAME}"
        token, owner, _ = self._owner()
        if token and _lives_here(token):
            raise locks.in_use(directory, owner)
        os.mkdir(_liveness_lock(self._token))
        self._unlock = locks.LocalOwner(_liveness_lock(self._token))
        try:
            store.put(self._path, self._new_record)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        """`.lock` stays, and blocks no one. So this needs no server."""
        if os.getpid() == self._process:
            self._unlock()
            shutil.rmtree(_liveness_lock(self._token), ignore_errors=True)

    def _read(self) -> bytes:
        return self._store.find(self._path, locks.RECORD_BYTES).tail


def _liveness_lock(token: str) -> str:
    """A local directory that the token's owner keeps locked."""
    return os.path.join(tempfile.gettempdir(), f"tsf-writer-{token}")


def _lives_here(token: str) -> bool:
    try:
        with open(os.path.join(_liveness_lock(token), locks.LOCK_NAME), "rb") as file:
            if locks.try_lock(file.fileno()) is False:
                return True
    except OSError:
        return False
    shutil.rmtree(_liveness_lock(token), ignore_errors=True)
    return False
