"""What a training loop tells the checkpointer about itself."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

import tensorstore_fmt as tsf
from loops.runtime.readback import Request
from loops.snapshots.curve import StepCurve
from loops.state.objects import UserObjects
from loops.state.parts import Part, Parts
from tensorstore_fmt.internal import (
    FinalWeights,
    LoopRecord,
    PhaseProgress,
    Progress,
    RankedStep,
    Row,
    Score,
    Stage,
)

JOB = "Job"
"""The `trainer` of a hand-written loop."""


@dataclass(frozen=True)
class Host:
    """A loop's parts and objects. It has no say in when they are saved."""

    trainer: str | None
    """The library whose loop it is, or None for `fit`."""
    objects: Callable[[], UserObjects]
    parts: Callable[[], Parts]
    """What a snapshot holds, in the layout of spec/loop-state.md. All ranks call this together."""
    load: Callable[[tsf.File, bool], list[str]]
    """Sets the run from a snapshot, or a new branch from one, and gives notices of any changes.

    It is called again on an older snapshot if any rank meets damage, so it waits for no rank.
    """
    seed: Callable[[], int] = torch.initial_seed
    """What ranks that a snapshot lacks derive their generators from."""
    metadata: Callable[[], Mapping[str, str] | None] = lambda: None
    ranks_alike: bool = False
    """The ranks differ in nothing but their batches, and a snapshot has one record for all."""
    before_save: Callable[[str | None], None] = lambda reason: None
    """It may raise. A snapshot that is only put on standby has no reason."""
    after_save: Callable[[str, bool, float], None] = lambda reason, background, seconds: None
    requests: Callable[[], Iterable[Request]] = tuple
    """What `before_save` and `parts` read from devices, so that one wait can fetch it all."""
    device: Callable[[], torch.device | None] = lambda: None
    """Where a restore puts what was on an accelerator. By default that is the current one."""
    curve: StepCurve = field(default_factory=StepCurve)
    """The host adds each step's loss and other values to it, and snapshots hold it."""

    @property
    def record(self) -> str:
        """The entry of a snapshot that has what only a resume needs."""
        return "resume" if self.trainer is None else "trainer"


LABEL = Part(lambda: None)
"""The place of `check` in that record, which the snapshotter fills in."""


def trainer_record(name: str, settings: object) -> dict[str, Part]:
    """What the record of another library's snapshot starts with."""
    return {"name": Part(lambda: name), "settings": Part(lambda: settings), "check": LABEL}


def loop_part(
    step: int,
    epoch: int,
    *,
    stop_reason: str | None = None,
    curve: Sequence[Row] = (),
    left_out: Iterable[str] = (),
    best_steps: Sequence[int] = (),
    validates_average: bool = False,
    ends_with: Literal["last", "best", "average"] = "last",
) -> Part:
    """The record by which `tsf inspect`, `tsf plot` and `read_weights` know a run.

    Args:
        curve: The last row of a step has the score of that step's weights.
        best_steps: Those with a snapshot that pruning keeps as best. The first is the best model.
        validates_average: The validations are of an average, and not of the training weights.
    """
    rows = {row.step: row for row in curve}
    losses = [row.validation_loss for row in curve if row.validation_loss is not None]
    last, least = (losses[-1], min(losses)) if losses else (None, None)
    best: dict[str, Any] = {"best_is_ema": validates_average}
    for at in best_steps[:1]:
        best_epoch = rows[at].epoch if at in rows else None
        best |= {"best_step": at, "best_epoch": best_epoch, "best_score": _score(rows.get(at))}
        best |= {"leaders": tuple(RankedStep(one, math.inf) for one in best_steps[1:])}
    phase = PhaseProgress("simple", epoch, step, last, least, curve=tuple(curve), **best)
    progress = Progress(Stage.TRAINING, step, (phase,), score=_score(rows.get(step)))
    if stop_reason is not None:
        at = best_steps[0] if ends_with == "best" else step
        is_scored = (ends_with == "average") == validates_average
        final = FinalWeights(ends_with, at, _score(rows.get(at)) if is_scored else None)
        progress = Progress(Stage.FINISHED, step, (phase,), stop_reason, final=final)
    return Part(LoopRecord("SimpleLoopState", progress, tuple(left_out)).to_plain)


def _score(row: Row | None) -> Score | None:
    """A trainer's validation may have metrics and no loss, which is then NaN."""
    if row is None or (row.validation_loss is None and not row.validation_metrics):
        return None
    loss = math.nan if row.validation_loss is None else row.validation_loss
    return Score(loss, row.validation_metrics)
