"""An epoch's order, as a function of the sampler, the seed and the epoch, and each rank's part."""

import contextlib
import copy
import pickle
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from loops.data.source import RankSlice, announce_epoch, length_of, owned_generators
from loops.runtime.rng import ScopedRng, reseed, seeds

# A sampler may be endless, so it is drawn a block at a time. The sizes are part of the seeding:
# changing them changes the order of runs in progress.
INDICES_IN_A_BLOCK = 4096
BATCHES_IN_A_BLOCK = 64

T = TypeVar("T")
Indices = list[Any]

_PLAIN = (int, list, dict, np.ndarray, torch.Tensor)


class Order:
    """The batches of indices of all ranks together."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self._seed = seed
        self._dataset = loader.dataset
        self._rng = ScopedRng()
        self._epochs_drawn = 0
        self._untouched: dict[tuple[int, str], tuple[bytes, bool] | None] = {}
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
        if type(self._sampler) is DistributedSampler:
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
        if self.has_memory and self.size() is not None:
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
        """The sampler and those that it wraps."""
        sampler = self._sampler
        while sampler is not None:
            yield sampler
            sampler = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))

    def _blocks(self, epoch: int) -> Iterator[list[Any]]:
        key = (self._seed, "order", epoch)
        owned = owned_generators(self._sampler, "sampler", skip=self._dataset)
        for index, generator in enumerate(owned.values()):
            reseed(generator, seeds((*key, "own", index))[1])
        for sampler in self._samplers():
            self._rng.call((*key, "epoch"), announce_epoch, sampler, epoch)
        self._epochs_drawn = epoch + 1
        before = self._attributes()
        items = self._rng.call(key, iter, self._sampler)
        # islice calls __iter__ again, which may start the sampler afresh.
        iterator = iter(items.__next__, object())
        for number in count():
            block = self._rng.call((*key, number), self._draw, iterator)
            if number == 0 or not block:
                for attribute, value in self._attributes().items():
                    if value != before.get(attribute):
                        self._untouched.setdefault(attribute, before.get(attribute))
                        self.has_memory = True
            if not block:
                return
            yield block

    def _draw(self, iterator: Iterable[Any]) -> list[Any]:
        if self.batch_size is not None:
            return list(islice(iterator, INDICES_IN_A_BLOCK))
        # Copied one by one, since a batch sampler may fill the same list again.
        return [list(batch) for batch in islice(iterator, BATCHES_IN_A_BLOCK)]

    def _attributes(self) -> dict[tuple[int, str], tuple[bytes, bool]]:
        """Copies of the plain attributes of samplers that are not torch's, by depth and name."""
        copies = {}
        for depth, sampler in enumerate(self._samplers()):
            if type(sampler).__module__.startswith("torch."):
                continue
            for name, value in getattr(sampler, "__dict__", {}).items():
                if value is self._dataset or not isinstance(value, _PLAIN):
                    continue
                plain = value.numpy(force=True) if isinstance(value, torch.Tensor) else value
                # A container of open files or functions holds no order.
                with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
                    copies[depth, name] = pickle.dumps(plain), plain is not value
        return copies

    def _forget(self) -> None:
        """Put back what drawing has changed in the sampler."""
        samplers = list(self._samplers())
        for (depth, name), copied in self._untouched.items():
            if copied is None:
                vars(samplers[depth]).pop(name, None)
            else:
                value = pickle.loads(copied[0])
                setattr(samplers[depth], name, torch.from_numpy(value) if copied[1] else value)
        self._epochs_drawn = 0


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
