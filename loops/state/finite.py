"""Finding the tensors in which training has put NaN or an infinity."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from loops.runtime.digests import dense_parts

Named = Iterable[tuple[str, Any]]
_INFINITE, _NAN = 1, 2


class FiniteGuard:
    """Knows what was not finite at the start, such as a mask, and names what has got worse."""

    def __init__(self, at_start: Named = ()) -> None:
        self._at_start = _not_finite(at_start)

    def offenders(self, tensors: Named) -> list[str]:
        found = _not_finite(tensors).items()
        return [name for name, level in found if level > self._at_start.get(name, 0)]


def floats_in(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """The plain tensors that hold this rank's floating-point numbers in a state dict."""
    if isinstance(value, torch.Tensor):
        is_plain = type(value) is torch.Tensor and value.layout is torch.strided
        for part in [value] if is_plain and not value.is_meta else dense_parts(value):
            if (kind := part.dtype).itemsize > 1 and (kind.is_floating_point or kind.is_complex):
                yield name, part
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from floats_in(item, f"{name}.{key}")


@torch.no_grad()
def _not_finite(tensors: Named) -> dict[str, int]:
    by_device: dict[torch.device, list[tuple[str, torch.Tensor]]] = {}
    for name, tensor in tensors:
        by_device.setdefault(tensor.device, []).append((name, tensor))
    found = {}
    for group in by_device.values():
        # A sum is the quickest pass over a tensor. Only one that overflows needs a closer look.
        are_finite = torch.stack([tensor.sum() for _, tensor in group]).isfinite().tolist()
        for (name, tensor), is_finite in zip(group, are_finite, strict=True):
            if not is_finite and not tensor.isfinite().all():
                found[name] = _NAN if tensor.isnan().any() else _INFINITE
    return found
