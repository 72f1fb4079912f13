"""The codec "differences": a chunk as what it adds to the same elements of a base.

Nearby weights differ in their lowest bits or not at all, so the planes of the differences are
mostly zeros. A Huffman code takes a bit even for those. Such a plane is therefore stored as a mask
and its other bytes, and the mask is stored as a plane in its turn.
"""

import struct

import numpy as np

from ..runtime import core
from ..runtime.memory import Scratch
from . import planes

_ZEROS, _RAW, _FRAME, _SPARSE = range(4)
_DEPTH = 3
"""How deeply sparse planes may nest."""
_SHORTEST = 64
# Decoding a frame is the slowest step of a read, so it has to gain this much.
_WORTH_A_FRAME = 0.93
_HEAD = struct.Struct("<BI")

Parts = list[bytes | memoryview]


def encode(data: memoryview, base: memoryview, width: int, scratch: Scratch) -> Parts:
    width = min(width, 4)
    split, count = scratch.get("differences", len(data)), len(data) // width
    core.in_use().subtract(data, base, width, split)
    parts: Parts = [bytes([width])]
    for start in range(0, len(data), count):
        parts += _write(split[start : start + count], 0, scratch)
    return parts


def decode(stored: memoryview, base: memoryview, out: memoryview, scratch: Scratch) -> None:
    """Raises ValueError for bytes that break a rule."""
    source = _Input(stored, scratch)
    if (width := source.take(1)[0]) not in (1, 2, 4):
        raise ValueError("its width is not 1, 2 or 4")
    found = [source.plane(len(out) // width, 0, f"plane {k}") for k in range(width)]
    if source.left:
        raise ValueError("its parts do not add up to its size")
    core.in_use().add(out, base, *found)


def _write(plane: memoryview, depth: int, scratch: Scratch) -> Parts:
    """No part is in the memory that this takes from `scratch`."""
    mask = scratch.get(f"mask {depth}", (len(plane) + 7) // 8)
    packed = scratch.get(f"packed {depth}", len(plane))
    if not (kept := core.in_use().squeeze(plane, mask, packed)):
        return [bytes([_ZEROS])]
    if 2 * kept < len(plane) >= _SHORTEST and depth < _DEPTH:
        inner = (*_write(mask, depth + 1, scratch), *_write(packed[:kept], depth + 1, scratch))
        return [_HEAD.pack(_SPARSE, kept), *inner]
    frame = planes.shrink(np.frombuffer(plane, np.uint8)) if len(plane) >= _SHORTEST else None
    if frame is not None and len(frame) < _WORTH_A_FRAME * len(plane):
        return [_HEAD.pack(_FRAME, len(frame)), frame]
    return [bytes([_RAW]), bytes(plane) if depth else plane]


class _Input:
    def __init__(self, stored: memoryview, scratch: Scratch) -> None:
        self.left, self._scratch = stored, scratch

    def take(self, count: int) -> memoryview:
        if count > len(self.left):
            raise ValueError("its parts do not add up to its size")
        taken, self.left = self.left[:count], self.left[count:]
        return taken

    def plane(self, count: int, depth: int, purpose: str) -> memoryview:
        if (form := self.take(1)[0]) == _RAW:
            return self.take(count)
        if form == _ZEROS:
            return self._scratch.get("zeros", count)  # Nothing ever writes there.
        size = int.from_bytes(self.take(4), "little")
        if form not in (_FRAME, _SPARSE) or size >= count or (form == _SPARSE and depth == _DEPTH):
            raise ValueError("a plane has an unknown form, gains nothing or nests too deeply")
        if form == _FRAME:
            return planes.expand(self.take(size), count).data
        mask = self.plane((count + 7) // 8, depth + 1, f"mask {depth}")
        packed = self.plane(size, depth + 1, f"packed {depth}")
        core.in_use().unsqueeze(mask, packed, out := self._scratch.get(purpose, count))
        return out
