"""A run's state as users see it. The machine's own state is the format's `Progress`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorstore_fmt.internal import LoopRecord, PhaseProgress

Tensors = Mapping[str, Any]


class SimplePoint(NamedTuple):
    epoch: int
    training_loss: float
    smoothed_validation_loss: float | None
    validation_loss: float | None


class SWAPoint(NamedTuple):
    epoch: int
    training_loss: float
    validation_loss: float | None


class BestModel(NamedTuple):
    epoch: int
    tensors: Tensors
    """Trainable parameters and buffers. Frozen parameters are never copied."""


@dataclass(frozen=True)
class SimpleLoopState:
    """The state of a `Simple` phase.

    Attributes:
        model: The training weights, which a run with more epochs would go on from.
        optimizer: Its `state` by parameter name, and `param_groups`. With several optimizers, those
            by name.
        epoch: The epochs completed.
        last_validation_loss, min_validation_loss: None before the first validation.
        min_validation_loss_model: The best model's `epoch` and `tensors`, or None.
        learning_curve: Tuples of epoch, training loss, smoothed validation loss and validation
            loss.
    """

    model: Tensors = field(repr=False)
    optimizer: Mapping[str, Any] = field(repr=False)
    epoch: int
    last_validation_loss: float | None
    min_validation_loss: float | None
    min_validation_loss_model: BestModel | None = field(repr=False)
    learning_curve: list[SimplePoint] = field(repr=False)


@dataclass(frozen=True)
class SWALoopState:
    """The state of an `SWA` phase.

    Attributes:
        model, optimizer, epoch, last_validation_loss, min_validation_loss: As in `SimpleLoopState`.
        number_of_averaged_models: How many models the average holds.
        averaged_models: The average's tensors by name, or None before the first.
        learning_curve: Tuples of epoch, training loss and validation loss.
    """

    model: Tensors = field(repr=False)
    optimizer: Mapping[str, Any] = field(repr=False)
    epoch: int
    last_validation_loss: float | None
    min_validation_loss: float | None
    number_of_averaged_models: int
    averaged_models: Tensors | None = field(repr=False)
    learning_curve: list[SWAPoint] = field(repr=False)


@dataclass(frozen=True)
class SimpleThenSWALoopState:
    """The states of both phases of a `SimpleThenSWA` plan.

    Attributes:
        simple: A `SimpleLoopState`. Once SWA has started, its `model` and `optimizer` are empty.
        swa: An `SWALoopState`, or None until that phase starts.
    """

    simple: SimpleLoopState
    swa: SWALoopState | None


LoopState = SimpleLoopState | SWALoopState | SimpleThenSWALoopState


def simple_points(phase: PhaseProgress) -> list[SimplePoint]:
    return [
        SimplePoint(
            row.epoch, row.training_loss_or_nan, row.smoothed_validation_loss, row.validation_loss
        )
        for row in phase.points
    ]


def loop_state(record: LoopRecord, tree: Mapping[str, Any]) -> LoopState:
    """The public state class, from the loop record and a snapshot's groups of tensors."""
    optimizers = tree.get("optimizer") or {}
    optimizer = (
        optimizers["main"]
        if isinstance(optimizers, dict) and list(optimizers) == ["main"]
        else optimizers
    )
    phases = record.progress.phases or (record.current_phase,)
    simple = swa = None
    for phase in phases:
        current = phase is phases[-1]
        shared: dict[str, Any] = {
            "model": tree["model"] if current else {},
            "optimizer": optimizer if current else {},
            "epoch": phase.epoch,
            "last_validation_loss": phase.last_validation_loss,
            "min_validation_loss": phase.min_validation_loss,
        }
        if phase.kind == "simple":
            epoch, best = phase.best_epoch, tree.get("best")
            simple = SimpleLoopState(
                **shared,
                min_validation_loss_model=(
                    None if epoch is None or best is None else BestModel(epoch, best)
                ),
                learning_curve=simple_points(phase),
            )
        else:
            swa = SWALoopState(
                **shared,
                number_of_averaged_models=phase.number_of_averaged_models,
                averaged_models=tree.get("average"),
                learning_curve=[
                    SWAPoint(row.epoch, row.training_loss_or_nan, row.validation_loss)
                    for row in phase.points
                ],
            )
    if record.kind == "SimpleThenSWALoopState" and simple is not None:
        return SimpleThenSWALoopState(simple, swa)
    state = swa or simple
    assert state is not None
    return state
