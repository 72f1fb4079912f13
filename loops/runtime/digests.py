"""Short numbers that stand for values, so that two attempts at a run can be compared."""

import array
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from loops.runtime.reachable import reachable
from tensorstore_fmt.internal import as_bytes, fold, generator_state, is_generator, local_shard

SAMPLE_SIZE = 1024
_FEW = 32
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)

ReadTensor = Callable[[torch.Tensor], Any]


def digest(value: Any) -> int:
    """Depends on every bit of the value. It waits for a device that holds part of it."""
    return _digest(value, _all_bytes, whole=True)


def sampled_digest(value: Any) -> int:
    """Looks at no more than `SAMPLE_SIZE` elements of each tensor or sequence."""
    return _digest(value, _sampled_bytes, whole=False)


def host_digest(value: Any) -> int:
    """As `sampled_digest`, but it never waits: of a device's tensor it takes only the shape."""
    return _digest(value, lambda one: _sampled_bytes(one) if one.is_cpu else b"", whole=False)


@torch.no_grad()
def tensor_digests(tensors: Sequence[torch.Tensor]) -> list[int]:
    """For each tensor, a digest of a few elements from all over it.

    It takes one operation for each tensor, and one wait for each device and dtype.
    """
    groups: dict[Any, list[tuple[int, torch.Tensor, int]]] = {}
    for number, tensor in enumerate(tensors):
        is_plain = type(tensor) in _PLAIN_TENSORS and tensor.layout is torch.strided
        is_dense = is_plain and not tensor.is_quantized and tensor.data_ptr()
        for part in (tensor,) if is_dense else dense_parts(tensor):
            count = part.numel()
            if count >= _FEW and part.is_contiguous():
                picked, size = part.as_strided((_FEW,), ((count // _FEW - 1) | 1,)), _FEW
            else:
                size = len(picked := sample(part, _FEW))
            groups.setdefault((part.device, part.dtype), []).append((number, picked, size))
    found = [0] * len(tensors)
    for (_, dtype), group in groups.items():
        data, start = _host_bytes(torch.cat([picked for _, picked, _ in group])).tobytes(), 0
        for number, _, size in group:
            own, start = data[start : start + size * dtype.itemsize], start + size * dtype.itemsize
            found[number] = xxhash.xxh3_64_intdigest(own, found[number])
    return found


def chained(before: int, following: int) -> int:
    """The digest of a sequence, from that of its start and that of one more item."""
    return xxhash.xxh3_64_intdigest(following.to_bytes(8, "little"), before)


def sample(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """Up to `size` elements of a dense tensor, spread over all of it."""
    count = tensor.numel()
    if count <= size:
        return tensor.reshape(-1)
    stride = _stride(count, size)
    if tensor.is_contiguous():
        return tensor.view(-1)[::stride]
    return tensor[torch.unravel_index(torch.arange(0, count, stride), tensor.shape)]


def _stride(count: int, size: int) -> int:
    """An odd one does not stay in one column."""
    return 1 if count <= size else -(-count // size) | 1


def dense_parts(tensor: Any) -> list[torch.Tensor]:
    """The plain tensors that hold this rank's elements of any kind of tensor."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        if torch.nn.parameter.is_lazy(tensor):
            return []
        tensor = local_shard(tensor)
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if hasattr(tensor, "__tensor_flatten__"):
        names = tensor.__tensor_flatten__()[0]
        return [part for name in names for part in dense_parts(getattr(tensor, name))]
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        return [tensor.int_repr()]
    if tensor.layout is not torch.strided:
        merged = tensor.to_sparse_coo().coalesce()
        return [merged.indices(), merged.values()]
    # FSDP2 frees the memory of its whole parameters between their uses.
    is_freed = tensor.numel() and not tensor.untyped_storage().nbytes()
    return [] if tensor.is_meta or is_freed else [tensor]


def _host_bytes(tensor: torch.Tensor) -> Any:
    return as_bytes(tensor).cpu().numpy()


def _sampled_bytes(tensor: torch.Tensor) -> Any:
    if tensor.is_cpu and tensor.dtype is torch.float32 and not tensor.is_neg():
        # Each of torch's operations gives the GIL away, and a snapshot's writer then keeps it.
        values = tensor.numpy()
        flat = values.reshape(-1) if values.flags.c_contiguous else values.flat
        return flat[:: _stride(values.size, SAMPLE_SIZE)].tobytes()
    return _host_bytes(sample(tensor, SAMPLE_SIZE))


def _all_bytes(tensor: torch.Tensor) -> Any:
    return _host_bytes(tensor if tensor.is_cpu else fold(tensor))


def _digest(value: Any, read: ReadTensor, *, whole: bool) -> int:
    hasher = xxhash.xxh3_64()
    _feed(hasher.update, value, read, whole, ())
    return hasher.intdigest()


def _feed(
    add: Callable[[Any], None], value: Any, read: ReadTensor, whole: bool, around: tuple[int, ...]
) -> None:
    """`around` has the ids of the containers that hold the value, which may hold them in turn."""
    items: Any = ()
    match value:
        case bytes() | bytearray():
            add(_thinned(value, len(value), whole))
        case str() | int() | float() | complex() | np.generic() | None:
            add(repr(value).encode(errors="replace"))
        case torch.Tensor():
            for part in dense_parts(value):
                add(f"{part.dtype}{part.shape}".encode())
                if part.numel():
                    add(read(part))
        case list() | tuple():
            items = _thinned(value, len(value), whole)
            add(b"[%d" % len(value))
            if set(map(type, items)) == {int} and -(1 << 63) <= min(items) <= max(items) < 1 << 63:
                return add(array.array("q", items))
        case np.ndarray():
            elements = np.asarray(_thinned(value.flat, value.size, whole))
            if value.dtype != object:
                return add(elements.tobytes())
            items = elements.tolist()
        case Mapping():
            items = sorted(value.items(), key=lambda item: repr(item[0]))
        case random.SystemRandom():
            add(value.randbytes(8))
        case _ if is_generator(value):
            items = [generator_state(value)]
        case _:
            items = [part for _, part in reachable(value, "")]
    for item in () if id(value) in around else items:
        _feed(add, item, read, whole, (*around, id(value)))


def _thinned(items: Any, count: int, whole: bool) -> Any:
    return items if whole or count <= SAMPLE_SIZE else items[:: _stride(count, SAMPLE_SIZE)]
