"""What to train for how long, and when to stop. Each plan is a list of phases for the machine."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import ClassVar, Literal

from loops.schedules import Decision, EpochSchedule, Factory, Schedule, by_step, constant
from tensorstore_fmt.internal import PhaseProgress, Score


def loss_for_schedule(progress: PhaseProgress) -> float | None:
    """The last epoch's validation loss, unless the validation data has changed since."""
    return None if progress.last_validation_loss is None else progress.new_validation_loss()


@dataclass(frozen=True)
class _Phase:
    """The options that both kinds of phase have. `Simple` describes them."""

    epochs: int | None = None
    schedule: Schedule | Factory = constant()  # noqa: RUF009 (it is frozen)
    _: KW_ONLY
    steps: int | None = None
    validate_every: int = 1
    validate_every_steps: int | None = None
    patience: Patience | None = None

    def __post_init__(self) -> None:
        name = type(self).__name__
        if (self.epochs is None) == (self.steps is None):
            raise ValueError(f"{name} needs its length as either epochs= or steps=, and not both.")
        for option, value in vars(self).items():
            counts = option in ("epochs", "validate_every") or option.endswith(("steps", "batches"))
            if counts and value is not None and (not isinstance(value, int) or value < 1):
                raise ValueError(f"{name}: {option} is {value!r}; it must be an integer from 1 up.")
        if self.validate_every_steps is not None and self.validate_every != 1:
            raise ValueError(f"{name} takes validate_every or validate_every_steps, not both.")
        if isinstance(self.patience, int):
            object.__setattr__(self, "patience", Patience(self.patience))
        if isinstance(self.schedule, type) or not isinstance(self.schedule, Schedule):
            if isinstance(self.schedule, type) or not callable(self.schedule):
                raise TypeError(
                    f"{name}: the schedule is {self.schedule!r}. Give one of loops.schedules, "
                    "called, or a function of (optimizer, total steps) that makes a scheduler."
                )
            object.__setattr__(self, "schedule", by_step(self.schedule))

    def _decide(self, progress: PhaseProgress) -> Decision:
        """The schedule's answer for the epoch that comes next."""
        if not isinstance(self.schedule, EpochSchedule):
            return Decision(1.0)
        loss = loss_for_schedule(progress)
        return self.schedule.decide(progress.schedule_state, progress.epoch, loss)


@dataclass(frozen=True, kw_only=True)
class Simple(_Phase):
    """A plan of ordinary training, which ends with the best model.

    Args:
        epochs, steps: Its length. Give one of them. Endless data needs `steps`.
        schedule: The learning-rate schedule: one of `loops.schedules`, or a function of (optimizer,
            total steps) that makes a torch scheduler. The default is constant.
        validate_every: The epochs between validations.
        validate_every_steps: The steps between validations, in place of `validate_every`.
        patience: Early stopping: a `Patience`.
        smoothing: The weight of each new validation loss in the curve's smoothed loss, which is an
            exponential moving average. Decisions go by the plain loss.
        restore_best: Whether to end with the best model, and not the last. By default it does if
            there is validation. Without validation, True goes by the training loss.
        eligible: The epochs that can give the best model, as a container or a predicate.
        ema: The decay of an exponential moving average of the weights. That is validated too, and
            can be the best model.
        ema_warmup: Whether the decay after n updates is at most (1 + n) / (10 + n), so that the
            average soon forgets the initial weights. By default it is, unless the run began
            without that.
        best: A `Best`, to choose the best model by a metric and not by the validation loss.
    """

    kind: ClassVar[Literal["simple"]] = "simple"

    smoothing: float = 1.0
    restore_best: bool | None = None
    eligible: Container[int] | Callable[[int], bool] | None = None
    ema: float | None = None
    ema_warmup: bool | None = None
    best: Best | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.best, Best | None):
            raise TypeError(f"Simple: best is {self.best!r}; give loops.Best(metric, mode).")
        if not 0 < self.smoothing <= 1:
            raise ValueError(f"Simple: smoothing is {self.smoothing}; it must be in (0, 1].")
        if self.ema is not None and not 0 < self.ema < 1:
            raise ValueError(f"Simple: ema is {self.ema}; it must be a decay between 0 and 1.")

    @property
    def _phases(self) -> tuple[Simple]:
        return (self,)

    def _is_eligible(self, epoch: int) -> bool:
        if self.eligible is None:
            return True
        return self.eligible(epoch) if callable(self.eligible) else epoch in self.eligible


@dataclass(frozen=True, kw_only=True)
class SWA(_Phase):
    """A plan of stochastic weight averaging. It ends with the average, and new batch-norm
    statistics.

    Args:
        epochs, steps, schedule, validate_every, validate_every_steps, patience: As for `Simple`.
        average_every_steps: Average after every so many steps, and not after the epochs that the
            schedule picks. Data without a length needs this when the phase is in steps.
        norm_batches: The most batches for the batch-norm pass. The default is one pass over the
            data, or for data without a length, as many as the phase trained on.

    Raises:
        ValueError: If the phase would end before it first averages.
    """

    kind: ClassVar[Literal["swa"]] = "swa"

    average_every_steps: int | None = None
    norm_batches: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._averages_planned(steps_an_epoch=None) == 0:
            raise ValueError(self._never_averages())

    @property
    def _phases(self) -> tuple[SWA]:
        return (self,)

    def _never_averages(self) -> str:
        length = f"{self.epochs} epochs" if self.epochs else f"{self.steps} steps"
        return (
            f"This SWA phase would never average: it ends after {length}, before the first time. "
            "Make it longer, shorten the schedule's cycle, or set average_every_steps to fewer."
        )

    def _averages_planned(self, steps_an_epoch: int | None) -> int | None:
        """How many models the average will hold, up to 2. None where that cannot be known."""
        steps, epochs = self.steps, self.epochs
        if steps_an_epoch:
            steps = steps or (epochs or 0) * steps_an_epoch
            epochs = steps // steps_an_epoch
        if self.average_every_steps:
            return None if steps is None else min(steps // self.average_every_steps, 2)
        if epochs is None:
            return None
        count, state = 0, None
        for epoch in range(epochs):
            decision = self._decide(PhaseProgress("swa", epoch, schedule_state=state))
            count, state = count + (decision.average and not decision.stop), decision.state
            if count == 2 or decision.stop:
                break
        return count


@dataclass(frozen=True)
class SimpleThenSWA:
    """A plan of two phases. SWA starts from the first one's weights, with fresh optimizer state.

    Args:
        simple, swa: The two phases.
    """

    simple: Simple
    swa: SWA

    def __post_init__(self) -> None:
        if not (isinstance(self.simple, Simple) and isinstance(self.swa, SWA)):
            raise TypeError("SimpleThenSWA takes a Simple phase and then an SWA phase.")

    @property
    def _phases(self) -> tuple[Simple, SWA]:
        return (self.simple, self.swa)


Phase = Simple | SWA
Plan = Simple | SWA | SimpleThenSWA


@dataclass(frozen=True, kw_only=True)
class StopCriteria:
    """Ends the run before its plan does, with the final weights of the phase that it is in.

    Args:
        max_steps, max_epochs, max_seconds: Limits over the whole run, through all its starts.
        absolute_tolerance, relative_tolerance, calm_steps: Stop once the loss has changed by less
            than either tolerance in more than `calm_steps` steps in a row.
        restart_counting: The limits count from this start, and only pause the run. It saves, and
            returns with `finished` false and its training weights.
    """

    max_steps: int | None = None
    max_epochs: int | None = None
    max_seconds: float | None = None
    absolute_tolerance: float | None = None
    relative_tolerance: float | None = None
    calm_steps: int = 10
    restart_counting: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not value >= 0:
                raise ValueError(f"StopCriteria: {name} is {value}, and must be 0 or more.")

    @cached_property
    def _has_limits(self) -> bool:
        return (self.max_steps, self.max_epochs, self.max_seconds) != (None, None, None)

    @cached_property
    def _watches_loss(self) -> bool:
        return self.absolute_tolerance is not None or self.relative_tolerance is not None

    def _is_calm(self, previous: float, loss: float) -> bool:
        absolute, relative = self.absolute_tolerance or 0.0, self.relative_tolerance or 0.0
        change = abs(loss - previous)
        return change < absolute or change < relative * abs(previous) or change == 0 < relative

    def _limit_reached(self, steps: int, epochs: int, seconds: float) -> str | None:
        if self.max_steps is not None and steps >= self.max_steps:
            return "max_steps"
        if self.max_epochs is not None and epochs >= self.max_epochs:
            return "max_epochs"
        if self.max_seconds is not None and seconds >= self.max_seconds:
            return "max_seconds"
        return None


@dataclass(frozen=True)
class Patience:
    """Early stopping: ends a phase once its validations have stopped improving.

    Args:
        validations: How many in a row may pass without a gain.
        metric: The metric to watch. The default is the validation loss.
        mode: "max" if a higher value is better, and "min" if a lower is. A metric needs it.
        min_gain: An improvement counts only if it is larger than this.
    """

    validations: int
    metric: str | None = None
    mode: Literal["min", "max"] | None = None
    min_gain: float = 0.0

    def __post_init__(self) -> None:
        if self.validations < 1:
            raise ValueError(f"Patience needs at least 1 validation, not {self.validations}.")
        if self.mode not in ("min", "max") and (self.metric, self.mode) != (None, None):
            raise ValueError(
                f"Patience on {self.metric or 'the loss'!r} needs mode='max' if higher is better, "
                "or mode='min' if lower is."
            )

    def _count(
        self, mark: float | None, waited: int, scores: list[Score]
    ) -> tuple[float | None, int]:
        """The value to beat and the validations waited, after these scores of one validation."""
        sign = -1 if self.mode == "max" else 1
        values = [sign * (s.metrics[self.metric] if self.metric else s.loss) for s in scores]
        lowest = min(filter(math.isfinite, values), default=math.inf)
        if lowest < (math.inf if mark is None else sign * mark - self.min_gain):
            return sign * lowest, 0
        return mark, waited + 1


@dataclass(frozen=True)
class Best:
    """Chooses the best model by a validation's metric or logged value.

    Args:
        metric: Its name, or "loss". An unknown one is a `ValueError` before the first step.
        mode: "max" if a higher value is better, and "min" if a lower is.
    """

    metric: str
    mode: Literal["min", "max"]

    def __post_init__(self) -> None:
        if self.mode not in ("min", "max"):
            raise ValueError(
                f"Best by {self.metric!r} needs mode='max' if higher is better, or mode='min' if "
                f"lower is, and not {self.mode!r}."
            )

    def _value(self, score: Score) -> float:
        values = {"loss": score.loss, **score.metrics}
        if self.metric not in values:
            raise ValueError(
                f"Best goes by {self.metric!r}, and the validation has only {', '.join(values)}."
            )
        return values[self.metric]


@dataclass(frozen=True)
class Recovery:
    """After some errors, restore the last snapshot and go on. It needs a single process.

    Args:
        errors: An exception class, or a tuple of them.
        times: How often one start may recover.
        skip_batches: Go back before the last so many batches up to the failure, and leave them out.
            That is rounded up to whole steps.
    """

    errors: type[Exception] | tuple[type[Exception], ...]
    times: int = 3
    skip_batches: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.skip_batches, int) or self.skip_batches < 0:
            raise ValueError(f"Recovery: skip_batches is {self.skip_batches!r}; give 0 or more.")
        kinds = self.errors if isinstance(self.errors, tuple) else (self.errors,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
            raise TypeError(f"Recovery takes an exception class or a tuple of them, not {kinds!r}.")
