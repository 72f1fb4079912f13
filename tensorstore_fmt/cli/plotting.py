"""`tsf plot`: the losses, logged values and learning rates of runs as a picture."""

import io
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import typer

from .. import storage
from ..checkpoints import history
from ..checkpoints.directory import Directory
from ..checkpoints.start_log import with_ending
from ..checkpoints.status import runs_in
from ..display import terminal
from ..errors import Error, Mismatch, missing_extra, some
from ..foreign.formats import open_document
from ..format.curves import Row
from ..format.loop_record import LoopRecord, Origin, Progress, read_loop, read_origins
from ..storage.urls import without_credentials
from . import options

FORMATS = ("png", "svg", "pdf")

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_PHASE_NAMES = {"swa": "SWA"}
_RATE = "learning rate"
_FEW = 3
"""So many runs can share a panel for training and validation."""
_LONGEST = 40
_Lines = dict[str, list[tuple[int, float]]]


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


class _Pen(NamedTuple):
    """What tells a run's lines from the others'. One that is drawn alone has no colour."""

    colour: Any
    style: Any = "-"


class Curve(NamedTuple):
    label: str
    record: LoopRecord
    name: str = ""
    """That of its directory, by which its branches know it."""
    origins: tuple[Origin, ...] = ()


class _Panel(NamedTuple):
    name: str | None
    """The value that it shows. None stands for the learning rate."""
    height: int
    only: str = ""
    """With many runs, training and validation have a panel each."""


def plot(
    run: Annotated[list[str], options.path("RUN...", "Runs, folders of runs, or snapshots.")],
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
    figure = draw(_curves_in(run), values or (), log=log)
    with storage.create(output, durable=False) as file:
        file.write(render(figure, file_format))
    terminal.line(f"Wrote {without_credentials(output)}.")


def _curves_in(places: Sequence[str]) -> list[Curve]:
    """Among several runs, one that has no curve is left out with a note."""
    runs: list[str] = []
    for place in places:
        store, path = storage.locate(place)
        found: list[Directory] = []
        if store.is_directory(path) and not history.entries_in(store.names(path)):
            with suppress(FileNotFoundError):
                found = runs_in([place])
        root = str(store.public(store.absolute(path)))
        below = (str(one.store.public(one.root)).removeprefix(root) for one in found)
        runs += [place.rstrip("/") + one for one in below] or [place]
    curves, errors = [], []
    for run in dict.fromkeys(runs):
        try:
            curves.append(_read(run))
        except (Error, OSError) as error:
            store, path = storage.locate(run)
            if isinstance(error, FileNotFoundError) and not store.is_directory(path):
                raise  # A mistyped name.
            errors.append(error)
    if not curves:
        raise errors[0]
    for failure in errors:
        terminal.note(f"{terminal.explain(failure)} It is left out.")
    return curves


def _read(run: str) -> Curve:
    with open_document(run) as document:
        name = os.path.basename(document.path)
        tree = with_ending(document.tree, run, name) if document.steps else document.tree
        record = read_loop(tree, document.path, with_curves=True)
        origins = read_origins(document.tree, document.path)
    if record is None:
        raise Mismatch(f"{document.path} is not a snapshot of a run, so it has no curve.")
    if not (record.progress.curve or record.by_step):
        raise Mismatch(f"{document.path} has no curve: it has recorded no loss.")
    store, path = storage.locate(document.path)
    name = os.path.basename(os.path.dirname(store.absolute(path)))
    return Curve(terminal.visible(without_credentials(run)), record, name, origins)


def draw(curves: Sequence[Curve], values: Sequence[str] = (), *, log: bool = False) -> Any:
    """A matplotlib Figure."""
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ImportError as error:
        raise missing_extra("Plotting", "matplotlib") from error

    rows = [row for curve in curves for row in curve.record.progress.curve]
    known = {name: 0 for row in rows for name in (*row.training_metrics, *row.validation_metrics)}
    by_step = {name: 0 for curve in curves for name in curve.record.by_step}
    if unknown := [name for name in values if name not in {"loss", *known, *by_step}]:
        there = list({"loss": 0} | known | by_step)
        raise Mismatch(f"No run has logged {some(unknown)}. There is: {some(there, 30)}.")
    needs_steps = len(curves) > 1 or curves[0].record.shows_more_by_step()
    needs_steps |= any(not row.ends_epoch for row in rows) or bool({*values} - {"loss", *known})
    unit = "step" if needs_steps and all(row.step is not None for row in rows) else "epoch"
    parts = ("training", "validation") if len(curves) > _FEW else ("",)
    names = dict.fromkeys(("loss", *values))
    wanted = [
        _Panel(n, 3 if n == "loss" and len(parts) == 1 else 2, p) for n in names for p in parts
    ]
    lines = {
        panel: [_lines_of(curve, curves, panel, unit) for curve in curves]
        for panel in (*wanted, _Panel(None, 1))
    }
    lines = {panel: each for panel, each in lines.items() if any(each)} or {wanted[0]: []}
    ratios = [panel.height for panel in lines]
    columns = -(-(len(curves) + 3) // (5 * sum(ratios))) if len(curves) > 1 else 0
    labels = terminal.without_folder([curve.label.rstrip("/") for curve in curves])
    labels = terminal.shortened(labels, _LONGEST)
    room = columns * (0.8 + 0.075 * max(map(len, labels)))
    height = 1.6 if len(curves) > len(_COLOURS) else 1.2
    figure = Figure(figsize=(8 + room, height * sum(ratios)), dpi=130, layout="constrained")
    axes = figure.subplots(len(lines), sharex=True, squeeze=False, height_ratios=ratios)[:, 0]
    pens = _pens(len(curves))
    for one, (panel, each) in zip(axes, lines.items(), strict=True):
        for curve, pen, own in zip(curves, pens, each, strict=False):
            _draw_lines(one, curve.label, own, pen, is_apart=len(curves) > _FEW)
        label = f"{panel.only} {panel.name or _RATE}".strip()
        one.set_ylabel(terminal.visible(label), parse_math=False)
        one.grid(alpha=0.25)
        one.spines[["top", "right"]].set_visible(False)
        if len(curves) == 1 and panel.name and unit == "step":
            _mark_spikes(one, curves[0].record, panel.name)
        if panel.name is None:
            peaks = [max(y for _, y in own[_RATE]) for own in each if own]
            is_wide = 0 < 20 * min(peaks) < max(peaks)
            one.set_yscale("log" if is_wide else "linear")
            # A warm-up and a decay come close to 0, which would take up most of a log scale.
            one.set_ylim(min(peaks) / 10 * is_wide, max(peaks) * (2 if is_wide else 1.15) or 1)
        elif panel.name == "loss":
            one.set_yscale("log" if log else "linear")
            _leave_out_blow_ups(one, each)
    if len(curves) == 1:
        axes[0].set_title(curves[0].label, loc="left", pad=20, parse_math=False)
        _mark_best(axes[0], curves[0].record.progress, unit)
        _mark_phases(list(axes), curves[0].record.progress, unit)
    _add_legend(figure, labels, pens, columns)
    axes[-1].set_xlabel(unit)
    axes[-1].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.align_ylabels()
    return figure


def _pens(count: int) -> list[_Pen]:
    from matplotlib import colormaps

    if count <= len(_COLOURS):
        return [_Pen(None)] if count == 1 else list(map(_Pen, _COLOURS[:count]))
    if count <= 20:  # Paler colours would be hard to see, and to tell apart.
        return [_Pen(colormaps["tab10"](n % 10), "-" if n < 10 else "--") for n in range(count)]
    return [_Pen(colormaps["turbo"](n / (count - 1))) for n in range(count)]


def _add_legend(figure: Any, runs: Sequence[str], pens: list[_Pen], columns: int) -> None:
    """One run's names its lines. That of several lies beside the panels, and names each once."""
    from matplotlib.lines import Line2D

    # Given as lists, because matplotlib would hide a label that starts with an underscore.
    drawn = [line for line in figure.axes[0].lines if line.get_gid()]
    if len(runs) == 1:
        legend = figure.axes[0].legend(drawn, [line.get_gid() for line in drawn], frameon=False)
    else:
        keys = [
            Line2D([], [], color=colour, linestyle=style, linewidth=2) for colour, style in pens
        ]
        labels = list(runs)
        drawn = [line for panel in figure.axes for line in panel.lines]
        for label in list(_KINDS)[2 * (len(runs) > _FEW) : -1]:
            if alike := [line for line in drawn if line.get_gid().endswith(f", {label}")]:
                keys.append(Line2D([], [], color="#444444", linestyle=alike[0].get_linestyle()))
                labels.append(label)
        options = {"loc": "outside right upper", "ncols": columns, "fontsize": "small"}
        legend = figure.legend(keys, labels, frameon=False, **options)
    for text in legend.get_texts():
        text.set_parse_math(False)


def _leave_out_blow_ups(panel: Any, each: Sequence[_Lines]) -> None:
    """One run that has diverged would press all the others flat."""
    values = ([y for line in own.values() for _, y in line if math.isfinite(y)] for own in each)
    ranges = [(min(one), max(one)) for one in values if one]
    tops = sorted(top for _, top in ranges)
    if len(tops) > 2 and panel.get_yscale() == "linear":
        low, usual = min(ranges)[0], tops[len(tops) // 2]
        if 0 < 3 * (usual - low) < tops[-1] - low:
            panel.set_ylim(low - 0.05 * (usual - low), low + 1.5 * (usual - low))


def _branch_point(curve: Curve, curves: Sequence[Curve]) -> int:
    """The step at which it left the nearest of its ancestors that is drawn too, or else 0."""
    drawn = {other.name for other in curves} - {curve.name}
    return next((origin.step for origin in reversed(curve.origins) if origin.run in drawn), 0)


def _values(row: Row, name: str | None) -> dict[str, float | None]:
    """What a row gives to the panel of this value. None stands for the learning rate."""
    if name is None:
        return {_RATE: row.learning_rate}
    if name != "loss":
        groups = row.training_metrics, row.validation_metrics, None, row.ema_validation_metrics
        found = (group.get(name) if group else None for group in groups)
        return dict(zip(_KINDS, found, strict=False))
    smoothed, ema = row.smoothed_validation_loss, row.ema_validation_loss
    return dict(zip(_KINDS, (row.training_loss, row.validation_loss, smoothed, ema), strict=False))


def _lines_of(curve: Curve, curves: Sequence[Curve], panel: _Panel, unit: str) -> _Lines:
    record, rows, lines = curve.record, curve.record.progress.points, _Lines()
    for row in rows:
        for label, y in _values(row, panel.name).items():
            if y is not None:
                lines.setdefault(label, []).append((_x(row, unit), y))
    if all(row.smoothed_validation_loss in (None, row.validation_loss) for row in rows):
        lines.pop("validation, smoothed", None)
    label = "training" if panel.name else _RATE
    windows = record.by_step.get(panel.name or "learning_rate") if unit == "step" else None
    if windows and (record.shows_more_by_step() or label not in lines):
        # A run that began under an earlier release has only rows up to where it was resumed.
        earlier = [point for point in lines.get(label, ()) if point[0] < windows[0].step]
        # Single steps of several runs would hide each other.
        each = -(-len(windows) // 50) if len(curves) > 1 and panel.name else 1
        groups = (windows[at : at + each] for at in range(0, len(windows), each))
        means = [(group[-1].step, sum(one.mean for one in group) / len(group)) for group in groups]
        lines[label] = earlier + means
    start = _branch_point(curve, curves)
    # A branch begins at the last point that it shares with its parent.
    return {
        label: line[max(sum(x <= start for x, _ in line) - 1, 0) :]
        for label in _KINDS
        if label.startswith(panel.only) and (line := lines.get(label))
    }


def _draw_lines(panel: Any, run: str, lines: _Lines, pen: _Pen, *, is_apart: bool) -> None:
    for label, line in lines.items():
        kind, colour = _KINDS[label], pen.colour
        style = kind.among_others if colour else kind.alone
        panel.plot(
            [x for x, _ in line],
            # NaN leaves a gap in the line, which is what a value that is not finite should be.
            [y if math.isfinite(y) else math.nan for _, y in line],
            marker="o" if len(line) <= (1 if is_apart else 60) else "",
            markersize=3,
            linewidth=1.1 if is_apart else 1.5,
            color=colour or kind.colour,
            linestyle=pen.style if is_apart and kind.alone == "-" else style,
            gid=f"{run}, {label}" if colour else label,
        )


def _mark_spikes(panel: Any, record: LoopRecord, name: str) -> None:
    if record.shows_more_by_step() and record.by_step.get(name):
        steps, means, highest = zip(*record.by_step[name], strict=True)
        panel.fill_between(steps, means, highest, color=_COLOURS[0], alpha=0.25, linewidth=0)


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
        # A trainer's best model may be ranked by another value than the lowest loss.
        loss = row.training_loss if row.validation_loss is None else row.validation_loss
        value = f"{loss:.4g}"
        if phase.best_by and row.validation_loss is not None:
            value = f"{terminal.visible(phase.best_by[4:])} {phase.best_loss or 0:.4g}"
        label = f"best: {value} in epoch {row.epoch + 1}"
        panel.plot(_x(row, unit), loss, "*", color="black", markersize=11, gid=label)


def _mark_phases(panels: Sequence[Any], loop: Progress, unit: str) -> None:
    left, right = panels[0].get_xlim()
    phases = [phase for phase in loop.phases if phase.curve]
    if [phase.kind for phase in phases] == ["simple"]:
        return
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
