"""Finding the tensors in which training has put NaN or an infinity."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from loops.runtime.digests import dense_parts
from loops.runtime.readback import Request, read

Named = Iterable[tuple[str, Any]]
_INFINITE, _NAN = 1, 2


class FiniteGuard:
    """Knows what was not finite at the start, such as a mask, and names what has got worse."""

    def __init__(self, at_start: Named = ()) -> None:
        self._at_start = _not_finite(at_start)

    def offenders(self, tensors: Named) -> list[str]:
        found = _not_finite(tensors).items()
        return [name for name, level in found if level > self._at_start.get(name, 0)]

    @staticmethod
    def request(tensors: Named) -> Request:
        """What `offenders` reads from devices."""
        return _largest, [one for _, one in tensors if one.numel()]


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
    named = [(name, one) for name, one in tensors if one.numel()]
    # On the host a sum is the quickest pass. Only one that is not finite needs a closer look.
    sums = [one.sum() for _, one in named if one.is_cpu]
    are_finite = iter(torch.stack(sums).isfinite().tolist() if sums else ())
    named = [(name, one) for name, one in named if not (one.is_cpu and next(are_finite))]
    largest = np.frombuffer(b"".join(read(_largest, [one for _, one in named])), np.float32)
    return {
        name: _NAN if math.isnan(number) else _INFINITE
        for (name, _), number in zip(named, largest.tolist(), strict=True)
        if not math.isfinite(number)
    }


def _largest(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """For each, a float32 that is NaN, infinite or finite as its largest magnitude is."""
    groups: dict[Any, list[int]] = {}
    for number, tensor in enumerate(tensors):
        groups.setdefault((tensor.device, tensor.dtype), []).append(number)
    found: dict[int, torch.Tensor] = {}
    for own in groups.values():
        norms = torch.stack(torch._foreach_norm([tensors[number] for number in own], math.inf))
        found |= zip(own, norms.masked_fill(norms.isfinite(), 0).float().split(1), strict=True)
    return [found[number] for number in range(len(tensors))]
