"""The `.metadata` of a torch.distributed.checkpoint folder: which values it has, and where.

It is a pickle of torch's dataclasses. They are read as the records here, and never imported.
"""

import io
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple, TypeVar

from ..format import boxes
from ..format.descriptors import ScalarType
from ..format.manifest import FormatViolation, decode_dims, is_size, require
from ..format.tree import TorchValue, Unreadable
from ..storage import Reader
from . import pickles
from .pickles import Call
from .streams import read_all
from .torch_pickle import Interpreter

Kind = TypeVar("Kind")
Offsets = tuple[int, ...]


class Place(NamedTuple):
    """Where an item lies. An item is what torch.save wrote for one shard or one other value."""

    file: str
    offset: int
    length: int
    transforms: list[Any]


class _Chunk(NamedTuple):
    box: boxes.Box


class Tensor(NamedTuple):
    """A tensor as the metadata declares it."""

    dims: tuple[int, ...]
    data_type: ScalarType
    shards: list[boxes.Box]
    """Those that have elements."""


class Metadata(NamedTuple):
    """A folder's values by their flattened names."""

    values: dict[str, Tensor | Unreadable | None]
    """None stands for a value that is no tensor."""
    paths: dict[str, Any]
    """The keys that each name was joined from, if the planner flattened the state."""
    places: dict[tuple[str, Offsets | None], Place]

    def place(self, name: str, shard: boxes.Box | None) -> Place:
        offsets = None if shard is None else tuple(axis.start for axis in shard)
        if (found := self.places.get((name, offsets))) is None:
            raise FormatViolation(f"it names no file for {describe(name, shard)}")
        return found


def describe(name: str, shard: boxes.Box | None) -> str:
    index = ", ".join(f"{axis.start}:{axis.stop}" for axis in shard or ())
    return repr(name[:200]) + (index and f"[{index}]")


def read(reader: Reader) -> Metadata:
    record = pickles.parse(io.BytesIO(read_all(reader)), reader.name).value
    nothing = Unreadable("it lies outside the pickle")
    interpreter = Interpreter(lambda key: nothing, reader.size, reader.name, makers=_MAKERS)
    return _expect(interpreter.tree(record), Metadata, "its content")


def problem_with_shards(tensor: Tensor) -> str | None:
    """Why the shards do not hold each element exactly once, if they do not."""
    for shard in tensor.shards:
        if any(axis.stop > size for axis, size in zip(shard, tensor.dims, strict=True)):
            return f"reach past its shape {list(tensor.dims)}"
    held, wanted = sum(prod(boxes.shape(shard)) for shard in tensor.shards), prod(tensor.dims)
    if held < wanted:
        return f"hold only {held:,} of its {wanted:,} elements"
    return None if _tile(tensor.dims, tensor.shards) else "overlap"


def _tile(dims: tuple[int, ...], shards: Sequence[boxes.Box]) -> bool:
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


def _sizes(value: Any, itemsize: int = 1) -> tuple[int, ...]:
    return decode_dims(list(value.value if type(value) is TorchValue else value), itemsize)


def _metadata(fields: dict[str, Any]) -> Metadata:
    values = _expect(fields["state_dict_metadata"], dict, "its list of values")
    for name, value in values.items():
        _expect(name, str, "a value's name")
        if value is not None and type(value) is not Unreadable:
            _expect(value, Tensor, f"the entry of {name!r:.200}")
    places = _expect(fields["storage_data"], dict, "its list of files")
    for place in places.values():
        _expect(place, Place, "an item's place")
    paths = fields.get("planner_data")
    return Metadata(values, paths if isinstance(paths, dict) else {}, places)


def _tensor(fields: dict[str, Any]) -> Tensor | Unreadable:
    dtype = fields["properties"]
    if type(dtype) is not TorchValue:
        return Unreadable(f"the format has no dtype {getattr(dtype, 'parts', 'like its')!s:.40}")
    data_type = _expect(dtype.value, ScalarType, "a tensor's dtype")
    dims = _sizes(fields["size"], data_type.itemsize)
    shards = [_expect(chunk, _Chunk, "a shard").box for chunk in fields["chunks"]]
    require(all(len(shard) == len(dims) for shard in shards), "a shard has the wrong dimensions")
    return Tensor(dims, data_type, [shard for shard in shards if all(shard)])


def _chunk(fields: dict[str, Any]) -> _Chunk:
    return _Chunk(boxes.placed(_sizes(fields["offsets"]), _sizes(fields["sizes"])))


def _index(fields: dict[str, Any]) -> tuple[str, Offsets | None]:
    offset = fields.get("offset")
    return fields["fqn"], None if offset is None else _sizes(offset)


def _place(fields: dict[str, Any]) -> Place:
    transforms = _expect(fields.get("transform_descriptors") or [], list, "a list of transforms")
    place = Place(fields["relative_path"], fields["offset"], fields["length"], transforms)
    is_valid = type(place.file) is str and is_size(place.offset) and is_size(place.length)
    require(is_valid, "an item's file, offset or length is malformed")
    return place


def _from_state(make: Callable[[Any], Any]) -> Callable[[Interpreter, Call], Any]:
    return lambda interpreter, call: make(interpreter.value(call.state))


_CLASSES: dict[str, Callable[[Any], Any]] = {
    "metadata.Metadata": _metadata,
    "metadata.TensorStorageMetadata": _tensor,
    "metadata.TensorProperties": lambda state: state[0],  # Only the dtype is of use.
    "metadata.ChunkStorageMetadata": _chunk,
    "metadata.BytesStorageMetadata": lambda fields: None,
    "metadata.MetadataIndex": _index,
    "filesystem._StorageInfo": _place,
}
_MAKERS = {f"torch.distributed.checkpoint.{n}": _from_state(make) for n, make in _CLASSES.items()}
