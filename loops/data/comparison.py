"""Finding out whether all ranks have the same data, which must then be divided among them.

Data that each rank has its own of looks just like data that all have. So the ranks compare what
they would get under the same seeds, and put back what that has changed in the data.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler

from loops.data.adjustments import Adjustments
from loops.data.indexed import ELSEWHERE
from loops.data.memory import LARGEST_OF_A_DATASET, Memory
from loops.data.order import Order, sampler_of
from loops.data.seeding import PassSeeds
from loops.data.source import BatchSource, Position, chosen_samples, samplers_of
from loops.runtime.digests import digest, sampled_digest
from loops.runtime.ranks import RankGroup, all_ranks, reminding
from loops.runtime.rng import ScopedRng

_BATCHES_COMPARED, _BATCHES_SEARCHED = 4, 1024
_INDICES_COMPARED = 4096
_NEARLY_ALL = 0.9
"""A sampler that shuffles all samples may drop a few, to fill its batches."""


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
    seeds: PassSeeds
    """Those that all ranks have."""
    make_source: Callable[[PassSeeds, tuple[int, int]], BatchSource]
    """Makes a source of all the data, as one process would read it, which loads the given turn."""
    make_order: Callable[[PassSeeds], Order]

    def of_stream(self) -> bool | None:
        """None for a stream whose first batch cannot be read twice."""
        has_workers = self.loader is not None and self.loader.num_workers > 0
        if not has_workers and self._holds_iterator(self.adjustments.dataset.target):
            return None
        return self.ranks.agree_on(self._batches(self.seeds, 1))

    def of_indexed(self, fingerprint: dict[str, Any]) -> bool:
        """Raises for data that is neither the same on all ranks nor evidently each one's own."""
        ranks = self.ranks
        if not ranks.agree_on((fingerprint["length"], fingerprint["subset"])):
            if self._parts_overlap():
                raise differs_between_ranks("data")
            return False
        if not ranks.agree_on(fingerprint):
            raise differs_between_ranks("batching")
        return self._holds_iterator(*samplers_of(self.loader)) or self._gives_the_same()

    def is_a_random_sample(self, own: PassSeeds, is_stream: bool) -> bool:
        """Whether the seeds decide which samples a pass has. `own` are this rank's."""
        if is_stream:
            return not self.ranks.agree_on(self._batches(own, 1))
        return bool(self.ranks.max(self._sampler_takes_a_sample(own) or self._is_synthetic())[0])

    def _parts_overlap(self) -> bool:
        """Parts of one dataset that do are what a `random_split` without a common seed gives."""
        parts = self.ranks.gather(chosen_samples(self.loader))
        if len({length for length, _ in parts}) > 1:
            return False
        chosen = [np.arange(length or 0) if one is None else one for length, one in parts]
        return len(np.unique(np.concatenate(chosen))) < sum(map(len, chosen))

    def _gives_the_same(self) -> bool:
        ranks, order = self.ranks, self.make_order(self.seeds)
        if not ranks.agree_on(order.is_fixed or digest(self._indices(self.seeds, 1))):
            return False
        if ranks.agree_on(found := self._spread_batches()):
            return True
        # A batch that differs from itself is no evidence, which leaves what the dataset holds.
        is_unsteady = bool(ranks.max(found != self._spread_batches())[0])
        return is_unsteady and ranks.agree_on(sampled_digest(self.adjustments.dataset.target))

    def _sampler_takes_a_sample(self, own: PassSeeds) -> bool:
        assert self.loader is not None
        sampler = sampler_of(self.loader)
        if isinstance(sampler, RandomSampler):
            return sampler.replacement or len(sampler) < len(sampler.data_source)
        if isinstance(sampler, WeightedRandomSampler):
            return sampler.replacement or len(sampler) < len(sampler.weights)
        if type(sampler).__module__.startswith("torch."):
            return False
        if self._holds_iterator(*samplers_of(self.loader)):
            return False
        drawn = self.ranks.gather(
            [digest(index) for index in self._indices(own, _INDICES_COMPARED)]
        )
        if all(one == drawn[0] for one in drawn):
            return False
        # Of a long epoch only the start is seen, which differs for any shuffle.
        is_whole = max(map(len, drawn)) < _INDICES_COMPARED
        possible = len(set(chain(*drawn))) * _NEARLY_ALL if is_whole else _INDICES_COMPARED
        return len(set(drawn[0])) < possible

    def _is_synthetic(self) -> bool:
        """Whether a sample depends on the seeds, and not on its index."""
        dataset, rng = self.adjustments.dataset.target, ScopedRng()
        with self._undone():
            try:
                one, last, other = (
                    digest(rng.call((seed,), dataset.__getitem__, index))
                    for seed, index in ((0, 0), (0, len(dataset) - 1), (1, 0))
                )
            except Exception:  # It may need a worker, or other keys than numbers.
                return False
        return one == last != other

    def _holds_iterator(self, *roots: object) -> bool:
        return bool(self.ranks.max(Memory(roots, largest=0).holds_iterator)[0])

    def _indices(self, seeds: PassSeeds, most: int) -> list[Any]:
        with self._undone():
            batches = self.make_order(seeds).batches(0, 0)
            return list(islice(chain.from_iterable(batches), most))

    def _spread_batches(self) -> int | None:
        """Not only the first, since the ranks' own parts may begin alike."""
        count = min(self.make_source(self.seeds, (0, 1)).length() or 1, _BATCHES_SEARCHED)
        try:
            return self._batches(self.seeds, count, -(-count // _BATCHES_COMPARED))
        except Exception:  # Training will meet that sample in its time.
            return None

    def _batches(self, seeds: PassSeeds, count: int, step: int = 1) -> int:
        """A digest of every `step`-th of the first `count` batches, with the last of them."""
        source = self.make_source(seeds, ((count - 1) % step, step))
        with self._undone(), closing(source), closing(source.open(Position())) as batches:
            given = (batch for batch, _ in islice(batches, count))
            return digest([digest(batch) for batch in given if batch is not ELSEWHERE])

    @contextmanager
    def _undone(self) -> Iterator[None]:
        dataset, attributes = self.adjustments.dataset.target, self.adjustments.attributes
        samplers = Memory(samplers_of(self.loader), skip=[dataset])
        collate = self.loader.collate_fn if self.loader is not None else None
        loading = Memory([dataset, collate], largest=LARGEST_OF_A_DATASET)
        try:
            yield
        finally:
            attributes.look(at_all=True)
            attributes.load_state_dict({})
            attributes.forget_start()
            samplers.put_back()
            loading.put_back()
            self.adjustments.note()


def differs_between_ranks(what: str) -> ValueError:
    return ValueError(
        f"The {what} differs between the ranks, so it cannot be divided among them. Seed any "
        "random split alike on all ranks, and give all the same batch size. If each rank is meant "
        "to have its own data, pass loops.ResumableLoader(loader, share=False)."
    )
