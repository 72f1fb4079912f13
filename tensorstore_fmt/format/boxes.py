"""Index arithmetic between a tensor's row-major order and rectangular parts of it."""

from collections.abc import Iterator, Sequence
from math import prod

Box = tuple[range, ...]
"""The indices taken along each dimension, in rising order."""


def whole(dims: Sequence[int]) -> Box:
    return tuple(map(range, dims))


def placed(offsets: Sequence[int], dims: Sequence[int]) -> Box:
    return tuple(range(at, at + size) for at, size in zip(offsets, dims, strict=True))


def shape(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def index(box: Box) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop, axis.step) for axis in box)


def cover(dims: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """The few boxes that hold exactly the elements from `start` up to `stop`, in that order."""
    if start >= stop:
        return
    if not dims:
        yield ()
        return
    row = prod(dims[1:])
    while start < stop:
        first, within = divmod(start, row)
        if within == 0 and (rows := (stop - start) // row):
            yield (range(first, first + rows), *whole(dims[1:]))
            start += rows * row
        else:
            end = min(row, within + stop - start)
            for rest in cover(dims[1:], within, end):
                yield (range(first, first + 1), *rest)
            start += end - within


def cover_bytes(
    dims: Sequence[int], itemsize: int, start: int, data: memoryview
) -> Iterator[tuple[Box, memoryview]]:
    """Split the tensor's bytes from `start` on into boxes, each with its part of `data`."""
    at = 0
    for box in cover(dims, start // itemsize, (start + len(data)) // itemsize):
        end = at + prod(shape(box)) * itemsize
        yield box, data[at:end]
        at = end


def meet(block: Box, selection: Box) -> tuple[Box, Box] | None:
    """What a solid block shares with a selection: as indices into the one, and into the other."""
    in_block, in_selection = [], []
    for solid, chosen in zip(block, selection, strict=True):
        first = max(0, -((chosen.start - solid.start) // chosen.step))
        end = min(len(chosen), -((chosen.start - solid.stop) // chosen.step))
        if first >= end:
            return None
        low, high = chosen[first] - solid.start, chosen[end - 1] - solid.start
        in_block.append(range(low, high + 1, chosen.step if high > low else 1))
        in_selection.append(range(first, end))
    return tuple(in_block), tuple(in_selection)


def span(dims: Sequence[int], box: Box) -> range:
    """The row-major positions from a non-empty box's first element to its last."""
    first = last = 0
    for size, axis in zip(dims, box, strict=True):
        first, last = first * size + axis[0], last * size + axis[-1]
    return range(first, last + 1)


def form_grid(dims: Sequence[int], parts: Sequence[Box]) -> bool:
    """Whether non-empty boxes are the cells of a grid, so that each element is in exactly one."""
    if 0 in dims:
        return not parts
    cells = 1
    for axis, size in enumerate(dims):
        cuts = sorted({(part[axis].start, part[axis].stop) for part in parts})
        if [0, *(stop for _, stop in cuts)] != [*(start for start, _ in cuts), size]:
            return False
        cells *= len(cuts)
    return cells == len(parts) == len(set(parts)) and all(all(part) for part in parts)
