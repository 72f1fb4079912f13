"""Writing a file front to back: header, chunks, manifest, footer."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from xxhash import xxh3_64, xxh3_128_digest

from ..format import header, manifest
from ..format.descriptors import (
    ALIGNMENT,
    CHUNK_BYTES,
    RAW,
    Chunk,
    TensorDescriptor,
    TensorList,
    aligned,
)
from ..format.encoding import EncodedTree, renumbered
from ..format.tensors import Contiguous, Reference, Source, bytes_of
from ..runtime.memory import Scratch
from ..runtime.threads import OrderedPool, cores
from ..storage import OutputStream, Store, WriteOptions

_PADDING = bytes(ALIGNMENT)
_OWNS_ITS_CHUNKS = 256 << 10
# Long writes fill the page cache with huge pages, which are quicker to write, and to map later.
_LONG_WRITE = 8 * CHUNK_BYTES
# Each thread holds up to about 3 MiB, which keeps a save under 64 MiB on any machine.
_MAX_THREADS = 12
_MAX_THREADS_UNCOMPRESSED = 4


@dataclass(frozen=True)
class Written:
    """What another file needs in order to refer to this one."""

    digest: bytes
    starts: list[int]
    """For each source, the address of its first byte."""


def write_file(
    encoded: EncodedTree,
    store: Store,
    path: str,
    *,
    compress: bool = False,
    durable: bool = True,
    exclusive: bool = False,
    clock: tuple[float, float] | None = None,
) -> Written:
    """Commit a `.tsf` file. Every save, pack, conversion and shard is written by this function."""
    size = sum(source.nbytes for source in encoded.sources if type(source) is not Reference)
    with store.create(path, WriteOptions(durable, exclusive, size, slow=compress)) as output:
        return write_stream(encoded, output, path, compress, clock)


def write_stream(
    encoded: EncodedTree,
    output: OutputStream,
    name: str,
    compress: bool,
    clock: tuple[float, float] | None = None,
) -> Written:
    """The bytes of `write_file`, to an output that the caller owns."""
    lists, numbers = _lay_out(encoded.sources, encoded.groups)
    own = [source for source in encoded.sources if not isinstance(source, Reference)]
    output.write(header.encode_header())
    chunks = _write_chunks(_batches(own, compress), output, compress)
    needed = {
        manifest.COMPRESSION: any(chunk.codec != RAW for chunk in chunks),
        manifest.REFERENCES: any(tensors.location for tensors in lists),
        manifest.SHARDS: encoded.sharded,
    }
    features = [feature for feature, used in needed.items() if used]
    # Tensors in other files come after the file's own.
    tree = encoded.tree if len(own) == len(numbers) else renumbered(encoded.tree, numbers)
    contents = manifest.Manifest(
        features, chunks, lists, tree, encoded.metadata, encoded.vocabularies, clock
    )
    data = manifest.encode(contents, name)
    offset = header.HEADER_BYTES + sum(chunk.stored_length for chunk in chunks)
    output.write(data + header.encode_footer(offset, data))
    starts = [entry.byte_offset + t.byte_offset for entry in lists for t in entry.tensors]
    return Written(xxh3_128_digest(data), [starts[number] for number in numbers])


def _lay_out(
    sources: Sequence[Source | Reference], groups: Sequence[int]
) -> tuple[list[TensorList], list[int]]:
    """The file's lists, and for each source its position among the tensors of all the lists."""
    own = [(n, source) for n, source in enumerate(sources) if not isinstance(source, Reference)]
    lists = []
    order = [position for position, _ in own]
    end = header.HEADER_BYTES
    for _, members in groupby(own, lambda member: groups[member[0]]):
        tensors, length = [], 0
        for _, source in members:
            tensors.append(TensorDescriptor(source.dims, source.data_type, length, source.nbytes))
            length += aligned(source.nbytes)
        lists.append(TensorList(tuple(tensors), "", end, length))
        end += length
    for positions, elsewhere in _lists_elsewhere(sources):
        order += positions
        lists.append(elsewhere)
    numbers = [0] * len(sources)
    for number, position in enumerate(order):
        numbers[position] = number
    return lists, numbers


def _lists_elsewhere(
    sources: Sequence[Source | Reference],
) -> Iterator[tuple[list[int], TensorList]]:
    # Tensors in one list never overlap, so each further use of the same bytes needs another list.
    uses: Counter[tuple[str, int]] = Counter()
    by_list: defaultdict[tuple[str, bytes, int], list[tuple[int, int, Reference]]]
    by_list = defaultdict(list)
    for position, source in enumerate(sources):
        if isinstance(source, Reference):
            place = source.location, source.start
            by_list[source.location, source.digest, uses[place]].append(
                (source.start, position, source)
            )
            uses[place] += 1
    for (location, digest, _), members in by_list.items():
        members.sort()
        first = members[0][0]
        tensors = tuple(
            TensorDescriptor(tensor.dims, tensor.data_type, start - first, tensor.nbytes)
            for start, _, tensor in members
        )
        length = tensors[-1].byte_offset + tensors[-1].byte_length
        positions = [position for _, position, _ in members]
        yield positions, TensorList(tensors, location, first, length, digest)


@dataclass(slots=True)
class WriteBatch:
    """What is written at once: one chunk, or several that lie together in a tensor's memory."""

    length: int = 0
    pieces: list[tuple[Source, int, int]] = field(default_factory=list)
    """(tensor, first byte, byte count) for each piece, which is then padded to 64 bytes."""


def _batches(sources: list[Source], compress: bool) -> list[WriteBatch]:
    batches: list[WriteBatch] = []
    shared = None
    for source in sources:
        size = source.nbytes
        if size >= _OWNS_ITS_CHUNKS:
            shared = None
            step = _LONG_WRITE if type(source) is Contiguous and not compress else CHUNK_BYTES
            padded_from = size if size == aligned(size) else size - size % CHUNK_BYTES
            for start, end in pairwise(sorted({*range(0, size, step), padded_from, size})):
                batches.append(WriteBatch(aligned(end - start), [(source, start, end - start)]))
        elif size:
            if shared is None or shared.length + size > CHUNK_BYTES:
                shared = WriteBatch()
                batches.append(shared)
            shared.pieces.append((source, 0, size))
            shared.length += aligned(size)
    return batches


def _write_chunks(batches: list[WriteBatch], output: OutputStream, compress: bool) -> list[Chunk]:
    """Each thread prepares a batch and then writes it in its turn, while it is still in cache."""
    table: list[Chunk] = []
    threads = min(cores(), _MAX_THREADS if compress else _MAX_THREADS_UNCOMPRESSED)
    pool = OrderedPool(len(batches), threads)

    def prepare_and_write(number: int, scratch: Scratch) -> None:
        data = _gather(batches[number], scratch)
        if compress:
            from ..format import codecs

            codec, parts = codecs.encode(data, _width(batches[number]), scratch)
            rows = [_row(len(data), codec, parts)]
        else:
            parts = [data]
            chunks = (data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES))
            rows = [_row(len(chunk), RAW, [chunk]) for chunk in chunks]

        def append() -> None:
            for part in parts:
                output.write(part)
            table.extend(rows)

        pool.in_turn(number, append)

    pool.run(prepare_and_write)
    return table


def _row(length: int, codec: int, parts: Sequence[bytes | memoryview]) -> Chunk:
    checksum = xxh3_64()
    for part in parts:
        checksum.update(part)
    return Chunk(length, sum(map(len, parts)), codec, checksum.intdigest())


def _gather(batch: WriteBatch, scratch: Scratch) -> memoryview:
    source, start, count = batch.pieces[0]
    if count == batch.length:
        return bytes_of(source, start, count, scratch)
    out = scratch.get("gathered", CHUNK_BYTES)
    at = 0
    for source, start, count in batch.pieces:
        end, padded = at + count, at + aligned(count)
        if type(source) is Contiguous and count == source.nbytes < 4096:
            out[at:end] = source.memory
        else:
            source.read(start, out[at:end])
        out[end:padded] = _PADDING[: padded - end]
        at = padded
    return out[:at]


def _width(batch: WriteBatch) -> int:
    """The size of the numbers that most of it is made of."""
    bytes_by_type: Counter[object] = Counter()
    for source, _, count in batch.pieces:
        bytes_by_type[source.data_type] += count
    common = max((source.data_type for source, _, _ in batch.pieces), key=bytes_by_type.__getitem__)
    return common.itemsize // 2 if "complex" in common.name else common.itemsize
