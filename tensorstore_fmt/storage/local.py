"""The machine's own file systems. A commit is: write aside, fsync, rename, fsync the directory."""

import ctypes
import errno
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from ..runtime import memory
from ..runtime.threads import BackgroundThread
from . import locks
from .locks import BINARY, try_lock
from .protocols import OutputStream, Reader, WriteOptions
from .readers import LocalReader

_PARTIAL = re.compile(r"\.(.*)\.[0-9a-f]{16}\.tsf-partial", re.DOTALL)


class LocalStore:
    """The `Store` for paths."""

    def open_reader(self, path: str) -> Reader:
        return LocalReader(path)

    @contextmanager
    def create(self, path: str, options: WriteOptions) -> Iterator[OutputStream]:
        if options.exclusive:
            _refuse_existing(path)
        if _is_stream(path):
            with open(path, "wb", buffering=0) as stream:
                yield Appender(stream.fileno(), WriteOptions(durable=False))
            return
        target = os.path.realpath(path)
        directory, name = os.path.split(target)
        if not os.path.isdir(directory):
            raise FileNotFoundError(
                errno.ENOENT, f"There is no directory to write {name} in", directory
            )
        _remove_leftovers(directory, name, sole_writer=False)
        descriptor, partial = _open_partial(directory, name)
        try:
            with open(descriptor, "wb", buffering=0) as handle:
                appender = Appender(descriptor, options)
                try:
                    yield appender
                    appender.finish()
                finally:
                    appender.abandon()
                if options.durable:
                    _sync_file(descriptor)
                if options.exclusive:
                    _refuse_existing(path)
                if sys.platform == "win32":
                    handle.close()  # Elsewhere its lock protects it until it has its final name.
                os.replace(partial, target)
        except BaseException as error:
            with suppress(OSError):
                os.unlink(partial)
            if isinstance(error, OSError) and error.errno and error.filename is None:
                error.filename = path
            raise
        if options.durable:
            sync_directory(directory)

    def join(self, directory: str, name: str) -> str:
        return os.path.join(directory, *name.split("/"))

    def absolute(self, path: str) -> str:
        return os.path.realpath(path)

    def public(self, path: str) -> Path:
        return Path(path)

    def beside(self, path: str, location: str) -> str:
        near = self.join(os.path.dirname(path), location)
        # A link such as latest.tsf has its data beside its target. A cache made of links, as
        # Hugging Face's is, has it beside the link.
        if os.path.islink(path) and not os.path.exists(near):
            return self.join(os.path.dirname(os.path.realpath(path)), location)
        return near

    def is_directory(self, path: str) -> bool:
        return os.path.isdir(path)

    def names(self, directory: str) -> list[str]:
        try:
            return os.listdir(directory)
        except FileNotFoundError:
            return []

    def make_directory(self, directory: str) -> None:
        parent = os.path.dirname(os.path.abspath(directory))
        if not os.path.isdir(directory):
            self.make_directory(parent)
            os.makedirs(directory, exist_ok=True)
        sync_directory(parent)  # Whoever made it may have died before this.

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(path)

    def rename(self, path: str, target: str) -> None:
        os.replace(path, target)

    def sync(self, directory: str) -> None:
        sync_directory(directory)

    def lock(self, directory: str) -> Callable[[], None]:
        return locks.hold_directory(directory)

    def clean(self, directory: str) -> None:
        _remove_leftovers(directory, None, sole_writer=True)
        if os.path.isdir(directory):
            sync_directory(directory)  # A writer may have died just after a rename.


def _refuse_existing(path: str) -> None:
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)


def _is_stream(path: str) -> bool:
    """Whether it is a pipe or a device, which must be written to and never replaced."""
    try:
        return not stat.S_ISREG(os.stat(path).st_mode)
    except FileNotFoundError:
        return False


def _stem(name: str) -> str:
    return name[:50]  # Even at four bytes a character, the partial file's name fits in 255.


def _open_partial(directory: str, name: str) -> tuple[int, str]:
    while True:
        partial = os.path.join(directory, f".{_stem(name)}.{os.urandom(8).hex()}.tsf-partial")
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL | BINARY, 0o666)
        try:
            # Before it is locked, another save can take it for a leftover.
            if try_lock(descriptor) is not False and os.path.exists(partial):
                return descriptor, partial
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)


def _remove_leftovers(directory: str, name: str | None, sole_writer: bool) -> None:
    """Remove the partial files of dead writers: those for one target, or all of them."""
    with suppress(OSError):
        for entry in os.listdir(directory):
            found = _PARTIAL.fullmatch(entry)
            if found and (name is None or found[1] == _stem(name)):
                _remove_if_abandoned(os.path.join(directory, entry), sole_writer)


def _remove_if_abandoned(partial: str, sole_writer: bool) -> None:
    with suppress(OSError), open(partial, "r+b", buffering=0) as handle:
        locked = try_lock(handle.fileno())
        if locked or (locked is None and sole_writer):
            if sys.platform == "win32":
                handle.close()
            os.unlink(partial)


def _sync_file(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":
        import fcntl

        # There, fsync stops at the drive's cache. Network volumes lack the stronger call.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def sync_directory(directory: str) -> None:
    if sys.platform == "win32":
        return
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            _sync_file(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # These say that the mount has no such operation, not that it failed.
        if error.errno not in (
            errno.EINVAL,
            errno.ENOSYS,
            errno.EOPNOTSUPP,
            errno.EACCES,
            errno.EROFS,
        ):
            raise


_WRITE_BACK_BYTES = 4 << 20
_SYNC_BYTES = 16 << 20
_BLOCK_BYTES = 8 << 20
_LARGE = 16 << 20
_START_WRITING = 2


class Appender:
    """The `OutputStream` of a local file.

    A large file's bytes are gathered into blocks, which a thread writes by direct I/O. That takes a
    fraction of the processor time that filling the page cache does.
    """

    def __init__(self, descriptor: int, options: WriteOptions) -> None:
        self._descriptor = descriptor
        self._written = self._started = self._synced = self._filled = 0
        self._writing: BackgroundThread | None = None
        self._syncing: BackgroundThread | None = None
        self._direct = False
        self._blocks: list[memoryview] = []
        self._syncs_early = options.durable and sys.platform == "linux"
        # A network mount has no device number, and needs the cache to keep many requests in flight.
        on_a_disk = self._syncs_early and os.major(os.fstat(descriptor).st_dev)
        if on_a_disk and options.size >= _LARGE and self._set_direct(True):
            self._blocks = [memory.allocate(_BLOCK_BYTES) for _ in range(2)]
            # Direct writes keep the disk busy already, unless it has to wait for them.
            self._syncs_early = options.slow

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data).cast("B") if len(data) else memoryview(b"")
        if not self._blocks:
            self._append(rest)
            return
        while rest:
            count = min(len(rest), _BLOCK_BYTES - self._filled)
            memory.copy(self._blocks[0][self._filled : self._filled + count], rest[:count])
            rest, self._filled = rest[count:], (self._filled + count) % _BLOCK_BYTES
            if not self._filled:
                _finish(self._writing)
                self._writing = BackgroundThread(partial(self._append, self._blocks[0]))
                self._blocks.reverse()

    def finish(self) -> None:
        """Write what is left, and raise any error of the threads. The caller's fsync follows."""
        _finish(self._writing)
        if self._blocks:
            self._set_direct(False)
            self._append(self._blocks[0][: self._filled])
        # The kernel reports a failed write-back once, so the final fsync would not repeat it.
        _finish(self._syncing)

    def abandon(self) -> None:
        """Wait for the threads whatever happens: the descriptor's number is about to be reused."""
        while True:
            with suppress(KeyboardInterrupt):
                # In this order, because a write can start a sync.
                if self._writing is not None:
                    self._writing.wait()
                if self._syncing is not None:
                    self._syncing.wait()
                return

    def _append(self, rest: memoryview) -> None:
        while rest:
            try:
                count = os.write(self._descriptor, rest)
            except OSError as error:
                # Some mounts take the flag but not the write, and a short one ends the alignment.
                if error.errno == errno.EINVAL and self._direct and self._set_direct(False):
                    continue
                raise
            if not count:
                raise OSError(errno.EIO, "The file system accepts no more bytes")
            self._written += count
            rest = rest[count:]
        if self._syncs_early:
            if not self._direct:
                self._start_write_back()
            self._start_sync()

    def _start_write_back(self) -> None:
        # Left alone, the disk would idle until fsync. This is only a hint: a sync reports errors.
        # It stops short of the pages still being filled, which would be written twice.
        types = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
        filled = self._written - self._written % _WRITE_BACK_BYTES
        if filled > self._started and (start := memory.linux_call("sync_file_range", *types)):
            start(self._descriptor, self._started, filled - self._started, _START_WRITING)
            self._started = filled

    def _start_sync(self) -> None:
        # A drive, or a virtual disk's host, has a cache of its own that only a sync empties.
        if self._written - self._synced >= _SYNC_BYTES and (
            not self._syncing or self._syncing.done
        ):
            _finish(self._syncing)
            self._synced = self._written
            self._syncing = BackgroundThread(partial(os.fdatasync, self._descriptor))

    def _set_direct(self, direct: bool) -> bool:
        import fcntl

        try:
            flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL) & ~os.O_DIRECT
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags | (os.O_DIRECT if direct else 0))
        except OSError:
            return False
        self._direct = direct
        return True


def _finish(task: BackgroundThread | None) -> None:
    if task is not None:
        task.finish()
