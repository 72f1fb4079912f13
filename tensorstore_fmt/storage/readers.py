"""The `Reader`s for a local file, and for bytes in memory."""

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
from ..runtime.memory import Scratch
from ..runtime.threads import cores

_SMALL = 256 << 10
_POPULATE_READ = 22


class LocalReader:
    """Reads a local file through the page cache, so that the next reader finds it there.

    On Linux, long ranges are read through a mapping, which spares a copy. An ordinary read serves
    everywhere else.
    """

    window = 4 << 20
    requests = 1

    def __init__(self, path: str) -> None:
        self.name = path
        # Without O_NONBLOCK, a pipe in a file's place would hang this call.
        extra = getattr(os, "O_NONBLOCK", 0)
        if sys.platform == "win32" and os.path.isdir(path):  # It would be a PermissionError.
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        self._file = io.FileIO(path, opener=lambda name, flags: os.open(name, flags | extra))
        self._lock = threading.Lock()
        status = os.fstat(self._file.fileno())
        if not stat.S_ISREG(status.st_mode):
            self._file.close()
            raise CorruptFile(f"{path} is a pipe or a device. Copy it to a file, and read that.")
        self.size = status.st_size
        # More threads than cores keep a disk's queue full. Their windows stay within 32 MiB.
        self.threads = min(max(cores(), 4), 8)

    def read(self, offset: int, length: int) -> bytes:
        out = bytearray(length)
        self.read_into(offset, memoryview(out))
        return bytes(out)

    @contextmanager
    def view(self, offset: int, length: int, scratch: memory.Scratch) -> Iterator[memoryview]:
        if length >= _SMALL and (mapping := self._mapping) is not None:
            pages, address = mapping[0], mapping[1] + offset
            # This fails where touching the pages would kill the process with SIGBUS.
            if memory.advise(address, length, _POPULATE_READ):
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
        self._file.close()

    def __del__(self) -> None:
        if hasattr(self, "_lock"):
            self.close()

    @cached_property
    def _mapping(self) -> tuple[memoryview, int] | None:
        if sys.platform != "linux":
            return None
        try:
            pages = memoryview(mmap.mmap(self._file.fileno(), self.size, access=mmap.ACCESS_READ))
        except (OSError, ValueError):
            return None
        address = memory.address_of(pages)
        # The kernel then reads into huge pages, in long requests, as fast as direct I/O would.
        memory.prefer_huge_pages(address, self.size)
        return pages, address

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
