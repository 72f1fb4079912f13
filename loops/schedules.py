"""Learning-rate schedules: small values that a phase takes as its `schedule`.

Most give a factor on each parameter group's initial learning rate before every epoch.
`warmup_cosine` and `from_step` give one before every step, and `by_step` and `by_epoch` take any
of torch's schedulers. Epochs and steps count from 0 in each phase.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

__all__ = [
    "Decision",
    "EpochSchedule",
    "by_epoch",
    "by_step",
    "constant",
    "cyclic",
    "decrement",
    "from_epoch",
    "from_step",
    "linear",
    "reduce_on_plateau",
    "step_after",
    "triangular",
    "warmup_cosine",
]


@dataclass(frozen=True)
class Decision:
    """A schedule's answer for one epoch."""

    factor: float
    state: Any = None
    """Plain data that is kept in snapshots and handed back before the next epoch."""
    average: bool = True
    """In an SWA phase, add this epoch's weights to the average."""
    stop: bool = False


@runtime_checkable
class EpochSchedule(Protocol):
    """Gives the factor on the learning rate before each epoch."""

    def decide(self, state: Any, epoch: int, validation_loss: float | None) -> Decision:
        """`state` is None at first; `validation_loss` is None unless the last epoch gave one."""


def _require(condition: bool, rule: str, schedule: object) -> None:
    if not condition:
        raise ValueError(f"{schedule!r}: {rule}.")


@dataclass(frozen=True)
class constant:
    """The same factor throughout. In an SWA phase it averages every epoch."""

    factor: float = 1.0

    def decide(self, state: Any, epoch: int, validation_loss: float | None) -> Decision:
        return Decision(self.factor)


@dataclass(frozen=True)
class decrement:
    """Multiplies by `fraction` after each `every` epochs."""

    every: int
    fraction: float

    def __post_init__(self) -> None:
        _require(self.every >= 1, "`every` must be at least 1", self)

    def decide(self, state: Any, epoch: int, validation_loss: float | None) -> Decision:
        return Decision(self.fraction ** (epoch // self.every))


@dataclass(frozen=True)
class linear:
    """Goes from `start` at epoch 0 to `end` at epoch `epochs`, and stays there."""

    start: float
    end: float
    epochs: int

    def __post_init__(self) -> None:
        _require(self.epochs >= 1, "`epochs` must be at least 1", self)

    def decide(self, state: Any, epoch: int, validation_loss: float | None) -> Decision:
        done = min(epoch / self.epochs, 1.0)
        return Decision((1 - done) * self.start + done * self.end)


@dataclass(frozen=True)
class step_after:
    """1 up to and including `epoch`, then `factor`."""

    epoch: int
    factor: float

    def decide(self, state: Any, epoch: int, validation_loss: float | None) -> Decision:
        return Decision(1.0 if epoch <= self.epoch else self.factor)


@dataclass(frozen=True)
class triangular:
    """Rises from 1 to `peak` at half the period, falls back, and repeats."""

    peak: float
    period: int

    def __post_init__(self) -> None:
        _require(self.period >= 2, "`period` must be at least 2", self)

    def decide(self, state: Any, epoch: int, validation_loss: float | None) -> Decision:
        height = 1 - abs(2 * (epoch % self.period) / self.period - 1)
        return Decision(1 + (self.peak - 1) * height)


@dataclass(frozen=True)
class from_epoch:
    """The factor is `function(epoch)`."""

    function: Callable[[int], float]

    def decide(self, state: Any, epoch: int, validation_loss: float | None) -> Decision:
        return Decision(float(self.function(epoch)))


@dataclass(frozen=True)
class cyclic:
    """Falls from near `high` to `low` in each cycle of `length` epochs. SWA averages at `low`."""

    low: float
    high: float
    length: int

    def __post_init__(self) -> None:
        _require(self.length >= 1, "`length` must be at least 1", self)

    def decide(self, state: Any, epoch: int, validation_loss: float | None) -> Decision:
        done = (epoch % self.length + 1) / self.length
        return Decision((1 - done) * self.high + done * self.low, average=done == 1)


@dataclass(frozen=True)
class reduce_on_plateau:
    """Multiplies by `fraction` after `patience` epochs without a relative gain of `threshold`.

    It ends the phase once the factor is at or below `stop_factor`.
    """

    fraction: float = 0.5
    patience: int = 10
    threshold: float = 1e-4
    stop_factor: float = 1e-4

    def __post_init__(self) -> None:
        _require(0 < self.fraction < 1, "`fraction` must be between 0 and 1", self)
        _require(self.patience >= 1, "`patience` must be at least 1", self)

    def decide(self, state: Any, epoch: int, validation_loss: float | None) -> Decision:
        state = state or {"minimum": math.inf, "minimum_epoch": epoch, "factor": 1.0}
        if validation_loss is not None:
            minimum = state["minimum"]
            margin = abs(minimum) * self.threshold if math.isfinite(minimum) else 0.0
            if -math.inf < validation_loss < minimum - margin:
                state = {**state, "minimum": validation_loss, "minimum_epoch": epoch}
            elif epoch - state["minimum_epoch"] >= self.patience:
                state = {**state, "minimum_epoch": epoch, "factor": state["factor"] * self.fraction}
        return Decision(state["factor"], state, stop=state["factor"] <= self.stop_factor)


@dataclass(frozen=True)
class from_step:
    """The factor is `function(updates)`, the number of updates that the phase has made."""

    function: Callable[[int], float]

    def factor(self, updates: int, total: int | None) -> float:
        return float(self.function(updates))


@dataclass(frozen=True)
class warmup_cosine:
    """Rises from 0 to 1 over `warmup_steps`, then follows half a cosine down to `floor`."""

    warmup_steps: int
    floor: float = 0.0

    def __post_init__(self) -> None:
        _require(
            isinstance(self.warmup_steps, int) and self.warmup_steps >= 0,
            "`warmup_steps` must be a whole number of steps",
            self,
        )

    def factor(self, updates: int, total: int | None) -> float:
        if total is None:
            raise ValueError(
                "warmup_cosine needs the phase's length, and the training data has none. "
                "Count the phase in steps, as in Simple(steps=10_000)."
            )
        if updates < self.warmup_steps:
            return updates / self.warmup_steps
        done = min((updates - self.warmup_steps) / max(total - self.warmup_steps, 1), 1.0)
        return self.floor + (1 - self.floor) * 0.5 * (1 + math.cos(math.pi * done))


Factory = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class TorchSchedule:
    """What `by_step` and `by_epoch` give."""

    factory: Factory
    unit: Literal["step", "epoch"]


def by_step(factory: Factory) -> TorchSchedule:
    """A torch scheduler, made by `factory(optimizer, total_steps)`, that moves with each update."""
    return TorchSchedule(factory, "step")


def by_epoch(factory: Factory) -> TorchSchedule:
    """A torch scheduler, made by `factory(optimizer, total_epochs)`, that moves with each epoch.

    `ReduceLROnPlateau` is given the validation loss, and moves only after epochs that have one.
    """
    return TorchSchedule(factory, "epoch")


StepSchedule = from_step | warmup_cosine
Schedule = EpochSchedule | StepSchedule | TorchSchedule
