"""A plain `DataLoader`'s workers, with their generators and their indices in flight on record.

Each batch comes with the state that it has left its worker's generators in. So a resume starts the
workers in those states, and reads none of the epoch's earlier rounds of batches again.
"""

import copy
import os
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from loops.data.source import owned_generators
from loops.data.workers import OwnedLoader, outlive_signals
from loops.runtime.digests import digest, host_digest
from loops.runtime.rng import RandomState, preserved
from tensorstore_fmt.internal import generator_state, set_generator_state


class Indices:
    """Stands for a loader's sampler, and notes what that gives."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._sampler: Any = loader._index_sampler
        kept = loader.num_workers * ((loader.prefetch_factor or 0) + 1)
        self.recent: deque[tuple[int, Any]] = deque(maxlen=kept)
        self.first_digest: int | None = None
        self.begins_at: int | None = 0
        """The number of the first batch to give. With None there is none."""
        self.known: Mapping[int, Any] = {}
        """What a sampler that follows training gave, and would not give again."""

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        if self.begins_at is None:
            return iter(())
        return self._given(iter(self._sampler), self.begins_at, self.known)

    def _given(self, drawn: Iterable[Any], start: int, known: Mapping[int, Any]) -> Iterator[Any]:
        self.recent.clear()
        for number, indices in enumerate(drawn):
            if not number:
                self.first_digest = host_digest(indices)
            if number >= start:
                indices = known.get(number, indices)
                self.recent.append((number, indices))
                yield indices

    def in_flight(self) -> dict[int, Any]:
        """The recent ones, if they are plain numbers."""
        return {
            number: copy.copy(one)
            for number, one in self.recent
            if {int}.issuperset(map(type, one if type(one) is list else [one]))
        }

    def twin_of(self, loader: DataLoader[Any], **options: Any) -> DataLoader[Any]:
        twin = copy.copy(loader)
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(twin).update({name: self, "_iterator": None}, **options)
        return twin


class ReportingWorkers:
    """The workers of one pass, or of all passes if the loader's are persistent."""

    def __init__(self, loader: DataLoader[Any], states: Mapping[int, Any]) -> None:
        self.loader, self.indices = loader, Indices(loader)
        self.latest: dict[int, Any] = dict(states)
        """By worker, its state after its last batch that was taken."""
        collate = _Reporting(loader.collate_fn)
        start = _Start(os.getpid(), loader.worker_init_fn, collate, self.readable(states))
        self._twin = self.indices.twin_of(loader, collate_fn=collate, worker_init_fn=start)
        self._owned = OwnedLoader(self._twin)
        self._iterator: Any = None

    def start_idle(self) -> None:
        """Persistent workers take a seed only when they are first started, as they have been."""
        self.indices.begins_at, self._twin.generator = None, None
        with preserved():
            iter(self)
        self.indices.begins_at, self._twin.generator = 0, self.loader.generator

    def open(self, start: int, known: Mapping[int, Any]) -> Iterator[Any]:
        """A pass from a batch's number on. `known` has indices that were drawn before."""
        self.indices.begins_at, self.indices.known = start, known
        iterator = iter(self)
        self.indices.begins_at, self.indices.known = 0, {}
        return iterator

    def __iter__(self) -> Iterator[Any]:
        iterator: Any = iter(self._owned)
        if iterator is not self._iterator:
            self._iterator, read = iterator, iterator._next_data

            def read_and_note() -> Any:
                batch, worker, self.latest[worker] = read()
                return batch

            iterator._next_data = read_and_note
            if self.loader.persistent_workers:  # The script may read from the loader too.
                self.loader._iterator = iterator
        return iterator  # type: ignore[no-any-return]

    def drain(self) -> None:
        """Take the batches that a pass which was left has asked for, to learn the states."""
        self._iterator._sampler_iter = iter(())
        with suppress(Exception):  # A plain loop never sees the errors of those batches.
            while True:
                next(self._iterator)

    def close(self) -> None:
        self._owned.close()
        if self._iterator is not None:
            vars(self._iterator).pop("_next_data", None)
            if self.loader._iterator is self._iterator:
                self.loader._iterator = None

    @staticmethod
    def readable(states: Mapping[int, Any]) -> dict[int, Any]:
        """The states as plain values. Until a snapshot needs them, they stay as they were sent."""
        return {n: pickle.loads(one) if type(one) is bytes else one for n, one in states.items()}


@dataclass
class _Reporting:
    collate: Callable[[Any], Any]
    generators: dict[str, Any] = field(default_factory=dict)
    at_start: int | None = None
    """The digest of the generators' states, for as long as nothing has drawn from them."""

    def states(self) -> dict[str, Any]:
        random = RandomState().state_dict()
        own = {path: generator_state(one) for path, one in self.generators.items()}
        return {"random": random | {"torch": random["torch"].numpy()}, "own": own}

    def __call__(self, samples: Any) -> tuple[Any, int, bytes]:
        batch, states = self.collate(samples), self.states()
        if self.at_start is not None and digest(states) != self.at_start:
            self.at_start = None
        info: Any = get_worker_info()
        states |= {"seed": info.seed, "has_drawn": self.at_start is None}
        return batch, info.id, pickle.dumps(states)


@dataclass(frozen=True)
class _Start:
    parent: int
    users_own: Callable[[int], None] | None
    collate: _Reporting
    states: Mapping[int, Any]

    def __call__(self, worker: int) -> None:
        outlive_signals(self.parent)
        info: Any = get_worker_info()
        if (state := self.states.get(worker)) is not None:
            object.__setattr__(info, "seed", state["seed"])
            torch.default_generator.manual_seed(state["seed"])
        if self.users_own is not None:
            self.users_own(worker)
        own = self.collate.generators = owned_generators([info.dataset, self.collate.collate], "")
        if state is not None:
            random = state["random"]
            RandomState().load_state_dict(random | {"torch": torch.tensor(random["torch"])})
            for path in own.keys() & state["own"].keys():
                set_generator_state(own[path], state["own"][path])
        if state is None or not state["has_drawn"]:
            self.collate.at_start = digest(self.collate.states())
