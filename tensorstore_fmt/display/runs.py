"""How a run stands, as labelled lines."""

import math
from collections.abc import Mapping, Sequence

from ..errors import some
from ..format.loop_record import LoopRecord, Origin, Progress, Stage
from . import terminal
from .terminal import counted, number


def lowest_loss(loop: Progress) -> float | None:
    """The best model's validation loss; with no best model, the lowest of any phase."""
    if loop.best_phase and (score := loop.best_phase.best_score):
        return score.loss
    phases = [loop.best_phase] if loop.best_phase else loop.phases
    losses = (phase.min_validation_loss for phase in phases)
    return min((loss for loss in losses if loss is not None), default=None)


def run_rows(
    record: LoopRecord, trainer: str | None, origins: Sequence[Origin]
) -> list[tuple[str, str]]:
    loop = record.progress
    phase, curve = record.current_phase, loop.points
    reason = f" ({loop.stop_reason})" if loop.stage is Stage.FINISHED and loop.stop_reason else ""
    averaged = phase.number_of_averaged_models
    rows = [
        ("run", f"{trainer or record.kind}, {loop.stage}{reason}"),
        ("phase", phase.kind + (f", {counted(averaged, 'model')} averaged" if averaged else "")),
        (
            "done",
            counted(loop.epoch, "epoch") + (f", {counted(loop.step, 'step')}" if loop.step else ""),
        ),
    ]
    if trainer:
        del rows[1]  # Its run has no phases.
    if loop.skipped_steps:
        rows.append(("skipped", f"{counted(loop.skipped_steps, 'step')}, for NaN or inf"))
    if (best_loss := lowest_loss(loop)) is not None:
        # From 1, as a run's log counts.
        epoch = loop.best_phase.best_epoch if loop.best_phase else None
        when = f" in epoch {epoch + 1}" if epoch is not None else ""
        best = loop.best_phase
        if best is not None and best.best_by and best.best_loss is not None:
            rows.append((f"best {best.best_by[4:]:.40}", number(best.best_loss) + when))
        elif trainer and best is not None:
            rows.append(("best model", f"step {best.best_step}, with loss {number(best_loss)}"))
        else:
            rows.append(("lowest loss" if trainer else "best loss", number(best_loss) + when))
    for label in ("training", "validation"):
        losses = [loss for row in curve if (loss := getattr(row, f"{label}_loss")) is not None]
        if label == "training" and record.shows_more_by_step():
            losses = [window.mean for window in record.by_step["loss"]]
        if losses:
            ends = f"{number(losses[0])} → {number(losses[-1])}"
            room = min(48, max(8, terminal.width() - 14 - len(ends)))
            rows.append((label, f"{terminal.sparkline(losses, room)}  {ends}"))
    if (final := loop.final) is not None:
        rows.append(("ends with", final.in_words(origins)))
        if final.score is not None:
            has_loss = not (trainer and math.isnan(final.score.loss) and final.score.metrics)
            values = {"loss": final.score.loss} if has_loss else {}
            rows.append(("score", _named({**values, **final.score.metrics})))
    elif last := next((r.validation_metrics for r in reversed(curve) if r.validation_metrics), {}):
        rows.append(("metrics", _named(last)))
    return rows


def _named(values: Mapping[str, float]) -> str:
    return some([f"{name} {number(value)}" for name, value in values.items()], 20)
