"""What the pipeline needs of a tensor, whichever library owns it and wherever its bytes are."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, TypeVar

from ..runtime import core, memory
from . import boxes
from .descriptors import CHUNK_BYTES, OtherFiles, ScalarType, TensorDescriptor

if TYPE_CHECKING:
    from numpy.typing import NDArray

Item = TypeVar("Item")


class TensorOptions(NamedTuple):
    """What a tree remembers of a tensor besides its elements."""

    kind: str = "tensor"
    """One of "tensor", "parameter" and "numpy"."""
    requires_grad: bool = False
    order: tuple[int, ...] | None = None
    """The dimensions from the outermost in memory to the innermost; None for row-major."""
    place: str | None = None
    """One of `PLACES`, or None for the host's ordinary memory."""


PLAIN = TensorOptions()
PLACES = ("accelerator", "pinned")


class DeviceCopies(Protocol):
    """The copies between one device and the host, which run beside the caller."""

    def pin(self, buffer: memoryview) -> None:
        """Keep the buffer page-locked for as long as it lives."""

    def begin_read(self, source: Any, pinned: memoryview) -> None:
        """Start to copy all of one of this device's sources into pinned memory."""

    def finish(self) -> None:
        """Wait for the copies that have begun."""

    def folds(self, sources: Sequence[Any]) -> list[bytes]:
        """Checksums, which the device computes. Reading them waits for the copies as well."""


class Source(Protocol):
    """A tensor whose bytes are read on demand."""

    @property
    def dims(self) -> tuple[int, ...]: ...
    @property
    def data_type(self) -> ScalarType: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def owner(self) -> Any:
        """The torch tensor or numpy array that it stands for, or None."""

    @property
    def copies(self) -> DeviceCopies | None:
        """None where reading and writing have ended when the call returns."""

    def read(self, start: int, out: memoryview) -> None:
        """Fill `out` with row-major bytes, whole elements only. Several threads call this."""


class LiveTensor(Source, Protocol):
    """A tensor in memory, which can be filled too."""

    def write(self, start: int, data: memoryview) -> None:
        """Take row-major bytes, whole elements only. Several threads call this."""

    def put(self, box: boxes.Box, block: NDArray[Any]) -> None:
        """Set a part of the tensor from an array of `bits_dtype`."""


Digests = dict[int, int]
"""The digest of a tensor's bytes from each multiple of `CHUNK_BYTES` to the next, by that start."""


class Staged(NamedTuple):
    """What is known of a tensor that is a copy of our own, and so cannot change."""

    buffer: memoryview
    at: int
    """Where it lies in the buffer. The bytes between tensors are free for a writer to use."""
    digests: Digests
    """Those that were taken while it was copied."""


class Contiguous:
    """A live tensor that lies in host memory just as it lies in a file."""

    __slots__ = ("data_type", "dims", "memory", "nbytes", "owner", "staged")
    copies = None

    def __init__(
        self, dims: tuple[int, ...], data_type: ScalarType, memory: memoryview, owner: Any = None
    ) -> None:
        self.dims = dims
        self.data_type = data_type
        self.memory = memory
        self.nbytes = len(memory)
        self.owner = owner
        self.staged: Staged | None = None

    def read(self, start: int, out: memoryview) -> None:
        memory.copy(out, self.memory[start : start + len(out)])

    def write(self, start: int, data: memoryview) -> None:
        memory.copy(self.memory[start : start + len(data)], data)

    def put(self, box: boxes.Box, block: NDArray[Any]) -> None:
        as_block(self.memory, self.dims, self.data_type.itemsize)[boxes.index(box)] = block


class LazyTensor:
    """A tensor that has not been read. Two with the same identity are tied.

    This class gets its bytes from a function. `StoredTensor` gets them from a `.tsf` file.
    """

    __slots__ = ("_fill", "data_type", "dims", "identity", "nbytes", "options")
    owner = copies = None

    def __init__(
        self,
        dims: tuple[int, ...],
        data_type: ScalarType,
        fill: Callable[[int, memoryview], None],
        options: TensorOptions = PLAIN,
        identity: Hashable = None,
    ) -> None:
        self.dims = dims
        self.data_type = data_type
        self.nbytes = prod(dims) * data_type.itemsize
        self.options = options
        self.identity = object() if identity is None else identity
        self._fill = fill

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.data_type.name}{list(self.dims)})"

    @property
    def descriptor(self) -> TensorDescriptor:
        return TensorDescriptor(self.dims, self.data_type, 0, self.nbytes)

    def read(self, start: int, out: memoryview) -> None:
        self._fill(start, out)

    def with_options(self, options: TensorOptions) -> Self:
        changed = copy.copy(self)
        changed.options = options
        return changed


class Changed(Exception):
    """A tensor has changed since it was hashed."""


class Unchanged(LazyTensor):
    """A tensor that was hashed. It is read by chunks, and raises `Changed` for one that differs."""

    __slots__ = ("digests",)

    def __init__(self, source: Source, digests: Digests) -> None:
        def fill(start: int, out: memoryview) -> None:
            if read_and_hash(source, start, out) != digests[start]:
                raise Changed

        super().__init__(source.dims, source.data_type, fill)
        self.digests = digests


def known_digest(source: Source, start: int) -> int | None:
    """That of the chunk which reading from `start` would give, if it has been taken already."""
    if type(source) is Contiguous:
        return source.staged.digests.get(start) if source.staged else None
    return source.digests[start] if type(source) is Unchanged else None


def read_and_hash(source: Source, start: int, out: memoryview, streaming: bool = False) -> int:
    """Read one of a tensor's chunks, and give the digest of what was read."""
    digest = known_digest(source, start)
    if digest is None and type(source) is Contiguous:
        return core.copy(out, source.memory[start : start + len(out)], streaming)
    source.read(start, out)
    return core.digest(out) if digest is None else digest


@dataclass(frozen=True, slots=True)
class Reference:
    """A tensor that already lies in another file. The writer points at it and copies nothing."""

    dims: tuple[int, ...]
    data_type: ScalarType
    location: str
    digest: bytes
    start: int
    also_in: OtherFiles = ()
    """Files that each have another tensor of this shape and type at the same address."""

    @property
    def nbytes(self) -> int:
        return prod(self.dims) * self.data_type.itemsize


def bits_dtype(itemsize: int) -> str:
    """A dtype of both numpy and torch that moves elements of this size without changing a bit."""
    return {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}[itemsize]


def as_block(data: memoryview, dims: tuple[int, ...], itemsize: int) -> NDArray[Any]:
    import numpy as np

    return np.frombuffer(data, bits_dtype(itemsize)).reshape(dims)


def dimension_order(dims: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """The order of `TensorOptions`, for strides counted in elements. Views with gaps have none."""
    order = sorted(range(len(dims)), key=lambda axis: (-strides[axis], dims[axis] == 1))
    expected = 1
    for axis in reversed(order):
        if dims[axis] != 1 and strides[axis] != expected:
            return None
        expected *= dims[axis]
    return None if order == sorted(order) or expected == 0 else tuple(order)


def bytes_of(source: Source, start: int, length: int, scratch: memory.Scratch) -> memoryview:
    """Part of a tensor: in place where that is possible, and otherwise copied into scratch."""
    if type(source) is Contiguous:
        return source.memory[start : start + length]
    out = scratch.get("gathered", length)
    source.read(start, out)
    return out


def in_batches(
    sources: Iterable[tuple[int, Source]], size: int
) -> list[list[tuple[int, Source, int, int]]]:
    """Tasks of about `size` bytes, each a list of (number, source, first byte, byte count)."""
    pieces = (
        (number, source, start, min(size, source.nbytes - start))
        for number, source in sources
        for start in range(0, source.nbytes, size)
    )
    return grouped(pieces, lambda piece: piece[3], size)


def grouped(items: Iterable[Item], size_of: Callable[[Item], int], size: int) -> list[list[Item]]:
    """The items in order, in groups of at most `size` bytes. A larger item has its own."""
    groups: list[list[Item]] = []
    filled = size
    for item in items:
        if filled + (count := size_of(item)) > size:
            groups.append([])
            filled = 0
        groups[-1].append(item)
        filled += count
    return groups


def blocks(source: Source, size: int = CHUNK_BYTES) -> Iterator[memoryview]:
    """A tensor's bytes in order. Each block lasts until the next."""
    buffer = memoryview(bytearray(min(size, source.nbytes)))
    for start in range(0, source.nbytes, size):
        block = buffer[: source.nbytes - start]
        source.read(start, block)
        yield block


def same_bytes(one: Source, other: Source) -> bool:
    pairs = zip(blocks(one), blocks(other), strict=True)
    return one.nbytes == other.nbytes and all(a.tobytes() == b.tobytes() for a, b in pairs)
