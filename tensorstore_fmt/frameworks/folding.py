"""Checksums that any device can compute, and fetching many small tensors with one wait.

A tensor's bytes are taken as rows of 64-bit words. Its fold is the sum of each column, the sum of
each row, and the bytes after the last whole row. Integer sums are the same in any order, and need
no memory beside the tensor. No change to three words or fewer keeps all of them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

_ROW_WORDS = 1021  # A prime, so that a matrix's own columns do not line up with these.
_ROW_BYTES = 8 * _ROW_WORDS
OWN_FOLD_BYTES = 2 * _ROW_BYTES + 64
"""A tensor of fewer bytes is its own fold."""
_BYTES_STACKED = 32 << 20


def fold(tensors: Sequence[torch.Tensor], *, rows: bool = True) -> list[torch.Tensor]:
    """Each tensor's fold, on its device. Those of one size are folded together.

    Without `rows`, the rows' sums are left out. That takes one pass, and misses a swap of two rows.
    """
    import torch

    found, alike = list(tensors), defaultdict(list)
    for number, tensor in enumerate(tensors):
        if tensor.nbytes < OWN_FOLD_BYTES:
            found[number] = as_bytes(tensor)
        else:
            alike[tensor.device, tensor.nbytes].append(number)
    for (_, size), numbers in alike.items():
        end, count = size - size % _ROW_BYTES, max(1, _BYTES_STACKED // size)
        for some in (numbers[at : at + count] for at in range(0, len(numbers), count)):
            data = [as_bytes(tensors[number]) for number in some]
            aligned = (one.clone() if one.storage_offset() % 8 else one for one in data)
            words = [one[:end].view(torch.int64) for one in aligned]
            stacked = (torch.cat(words) if words[1:] else words[0]).view(len(some), -1, _ROW_WORDS)
            sums = [stacked.sum(axis).view(torch.uint8) for axis in (1, 2)[: 1 + rows]]
            rests = torch.stack([one[end:] for one in data])
            for number, own in zip(some, torch.cat([*sums, rests], 1), strict=True):
                found[number] = own
    return found


def fold_on_host(memory: Any, *, rows: bool = True) -> bytes:
    """What `fold` gives for a tensor that has the bytes of this buffer."""
    import numpy as np

    data = np.frombuffer(memory, np.uint8)
    if len(data) < OWN_FOLD_BYTES:
        return data.tobytes()
    end = len(data) - len(data) % _ROW_BYTES
    words = data[:end].view(np.uint64).reshape(-1, _ROW_WORDS)
    sums = (np.add.reduce(words, axis) for axis in (0, 1)[: 1 + rows])
    return b"".join([*sums, data[end:].data])


def to_host(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    """The bytes of each of these vectors, with one wait for each device."""
    import torch

    groups: dict[Any, dict[Any, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, tensor in enumerate(tensors):
        groups[tensor.device][tensor.dtype].append(number)
    found = [b""] * len(tensors)
    for by_dtype in groups.values():
        joined = [as_bytes(torch.cat([tensors[n] for n in own])) for own in by_dtype.values()]
        data, start = torch.cat(joined).cpu().numpy().tobytes(), 0
        for number in (number for own in by_dtype.values() for number in own):
            found[number] = data[start : (start := start + tensors[number].nbytes)]
    return found


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Its elements in row-major order. Those of a contiguous tensor are not copied."""
    import torch

    # One element counts as contiguous whatever its stride, which a view refuses.
    plain = tensor.resolve_conj().resolve_neg().contiguous()
    return plain.as_strided((plain.numel(),), (1,)).view(torch.uint8)
