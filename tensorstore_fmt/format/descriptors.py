"""The plain values that a manifest is made of: element types, and where tensors and chunks lie."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ..errors import UnsupportedValue

if TYPE_CHECKING:
    import numpy as np

FLOATS = ("bfloat16", "float16", "float32", "float64")
"""The floating-point types whose values need no scale."""


class ScalarType(IntEnum):
    """The type of a tensor's elements. Each member has its torch dtype's name and number."""

    itemsize: int

    def __new__(cls, code: int, itemsize: int = 0) -> ScalarType:
        member = int.__new__(cls, code)
        member._value_ = code
        member.itemsize = itemsize
        return member

    uint8 = 0, 1
    int8 = 1, 1
    int16 = 2, 2
    int32 = 3, 4
    int64 = 4, 8
    float16 = 5, 2
    float32 = 6, 4
    float64 = 7, 8
    complex32 = 8, 4
    complex64 = 9, 8
    complex128 = 10, 16
    bool = 11, 1
    bfloat16 = 15, 2
    float8_e5m2 = 23, 1
    float8_e4m3fn = 24, 1
    float8_e5m2fnuz = 25, 1
    float8_e4m3fnuz = 26, 1
    uint16 = 27, 2
    uint32 = 28, 4
    uint64 = 29, 8
    float8_e8m0fnu = 44, 1
    float4_e2m1fn_x2 = 45, 1


@cache
def numpy_dtype(scalar_type: ScalarType) -> np.dtype[Any]:
    """The numpy dtype with the same bits, from ml_dtypes where numpy has none of its own."""
    import numpy as np

    if scalar_type.name in np.sctypeDict:
        return np.dtype(scalar_type.name)
    import ml_dtypes

    if not hasattr(ml_dtypes, scalar_type.name):
        raise UnsupportedValue(f"numpy has no dtype for {scalar_type.name}. Load it with torch.")
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, scalar_type.name))
    return dtype


ALIGNMENT = 64
CHUNK_BYTES = 1 << 20
"""The size of the chunks that this writer makes."""
OWNS_ITS_CHUNKS = 256 << 10
"""It lets smaller tensors share a chunk."""
MAX_CHUNK_BYTES = 16 << 20
MAX_DIMS = 64


@dataclass(frozen=True, slots=True)
class TensorDescriptor:
    """One tensor's shape, type and place.

    Args:
        dims: Its shape.
        data_type: Its `ScalarType`.
        byte_offset: Where its uncompressed bytes start, counted from its list's start.
        byte_length: How many uncompressed bytes it has.
    """

    dims: tuple[int, ...]
    data_type: ScalarType
    byte_offset: int
    byte_length: int


@dataclass(frozen=True, slots=True)
class TensorList:
    """Tensors that lie together in one file.

    Args:
        tensors: Their descriptors.
        location: The other file that holds them, or "" for this one.
        byte_offset, byte_length: The list's range in that file's uncompressed data.
        digest: The other file's digest, so that one which only has its name is noticed.
    """

    tensors: tuple[TensorDescriptor, ...]
    location: str
    byte_offset: int
    byte_length: int
    digest: bytes = field(default=b"", repr=False)


OtherFiles = tuple[tuple[str, bytes], ...]
"""Locations, each with its file's digest."""

RAW, ZEROS, PLANES, EXPONENTS, DIFFERENCES = range(5)
"""The codecs: as it is, not at all, as byte planes, by the fast codec, or against a base."""

BaseRanges = tuple[tuple[int, int, int], ...]
"""Where a chunk's base bytes are: each range's start in the chunk, its address, and its length."""
MAX_BASE_RANGES = 256

Compress = bool | Literal["small"]
"""True is the fast codec wherever it does about as well, and "small" is byte planes throughout."""


def checked_compress(compress: Compress) -> Compress:
    if isinstance(compress, str) and compress not in ("small", ""):
        raise ValueError(f'compress must be True, False or "small", not {compress!r}.')
    return compress if compress == "small" else bool(compress)


class Chunk(NamedTuple):
    """A range of uncompressed bytes with its own checksum, and how it is stored."""

    length: int
    stored_length: int
    codec: int
    checksum: int
    ranges: BaseRanges = ()

    def fits_codec(self) -> bool:
        """Whether the codec is known and can have made this stored length."""
        return (
            (self.codec == RAW and self.stored_length == self.length)
            or (self.codec == ZEROS and self.stored_length == 0)
            or (
                self.codec in (PLANES, EXPONENTS, DIFFERENCES)
                and 0 < self.stored_length < self.length
            )
        )


def aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT
