"""Short numbers that stand for values, so that two attempts at a run can be compared.

A device works on its own tensors, and each call here waits for it at most once.
"""

import array
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from loops.runtime.reachable import reachable
from loops.runtime.readback import Reduce, Request, elements, read
from tensorstore_fmt.internal import folding, generator_state, is_generator, local_shard

SAMPLE_SIZE = 1024
_FEW = 32
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Method(NamedTuple):
    """What stands for a dense tensor in a digest."""

    on_host: Callable[[torch.Tensor], Any]
    on_device: Reduce | None
    is_whole: bool
    """Otherwise sequences and arrays are sampled too."""


class _OnDevice(NamedTuple):
    tensor: torch.Tensor


def digest(value: Any) -> int:
    """Depends on every bit of the value, and on whether a large tensor is on a device."""
    return digests([value], WHOLE)[0]


def sampled_digest(value: Any) -> int:
    """Looks at no more than `SAMPLE_SIZE` elements of each tensor or sequence."""
    return digests([value], SAMPLED)[0]


def host_digest(value: Any) -> int:
    """As `sampled_digest`, but it never waits: of a device's tensor it takes only the shape."""
    return digests([value], _ON_HOST)[0]


def digests(values: Iterable[Any], method: Method) -> list[int]:
    """The digest of each value."""
    each = [_pieces(value, method) for value in values]
    if method.on_device and (left := _tensors_among(each)):
        return _hashed(each, read(method.on_device, left))
    return _hashed(each, ())


class LateDigests:
    """The `PORTABLE` digests of values as they are now. Only `read` waits for a device."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._each = [_pieces(value, PORTABLE) for value in values]
        folds = _column_sums(_tensors_among(self._each))
        self.request: Request = elements, [one.clone() for one in folds]

    def read(self) -> list[int]:
        return _hashed(self._each, read(*self.request))


def tensor_digests(tensors: Sequence[torch.Tensor]) -> list[int]:
    """For each tensor, a digest of a few elements from all over it, alike on any device."""
    parts = [_parts(tensor) for tensor in tensors]
    data, found = iter(read(_few_elements, [one for own in parts for one in own])), []
    for own in parts:
        total = 0
        for _ in own:
            total = xxhash.xxh3_64_intdigest(next(data), total)
        found.append(total)
    return found


def request_for(values: Iterable[Any], *, whole: bool) -> Request:
    """What `digest`, or else `tensor_digests`, will read of those values that are tensors."""
    tensors = (one for one in values if isinstance(one, torch.Tensor))
    return folding.fold if whole else _few_elements, [part for t in tensors for part in _parts(t)]


def _parts(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """`dense_parts`, in less time for most tensors."""
    is_plain = type(tensor) in _PLAIN_TENSORS and tensor.layout is torch.strided
    is_dense = is_plain and not tensor.is_quantized and tensor.data_ptr()
    return (tensor,) if is_dense else dense_parts(tensor)


def _few_elements(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [
        one.as_strided((_FEW,), ((count // _FEW - 1) | 1,))
        if (count := one.numel()) >= _FEW and one.is_contiguous()
        else sample(one, _FEW)
        for one in tensors
    ]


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
    if not tensor.is_cpu:  # Sending it the indices would be a wait.
        return tensor.reshape(-1)[::stride].clone()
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
    if tensor.dtype in _FLOATS and tensor.is_contiguous() and not tensor.is_neg():
        return (tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor).numpy()
    return folding.as_bytes(tensor).numpy()


def _sampled_bytes(tensor: torch.Tensor) -> Any:
    if tensor.dtype is torch.float32 and not tensor.is_neg():
        # Each of torch's operations gives the GIL away, and a snapshot's writer then keeps it.
        values = tensor.numpy()
        flat = values.reshape(-1) if values.flags.c_contiguous else values.flat
        return flat[:: _stride(values.size, SAMPLE_SIZE)].tobytes()
    return _host_bytes(sample(tensor, SAMPLE_SIZE))


_column_sums = partial(folding.fold, rows=False)

WHOLE = Method(_host_bytes, folding.fold, True)
PORTABLE = Method(
    lambda tensor: folding.fold_on_host(_host_bytes(tensor), rows=False), _column_sums, True
)
"""It depends on every bit, and is the same on any device. It is for digests that are stored."""
SAMPLED = Method(_sampled_bytes, lambda some: [sample(one, SAMPLE_SIZE) for one in some], False)
_ON_HOST = SAMPLED._replace(on_device=None)


def _pieces(value: Any, method: Method) -> list[Any]:
    """The buffers to hash, and in their places among them the tensors that are on devices."""
    pieces: list[Any] = []
    _feed(pieces.append, value, method, ())
    return pieces


def _tensors_among(each: list[list[Any]]) -> list[torch.Tensor]:
    return [one.tensor for own in each for one in own if type(one) is _OnDevice]


def _hashed(each: list[list[Any]], of_tensors: Iterable[bytes]) -> list[int]:
    data, found = iter(of_tensors), []
    for pieces in each:
        hasher = xxhash.xxh3_64()
        for one in pieces:
            hasher.update(next(data) if type(one) is _OnDevice else one)
        found.append(hasher.intdigest())
    return found


def _feed(add: Callable[[Any], None], value: Any, method: Method, around: tuple[int, ...]) -> None:
    """`around` has the ids of the containers that hold the value, which may hold them in turn."""
    items: Any = ()
    whole = method.is_whole
    match value:
        case bytes() | bytearray():
            add(bytes(_thinned(value, len(value), whole)))
        case str() | int() | float() | complex() | np.generic() | None:
            add(repr(value).encode(errors="replace"))
        case torch.Tensor():
            for part in dense_parts(value):
                add(f"{part.dtype}{part.shape}".encode())
                if part.numel() and part.is_cpu:
                    add(method.on_host(part))
                elif part.numel() and method.on_device:
                    add(_OnDevice(part))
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
        _feed(add, item, method, (*around, id(value)))


def _thinned(items: Any, count: int, whole: bool) -> Any:
    return items if whole or count <= SAMPLE_SIZE else items[:: _stride(count, SAMPLE_SIZE)]
