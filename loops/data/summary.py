"""A digest of data that takes bounded time, and is the same on another machine.

A path counts by its last component. Floats count through a few rounded sums, since rounding each
of them would tip some over wherever a processor gives other last bits.
"""

import functools
import math
import os
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash

from loops.runtime.digests import dense_parts
from loops.runtime.reachable import children

MOST_ELEMENTS, _FEWEST_ELEMENTS, _STRETCHES = 1 << 18, 256, 64
"""Of a larger array, some stretches are read, so that few pages of a mapped file are touched."""
_WORK, _ELEMENTS_IN_A_STEP = 2048, 256
"""A step is one value, or so many elements."""
_ROWS_IN_A_BLOCK, _BLOCKS = 32, 16
_DEPTH = 6
_STEPS_OF_A_SUM = 1 << 11

_URL = re.compile(r"(?:pipe:.*?)?[A-Za-z][\w+.-]*://(\S*)")
_PATH = re.compile(r"(?:[/~]|\.\.?/|[A-Za-z]:\\)[^\n]*|[^\s/]+/\S*")
_LONGEST_PATH = 4096


def summary(value: Any, share: int = 1) -> str:
    """The digest of a value. One of `share` values gets that part of the time."""
    found = _Summary(_WORK // share)
    found.add(value, max(MOST_ELEMENTS // share, _FEWEST_ELEMENTS), _DEPTH)
    return found.text()


def file_name(value: object) -> str | None:
    """The last component of a path, or of each link of a URL without its login and query."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or len(text) > _LONGEST_PATH:
        return None
    if url := _URL.match(text):
        links = (link.partition("?")[0].rstrip("/'\"") for link in url[1].split("::"))
        return "::".join(link.rpartition("/")[2].rpartition("@")[2] for link in links)
    is_path = text is not value or _PATH.fullmatch(text)
    return text.replace("\\", "/").rstrip("/").rpartition("/")[2] if is_path else None


def spread(count: int) -> Iterator[int]:
    """All numbers below `count`, in an order of which every start covers the range evenly."""
    step = int(count * 0.618) or 1
    while math.gcd(step, count) > 1:
        step += 1
    return (number * step % count for number in range(1, count + 1))


def is_arrow(value: object) -> bool:
    """Whether it is a column of Arrow's, or a table of Arrow's or of Hugging Face's."""
    return hasattr(type(value), "combine_chunks")


class _Summary:
    def __init__(self, steps: int) -> None:
        self._hasher, self._steps = xxhash.xxh3_64(), max(steps, 8)
        self._floats: list[Any] = []

    def text(self) -> str:
        if self._floats:
            values = np.concatenate(self._floats, dtype=np.float64)
            values[~np.isfinite(values)] = -1.5
            values = np.arcsinh(values)  # Or a column of large numbers would hide the others.
            if norm := math.sqrt(np.square(values).sum()):
                weights = np.resize(_weights(), len(values) + 1)
                sums = [(values * one).sum() / norm for one in (weights[1:], weights[:-1])]
                self._note([round(one * _STEPS_OF_A_SUM) for one in (*sums, math.log(norm) / 8)])
        return self._hasher.hexdigest()

    def add(self, value: Any, most: int, depth: int) -> None:
        """`most` is the number of its elements to look at."""
        self._steps -= 1
        if isinstance(value, float | np.floating):
            self._floats.append([value])
        elif isinstance(value, int | np.integer):
            self._note(int(value))
        elif isinstance(value, str | bytes | os.PathLike):
            text: Any = file_name(value) or value
            text = text if isinstance(text, str | bytes) else ""
            self._steps -= len(text) // (8 * _ELEMENTS_IN_A_STEP)
            self._note((len(text), text[:: len(text) // most + 1]))
        elif isinstance(value, torch.Tensor):
            for part in dense_parts(value):
                self._add_tensor(part, most)
        elif isinstance(value, range):
            self.add(np.asarray(value) if len(value) <= most else repr(value), most, depth)
        elif depth:
            self._add_parts(value, most, depth - 1)

    def _add_parts(self, value: Any, most: int, depth: int) -> None:
        if isinstance(value, list | tuple):
            self._add_items(value, most, depth)
        elif hasattr(type(value), "__array_interface__"):
            self._add_array(np.asarray(value), most, depth)
        elif isinstance(value, Mapping):
            pairs = sorted(islice(value.items(), _STRETCHES), key=lambda pair: str(pair[0]))
            self._add_items([item for _, item in pairs], most, depth)
        elif is_arrow(value):
            self._add_table(value, depth)
        elif hasattr(type(value), "iloc"):
            rows = value.iloc[sorted(islice(spread(len(value)), _WORK))]
            columns = [rows] if rows.ndim == 1 else [one for _, one in islice(rows.items(), 256)]
            self._add_items([len(value), *(one.to_numpy() for one in columns)], most, depth)
        elif is_arrow(table := getattr(value, "__dict__", {}).get("_data")):
            self._add_items([table, vars(value).get("_indices")], most, depth)
        elif not (callable(value) or isinstance(value, set | frozenset)):
            self.add(dict(children(value)), most, depth)

    def _add_items(self, items: Any, most: int, depth: int) -> None:
        self._note(count := len(items))
        if count > 8 and type(items[0]) in (int, float):
            chosen = items if count <= most // 8 else [items[at] for at in _stretches(count, most)]
            if {int, float}.issuperset(map(type, chosen)):
                return self._add_array(np.asarray(chosen), most, depth)
        for at in spread(count):
            if self._steps <= 0:
                break
            self.add(items[at], max(most // count, _FEWEST_ELEMENTS), depth)

    def _add_tensor(self, tensor: torch.Tensor, most: int) -> None:
        if not tensor.is_cpu or tensor.dtype is torch.bfloat16:
            if tensor.numel() > most:
                tensor = tensor.take(
                    torch.tensor(_stretches(tensor.numel(), most)).to(tensor.device)
                )
            tensor = (tensor.float() if tensor.is_floating_point() else tensor).cpu()
        self._add_array(tensor.numpy(), most, 0)

    def _add_array(self, array: np.ndarray, most: int, depth: int) -> None:
        self._note(array.shape)
        values = array.ravel() if array.size <= most else array.flat[_stretches(array.size, most)]
        self._steps -= values.size // _ELEMENTS_IN_A_STEP
        if values.dtype.kind in "fc":
            self._floats.append(values.real)
        elif values.dtype.kind in "biu":
            self._hasher.update(values.astype("<i8").data)
        else:
            self._add_items(values, most, depth)

    def _add_table(self, table: Any, depth: int) -> None:
        self._note(len(table))
        cut = getattr(table, "fast_slice", table.slice)
        for block in islice(spread(-(-len(table) // _ROWS_IN_A_BLOCK)), _BLOCKS):
            rows = cut(block * _ROWS_IN_A_BLOCK, _ROWS_IN_A_BLOCK)
            for column in getattr(rows, "columns", [rows]):
                if self._steps > 0:
                    self._add_column(column.combine_chunks(), depth)

    def _add_column(self, column: Any, depth: int) -> None:
        column = getattr(column, "storage", column)
        if hasattr(column, "value_lengths"):
            self._add_column(column.flatten(), depth)
        elif hasattr(column, "flatten"):
            for field in column.flatten():
                self._add_column(field, depth)
        else:
            self._add_array(column.to_numpy(zero_copy_only=False), MOST_ELEMENTS // _BLOCKS, depth)

    def _note(self, value: object) -> None:
        self._hasher.update(repr(value).encode(errors="replace"))


def _stretches(count: int, most: int) -> Any:
    """Positions in runs, the first of which is at the start and the last at the end."""
    length = max(1, min(most, count) // (16 * _STRETCHES))
    starts = np.arange(_STRETCHES) * (count - length) // (_STRETCHES - 1)
    return (starts[:, None] + np.arange(length)).ravel()


@functools.cache
def _weights() -> np.ndarray:
    """numpy keeps the draws of this kind of generator the same in all its versions."""
    return np.random.RandomState(0).uniform(-2, 2, 8191)
