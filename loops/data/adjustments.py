"""What a script changes in its sampler and its dataset while it trains, which a position holds."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import repeat
from typing import Any

import torch
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler, SequentialSampler

from loops.data.epochs import NAMES_OF_THE_EPOCH, EpochSetter
from loops.data.found import FoundState
from loops.data.holders import batching_of, roots_of
from loops.data.source import can_be_rebuilt, length_of, samplers_of
from loops.data.values import ABSENT, SCALARS, copy_of_value, is_plain, is_same, size_of
from loops.runtime.watch import filled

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
            if not is_known and (at_all or size_of(now) <= most):
                self.drawn *= size_of(now) <= _ALWAYS_COMPARED
                before = self._at_start.get(name, ABSENT)
                if not is_same(self._as_started.get(name, before), now):
                    self._as_given[name] = self._own.get(name, before)

    @contextmanager
    def starting_an_epoch(self) -> Iterator[None]:
        """The block sets the epoch and makes its first draw."""
        self.look(at_all=True)
        self._at_start = self._copies()
        yield
        for name, now in self._live().items():
            before = self._at_start.get(name, ABSENT)
            if name in self._as_given or (name not in self._own and is_same(before, now)):
                continue
            self._own.setdefault(name, before)
            if isinstance(now, torch.Tensor) and now.is_floating_point():
                self._as_given[name] = before  # These are scores, and no order.
            elif not isinstance(now, SCALARS):
                self._as_started[name] = copy_of_value(now)

    def forget_start(self) -> None:
        """What drawing had changed has been put back."""
        self._as_started.clear()

    def at_start(self) -> dict[str, Any]:
        self.look()
        return {name: value for name, value in self._at_start.items() if name in self._as_given}

    def state_dict(self) -> dict[str, Any]:
        self.look()
        return {
            name: copy_of_value(now) for name, now in self._live().items() if name in self._as_given
        }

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
                holder[name] = filled(holder.get(name), copy_of_value(value))

    def _live(self) -> dict[str, Any]:
        return {
            prefix + name: value
            for prefix, holder in self._holders.items()
            for name, value in holder.items()
            if value is not self._dataset and prefix + name not in self._epochs and is_plain(value)
        }

    def _copies(self) -> dict[str, Any]:
        return {name: copy_of_value(value) for name, value in self._live().items()}


class Adjustments:
    """All that changes in a loader's objects. Call `look` before each read, and `note` after."""

    def __init__(self, loader: Any) -> None:
        is_known = can_be_rebuilt(loader)
        samplers = list(samplers_of(loader)) if is_known else []
        self.dataset = EpochSetter(loader.dataset if is_known else loader)
        self.samplers = [one for one in map(EpochSetter, samplers) if one.can_be_set]
        self.attributes = SamplerAttributes(samplers, self.dataset.target)
        self.setters = [one for one in (self.dataset, *self.samplers) if one.can_be_set]
        is_stream = not is_known or isinstance(loader.dataset, IterableDataset)
        self.found = FoundState(roots_of(loader), batching_of(loader), is_stream=is_stream)
        self._sized = None if is_stream else loader.dataset
        self._first_length = self._saved_length = length_of(self._sized)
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
        self.found.note()
        for setter in self.setters:
            setter.note()

    def lost(self) -> str | None:
        """Call this after the first read that follows a restore."""
        saved, self._saved_length = self._saved_length, self._first_length
        lost = self.found.lost()
        if saved == self._first_length or length_of(self._sized) != self._first_length:
            return lost
        return (
            f"The dataset had {saved} samples before the restart, and has {self._first_length} "
            "again. Keep its size in a number or a list among its attributes, or restore it "
            "yourself."
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "epochs": [setter.state_dict() for setter in self.setters],
            "asked": [setter.asked for setter in self.setters],
            "sampler": self.attributes.state_dict(),
            "found": self.found.state_dict(),
            "length": length_of(self._sized),
        }

    def load_state_dict(
        self, state: Mapping[str, Any], *, in_mid_pass: bool, same_ranks: bool
    ) -> None:
        if "found" in state:  # Before that, a script may have kept such state in its extras.
            self.found.reset()
        saved = zip(state.get("epochs", ()), state.get("asked", repeat(None)), strict=False)
        for setter, epochs in zip(self.setters, saved, strict=False):
            setter.load_state_dict(*epochs)
        self.attributes.load_state_dict(state.get("sampler", {}))
        self.found.look()
        self.found.load_state_dict(state.get("found", {}), with_reading=same_ranks)
        first = self._first_length
        self._saved_length = state.get("length", first) if in_mid_pass else first
        self.note()
