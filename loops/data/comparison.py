"""Finding out whether all ranks have the same data, which must then be divided among them.

Data that each rank has its own of looks just like data that all have. So the ranks compare what
they would get under the same seeds, and put back what that has changed in the data.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from loops.data.adjustments import Adjustments
from loops.data.memory import LARGEST_OF_A_DATASET, Memory
from loops.data.order import Order
from loops.data.source import BatchSource, Position, samplers_of
from loops.runtime.digests import digest, sampled_digest
from loops.runtime.ranks import RankGroup, all_ranks, reminding


@contextmanager
def together() -> Iterator[RankGroup]:
    message = (
        "ResumableLoader is waiting for the other ranks, to compare their data. Make it on all of "
        "them, or pass share=False if this rank reads it alone."
    )
    with reminding(message), all_ranks() as ranks:
        yield ranks


@dataclass(frozen=True)
class Comparison:
    """All ranks must make each call together."""

    ranks: RankGroup
    loader: DataLoader[Any] | None
    adjustments: Adjustments
    make_source: Callable[[], BatchSource]
    """Makes a source of all the data, as one process would read it."""

    def of_stream(self) -> bool | None:
        """None for a stream whose first batch cannot be read twice."""
        has_workers = self.loader is not None and self.loader.num_workers > 0
        if not has_workers and self._holds_iterator(self.adjustments.dataset.target):
            return None
        return self.ranks.agree_on(self._first_batch())

    def of_indexed(self, fingerprint: object, order: Order) -> bool:
        ranks = self.ranks
        if not ranks.agree_on(fingerprint):
            return True  # That may be a split which was not seeded, so a run refuses it.
        if self._holds_iterator(*samplers_of(self.loader)):
            return True
        if not ranks.agree_on(order.is_fixed or self._first_indices(order)):
            return False
        if ranks.agree_on(sampled_digest(self.adjustments.dataset.target)):
            return True
        first, again = self._first_batch(), self._first_batch()
        # A batch that differs from itself is no evidence.
        return bool(ranks.max(first != again)[0]) or ranks.agree_on(first)

    def _holds_iterator(self, *roots: object) -> bool:
        return bool(self.ranks.max(Memory(roots, largest=0).holds_iterator)[0])

    def _first_indices(self, order: Order) -> int:
        with self._undone():
            return digest(next(order.batches(0, 0), None))

    def _first_batch(self) -> int:
        source = self.make_source()
        with self._undone(), closing(source), closing(source.open(Position())) as batches:
            return digest([batch for batch, _ in islice(batches, 1)])

    @contextmanager
    def _undone(self) -> Iterator[None]:
        dataset = self.adjustments.dataset.target
        samplers = Memory(samplers_of(self.loader), skip=[dataset])
        collate = self.loader.collate_fn if self.loader is not None else None
        loading = Memory([dataset, collate], largest=LARGEST_OF_A_DATASET)
        yield
        samplers.put_back()
        loading.put_back()
        self.adjustments.note()
