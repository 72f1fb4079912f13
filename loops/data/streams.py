"""Iterable datasets, and anything else that can only be read from front to back."""

import copy
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from loops.data.order import chunks
from loops.data.source import Batches, Position, RankSlice, Stateful, announce_epoch, length_of
from loops.data.workers import Workers, pinning, unchanged
from loops.errors import notify
from loops.runtime.rng import Key, ScopedRng, drop_spare_normal, seeds

_READ_ONCE = (
    "The data is an iterator, which can be read only once. For another pass, give an object whose "
    "__iter__ starts afresh, such as a list or an IterableDataset."
)


ReaderCursor = dict[str, Any]
"""The batches and samples read, whether the stream has ended, and any states that it offers."""

START: ReaderCursor = {
    "batches": 0,
    "samples": 0,
    "ended": False,
    "dataset": None,
    "iterator": None,
}


@dataclass(frozen=True)
class Stream:
    """The user's iterable, and how its items become batches."""

    dataset: Any
    batch_size: int | None
    """None where the items are batches already."""
    drop_last: bool
    collate: Callable[[Any], Any]
    replay: bool
    """Find a position by reading up to it, even if the dataset has `state_dict`."""

    def state_of(self, holder: object) -> Any:
        if self.replay or not isinstance(holder, Stateful):
            return None
        return copy.deepcopy(holder.state_dict())


class StreamReader:
    """Reads a stream from a cursor on, in the main process or in one worker.

    Each batch is read under generators seeded from its number.
    """

    def __init__(self, stream: Stream, key: Key, cursor: ReaderCursor) -> None:
        self._stream = stream
        self._key = key
        self._rng = ScopedRng()
        self.batches, self._samples, self._ended = (
            cursor["batches"],
            cursor["samples"],
            cursor["ended"],
        )
        self._items: Iterator[Any] = self._rng.call(key, self._open, cursor)
        if cursor["dataset"] is None and cursor["iterator"] is None and not self._ended:
            self._replay(cursor["samples"])

    def cursor(self) -> ReaderCursor:
        stream = self._stream
        return {
            "batches": self.batches,
            "samples": self._samples,
            "ended": self._ended,
            "dataset": stream.state_of(stream.dataset),
            "iterator": None if self._items is stream.dataset else stream.state_of(self._items),
        }

    def __iter__(self) -> Iterator[Any]:
        while batch := self._rng.call((*self._key, self.batches), self._read):
            yield batch[0]

    def _open(self, cursor: ReaderCursor) -> Iterator[Any]:
        dataset = self._stream.dataset
        if cursor["dataset"] is not None:
            dataset.load_state_dict(copy.deepcopy(cursor["dataset"]))
        items: Any = iter(dataset)
        if cursor["iterator"] is not None:
            items.load_state_dict(copy.deepcopy(cursor["iterator"]))
        return items  # type: ignore[no-any-return]

    def _replay(self, samples: int) -> None:
        self.batches = self._samples = 0
        while self._samples < samples:
            size = min(self._stream.batch_size or 1, samples - self._samples)
            self._rng.call((*self._key, self.batches), self._take, size)
            if self._ended:
                raise ValueError(
                    f"The data ended after {self._samples} items, before the saved position at "
                    f"{samples}. It has changed since, or is an iterator that was partly used."
                )

    def _take(self, size: int) -> list[Any]:
        items = []
        try:
            # Not islice, which calls __iter__ again, and that may start a dataset afresh.
            for _ in range(size):
                items.append(next(self._items))
        except StopIteration:
            self._ended = True
        self._samples += len(items)
        self.batches += bool(items)
        return items

    def _read(self) -> list[Any]:
        """The next batch in a list, which is empty at the end."""
        stream = self._stream
        items = [] if self._ended else self._take(stream.batch_size or 1)
        if not items or (self._ended and stream.drop_last):
            return []
        return [stream.collate(items[0] if stream.batch_size is None else items)]


class StreamSource:
    """The `BatchSource` for a stream.

    Its cursor holds the number of workers, a cursor for each reader, and whose turn it is.
    Without workers the reader itself stands for its cursor until one is needed, because a dataset's
    `state_dict` can take longer than a batch.
    """

    def __init__(
        self,
        stream: Stream,
        loader: DataLoader[Any] | None,
        seed: int,
        share: RankSlice,
        shared: bool,
    ) -> None:
        self.shared = shared
        self._stream = stream
        self._loader = loader
        self._worker_count = 0 if loader is None else loader.num_workers
        # Ranks that share a stream must all read the same one.
        self._key = (seed, "stream", 0 if shared else share.rank)
        self._share = share if shared else RankSlice(0, 1, share.even)
        self._start = {**START, "dataset": stream.state_of(stream.dataset)}
        self._workers: Workers | None = None
        self._opened = False

    def length(self) -> int | None:
        batches = length_of(self._stream.dataset if self._loader is None else self._loader)
        if batches is None:
            return None
        rounds, rest = divmod(batches, self._share.ranks)
        return rounds + (not self._share.even and rest > self._share.rank)

    def remaining(self, position: Position) -> None:
        return None

    def open(self, position: Position) -> Batches:
        epoch, batch, cursor = position
        dataset, again, self._opened = self._stream.dataset, self._opened, True
        # An iterator class of the user's own may start afresh in its __iter__.
        maybe_spent = again and isinstance(dataset, Iterator)
        if maybe_spent and not isinstance(dataset.__iter__, types.MethodType):
            raise ValueError(_READ_ONCE)
        skipped = batch if cursor is None else 0
        cursor = self.freeze_cursor(cursor)
        if cursor is not None and cursor["workers"] != self._worker_count:
            notify(
                f"The stream was read by {cursor['workers']} workers, which decides its order. "
                f"The change to {self._worker_count} takes effect when an epoch starts; from then "
                "on the order differs from an unbroken run's."
            )
            cursor = cursor if batch else None
        key = (*self._key, epoch)
        ScopedRng().call(key, announce_epoch, dataset, epoch)
        count = self._worker_count if cursor is None else cursor["workers"]
        reader: list[StreamReader] = []
        batches = (
            self._from_workers(key, count, cursor) if count else self._read(key, cursor, reader)
        )
        yield from islice(self._own_part(batches), skipped, None)
        if maybe_spent and reader and not reader[0].batches:
            raise ValueError(_READ_ONCE)
        if count != self._worker_count or count:
            return {"workers": self._worker_count, "turn": 0, "lanes": []}
        # What a dataset carries from one epoch to the next, such as a generator, is in its state.
        return {
            "workers": 0,
            "turn": 0,
            "lanes": [{**START, "dataset": reader[0].cursor()["dataset"]}],
        }

    def freeze_cursor(self, cursor: Any) -> Any:
        if isinstance(cursor, StreamReader):
            return {"workers": 0, "turn": 0, "lanes": [cursor.cursor()]}
        return cursor

    def close(self) -> None:
        workers, self._workers = self._workers, None
        if workers is not None:
            workers.close()

    def _own_part(self, batches: Iterator[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        share = self._share
        for round in chunks(batches, share.ranks):
            if len(round) == share.ranks or (not share.even and share.rank < len(round)):
                yield round[share.rank][0], round[-1][1]

    def _read(
        self, key: Key, cursor: Any, used: list[StreamReader]
    ) -> Iterator[tuple[Any, StreamReader]]:
        pin = unchanged if self._loader is None else pinning(self._loader)
        start = cursor["lanes"][0] if cursor and cursor["lanes"] else self._start
        while True:
            reader = StreamReader(self._stream, (*key, 0), start)
            used[:] = [reader]
            for batch in reader:
                yield pin(batch), reader
            if reader.batches or start is self._start or start["dataset"] is None:
                return
            # This dataset takes the state from the end of an epoch to mean that it is used up.
            start = self._start

    def _from_workers(self, key: Key, count: int, cursor: Any) -> Iterator[tuple[Any, Any]]:
        assert self._loader is not None
        readers = cursor["lanes"] if cursor and cursor["lanes"] else [self._start] * count
        job = _WorkerJob(self._stream, key, readers, cursor["turn"] if cursor else 0)
        self._workers = Workers(self._loader, job, count=count, seed=seeds(key)[0])
        for item in self._workers:
            if item is not None:
                worker, batch, reader = item
                readers = [*readers[:worker], reader, *readers[worker + 1 :]]
                drop_spare_normal()
                yield batch, {"workers": count, "turn": (worker + 1) % count, "lanes": readers}
        self.close()


@dataclass
class _WorkerJob(IterableDataset[Any]):
    """What each worker runs."""

    stream: Stream
    key: Key
    cursors: list[ReaderCursor]
    turn: int

    @property
    def dataset(self) -> Any:
        return self.stream.dataset

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        assert info is not None
        if info.id < self.turn:
            yield None  # torch always starts with worker 0.
        reader = StreamReader(self.stream, (*self.key, info.id), self.cursors[info.id])
        for batch in reader:
            yield info.id, batch, reader.cursor()


def loses_samples_on_loading(dataset: object) -> bool:
    """Whether this is a Hugging Face stream with a shuffle buffer, which its state leaves out."""
    steps = [getattr(dataset, "_ex_iterable", None)]
    for step in steps:
        if step is not None:
            if type(step).__name__ == "BufferShuffledExamplesIterable":
                return True
            steps += [getattr(step, "ex_iterable", None), *getattr(step, "ex_iterables", ())]
    return False
