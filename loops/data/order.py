"""An epoch's order, as a function of the sampler, the seed and the epoch."""

import copy
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, count, islice
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from loops.data.adjustments import Adjustments
from loops.data.memory import Changes, Memory, undo
from loops.data.rounds import Indices, chunks
from loops.data.seeding import PassSeeds
from loops.data.source import length_of, nested_samplers, owned_generators
from loops.runtime.digests import chained, sampled_digest
from loops.runtime.rng import OngoingRng, ScopedRng, reseed

# A sampler may be endless, so its generators are seeded anew for each block of its items. Changing
# these sizes changes the order of runs in progress.
INDICES_IN_A_BLOCK = 4096
BATCHES_IN_A_BLOCK = 64

_FIXED_AT_THE_START = (SequentialSampler, RandomSampler, WeightedRandomSampler, DistributedSampler)

T = TypeVar("T")


class Drawn(NamedTuple):
    """What the sampler has given of an epoch, which a resume must draw again."""

    epoch: int
    blocks: int
    digest: int
    items: int | None = None
    """How many of the last block. None stands for all."""


class Drawing(NamedTuple):
    """The same, before its digest is needed."""

    epoch: int
    blocks: int
    earlier: int
    block: list[Any]
    items: int

    def digested(self) -> Drawn:
        digest = chained(self.earlier, sampled_digest(self.block[: self.items]))
        return Drawn(self.epoch, self.blocks, digest, self.items)


class Order:
    """The batches of indices of all ranks together."""

    def __init__(
        self,
        loader: DataLoader[Any],
        seeds: PassSeeds,
        adjustments: Adjustments,
        *,
        of_all_ranks: bool = True,
    ) -> None:
        """Without `of_all_ranks`, a `DistributedSampler` gives this rank's part, and pads it."""
        self._seeds, self._dataset = seeds, loader.dataset
        self._setters, self.attributes = adjustments.samplers, adjustments.attributes
        self._rng = ScopedRng()
        self._epochs_drawn = 0
        self._changes: Changes = {}
        self._expected: Drawn | None = None
        self._agrees = False
        self.drawing: Drawing | None = None
        self.ends = False
        """An epoch has been drawn to its end, so the sampler is not endless."""
        self.is_used_up = False
        """The latest epoch has."""
        self.has_memory = False
        """Drawing an epoch changes the sampler, as shuffling a list of its own in place does."""
        self._batching: Any = loader.batch_sampler
        self._sampler = sampler_of(loader)
        self._is_whole = of_all_ranks and type(self._sampler) is DistributedSampler
        self.is_fixed = type(self._sampler) in _FIXED_AT_THE_START
        """Whether an epoch's order is settled at its first draw, so that it can be drawn early."""
        self.drop_last = bool(getattr(self._batching, "drop_last", False))

    @property
    def batch_size(self) -> int | None:
        """None where the user's batch sampler decides."""
        if self._batching is self._sampler:
            return None
        return 1 if self._batching is None else int(self._batching.batch_size)

    def size(self) -> int | None:
        """The sampler's length: in samples, or in batches where `batch_size` is None."""
        return length_of(self._sampler.dataset if self._is_whole else self._sampler)

    def batches(self, epoch: int, skipped_samples: int, unused: int = 0) -> Iterator[Indices]:
        """The first `unused` of them will be passed over, and so may be drawn at once."""
        self._catch_up(epoch, self.has_memory)
        return self._batched(self._skipping(epoch, skipped_samples, unused))

    def find(
        self, epoch: int, skipped_samples: int, drawn: Drawn, *, was_left: bool = False
    ) -> tuple[Iterator[Indices], bool]:
        """`batches`, in whichever way draws the same as was drawn before, and whether one does.

        With `was_left`, the epoch of `drawn` was not drawn to its end.
        """
        if drawn.epoch != epoch:
            # Nothing is known of this epoch. Only a sampler with memory depends on the last one.
            if not self.has_memory:
                return self.batches(epoch, skipped_samples), True
            rest, agrees = self.find(drawn.epoch, 0, drawn)
            deque(rest if self._is_finite() and not was_left else (), maxlen=0)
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

    def follow(
        self, epoch: int, skipped_samples: int, at_start: Mapping[str, Any], is_used_up: bool
    ) -> Iterator[Indices]:
        """`batches` of a sampler that training changes. What it gave so far is not given again."""
        now = self.attributes.state_dict()
        self._catch_up(epoch, self.has_memory)
        if not skipped_samples:
            self.attributes.load_state_dict(now)
            return self._batches(epoch, 0, False)
        self.attributes.load_state_dict(at_start)
        drawn = self._skipping(epoch, skipped_samples)
        drawn = iter(list(drawn)) if is_used_up else drawn  # Its end may change it too.
        self.attributes.load_state_dict(now)
        return self._batched(drawn)

    def _forget(self) -> None:
        """Put back what drawing has changed in the sampler."""
        undo(self._changes)
        self.attributes.forget_start()
        self._epochs_drawn = 0

    def _is_finite(self) -> bool:
        return self.ends or self.size() is not None

    def _batches(self, epoch: int, skipped_samples: int, from_the_first: bool) -> Iterator[Indices]:
        self._catch_up(epoch, from_the_first)
        return self._batched(self._skipping(epoch, skipped_samples))

    def _catch_up(self, epoch: int, from_the_first: bool) -> None:
        if from_the_first and self._is_finite():
            if epoch < self._epochs_drawn:
                self._forget()
            for earlier in range(self._epochs_drawn, epoch):
                deque(self._pieces(earlier, sys.maxsize), maxlen=0)

    def _skipping(self, epoch: int, samples: int, unused: int = 0) -> Iterator[Any]:
        """What the sampler gives after so many samples, which are drawn now."""
        is_batched, expected = self.batch_size is None, self._expected
        at_once, size = (
            unused * (self.batch_size or 1) + samples * (not is_batched),
            self._block_size(),
        )
        if expected is not None:
            at_once = max(at_once, (expected.blocks - 1) * size + (expected.items or size))
        drawn = chain.from_iterable(self._pieces(epoch, sys.maxsize if self.is_fixed else at_once))
        if not is_batched:
            deque(islice(drawn, samples), maxlen=0)
            return drawn
        while samples > 0 and (batch := next(drawn, None)) is not None:
            if (samples := samples - len(batch)) < 0:
                return chain([batch[samples:]], drawn)
        return drawn

    def _batched(self, drawn: Iterator[Any]) -> Iterator[Indices]:
        if (size := self.batch_size) is None:
            return filter(None, drawn)
        return (batch for batch in chunks(drawn, size) if len(batch) == size or not self.drop_last)

    def _block_size(self) -> int:
        return BATCHES_IN_A_BLOCK if self.batch_size is None else INDICES_IN_A_BLOCK

    def _pieces(self, epoch: int, at_once: int) -> Iterator[list[Any]]:
        """The sampler's items: the first `at_once` in few draws, and the rest batch by batch."""
        seeds, size, step = self._seeds, self._block_size(), self.batch_size
        block: list[Any] = []
        blocks, earlier, given, rng = 1, 0, 0, OngoingRng(seeds.for_order(epoch, 0))

        def draw() -> list[Any]:
            wanted = at_once - given if given < at_once else (at_once - given) % (step or 1)
            wanted = min(size - len(block), wanted or step or 1)
            piece = rng.call(self._draw, iterator, wanted)
            self.is_used_up = len(piece) < wanted
            return piece

        with self.attributes.starting_an_epoch():
            iterator, before = self._start(epoch)
            piece = draw()
        self._note_changes(before)
        for number in count(1):
            if not piece:
                break
            block += piece
            given += len(piece)
            self.attributes.drawn += len(piece)
            self.drawing = Drawing(epoch, blocks, earlier, block, len(block))
            self._compare(self.drawing)
            yield piece
            if number.bit_count() == 1:
                self.attributes.look()
            if len(block) == size:
                earlier = self.drawing.digested().digest
                rng = OngoingRng(seeds.for_order(epoch, blocks))
                block, blocks = [], blocks + 1
            piece = draw()
        self._note_changes(before)
        self.ends = True

    def _start(self, epoch: int) -> tuple[Iterator[Any], Memory]:
        owned = owned_generators(self._sampler, "sampler", skip=self._dataset)
        for index, generator in enumerate(owned.values()):
            reseed(generator, self._seeds.for_own_generator(epoch, index))
        for setter in self._setters:
            self._rng.call_seeded(self._seeds.for_order(epoch, "epoch"), setter, epoch)
        self._epochs_drawn = epoch + 1
        sampler = _of_all_ranks(self._sampler) if self._is_whole else self._sampler
        before = Memory(nested_samplers(sampler), skip=[self._dataset, *owned.values()])
        self.has_memory |= before.holds_iterator
        items = self._rng.call_seeded(self._seeds.for_order(epoch), iter, sampler)
        return items if type(items).__module__ == "builtins" else _going_on(items), before

    def _note_changes(self, before: Memory) -> None:
        self._changes = before.changes() | self._changes
        self.has_memory |= bool(self._changes)

    def _compare(self, drawing: Drawing) -> None:
        expected = self._expected
        if expected is None or expected[:2] != drawing[:2]:
            return
        if drawing.items >= (expected.items or 0):
            found = drawing._replace(items=expected.items or drawing.items).digested()
            self._agrees, self._expected = found.digest == expected.digest, None

    def _draw(self, iterator: Iterable[Any], count: int) -> list[Any]:
        if self.batch_size is not None:
            return list(islice(iterator, count))
        # Copied one by one, since a batch sampler may fill the same list again.
        return [list(batch) for batch in islice(iterator, count)]


def sampler_of(loader: DataLoader[Any]) -> Any:
    """What decides the order: a sampler of indices, or else the user's own batch sampler."""
    batches: Any = loader.batch_sampler
    if batches is None:
        return loader.sampler
    is_stock = type(batches) is BatchSampler or loader.batch_size is not None
    return batches.sampler if is_stock else batches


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
