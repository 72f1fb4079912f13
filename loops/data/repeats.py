"""How a stream begins its next pass, which only its states can tell.

After a state is loaded, some streams go on from it once, and others begin every pass there. After
a pass is left early, some start afresh, and others go on.
"""

from dataclasses import dataclass
from typing import Any, Literal

from torch.utils._pytree import tree_flatten_with_path

from loops.data.memory import Changes, Memory
from loops.runtime.digests import digest

_LARGEST_POSITION = 1 << 40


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
