"""What a training loop tells the checkpointer about itself."""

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
    best_step: int | None = None,
    ends_with: Literal["last", "best", "average"] = "last",
) -> Part:
    """The record by which `tsf inspect`, `tsf plot` and `read_weights` know a run."""
    scores = {
        row.step: Score(row.validation_loss, row.validation_metrics)
        for row in curve
        if row.validation_loss is not None
    }
    losses = [score.loss for score in scores.values()]
    last, least = (losses[-1], min(losses)) if losses else (None, None)
    best: Any = {"best_step": best_step, "best_score": scores.get(best_step)}
    phase = PhaseProgress("simple", epoch, step, last, least, curve=tuple(curve), **best)
    progress = Progress(Stage.TRAINING, step, (phase,))
    if stop_reason is not None:
        at = best_step or step if ends_with == "best" else step
        final = FinalWeights(ends_with, at, None if ends_with == "average" else scores.get(at))
        progress = Progress(Stage.FINISHED, step, (phase,), stop_reason, final=final)
    return Part(LoopRecord("SimpleLoopState", progress, tuple(left_out)).to_plain)
