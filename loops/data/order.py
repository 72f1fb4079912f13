"""An epoch's order, as a function of the sampler, the seed and the epoch, and each rank's part."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from loops.data.memory import Changes, Memory, undo
from loops.data.source import RankSlice, announce_epoch, length_of, owned_generators
from loops.runtime.digests import chained, sampled_digest
from loops.runtime.rng import ScopedRng, reseed, seeds

# A sampler may be endless, so it is drawn a block at a time. The sizes are part of the seeding:
# changing them changes the order of runs in progress.
INDICES_IN_A_BLOCK = 4096
BATCHES_IN_A_BLOCK = 64

T = TypeVar("T")
Indices = list[Any]


class Drawn(NamedTuple):
    """What the sampler has given of an epoch, which a resume must draw again."""

    epoch: int
    blocks: int
    digest: int


class Order:
    """The batches of indices of all ranks together."""

    def __init__(self, loader: DataLoader[Any], seed: int, *, of_all_ranks: bool = True) -> None:
        """Without `of_all_ranks`, a `DistributedSampler` gives this rank's part, and pads it."""
        self._seed = seed
        self._dataset = loader.dataset
        self._rng = ScopedRng()
        self._epochs_drawn = 0
        self._changes: Changes = {}
        self._expected: Drawn | None = None
        self._agrees = False
        self.drawn: Drawn | None = None
        self.ends = False
        """An epoch has been drawn to its end, so the sampler is not endless."""
        self.has_memory = False
        """Drawing an epoch changes the sampler, as shuffling a list of its own in place does."""

        batches: Any = loader.batch_sampler
        self.batch_size: int | None
        """None where the user's batch sampler decides."""
        self._sampler: Any
        if batches is None:
            self._sampler, self.batch_size = loader.sampler, 1
        elif type(batches) is BatchSampler or loader.batch_size is not None:
            self._sampler, self.batch_size = batches.sampler, batches.batch_size
        else:
            self._sampler, self.batch_size = batches, None
        self.drop_last = bool(getattr(batches, "drop_last", False))

        self.declared_rank: tuple[int, int] | None = None
        """The rank and the number of ranks, where a `DistributedSampler` gives them."""
        if of_all_ranks and type(self._sampler) is DistributedSampler:
            self.declared_rank = self._sampler.rank, self._sampler.num_replicas
            self._sampler = _of_all_ranks(self._sampler)

    @property
    def knows_its_rank(self) -> bool:
        """Whether this is a sampler of the user's own that yields one rank's part."""
        return self.declared_rank is None and any(
            hasattr(sampler, "rank") or hasattr(sampler, "num_replicas")
            for sampler in self._samplers()
        )

    def size(self) -> int | None:
        """The sampler's length: in samples, or in batches where `batch_size` is None."""
        return length_of(self._sampler)

    def batches(self, epoch: int, skipped_samples: int) -> Iterator[Indices]:
        return self._batches(epoch, skipped_samples, from_the_first=self.has_memory)

    def find(
        self, epoch: int, skipped_samples: int, drawn: Drawn
    ) -> tuple[Iterator[Indices], bool]:
        """`batches`, in whichever way draws the same as was drawn before, and whether one does."""
        if drawn.epoch != epoch:
            # Nothing is known of this epoch. Only a sampler with memory depends on the last one.
            if not self.has_memory:
                return self.batches(epoch, skipped_samples), True
            rest, agrees = self.find(drawn.epoch, 0, drawn)
            deque(rest if self._is_finite() else (), maxlen=0)
            return self.batches(epoch, skipped_samples), agrees
        ways = [self.has_memory]
        if epoch and self._is_finite():
            ways.append(not self.has_memory)
        for from_the_first in ways:
            self._expected, self._agrees = drawn, False
            rest, held = self._batches(epoch, skipped_samples, from_the_first), []
            while self._expected is not None and (batch := next(rest, None)) is not None:
                held.append(batch)
            if self._agrees:
                self.has_memory |= from_the_first
                return chain(held, rest), True
            self._forget()
        self._expected = None
        return self.batches(epoch, skipped_samples), False

    def _is_finite(self) -> bool:
        return self.ends or self.size() is not None

    def _batches(self, epoch: int, skipped_samples: int, from_the_first: bool) -> Iterator[Indices]:
        if from_the_first and self._is_finite():
            if epoch < self._epochs_drawn:
                self._forget()
            for earlier in range(self._epochs_drawn, epoch):
                deque(self._blocks(earlier), maxlen=0)
        drawn = chain.from_iterable(self._blocks(epoch))
        if self.batch_size is None:
            return after(drawn, skipped_samples)
        batches = chunks(islice(drawn, skipped_samples, None), self.batch_size)
        if self.drop_last:
            return (batch for batch in batches if len(batch) == self.batch_size)
        return batches

    def _samplers(self) -> Iterator[Any]:
        return nested_samplers(self._sampler)

    def _blocks(self, epoch: int) -> Iterator[list[Any]]:
        key = (self._seed, "order", epoch)
        owned = owned_generators(self._sampler, "sampler", skip=self._dataset)
        for index, generator in enumerate(owned.values()):
            reseed(generator, seeds((*key, "own", index))[1])
        for sampler in self._samplers():
            self._rng.call((*key, "epoch"), announce_epoch, sampler, epoch)
        self._epochs_drawn = epoch + 1
        before = Memory(self._samplers(), skip=[self._dataset, *owned.values()])
        self.has_memory |= before.holds_iterator
        items, digest = self._rng.call(key, iter, self._sampler), 0
        iterator = items if type(items).__module__ == "builtins" else _going_on(items)
        for number in count():
            block = self._rng.call((*key, number), self._draw, iterator)
            if number == 0 or not block:
                self._changes = before.changes() | self._changes
                self.has_memory |= bool(self._changes)
            if not block:
                self.ends = True
                return
            digest = chained(digest, sampled_digest(block))
            self.drawn = Drawn(epoch, number + 1, digest)
            if self._expected is not None and self._expected[:2] == self.drawn[:2]:
                self._agrees, self._expected = self._expected == self.drawn, None
            yield block

    def _draw(self, iterator: Iterable[Any]) -> list[Any]:
        if self.batch_size is not None:
            return list(islice(iterator, INDICES_IN_A_BLOCK))
        # Copied one by one, since a batch sampler may fill the same list again.
        return [list(batch) for batch in islice(iterator, BATCHES_IN_A_BLOCK)]

    def _forget(self) -> None:
        """Put back what drawing has changed in the sampler."""
        undo(self._changes)
        self._epochs_drawn = 0


def nested_samplers(sampler: Any) -> Iterator[Any]:
    """The sampler and those that it wraps."""
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))


def _going_on(items: Iterator[T]) -> Iterator[T]:
    """islice and `for` call `__iter__` again, which may start a sampler afresh."""
    while True:
        try:
            yield next(items)
        except StopIteration:
            return


def _of_all_ranks(sampler: DistributedSampler[Any]) -> DistributedSampler[Any]:
    whole = copy.copy(sampler)
    whole.rank, whole.num_replicas = 0, 1
    whole.num_samples = whole.total_size = len(sampler.dataset)  # type: ignore[arg-type]
    return whole


# The ranks take an epoch in rounds of one batch each. What the rounds so far have used is always a
# prefix of the epoch's order, so one count of samples is a position for any number of ranks.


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
