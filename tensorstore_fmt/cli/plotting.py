"""`tsf plot`: the losses, logged values and learning rates of runs as a picture."""

import io
import math
import os
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import typer

from .. import storage
from ..errors import Mismatch, missing_extra, some
from ..foreign.formats import open_document
from ..format.loop_record import Origin, Progress, Row, read_loop, read_origins
from ..storage.urls import without_credentials
from . import options, terminal

FORMATS = ("png", "svg", "pdf")

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_PHASE_NAMES = {"swa": "SWA"}
_RATE = "learning rate"


class _Kind(NamedTuple):
    """One of a run's lines in a panel. The colour is for a run that is drawn alone."""

    colour: str
    alone: str
    among_others: str


_KINDS = {
    "training": _Kind("#0072b2", "-", "-"),
    "validation": _Kind("#d55e00", "-", "--"),
    "validation, smoothed": _Kind("#d55e00", ":", ":"),
    "validation, moving average": _Kind("#009e73", "--", "-."),
    _RATE: _Kind("#444444", "-", "-"),
}


class Curve(NamedTuple):
    label: str
    loop: Progress
    name: str = ""
    """That of its directory, by which its branches know it."""
    origins: tuple[Origin, ...] = ()


def plot(
    run: Annotated[list[str], options.path("RUN...", "Runs' directories, or snapshots.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="A .png, .svg or .pdf to write.")
    ] = "curve.png",
    log: Annotated[bool, typer.Option("--log", help="Put the loss on a log scale.")] = False,
    values: Annotated[
        list[str] | None,
        typer.Option("--value", metavar="NAME", help="Also draw this metric or logged value."),
    ] = None,
) -> None:
    """Draw the losses and learning rates of runs. A branch starts where it left its parent."""
    file_format = os.path.splitext(output)[1][1:].lower()
    if file_format not in FORMATS:
        raise ValueError(f"The output must end in .{', .'.join(FORMATS)}.")
    figure = draw(list(map(_read, run)), values or (), log=log)
    with storage.create(output, durable=False) as file:
        file.write(render(figure, file_format))
    terminal.line(f"Wrote {without_credentials(output)}.")


def _read(run: str) -> Curve:
    with open_document(run) as document:
        record = read_loop(document.tree, document.path)
        origins = read_origins(document.tree, document.path)
    if record is None:
        raise Mismatch(f"{document.path} is not a snapshot of a run, so it has no curve.")
    if not record.progress.curve:
        raise Mismatch(
            f"The run in {document.path} has no curve yet: it has recorded no loss. Transformers "
            "records one at each logging step, Accelerate none, and the others after an epoch."
        )
    store, path = storage.locate(document.path)
    name = os.path.basename(os.path.dirname(store.absolute(path)))
    return Curve(terminal.visible(without_credentials(run)), record.progress, name, origins)


def draw(curves: Sequence[Curve], values: Sequence[str] = (), *, log: bool = False) -> Any:
    """A matplotlib Figure."""
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ImportError as error:
        raise missing_extra("Plotting", "matplotlib") from error

    rows = [row for curve in curves for row in curve.loop.curve]
    known = {name: 0 for row in rows for name in (*row.training_metrics, *row.validation_metrics)}
    if unknown := [name for name in values if name not in known and name != "loss"]:
        raise Mismatch(
            f"No run has logged {some(unknown)}. There is: {some(['loss', *known], 30)}."
        )
    needs_steps = len(curves) > 1 or any(not row.ends_epoch for row in rows)
    unit = "step" if needs_steps and all(row.step is not None for row in rows) else "epoch"
    heights = {"loss": 3} | {name: 2 for name in values if name != "loss"}
    names: list[str | None] = [*heights]
    names += [None] * any(row.learning_rate is not None for row in rows)
    ratios = [heights.get(name or "", 1) for name in names]
    figure = Figure(figsize=(8, 1.2 * sum(ratios)), dpi=130, layout="constrained")
    panels = figure.subplots(len(names), sharex=True, squeeze=False, height_ratios=ratios)[:, 0]
    for panel, name in zip(panels, names, strict=True):
        for number, curve in enumerate(curves):
            colour = _COLOURS[number % len(_COLOURS)] if len(curves) > 1 else None
            _draw_lines(panel, curve, _branch_point(curve, curves), name, unit, colour)
        panel.set_ylabel(terminal.visible(name or _RATE), parse_math=False)
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yscale("log" if log else "linear")
    if names[-1] is None:
        panels[-1].set_ylim(0, 1.12 * panels[-1].get_ylim()[1])
    if len(curves) == 1:
        panels[0].set_title(curves[0].label, loc="left", pad=20, parse_math=False)
        _mark_best(panels[0], curves[0].loop, unit)
        _mark_phases(list(panels), curves[0].loop, unit)
    # Given as lists, because matplotlib would hide a label that starts with an underscore.
    lines = [line for line in panels[0].lines if line.get_gid()]
    legend = panels[0].legend(lines, [line.get_gid() for line in lines], frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    panels[-1].set_xlabel(unit)
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.align_ylabels()
    return figure


def _branch_point(curve: Curve, curves: Sequence[Curve]) -> int:
    """The step at which it left the nearest of its ancestors that is drawn too, or else 0."""
    drawn = {other.name for other in curves} - {curve.name}
    return next((origin.step for origin in reversed(curve.origins) if origin.run in drawn), 0)


def _values(row: Row, name: str | None) -> dict[str, float | None]:
    """What a row gives to the panel of this value. None stands for the learning rate."""
    if name is None:
        return {_RATE: row.learning_rate}
    if name != "loss":
        found = row.training_metrics.get(name), row.validation_metrics.get(name)
        return dict(zip(_KINDS, found, strict=False))
    smoothed, ema = row.smoothed_validation_loss, row.ema_validation_loss
    return dict(zip(_KINDS, (row.training_loss, row.validation_loss, smoothed, ema), strict=False))


def _draw_lines(
    panel: Any, curve: Curve, start: int, name: str | None, unit: str, colour: str | None
) -> None:
    rows = curve.loop.curve
    is_smoothed = any(r.smoothed_validation_loss not in (None, r.validation_loss) for r in rows)
    for label, kind in _KINDS.items():
        points = [(r, y) for r in rows if (y := _values(r, name).get(label)) is not None]
        # A branch begins at the last point that it shares with its parent.
        points = points[
            max(sum((row.step or 0) <= start for row, _ in points) - 1, 0) if start else 0 :
        ]
        if points and (is_smoothed or label != "validation, smoothed"):
            panel.plot(
                [_x(row, unit) for row, _ in points],
                # NaN leaves a gap in the line, which is what a value that is not finite should be.
                [y if math.isfinite(y) else math.nan for _, y in points],
                marker="o" if len(points) <= 60 else "",
                markersize=3,
                color=colour or kind.colour,
                linestyle=kind.among_others if colour else kind.alone,
                gid=f"{curve.label}, {label}" if colour else label,
            )


def render(figure: Any, file_format: str) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format=file_format)
    return picture.getvalue()


def _x(row: Row, unit: str) -> int:
    """Epochs count from 1, as in a run's log."""
    return row.epoch + 1 if unit == "epoch" else row.step or 0


def _mark_best(panel: Any, loop: Progress, unit: str) -> None:
    if (phase := loop.best_phase) is None:
        return
    rows = [row for row in phase.curve if row.epoch == phase.best_epoch]
    row = next((r for r in rows if r.step == phase.best_step), rows[-1] if rows else None)
    if row is not None:
        loss = row.training_loss if phase.min_validation_loss is None else phase.min_validation_loss
        value = f"{loss:.4g}"
        if phase.best_by and row.validation_loss is not None:
            loss = row.validation_loss
            value = f"{terminal.visible(phase.best_by[4:])} {phase.best_loss or 0:.4g}"
        label = f"best: {value} in epoch {row.epoch + 1}"
        panel.plot(_x(row, unit), loss, "*", color="black", markersize=11, gid=label)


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
