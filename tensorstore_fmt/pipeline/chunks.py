"""Checking, compressing and writing chunks on several threads.

Another thread may change a tensor at any time. So a checksum is taken of a private copy, and that
copy is what is written.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate

from ..format.descriptors import ALIGNMENT, CHUNK_BYTES, RAW, Chunk, Compress, aligned
from ..format.header import HEADER_BYTES
from ..format.tensors import Contiguous, Source, known_digest, read_and_hash
from ..runtime import core, memory
from ..runtime.coding import SPARE
from ..runtime.memory import PAGE, Scratch
from ..runtime.threads import OrderedPool, cores
from ..storage import OutputStream
from ..storage.appender import Appender
from .bases import Base
from .cutting import PADDING, ChunkPlan, plan_chunks

# Long writes keep a disk busy. The page cache does better with half of that.
_CHUNKS_IN_A_WRITE = 4
# Writes that end inside one of its own blocks slow a virtual disk down by a tenth.
_WRITE_UNIT = 128 << 10
# These keep a save under 64 MiB on any machine. A base's bytes take three times the memory.
_MAX_THREADS, _MAX_CHUNKS_UNDER_WAY = 12, 16
_WRITES_UNDER_WAY = 4


def write_chunks(
    head: bytes, sources: list[Source], output: OutputStream, compress: Compress, base: Base | None
) -> list[Chunk]:
    """Write the header and the data, and give the table of chunks."""
    direct = output if isinstance(output, Appender) and output.is_direct else None
    if not compress and (image := _image_of(sources)):
        return _write_image(head, plan_chunks(sources), output, direct, image)
    return _write_batches(head, plan_chunks(sources), output, direct, compress, base)


def stored_lengths(plans: list[ChunkPlan], compress: Compress) -> Iterator[int]:
    scratch, fill = Scratch(), _filler(compress, None)
    out = scratch.get("batch", CHUNK_BYTES + SPARE)
    return (fill(plan, out, scratch).stored_length for plan in plans)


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
    table, fill = list[Chunk](), _filler(compress, base)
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
    size = min(step * CHUNK_BYTES, offsets[-1]) + room + bool(compress) * SPARE

    def fill_and_write(number: int, scratch: Scratch) -> None:
        buffer, rows = scratch.get("batch", size), []
        start = end = room if compress else offsets[number * step] % unit
        for plan in plans[number * step : (number + 1) * step]:
            rows.append(fill(plan, buffer[end:], scratch))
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
            image[end + count : end + aligned(count)] = PADDING[: -count % ALIGNMENT]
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


def _filler(compress: Compress, base: Base | None) -> Callable[..., Chunk]:
    """What puts a chunk's stored bytes at the start of a buffer."""
    if not compress:
        return _copy
    from .compressing import compress_chunk  # It imports numpy and zstd.

    return partial(compress_chunk, compress, base)


def _copy(plan: ChunkPlan, out: memoryview, scratch: Scratch) -> Chunk:
    if plan.is_one_piece:
        checksum = core.checksum_of(read_and_hash(*plan.pieces[0][:2], out[: plan.length]))
    else:
        checksum = core.checksum(plan.gather(out))
    return Chunk(plan.length, plan.length, RAW, checksum)
