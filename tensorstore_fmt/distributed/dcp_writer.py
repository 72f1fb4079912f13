"""Saving through `torch.distributed.checkpoint` (DCP), whose plans go to the sharded writer."""

import errno
import io
import os
import pickle
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import StorageWriter as DcpWriter
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future
from xxhash import xxh3_128_digest

from .. import frameworks, storage
from ..checkpoints.directory import Directory
from ..checkpoints.incremental import DataFiles
from ..errors import UnsupportedValue, some, warn
from ..format.descriptors import Compress
from ..format.encoding import EncodedTree, cannot_save, encode_tree
from ..format.tensors import PLAIN, TensorOptions
from ..format.tree import Dense, KeyPath
from ..frameworks.torch import identity, is_plain, scalar_type
from ..runtime import gc_pause
from ..storage import Location
from .shards import Offsets, RankData, ShardName, collect_shards, joined, write_shards

MANIFEST = "checkpoint.tsf"
_SHARDS = "shards"
AS_GIVEN = "dcp_names_as_given"
"""In the metadata of a checkpoint whose planner did not flatten: the root's keys are the names."""
_SHARD_FILE = re.compile(r"[0-9a-f]{16}-rank-[0-9]+\.tsf")


class _Report(NamedTuple):
    shards: Any
    """What `write_shards` gave. The rank's own tree has the other values, by name."""
    options: dict[str, TensorOptions]
    ties: list[tuple[str, str, Offsets]]
    """A name that is written, another name for the same tensor, and the shard in question."""
    digests: dict[str, bytes]
    """Of each plain value that the rank has, whether or not it was chosen to write it."""


class StorageWriter(DcpWriter):
    """Takes the place of `FileSystemWriter` in `dcp.save` and `dcp.async_save`, which call it.

    Args:
        path: A directory or a URL. It has the old checkpoint or the new one, never a mix.
        compress: As for `tsf.save`.
        overwrite: With False, a checkpoint that is there already is a `FileExistsError`.
    """

    def __init__(
        self, path: Location, *, compress: Compress = False, overwrite: bool = True
    ) -> None:
        self._path, self._compress, self._overwrite = path, compress, overwrite
        self._rank = 0
        self._old_shards: list[str] = []

    def reset(self, checkpoint_id: Location | None = None) -> None:
        self._path = checkpoint_id or self._path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Location) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ValueError(
                "use_collectives=False leaves no rank that knows when all have written, so the "
                "checkpoint could not be committed. Leave that option out."
            )
        self._rank = kwargs.get("rank", 0)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        store, root = storage.locate(self._path)
        store.make_directory(store.join(root, _SHARDS))
        if not self._overwrite and MANIFEST in store.names(root):
            raise FileExistsError(errno.EEXIST, "Holds a checkpoint, and overwrite is False", root)
        # What appears from now on may be a later job's, which must outlast this one's clean-up.
        self._old_shards = store.names(store.join(root, _SHARDS))
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        data, report = _take_items(plan, planner)
        # A new name each time, so that the old checkpoint stays whole until the commit.
        location = f"{_SHARDS}/{os.urandom(8).hex()}-rank-{self._rank:05d}.tsf"
        files = DataFiles(Directory(self._path), self._compress, incremental=False)
        report = report._replace(shards=write_shards(data, files, location))
        size = sum(source.nbytes for source in data.sources)
        done: Future[list[WriteResult]] = Future()
        done.set_result([WriteResult(MetadataIndex(f"rank {self._rank}"), size, report)])
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        reports = [result.storage_data for own in results for result in own]
        encoded, directory = _assemble(metadata, reports), Directory(self._path)
        # DCP does not say when a save has failed, so no lock can be held from one call to the next.
        release = directory.take()
        try:
            directory.commit(
                encoded, MANIFEST, compress=self._compress, exclusive=not self._overwrite
            )
            _remove_shards(directory, self._old_shards)
        finally:
            release()
        _warn_of_lost_values(reports)


def _take_items(plan: SavePlan, planner: SavePlanner) -> tuple[RankData, _Report]:
    """This rank's items of a save, taken from the planner without pickle."""
    # Another planner may transform or leave out what its state dict holds.
    everything = planner.state_dict if type(planner) is DefaultSavePlanner else {}
    first_names, report = _first_names(everything), _Report(None, {}, [], {})
    names, sources, plain = [], [], {}
    for item in plan.items:
        name = item.index.fqn
        if item.type is WriteItemType.BYTE_IO or item.tensor_data is None:
            plain[name] = _plain_value(item, planner)
        elif 0 not in item.tensor_data.chunk.sizes:
            offsets = tuple(item.tensor_data.chunk.offsets)
            if first_names.get(name, name) != name:
                report.ties.append((first_names[name], name, offsets))
                continue
            dense = _dense(name, planner.resolve_data(item))
            names.append(ShardName(name, offsets, name))
            sources.append(dense.source)
            report.options.setdefault(name, dense.options)
    data = RankData(names, sources, encode_tree(plain, None, frameworks.adapt), "plain")
    for name, value in everything.items():
        if not isinstance(value, torch.Tensor) and not hasattr(value, "__create_write_items__"):
            nodes = encode_tree({name: value}, None, frameworks.adapt).packed_nodes()
            report.digests[name] = xxh3_128_digest(nodes)
    return data, report


def _dense(name: str, tensor: Any) -> Dense:
    try:
        if type(dense := frameworks.adapt(tensor.detach())) is not Dense:
            raise UnsupportedValue("DCP handles dense tensors only")
    except UnsupportedValue as error:
        raise cannot_save([name], error) from None
    return dense


def _first_names(state: dict[str, Any]) -> dict[str, str]:
    """For each tensor, the lowest name that it has. DCP itself would store every name's copy."""
    firsts: dict[Any, str] = {}
    found = {}
    for name in sorted(state):
        local = frameworks.local_shard(state[name])
        if is_plain(local) and local.layout is torch.strided and local.numel():
            key = identity(local), getattr(state[name], "_spec", None)
            found[name] = firsts.setdefault(key, name)
    return found


def _plain_value(item: WriteItem, planner: SavePlanner) -> Any:
    default = DefaultSavePlanner
    if isinstance(planner, default) and all(
        getattr(type(planner), method) is getattr(default, method)
        for method in ("resolve_data", "transform_object")
    ):
        return planner.lookup_object(item.index)
    data = planner.resolve_data(item)
    assert isinstance(data, io.BytesIO)
    try:
        return torch.load(io.BytesIO(data.getvalue()), weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, IndexError, KeyError) as error:
        raise UnsupportedValue(
            f"Cannot save {item.index.fqn}: {type(planner).__name__} turned it into bytes that "
            "torch.load cannot read with weights_only=True. Give plain values and tensors."
        ) from error


@gc_pause.paused
def _assemble(metadata: Metadata, reports: list[_Report]) -> EncodedTree:
    found = collect_shards(report.shards for report in reports)
    shards = {name: dict(written) for name, written in found.shards.items()}
    options = {name: its for report in reversed(reports) for name, its in report.options.items()}
    plain = {name: value for own in found.own for name, value in own.items()}
    for first, name, offsets in sorted(tie for report in reports for tie in report.ties):
        shards.setdefault(name, {})[offsets] = shards[first][offsets]
        options.setdefault(name, options[first])

    def value_of(name: str, about: Any) -> Any:
        if not isinstance(about, TensorStorageMetadata):
            return plain[name]
        kind, cells = scalar_type(about.properties.dtype), sorted(shards.get(name, {}).items())
        return joined(tuple(about.size), kind, options.get(name, PLAIN), cells)

    paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
    about = metadata.state_dict_metadata
    # In the user's order, which DCP has lost in sharing the items out.
    names = dict.fromkeys([*(name for name in paths if name in about), *about])
    values = {name: value_of(name, about[name]) for name in names}
    if all(".".join(map(str, paths.get(name, ()))) == name for name in names):
        return encode_tree(_nest(values, paths), None, frameworks.adapt)
    return encode_tree(values, {AS_GIVEN: True}, frameworks.adapt)


def _nest(values: Mapping[str, Any], paths: Mapping[str, KeyPath]) -> dict[str, Any]:
    """In DCP's paths, a str is a key in a dict and an int is a position in a list."""
    root: dict[str, Any] = {}
    for name, value in values.items():
        path, container = paths[name], root
        for key, following in zip(path, (*path[1:], None), strict=True):
            item = value if following is None else [] if type(following) is int else {}
            container = _set_default(container, key, item)
    return root


def _set_default(container: Any, key: Any, item: Any) -> Any:
    if type(key) is not int:
        return container.setdefault(key, item)
    # DCP drops empty dicts, and they are what makes gaps in a list.
    container.extend({} for _ in range(key + 1 - len(container)))
    if type(container[key]) is dict and not container[key]:
        container[key] = item
    return container[key]


def _remove_shards(directory: Directory, unused: list[str]) -> None:
    store = directory.store
    try:
        store.sync(directory.root)
        store.clean(directory.path(_SHARDS))
        for name in filter(_SHARD_FILE.fullmatch, sorted(unused)):
            store.remove(directory.path(f"{_SHARDS}/{name}"))
    except OSError as error:
        warn(f"Old shards in {directory.root} were not removed: {error}")


def _warn_of_lost_values(reports: list[_Report]) -> None:
    first: dict[str, bytes] = {}
    differing = {
        name
        for report in reports
        for name, digest in report.digests.items()
        if first.setdefault(name, digest) != digest
    }
    if differing:
        warn(
            f"The ranks differ in {some(sorted(differing), 5)}, and DCP saves one rank's "
            "value under each name. Put the rank in the keys of each rank's own state."
        )
