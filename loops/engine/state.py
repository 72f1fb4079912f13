"""All the state that a run makes of the arguments of `fit`."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from loops.data.loader import TurnTakingLoader
from loops.engine.arguments import Arguments
from loops.engine.batch_stream import BatchStream, TurnTakingStream
from loops.engine.copies import Weights
from loops.engine.evaluation import BatchNormPass, Inference, Validation
from loops.engine.extras import Extras
from loops.engine.in_order import InOrder, alike_on_all_ranks, refuse_layers
from loops.engine.listeners import Listeners, is_built_in
from loops.engine.logs import Logs
from loops.engine.loss import LossWeights, Sums, autocast, autocast_dtype
from loops.engine.optimizers import Optimizers
from loops.engine.rates import LearningRates
from loops.engine.skipping import SkippedSteps
from loops.engine.step import TrainingStep
from loops.errors import notify
from loops.listeners import default_listeners
from loops.machine.plans import SWA, Simple, StopCriteria
from loops.machine.transitions import Rules
from loops.metrics import Accumulators
from loops.metrics.accumulators import RunningStates
from loops.runtime.device import place
from loops.runtime.modes import Modes, Switches
from loops.runtime.ranks import RankGroup, is_parallel, joined, launched_size
from loops.runtime.rng import ScopedRng, Seed, draw_seed, next_seed, preserved
from loops.snapshots.curve import StepCurve
from loops.snapshots.descriptions import plain_config
from loops.snapshots.options import as_options
from loops.state.objects import UserObjects, by_kind, has_state
from tensorstore_fmt.internal import LoopRecord, Progress


class TrainingState:
    """The model, optimizers, data, sums and progress of a run. `stack` undoes their set-up."""

    def __init__(self, given: Arguments, stack: ExitStack) -> None:
        self.arguments = given
        self.ranks_alike = given.global_accumulate is not None
        """The ranks share out the micro-batches of one process, and differ in nothing else."""
        self.batches_a_step = given.global_accumulate or given.accumulate
        self.options = as_options(given.snapshots)
        self.rules = Rules(
            given.plan._phases,
            given.stop or StopCriteria(),
            given.validation is not None,
            int(self.options.keep_best or 0) if self.options else 0,
        )
        self.ema_warms_up = getattr(self.rules.phases[0], "ema_warmup", None) is not False
        self.skips = SkippedSteps(given.skip_steps)
        self.progress, self.curve = Progress(), StepCurve()
        self.config = plain_config(given.config)
        self.extras = Extras(given.extras)
        self._set_up_model(stack)
        self.seeds_generators = given.seed is not None or self.ranks_alike or self.ranks.size > 1
        """Otherwise training draws from the script's own generators, as a plain loop does."""
        self.seed = Seed(self._chosen_seed())
        self._set_up_data(stack)
        if self.seeds_generators:
            stack.enter_context(preserved())
        self.objects = self._objects()
        self._set_up_step()
        self.epoch_sums, self.sums_at_last_row = Sums(), Sums()
        self.epoch_logs, self.row_logs = Logs(), Logs()
        listeners = default_listeners() if given.listeners is None else given.listeners
        self.listeners = Listeners(listeners, self.seed, self.ranks.rank, self._modules.values())
        self._check_averaging()

    def record(self, left_out: Iterable[str] = ()) -> LoopRecord:
        return LoopRecord.of([phase.kind for phase in self.rules.phases], self.progress, left_out)

    def _chosen_seed(self) -> int:
        if self.arguments.seed is not None:
            return operator.index(self.arguments.seed)
        # A run with generators of its own moves the script's on, so that the next run differs.
        return self.ranks.broadcast(draw_seed() if self.seeds_generators else next_seed())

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
        modules = {"model": given.model, **self.extras.nested_modules()}
        if self.ranks_alike:
            refuse_layers(modules)
        self.device = place(
            given.model,
            given.device,
            optimizers=by_name.values(),
            companions=self.extras.modules(),
        )
        self.model, self.ranks = stack.enter_context(
            joined(given.model, self.device.where, wrap=not self.ranks_alike)
        )
        self.distinct_ranks = RankGroup() if self.ranks_alike else self.ranks
        """The ranks with generators and totals of their own. Ranks that are alike count as one."""
        if self.ranks_alike:
            stack.enter_context(alike_on_all_ranks(modules, self.ranks, self.device))
        self._modules = modules
        self.modes = Modes(self.model)
        stack.callback(self.modes.restore)
        optimized = [p for o in by_name.values() for g in o.param_groups for p in g["params"]]
        self.modes.start_training(one for one in optimized if one.requires_grad)
        self.modes.report()
        self.switches = Switches(modules, self.modes)
        self.running_states = RunningStates(modules)
        last = self.rules.phases[-1]
        is_plain = isinstance(last, Simple) and not (last.restore_best or last.ema)
        self.weights = Weights(
            self.model,
            optimized,
            self.ranks,
            keeps_copies=given.validation is not None or not is_plain,
            is_saved=self.options is not None,
            leaves_out=self.options is not None and self.options.skip_frozen,
        )
        names: dict[int, str] = {}
        for name, parameter in [
            *self.weights.parameters.items(),
            *self.extras.parameters().items(),
        ]:
            names.setdefault(id(parameter), name)
        # They are found state, as a loss's own weights are. If all are, the model is another one.
        for one in optimized if any(id(one) in names for one in optimized) else ():
            names.setdefault(id(one), f"outside.{len(names)}")
        self.optimizers = Optimizers(by_name, names)
        stack.callback(self.optimizers.release)
        if self.distinct_ranks.size > 1 and self.extras.unshared_ids() & set(map(id, optimized)):
            raise ValueError(
                "The optimizer trains parameters in extras=, whose gradients the ranks would not "
                "share. Make them part of the model."
            )
        self.batch_norm = BatchNormPass(self.model, self.distinct_ranks)
        if self.optimizers.with_modes and self.batch_norm.layers:
            notify(
                "A schedule-free optimizer is evaluated on other weights than it trains on, and "
                "the batch-norm statistics are those of training. Recompute them for the final "
                "model, as with torch.optim.swa_utils.update_bn."
            )

    def _objects(self) -> UserObjects:
        given, by_name = self.arguments, self.optimizers.by_name
        listeners = [one for one in given.listeners or () if not is_built_in(one)]
        code = {name: getattr(given, name) for name in ("loss", "step", "validation_loss", "plan")}
        return UserObjects(
            modules=self._modules,
            optimizers=by_name
            if isinstance(given.optimizer, Mapping)
            else {"optimizer": by_name["main"]},
            data=given.train_loader,
            code=by_kind(listeners) | code | {"gradients": list(given.gradients)},
            where_to_save="extras=",
            half_precision=autocast_dtype(given.precision) is not None,
            ignored=[given.validation, *(given.metrics or {}).values()],
            saved=[self.extras.values, *filter(has_state, listeners)],
            loaders=[self.batches.loader],
        )

    def _set_up_data(self, stack: ExitStack) -> None:
        given, ranks, where = self.arguments, self.distinct_ranks, self.device.where
        self.batches = self._stream("training", given.train_loader)
        stack.callback(self.batches.close)
        length = self.batches.length
        self.steps_an_epoch = length and -(-length // self.batches_a_step)
        self.rates = LearningRates(self.optimizers, self.steps_an_epoch)
        self.metrics = Accumulators(given.metrics or {}, where)
        if given.validation is not None and any(p.validate_every_steps for p in self.rules.phases):
            self.metrics._also_under("training", "recent")
        precision = autocast(where, given.precision)
        self.loss_weights = LossWeights(
            self.device, needs_weights=self.batches_a_step > 1 or ranks.size > 1
        )
        self.in_order: InOrder | None = None
        if self.ranks_alike:
            self.in_order = InOrder(
                self._modules, self.ranks, self.device, self.loss_weights, self.metrics, self.seed
            )
        loss = given.validation_loss or given.loss
        self.inference = (
            None if loss is None else Inference(self.model, loss, precision, self.seed, ranks.rank)
        )
        self.validation: Validation | None = None
        if given.validation is not None and self.inference is not None:
            # Whether a run validates must not change what its training draws.
            key = self.seed.value, "validation"
            batches = ScopedRng().call(key, self._stream, "validation", given.validation)
            stack.callback(batches.close)
            if batches.loader is self.batches.loader:
                raise ValueError("One ResumableLoader cannot serve both training and validation.")
            self.validation = Validation(
                batches,
                self.inference,
                self.loss_weights,
                self.metrics,
                ranks,
                self.device,
                self.in_order,
            )

    def _stream(self, name: str, data: Iterable[Any]) -> BatchStream:
        seed, where = self.arguments.seed, self.device.where
        if self.ranks_alike:
            return TurnTakingStream(name, TurnTakingLoader(data, seed), seed, where, self.ranks)
        return BatchStream(name, data, seed, where, self.ranks)

    def _set_up_step(self) -> None:
        given = self.arguments
        self.step = TrainingStep(
            self.model,
            self.optimizers,
            self.device,
            self.distinct_ranks,
            self.loss_weights,
            precision=given.precision,
            transforms=given.gradients,
            skips=given.non_finite == "skip",
            metrics=self.metrics,
            in_order=self.in_order,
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
