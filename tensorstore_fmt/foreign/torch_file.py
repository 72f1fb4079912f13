"""torch.save's files, read only with `weights_only=True`, so that none can run code."""

import os
import pickle
import re
import warnings
import zipfile
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ..errors import CorruptFile, Error, LimitExceeded, UnsupportedValue, some
from ..format import limits
from ..format.descriptors import CHUNK_BYTES
from ..format.tensors import LazyTensor
from ..format.tree import Dense, Sparse, map_leaves, show, total_bytes, walk
from ..frameworks import torch as framework
from ..restore import load_tree
from ..storage import OutputStream, Reader
from ..storage.local import LocalStore
from ..vocabulary import ByteSegmentEncoding
from .document import Converter, Document, Input, Target, Unreadable, is_tensor, notify
from .streams import OutputFile, archive_errors, as_file, open_archive

_PLAIN = (type(None), bool, int, float, complex, str, bytes)


def read(source: Input) -> Document:
    reader = source.reader
    archive = open_archive(reader) if reader.read(0, 2) == b"PK" else None
    entries = archive.infolist() if archive else []
    if any(entry.filename.endswith("/constants.pkl") for entry in entries):
        raise UnsupportedValue(
            f"{reader.name} is a TorchScript program. If you trust it, save "
            "torch.jit.load(path).state_dict() with tsf.save."
        )
    # torch maps a deflated entry as if it were stored, and goes by this one suffix.
    mappable = bool(entries) and all(e.compress_type == zipfile.ZIP_STORED for e in entries)
    mappable &= isinstance(source.store, LocalStore) and not source.path.endswith(".safetensors")
    loaded = load_safely(reader, source.path if mappable and os.name == "posix" else None)
    _check_extent(loaded, reader.size, reader.name)
    tree = map_leaves(loaded, _lazy)
    # A tensor with strides of 0 can claim any size.
    beyond = total_bytes(tree) - 1024 * reader.size
    limits.check("inflated_bytes", beyond, f"The bytes that {reader.name} expands to")
    return Document("torch", tree, check=partial(_check_entries, archive, reader.name))


def load_safely(reader: Reader, path_to_map: str | None = None, device: Any = "cpu") -> Any:
    name = reader.name
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About torch's own deprecations, not about the file.
            file = path_to_map or as_file(reader)
            return torch.load(file, map_location=device, weights_only=True, mmap=bool(path_to_map))
    except Error:
        raise
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)|but got <class '([^']+)'", str(error))
        if found:
            raise UnsupportedValue(
                f"{name} needs {found[1] or found[2]:.200}, and loading that can run any code. If "
                "you trust the file, load it yourself with torch.load(path, weights_only=False), "
                "and pass its tensors and plain values to tsf.save."
            ) from None
        cause = re.search(r"WeightsUnpickler error:\s*(.*)", str(error))
        detail = cause[1] if cause else "its pickle is malformed"
        raise CorruptFile(
            f"torch cannot read {name} with weights_only=True: {detail:.200}"
        ) from None
    # A malformed pickle makes torch raise almost anything.
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        detail = str(error).partition("\n")[0] or type(error).__name__
        raise CorruptFile(f"{name} is damaged, or is not from torch.save: {detail:.200}") from None


def _check_extent(tree: Any, size: int, name: str) -> None:
    """A pickle can name one list many times, or inside itself."""
    allowance = min(4 * size + 100_000, limits.current().manifest_bytes)
    level, depth = [tree], 0
    while level:
        limits.check("depth", depth, f"The depth of the tree in {name}")
        below: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                below += (*value, *value.values(), *getattr(value, "__dict__", {}).values())
            elif isinstance(value, list | tuple | set):
                below += value
            if len(below) > allowance:
                raise LimitExceeded(f"{name} repeats its values far beyond its size.")
        level, depth, allowance = below, depth + 1, allowance - len(below)


def _check_entries(archive: zipfile.ZipFile | None, name: str) -> None:
    """torch writes checksums, unless it is told not to, and never looks at them."""
    with archive_errors(name):
        for entry in archive.infolist() if archive else ():
            if archive and entry.CRC:
                with archive.open(entry) as file:
                    while file.read(CHUNK_BYTES):
                        pass


def _lazy(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    try:
        adapted = framework.adapt(value)
    except UnsupportedValue as error:
        return Unreadable(str(error))
    if isinstance(adapted, Dense):
        array: Any = adapted.source
        identity = adapted.identity if array.nbytes else object()
        return LazyTensor(array.dims, array.data_type, array.read, adapted.options, identity)
    if isinstance(adapted, Sparse):
        return replace(adapted, parts=tuple(map(_lazy, adapted.parts)))
    return Unreadable(f"it is a {type(value).__name__}") if adapted is NotImplemented else adapted


def write(document: Document, target: Target) -> None:
    """torch.save takes live tensors, so this is the one target that needs them all in memory."""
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


TORCH = Converter(read, write)
