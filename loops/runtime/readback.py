"""Reading small results of many tensors from a device, so that the host waits for it once."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from tensorstore_fmt.internal import folding

Reduce = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]
"""Gives a short vector for each dense tensor, on its device, and waits for nothing."""
Request = tuple[Reduce, Sequence[torch.Tensor]]


@dataclass
class _Block:
    requests: Callable[[], Iterable[Request]] = tuple
    known: dict[Any, tuple[torch.Tensor, bytes]] = field(default_factory=dict)
    """A tensor is held so that no other can take its address."""


_this_thread = threading.local()


@contextmanager
def reading_ahead(requests: Callable[[], Iterable[Request]]) -> Iterator[None]:
    """In this block, the first `read` from a device also fetches what later ones will ask for.

    `requests` is called only then. What it lacks, or what torch has since written to, is read when
    it is asked for. Nothing in the block may write to a tensor behind torch's back.
    """
    outer, _this_thread.block = getattr(_this_thread, "block", None), _Block(requests)
    try:
        yield
    finally:
        _this_thread.block = outer


def read(reduce: Reduce, tensors: Sequence[torch.Tensor]) -> list[bytes]:
    """The bytes of each tensor's result, with at most one wait for each device."""
    if not tensors:
        return []
    with torch.no_grad():
        on_host = iter(folding.to_host(reduce([one for one in tensors if one.is_cpu])))
        on_devices = iter(_from_devices(reduce, [one for one in tensors if not one.is_cpu]))
    return [next(on_host if one.is_cpu else on_devices) for one in tensors]


def _from_devices(reduce: Reduce, tensors: list[torch.Tensor]) -> list[bytes]:
    block = getattr(_this_thread, "block", None) or _Block()
    keys = [(reduce, _view(one)) for one in tensors]
    if missing := {k: one for k, one in zip(keys, tensors, strict=True) if k not in block.known}:
        wanted, ahead, block.requests = {reduce: missing}, block.requests, tuple
        for other, some in ahead():
            on_devices = {(other, _view(one)): one for one in some if not one.is_cpu}
            wanted.setdefault(other, {}).update(on_devices)
        results = [one for how, own in wanted.items() for one in how(list(own.values()))]
        asked = (pair for own in wanted.values() for pair in own.items())
        for (key, tensor), data in zip(asked, folding.to_host(results), strict=True):
            block.known[key] = tensor, data
    return [block.known[key][1] for key in keys]


def _view(tensor: torch.Tensor) -> tuple[Any, ...]:
    version = None if tensor.is_inference() else tensor._version
    flags = tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), flags, version


def elements(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The `Reduce` for tensors that are small already."""
    return [one.reshape(-1) for one in tensors]


def numbers(values: Sequence[Any]) -> list[float]:
    """Each number, or each tensor of one element, as a float."""
    on_devices = [one for one in values if isinstance(one, torch.Tensor) and not one.is_cpu]
    if not on_devices:
        return list(map(float, values))
    found = {
        id(one): torch.from_numpy(np.frombuffer(data, np.uint8).copy()).view(one.dtype)
        for one, data in zip(on_devices, read(elements, on_devices), strict=True)
    }
    return [float(found.get(id(one), one)) for one in values]


def request_for_numbers(values: Iterable[Any]) -> Request:
    return elements, [one for one in values if isinstance(one, torch.Tensor)]
