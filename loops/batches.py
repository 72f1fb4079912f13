"""Nested batches: moving them to a device, and telling their size."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from loops.data import ResumableLoader
from loops.runtime.device import Device, device_at

__all__ = ["AmbiguousBatchSize", "batch_size", "on_device", "to_device"]

_IS_CPU = operator.attrgetter("is_cpu")


class AmbiguousBatchSize(ValueError):
    """A batch's parts do not agree on a size."""


def to_device(batch: Any, device: torch.device | str) -> Any:
    """Move a batch's tensors to a device.

    Args:
        batch: Tensors, and objects with a `to` method, in mappings, lists, tuples and dataclasses.
        device: Where they go.

    Returns:
        Containers of the same types, or the batch itself where nothing has to move.
    """
    target = torch.device(device)
    # A copy towards the host must have finished before its values are read.
    non_blocking = target.type == "cuda"

    def move(part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            return part if part.device == target else part.to(target, non_blocking=non_blocking)
        return part.to(target) if callable(getattr(part, "to", None)) else part

    return _map(batch, move)


def batch_size(batch: Any) -> int:
    """Count a batch's samples.

    Args:
        batch: As for `to_device`.

    Returns:
        The first dimension that its tensors share.

    Raises:
        AmbiguousBatchSize: If they share none.
    """
    sizes: set[int] = set()
    if (tensors := _flat_tensors(batch)) is None:
        _collect_sizes(batch, sizes)
    else:
        for tensor in tensors:
            sizes.update(tensor.shape[:1])
    if len(sizes) == 1:
        return sizes.pop()
    found = f"its parts have first dimensions {sorted(sizes)}" if sizes else "it holds no tensor"
    raise AmbiguousBatchSize(
        f"The size of a batch cannot be told: {found}. Return loops.Output(loss, weight=n) from "
        "the loss function, where n is the number of samples or tokens that the loss is a mean of."
    )


def on_device(loader: ResumableLoader[Any], device: torch.device | str) -> Iterator[Any]:
    """Move a loader's batches to a device. On CUDA the next batch is copied meanwhile.

    Args:
        loader: A `ResumableLoader`.
        device: Where they go.

    Returns:
        An iterator over the rest of the loader's epoch.
    """
    target = device_at(device)
    if target.copies_ahead:
        return (finish() for finish in loader._ahead(partial(_start_moving, target)))
    where = target.where
    if where.type == "cpu":
        return (batch if _is_on_cpu(batch) else to_device(batch, where) for batch in loader)
    return (to_device(batch, where) for batch in loader)


def _start_moving(device: Device, batch: Any) -> Callable[[], Any]:
    """Start the copies of a batch's dense tensors. The result gives the batch on the device."""
    found: dict[int, torch.Tensor] = {}

    def note(part: Any) -> Any:
        if isinstance(part, torch.Tensor) and part.is_cpu and part.layout == torch.strided:
            found[id(part)] = part
        return part

    _map(batch, note)
    copies, done = device.start_copies(list(found.values()))
    by_id = dict(zip(found, copies, strict=True))
    moved = _map(batch, lambda part: by_id.get(id(part), part))

    def finish() -> Any:
        device.wait_for(done, copies)
        return to_device(moved, device.where)

    return finish


def _flat_tensors(batch: Any) -> Iterable[torch.Tensor] | None:
    """The tensors of the usual batch, a list or a dict of them. This saves 1% of a 5 ms step."""
    kind = type(batch)
    parts = batch if kind is list or kind is tuple else batch.values() if kind is dict else (batch,)
    for part in parts:
        if type(part) is not torch.Tensor:
            return None
    return parts


def _is_on_cpu(batch: Any) -> bool:
    tensors = _flat_tensors(batch)
    return tensors is not None and all(map(_IS_CPU, tensors))


def _map(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to the leaves, and rebuild only the containers in which one changed."""
    # A PackedSequence is a tuple, but part of it has to stay on the CPU.
    if isinstance(value, torch.Tensor | PackedSequence):
        return function(value)
    if isinstance(value, list | tuple):
        items = [_map(item, function) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    parts = _named_parts(value)
    if parts is None:
        return function(value)
    changed = {name: new for name, old in parts.items() if (new := _map(old, function)) is not old}
    if not changed:
        return value
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return {**value, **changed}
    result = copy.copy(value)
    for name, part in changed.items():
        if isinstance(result, MutableMapping):
            result[name] = part
        else:
            object.__setattr__(result, name, part)
    return result


def _named_parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _collect_sizes(value: Any, sizes: set[int]) -> None:
    if isinstance(value, torch.Tensor | np.ndarray):
        if value.ndim:
            sizes.add(value.shape[0])
    elif isinstance(value, PackedSequence):
        sizes.add(int(value.batch_sizes[0]))
    elif isinstance(value, list | tuple):
        # The default collate function leaves strings in a list, one for each sample.
        if value and all(isinstance(item, str | bytes) for item in value):
            sizes.add(len(value))
        else:
            for item in value:
                _collect_sizes(item, sizes)
    elif (parts := _named_parts(value)) is not None:
        for part in parts.values():
            _collect_sizes(part, sizes)
