"""The rules for sparse indices. torch trusts them, and reads out of bounds if they are wrong."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import limits
from .tensors import Source
from .tree import Sparse


def problem_in_file(tensor: Sparse) -> str | None:
    """What is wrong with the indices of a tensor whose parts have not been read."""
    indices = tensor.parts[:-1]
    limits.check("loaded_bytes", sum(part.nbytes for part in indices), "Sparse indices")
    return problem_with(tensor, [_read(part) for part in indices])


def _read(source: Source) -> NDArray[Any]:
    array = np.empty(source.dims, source.data_type.name)
    source.read(0, array.reshape(-1).view(np.uint8).data)
    return array


def problem_with(tensor: Sparse, indices: Sequence[NDArray[Any]]) -> str | None:
    """What is wrong with these indices, whose shapes are known to fit the tensor."""
    if tensor.layout == "coo":
        return _coordinates(tensor, *indices)
    return _compressed_rows(tensor, *indices)


def _coordinates(tensor: Sparse, indices: NDArray[Any]) -> str | None:
    count = indices.shape[1]
    for row, size in zip(indices, tensor.dims, strict=False):
        if count and (row.min() < 0 or row.max() >= size):
            return "a sparse index is out of range"
    if tensor.coalesced and count > 1:
        positions = np.zeros(count if len(indices) else 2, np.int64)
        for row, size in zip(indices, tensor.dims, strict=False):
            positions = positions * size + row
        if (np.diff(positions) <= 0).any():
            return "sparse indices that are marked as coalesced do not rise"
    return None


def _compressed_rows(tensor: Sparse, starts: NDArray[Any], columns: NDArray[Any]) -> str | None:
    count, batches = columns.shape[-1], prod(starts.shape[:-1])
    if not batches:
        return None
    if starts[..., 0].any() or (starts[..., -1] != count).any():
        return "sparse row starts do not run from 0 to the number of values"
    if (starts[..., 1:] < starts[..., :-1]).any():
        return "sparse row starts fall"
    if count and (columns.min() < 0 or int(columns.max()) >= tensor.dims[starts.ndim]):
        return "a sparse index is out of range"
    first_in_row = np.zeros((batches, count + 1), bool)
    np.put_along_axis(first_in_row, starts.reshape(batches, -1), True, axis=1)
    rising = np.diff(columns.reshape(batches, count)) > 0
    if not (rising | first_in_row[:, 1:count]).all():
        return "the sparse columns of a row do not rise"
    return None
