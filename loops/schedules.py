"""Learning-rate schedules: small values that a phase takes as its `schedule`.

Most give a factor on each parameter group's initial learning rate before every epoch.
`warmup_cosine`, `warmup_stable_decay` and `from_step` give one before every step, and `by_step` and
`by_epoch` take any of torch's schedulers. Epochs and steps count from 0 in each phase.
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
    "warmup_stable_decay",
]


@dataclass(frozen=True)
class Decision:
    """A schedule's answer for one epoch.

    Args:
        factor: What to multiply the initial learning rates by.
        state: Plain data that is kept in snapshots, and handed back before the next epoch.
        average: In an SWA phase, add this epoch's weights to the average.
        stop: End the phase, in place of this epoch.
    """

    factor: float
    state: Any = None
    average: bool = True
    stop: bool = False


@runtime_checkable
class EpochSchedule(Protocol):
    """The protocol for a learning-rate schedule of your own, which goes by epochs."""

    def decide(self, state: Any, epoch: int, validation_loss: float | None) -> Decision:
        """Choose the learning rate before an epoch.

        Args:
            state: That of the last `Decision`, or None at first.
            epoch: The coming epoch, from 0 in each phase.
            validation_loss: That of the last epoch, or None if it had none.

        Returns:
            A `Decision`.
        """


def _require(condition: bool, rule: str, schedule: object) -> None:
    if not condition:
        raise ValueError(f"{schedule!r}: {rule}.")


def _require_steps(schedule: object, *names: str) -> None:
    for name in names:
        is_count = isinstance(steps := getattr(schedule, name), int) and steps >= 0
        _require(is_count, f"`{name}` must be a whole number of steps", schedule)


def _known(total: int | None, schedule: object) -> int:
    if total is None:
        raise ValueError(
            f"{type(schedule).__name__} needs the phase's length, and the training data has none. "
            "Count the phase in steps, as in Simple(steps=10_000)."
        )
    return total


@dataclass(frozen=True)
class constant:
    """A constant learning rate. In an SWA phase it averages every epoch.

    Args:
        factor: What to multiply the initial learning rate by.
    """

    factor: float = 1.0

    def decide(self, state: Any, epoch: int, validation_loss: float | None) -> Decision:
        return Decision(self.factor)


@dataclass(frozen=True)
class decrement:
    """Step decay.

    Args:
        every, fraction: After each `every` epochs, the rate is multiplied by `fraction`.
    """

    every: int
    fraction: float

    def __post_init__(self) -> None:
        _require(self.every >= 1, "`every` must be at least 1", self)

    def decide(self, state: Any, epoch: int, validation_loss: float | None) -> Decision:
        return Decision(self.fraction ** (epoch // self.every))


@dataclass(frozen=True)
class linear:
    """A linear change, after which the rate stays.

    Args:
        start, end: The factors at epoch 0 and from epoch `epochs` on.
        epochs: How long the change takes.
    """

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
    """One change of the rate.

    Args:
        epoch: The last epoch with the initial rate.
        factor: The factor from then on.
    """

    epoch: int
    factor: float

    def decide(self, state: Any, epoch: int, validation_loss: float | None) -> Decision:
        return Decision(1.0 if epoch <= self.epoch else self.factor)


@dataclass(frozen=True)
class triangular:
    """A cyclical rate, which rises from a factor of 1, falls back, and repeats.

    Args:
        peak: The factor at half the period.
        period: The epochs in a cycle.
    """

    peak: float
    period: int

    def __post_init__(self) -> None:
        _require(self.period >= 2, "`period` must be at least 2", self)

    def decide(self, state: Any, epoch: int, validation_loss: float | None) -> Decision:
        height = 1 - abs(2 * (epoch % self.period) / self.period - 1)
        return Decision(1 + (self.peak - 1) * height)


@dataclass(frozen=True)
class from_epoch:
    """Any function of the epoch.

    Args:
        function: Gives the factor for an epoch.
    """

    function: Callable[[int], float]

    def decide(self, state: Any, epoch: int, validation_loss: float | None) -> Decision:
        return Decision(float(self.function(epoch)))


@dataclass(frozen=True)
class cyclic:
    """SWA's cyclical rate, which falls in each cycle. SWA averages only at a cycle's end.

    Args:
        low, high: The factor falls from near `high` to `low`.
        length: The epochs in a cycle.
    """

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
    """Lowers the rate when the validation loss has stopped falling.

    Args:
        fraction: What the rate is then multiplied by.
        patience: How many epochs may pass without a gain.
        threshold: The relative gain that counts.
        stop_factor: The phase ends once the factor is at or below this.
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
    """Any function of the step.

    Args:
        function: Gives the factor for the number of updates that the phase has made.
    """

    function: Callable[[int], float]

    def factor(self, updates: int, total: int | None) -> float:
        return float(self.function(updates))


@dataclass(frozen=True)
class warmup_cosine:
    """A linear warm-up from 0, and then cosine decay to the end of the phase.

    Args:
        warmup_steps: The steps of the warm-up.
        floor: The factor at the end.
    """

    warmup_steps: int
    floor: float = 0.0

    def __post_init__(self) -> None:
        _require_steps(self, "warmup_steps")

    def factor(self, updates: int, total: int | None) -> float:
        total = _known(total, self)
        if updates < self.warmup_steps:
            return updates / self.warmup_steps
        done = min((updates - self.warmup_steps) / max(total - self.warmup_steps, 1), 1.0)
        return self.floor + (1 - self.floor) * 0.5 * (1 + math.cos(math.pi * done))


@dataclass(frozen=True)
class warmup_stable_decay:
    """A linear warm-up from 0, a constant rate, and a linear decay in the phase's last steps.

    The rate before the decay does not depend on the phase's length. So a cooldown can branch off
    from any snapshot, with a phase that ends `decay_steps` after it.

    Args:
        warmup_steps, decay_steps: The steps of the warm-up and of the decay. Either may be 0.
        floor: The factor at the end.
    """

    warmup_steps: int
    decay_steps: int
    floor: float = 0.0

    def __post_init__(self) -> None:
        _require_steps(self, "warmup_steps", "decay_steps")

    def factor(self, updates: int, total: int | None) -> float:
        factor = updates / self.warmup_steps if updates < self.warmup_steps else 1.0
        if not self.decay_steps or (left := _known(total, self) - updates) >= self.decay_steps:
            return factor
        return min(factor, self.floor + (1 - self.floor) * max(left, 0) / self.decay_steps)


Factory = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class TorchSchedule:
    """What `by_step` and `by_epoch` give."""

    factory: Factory
    unit: Literal["step", "epoch"]


def by_step(factory: Factory) -> TorchSchedule:
    """Use a torch scheduler that moves with each optimizer step.

    Args:
        factory: Makes the scheduler from the optimizer and the phase's total steps.

    Returns:
        A schedule for `schedule=`.
    """
    return TorchSchedule(factory, "step")


def by_epoch(factory: Factory) -> TorchSchedule:
    """Use a torch scheduler that moves with each epoch.

    `ReduceLROnPlateau` is given the validation loss, and moves only after epochs that have one.

    Args:
        factory: Makes the scheduler from the optimizer and the phase's total epochs.

    Returns:
        A schedule for `schedule=`.
    """
    return TorchSchedule(factory, "epoch")


StepSchedule = from_step | warmup_cosine | warmup_stable_decay
Schedule = EpochSchedule | StepSchedule | TorchSchedule
