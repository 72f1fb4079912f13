"""Writing a file front to back: header, chunks, manifest, footer."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import accumulate, groupby

from xxhash import xxh3_64

from ..format import header, manifest
from ..format.descriptors import (
    ALIGNMENT,
    CHUNK_BYTES,
    DIFFERENCES,
    OWNS_ITS_CHUNKS,
    RAW,
    Chunk,
    Compress,
    OtherFiles,
    ScalarType,
    TensorDescriptor,
    TensorList,
    aligned,
    checked_compress,
)
from ..format.encoding import EncodedTree, renumbered
from ..format.tensors import Contiguous, Reference, Source, bytes_of, known_digest, read_and_hash
from ..runtime import core, memory
from ..runtime.memory import Scratch
from ..runtime.threads import OrderedPool, check_cancelled, cores, shielded
from ..storage import OutputStream, Store, WriteOptions
from ..storage.retries import repeat_if_lost
from . import bases
from .base_tensors import BaseTensors
from .bases import Base, BaseAt

_PADDING = bytes(ALIGNMENT)
# Long writes keep a disk busy, and fill the page cache with huge pages, which are quicker to map.
_CHUNKS_IN_A_WRITE = 8
# Writes that end inside one of its own blocks slow a virtual disk down by a tenth.
_WRITE_UNIT = 128 << 10
# Compressing takes about 3 MiB for each chunk under way, and a plain save 8 MiB for each thread.
# These keep a save under 64 MiB on any machine.
_MAX_THREADS = 12
_MAX_THREADS_UNCOMPRESSED = 4
# Differences take longer to read, so they must be smaller than this share of the chunk alone.
_WORTH_A_BASE = 0.97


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
    compress: Compress = False,
    durable: bool = True,
    exclusive: bool = False,
    clock: tuple[float, float] | None = None,
    before_commit: Callable[[], object] = lambda: None,
    base: BaseAt | None = None,
) -> Written:
    """Commit a `.tsf` file. Every save, pack, conversion and shard is written by this function."""
    size = sum(source.nbytes for source in encoded.sources if type(source) is not Reference)

    options = WriteOptions(durable, exclusive, size, slow=bool(compress or base))

    def write() -> Written:
        beside = path if base and type(base[0]) is type(store) else None
        with (
            opened_base(encoded, base, beside) as opened,
            store.create(path, options) as output,
        ):
            written = write_stream(encoded, output, path, compress, clock, opened)
            if not exclusive:
                bases.before_replacing(store, path, written.digest)
            check_cancelled()
            before_commit()
            return written

    return shielded(lambda: repeat_if_lost(write))


def opened_base(
    encoded: EncodedTree, base: BaseAt | None, target: str | None = None
) -> AbstractContextManager[Base | None]:
    return nullcontext() if base is None else bases.open_for_writing(encoded, target, *base)


def write_stream(
    encoded: EncodedTree,
    output: OutputStream,
    name: str,
    compress: Compress,
    clock: tuple[float, float] | None = None,
    base: Base | None = None,
) -> Written:
    """The bytes of `write_file`, to an output that the caller owns."""
    lists, numbers, copies = _lay_out(encoded.sources, encoded.groups)
    own = [source for source in encoded.sources if not isinstance(source, Reference)]
    compress, plans = checked_compress(compress) or base is not None, _plan_chunks(own)
    is_new = compress is True or base or encoded.features - {manifest.SHARDS} or encoded.replicas
    by_tensors = base is not None and isinstance(base.file, BaseTensors)
    is_newest = encoded.folder or encoded.has_places or by_tensors
    is_newest = is_newest or encoded.features & manifest.FEATURES_OF_1_2
    head = header.encode_header(minor=2 if is_newest else 1 if is_new else 0)
    if compress:
        chunks = _write_compressed(head, plans, output, compress, base)
    elif image := _image_of(own):
        chunks = _write_image(head, plans, output, image)
    else:
        chunks = _write_raw(head, plans, output)
    codecs = {chunk.codec for chunk in chunks}
    features = sorted({one for codec in codecs for one in manifest.FEATURES_OF_CODEC[codec]})
    if any(tensors.location for tensors in lists):
        features.append(manifest.REFERENCES)
    features += sorted(encoded.features) + [manifest.FOLDER] * bool(encoded.folder)
    features += [manifest.BASE_TENSORS] * (by_tensors and DIFFERENCES in codecs)
    # Tensors in other files come after the file's own.
    tree = encoded.tree if len(own) == len(numbers) else renumbered(encoded.tree, numbers)
    if (replicas := encoded.replicas) is not None:
        rows = [(rank, numbers[one], numbers[other]) for rank, one, other in replicas.rows]
        replicas = replicas._replace(rows=rows)
    contents = manifest.Manifest(
        features,
        chunks,
        lists,
        tree,
        encoded.metadata,
        encoded.vocabularies,
        clock,
        replicas,
        copies,
        base.record if base and DIFFERENCES in codecs else None,
        encoded.folder,
    )
    data = manifest.encode(contents, name, encoded.containers)
    offset = header.HEADER_BYTES + sum(chunk.stored_length for chunk in chunks)
    checksum, digest = manifest.hashes([memoryview(data)])
    output.write(data + header.encode_footer(header.Footer(offset, len(data), checksum)))
    starts = [entry.byte_offset + t.byte_offset for entry in lists for t in entry.tensors]
    return Written(digest, [starts[number] for number in numbers])


def rehearse(encoded: EncodedTree, compress: Compress) -> None:
    """Raise the limit that writing would exceed. Tensors are read only as far as that takes."""
    name, own = "the checkpoint", [one for one in encoded.sources if not isinstance(one, Reference)]
    plans, lists = _plan_chunks(own), _lay_out(encoded.sources, encoded.groups)[0]
    chunks = [Chunk(plan.length, plan.length, RAW, (1 << 64) - 1) for plan in plans]
    contents = manifest.Manifest([], chunks, lists, encoded.tree, None, encoded.vocabularies)
    manifest.encode(contents, name, encoded.containers)
    if compress:
        # A state that is nearly all zeros may expand more than a reader allows.
        scratch = Scratch()
        sizes = (_compressed(plan, compress, scratch)[0].stored_length for plan in plans)
        manifest.check_inflation(sum(plan.length for plan in plans), sizes, name)


def _lay_out(
    sources: Sequence[Source | Reference], groups: Sequence[int]
) -> tuple[list[TensorList], list[int], dict[int, OtherFiles]]:
    """The file's lists, each source's number among the tensors of them all, and their copies."""
    own = [(n, source) for n, source in enumerate(sources) if not isinstance(source, Reference)]
    lists: list[TensorList] = []
    copies = {}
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
        if isinstance(first := sources[positions[0]], Reference) and first.also_in:
            copies[len(lists)] = first.also_in
        lists.append(elsewhere)
    numbers = [0] * len(sources)
    for number, position in enumerate(order):
        numbers[position] = number
    return lists, numbers, copies


def _lists_elsewhere(
    sources: Sequence[Source | Reference],
) -> Iterator[tuple[list[int], TensorList]]:
    # Tensors in one list never overlap, so each further use of the same bytes needs another list.
    uses: Counter[tuple[str, int]] = Counter()
    by_list: defaultdict[tuple[str, bytes, int, int], list[tuple[int, int, Reference]]]
    by_list = defaultdict(list)
    for position, source in enumerate(sources):
        if isinstance(source, Reference):
            place = source.location, source.start
            by_list[source.location, source.digest, id(source.also_in), uses[place]].append(
                (source.start, position, source)
            )
            uses[place] += 1
    for (location, digest, _, _), members in by_list.items():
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
class ChunkPlan:
    """What one chunk is made of."""

    length: int = 0
    pieces: list[tuple[Source, int, int]] = field(default_factory=list)
    """(tensor, first byte, byte count) for each piece, which is then padded to 64 bytes."""

    @property
    def is_one_piece(self) -> bool:
        """Whether it is one of a tensor's chunks, whose digest has this chunk's checksum in it."""
        return self.pieces[0][2] == self.length >= core.SHORTEST


def _plan_chunks(sources: list[Source]) -> list[ChunkPlan]:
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


# Another thread may change a tensor at any time. So a checksum is taken of a private copy, and that
# copy is what is written. Each thread prepares its bytes, and then writes them in its turn.


def _write_raw(head: bytes, plans: list[ChunkPlan], output: OutputStream) -> list[Chunk]:
    """All writes but the last are of whole pages, which a disk can take straight from the copy."""
    table: list[Chunk] = []
    offsets = list(accumulate((plan.length for plan in plans), initial=len(head)))
    step = min(max(len(plans) // 8, 1), _CHUNKS_IN_A_WRITE)
    threads = min(max(cores(), 2), _MAX_THREADS_UNCOMPRESSED) if step > 1 else 1
    pool, unwritten = OrderedPool(-(-len(plans) // step), threads), head
    # For a small file, threads and fresh pages would cost more than the copy.
    size = min(step * CHUNK_BYTES, offsets[-1]) + _WRITE_UNIT
    only_buffer = memoryview(bytearray(size)) if threads == 1 else None

    def prepare_and_write(number: int, scratch: Scratch) -> None:
        buffer = only_buffer or scratch.get("batch", size)
        end, rows = offsets[number * step] % _WRITE_UNIT, []
        for plan in plans[number * step : (number + 1) * step]:
            checksum = _gather_and_check(plan, buffer[end : end + plan.length])
            rows.append(Chunk(plan.length, plan.length, RAW, checksum))
            end += plan.length

        def append() -> None:
            nonlocal unwritten
            buffer[: len(unwritten)] = unwritten
            output.write(buffer[: end - end % _WRITE_UNIT])
            unwritten = bytes(buffer[end - end % _WRITE_UNIT : end])
            table.extend(rows)

        pool.in_turn(number, append)

    pool.run(prepare_and_write)
    output.write(unwritten)
    return table


def _image_of(sources: list[Source]) -> memoryview | None:
    """The staging buffer up to the data's end, if it has these tensors at their addresses."""
    buffer, end = None, header.HEADER_BYTES
    for source in sources:
        staged = source.staged if type(source) is Contiguous else None
        if staged is None or staged.at != end or not (buffer is None or staged.buffer is buffer):
            return None
        buffer, end = staged.buffer, end + aligned(source.nbytes)
    return buffer and buffer[:end]


def _write_image(
    head: bytes, plans: list[ChunkPlan], output: OutputStream, image: memoryview
) -> list[Chunk]:
    """The private copy exists already, and most of its checksums do."""
    table: list[Chunk] = []
    written, end = 0, len(head)
    image[:end] = head
    for plan in plans:
        first = end
        for _, _, count in plan.pieces:
            image[end + count : end + aligned(count)] = _PADDING[: -count % ALIGNMENT]
            end += aligned(count)
        digest = known_digest(*plan.pieces[0][:2]) if plan.is_one_piece else None
        checksum = core.checksum(image[first:end]) if digest is None else core.checksum_of(digest)
        table.append(Chunk(plan.length, plan.length, RAW, checksum))
        if end - written >= (step := _CHUNKS_IN_A_WRITE * CHUNK_BYTES):
            check_cancelled()
            output.write(image[written : written + step])
            written += step
    output.write(image[written:])
    return table


def _write_compressed(
    head: bytes, plans: list[ChunkPlan], output: OutputStream, compress: Compress, base: Base | None
) -> list[Chunk]:
    table: list[Chunk] = []
    most = _MAX_THREADS if base is None else _MAX_THREADS // 3
    threads = min(cores(), most)
    # Threads wait for their turns less if they take several chunks at a time.
    step = max(min(most // threads, len(plans) // 8, 3), 1)
    pool = OrderedPool(-(-len(plans) // step), threads)

    def prepare_and_write(number: int, scratch: Scratch) -> None:
        batch = enumerate(plans[number * step : (number + 1) * step])
        prepared = [_compressed(plan, compress, scratch.part(n), base) for n, plan in batch]

        def append() -> None:
            for row, parts in prepared:
                for part in parts:
                    output.write(part)
                table.append(row)

        pool.in_turn(number, append)

    output.write(head)
    pool.run(prepare_and_write)
    return table


def _compressed(
    plan: ChunkPlan, compress: Compress, scratch: Scratch, base: Base | None = None
) -> tuple[Chunk, list[bytes | memoryview]]:
    from ..format import codecs, differences

    data_type, (source, start, count) = _most_common_type(plan), plan.pieces[0]
    # Splitting into planes makes the copy, unless there is only one plane.
    in_place = count == plan.length and codecs.width_of(data_type) > 1
    out = scratch.get("gathered", CHUNK_BYTES)
    data = bytes_of(source, start, count, scratch) if in_place else _gather(plan, out)
    codec, parts = codecs.encode(data, data_type, compress, scratch)
    if ranges := base.ranges(plan.pieces) if base and parts else ():
        assert base is not None
        before = base.file.gather(ranges, plan.length, True, scratch.part(-1))
        changes = differences.encode(data, before, codecs.width_of(data_type), scratch.part(-2))
        if len(changes) < _WORTH_A_BASE * sum(map(len, parts)):
            codec, parts = DIFFERENCES, [changes]
    if codec == RAW and data.obj is not out.obj:
        memory.copy(out[:count], data)
        parts = [out[:count]]
    if len(parts) == 1:
        checksum = core.checksum(memoryview(parts[0]))
    else:
        running = xxh3_64()
        for part in parts:
            running.update(part)
        checksum = running.intdigest()
    ranges = ranges if codec == DIFFERENCES else ()
    return Chunk(plan.length, sum(map(len, parts)), codec, checksum, ranges), parts


def _gather_and_check(plan: ChunkPlan, out: memoryview) -> int:
    if plan.is_one_piece:
        return core.checksum_of(read_and_hash(*plan.pieces[0][:2], out))
    return core.checksum(_gather(plan, out))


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
