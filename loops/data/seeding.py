"""The seeds of a loader, which follow from the generators that the plain loader would draw from."""

import operator
from typing import Any, NamedTuple

from loops.data.source import can_be_rebuilt, owned_generators, samplers_of
from loops.runtime.digests import digest
from loops.runtime.rng import draw_seed, next_seed, reseed, seeds


class DataSeeds(NamedTuple):
    """A seed that the script gives stands for all three."""

    order: int
    """For the global generators, while the sampler draws."""
    own: int
    """For the generators that the sampler owns."""
    loading: int
    """For the global generators, while samples are loaded."""

    @classmethod
    def of(cls, loader: Any, seed: int | None) -> "DataSeeds":
        if seed is not None:
            return cls(*[operator.index(seed)] * 3)
        # A list of batches draws nothing, so a run on it has the very draws of a plain loop.
        drawn = next_seed() if type(loader) in (list, tuple) else draw_seed()
        if not can_be_rebuilt(loader):
            return cls(drawn, drawn, drawn)
        roots = [loader.generator, *samplers_of(loader)]
        generators = list(owned_generators(roots, "loader", skip=loader.dataset).values())
        own = digest(generators) >> 1 if generators else drawn
        for index, generator in enumerate(generators):
            reseed(generator, seeds((own, "drawn", index))[1])  # The next loader gets another.
        # A plain loader seeds its workers from its own generator.
        return cls(drawn, own, own if loader.num_workers and loader.generator else drawn)

    def others(self) -> "DataSeeds":
        """Those for another go at the same epoch."""
        return DataSeeds(*(seeds((one, "again"))[0] for one in self))
