"""Map-style datasets: each batch is loaded under generators seeded from its place in the run."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from loops.data.adjustments import Adjustments
from loops.data.attribute import By
from loops.data.epochs import EpochSetter
from loops.data.found import DataState
from loops.data.order import Drawing, Drawn, Order
from loops.data.rounds import Indices, after, assign_to_ranks, chunks
from loops.data.seeding import PassSeeds
from loops.data.source import Batches, Position, RankSlice
from loops.data.workers import Workers, pinning, unchanged
from loops.runtime.digests import host_digest
from loops.runtime.rng import ScopedRng, Seeds
from tensorstore_fmt.internal import some

Epoch = tuple[int, Seeds]
"""An epoch, and the seeds under which the dataset is told of it."""
FetchTask = tuple[Epoch, Seeds, Indices]
"""A batch's epoch, seeds and indices."""
Cursor = tuple[int, Drawing | None]
Tasks = Iterator[tuple[FetchTask | None, Cursor]]

# A training step evicts this code from the processor's caches, so it pays to run it seldom.
TASKS_AT_A_TIME = 32

ELSEWHERE = object()
"""Stands for a batch that another rank loads."""

_OTHER_ORDER = (
    "The sampler does not give the order that it gave before the restart, so samples of this epoch "
    "may be repeated or missed. It probably depends on the clock, on an unseeded generator or on "
    "the model. Let it draw from the global generators of torch, numpy or random."
)


@dataclass
class _InWorkers:
    """What reading has changed in the workers' copies of the data, and how to get there again."""

    count: int
    paths: list[str] = field(default_factory=list)
    passes: list[list[Any]] = field(default_factory=list)
    """For workers that stay, each earlier pass's epoch, and after how many batches it was left."""
    latest: int | None = None
    """The digest of this pass's latest batch."""


class IndexedSource:
    """The `BatchSource` for a map-style dataset.

    Its cursor is the number of samples that all ranks have used of the epoch's order, and what
    the sampler had given by then.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        order: Order,
        seeds: PassSeeds,
        adjustments: Adjustments,
        share: RankSlice,
        shared: bool,
        turn: tuple[int, int] = (0, 1),
    ) -> None:
        """Batch number `n` is loaded if `n % turn[1] == turn[0]`, and is otherwise `ELSEWHERE`."""
        self._turn = turn
        self.shared = shared
        self.difference: str | None = None
        self._loader = loader
        self._order = order
        self._seeds = seeds
        self._rank = share.rank
        self._share = share if shared else RankSlice(0, 1, share.even)
        self._fetch = _Fetch(
            adjustments.dataset, loader.batch_sampler is not None, loader.collate_fn
        )
        self._found = adjustments.found
        self._in_workers = _InWorkers(loader.num_workers)
        self._keys = _Keys()
        self._workers: Workers | None = None
        self._recent: deque[tuple[int, int, Indices]] = deque(maxlen=256)
        self._early: deque[tuple[int, Indices]] = deque()
        """Batches of the order that are drawn and not yet used up, after their first's number."""

    @property
    def state_in_workers(self) -> list[str]:
        """The paths of what reading has changed there."""
        return self._in_workers.paths

    def indices(self, epoch: int, batch: int) -> list[Any] | None:
        """Those of a recent batch. None if the dataset's items are whole batches."""
        found = (one for *place, one in reversed(self._recent) if place == [epoch, batch])
        return next(map(list, found), None) if self._loader.batch_sampler is not None else None

    def length(self) -> int | None:
        size = self._order.size()
        return None if size is None else self._count(size)

    def remaining(self, position: Position) -> int | None:
        size, cursor = self._order.size(), position.cursor
        used = cursor["samples"] if isinstance(cursor, dict) else cursor and cursor[0]
        # The length of a batch sampler that packs by size is often a guess.
        if size is None or self._order.batch_size is None:
            return None
        if used is None:
            return max(0, self._count(size) - position.batch)
        return self._count(max(0, size - used))

    def _count(self, size: int) -> int:
        """This rank's batches of so many of the sampler's items."""
        batch_size, share = self._order.batch_size, self._share
        if batch_size is not None and self._order.drop_last:
            size -= size % batch_size
        rounds, rest = divmod(size, (batch_size or 1) * share.ranks)
        if share.even:
            return rounds + (rest > 0 and not (self._order.drop_last and share.ranks > 1))
        return rounds + (rest > share.rank)

    def open(self, position: Position) -> Batches:
        self._fetch.collate = self._loader.collate_fn
        found = self._found
        # Setting the epoch and drawing the order again must not undo what has happened since.
        kept = found.values() if position.batch else None
        self._fetch.enter(self._epoch(position.epoch))
        found.note(By.EPOCH)
        again, problem = self._to_read_again(position)
        tasks = self._tasks(position)
        if self._order.is_fixed:
            tasks = chain.from_iterable(chunks(tasks, TASKS_AT_A_TIME))
        if kept:
            tasks = tasks if self._loader.num_workers else chain([*islice(tasks, 1)], tasks)
            found.assign(kept)
        if self._loader.num_workers:
            batches = self._from_workers(tasks, position, again)
        else:
            batches = self._in_this_process(tasks)
        for item in islice(batches, 1):
            self.difference = self.difference or problem
            yield item
        yield from batches
        return 0, self._order.drawing

    def _in_this_process(self, tasks: Tasks) -> Batches:
        pin = pinning(self._loader)
        for task, cursor in tasks:
            yield ELSEWHERE if task is None else pin(self._fetch.batch(task)), cursor

    def freeze_cursor(self, cursor: Any, reads: bool = True) -> dict[str, Any]:
        if isinstance(cursor, dict):
            return cursor
        samples, drawing = cursor or (None, None)
        drawn = drawing and drawing.digested()
        found = {
            "samples": samples,
            "sampler_has_memory": self._order.has_memory,
            "sampler_ends": self._order.ends and bool(drawn and (drawn.epoch or not samples)),
            "drawn": drawn and list(drawn),
        }
        if self._in_workers.paths:
            found["in_workers"] = asdict(self._in_workers)
        at_start = self._order.attributes.at_start()
        if samples and self._order.attributes:
            used = samples - self._early[0][0] if self._early else 0
            early = after((batch for _, batch in self._early), used)
            followed = {"at_start": at_start, "early": list(early)}
            found["followed"] = followed | {"used_up": self._order.is_used_up}
        return found

    def leave(self, position: Position) -> dict[str, Any]:
        if not self._loader.persistent_workers:
            self.close()
        self._end_pass(position.epoch, position.batch)
        drawn = self.freeze_cursor(position.cursor)["drawn"]
        return self.freeze_cursor((0, None)) | {"drawn": drawn, "sampler_ends": False, "left": True}

    def close(self) -> None:
        workers, self._workers = self._workers, None
        if workers is not None:
            workers.close()

    def _epoch(self, epoch: int) -> Epoch:
        return epoch, self._seeds.for_pass(("dataset",), epoch)

    def _tasks(self, position: Position) -> Tasks:
        epoch, first, order = position.epoch, position.batch, self._order
        saved, entered = self.freeze_cursor(position.cursor), self._epoch(epoch)
        used, batches = saved["samples"] or 0, self._find(position, saved)
        self._early.clear()
        if not order.is_fixed:
            batches = self._noted(batches, used)
        rounds = assign_to_ranks(
            batches,
            self._share,
            interleave=self._order.batch_size is not None,
            drop_last=self._order.drop_last,
        )
        if saved["samples"] is None:
            used = sum(samples for _, samples in islice(rounds, first))
        for number, (indices, samples) in enumerate(rounds, first):
            used += samples
            task = None
            if number % self._turn[1] == self._turn[0]:
                self._recent.append((epoch, number, indices))
                task = entered, self._seeds.for_batch((self._rank,), epoch, number), indices
            yield task, (used, order.drawing)

    def _find(self, position: Position, saved: dict[str, Any]) -> Iterator[Indices]:
        """The rest of the epoch's order."""
        order, epoch, used = self._order, position.epoch, saved["samples"] or 0
        order.has_memory |= saved["sampler_has_memory"]
        order.ends |= saved.get("sampler_ends", False)
        self.difference, drawn = None, saved.get("drawn") if position.comparable else None
        if drawn is None or (not used and order.drawing and [*order.drawing.digested()] == drawn):
            unused = position.batch * self._share.ranks if saved["samples"] is None else 0
            return order.batches(epoch, used, unused)
        if order.attributes:
            followed = saved.get("followed", {"at_start": {}, "early": [], "used_up": False})
            skipped = used + sum(map(len, followed["early"]))
            rest = order.follow(epoch, skipped, followed["at_start"], followed["used_up"])
            return chain(followed["early"], rest)
        batches, agrees = order.find(epoch, used, Drawn(*drawn), was_left="left" in saved)
        self.difference = None if agrees else _OTHER_ORDER
        return batches

    def _noted(self, batches: Iterator[Indices], first: int) -> Iterator[Indices]:
        """Workers ask early, and a sampler that has changed since would not give the same again."""
        loader = self._loader
        most = (loader.num_workers * (loader.prefetch_factor or 0) + 3) * self._share.ranks
        for batch in batches:
            self._early.append((first, batch))
            first += len(batch)
            if len(self._early) > most * self._turn[1]:
                self._early.popleft()
            yield batch

    def _to_read_again(self, position: Position) -> tuple[bool, str | None]:
        """Whether new workers must first read what the old ones had, or why that cannot help."""
        count, saved = self._loader.num_workers, self.freeze_cursor(position.cursor)
        if position.cursor is None or "in_workers" not in saved:
            if self._workers is None:
                self._in_workers.passes = []
            return False, None
        then = _InWorkers(**saved["in_workers"])
        if self._workers is not None and then == self._in_workers:
            return False, None
        self.close()
        if then.count == count and position.comparable and "followed" not in saved:
            self._in_workers = _InWorkers(count, [*then.paths], [*then.passes], then.latest)
            return bool(then.passes) or self.remaining(position) != 0, None
        self._in_workers = _InWorkers(count)
        return False, _not_as_before(then.paths)

    def _from_the_start(self, epoch: int, position: Position) -> Tasks:
        cursor = self.freeze_cursor(position.cursor) | {"samples": 0, "drawn": None}
        return self._tasks(Position(epoch, 0, cursor))

    def _from_workers(self, tasks: Tasks, position: Position, reads_again: bool) -> Batches:
        """Each batch goes to the worker that had it before, since passes begin with the first."""
        state, done = self._in_workers, position.batch * reads_again
        expected, in_mid_pass = state.latest, position.batch > 0
        for epoch, count in state.passes if reads_again else ():
            earlier = self._served(self._from_the_start(epoch, position), epoch, in_mid_pass)
            deque(islice(earlier, count), maxlen=0)
        if done:
            tasks = chain(islice(self._from_the_start(position.epoch, position), done), tasks)
        batches = self._served(tasks, position.epoch, in_mid_pass)
        deque(islice(batches, done), maxlen=0)
        is_other = done and state.latest != expected
        for item in batches:
            if is_other:
                self.difference = self.difference or _not_as_before(state.paths)
            yield item
        self._end_pass(position.epoch, None)
        if not self._loader.persistent_workers:
            self.close()

    def _end_pass(self, epoch: int, left_after: int | None) -> None:
        self._in_workers.latest = None
        if self._loader.persistent_workers:
            self._in_workers.passes.append([epoch, left_after])

    def _served(self, tasks: Tasks, epoch: int, in_mid_pass: bool) -> Batches:
        cursors: deque[tuple[bool, Cursor]] = deque()

        def keys() -> Iterator[FetchTask]:
            for task, cursor in tasks:
                cursors.append((task is not None, cursor))
                if task is not None:
                    yield task

        self._keys.current = keys()
        state, stay = self._in_workers, self._loader.persistent_workers
        if self._workers is None:
            self._workers = Workers(
                self._loader,
                self._fetch,
                count=self._loader.num_workers,
                seed=self._seeds.for_pass(("workers", self._rank), epoch)[0],
                keys=self._keys,
                persistent=stay,
            )
            with self._found.starting_workers(in_mid_pass=in_mid_pass, stay=stay):
                items = iter(self._workers)
        else:
            items = iter(self._workers)
        for batch, paths in items:
            if paths:
                state.paths = sorted({*state.paths, *self._found.not_left_out(paths)})
            while not cursors[0][0]:
                yield ELSEWHERE, cursors.popleft()[1]
            state.latest = host_digest(batch) if state.paths else None
            yield batch, cursors.popleft()[1]
        yield from ((ELSEWHERE, cursor) for _, cursor in cursors)


def _not_as_before(paths: list[str]) -> str:
    return (
        f"Reading changes {some(paths, 3)} in each worker, and that could not be brought back, so "
        "the batches differ from an unbroken run's. It takes the same number of workers and ranks, "
        "the same batches as before, and data that does not depend on the clock."
    )


class _Keys:
    """The sampler of a loader whose workers stay on from one epoch to the next."""

    current: Iterator[FetchTask]

    def __iter__(self) -> Iterator[FetchTask]:
        return self.current


class _Fetch:
    """A dataset of whole batches, in the main process or in a worker."""

    def __init__(
        self, set_epoch: EpochSetter, batched: bool, collate: Callable[[Any], Any]
    ) -> None:
        self.dataset, self.collate = set_epoch.target, collate
        self._set_epoch, self._batched = set_epoch, batched
        self._rng = ScopedRng()
        self._epoch: Epoch | None = None
        self._found: DataState | None = None
        self._may_draw = True

    def enter(self, epoch: Epoch) -> None:
        self._epoch = epoch
        self._rng.call_seeded(epoch[1], self._set_epoch, epoch[0])
        self._may_draw = _may_draw(self.dataset, self.collate)

    def __getitem__(self, task: FetchTask) -> tuple[Any, list[str]]:
        """In a worker: the batch, and the paths of the state that reading has changed."""
        if self._found is None:
            self._found = DataState({"collate_fn": self.collate, "dataset": self.dataset})
        if opens := task[0] != self._epoch:
            self.enter(task[0])
        self._found.before_a_read(opens=opens, is_alone=not opens)
        batch = self.batch(task)
        self._found.note(in_light_ones=True)
        return batch, self._found.moved_by_reading()

    def batch(self, task: FetchTask) -> Any:
        epoch, batch_seeds, indices = task
        if epoch != self._epoch:
            self.enter(epoch)
        if not self._may_draw:
            return self._load(indices)
        return self._rng.call_seeded(batch_seeds, self._load, indices)

    def _load(self, indices: Indices) -> Any:
        dataset = self.dataset
        if not self._batched:
            return self.collate(dataset[indices[0]])
        if many := getattr(dataset, "__getitems__", None):
            return self.collate(many(indices))
        return self.collate([dataset[index] for index in indices])


def _may_draw(dataset: Any, collate: object) -> bool:
    """Whether loading runs any code but torch's own indexing and stacking, and so needs seeds."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if type(dataset) is TensorDataset and collate is default_collate:
        return any(type(one) is not torch.Tensor for one in dataset.tensors)
    return type(dataset) not in (list, tuple) or collate is not unchanged
