"""Short numbers that stand for values, so that two attempts at a run can be compared."""

import array
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from loops.runtime.reachable import reachable
from tensorstore_fmt.internal import generator_state, is_generator, local_shard

SAMPLE_SIZE = 1024
_FOLD_WORDS = 1024
_FOLD_BYTES_AT_A_TIME = 64 << 20

ReadTensor = Callable[[torch.Tensor], Any]


def digest(value: Any) -> int:
    """Depends on every bit of the value. It waits for a device that holds part of it."""
    return _digest(value, _all_bytes, whole=True)


def sampled_digest(value: Any) -> int:
    """Looks at no more than `SAMPLE_SIZE` elements of each tensor or sequence."""
    return _digest(value, lambda tensor: _host_bytes(sample(tensor, SAMPLE_SIZE)), whole=False)


def host_digest(value: Any) -> int:
    """As `sampled_digest`, but it never waits: of a device's tensor it takes only the shape."""

    def read(tensor: torch.Tensor) -> Any:
        return _host_bytes(sample(tensor, SAMPLE_SIZE)) if tensor.is_cpu else b""

    return _digest(value, read, whole=False)


def chained(before: int, following: int) -> int:
    """The digest of a sequence, from that of its start and that of one more item."""
    return xxhash.xxh3_64_intdigest(following.to_bytes(8, "little"), before)


def sample(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """Up to `size` elements of a dense tensor, spread over all of it."""
    count = tensor.numel()
    if count <= size:
        return tensor.reshape(-1)
    # An odd stride does not stay in one column.
    stride = -(-count // size) | 1
    if tensor.is_contiguous():
        return tensor.view(-1)[::stride]
    return tensor[torch.unravel_index(torch.arange(0, count, stride), tensor.shape)]


def dense_parts(tensor: Any) -> list[torch.Tensor]:
    """The plain tensors that hold this rank's elements of any kind of tensor."""
    tensor = local_shard(tensor).detach()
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


def fold(tensor: torch.Tensor) -> torch.Tensor:
    """8 KiB that depend on all of a tensor's bytes, computed on the device that holds it.

    Rows of 64-bit words are added up, each times an odd number of its own. Integer sums are the
    same in any order, and a change to any one word changes its column's sum.
    """
    data, row_bytes = as_bytes(tensor), 8 * _FOLD_WORDS
    total = torch.zeros(_FOLD_WORDS, dtype=torch.int64, device=data.device)
    for start in range(0, len(data), _FOLD_BYTES_AT_A_TIME):
        part = data[start : start + _FOLD_BYTES_AT_A_TIME]
        rows = torch.cat([part, part.new_zeros(-len(part) % row_bytes)]).view(torch.int64)
        rows = rows.view(-1, _FOLD_WORDS)
        first = start // row_bytes
        numbers = torch.arange(first, first + len(rows), device=data.device)
        # A product keeps only the low bits, so the high ones are first mixed into those.
        rows ^= (rows >> 32) & 0xFFFFFFFF
        total += rows.mul_(((2 * numbers + 1) * 0x5851F42D4C957F2D)[:, None]).sum(0)
    return total


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Its elements in row-major order. Those of a contiguous tensor are not copied."""
    # One element counts as contiguous whatever its stride, which a view refuses.
    plain = tensor.resolve_conj().resolve_neg().contiguous()
    return plain.as_strided((plain.numel(),), (1,)).view(torch.uint8)


def _host_bytes(tensor: torch.Tensor) -> Any:
    return as_bytes(tensor).cpu().numpy()


def _all_bytes(tensor: torch.Tensor) -> Any:
    return _host_bytes(tensor if tensor.is_cpu else fold(tensor))


def _digest(value: Any, read: ReadTensor, *, whole: bool) -> int:
    hasher = xxhash.xxh3_64()
    for piece in _pieces(value, read, whole, ()):
        hasher.update(piece)
    return hasher.intdigest()


def _pieces(value: Any, read: ReadTensor, whole: bool, around: tuple[int, ...]) -> Iterator[Any]:
    """`around` has the ids of the containers that hold the value, which may hold them in turn."""

    def thinned(items: Any, count: int) -> Any:
        return items if whole or count <= SAMPLE_SIZE else items[:: -(-count // SAMPLE_SIZE) | 1]

    def of_items(items: Any) -> Iterator[Any]:
        for item in () if id(value) in around else items:
            yield from _pieces(item, read, whole, (*around, id(value)))

    match value:
        case torch.Tensor():
            for part in dense_parts(value):
                yield f"{part.dtype}{part.shape}".encode()
                if part.numel():
                    yield read(part)
        case np.ndarray():
            elements = np.asarray(thinned(value.flat, value.size))
            yield from (
                of_items(elements.tolist()) if value.dtype == object else [elements.tobytes()]
            )
        case bytes() | bytearray():
            yield thinned(value, len(value))
        case str() | int() | float() | complex() | np.generic() | None:
            yield repr(value).encode(errors="replace")
        case Mapping():
            yield from of_items(sorted(value.items(), key=lambda item: repr(item[0])))
        case list() | tuple():
            items = thinned(value, len(value))
            yield b"[%d" % len(value)
            if set(map(type, items)) == {int} and -(1 << 63) <= min(items) <= max(items) < 1 << 63:
                yield array.array("q", items)
            else:
                yield from of_items(items)
        case random.SystemRandom():
            yield value.randbytes(8)
        case _ if is_generator(value):
            yield from of_items([generator_state(value)])
        case _:
            yield from of_items([part for _, part in reachable(value, "")])
