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
from loops.engine.optimizers import Optimizers
from loops.errors import diverged
from loops.metrics import Accumulators
from loops.runtime.device import Device, Number
from loops.runtime.ranks import GradientSync, RankGroup
from loops.runtime.readback import Request, numbers, request_for_numbers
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
        self._autocast = autocast(self.device, precision)
        self._sync = GradientSync(model)
        self._transforms: dict[str | None, Sequence[gradients.Transform]] = {None: transforms}
        for key, named in optimizers.parameters.items():
            self._transforms[key] = gradients.restricted(transforms, named)
        self._metrics, self._in_order = metrics, in_order
        self._renew = device.renew_dropout_state if device.hides_dropout_state(model) else None
        self._searching = [one for one in optimizers.by_name.values() if _needs_closure(one)]
        if self._searching and self.scaler.enabled:
            raise ValueError(
                f"{type(self._searching[0]).__name__} evaluates the loss several times in a step, "
                "which float16's loss scaler cannot follow. Use bfloat16 or float32."
            )

    def run(self, loss: Loss, micro_batches: MicroBatches, step: int) -> StepResult:
        """Update by the mean of the losses, each by its weight, over all batches and ranks."""
        self.logs, self.gradient_norm = Logs(), None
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
            with self._autocast():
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
        if self._renew is not None:
            self._renew()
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

    def run_custom(
        self, function: Step, batches: MicroBatches, step: int, epoch: int
    ) -> StepResult:
        """Let the user's function call `backward` and `update`, through a `Context`."""
        context, self.logs, self.gradient_norm = Context(self, batches, step, epoch), Logs(), None
        if self._renew is not None:
            self._renew()
        with self._autocast():
            returned = function(context, batches.batches[0])
        return context._result(returned)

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


class NonFiniteCheck:
    """Notices a loss that is NaN or infinite. On a GPU it keeps a flag there, to be read later."""

    def __init__(self, *, skips: bool) -> None:
        self.skips = skips
        self._first_bad: torch.Tensor | None = None

    def passes(self, loss: Number, step: int) -> bool:
        """Whether to make the update of this step, which is counted from 1."""
        if type(loss) is not float and not self.skips:
            bad = torch.where(loss.isfinite(), 0, step)
            first = self._first_bad
            self._first_bad = bad if first is None else torch.where(first > 0, first, bad)
            return True
        if math.isfinite(loss):
            return True
        if self.skips:
            return False
        raise diverged(f"The loss is {float(loss)} at step {step}.", step)

    def request(self) -> Request:
        """What `read_flag` reads."""
        return request_for_numbers([self._first_bad])

    def read_flag(self) -> None:
        first, self._first_bad = self._first_bad, None
        if first is not None and (step := int(*numbers([first]))):
            raise diverged(f"The loss is not finite at step {step}.", step)

    def forget(self) -> None:
        self._first_bad = None


class LossScaler:
    """Scales the loss for float16, and steps the optimizers whether or not it is enabled."""

    def __init__(self, device: torch.device, *, enabled: bool) -> None:
        self._device, self.enabled = device, enabled
        self.load_state_dict(None)

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        return self._scaler.scale(loss) if self.enabled else loss

    def unscale(self, optimizers: list[torch.optim.Optimizer]) -> None:
        for optimizer in filter(_has_gradients, optimizers):
            self._scaler.unscale_(optimizer)

    def step(self, optimizers: list[torch.optim.Optimizer]) -> bool:
        """False if float16 has had no gradient to step on."""
        for optimizer in optimizers:
            if not self.enabled:
                optimizer.step()
            elif _has_gradients(optimizer):
                self._scaler.step(optimizer)
                self._has_stepped = True
        return self._has_stepped or not self.enabled

    def adjust(self) -> bool:
        """Call once the gradients at hand are used up. False if an update overflowed in float16."""
        if not self._has_stepped:
            return True
        self._has_stepped = False
        scale = self._scaler.get_scale()
        self._scaler.update()
        return bool(self._scaler.get_scale() >= scale)

    def state_dict(self) -> dict[str, Any] | None:
        return dict(self._scaler.state_dict()) if self.enabled else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        # A new one, because after an error the old one may be in the middle of a step.
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=self.enabled)
        self._has_stepped = False
        if state:
            self._scaler.load_state_dict(state)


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


def _has_gradients(optimizer: torch.optim.Optimizer) -> bool:
    return any(p.grad is not None for group in optimizer.param_groups for p in group["params"])
