"""A loss function: what it gives back, the precision that it runs in, and its weight in a mean."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from loops.batches import AmbiguousBatchSize, batch_size
from loops.errors import notify
from loops.runtime.device import Device, Number
from loops.runtime.readback import numbers


@dataclass(frozen=True, slots=True)
class Output:
    """What a loss function can return in place of a bare scalar.

    Args:
        loss: The batch's loss, as a mean over `weight` items.
        weight: How many samples or tokens that is a mean of. Gradient accumulation, epoch means and
            ranks all combine by it. The default is the batch's size.
        predictions, targets: What the metrics are computed from.
        logs: Further numbers by name, such as the loss's terms. They are averaged by the same
            weight, and shown beside the metrics.
    """

    loss: torch.Tensor
    weight: float | torch.Tensor | None = None
    predictions: Any = None
    targets: Any = None
    logs: Mapping[str, float | torch.Tensor] | None = None


@dataclass(frozen=True, slots=True)
class Total(Output):
    """A loss that is a sum over its batch, with a weight of 1. A step adds these up."""


Loss = Callable[[Any, Any], torch.Tensor | Output]


def as_output(value: object) -> Output:
    """What a loss function returned, checked."""
    output = value if isinstance(value, Output) else Output(value)  # type: ignore[arg-type]
    loss = output.loss
    if not isinstance(loss, torch.Tensor):
        raise TypeError(f"The loss is {kind_of(loss)}. Return a scalar tensor or a loops.Output.")
    if loss.numel() != 1:
        raise ValueError(
            f"The loss has shape {tuple(loss.shape)}, and must be a scalar: the mean over the "
            "batch, as in loss.mean()."
        )
    if output.logs is not None and not isinstance(output.logs, Mapping):
        raise TypeError(f"Output.logs is {kind_of(output.logs)}. Give a dict of numbers by name.")
    return output


def kind_of(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a {type(value).__name__}"


Precision = str | torch.dtype | None
_DTYPES = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16}


def autocast_dtype(precision: Precision) -> torch.dtype | None:
    name = str(precision or "float32").removeprefix("torch.")
    if name not in _DTYPES:
        raise ValueError(f"precision is {precision!r}; it must be one of {', '.join(_DTYPES)}.")
    return _DTYPES[name]


def autocast(
    device: torch.device, precision: Precision
) -> Callable[[], AbstractContextManager[Any]]:
    dtype = autocast_dtype(precision)
    return nullcontext if dtype is None else partial(torch.autocast, device.type, dtype)


class LossWeights:
    """Turns an `Output` into numbers.

    A weight is read at once, since a batch of weight 0 must not reach the backward pass.
    """

    def __init__(self, device: Device, *, needs_weights: bool) -> None:
        self._device, self._needs_weights = device, needs_weights
        self._told = False

    def weight(self, output: Output, batch: Any) -> float:
        weight = output.weight
        if weight is None:
            return self._size(batch)
        if isinstance(weight, torch.Tensor) and weight.numel() != 1:
            raise ValueError(
                f"Output.weight has shape {tuple(weight.shape)}, and must be one number: how "
                "many samples or tokens the loss is a mean of."
            )
        if not 0 <= (number := float(weight)) < math.inf:
            raise ValueError(f"Output.weight is {number}; it must be finite, and 0 or more.")
        return number

    def _size(self, batch: Any) -> float:
        try:
            return float(batch_size(batch))
        except AmbiguousBatchSize as error:
            if self._needs_weights:
                raise
            if not self._told:
                self._told = True
                notify(f"Mean losses count every batch alike. {error}")
            return 1.0

    def weighted(self, loss: torch.Tensor, weight: float) -> Number:
        """loss·weight. A mean over no items is NaN, and counts as nothing."""
        return self._device.keep(loss) * weight if weight else self._device.keep(loss.new_zeros(()))


@dataclass
class Sums:
    """A running weighted sum of losses."""

    loss: Number = 0.0
    weight: float = 0.0

    def add(self, loss: Number, weight: float) -> None:
        self.loss, self.weight = self.loss + loss, self.weight + weight

    def read(self) -> tuple[float, float]:
        return numbers([self.loss])[0], float(self.weight)

    def unread_mean(self) -> Number | None:
        """The mean, which stays on the device. It is None where nothing was counted."""
        return self.loss / self.weight if self.weight else None

    def mean(self) -> float:
        loss, weight = self.read()
        return loss / weight if weight else math.nan
