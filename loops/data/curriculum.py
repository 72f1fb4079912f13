"""The attributes that a script gives its dataset, its transforms and its batching as it trains."""

import inspect
import operator
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

from loops.data.hugging_face import is_stream
from loops.data.memory import LARGEST_OF_A_DATASET
from loops.data.source import Stateful, can_be_rebuilt, length_of, samplers_of
from loops.data.values import ABSENT, copy_of_value, is_plain, is_same, size_of
from loops.runtime.reachable import children

_OBJECTS_WATCHED = 24
_PARTS = ("dataset", "transform", "augment")
"""An attribute with one of these in its name is part of the data. Another may be a trainer."""


class Curriculum:
    """Finds the attributes that are assigned between two reads, and so not by the data itself.

    Call `look` before each read, and `note` after it.
    """

    def __init__(self, loader: Any) -> None:
        is_indexed = can_be_rebuilt(loader) and not isinstance(loader.dataset, IterableDataset)
        self._sized = loader.dataset if is_indexed else None
        self._holders = {
            path: vars(one) for path, one in islice(_objects_of(loader), _OBJECTS_WATCHED)
        }
        self._noted = {path: dict(holder) for path, holder in self._holders.items()}
        self._as_given: dict[tuple[str, str], Any] = {}
        """The first value of each that the script has assigned."""
        self._own: set[tuple[str, str]] = set()
        """Those that reading assigns."""
        self._first_length = self._saved_length = self._length()

    def look(self) -> None:
        for path, before, names in self._changes():
            # A flag that comes with a file handle, say, would be untrue without it.
            if all(_can_be_saved(self._holders[path][name]) for name in names):
                for name in names:
                    self._as_given.setdefault((path, name), before.get(name, ABSENT))

    def note(self) -> None:
        for path, _, names in self._changes():
            self._own.update((path, name) for name in names)

    def lost(self) -> str | None:
        """Call this after the first read that follows a restore."""
        saved, self._saved_length = self._saved_length, self._first_length
        if saved == self._first_length or self._length() != self._first_length:
            return None
        return (
            f"The dataset had {saved} samples before the restart, and has {self._first_length} "
            "again. Keep its size in a number or a list that you assign to one of its attributes, "
            "or restore it yourself."
        )

    def state_dict(self) -> dict[str, Any]:
        self.look()
        values = {
            f"{path}.{name}": list(now) if type(now) is range else copy_of_value(now)
            for path, name in self._as_given
            if (path, name) not in self._own
            and _can_be_saved(now := self._holders[path].get(name, ABSENT))
        }
        return {"values": values, "length": self._length()}

    def reset(self) -> None:
        """Put back what the attributes were before the script assigned them."""
        self.look()
        self._assign({key: one for key, one in self._as_given.items() if key not in self._own})

    def load_state_dict(self, state: Mapping[str, Any], *, in_mid_pass: bool) -> None:
        self.look()
        values = {}
        for key, value in state.get("values", {}).items():
            path, _, name = key.rpartition(".")
            if path in self._holders:
                self._as_given.setdefault((path, name), self._holders[path].get(name, ABSENT))
                values[path, name] = copy_of_value(value)
        self._assign(values)
        first = self._first_length
        self._saved_length = state.get("length", first) if in_mid_pass else first

    def _assign(self, values: Mapping[tuple[str, str], Any]) -> None:
        for (path, name), value in values.items():
            if value is ABSENT:
                self._holders[path].pop(name, None)
            else:
                self._holders[path][name] = value
        self._changes()

    def _length(self) -> int | None:
        return None if self._sized is None else length_of(self._sized)

    def _changes(self) -> list[tuple[str, dict[str, Any], list[str]]]:
        """For each object that has changed since the last call: its path, its past, the names."""
        found = []
        for path, now in self._holders.items():
            before = self._noted[path]
            if len(now) != len(before) or not all(map(operator.is_, now.values(), before.values())):
                self._noted[path] = dict(now)
                names = [
                    name
                    for name, value in now.items()
                    if _differ(before.get(name, ABSENT), value) and name != "training"
                ]
                found.append((path, before, names))
        return found


def _objects_of(loader: Any) -> Iterator[tuple[str, object]]:
    if not can_be_rebuilt(loader):
        yield from () if isinstance(loader, DataLoader) else _with_parts("dataset", loader)
        return
    for number, sampler in enumerate(samplers_of(loader)):
        if type(sampler) in (BatchSampler, RandomSampler):
            yield f"sampler {number}", sampler
    if not loader.persistent_workers:  # Those keep the copies that they were started with.
        yield from _with_parts("collate_fn", loader.collate_fn)
        yield from _with_parts("dataset", loader.dataset)


def _with_parts(path: str, value: object, depth: int = 5) -> Iterator[tuple[str, object]]:
    if not depth or is_stream(value):
        return
    is_sequence = isinstance(value, list | tuple)
    saves_itself = isinstance(value, Stateful) and not isinstance(value, torch.nn.Module)
    if type(getattr(value, "__dict__", None)) is dict and not (
        saves_itself or inspect.isroutine(value)
    ):
        yield path, value
    for name, part in children(value, _OBJECTS_WATCHED):
        if is_sequence or any(word in str(name) for word in _PARTS):
            yield from _with_parts(f"{path}.{name}", part, depth - 1)


def _can_be_saved(value: Any) -> bool:
    if type(value) is range:
        return len(value) <= LARGEST_OF_A_DATASET
    return is_plain(value) and size_of(value) <= LARGEST_OF_A_DATASET


def _differ(one: Any, other: Any) -> bool:
    return one is not other and not (isinstance(one, int | float | str) and is_same(one, other))
