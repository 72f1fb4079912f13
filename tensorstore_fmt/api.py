"""The functions that work on one file."""

import io
from collections.abc import Mapping
from os import PathLike
from typing import Any

from . import frameworks, storage
from .errors import MissingFile
from .file import File, open_file
from .format.encoding import encode_tree
from .pipeline.stored import FileSet
from .pipeline.writer import write_file, write_stream
from .runtime import gc_pause
from .storage import Location, Reader
from .storage.readers import BufferReader


@gc_pause.paused()
def save(
    tree: Any,
    path: Location,
    *,
    compress: bool = False,
    metadata: Mapping[Any, Any] | None = None,
    durable: bool = True,
) -> None:
    """Write a tree of tensors and plain values. `path` has the old file or the new, never a mix.

    compress: store it losslessly in less space.
    metadata: plain values that `open` shows without reading the tree's tensors.
    durable: wait until the file would survive a power cut.
    """
    if isinstance(tree, str | PathLike) and not isinstance(path, str | PathLike):
        raise TypeError("The tree comes first, and the path second: save(tree, path).")
    encoded = encode_tree(tree, metadata, frameworks.adapt)
    write_file(encoded, *storage.locate(path), compress=compress, durable=durable)


def check(tree: Any) -> None:
    """Raise what `save` would raise for this tree, without copying or writing a tensor."""
    encode_tree(tree, None, frameworks.adapt)


@gc_pause.paused()
def dumps(tree: Any, *, compress: bool = False, metadata: Mapping[Any, Any] | None = None) -> bytes:
    """The bytes that `save` would write."""
    output = io.BytesIO()
    write_stream(encode_tree(tree, metadata, frameworks.adapt), output, "the data", compress)
    return output.getvalue()


def open(path: Location, *, verify: bool = True) -> File:
    """Read a file's manifest, to look at it or to load parts of it."""
    return open_file(*storage.locate(path), verify)


@gc_pause.paused()
def load(
    path: Location,
    *,
    device: Any = None,
    framework: str | None = None,
    mmap: bool = False,
    verify: bool = True,
) -> Any:
    """Read the tree that was saved.

    device: where torch's tensors go; the CPU by default.
    framework: "numpy" gives arrays and needs no torch; "torch" gives tensors for arrays too.
    mmap: copy nothing. Tensors are row-major, and changes to them never reach the file.
    verify: check the tensors' checksums. The manifest's is always checked.
    """
    with open(path, verify=verify) as file:
        return file.load(device=device, framework=framework, mmap=mmap)


@gc_pause.paused()
def loads(
    data: bytes | bytearray | memoryview, *, device: Any = None, framework: str | None = None
) -> Any:
    """Read a tree from the bytes of a file."""
    with File(FileSet(BufferReader(data), _nothing_beside)) as file:
        return file.load(device=device, framework=framework)


@gc_pause.paused()
def load_into(target: Any, path: Location, *, strict: bool = True) -> None:
    """Fill live tensors, modules, optimizers, objects with `load_state_dict`, or a tree of them.

    Plain values in the target's dicts and lists are replaced. Names, shapes and dtypes are checked
    before anything changes. With `strict=False`, names that are on one side only get a warning.
    """
    with open(path) as file:
        file.load_into(target, strict=strict)


def verify(path: Location) -> None:
    """Check every byte of a checkpoint. Raises `CorruptFile` on any damage."""
    with open(path) as file:
        file.verify()


def pack(source: Location, target: Location, *keys: Any, compress: bool = False) -> None:
    """Copy a checkpoint, or the subtree at `keys`, to one file that refers to no other."""
    with open(source) as file:
        save(file.lazy(*keys), target, compress=compress, metadata=file.metadata)


def _nothing_beside(location: str) -> Reader:
    raise MissingFile(f"The data refers to {location!r}. Open it by its path, where that lies.")
