"""The manifest as bytes and as values, with the rules for its tables. `decoding` has the tree's."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import msgpack
from xxhash import xxh3_128

from ..errors import CorruptFile, LimitExceeded
from ..runtime import core
from ..vocabulary.encoding import EMPTY_TOKENS, TEMPLATES
from . import header, limits
from .descriptors import (
    ALIGNMENT,
    DIFFERENCES,
    EXPONENTS,
    MAX_BASE_RANGES,
    MAX_CHUNK_BYTES,
    MAX_DIMS,
    PLANES,
    RAW,
    ZEROS,
    BaseRanges,
    Chunk,
    OtherFiles,
    ScalarType,
    TensorDescriptor,
    TensorList,
)

COMPRESSION, REFERENCES, SHARDS, OBJECTS = "compression", "references", "shards", "objects"
FAST_CODEC, GRIDS, FROM_A_BASE, FOLDER = "exponents", "grids", "differences", "folder"
BASE_TENSORS = "base_tensors"
_FEATURES = {COMPRESSION, REFERENCES, SHARDS, OBJECTS, FAST_CODEC, GRIDS, FROM_A_BASE}
FEATURES_OF_1_2 = {FOLDER, BASE_TENSORS, TEMPLATES, EMPTY_TOKENS}
_FEATURES |= FEATURES_OF_1_2
PACKED_FILES = "tensorstore_fmt.files"
"""The key in the metadata under which a model's small files lie."""
FEATURES_OF_CODEC = {
    RAW: (),
    ZEROS: (COMPRESSION,),
    PLANES: (COMPRESSION,),
    EXPONENTS: (COMPRESSION, FAST_CODEC),
    DIFFERENCES: (COMPRESSION, FROM_A_BASE),
}
_SCALAR_TYPES = {int(member): member for member in ScalarType}
_MAX_SIZE = (1 << 63) - 1
_FREE_INFLATION = 1024
# About what Python needs for an array, for a map, and for what an array with each tag becomes.
AS_TENSORS = "Store long lists of numbers as tensors or arrays."
_ARRAY_BYTES, _MAP_BYTES = 64, 128
_NODE_BYTES = dict.fromkeys(("list", "tuple", "dict", "size", "dtype", "device"), 128)
_NODE_BYTES |= dict.fromkeys(("ordered", "counter", "object"), 256) | {"set": 512, "frozenset": 512}
_FREE_PARSING = 16
_PIECE = 16 << 10
# Less than a shard takes in a manifest without copies, whose limit then bounds both kinds alike.
_COPY_BYTES = 16
_NOT_IN_A_NAME = re.compile(r"[\x00-\x1f\\:]")


class FormatViolation(Exception):
    """A rule of the format is broken. The reader adds the file's name."""

    def in_file(self, name: str) -> CorruptFile:
        return CorruptFile(f"{name} is not a valid .tsf file: {self}.")


class Pieces(NamedTuple):
    """A manifest's bytes, which can be gone through several times without being held whole."""

    size: int
    read: Callable[[], Iterable[memoryview]]


class Replicas(NamedTuple):
    """The tensors that were not the same on all the ranks that held them."""

    world_size: int
    rows: Sequence[tuple[int, int, int]]
    """A rank, a tensor's number, and the number of the tensor that takes its place on that rank."""


class BaseFile(NamedTuple):
    """The file that another one holds differences from."""

    location: str
    """Empty if the base did not lie in that file's directory, or below it."""
    digest: bytes
    name: str
    """What it was called, for messages."""


@dataclass(frozen=True)
class Manifest:
    """What follows the data in a file: where each chunk and tensor lies, and the tree's nodes."""

    features: list[str]
    chunks: list[Chunk]
    lists: list[TensorList]
    tree: Any
    metadata: Any = None
    vocabularies: Sequence[Any] = ()
    clock: tuple[float, float] | None = None
    """For retention by the hour: when the directory's clock started, and when this was saved."""
    replicas: Replicas | None = None
    copies: Mapping[int, OtherFiles] = field(default_factory=dict)
    """By a list's position, the further files that have tensors of its shapes in its places."""
    base: BaseFile | None = None
    folder: Any = None
    """As it is stored. `folders` has its rules."""

    @cached_property
    def copies_by_number(self) -> list[OtherFiles]:
        return _by_number(self.lists, self.copies)

    def all_lists(self) -> Iterator[TensorList]:
        """Each list, and after it each of its copies."""
        for position, entry in enumerate(self.lists):
            yield entry
            for location, digest in self.copies.get(position, ()):
                yield replace(entry, location=location, digest=digest)

    def files(self) -> dict[str, list[tuple[bytes, list[TensorList]]]]:
        """For each file that is referred to, the digests that it must have and the lists in it."""
        groups: dict[int, tuple[OtherFiles, list[TensorList]]] = {}
        found: dict[str, list[tuple[bytes, list[TensorList]]]] = {}
        for position, entry in enumerate(self.lists):
            if entry.location:
                found.setdefault(entry.location, []).append((entry.digest, [entry]))
            if others := self.copies.get(position):
                groups.setdefault(id(others), (others, []))[1].append(entry)
        for others, lists in groups.values():
            for location, digest in others:
                found.setdefault(location, []).append((digest, lists))
        return found


def encode(manifest: Manifest, name: str, containers: int = 0) -> bytes:
    """Refuses what the reader would. `containers` is how many the tree has."""
    fields: dict[str, Any] = {
        "features": manifest.features,
        "chunks": [chunk if chunk.ranges else chunk[:4] for chunk in manifest.chunks],
        "lists": [_encode_list(tensors) for tensors in manifest.lists],
        "tree": manifest.tree,
        "metadata": manifest.metadata,
        "vocabularies": manifest.vocabularies,
    }
    if manifest.clock is not None:
        fields["clock"] = manifest.clock
    if manifest.base is not None:
        fields["base"] = manifest.base
    if manifest.folder is not None:
        fields["folder"] = manifest.folder
    if manifest.replicas is not None:
        fields["replicas"] = manifest.replicas
    groups: dict[int, int] = {}
    if GRIDS in manifest.features:
        fields["copies"] = []
    for position, others in manifest.copies.items():
        if id(others) not in groups:
            groups[id(others)] = len(groups)
            fields["copies"].append(others)
        fields["lists"][position]["copies"] = groups[id(others)]
    try:
        data: bytes = msgpack.packb(fields)
    except MemoryError as error:
        error.add_note(f"There was no memory left for the manifest of {name}. {AS_TENSORS}")
        raise
    check_size(len(data) + _size_of_copies(manifest.lists, manifest.copies), name)
    tensors = sum(len(entry.tensors) for entry in manifest.lists)
    if (containers * 9 + tensors) * _ARRAY_BYTES > limits.current().parsed_bytes:
        _unpack(Pieces(len(data), lambda: [memoryview(data)]), name)
    _check_inflation(manifest.chunks, name)
    return data


def _encode_list(tensors: TensorList) -> dict[str, Any]:
    return {
        "location": tensors.location,
        "digest": tensors.digest,
        "byte_offset": tensors.byte_offset,
        "byte_length": tensors.byte_length,
        "tensors": [(t.dims, t.data_type, t.byte_offset, t.byte_length) for t in tensors.tensors],
    }


def hashes(pieces: Iterable[memoryview]) -> tuple[int, bytes]:
    """A manifest's checksum, and the digest by which its file is known."""
    running, start = xxh3_128(), b""
    for piece in pieces:
        running.update(piece)
        start += piece[: core.SHORTEST - len(start)]
    if len(start) < core.SHORTEST:
        return core.checksum(memoryview(start)), running.digest()
    return core.checksum_of(running.intdigest()), running.digest()


def _by_number(lists: list[TensorList], copies: Mapping[int, OtherFiles]) -> list[OtherFiles]:
    return [copies.get(n, ()) for n, entry in enumerate(lists) for _ in entry.tensors]


def _size_of_copies(lists: list[TensorList], copies: Mapping[int, OtherFiles]) -> int:
    return _COPY_BYTES * sum((len(lists[n].tensors) + 1) * len(copies[n]) for n in copies)


def check_size(length: int, name: str) -> None:
    limits.check("manifest_bytes", length, f"The manifest of {name}")


def decode(data: Pieces, data_end: int, version: tuple[int, int], name: str) -> Manifest:
    """Read a manifest that starts at `data_end` and has passed its checksum."""
    try:
        fields = _unpack(data, name)
        features = _field(fields, "features", list)
        for feature in features:
            require(type(feature) is str, "a feature's name is not a string")
            if feature not in _FEATURES:
                raise header.too_new(name, version, f" with the feature {feature[:80]!r}")
        chunks = _decode_chunks(_field(fields, "chunks", list), data_end, features)
        _check_inflation(chunks, name)
        lists = [_decode_list(entry, features) for entry in _field(fields, "lists", list)]
        end = header.HEADER_BYTES
        for own in (tensors for tensors in lists if not tensors.location):
            require(own.byte_offset >= end, "a list overlaps the header or the list before it")
            end = own.byte_offset + own.byte_length
        held = header.HEADER_BYTES + sum(chunk.length for chunk in chunks)
        require(end <= held, "a list reaches past the end of the data")
        require("tree" in fields and "metadata" in fields, "its tree or its metadata is missing")
        vocabularies = _field(fields, "vocabularies", list)
        clock = _decode_clock(fields.get("clock"))
        base = _decode_base(fields.get("base")) if FROM_A_BASE in features else None
        copies = _decode_copies(fields, lists) if GRIDS in features else {}
        check_size(data.size + _size_of_copies(lists, copies), name)
        replicas = _decode_replicas(fields.get("replicas"), lists, copies)
        folder = _field(fields, "folder", list) if FOLDER in features else None
    except FormatViolation as violation:
        raise violation.in_file(name) from None
    tree, metadata = fields["tree"], fields["metadata"]
    return Manifest(
        features, chunks, lists, tree, metadata, vocabularies, clock, replicas, copies, base, folder
    )


def require(condition: object, problem: str) -> None:
    if not condition:
        raise FormatViolation(problem)


def is_size(value: object) -> bool:
    return type(value) is int and 0 <= value <= _MAX_SIZE


def decode_dims(dims: Any, itemsize: int) -> tuple[int, ...]:
    if type(dims) is not list or len(dims) > MAX_DIMS:
        raise FormatViolation(f"dims are not a list of at most {MAX_DIMS} sizes")
    # Zeros are left out of the product, because strides are computed from the other sizes.
    extent = itemsize
    for size in dims:
        if type(size) is not int or size < 0:
            raise FormatViolation("a dimension is not a size")
        extent *= size or 1
    if extent > _MAX_SIZE:
        raise FormatViolation("a tensor's dims overflow")
    return tuple(dims)


def decode_scalar_type(code: Any) -> ScalarType:
    if type(code) is not int or code not in _SCALAR_TYPES:
        raise FormatViolation("a data type is not one of the format's")
    return _SCALAR_TYPES[code]


def is_location(location: str) -> bool:
    """Whether it is a relative path that stays inside its directory on every system."""
    return (
        len(location.encode()) <= 1024
        and not _NOT_IN_A_NAME.search(location)
        and all(part.strip(". ") for part in location.split("/"))
    )


def _unpack(data: Pieces, name: str) -> Any:
    cost, allowed = 0, limits.current()

    def count_array(items: list[Any]) -> list[Any]:
        nonlocal cost
        cost += _ARRAY_BYTES
        if items and type(items[0]) is str:
            cost += _NODE_BYTES.get(items[0], 0)
        return items

    def count_map(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
        nonlocal cost
        cost += _MAP_BYTES
        return _unique_keys(pairs)

    def piece_by_piece(step: Callable[[Any], Any], **options: Any) -> Any:
        unpacker, fed = msgpack.Unpacker(max_buffer_size=data.size + 1, read_size=1, **options), 0
        for piece in (w[at : at + _PIECE] for w in data.read() for at in range(0, len(w), _PIECE)):
            unpacker.feed(piece)
            fed += len(piece)
            with suppress(msgpack.OutOfData):
                value = step(unpacker)
                if unpacker.tell() < data.size:
                    raise msgpack.ExtraData(None, None)
                return value
            if (excess := cost - _FREE_PARSING * fed) > allowed.parsed_bytes:
                allowed.check("parsed_bytes", excess, f"The memory for the manifest of {name}")
        raise msgpack.OutOfData

    try:
        # msgpack makes a list of the declared length before it reads the items. Skipping through
        # first allocates nothing, and shows that every declared length is real.
        piece_by_piece(msgpack.Unpacker.skip)
        hooks: dict[str, Any] = {"object_pairs_hook": count_map, "ext_hook": _no_ext}
        if data.size * _MAP_BYTES > allowed.parsed_bytes:  # No byte costs more than an empty map.
            hooks["list_hook"] = count_array
        sizes = {"max_ext_len": 0, "max_map_len": data.size}
        return piece_by_piece(msgpack.Unpacker.unpack, **hooks, **sizes)
    except msgpack.StackError:
        raise LimitExceeded(f"The manifest of {name} nests too deeply to be read.") from None
    except (ValueError, msgpack.UnpackException) as error:
        raise FormatViolation(
            f"its manifest is not well-formed msgpack ({type(error).__name__})"
        ) from None


def _no_ext(code: int, data: bytes) -> None:
    raise FormatViolation("its manifest has a msgpack extension type")


def _unique_keys(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    fields = dict(pairs)
    require(len(fields) == len(pairs), "a map in its manifest has the same key twice")
    return fields


def _field(fields: Any, key: str, kind: type) -> Any:
    if type(fields) is not dict or type(fields.get(key)) is not kind:
        raise FormatViolation(f"the field {key!r} is missing or is not of type {kind.__name__}")
    return fields[key]


def _decode_clock(clock: Any) -> tuple[float, float] | None:
    if clock is None:
        return None
    is_pair = type(clock) is list and len(clock) == 2
    require(is_pair and all(type(t) is float and 0 <= t < 1e15 for t in clock), "a bad clock")
    return clock[0], clock[1]


def _decode_base(row: Any) -> BaseFile:
    is_row = type(row) is list and tuple(map(type, row)) == (str, bytes, str)
    require(is_row and len(row[1]) == 16, "its base is missing or malformed")
    if row[0]:
        _check_location(row[0])
    return BaseFile(*row)


def _decode_ranges(row: list[Any]) -> BaseRanges:
    malformed, end = "a chunk's ranges in its base are malformed", 0
    require(len(row) > 4 and type(row[4]) is list and 0 < len(row[4]) <= MAX_BASE_RANGES, malformed)
    for one in row[4]:
        require(type(one) is list and len(one) == 3 and all(map(is_size, one)), malformed)
        require(end <= one[0] < one[0] + one[2] <= row[0], malformed)
        end = one[0] + one[2]
    return tuple(map(tuple, row[4]))


def _decode_copies(fields: dict[str, Any], lists: list[TensorList]) -> dict[int, OtherFiles]:
    groups, copies = [], {}
    malformed = "its copies are malformed"
    for group in _field(fields, "copies", list):
        require(type(group) is list, malformed)
        for row in group:
            require(type(row) is list and tuple(map(type, row)) == (str, bytes), malformed)
            require(len(row[1]) == 16, malformed)
            _check_location(row[0])
        require(len(dict(group)) == len(group), "a list has two copies in one file")
        groups.append(tuple(map(tuple, group)))
    for position, entry in enumerate(fields["lists"]):
        if (number := entry.get("copies")) is not None:
            require(
                is_size(number) and number < len(groups) and lists[position].location, malformed
            )
            copies[position] = groups[number]
    return copies


def _check_location(location: str) -> None:
    if not is_location(location):
        raise FormatViolation(f"the location {location[:200]!r} leaves its directory")


def _decode_replicas(
    field: Any, lists: list[TensorList], copies: Mapping[int, OtherFiles]
) -> Replicas | None:
    if field is None:
        return None
    malformed = "its replicas are malformed"
    require(type(field) is list and len(field) == 2 and type(field[1]) is list, malformed)
    require(is_size(field[0]), malformed)
    shapes = [(t.dims, t.data_type) for entry in lists for t in entry.tensors]
    others = _by_number(lists, copies)
    for row in field[1]:
        require(type(row) is list and len(row) == 3 and all(map(is_size, row)), malformed)
        require(row[0] < field[0] and max(row[1:]) < len(shapes), "a replica is out of range")
        require(not (others[row[1]] or others[row[2]]), "a replica has copies")
        require(shapes[row[1]] == shapes[row[2]], "a replica has another shape than its tensor")
    rows = list(map(tuple, field[1]))
    require(len({row[:2] for row in rows}) == len(rows), "a rank has two replicas of one tensor")
    require(len({row[2] for row in rows}) == len(rows), "a tensor is a replica twice")
    return Replicas(field[0], rows)


def _decode_chunks(rows: list[Any], data_end: int, features: list[str]) -> list[Chunk]:
    chunks = []
    for number, row in enumerate(rows):
        if type(row) is not list or len(row) < 4 or not all(map(is_size, row[:3])):
            raise FormatViolation(f"chunk {number} is not a row of four numbers")
        chunk = Chunk(row[0], row[1], row[2], row[3])
        if type(chunk.checksum) is not int or chunk.checksum < 0:
            raise FormatViolation(f"chunk {number} has no checksum")
        if not 0 < chunk.length <= MAX_CHUNK_BYTES or chunk.length % ALIGNMENT:
            raise FormatViolation(
                f"the length of chunk {number} is not a multiple of 64 up to 16 MiB"
            )
        if not chunk.fits_codec():
            raise FormatViolation(
                f"chunk {number} has an unknown codec, or the wrong stored length for it"
            )
        for feature in FEATURES_OF_CODEC[chunk.codec]:
            if feature not in features:
                raise FormatViolation(
                    f"chunk {number} is compressed, and the feature {feature!r} is not declared"
                )
        chunks.append(
            chunk._replace(ranges=_decode_ranges(row)) if row[2] == DIFFERENCES else chunk
        )
    stored = sum(chunk.stored_length for chunk in chunks)
    require(header.HEADER_BYTES + stored == data_end, "its chunks do not add up to its data")
    return chunks


def _check_inflation(chunks: list[Chunk], name: str) -> None:
    """Differences are weighed against their base, once that is open."""
    length = sum(chunk.length for chunk in chunks if not chunk.ranges)
    check_inflation(length, [sum(chunk.stored_length for chunk in chunks)], name)


def check_inflation(length: int, stored: Iterable[int], name: str) -> None:
    """Refuse `length` bytes from too few stored ones, looking at no more of those than needed."""
    allowed, sizes = limits.current().inflated_bytes, iter(stored)
    while length > allowed and (size := next(sizes, None)) is not None:
        length -= _FREE_INFLATION * size
    limits.check("inflated_bytes", length, f"The bytes that {name} expands to")


def _decode_list(fields: Any, features: list[str]) -> TensorList:
    location, digest = _field(fields, "location", str), _field(fields, "digest", bytes)
    offset, length = _field(fields, "byte_offset", int), _field(fields, "byte_length", int)
    require(is_size(offset) and is_size(length), "a list's offset or length is not a size")
    require(offset % ALIGNMENT == 0, "a list is not aligned to 64 bytes")
    require(len(digest) == (16 if location else 0), "a list's digest has the wrong length")
    if location:
        require(REFERENCES in features, "it refers to a file, and that feature is not declared")
        _check_location(location)
    tensors, end = [], 0
    for row in _field(fields, "tensors", list):
        if type(row) is not list or len(row) < 4:
            raise FormatViolation("a descriptor is not a row of four fields")
        data_type = decode_scalar_type(row[1])
        dims = decode_dims(row[0], data_type.itemsize)
        start, size = row[2], row[3]
        if type(size) is not int or size != prod(dims) * data_type.itemsize:
            raise FormatViolation("a tensor's byte length does not agree with its dims")
        if type(start) is not int or start < end or start % ALIGNMENT:
            raise FormatViolation(
                "a tensor is not aligned to 64 bytes, or overlaps the one before it"
            )
        end = start + size
        tensors.append(TensorDescriptor(dims, data_type, start, size))
    require(end <= length, "a tensor reaches past the end of its list")
    return TensorList(tuple(tensors), location, offset, length, digest)
