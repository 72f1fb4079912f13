"""A sharded tensor in a few numbers, however many ranks hold it: the `grid` node of the spec."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, groupby, product
from math import prod
from typing import Any, NamedTuple

from . import boxes
from .descriptors import OtherFiles
from .manifest import is_size, require

Offsets = tuple[int, ...]
Cuts = tuple[tuple[int, int], ...]
"""The sizes of the shards along one dimension, each with how many times in a row it comes."""


class Run(NamedTuple):
    """Shards in a row that are one tensor's copies `first`, `first + step`, and so on."""

    number: int
    first: int
    step: int
    length: int


class Grid(NamedTuple):
    cuts: tuple[Cuts, ...]
    runs: tuple[Run, ...]
    """They give the shards in row-major order."""

    def shards(self, selection: boxes.Box | None) -> Iterator[tuple[boxes.Box, int, int]]:
        """The box, tensor number and copy of each shard between the selection's corners."""
        edges = list(map(_edges, self.cuts))
        spans = [range(len(along) - 1) for along in edges]
        if selection is not None:
            spans = [
                range(bisect_right(along, axis.start) - 1, bisect_left(along, axis.stop))
                for along, axis in zip(edges, selection, strict=True)
            ]
        starts = list(accumulate((run.length for run in self.runs), initial=0))
        for index in product(*spans):
            position, box = 0, []
            for along, at in zip(edges, index, strict=True):
                position = position * (len(along) - 1) + at
                box.append(range(along[at], along[at + 1]))
            run = self.runs[which := bisect_right(starts, position) - 1]
            yield tuple(box), run.number, run.first + (position - starts[which]) * run.step


@lru_cache(64)
def _edges(cuts: Cuts) -> list[int]:
    return list(accumulate(_sizes(cuts), initial=0))


def _sizes(cuts: Cuts) -> list[int]:
    sizes: list[int] = []
    for size, times in cuts:
        sizes += [size] * times
    return sizes


def arrange(dims: Offsets, parts: Sequence[tuple[Offsets, Sequence[Offsets]]]) -> Grid | None:
    """The grid of these tensors, each with its dims and its copies' offsets. None if there is none.

    A run's number is a position among the parts.
    """
    cells = sorted(
        (offsets, number, copy)
        for number, (_, places) in enumerate(parts)
        for copy, offsets in enumerate(places)
    )
    placed = [boxes.placed(offsets, parts[number][0]) for offsets, number, _ in cells]
    if not boxes.form_grid(dims, placed):
        return None
    cuts = []
    for axis in range(len(dims)):
        extents = sorted({(box[axis].start, len(box[axis])) for box in placed})
        sizes = groupby(size for _, size in extents)
        cuts.append(tuple((size, len(list(same))) for size, same in sizes))
    runs: list[Run] = []
    for _, number, copy in cells:
        last = runs[-1] if runs and runs[-1].number == number else None
        step = 0 if last is None else copy - last.first if last.length == 1 else last.step
        if last is not None and step > 0 and copy == last.first + last.length * step:
            runs[-1] = Run(number, last.first, step, last.length + 1)
        else:
            runs.append(Run(number, copy, 1, 1))
    return Grid(tuple(cuts), tuple(runs))


def decode(cuts: list[Any], runs: list[Any]) -> Grid:
    """From a node's untrusted fields. `check` has the rest of the rules."""

    def rows(found: Any, length: int) -> tuple[Any, ...]:
        valid = type(found) is list and all(
            type(row) is list and len(row) == length and all(map(is_size, row)) for row in found
        )
        require(valid, "a grid node has the wrong fields")
        return tuple(map(tuple, found))

    return Grid(tuple(rows(along, 2) for along in cuts), tuple(map(Run._make, rows(runs, 4))))


def check(grid: Grid, dims: Offsets, tensors: Sequence[Any], copies: Sequence[OtherFiles]) -> None:
    """`tensors` has something with `dims` for each number, and `copies` its further files."""
    totals = tuple(sum(size * times for size, times in along) for along in grid.cuts)
    is_whole = totals == dims and all(all(cut) for along in grid.cuts for cut in along)
    require(is_whole and all(dims), "a grid's cuts do not add up to its tensor")
    used: dict[int, bytearray] = {}
    for number, first, step, length in grid.runs:
        end, count = first + (length - 1) * step + 1, 1 + len(copies[number])
        require(step and length and end <= count, "a grid names a copy that is not there")
        if number not in used:
            used[number] = bytearray(count)
        require(1 not in used[number][first:end:step], "a shard is used twice")
        used[number][first:end:step] = b"\1" * length
    # The manifest's limit bounds the copies, and so from here on it bounds the cuts too.
    counts = [sum(times for _, times in along) for along in grid.cuts]
    require(prod(counts) == sum(run.length for run in grid.runs), "a grid's runs do not fill it")
    sizes, position = list(map(_sizes, grid.cuts)), 0
    for run in grid.runs:
        shape = tensors[run.number].dims
        require(len(shape) == len(dims), "a shard has another shape than its place in the grid")
        for box in boxes.cover(counts, position, position := position + run.length):
            for along, axis, size in zip(sizes, box, shape, strict=True):
                fits = along[axis.start : axis.stop].count(size) == len(axis)
                require(fits, "a shard has another shape than its place in the grid")
