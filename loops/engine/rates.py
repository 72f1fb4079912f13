"""The schedule of a run's learning rates, and its position."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from loops.engine.optimizers import Optimizers, assign, hyperparameters
from loops.machine.plans import Phase
from loops.schedules import StepSchedule, TorchSchedule
from loops.snapshots.descriptions import describe, text_digest
from tensorstore_fmt.internal import Progress

# What torch's schedulers write into a parameter group.
_SCHEDULED = ("lr", "momentum", "betas")


@contextmanager
def in_any_order() -> Iterator[None]:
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
        self._restarts: list[tuple[int, int, float | None, int]] = []
        """For each change of the validation data: the epoch, and `restart_plateau`'s arguments."""
        self.last: float | None = None
        """The first group's learning rate in the latest step."""

    def length(self, phase: Phase) -> tuple[int | None, int | None]:
        """The phase's steps and epochs, where they can be known."""
        each = self._steps_an_epoch
        if phase.steps is not None:
            return phase.steps, -(-phase.steps // each) if each else None
        return phase.epochs * each if phase.epochs and each else None, phase.epochs

    def run_length(self, phases: Sequence[Phase]) -> tuple[int | None, int | None]:
        """The same for a whole plan. A phase in steps takes up the pass that the last one left."""
        (steps, epochs), each = self.length(phases[0]), self._steps_an_epoch
        for phase in phases[1:]:
            more, passes = self.length(phase)
            if each and steps and phase.steps:
                passes = -(-(steps % each + phase.steps) // each)
            steps, epochs = steps and more and steps + more, epochs and passes and epochs + passes
        return steps, epochs

    @property
    def updates(self) -> int:
        """How many the current phase has made."""
        return self._updates

    def start_phase(self, phase: Phase) -> None:
        self._optimizers.reset_hyperparameters()
        self._prepare(phase)

    def _prepare(self, phase: Phase) -> None:
        schedule = phase.schedule
        steps, epochs = self.length(phase)
        self._factor, self._updates, self._epochs, self._restarts = 1.0, 0, 0, []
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
        self._signature = text_digest(describe([schedule, self._total, groups, states]))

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
                    with in_any_order() if self._updates == self._resumed_at else nullcontext():
                        scheduler.step()
                elif validation_loss is not None:
                    scheduler.step(validation_loss)
        self._epochs = epoch

    def restart_plateau(self, step: int, lowest: float | None, since: int) -> None:
        """The validation data changed at a step. `lowest` is the loss to beat, `since` an epoch."""
        self._restarts.append((self._epochs, step, lowest, since))
        for one in self._schedulers:
            if isinstance(one, ReduceLROnPlateau):
                one.best = one.mode_worse if lowest is None else lowest
                one.num_bad_epochs = min(one.num_bad_epochs, max(self._epochs - since, 0))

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
            **({"restarts": list(self._restarts)} if self._restarts else {}),
        }

    def resume(self, record: dict[str, Any], phase: Phase, progress: Progress) -> None:
        """Go on from a `state_dict`, once the optimizers have been restored.

        If the schedule, its length or a hyperparameter has changed, the new schedule is run up to
        this point in place of loading the old one, which would bring its old settings with it.
        """
        groups = self._optimizers.saved_groups
        self.start_phase(phase)
        self.last, self._resumed_at = record["last"], record["updates"]
        restarts = record.get("restarts", [])
        if record["signature"] == self._signature:
            self._restarts = restarts
            self._factor = record["factor"]
            self._updates, self._epochs = record["updates"], record["epochs"]
            for scheduler, state in zip(self._schedulers, record["schedulers"], strict=True):
                scheduler.load_state_dict(state)
            for (group, _), saved in zip(self._optimizers.groups(), groups, strict=True):
                assign(group, hyperparameters(saved))
            return
        self._keep_running_values(groups, record["initial"])
        with in_any_order():
            for _ in range(record["updates"]):
                self.after_update()
            curve = progress.phase.curve
            first = progress.epoch - progress.phase.epoch
            rows = {r.epoch - first: r for r in curve if r.validation_loss is not None}
            for epoch in range(record["epochs"] + 1):
                row = rows.get(epoch - 1)
                is_old = row and any((row.step or 0) <= one[1] for one in self._restarts)
                loss = row.validation_loss if row and not is_old else None
                self.start_epoch(progress.factor, epoch, loss)
                for restart in (one for one in restarts if one[0] == epoch):
                    self.restart_plateau(*restart[1:])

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
