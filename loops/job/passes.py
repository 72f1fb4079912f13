"""A place in a pass over any iterable, which is found again without changing what it draws.

A resume begins the pass once more, with the generators and the data as they were then. It passes
over a sampler's indices where it can, and reads the earlier batches again where it cannot.
"""

import contextlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from loops.data import ResumableLoader
from loops.data.epochs import epoch_of
from loops.data.identity import fingerprint_of
from loops.data.source import can_be_rebuilt, length_of, samplers_of
from loops.data.workers import _stop_signals_blocked
from loops.errors import notify, say
from loops.job.attributes import Record
from loops.job.data import SEQUENCES, JobData
from loops.job.workers import Indices, ReportingWorkers
from loops.runtime import signals
from loops.runtime.digests import host_digest
from loops.runtime.libraries import package_of
from loops.runtime.ranks import launched_size
from loops.runtime.reachable import children
from loops.runtime.rng import RandomState, preserved
from loops.state.objects import has_state
from tensorstore_fmt.internal import some

END = object()
_ADVICE = (
    " Whatever the data is made from or ordered by, such as a generator or a list that is "
    "shuffled, belongs in Job(...)."
)


class Pass(ABC):
    """One pass over a loader. `data` has what lasts from one pass to the next."""

    def __init__(self, loader: Iterable[Any], data: JobData) -> None:
        self.loader, self._data = loader, data
        self.index = 0
        """How many batches it has given."""
        self.is_over = False
        self.difference: str | None = None
        """Why it does not go on as it was saved, if it does not."""
        self._iterator: Iterator[Any] = iter(())

    @abstractmethod
    def begin(self, after: Record | None) -> None:
        """Start at the first batch. `after` is of the pass before, if another process made that."""

    @abstractmethod
    def go_on(self, record: Record, restore: Callable[[], None]) -> None:
        """Find a record's place. `restore` sets the generators and the rest of the job."""

    def read(self) -> Any:
        """The next batch, or `END`."""
        with signals.reading:
            batch = next(self._iterator, END)
        self.index += batch is not END
        return batch

    def end(self) -> None:
        """The script wants no more of it."""
        self.is_over, self._iterator = True, iter(())

    def state_dict(self) -> Record:
        return {"index": self.index, "is_over": self.is_over}


class StatefulPass(Pass):
    """The loader has a `state_dict`, and finds its place itself."""

    loader: Any
    _loaded: Mapping[str, tuple[Any, Any]] = {}
    """The numbers that loading has changed in it, and what they were in the first attempt."""

    def begin(self, after: Record | None) -> None:
        if after is not None and "loader" in after:
            self._load(after)
            self.end()
        self._open()

    def _open(self) -> None:
        self.is_over, workers = False, isinstance(self.loader, DataLoader)
        if workers and self.loader.num_workers:
            self._data.end_workers_of(self.loader)
        with _stop_signals_blocked() if workers else contextlib.nullcontext():
            self._iterator = iter(self.loader)

    def go_on(self, record: Record, restore: Callable[[], None]) -> None:
        restore()
        self.index = record["index"]
        with preserved():
            self._load(record)
            if record["is_over"] or not self.index:
                self.end()
            if not record["is_over"]:
                self._open()

    def _load(self, record: Record) -> None:
        before, saved = self._numbers(), record["numbers"]
        self.loader.load_state_dict(record["loader"])
        # If the job's state has the loader too, a flag or a position has been loaded before.
        loaded = [True, *(one for _, one in children(record["loader"]) if type(one) is int)]
        self._loaded = {
            name: (now, saved[name])
            for name, now in self._numbers().items()
            if now != saved.get(name, now) and (now != before.get(name) or now in loaded)
        }

    def _numbers(self) -> dict[str, int]:
        if isinstance(self.loader, ResumableLoader | DataLoader):
            return {}
        holders = (*reversed(type(self.loader).__mro__), self.loader)
        own = (pair for holder in holders for pair in getattr(holder, "__dict__", {}).items())
        return {name: one for name, one in own if type(one) in (bool, int)}

    def read(self) -> Any:
        batch = super().read()
        if isinstance(self.loader, ResumableLoader):
            self.difference = self.loader._difference
        return batch

    def end(self) -> None:
        """Some loaders would begin every later pass at the position that they were given."""
        super().end()
        if isinstance(self.loader, ResumableLoader) and self.index and self.loader._can_be_left():
            self.loader._end_pass()  # It would take a `break` for a pause.
        for name, (loaded, first) in self._loaded.items():
            if getattr(self.loader, name) == loaded:
                setattr(self.loader, name, first)
        self._loaded = {}

    def state_dict(self) -> Record:
        with preserved():
            state = self.loader.state_dict()
        numbers = self._numbers() | {name: first for name, (_, first) in self._loaded.items()}
        return super().state_dict() | {"loader": state, "numbers": numbers}


class PlainPass(Pass):
    """The loader knows nothing of its place."""

    loader: Any

    def __init__(self, loader: Any, data: JobData) -> None:
        super().__init__(loader, data)
        self._is_known = can_be_rebuilt(loader)
        self._has_indices = self._is_known and not isinstance(loader.dataset, IterableDataset)
        self._is_stream = not (self._has_indices or isinstance(loader, SEQUENCES))
        self._count = loader.num_workers if self._is_known else 0
        self._found = data.found_in(loader)
        is_stock = all(package_of(type(one)) == "torch" for one in samplers_of(loader))
        self._followed = self._found[: 1 if is_stock else None]
        """Those in which reading may change more than a generator."""
        self._indices: Indices | None = None
        self._workers: ReportingWorkers | None = None
        self._round: tuple[int, Mapping[int, Any]] = 0, {}
        """The latest batch from which on each worker's state is known, and those states."""
        self._first: int | None = None
        self._last: int | None = None
        self._samples: dict[str, str] | None = None

    def begin(self, after: Record | None) -> None:
        states, has_started = {}, self._count and self.loader._iterator is not None
        if after is not None and "start" in after:
            self._data.go_on_after(after["found"], after["is_scripts"])
            if self._count and self.loader.persistent_workers:
                states, has_started = after["workers"], True
        self._start = {
            "random": RandomState().state_dict(),
            "found": self._data.note_start(),
            "epochs": list(map(epoch_of, self._with_epochs())),
            "has_started": bool(has_started),
        }
        self._open(0, states, {})

    def _with_epochs(self) -> list[Any]:
        parts = [self.loader, getattr(self.loader, "dataset", None), *samplers_of(self.loader)]
        return [one for one in parts if hasattr(one, "set_epoch")]

    def _open(self, start: int, states: Mapping[int, Any], known: Mapping[int, Any]) -> None:
        if self._count:
            self._open_workers(start, states, known)
        elif self._has_indices:
            self._indices = Indices(self.loader)
            iterator: Any = iter(self._indices.twin_of(self.loader))
            deque(islice(iterator._sampler_iter, start), 0)
            self._iterator = iterator
        else:
            self._iterator = iter(self.loader)
        self.index = start
        for found in self._found:
            found.note()

    def _open_workers(
        self, start: int, states: Mapping[int, Any], known: Mapping[int, Any]
    ) -> None:
        loader, workers, stay = self.loader, self._data.workers, self.loader.persistent_workers
        with contextlib.ExitStack() as stack:
            if workers is None or workers.loader is not loader or not stay:
                workers = self._data.new_workers(loader, states)
                stack.enter_context(self._found[0].starting_workers(in_mid_pass=False, stay=stay))
                if self._start["has_started"] and stay:
                    workers.start_idle()
            self._workers, self._indices = workers, workers.indices
            self._iterator = workers.open(start, known)
        self._round = start, dict(workers.latest)

    def read(self) -> Any:
        for found in self._followed:
            found.before_a_read(opens=False)
        batch = super().read()
        for found in self._followed:
            found.note()
        if batch is END:
            return batch
        if self._is_stream and self.index.bit_count() == 1:  # A digest takes some time.
            self._last = host_digest(batch)
        if self._first is None:
            by_indices = self._has_indices and self._indices
            self._first = by_indices.first_digest if by_indices else host_digest(batch)
        if self._workers is not None and self._has_indices and not self._is_in_a_round():
            self._round = self.index, dict(self._workers.latest)
        return batch

    def _is_in_a_round(self) -> bool:
        return bool((self.index - self._round[0]) % self._count)

    def end(self) -> None:
        if self._workers is not None and not self.is_over:
            self._workers.drain() if self.loader.persistent_workers else self._data.close()
        super().end()
        self._data.note_end()

    def go_on(self, record: Record, restore: Callable[[], None]) -> None:
        if "start" not in record:
            raise ValueError("The snapshot is of a loader with state_dict, and this one has none.")
        self._start = record["start"]
        self._data.go_back(self._start["found"], record["is_scripts"])
        for target, epoch in zip(self._with_epochs(), self._start["epochs"], strict=False):
            if epoch not in (None, epoch_of(target)):
                target.set_epoch(epoch)
        now = length_of(self.loader), self._count, launched_size()
        is_alike = (record["length"], record["count"], record["ranks"]) == now
        if record["is_over"]:
            self.index, self.is_over = record["index"], True
            if self._count and self.loader.persistent_workers:
                self._start = self._start | {"has_started": True}
                self._open_workers_idle(record["workers"] if is_alike else {})
        else:
            RandomState().load_state_dict(self._start["random"])
            self._find(record, is_alike)
        restore()

        def is_lost(number: int, path: str) -> bool:
            """What was read or drawn again is right, and a running iterator may hold it."""
            own = record["found"][number]
            is_repeated = not record["is_over"] and (self._is_stream or number > 0)
            is_in_place = "=" in own["values"][path]["marks"]
            return is_in_place or not (is_repeated and path in own["read"])

        self._data.load(record["found"], is_lost)
        if record["is_over"]:
            self._data.note_end()
        samples = self._fingerprint()
        differing = [n for n, one in record["samples"].items() if samples.get(n, one) != one]
        if differing and is_alike:
            self._report(f"its data differs in the {some(differing, 3)}")

    def _open_workers_idle(self, states: Mapping[int, Any]) -> None:
        self._workers = self._data.new_workers(self.loader, states)
        with self._found[0].starting_workers(in_mid_pass=False, stay=True):
            self._workers.start_idle()

    def _find(self, record: Record, is_alike: bool) -> None:
        index, length = record["index"], length_of(self.loader)
        if length and record["length"] not in (None, length):
            index = index * length // record["length"]
        if self._count and is_alike:
            self._open(record["round"][0], record["round"][1], record["in_flight"])
        else:
            self._open(index * self._has_indices, {}, {})
        if self._has_indices and self._indices is not None:
            self._first = self._indices.first_digest
        while self.index < index and self.read() is not END:
            pass
        if record["ranks"] != launched_size():
            return  # The run has a notice of that.
        states = record["round"][1].values() if record["round"] else ()
        needs_the_workers = self._is_stream or any(one["has_drawn"] for one in states)
        if record["length"] != length or (needs_the_workers and not is_alike):
            self._report(
                f"it had {record['length']} batches and {record['count']} workers, and has "
                f"{length} and {self._count}",
                advice="",
            )
        elif self.index < index:
            self._report(f"it has ended after {self.index} batches, before the saved {index}")
        elif index and self._first != record["first"]:
            self._report("its first batch is another")
        elif self._last != record["last"]:
            say(
                "The batches that were read again differ from the first attempt's, probably since "
                "the data and the training draw from one generator. That matters if the data keeps "
                "what it has drawn, as a shuffle buffer does. Then use loops.ResumableLoader."
            )

    def _report(self, what: str, advice: str = _ADVICE) -> None:
        if self.difference is None:
            self.difference = f"The epoch does not go on as it was saved: {what}.{advice}"
            notify(self.difference, of_this_rank=True)

    def _fingerprint(self) -> dict[str, str]:
        if self._samples is None:
            self._samples = {} if self._is_stream else fingerprint_of(self.loader)
        return self._samples

    def state_dict(self) -> Record:
        workers, readable = self._workers, ReportingWorkers.readable
        goes_on = workers is not None and not self.is_over
        return super().state_dict() | {
            "start": self._start,
            "found": self._data.state_dict(),
            "is_scripts": sorted(self._data.is_scripts),
            "length": length_of(self.loader),
            "samples": {} if self.is_over else self._fingerprint(),
            "first": self._first,
            "last": self._last,
            "count": self._count,
            "ranks": launched_size(),
            "round": (self._round[0], readable(self._round[1])) if goes_on else None,
            "in_flight": workers.indices.in_flight() if workers and goes_on else {},
            "workers": readable(workers.latest) if workers and self.is_over else {},
        }


def pass_over(loader: Iterable[Any], data: JobData) -> Pass:
    # Accelerate's loaders have the two methods even where those do not work.
    is_stateful = has_state(loader) and getattr(loader, "use_stateful_dataloader", True)
    return (StatefulPass if is_stateful else PlainPass)(loader, data)
