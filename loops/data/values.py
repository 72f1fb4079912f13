"""Plain values, which a position can hold: scalars, arrays, and flat containers of scalars."""

import copy
from collections import deque
from itertools import islice
from typing import Any

import numpy as np
import torch

ABSENT = object()
SCALARS = (bool, int, float, str, type(None), np.generic)
_CONTAINERS = (list, tuple, dict, set, deque)


def is_plain(value: Any) -> bool:
    if type(value) in _CONTAINERS:
        items = (*islice(value, 8), *islice(value.values() if type(value) is dict else (), 8))
        return all(isinstance(item, SCALARS) for item in items)
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf"
    is_dense = type(value) is torch.Tensor and value.layout is torch.strided
    return is_dense or isinstance(value, SCALARS)


def size_of(value: Any) -> int:
    if isinstance(value, torch.Tensor | np.ndarray):
        return int(np.prod(value.shape))
    return len(value) if type(value) in _CONTAINERS else 1


def copy_of_value(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.copy(value)


def is_same(one: Any, other: Any) -> bool:
    if type(one) is not type(other) or getattr(one, "shape", ()) != getattr(other, "shape", ()):
        return False
    if isinstance(one, torch.Tensor | np.ndarray):
        return bool(((one == other) | ((one != one) & (other != other))).all())
    return one is other or bool(one == other)
