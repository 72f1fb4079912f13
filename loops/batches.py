"""Nested batches: moving them to a device, and telling their size."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakIdKeyDictionary

from loops.data import ResumableLoader
from loops.runtime.device import CudaDevice, device_at
from loops.runtime.nested import copy_of, map_leaves, named_parts

__all__ = ["AmbiguousBatchSize", "batch_size", "on_device", "to_device"]

_IS_CPU = operator.attrgetter("is_cpu")
_SOURCES = WeakIdKeyDictionary()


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

    return map_leaves(batch, move)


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
    """Move a loader's batches to a device. On CUDA the copy runs beside the steps that are queued.

    Args:
        loader: A `ResumableLoader`.
        device: Where they go.

    Returns:
        An iterator over one pass of the loader.
    """
    target = device_at(device)
    if isinstance(target, CudaDevice):
        return (_moved(batch if loader._is_fresh else copy_of(batch), target) for batch in loader)
    where = target.where
    if where.type == "cpu":
        return (batch if _is_on_cpu(batch) else to_device(batch, where) for batch in loader)
    return (to_device(batch, where) for batch in loader)


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """What a batch's tensor was copied from, if that is known, since reading it costs no wait."""
    whole = tensor if tensor._base is None else tensor._base
    source, version = _SOURCES.get(whole, (None, None)) if _SOURCES else (None, None)
    if source is None or version != whole._version or whole.dtype != tensor.dtype:
        return tensor
    if whole is tensor:
        return source  # type: ignore[no-any-return]
    if source.stride() != whole.stride():
        return tensor
    offset = source.storage_offset() + tensor.storage_offset() - whole.storage_offset()
    return source.as_strided(tensor.shape, tensor.stride(), offset)  # type: ignore[no-any-return]


def _moved(batch: Any, device: CudaDevice) -> Any:
    """The batch on the device. The host waits for none of the copies of its dense tensors."""
    found: dict[int, torch.Tensor] = {}

    def note(part: Any) -> Any:
        if isinstance(part, torch.Tensor) and part.is_cpu and part.layout == torch.strided:
            found[id(part)] = part
        return part

    map_leaves(batch, note)
    copies, done = device.start_copies(list(found.values()))
    device.wait_for(done, copies)
    for source, moved in zip(found.values(), copies, strict=True):
        if not (moved.is_floating_point() or moved.is_inference()):
            _SOURCES[moved] = source, moved._version
    by_id = dict(zip(found, copies, strict=True))
    return to_device(map_leaves(batch, lambda part: by_id.get(id(part), part)), device.where)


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
    elif (parts := named_parts(value)) is not None:
        for part in parts.values():
            _collect_sizes(part, sizes)
