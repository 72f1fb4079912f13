"""Writing the codec "differences": a chunk as what it adds to the same elements of a base.

Nearby weights differ in their lowest bits or not at all, so the planes of the differences hold
small numbers and many zeros. The fast codec suits the numbers, but takes two bits even for a zero.
A plane of mostly zeros is therefore stored as a mask and its other bytes, each a plane in its turn.
"""

import struct

import numpy as np

from ..runtime import coding, core
from ..runtime.memory import Scratch

_SHORTEST = 64
_HEAD = struct.Struct("<BI")


def encode(data: memoryview, base: memoryview, width: int, scratch: Scratch) -> bytes:
    width = min(width, 4)
    planes, count = scratch.get("differences", len(data)), len(data) // width
    core.in_use().subtract(data, base, width, planes)
    written = (_write(planes[at : at + count], 0, scratch) for at in range(0, len(data), count))
    return b"".join([bytes([width]), *written])


def _write(plane: memoryview, depth: int, scratch: Scratch) -> bytes:
    """The shortest of the forms that may suit it."""
    mask = scratch.get(f"mask {depth}", (len(plane) + 7) // 8)
    packed = scratch.get(f"packed {depth}", len(plane))
    if not (kept := core.in_use().squeeze(plane, mask, packed)):
        return bytes([coding.ZEROS])
    forms = []
    if len(plane) >= _SHORTEST and 4 * kept < 3 * len(plane) and depth < coding.DEPTH:
        inner = _write(mask, depth + 1, scratch) + _write(packed[:kept], depth + 1, scratch)
        forms.append(_HEAD.pack(coding.SPARSE, kept) + inner)
    if len(plane) >= _SHORTEST and (8 * kept > len(plane) or not forms):
        # The lowest bits of a number are noise, which the codec is told to store as it is.
        typical = int(np.median(np.frombuffer(plane, np.uint8)[:: len(plane) // 255 | 1]))
        for noise in {0, max(typical.bit_length() - 3, 0), max(typical.bit_length() - 2, 0)}:
            if coded := core.in_use().encode(plane, 1, 0xFF << noise & 0xFF, scratch):
                forms.append(_HEAD.pack(coding.LEVELS, len(coded[0])) + coded[0])
    if forms and len(shortest := min(forms, key=len)) < 0.97 * len(plane):
        return shortest
    return bytes([coding.RAW]) + plane
