"""The containers that batches come in: going over their leaves, and copying them."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to the leaves, and rebuild only the containers in which one changed."""
    # A PackedSequence is a tuple, but part of it has to stay on the CPU.
    if isinstance(value, torch.Tensor | PackedSequence):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_leaves(item, function) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return _like_sequence(value, items)
    parts = named_parts(value)
    if parts is None:
        return function(value)
    changed = {
        name: new for name, old in parts.items() if (new := map_leaves(old, function)) is not old
    }
    return _with(value, changed) if changed else value


def _like_sequence(value: Any, items: list[Any]) -> Any:
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def _with(value: Any, changed: Mapping[Any, Any]) -> Any:
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return {**value, **changed}
    result = copy.copy(value)
    for name, part in changed.items():
        if isinstance(result, MutableMapping):
            result[name] = part
        else:
            object.__setattr__(result, name, part)
    return result


def named_parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def copy_of(batch: Any) -> Any:
    """A batch that stays as it is when its loader fills the same buffers again.

    `copy.deepcopy` would copy the whole of a dataset that the batch is a slice of.
    """
    known = (torch.Tensor, np.ndarray, Mapping, list, tuple)
    if isinstance(batch, known) or not hasattr(batch, "__dict__"):
        return _copied(batch)
    result = copy.copy(batch)
    if result is not batch:
        vars(result).update(_copied(vars(batch)))
    return result


def _copied(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, np.ndarray | bytearray):
        return copy.copy(value)
    if type(value) is list:
        return [item if type(item) is int else _copied(item) for item in value]
    if isinstance(value, list | tuple):
        return _like_sequence(value, list(map(_copied, value)))
    if isinstance(value, MutableMapping) and not isinstance(value, dict | UserDict):
        return copy.deepcopy(value)  # A shallow copy may share its entries with the original.
    parts = named_parts(value)
    return value if parts is None else _with(value, {n: _copied(p) for n, p in parts.items()})
