"""A tensor's checksum in torch's own operations, so that any device can compute it."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_FOLD_WORDS = 1024
_FOLD_BYTES_AT_A_TIME = 64 << 20


def fold(tensor: torch.Tensor) -> torch.Tensor:
    """8 KiB that depend on all of a tensor's bytes, computed on the device that holds it.

    Rows of 64-bit words are added up, each times an odd number of its own. Integer sums are the
    same in any order, and a change to any one word changes its column's sum.
    """
    import torch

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
    import torch

    # One element counts as contiguous whatever its stride, which a view refuses.
    plain = tensor.resolve_conj().resolve_neg().contiguous()
    return plain.as_strided((plain.numel(),), (1,)).view(torch.uint8)
