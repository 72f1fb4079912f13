"""Statistics of a tensor, and the difference between two, a block at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..format.descriptors import ScalarType, numpy_dtype
from ..format.tensors import Source, blocks, same_bytes

# Small enough for the temporaries to stay in the cache.
_ELEMENTS = 1 << 16
_FLOAT4 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


@dataclass(frozen=True)
class Statistics:
    """The first four are of the finite elements, and of their magnitudes if they are complex."""

    min: float | None
    max: float | None
    mean: float | None
    norm: float
    nan: int
    inf: int


@dataclass(frozen=True)
class Difference:
    elements: int
    differing: int
    max_absolute: float
    """Over the elements that are finite on both sides, as `relative_norm` is."""
    relative_norm: float
    """The norm of the difference, over that of the first tensor."""
    not_finite: int
    """How many of the differing elements are NaN or infinite on one side."""
    norm: float
    """That of the difference itself."""


@np.errstate(all="ignore")
def statistics(tensor: Source) -> Statistics:
    low = high = None
    count, mean, norm, nan, inf = 0, 0.0, 0.0, 0, 0
    for block in _blocks(tensor):
        values = _numbers(block, tensor.data_type)
        if not (finite := np.isfinite(values)).all():
            nans = int(np.isnan(values).sum())
            nan, inf = nan + nans, inf + int((~finite).sum()) - nans
            values = values[finite]
        if values.dtype.kind == "c":
            values = np.abs(values)
        if values.size:
            least, most = values.min().item(), values.max().item()
            low = least if low is None else min(low, least)
            high = most if high is None else max(high, most)
            wide = values.astype(np.float64, copy=False)
            before, count = count, count + values.size
            total = float(wide.sum())
            share = total / count if math.isfinite(total) else float((wide / count).sum())
            mean, norm = mean * (before / count) + share, math.hypot(norm, _norm(wide))
    return Statistics(low, high, mean if count else None, norm, nan, inf)


@np.errstate(all="ignore")
def difference(first: Source, second: Source, atol: float, rtol: float) -> Difference | None:
    """None if no element differs: by its bits, or with a tolerance by `atol + rtol * |first|`."""
    same_type = first.data_type == second.data_type
    by_bits = same_type and not (atol or rtol or first.data_type is ScalarType.float4_e2m1fn_x2)
    elements = differing = not_finite = 0
    largest = change = size = 0.0
    # Most tensors of two checkpoints are either the same or differ from their first bytes.
    if same_type and same_bytes(first, second):
        return None
    for left, right in zip(_blocks(first), _blocks(second), strict=True):
        a, b = _numbers(left, first.data_type), _numbers(right, second.data_type)
        gaps, finite = _gaps(a, b), np.isfinite(a) & np.isfinite(b)
        sizes = np.abs(a.astype(np.result_type(a, np.float64), copy=False))
        if by_bits:
            unequal = np.frombuffer(left, np.uint8) != np.frombuffer(right, np.uint8)
            differs = (
                unequal.view(f"u{min(first.data_type.itemsize, 8)}").reshape(a.size, -1).any(1)
            )
        else:
            alike = (a == b) | (np.isnan(a) & np.isnan(b))
            differs = np.where(finite, gaps > atol + rtol * sizes, ~alike)
        elements, differing = elements + a.size, differing + int(differs.sum())
        if not finite.all():
            not_finite += int((differs & ~finite).sum())
            gaps, sizes = gaps[finite], sizes[finite]
        largest = max(largest, float(gaps.max(initial=0)))
        change, size = math.hypot(change, _norm(gaps)), math.hypot(size, _norm(sizes))
    relative = change / size if size else math.inf if change else 0.0
    return (
        Difference(elements, differing, largest, relative, not_finite, change)
        if differing
        else None
    )


def _blocks(tensor: Source) -> Iterator[memoryview]:
    step = _ELEMENTS * tensor.data_type.itemsize
    for large in blocks(tensor, 8 * step):
        yield from (large[start : start + step] for start in range(0, len(large), step))


def _numbers(block: memoryview, data_type: ScalarType) -> NDArray[Any]:
    """The values in one of numpy's own dtypes, which holds each exactly."""
    if data_type is ScalarType.float4_e2m1fn_x2:
        pairs = np.frombuffer(block, np.uint8)
        return _FLOAT4[np.stack([pairs & 15, pairs >> 4], axis=1).ravel()]
    if data_type is ScalarType.complex32:
        return np.frombuffer(block, np.float16).astype(np.float32).view(np.complex64)
    if data_type is ScalarType.bool:
        return np.frombuffer(block, np.uint8)
    values = np.frombuffer(block, numpy_dtype(data_type))
    narrow = "float" in data_type.name and data_type.itemsize < 4
    return values.astype(np.float32) if narrow else values


def _gaps(a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.float64]:
    if a.dtype == b.dtype and a.dtype.kind in "iu":
        # float64 could not tell large neighbours apart.
        wrapped = np.maximum(a, b) - np.minimum(a, b)
        return np.asarray(wrapped.view(f"u{a.itemsize}"), np.float64)
    return np.asarray(np.abs(np.subtract(a, b, dtype=np.result_type(a, b, np.float64))))


def _norm(values: NDArray[np.float64]) -> float:
    squares = float(np.einsum("i,i", values, values))
    if 1e-200 < squares < math.inf or not values.any():
        return math.sqrt(squares)
    scale = float(np.abs(values).max())
    return scale * math.sqrt(float(np.square(values / scale).sum())) if scale < math.inf else scale
