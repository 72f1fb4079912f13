"""Reading one physical file: its manifest, and verified bytes by their uncompressed address."""

import os
import threading
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain
from typing import NamedTuple, Protocol

from ..errors import CorruptFile
from ..format import header, manifest
from ..format.descriptors import CHUNK_BYTES, RAW, BaseRanges, ScalarType, aligned
from ..format.tensors import Contiguous
from ..runtime import core
from ..runtime.memory import Scratch
from ..runtime.threads import OrderedPool, cores, map_on_threads
from ..storage import Reader
from ..storage.readers import BufferReader, LocalReader

# Where short reads jump about, a chunk that they have met is next read by blocks of this size.
_BLOCK_BYTES = 32 << 10
# A chunk of more tensors than this is quicker to read whole, and then to copy from.
_MOST_PARTS = 64


class Sink(Protocol):
    def write(self, start: int, data: memoryview) -> None:
        """Take a tensor's row-major bytes, whole elements only. Several threads call this."""


Extent = tuple[int, int, Sink | None, int]
"""(address, byte count, where they go, at which byte of it). With no sink they are only checked."""

_Piece = tuple[int, int, Sink | None, int]
"""The same, with the address counted from the start of a chunk."""


class BaseData(Protocol):
    def gather(self, ranges: BaseRanges, length: int, verify: bool, scratch: Scratch) -> memoryview:
        """These ranges of a base's data with zeros between them, read on this thread."""


class ChunkCache(threading.local):
    """Each thread's last chunk. Small tensors share chunks, and a stream reads them one by one."""

    def __init__(self) -> None:
        self.scratch = Scratch()
        self.key: tuple[int, bytes, int, bool] | None = None


class DamagedChunk(CorruptFile):
    """Raised with the place, for a caller who knows which tensors lie there."""

    addresses = range(0)
    location = ""


class ChunkReader:
    """One open `.tsf` file whose header, footer and tables have been checked."""

    def __init__(
        self, reader: Reader, location: str = "", base: Callable[[], BaseData] | None = None
    ) -> None:
        """`base` gives the file's base, open and checked. Only reading differences needs it."""
        self.reader, self._location, self._base = reader, location, base
        try:
            # The digest identifies a file that is referred to, so that request can be spared.
            self.version = header.VERSION if location and reader.requests > 1 else _version(reader)
            footer = _footer(reader)
            data = _manifest_of(reader, footer)
            checksum, self.digest = manifest.hashes(data.read())
            if checksum != footer.checksum:
                raise CorruptFile(
                    f"{reader.name} is damaged: its manifest fails its checksum, so nothing in it "
                    "can be found."
                )
            self.manifest = manifest.decode(data, footer.offset, self.version, reader.name)
        except BaseException:
            reader.close()
            raise
        chunks, first = self.manifest.chunks, header.HEADER_BYTES
        self._addresses = list(accumulate((chunk.length for chunk in chunks), initial=first))
        self._offsets = list(accumulate((chunk.stored_length for chunk in chunks), initial=first))
        self.end = self._addresses[-1]
        self._blocks: dict[int, array[int]] = {}
        """By chunk, the checksums of its blocks, taken from bytes that had passed its own."""

    def close(self) -> None:
        self.reader.close()

    def everything(self) -> list[Extent]:
        """All the data, to be checked. The header is checked now."""
        _version(self.reader)
        return [(header.HEADER_BYTES, self.end - header.HEADER_BYTES, None, 0)]

    def damaged_chunks(self) -> list[DamagedChunk]:
        """An error for each chunk that cannot be read."""

        def problems(chunk: int) -> list[DamagedChunk]:
            window = Window(self, range(chunk, chunk + 1), {chunk: [(0, 0, None, 0)]})
            try:
                self.read(window, True, False, Scratch())
            except DamagedChunk as error:
                return [error.with_traceback(None)]
            return []

        chunks = range(len(self.manifest.chunks))
        return list(chain(*map_on_threads(problems, chunks, self.reader.threads)))

    def windows(
        self, extents: Iterable[Extent], mapped: memoryview | None = None
    ) -> list["Window"]:
        """The reads that hold these extents, with each chunk in one of them."""
        pieces = self._cut(extents)
        neighbours = self._neighbours(sorted(pieces), self.reader.window)
        return [Window(self, chunks, pieces, mapped) for chunks in neighbours]

    def stream(self, extents: Iterable[Extent], cache: ChunkCache) -> None:
        """Read on the calling thread alone, which keeps the last chunk."""
        for chunk, wanted in self._cut(extents).items():
            _scatter(self._cached(chunk, True, cache), wanted)

    def gather(self, ranges: BaseRanges, length: int, verify: bool, scratch: Scratch) -> memoryview:
        """As a base: these ranges of its data with zeros between them, read on this thread."""
        out = scratch.get("base", length)
        if sum(count for _, _, count in ranges) < length:
            out[:] = bytes(length)
        sink = Contiguous((length,), ScalarType.uint8, out)
        for window in self.windows((address, count, sink, at) for at, address, count in ranges):
            self.read(window, verify, False, scratch)
        return out

    def stored_length(self, chunks: range) -> int:
        return self._offsets[chunks.stop] - self._offsets[chunks.start]

    def read(self, window: "Window", verify: bool, streaming: bool, scratch: Scratch) -> None:
        # From a disk, little enough at a time to stay in the processor's cache for its checksum.
        size = CHUNK_BYTES if self.reader.requests == 1 else self.reader.window
        for chunks in self._neighbours(window.chunks, size):
            if len(chunks) == 1 and self._read_in_place(chunks.start, window, verify, streaming):
                continue
            base = self._offsets[chunks.start]
            reader = self.reader if window.mapped is None else BufferReader(window.mapped)
            with reader.view(base, self.stored_length(chunks), scratch) as data:
                for chunk in chunks:
                    stored = data[self._offsets[chunk] - base : self._offsets[chunk + 1] - base]
                    self._deliver(chunk, stored, window.pieces[chunk], verify, streaming, scratch)

    def _read_in_place(self, chunk: int, window: "Window", verify: bool, is_large: bool) -> bool:
        """Read a raw chunk of a local file straight into its tensors, which spares a copy."""
        (length, _, codec, checksum, _), pieces = self.manifest.chunks[chunk], window.pieces[chunk]
        if codec != RAW or type(self.reader) is not LocalReader:
            return False
        if (parts := _memory_for_all(pieces, length, _MOST_PARTS if is_large else 1)) is None:
            return False
        self.reader.fill(self._offsets[chunk], *parts)
        if not verify or core.checksum(*parts) == checksum:
            return True
        for part in parts:
            part[:] = bytes(len(part))  # No damaged byte may stay in a tensor.
        return False  # Only a private copy tells damage from targets that overlap.

    def read_part(self, extent: Extent, verify: bool, cache: ChunkCache) -> bool:
        """Serve a lone, short read, which is likely one of many. False if it is not short."""
        address, count, sink, at = extent
        chunk = bisect_right(self._addresses, address) - 1
        length, _, codec, _, _ = self.manifest.chunks[chunk]
        start = address - self._addresses[chunk]
        if sink is None or start + count > length or count == length or count > CHUNK_BYTES // 2:
            return False
        last = cache.key[2] if cache.key and cache.key[1] == self.digest else None
        if codec == RAW and not verify and self.reader.requests == 1:
            data = self._raw(chunk, start, start + count, cache.scratch)
        elif last != chunk and (checked := self._from_blocks(chunk, start, count, cache.scratch)):
            data = checked
        else:
            whole = self._cached(chunk, verify, cache)
            data = whole[start : start + count]
            if verify and codec == RAW and last not in (None, chunk - 1, chunk):
                self._blocks[chunk] = _checksums_of_blocks(whole)
        sink.write(at, data)
        return True

    def _from_blocks(
        self, chunk: int, start: int, count: int, scratch: Scratch
    ) -> memoryview | None:
        """Read only the blocks that hold a range, if those have checksums and pass them."""
        if (checksums := self._blocks.get(chunk)) is None:
            return None
        first, stop = start // _BLOCK_BYTES, -(-(start + count) // _BLOCK_BYTES)
        skipped = first * _BLOCK_BYTES
        end = min(stop * _BLOCK_BYTES, self.manifest.chunks[chunk].length)
        data = self._raw(chunk, skipped, end, scratch)
        is_intact = _checksums_of_blocks(data) == checksums[first:stop]
        return data[start - skipped : start - skipped + count] if is_intact else None

    def _raw(self, chunk: int, start: int, end: int, scratch: Scratch) -> memoryview:
        """A range of a raw chunk, unchecked."""
        read = self.reader.fill if type(self.reader) is LocalReader else self.reader.read_into
        read(self._offsets[chunk] + start, data := scratch.get("part", end - start))
        return data

    def _cached(self, chunk: int, verify: bool, cache: ChunkCache) -> memoryview:
        """A chunk's bytes, which last until this thread asks for another."""
        out = cache.scratch.get("chunk", length := self.manifest.chunks[chunk].length)
        if cache.key != (key := (os.getpid(), self.digest, chunk, verify)):
            cache.key = None
            piece: _Piece = (0, length, Contiguous((length,), ScalarType.uint8, out), 0)
            self.read(
                Window(self, range(chunk, chunk + 1), {chunk: [piece]}),
                verify,
                False,
                cache.scratch,
            )
            cache.key = key
        return out

    def _cut(self, extents: Iterable[Extent]) -> dict[int, list[_Piece]]:
        pieces: defaultdict[int, list[_Piece]] = defaultdict(list)
        addresses = self._addresses
        for address, count, sink, at in extents:
            chunk = bisect_right(addresses, address) - 1
            while count:
                taken = min(count, addresses[chunk + 1] - address)
                pieces[chunk].append((address - addresses[chunk], taken, sink, at))
                address, count, at, chunk = address + taken, count - taken, at + taken, chunk + 1
        return pieces

    def _neighbours(self, chunks: Iterable[int], most: int) -> Iterator[range]:
        """Neighbouring chunks, up to so many bytes of them together."""
        window = range(0)
        for chunk in chunks:
            size = self._addresses[chunk + 1] - self._addresses[window.start]
            if window and chunk == window.stop and size <= most:
                window = range(window.start, chunk + 1)
            else:
                if window:
                    yield window
                window = range(chunk, chunk + 1)
        if window:
            yield window

    def _deliver(
        self,
        chunk: int,
        stored: memoryview,
        pieces: list[_Piece],
        verify: bool,
        streaming: bool,
        scratch: Scratch,
    ) -> None:
        length, _, codec, checksum, ranges = self.manifest.chunks[chunk]
        whole = _memory_for(pieces, length)
        if codec == RAW and whole and type(self.reader) is BufferReader:
            # Nothing falls back from bytes in memory, so one pass may both copy and check them.
            if core.checksum_of(core.copy(whole, stored, streaming)) != checksum and verify:
                raise self._damaged(chunk, "fails its checksum")
            return
        if verify and core.checksum(stored) != checksum:
            raise self._damaged(chunk, "fails its checksum")
        if codec == RAW:
            if whole:
                core.copy(whole, stored, streaming)
            else:
                _scatter(stored, pieces)
            return
        from ..format import codecs

        out = whole or scratch.get("decoded", length)
        try:
            if ranges:
                before = self._base_of(chunk, verify, scratch)
                core.in_use().apply(stored, before, out, streaming and out is whole, scratch)
            else:
                codecs.decode(codec, stored, out, streaming and out is whole, scratch)
        except ValueError as error:
            raise self._damaged(chunk, f"is invalid, as {error}") from None
        if not whole:
            _scatter(out, pieces)

    def _base_of(self, chunk: int, verify: bool, scratch: Scratch) -> memoryview:
        assert self._base is not None
        entry = self.manifest.chunks[chunk]
        try:
            return self._base().gather(entry.ranges, entry.length, verify, scratch.part(-1))
        except DamagedChunk as cause:
            error = self._damaged(chunk, "")
            error.args = (f"The base of {self.reader.name} cannot be read. {cause}",)
            raise error from None

    def _damaged(self, chunk: int, problem: str) -> DamagedChunk:
        error = DamagedChunk(f"{self.reader.name} is damaged: chunk {chunk} {problem}")
        error.location = self._location
        error.addresses = range(self._addresses[chunk], self._addresses[chunk + 1])
        return error


class Window(NamedTuple):
    """Neighbouring chunks that one request reads."""

    file: ChunkReader
    chunks: range
    pieces: dict[int, list[_Piece]]
    mapped: memoryview | None = None
    """The whole file, if the caller has mapped it."""


def read_windows(windows: list[Window], verify: bool = True) -> None:
    """Read on several threads, from any number of files in one store."""
    if len(windows) < 2:
        for window in windows:
            window.file.read(window, verify, False, Scratch())
        return

    def read(number: int, scratch: Scratch) -> None:
        windows[number].file.read(windows[number], verify, True, scratch)

    # Short requests leave memory for more of them at once.
    reader, longest = windows[0].file.reader, max(w.file.stored_length(w.chunks) for w in windows)
    affordable = reader.threads * reader.window // (longest + 2 * CHUNK_BYTES)
    threads = max(reader.threads, min(reader.requests, affordable))
    # A thread that reads a base too holds twice as much.
    OrderedPool(
        len(windows),
        min(max(cores(), 2, reader.requests), 4) if windows[0].file.manifest.base else threads,
    ).run(read)


def _memory_for(pieces: list[_Piece], length: int) -> memoryview | None:
    """The part of a tensor that takes a whole chunk of this length, if one does."""
    _, count, sink, at = pieces[0]
    if len(pieces) == 1 and count == length >= core.SHORTEST and type(sink) is Contiguous:
        return sink.memory[at : at + length]
    return None


def _memory_for_all(pieces: list[_Piece], length: int, most: int) -> list[memoryview] | None:
    """The parts of up to so many tensors, and their padding, that make up a whole chunk."""
    parts: list[memoryview] = []
    end = 0
    for start, count, sink, at in pieces if len(pieces) <= most else ():
        if start != end or type(sink) is not Contiguous:
            return None
        parts.append(sink.memory[at : at + count])
        if (end := start + aligned(count)) > start + count:
            parts.append(memoryview(bytearray(end - start - count)))
    return parts if end == length >= core.SHORTEST and (most > 1 or len(parts) == 1) else None


def _scatter(data: memoryview, pieces: list[_Piece]) -> None:
    for start, count, sink, at in pieces:
        if sink is not None:
            sink.write(at, data[start : start + count])


def _checksums_of_blocks(data: memoryview) -> "array[int]":
    starts = range(0, len(data), _BLOCK_BYTES)
    return array("Q", [core.checksum(data[at : at + _BLOCK_BYTES]) for at in starts])


def _manifest_of(reader: Reader, footer: header.Footer) -> manifest.Pieces:
    """A long one in a local file is read anew for each pass, which costs less than to hold it."""
    step = min(reader.window, footer.length) if type(reader) is LocalReader else footer.length
    buffer, end = memoryview(bytearray(step)), footer.offset + footer.length

    def read() -> Iterator[memoryview]:
        for start in range(footer.offset, end, step or 1):
            reader.read_into(start, piece := buffer[: end - start])
            yield piece

    if step < footer.length:
        return manifest.Pieces(footer.length, read)
    return manifest.Pieces(footer.length, list(read()).copy)


def _version(reader: Reader) -> tuple[int, int]:
    head = reader.read(0, min(reader.size, header.HEADER_BYTES))
    return header.decode_header(head, reader.size, reader.name)


def _footer(reader: Reader) -> header.Footer:
    if reader.size < header.HEADER_BYTES + header.FOOTER_BYTES:
        _version(reader)
    tail = reader.read(reader.size - header.FOOTER_BYTES, header.FOOTER_BYTES)
    footer = header.decode_footer(tail, reader.size, reader.name)
    manifest.check_size(footer.length, reader.name)
    return footer
