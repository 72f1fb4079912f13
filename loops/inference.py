"""Evaluating and predicting, and training on a single batch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from loops import gradients as transforms
from loops.batches import to_device
from loops.engine.batch_stream import BatchStream, MicroBatches
from loops.engine.evaluation import Inference, Validation
from loops.engine.loss import (
    Loss,
    LossWeights,
    Output,
    Precision,
    as_output,
    autocast,
    autocast_dtype,
)
from loops.engine.optimizers import Optimizers
from loops.engine.step import TrainingStep
from loops.errors import Diverged
from loops.metrics import Accumulators
from loops.runtime.device import place
from loops.runtime.modes import Modes, evaluating
from loops.runtime.ranks import RankGroup, joined
from loops.runtime.rng import Seed, next_seed
from loops.runtime.wrappers import bare_name
from tensorstore_fmt.internal import Score

Device = str | torch.device | None
Forward = Callable[[Any, Any], Any]


def evaluate(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    loss: Loss,
    metrics: Mapping[str, Any] | None = None,
    seed: int | None = None,
    device: Device = None,
    precision: Precision = None,
) -> Score:
    """Validate a model as `fit` does. On several ranks, they divide the data among them.

    Args:
        model, loss, metrics, seed, device, precision: As for `fit`. The script's generators stay
            as they are.
        loader: The batches to validate on.

    Returns:
        An object with the weighted mean `loss`, and a dict of `metrics`.
    """
    placed = place(model, device)
    target = placed.where
    with ExitStack() as stack:
        _, ranks = stack.enter_context(joined(model, target, wrap=False))
        seed = ranks.broadcast(next_seed()) if seed is None else seed
        stack.enter_context(evaluating(model))
        validation = Validation(
            stack.enter_context(closing(BatchStream("evaluation", loader, seed, target, ranks))),
            Inference(model, loss, autocast(target, precision), Seed(seed), ranks.rank),
            LossWeights(placed, needs_weights=ranks.size > 1),
            Accumulators(metrics or {}, target),
            ranks,
            placed,
        )
        validation.start()
        return validation.finish()


def _usual_forward(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    if isinstance(batch, tuple | list):
        return model(*(batch[:-1] if len(batch) > 1 else batch))
    return model(batch)


def predict(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    forward: Forward | None = None,
    device: Device = None,
    precision: Precision = None,
) -> list[Any]:
    """Run a model in evaluation mode on every batch.

    Args:
        model, device, precision: As for `fit`.
        loader: An iterable of batches.
        forward: A function of (model, batch). Without it, a dict is given as keyword arguments, and
            a tuple loses its last item, the targets, unless that is its only one.

    Returns:
        The model's output for each batch, on the CPU.
    """
    target, call = place(model, device).where, forward or _usual_forward
    with evaluating(model), autocast(target, precision)():
        return [to_device(call(model, to_device(batch, target)), "cpu") for batch in loader]


def predict_batch(
    model: nn.Module, batch: Any, *, forward: Forward | None = None, precision: Precision = None
) -> Any:
    """Run a model in evaluation mode on one batch.

    Args:
        model, forward, precision: As for `predict`.
        batch: It is moved to the model's device.

    Returns:
        The model's output, which stays on the device.
    """
    target = place(model, None).where
    with evaluating(model), autocast(target, precision)():
        return (forward or _usual_forward)(model, to_device(batch, target))


def validate_batch(
    model: nn.Module, batch: Any, *, loss: Loss, precision: Precision = None
) -> Output:
    """Compute one batch's loss in evaluation mode.

    Args:
        model, loss, precision: As for `fit`.
        batch: It is moved to the model's device.

    Returns:
        An `Output`.
    """
    return as_output(predict_batch(model, batch, forward=loss, precision=precision))


def train_batch(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: Any,
    *,
    loss: Loss,
    gradients: Sequence[transforms.Transform] = (),
    precision: Precision = None,
) -> Output:
    """Make one optimizer step from one batch.

    Args:
        model, optimizer, loss, gradients, precision: As for `fit`, but without "float16".
        batch: It is moved to the model's device.

    Returns:
        An `Output` with the loss from before the update.

    Raises:
        Diverged: If the loss is not finite. No update is made then.
    """
    if autocast_dtype(precision) == torch.float16:
        raise ValueError("float16 needs a loss scaler that lasts between steps: use fit or Run.")
    target, modes = place(model, None), Modes(model)
    names = {id(p): bare_name(model, name) for name, p in model.named_parameters()}
    optimizers = Optimizers({"main": optimizer}, names)
    weights = LossWeights(target, needs_weights=False)
    step = TrainingStep(
        model, optimizers, target, RankGroup(), weights, precision=precision, transforms=gradients
    )
    outputs: list[Output] = []

    def whole_batch(model: nn.Module, batch: Any) -> Output:
        outputs.append(output := as_output(loss(model, batch)))
        if not output.loss.isfinite():
            raise Diverged(f"The loss is {output.loss.item()}, so no update was made.")
        return replace(output, weight=1.0)

    modes.start_training(one for one in optimizers.all_parameters.values() if one.requires_grad)
    try:
        optimizer.zero_grad()
        step.run(whole_batch, MicroBatches([to_device(batch, target.where)], 1), 0)
    finally:
        modes.restore()
    return replace(outputs[0], loss=outputs[0].loss.detach())
