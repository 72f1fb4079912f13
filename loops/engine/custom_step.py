"""A step that the user writes, which calls `backward` and `update` itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from loops.engine.batch_stream import MicroBatches
from loops.engine.loss import Output, Sums, as_output
from loops.engine.step import StepResult, TrainingStep


class Context:
    """What a custom step is given: `step(context, batch)` calls `backward` and `update` itself.

    The step may return a loss or an `Output`, for the curve and the metrics. Otherwise the step's
    loss is the sum of those that it gave to `backward`.

    Attributes:
        model: The run's model.
        optimizers: Its optimizers by name. A single one is called "main".
        step: The steps completed so far.
        epoch: The epoch in progress, from 0.
    """

    model: nn.Module
    optimizers: Mapping[str, torch.optim.Optimizer]
    step: int
    epoch: int

    def __init__(self, owner: TrainingStep, batches: MicroBatches, step: int, epoch: int) -> None:
        self.model, self.optimizers = owner.model, owner.optimizers.by_name
        self.step, self.epoch = step, epoch
        self._owner, self._batches = owner, batches
        self._losses: list[Output] = []
        self._logged: list[Mapping[str, Any]] = []
        self._finite, self._in_range, self._updated, self._stale = True, True, False, False
        self._has_tried = False

    def backward(self, loss: torch.Tensor | Output, **options: Any) -> None:
        """Add a loss's gradients. The first call after an `update` clears all earlier ones.

        Args:
            loss: A scalar, or an `Output` with its weight.
            **options: For `Tensor.backward`, such as `retain_graph=True`.

        Raises:
            Diverged: If the loss is not finite, unless the run skips such steps.
        """
        owner, output = self._owner, as_output(loss)
        if self._stale:
            self._in_range &= owner.scaler.adjust()
            owner.optimizers.zero_grad()
            self._stale = False
        self._losses.append(output)
        sums, weight = self._sum(output)
        self._finite &= owner.check.passes(sums.loss, self.step + 1)
        with torch.autocast(owner.device.type, enabled=False):
            share = weight * owner.ranks.size / (sums.weight or 1.0)
            if sums.weight:
                owner.backward(output.loss, share, **options)

    def update(self, name: str | None = None) -> None:
        """Apply the gradient transforms, and make an optimizer step.

        Args:
            name: The optimizer to step. The default is all of them.

        Raises:
            KeyError: If there is no optimizer of that name.
        """
        owner = self._owner
        if name is not None and name not in self.optimizers:
            raise KeyError(f"There is no optimizer {name!r}, only {', '.join(self.optimizers)}.")
        self._stale = self._has_tried = True
        if self._finite:
            with torch.autocast(owner.device.type, enabled=False):
                self._updated |= owner.update(name)
            # Autocast would go on using its casts of the old weights.
            torch.clear_autocast_cache()

    def log(self, **values: float | torch.Tensor) -> None:
        """Report numbers, as `Output.logs` does. They count by the step's weight.

        Args:
            **values: Numbers, or tensors of one element, by name.
        """
        self._logged.append(values)

    def _sum(self, output: Output) -> tuple[Sums, float]:
        owner, batches = self._owner, self._batches
        weight = owner.loss_weights.weight(output, batches.batches[0]) if batches.real else 0.0
        weighted = owner.loss_weights.weighted(output.loss, weight)
        return owner.over_ranks(Sums(weighted, weight)), weight

    def _result(self, returned: object) -> StepResult:
        owner = self._owner
        if returned is not None:
            output = as_output(returned)
        elif self._losses:
            total = sum(given.loss.detach() for given in self._losses)
            output = Output(torch.as_tensor(total), self._losses[0].weight)
        else:
            raise ValueError("The step neither called context.backward(loss) nor returned a loss.")
        if self._batches.real:
            owner.update_metrics(output)
        sums, weight = self._sum(output)
        outputs = {id(one): one for one in (*self._losses, output)}.values()
        for values in (*self._logged, *(one.logs for one in outputs)):
            owner.log(values, weight)
        finite = self._finite and owner.check.passes(sums.loss, self.step + 1)
        in_range = owner.scaler.adjust() and self._in_range
        updated = self._updated and in_range
        return StepResult(sums, finite, updated, overflowed=self._has_tried and not updated)


Step = Callable[[Context, Any], torch.Tensor | Output | None]


def run_custom(
    owner: TrainingStep, function: Step, batches: MicroBatches, step: int, epoch: int
) -> StepResult:
    context = Context(owner, batches, step, epoch)
    owner.begin()
    owner.renew_dropout()
    with owner.autocast():
        returned = function(context, batches.batches[0])
    return context._result(returned)
