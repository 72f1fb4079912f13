"""Passes over data that behave as a plain loader's, down to its draws from torch's generator."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from loops.data.loader import ResumableLoader
from loops.data.memory import LARGEST_OF_A_DATASET, Changes, Memory, undo
from loops.data.seeding import DataSeeds
from loops.data.source import Stateful, can_be_rebuilt, owned_generators, samplers_of
from loops.data.sources import Sources
from loops.data.workers import _stop_signals_blocked
from loops.runtime.rng import draw_seed, reseed, seeds


class _AsDivided(ResumableLoader[Any]):
    """The trainer has divided the data among the ranks already, in its own way."""

    class _SOURCES(Sources):
        divides_anew = False


class Passes:
    """Each iterator starts a new pass over `data`, but for the first after a restore in mid-pass.

    A trainer takes as many batches as it likes, so it says with `end_pass` that it wants no more.
    Without a `seed`, the order follows from the loader's own generator or else from torch's seed,
    and `number` keeps two loaders from having the same order.
    """

    def __init__(self, data: Any, seed: int | None = None, number: int = 0) -> None:
        self.data = data
        self.epoch = 0
        """The number of the pass that is under way, or else of the next one."""
        self.under_way = False
        self.goes_on = False
        """The next iterator gives the rest of a restored pass."""
        self._seed, self._number = seed, number
        self._started_before = False
        self._left_out: Sequence[str] = ()
        self._loader: ResumableLoader[Any] | None = None
        self._newest: object = None
        """Stands for the one iterator that may go on."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "data":
            raise AttributeError(name)
        return getattr(self.data, name)

    def __len__(self) -> int:
        return len(self.data)

    @property
    def loader(self) -> ResumableLoader[Any]:
        if self._loader is None:
            if isinstance(self.data, ResumableLoader):
                self._loader = self.data
            else:
                seed = self._default_seed() if self._seed is None else self._seed
                self._loader = _AsDivided(self.data, seed, share=False)
            self._loader._leave_out(self._left_out)
        return self._loader

    def _default_seed(self) -> int:
        for sampler in samplers_of(self.data):
            if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                return generator.initial_seed()
        return seeds((torch.initial_seed(), self._number))[0]

    @property
    def difference(self) -> str | None:
        """Why the data does not go on as it was saved, if it does not."""
        return self._loader._difference if self._loader else None

    @property
    def next_epoch(self) -> int:
        """The number of the pass that a new iterator would give."""
        return self.epoch + (self.under_way and not self.goes_on)

    @property
    def given(self) -> int:
        """How many batches of this pass it has given."""
        return self.loader.position if self.loader.epoch == self.epoch else 0

    @property
    def end_of_dataloader(self) -> bool:
        return self.given == self.loader.length

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.next_epoch:
            self.end_pass()
            self.epoch = epoch

    def skip(self, batches: int) -> None:
        """Make the next iterator begin after this many batches of its pass."""
        self.epoch = self.next_epoch
        self.loader.seek(self.epoch, batches)
        self.under_way = self.goes_on = True

    def end_pass(self) -> None:
        if not self.under_way:
            return
        if self.loader.epoch == self.epoch:
            self._leave()
        self.epoch, self.under_way, self.goes_on = self.epoch + 1, False, False
        self._newest = None
        self.loader.seek(self.epoch)

    def _leave(self) -> None:
        if self.loader.position == self.loader.length:
            # Its end may change a sampler or a stream, and lets persistent workers stay.
            next(self.loader._rest_of_epoch(), None)

    def __iter__(self) -> Iterator[Any]:
        if not self.goes_on:
            self.end_pass()
            self.loader.seek(self.epoch)
            self._draw_as_torch_does()
        self._newest = object()
        return self._batches(self._newest)

    def _batches(self, token: object) -> Iterator[Any]:
        self.under_way, self.goes_on = True, False
        for batch in self.loader._rest_of_epoch() if self.loader.epoch == self.epoch else ():
            yield batch
            if self._newest is not token:
                raise RuntimeError(
                    "This iterator's loader has been restored or iterated over again since its "
                    "last batch. It has one position, so give each use a loader of its own."
                )

    def _draw_as_torch_does(self) -> None:
        """A `DataLoader` draws its workers' seed, and every later dropout mask depends on that."""
        data = self.data
        if isinstance(data, DataLoader) and not (data.persistent_workers and self._started_before):
            self._started_before = True
            if data.generator is None:
                draw_seed()

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "under_way": self.under_way,
            "started_before": self._started_before,
            "loader": self._loader.state_dict() if self._loader else None,
        }

    def up_to_date(self, state: dict[str, Any]) -> dict[str, Any]:
        """What to save, from a `state_dict` that was taken just before reading ahead."""
        position = state["loader"]
        return state | {"loader": position and self.loader._up_to_date(position)}

    def _leave_out(self, patterns: Sequence[str]) -> None:
        """As the loader's own, but it holds for a loader that a restore makes anew."""
        self._left_out = patterns
        if self._loader is not None:
            self._loader._leave_out(patterns)

    def _account(self) -> tuple[list[str], list[str]]:
        return self._loader._account() if self._loader else ([], [])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self._started_before = state["epoch"], state["started_before"]
        self.under_way = self.goes_on = state["under_way"]
        self._newest = None
        if (position := state["loader"]) is None:
            return
        # A script that sets no seed has another one at each start.
        if position["seed"] != self._seed:
            self.close()
            self._seed, self._loader = position["seed"], None
        self.loader.load_state_dict(position)

    def close(self) -> None:
        if self._loader is not None:
            self._loader.close()


class PlainPasses(Passes):
    """Passes for a trainer that calls `set_epoch` itself, and saves a loader's own state.

    A pass that is left early leaves a stream where it is, as `break` does in a plain loop.
    """

    def __init__(self, data: Any, seeds: DataSeeds) -> None:
        super().__init__(data, seeds.order)
        self._seeds = seeds
        self._read_early: Changes = {}
        """What reading the next batch for a snapshot has changed in a stream."""

    @property
    def loader(self) -> ResumableLoader[Any]:
        data = self.data
        if self._loader is None and not isinstance(data, ResumableLoader):
            is_stateful = isinstance(data, Stateful) and can_be_rebuilt(data)
            loader = _AsDivided(_ReadItself(data) if is_stateful else data, self._seed, share=False)
            loader._adopt_seeds(loader._sources.state_dict() | {"seeds": self._seeds})
            for setter in loader._adjustments.setters:
                setter.never_call(restores=setter is loader._adjustments.dataset)
            self._loader = loader
            loader._leave_out(self._left_out)
        return super().loader

    def _leave(self) -> None:
        self.loader._end_pass()

    def _batches(self, token: object) -> Iterator[Any]:
        for batch in super()._batches(token):
            self._read_early = {}
            yield batch

    def last_state_dict(self) -> dict[str, Any]:
        """`state_dict`, whose reading of a stream's next batch `close` takes back."""
        stream = self._loader and self._loader._sources.stream
        if (
            not (stream and isinstance(stream.dataset, Stateful))
            or type(stream.dataset) is _ReadItself
        ):
            return self.state_dict()
        before = Memory([stream.dataset], largest=LARGEST_OF_A_DATASET)
        state = self.state_dict()
        self._read_early = before.changes() | self._read_early
        return state

    def close(self) -> None:
        super().close()
        if self._loader is not None and isinstance(self._loader.data, _ReadItself):
            self._loader.data.close()
        changes, self._read_early = self._read_early, {}
        undo(changes)

    def state_of_data(self) -> Any:
        """The data's own state after the latest batch, though the next may have been read early."""
        loader = self._loader
        cursor = None if loader is None or loader is self.data else loader._frozen().cursor
        lanes = cursor.get("lanes") if cursor else None
        state = lanes[0]["dataset"] if lanes else None
        return self.data.state_dict() if state is None else copy.deepcopy(state)


class _ReadItself:
    """Keeps a stateful `DataLoader` from being rebuilt, which would leave its state unmoved."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        self._begin_pass()
        # Its iterator has the loader's state too, which must not be loaded twice.
        with _stop_signals_blocked():  # Its workers must outlive a signal to the whole job.
            return (batch for batch in self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def state_dict(self) -> Any:
        if self._loader._iterator is not None:
            return self._loader.state_dict()
        self._begin_pass()  # Asking for the state begins a pass.
        with _stop_signals_blocked():
            return self._loader.state_dict()

    def close(self) -> None:
        """The SIGTERM that Python sends them at its exit would not end the workers."""
        if self._loader.num_workers and self._loader._iterator is not None:
            self._loader._iterator._shutdown_workers()
            self._loader._iterator = None

    def load_state_dict(self, state: Any) -> None:
        self._loader.load_state_dict(state)

    def _begin_pass(self) -> None:
        """Its state lacks the workers' generators, so a resume may have to read the pass again.

        The reader has seeded torch from the pass's number, and the order now follows from that too.
        """
        loader = self._loader
        if loader.num_workers and not getattr(loader, "_initial_iter_for_state_dict", False):
            if not isinstance(loader.dataset, IterableDataset):
                loader._iterator = None  # Workers that stayed would depend on all earlier passes.
            roots = [loader.generator, *samplers_of(loader)]
            owned = owned_generators(roots, "loader", skip=loader.dataset)
            for number, generator in enumerate(owned.values()):
                reseed(generator, seeds((torch.initial_seed(), number))[1])


def difference_in(all_passes: Iterable[Passes]) -> str | None:
    return next(filter(None, (one.difference for one in all_passes)), None)


def has_started_workers(loader: Any) -> bool:
    """Persistent workers take a draw from torch's generator only when they are first started."""
    return getattr(getattr(loader, "base_dataloader", loader), "_iterator", None) is not None


def start_workers(loader: Any) -> None:
    """Take that draw now, before the generators are restored."""
    iter(getattr(loader, "base_dataloader", loader))
