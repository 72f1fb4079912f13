"""A user's binary file object, as a `Reader` or an `OutputStream`. It is never closed here."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from ..errors import CorruptFile, UnsupportedValue
from ..runtime import memory
from ..runtime.memory import Scratch
from .protocols import Reader
from .readers import BufferReader
from .urls import without_credentials


def _require_binary(file: object, method: str) -> None:
    if isinstance(file, io.TextIOBase):
        raise TypeError(f"The file is open as text. Open it with the mode '{method[0]}b'.")
    if not hasattr(file, method):
        raise TypeError(f"Expected a path, a URL or a binary file, not a {type(file).__name__}.")


def name_of(file: IO[bytes]) -> str:
    name = getattr(file, "name", None)
    return without_credentials(name) if isinstance(name, str) else "The file object"


def reader_of(file: IO[bytes]) -> Reader:
    """From its present position to its end. One that cannot seek is read into memory."""
    _require_binary(file, "read")
    if type(file) is io.BytesIO:  # Its value is shared, and not copied.
        start = file.tell()
        file.seek(0, io.SEEK_END)
        return BufferReader(memoryview(file.getvalue())[start:], name_of(file))
    if hasattr(file, "seekable") and file.seekable():
        return _SeekingReader(file)
    return BufferReader(file.read(), name_of(file))


def roomy_buffer(size: int) -> io.BytesIO:
    """With room for about so many bytes, on huge pages that cost nothing until they are written."""
    buffer = io.BytesIO(bytes(min(size + size // 64, 4 << 30)))
    if size >= memory.HUGE_PAGE:
        with buffer.getbuffer() as pages:
            memory.prefer_huge_pages(memory.address_of(pages), len(pages))
    return buffer


class _SeekingReader:
    window = 4 << 20
    threads = 2
    requests = 1

    def __init__(self, file: Any) -> None:
        self.name, self._file, self._start = name_of(file), file, file.tell()
        file.seek(0, io.SEEK_END)
        self.size: int = file.tell() - self._start
        self._lock = threading.Lock()

    def read(self, offset: int, length: int) -> bytes:
        self.read_into(offset, memoryview(out := bytearray(length)))
        return bytes(out)

    def read_into(self, offset: int, out: memoryview) -> None:
        with self._lock:
            self._file.seek(self._start + offset)
            while out:
                if not (data := self._file.read(min(len(out), self.window))):
                    raise CorruptFile(f"{self.name} was cut short while it was being read.")
                out[: len(data)], out = data, out[len(data) :]

    @contextmanager
    def view(self, offset: int, length: int, scratch: Scratch) -> Iterator[memoryview]:
        self.read_into(offset, out := scratch.get("window", length))
        yield out

    def map(self) -> memoryview:
        raise UnsupportedValue(f"{self.name} cannot be mapped. Give its path, or drop mmap=True.")

    def close(self) -> None:
        pass


class FileOutput:
    """The `OutputStream` of a file object, which may take fewer bytes than it is given."""

    def __init__(self, file: IO[bytes]) -> None:
        _require_binary(file, "write")
        self._file = file

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        if type(self._file) is io.BytesIO and len(rest) >= 1 << 16:
            # Its own `write` would hold the GIL, which the threads that prepare chunks need.
            start = self._file.tell()
            with self._file.getbuffer() as buffer, buffer[start : start + len(rest)] as room:
                memory.copy(room, rest[: len(room)])
                self._file.seek(start + len(room))
                rest = rest[len(room) :]
        while rest:
            # Only the standard library's files are known not to keep what they are given.
            is_raw = isinstance(self._file, io.RawIOBase)
            copies = type(self._file) in (
                io.BytesIO,
                io.BufferedWriter,
                io.BufferedRandom,
                io.FileIO,
            )
            count = self._file.write(rest if copies else bytes(rest))
            if count == 0 or (count is None and is_raw):
                raise BlockingIOError(f"{name_of(self._file)} takes no more bytes.")
            rest = rest[len(rest) if count is None else count :]
