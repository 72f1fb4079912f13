"""A loss function: what it gives back, the precision that it runs in, and its weight in a mean."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from loops.batches import AmbiguousBatchSize, batch_size
from loops.errors import notify
from loops.runtime.device import Device, Number
from loops.runtime.wrappers import bare_modules

_IGNORED = -100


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


Loss = Callable[[Any, Any], torch.Tensor | Output]


def supervised(criterion: Callable[[Any, Any], torch.Tensor]) -> Loss:
    """The loss for batches of (inputs, targets): `criterion(model(inputs), targets)`.

    Several inputs can stand before the targets. Where the criterion is a mean over other items
    than the samples (tokens that are not padding, say), write a loss that returns an `Output`.

    Args:
        criterion: A function of (predictions, targets), such as `F.cross_entropy`.

    Returns:
        A function for `loss=`.
    """

    def loss(model: Any, batch: Any) -> Output:
        if not isinstance(batch, (tuple, list)) or len(batch) < 2:
            found = f"a dict of {list(batch)}" if isinstance(batch, Mapping) else _name(batch)
            raise TypeError(
                f"supervised() needs batches of (inputs, targets), and this one is {found}. "
                "For other batches, give loss= a function of (model, batch)."
            )
        *inputs, targets = batch
        predictions = model(*inputs)
        return Output(criterion(predictions, targets), None, predictions, targets)

    return loss


def causal_lm() -> Loss:
    """The loss of a language model that predicts each next token, weighted by tokens.

    A batch is a tensor of token ids, or a dict with `input_ids`. Tokens whose `labels` are -100 do
    not count, and without labels, nor do those whose `attention_mask` is 0. A model that takes
    `labels`, as those of Transformers do, computes the loss itself. Any other gives logits.
    Metrics get the logits as (tokens, classes).

    Returns:
        A function for `loss=`.
    """

    def loss(model: Any, batch: Any) -> Output:
        inputs = _token_inputs(batch)
        ids, labels = inputs["input_ids"], inputs.pop("labels", None)
        if labels is None:
            mask = inputs.get("attention_mask")
            labels = ids if mask is None else ids.masked_fill(mask == 0, _IGNORED)
        targets = F.pad(labels[:, 1:], (0, 1), value=_IGNORED).flatten().long()
        # Asking for the count before the forward pass is queued keeps the wait short.
        tokens = int((targets != _IGNORED).sum())
        if "labels" in inspect.signature(next(bare_modules(model))[1].forward).parameters:
            output = model(**inputs, labels=labels.long())
        else:
            output = model(inputs.pop("input_ids"), **inputs)
        found = output if isinstance(output, Mapping) else {"logits": output}
        logits, mean = found.get("logits"), found.get("loss")
        if logits is not None:
            # Prompt tuning puts positions of its own in front.
            logits = logits[:, -ids.shape[1] :].flatten(0, 1)
            mean = F.cross_entropy(logits.float(), targets) if mean is None else mean
        return Output(mean, tokens, logits, targets)  # type: ignore[arg-type]

    return loss


def _token_inputs(batch: Any) -> dict[str, Any]:
    one = batch[0] if isinstance(batch, tuple | list) and len(batch) == 1 else batch
    inputs = dict(one) if isinstance(one, Mapping) else {"input_ids": one}
    ids = inputs.get("input_ids")
    if not (isinstance(ids, torch.Tensor) and ids.ndim == 2 and not ids.is_floating_point()):
        found = f"a dict of {list(one)}" if isinstance(one, Mapping) else _name(one)
        raise TypeError(
            "causal_lm() needs token ids in an integer tensor of shape (batch, time), alone or as "
            f"a dict's input_ids, and this batch is {found}."
        )
    return inputs


def as_output(value: object) -> Output:
    """What a loss function returned, checked."""
    output = value if isinstance(value, Output) else Output(value)  # type: ignore[arg-type]
    loss = output.loss
    if not isinstance(loss, torch.Tensor):
        raise TypeError(f"The loss is {_name(loss)}. Return a scalar tensor or a loops.Output.")
    if loss.numel() != 1:
        raise ValueError(
            f"The loss has shape {tuple(loss.shape)}, and must be a scalar: the mean over the "
            "batch, as in loss.mean()."
        )
    if not isinstance(output.logs, Mapping | None):
        raise TypeError(f"Output.logs is {_name(output.logs)}. Give a dict of numbers by name.")
    return output


def _name(value: object) -> str:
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
    """Turns an `Output` into numbers. A weight is read at once, since it decides what is done."""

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
        return float(self.loss), float(self.weight)

    def mean(self) -> float:
        loss, weight = self.read()
        return loss / weight if weight else math.nan
