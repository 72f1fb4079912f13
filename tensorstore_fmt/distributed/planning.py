"""Planning a sharded save: what each rank holds, whether all hold one tree, and who writes what."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import msgpack
from xxhash import xxh3_128_digest

from .. import frameworks
from ..checkpoints.coordinator import Sources
from ..checkpoints.history import Entry, checked_step
from ..checkpoints.incremental import WORTH_A_REFERENCE, DataFiles
from ..errors import Mismatch, UnsupportedValue, some, warn
from ..format import boxes
from ..format.descriptors import ScalarType
from ..format.encoding import EncodedTree, cannot_save, check_nesting, encode_tree, has_state_dict
from ..format.manifest import Replicas
from ..format.sparse import problem_in_file
from ..format.tensors import LazyTensor, Source, TensorOptions
from ..format.tree import Dense, KeyPath, Object, Sparse, map_leaves, map_paths, show, walk
from ..frameworks.torch import options_of, scalar_type, shard_box
from ..restore import PerRank as PerRank
from ..runtime import gc_pause
from .shards import RankData, Shard, ShardName, collect_shards, joined, one_by_one, write_shards

Cell = tuple[tuple[int, ...], tuple[int, ...]]
"""A block of a tensor: the index of its first element, and its dims."""
Boxes = dict[Any, boxes.Box | None]
"""This rank's box for each DTensor layout met so far. torch is slow to work one out."""
Exchange = Callable[[Callable[[], Any], Callable[[list[Any]], Sequence[Any]]], Any]
"""`RankCoordinator.gather_decide_scatter`."""

# Generator states and the like lie beside the manifest, so that reading those of all ranks does
# not open every rank's file.
_OWN_BYTES_BESIDE_THE_MANIFEST = 32 << 10
MANY_RANKS = 16
"""From so many on, a manifest has grids. With fewer it lists each shard."""


@dataclass(frozen=True, eq=False)
class LocalShard:
    """A tensor at one path. `cell` and `source` are None if this rank has no element of it."""

    path: KeyPath
    number: int
    """Equal for tied tensors."""
    dims: tuple[int, ...]
    data_type: ScalarType
    options: TensorOptions
    cell: Cell | None
    source: Any


class LocalShards:
    """What one rank has of a tree: its part of each tensor, and the state that is its own.

    `tree` is a copy with a `LocalShard` for each tensor, and each `PerRank` holding its path. Lists
    are in the order of their paths, so the ranks' dicts may each have their own order.
    """

    @gc_pause.paused
    def __init__(self, tree: Any, metadata: Mapping[Any, Any] | None, known: Boxes) -> None:
        self._known = known
        self._numbers: dict[Hashable, int] = {}
        self._own: dict[KeyPath, Any] = {}
        self.tensors: list[LocalShard] = []
        check_nesting(tree)
        self.tree = map_paths(tree, self._capture)
        self.tensors.sort(key=lambda shard: repr(shard.path))
        self.plain_nodes = encode_tree(self.tree, metadata, _without_tensors).packed_nodes()
        self.metadata = map_leaves(dict(metadata or {}), lambda leaf: leaf)
        self.own_paths = sorted(self._own, key=repr)
        # Keyed by path, so that an error names the place. Two paths can look alike when shown.
        keys = list(map(show, self.own_paths))
        if len(set(keys)) < len(keys):
            keys = [f"{name} ({number})" for number, name in enumerate(keys)]
        values = dict(zip(keys, map(self._own.pop, self.own_paths), strict=True))
        self.own = encode_tree(values, None, _adapt_own)

    def structure(self) -> dict[str, str]:
        """What must be the same on all ranks."""
        found = {repr(path): "a PerRank" for path in self.own_paths}
        return found | {repr(t.path): f"{t.data_type.name}{list(t.dims)}" for t in self.tensors}

    def plain_values(self) -> dict[str, str]:
        """What should be the same on all ranks."""
        skipped = (LocalShard, PerRank, Sparse)
        return {show(path): _text(x) for path, x in walk(self.tree) if not isinstance(x, skipped)}

    def item_sizes(self) -> dict[int, int]:
        """By position, those of the tensors to write: of tied ones, only the first."""
        first = {shard.number: at for at, shard in reversed(list(enumerate(self.tensors)))}
        return {at: self.tensors[at].data_type.itemsize for at in sorted(first.values())}

    def _capture(self, path: KeyPath, value: Any) -> Any:
        if type(value) is PerRank:
            self._own[path] = value.value
            return PerRank(path)
        try:
            if frameworks.is_dtensor(value):
                return self._add_dtensor(path, value)
            stored = _as_stored(value)
        except UnsupportedValue as error:
            raise cannot_save(path, error) from None
        if type(stored) is Dense:
            return self._add(path, stored)
        if type(stored) is Sparse:
            parts = (self._capture((*path, n), part) for n, part in enumerate(stored.parts))
            return replace(stored, parts=tuple(parts))
        if type(stored) is Object:
            return map_paths(stored, self._capture, path)
        if has_state_dict(value):
            return map_paths(value.state_dict(), self._capture, path)
        return map_leaves(value, lambda leaf: leaf)

    def _add_dtensor(self, path: KeyPath, value: Any) -> LocalShard:
        layout = value._spec, value.shape
        if layout not in self._known:
            self._known[layout] = shard_box(value)
        box, cell, source = self._known[layout], None, None
        identity: Hashable = id(value)
        if box is not None and all(box):
            local = frameworks.adapt(frameworks.local_shard(value))
            if type(local) is not Dense or local.dims != boxes.shape(box):
                raise UnsupportedValue("its shard does not have the shape that its placements give")
            cell = tuple(axis.start for axis in box), local.dims
            source, identity = local.source, (local.identity, layout)
        number = self._number(identity, tuple(value.shape))
        whole = tuple(value.shape), scalar_type(value.dtype), options_of(value)
        self.tensors.append(LocalShard(path, number, *whole, cell, source))
        return self.tensors[-1]

    def _add(self, path: KeyPath, dense: Dense) -> LocalShard:
        cell = ((0,) * len(dense.dims), dense.dims) if dense.source.nbytes else None
        number = self._number(dense.identity, dense.dims)
        whole = dense.dims, dense.data_type, dense.options
        self.tensors.append(LocalShard(path, number, *whole, cell, dense.source))
        return self.tensors[-1]

    def _number(self, identity: Hashable, dims: tuple[int, ...]) -> int:
        """Empty tensors are never tied."""
        return self._numbers.setdefault(identity if prod(dims) else object(), len(self._numbers))


def _as_stored(value: Any) -> Any:
    if isinstance(value, LazyTensor):
        return Dense(value, value.identity, value.options)
    if type(value) is Sparse and (problem := problem_in_file(value)):
        raise UnsupportedValue(problem)
    return value if type(value) is Sparse else frameworks.adapt(value)


def _without_tensors(value: Any) -> Any:
    return None if type(value) in (LocalShard, PerRank) else frameworks.adapt(value)


def _adapt_own(value: Any) -> Any:
    if type(value) is PerRank or frameworks.is_dtensor(value):
        kind = type(value).__name__
        raise UnsupportedValue(f"it is a {kind} inside a PerRank. Move it out of the PerRank")
    return frameworks.adapt(value)


def _text(value: Any) -> str:
    if type(value) in (set, frozenset):
        return repr(sorted(map(_text, value)))
    return hex(value) if type(value) is int else repr(value)


class Share(NamedTuple):
    """One rank's positions among the tensors."""

    written: Sequence[int] = ()
    replicated: Sequence[int] | None = None
    """Those whose cell another rank holds too. None if no rank has any."""
    in_bulk: int = 0
    """So many of the first that it writes are reported in bulk."""


class ShardedSave:
    """The `SavePlan` of one rank."""

    def __init__(
        self, local: LocalShards, share: Share, rank: int, exchange: Exchange, seen: set[KeyPath]
    ) -> None:
        """`seen` collects the paths of the replicas that differ."""
        self._local, self._share, self._rank, self._exchange = local, share, rank, exchange
        self._seen = seen
        self.sources = (*(local.tensors[at].source for at in share.written), *local.own.sources)
        self.replicas = {at: local.tensors[at].source for at in share.replicated or ()}

    def differing(self, checksums: Callable[[], Mapping[int, bytes]]) -> Sequence[int]:
        if self._share.replicated is None:
            return ()
        tensors = self._local.tensors
        found: Sequence[int] = self._exchange(
            lambda: [((at, tensors[at].cell), content) for at, content in checksums().items()],
            _replicas_to_store,
        )
        self._seen.update(tensors[at].path for at in found)
        return found

    def write_data(
        self, sources: Sources, replicas: Mapping[int, Source], data: DataFiles, entry: Entry
    ) -> Any:
        local, count = self._local, len(self._share.written)
        # A replica goes by its position and its rank.
        keys: list[tuple[Any, int]] = [(at, at) for at in self._share.written]
        keys += (((at, self._rank), at) for at in replicas)
        shards = ((key, local.tensors[at]) for key, at in keys)
        names = [
            ShardName(key, t.cell[0], show(t.path), n < self._share.in_bulk)
            for n, (key, t) in enumerate(shards)
            if t.cell
        ]
        own = local.own.with_sources(sources[count:])
        written = [*sources[:count], *replicas.values()]
        rank = RankData(names, written, own, "per rank", _OWN_BYTES_BESIDE_THE_MANIFEST)
        return write_shards(rank, data, entry.data_location(self._rank))

    @gc_pause.paused
    def assemble(self, reports: list[Any]) -> EncodedTree:
        """Rank 0's tree, with its tensors and each rank's own state put in from the reports."""
        local, found = self._local, collect_shards(reports)
        shards: defaultdict[int, list[Shard]] = defaultdict(list)
        replicas: defaultdict[Any, dict[int, Any]] = defaultdict(dict)
        for key, written in found.shards.items():
            if type(key) is int:
                shards[local.tensors[key].number] += written
            else:
                ((offsets, source),) = written
                replicas[local.tensors[key[0]].number, offsets][key[1]] = source
        # Where replicas differ, the tree gets that of the lowest rank.
        firsts = {cell: by_rank.pop(min(by_rank)) for cell, by_rank in replicas.items()}
        repeated = {local.tensors[key].number: many for key, many in found.repeated.items()}
        for number in {number for number, _ in firsts}:
            shards[number] += one_by_one(repeated.pop(number, ()))
            shards[number] = [(at, firsts.get((number, at), one)) for at, one in shards[number]]
        own = zip(*(tree.values() for tree in found.own), strict=True)
        per_rank = dict(zip(local.own_paths, own, strict=True))

        def fill(leaf: Any) -> Any:
            if type(leaf) is LocalShard:
                parts = shards[leaf.number], repeated.get(leaf.number, ())
                return joined(leaf.dims, leaf.data_type, leaf.options, *parts)
            return list(per_rank[leaf.value]) if type(leaf) is PerRank else frameworks.adapt(leaf)

        encoded = encode_tree(local.tree, local.metadata, fill)
        others = [(r, firsts[cell], one) for cell in firsts for r, one in replicas[cell].items()]
        return _with_replicas(encoded, others, len(reports)) if others else encoded


def _replicas_to_store(hashes: list[Any]) -> list[list[int]]:
    """Of each cell that differs, the lowest holder stores its own, and all that differ from it."""
    firsts: dict[Any, tuple[int, bytes]] = {}
    stored: list[set[int]] = [set() for _ in hashes]
    for rank, found in enumerate(hashes):
        for cell, content in found if not rank or found != hashes[0] else ():
            first, expected = firsts.setdefault(cell, (rank, content))
            if content != expected:
                stored[first].add(cell[0])
                stored[rank].add(cell[0])
    return list(map(sorted, stored))


def _with_replicas(
    encoded: EncodedTree, others: list[tuple[int, Any, Any]], world_size: int
) -> EncodedTree:
    """`others` has a rank, a source of the tree's, and what the rank holds in its place."""
    numbers, count = {id(one): n for n, one in enumerate(encoded.sources)}, len(encoded.sources)
    rows = [(rank, numbers[id(first)], count + n) for n, (rank, first, _) in enumerate(others)]
    return replace(
        encoded,
        sources=(*encoded.sources, *(own for _, _, own in others)),
        groups=(*encoded.groups, *[-1] * len(others)),
        replicas=Replicas(world_size, rows),
    )


class Planner:
    """Checks that the ranks hold one tree, and assigns its tensors anew when its layout changes."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._boxes: Boxes = {}
        self._layout = b""
        self._share = Share()
        self._warned = False
        self.differing: set[KeyPath] = set()

    def plan(
        self,
        exchange: Exchange,
        step: int,
        tag: str | None,
        tree: Any,
        metadata: Mapping[Any, Any] | None,
    ) -> ShardedSave:
        found: list[tuple[LocalShards, bytes]] = []

        def summarize() -> Any:
            call = f"step {checked_step(step, tag)} and tag {tag!r}"
            local = LocalShards(tree, metadata, self._boxes)
            structure = _digest(local.structure())
            layout = _digest([structure, [(t.number, t.cell) for t in local.tensors]])
            found.append((local, layout))
            return call, structure, xxh3_128_digest(local.plain_nodes), layout != self._layout

        def compare(summaries: list[Any]) -> list[Any]:
            calls, structures, outlines, changes = zip(*summaries, strict=True)
            if (rank := _odd_one(calls)) is not None:
                raise Mismatch(
                    f"Rank 0 is saving {calls[0]}, and rank {rank} {calls[rank]}. All ranks must "
                    "make the same saves."
                )
            return [(_odd_one(structures), _odd_one(outlines), any(changes))] * len(summaries)

        odd_structure, odd_values, changed = exchange(summarize, compare)
        local, layout = found.pop()
        if odd_structure is not None:
            self._with_rank(exchange, odd_structure, local.structure, _refuse)
        if odd_values is not None and not self._warned:
            self._warned = self._with_rank(exchange, odd_values, local.plain_values, _warn)
        if changed:
            self._share = Share(
                *exchange(
                    lambda: [shard.cell for shard in local.tensors],
                    lambda cells: assign_to_ranks(local.item_sizes(), cells),
                )
            )
            self._layout = layout
        return ShardedSave(local, self._share, self._rank, exchange, self.differing)

    def _with_rank(
        self,
        exchange: Exchange,
        other: int,
        describe: Callable[[], dict[str, str]],
        judge: Callable[..., None],
    ) -> bool:
        """Whether another rank's description differs from rank 0's. If so, `judge` is told how."""

        def compare(descriptions: list[Any]) -> list[bool]:
            ours, theirs = descriptions[0], descriptions[other]
            paths = [path for path in ours | theirs if ours.get(path) != theirs.get(path)]
            if paths:
                judge(other, paths, ours, theirs)
            return [bool(paths)] * len(descriptions)

        involved = self._rank in (0, other)
        return bool(exchange(lambda: describe() if involved else None, compare))


def _digest(value: Any) -> bytes:
    return xxh3_128_digest(msgpack.packb(value))


def _odd_one(values: Sequence[Any]) -> int | None:
    return next((rank for rank, value in enumerate(values) if value != values[0]), None)


def _refuse(rank: int, paths: list[str], ours: dict[str, str], theirs: dict[str, str]) -> None:
    listed = "".join(
        f"\n  {path}: {ours.get(path, 'no tensor')} on rank 0, "
        f"{theirs.get(path, 'no tensor')} on rank {rank}"
        for path in paths[:10]
    )
    raise Mismatch(f"The ranks' trees differ. Wrap each rank's own state in PerRank(...):{listed}")


def _warn(rank: int, paths: list[str], *descriptions: Any) -> None:
    warn(
        f"Rank {rank} differs from rank 0 in {some(paths, 3)}, and only rank 0's "
        "values are saved. Wrap each rank's own state in PerRank(...)."
    )


@gc_pause.paused
def assign_to_ranks(
    itemsizes: Mapping[int, int], cells: Sequence[Sequence[Cell | None]]
) -> list[Share]:
    """For each rank, the tensors that it writes its cell of, and those that it has a replica of.

    `cells[rank][tensor]` is what a rank holds, and `itemsizes` has the tensors that are wanted.
    A cell that several ranks hold goes to the one with the least to write, the largest cell first.
    """
    shares: list[list[int]] = [[] for _ in cells]
    replicated: list[list[int]] = [[] for _ in cells]
    loads = [0] * len(cells)
    choices, is_cut = [], set()
    for tensor, itemsize in itemsizes.items():
        holders: defaultdict[Cell, list[int]] = defaultdict(list)
        for rank, held in enumerate(cells):
            if (cell := held[tensor]) is not None:
                holders[cell].append(rank)
        if len(holders) > 1 and len(cells) >= MANY_RANKS:
            is_cut.add(tensor)
        for (_, dims), ranks in holders.items():
            size = prod(dims) * itemsize
            for rank in ranks if len(ranks) > 1 else ():
                replicated[rank].append(tensor)
            if len(ranks) == 1 or size < WORTH_A_REFERENCE:
                shares[ranks[0]].append(tensor)
                loads[ranks[0]] += size
            else:
                choices.append((size, tensor, ranks))
    for size, tensor, ranks in sorted(choices, key=lambda choice: (-choice[0], choice[1])):
        rank = min(ranks, key=loads.__getitem__)
        shares[rank].append(tensor)
        loads[rank] += size
    has_replicas = any(replicated)
    # Whole tensors come last, so that they move no shard from the address that it has on all ranks.
    return [
        Share(
            sorted(written, key=lambda tensor: (tensor not in is_cut, tensor)),
            held if has_replicas else None,
            len(is_cut.intersection(written)),
        )
        for written, held in zip(shares, replicated, strict=True)
    ]
