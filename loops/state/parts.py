"""A dict of named parts as a snapshot's tree, and back.

A part is any object with `state_dict` and `load_state_dict`, such as a module or an optimizer, or
else a dict of parts. The classes here make a part of state that has no object of its own, and say
which parts each rank has its own of.
"""

import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tensorstore_fmt as tsf
from loops.runtime.ranks import RankGroup
from loops.runtime.rng import RandomState
from tensorstore_fmt import distributed
from tensorstore_fmt.internal import load_with_classes

Parts = Mapping[str, Any]


@dataclass(frozen=True)
class Part:
    """A part made of two functions. Without the second, a restore leaves it alone."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object] = lambda state: None


@dataclass(frozen=True)
class Stored:
    """A part's state while it is still in the file."""

    file: tsf.File
    keys: tuple[Any, ...]

    def __truediv__(self, key: Any) -> "Stored":
        return Stored(self.file, (*self.keys, key))

    def names(self) -> list[Any]:
        return self.file.keys(*self.keys)

    def load(self) -> Any:
        return load_with_classes(self.file, *self.keys, as_saved=True)

    def load_into(self, target: Any) -> None:
        self.file.load_into(target, *self.keys)


class InPlace(Part):
    """A part whose `load_state_dict` takes a `Stored`, to fill its tensors without a copy."""


class Total(Part):
    """A rank's share of a running total. Its `load_state_dict` takes a list of states to add up.

    That list has the rank's own state. On another number of ranks, each saved state goes to one.
    """


@dataclass(frozen=True)
class OfEachRank:
    """Parts that each rank has its own of. On another number of ranks, all get those of rank 0."""

    parts: Parts
    alike: bool = False
    """The ranks' parts are the same, so rank 0's are saved as those of a single process."""


RANDOM = Part(RandomState().state_dict)
"""The global generators, as `random` in a rank's record. `Resumed` sets them, after all else."""


def by_class(objects: Iterable[Any]) -> dict[str, Any]:
    """Named by class and count, so that adding or removing one leaves the others' names alone."""
    seen: Counter[str] = Counter()
    found = {}
    for one in objects:
        kind = type(one).__name__
        found[f"{kind} {seen[kind]}"] = one
        seen[kind] += 1
    return found


def of_rank0(tree: dict[str, Any], ranks: RankGroup) -> dict[str, Any]:
    """Give every rank the tree that rank 0 has. All ranks must call this together."""
    if ranks.size == 1:
        return tree
    # As the format's bytes, because a pickled tensor would land on rank 0's GPU.
    data = ranks.broadcast(b"" if ranks.rank else tsf.dumps(Part(tree.copy)))
    found: dict[str, Any] = tsf.open(io.BytesIO(data)).lazy()
    return found


def state_of(parts: Any, ranks: RankGroup) -> Any:
    """The tree to save. All ranks must call this together."""
    if isinstance(parts, OfEachRank):
        own = state_of(parts.parts, ranks)
        if parts.alike:
            return [of_rank0(own, ranks)]
        return distributed.PerRank(own) if ranks.distributed else [own]
    if type(parts) is dict:
        return {name: state_of(part, ranks) for name, part in parts.items()}
    return parts.state_dict()


def restore(parts: Parts, file: tsf.File, ranks: RankGroup) -> None:
    """Load each part in turn. One that an older snapshot lacks keeps the state that it has."""
    root = Stored(file, ())
    for part, own, shares in _with_states(parts, root, [root], ranks):
        if isinstance(part, InPlace):
            part.load_state_dict(own)
        elif isinstance(part, Total):
            part.load_state_dict([share.load() for share in shares])
        else:
            own.load_into(part)


def _with_states(
    parts: Any, own: Stored, shares: list[Stored], ranks: RankGroup
) -> Iterator[tuple[Any, Stored, list[Stored]]]:
    """Each part with its state, and with the states whose shares of a total it takes over."""
    if isinstance(parts, OfEachRank):
        each, ranks = [own / rank for rank in own.names()], RankGroup() if parts.alike else ranks
        mine = each[ranks.rank if len(each) == ranks.size else 0]
        yield from _with_states(parts.parts, mine, each[ranks.rank :: ranks.size], ranks)
    elif type(parts) is dict:
        stored = own.names()
        for name in (name for name in parts if name in stored):
            yield from _with_states(parts[name], own / name, [s / name for s in shares], ranks)
    else:
        yield parts, own, shares
