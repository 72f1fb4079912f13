"""Transforms of the gradients, applied in order just before each update.

A transform is any callable that takes the trained parameters by name and changes their `grad` in
place. None of these makes the host wait for the device. On sharded parameters the norms are those
of the whole tensors, so every rank must make the call.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch

from tensorstore_fmt.internal import is_dtensor

__all__ = [
    "ClipAverageNorm",
    "ClipGlobalNorm",
    "ClipNorm",
    "ClipValue",
    "Multiply",
    "Transform",
    "norms",
]

Parameters = Mapping[str, torch.Tensor]
Transform = Callable[[Parameters], None]


@dataclass(frozen=True)
class Multiply:
    """Multiplies some parameters' gradients by a number.

    Args:
        multipliers: Numbers by parameter name, or by a pattern such as "encoder.*". Several matches
            all apply, and a pattern that matches nothing is a `ValueError`.
    """

    multipliers: Mapping[str, float]

    def __call__(self, parameters: Parameters) -> None:
        self._check(parameters)
        for pattern, multiplier in self.multipliers.items():
            chosen = {name: parameters[name] for name in _matching(pattern, parameters)}
            for gradient in _gradients(chosen).values():
                _elements(gradient).mul_(multiplier)

    def _check(self, names: Collection[str]) -> None:
        for pattern in self.multipliers:
            if not _matching(pattern, names):
                raise ValueError(
                    f"The gradient multiplier for {pattern!r} matches no trained parameter. "
                    f"Their names begin: {', '.join(list(names)[:8])}."
                )


@dataclass(frozen=True)
class ClipValue:
    """Clips each element of every gradient.

    Args:
        low, high: The range to clamp it to, which must include 0.
    """

    low: float
    high: float

    def __post_init__(self) -> None:
        if not self.low <= 0 <= self.high or self.low == self.high:
            raise ValueError(f"{self} needs low <= 0 <= high, or a zero gradient would not stay 0.")

    def __call__(self, parameters: Parameters) -> None:
        if elements := [_elements(gradient) for gradient in _gradients(parameters).values()]:
            torch._foreach_clamp_min_(elements, self.low)
            torch._foreach_clamp_max_(elements, self.high)


@dataclass(frozen=True)
class ClipNorm:
    """Clips each parameter's gradient by its own norm.

    Args:
        limit: The largest norm.
    """

    limit: float

    def __post_init__(self) -> None:
        _require_positive(self, self.limit)

    def __call__(self, parameters: Parameters) -> None:
        _clip_each(parameters, lambda gradient: self.limit)


@dataclass(frozen=True)
class ClipAverageNorm:
    """Clips each parameter's gradient by its own norm, divided by its number of elements.

    Args:
        limit: The largest such quotient.
    """

    limit: float

    def __post_init__(self) -> None:
        _require_positive(self, self.limit)

    def __call__(self, parameters: Parameters) -> None:
        _clip_each(parameters, lambda gradient: self.limit * max(1, gradient.numel()))


@dataclass(frozen=True)
class ClipGlobalNorm:
    """Clips all gradients by their norm together, as `torch.nn.utils.clip_grad_norm_` does.

    Args:
        limit: The largest norm.
    """

    limit: float

    def __post_init__(self) -> None:
        _require_positive(self, self.limit)

    def __call__(self, parameters: Parameters) -> None:
        self._clip(parameters)

    def _clip(self, parameters: Parameters) -> torch.Tensor | None:
        if not (gradients := list(_gradients(parameters).values())):
            return None
        factor = _factor(norm := torch.linalg.vector_norm(_norms(gradients)), self.limit)
        by_kind = defaultdict(list)
        for elements in map(_elements, gradients):
            by_kind[elements.device, elements.dtype].append(elements)
        for (device, _), group in by_kind.items():
            torch._foreach_mul_(group, factor.to(device))
        return norm  # type: ignore[no-any-return]


def norms(parameters: Parameters) -> dict[str, torch.Tensor]:
    """Measure each gradient.

    Args:
        parameters: Parameters by name.

    Returns:
        The norm of each gradient there is, by name, on its device and in at least float32.
    """
    gradients = _gradients(parameters)
    if not gradients:
        return {}
    return dict(zip(gradients, _norms(list(gradients.values())).unbind(), strict=True))


def apply(transforms: Sequence[Transform], parameters: Parameters) -> torch.Tensor | None:
    """Run the transforms, and give the norm of all gradients before them, if there are any."""
    norm, rest = None, transforms
    if transforms and type(transforms[0]) is ClipGlobalNorm:
        norm, rest = transforms[0]._clip(parameters), transforms[1:]
    elif transforms and (found := [p.grad for p in parameters.values() if p.grad is not None]):
        # Coalescing a sparse gradient in place would change the order of the optimizer's sums.
        each = _norms([one.coalesce() if one.is_sparse else one for one in found])
        norm = torch.linalg.vector_norm(each)
    for transform in rest:
        transform(parameters)
    return norm


def check(transforms: Iterable[Transform], names: Collection[str]) -> None:
    """Raise now what the first update would raise for parameters of these names."""
    for transform in transforms:
        if not callable(transform):
            raise TypeError(
                f"A gradient transform must be callable, and {transform!r} is not. "
                "See loops.gradients, for example ClipGlobalNorm(1.0)."
            )
        if isinstance(transform, Multiply):
            transform._check(names)


def restricted(transforms: Iterable[Transform], names: Collection[str]) -> list[Transform]:
    """The transforms for one of several optimizers, without the multipliers of the others."""
    return [
        Multiply({key: m for key, m in transform.multipliers.items() if _matching(key, names)})
        if isinstance(transform, Multiply)
        else transform
        for transform in transforms
    ]


def _require_positive(transform: object, limit: float) -> None:
    if not 0 < limit < float("inf"):
        raise ValueError(f"{transform} needs a finite limit above 0.")


def _matching(pattern: str, names: Collection[str]) -> list[str]:
    return [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]


def _clip_each(parameters: Parameters, limit: Callable[[torch.Tensor], float]) -> None:
    if gradients := list(_gradients(parameters).values()):
        for gradient, norm in zip(gradients, _norms(gradients).unbind(), strict=True):
            elements = _elements(gradient)
            elements.mul_(_factor(norm, limit(gradient)).to(elements.device))


def _factor(norm: torch.Tensor, limit: float) -> torch.Tensor:
    # `limit / tensor` multiplies by a reciprocal, and would not give exactly 1 under the limit.
    return (norm / limit).clamp(min=1).reciprocal()


def _gradients(parameters: Parameters) -> dict[str, torch.Tensor]:
    """The gradients there are, with any sums that they still hold in parts carried out."""
    found = {}
    for name, parameter in parameters.items():
        gradient: Any = parameter.grad
        if gradient is None:
            continue
        if gradient.is_sparse:
            gradient = parameter.grad = gradient.coalesce()
        elif is_dtensor(gradient) and any(p.is_partial() for p in gradient.placements):
            like: Any = parameter
            gradient = parameter.grad = gradient.redistribute(placements=like.placements)
        found[name] = gradient
    return found


def _elements(gradient: Any) -> torch.Tensor:
    """The gradient's elements on this rank, as a real, dense tensor in the same memory."""
    elements: torch.Tensor = gradient
    if is_dtensor(gradient):
        elements = gradient.to_local()
    elif gradient.is_sparse:
        elements = gradient.values()
    return torch.view_as_real(elements) if elements.is_complex() else elements


def _norms(gradients: Sequence[Any]) -> torch.Tensor:
    elements = [_elements(gradient) for gradient in gradients]
    wide = any(part.dtype == torch.float64 for part in elements)
    each = list(torch._foreach_norm(elements, 2, dtype=torch.float64 if wide else torch.float32))
    by_layout = defaultdict(list)
    for index, gradient in enumerate(gradients):
        if is_dtensor(gradient):
            by_layout[gradient.device_mesh, gradient.placements].append(index)
    for (mesh, placements), indices in by_layout.items():
        squares = torch.stack([each[index] for index in indices]).square()
        # With CPU offloading the gradients are not where the mesh communicates.
        squares = squares.to(mesh.device_type)
        for dimension, placement in enumerate(placements):
            if not placement.is_replicate():
                torch.distributed.all_reduce(squares, group=mesh.get_group(dimension))
        for index, norm in zip(indices, squares.sqrt().unbind(), strict=True):
            each[index] = norm
    return torch.stack([norm.to(each[0].device) for norm in each])
