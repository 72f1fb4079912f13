"""A run's numbers, step by step: to a function such as `wandb.log`, or to a CSV file."""

import csv
import io
import numbers
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from loops import events
from tensorstore_fmt.internal import create

_FIRST_COLUMNS = ("step", "epoch", "loss", "learning_rate")
# A spreadsheet would take such a cell for a formula.
_NEEDS_A_QUOTE = re.compile(r"[=+\-@' ]")


def scalars_of(event: events.Event, every_steps: int = 1) -> dict[str, float]:
    match event:
        case events.StepEnded() if event.step % every_steps == 0:
            return {"loss": event.loss, "learning_rate": event.learning_rate, **event.logs}
        case events.ValidationEnded():
            group = "validation_ema" if event.weights == "ema" else "validation"
            values = {"loss": event.loss, **event.metrics}
        case events.EpochEnded(row=row):
            group, values = "epoch", {"loss": row.training_loss_or_nan, **row.training_metrics}
        case _:
            return {}
    return {f"{group}/{name}": value for name, value in values.items()}


def checked_interval(every_steps: int, listener: str) -> int:
    if not isinstance(every_steps, numbers.Real) or every_steps < 1:
        raise ValueError(f"{listener}: every_steps is {every_steps!r}, and must be at least 1.")
    return every_steps


class Scalars:
    """Sends the numbers of each step, validation and epoch to a logger, such as Weights & Biases.

    A resumed run gives the steps that it repeats again.

    Args:
        log: Is called as `log(values, step=step)`, which fits `wandb.log` and `mlflow.log_metrics`.
        every_steps: The steps between calls. On a GPU, each logged step waits for the device.
    """

    observer = True

    def __init__(self, log: Callable[..., object], every_steps: int = 1) -> None:
        if not callable(log):
            raise TypeError(f"Scalars takes a function such as wandb.log, not {log!r:.60}.")
        self._log, self._every_steps = log, checked_interval(every_steps, "Scalars")

    def __call__(self, event: events.Event) -> None:
        if values := scalars_of(event, self._every_steps):
            self._log(values, step=event.step)


class CSV:
    """Writes a CSV file with a row for each step, and the step's validation and epoch in that row.

    When a run goes back to a snapshot, the rows of later steps are taken out, so that the file has
    each step once.

    Args:
        path: A local file. One that is not such a log is a `ValueError` when the run starts.
        every_steps: The steps between rows. On a GPU, each row waits for the device.
    """

    observer = True

    def __init__(self, path: str | os.PathLike[str], every_steps: int = 1) -> None:
        if "://" in os.fspath(path):
            raise ValueError("The CSV listener writes to a local file, not to a URL.")
        self._path, self._every_steps = Path(path), checked_interval(every_steps, "CSV")
        self._columns: list[str] = []
        self._last: dict[str, str] = {}
        """The last row, which later events of its step add to."""

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.RunStarted):
            self._columns = list(_FIRST_COLUMNS)
            self._rewrite([row for row in self._read() if int(row["step"]) <= event.step])
        elif values := scalars_of(event, self._every_steps):
            self._add(event, {_as_text(name): repr(value) for name, value in values.items()})

    def _add(self, event: events.Event, cells: dict[str, str]) -> None:
        before = self._last if self._last.get("step") == str(event.step) else {}
        row = {"step": str(event.step), "epoch": str(event.epoch)} | before | cells
        if not row.keys() <= set(self._columns):
            self._rewrite([*(one for one in self._read() if one["step"] != row["step"]), row])
            return
        with self._path.open("r+b") as file:
            # One write, so that a kill cannot take away what the row had.
            file.seek(-len(self._lines([before])) if before else 0, os.SEEK_END)
            file.write(self._lines([row]))
            file.truncate()
        self._last = row

    def _read(self) -> list[dict[str, str]]:
        try:
            text = self._path.read_text("utf-8-sig")
        except FileNotFoundError:
            return []
        except UnicodeDecodeError:
            raise self._not_ours("it is not UTF-8") from None
        header, *lines = [line for line in csv.reader(io.StringIO(text)) if any(line)] or [["step"]]
        if header[0] != "step":
            raise self._not_ours(f"its first column is {header[0]!r:.60}, and not 'step'")
        # A full disk or a power cut can leave the last line unfinished.
        if lines and not text.endswith("\n") and len(lines[-1]) < len(header):
            del lines[-1]
        if odd := [line for line in lines if not line[0].isdecimal() or len(line) > len(header)]:
            raise self._not_ours(f"it has the row {','.join(odd[0])!r:.60}")
        self._columns = list(dict.fromkeys([*header, *self._columns]))
        return [dict(zip(header, line, strict=False)) for line in lines]

    def _not_ours(self, problem: str) -> ValueError:
        return ValueError(
            f"{self._path} cannot be continued as a run's log: {problem}. Move it away, or save it "
            "again as UTF-8 with commas."
        )

    def _rewrite(self, rows: list[dict[str, str]]) -> None:
        self._last = rows[-1] if rows else {}
        self._columns = list(dict.fromkeys([*self._columns, *self._last]))
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with create(self._path) as file:
            file.write(self._lines([{name: name for name in self._columns}, *rows]))

    def _lines(self, rows: Iterable[dict[str, str]]) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue().encode()


def _as_text(name: str) -> str:
    return f"'{name}" if _NEEDS_A_QUOTE.match(name) else name
