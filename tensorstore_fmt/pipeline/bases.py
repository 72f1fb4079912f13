"""The base of a file of differences: matching tensors with it, and finding it again."""

import errno
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from ..errors import CorruptFile, MissingFile, UnsupportedValue, warn
from ..format import manifest
from ..format.decoding import decode_tree
from ..format.descriptors import MAX_BASE_RANGES, BaseRanges, aligned
from ..format.encoding import EncodedTree, numbered_paths
from ..format.header import HEADER_BYTES
from ..format.manifest import BaseFile, FormatViolation
from ..format.tensors import Source
from ..storage import Reader, Store
from .reader import ChunkReader

ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP)


@dataclass(frozen=True)
class Base:
    """A base that a writer has open."""

    file: ChunkReader
    record: BaseFile
    addresses: dict[int, int]
    """By the id of a source, where its counterpart starts."""

    def ranges(self, pieces: Sequence[tuple[Source, int, int]]) -> BaseRanges:
        """For a chunk of these pieces, each a tensor, its first byte and a count."""
        found: list[tuple[int, int, int]] = []
        at = 0
        for source, start, count in pieces:
            if (address := self.addresses.get(id(source))) is not None:
                first, origin, length = found[-1] if found else (0, 0, -1)
                if first + length == at and origin + length == address + start:
                    found[-1] = first, origin, length + aligned(count)
                else:
                    found.append((at, address + start, aligned(count)))
            at += aligned(count)
        return tuple(sorted(sorted(found, key=lambda one: -one[2])[:MAX_BASE_RANGES]))


@contextmanager
def open_for_writing(
    encoded: EncodedTree, store: Store, path: str, target: str | None
) -> Iterator[Base]:
    """The base at `path`, for a file at `target` if that is in a store of the same kind."""
    path, location = store.absolute(path), ""
    if target is not None:
        if (target := store.absolute(target)) == path:
            raise ValueError(f"{path} cannot be its own base. Save under another name.")
        folder = os.path.join(os.path.dirname(target), "")
        inside = path.removeprefix(folder).replace(os.sep, "/")
        location = inside if path.startswith(folder) and manifest.is_location(inside) else ""
    file = ChunkReader(store.open_reader(path))
    with closing(file.reader):
        if problem := _why_no_base(file):
            raise UnsupportedValue(
                f"{file.reader.name} cannot be a base, because it {problem}. Make a standalone "
                "file of it with `tsf pack`."
            )
        addresses = _match(encoded, file)
        if encoded.sources and not addresses:
            warn(
                f"No tensor has the name, shape and dtype of one in the base {file.reader.name}, "
                "so all are stored whole."
            )
        name = os.path.basename(path).encode(errors="replace").decode()
        yield Base(file, BaseFile(location, file.digest, name), addresses)


def _why_no_base(file: ChunkReader) -> str | None:
    if file.manifest.base is not None:
        return "holds differences itself"
    return "refers to other files" if manifest.REFERENCES in file.manifest.features else None


def _match(encoded: EncodedTree, file: ChunkReader) -> dict[int, int]:
    """A tensor's counterpart has its path, or else is the only one with its last key."""
    places = [
        (entry.byte_offset + tensor.byte_offset, tensor)
        for entry in file.manifest.lists
        for tensor in entry.tensors
    ]
    decode_tree(file.manifest, _Unread([tensor for _, tensor in places]), file.reader.name)
    by_path, by_key = dict(numbered_paths(file.manifest.tree)), defaultdict(list)
    for path, number in by_path.items():
        by_key[path[-1:]].append(number)
    addresses = {}
    for path, position in numbered_paths(encoded.tree):
        source = encoded.sources[position]
        candidates = [by_path[path]] if path in by_path else by_key[path[-1:]]
        for address, tensor in [places[candidates[0]]] if len(candidates) == 1 else ():
            if (tensor.dims, tensor.data_type) == (source.dims, source.data_type):
                addresses[id(source)] = address
    return addresses


@dataclass(frozen=True)
class _Unread:
    """A `TensorTable` with which a tree is only checked."""

    descriptors: Sequence[object]

    def whole(self, number: int, options: object) -> object:
        return self.descriptors[number]

    def sharded(self, *node: object) -> None:
        return None


def open_for_reading(
    file: ChunkReader, open_beside: Callable[[str], Reader], given: Callable[[], Reader] | None
) -> ChunkReader:
    """The base of `file`: the one that the caller has given, or else the one beside it."""
    assert file.manifest.base is not None
    location, digest, label = file.manifest.base
    start = f"{file.reader.name} holds differences from {(location or label)[:300]!r}"
    advice = "Give that file as base= or --base."
    if given is None and not location:
        raise MissingFile(f"{start}, which did not lie beside it. {advice}")
    try:
        base = ChunkReader(open_beside(location) if given is None else given())
    except OSError as error:
        if given is not None or error.errno not in ABSENT:
            raise
        raise MissingFile(f"{start}, which is missing. {advice}") from None
    except CorruptFile as error:
        raise type(error)(f"{start}, which cannot be read. {error}") from None
    try:
        if base.digest != digest:
            raise MissingFile(f"{start}, and {base.reader.name} has other content. {advice}")
        chunks = [chunk for chunk in file.manifest.chunks if chunk.ranges]
        ranges = (one for chunk in chunks for one in chunk.ranges)
        if problem := _why_no_base(base):
            raise FormatViolation(f"its base {problem}").in_file(file.reader.name)
        if not all(HEADER_BYTES <= address <= base.end - count for _, address, count in ranges):
            raise FormatViolation("a range lies outside its base").in_file(file.reader.name)
        sizes = file.reader.size, base.reader.size
        manifest.check_inflation(sum(chunk.length for chunk in chunks), sizes, file.reader.name)
    except BaseException:
        base.reader.close()
        raise
    return base
