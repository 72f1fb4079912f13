"""The seeds of a loader, which follow from the generators that the plain loader would draw from."""

import operator
import random
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from loops.data.source import can_be_rebuilt, owned_generators, samplers_of
from loops.data.workers import Workers
from loops.runtime.digests import digest
from loops.runtime.rng import GLOBAL_GENERATORS, Key, Seeds, draw_seed, next_seed, reseed, seeds

_SALT_BITS = 31


class DataSeeds(NamedTuple):
    """A seed that the script gives stands for the first three."""

    order: int
    """For the global generators, while the sampler draws."""
    own: int
    """For the generators that the sampler owns."""
    loading: int
    """For the global generators, while samples are loaded."""
    order_salt: int = 0
    """From the states of numpy and Python. It changes only what is drawn from those two."""
    loading_salt: int = 0

    @classmethod
    def of(cls, loader: Any, seed: int | None) -> "DataSeeds":
        if seed is not None:
            return cls(*[operator.index(seed)] * 3)
        if draws_nothing(loader):
            return cls(*[next_seed()] * 3)  # So a run on it has the very draws of a plain loop.
        drawn, own = draw_seed(), _drawn_from_its_own(loader)
        return cls.for_loader(loader, drawn, drawn if own is None else own, _salt())

    @classmethod
    def for_loader(cls, loader: Any, drawn: int, own: int, salt: int) -> "DataSeeds":
        if not (can_be_rebuilt(loader) and loader.num_workers):
            return cls(drawn, own, drawn, salt, salt)
        # A plain loader seeds all generators of its workers from torch's, or from its own.
        return cls(drawn, own, own if loader.generator else drawn, salt, 0)

    def others(self, *key: int | str) -> "DataSeeds":
        """Those that follow from these and a key."""
        order, own, loading = (seeds((one, *key))[0] for one in self[:3])
        return self._replace(order=order, own=own, loading=loading)


@dataclass
class PassSeeds:
    """What each of a loader's passes is seeded with."""

    first: DataSeeds
    reseeds: list[tuple[int, DataSeeds]] = field(default_factory=list)
    """Each epoch before which the script has seeded anew. Passes are counted from there."""
    of_workers: Sequence[int | None] | None = None
    """The state that `worker_init_fn` fixes for torch, numpy and Python. None until it is tried."""
    workers_stay: bool = False

    def at(self, epoch: int) -> tuple[DataSeeds, int]:
        for since, found in reversed(self.reseeds):
            if since <= epoch:
                return found, epoch - since
        return self.first, epoch

    def for_order(self, epoch: int, *key: int | str) -> Seeds:
        found, number = self.at(epoch)
        return _salted(seeds((found.order, "order", number, *key)), found.order_salt)

    def for_own_generator(self, epoch: int, index: int) -> int:
        found, number = self.at(epoch)
        return seeds((found.own, "order", number, "own", index))[1]

    def for_pass(self, name: Key, epoch: int, *key: int) -> Seeds:
        found, number = self.at(epoch)
        return _salted(seeds((found.loading, *name, number, *key)), found.loading_salt)

    def for_batch(self, name: Key, epoch: int, *key: int) -> Seeds:
        found = self.for_pass(name, epoch, *key)
        if not self.of_workers or not any(self.of_workers):
            return found
        place = (*name, epoch if self.workers_stay else 0, *key)
        for_torch, for_numpy, for_python = (
            found[which] if fixed is None else seeds((fixed, *place))[which]
            for which, fixed in enumerate(self.of_workers)
        )
        return for_torch, for_numpy, for_python


class Reseeding:
    """Notices that the script has seeded torch's generator, or a loader's own, between two passes.

    Make it before the loader's seeds are drawn.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._note()

    def seeds_after(self, before: DataSeeds, passes: int) -> DataSeeds | None:
        """The seeds of the pass that begins, if the script has seeded since `before` were drawn."""
        has_global = self._has_seeded_torch()
        has_own = any(map(_is_fresh, _stock_generators(self._loader)))
        self._seeds = {_torchs_seed()}
        if not (has_global or has_own):
            return None
        # A generator that was not seeded goes on, so its draws must not repeat.
        drawn, own, _, salt, _ = before.others("after", passes) if passes else before
        if has_global:
            self._note()
            drawn, salt = draw_seed(), _salt()
            np.random.random(), random.random()
        if has_own:
            own = _drawn_from_its_own(self._loader) or own
        return DataSeeds.for_loader(self._loader, drawn, own, salt)

    def state_dict(self) -> list[int | None]:
        return [None if self._has_seeded_torch() else _torchs_seed(), self._state]

    def load_state_dict(self, state: Sequence[Any]) -> None:
        """The seeding at a script's start must not count again, with or without `RandomState`."""
        seed, self._state = state
        self._seeds = set() if seed is None else {seed, _torchs_seed()}
        own = _stock_generators(self._loader)
        for generator in filter(_is_fresh, own + [torch.default_generator] * (seed is not None)):
            _move_on(generator)

    def _note(self) -> None:
        self._seeds, self._state = {_torchs_seed()}, _state_of(torch.default_generator)

    def _has_seeded_torch(self) -> bool:
        generator = torch.default_generator
        is_known = _torchs_seed() in self._seeds
        return not is_known or _is_fresh(generator) or _state_of(generator) == self._state


def draws_nothing(loader: object) -> bool:
    return type(loader) in (list, tuple)


def fixed_in_workers(loader: DataLoader[Any]) -> list[int | None]:
    """The state of each global generator, if `worker_init_fn` always gives it the same.

    That function may do anything to its process, so it is tried in workers that load nothing.
    """

    def states(attempt: int) -> list[int]:
        job = _States(loader.dataset)
        with closing(Workers(loader, job, count=1, seed=attempt, keys=[0])) as workers:
            return list(next(iter(workers)))

    try:
        found = [states(0), states(1)]
        if any(map(operator.eq, *found)):
            time.sleep(1)  # It may seed from the clock's seconds.
            found.append(states(2))
    except Exception:  # The loader's own workers will raise it, if it matters.
        return []
    return [each[0] if len(set(each)) == 1 else None for each in zip(*found, strict=True)]


@dataclass
class _States:
    dataset: object

    def __getitem__(self, key: int) -> list[int]:
        return list(map(_state_of, GLOBAL_GENERATORS))


def _drawn_from_its_own(loader: Any) -> int | None:
    if not can_be_rebuilt(loader):
        return None
    roots = [loader.generator, *samplers_of(loader)]
    generators = list(owned_generators(roots, "loader", skip=loader.dataset).values())
    if not generators:
        return None
    own = _state_of(generators)
    for index, generator in enumerate(generators):
        reseed(generator, seeds((own, "drawn", index))[1])  # The next loader gets another.
    for generator in _stock_generators(loader):
        _move_on(generator)
    return own


def _stock_generators(loader: Any) -> list[torch.Generator]:
    """Those of torch's own classes, which draw in each pass. So an unused one is newly seeded."""
    if not can_be_rebuilt(loader):
        return []
    samplers = list(samplers_of(loader))
    holders = [one for one in samplers if type(one).__module__ == "torch.utils.data.sampler"]
    found = [getattr(one, "generator", None) for one in holders]
    if loader.generator is not None and loader.generator not in found:
        held = owned_generators(samplers, "", skip=loader.dataset).values()
        found += [loader.generator] * (loader.generator not in held)
    return [one for one in found if isinstance(one, torch.Generator)]


def _is_fresh(generator: torch.Generator) -> bool:
    twin = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    return torch.equal(generator.get_state(), twin.get_state())


def _move_on(generator: torch.Generator) -> None:
    torch.rand((), generator=generator, device=generator.device)


def _state_of(generator: object) -> int:
    return digest(generator) >> 1


def _torchs_seed() -> int:
    return int(torch.initial_seed()) % 2**63


def _salt() -> int:
    """It is 0 after `seed_everything`, which keeps such a run the same with and without workers."""
    seed = torch.initial_seed()
    alike = np.random.RandomState(seed % 2**32), random.Random(seed)
    of_numpy, of_python = (
        (_state_of(one) ^ _state_of(other)) % 2**_SALT_BITS
        for one, other in zip(GLOBAL_GENERATORS[1:], alike, strict=True)
    )
    return int(of_numpy << _SALT_BITS | of_python)


def _salted(found: Seeds, salt: int) -> Seeds:
    return found[0], found[1] ^ salt >> _SALT_BITS, found[2] ^ salt % 2**_SALT_BITS
