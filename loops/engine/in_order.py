"""`global_accumulate`: results that do not depend on the number of ranks.

The ranks take a step's micro-batches in rounds, one each. A micro-batch runs under generators
seeded from its number, and starts from the step's buffers. Whatever it adds to a sum, every rank
adds in the micro-batches' order, since a sum of floats depends on its order.

The global generators are seeded anew for each turn, so a listener or an optimizer draws the same on
every rank, and a snapshot holds nothing that belongs to one rank.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from loops.batches import to_device
from loops.engine.batch_stream import MicroBatches
from loops.engine.logs import Logs
from loops.engine.loss import LossWeights, Output, Sums, Total
from loops.errors import notify
from loops.metrics import Accumulators
from loops.runtime import wrappers
from loops.runtime.device import Device
from loops.runtime.digests import dense_parts
from loops.runtime.ordered_sum import Flat, OrderedSum
from loops.runtime.ranks import RankGroup
from loops.runtime.rng import ScopedRng, Seed
from tensorstore_fmt.internal import is_dtensor

T = TypeVar("T")


class Terms:
    """What one batch adds to the loss, the logged values and the metrics."""

    def __init__(self, owner: "InOrder", output: Output, batch: Any, key: str | None) -> None:
        """Without the metrics' `key`, only the loss counts."""
        self.weight = weight = owner.loss_weights.weight(output, batch)
        self._sums = Sums(owner.loss_weights.weighted(output.loss, weight), weight)
        self._logs, self._metrics = Logs(), owner.metrics._empty()
        if key is not None:
            self._logs.log(output.logs, weight, owner.device)
            if self._metrics:
                self._metrics.update(key, output.predictions, output.targets)

    def read(self) -> tuple[Any, ...]:
        """As values for the other ranks. This waits for the device."""
        metrics = to_device(self._metrics.state_dict(), "cpu")
        return self._sums.read(), self._logs.state_dict(), metrics


class InOrder:
    """Runs a step's micro-batches, or a round of a pass that does not train, on all ranks."""

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        ranks: RankGroup,
        device: Device,
        loss_weights: LossWeights,
        metrics: Accumulators,
        seed: Seed,
    ) -> None:
        self.device, self.loss_weights, self.metrics = device, loss_weights, metrics
        self._ranks, self._seed, self._rng = ranks, seed, ScopedRng()
        self._layers = list(dict.fromkeys(m for one in modules.values() for m in one.modules()))
        self._sum = OrderedSum(ranks)
        self._before, self._after = Flat(), Flat()
        if unmergeable := metrics._unmergeable():
            raise _refusal(
                f"the metric {unmergeable[0]!r}, whose states torchmetrics cannot merge",
                "Set `full_state_update = False` in its class if its updates are independent, or "
                "compute it after the run, with loops.evaluate.",
            )

    def accumulate(
        self,
        group: MicroBatches,
        parameters: Sequence[torch.Tensor],
        forward: Callable[[int], Output],
        backward: Callable[[torch.Tensor, float], None],
        logs: Logs | None,
    ) -> tuple[Sums, float]:
        """Leave the gradients in `parameters`. Gives the sums, and the factor that they lack.

        `forward` takes an index into this rank's batches. Without `logs`, no metric is updated.
        """
        ranks, (epoch, first) = self._ranks, group.place
        terms: dict[int, Terms] = {}
        guesses: list[float] = []

        def guess(weight: float) -> float:
            """The step's total weight if all weigh as much as the first. float16 needs that."""
            if not guesses:
                guesses.append(group.total * ranks.sum(weight)[0] or 1.0)
            return guesses[0]

        def run(index: int, number: int) -> None:
            output = forward(index)
            key = None if logs is None else "training"
            terms[number] = own = Terms(self, output, group.batches[index], key)
            share = own.weight / guess(own.weight * (number == first))
            with self._sum.taking():
                backward(output.loss, 1.0 if isinstance(output, Total) else share)

        self._sum.start(parameters)
        self._before.copy(self._buffers())
        self._after.fit(self._buffers())
        numbers = range(first, first + group.total)
        for index, start in enumerate(range(0, group.total, ranks.size)):
            if index < group.real:
                number = group.numbers[index]
                key = self._seed.value, "micro-batch", epoch, number
                self._rng.call(key, run, index, number)
                if number == first:
                    self._after.copy(self._buffers())
                self._before.copy_to(self._buffers())
            guess(0.0)  # A rank without a micro-batch takes part in that sum too.
            self._sum.end_round([one % ranks.size for one in numbers[start : start + ranks.size]])
        for flat in self._after.flats:
            ranks.overwrite(flat, first % ranks.size)
        self._after.copy_to(self._buffers())
        self._sum.finish()
        sums = Sums()
        self.add(self._of_all_ranks({n: one.read() for n, one in terms.items()}), sums, logs)
        return sums, guess(0.0) / (sums.weight or 1.0)

    def each(self, group: MicroBatches, work: Callable[[Any, int], T]) -> list[T]:
        """`work(batch, number)` for all ranks' batches, in order. The buffers stay as they are."""
        self._before.copy(self._buffers())
        found = {}
        for number, batch in zip(group.numbers, group.batches, strict=True):
            found[number] = work(batch, number)
            self._before.copy_to(self._buffers())
        return self._of_all_ranks(found)

    def add(self, terms: list[tuple[Any, ...]], sums: Sums, logs: Logs | None) -> None:
        for losses, logged, metrics in terms:
            sums.add(*losses)
            self.metrics._add(metrics)
            if logs is not None:
                logs.add_plain(logged)

    def _of_all_ranks(self, own: dict[int, T]) -> list[T]:
        found = {number: one for each in self._ranks.gather(own) for number, one in each.items()}
        return [found[number] for number in sorted(found)]

    def _buffers(self) -> list[torch.Tensor]:
        return wrappers.saved_buffers(self._layers)


def refuse_layers(modules: Mapping[str, nn.Module]) -> None:
    """Refuse a model that computes differently on another number of ranks."""
    for root, model in modules.items():
        if any(map(is_dtensor, model.parameters())) or any(
            type(layer).__name__ == "FullyShardedDataParallel" for layer in model.modules()
        ):
            raise _refusal(
                "FSDP or another sharded model, whose sums depend on the number of ranks",
                "Give the model unsharded, or use accumulate= and keep the number of ranks.",
            )
        if any(replica.static_graph for replica in wrappers.replicas(model)):
            raise _refusal("DDP's static_graph", "Give the model without the DDP wrapper.")
        for path, layer in wrappers.bare_modules(model, root):
            if problem := _problem(layer):
                raise _refusal(f"{path}, which {problem[0]}", problem[1])


def _problem(layer: nn.Module) -> tuple[str, str] | None:
    if isinstance(layer, nn.SyncBatchNorm):
        return (
            "is a SyncBatchNorm and so mixes the ranks' batches",
            "Use plain batch norm, which normalizes each micro-batch, or group norm.",
        )
    if hasattr(type(layer), "metric_state"):
        return "is a metric that would see one rank's batches", "Give it in metrics=."
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.weight.requires_grad:
        if layer.sparse:
            return "has sparse gradients", "Make it with sparse=False."
        if layer.max_norm is not None:
            return "changes its weights in the forward pass", "Make it without max_norm."
    return None


def _refusal(what: str, advice: str) -> ValueError:
    return ValueError(f"global_accumulate cannot give the same bits with {what}. {advice}")


@contextmanager
def alike_on_all_ranks(
    modules: Mapping[str, nn.Module], ranks: RankGroup, device: Device
) -> Iterator[None]:
    """Start all ranks from rank 0's tensors, with one count of threads and with DDP held back."""
    for module in modules.values():
        for tensor in (*module.parameters(), *module.buffers()):
            for part in dense_parts(tensor) if tensor.device == device.where else ():
                ranks.overwrite(part, 0)
    with ExitStack() as stack:
        for replica in (one for module in modules.values() for one in wrappers.replicas(module)):
            stack.enter_context(replica.no_sync())
            replica.require_forward_param_sync = False
        # torchrun sets this to 1 for several ranks on a machine, and leaves one rank all cores.
        chosen, threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0], 1
        if chosen.strip().isdigit():
            threads = max(1, int(chosen))
        elif torch.get_num_threads() > 1 and device.where.type == "cpu":
            notify(
                "global_accumulate computes on one thread, since the number of threads changes "
                "the bits. For more, set OMP_NUM_THREADS to the same number at every start."
            )
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        yield
