"""What training changes in a sampler: scalars, arrays, and flat containers of scalars."""

import copy
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from loops.data.epochs import NAMES_OF_THE_EPOCH
from loops.runtime.watch import ABSENT, filled

_SCALARS = (bool, int, float, str, type(None), np.generic)
_CONTAINERS = (list, tuple, dict, set, deque)
_ALWAYS_COMPARED, _COMPARED_FOR_AN_INDEX = 4096, 64
"""A larger attribute is compared once enough has been drawn to pay for that."""


class SamplerAttributes:
    """The attributes that training changes in a sampler, such as its samples' losses.

    To draw an epoch's order again takes the values that they had at its start.
    """

    def __init__(self, samplers: Sequence[Any], dataset: object) -> None:
        self._holders = {
            f"{number}.": vars(one)
            for number, one in enumerate(samplers)
            if hasattr(one, "__dict__")
            and type(one) not in (SequentialSampler, RandomSampler, BatchSampler)
        }
        self._dataset = dataset
        self._epochs = {
            f"{number}.{name}"
            for number, one in enumerate(samplers)
            for name in NAMES_OF_THE_EPOCH
            if hasattr(one, "set_epoch")
        }
        self._at_start = self._copies()
        self._as_given: dict[str, Any] = {}
        """The first value of each that training has changed."""
        self._own: dict[str, Any] = {}
        """The first value of each that an epoch's start changes, as drawing again does too."""
        self._as_started: dict[str, Any] = {}
        """What that has left in those that are no scalars. They are saved if they move on."""
        self.drawn = 0
        """How many indices have been drawn since the large ones were compared."""

    def __bool__(self) -> bool:
        return bool(self._as_given)

    def look(self, *, at_all: bool = False) -> None:
        most = _ALWAYS_COMPARED + _COMPARED_FOR_AN_INDEX * self.drawn
        for name, now in self._live().items():
            is_known = name in self._as_given or (
                name in self._own and name not in self._as_started
            )
            if not is_known and (at_all or _size_of(now) <= most):
                self.drawn *= _size_of(now) <= _ALWAYS_COMPARED
                before = self._at_start.get(name, ABSENT)
                if not _is_same(self._as_started.get(name, before), now):
                    self._as_given[name] = self._own.get(name, before)

    @contextmanager
    def starting_an_epoch(self) -> Iterator[None]:
        """The block sets the epoch and makes its first draw."""
        self.look(at_all=True)
        self._at_start = self._copies()
        yield
        for name, now in self._live().items():
            before = self._at_start.get(name, ABSENT)
            if name in self._as_given or (name not in self._own and _is_same(before, now)):
                continue
            self._own.setdefault(name, before)
            if isinstance(now, torch.Tensor) and now.is_floating_point():
                self._as_given[name] = before  # These are scores, and no order.
            elif not isinstance(now, _SCALARS):
                self._as_started[name] = _copy_of(now)

    def forget_start(self) -> None:
        """What drawing had changed has been put back."""
        self._as_started.clear()

    def at_start(self) -> dict[str, Any]:
        self.look()
        return {name: value for name, value in self._at_start.items() if name in self._as_given}

    def state_dict(self) -> dict[str, Any]:
        self.look()
        return {name: _copy_of(now) for name, now in self._live().items() if name in self._as_given}

    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        """Those that `values` lacks go back to what they were before training changed them."""
        for name in values.keys() - self._as_given.keys():
            self._as_given[name] = self._own.get(name, self._at_start.get(name, ABSENT))
        for path, value in {**self._as_given, **values}.items():
            number, dot, name = path.partition(".")
            holder = self._holders.get(number + dot, {})
            if value is ABSENT:
                holder.pop(name, None)
            else:
                holder[name] = filled(holder.get(name), _copy_of(value))

    def _live(self) -> dict[str, Any]:
        return {
            prefix + name: value
            for prefix, holder in self._holders.items()
            for name, value in holder.items()
            if value is not self._dataset and prefix + name not in self._epochs and _is_plain(value)
        }

    def _copies(self) -> dict[str, Any]:
        return {name: _copy_of(value) for name, value in self._live().items()}


def _is_plain(value: Any) -> bool:
    if type(value) in _CONTAINERS:
        items = (*islice(value, 8), *islice(value.values() if type(value) is dict else (), 8))
        return all(isinstance(item, _SCALARS) for item in items)
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf"
    is_dense = type(value) is torch.Tensor and value.layout is torch.strided
    return is_dense or isinstance(value, _SCALARS)


def _size_of(value: Any) -> int:
    if isinstance(value, torch.Tensor | np.ndarray):
        return int(np.prod(value.shape))
    return len(value) if type(value) in _CONTAINERS else 1


def _copy_of(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.copy(value)


def _is_same(one: Any, other: Any) -> bool:
    if type(one) is not type(other) or getattr(one, "shape", ()) != getattr(other, "shape", ()):
        return False
    if isinstance(one, torch.Tensor | np.ndarray):
        return bool(((one == other) | ((one != one) & (other != other))).all())
    return one is other or bool(one == other)
