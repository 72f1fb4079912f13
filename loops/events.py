"""What a run tells its listeners. A listener is any callable that takes one of these events.

Events come in pairs, nested as run > phase > epoch > step or validation, with snapshots between
any two steps. A resumed run begins with `RunStarted` and goes on where it was, so the first
"ended" events may have had their "started" in an earlier process.

A listener with the attribute `observer = True` promises to change nothing in the run. It is called
on rank 0 only, under random generators of its own. A listener with `state_dict` and
`load_state_dict` is saved in snapshots, and restored before `RunStarted`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import torch

    from tensorstore_fmt.internal import Row

__all__ = [
    "EpochEnded",
    "EpochStarted",
    "Event",
    "Listener",
    "Logged",
    "PhaseEnded",
    "PhaseStarted",
    "ResumeChecked",
    "RunEnded",
    "RunStarted",
    "SnapshotEnded",
    "SnapshotStarted",
    "StepEnded",
    "StepStarted",
    "ValidationEnded",
    "ValidationStarted",
]


@dataclass(frozen=True)
class Event:
    """Where the run is. Steps and epochs count over the whole run, through all its phases.

    Attributes:
        step: The steps completed: 0 in the first `StepStarted`, and 1 in the first `StepEnded`.
        epoch: The epoch in progress, from 0. Between epochs, the number completed.
        phase: "simple" or "swa".
    """

    step: int
    epoch: int
    phase: Literal["simple", "swa"]


Listener = Callable[[Event], object]


@dataclass(frozen=True)
class RunStarted(Event):
    """Comes first, and again after each recovery, when `step` goes back to the snapshot's.

    Attributes:
        model, optimizers, device, config: The run's own. The optimizers are by name.
        directory: Where snapshots go, or None.
        resumed_from: The snapshot that was restored, or None.
        finished: The restored run has no work left.
        total_steps, total_epochs: The plan's length, or None where it cannot be known.
        skipped_steps: As in `StepEnded`.
    """

    model: torch.nn.Module = field(repr=False)
    optimizers: Mapping[str, torch.optim.Optimizer] = field(repr=False)
    device: torch.device
    directory: str | None
    resumed_from: str | None
    finished: bool
    total_steps: int | None
    total_epochs: int | None
    config: Mapping[str, Any]
    skipped_steps: int = 0


@dataclass(frozen=True)
class RunEnded(Event):
    """Comes last however the run ends, so it is the place to release what a listener holds.

    Attributes:
        finished: The run has no work left.
        reason: The result's `stop_reason`, or else "interrupted", "error" or "left".
        weights: Which weights a finished run has left in the model, in words.
        score: Their validation loss and metrics by name, if there is validation.
    """

    finished: bool
    reason: str
    weights: str | None = None
    score: Mapping[str, float] | None = None


@dataclass(frozen=True)
class ResumeChecked(Event):
    """The verdict on a resume. A second one follows if a later step overturns "verified".

    Attributes:
        verified: Whether the repeated steps have the first attempt's bits, or None if none could be
            compared.
        message: The line that the run prints.
        resumed_at: The snapshot's step.
        first_difference: The first step that differs, counted from 1, or None.
        part: What differs there: "batch", "loss", "buffer" or "parameter".
        rounding: The difference is no larger than kernels that are not deterministic would cause.
    """

    verified: bool | None
    message: str
    resumed_at: int
    first_difference: int | None
    part: str | None
    rounding: bool


@dataclass(frozen=True)
class PhaseStarted(Event):
    """A phase of the plan has begun."""


@dataclass(frozen=True)
class PhaseEnded(Event):
    """A phase of the plan is over.

    Attributes:
        reason: Why, such as "epochs", "steps" or "patience".
    """

    reason: str


@dataclass(frozen=True)
class EpochStarted(Event):
    """An epoch has begun, and its learning rate is set."""


@dataclass(frozen=True)
class EpochEnded(Event):
    """An epoch is over, with any validation that follows it.

    Attributes:
        row: The epoch's losses, metrics and learning rate, as in `Result.history`.
    """

    row: Row


@dataclass(frozen=True)
class StepStarted(Event):
    """The step's batches are fetched. Listeners hear this; iterating over a `Run` leaves it out.

    Attributes:
        batches: This rank's micro-batches, on the device.
    """

    batches: list[Any] = field(repr=False)


@dataclass(frozen=True)
class StepEnded(Event):
    """The update is made. While listeners hear this, the parameters still have their gradients.

    Attributes:
        learning_rate: What this step used, in the first parameter group of the first optimizer.
        skipped: No update was made, because of a float16 overflow, a loss that was not finite, or
            `skip_steps`. In the last case the loss is NaN.
        skipped_steps: How many of the run's steps were skipped because a value was not finite.
    """

    learning_rate: float
    skipped: bool
    _read_loss: Callable[[], float] = field(repr=False, compare=False)
    _read_metrics: Callable[[], dict[str, float]] = field(repr=False, compare=False)
    _read_logs: Callable[[], dict[str, float]] = field(default=dict, repr=False, compare=False)
    _gradient_norm: Any = field(default=None, repr=False, compare=False)
    skipped_steps: int = 0
    _has_loss: bool = field(default=True, repr=False, compare=False)
    _total_steps: int | None = field(default=None, repr=False, compare=False)

    @property
    def loss(self) -> float:
        """This step's loss over all ranks. On a GPU, reading it waits for the device.

        Under `Job` it is what this rank has logged as `loss`, or else NaN.
        """
        return self._read_loss()

    @property
    def gradient_norm(self) -> float | None:
        """The norm before clipping, or None without `gradients=`. On a GPU, reading it waits."""
        return None if self._gradient_norm is None else float(self._gradient_norm)

    @property
    def metrics(self) -> dict[str, float]:
        """This rank's metrics and logged values over the epoch so far. On a GPU, this waits."""
        return self._read_metrics()

    @property
    def logs(self) -> dict[str, float]:
        """The values that this rank logged in this step. On a GPU, reading them waits."""
        return self._read_logs()


@dataclass(frozen=True)
class Logged(Event):
    """A `Job` has been given values after an epoch's last step, such as a validation's."""

    _read_values: Callable[[], dict[str, float]] = field(repr=False, compare=False)

    @property
    def values(self) -> dict[str, float]:
        """The values by name. On a GPU, reading them waits."""
        return self._read_values()


@dataclass(frozen=True)
class ValidationStarted(Event):
    """A validation has begun.

    Attributes:
        weights: "model", "ema" for the moving average, or "average" for SWA's.
    """

    weights: Literal["model", "ema", "average"]


@dataclass(frozen=True)
class ValidationEnded(Event):
    """A validation is over. While listeners hear this, the model has the weights that it names.

    Attributes:
        weights: As in `ValidationStarted`.
        loss, metrics: Their values over all ranks. The metrics include logged values.
    """

    weights: Literal["model", "ema", "average"]
    loss: float
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class SnapshotStarted(Event):
    """A snapshot is about to be taken.

    Attributes:
        reason: One of "steps", "seconds", "best", "start", "signal", "end" or "request".
    """

    reason: str


@dataclass(frozen=True)
class SnapshotEnded(Event):
    """Training goes on after a snapshot.

    Attributes:
        reason: As in `SnapshotStarted`.
        background: The file is still being written.
        seconds: How long training waited.
    """

    reason: str
    background: bool
    seconds: float
