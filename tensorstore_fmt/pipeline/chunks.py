"""Cutting tensors into chunks, and checking, compressing and writing those on several threads.

Another thread may change a tensor at any time. So a checksum is taken of a private copy, and that
copy is what is written.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from ..format.descriptors import (
    ALIGNMENT,
    CHUNK_BYTES,
    DIFFERENCES,
    EXPONENTS,
    OWNS_ITS_CHUNKS,
    RAW,
    Chunk,
    Compress,
    ScalarType,
    aligned,
)
from ..format.header import HEADER_BYTES
from ..format.tensors import Contiguous, Source, bytes_of, known_digest, read_and_hash
from ..runtime import core, memory
from ..runtime.memory import PAGE, Scratch
from ..runtime.threads import OrderedPool, cores
from ..storage import OutputStream
from ..storage.appender import Appender
from .bases import Base

_PADDING = bytes(ALIGNMENT)
# Long writes keep a disk busy. The page cache does better with half of that.
_CHUNKS_IN_A_WRITE = 4
# Writes that end inside one of its own blocks slow a virtual disk down by a tenth.
_WRITE_UNIT = 128 << 10
# These keep a save under 64 MiB on any machine. A base's bytes take three times the memory.
_MAX_THREADS, _MAX_CHUNKS_UNDER_WAY = 12, 16
_WRITES_UNDER_WAY = 4
# The fast codec may write so far beyond a chunk's length before it gives up.
_SPARE_BYTES = 400 << 10
# Differences take longer to read, so they must be smaller than this share of the chunk alone.
_WORTH_A_BASE = 0.97


@dataclass(slots=True)
class ChunkPlan:
    """What one chunk is made of."""

    length: int = 0
    pieces: list[tuple[Source, int, int]] = field(default_factory=list)
    """(tensor, first byte, byte count) for each piece, which is then padded to 64 bytes."""

    @property
    def is_one_piece(self) -> bool:
        """Whether it is one of a tensor's chunks, whose digest has this chunk's checksum in it."""
        return self.pieces[0][2] == self.length >= core.SHORTEST


def plan_chunks(sources: list[Source]) -> list[ChunkPlan]:
    plans: list[ChunkPlan] = []
    shared = None
    for source in sources:
        size = source.nbytes
        if size >= OWNS_ITS_CHUNKS:
            shared = None
            for start in range(0, size, CHUNK_BYTES):
                count = min(CHUNK_BYTES, size - start)
                plans.append(ChunkPlan(aligned(count), [(source, start, count)]))
        elif size:
            if shared is None or shared.length + size > CHUNK_BYTES:
                shared = ChunkPlan()
                plans.append(shared)
            shared.pieces.append((source, 0, size))
            shared.length += aligned(size)
    return plans


def write_chunks(
    head: bytes, sources: list[Source], output: OutputStream, compress: Compress, base: Base | None
) -> list[Chunk]:
    """Write the header and the data, and give the table of chunks."""
    direct = output if isinstance(output, Appender) and output.is_direct else None
    if not compress and (image := _image_of(sources)):
        return _write_image(head, plan_chunks(sources), output, direct, image)
    return _write_batches(head, plan_chunks(sources), output, direct, compress, base)


def stored_lengths(plans: list[ChunkPlan], compress: Compress) -> Iterator[int]:
    scratch = Scratch()
    out = scratch.get("batch", CHUNK_BYTES + _SPARE_BYTES)
    return (_compress(plan, out, compress, scratch, None).stored_length for plan in plans)


def _write_batches(
    head: bytes,
    plans: list[ChunkPlan],
    output: OutputStream,
    direct: Appender | None,
    compress: Compress,
    base: Base | None,
) -> list[Chunk]:
    """Each thread fills a batch, and in its turn either writes it or claims its place on the disk.

    What lies beyond a batch's last whole unit is carried over to the front of the next.
    """
    table: list[Chunk] = []
    most = _WRITES_UNDER_WAY if base or not compress else _MAX_THREADS
    threads = min(max(cores(), 2) + 1 if direct else max(cores(), 1 if compress else 2), most)
    longest = _CHUNKS_IN_A_WRITE if direct or compress else _CHUNKS_IN_A_WRITE // 2
    step = max(min(_MAX_CHUNKS_UNDER_WAY // threads, len(plans) // 8, longest), 1)
    if step == 1 and not (compress or direct):
        threads = 1  # For a small file, threads would cost more than the copy.
    pool, carried = OrderedPool(-(-len(plans) // step), threads), head
    offsets = list(accumulate((plan.length for plan in plans), initial=len(head)))
    unit = 1 if compress and not direct else _WRITE_UNIT
    room = min(_WRITE_UNIT, offsets[-1])
    size = min(step * CHUNK_BYTES, offsets[-1]) + room + bool(compress) * _SPARE_BYTES

    def fill_and_write(number: int, scratch: Scratch) -> None:
        buffer, rows = scratch.get("batch", size), []
        start = end = room if compress else offsets[number * step] % unit
        for plan in plans[number * step : (number + 1) * step]:
            if compress:
                rows.append(_compress(plan, buffer[end:], compress, scratch, base))
            else:
                rows.append(_copy(plan, buffer[end : end + plan.length]))
            end += rows[-1].stored_length

        def take_turn() -> tuple[Callable[[memoryview], None], int, int] | None:
            nonlocal carried
            first = start - len(carried)
            last = end - (end - first) % unit
            buffer[first:start] = carried
            carried = bytes(buffer[last:end])
            table.extend(rows)
            if direct:
                return direct.claim(last - first), first, last
            output.write(buffer[first:last])
            return None

        if claimed := pool.in_turn(number, take_turn):
            write, first, last = claimed
            # Only in its turn did a compressed batch learn where the file's pages begin.
            write(memory.move_down(buffer, first, last, first % PAGE))

    pool.run(fill_and_write)
    output.write(carried)
    return table


def _image_of(sources: list[Source]) -> memoryview | None:
    """The staging buffer up to the data's end, if it has these tensors at their addresses."""
    buffer, end = None, HEADER_BYTES
    for source in sources:
        staged = source.staged if type(source) is Contiguous else None
        if staged is None or staged.at != end or not (buffer is None or staged.buffer is buffer):
            return None
        buffer, end = staged.buffer, end + aligned(source.nbytes)
    return buffer and buffer[:end]


def _write_image(
    head: bytes,
    plans: list[ChunkPlan],
    output: OutputStream,
    direct: Appender | None,
    image: memoryview,
) -> list[Chunk]:
    """The private copy exists already, and most of its checksums do."""
    table: list[Chunk] = []
    image[: (end := len(head))] = head
    for plan in plans:
        first = end
        for _, _, count in plan.pieces:
            image[end + count : end + aligned(count)] = _PADDING[: -count % ALIGNMENT]
            end += aligned(count)
        digest = known_digest(*plan.pieces[0][:2]) if plan.is_one_piece else None
        checksum = core.checksum(image[first:end]) if digest is None else core.checksum_of(digest)
        table.append(Chunk(plan.length, plan.length, RAW, checksum))
    step = 2 * _CHUNKS_IN_A_WRITE * CHUNK_BYTES
    parts = [image[at : at + step] for at in range(0, len(image) - step + 1, step)]
    writes = [direct.claim(step) if direct else output.write for _ in parts]
    pool = OrderedPool(len(parts), _WRITES_UNDER_WAY if direct else 1)
    pool.run(lambda number, _: writes[number](parts[number]))
    output.write(image[len(parts) * step :])
    return table


def _copy(plan: ChunkPlan, out: memoryview) -> Chunk:
    if plan.is_one_piece:
        checksum = core.checksum_of(read_and_hash(*plan.pieces[0][:2], out))
    else:
        checksum = core.checksum(_gather(plan, out))
    return Chunk(plan.length, plan.length, RAW, checksum)


def _compress(
    plan: ChunkPlan, out: memoryview, compress: Compress, scratch: Scratch, base: Base | None
) -> Chunk:
    """Put the chunk's stored bytes at the start of `out`, where the fast codec writes by itself."""
    from ..format import codecs, differences

    data_type, (source, start, count) = _most_common_type(plan), plan.pieces[0]
    # Splitting into planes makes the copy, unless there is only one plane.
    if count == plan.length and codecs.width_of(data_type) > 1:
        data = bytes_of(source, start, count, scratch)
    else:
        data = _gather(plan, scratch.get("gathered", plan.length))
    scratch.lend("encoded", out)
    codec, parts = codecs.encode(data, data_type, compress, scratch)
    if ranges := base.ranges(plan.pieces) if base and parts else ():
        assert base is not None
        before = base.file.gather(ranges, plan.length, True, scratch.part(-1))
        changes = differences.encode(data, before, codecs.width_of(data_type), scratch.part(-2))
        if len(changes) < _WORTH_A_BASE * sum(map(len, parts)):
            codec, parts = DIFFERENCES, [changes]
    end = 0
    for part in (memoryview(one) for one in parts):
        if codec != EXPONENTS or part.obj is not out.obj:
            memory.copy(out[end : end + len(part)], part)
        end += len(part)
    ranges = ranges if codec == DIFFERENCES else ()
    return Chunk(plan.length, end, codec, core.checksum(out[:end]), ranges)


def _gather(plan: ChunkPlan, out: memoryview) -> memoryview:
    at = 0
    for source, start, count in plan.pieces:
        end, padded = at + count, at + aligned(count)
        if type(source) is Contiguous and count == source.nbytes < 4096:
            out[at:end] = source.memory
        else:
            source.read(start, out[at:end])
        out[end:padded] = _PADDING[: padded - end]
        at = padded
    return out[:at]


def _most_common_type(plan: ChunkPlan) -> ScalarType:
    sizes: dict[ScalarType, int] = {}
    for source, _, count in plan.pieces:
        sizes[source.data_type] = sizes.get(source.data_type, 0) + count
    return max(sizes, key=sizes.__getitem__)
