"""`supervised`: the loss for a criterion, which is weighted by what that takes its mean over."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from loops.batches import on_host
from loops.engine.loss import Loss, Output, Total, kind_of
from loops.metrics.accuracy import mark_as_logits

_OVER_CLASSES = {F.cross_entropy, F.nll_loss}
_OVER_ELEMENTS = {
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.soft_margin_loss, F.kl_div),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.poisson_nll_loss),
}


def supervised(criterion: Callable[[Any, Any], torch.Tensor]) -> Loss:
    """The loss for batches of (inputs, targets): `criterion(model(inputs), targets)`.

    Several inputs can stand before the targets. If the criterion gives the result of one of
    torch's own, a batch weighs as much as the targets that count in it, without padding and by
    their classes' weights. Otherwise it weighs as much as its samples. With
    `reduction="sum"`, the gradients of a step's micro-batches are added up.

    Args:
        criterion: A function of (predictions, targets), such as `F.cross_entropy`.

    Returns:
        A function for `loss=`.
    """

    def loss(model: Any, batch: Any) -> Output:
        if not isinstance(batch, (tuple, list)) or len(batch) < 2:
            found = f"a dict of {list(batch)}" if isinstance(batch, Mapping) else kind_of(batch)
            raise TypeError(
                f"supervised() needs batches of (inputs, targets), and this one is {found}. "
                "For other batches, give loss= a function of (model, batch)."
            )
        *inputs, targets = batch
        predictions = model(*inputs)
        with _Means() as means:
            mean = criterion(predictions, targets)
        if means.takes_logits:
            mark_as_logits(predictions)
        if any(one is mean for one in means.totals):
            return Total(mean, 1, predictions, targets)
        return Output(mean, means.count_of(mean), predictions, targets)

    return loss


class _Means(TorchFunctionMode):
    """Notes the calls of torch's criteria, whatever module or function they are wrapped in."""

    def __init__(self) -> None:
        self._calls: list[tuple[torch.Tensor, Any, Any, Mapping[str, Any]]] = []
        self.totals: list[torch.Tensor] = []
        self.takes_logits = False

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = function(*arguments, **options or {})
        if options and options.get("reduction") == "sum":
            self.totals.append(result)
        if function in _OVER_CLASSES or function in _OVER_ELEMENTS:
            self._calls.append((result, function, arguments, options))
            self.takes_logits |= function is F.binary_cross_entropy_with_logits
        return result

    def count_of(self, mean: torch.Tensor) -> float | torch.Tensor | None:
        """What the sum was divided by, if this is the result of one of those calls."""
        for result, function, (scores, targets, *_), options in self._calls:
            if result is not mean or options.get("reduction") != "mean":
                continue
            if function in _OVER_ELEMENTS:
                return max(scores.numel(), targets.numel())  # type: ignore[no-any-return]
            if targets.is_floating_point():
                return scores.numel() // scores.shape[min(1, scores.ndim - 1)]  # type: ignore[no-any-return]
            if (weights := options.get("weight")) is not None:
                counts = targets != options["ignore_index"]
                return (weights[targets.long() * counts] * counts).sum()  # type: ignore[no-any-return]
            return int(torch.count_nonzero(on_host(targets) != options["ignore_index"]))
        return None
