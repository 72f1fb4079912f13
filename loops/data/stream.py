"""The user's stream, and how it begins its next pass, which only its states can tell.

After a state is loaded, some streams go on from it once, and others begin every pass there. After
a pass is left early, some start afresh, and others go on.
"""

import copy
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from torch.utils._pytree import tree_flatten_with_path
from torch.utils.data import DataLoader

from loops.data.hugging_face import draws_at_random
from loops.data.memory import LARGEST_OF_A_DATASET, Changes, Memory
from loops.data.source import Stateful, makes_new_batches, owned_generators
from loops.runtime.digests import digest

_LARGEST_POSITION = 1 << 40


@dataclass
class Stream:
    """The user's iterable, and how its items become batches."""

    dataset: Any
    batch_size: int | None
    """None where the items are batches already."""
    drop_last: bool
    collate: Callable[[Any], Any]
    replay: bool | None
    """True: never use the stream's own state. False: always use it."""
    is_fresh: bool
    """Whether a batch is sure to stay as it is when the next is read."""

    def collate_as(self, loader: DataLoader[Any]) -> None:
        """A script may give its loader another `collate_fn` between two passes."""
        self.collate, self.is_fresh = loader.collate_fn, makes_new_batches(loader)

    def state_of(self, holder: object) -> Any:
        if self.replay or not isinstance(holder, Stateful):
            return None
        try:
            return copy.deepcopy(holder.state_dict())
        except (AttributeError, NotImplementedError, TypeError):
            # Wrappers have the method whether or not what they wrap has it, and litdata's datasets
            # have one that only their own loader can call.
            if self.replay is False:
                raise
            return None

    @property
    def is_one_shot(self) -> bool:
        """An iterator class of the user's own may start afresh in its `__iter__`."""
        dataset = self.dataset
        return isinstance(dataset, Iterator) and not isinstance(dataset.__iter__, types.MethodType)

    def memory(self) -> Memory:
        """A copy of what reading may change."""
        return Memory([self.dataset, self.collate], largest=LARGEST_OF_A_DATASET)

    def why_it_differs(self, by_state: bool) -> str:
        """The notice for a resume that no way has brought to the saved batches."""
        owned = list(owned_generators(self.dataset, "dataset"))[:3]
        cause = (
            f"It probably draws from a generator of its own ({', '.join(owned)}) that is not seeded"
            if owned
            else "It probably depends on the clock, on an unseeded generator or on changing files"
        )
        if draws_at_random(self.dataset):
            cause = (
                "A Hugging Face stream ignores the global generators, so each shuffle() and "
                "interleave_datasets() needs a seed= of its own"
            )
        if by_state and self.replay is False:
            cause = (
                "Its state_dict leaves something out, such as a shuffle buffer; pass replay=True"
            )
        return (
            "The stream does not give the batches that it gave before the restart, so samples of "
            f"this epoch may be repeated or missed. {cause}."
        )


def beginning(before: Any, after: Any, now: Any) -> Literal["afresh", "the same", "further on"]:
    """Where a new pass began, if it has the state `now` after its first batch.

    It is compared with a batch in the middle of a pass, by the states `before` and `after` that.
    """
    one, other, last = (dict(tree_flatten_with_path(state)[0]) for state in (before, after, now))
    moved = [path for path in other if path in last and _differ(one.get(path), other[path])]
    counters = [
        path
        for path in moved
        if all(type(state.get(path)) is int for state in (one, other, last))
        and one[path] < other[path] < _LARGEST_POSITION
    ]
    if any(last[path] < other[path] for path in counters):
        return "afresh"
    if any(not _differ(last[path], other[path]) for path in moved):
        return "the same"
    return "further on" if counters else "afresh"


def _differ(one: Any, other: Any) -> bool:
    return digest(one) != digest(other)


@dataclass
class Loaded:
    """A state that has been loaded into a stream."""

    state: Any
    changes: Changes
    """What loading it has changed in the stream."""
    since: Memory
    """The stream just after that."""
    in_mid_pass: bool
    after_a_batch: Any = None
    """The state after the batch that followed, if there was one."""

    def untouched(self) -> Changes:
        """Those changes that reading has left as they are, and that may decide the next pass."""
        touched = self.since.changes()
        return {key: undo for key, undo in self.changes.items() if key not in touched}

    def is_repeated(self, now: Any) -> bool:
        """Whether a pass began there again, if it has this state after its first batch."""
        if self.after_a_batch is None or not self.in_mid_pass:
            return not _differ(self.after_a_batch, now)
        return beginning(self.state, self.after_a_batch, now) == "the same"
