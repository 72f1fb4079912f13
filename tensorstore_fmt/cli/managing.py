"""`tsf status` and `tsf prune`, which take many runs at once."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any

import typer

from ..checkpoints import pruning
from ..checkpoints.status import Status, runs_in, statuses
from ..display import terminal
from ..display.terminal import Cell, counted, number, size
from ..errors import Error
from . import options

Places = Annotated[list[str], options.path("RUN...", "Runs' directories, or folders of runs.")]

_STYLES = {"running": "cyan", "finished": "green", "stopped": "yellow", "paused": "yellow"}
_HEADS = ("state", "step", "weights", "saved", "restarts", "last resume", "skipped", "size")
_WIDEST_SETTING = 32
_OF_A_LAYER = re.compile(r"[A-Z]\w*\.\w*(features|channels|size|dim|shape|embeddings)")
_UNITS = {"d": 86400, "h": 3600, "min": 60}


def status(runs: Places, as_json: options.AsJson = False) -> None:
    """Show how each run stands, its score, and the settings in which the runs differ."""
    found = statuses(runs)
    if as_json:
        terminal.print_json(list(map(asdict, found)))
        return
    names = terminal.without_folder([one.run for one in found])
    columns = {"state": [Cell(_state(one), _STYLES.get(one.state, "red")) for one in found]}
    columns |= _numbers(found) | _settings(found)
    terminal.wide_table([Cell("run", "dim"), *map(Cell, names)], columns)
    states = Counter(one.state for one in found).most_common()
    summary = ", ".join(f"{count:,} {state}" for state, count in states)
    terminal.line()
    terminal.line(f"{summary}; {size(sum(one.size for one in found))} in all.")
    losses = {name: one.validation_loss for name, one in zip(names, found, strict=True)}
    if len(scored := [(loss, name) for name, loss in losses.items() if loss is not None]) > 1:
        terminal.line(f"The lowest val loss is {number(min(scored)[0])}, in {min(scored)[1]}.")
    named, troubles = zip(names, found, strict=True), ("failed", "diverged", "unreadable")
    terminal.fields([(name, one.cause or "") for name, one in named if one.state in troubles])


def _state(run: Status) -> str:
    has_name = run.state in ("stopped", "failed") and run.cause
    return f"{run.state}: {(run.cause or '').partition(':')[0]:.24}" if has_name else run.state


def _numbers(runs: Sequence[Status]) -> dict[str, list[Cell]]:
    """The columns that any run has a value in."""
    metrics = list(dict.fromkeys(name for run in runs for name in run.validation_metrics))[:2]
    heads = dict(zip(terminal.shortened(metrics, 24), metrics, strict=True))
    has_scores = all(run.validation_loss is not None or run.training_loss is None for run in runs)
    rows: list[dict[str, Any]] = [
        {
            "step": f"{run.step}" + f"/{run.total_steps}" * (run.step < (run.total_steps or 0)),
            "train loss": None if has_scores else run.training_loss,
            "last val loss": run.last_validation_loss if run.validation_loss is None else None,
            "val loss": run.validation_loss,
            **{f"val {head}": run.validation_metrics.get(name) for head, name in heads.items()},
            "weights": run.weights,
            "saved": None if run.snapshot_age is None else _ago(run.snapshot_age),
            "restarts": run.restarts or None,
            "last resume": run.verdict if run.restarts else None,
            "skipped": run.skipped_steps or None,
            "size": size(run.size),
        }
        for run in runs
    ]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return {
        name: [Cell(text, right=True) for text in _aligned(values)]
        for name, values in columns.items()
        if any(one is not None for one in values)
    }


def _aligned(values: Sequence[Any]) -> list[str]:
    """Fractions of a usual size get the same number of decimals, so that the eye can rank them."""
    sizes = [abs(one) for one in values if isinstance(one, float) and one]
    are_usual = all(0.001 <= one < 10_000 for one in sizes if math.isfinite(one))
    texts = (f"{one:.4f}" if are_usual and isinstance(one, float) else one for one in values)
    return [one if isinstance(one, str) else number(one) for one in texts]


def _settings(runs: Sequence[Status]) -> dict[str, list[Cell]]:
    """A setting with the same values as an earlier one, as the config's `lr` has, is shown once.

    A layer's size is left out if it only follows another setting, as it does a width.
    """
    firsts: dict[tuple[str, ...], str] = {}
    names = dict.fromkeys(name for run in runs for name in run.settings)
    for name in sorted(names, key=lambda name: bool(_OF_A_LAYER.fullmatch(name))):
        texts = tuple(run.settings.get(name, "-") for run in runs)
        follows = (len({*zip(one, texts, strict=True)}) == len({*one}) for one in firsts)
        if _OF_A_LAYER.fullmatch(name) and any(follows):
            continue
        head = re.sub(r"^(?:config|hparams)\['([^']*)'\]$", r"\1", name)
        is_taken = head in (*_HEADS, *firsts.values())
        firsts.setdefault(texts, name if is_taken else head)
    return {
        name: list(map(Cell, terminal.shortened(texts, _WIDEST_SETTING)))
        for texts, name in firsts.items()
    }


def _ago(seconds: float) -> str:
    unit, length = next((one for one in _UNITS.items() if seconds >= 2 * one[1]), ("s", 1))
    return f"{seconds / length:.0f} {unit}"


def prune(
    runs: Places,
    keep: Annotated[
        str,
        typer.Option(
            metavar="WHAT",
            help="What stays, with commas: last (the newest snapshot, whole), best (the best "
            "model), final (the weights that the run ended with), weights (the steps of "
            "keep_weights_every).",
        ),
    ] = "last,best,final",
    yes: Annotated[bool, typer.Option("--yes", help="Remove it, and do not only report.")] = False,
) -> None:
    """Free the space of runs that have ended. Their curves and configs stay.

    Without last, a finished run keeps its final weights and loses its optimizer's state. One that
    has not finished always keeps its last snapshot.
    """
    wanted = {word.strip() for word in keep.split(",")}
    if not wanted <= set(pruning.CHOICES):
        raise ValueError(f"--keep is {keep!r}. It takes any of {','.join(pruning.CHOICES)}.")
    directories, plans = runs_in(runs), dict[str, pruning.Plan]()
    names = terminal.without_folder([str(one.store.public(one.root)) for one in directories])
    for name, directory in zip(names, directories, strict=True):
        try:
            plans[name] = pruning.prune(directory, wanted, does_it=yes)
        except (Error, OSError) as error:
            terminal.error(terminal.explain(error))
    if plans:
        rows = list(map(_row_of, plans.values()))
        columns = {head: [row[head] for row in rows] for head in rows[0]}
        terminal.wide_table([Cell("run", "dim"), *map(Cell, plans)], columns)
        freed = sum(plan.freed for plan in plans.values())
        advice = f"This would free {size(freed)}. Nothing was removed: add --yes to do it."
        terminal.line()
        if any(plan.has_work for plan in plans.values()):
            terminal.line(f"Freed {size(freed)}." if yes else advice)
        else:
            terminal.line("There is nothing to remove.")
    if len(plans) < len(names):
        raise typer.Exit(1)


def _row_of(plan: pruning.Plan) -> dict[str, Cell]:
    weights = sum(name.startswith("weights/") and "-cut" not in name for name in plan.files)
    going = {"snapshot": len(plan.going.checkpoints), "kept step": weights}
    steps = sorted({entry.step for entry in plan.staying})
    staying = ["final weights"] * bool(plan.slimmed) + [f"step {step}" for step in steps]
    removed = ", ".join(counted(count, noun) for noun, count in going.items() if count)
    return {
        "frees": Cell(size(plan.freed), right=True),
        "keeps": Cell(", ".join(staying) or "-"),
        "removes": Cell(removed or "-"),
    }
