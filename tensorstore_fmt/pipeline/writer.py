"""Writing a file front to back: header, chunks, manifest, footer."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import groupby

from ..format import header, manifest
from ..format.descriptors import (
    DIFFERENCES,
    RAW,
    Chunk,
    Compress,
    OtherFiles,
    TensorDescriptor,
    TensorList,
    aligned,
    checked_compress,
)
from ..format.encoding import EncodedTree, renumbered
from ..format.tensors import Reference, Source
from ..runtime.threads import check_cancelled, shielded
from ..storage import OutputStream, Store, WriteOptions
from ..storage.retries import repeat_if_lost
from . import bases
from .base_tensors import BaseTensors
from .bases import Base, BaseAt
from .chunks import stored_lengths, write_chunks
from .cutting import plan_chunks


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
    """Commit what `write_stream` gives to a path."""
    size = sum(source.nbytes for source in encoded.sources if type(source) is not Reference)
    options = WriteOptions(durable, exclusive, size)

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
    """Encode a `.tsf` file to an output that the caller owns. Nothing else encodes one."""
    lists, numbers, copies = _lay_out(encoded.sources, encoded.groups)
    own = [source for source in encoded.sources if not isinstance(source, Reference)]
    compress = checked_compress(compress) or base is not None
    is_new = compress is True or base or encoded.features - {manifest.SHARDS} or encoded.replicas
    by_tensors = base is not None and isinstance(base.file, BaseTensors)
    is_newest = encoded.folder or encoded.has_places or by_tensors
    is_newest = is_newest or encoded.features & manifest.FEATURES_OF_1_2
    head = header.encode_header(minor=2 if is_newest else 1 if is_new else 0)
    chunks = write_chunks(head, own, output, compress, base)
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
    plans, lists = plan_chunks(own), _lay_out(encoded.sources, encoded.groups)[0]
    chunks = [Chunk(plan.length, plan.length, RAW, (1 << 64) - 1) for plan in plans]
    contents = manifest.Manifest([], chunks, lists, encoded.tree, None, encoded.vocabularies)
    manifest.encode(contents, name, encoded.containers)
    if compress:
        # A state that is nearly all zeros may expand more than a reader allows.
        sizes = stored_lengths(plans, compress)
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
