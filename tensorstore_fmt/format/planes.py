"""The codec "planes", which is the smallest, and suits numbers of any kind.

The exponents of trained weights are predictable and their mantissas are noise. So each byte of an
element goes to a plane of its own, with the exponent gathered into the top one, and zstd codes only
the planes that gain. Every step is a whole-array numpy call into reused memory, without the GIL.
"""

import struct
import sys
import threading
from typing import Any, Final

import numpy as np
import zstandard
from numpy.typing import NDArray

from ..runtime.memory import Scratch

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_SAMPLE = 4096
_UNSIGNED = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}

WORTHWHILE = 0.97
"""A plane that would keep more than this share of its size is stored as it is."""
REPETITIVE = 0.2
"""Below this share, a plane is also searched for matches."""

# Looking for matches takes a third of zstd's time, and weights have none. A long step all but ends
# the search. zstd then stops coding literals too, unless ZSTD_c_literalCompressionMode tells it to.
# Only the standard library's module can set that. `zstandard` does the decompressing, because with
# it a compressed restore takes a sixth less time.
_LITERAL_COMPRESSION_MODE = 1002
_HUFFMAN_ONLY = {
    zstd.CompressionParameter.strategy: zstd.Strategy.fast,
    zstd.CompressionParameter.hash_log: 6,
    zstd.CompressionParameter.target_length: 1 << 17,
    _LITERAL_COMPRESSION_MODE: 1,
}
_WHOLE_FRAME: Final = zstd.ZstdCompressor.FLUSH_FRAME

Array = NDArray[Any]


class _Coders(threading.local):
    def __init__(self) -> None:
        self.huffman = zstd.ZstdCompressor(options=_HUFFMAN_ONLY).compress
        self.matching = zstd.ZstdCompressor(level=1).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_coders = _Coders()


def encode(data: memoryview, width: int, scratch: Scratch) -> list[bytes | memoryview] | None:
    """The stored form, or None if it would save next to nothing."""
    elements = np.frombuffer(data, _UNSIGNED[width])
    gains = [True] * width
    if len(elements) > 4 * _SAMPLE:
        # An odd step does not fall in with rows whose length is a power of two.
        sample = np.ascontiguousarray(elements[:: len(elements) // _SAMPLE | 1])
        gains = [_shrink(plane) is not None for plane in _split(sample, scratch)]
        if not any(gains):
            return None
    parts: list[bytes | memoryview] = []
    for plane, gain in zip(_split(elements, scratch), gains, strict=True):
        packed = _shrink(plane) if gain else None
        parts.append(plane.data if packed is None else packed)
    parts.insert(0, struct.pack(f"<B{width}I", width, *map(len, parts)))
    return parts if sum(map(len, parts)) < len(data) else None


def decode(stored: memoryview, out: memoryview, scratch: Scratch) -> None:
    width = stored[0]
    at = 1 + 4 * width
    if width not in _UNSIGNED or len(stored) < at:
        raise ValueError(f"it cannot have {width} planes")
    sizes = struct.unpack_from(f"<{width}I", stored, 1)
    if at + sum(sizes) != len(stored):
        raise ValueError("its planes do not add up to its size")
    planes = []
    for size in sizes:
        planes.append(_expand(stored[at : at + size], len(out) // width))
        at += size
    _join(planes, np.frombuffer(out, _UNSIGNED[width]), scratch, top=True)


def _shrink(plane: Array) -> bytes | None:
    packed = _coders.huffman(plane.data, _WHOLE_FRAME)
    # Huffman codes take at least a bit a byte. Masks and sparse values can do far better.
    if len(plane) // 64 < len(packed) < REPETITIVE * len(plane):
        packed = min(packed, _coders.matching(plane.data, _WHOLE_FRAME), key=len)
    return packed if len(packed) < WORTHWHILE * len(plane) else None


def _expand(packed: memoryview, length: int) -> Array:
    if len(packed) == length:
        return np.frombuffer(packed, np.uint8)
    try:
        # zstandard allocates what a frame declares, so look before it does.
        if zstandard.frame_content_size(packed) != length:
            raise ValueError(f"a plane does not declare the {length:,} bytes that it must hold")
        return np.frombuffer(_coders.decompress(packed, allow_extra_data=False), np.uint8)
    except zstandard.ZstdError as error:
        raise ValueError(f"a plane does not decompress ({error})") from None


def _temporary(scratch: Scratch, purpose: str, count: int, width: int) -> Array:
    return np.frombuffer(scratch.get(f"{purpose}{width}", count * width), _UNSIGNED[width])


def _split(elements: Array, scratch: Scratch) -> list[Array]:
    """The planes, least significant first."""
    count, width = len(elements), elements.itemsize
    if width == 1:
        return [elements]
    planes = np.frombuffer(scratch.get("planes", count * width), np.uint8).reshape(width, count)
    raw = elements.view(np.uint8)
    for byte, plane in enumerate(planes):
        # Narrowing whole elements that start at this byte is several times faster than a strided
        # copy. The last of them would reach past the end.
        shifted = raw[byte : byte + (count - 1) * width].view(elements.dtype)
        np.copyto(plane[:-1], shifted, casting="unsafe")
        plane[-1] = raw[byte - width]
    low, high = planes[-2:]
    moved = _temporary(scratch, "moved", count, 1)
    # Exchange the sign, at the top of `high`, with the exponent's last bit, at the top of `low`.
    _exchange_top_bits(low, high, low, high, moved)
    return list(planes)


def _exchange_top_bits(
    low: Array, high: Array, new_low: Array, new_high: Array, moved: Array
) -> None:
    np.bitwise_xor(low, high, out=moved)
    np.bitwise_and(moved, 0x80, out=moved)
    np.bitwise_xor(low, moved, out=new_low)
    np.bitwise_xor(high, moved, out=new_high)


def _join(planes: list[Array], out: Array, scratch: Scratch, top: bool) -> None:
    count, half = len(out), len(planes) // 2
    if not half:
        np.copyto(out, planes[0])
        return
    if top:
        low, high, moved = (_temporary(scratch, name, count, 1) for name in ("l", "h", "moved"))
        _exchange_top_bits(planes[-2], planes[-1], low, high, moved)
        planes = [*planes[:-2], low, high]
    if half == 1:
        low, high = planes
    else:
        low, high = (_temporary(scratch, name, count, half) for name in ("l", "h"))
        _join(planes[:half], low, scratch, top=False)
        _join(planes[half:], high, scratch, top=False)
    # The high halves are widened into place half an element further on, which shifts them for free.
    raw = out.view(np.uint8)
    np.copyto(raw[half:-half].view(out.dtype), high[:-1])
    ends = raw.view(high.dtype)
    ends[0], ends[-1] = 0, high[-1]
    np.bitwise_or(out, low, out=out)
