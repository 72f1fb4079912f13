"""torch.save's files: a pickle, and the storages that its tensors are views of.

Since torch 1.6 those are the entries of a zip archive. Before, the storages followed the pickle.
"""

import io
import struct
import threading
import zipfile
from collections.abc import Hashable, Iterable, Iterator
from functools import cache, lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..errors import CorruptFile, UnsupportedValue, some
from ..format import limits
from ..format.descriptors import ScalarType
from ..format.encoding import warn_of_attributes
from ..format.manifest import FormatViolation, decode_dims, is_size, require
from ..format.tensors import LazyTensor, TensorOptions, blocks, dimension_order
from ..format.tree import Object, Unreadable, map_leaves, show, tensors, total_bytes, walk
from ..restore import load_tree
from ..storage import OutputStream
from ..vocabulary import ByteSegmentEncoding
from . import pickles
from .document import ConversionWarning, Converter, Document, Input, Target, is_tensor, notify
from .streams import (
    OutputFile,
    Spool,
    archive_errors,
    as_file,
    crc_of,
    open_archive,
    read_in_windows,
)
from .torch_pickle import SPARE_VALUES, Interpreter

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "Untyped": ("uint8", 1),
    "Byte": ("uint8", 1),
    "Char": ("int8", 1),
    "Short": ("int16", 2),
    "Int": ("int32", 4),
    "Long": ("int64", 8),
    "Bool": ("bool", 1),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Float": ("float32", 4),
    "Double": ("float64", 8),
    "ComplexFloat": ("complex64", 8),
    "ComplexDouble": ("complex128", 16),
    "QInt8": ("qint8", 1),
    "QUInt8": ("quint8", 1),
    "QInt32": ("qint32", 4),
    "QUInt4x2": ("quint4x2", 1),
    "QUInt2x4": ("quint2x4", 1),
}


class Layout(NamedTuple):
    """How a view's elements lie in its storage."""

    reach: int
    """The elements from its first to its last."""
    is_row_major: bool
    options: TensorOptions


@lru_cache(1024)  # A model has few shapes.
def layout_of(dims: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
    axes = [(size, step) for size, step in zip(dims, strides, strict=True) if size != 1]
    reach = sum((size - 1) * step for size, step in axes) + 1 if prod(dims) else 0
    is_row_major = all(
        step == prod(size for size, _ in axes[axis:]) for axis, (_, step) in enumerate(axes, 1)
    )
    return Layout(reach, is_row_major, TensorOptions(order=dimension_order(dims, strides)))


class _Storage:
    """One storage: a zip entry, or the bytes at `start` in an old file."""

    def __init__(self, source: Input, dtype: str, itemsize: int, count: int) -> None:
        self.dtype, self.itemsize, self.size = dtype, itemsize, count * itemsize
        self.start: int | None = None
        self.entry: zipfile.ZipInfo | None = None
        self.deflated_in: zipfile.ZipFile | None = None
        """An archive holds a buffer, so it is kept only where the entry cannot be read without."""
        self.is_big_endian = False
        self.spans: dict[Hashable, tuple[int, int]] = {}
        """By a view's identity, its first byte and its end."""
        self._source, self._checked, self._lock = source, False, threading.Lock()

    def view(
        self, data_type: ScalarType, offset: int, dims: Any, strides: Any, bits: dict[str, bool]
    ) -> LazyTensor:
        itemsize, strides = data_type.itemsize, tuple(strides)
        dims = decode_dims(list(dims), itemsize)
        is_valid = len(strides) == len(dims) and all(map(is_size, (offset, *strides)))
        require(is_valid, "a tensor's offset or strides are malformed")
        reach, is_row_major, options = layout_of(dims, strides)
        first, length = offset * itemsize, reach * itemsize
        require(not length or first + length <= self.size, "a tensor reaches past its storage")
        flags = bool(bits.get("conj")), bool(bits.get("neg"))

        def row_major() -> Iterator[bytes]:
            import torch

            from ..frameworks.torch import DTYPES, as_live

            limits.check("loaded_bytes", length, f"A storage in {self._source.reader.name}")
            data = torch.frombuffer(self._bytes(first, length, data_type), dtype=DTYPES[data_type])
            tensor = data.as_strided(dims, strides)
            tensor = tensor.conj() if flags[0] else tensor
            yield from map(bytes, blocks(as_live(tensor._neg_view() if flags[1] else tensor)))

        if is_row_major and not (self.deflated_in or any(flags) or self.is_big_endian):
            fill = lambda start, out: self._read(first + start, out)  # noqa: E731
        else:
            fill = Spool(row_major, prod(dims) * itemsize).read
        identity = (self, first, dims, strides, data_type, flags) if length else None
        if length:
            self.spans[identity] = first, first + length
        return LazyTensor(dims, data_type, fill, options, identity)

    def check(self, whole: memoryview | None = None) -> bool:
        """torch writes checksums, unless it is told not to, and never looks at them.

        If this has to read the storage, it returns True and leaves the bytes in `whole`.
        """
        with self._lock:
            entry = self.entry
            # zipfile checks a deflated one.
            if self._checked or entry is None or not entry.CRC or self.deflated_in:
                return False
            reader = self._source.reader
            if crc_of(reader, self.position(), self.size, whole) != entry.CRC:
                raise CorruptFile(f"{reader.name} is damaged: {entry.filename!r} has a bad CRC.")
            self._checked = True
            return True

    def position(self) -> int:
        """Where its bytes begin in the file."""
        if self.start is None:
            assert self.entry is not None
            reader, at = self._source.reader, self.entry.header_offset
            head = reader.read(at, min(30, reader.size - at))
            start = at + 30 + sum(struct.unpack("<2H", head[26:].ljust(4)))
            if not head.startswith(b"PK\3\4") or start + self.size > reader.size:
                raise CorruptFile(f"{reader.name} is damaged: an entry is not where it is listed.")
            self.start = start
        return self.start

    def _read(self, start: int, out: memoryview) -> None:
        whole = out if len(out) == self.size else None
        if not (self._source.verify and self.check(whole) and whole):
            read_in_windows(self._source.reader, self.position() + start, out)

    def _bytes(self, start: int, length: int, data_type: ScalarType) -> bytearray:
        if self.entry is None or self.deflated_in is None:
            self._read(start, memoryview(data := bytearray(length)))
        else:
            with archive_errors(self._source.reader.name):
                data = bytearray(self.deflated_in.read(self.entry)[start : start + length])
            if len(data) != length:
                raise CorruptFile(f"{self._source.reader.name} is damaged: a storage ends early.")
        if self.is_big_endian:
            width = data_type.itemsize // (2 if "complex" in data_type.name else 1)
            np.frombuffer(data, f"u{width}").byteswap(inplace=True)
        return data


def read(source: Input, spare: int = SPARE_VALUES) -> Document:
    reader = source.reader
    storages: dict[str, _Storage] = {}
    devices: set[str] = set()

    @cache
    def storage(persistent: pickles.Persistent) -> _Storage | Unreadable:
        key = persistent.key
        if type(key) is not tuple or len(key) < 5 or key[0] != "storage" or any(key[5:]):
            return Unreadable("it is a class with its source, or a view of a storage")
        kind = getattr(key[1], "name", "").rpartition(".")[2].removesuffix("Storage")
        is_valid = kind in _STORAGE_TYPES and type(key[2]) is str and is_size(key[4])
        require(is_valid, "a storage's key is malformed")
        if type(key[3]) is str and key[3] != "cpu":
            devices.add(show([key[3]]))
        found = _Storage(source, *_STORAGE_TYPES[kind], key[4])
        first = storages.setdefault(key[2], found)
        require(first.size == found.size, "a storage has two sizes")
        return first if first.dtype == found.dtype or first.size else found

    read_layout = _read_archive if reader.read(0, 2) == b"PK" else _read_legacy
    record = read_layout(source, storage, storages)
    interpreter = Interpreter(storage, reader.size, reader.name, spare)
    tree = interpreter.tree(record)
    # A tensor with strides of 0 can claim any size.
    beyond = total_bytes(tree) - 1024 * reader.size
    limits.check("inflated_bytes", beyond, f"The bytes that {reader.name} expands to")
    if interpreter.attributes:
        warn_of_attributes(list(dict.fromkeys(interpreter.attributes)), ConversionWarning)

    def check() -> None:
        for found in storages.values():
            found.check()

    checks = check if read_layout is _read_archive else None
    losses = [*interpreter.losses, *_shared_views(tree, storages.values())]
    if devices:
        losses.append(f"the device is not kept for the tensors on {some(sorted(devices))}")
    return Document("torch", tree, check=checks, losses=losses)


def _shared_views(tree: Any, storages: Iterable[_Storage]) -> list[str]:
    """A note on the tensors that overlap without being one and the same."""
    shared: set[Hashable] = set()
    for storage in (one for one in storages if len(one.spans) > 1):
        reach, farthest = 0, None
        for identity, (first, end) in sorted(storage.spans.items(), key=lambda item: item[1]):
            shared.update((identity, farthest) if first < reach else ())
            reach, farthest = (end, identity) if end > reach else (reach, farthest)
    names = [show(path) for path, one in tensors(tree) if one.identity in shared] if shared else []
    return [f"views that share memory become separate tensors: {some(names)}"] if names else []


def _read_archive(source: Input, storage: Any, storages: dict[str, _Storage]) -> Any:
    name, archive = source.reader.name, source.archive or open_archive(source.reader)
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "constants.pkl" in entries:
        raise UnsupportedValue(
            f"{name} is a TorchScript program. If you trust it, save "
            "torch.jit.load(path).state_dict() with tsf.save."
        )

    def content(entry: Any) -> bytes:
        limits.check("manifest_bytes", entry.file_size, f"The pickle in {name}")
        with archive_errors(name), archive.open(entry) as file:
            file._expected_crc = entry.CRC or None  # type: ignore[attr-defined]
            return file.read()

    require("data.pkl" in entries, "it has no pickle")
    found = pickles.parse(io.BytesIO(content(entries["data.pkl"])), name)
    for persistent in found.persistent:
        storage(persistent)
    is_big_endian = "byteorder" in entries and content(entries["byteorder"]) == b"big"
    for key, one in storages.items():
        entry = entries.get(f"data/{key}")
        if entry is None or entry.file_size != one.size:
            raise FormatViolation(f"the storage {key!r:.80} is missing, or has the wrong size")
        one.entry, one.is_big_endian = entry, is_big_endian
        one.deflated_in = None if entry.compress_type == zipfile.ZIP_STORED else archive
    return found.value


def _read_legacy(source: Input, storage: Any, storages: dict[str, _Storage]) -> Any:
    reader = source.reader
    file = as_file(reader)
    if pickles.parse(file, reader.name).value != _LEGACY_MAGIC:
        raise CorruptFile(f"{reader.name} is a pickle, but not from torch.save.")
    _, _, found, keys = (pickles.parse(file, reader.name) for _ in range(4))
    for persistent in found.persistent:
        storage(persistent)
    order, at = getattr(keys.value, "items", []), file.tell()
    is_valid = all(type(key) is str for key in order) and sorted(order) == sorted(storages)
    require(is_valid, "its list of storages does not match its tensors")
    for key in order:
        storages[key].start = at + 8
        at += 8 + storages[key].size
    require(at <= reader.size, "it is cut short: copy or download it again")
    return found.value


def write(document: Document, target: Target) -> None:
    """torch.save takes live tensors, so this is the one target that needs them all in memory."""
    import torch

    tree = document.tree
    limits.check("loaded_bytes", total_bytes(tree), "The bytes to give to torch.save")
    if foreign := [show(path) for path, leaf in walk(tree) if _is_foreign(leaf)]:
        notify(
            "so that the file loads with weights_only=True, numpy's values become torch's or "
            f"Python's, and vocabularies their records: {some(foreign)}"
        )

    def save(output: OutputStream) -> None:
        file = OutputFile(output)
        live = load_tree(map_leaves(tree, _as_torch_value), document.path, framework="torch")
        try:
            torch.save(live, file)  # type: ignore[arg-type]
        finally:
            if file.error is not None:
                raise file.error

    target.write(save)


def _is_foreign(leaf: object) -> bool:
    if is_tensor(leaf):
        return leaf.options.kind == "numpy"
    return isinstance(leaf, np.generic | ByteSegmentEncoding)


def _as_torch_value(leaf: Any) -> Any:
    if isinstance(leaf, ByteSegmentEncoding):
        return leaf.to_record()
    return leaf.item() if isinstance(leaf, np.generic) else leaf


def _keeps(stored: Object) -> bool:
    return stored.name in ("torch.constant", "torch.quantized")


TORCH = Converter(read, write, keeps=_keeps)
