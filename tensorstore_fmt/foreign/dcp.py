"""The folders of torch.distributed.checkpoint (DCP), which are read and never written.

Each `.distcp` file is a row of items, and each item is a whole torch.save file. It holds one shard
of a tensor, or one other value. `.metadata` says where they lie.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from math import prod
from typing import Any

from ..errors import CorruptFile, LimitExceeded, UnsupportedValue
from ..format import boxes, header, limits
from ..format.descriptors import TensorDescriptor
from ..format.manifest import FormatViolation, check_inflation, is_size, require
from ..format.tensors import LazyTensor
from ..format.tree import Unreadable, total_bytes
from ..pipeline.assembled import AssembledTensor
from ..runtime import gc_pause
from ..runtime.threads import map_on_threads
from ..storage import Reader
from . import dcp_metadata, torch_file
from .dcp_metadata import Metadata, Place, Tensor, describe
from .document import Converter, Document, Input, Target
from .streams import Section
from .torch_pickle import SPARE_VALUES

# A folder can have a file for each item, which is more than a process may hold open.
_MAX_OPEN = 64


class _Folder:
    """The data files, of which the last few that were used are open."""

    def __init__(self, source: Input) -> None:
        self.source = source
        self.items: list[_Item] = []
        self._open = lru_cache(_MAX_OPEN)(source.open)  # One that it drops closes itself.
        self._is_open = True
        source.closing.callback(self._close)

    def add(self, place: Place, label: str, shard: TensorDescriptor | None = None) -> "_Item":
        self.items.append(item := _Item(self, place, label, shard))
        return item

    def file(self, name: str) -> Reader:
        if not self._is_open:
            raise ValueError(
                f"{self.source.reader.name} has been closed. Read inside its with block."
            )
        try:
            return self._open(name)
        except FormatViolation as violation:
            raise CorruptFile(f"{self.source.reader.name} cannot be read: {violation}.") from None

    def check_layout(self) -> None:
        """Each item must have room of its own in a file, which bounds every declared size."""
        by_file = defaultdict(list)
        for item in sorted(self.items, key=lambda item: item.place.offset):
            by_file[item.place.file].append(item)
        requests = self.source.reader.requests
        self.source.opened.extend(map_on_threads(self._check_file, [*by_file.values()], requests))

    def _check_file(self, items: Sequence["_Item"]) -> Reader:
        name, end = items[0].place.file, 0
        file = self.file(name)
        for item in items:
            _, offset, length, transforms = item.place
            if transforms:
                raise UnsupportedValue(
                    f"{file.name} went through the stream transform {transforms[0]!r:.80}, which "
                    "is not read. Make a .pt file with torch's dcp_to_torch_save, and read that."
                )
            if offset + length > file.size:
                raise CorruptFile(
                    f"{file.name} is cut short: it has {file.size:,} bytes, and {item.label} ends "
                    f"at {offset + length:,}. Copy or download it again."
                )
            if length <= (least := item.shard.byte_length if item.shard else 0):
                head = file.read(offset, min(16, file.size - offset))
                if header.other_format(head) == "safetensors":
                    raise UnsupportedValue(
                        f"{file.name} has DCP's safetensors serialization, which is not read. "
                        "Save it again with SerializationFormat.TORCH_SAVE, the default."
                    )
                raise FormatViolation(
                    f"{item.label} needs more than {least:,} bytes, and has {length:,}"
                )
            require(offset >= end, f"{item.label} shares its bytes with another item")
            end = offset + length
        return Section(partial(self.file, name), 0, file.size, file.name)

    def _close(self) -> None:
        self._is_open, self.items = False, []
        self._open.cache_clear()


class _Item:
    """One torch.save file inside a data file. It is parsed when it is first needed."""

    def __init__(
        self, folder: _Folder, place: Place, label: str, shard: TensorDescriptor | None
    ) -> None:
        """`shard` is what the metadata declares, unless the item is of another value."""
        self.place, self.label, self.shard = place, label, shard
        self._folder, self._lock = folder, threading.Lock()
        self._document: Document | None = None

    def document(self) -> Document:
        with self._lock:
            self._document = self._document or self._parse()
            return self._document

    def read(self, start: int, out: memoryview) -> None:
        self.document().tree.read(start, out)

    def check(self) -> None:
        if (check := self.document().check) is not None:
            check()

    def _parse(self) -> Document:
        folder, (file, offset, length, _), shard = self._folder, self.place, self.shard
        name = f"{folder.file(file).name} (at {self.label})"
        reader = Section(partial(folder.file, file), offset, length, name)
        spare = SPARE_VALUES // len(folder.items)
        try:
            document = torch_file.read(replace(folder.source, reader=reader), spare)
        except FormatViolation as violation:
            raise CorruptFile(f"{name} is damaged: {violation}.") from None
        if shard is not None and type(document.tree) is Unreadable:
            raise UnsupportedValue(f"{name} cannot be read: {document.tree.reason}.")
        if shard is not None and getattr(document.tree, "descriptor", None) != shard:
            raise CorruptFile(
                f"{name} is not the {shard.data_type.name}{list(shard.dims)} that the metadata "
                "declares. The folder may have files from different saves."
            )
        return document


@gc_pause.paused
def read(source: Input) -> Document:
    reader, folder = source.reader, _Folder(source)
    metadata = dcp_metadata.read(reader)
    # Without collectives, each rank writes metadata that knows only its own shards.
    is_of_one_rank = os.path.basename(reader.name).startswith("__")
    values: dict[str, Any] = {}
    others: dict[str, _Item] = {}
    # The planner's order is the state's, and the other one follows the ranks.
    for name in filter(metadata.values.__contains__, metadata.paths | metadata.values):
        values[name] = found = metadata.values[name]
        if found is None:
            others[name] = folder.add(metadata.place(name, None), describe(name, None))
        elif not isinstance(found, Tensor):
            continue
        elif problem := dcp_metadata.problem_with_shards(found):
            require(is_of_one_rank, f"the shards of {name!r:.200} {problem}")
            values[name] = Unreadable(
                f"its shards {problem}, as this is one rank's metadata (use_collectives=False)"
            )
        else:
            values[name] = _assemble(folder, metadata, name, found)
    folder.check_layout()
    documents = map_on_threads(_Item.document, [*others.values()], reader.requests)
    values.update(zip(others, (document.tree for document in documents), strict=True))
    tree = _nested(values, metadata.paths, reader.name)
    check_inflation(total_bytes(tree), (file.size for file in source.opened), reader.name)

    def check() -> None:
        map_on_threads(_Item.check, folder.items, reader.threads)

    return Document("dcp", tree, check=check)


def _assemble(folder: _Folder, metadata: Metadata, name: str, tensor: Tensor) -> LazyTensor:
    data_type, shards = tensor.data_type, []
    for box in tensor.shards:
        dims = boxes.shape(box)
        declared = TensorDescriptor(dims, data_type, 0, prod(dims) * data_type.itemsize)
        item = folder.add(metadata.place(name, box), describe(name, box), declared)
        shards.append((box, LazyTensor(dims, data_type, item.read)))
    return AssembledTensor(tensor.dims, data_type, shards)


class _Branch(dict[Any, Any]):
    """A container that the planner took apart, unlike a dict that is a stored value."""


def _nested(values: dict[str, Any], paths: dict[str, Any], source: str) -> Any:
    """Undo the planner's flattening. It makes all keys text, so a number is a list's position."""
    root, allowed, gaps = _Branch(), limits.current(), 0
    for name, value in values.items():
        path, branch = paths.get(name, (name,)), root
        is_valid = type(path) is tuple and all(type(key) is str or is_size(key) for key in path)
        require(is_valid and path, f"the keys of {name!r:.200} are malformed")
        allowed.check("depth", len(path), f"The depth of the tree in {source}")
        for depth, key in enumerate(path, 1):
            wanted = value if depth == len(path) else _Branch()
            fits = type(branch) is _Branch and type(key) is type(next(iter(branch), key))
            if not fits or (depth == len(path) and key in branch):
                raise FormatViolation(f"the keys of {name!r:.200} clash with another value's")
            branch = branch.setdefault(key, wanted)

    def finish(node: Any) -> Any:
        nonlocal gaps
        if type(node) is not _Branch:
            return node
        if type(next(iter(node), "")) is str:
            return {key: finish(child) for key, child in node.items()}
        # An empty dict in a list leaves no trace, and comes back as None, as it does in torch.
        if (gaps := gaps + max(node) + 1 - len(node)) > SPARE_VALUES:
            raise LimitExceeded(f"The lists in {source} are far longer than what they hold.")
        return [finish(node.get(position)) for position in range(max(node) + 1)]

    return finish(root)


def _refuse(document: Document, target: Target) -> None:
    raise UnsupportedValue(
        "The format dcp is only read. Convert to a .pt file, and give that to torch's "
        "torch_save_to_dcp."
    )


DCP = Converter(read, _refuse)
