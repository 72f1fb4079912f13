"""`fit` and `Run`: training that can be stopped at any moment and started again."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, fields
from functools import partial
from types import TracebackType
from typing import Any, Literal, Self

import torch
from torch import nn
from torch.optim import Optimizer

from loops.engine.arguments import Arguments
from loops.engine.custom_step import Step
from loops.engine.loss import Loss, Precision
from loops.engine.trainer import Trainer
from loops.events import Event, Listener
from loops.gradients import Transform
from loops.machine.plans import Plan, Recovery, StopCriteria
from loops.machine.state import LoopState, SimplePoint, loop_state, simple_points
from loops.snapshots.options import Snapshots
from tensorstore_fmt.internal import FinalWeights, Row, Score, text_of_run


@dataclass(frozen=True)
class Result:
    """What `fit` returns.

    Attributes:
        state: A `SimpleLoopState`, an `SWALoopState` or a `SimpleThenSWALoopState`.
        step, epochs: How many the run has completed, over all its starts.
        finished: The model holds its final weights, and the same call would do no more work.
        stop_reason: Why it ended, such as "epochs", "steps", "patience" or "max_seconds".
        resumed_from: The path of the snapshot that this start went on from, or None.
        resume_verified: Whether the steps that this start repeated have the same bits as in the
            first attempt. It is None if nothing was compared, as in a start that did not resume.
        last_loss, training_metrics: The mean training loss and the metrics of the last epoch.
        weights, weights_step: Which weights the model holds, and of which step: "last", "best"
            or SWA's "average", as `read_weights` calls them. The best may be the moving average.
        validation_loss, validation_metrics: The score of those weights, if they were validated.
            Until the run has finished, the metrics are those of its last validation.
        last_validation_loss: That of the last validation of the training weights.
        skipped_steps: How many made no update, because a value was not finite.
        learning_curve: A tuple of epoch, training loss, smoothed validation loss and validation
            loss, for each epoch and each validation in mid-epoch.
        history: A row for each epoch, with `epoch`, `step`, `learning_rate`, `training_loss`,
            `validation_loss`, `training_metrics` and `validation_metrics`.
        extras: The values of `extras=`.
    """

    state: LoopState = field(repr=False)
    step: int
    epochs: int
    finished: bool
    stop_reason: str | None
    resumed_from: str | None
    last_loss: float | None
    last_validation_loss: float | None
    training_metrics: dict[str, float]
    validation_metrics: dict[str, float]
    learning_curve: list[SimplePoint] = field(repr=False)
    history: list[Row] = field(repr=False)
    extras: dict[str, Any] = field(repr=False)
    resume_verified: bool | None = None
    weights: Literal["last", "best", "average"] = "last"
    weights_step: int = 0
    validation_loss: float | None = None
    skipped_steps: int = 0
    _text: Callable[[], str] = field(default=str, repr=False, compare=False)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """A notebook shows what `tsf inspect` says of the run."""
        printer.text(self._text())


def fit(
    model: nn.Module,
    optimizer: Optimizer | Mapping[str, Optimizer],
    train_loader: Iterable[Any],
    *,
    plan: Plan,
    loss: Loss | None = None,
    step: Step | None = None,
    validation: Iterable[Any] | None = None,
    validation_loss: Loss | None = None,
    snapshots: str | os.PathLike[str] | Snapshots | None = None,
    seed: int | None = None,
    accumulate: int = 1,
    config: Any = None,
    extras: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    precision: Precision = None,
    gradients: Sequence[Transform] = (),
    metrics: Mapping[str, Any] | None = None,
    stop: StopCriteria | None = None,
    non_finite: Literal["stop", "skip"] = "stop",
    init: Callable[[nn.Module], object] | None = None,
    recover: Recovery | None = None,
    listeners: Sequence[Listener] | None = None,
    skip_steps: Iterable[int | range] = (),
    global_accumulate: int | None = None,
) -> Result:
    """Train by `plan`, going on from the newest snapshot, and leave the final weights in `model`.

    Args:
        model: A module. It may be compiled, or wrapped in DDP or FSDP2.
        optimizer: A torch optimizer, or for a custom step a dict of them by name. One that needs
            a closure gets one, and a schedule-free one is in evaluation mode when validated.
        train_loader: A `DataLoader`, a list of batches or any other iterable of batches.
        plan: How long to train, and with what schedule: `Simple`, `SWA` or `SimpleThenSWA`.
        loss: A function of (model, batch) that gives a scalar or an `Output`. See `supervised` and
            `causal_lm`.
        step: In place of `loss`, a function of (`Context`, batch) that makes its own updates.
        validation: The batches to validate on.
        validation_loss: Replaces `loss` in validation and in SWA's batch-norm pass.
        snapshots: Checkpointing: a directory, a URL or `Snapshots`. Without it nothing is saved.
        seed: The random seed for the data's order, its augmentation and every draw in training.
            By default it is drawn from torch's generator, and a resume takes the snapshot's.
        accumulate: Gradient accumulation: each rank's batches per optimizer step.
        global_accumulate: Gradient accumulation over all ranks together, in place of `accumulate`.
            The run then gives the same bits on any number of ranks.
        config: Your hyperparameters, which are stored, shown, and compared on resuming.
        extras: Your own state: values, or objects with `state_dict`, that are saved and restored
            with the run.
        device: Where the model and the batches go. By default they go where the model is.
        precision: Mixed precision: "bfloat16", or "float16" with a loss scaler.
        gradients: Gradient clipping and other transforms from `loops.gradients`, which are applied
            in order before each update.
        metrics: Metrics by name, from `loops.metrics` or torchmetrics.
        stop: Limits and tolerances that end the run before its plan does.
        non_finite: Whether a NaN or infinite loss raises `Diverged`, or skips its step. "skip" also
            skips steps whose gradients are not finite, and raises `Diverged` after 100 in a row.
        init: Is called with the model when nothing was restored, as for a warm start.
        recover: A `Recovery`: the errors after which the run restores a snapshot and goes on.
        listeners: Callbacks that take `loops.events`. They replace the default, which is a progress
            bar or log lines.
        skip_steps: Steps, counted from 1, whose batches are read and not trained on. Snapshots
            record them, so a later start leaves them out too.

    Returns:
        A `Result`.

    Raises:
        Diverged: If the loss or the weights are not finite. It says where that began.
        Interrupted: On SIGTERM, SIGINT, SIGUSR1 or SIGHUP, after the step is finished and saved.
        SettingsChanged: If the snapshot was made with settings that this call contradicts.
        ValueError: Before the first step, if the arguments contradict each other.
    """
    with Run(**locals()) as run:
        return run.finish()


class Run(Arguments):
    """A run that the caller steps through. It takes the arguments of `fit`, and raises its errors.

    In `with loops.Run(...) as run:`, iterating over `run` trains, and gives the events between
    steps. Leaving the block early, other than by an error, saves the run.
    """

    _trainer: Trainer | None = None
    _open = False

    def __enter__(self) -> Self:
        if self._trainer is not None:
            raise RuntimeError("A Run can be entered once. Make another to go on.")
        self._events: deque[Event] = deque()
        self._between = self._broken = False
        with ExitStack() as stack:
            self._trainer = Trainer(self._as_arguments(), stack, self._events)
            self._trainer.start()
            stack.push(self._leave)
            self._stack, self._open = stack.pop_all(), True
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._open = False
        self._stack.__exit__(kind, error, traceback)

    def __iter__(self) -> Iterator[Event]:
        while True:
            trainer = self._entered()
            while self._events:
                yield self._events.popleft()
            if not self._advance(trainer):
                return

    def finish(self) -> Result:
        """Train to the end.

        Returns:
            A `Result`.
        """
        trainer = self._entered()
        if self._between:
            self._advance(trainer)
        self._broken = True
        while not trainer.over:
            trainer.turn()
            trainer.between_turns(alone=True)
            self._events.clear()
        self._broken = False
        self._events.clear()
        return self.result

    def snapshot(self) -> None:
        """Save now, and wait until the snapshot is on disk. All ranks must call this together."""
        self._entered().save("request", waits=True)

    @property
    def result(self) -> Result:
        """The run so far. Its tensors are the run's own, and change as it goes on."""
        return _result_of(self._trainer or self._entered())

    def _as_arguments(self) -> Arguments:
        """A copy for the trainer. A cycle with it would keep the model alive after the run."""
        return Arguments(**{field.name: getattr(self, field.name) for field in fields(Arguments)})

    def _entered(self) -> Trainer:
        if self._trainer is None or not self._open:
            raise RuntimeError("Use a Run inside its block: `with loops.Run(...) as run:`.")
        if self._broken:
            raise RuntimeError("This run was ended by an error. Make another to go on from disk.")
        return self._trainer

    def _advance(self, trainer: Trainer) -> bool:
        """Do the next turn, or what comes after it. False once there is nothing left to do."""
        if not self._between and trainer.over:
            return False
        self._broken = True
        trainer.between_turns(alone=False) if self._between else trainer.turn()
        self._between, self._broken = not self._between, False
        return True

    def _leave(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._trainer is not None and error is None and not self._broken:
            self._trainer.leave()


def _result_of(trainer: Trainer) -> Result:
    state, progress = trainer.state, trainer.state.progress
    rows = progress.curve
    row = next((row for row in reversed(rows) if row.validation_loss is not None), None)
    last = None if row is None else Score(row.validation_loss or 0.0, row.validation_metrics)
    final = progress.final if trainer.finished else None
    is_stale = final is None and row is not None and row.step != progress.step
    final = final or FinalWeights("last", progress.step, last)
    model = state.weights.training()
    model.update(
        {name: one.detach() for name, one in model.items() if isinstance(one, nn.Parameter)}
    )
    tensors = {"model": model, "optimizer": state.optimizers.state_dict(), **state.weights.copies}
    return Result(
        state=loop_state(state.record(), tensors),
        step=progress.step,
        epochs=progress.epoch,
        finished=trainer.finished,
        stop_reason=trainer.stop_reason,
        resumed_from=trainer.resumed_from,
        last_loss=rows[-1].training_loss if rows else None,
        last_validation_loss=last.loss if last else None,
        training_metrics=dict(rows[-1].training_metrics) if rows else {},
        validation_metrics=dict(final.score.metrics) if final.score else {},
        learning_curve=[point for phase in progress.phases for point in simple_points(phase)],
        history=[row for row in rows if row.ends_epoch],
        extras=dict(state.extras.values),
        resume_verified=trainer.snapshotter.check.verified if trainer.snapshotter else None,
        weights=final.name,
        weights_step=final.step,
        validation_loss=final.score.loss if final.score and not is_stale else None,
        skipped_steps=progress.skipped_steps,
        _text=partial(text_of_run, state.record(), trainer.origins),
    )
