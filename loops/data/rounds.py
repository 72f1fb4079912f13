"""Each rank's part of an epoch's order.

The ranks take an epoch in rounds of one batch each. What the rounds so far have used is always a
prefix of the epoch's order, so one count of samples is a position for any number of ranks.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

from loops.data.source import RankSlice

T = TypeVar("T")
Indices = list[Any]


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def after(batches: Iterable[Indices], samples: int) -> Iterator[Indices]:
    """The batches without their first `samples` samples."""
    for batch in batches:
        if samples < len(batch):
            yield batch[samples:]
        samples = max(0, samples - len(batch))


def assign_to_ranks(
    batches: Iterable[Indices], share: RankSlice, *, interleave: bool, drop_last: bool
) -> Iterator[tuple[Indices, int]]:
    """This rank's batch of each round, with the number of samples that the round uses up.

    With `interleave` a round's samples go to the ranks in turn, as `DistributedSampler` has it.
    Otherwise batches stay together, since a batch sampler may have grouped them for a reason.
    """
    if share.ranks == 1:
        yield from ((batch, len(batch)) for batch in batches)
        return
    rounds = chunks(batches, share.ranks)
    if share.even and drop_last:
        rounds = (round for round in rounds if len(round) == share.ranks)
    elif share.even:
        rounds = _with_enough_for_the_last(rounds, share.ranks)
    for round in rounds:
        used = _samples(round)
        if interleave:
            samples = list(chain.from_iterable(round))
            round = [samples[rank :: share.ranks] for rank in range(min(share.ranks, used))]
        elif share.even:
            round = _split(round, share.ranks)
        # With fewer samples than ranks, only a repeat keeps the others from waiting for ever.
        if share.even or share.rank < len(round):
            yield round[share.rank % len(round)], used


def _samples(round: list[Indices]) -> int:
    return sum(map(len, round))


def _with_enough_for_the_last(
    rounds: Iterator[list[Indices]], ranks: int
) -> Iterator[list[Indices]]:
    """Hold samples back from the last round but one, where the last has too few to go round."""
    current = next(rounds, None)
    if current is None:
        return
    for following in rounds:
        kept = _samples(current) + _samples(following) - ranks
        if ranks <= kept < _samples(current):
            following = [*after(current, kept), *following]
            current = list(_before(current, kept))
        yield current
        current = following
    yield current


def _before(batches: list[Indices], samples: int) -> Iterator[Indices]:
    for batch in batches:
        if samples > 0:
            yield batch[:samples]
        samples -= len(batch)


def _split(round: list[Indices], ranks: int) -> list[Indices]:
    """Halve the largest batches until there is one for each rank."""
    round = list(round)
    while len(round) < min(ranks, _samples(round)):
        largest = max(range(len(round)), key=lambda index: len(round[index]))
        batch = round[largest]
        round[largest : largest + 1] = batch[: len(batch) // 2], batch[len(batch) // 2 :]
    return round
