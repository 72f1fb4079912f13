"""Iterable datasets, and anything else that can only be read from front to back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from loops.data.adjustments import Adjustments
from loops.data.epochs import EpochSetter, unshare_epoch
from loops.data.found import DataState
from loops.data.hugging_face import accept_a_workers_state
from loops.data.seeding import PassSeeds
from loops.data.source import Batches, Position, RankSlice, length_of
from loops.data.stream import Stream
from loops.data.stream_reader import Cursor, Keys, StreamReader
from loops.data.workers import Workers, pinning, unchanged
from loops.errors import notify
from loops.runtime.digests import host_digest
from loops.runtime.nested import copy_of
from loops.runtime.rng import ScopedRng

_READ_ONCE = (
    "The data is an iterator, which can be read only once. For another pass, give an object whose "
    "__iter__ starts afresh, such as a list or an IterableDataset."
)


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
        seeds: PassSeeds,
        adjustments: Adjustments,
        share: RankSlice,
        shared: bool,
        compared: bool,
    ) -> None:
        """`compared` says that the ranks' first batches decide whether the stream is `shared`."""
        self.difference: str | None = None
        self.latest = 0
        """A digest of the latest round, which ranks that were found to share must all have."""
        self._stream, self._loader, self._compared = stream, loader, compared
        self._seeds, self._given_share = seeds, share
        keys = self._keys_for(shared)
        self._announce = _Announcer(adjustments.dataset, keys)
        self._found = adjustments.found
        self._reader = StreamReader(stream, keys, 0, self._announce, self._found)
        self.divide(shared)
        self._workers: Workers | None = None
        self._ended_at: tuple[int, Any] | None = None
        """The position after the last epoch, for as long as the readers stand there."""
        self._is_at: int | None = None
        """The epoch that was opened last."""

    @property
    def _worker_count(self) -> int:
        return 0 if self._loader is None else self._loader.num_workers

    def divide(self, shared: bool) -> None:
        """Without workers, this may change after the first batch of a stream that is compared."""
        self.shared, self._keys = shared, self._keys_for(shared)
        self._reader.keys = self._keys
        self._share = self._given_share if shared else RankSlice(0, 1, self._given_share.even)

    def _keys_for(self, shared: bool) -> Keys:
        """Ranks that share a stream must all read the same one."""
        common, own = (("stream", rank) for rank in (0, self._given_share.rank))
        return Keys(
            self._seeds, common if shared or self._compared else own, common if shared else own
        )

    def length(self) -> int | None:
        batches = length_of(self._stream.dataset if self._loader is None else self._loader)
        if batches is None:
            return None
        rounds, rest = divmod(batches, self._share.ranks)
        return rounds + (not self._share.even and rest > self._share.rank)

    def remaining(self, position: Position) -> None:
        return None

    def open(self, position: Position, is_shared: Callable[[Any], bool] | None = None) -> Batches:
        """If it is not known yet, `is_shared` tells from a list of the first batch."""
        epoch, batch, cursor, comparable = position
        again, self._is_at, self.difference = self._is_at is not None, epoch, None
        if again and self._stream.is_one_shot:
            raise ValueError(_READ_ONCE)
        if self._loader is not None:
            self._stream.collate_as(self._loader)
        ended_at, self._ended_at = self._ended_at, None
        goes_on = ended_at is not None and ended_at[0] == epoch and ended_at[1] is cursor
        skipped = batch if cursor is None else 0
        if cursor is not None and cursor["workers"] != self._worker_count:
            notify(
                f"The stream was read by {cursor['workers']} workers, which decides its order. "
                f"The change to {self._worker_count} takes effect when an epoch starts; from then "
                "on the order differs from an unbroken run's."
            )
            cursor = cursor if batch else None
        count = self._worker_count if cursor is None else cursor["workers"]
        start = _Start(epoch, cursor["lanes"] if cursor else [], comparable)
        ends: list[Cursor] = []
        if count:
            turn = cursor["turn"] if cursor else 0
            batches = self._from_workers(start, count, turn, goes_on, ends)
        else:
            batches = self._in_this_process(start, goes_on, again, ends)
        if is_shared is not None:
            first = list(islice(batches, 1))
            self.divide(is_shared([batch for batch, _ in first]))
            batches = chain(first, batches)
        yield from islice(self._own_part(batches), skipped, None)
        lanes = ends if count == self._worker_count else []
        following = {"workers": self._worker_count, "turn": 0, "lanes": lanes}
        self._ended_at = (epoch + 1, following) if lanes else None
        return following

    def freeze_cursor(self, cursor: Any, reads: bool = True) -> Any:
        if isinstance(cursor, StreamReader):
            return {"workers": 0, "turn": 0, "lanes": [cursor.cursor(reads=reads)]}
        return cursor

    def leave(self, position: Position) -> Any:
        cursor = position.cursor
        stays = self._loader is not None and self._loader.persistent_workers
        if isinstance(cursor, StreamReader):
            cursor.end_pass(cursor.batches)
        cursor, lanes = self.freeze_cursor(cursor, reads=False), []
        if (
            cursor is None
            or cursor["workers"] != self._worker_count
            or (cursor["workers"] and not stays)
        ):
            self.close()
        else:
            lanes = [lane and lane | {"left": True} for lane in cursor["lanes"]]
        following = {"workers": self._worker_count, "turn": 0, "lanes": lanes}
        is_there = lanes and self._is_at == position.epoch
        self._ended_at = (position.epoch + 1, following) if is_there else None
        return following

    def close(self) -> None:
        workers, self._workers = self._workers, None
        if workers is not None:
            self._ended_at = None
            workers.close()

    def _own_part(self, batches: Iterator[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        rank, ranks, even = self._share.rank, self._share.ranks, self._share.even
        if ranks == 1:
            yield from batches
            return
        turn, own, cursor = 0, None, None
        for batch, cursor in batches:
            if turn == 0 and self._compared:
                self.latest = host_digest(batch)
            if turn == rank:
                own = batch if self._stream.is_fresh or rank == ranks - 1 else copy_of(batch)
            if not (turn := (turn + 1) % ranks):
                yield own, cursor
        if not even and rank < turn:
            yield own, cursor

    def _in_this_process(
        self, start: "_Start", goes_on: bool, again: bool, ends: list[Cursor]
    ) -> Iterator[tuple[Any, StreamReader]]:
        pin, reader = unchanged if self._loader is None else pinning(self._loader), self._reader
        reader.go_on(start.epoch) if goes_on else start.move(reader, 0)
        self.difference = reader.difference
        for batch in reader:
            yield pin(batch), reader
        if again and not reader.batches and isinstance(self._stream.dataset, Iterator):
            raise ValueError(_READ_ONCE)
        ends.append(reader.cursor(reads=False))

    def _from_workers(
        self, start: "_Start", count: int, turn: int, goes_on: bool, ends: list[Cursor]
    ) -> Iterator[tuple[Any, Any]]:
        assert self._loader is not None
        # Workers that stay have copies of the dataset, which keep what one epoch leaves in them.
        stays = self._loader.persistent_workers and count == self._worker_count
        if not stays:
            self._announce(start.epoch)
        if not goes_on or self._workers is None:
            self.close()
            job = _WorkerJob(self._stream, self._keys, self._announce, start, turn, stays)
            seed = self._seeds.for_pass(self._keys.rest, 0 if stays else start.epoch)[0]
            self._workers = Workers(self._loader, job, count=count, seed=seed, persistent=stays)
            with self._found.starting_workers(in_mid_pass=any(start.lanes), stay=stays):
                items = iter(self._workers)
        else:
            items = iter(self._workers)
        lanes, last = list(start.lanes) or [None] * count, {}
        for item in items:
            if item is None:
                continue
            worker, batch, cursor, difference = item
            self.difference = self.difference or difference
            if batch:
                lanes[worker] = cursor
                yield batch[0], {"workers": count, "turn": (worker + 1) % count, "lanes": [*lanes]}
            else:
                last[worker] = cursor
        if stays:
            ends += (last[worker] for worker in range(count))
        else:
            self.close()


@dataclass(frozen=True)
class _Announcer:
    set_epoch: EpochSetter
    keys: Keys

    def __call__(self, epoch: int) -> None:
        seeds = self.keys.seeds.for_pass(self.keys.opening, epoch)
        ScopedRng().call_seeded(seeds, self.set_epoch, epoch)


@dataclass(frozen=True)
class _Start:
    """Where the readers begin."""

    epoch: int
    lanes: list[Cursor | None]
    comparable: bool

    def move(self, reader: StreamReader, number: int) -> None:
        if self.lanes and (cursor := self.lanes[number]) is not None:
            reader.resume(self.epoch, cursor, self.comparable)
        else:
            reader.start(self.epoch)


@dataclass
class _WorkerJob(IterableDataset[Any]):
    """What each worker runs, once or for one epoch after another."""

    stream: Stream
    keys: Keys
    announce: _Announcer
    start: _Start
    turn: int
    stays: bool
    _reader: StreamReader | None = None
    _epochs: int = 0

    @property
    def dataset(self) -> Any:
        return self.stream.dataset

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        assert info is not None
        reader, self._epochs = self._reader, self._epochs + 1
        if reader is None:
            if info.id < self.turn:
                yield None  # torch always starts with worker 0.
            accept_a_workers_state(self.dataset)
            if self.stays and self.announce.set_epoch.is_automatic:
                unshare_epoch(self.dataset)
            found = DataState({"collate_fn": self.stream.collate}, is_stream=True)
            reader = StreamReader(self.stream, self.keys, info.id, self._prepare, found)
            self._reader = reader
            self.start.move(reader, info.id)
        else:
            reader.go_on(self.start.epoch + self._epochs - 1)
        for batch in reader:
            yield info.id, [batch], reader.cursor(), reader.difference
        yield info.id, [], reader.cursor(reads=False), reader.difference

    def _prepare(self, epoch: int) -> None:
        """Give a worker that stays what a new one would be started with."""
        if self.stays:
            info: Any = get_worker_info()
            seed = self.keys.seeds.for_pass(self.keys.rest, epoch)[0]
            generator = torch.Generator().manual_seed(seed)
            base = int(torch.empty((), dtype=torch.int64).random_(generator=generator))
            object.__setattr__(info, "seed", base + info.id)
            self.announce(epoch)
