"""From a tree of values to nodes and a flat list of the tensors to write."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import msgpack

from ..errors import LimitExceeded, UnsupportedValue, some, warn
from ..runtime import gc_pause
from ..vocabulary import ByteSegmentEncoding
from ..vocabulary.encoding import features_of
from . import boxes, grids, limits
from .decoding import bare_key
from .manifest import AS_TENSORS, GRIDS, OBJECTS, SHARDS, FormatViolation, Replicas, decode_dims
from .tensors import PLAIN, LazyTensor, Reference, Source, TensorOptions
from .tree import (
    MAPPINGS,
    SEQUENCES,
    SETS,
    Dense,
    Object,
    Scalar,
    Sharded,
    Sparse,
    TorchValue,
    Unreadable,
    is_key,
    problem_with_keys,
    show,
)

_TAG_BYTES = 5  # The least that a container's header and tag take.
_LARGE_BYTES = 4096
_NUMBERS, _MANY_NUMBERS, _BLOCK = frozenset({int, float}), 64, 1 << 16
_NO_GRID = "its shards do not cover it exactly once, as a grid"

Adapter = Callable[[Any], Any]
"""Gives what to store for a library's object: one of `tree`'s values, or NotImplemented."""


@dataclass(frozen=True)
class EncodedTree:
    """A tree as the manifest's nodes and the tensors to write. No node changes with the tree."""

    tree: Any
    """Its tensors are numbered by their positions in `sources`."""
    metadata: Any
    vocabularies: Sequence[Any]
    sources: tuple[Source | Reference, ...]
    groups: tuple[int, ...]
    """For each source, the number of its TensorList: one for each of the root's containers."""
    features: frozenset[str]
    """Those that its nodes need."""
    containers: int
    has_places: bool = False
    replicas: Replicas | None = None
    folder: Any = None
    """The manifest's field of that name."""

    def with_sources(self, sources: Iterable[Source | Reference]) -> Self:
        """The same tree with its tensors' bytes elsewhere: in a staging buffer, or in a file."""
        return replace(self, sources=tuple(sources))

    def packed_nodes(self) -> bytes:
        nodes = self.tree, self.metadata, self.vocabularies
        data: bytes = msgpack.packb(nodes)
        return data


@gc_pause.paused
def encode_tree(tree: Any, metadata: Any, adapt: Adapter) -> EncodedTree:
    """Take a tree apart. Raises `UnsupportedValue`, with its path, for what cannot be stored."""
    encoder = _Encoder(adapt)
    try:
        encoder.path.append("metadata")
        if metadata is not None and not isinstance(metadata, Mapping):
            raise UnsupportedValue(f"it must be a dict, not {type(metadata).__name__}")
        metadata_node = encoder.node(dict(metadata or {}))
        encoder.plain_only = False
        encoder.path.clear()
        root = encoder.node(tree)
    except (UnsupportedValue, FormatViolation) as error:
        raise cannot_save(encoder.path, error) from None
    except RecursionError:
        raise LimitExceeded("The tree nests too deeply for Python's recursion limit.") from None
    except MemoryError as error:
        error.add_note(f"There was no memory left to describe {show(encoder.path)}. {AS_TENSORS}")
        raise
    sources, groups = tuple(encoder.sources), tuple(encoder.groups)
    if encoder.attributes:
        warn_of_attributes(encoder.attributes)
    features, vocabularies = frozenset(encoder.features), encoder.vocabularies
    counts = encoder.containers, encoder.has_places
    return EncodedTree(root, metadata_node, vocabularies, sources, groups, features, *counts)


def check_nesting(tree: Any) -> None:
    """Refuse containers that hold themselves or repeat without bound, before any other walk."""
    encode_tree(tree, None, lambda value: None)


def warn_of_attributes(names: Sequence[str], category: type[Warning] = UserWarning) -> None:
    warn(
        f"A tensor's attributes are not stored: {some(names)}. A live tensor keeps its own in "
        "load_into. Otherwise, store them beside it.",
        category,
    )


def renumbered(node: Any, numbers: Sequence[int]) -> Any:
    """A copy of a node in which each tensor's number n is `numbers[n]`."""
    if type(node) is not list:
        return node
    if node[0] == "tensor":
        return ["tensor", numbers[node[1]], *node[2:]]
    if node[0] == "sharded":
        return [*node[:3], [(offsets, numbers[number]) for offsets, number in node[3]], node[4]]
    if node[0] == "grid":
        return [*node[:4], [(numbers[number], *rest) for number, *rest in node[4]], node[5]]
    if node[0] in ("coo", "csr"):
        return [*node[:2], [renumbered(part, numbers) for part in node[2]], node[3]]
    return [renumbered(item, numbers) for item in node]


def numbered_paths(node: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], int]]:
    """The number of each `tensor` node below this one, with its path as text."""
    items: Iterable[tuple[Any, Any]] = ()
    match node:
        case ["tensor", number, *_]:
            yield path, number
        case ["object", _, parts, _]:
            yield from numbered_paths(parts, path)
        case ["dict" | "counter", *pairs] | ["ordered", _, *pairs]:
            items = zip(pairs[::2], pairs[1::2], strict=True)
        case ["list" | "tuple", *members] | ["coo" | "csr", _, members, _]:
            items = enumerate(members)
    for key, item in items:
        yield from numbered_paths(item, (*path, str(key)))


def cannot_save(path: Iterable[Any], cause: Exception) -> UnsupportedValue:
    return UnsupportedValue(f"Cannot save {show(path)}: {str(cause).rstrip('.')}.")


def has_state_dict(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and not isinstance(value, type)


class _Encoded(NamedTuple):
    value: Any
    """It is kept alive, so that no other value gets its id."""
    node: Any
    size: int
    containers: int
    height: int


class _Encoder:
    def __init__(self, adapt: Adapter) -> None:
        self.vocabularies: list[Any] = []
        self.sources: list[Source | Reference] = []
        self.groups: list[int] = []
        self.features: set[str] = set()
        self.containers, self.has_places = 0, False
        self.attributes: list[str] = []
        """Those of tensors, which are left out."""
        self.path: list[Any] = []
        self.plain_only = True
        """Metadata, and an OrderedDict's, can be read without torch and without tensor data."""
        self._adapt = adapt
        self._limits = limits.current()
        self._open: list[int] = []
        self._group = 0
        self._numbers: dict[Hashable, int] = {}
        self._patterns: set[Hashable] = set()
        self._wholes: dict[Hashable, int] = {}
        self._grids: dict[Hashable, tuple[Any, grids.Grid | None]] = {}
        self._vocabularies: dict[int, tuple[int, Any]] = {}
        self._bytes = self._deepest = self._state_dicts = 0
        self._large: dict[tuple[int, bool], _Encoded] = {}

    def node(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind is bool or kind is float:
            return value
        if (encode := _ENCODERS.get(kind)) is not None:
            return encode(self, value)
        if (encode := _CONTAINERS.get(kind)) is not None:
            return self._once(value, encode, value)
        if isinstance(value, LazyTensor):
            return self._dense(Dense(value, value.identity, value.options))
        adapted = self._adapt(value)
        if type(adapted) is Dense:
            if not self._state_dicts and hasattr(value, "is_leaf") and (names := vars(value)):
                self.attributes += (f"{show(self.path)}.{n}" for n in names if n[:1] != "_")
            return self._dense(adapted)
        if type(adapted) is Object:
            return self._once(value, lambda _, stored: self._object(stored, value), adapted)
        if adapted is not NotImplemented:
            return self.node(adapted)
        if has_state_dict(value):
            return self._once(value, _Encoder._state_dict, value)
        if all(hasattr(value, name) for name in ("dims", "data_type", "nbytes", "read")):
            return self.node(LazyTensor(value.dims, value.data_type, value.read, PLAIN, id(value)))
        raise UnsupportedValue(_advice(value))

    def _once(self, value: Any, encode: Callable[["_Encoder", Any], Any], given: Any) -> Any:
        """A large container is encoded once, so endless repeats are refused in no time."""
        key, depth = (id(value), self.plain_only), len(self._open)
        if (known := self._large.get(key)) is not None:
            node = known.node
            self._bytes += known.size
            self.containers += known.containers
            self._reach(depth + known.height)
        else:
            size, containers, deepest, self._deepest = (
                self._bytes,
                self.containers,
                self._deepest,
                depth,
            )
            node = encode(self, given)
            if (size := self._bytes - size) > _LARGE_BYTES:
                counts = size, self.containers - containers, self._deepest - depth
                self._large[key] = _Encoded(value, node, *counts)
            self._deepest = max(deepest, self._deepest)
        if self._bytes > self._limits.manifest_bytes:
            what = f"The manifest's bytes, with each repeat of a value, up to {show(self.path[:5])}"
            self._limits.check("manifest_bytes", self._bytes, what)
        return node

    def _state_dict(self, value: Any) -> Any:
        """It is restored into a live object, whose tensors keep their attributes."""
        self._state_dicts += 1
        node = self.node(value.state_dict())
        self._state_dicts -= 1
        return node

    def _object(self, stored: Object, value: Any = None) -> list[Any]:
        self.features.add(OBJECTS)
        self._enter(stored if value is None else value, 3)
        node = [
            "object",
            self._str(stored.name),
            self.node(stored.parts),
            self._plain(stored.details),
        ]
        self._leave()
        return node

    def _plain(self, value: Any) -> Any:
        was_plain, self.plain_only = self.plain_only, True
        node = self.node(value)
        self.plain_only = was_plain
        return node

    def _bin(self, value: bytes) -> bytes:
        self._bytes += len(value)
        return value

    def _str(self, value: str) -> str:
        self._bytes += len(value)
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise UnsupportedValue(f"{value!r} is not valid Unicode. Store bytes") from None
        return value

    def _int(self, value: int) -> Any:
        if -(1 << 63) <= value < 1 << 64:
            return value
        return ["int", value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)]

    def _enter(self, container: Any, items: int) -> None:
        if id(container) in self._open:
            raise UnsupportedValue("it contains itself")
        self._open.append(id(container))
        self._reach(len(self._open))
        self._group += len(self._open) == 2
        self._bytes += _TAG_BYTES + items
        self.containers += 1

    def _reach(self, depth: int) -> None:
        self._deepest = max(self._deepest, depth)
        if depth > self._limits.depth:
            self._limits.check("depth", depth, f"The depth of {show(self.path[:5])}/...")

    def _leave(self) -> None:
        self._group += len(self._open) == 2
        self._open.pop()

    def _mapping(self, value: dict[Any, Any]) -> list[Any]:
        self._enter(value, len(value))
        node: list[Any] = [MAPPINGS[type(value)]]
        if node[0] == "ordered":
            node.append(self._plain(getattr(value, "_metadata", None)))
        first = len(node)
        for key, item in value.items():
            self.path.append(key)
            node += (self._str(key) if type(key) is str else self._key(key), self.node(item))
            self.path.pop()
        self._check_keys(value, node[first::2])
        self._leave()
        return node

    def _sequence(self, value: list[Any] | tuple[Any, ...]) -> list[Any]:
        self._enter(value, len(value))
        node = [SEQUENCES[type(value)]]
        if len(value) >= _MANY_NUMBERS:
            self._count_numbers(value)
        for position, item in enumerate(value):
            self.path.append(position)
            node.append(self.node(item))
            self.path.pop()
        self._leave()
        return node

    def _count_numbers(self, values: Sequence[Any]) -> None:
        """Refuse too many numbers before they take any memory. Each has had one byte counted."""
        for start in range(0, len(values), _BLOCK):
            if _NUMBERS.issuperset(map(type, block := values[start : start + _BLOCK])):
                with suppress(OverflowError):
                    self._bytes += len(msgpack.packb(block)) - len(block) - _TAG_BYTES
            if self._bytes > self._limits.manifest_bytes:
                raise LimitExceeded(
                    f"The plain values up to {show(self.path)} take more than the limit "
                    f"manifest_bytes={self._limits.manifest_bytes:,}. {AS_TENSORS}"
                )

    def _set(self, value: set[Any] | frozenset[Any]) -> list[Any]:
        self._enter(value, len(value))
        members = sorted(map(self._key, value), key=msgpack.packb)
        self._check_keys(value, members)
        self._leave()
        return [SETS[type(value)], *members]

    def _key(self, key: Any) -> Any:
        node = self.node(key)
        if not is_key(node):
            raise UnsupportedValue(
                f"a {type(key).__name__} cannot be a key or a set's member. "
                "Use strings, bytes, real numbers, None, paths, Enums, or tuples of them"
            )
        return node

    def _check_keys(self, container: Any, nodes: list[Any]) -> None:
        keys = list(container)
        if OBJECTS in self.features:
            keys = list(map(bare_key, nodes))
            if len(set(keys)) < len(keys):
                raise UnsupportedValue("two of its keys differ only in their classes")
        if problem := problem_with_keys(keys, dict if isinstance(container, dict) else set):
            raise UnsupportedValue(problem)

    def _vocabulary(self, value: ByteSegmentEncoding) -> list[Any]:
        if id(value) not in self._vocabularies:
            self._vocabularies[id(value)] = len(self.vocabularies), value
            self.vocabularies.append(value.to_record())
            self.features |= features_of(value)
        return ["vocabulary", self._vocabularies[id(value)][0]]

    def _require_tree(self) -> None:
        if self.plain_only:
            raise UnsupportedValue(
                "metadata holds no tensor, dtype, device or Size. Put it in the tree, or use str()"
            )

    def _symbol(self, value: TorchValue) -> list[Any]:
        self._require_tree()
        self.containers += 1
        if value.kind == "size":
            return ["size", *value.value]
        return [value.kind, value.value]

    def _tensor_node(self, first: Any, source: Source | Reference, identity: Hashable) -> list[Any]:
        self._require_tree()
        number = len(self.sources)
        if identity is not None and source.nbytes:
            number = self._numbers.setdefault(identity, number)
        if number == len(self.sources):
            if len(source.dims) > 8 or not source.nbytes:
                decode_dims(list(source.dims), source.data_type.itemsize)
            self.sources.append(source)
            self.groups.append(self._group)
        return [first, number]

    def _options(self, options: TensorOptions) -> dict[str, Any]:
        self.has_places |= options.place is not None
        given = zip(TensorOptions._fields, options, PLAIN, strict=True)
        return {name: value for name, value, default in given if value != default}

    def _dense(self, value: Dense) -> list[Any]:
        node = self._tensor_node("tensor", value.source, value.identity)
        if value.options != PLAIN:
            node.append(self._options(value.options))
        return node

    def _sparse_tensor(self, value: Sparse) -> list[Any]:
        if (pattern := value.stored_pattern) is not None and pattern not in self._patterns:
            from .sparse import problem_in_file

            self._patterns.add(pattern)
            if problem := problem_in_file(value):
                raise UnsupportedValue(problem)
        parts = [self.node(part) for part in value.parts]
        options = self._options(value.options) | ({"coalesced": True} if value.coalesced else {})
        return [value.layout, list(value.dims), parts, options]

    def _sharded(self, value: Sharded) -> list[Any]:
        parts = (*value.shards, *value.repeated)
        if any(source.data_type != value.data_type for _, source in parts):
            raise UnsupportedValue("its shards differ in dtype")
        self._require_tree()
        self.features.add(SHARDS)
        if value.repeated:
            return self._grid(value)
        cells = [boxes.placed(offsets, source.dims) for offsets, source in value.shards]
        if not boxes.form_grid(value.dims, cells):
            raise UnsupportedValue(_NO_GRID)
        blocks = tuple((at, id(source)) for at, source in value.shards)
        whole = self._wholes.setdefault(blocks, len(self._wholes))
        shards = [self._tensor_node(list(at), source, (whole, at)) for at, source in value.shards]
        return ["sharded", list(value.dims), value.data_type, shards, self._options(value.options)]

    def _grid(self, value: Sharded) -> list[Any]:
        self.features.add(GRIDS)
        parts = [*(((at,), source) for at, source in value.shards), *value.repeated]
        # Tensors of one shape are cut alike, so few grids have to be worked out shard by shard.
        layout = (
            value.dims,
            tuple((at, source.dims) for at, source in value.shards),
            tuple((id(places), source.dims) for places, source in value.repeated),
        )
        if layout not in self._grids:
            shapes = [(source.dims, places) for places, source in parts]
            self._grids[layout] = value, grids.arrange(value.dims, shapes)  # The ids stay taken.
        if (grid := self._grids[layout][1]) is None:
            raise UnsupportedValue(_NO_GRID)
        blocks = layout, tuple(id(source) for _, source in parts)
        whole = self._wholes.setdefault(blocks, len(self._wholes))
        numbers = [self._tensor_node("", one, (whole, n))[1] for n, (_, one) in enumerate(parts)]
        runs = [(numbers[position], *rest) for position, *rest in grid.runs]
        return [
            "grid",
            list(value.dims),
            value.data_type,
            grid.cuts,
            runs,
            self._options(value.options),
        ]


_CONTAINERS: dict[type, Callable[[_Encoder, Any], Any]] = {
    **dict.fromkeys(MAPPINGS, _Encoder._mapping),
    **dict.fromkeys(SEQUENCES, _Encoder._sequence),
    **dict.fromkeys(SETS, _Encoder._set),
    Object: _Encoder._object,
}
_ENCODERS: dict[type, Callable[[_Encoder, Any], Any]] = {
    str: _Encoder._str,
    bytes: _Encoder._bin,
    int: _Encoder._int,
    complex: lambda _, value: ["complex", value.real, value.imag],
    ByteSegmentEncoding: _Encoder._vocabulary,
    TorchValue: _Encoder._symbol,
    Scalar: lambda _, value: ["scalar", int(value.data_type), value.data],
    Dense: _Encoder._dense,
    Reference: lambda encoder, value: encoder._dense(Dense(value, id(value), PLAIN)),
    Sparse: _Encoder._sparse_tensor,
    Sharded: _Encoder._sharded,
}


def _advice(value: Any) -> str:
    if type(value) is Unreadable:
        return value.reason
    kind = type(value)
    found = f"it is a {kind.__module__}.{kind.__qualname__}".replace("builtins.", "")
    if callable(value):
        return f"{found}, and code is never stored. Leave it out, and make it again in your script"
    return (
        f"{found}, which the format does not hold. Register it with tsf.register, or give it "
        "state_dict and load_state_dict methods"
    )
