"""What a script changes in its sampler and its dataset while it trains, which a position holds."""

import copy
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice, repeat
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from loops.data.epochs import NAMES_OF_THE_EPOCH, EpochSetter
from loops.data.memory import refill
from loops.data.source import can_be_rebuilt, samplers_of

_ABSENT = object()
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
        self._own: set[str] = set()
        """Those that drawing changes, and that drawing again brings back."""
        self.drawn = 0
        """How many indices have been drawn since the large ones were compared."""

    def __bool__(self) -> bool:
        return bool(self._as_given)

    def look(self, *, at_all: bool = False) -> None:
        most = _ALWAYS_COMPARED + _COMPARED_FOR_AN_INDEX * self.drawn
        for name, now in self._live().items():
            is_known = name in self._as_given or name in self._own
            if not is_known and (at_all or _size(now) <= most):
                self.drawn *= _size(now) <= _ALWAYS_COMPARED
                if not _is_same(before := self._at_start.get(name, _ABSENT), now):
                    self._as_given[name] = before

    @contextmanager
    def starting_an_epoch(self) -> Iterator[None]:
        """The block sets the epoch and makes its first draw."""
        self.look(at_all=True)
        self._at_start = self._copies()
        yield
        changed = (
            n
            for n, now in self._live().items()
            if not _is_same(self._at_start.get(n, _ABSENT), now)
        )
        self._own |= set(changed) - self._as_given.keys()

    def at_start(self) -> dict[str, Any]:
        self.look()
        return {name: value for name, value in self._at_start.items() if name in self._as_given}

    def state_dict(self) -> dict[str, Any]:
        self.look()
        return {name: _copy(now) for name, now in self._live().items() if name in self._as_given}

    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        """Those that `values` lacks go back to what they were before training changed them."""
        for name in values.keys() - self._as_given.keys():
            self._as_given[name] = self._at_start.get(name, _ABSENT)
        for path, value in {**self._as_given, **values}.items():
            number, dot, name = path.partition(".")
            holder = self._holders.get(number + dot, {})
            if value is _ABSENT:
                holder.pop(name, None)
            else:
                holder[name] = _filled(holder.get(name), value)

    def _live(self) -> dict[str, Any]:
        return {
            prefix + name: value
            for prefix, holder in self._holders.items()
            for name, value in holder.items()
            if value is not self._dataset and prefix + name not in self._epochs and _is_plain(value)
        }

    def _copies(self) -> dict[str, Any]:
        return {name: _copy(value) for name, value in self._live().items()}


class Adjustments:
    """Those, and the epochs that the script sets, for one loader."""

    def __init__(self, loader: Any) -> None:
        is_known = can_be_rebuilt(loader)
        samplers = list(samplers_of(loader)) if is_known else []
        self.dataset = EpochSetter(loader.dataset if is_known else loader)
        self.samplers = [one for one in map(EpochSetter, samplers) if one.can_be_set]
        self.attributes = SamplerAttributes(samplers, self.dataset.target)
        self.setters = [one for one in (self.dataset, *self.samplers) if one.can_be_set]
        self._was_automatic = False

    def look(self, epoch: int) -> None:
        for setter in self.setters:
            setter.look(epoch)

    def begin(self, epoch: int) -> bool:
        """A pass is opened. Gives whether the script has just taken over the dataset's epoch."""
        for setter in self.setters:
            setter.begin(epoch)
        if any(setter.is_scripts for setter in self.samplers):
            for setter in self.samplers:  # One may pass the call on to another.
                setter.leave_to_the_script()
        before, self._was_automatic = self._was_automatic, self.dataset.is_automatic
        return before and not self._was_automatic

    def forget_calls(self, epoch: int) -> None:
        for setter in self.setters:
            setter.forget_call(epoch)

    def note(self) -> None:
        for setter in self.setters:
            setter.note()

    def state_dict(self) -> dict[str, Any]:
        return {
            "epochs": [setter.state_dict() for setter in self.setters],
            "asked": [setter.asked for setter in self.setters],
            "sampler": self.attributes.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = zip(state.get("epochs", ()), state.get("asked", repeat(None)), strict=False)
        for setter, epochs in zip(self.setters, saved, strict=False):
            setter.load_state_dict(*epochs)
        self.attributes.load_state_dict(state.get("sampler", {}))
        self.note()


def _is_plain(value: Any) -> bool:
    if type(value) in _CONTAINERS:
        items = (*islice(value, 8), *islice(value.values() if type(value) is dict else (), 8))
        return all(isinstance(item, _SCALARS) for item in items)
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf"
    is_dense = type(value) is torch.Tensor and value.layout is torch.strided
    return is_dense or isinstance(value, _SCALARS)


def _size(value: Any) -> int:
    if isinstance(value, torch.Tensor | np.ndarray):
        return int(np.prod(value.shape))
    return len(value) if type(value) in _CONTAINERS else 1


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.copy(value)


def _is_same(one: Any, other: Any) -> bool:
    if type(one) is not type(other) or getattr(one, "shape", ()) != getattr(other, "shape", ()):
        return False
    if isinstance(one, torch.Tensor | np.ndarray):
        return bool(((one == other) | ((one != one) & (other != other))).all())
    return one is other or bool(one == other)


def _filled(live: Any, value: Any) -> Any:
    """The value, in the live object if it fits, since the loss may hold that too."""
    is_alike = type(live) is type(value)
    if is_alike and isinstance(live, list | dict | set | deque):
        refill(live, value)
    elif is_alike and isinstance(live, torch.Tensor | np.ndarray) and live.shape == value.shape:
        (live.detach() if isinstance(live, torch.Tensor) else live)[...] = value
    else:
        return _copy(value)
    return live
