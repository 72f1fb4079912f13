"""The compiled core again, in plain numpy: the tests' oracle, and what runs without a compiler."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_intdigest

from . import memory
from .coding import BLOCK, DEPTH, LEVELS, RAW, SAMPLES, SPARSE, ZEROS
from .memory import Scratch

Array = NDArray[Any]

_GROUP, _SYMBOLS = 64, 12
_GOLDEN = np.arange(SAMPLES, dtype=np.uint64) * 0x9E3779B9 & 0xFFFFFFFF
_WRONG_SIZE = "its parts do not add up to its size"


class Twin:
    """A `Core`."""

    def digest(self, data: memoryview) -> int:
        return xxh3_128_intdigest(data)

    def copy(self, target: memoryview, source: memoryview, streaming: bool) -> int:
        memory.copy(target, source)
        return xxh3_128_intdigest(target)

    def encode(
        self, data: memoryview, width: int, exponent: int, scratch: Scratch
    ) -> tuple[memoryview, memoryview] | None:
        blocks, tail = _blocks(data, width)
        parts: list[Any] = [[width]]
        samples = []
        lowest = 0x80 if width > 1 and exponent & 0x80 else exponent & -exponent
        for block in blocks:
            planes = block.T.copy()
            _exchange_top_bits(planes)
            sampled = planes[:, _GOLDEN * len(block) >> 32]
            samples += [np.bincount(sample, minlength=256) for sample in sampled]
            *lower, top = planes
            for plane in lower:
                varying = np.bitwise_or.reduce(plane ^ plane[0])
                parts += [[plane[0] & ~varying], *_write_bits(plane, varying)]
            bits = np.bitwise_or.reduce(top ^ top[0]) & ~np.uint8(exponent)
            symbols, cost = _rank(sampled[-1] & ~bits)
            others, other_cost = _rank(sampled[-1] & ~(bits | lowest))
            if other_cost + SAMPLES < cost:
                symbols, bits = others, bits | lowest
            parts += [symbols, *_write_bits(top, bits), *_write_levels(top & ~bits, symbols)]
        stored = np.concatenate([np.asarray(part, np.uint8) for part in (*parts, tail)])
        if len(stored) >= len(data):
            return None
        return stored.data, memoryview(np.array(samples, np.uint16).tobytes())

    def decode(
        self, stored: memoryview, out: memoryview, streaming: bool, scratch: Scratch
    ) -> None:
        if not stored or (width := stored[0]) not in (1, 2, 4):
            raise ValueError("its width is not 1, 2 or 4")
        source = _Input(stored[1:])
        blocks, tail = _blocks(out, width)
        for block in blocks:
            count = len(block)
            planes = [_read_bits(source, count, source.take(1)) for _ in range(width - 1)]
            symbols = source.take(_SYMBOLS)
            bits = source.take(1)[0]
            if bits == 0xFF:
                raise ValueError(_WRONG_SIZE)
            top = _read_bit_arrays(source, count, bits)
            planes.append(top | _read_levels(source, count, symbols))
            _exchange_top_bits(planes)
            for byte, plane in enumerate(planes):
                block[:, byte] = plane
        tail[:] = source.take(len(tail))
        if len(source.left):
            raise ValueError(_WRONG_SIZE)

    def subtract(self, data: memoryview, base: memoryview, width: int, planes: memoryview) -> None:
        change = np.frombuffer(data, f"i{width}") - np.frombuffer(base, f"i{width}")
        folded = change << 1 ^ change >> 8 * width - 1
        planes[:] = folded.view(np.uint8).reshape(-1, width).T.tobytes()

    def squeeze(self, plane: memoryview, mask: memoryview, packed: memoryview) -> int:
        values = np.frombuffer(plane, np.uint8)
        kept = values[values != 0]
        mask[:], packed[: len(kept)] = np.packbits(values, bitorder="little").data, kept.data
        return len(kept)

    def apply(
        self,
        stored: memoryview,
        base: memoryview,
        out: memoryview,
        streaming: bool,
        scratch: Scratch,
    ) -> None:
        source = _Input(stored)
        try:
            if (width := source.take(1)[0]) not in (1, 2, 4):
                raise ValueError
            planes = [self._plane(source, len(out) // int(width), 0, scratch) for _ in range(width)]
            if len(source.left):
                raise ValueError
        except ValueError:
            raise ValueError("its differences are malformed") from None
        folded = np.column_stack(planes).view(f"u{width}").ravel()
        out[:] = (np.frombuffer(base, folded.dtype) + (folded >> 1 ^ -(folded & 1))).tobytes()

    def _plane(self, source: "_Input", count: int, depth: int, scratch: Scratch) -> Array:
        plane = np.zeros(count, np.uint8)
        if (form := source.take(1)[0]) in (ZEROS, RAW):
            return source.take(count) if form == RAW else plane
        size = int.from_bytes(source.take(4).tobytes(), "little")
        if size >= count or form > SPARSE or (form, depth) == (SPARSE, DEPTH):
            raise ValueError
        if form == LEVELS:
            self.decode(source.take(size).data, plane.data, False, scratch)
            return plane
        mask = self._plane(source, (count + 7) // 8, depth + 1, scratch)
        marked = np.flatnonzero(np.unpackbits(mask, bitorder="little")[:count])
        plane[marked] = self._plane(source, size, depth + 1, scratch).reshape(len(marked))
        return plane


def _blocks(data: memoryview, width: int) -> tuple[list[Array], Array]:
    """Blocks with a row for each element, and the bytes that do not fill a group."""
    whole, tail = np.split(
        np.frombuffer(data, np.uint8), [len(data) - len(data) % (width * _GROUP)]
    )
    rows = whole.reshape(-1, width)
    return [rows[at : at + BLOCK] for at in range(0, len(rows), BLOCK)], tail


def _exchange_top_bits(planes: Array | list[Array]) -> None:
    if len(planes) > 1:
        moved = (planes[-2] ^ planes[-1]) & 0x80
        planes[-2], planes[-1] = planes[-2] ^ moved, planes[-1] ^ moved


def _rank(sample: Array) -> tuple[Array, int]:
    """The most frequent symbols, and the bits that the levels would take for the sample."""
    counts = np.bincount(sample, minlength=256)
    symbols = np.argsort(-counts, kind="stable")[:_SYMBOLS].astype(np.uint8)
    passed = SAMPLES - np.cumsum(counts[symbols])[2::3]
    return symbols, int(2 * SAMPLES + passed @ [2, 2, 2, 8])


def _write_bits(plane: Array, bits: int) -> list[Any]:
    if bits == 0xFF:
        return [[bits], plane]
    chosen = [plane >> bit & 1 for bit in range(8) if bits >> bit & 1]
    return [[bits], *(np.packbits(one, bitorder="little") for one in chosen)]


def _write_levels(rest: Array, symbols: Array) -> list[Array]:
    parts = []
    for three in symbols.reshape(-1, 3):
        rest = np.append(rest, np.full(-len(rest) % _GROUP, three[0]))
        code_of = np.full(256, 3, np.uint8)
        code_of[three] = range(3)
        codes = code_of[rest].reshape(-1, 1, _GROUP)
        parts.append(np.packbits(np.hstack([codes & 1, codes >> 1]), bitorder="little"))
        rest = rest[codes.ravel() == 3]
    return [*parts, rest]


class _Input:
    def __init__(self, data: memoryview) -> None:
        self.left = np.frombuffer(data, np.uint8)

    def take(self, count: int) -> Array:
        if count > len(self.left):
            raise ValueError(_WRONG_SIZE)
        taken, self.left = self.left[:count], self.left[count:]
        return taken


def _read_bits(source: _Input, count: int, constant: Array) -> Array:
    bits = source.take(1)[0]
    return source.take(count) if bits == 0xFF else _read_bit_arrays(source, count, bits) | constant


def _read_bit_arrays(source: _Input, count: int, bits: int) -> Array:
    plane = np.zeros(count, np.uint8)
    for bit in range(8):
        if bits >> bit & 1:
            plane |= np.unpackbits(source.take(count // 8), bitorder="little") << bit
    return plane


def _read_levels(source: _Input, count: int, symbols: Array) -> Array:
    if not len(symbols):
        return source.take(count)
    masks = np.unpackbits(source.take(-(-count // _GROUP) * 16), bitorder="little")
    low, high = masks.reshape(-1, 2, _GROUP).swapaxes(0, 1)
    codes = (low | high << 1).ravel()
    values: Array = symbols[np.minimum(codes, 2)]
    passed = np.flatnonzero(codes == 3)
    values[passed] = _read_levels(source, len(passed), symbols[3:])
    return values[:count]
