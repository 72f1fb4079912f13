"""One training step: forward, backward and update."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from loops import gradients
from loops.engine.batch_stream import MicroBatches
from loops.engine.in_order import InOrder
from loops.engine.logs import Logs
from loops.engine.loss import (
    Loss,
    LossWeights,
    Output,
    Precision,
    Sums,
    Total,
    as_output,
    autocast,
    autocast_dtype,
)
from loops.engine.numerics import LossScaler, NonFiniteCheck
from loops.engine.optimizers import Optimizers
from loops.metrics import Accumulators
from loops.runtime.device import Device, Number
from loops.runtime.ranks import GradientSync, RankGroup
from tensorstore_fmt.internal import local_shard

Closure = Callable[[], Any]


class StepResult(NamedTuple):
    """What a step found, and whether it changed the weights."""

    sums: Sums
    """The step's losses times their weights, and those weights, over all ranks."""
    finite: bool = True
    updated: bool = True
    overflowed: bool = False
    """An update was left out, because its gradients were not finite."""


class TrainingStep:
    """Makes one update from a step's micro-batches, on any device and any number of ranks."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Optimizers,
        device: Device,
        ranks: RankGroup,
        loss_weights: LossWeights,
        *,
        precision: Precision,
        transforms: Sequence[gradients.Transform],
        skips: bool = False,
        metrics: Accumulators | None = None,
        in_order: InOrder | None = None,
    ) -> None:
        """With `in_order`, that sums over the ranks, and `ranks` is this process alone."""
        gradients.check(transforms, optimizers.all_parameters)
        self.model, self.optimizers = model, optimizers
        self.device, self.ranks = device.where, ranks
        self.loss_weights, self._keeper = loss_weights, device
        self.logs = Logs()
        """The latest step's."""
        self.gradient_norm: Number | None = None
        """The latest step's before the transforms. Without any, it is not measured."""
        self.micro_batch = 0
        """The one that is under way."""
        self.check = NonFiniteCheck(skips=skips)
        self.scaler = LossScaler(self.device, enabled=autocast_dtype(precision) == torch.float16)
        self.autocast = autocast(self.device, precision)
        self._sync = GradientSync(model)
        self._transforms: dict[str | None, Sequence[gradients.Transform]] = {None: transforms}
        for key, named in optimizers.parameters.items():
            self._transforms[key] = gradients.restricted(transforms, named)
        self._metrics, self._in_order = metrics, in_order
        self._hides_dropout = device.hides_dropout_state(model)
        self._searching = [one for one in optimizers.by_name.values() if _needs_closure(one)]
        if self._searching and self.scaler.enabled:
            raise ValueError(
                f"{type(self._searching[0]).__name__} evaluates the loss several times in a step, "
                "which float16's loss scaler cannot follow. Use bfloat16 or float32."
            )

    def begin(self) -> None:
        """Forget what the step before has measured."""
        self.logs, self.gradient_norm = Logs(), None

    def renew_dropout(self) -> None:
        """cuDNN's dropout state is in no snapshot, so each step seeds it anew."""
        if self._hides_dropout:
            self._keeper.renew_dropout_state()

    def run(self, loss: Loss, micro_batches: MicroBatches, step: int) -> StepResult:
        """Update by the mean of the losses, each by its weight, over all batches and ranks."""
        self.begin()
        spare = micro_batches.again() if self._searching else None
        sums, factor = self._accumulate(loss, micro_batches, counts=True)
        finite = self.check.passes(sums.loss, step + 1)
        if not finite or sums.weight == 0:
            return StepResult(sums, finite, updated=False)
        closure = None if spare is None else self._closure(loss, spare, sums)
        updated = self.update(None, factor, closure) and self.scaler.adjust()
        return StepResult(sums, finite, updated, overflowed=not updated)

    def _accumulate(
        self, loss: Loss, micro_batches: MicroBatches, *, counts: bool
    ) -> tuple[Sums, float]:
        """Forward and backward. Gives the sums, and the factor that the gradients still lack."""
        batches, real = micro_batches[:2]

        def forward(index: int) -> Output:
            self.micro_batch = index
            with self.autocast():
                return as_output(loss(self.model, batches[index]))

        if self._in_order is not None:
            if not real:
                self.scaler.scale(torch.zeros((), device=self.device))  # It starts on first use.
            parameters = list(self.optimizers.all_parameters.values())
            logs = self.logs if counts else None
            return self._in_order.accumulate(
                micro_batches, parameters, forward, self.backward, logs
            )
        count, own = len(batches), Sums()
        self.renew_dropout()
        for index, batch in enumerate(batches):
            with self._sync.no_sync() if index < count - 1 else nullcontext():
                output = forward(index)
                weight = self.loss_weights.weight(output, batch) if index < real else 0.0
                own.add(self.loss_weights.weighted(output.loss, weight), weight)
                if index == 0:
                    # The total weight is not known yet. This guess keeps the gradients at their
                    # usual size, which float16 needs, and is right for batches of equal weight.
                    guess = count * self.ranks.sum(weight)[0] or 1.0
                is_total = isinstance(output, Total)
                self.backward(output.loss, weight if is_total else weight * self.ranks.size / guess)
            if counts and index < real:
                self.update_metrics(output)
                self.log(output.logs, weight)
        sums = self.over_ranks(own)
        return sums, 1.0 if count == 1 or is_total else guess / (sums.weight or 1.0)

    def is_finite_again(self, loss: Loss, micro_batches: MicroBatches) -> bool:
        """Repeat the forward and backward passes of a step that has made no update."""
        return math.isfinite(self._accumulate(loss, micro_batches.again(), counts=False)[0].loss)

    def _closure(self, loss: Loss, micro_batches: MicroBatches, first: Sums) -> Closure:
        """For an optimizer such as LBFGS. Its first call finds the gradients there already."""
        pending = [first]

        def closure() -> torch.Tensor:
            if not pending:
                self.optimizers.zero_grad()
                sums, factor = self._accumulate(loss, micro_batches.again(), counts=False)
                self._transform(None, factor)
                pending.append(sums)
            return torch.tensor(pending.pop().mean(), dtype=torch.float64)

        return closure

    def backward(self, loss: torch.Tensor, share: float, **options: Any) -> None:
        """Add the gradients of `share` times the loss."""
        if share:
            self.scaler.scale(loss if share == 1 else loss * share).backward(**options)
        elif self.ranks.size > 1:
            # The other ranks wait for this one's gradients, and a mean over no items has NaN.
            if not loss.requires_grad:
                trained = (one for one in self.model.parameters() if one.requires_grad)
                loss = torch.stack([one.sum().float() for one in trained]).sum()
            with _zero_gradients(loss):
                self.scaler.scale(loss).backward(**options)

    def update(
        self, only: str | None = None, factor: float = 1.0, closure: Closure | None = None
    ) -> bool:
        """Step every optimizer, or one, on the gradients times `factor`. False if it could not."""
        everything = self.optimizers
        chosen = list(everything.by_name.values()) if only is None else [everything.by_name[only]]
        if self.scaler.enabled:
            self.scaler.unscale(chosen)
        elif self.check.skips and not _are_finite(self._parameters(only)):
            return False
        if (found := self._transform(only, factor)) is not None:
            norm, before = self._keeper.keep(found), self.gradient_norm
            self.gradient_norm = norm if before is None else (before**2 + norm**2) ** 0.5
        if closure is None:
            return self.scaler.step(chosen)
        for optimizer in chosen:
            optimizer.step(closure) if optimizer in self._searching else optimizer.step()
        return True

    def _parameters(self, only: str | None) -> dict[str, torch.Tensor]:
        return self.optimizers.all_parameters if only is None else self.optimizers.parameters[only]

    def _transform(self, only: str | None, factor: float) -> torch.Tensor | None:
        parameters = self._parameters(only)
        if factor != 1 and (found := _gradients(parameters)):
            torch._foreach_mul_(found, factor)
        return gradients.apply(self._transforms[only], parameters)

    def update_metrics(self, output: Output) -> None:
        if self._metrics:
            self._metrics.update("training", output.predictions, output.targets)

    def log(self, values: Mapping[str, Any] | None, weight: float) -> None:
        if values:
            self.logs.log(values, weight, self._keeper)

    def over_ranks(self, sums: Sums) -> Sums:
        if self.ranks.size == 1:
            return sums
        if type(sums.loss) is float:
            return Sums(*self.ranks.sum(sums.loss, sums.weight))
        self.ranks.add_up(total := sums.loss.clone())
        return Sums(total, self.ranks.sum(sums.weight)[0])


@contextmanager
def _zero_gradients(loss: torch.Tensor) -> Iterator[None]:
    """Every node of the backward pass gets zeros, whatever the one before it has given."""

    def zeros(given: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(None if one is None else torch.zeros_like(one) for one in given)

    left: list[Any] = [loss.grad_fn]
    seen = {None}
    with ExitStack() as stack:
        while left:
            if (node := left.pop()) not in seen:
                seen.add(node)
                stack.callback(node.register_prehook(zeros).remove)
                left += (following for following, _ in node.next_functions)
        yield


def _needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _are_finite(parameters: dict[str, torch.Tensor]) -> bool:
    norms = gradients.norms(parameters)
    return not norms or bool(torch.stack([*norms.values()]).isfinite().all())


def _gradients(parameters: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    return [local_shard(p.grad) for p in parameters.values() if p.grad is not None]
