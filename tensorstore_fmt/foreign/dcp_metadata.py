"""The `.metadata` of a torch.distributed.checkpoint folder: which values it has, and where.

It is a pickle of torch's dataclasses. They are read as the records here, and never imported. A
shard's records take kilobytes, so they are packed into arrays while the pickle is still being read.
"""

import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import Any, NamedTuple, TypeVar

from ..format import boxes, limits
from ..format.descriptors import ScalarType
from ..format.manifest import FormatViolation, decode_dims, is_size, require
from ..format.tree import TorchValue, Unreadable
from ..storage import Reader
from . import pickles
from .pickles import Call, Global
from .streams import as_file
from .torch_pickle import Interpreter

Kind = TypeVar("Kind")
_DCP = "torch.distributed.checkpoint."
_CHUNK, _PLACE = _DCP + "metadata.ChunkStorageMetadata", _DCP + "filesystem._StorageInfo"


class Boxes:
    """A tensor's shards that have elements."""

    def __init__(self) -> None:
        self.count, self.axes = 0, -1
        self._numbers = array("q")

    def add(self, chunks: list[Any]) -> None:
        for chunk in chunks:
            fields = _fields(chunk, _CHUNK, "a shard")
            offsets, sizes = _sizes(fields["offsets"]), _sizes(fields["sizes"])
            is_valid = self.axes in (-1, len(sizes)) and len(offsets) == len(sizes)
            require(is_valid, "a shard has the wrong dimensions")
            self.axes = len(sizes)
            if all(sizes):
                self._numbers.extend(offsets + sizes)
                self.count += 1

    def __getitem__(self, number: int) -> boxes.Box:
        numbers = self._numbers[2 * self.axes * number : 2 * self.axes * (number + 1)]
        return boxes.placed(numbers[: self.axes], numbers[self.axes :])

    def __iter__(self) -> Iterator[boxes.Box]:
        return map(self.__getitem__, range(self.count))


class Places:
    """Where the items lie. An item is what torch.save wrote for one shard or one other value."""

    def __init__(self) -> None:
        self.files: dict[tuple[str, str | None], int] = {}
        """The number of each file, by its name and the first transform that it went through."""
        self._rows: defaultdict[tuple[str, int], array[int]] = defaultdict(lambda: array("q"))

    def add(self, items: list[Any]) -> None:
        for key, value in zip(items[::2], items[1::2], strict=True):
            index = _fields(key, _DCP + "metadata.MetadataIndex", "an item's name")
            place = _fields(value, _PLACE, "an item's place")
            file, offset, length = place["relative_path"], place["offset"], place["length"]
            is_valid = type(file) is str and is_size(offset) and is_size(length)
            require(is_valid, "an item's file, offset or length is malformed")
            transform = None
            if (listed := place.get("transform_descriptors")) is not None and listed.items:
                transform = _expect(listed.items[0], str, "a transform")
            number = self.files.setdefault((file, transform), len(self.files))
            offsets = () if index.get("offset") is None else _sizes(index["offset"])
            name = _expect(index["fqn"], str, "an item's name")
            self._rows[name, len(offsets)].extend((*offsets, number, offset, length))

    def take(self, name: str, shards: Iterable[boxes.Box], axes: int) -> Iterator[int]:
        """The file's number, the offset and the length of each shard in turn."""
        rows = self._rows.pop((name, axes), array("q"))
        ends = {tuple(rows[at - axes : at]): at for at in range(axes, len(rows), axes + 3)}
        for shard in shards:
            if (at := ends.get(tuple(axis.start for axis in shard))) is None:
                raise FormatViolation(f"it names no file for {describe(name, shard)}")
            yield from rows[at : at + 3]


class Tensor(NamedTuple):
    """A tensor as the metadata declares it."""

    dims: tuple[int, ...]
    data_type: ScalarType
    shards: Boxes


class Metadata(NamedTuple):
    """A folder's values by their flattened names."""

    values: dict[str, Tensor | Unreadable | None]
    """None stands for a value that is no tensor."""
    paths: dict[str, Any]
    """The keys that each name was joined from, if the planner flattened the state."""
    places: Places


def _pack(container: Call) -> None:
    """Move a batch of shards' records into the arrays that take their container's place."""
    if container.state is None and container.items:
        kind = {_CHUNK: Boxes, _PLACE: Places}.get(_class_of(container.items[-1]))
        container.state = kind and kind()
    if type(container.state) in (Boxes, Places):
        container.state.add(container.items)
        container.target, container.items = Global(_DCP + "packed"), []


def describe(name: str, shard: boxes.Box) -> str:
    index = ", ".join(f"{axis.start}:{axis.stop}" for axis in shard)
    return repr(name[:200]) + (index and f"[{index}]")


def read(reader: Reader) -> Metadata:
    limits.check("manifest_bytes", reader.size, f"The size of {reader.name}")
    in_use = pickles.memo_keys_in_use(as_file(reader))
    record = pickles.parse(as_file(reader), reader.name, in_use, _pack).value
    nothing = Unreadable("it lies outside the pickle")
    interpreter = Interpreter(lambda key: nothing, reader.size, reader.name, makers=_MAKERS)
    return _expect(interpreter.tree(record), Metadata, "its content")


def problem_with_shards(tensor: Tensor) -> str | None:
    """Why the shards do not hold each element exactly once, if they do not."""
    shards = list(tensor.shards)
    for shard in shards:
        if any(axis.stop > size for axis, size in zip(shard, tensor.dims, strict=True)):
            return f"reach past its shape {list(tensor.dims)}"
    held, wanted = sum(prod(boxes.shape(shard)) for shard in shards), prod(tensor.dims)
    if held < wanted:
        return f"hold only {held:,} of its {wanted:,} elements"
    return None if _tile(tensor.dims, shards) else "overlap"


def _tile(dims: tuple[int, ...], shards: list[boxes.Box]) -> bool:
    # Shards need not form a grid, and comparing all pairs would take too long. If every cut is
    # moved to a random place, the volumes still add up only where the shards fit exactly.
    moved: defaultdict[tuple[int, int], int] = defaultdict(lambda: int.from_bytes(os.urandom(8)))

    def volume(box: boxes.Box) -> int:
        return prod(moved[n, axis.stop] - moved[n, axis.start] for n, axis in enumerate(box))

    return sum(map(volume, shards)) == volume(boxes.whole(dims))


def _expect(value: Any, kind: type[Kind], what: str) -> Kind:
    if not isinstance(value, kind):
        raise FormatViolation(f"{what} is not what torch.distributed.checkpoint writes")
    return value


def _class_of(record: Any) -> str:
    return record.target.name if type(record) is Call and type(record.target) is Global else ""


def _fields(record: Any, name: str, what: str) -> dict[str, Any]:
    """Those of a small dataclass, still as records."""
    if _class_of(record) != name or len(items := record.state.items) > 32:
        raise FormatViolation(f"{what} is not what torch.distributed.checkpoint writes")
    return {items[at]: items[at + 1] for at in range(0, len(items), 2) if type(items[at]) is str}


def _sizes(record: Any) -> tuple[int, ...]:
    sizes = record.arguments[0] if _class_of(record) == "torch.Size" else record
    return decode_dims(sizes.items if type(sizes) is Call else list(sizes), 1)


def _metadata(fields: dict[str, Any]) -> Metadata:
    values = _expect(fields["state_dict_metadata"], dict, "its list of values")
    for name, value in values.items():
        _expect(name, str, "a value's name")
        if value is not None and type(value) is not Unreadable:
            _expect(value, Tensor, f"the entry of {name!r:.200}")
    places = _expect(fields["storage_data"] or Places(), Places, "its list of files")
    paths = fields.get("planner_data")
    return Metadata(values, paths if isinstance(paths, dict) else {}, places)


def _tensor(fields: dict[str, Any]) -> Tensor | Unreadable:
    dtype = fields["properties"]
    if type(dtype) is not TorchValue:
        return Unreadable(f"the format has no dtype {getattr(dtype, 'parts', 'like its')!s:.40}")
    data_type = _expect(dtype.value, ScalarType, "a tensor's dtype")
    size = fields["size"]
    dims = decode_dims(list(size.value if type(size) is TorchValue else size), data_type.itemsize)
    shards = _expect(fields["chunks"] or Boxes(), Boxes, "a shard")
    require(shards.axes in (-1, len(dims)), "a shard has the wrong dimensions")
    return Tensor(dims, data_type, shards)


def _from_state(make: Callable[[Any], Any]) -> Callable[[Interpreter, Call], Any]:
    return lambda interpreter, call: make(interpreter.value(call.state))


_CLASSES: dict[str, Callable[[Any], Any]] = {
    "metadata.Metadata": _metadata,
    "metadata.TensorStorageMetadata": _tensor,
    "metadata.TensorProperties": lambda state: state[0],  # Only the dtype is of use.
    "metadata.BytesStorageMetadata": lambda fields: None,
    "packed": lambda packed: packed,
}
_MAKERS = {_DCP + name: _from_state(make) for name, make in _CLASSES.items()}
