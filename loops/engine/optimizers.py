"""A run's optimizers, with their state by parameter name, and the schedule of their rates."""

from __future__ import annotations

import copy
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from loops.machine.plans import Phase
from loops.runtime.settings_text import describe, digest
from loops.schedules import StepSchedule, TorchSchedule
from loops.snapshots.parts import Stored
from tensorstore_fmt.internal import NamedOptimizer, Progress

Group = dict[str, Any]

_GROUPS_CHANGED = (
    "The optimizer's parameter groups changed during the run. Give it every group at the start, "
    "with requires_grad=False on parameters that train later."
)

# For an optimizer that an earlier run in this process used: its groups as that run found them
# and as it left them. Without this, a decayed learning rate would pass for the initial one.
_used: weakref.WeakKeyDictionary[Optimizer, tuple[list[Group], list[Group]]]
_used = weakref.WeakKeyDictionary()


def hyperparameters(group: Group) -> Group:
    return {k: copy.deepcopy(v) for k, v in group.items() if k not in ("params", "param_names")}


def assign(group: Group, values: Group) -> None:
    for key, value in values.items():
        if isinstance(group.get(key), torch.Tensor):
            # A compiled or captured optimizer goes on reading the tensor that it was given.
            group[key].copy_(value) if torch.is_tensor(value) else group[key].fill_(value)
        else:
            group[key] = copy.deepcopy(value)


def optimizer_state(optimizers: Iterable[Any], parameters: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors that the optimizers keep for these parameters."""
    parameters = list(parameters)
    entries = (getattr(one, "state", {}).get(p) for one in optimizers for p in parameters)
    values = (value for entry in entries if type(entry) is dict for value in entry.values())
    return [value for value in values if torch.is_tensor(value)]


def _initial_groups(optimizer: Optimizer) -> list[Group]:
    groups = [hyperparameters(group) for group in optimizer.param_groups]
    for group, found, left in zip(groups, *_used.get(optimizer, ([], [])), strict=False):
        for key in [key for key in left if describe(group.get(key)) == describe(left[key])]:
            if key in found:
                group[key] = found[key]
            else:
                group.pop(key, None)
    return groups


def _is_unused(state: Any) -> bool:
    """Some optimizers also keep counters of their own there, which they cannot do without."""
    return not isinstance(state, dict) or state.get("step") == 0


def _has_modes(optimizer: Optimizer) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


class Optimizers:
    """The optimizers by name. Their state is stored by parameter name, so groups may change."""

    def __init__(self, by_name: Mapping[str, Optimizer], names: Mapping[int, str]) -> None:
        """`names` has the name of each parameter, by its id, in the model's order."""
        self.by_name, self._names = dict(by_name), names
        self.initial = {key: _initial_groups(optimizer) for key, optimizer in by_name.items()}
        self.parameters = {key: self._named(key) for key in by_name}
        self.all_parameters = self._in_order(
            {id(p): p for named in self.parameters.values() for p in named.values()}
        )
        self.saved_groups: list[Group] = []
        """The parameter groups of the snapshot that was restored last."""
        self._sizes = self._group_sizes()
        self.with_modes: list[Any] = [o for o in by_name.values() if _has_modes(o)]
        """Schedule-free optimizers, which train on other weights than those to evaluate."""
        self.may_be_evaluating = bool(self.with_modes)
        # A few optimizers, such as Adagrad, are made with state.
        self._unused_state = {
            key: {p: copy.deepcopy(s) for p, s in optimizer.state.items() if _is_unused(s)}
            for key, optimizer in by_name.items()
        }

    def _named(self, key: str) -> dict[str, torch.Tensor]:
        held = {id(p): p for group in self.by_name[key].param_groups for p in group["params"]}
        if strangers := [p for i, p in held.items() if i not in self._names]:
            raise ValueError(
                f"{len(strangers)} of the optimizer's {len(held)} parameters are not in the model "
                f"(the first has shape {tuple(strangers[0].shape)}). Make the optimizer from this "
                "model's parameters, after any sharding. Give other trained modules in extras=."
            )
        return self._in_order(held)

    def _in_order(self, held: Mapping[int, torch.Tensor]) -> dict[str, torch.Tensor]:
        # The model's order, so that regrouping does not change how a global norm is summed.
        return {name: held[i] for i, name in self._names.items() if i in held}

    def groups(self) -> Iterator[tuple[Group, Group]]:
        """Each parameter group, with its initial hyperparameters."""
        for key, optimizer in self.by_name.items():
            if len(optimizer.param_groups) != len(self.initial[key]):
                raise ValueError(_GROUPS_CHANGED)
            yield from zip(optimizer.param_groups, self.initial[key], strict=True)

    def _group_sizes(self) -> list[int]:
        return [len(group["params"]) for o in self.by_name.values() for group in o.param_groups]

    def check_groups(self) -> None:
        if self._group_sizes() != self._sizes:
            raise ValueError(_GROUPS_CHANGED)

    def train(self) -> None:
        self.may_be_evaluating = False
        for optimizer in self.with_modes:
            optimizer.train()

    def evaluate(self) -> None:
        """Put the weights to evaluate and to keep in the model, until the next `train`."""
        self.may_be_evaluating = bool(self.with_modes)
        for optimizer in self.with_modes:
            optimizer.eval()

    def names_in(self, group: Group) -> list[str]:
        return [self._names[id(parameter)] for parameter in group["params"]]

    def reset_hyperparameters(self) -> None:
        for group, initial in self.groups():
            for key in group.keys() - initial.keys() - {"params", "param_names"}:
                del group[key]
            assign(group, initial)

    def reset_state(self) -> None:
        for key, optimizer in self.by_name.items():
            optimizer.state.clear()
            optimizer.state.update(
                {p: copy.deepcopy(s) for p, s in self._unused_state[key].items()}
            )

    def zero_grad(self) -> None:
        for optimizer in self.by_name.values():
            if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
                optimizer.zero_grad()
                continue
            # The same as torch's own, whose profiler range alone costs 1.5% of a 5 ms step.
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None

    def release(self) -> None:
        for key, optimizer in self.by_name.items():
            _used[optimizer] = self.initial[key], [*map(hyperparameters, optimizer.param_groups)]

    def state_dict(self) -> dict[str, Any]:
        """An optimizer record of spec/loop-state.md for each optimizer."""
        return {key: self._record(key, optimizer) for key, optimizer in self.by_name.items()}

    def _record(self, key: str, optimizer: Optimizer) -> dict[str, Any]:
        state, live = optimizer.state_dict(), optimizer.param_groups
        groups = state.get("param_groups") if isinstance(state, dict) else None
        names = {
            number: name
            for packed, group in zip(groups or (), live, strict=False)
            for number, name in zip(packed["params"], self.names_in(group), strict=False)
        }
        if not names or "state" not in state or state["state"].keys() - names.keys():
            # State in a form of the optimizer's own cannot be given names, and is stored as it is.
            named = [hyperparameters(group) | {"params": self.names_in(group)} for group in live]
            return {"state": {}, "param_groups": named, "state_dict": state}
        by_name = {names[number]: value for number, value in state["state"].items()}
        return {
            **state,
            "state": {name: by_name[name] for name in self.parameters[key] if name in by_name},
            "param_groups": [
                {**group, "params": [names[number] for number in group["params"]]}
                for group in state["param_groups"]
            ],
        }

    def load_state_dict(self, stored: Stored) -> None:
        """Restore the state. The hyperparameters are for the schedule to set."""
        self.zero_grad()
        self.may_be_evaluating = bool(self.with_modes)
        stored.load_into({key: NamedOptimizer(o, self._names) for key, o in self.by_name.items()})
        groups = ((stored / key / "param_groups").load() for key in self.by_name)
        self.saved_groups = [group for each in groups for group in each]


# What torch's schedulers write into a parameter group.
_SCHEDULED = ("lr", "momentum", "betas")


@contextmanager
def _in_any_order() -> Iterator[None]:
    """torch warns if a scheduler steps first, but the optimizer did in an earlier process."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*lr_scheduler\.step\(\)")
        yield


class LearningRates:
    """Applies the current phase's schedule, and keeps its position."""

    def __init__(self, optimizers: Optimizers, steps_an_epoch: int | None) -> None:
        self._optimizers, self._steps_an_epoch = optimizers, steps_an_epoch
        self._schedulers: list[Any] = []
        self._by_step: StepSchedule | None = None
        self._unit: str | None = None
        self._total: int | None = None
        self._factor = 1.0
        self._updates = 0
        self._epochs = 0
        self._signature = ""
        self._resumed_at: int | None = None
        self.last: float | None = None
        """The first group's learning rate in the latest step."""

    def length(self, phase: Phase) -> tuple[int | None, int | None]:
        """The phase's steps and epochs, where they can be known."""
        each = self._steps_an_epoch
        if phase.steps is not None:
            return phase.steps, -(-phase.steps // each) if each else None
        return phase.epochs * each if phase.epochs and each else None, phase.epochs

    def start_phase(self, phase: Phase) -> None:
        self._optimizers.reset_hyperparameters()
        self._prepare(phase)

    def _prepare(self, phase: Phase) -> None:
        schedule = phase.schedule
        steps, epochs = self.length(phase)
        self._factor, self._updates, self._epochs = 1.0, 0, 0
        self._by_step = schedule if isinstance(schedule, StepSchedule) else None
        self._schedulers, self._unit, self._total = [], None, None
        if self._by_step is not None:
            self._total = steps
            self._by_step.factor(0, steps)
        elif isinstance(schedule, TorchSchedule):
            self._unit = schedule.unit
            self._total = steps if schedule.unit == "step" else epochs
            self._schedulers = [self._make(schedule, o) for o in self._optimizers.by_name.values()]
        groups = [
            (sorted(self._optimizers.names_in(group)), initial)
            for group, initial in self._optimizers.groups()
        ]
        states = [scheduler.state_dict() for scheduler in self._schedulers]
        self._signature = digest(describe([schedule, self._total, groups, states]))

    def _make(self, schedule: TorchSchedule, optimizer: Any) -> Any:
        try:
            scheduler = schedule.factory(optimizer, self._total)
        except (TypeError, ValueError) as error:
            if self._total is None:
                error.add_note(
                    "The scheduler's factory was given None as its total, because the training "
                    f"data has no length. Count the phase in {schedule.unit}s."
                )
            raise
        if getattr(scheduler, "optimizer", None) is not optimizer:
            raise TypeError(
                "A schedule's factory must return a scheduler for the optimizer that it is given, "
                f"and this one returned {type(scheduler).__name__}."
            )
        if isinstance(scheduler, ReduceLROnPlateau) and schedule.unit == "step":
            raise TypeError("Give ReduceLROnPlateau's factory to loops.schedules.by_epoch().")
        return scheduler

    def start_epoch(self, factor: float, epoch: int, validation_loss: float | None) -> None:
        if self._unit is None and self._by_step is None:
            self._set(factor)
        elif self._unit == "epoch" and epoch > self._epochs:
            for scheduler in self._schedulers:
                if not isinstance(scheduler, ReduceLROnPlateau):
                    with _in_any_order() if self._updates == self._resumed_at else nullcontext():
                        scheduler.step()
                elif validation_loss is not None:
                    scheduler.step(validation_loss)
        self._epochs = epoch

    def before_step(self) -> float:
        if self._by_step is not None:
            self._set(self._by_step.factor(self._updates, self._total))
        first = next(iter(self._optimizers.by_name.values())).param_groups[0]
        self.last = float(first.get("lr") or 0.0)
        return self.last

    def after_update(self) -> None:
        self._updates += 1
        if self._unit == "step":
            for scheduler in self._schedulers:
                scheduler.step()

    def _set(self, factor: float) -> None:
        # While the factor stays the same, a rate that the user's own code has set stays too.
        if factor != self._factor:
            if not factor >= 0:
                raise ValueError(f"The schedule gave the factor {factor}; it must be 0 or more.")
            self._factor = factor
            for group, initial in self._optimizers.groups():
                assign(group, {"lr": initial["lr"] * factor})

    def state_dict(self) -> dict[str, Any]:
        return {
            "signature": self._signature,
            "factor": self._factor,
            "updates": self._updates,
            "epochs": self._epochs,
            "last": self.last,
            "schedulers": [scheduler.state_dict() for scheduler in self._schedulers],
            "initial": [initial for _, initial in self._optimizers.groups()],
        }

    def resume(self, record: dict[str, Any], phase: Phase, progress: Progress) -> None:
        """Go on from a `state_dict`, once the optimizers have been restored.

        If the schedule, its length or a hyperparameter has changed, the new schedule is run up to
        this point in place of loading the old one, which would bring its old settings with it.
        """
        groups = self._optimizers.saved_groups
        self.start_phase(phase)
        self.last, self._resumed_at = record["last"], record["updates"]
        if record["signature"] == self._signature:
            self._factor = record["factor"]
            self._updates, self._epochs = record["updates"], record["epochs"]
            for scheduler, state in zip(self._schedulers, record["schedulers"], strict=True):
                scheduler.load_state_dict(state)
            for (group, _), saved in zip(self._optimizers.groups(), groups, strict=True):
                assign(group, hyperparameters(saved))
            return
        self._keep_running_values(groups, record["initial"])
        with _in_any_order():
            for _ in range(record["updates"]):
                self.after_update()
            curve = progress.phase.curve
            first = progress.epoch - progress.phase.epoch
            losses = {r.epoch: r.validation_loss for r in curve if r.validation_loss is not None}
            for epoch in range(record["epochs"] + 1):
                self.start_epoch(progress.factor, epoch, losses.get(first + epoch - 1))

    def _keep_running_values(
        self, saved: list[dict[str, Any]], began: list[dict[str, Any]]
    ) -> None:
        """Some optimizers, such as Prodigy, keep state among their hyperparameters."""
        before = {frozenset(g["params"]): (g, first) for g, first in zip(saved, began, strict=True)}
        for group, initial in self._optimizers.groups():
            old, first = before.get(frozenset(self._optimizers.names_in(group)), ({}, {}))
            for key in first.keys() & initial.keys() & old.keys():
                if key not in _SCHEDULED and describe(first[key]) == describe(initial[key]):
                    assign(group, {key: old[key]})
