"""A Reader as an ordinary file, as text, as JSON and as a zip archive, and an output as a file."""

from __future__ import annotations

import io
import json
import os
import sys
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from ..errors import CorruptFile, LimitExceeded
from ..format import limits
from ..format.descriptors import CHUNK_BYTES
from ..format.manifest import FormatViolation, require
from ..runtime.memory import Scratch
from ..runtime.threads import check_cancelled
from ..storage import OutputStream, Reader

if TYPE_CHECKING:
    from tempfile import SpooledTemporaryFile
    from zipfile import ZipFile

# Deflate cannot expand its input by more than this.
_MAX_INFLATION = 1032


class _RawFile(io.RawIOBase):
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._reader.size)[whence]
        if position < 0:
            raise OSError("Cannot seek before the start of a file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._reader.size - self._position, self._reader.window))
        if count:
            buffer[:count] = self._reader.read(self._position, count)
        self._position += count
        return count


def as_file(reader: Reader) -> io.BufferedReader:
    return io.BufferedReader(_RawFile(reader), 1 << 16)


class Section:
    """A stretch of a file as a `Reader`. It asks for the file at each read, and holds none open."""

    def __init__(self, file: Callable[[], Reader], offset: int, size: int, name: str) -> None:
        self._file, self._offset, self.size, self.name = file, offset, size, name
        whole = file()
        self.window, self.threads, self.requests = whole.window, whole.threads, whole.requests

    def read(self, offset: int, length: int) -> bytes:
        return self._file().read(self._offset + offset, length)

    def read_into(self, offset: int, out: memoryview) -> None:
        self._file().read_into(self._offset + offset, out)

    def view(
        self, offset: int, length: int, scratch: Scratch
    ) -> AbstractContextManager[memoryview]:
        return self._file().view(self._offset + offset, length, scratch)

    def map(self) -> memoryview:
        return self._file().map()[self._offset : self._offset + self.size]

    def close(self) -> None:
        """The file is not its own to close."""


def read_in_windows(reader: Reader, offset: int, out: memoryview) -> None:
    for at in range(0, len(out), reader.window):
        check_cancelled()
        reader.read_into(offset + at, out[at : at + reader.window])


def crc_of(reader: Reader, offset: int, size: int, out: memoryview | None) -> int:
    """The CRC of a stretch of a file, whose bytes are left in `out` if that is given."""
    # A short block stays in the processor's cache, and a long one spares requests.
    step, crc = CHUNK_BYTES if reader.requests == 1 else reader.window, 0
    buffer = out or memoryview(bytearray(min(size, step)))
    for at in range(0, size, step):
        check_cancelled()
        block = out[at : at + step] if out else buffer[: size - at]
        reader.read_into(offset + at, block)
        crc = zlib.crc32(block, crc)
    return crc


def read_all(reader: Reader) -> bytes:
    """The whole of a text file."""
    limits.check("manifest_bytes", reader.size, f"The size of {reader.name}")
    return bytes(reader.read(0, reader.size))


def parse_json(text: str | bytes, name: str) -> dict[str, Any]:
    try:
        content = json.loads(text, object_pairs_hook=_unique_keys)
    except RecursionError:
        raise LimitExceeded(f"The JSON in {name} nests too deeply to be read.") from None
    except ValueError as error:
        raise FormatViolation(f"its JSON is malformed ({error})") from None
    if not isinstance(content, dict):
        raise FormatViolation("its JSON is not an object")
    return content


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) != len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise FormatViolation(f"its JSON has the key {key!r:.100} twice")
    return content


def open_archive(reader: Reader) -> ZipFile:
    """A zip archive whose entries claim no more than the file can hold."""
    import zipfile

    with archive_errors(reader.name):
        archive = zipfile.ZipFile(as_file(reader))
    entries = archive.infolist()
    require(len(set(archive.namelist())) == len(entries), "two entries have the same name")
    stored = sum(entry.compress_size for entry in entries)
    require(stored <= reader.size, "its entries overlap, or are larger than the file")
    most = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _MAX_INFLATION}
    for entry in entries:
        require(bool(entry.filename), "an entry has no name")
        if entry.compress_type not in most:
            problem = "is neither stored nor deflated"
        elif entry.file_size > most[entry.compress_type] * entry.compress_size:
            problem = "claims more bytes than it can hold"
        elif not 0 <= entry.header_offset < reader.size:
            problem = "lies outside the file"
        else:
            continue
        raise FormatViolation(f"the entry {entry.filename!r:.100} {problem}")
    return archive


@contextmanager
def archive_errors(name: str) -> Iterator[None]:
    import zipfile

    outer = sys.exception()
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        # zipfile takes any failure of its first reads for a sign that this is no archive.
        if isinstance(cause := error.__context__, OSError) and cause.errno and cause is not outer:
            raise cause from None
        raise CorruptFile(f"{name} is a damaged or incomplete zip archive: {error}") from None


class Spool:
    """Reads in any order from bytes that come in sequence, through a file that then goes away."""

    def __init__(self, produce: Callable[[], Iterator[bytes]], size: int) -> None:
        self._produce = produce
        self._size = size
        self._lock = threading.Lock()
        self._file: SpooledTemporaryFile[bytes] | None = None
        self._unread = self._process = 0

    def read(self, start: int, out: memoryview) -> None:
        import tempfile

        with self._lock:
            # A forked child would share the file's position with its parent.
            if self._file is None or self._process != os.getpid():
                file = tempfile.SpooledTemporaryFile(4 * CHUNK_BYTES)  # noqa: SIM115
                for block in self._produce():
                    file.write(block)
                self._file, self._unread, self._process = file, self._size, os.getpid()
            self._file.seek(start)
            for at in range(0, len(out), CHUNK_BYTES):
                part = out[at : at + CHUNK_BYTES]
                part[:] = self._file.read(len(part))
            self._unread -= len(out)
            if self._unread <= 0:
                self._file.close()
                self._file = None


class OutputFile(io.RawIOBase):
    """An output for a library that wants a file. It keeps the error that the library may hide."""

    def __init__(self, output: OutputStream) -> None:
        self._output = output
        self.error: BaseException | None = None

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        view = memoryview(data)
        try:
            check_cancelled()
            if view.nbytes and self.error is None:
                self._output.write(view.cast("B"))
        except BaseException as error:
            self.error = error
            raise
        return view.nbytes
