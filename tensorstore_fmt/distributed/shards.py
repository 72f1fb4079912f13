"""The sharded writer: each rank writes its shards and reports where, and rank 0 joins the reports.

`ShardedCheckpoints` and the writer for `torch.distributed.checkpoint` differ only in who decides
which rank writes what.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack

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

_TYPES = {int(kind): kind for kind in ScalarType}


class ShardName(NamedTuple):
    tensor: Hashable
    """A plain value by which rank 0 knows the whole tensor."""
    offsets: Offsets
    label: str
    """For whoever looks into the rank's file alone."""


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


def write_shards(rank: RankData, data: DataFiles, location: str) -> Any:
    """Write the rank's file, and give the report for rank 0."""
    sources = rank.sources
    labels = [name.label for name in rank.names] + [rank.own_label] * len(rank.own.sources)
    chosen: dict[tuple[int, str], Any] = {}
    allowance = rank.inline_bytes
    for position, source in enumerate(sources):
        if position >= len(rank.names) and source.nbytes <= allowance:
            allowance -= source.nbytes
        elif source.nbytes >= WORTH_A_REFERENCE:
            chosen[position, labels[position]] = source
    written: Sources
    if data.incremental:
        written = data.deduplicate(list(chosen.values()), location)
    else:
        written = data.write(chosen, location)
    stored = list(sources)
    for (position, _), reference in zip(chosen, written, strict=True):
        stored[position] = reference
    return report(rank, stored)


def report(rank: RankData, stored: Sources) -> Any:
    """Plain values that say where each of the rank's sources lies, or else hold its bytes."""
    return [name[:2] for name in rank.names], rank.own.packed_nodes(), _encode_locations(stored)


class Collected(NamedTuple):
    shards: defaultdict[Any, list[Shard]]
    """By tensor."""
    own: list[Any]
    """Each rank's own tree, ready to be encoded again."""


def collect_shards(reports: Iterable[Any]) -> Collected:
    found = Collected(defaultdict(list), [])
    for names, nodes, locations in reports:
        stored = _decode_locations(*locations)
        for (tensor, offsets), shard in zip(names, stored, strict=False):
            found.shards[tensor].append((offsets, shard))
        tree, metadata, vocabularies = msgpack.unpackb(nodes)
        manifest = Manifest([OBJECTS], [], [], tree, metadata, vocabularies)
        found.own.append(decode_tree(manifest, _OwnTensors(list(stored)), "A rank's tree")[0])
    return found


def joined(
    dims: tuple[int, ...], data_type: ScalarType, options: TensorOptions, shards: Sequence[Shard]
) -> Dense | Sharded:
    """One tensor for the manifest. Two that are made of the same shards are tied."""
    if 0 in dims:
        return Dense(Contiguous(dims, data_type, memoryview(b"")), None, options)
    if len(shards) == 1 and shards[0][1].dims == dims:
        return Dense(shards[0][1], id(shards[0][1]), options)
    return Sharded(dims, data_type, tuple(shards), options)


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
