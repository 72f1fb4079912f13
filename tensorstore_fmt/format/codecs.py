"""Choosing a chunk's codec, and decoding any of them."""

import numpy as np

from ..runtime import coding, core
from ..runtime.memory import Scratch
from . import planes
from .descriptors import EXPONENTS, PLANES, RAW, ZEROS, Compress, ScalarType

_EXPONENT_FIELDS = {
    ScalarType.bfloat16: 0xFF,
    ScalarType.float32: 0xFF,
    ScalarType.complex64: 0xFF,
    ScalarType.float16: 0x7C,
    ScalarType.complex32: 0x7C,
    ScalarType.float8_e5m2: 0x7C,
    ScalarType.float8_e5m2fnuz: 0x7C,
    ScalarType.float8_e4m3fn: 0x78,
    ScalarType.float8_e4m3fnuz: 0x78,
    ScalarType.float8_e8m0fnu: 0xFF,
}
"""The types that the fast codec suits, and where their top plane has the exponent."""

_TOLERATED = 1.03
"""The fast codec may take so much more space than planes would."""
_WORTH_AN_ESTIMATE = 32 << 10
_ZSTD_BLOCK = 128 << 10

# What a symbol that a sample holds so many times adds to its entropy, in 65,536ths of a byte, with
# Miller and Madow's correction for the sample's size. Integers add up alike on every machine.
_shares = np.arange(1, coding.SAMPLES + 1) / coding.SAMPLES
_nats = -_shares * np.log(_shares) + 0.5 / coding.SAMPLES
_ENTROPY = np.append(0, np.rint(_nats / np.log(256) * coding.BLOCK)).astype(np.int32)
_WHOLE = coding.BLOCK
_REPETITIVE, _WORTHWHILE = int(planes.REPETITIVE * _WHOLE), int(planes.WORTHWHILE * _WHOLE)

WIDTHS = {kind: kind.itemsize // (2 if "complex" in kind.name else 1) for kind in ScalarType}
"""How many planes each type has."""

Parts = list[bytes | memoryview]


def encode(
    data: memoryview, data_type: ScalarType, compress: Compress, scratch: Scratch
) -> tuple[int, Parts]:
    """The best codec for a chunk of mostly this type, and the pieces to store."""
    if not any(data[:8]):
        words = np.frombuffer(data, np.uint64)
        if not words[::509].max() and not words.max():
            return ZEROS, []
    width, fast = WIDTHS[data_type], None
    if compress != "small" and (exponent := _EXPONENT_FIELDS.get(data_type)):
        fast = core.in_use().encode(data, width, exponent, scratch)
    if fast and len(fast[0]) <= _TOLERATED * _least_size_as_planes(data, width, fast[1]):
        return EXPONENTS, [fast[0]]
    parts = planes.encode(data, width, scratch)
    # The manifest grows too, by the name of the feature.
    if fast and len(fast[0]) + 16 <= _TOLERATED * sum(map(len, parts or [data])):
        return EXPONENTS, [fast[0]]
    return (PLANES, parts) if parts else (RAW, [data])


def decode(
    codec: int, stored: memoryview, out: memoryview, streaming: bool, scratch: Scratch
) -> None:
    """Fill `out` from a chunk that is not raw. Raises ValueError for bytes that break a rule."""
    if codec == EXPONENTS:
        core.in_use().decode(stored, out, streaming, scratch)
    elif codec == PLANES:
        planes.decode(stored, out, scratch)
    else:
        np.frombuffer(out, np.uint8).fill(0)


def _least_size_as_planes(data: memoryview, width: int, samples: memoryview) -> int:
    """A low estimate, which mostly spares the trial of that codec. It is 0 where there is none."""
    # Of data that repeats, zstd finds out only by comparing the starts of its blocks.
    starts = [data[at : at + 16].tobytes() for at in range(0, len(data), _ZSTD_BLOCK * width)]
    if len(data) < _WORTH_AN_ESTIMATE or starts.count(starts[0]) > 1:
        return 0
    counts = np.ndarray((len(samples) // 512, 256), np.uint16, samples)
    sizes = np.add.reduce(_ENTROPY.take(counts), 1, np.int32).tolist()
    sizes = [0 if size <= _REPETITIVE else size if size < _WORTHWHILE else _WHOLE for size in sizes]
    # The last block can be shorter than the others.
    missing = len(sizes) // width * _WHOLE - len(data) // width
    return int(sum(sizes) - sum(sizes[-width:]) * max(missing, 0) // _WHOLE)
