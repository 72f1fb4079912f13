"""Everything that has state during a run, put together from the arguments of `fit`."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import nn

from loops.engine.arguments import Arguments
from loops.engine.batch_stream import BatchStream
from loops.engine.evaluation import BatchNormPass, Inference, Validation
from loops.engine.extras import Extras, Listeners
from loops.engine.learning_rates import LearningRates
from loops.engine.loss import LossWeights, Sums, autocast
from loops.engine.optimizers import Optimizers
from loops.engine.step import TrainingStep
from loops.engine.weights import Weights
from loops.errors import notify
from loops.listeners import default_listeners
from loops.machine.plans import SWA, StopCriteria
from loops.machine.transitions import Rules
from loops.metrics import Accumulators
from loops.runtime.ranks import is_parallel, joined, launched_size, place
from loops.runtime.settings_text import plain_config
from loops.runtime.wrappers import Modes
from loops.snapshots.snapshotter import Snapshots, Snapshotter
from tensorstore_fmt.internal import KINDS, LoopRecord, Progress


class TrainingState:
    """The model, optimizers, data, sums and progress of a run. `stack` undoes their set-up."""

    def __init__(self, given: Arguments, stack: ExitStack) -> None:
        self.arguments = given
        self.rules = Rules(
            given.plan._phases, given.stop or StopCriteria(), given.validation is not None
        )
        self.progress = Progress()
        self.config = plain_config(given.config)
        self.extras = Extras(given.extras)
        self._set_up_model(stack)
        self._set_up_data(stack)
        self._set_up_step()
        self.epoch_sums, self.sums_at_last_row = Sums(), Sums()
        listeners = default_listeners() if given.listeners is None else given.listeners
        self.listeners = Listeners(listeners, self.ranks.rank, self.snapshotter)
        self._check_averaging()

    def record(self, left_out: Iterable[str] = ()) -> LoopRecord:
        phases = tuple(phase.kind for phase in self.rules.phases)
        kind = next(kind for kind, its_phases in KINDS.items() if its_phases == phases)
        return LoopRecord(kind, self.progress, tuple(left_out))

    def _set_up_model(self, stack: ExitStack) -> None:
        given = self.arguments
        optimizers = given.optimizer
        by_name = (
            {"main": optimizers} if isinstance(optimizers, torch.optim.Optimizer) else optimizers
        )
        if given.step is not None and launched_size() > 1 and not is_parallel(given.model):
            raise ValueError(
                "With a custom step on several ranks, wrap each module that the step calls in "
                "DistributedDataParallel or fully_shard."
            )
        self.device = place(given.model, given.device, by_name.values(), self.extras.modules())
        self.model, self.ranks = stack.enter_context(joined(given.model, self.device))
        self.modes = Modes(self.model)
        stack.callback(self.modes.restore)
        frozen = self.modes.start_training()
        if dropouts := sum(isinstance(m, nn.Dropout) and m.p > 0 for m in frozen):
            notify(
                f"{dropouts} dropout layers are in evaluation mode, and stay so. If they should "
                "drop out, call model.train() first."
            )
        optimized = [p for o in by_name.values() for g in o.param_groups for p in g["params"]]
        self.weights = Weights(self.model, optimized, self.ranks)
        names: dict[int, str] = {}
        for name, parameter in [
            *self.weights.parameters.items(),
            *self.extras.parameters().items(),
        ]:
            names.setdefault(id(parameter), name)
        self.optimizers = Optimizers(by_name, names)
        stack.callback(self.optimizers.release)
        if self.ranks.size > 1 and self.extras.unshared_ids() & set(map(id, optimized)):
            raise ValueError(
                "The optimizer trains parameters in extras=, whose gradients the ranks would not "
                "share. Make them part of the model."
            )
        self.batch_norm = BatchNormPass(self.model, self.ranks)

    def _set_up_data(self, stack: ExitStack) -> None:
        given, ranks = self.arguments, self.ranks
        self.batches = BatchStream("training", given.train_loader, given.seed, self.device, ranks)
        stack.callback(self.batches.close)
        length = self.batches.length
        self.steps_an_epoch = length and -(-length // given.accumulate)
        self.rates = LearningRates(self.optimizers, self.steps_an_epoch)
        self.metrics = Accumulators(given.metrics or {})
        precision = autocast(self.device, given.precision)
        self.loss_weights = LossWeights(
            self.device, needs_weights=given.accumulate > 1 or ranks.size > 1
        )
        loss = given.validation_loss or given.loss
        key = (given.seed, ranks.rank)
        self.inference = None if loss is None else Inference(self.model, loss, precision, key)
        self.validation: Validation | None = None
        if given.validation is not None and self.inference is not None:
            batches = BatchStream("validation", given.validation, given.seed, self.device, ranks)
            stack.callback(batches.close)
            if batches.loader is self.batches.loader:
                raise ValueError("One ResumableLoader cannot serve both training and validation.")
            self.validation = Validation(
                batches, self.inference, self.loss_weights, self.metrics, ranks
            )

    def _set_up_step(self) -> None:
        given = self.arguments
        self.snapshotter: Snapshotter | None = None
        if (options := given.snapshots) is not None:
            options = options if isinstance(options, Snapshots) else Snapshots(options)
            self.snapshotter = Snapshotter(options, self.ranks)
        self.step = TrainingStep(
            self.model,
            self.optimizers,
            self.device,
            self.ranks,
            self.loss_weights,
            precision=given.precision,
            transforms=given.gradients,
            skips=given.non_finite == "skip",
            metrics=self.metrics,
            snapshotter=self.snapshotter,
        )

    def _check_averaging(self) -> None:
        phase = self.rules.phases[-1]
        if not isinstance(phase, SWA):
            return
        if self.batch_norm.layers and self.inference is None:
            raise ValueError("With a custom step, SWA's batch-norm pass needs validation_loss=.")
        planned = phase._averages_planned(self.steps_an_epoch)
        if planned == 0 or (planned is None and phase.average_every_steps is None):
            raise ValueError(phase._never_averages())
        if planned == 1:
            notify(
                "The SWA phase will average a single model. Make it longer, or its cycle shorter."
            )
