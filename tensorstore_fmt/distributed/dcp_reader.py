"""Loading through `torch.distributed.checkpoint`."""

import errno
import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader as DcpReader
from torch.futures import Future
from xxhash import xxh3_128_digest

from .. import storage
from ..checkpoints import history
from ..checkpoints.resolve import Resolved, resolve
from ..errors import Mismatch, some
from ..file import File, lazy_of_rank, open_file
from ..format import boxes
from ..format.tensors import LazyTensor
from ..format.tree import KeyPath, show
from ..frameworks.torch import DTYPES, as_live
from ..restore.loading import ReadPlan
from ..storage import Location
from .dcp_writer import AS_GIVEN, MANIFEST


class StorageReader(DcpReader):
    """Takes the place of `FileSystemReader` in `dcp.load`, which calls its methods.

    Args:
        path: What a `StorageWriter` was given, any .tsf file, or a directory of checkpoints.
        cast: Convert a tensor that was saved in another dtype than its target's. Otherwise that is
            a `Mismatch`.
    """

    def __init__(self, path: Location, *, cast: bool = False) -> None:
        self._path, self._cast = path, cast
        self._file: File | None = None
        self._paths: dict[str, tuple[KeyPath, KeyPath]] = {}

    def reset(self, checkpoint_id: Location | None = None) -> None:
        self._path = checkpoint_id or self._path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Location) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)

    def read_metadata(self) -> Metadata:
        self._close()
        self._file = file = _open(self._path)
        as_given = bool(file.metadata.get(AS_GIVEN))
        self._paths = _paths_in(file.lazy(), file.path, as_given)
        about = {name: _describe(self._stored(name)) for name in self._paths}
        return Metadata(about, {name: path for name, (path, _) in self._paths.items()})

    def set_up_storage_reader(self, metadata: Metadata, *args: Any, **kwargs: Any) -> None:
        """`read_metadata` has opened the file."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        assert self._file is not None
        digests = b"".join(tensors.digest for tensors in self._file.tensor_lists)
        seen = os.path.basename(self._file.path), xxh3_128_digest(digests)
        return replace(plan, storage_data=seen)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise Mismatch("The ranks opened different checkpoints. Is another job saving there?")
        wanted = {item.storage_index.fqn for plan in plans for item in plan.items}
        paths = {name: path for name, (path, _) in self._paths.items()}
        if lost := _state_left_out(paths, wanted):
            raise Mismatch(
                f"The optimizer state {some(lost, 3)} would not be loaded: DCP fills only what "
                "exists, and a fresh optimizer has none. Use get_state_dict and set_state_dict, "
                "or restore with ShardedCheckpoints or tsf.load_into."
            )
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        assert self._file is not None
        tensors = [item for item in plan.items if item.type is LoadItemType.TENSOR]
        try:
            # Another planner may hand out one buffer again and again, or a new one each time.
            in_place = type(planner).resolve_tensor is DefaultLoadPlanner.resolve_tensor and (
                getattr(type(planner), "transform_tensor", None)
                is DefaultLoadPlanner.transform_tensor
            )
            for batch in [tensors] if in_place and not self._cast else [[t] for t in tensors]:
                self._read_tensors(batch, planner)
            for item in plan.items:
                if item.type is LoadItemType.BYTE_IO:
                    # Planners take only torch.save's bytes. These are made here, of checked values.
                    data = io.BytesIO()
                    torch.save(self._file.load(*self._paths[item.storage_index.fqn][1]), data)
                    data.seek(0)
                    planner.load_bytes(item, data)
        finally:
            self._close()
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _read_tensors(self, items: list[ReadItem], planner: LoadPlanner) -> None:
        if not items:
            return
        stored = [self._stored(item.storage_index.fqn) for item in items]
        targets = [planner.resolve_tensor(item).detach() for item in items]
        problems = [
            f"\n  {item.storage_index.fqn}: saved as {DTYPES[found.data_type]}, not {target.dtype}"
            for item, found, target in zip(items, stored, targets, strict=True)
            if DTYPES[found.data_type] != target.dtype
        ]
        if problems and not self._cast:
            raise Mismatch(f"To convert these, give StorageReader cast=True:{''.join(problems)}")
        reads = ReadPlan(stored[0].files.name)
        buffers = []
        for item, found, target in zip(items, stored, targets, strict=True):
            if target.shape != item.lengths:
                raise Mismatch(f"The planner's tensor for {item.dest_index.fqn} has another shape.")
            dtype = DTYPES[found.data_type]
            buffers.append(
                target if dtype == target.dtype else torch.empty_like(target, dtype=dtype)
            )
            selection = boxes.placed(item.storage_offsets, item.lengths)
            reads.fill(found, as_live(buffers[-1]), selection)
        reads.require_files()
        reads.run()
        for item, buffer, target in zip(items, buffers, targets, strict=True):
            if buffer is not target:
                target.copy_(buffer)
            torch.autograd.graph.increment_version(target)
            planner.commit_tensor(item, target)

    def _stored(self, name: str) -> Any:
        assert self._file is not None
        return lazy_of_rank(self._file, *self._paths[name][1])

    def _close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None


def _open(location: Location) -> File:
    store, path = storage.locate(location)
    names = store.names(path) if store.is_directory(path) else []
    if MANIFEST in names:
        return open_file(store, store.join(path, MANIFEST))
    if ".metadata" in names and not history.entries_in(names):
        problem = "Holds DCP's own format. Load it with FileSystemReader, and save it again"
        raise FileNotFoundError(errno.ENOENT, problem, path)
    return resolve(location, Resolved.open)


def _describe(stored: Any) -> Any:
    if not _is_tensor(stored):
        return BytesStorageMetadata()
    # One chunk, however many shards: the reader finds them itself, and DCP has less to plan.
    size = torch.Size(stored.dims)
    whole = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return TensorStorageMetadata(TensorProperties(DTYPES[stored.data_type]), size, [whole])


def _state_left_out(paths: dict[str, KeyPath], wanted: set[str]) -> list[str]:
    """The state of parameters that no rank asks for, in the optimizers whose groups are asked for.

    State that goes by parameters' names may be loaded in part, as for one stage of a pipeline.
    """

    def under(key: str, names: Iterable[str]) -> set[KeyPath]:
        found = (paths[name] for name in names if name in paths)
        return {path[: n + 2] for path in found for n in range(len(path) - 1) if path[n] == key}

    optimizers = {path[:-2] for path in under("param_groups", wanted)}
    taken = under("state", wanted)
    have_state = {path[:-2] for path in taken}
    return sorted(
        ".".join(map(str, path))
        for path in under("state", paths) - taken
        if path[:-2] in optimizers and (str(path[-1]).isdigit() or path[:-2] not in have_state)
    )


def _paths_in(tree: Any, name: str, as_given: bool) -> dict[str, tuple[KeyPath, KeyPath]]:
    """For each flat name, such as "model.fc.weight": the path as DCP spells it, and its keys."""
    if not isinstance(tree, dict):
        raise Mismatch(f"{name} holds no dict, and torch.distributed.checkpoint loads only those.")
    found: dict[str, tuple[KeyPath, KeyPath]] = {}
    for path, keys in [((k,), (k,)) for k in tree] if as_given else _items(tree, (), ()):
        first = found.setdefault(".".join(map(str, path)), (path, keys))[1]
        if first != keys:
            raise Mismatch(f"In {name}, {show(first)} and {show(keys)} have the same flat name.")
    return found


def _is_tensor(value: Any) -> bool:
    return isinstance(value, LazyTensor) and value.options.kind != "numpy"


def _items(value: Any, path: KeyPath, keys: KeyPath) -> Iterator[tuple[KeyPath, KeyPath]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _items(item, (*path, str(key)), (*keys, key))
    elif _is_opened(value):
        for position, item in enumerate(value):
            yield from _items(item, (*path, position), (*keys, position))
    else:
        yield path, keys


def _is_opened(value: Any) -> bool:
    """DCP keeps a list in one piece, unless there is a dict or a tensor somewhere in it."""
    return type(value) is list and any(
        isinstance(item, dict) or _is_tensor(item) or _is_opened(item) for item in value
    )
