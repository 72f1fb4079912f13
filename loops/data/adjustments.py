"""What a script changes in its sampler and its dataset while it trains, which a position holds."""

from collections.abc import Mapping
from itertools import repeat
from typing import Any

from torch.utils.data import IterableDataset

from loops.data.epochs import EpochSetter
from loops.data.found import DataState
from loops.data.holders import batching_of, roots_of
from loops.data.sampler_attributes import SamplerAttributes
from loops.data.source import can_be_rebuilt, length_of, samplers_of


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
        self.found = DataState(roots_of(loader), batching_of(loader), is_stream=is_stream)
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

    def account(self) -> tuple[list[str], list[str]]:
        """The paths that a position holds, and a sentence for each that it cannot."""
        self.found.before_a_save(searches=True)
        paths, problems = self.found.account()
        paths += [f"sampler.{one.partition('.')[2]}" for one in self.attributes.state_dict()]
        return paths, problems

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
