"""The arguments of `fit` with their checks, and all the state that a run makes of them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from loops.engine.batch_stream import BatchStream, TurnTakingStream
from loops.engine.evaluation import BatchNormPass, Inference, Validation
from loops.engine.extras import Extras, Listeners
from loops.engine.in_order import InOrder, alike_on_all_ranks, refuse_layers
from loops.engine.logs import Logs
from loops.engine.loss import Loss, LossWeights, Precision, Sums, autocast, autocast_dtype
from loops.engine.optimizers import LearningRates, Optimizers
from loops.engine.skipping import SkippedSteps
from loops.engine.step import Step, TrainingStep
from loops.engine.weights import Weights
from loops.errors import notify
from loops.events import Listener
from loops.gradients import Transform
from loops.listeners import default_listeners
from loops.machine.plans import SWA, Plan, Recovery, Simple, StopCriteria
from loops.machine.transitions import Rules
from loops.metrics import Accumulators
from loops.metrics.accumulators import RunningStates
from loops.runtime.device import place
from loops.runtime.ranks import RankGroup, is_parallel, joined, launched_size
from loops.runtime.settings_text import plain_config
from loops.runtime.wrappers import Modes, Switches
from loops.schedules import reduce_on_plateau
from loops.snapshots.evidence import Subject
from loops.snapshots.snapshotter import Snapshots, Snapshotter
from tensorstore_fmt.internal import KINDS, LoopRecord, Progress


@dataclass(eq=False, repr=False)
class Arguments:
    """What `fit` was called with. Its docstring describes each field."""

    model: nn.Module
    optimizer: Optimizer | Mapping[str, Optimizer]
    train_loader: Iterable[Any]
    _: KW_ONLY
    plan: Plan
    loss: Loss | None = None
    step: Step | None = None
    validation: Iterable[Any] | None = None
    validation_loss: Loss | None = None
    snapshots: str | os.PathLike[str] | Snapshots | None = None
    seed: int = 0
    accumulate: int = 1
    config: Any = None
    extras: Mapping[str, Any] | None = None
    device: str | torch.device | None = None
    precision: Precision = None
    gradients: Sequence[Transform] = ()
    metrics: Mapping[str, Any] | None = None
    stop: StopCriteria | None = None
    non_finite: Literal["stop", "skip"] = "stop"
    init: Callable[[nn.Module], object] | None = None
    recover: Recovery | None = None
    listeners: Sequence[Listener] | None = None
    skip_steps: Iterable[int | range] = ()
    global_accumulate: int | None = None

    def __post_init__(self) -> None:
        self._check_types()
        self._check_step()
        self._check_plan()
        autocast_dtype(self.precision)
        if self.non_finite not in ("stop", "skip"):
            raise ValueError(f"non_finite is {self.non_finite!r}; it must be 'stop' or 'skip'.")
        if self.recover is not None and self.snapshots is None:
            raise ValueError("recover= goes back to a snapshot, so it needs snapshots= too.")
        if isinstance(self.validation, Iterator):
            raise TypeError(
                "validation= is an iterator, which can be read only once. Give a list, a "
                "DataLoader or another object that can be iterated over again."
            )

    def _check_types(self) -> None:
        expected: dict[str, tuple[Any, str]] = {
            "model": (nn.Module, "a torch.nn.Module"),
            "optimizer": (Optimizer | Mapping, "an optimizer or a dict of them"),
            "plan": (Plan, "loops.Simple(...), loops.SWA(...) or loops.SimpleThenSWA(...)"),
            "snapshots": (str | os.PathLike | Snapshots | None, "a directory or loops.Snapshots"),
            "extras": (Mapping | None, "a dict"),
            "gradients": (Sequence, "a list of transforms"),
            "metrics": (Mapping | None, "a dict from names to metrics"),
            "stop": (StopCriteria | None, "loops.StopCriteria"),
            "recover": (Recovery | None, "loops.Recovery"),
            "listeners": (Sequence | None, "a list of listeners"),
        }
        for name, (kind, words) in expected.items():
            if not isinstance(value := getattr(self, name), kind):
                raise TypeError(f"{name} must be {words}, not {type(value).__name__}.")
        if isinstance(self.optimizer, Mapping) and not (
            self.optimizer and all(isinstance(one, Optimizer) for one in self.optimizer.values())
        ):
            raise TypeError("A dict of optimizers must map at least one name to an optimizer.")
        for listener in self.listeners or ():
            if isinstance(listener, type) or not callable(listener):
                raise TypeError(f"A listener is a callable that takes an event, not {listener!r}.")

    def _check_step(self) -> None:
        if (self.loss is None) == (self.step is None):
            raise ValueError(
                "Give either loss=, such as loops.supervised(F.cross_entropy), or a custom step=."
            )
        if isinstance(self.loss, nn.modules.loss._Loss) or (
            getattr(self.loss, "__module__", None) == "torch.nn.functional"
        ):
            raise TypeError(
                "loss= takes a function of (model, batch). For one of (predictions, targets), "
                "write loss=loops.supervised(...)."
            )
        counts = {"accumulate": self.accumulate}
        if self.global_accumulate is not None:
            counts["global_accumulate"] = self.global_accumulate
            if self.accumulate != 1:
                raise ValueError(
                    "accumulate= counts each rank's batches in a step, and global_accumulate= "
                    "those of all ranks together. Give only one of them."
                )
            if self.step is not None:
                raise ValueError(
                    "A custom step makes its own updates. Give loss= with global_accumulate=."
                )
        for name, count in counts.items():
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name} is {count!r}; it must be an integer from 1 up.")
        if self.step is not None and self.accumulate != 1:
            raise ValueError("A custom step makes its own updates, so accumulate= must stay 1.")
        if self.validation is not None and self.loss is None and self.validation_loss is None:
            raise ValueError("With a custom step, validation needs validation_loss=.")

    def _check_plan(self) -> None:
        for phase in self.plan._phases:
            needs = {"patience": phase.patience, "validate_every_steps": phase.validate_every_steps}
            needs["best"] = 1 if isinstance(phase, Simple) and phase.best else None
            if isinstance(phase.schedule, reduce_on_plateau):
                needs["reduce_on_plateau"] = 1
            for name, value in needs.items():
                if value and self.validation is None:
                    raise ValueError(f"The plan has {name}, which needs validation=.")
            metric = phase.patience and phase.patience.metric
            if metric and not any(f"{metric}/".startswith(f"{n}/") for n in self.metrics or ()):
                raise ValueError(f"Patience watches {metric!r}, which is not in metrics=.")
        first = self.plan._phases[0]
        has_best = isinstance(first, Simple) and (self.validation is not None or first.restore_best)
        if isinstance(self.snapshots, Snapshots) and self.snapshots.keep_best and not has_best:
            raise ValueError(
                "keep_best needs a best model: a Simple phase with validation=, or with "
                "restore_best=True."
            )


class TrainingState:
    """The model, optimizers, data, sums and progress of a run. `stack` undoes their set-up."""

    def __init__(self, given: Arguments, stack: ExitStack) -> None:
        self.arguments = given
        self.takes_turns = given.global_accumulate is not None
        self.batches_a_step = given.global_accumulate or given.accumulate
        kept_best = given.snapshots.keep_best if isinstance(given.snapshots, Snapshots) else 0
        self.rules = Rules(
            given.plan._phases,
            given.stop or StopCriteria(),
            given.validation is not None,
            int(kept_best or 0),
        )
        self.skips = SkippedSteps(given.skip_steps)
        self.progress = Progress()
        self.config = plain_config(given.config)
        self.extras = Extras(given.extras)
        self._set_up_model(stack)
        self._set_up_data(stack)
        self.subject = self._subject()
        self._set_up_step()
        self.epoch_sums, self.sums_at_last_row = Sums(), Sums()
        self.epoch_logs, self.row_logs = Logs(), Logs()
        listeners = default_listeners() if given.listeners is None else given.listeners
        self.listeners = Listeners(listeners, given.seed, self.ranks.rank, self.snapshotter)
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
        modules = {"model": given.model, **self.extras.nested_modules()}
        if self.takes_turns:
            refuse_layers(modules)
        self.device = place(
            given.model,
            given.device,
            optimizers=by_name.values(),
            companions=self.extras.modules(),
        )
        self.model, self.ranks = stack.enter_context(
            joined(given.model, self.device.where, wrap=not self.takes_turns)
        )
        self.distinct_ranks = RankGroup() if self.takes_turns else self.ranks
        """The ranks with generators and totals of their own. Those that take turns count as one."""
        if self.takes_turns:
            stack.enter_context(alike_on_all_ranks(modules, self.ranks, self.device))
        self._modules = modules
        self.modes = Modes(self.model)
        stack.callback(self.modes.restore)
        frozen = self.modes.start_training()
        if dropouts := sum(isinstance(m, nn.Dropout) and m.p > 0 for m in frozen):
            notify(
                f"{dropouts} dropout layers are in evaluation mode, and stay so. If they should "
                "drop out, as is usual with PEFT, add the line `model.train()` before calling fit."
            )
        self.switches = Switches(modules, self.modes)
        self.running_states = RunningStates(modules)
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

    def _subject(self) -> Subject:
        given, by_name = self.arguments, self.optimizers.by_name
        listeners = [one for one in given.listeners or () if not getattr(one, "observer", False)]
        return Subject(
            modules=self._modules,
            optimizers=by_name
            if isinstance(given.optimizer, Mapping)
            else {"optimizer": by_name["main"]},
            data=given.train_loader,
            code={
                name: listeners if name == "listeners" else getattr(given, name)
                for name in ("loss", "step", "gradients", "extras", "listeners", "plan")
            },
            home="extras=",
            half_precision=autocast_dtype(given.precision) is not None,
        )

    def _set_up_data(self, stack: ExitStack) -> None:
        given, ranks, where = self.arguments, self.distinct_ranks, self.device.where
        stream = TurnTakingStream if self.takes_turns else BatchStream
        self.batches = stream("training", given.train_loader, given.seed, where, self.ranks)
        stack.callback(self.batches.close)
        length = self.batches.length
        self.steps_an_epoch = length and -(-length // self.batches_a_step)
        self.rates = LearningRates(self.optimizers, self.steps_an_epoch)
        self.metrics = Accumulators(given.metrics or {}, where)
        precision = autocast(where, given.precision)
        self.loss_weights = LossWeights(
            self.device, needs_weights=self.batches_a_step > 1 or ranks.size > 1
        )
        self.in_order: InOrder | None = None
        if self.takes_turns:
            self.in_order = InOrder(
                self._modules, self.ranks, self.device, self.loss_weights, self.metrics, given.seed
            )
        loss = given.validation_loss or given.loss
        key = (given.seed, ranks.rank)
        self.inference = None if loss is None else Inference(self.model, loss, precision, key)
        self.validation: Validation | None = None
        if given.validation is not None and self.inference is not None:
            batches = stream("validation", given.validation, given.seed, where, self.ranks)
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

    def _set_up_step(self) -> None:
        given = self.arguments
        self.snapshotter: Snapshotter | None = None
        if (options := given.snapshots) is not None:
            options = options if isinstance(options, Snapshots) else Snapshots(options)
            self.snapshotter = Snapshotter(options, self.ranks, self.subject)
            self.snapshotter.check.takes_turns = self.takes_turns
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
            snapshotter=self.snapshotter,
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
