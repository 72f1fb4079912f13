"""From untrusted nodes to a tree of values, checking every rule on the way."""

import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Protocol

from ..errors import CorruptFile, LimitExceeded, UnsupportedVersion
from ..vocabulary import ByteSegmentEncoding
from ..vocabulary.encoding import features_of
from . import boxes, grids, limits
from .descriptors import MAX_DIMS, ScalarType, numpy_dtype
from .manifest import (
    GRIDS,
    OBJECTS,
    SHARDS,
    FormatViolation,
    Manifest,
    decode_dims,
    decode_scalar_type,
    is_size,
    require,
)
from .tensors import PLACES, PLAIN, TensorOptions
from .tree import Object, Sparse, TorchValue, is_key, problem_with_keys

DEVICE = re.compile(r"[a-z_]{1,32}(:[0-9]{1,3})?")
_NOT_PLAIN = ("dtype", "device", "size", "tensor", "sharded", "grid", "coo", "csr")
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_INDEX_TYPES = {"coo": (ScalarType.int64,), "csr": (ScalarType.int32, ScalarType.int64)}


class TensorTable(Protocol):
    """A file's tensors by number. It makes what stands for each in the decoded tree."""

    @property
    def descriptors(self) -> Sequence[Any]:
        """For each number, something with the tensor's `dims` and `data_type`."""

    def whole(self, number: int, options: TensorOptions) -> Any: ...

    def sharded(
        self,
        dims: tuple[int, ...],
        data_type: ScalarType,
        shards: list[tuple[boxes.Box, int]] | grids.Grid,
        options: TensorOptions,
    ) -> Any: ...


def decode_tree(manifest: Manifest, tensors: TensorTable, name: str) -> tuple[Any, dict[Any, Any]]:
    """The tree and the metadata of the file called `name`."""
    try:
        return _Decoder(manifest, tensors, name).decode()
    except FormatViolation as violation:
        raise violation.in_file(name) from None
    except RecursionError:
        raise LimitExceeded(f"{name} nests beyond Python's recursion limit.") from None


class _Decoder:
    def __init__(self, manifest: Manifest, tensors: TensorTable, name: str) -> None:
        self._manifest = manifest
        self._descriptors = tensors.descriptors
        self._tensors = tensors
        self._name = name
        self._limits = limits.current()
        self._depth = 0
        self._plain_only = True
        self._wholes: dict[Hashable, int] = {}
        self._owners: dict[int, int] = {}
        self._vocabularies: list[ByteSegmentEncoding] = []

    def decode(self) -> tuple[Any, dict[Any, Any]]:
        self._vocabularies = list(map(self._record, self._manifest.vocabularies))
        metadata = self._node(self._manifest.metadata)
        require(type(metadata) is dict, "its metadata is not a dict")
        self._plain_only = False
        return self._node(self._manifest.tree), metadata

    def _record(self, record: Any) -> ByteSegmentEncoding:
        require(type(record) is dict, "a vocabulary is not a map")
        try:
            vocabulary = ByteSegmentEncoding.from_record(record)
        except CorruptFile as error:
            raise FormatViolation(str(error).rstrip(".")) from None
        except UnsupportedVersion as error:
            raise UnsupportedVersion(f"{self._name}: {error}") from None
        is_declared = features_of(vocabulary) <= set(self._manifest.features)
        require(is_declared, "a vocabulary needs a feature that is not declared")
        return vocabulary

    def _node(self, node: Any) -> Any:
        if type(node) is not list:
            if type(node) is dict:
                raise FormatViolation("a node of its tree is a map")
            return node
        if not node or type(node[0]) is not str:
            raise FormatViolation("a node of its tree has no tag")
        if (decode := _DECODERS.get(node[0])) is None:
            raise FormatViolation(f"its tree has the unknown tag {node[0][:40]!r}")
        if self._plain_only and node[0] in _NOT_PLAIN:
            raise FormatViolation(f"its metadata holds a {node[0]} node")
        return decode(self, node)

    def _items(self, nodes: list[Any]) -> list[Any]:
        """Gives the same list if each of its nodes is its own value."""
        self._depth += 1
        if self._depth > self._limits.depth:
            self._limits.check("depth", self._depth, f"The depth of the tree in {self._name}")
        items = nodes if _SCALARS.issuperset(map(type, nodes)) else list(map(self._node, nodes))
        self._depth -= 1
        return items

    def _unique(self, nodes: list[Any], items: list[Any] | None) -> Any:
        found = self._items(nodes)
        if found is not nodes:
            require(all(map(is_key, nodes)), "a key is of a type that keys cannot have")
        # Keys must differ in their parts, which is all that is left of an unknown class.
        bare = found
        if found is not nodes and OBJECTS in self._manifest.features:
            bare = list(map(bare_key, nodes))
        try:
            if problem := problem_with_keys(bare, set if items is None else dict):
                raise FormatViolation(problem)
            unique = set(found) if items is None else dict(zip(found, items, strict=True))
            count = len(unique if bare is found else dict.fromkeys(bare))
        except (OverflowError, ValueError, TypeError):  # numpy, comparing its scalar with a key
            raise FormatViolation("two keys cannot be told apart") from None
        except LimitExceeded as error:
            raise LimitExceeded(f"{self._name} cannot be read in good time. {error}") from None
        require(count == len(found), "a mapping or a set has the same key twice")
        return unique

    def _pairs(self, nodes: list[Any]) -> Any:
        require(len(nodes) % 2 == 0, "a mapping has a key without a value")
        return self._unique(nodes[::2], self._items(nodes[1::2]))

    def _ordered(self, node: list[Any]) -> Any:
        require(len(node) >= 2, "an ordered mapping lacks its metadata")
        mapping: Any = OrderedDict(self._pairs(node[2:]))
        if node[1] is not None:
            mapping._metadata = self._plain(node[1])
        return mapping

    def _plain(self, node: Any) -> Any:
        was_plain, self._plain_only = self._plain_only, True
        (value,) = self._items([node])
        self._plain_only = was_plain
        return value

    def _object(self, node: list[Any]) -> Object:
        declared = OBJECTS in self._manifest.features
        require(declared, "it has an object, and that feature is not declared")
        require(len(node) == 4 and type(node[1]) is str, "an object node has the wrong fields")
        return Object(node[1], self._items(node[2:3])[0], self._plain(node[3]))

    def _device(self, node: list[Any]) -> TorchValue:
        require(DEVICE.fullmatch(_fields(node, str)[0]), "a device's name is malformed")
        return TorchValue("device", node[1])

    def _size(self, node: list[Any]) -> TorchValue:
        fits = all(type(size) is int and size < 1 << 63 for size in node[1:])
        require(fits, "a size holds something other than 64-bit integers")
        return TorchValue("size", tuple(node[1:]))

    def _vocabulary(self, node: list[Any]) -> ByteSegmentEncoding:
        number: int = _fields(node, int)[0]
        require(0 <= number < len(self._vocabularies), "a vocabulary's number is out of range")
        return self._vocabularies[number]

    def _number(self, number: Any) -> int:
        if type(number) is not int or not 0 <= number < len(self._descriptors):
            raise FormatViolation("a tensor's number is out of range")
        return number

    def _tensor(self, node: list[Any]) -> Any:
        if len(node) == 2:
            return self._tensors.whole(self._number(node[1]), PLAIN)
        number, options = _fields(node, int, dict)
        found = self._descriptors[self._number(number)]
        return self._tensors.whole(number, _options(options, len(found.dims), found.data_type))

    def _sharded(self, node: list[Any]) -> Any:
        require(
            SHARDS in self._manifest.features, "it has shards, and that feature is not declared"
        )
        sizes, code, rows, options = _fields(node, list, int, list, dict)
        data_type = decode_scalar_type(code)
        dims = decode_dims(sizes, data_type.itemsize)
        shards = []
        for row in rows:
            offsets, number = _fields(
                ["shard", *row] if type(row) is list else ["shard"], list, int
            )
            found = self._descriptors[self._number(number)]
            same_rank = len(offsets) == len(found.dims) == len(dims)
            require(same_rank and all(map(is_size, offsets)), "a shard's offsets are malformed")
            shards.append((boxes.placed(offsets, found.dims), number))
        cells = [cell for cell, _ in shards]
        require(boxes.form_grid(dims, cells), "a tensor's shards do not form a grid that covers it")
        require(len({number for _, number in shards}) == len(shards), "a shard is used twice")
        self._own(tuple(shards), data_type, (number for _, number in shards))
        return self._tensors.sharded(
            dims, data_type, shards, _options(options, len(dims), data_type)
        )

    def _grid(self, node: list[Any]) -> Any:
        declared = SHARDS in self._manifest.features and GRIDS in self._manifest.features
        require(declared, "it has a grid, and that feature is not declared")
        sizes, code, cuts, runs, options = _fields(node, list, int, list, list, dict)
        data_type = decode_scalar_type(code)
        dims, grid = decode_dims(sizes, data_type.itemsize), grids.decode(cuts, runs)
        is_new = (dims, grid) not in self._wholes
        self._own((dims, grid), data_type, (self._number(run.number) for run in grid.runs))
        if is_new:
            grids.check(grid, dims, self._descriptors, self._manifest.copies_by_number)
        return self._tensors.sharded(dims, data_type, grid, _options(options, len(dims), data_type))

    def _own(self, whole: Hashable, data_type: ScalarType, numbers: Iterable[int]) -> None:
        # Otherwise a small file could make any number of large tensors out of the same shards.
        owner = self._wholes.setdefault(whole, len(self._wholes))
        for number in numbers:
            same_type = self._descriptors[number].data_type == data_type
            require(same_type, "a shard has another data type than its tensor")
            alone = self._owners.setdefault(number, owner) == owner
            require(alone, "a shard belongs to two different tensors")

    def _sparse(self, node: list[Any]) -> Sparse:
        layout = node[0]
        sizes, nodes, options = _fields(node, list, list, dict)
        dims = decode_dims(sizes, 1)
        dense = all(type(part) is list and part[:1] == ["tensor"] for part in nodes)
        require(
            dense and len(nodes) == (2 if layout == "coo" else 3), "a sparse tensor lacks parts"
        )
        parts = tuple(map(self._tensor, nodes))
        require(all(len(part) == 2 or "kind" not in part[2] for part in nodes), "a part has a kind")
        check_sparse_parts(layout, dims, parts)
        found = _options(options, len(dims), parts[-1].data_type)
        require(found.kind != "numpy", "a sparse tensor is of the kind numpy")
        return Sparse(layout, dims, parts, options.get("coalesced", False), found)


_DECODERS: dict[str, Callable[[_Decoder, list[Any]], Any]] = {
    "dict": lambda decoder, node: decoder._pairs(node[1:]),
    "ordered": _Decoder._ordered,
    "counter": lambda decoder, node: Counter(decoder._pairs(node[1:])),
    "list": lambda decoder, node: decoder._items(node[1:]),
    "tuple": lambda decoder, node: tuple(decoder._items(node[1:])),
    "set": lambda decoder, node: decoder._unique(node[1:], None),
    "frozenset": lambda decoder, node: frozenset(decoder._unique(node[1:], None)),
    "object": _Decoder._object,
    "int": lambda _, node: _int(node),
    "complex": lambda _, node: complex(*_fields(node, float, float)),
    "scalar": lambda _, node: _scalar(node),
    "dtype": lambda _, node: TorchValue("dtype", decode_scalar_type(*_fields(node, int))),
    "device": _Decoder._device,
    "size": _Decoder._size,
    "vocabulary": _Decoder._vocabulary,
    "tensor": _Decoder._tensor,
    "sharded": _Decoder._sharded,
    "grid": _Decoder._grid,
    "coo": _Decoder._sparse,
    "csr": _Decoder._sparse,
}


def bare_key(node: Any) -> Any:
    """The value of a key's node, with its parts for each object."""
    if type(node) is not list:
        return node
    if node[0] == "object":
        return bare_key(node[2])
    if node[0] == "tuple":
        return tuple(map(bare_key, node[1:]))
    return _int(node) if node[0] == "int" else _scalar(node)


def _fields(node: list[Any], *kinds: type) -> list[Any]:
    if tuple(map(type, node[1:])) != kinds:
        raise FormatViolation(f"a {node[0]} node has the wrong fields")
    return node[1:]


def _int(node: list[Any]) -> int:
    return int.from_bytes(_fields(node, bytes)[0], "little", signed=True)


def _scalar(node: list[Any]) -> Any:
    import numpy as np

    code, data = _fields(node, int, bytes)
    data_type = _numpy_type(decode_scalar_type(code))
    require(len(data) == data_type.itemsize, "a scalar has the wrong length")
    return np.frombuffer(data, numpy_dtype(data_type))[0]


def _numpy_type(data_type: ScalarType) -> ScalarType:
    lacking = (ScalarType.complex32, ScalarType.float4_e2m1fn_x2)
    require(data_type not in lacking, f"a numpy value has the type {data_type.name}")
    return data_type


def _options(options: dict[str, Any], rank: int, data_type: ScalarType) -> TensorOptions:
    kind, requires_grad = options.get("kind", "tensor"), options.get("requires_grad", False)
    require(kind in ("tensor", "parameter", "numpy"), "a tensor is of an unknown kind")
    if kind == "numpy":
        _numpy_type(data_type)
    differentiable = "float" in data_type.name or "complex" in data_type.name
    valid = requires_grad is False or (requires_grad is True and differentiable)
    require(valid, "requires_grad is not a boolean, or is set for whole numbers")
    require(type(options.get("coalesced", False)) is bool, "coalesced is not a boolean")
    if (order := options.get("order")) is not None:
        is_list = type(order) is list and len(order) <= MAX_DIMS and all(map(is_size, order))
        require(is_list and sorted(order) == list(range(rank)), "a dimension order is malformed")
        order = tuple(order)
    place = options.get("place") if options.get("place") in PLACES else None
    return TensorOptions(kind, requires_grad, order, place)


def check_sparse_parts(layout: str, dims: tuple[int, ...], parts: Sequence[Any]) -> None:
    index_type = parts[0].data_type
    same = all(index.data_type == index_type for index in parts[:-1])
    require(same and index_type in _INDEX_TYPES[layout], "sparse indices have the wrong type")
    shapes = [part.dims for part in parts]
    require(_sparse_shapes_agree(layout, dims, shapes), "a sparse tensor's parts do not fit it")


def _sparse_shapes_agree(layout: str, dims: tuple[int, ...], parts: list[tuple[int, ...]]) -> bool:
    if layout == "coo":
        indices, values = parts
        if len(indices) != 2 or indices[0] > len(dims):
            return False
        return values == (indices[1], *dims[indices[0] :])
    starts, columns, values = parts
    batch = len(starts) - 1
    return (
        0 <= batch <= len(dims) - 2
        and starts == (*dims[:batch], dims[batch] + 1)
        and len(columns) == batch + 1
        and columns[:batch] == dims[:batch]
        and values == (*columns, *dims[batch + 2 :])
    )
