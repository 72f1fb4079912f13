"""`tsf plot`: a run's losses and learning rate as a picture."""

import io
import math
import os
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from .. import storage
from ..errors import Mismatch, missing_extra
from ..foreign.formats import open_document
from ..format.loop_record import Progress, Row, read_loop
from ..storage.urls import without_credentials
from . import options, terminal

FORMATS = ("png", "svg", "pdf")

_LOSSES = {
    "training_loss": ("training", "#0072b2", "-"),
    "validation_loss": ("validation", "#d55e00", "-"),
    "smoothed_validation_loss": ("validation, smoothed", "#d55e00", ":"),
    "ema_validation_loss": ("validation, moving average", "#009e73", "--"),
}
_PHASE_NAMES = {"swa": "SWA"}


def plot(
    run: Annotated[str, options.path("RUN", "A run's directory, or one of its snapshots.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="A .png, .svg or .pdf to write.")
    ] = "curve.png",
    log: Annotated[bool, typer.Option("--log", help="Put the loss on a log scale.")] = False,
) -> None:
    """Draw a run's losses and learning rate, with its phases and its best epoch."""
    file_format = os.path.splitext(output)[1][1:].lower()
    if file_format not in FORMATS:
        raise ValueError(f"The output must end in .{', .'.join(FORMATS)}.")
    with open_document(run) as document:
        record = read_loop(document.tree, document.path)
    if record is None:
        raise Mismatch(f"{document.path} is not a snapshot of a run, so it has no curve.")
    if not (loop := record.progress).curve:
        raise Mismatch(
            f"The run in {document.path} has no curve yet: it has recorded no loss. Transformers "
            "records one at each logging step, Accelerate none, and the others after an epoch."
        )
    figure = draw(loop, terminal.visible(without_credentials(run)), log=log)
    with storage.create(output, durable=False) as file:
        file.write(render(figure, file_format))
    terminal.line(f"Wrote {without_credentials(output)}.")


def draw(loop: Progress, title: str, *, log: bool = False) -> Any:
    """A matplotlib Figure."""
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ImportError as error:
        raise missing_extra("Plotting", "matplotlib") from error

    rows = loop.curve
    by_step = any(not row.ends_epoch for row in rows) and all(r.step is not None for r in rows)
    unit = "step" if by_step else "epoch"
    heights = [3, 1] if any(row.learning_rate is not None for row in rows) else [3]
    figure = Figure(figsize=(8, 1.2 * sum(heights)), dpi=130, layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]

    losses = panels[0]
    smoothed = any(row.smoothed_validation_loss not in (None, row.validation_loss) for row in rows)
    for field, (label, colour, dashes) in _LOSSES.items():
        if field != "smoothed_validation_loss" or smoothed:
            _series(losses, rows, unit, field, label=label, color=colour, linestyle=dashes)
    _mark_best(losses, loop, unit)
    losses.set(ylabel="loss", yscale="log" if log else "linear")
    losses.set_title(title, loc="left", pad=20, parse_math=False)
    losses.legend(frameon=False)
    if len(panels) > 1:
        _series(panels[1], rows, unit, "learning_rate", color="#444444")
        panels[1].set(ylabel="learning rate", ylim=(0, 1.12 * panels[1].get_ylim()[1]))

    _mark_phases(list(panels), loop, unit)
    panels[-1].set_xlabel(unit)
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for panel in panels:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    figure.align_ylabels()
    return figure


def render(figure: Any, file_format: str) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format=file_format)
    return picture.getvalue()


def _x(row: Row, unit: str) -> int:
    """Epochs count from 1, as in a run's log."""
    return row.epoch + 1 if unit == "epoch" else row.step or 0


def _series(panel: Any, rows: Sequence[Row], unit: str, field: str, **style: str) -> None:
    points = [(_x(r, unit), y) for r in rows if (y := getattr(r, field)) is not None]
    if points:
        # NaN leaves a gap in the line, which is what a loss that is not finite should be.
        ys = [y if math.isfinite(y) else math.nan for _, y in points]
        marker = "o" if len(points) <= 60 else ""
        panel.plot([x for x, _ in points], ys, marker=marker, markersize=3, **style)


def _mark_best(panel: Any, loop: Progress, unit: str) -> None:
    if (phase := loop.best_phase) is None:
        return
    rows = [row for row in phase.curve if row.epoch == phase.best_epoch]
    row = next((r for r in rows if r.step == phase.best_step), rows[-1] if rows else None)
    if row is not None:
        loss = row.training_loss if phase.min_validation_loss is None else phase.min_validation_loss
        label = f"best: {loss:.4g} in epoch {row.epoch + 1}"
        panel.plot(_x(row, unit), loss, "*", color="black", markersize=11, label=label)


def _mark_phases(panels: Sequence[Any], loop: Progress, unit: str) -> None:
    left, right = panels[0].get_xlim()
    phases = [phase for phase in loop.phases if phase.curve]
    ends = [_x(phase.curve[-1], unit) + (0.5 if unit == "epoch" else 0) for phase in phases]
    edges = [left, *ends[:-1], right]
    for phase, start, end in zip(phases, edges, edges[1:], strict=False):
        if phase.kind == "swa":
            for panel in panels:
                panel.axvspan(start, end, color="#888888", alpha=0.12, linewidth=0)
        panels[0].text(
            (start + end) / 2,
            1.01,
            _PHASE_NAMES.get(phase.kind, phase.kind),
            transform=panels[0].get_xaxis_transform(),
            ha="center",
            va="bottom",
            color="#555555",
            parse_math=False,
        )
    panels[0].set_xlim(left, right)
