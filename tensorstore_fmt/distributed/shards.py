"""The sharded writer: each rank writes its shards and reports where, and rank 0 joins the reports.

`ShardedCheckpoints` and the writer for `torch.distributed.checkpoint` differ only in who decides
which rank writes what.

Most ranks of a large job write shards of the same shapes to the same addresses of their own files.
Their reports say that in equal bytes, so rank 0 reads it once for them all.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import msgpack
import numpy as np

from ..checkpoints.coordinator import Sources
from ..checkpoints.incremental import WORTH_A_REFERENCE, DataFiles
from ..format.decoding import decode_tree
from ..format.descriptors import ScalarType
from ..format.encoding import EncodedTree
from ..format.manifest import OBJECTS, Manifest
from ..format.tensors import Contiguous, Reference, Source, TensorOptions
from ..format.tree import Dense, Sharded

Offsets = tuple[int, ...]
Shard = tuple[Offsets, Source | Reference]
Repeated = tuple[tuple[Offsets, ...], Reference]
"""A shard in each of a reference's files."""

_TYPES = {int(kind): kind for kind in ScalarType}


class ShardName(NamedTuple):
    tensor: Hashable
    """A plain value by which rank 0 knows the whole tensor."""
    offsets: Offsets
    label: str
    """For whoever looks into the rank's file alone."""
    in_bulk: bool = False
    """Other ranks probably have one like it. These come first among a rank's shards."""


@dataclass(frozen=True)
class RankData:
    """What one rank writes: shards of the tensors that all have, and a tree that is its own."""

    names: Sequence[ShardName]
    shards: Sources
    own: EncodedTree
    own_label: str
    inline_bytes: int = 0
    """So many bytes of its own tensors go beside the manifest, and not into the rank's file."""

    @property
    def sources(self) -> Sources:
        return (*self.shards, *self.own.sources)

    @cached_property
    def in_bulk(self) -> int:
        return sum(name.in_bulk for name in self.names)


def write_shards(rank: RankData, data: DataFiles, location: str) -> Any:
    """Write the rank's file, and give the report for rank 0."""
    sources = rank.sources
    labels = [name.label for name in rank.names] + [rank.own_label] * len(rank.own.sources)
    chosen: dict[tuple[int, str], Any] = {}
    allowance = rank.inline_bytes
    for position, source in enumerate(sources):
        if position >= len(rank.names) and source.nbytes <= allowance:
            allowance -= source.nbytes
        elif source.nbytes >= WORTH_A_REFERENCE or position < rank.in_bulk:
            chosen[position, labels[position]] = source
    written: Sources
    if data.incremental:
        written = data.deduplicate(list(chosen.values()), location, least=0)
    else:
        written = data.write(chosen, location)
    stored = list(sources)
    for (position, _), reference in zip(chosen, written, strict=True):
        stored[position] = reference
    return report(rank, stored)


def report(rank: RankData, stored: Sources) -> Any:
    """Plain values that say where each of the rank's sources lies, or else hold its bytes."""
    bulk, single = rank.names[: rank.in_bulk], rank.names[rank.in_bulk :]
    files, rows = _encode_locations(stored[: len(bulk)])
    layout = msgpack.packb([[name.tensor for name in bulk], rows])
    offsets = np.array([at for name in bulk for at in name.offsets], np.int64).tobytes()
    others = [name[:2] for name in single], _encode_locations(stored[len(bulk) :])
    return (layout, files, offsets), *others, rank.own.packed_nodes()


class Collected(NamedTuple):
    shards: defaultdict[Any, list[Shard]]
    """By tensor."""
    repeated: defaultdict[Any, list[Repeated]]
    own: list[Any]
    """Each rank's own tree, ready to be encoded again."""


def collect_shards(reports: Iterable[Any]) -> Collected:
    found = Collected(defaultdict(list), defaultdict(list), [])
    alike = defaultdict(list)
    for (layout, files, offsets), names, locations, nodes in reports:
        alike[layout].append((files, offsets))
        stored = _decode_locations(*locations)
        for (tensor, at), shard in zip(names, stored, strict=False):
            found.shards[tensor].append((at, shard))
        tree, metadata, vocabularies = msgpack.unpackb(nodes)
        manifest = Manifest([OBJECTS], [], [], tree, metadata, vocabularies)
        found.own.append(decode_tree(manifest, _OwnTensors(list(stored)), "A rank's tree")[0])
    for layout, ranks in alike.items():
        for tensor, repeated in _repeated(layout, *zip(*ranks, strict=True)):
            found.repeated[tensor].append(repeated)
    return found


def _repeated(
    layout: bytes, files: Sequence[Any], offsets: Sequence[bytes]
) -> Iterator[tuple[Any, Repeated]]:
    """By tensor, the shards of the ranks that have this layout."""
    tensors, rows = msgpack.unpackb(layout, use_list=False)
    groups = [(first, tuple(others)) for first, *others in zip(*files, strict=True)]
    columns = np.frombuffer(b"".join(offsets), np.int64).reshape(len(offsets), -1).T.copy()
    known: dict[bytes, tuple[Offsets, ...]] = {}
    for tensor, (dims, code, file, start) in zip(tensors, rows, strict=True):
        own, columns = columns[: len(dims)], columns[len(dims) :]
        if (key := own.tobytes()) not in known:
            known[key] = tuple(map(tuple, own.T.tolist()))
        (location, digest), others = groups[file]
        yield tensor, (known[key], Reference(dims, _TYPES[code], location, digest, start, others))


def one_by_one(repeated: Iterable[Repeated]) -> Iterator[Shard]:
    for places, one in repeated:
        files = (one.location, one.digest), *one.also_in
        for offsets, (location, digest) in zip(places, files, strict=True):
            yield offsets, Reference(one.dims, one.data_type, location, digest, one.start)


def joined(
    dims: tuple[int, ...],
    data_type: ScalarType,
    options: TensorOptions,
    shards: Sequence[Shard],
    repeated: Sequence[Repeated] = (),
) -> Dense | Sharded:
    """One tensor for the manifest. Two that are made of the same shards are tied."""
    if 0 in dims:
        return Dense(Contiguous(dims, data_type, memoryview(b"")), None, options)
    if len(shards) == 1 and shards[0][1].dims == dims:
        return Dense(shards[0][1], id(shards[0][1]), options)
    return Sharded(dims, data_type, tuple(shards), options, tuple(repeated))


@dataclass(frozen=True)
class _OwnTensors:
    """The `TensorTable` of a rank's own tree."""

    descriptors: Sources

    def whole(self, number: int, options: TensorOptions) -> Dense | Sharded:
        found = self.descriptors[number]
        return joined(found.dims, found.data_type, options, [((), found)])

    def sharded(self, *node: Any) -> Any:
        raise AssertionError("A rank's own tree holds no grid of shards.")


def _encode_locations(tensors: Sources) -> tuple[list[Any], list[Any]]:
    """The files with their digests, and a row for each tensor."""
    files: dict[tuple[str, bytes], int] = {}
    rows: list[Any] = []
    for tensor in tensors:
        if isinstance(tensor, Reference):
            file = files.setdefault((tensor.location, tensor.digest), len(files))
            rows.append((tensor.dims, int(tensor.data_type), file, tensor.start))
        else:
            data = bytearray(tensor.nbytes)
            if data:
                tensor.read(0, memoryview(data))
            rows.append((tensor.dims, int(tensor.data_type), None, bytes(data)))
    return list(files), rows


def _decode_locations(files: Sequence[Any], rows: Sequence[Any]) -> Iterator[Source | Reference]:
    for dims, code, file, place in rows:
        if file is None:
            yield Contiguous(dims, _TYPES[code], memoryview(place))
        else:
            location, digest = files[file]
            yield Reference(dims, _TYPES[code], location, digest, place)
