"""What `ResumableLoader` asks of each kind of data, and what it can tell without reading any."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeGuard, runtime_checkable

import numpy as np
import torch
import xxhash
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    IterDataPipe,
    MapDataPipe,
    Subset,
    default_collate,
)

from loops.runtime.reachable import reachable
from loops.runtime.rng import GLOBAL_GENERATORS
from tensorstore_fmt.internal import is_generator


@dataclass(frozen=True)
class RankSlice:
    """Which part of the data is this process's."""

    rank: int
    ranks: int
    even: bool
    """Every rank must get the same number of batches."""


class Position(NamedTuple):
    """The place after some batch. A tuple, because one is made for every batch."""

    epoch: int = 0
    batch: int = 0
    cursor: Any = None
    """The source's own note of the place. Without one it counts batches from the epoch's start."""
    comparable: bool = True
    """Whether the data is set up as when the cursor was made, so that its digests can agree."""


Batches = Generator[tuple[Any, Any], None, Any]
"""Yields each batch with the cursor after it, and returns the cursor for the next epoch's start."""


class BatchSource(Protocol):
    """One kind of data, as batches from any position on."""

    shared: bool
    """Whether the source divides one body of data among the ranks, so that cursors fit any rank."""

    difference: str | None
    """Why the pass that was opened last does not go on as its cursor says, if it does not."""

    def length(self) -> int | None:
        """This rank's batches in a whole epoch."""

    def remaining(self, position: Position) -> int | None:
        """This rank's batches after a position, where that is certain."""

    def open(self, position: Position) -> Batches:
        """The rest of an epoch."""

    def freeze_cursor(self, cursor: Any, reads: bool = True) -> Any:
        """The newest cursor as plain values that stay true when more batches are read.

        With `reads`, the source may load the next batch early, for its digest.
        """

    def leave(self, position: Position) -> Any:
        """The pass is given up there, and its generator closed. Gives the next epoch's cursor."""

    def close(self) -> None: ...


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def can_be_rebuilt(loader: object) -> TypeGuard[DataLoader[Any]]:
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


def makes_new_batches(loader: object) -> bool:
    """Whether a batch is sure to stay as it is when the next is read. A buffer may be refilled."""
    if not can_be_rebuilt(loader):
        return type(loader) in (list, tuple)
    stacks = loader.collate_fn is default_collate and loader.batch_sampler is not None
    return stacks or loader.num_workers > 0


def samplers_of(loader: object) -> Iterator[Any]:
    """A loader's batch sampler, and the samplers inside it."""
    outer = getattr(loader, "batch_sampler", None)
    return nested_samplers(getattr(loader, "sampler", None) if outer is None else outer)


def nested_samplers(sampler: Any) -> Iterator[Any]:
    """The sampler and those that it wraps."""
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))


def knows_its_rank(samplers: Iterable[object]) -> bool:
    return any(hasattr(one, "rank") or hasattr(one, "num_replicas") for one in samplers)


def length_of(target: Any) -> int | None:
    try:
        return len(target)
    except Exception:  # A plain loop never asks, and some loaders raise until they are read.
        return None


def owned_generators(root: object, name: str, skip: object = None) -> dict[str, Any]:
    """The generators, other than the global ones, that `root` holds, by their paths from `name`."""
    held = reachable(root, name, skip=(*GLOBAL_GENERATORS, skip))
    return {path: value for path, value in held if is_generator(value)}


def fingerprint(loader: Any) -> dict[str, Any]:
    """What identifies the data and its batching, as plain values. None stands for unknown."""
    if not isinstance(loader, DataLoader):
        return {"length": length_of(loader), "subset": None, "batch_size": None, "drop_last": None}
    # A stream's length is an estimate, and often one rank's.
    stream = isinstance(loader.dataset, IterableDataset)
    batching = loader if loader.batch_sampler is None else loader.batch_sampler
    size = getattr(batching, "batch_size", None)
    indices = [np.asarray(part, dtype="<i8").tobytes() for part in _subsets(loader.dataset)]
    if (chosen := _chosen_by(loader.sampler)) is not None:
        indices.append(chosen.tobytes())
    return {
        "length": None if stream else length_of(loader.dataset),
        "subset": xxhash.xxh3_64_hexdigest(b"|".join(indices)) if indices else None,
        "batch_size": int(size) if isinstance(size, int | np.integer) else None,
        "drop_last": bool(getattr(batching, "drop_last", False)),
    }


def chosen_samples(loader: Any) -> tuple[int | None, np.ndarray | None]:
    """The length of a loader's whole dataset, and the samples in its part, if it has only one."""
    length, chosen = _part_of(loader.dataset)
    if (inner := _chosen_by(loader.sampler)) is not None:
        chosen = inner if chosen is None else chosen[inner]
    return length, None if chosen is None else np.unique(chosen)


def _part_of(dataset: Any) -> tuple[int | None, np.ndarray | None]:
    if not any(True for _ in _subsets(dataset)):
        return length_of(dataset), None
    if isinstance(dataset, ConcatDataset):
        total, parts = 0, []
        for length, chosen in map(_part_of, dataset.datasets):
            parts.append(total + (np.arange(length or 0) if chosen is None else chosen))
            total += length or 0
        return total, np.concatenate(parts)
    length, chosen = _part_of(dataset.dataset)
    if not isinstance(dataset, Subset):
        return length, chosen
    indices = np.asarray(dataset.indices, dtype="<i8")
    return length, indices if chosen is None else chosen[indices]


def _subsets(dataset: object) -> Iterator[Any]:
    if isinstance(dataset, Subset):
        yield dataset.indices
    if isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from _subsets(part)
    elif (inner := getattr(dataset, "__dict__", {}).get("dataset")) is not None:
        yield from _subsets(inner)


def _chosen_by(sampler: object) -> np.ndarray | None:
    """The indices of a split that is made with a sampler instead of a `Subset`."""
    if isinstance(sampler, torch.utils.data.SubsetRandomSampler):
        return np.asarray(sampler.indices, dtype="<i8")
    return None
