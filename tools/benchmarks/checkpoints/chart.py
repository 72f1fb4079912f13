"""The benchmark's picture."""

from pathlib import Path

from matplotlib.figure import Figure

from .peers import MAPPED, RAW
from .timing import Table

_ROWS = {"float32": "distilgpt2 with AdamW", "bfloat16": "SmolLM2-135M, bfloat16"}
_ONLY_READ = {MAPPED, "fastsafetensors", "InstantTensor"}
_COLUMNS = ("save", "restore from disk", "restore again")


def draw(table: Table, path: Path) -> None:
    rows = [state for state in _ROWS if f"{state}: save" in table]
    figure = Figure(figsize=(12, 0.4 + 3.4 * len(rows)), layout="constrained")
    for state, row in zip(rows, figure.subplots(len(rows), 3, squeeze=False), strict=True):
        for measure, axes in zip(_COLUMNS, row, strict=True):
            times = dict(table[f"{state}: {measure}"])
            if measure == "save":
                times = {name: times[name] for name in times.keys() - _ONLY_READ}
            names = sorted(times, key=times.__getitem__, reverse=True)
            bars = axes.barh(
                names, [times[name] for name in names], color=list(map(_colour, names))
            )
            axes.bar_label(bars, fmt="%.0f", padding=3, fontsize=9)
            axes.set_title(f"{_ROWS[state]}: {measure}", fontsize=10, loc="right")
            axes.margins(x=0.15)
            axes.set_xticks([])
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Median milliseconds; shorter is better. Saves are synced. Only tsf verifies.")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def _colour(name: str) -> str:
    return (
        "#1b6fc2" if name.startswith("tsf") else "#d5d8dc" if name in (RAW, MAPPED) else "#8b949e"
    )
