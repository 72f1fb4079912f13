"""The folders of torch.distributed.checkpoint (DCP), which are read and never written.

Each `.distcp` file is a row of items, and each item is a whole torch.save file. It holds one shard
of a tensor, or one other value. `.metadata` says where they lie. A folder can have hundreds of
thousands of items, so each is a few numbers in arrays, and has an object only while it is in use.
That is about 200 bytes for a shard, whatever its size, and 600 more while a load plans to read it.
A shard that was not row-major when it was saved is in memory whole, and needs torch.
"""

import os
import threading
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..errors import CorruptFile, LimitExceeded, UnsupportedValue
from ..format import boxes, header, limits
from ..format.manifest import FormatViolation, check_inflation, is_size, require
from ..format.tensors import PLAIN, LazyTensor
from ..format.tree import Unreadable, total_bytes
from ..pipeline.assembled import AssembledTensor
from ..runtime import gc_pause
from ..runtime.threads import OrderedPool, map_on_threads
from ..storage import Reader
from . import dcp_metadata, torch_file
from .dcp_metadata import Places, Tensor, describe
from .document import Converter, Document, Input, Target
from .streams import Section, crc_of, open_archive, read_in_windows
from .torch_pickle import SPARE_VALUES

# A folder can have a file for each item, which is more than a process may hold open.
_MAX_OPEN = 64
# How many parsed shards and how many frames are kept. Each takes a few kilobytes.
_MAX_KEPT = 1024
_MAX_FRAME_BYTES = 4096


class _Value(NamedTuple):
    """A tensor or another value, whose items have the numbers from `first` on."""

    name: str
    tensor: Tensor | None
    first: int


class _Folder:
    """The items, and the data files, of which the last few that were used are open."""

    def __init__(self, source: Input, places: Places) -> None:
        self.source, self._places, self._files = source, places, list(places.files)
        self._values: list[_Value] = []
        self._rows = array("q")
        """For each item, its file's number, its offset and its length."""
        self.starts = array("H")
        """For each shard that needs no further check, where its elements begin in it, or 0."""
        self.frames: dict[object, _Frame] = {}
        self.locks = [threading.Lock() for _ in range(64)]
        self.document = lru_cache(_MAX_KEPT)(self.parse)
        self._open = lru_cache(_MAX_OPEN)(source.open)  # One that it drops closes itself.
        self._is_open = True
        source.closing.callback(self._close)

    def add(self, name: str, tensor: Tensor | None) -> _Value:
        self._values.append(value := _Value(name, tensor, len(self.starts)))
        shards, axes = ([()], 0) if tensor is None else (tensor.shards, len(tensor.dims))
        self._rows.extend(self._places.take(name, shards, axes))
        self.starts.extend([0] * (len(self._rows) // 3 - value.first))
        return value

    def place(self, item: int) -> tuple[str, int, int]:
        number, offset, length = self._rows[3 * item : 3 * item + 3]
        return self._files[number][0], offset, length

    def _declared(self, item: int) -> tuple[str, boxes.Box, "_Shard | None"]:
        """The name of an item's value, and what the metadata says if it is a shard."""
        found = bisect_right(self._values, item, key=lambda value: value.first) - 1
        name, tensor, first = self._values[found]
        if tensor is None:
            return name, (), None
        return name, (box := tensor.shards[item - first]), _Shard(self, item, box, tensor)

    def label(self, item: int) -> str:
        return describe(*self._declared(item)[:2])

    def file(self, name: str) -> Reader:
        if not self._is_open:
            raise ValueError(
                f"{self.source.reader.name} has been closed. Read inside its with block."
            )
        try:
            return self._open(name)
        except FormatViolation as violation:
            raise CorruptFile(f"{self.source.reader.name} cannot be read: {violation}.") from None

    def section(self, item: int) -> Section:
        file, offset, length = self.place(item)
        name = f"{self.file(file).name} (at {self.label(item)})"
        return Section(partial(self.file, file), offset, length, name)

    def check_layout(self) -> None:
        """Each item must have room of its own in a file, which bounds every declared size."""
        files, offsets, _ = np.array(self._rows).reshape(-1, 3).T
        order = np.lexsort((offsets, files))
        by_file = np.split(order, np.flatnonzero(np.diff(files[order])) + 1) if order.size else []
        requests = self.source.reader.requests
        self.source.opened.extend(map_on_threads(self._check_file, by_file, requests))

    def _check_file(self, items: Any) -> Reader:
        (name, transform), end = self._files[self._rows[3 * items[0]]], 0
        file = self.file(name)
        if transform is not None:
            raise UnsupportedValue(
                f"{file.name} went through the stream transform {transform!r:.80}, which "
                "is not read. Make a .pt file with torch's dcp_to_torch_save, and read that."
            )
        for item in map(int, items):
            (_, offset, length), shard = self.place(item), self._declared(item)[2]
            if offset + length > file.size:
                raise CorruptFile(
                    f"{file.name} is cut short: it has {file.size:,} bytes, and {self.label(item)} "
                    f"ends at {offset + length:,}. Copy or download it again."
                )
            if length <= (least := shard.nbytes if shard else 0):
                head = file.read(offset, min(16, file.size - offset))
                if header.other_format(head) == "safetensors":
                    raise UnsupportedValue(
                        f"{file.name} has DCP's safetensors serialization, which is not read. "
                        "Save it again with SerializationFormat.TORCH_SAVE, the default."
                    )
                raise FormatViolation(
                    f"{self.label(item)} needs more than {least:,} bytes, and has {length:,}"
                )
            if offset < end:
                raise FormatViolation(f"{self.label(item)} shares its bytes with another item")
            end = offset + length
        return Section(partial(self.file, name), 0, file.size, file.name)

    def parse(self, item: int) -> Document:
        reader, shard = self.section(item), self._declared(item)[2]
        name, spare = reader.name, SPARE_VALUES // len(self.starts)
        try:
            document = torch_file.read(replace(self.source, reader=reader), spare)
        except FormatViolation as violation:
            raise CorruptFile(f"{name} is damaged: {violation}.") from None
        if shard is not None and type(document.tree) is Unreadable:
            raise UnsupportedValue(f"{name} cannot be read: {document.tree.reason}.")
        if shard is not None and getattr(document.tree, "descriptor", None) != shard.descriptor:
            raise CorruptFile(
                f"{name} is not the {shard.data_type.name}{list(shard.dims)} that the metadata "
                "declares. The folder may have files from different saves."
            )
        return document

    def check(self) -> None:
        def check_item(item: int, scratch: object) -> None:
            shard = self._declared(item)[2]
            if shard is not None and shard.find_elements(True, None) is not None:
                return
            if (check := self.document(item).check) is not None:
                check()

        OrderedPool(len(self.starts), self.source.reader.threads).run(check_item)

    def _close(self) -> None:
        self._is_open = False
        self._open.cache_clear()
        self.document.cache_clear()


class _Frame(NamedTuple):
    """What a parsed shard has around its elements. Another that has the same needs no parsing."""

    head: bytes
    """All before the elements, which includes the pickle."""
    directory: bytes
    """The zip's own."""
    crcs: tuple[int, ...]
    """Where that has the CRC of the elements, and that of each later entry."""

    @classmethod
    def of(cls, reader: Reader, tensor: Any) -> "_Frame | None":
        """None unless the tensor's bytes lie in the item just as they do in memory."""
        storage, _, dims, strides, _, flags = tensor.identity
        if (
            not torch_file.layout_of(dims, strides).is_row_major
            or any((*flags, storage.deflated_in, storage.is_big_endian, storage.entry is None))
            or storage.size != tensor.nbytes
            or reader.size - tensor.nbytes > _MAX_FRAME_BYTES
        ):
            return None
        archive, start = open_archive(reader), storage.position()
        crcs, at = [], 0
        for entry in archive.infolist():
            if entry.header_offset >= storage.entry.header_offset:
                if entry.filename.partition("/")[2] in ("data.pkl", "byteorder"):
                    return None
                crcs.append((entry.filename != storage.entry.filename, at + 16))
            at += 46 + len(entry.orig_filename.encode()) + len(entry.extra) + len(entry.comment)
        if archive.start_dir < start + tensor.nbytes:
            return None
        directory = reader.read(archive.start_dir, reader.size - archive.start_dir)
        return cls(reader.read(0, start), directory, tuple(at for _, at in sorted(crcs)))

    def crc(self, file: Reader, offset: int, length: int) -> int | None:
        """The one that an item lists for its elements, or None if it has another frame."""
        size = len(self.directory)
        found = bytearray(file.read(offset + length - size, size))
        crc = int.from_bytes(found[self.crcs[0] : self.crcs[0] + 4], "little")
        for at in self.crcs:
            found[at : at + 4] = self.directory[at : at + 4]
        is_same = found == self.directory and file.read(offset, len(self.head)) == self.head
        return crc if is_same else None


class _Shard(LazyTensor):
    __slots__ = ("_folder", "_item")

    def __init__(self, folder: _Folder, item: int, box: boxes.Box, tensor: Tensor) -> None:
        self.dims, self.data_type, self.options = boxes.shape(box), tensor.data_type, PLAIN
        self.nbytes = prod(self.dims) * self.data_type.itemsize
        self._folder, self._item, self.identity = folder, item, None

    def read(self, start: int, out: memoryview) -> None:
        folder, whole = self._folder, out if len(out) == self.nbytes else None
        if (is_read := self.find_elements(folder.source.verify, whole)) is None:
            folder.document(self._item).tree.read(start, out)
        elif not is_read:
            name, offset, _ = folder.place(self._item)
            read_in_windows(folder.file(name), offset + folder.starts[self._item] + start, out)

    def find_elements(self, verify: bool, whole: memoryview | None) -> bool | None:
        """Says whether the CRC's check has left them in `whole`. None if they need converting."""
        folder, item = self._folder, self._item
        name, offset, length = folder.place(item)
        with folder.locks[item % len(folder.locks)]:
            if folder.starts[item] and (folder.source.verify or not verify):
                return False
            file, kind = folder.file(name), (self.dims, self.data_type, length)
            frame = folder.frames.get(kind)
            if frame is None or (crc := frame.crc(file, offset, length)) is None:
                frame = _Frame.of(folder.section(item), folder.document(item).tree)
                if frame is None or (crc := frame.crc(file, offset, length)) is None:
                    return None
                if len(folder.frames) >= _MAX_KEPT:
                    folder.frames.clear()
                folder.frames[kind] = frame
            # torch can be told to write no checksums.
            checks = verify and crc != 0
            if checks and crc_of(file, offset + len(frame.head), self.nbytes, whole) != crc:
                name = folder.section(item).name
                raise CorruptFile(f"{name} is damaged: its elements have a bad CRC.")
            folder.starts[item] = len(frame.head)
            return checks and whole is not None


class _Shards(Sequence[tuple[boxes.Box, LazyTensor]]):
    """A tensor's shards, each made when it is asked for."""

    def __init__(self, folder: _Folder, name: str, tensor: Tensor) -> None:
        self._folder, self._tensor, self._first = folder, tensor, folder.add(name, tensor).first

    def __len__(self) -> int:
        return self._tensor.shards.count

    def __getitem__(self, number: Any) -> Any:
        number = range(len(self))[number]
        box = self._tensor.shards[number]
        return box, _Shard(self._folder, self._first + number, box, self._tensor)


@gc_pause.paused
def read(source: Input) -> Document:
    reader, metadata = source.reader, dcp_metadata.read(source.reader)
    folder = _Folder(source, metadata.places)
    # Without collectives, each rank writes metadata that knows only its own shards.
    is_of_one_rank = os.path.basename(reader.name).startswith("__")
    values: dict[str, Any] = {}
    others: dict[str, int] = {}
    # The planner's order is the state's, and the other one follows the ranks.
    for name in filter(metadata.values.__contains__, metadata.paths | metadata.values):
        values[name] = found = metadata.values[name]
        if found is None:
            others[name] = folder.add(name, None).first
        elif not isinstance(found, Tensor):
            continue
        elif problem := dcp_metadata.problem_with_shards(found):
            require(is_of_one_rank, f"the shards of {name!r:.200} {problem}")
            values[name] = Unreadable(
                f"its shards {problem}, as this is one rank's metadata (use_collectives=False)"
            )
        else:
            shards = _Shards(folder, name, found)
            values[name] = AssembledTensor(found.dims, found.data_type, shards)
    folder.check_layout()
    trees = map_on_threads(
        lambda item: folder.parse(item).tree, [*others.values()], reader.requests
    )
    values.update(zip(others, trees, strict=True))
    tree = _nested(values, metadata.paths, reader.name)
    check_inflation(total_bytes(tree), (file.size for file in source.opened), reader.name)
    return Document("dcp", tree, check=folder.check)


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
