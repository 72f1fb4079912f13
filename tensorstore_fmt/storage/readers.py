"""The `Reader`s for a local file, and for bytes in memory."""

import errno
import io
import mmap
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from ..errors import CorruptFile, UnsupportedValue
from ..runtime import memory
from ..runtime.memory import Scratch
from ..runtime.threads import cores

_SMALL = 256 << 10
_READ_AHEAD = 2 * memory.HUGE_PAGE
_POPULATE_READ = 22
_SPARE_DESCRIPTORS = 32

Result = TypeVar("Result")


class LocalReader:
    """Reads a local file through the page cache, so that the next reader finds it there.

    Only `map` gives mapped bytes, since touching those kills the process if the file has been cut
    short. A reader holds a descriptor while the process has plenty. Otherwise, or if a file server
    has forgotten that descriptor, it opens the file for each read.
    """

    window = 4 << 20
    requests = 1

    def __init__(self, path: str) -> None:
        self.name, self._path = path, Path(path).absolute()
        self._file, status = _again_if_stale(partial(_open, path), partial(_open, path))
        self.size, self._stamp = status.st_size, _stamp(status)
        self._is_open, self._lock = True, threading.Lock()
        self._read_ahead: set[int] = set()
        self._is_on_disk = False
        if _is_among_the_last(self._file.fileno()):
            self._file.close()
        self.threads = min(cores(), 8)  # Their windows stay within 32 MiB.
        if self.size > self.window and not self._is_cached():
            self.threads = max(self.threads, 4)  # More threads than cores keep a disk's queue full.

    def read(self, offset: int, length: int) -> bytes:
        out = bytearray(length)
        self.read_into(offset, memoryview(out))
        return bytes(out)

    def read_into(self, offset: int, out: memoryview) -> None:
        """The bytes may have no checksum, so a file that has been written to is refused."""

        def read(file: io.FileIO) -> None:
            self._fill(file, offset, [out])
            self._require_same(os.fstat(file.fileno()))

        self._use(read)

    def fill(self, offset: int, *parts: memoryview) -> None:
        """For bytes that have a checksum, which a `touch` of the file must not make unreadable."""
        self._use(lambda file: self._fill(file, offset, list(parts)))

    @contextmanager
    def view(self, offset: int, length: int, scratch: memory.Scratch) -> Iterator[memoryview]:
        self.fill(offset, out := memory.recycled(length))
        yield out

    def map(self) -> memoryview:
        def mapped(file: io.FileIO) -> memoryview:
            try:
                return memoryview(mmap.mmap(file.fileno(), self.size, access=mmap.ACCESS_COPY))
            except OSError as error:
                raise UnsupportedValue(
                    f"{self.name} cannot be mapped ({error.strerror}). Load it without mmap=True."
                ) from error
            except ValueError:
                raise self._cut_short() from None

        return self._use(mapped)

    def close(self) -> None:
        self._is_open = False
        self._file.close()

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self.close()

    def _is_cached(self) -> bool:
        """A guess, from the byte in the middle."""
        with suppress(AttributeError, OSError, ValueError):
            return bool(
                os.preadv(self._file.fileno(), [bytearray(1)], self.size // 2, os.RWF_NOWAIT)
            )
        return False

    def _use(self, action: Callable[[io.FileIO], Result]) -> Result:
        if not self._is_open:
            raise ValueError(f"{self.name} has been closed. Read inside its with block.")

        def by_name() -> Result:
            file, status = _open(self._path)
            with file:
                self._require_same(status)
                return action(file)

        try:
            first = by_name if self._file.closed else partial(action, self._file)
            return _again_if_stale(first, by_name)
        except OSError as error:
            raise OSError(error.errno or errno.EIO, error.strerror, self.name) from None

    def _require_same(self, status: os.stat_result) -> None:
        if _stamp(status) != self._stamp:
            raise OSError(errno.ESTALE, "It was changed while it was being read. Open it again")

    def _fill(self, file: io.FileIO, offset: int, parts: list[memoryview]) -> None:
        end = offset + sum(map(len, parts))
        if end - offset < _SMALL or sys.platform != "linux":
            self._read(file, offset, end, parts)
            return
        # For a file that is cached, reading ahead would take a quarter of the time.
        blocks, reads_ahead = _blocks_from_disk(), self._is_on_disk or not self._read_ahead
        for start in range(offset - offset % _READ_AHEAD, end, _READ_AHEAD):
            if reads_ahead and start not in self._read_ahead:
                _read_ahead(file, start, min(_READ_AHEAD, self.size - start))
                self._read_ahead.add(start)
        self._read(file, offset, end, parts)
        if _blocks_from_disk() != blocks:
            self._is_on_disk = True

    def _read(self, file: io.FileIO, offset: int, end: int, parts: list[memoryview]) -> None:
        while offset < end:
            if hasattr(os, "preadv"):
                count = os.preadv(file.fileno(), parts, offset)
            else:
                with self._lock:
                    file.seek(offset)
                    count = file.readinto(parts[0]) or 0
            if not count:
                raise self._cut_short()
            if (offset := offset + count) < end:
                while count >= len(parts[0]):
                    count -= len(parts.pop(0))
                parts[0] = parts[0][count:]

    def _cut_short(self) -> CorruptFile:
        return CorruptFile(f"{self.name} was cut short while it was being read.")


def _open(path: str | Path) -> tuple[io.FileIO, os.stat_result]:
    # Without O_NONBLOCK, a pipe in a file's place would hang this call.
    extra = getattr(os, "O_NONBLOCK", 0)
    if sys.platform == "win32" and os.path.isdir(path):  # It would be a PermissionError.
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    file = io.FileIO(path, opener=lambda name, flags: os.open(name, flags | extra))
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode):
        file.close()
        raise CorruptFile(f"{path} is a pipe or a device. Copy it to a file, and read that.")
    return file, status


def _again_if_stale(first: Callable[[], Result], second: Callable[[], Result]) -> Result:
    """NFS says ESTALE of a file that another machine has removed. Only its name tells if it has."""
    try:
        return first()
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
    return second()


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _is_among_the_last(descriptor: int) -> bool:
    """A new descriptor gets the lowest free number, so that tells how few are left."""
    limit = 8192 if sys.platform == "win32" else os.sysconf("SC_OPEN_MAX")
    return limit > 0 and descriptor >= limit - max(limit // 4, _SPARE_DESCRIPTORS)


def _blocks_from_disk() -> int:
    """How many this thread has made Linux read."""
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock


def _read_ahead(file: io.FileIO, start: int, length: int) -> None:
    """Have Linux cache a range in huge pages, which are a third quicker to fill and to copy from.

    It does that only for a mapping. This one is never touched: madvise fails without a signal.
    """
    with (
        suppress(OSError, ValueError),
        mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=start) as pages,
    ):
        address = memory.address_of(memoryview(pages))
        memory.prefer_huge_pages(address, length)
        for at in range(0, length, memory.HUGE_PAGE):
            memory.advise(address + at, 1, _POPULATE_READ)


class BufferReader:
    """Bytes in memory, read as a file."""

    window = 2 << 20
    requests = 1

    def __init__(self, data: bytes | bytearray | memoryview, name: str = "The data") -> None:
        self._data = memoryview(data).cast("B")
        self.name = name
        self.size = len(self._data)
        self.threads = min(cores(), 8)

    def read(self, offset: int, length: int) -> bytes:
        return bytes(self._data[offset : offset + length])

    def read_into(self, offset: int, out: memoryview) -> None:
        memory.copy(out, self._data[offset : offset + len(out)])

    def view(
        self, offset: int, length: int, scratch: Scratch
    ) -> AbstractContextManager[memoryview]:
        return nullcontext(self._data[offset : offset + length])

    def map(self) -> memoryview:
        return memoryview(bytearray(self._data))

    def close(self) -> None:
        self._data.release()
