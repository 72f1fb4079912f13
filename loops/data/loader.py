"""A loader with a position that can be saved."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset, IterDataPipe, MapDataPipe

from loops.data.indexed import IndexedSource
from loops.data.order import Order
from loops.data.source import (
    Batches,
    BatchSource,
    Position,
    RankSlice,
    Stateful,
    fingerprint,
    owned_generators,
)
from loops.data.stream_reader import Stream
from loops.data.streams import StreamSource
from loops.data.workers import unchanged
from loops.errors import notify
from loops.runtime import signals
from loops.runtime.rng import drop_spare_normal

B = TypeVar("B")
T = TypeVar("T")


class ResumableLoader(Generic[B]):
    """Gives a loader's batches so that a restart goes on with exactly the same ones.

    Their order, and every draw from the global generators while a batch is loaded, follow from the
    seed, the epoch and the batch's number. The caller's generators are left alone.

    Iterating gives the rest of the current epoch, also after a `break`, and `epoch` moves on when
    that is exhausted. A consumer that takes exactly `len(loader)` batches gets the next epoch from
    its next iterator.

    Args:
        loader: A `DataLoader`, a list of batches or any other iterable of batches.
        seed: The random seed for the order and the augmentation.
        share: Whether the data is divided among the ranks here. By default it is, unless it is a
            stream or its sampler has a rank of its own. Pass False if each rank has its own data.
        even: Give every rank the same number of batches, as training needs. With False, as for
            validation, no sample is ever repeated and a rank may get a batch fewer.
        replay: True never uses a stream's own `state_dict`, and False always does. By default a
            resume takes the quickest way that reproduces the saved position's digests, and gives a
            `Notice` if none does.

    Attributes:
        fingerprint: The data's `length`, a digest of any `subset`, `batch_size` and `drop_last`.

    Raises:
        TypeError: If `loader` is not an iterable of batches.
    """

    _divides_anew = True
    """Whether a `DistributedSampler`'s data is divided here, where no sample need be repeated."""

    def __init__(
        self,
        loader: Iterable[B],
        seed: int = 0,
        *,
        share: bool | None = None,
        even: bool = True,
        replay: bool | None = None,
    ) -> None:
        by_index = hasattr(loader, "__getitem__") and not isinstance(loader, Dataset)
        if not (isinstance(loader, Iterable) or by_index) or isinstance(
            loader, str | bytes | Mapping
        ):
            raise TypeError(
                "Expected a DataLoader, a list of batches or another iterable of batches, not a "
                f"{type(loader).__name__}. Wrap a dataset in torch.utils.data.DataLoader."
            )
        self.data, self._given_share = loader, share
        self.seed = operator.index(seed)
        self.fingerprint = fingerprint(loader)
        distributed = dist.is_available() and dist.is_initialized()
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        self._process, self._processes = rank, ranks
        self._share = RankSlice(rank, ranks, even)
        data: Any = loader
        if isinstance(loader, Sequence) and not isinstance(loader, Stateful):
            data = DataLoader(data, batch_size=None, collate_fn=unchanged)
        if _can_be_rebuilt(data) and not isinstance(data.dataset, IterableDataset):
            self._source = self._indexed(data, share)
        else:
            self._source = self._streamed(data, share, replay)
        self._position = Position()
        self._batches: Batches | None = None
        self._read_ahead: tuple[Any, Any] | None = None
        self._iterated_from: int | None = None
        """Where the latest iterator began, unless the position has been set since."""
        self._restored_at = 0
        self._stops_early = False
        """The consumer has been seen to take an epoch's batches without asking for one more."""
        self._difference: str | None = None
        """Why the data does not go on as it was saved, if it does not."""
        self._reports = True

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to, from 0."""
        return self._position.epoch

    @property
    def position(self) -> int:
        """How many batches of this epoch this rank has been given."""
        return self._position.batch

    @property
    def length(self) -> int | None:
        """This rank's batches in a whole epoch, or None where that is unknown."""
        return self._source.length()

    @property
    def remaining(self) -> int | None:
        """This rank's batches left in this epoch, or None where only reading on can tell."""
        return self._source.remaining(self._position)

    @property
    def shared(self) -> bool:
        """Whether the data is divided among the ranks here, and so must be the same on each."""
        return self._source.shared

    def __len__(self) -> int:
        if (length := self.length) is None:
            raise TypeError("The length of this data is unknown.")
        return length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[B]:
        began, self._iterated_from = self._iterated_from, self.position
        # After a restore, an empty rest lets the code that follows an epoch run, as it would have.
        took_all = self._stops_early if began is None else began in (0, self._restored_at)
        may_roll = took_all and self.position > 0
        while True:
            batch, cursor = self._next()
            epoch, position = self._position[:2]
            if batch is not _END:
                self._position, may_roll = Position(epoch, position + 1, cursor), False
                yield batch
                continue
            self._position, self._restored_at = Position(epoch + 1, 0, cursor), 0
            if not may_roll:
                return
            self._stops_early, self._iterated_from, may_roll = True, 0, False

    def _rest_of_epoch(self) -> Iterator[B]:
        """For a consumer that starts each epoch itself. It never rolls over into the next one."""
        self._iterated_from, self._stops_early = None, False
        return iter(self)

    def _report_differences(self, reports: bool) -> None:
        """A run turns the notice off while its own verdict is to speak of the data."""
        self._reports = reports

    def _ahead(self, prepare: Callable[[B], T]) -> Iterator[T]:
        """Iterate over `prepare(batch)`, calling it one batch early. The position is not early."""
        early: tuple[Any, T] | None = None
        for batch in self:
            prepared = early[1] if early is not None and early[0] is batch else prepare(batch)
            self._position = self._position._replace(
                cursor=self._source.freeze_cursor(self._position.cursor)
            )
            self._read_ahead = following = self._next()
            early = None if following[0] is _END else (following[0], prepare(following[0]))
            yield prepared

    def seek(self, epoch: int, position: int = 0) -> None:
        """Go to a place in the data. Nothing happens if the loader is there already.

        Args:
            epoch: The epoch, from 0.
            position: How many of its batches to pass over.
        """
        epoch, position = operator.index(epoch), operator.index(position)
        if epoch < 0 or position < 0:
            raise ValueError(f"Cannot seek to epoch {epoch}, batch {position}: both count from 0.")
        if (epoch, position) != self._position[:2]:
            self._move(Position(epoch, position))

    def state_dict(self) -> dict[str, Any]:
        with signals.reading:
            return self._state(self._source.freeze_cursor(self._position.cursor))

    def _state(self, cursor: Any) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "position": self.position,
            "kind": "indexed" if isinstance(self._source, IndexedSource) else "stream",
            "mark": cursor,
            "seed": self.seed,
            "ranks": self._share.ranks,
            "shared": self.shared,
            "fingerprint": dict(self.fingerprint),
            "stops_early": self._stops_early,
        }

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go to a saved position.

        Args:
            state: What `state_dict` gave on this rank, or the list of every rank's.
        """
        if not isinstance(state, Mapping):
            state = state[self._process if len(state) == self._processes else 0]
        own = self._state(None)
        if missing := own.keys() - state.keys() - {"stops_early"}:
            raise ValueError(
                f"This is not the state of a ResumableLoader: it lacks {sorted(missing)}."
            )
        saved = {"seed": state["seed"], "kind": state["kind"], **state["fingerprint"]}
        now = {"seed": self.seed, "kind": own["kind"], **self.fingerprint}
        changes = [
            f"{name} was {saved.get(name)} and is {value}"
            for name, value in now.items()
            if saved.get(name) != value
        ]
        if changes:
            notify(
                f"The data has changed since its position was saved: {'; '.join(changes)}. "
                "The batches from here on differ from an unbroken run's."
            )
        position = Position(state["epoch"], state["position"], state["mark"], not changes)
        self._stops_early |= state.get("stops_early", False)
        if state["kind"] != own["kind"]:
            position = Position(position.epoch)
        self._move(self._for_these_ranks(position, state["ranks"], state["shared"]))

    def close(self) -> None:
        """End the workers. The position stays, and iterating starts new ones."""
        self._position = self._position._replace(
            cursor=self._source.freeze_cursor(self._position.cursor, reads=False)
        )
        batches, self._batches, self._read_ahead = self._batches, None, None
        try:
            if batches is not None:
                batches.close()
        finally:
            self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _indices(self, epoch: int, batch: int) -> list[Any] | None:
        """The dataset's indices of a recent batch, where it has any."""
        source = self._source
        return source.indices(epoch, batch) if isinstance(source, IndexedSource) else None

    def _next(self) -> tuple[Any, Any]:
        """The next batch and the cursor after it, or `_END` and the next epoch's cursor."""
        item, self._read_ahead = self._read_ahead or self._read(), None
        drop_spare_normal()
        return item

    def _read(self) -> tuple[Any, Any]:
        if self._batches is None:
            self._batches = self._source.open(self._position)
        try:
            with signals.reading:
                item = next(self._batches)
        except StopIteration as end:
            self._batches, item = None, (_END, end.value)
        except BaseException:
            self.close()
            raise
        if (difference := self._source.difference) is not None and self._difference is None:
            self._difference = difference
            if self._reports:
                notify(difference, of_this_rank=True)
        return item

    def _move(self, position: Position) -> None:
        # At an epoch's end there is nothing to throw away, and persistent workers can stay.
        if self._batches is not None and self.remaining == 0:
            self._next()
        if self._batches is not None:
            self.close()
        self._position, self._read_ahead, self._difference = position, None, None
        self._iterated_from, self._restored_at = None, position.batch

    def _for_these_ranks(self, position: Position, ranks: int, shared: bool) -> Position:
        now = self._share.ranks
        if ranks == now and (shared == self.shared or now == 1):
            return position
        if (shared or ranks == 1) and (self.shared or now == 1):
            notify(
                f"The number of ranks was {ranks} and is {now}. The rest of the epoch is shared "
                "out anew, each sample once; the run is no longer bit-exact."
            )
            return position._replace(comparable=position.comparable and shared == self.shared)
        notify(
            f"The number of ranks was {ranks} and is {now}, and each rank has data of its own. "
            "The epoch goes on from about the same place, so samples may be repeated or missed; "
            "the run is no longer bit-exact."
        )
        return Position(position.epoch, position.batch * ranks // now)

    def _indexed(self, loader: DataLoader[Any], share: bool | None) -> BatchSource:
        order = Order(loader, self.seed, of_all_ranks=self._divides_anew)
        if order.declared_rank is not None:
            self._share, share = RankSlice(*order.declared_rank, self._share.even), True
        self._report_generators(dataset=loader.dataset, collate_fn=loader.collate_fn)
        shared = not order.knows_its_rank if share is None else share
        return IndexedSource(loader, order, self.seed, self._share, shared)

    def _streamed(self, data: Any, share: bool | None, replay: bool | None) -> BatchSource:
        loader = data if _can_be_rebuilt(data) else None
        dataset = data if loader is None else loader.dataset
        if loader is None:
            stream = Stream(dataset, None, False, unchanged, replay)
        else:
            stream = Stream(dataset, loader.batch_size, loader.drop_last, loader.collate_fn, replay)
        if share is None and self._share.ranks > 1 and not getattr(dataset, "_distributed", None):
            notify(
                "Each rank reads this stream as it is. If it does not divide itself among the "
                "ranks, wrap it in ResumableLoader(..., share=True); if it does, share=False."
            )
        return StreamSource(stream, loader, self.seed, self._share, bool(share))

    def _report_generators(self, **owners: object) -> None:
        for name, owner in owners.items():
            if paths := list(owned_generators(owner, name)):
                notify(
                    f"The data owns a random generator ({', '.join(paths[:3])}), so a resumed run "
                    "may not be exact. Draw from the global generators of torch, numpy or random "
                    "instead, which are seeded for each batch."
                )


class TurnTakingLoader(ResumableLoader[Any]):
    """One process's batches, of which each rank loads every so many, and gets `ELSEWHERE` for the
    others. Its position is the same on all ranks, and for any number of them.
    """

    def __init__(self, data: Iterable[Any], seed: int) -> None:
        share = None
        if isinstance(data, ResumableLoader):
            seed, share, data = data.seed, data._given_share, data.data
        super().__init__(data, seed, share=share)

    def _indexed(self, loader: DataLoader[Any], share: bool | None) -> BatchSource:
        order = Order(loader, self.seed, of_all_ranks=False)
        if share is False or order.knows_its_rank:
            raise ValueError(
                "global_accumulate divides the data among the ranks itself, and this data is tied "
                "to a rank, by its sampler or by share=False. Give every rank a DataLoader of the "
                "whole dataset, with shuffle=True in place of a DistributedSampler."
            )
        self._report_generators(dataset=loader.dataset, collate_fn=loader.collate_fn)
        self._share, turn = RankSlice(0, 1, False), (self._process, self._processes)
        return IndexedSource(loader, order, self.seed, self._share, True, turn)

    def _streamed(self, data: Any, share: bool | None, replay: bool | None) -> BatchSource:
        kind = type(data.dataset if _can_be_rebuilt(data) else data).__name__
        raise ValueError(
            f"global_accumulate loads each micro-batch by its position, and this data ({kind}) can "
            "only be read from front to back. Give a plain DataLoader of a dataset with "
            "__getitem__ and __len__, or a list of batches, or use accumulate=."
        )


_END = object()


def _can_be_rebuilt(loader: object) -> bool:
    """Whether a loader does no more than its options say. A subclass may, in its `__iter__`."""
    if not isinstance(loader, DataLoader):
        return False
    if loader.num_workers and isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        return False  # torch divides these among the workers.
    return all(
        getattr(type(loader), name).__qualname__
        in (f"DataLoader.{name}", f"StatefulDataLoader.{name}")
        and getattr(type(loader), name).__module__.startswith(("torch.", "torchdata."))
        for name in ("__iter__", "_get_iterator")
    )
