"""The arguments of `fit`, with their checks."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, SupportsIndex

import torch
from torch import nn
from torch.optim import Optimizer

from loops.engine.custom_step import Step
from loops.engine.loss import Loss, Precision, autocast_dtype
from loops.events import Listener
from loops.gradients import Transform
from loops.machine.plans import Plan, Recovery, Simple, StopCriteria
from loops.schedules import reduce_on_plateau
from loops.snapshots.options import Snapshots, as_options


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
    seed: int | None = None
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
            "seed": (SupportsIndex | None, "an integer"),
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
        as_options(self.snapshots)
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
