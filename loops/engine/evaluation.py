"""Passes that do not train: validation, and the batch-norm pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from loops.engine.batch_stream import BatchStream, MicroBatches
from loops.engine.in_order import InOrder, Terms
from loops.engine.logs import Logs
from loops.engine.loss import Loss, LossWeights, Output, Sums, as_output
from loops.metrics import Accumulators
from loops.runtime.device import Device
from loops.runtime.ranks import RankGroup
from loops.runtime.rng import ScopedRng, Seed
from loops.runtime.wrappers import bare_modules
from tensorstore_fmt.internal import Score


@dataclass(frozen=True)
class Inference:
    """Calls the loss without gradients, and without drawing from the training generators."""

    model: nn.Module
    loss: Loss
    autocast: Callable[[], AbstractContextManager[Any]]
    seed: Seed
    rank: int
    rng: ScopedRng = field(default_factory=ScopedRng)

    def __call__(self, batch: Any, number: int) -> Output:
        with torch.no_grad(), self.autocast():
            key = self.seed.value, self.rank, "inference", number
            return as_output(self.rng.call(key, self.loss, self.model, batch))


@dataclass
class Validation:
    """One pass over the validation data, a batch at a time, so that a snapshot can fall in it."""

    batches: BatchStream
    inference: Inference
    loss_weights: LossWeights
    metrics: Accumulators
    ranks: RankGroup
    device: Device
    in_order: InOrder | None = None
    sums: Sums = field(default_factory=Sums)
    logs: Logs = field(default_factory=Logs)

    def start(self) -> None:
        # Always the same pass, so that two validations differ only by their weights.
        self.batches.start_pass(0)
        self.sums = Sums()
        self.logs.clear()
        self.metrics.reset("validation")

    def next_batch(self) -> bool:
        """Validate one more batch. False if there was none."""
        group = self.batches.take_round()
        if group is None:
            return False
        if (in_order := self.in_order) is not None:

            def terms(batch: Any, number: int) -> tuple[Any, ...]:
                return Terms(
                    in_order, self.inference(batch, number + 1), batch, "validation"
                ).read()

            in_order.add(in_order.each(group, terms), self.sums, self.logs)
            return True
        batch = group.batches[0]
        output = self.inference(batch, self.batches.groups)
        if group.real:
            weight = self.loss_weights.weight(output, batch)
            self.sums.add(self.loss_weights.weighted(output.loss, weight), weight)
            self.logs.log(output.logs, weight, self.device)
            if self.metrics:
                self.metrics.update("validation", output.predictions, output.targets)
        return True

    def finish(self) -> Score:
        """Validate the batches that are left."""
        while self.next_batch():
            pass
        return self.score()

    def load_sums(self, shares: list[tuple[float, float]]) -> None:
        self.sums = Sums()
        for share in shares:
            self.sums.add(*share)

    def score(self) -> Score:
        loss = Sums(*self.ranks.sum(*self.sums.read())).mean()
        return Score(loss, metric_values(self.metrics, "validation", self.logs, self.ranks))


def metric_values(
    metrics: Accumulators, key: str, logs: Logs, ranks: RankGroup
) -> dict[str, float]:
    """The metrics and the logged values, over all ranks."""
    values = metrics.compute(key, (lambda sums: [*ranks.sum(*sums)]) if ranks.size > 1 else None)
    logs.require_other_names(values)
    return values | logs.means_over(ranks)


def _batch_norm_layers(model: nn.Module) -> dict[str, Any]:
    once = {id(module): (name, module) for name, module in bare_modules(model)}
    return {
        name: module
        for name, module in once.values()
        if isinstance(module, _NormBase) and module.track_running_stats
    }


class BatchNormPass:
    """Recomputes batch-norm statistics for averaged weights, in a pass that can be interrupted.

    It sums each batch's statistics outside the layers, where DDP does not overwrite them.
    """

    def __init__(self, model: nn.Module, ranks: RankGroup) -> None:
        self._norms, self._ranks = _batch_norm_layers(model), ranks
        self.sums: dict[str, torch.Tensor] = {}
        """For each layer, rows of: weighted means, weighted variances, weights, batches."""

    @property
    def layers(self) -> dict[str, Any]:
        """Those whose running statistics move in the mode that they are in now."""
        return {
            name: one for name, one in self._norms.items() if one.training and one.momentum != 0
        }

    def measure(
        self, group: MicroBatches, count: int, inference: Inference, in_order: InOrder | None
    ) -> None:
        """Add one round of batches. `count` is that of the groups so far."""
        if in_order is None:
            with self._measuring(self.sums if group.real else {}):
                inference(group.batches[0], count)
            return

        def of_batch(batch: Any, number: int) -> dict[str, torch.Tensor]:
            sums: dict[str, torch.Tensor] = {}
            with self._measuring(sums):
                inference(batch, number + 1)
            return {name: found.cpu() for name, found in sums.items()}

        for sums in in_order.each(group, of_batch):
            _add(self.sums, sums)

    @contextmanager
    def _measuring(self, sums: dict[str, torch.Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            # Compiled code would not call hooks that were added after it was compiled.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for name, layer in self.layers.items():
                stack.callback(setattr, layer, "momentum", layer.momentum)
                layer.momentum = 1.0
                stack.enter_context(layer.register_forward_hook(partial(_measure, sums, name)))
            yield

    def load_sums(self, shares: list[dict[str, torch.Tensor]]) -> None:
        self.sums = {}
        for share in shares:
            _add(self.sums, share)

    @torch.no_grad()
    def finish(self) -> None:
        for name, layer in self.layers.items():
            mean = layer.running_mean
            sums = self.sums.get(name, torch.zeros(4, len(mean), dtype=torch.float64))
            if self._ranks.size > 1:
                sums = sums.to(mean.device, copy=True)
                self._ranks.add_up(sums)
            # A layer that no batch reached keeps the statistics that it has.
            if sums[2, 0] > 0:
                mean.copy_(sums[0] / sums[2])
                layer.running_var.copy_(sums[1] / sums[2])
                layer.num_batches_tracked.fill_(int(sums[3, 0]))
        self.sums = {}


def _measure(
    sums: dict[str, torch.Tensor], name: str, layer: Any, inputs: Any, output: torch.Tensor
) -> None:
    mean = layer.running_mean
    wide = torch.float32 if mean.device.type == "mps" else torch.float64
    ones = torch.ones_like(mean, dtype=wide)
    size = output.numel() // mean.numel()
    found = torch.stack([mean * ones * size, layer.running_var * ones * size, ones * size, ones])
    _add(sums, {name: found})


def _add(sums: dict[str, torch.Tensor], more: dict[str, torch.Tensor]) -> None:
    for name, found in more.items():
        sums[name] = sums[name].to(found) + found if name in sums else found
