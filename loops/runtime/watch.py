"""Telling whether a value has changed, and saving and restoring one without pickle."""

import enum
import pathlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from itertools import islice
from operator import is_
from typing import Any

import numpy as np
import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

import tensorstore_fmt as tsf
from loops.runtime.digests import (
    SAMPLED,
    WHOLE,
    dense_parts,
    digest,
    digests,
    request_for,
    tensor_digests,
)
from loops.runtime.reachable import children, step_to
from loops.runtime.readback import Request
from tensorstore_fmt.internal import generator_state, is_generator, set_generator_state

ABSENT = object()
"""Stands for an attribute or an item that is not there."""
SCALARS = frozenset({bool, int, float, complex, str, bytes, type(None)})
CONTAINERS = (dict, list, tuple, set, frozenset, deque)
STORED = frozenset({*CONTAINERS, defaultdict, OrderedDict, Counter, torch.Size})
_ITEMS_WATCHED = 4096
_BYTES_COMPARED = 16 << 20
"""Of a longer container the first items and the length are watched, and of more bytes a sample."""
MOST_ITEMS = 1_000_000
_ITEMS_FOR_AN_ARRAY = 20


def is_unchanged(one: object, other: object) -> bool:
    """Whether they are one object, or equal numbers or texts."""
    return one is other or (type(one) is type(other) and type(one) in SCALARS and one == other)


def is_array(value: object) -> bool:
    """Whether it changes in place and holds no objects: a tensor, an array or a generator."""
    is_numbers = isinstance(value, np.ndarray) and value.dtype != object
    is_loader = isinstance(value, _BaseDataLoaderIter)
    return is_numbers or is_loader or isinstance(value, torch.Tensor) or is_generator(value)


def bytes_in(value: object) -> int:
    if isinstance(value, torch.Tensor):
        return sum(part.nbytes for part in dense_parts(value))
    return value.nbytes if isinstance(value, np.ndarray) else 0


@dataclass
class Contents:
    """What a value holds, down to the first objects that are neither containers nor arrays."""

    containers: list[Any] = field(default_factory=list)
    arrays: list[Any] = field(default_factory=list)
    objects: list[tuple[str, Any]] = field(default_factory=list)

    def add(self, value: Any, path: str, seen: dict[int, Any]) -> "Contents":
        """What is in `seen` is passed over, and the containers and arrays are put there."""
        if type(value) in SCALARS or id(value) in seen:
            return self
        if isinstance(value, CONTAINERS):
            if not isinstance(value, tuple | frozenset):  # Equal ones are one object by chance.
                seen[id(value)] = value
            self.containers.append(value)
            for index, (key, item) in enumerate(children(value, _ITEMS_WATCHED)):
                if type(item) not in SCALARS:
                    self.add(item, path + step_to(key, index), seen)
        elif is_array(value):
            seen[id(value)] = value
            self.arrays.append(value)
        else:
            self.objects.append((path, value))
        return self

    def digest(self) -> int:
        """That of the numbers, the text and samples of the arrays, the same in any process."""
        plain = [
            len(one)
            if isinstance(one, set | frozenset)
            else [item for _, item in children(one, _ITEMS_WATCHED) if type(item) in SCALARS]
            for one in self.containers
        ]
        return digest([repr(plain), _signatures(self.arrays, whole=False)])


def _signatures(arrays: list[Any], *, whole: bool) -> list[int]:
    tensors = [] if whole else [one for one in arrays if isinstance(one, torch.Tensor)]
    others = [
        one._num_yielded if isinstance(one, _BaseDataLoaderIter) else one
        for one in arrays
        if whole or not isinstance(one, torch.Tensor)
    ]
    return tensor_digests(tensors) + digests(others, WHOLE if whole else SAMPLED)


class Watch:
    """Knows what some contents were when it was made.

    With `samples`, or beyond 16 MiB, tensors are known by a sample and by torch's count of writes.
    With `later`, the arrays are first read by `note_arrays`.
    """

    def __init__(self, contents: Contents, *, samples: bool = False, later: bool = False) -> None:
        self.contents = contents
        self._is_whole = not samples and sum(map(bytes_in, contents.arrays)) <= _BYTES_COMPARED
        self._items = [
            (view, len(view), tuple(islice(view, _ITEMS_WATCHED)))
            for one in contents.containers
            if not isinstance(one, tuple | frozenset)
            for view in ((one, one.values()) if isinstance(one, dict) else (one,))
        ]
        self._arrays = [] if later else self._arrays_now()

    def note_arrays(self) -> None:
        self._arrays = self._arrays or self._arrays_now()

    def request(self) -> Request:
        """What a look at the arrays reads."""
        return request_for(self.contents.arrays, whole=self._is_whole)

    def has_changed(self) -> bool:
        for view, length, items in self._items:
            if len(view) != length or not all(map(is_, view, items)):
                return True
        return bool(self._arrays) and self.arrays_have_changed()

    def arrays_have_changed(self) -> bool:
        return self._arrays != self._arrays_now()

    def has_only_grown(self) -> bool:
        """Whether all that it had is as it was, as in a log."""
        is_kept = (
            len(view) >= length and all(map(is_, view, items))
            for view, length, items in self._items
        )
        return all(is_kept) and not self.arrays_have_changed()

    def _arrays_now(self) -> list[int]:
        if not (arrays := self.contents.arrays):
            return []
        tensors = [] if self._is_whole else [one for one in arrays if torch.is_tensor(one)]
        versions = [one._version for one in tensors if not one.is_inference()]
        return _signatures(arrays, whole=self._is_whole) + versions


class Packing:
    """A value as a tree to store, with a mark for each container, array and object in it.

    "=" marks what was there when `watch` was made, and is filled in place, since other objects may
    hold it too. "h" and "d" mark what is new, on the host or on a device. "k" marks what is kept
    as it is, because it is saved elsewhere.

    Raises:
        UnsupportedValue: If it holds a new object that only a pickle could make again.
        LimitExceeded: If it has over `most_bytes`, or over `MOST_ITEMS` items.
    """

    def __init__(
        self, value: Any, watch: Watch | None, first: Any, known: Container[int], most_bytes: int
    ) -> None:
        contents = watch.contents if watch else Contents()
        self._own = set(map(id, (*contents.containers, *contents.arrays)))
        held = (item for one in contents.containers for _, item in children(one, _ITEMS_WATCHED))
        self._held = {id(first), *map(id, held)}
        self._known, self._bytes_left, self._items_left = known, most_bytes, MOST_ITEMS
        self._marks: list[str] = []
        self.record = {"value": self._packed(value), "marks": "".join(self._marks)}

    def _packed(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return value
        is_own, is_container = id(value) in self._own, isinstance(value, CONTAINERS)
        if not is_own and id(value) in self._known and id(value) in self._held:
            self._marks.append("k")
            return ()
        if is_container and (is_own or type(value) in STORED):
            self._marks.append("=" if is_own else "h")
            self._count(len(value), 0)
            return mapped(value, lambda key, item: self._packed(item), as_plain=is_own)
        if is_array(value) and not isinstance(value, _BaseDataLoaderIter):
            is_tensor = isinstance(value, torch.Tensor)
            self._marks.append("=" if is_own else "d" if is_tensor and not value.is_cpu else "h")
            self._count(_ITEMS_FOR_AN_ARRAY, bytes_in(value))
            return value.detach() if is_tensor and not value.is_leaf else value
        is_value = isinstance(value, enum.Enum | pathlib.PurePath | np.generic)
        if is_container or (not is_value and any(True for _ in children(value))):
            raise tsf.UnsupportedValue(f"it holds a new {type(value).__name__}")
        self._marks.append("h")
        return value

    def _count(self, items: int, size: int) -> None:
        self._items_left, self._bytes_left = self._items_left - items, self._bytes_left - size
        if self._items_left < 0 or self._bytes_left < 0:
            raise tsf.LimitExceeded("it is too large")


def unpacked(live: Any, record: dict[str, Any], device: torch.device) -> Any:
    """What is to stand in the place of `live`, from a `Packing`'s record."""
    marks = iter(record["marks"])

    def unpack(live: Any, value: Any) -> Any:
        if type(value) in SCALARS:
            return value
        if (mark := next(marks)) == "k":
            return live
        if isinstance(value, CONTAINERS):
            old = dict(children(live, None)) if isinstance(live, CONTAINERS) else {}
            new = mapped(value, lambda key, item: unpack(old.get(key), item), as_plain=False)
            return filled(live, new) if mark == "=" else new
        if isinstance(value, torch.Tensor) and mark == "d":
            return value.to(device)
        return filled(live, value) if mark == "=" else value

    return unpack(live, record["value"])


def filled(live: Any, value: Any) -> Any:
    """The live object with the value's contents if they fit in it, or else the value."""
    if isinstance(live, torch.Tensor) and isinstance(value, torch.Tensor):
        with torch.inference_mode(live.is_inference()), torch.no_grad():
            if (live.shape, live.dtype, live.layout) == (value.shape, value.dtype, value.layout):
                return live.copy_(value)
            live.data = value.to(live.device)
    elif is_generator(live) and is_generator(value):
        set_generator_state(live, generator_state(value))
    elif isinstance(live, np.ndarray) and live.shape == getattr(value, "shape", None):
        live[...] = value
    elif isinstance(live, dict | set) and isinstance(value, dict | set):
        live.clear()
        (dict.update if type(live) is Counter else type(live).update)(live, value)  # type: ignore[arg-type]
    elif isinstance(live, list | deque) and isinstance(value, list | deque):
        live.clear()
        live.extend(value)
    elif isinstance(live, tuple) and hasattr(live, "_make") and len(live) == len(value):
        return live._make(value)
    else:
        return value
    return live


def mapped(container: Any, function: Callable[[Any, Any], Any], *, as_plain: bool) -> Any:
    """A container of the function's results for the keys and items, of the same or a plain type."""
    if isinstance(container, dict):
        items = {key: function(key, item) for key, item in container.items()}
        if as_plain:
            return items
        (same := container.copy()).clear()
        (dict.update if type(same) is Counter else type(same).update)(same, items)
        return same
    if isinstance(container, set | frozenset):
        return container
    is_flat = SCALARS.issuperset(map(type, container))
    found = list(container) if is_flat else [function(*item) for item in enumerate(container)]
    if isinstance(container, tuple):
        return tuple(found) if as_plain else type(container)(found)
    return deque(found, container.maxlen) if type(container) is deque else found
