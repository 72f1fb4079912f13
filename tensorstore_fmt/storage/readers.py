"""The `Reader`s for a local file, and for bytes in memory."""

import ctypes
import errno
import io
import mmap
import os
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property

from ..errors import CorruptFile, UnsupportedValue
from ..runtime import memory
from ..runtime.memory import PAGE, Scratch
from ..runtime.threads import cores

_SMALL = 256 << 10
_POPULATE_READ = 22


class LocalReader:
    """Reads each range of a local file by the fastest route.

    On Linux, bytes that are in the page cache are copied out of a mapping, and those that are not
    come by direct I/O, which spares the kernel from finding fresh pages for them. An ordinary read
    serves everywhere else.
    """

    def __init__(self, path: str) -> None:
        self.name = path
        # Without O_NONBLOCK, a pipe in a file's place would hang this call.
        extra = getattr(os, "O_NONBLOCK", 0)
        if sys.platform == "win32" and os.path.isdir(path):  # It would be a PermissionError.
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        self._file = io.FileIO(path, opener=lambda name, flags: os.open(name, flags | extra))
        self._direct: io.FileIO | None = None
        self._lock = threading.Lock()
        status = os.fstat(self._file.fileno())
        if not stat.S_ISREG(status.st_mode):
            self._file.close()
            raise CorruptFile(f"{path} is a pipe or a device. Copy it to a file, and read that.")
        self.size = status.st_size
        self.threads = min(max(cores(), 2), 8)
        # Long reads keep a disk's queue full. All the threads' together stay within 32 MiB.
        self.window = min(8, 32 // self.threads) << 20
        self._can_read_directly = sys.platform == "linux"

    def read(self, offset: int, length: int) -> bytes:
        out = bytearray(length)
        self.read_into(offset, memoryview(out))
        return bytes(out)

    @contextmanager
    def view(self, offset: int, length: int, scratch: memory.Scratch) -> Iterator[memoryview]:
        if length >= _SMALL and (mapping := self._mapping) is not None:
            pages, address = mapping[0], mapping[1] + offset
            if not _is_cached(address, length):
                if (data := self._read_directly(offset, length, scratch)) is not None:
                    yield data
                    return
            # This fails where touching the pages would kill the process with SIGBUS.
            elif memory.advise(address, length, _POPULATE_READ):
                try:
                    yield pages[offset : offset + length]
                finally:
                    memory.advise(address, length, mmap.MADV_DONTNEED)
                return
        out = scratch.get("window", length)
        self.read_into(offset, out)
        yield out

    def map(self) -> memoryview:
        try:
            return memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY))
        except OSError as error:
            raise UnsupportedValue(
                f"{self.name} cannot be mapped ({error.strerror}). Load it without mmap=True."
            ) from error

    def close(self) -> None:
        self.__dict__["_mapping"] = None
        for file in (self._file, self._direct):
            if file is not None:
                file.close()

    def __del__(self) -> None:
        if hasattr(self, "_direct"):
            self.close()

    @cached_property
    def _mapping(self) -> tuple[memoryview, int] | None:
        if sys.platform != "linux":
            return None
        try:
            pages = memoryview(mmap.mmap(self._file.fileno(), self.size, access=mmap.ACCESS_READ))
        except (OSError, ValueError):
            return None
        return pages, memory.address_of(pages)

    def _read_directly(
        self, offset: int, length: int, scratch: memory.Scratch
    ) -> memoryview | None:
        if not self._can_read_directly:
            return None
        before = offset % PAGE
        out = scratch.get("window", max(length, self.window) + 2 * PAGE)
        try:
            with self._lock:
                if self._direct is None:
                    # By descriptor, because the name may be another file's by now.
                    same = f"/proc/self/fd/{self._file.fileno()}"
                    self._direct = io.FileIO(os.open(same, os.O_RDONLY | os.O_DIRECT))
            blocks = out[: -(-(before + length) // PAGE) * PAGE]
            count = os.preadv(self._direct.fileno(), [blocks], offset - before)
        except OSError:
            # The ordinary read that follows reports the failure, if it is more than a lack.
            self._can_read_directly = False
            return None
        return out[before : before + length] if count >= before + length else None

    def read_into(self, offset: int, out: memoryview) -> None:
        while out:
            try:
                if hasattr(os, "preadv"):
                    count = os.preadv(self._file.fileno(), [out], offset)
                else:
                    with self._lock:
                        self._file.seek(offset)
                        count = self._file.readinto(out) or 0
            except OSError as error:
                raise OSError(error.errno or errno.EIO, error.strerror, self.name) from None
            if not count:
                raise CorruptFile(f"{self.name} was cut short while it was being read.")
            offset += count
            out = out[count:]


def _is_cached(address: int, length: int) -> bool:
    """Whether most of the pages are. Linux says yes for a file that one may not write to."""
    mincore = memory.linux_call("mincore", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)
    before = address % mmap.PAGESIZE
    pages = ctypes.create_string_buffer(-(-(before + length) // mmap.PAGESIZE))
    if mincore is None or mincore(address - before, before + length, pages):
        return True
    return pages.raw.count(0) * 2 < len(pages)


class BufferReader:
    """Bytes in memory, read as a file."""

    window = 2 << 20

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
