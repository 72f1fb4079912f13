"""A run's numbers, step by step: to a function such as `wandb.log`, or to a CSV file."""

import csv
import io
import math
import numbers
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path

from loops import events
from loops.listeners.files import LogFile, NotALog, append
from tensorstore_fmt.internal import create

_Cells = dict[str, str]
_FIRST_COLUMNS = ("step", "epoch", "loss", "learning_rate")
_ROWS_AT_A_TIME = 4096
# A spreadsheet would take such a cell for a formula.
_NEEDS_A_QUOTE = re.compile(r"[=+\-@' ]")
_WHOLE_NUMBER = re.compile(r"(\d+)(?:\.0*)?")
# A decimal comma cannot be told from one between thousands.
_WITH_A_COMMA = re.compile(r"-?[\d.]+,[\d,.]+(?:[eE][-+]?\d+)?")


def scalars_of(event: events.Event, every_steps: int = 1) -> dict[str, float]:
    match event:
        case events.StepEnded() if event.step % every_steps == 0:
            values = {"loss": event.loss} if event._has_loss else {}
            if not math.isnan(event.learning_rate):
                values["learning_rate"] = event.learning_rate
            if (norm := event.gradient_norm) is not None:
                values["gradient_norm"] = norm
            if event.skipped_steps:
                values["skipped_steps"] = event.skipped_steps
            return values | event.logs
        case events.Logged():
            group, values = "epoch", event.values
        case events.ValidationEnded():
            group = "validation" if event.weights == "model" else f"validation_{event.weights}"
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


class CSV(LogFile):
    """Writes a CSV file with a row for each step, and the step's validation and epoch in that row.

    When a run goes back to a snapshot, the rows of later steps are taken out, so that the file has
    each step once. Another run's log at the path is renamed, as from log.csv to log.run-1.csv.

    A spreadsheet may save the file, even during the run, with commas, semicolons or tabs, in any
    order and with further columns. It needs UTF-8, one header line and decimal points. A name that
    a spreadsheet would take for a formula gets a `'` in front.

    Args:
        path: A local file. One that is not such a log is a `ValueError` when the run starts.
        every_steps: The steps between rows. On a GPU, each row waits for the device.
    """

    def __init__(self, path: str | os.PathLike[str], every_steps: int = 1) -> None:
        super().__init__(path)
        self._every_steps = checked_interval(every_steps, "CSV")
        self._columns: list[str] = []
        self._unwritten: list[_Cells] = []
        self._last: _Cells = {}
        """The file's last row, which later events of its step add to."""
        self._step = 0
        """Any later row in the file is of an earlier attempt."""
        self._size: int | None = None
        """The file's size after the last write. With another, someone else has saved it."""

    def _hear(self, event: events.Event) -> None:
        if isinstance(event, events.RunStarted):
            self._unwritten, self._step, self._size = [], event.step, None
        elif values := scalars_of(event, self._every_steps):
            cells = {_as_text(name): repr(value) for name, value in values.items()}
            self._unwritten.append({"step": str(event.step), "epoch": str(event.epoch), **cells})

    def _write(self) -> None:
        if self._size is not None and not self._unwritten:
            return
        path, new = self._file(), self._unwritten
        has_columns = {name for row in new for name in row} <= set(self._columns)
        if has_columns and path.exists() and path.stat().st_size == self._size:
            before = [self._last] if self._last.get("step") == new[0]["step"] else []
            rows = _merged([*before, *new])
            # One write, so that a kill cannot take away what the row had.
            append(path, self._lines(rows), in_place_of=self._lines(before))
            self._last = rows[-1]
        else:
            self._size = None
            try:
                self._rewrite(path, _merged_in_order)
            except _OutOfOrder:  # A spreadsheet has sorted it.
                self._rewrite(path, _merged)
        self._unwritten, self._size = [], path.stat().st_size
        self._step = int(self._last.get("step", 0))

    def _rewrite(self, path: Path, merge: Callable[[Iterable[_Cells]], Iterable[_Cells]]) -> None:
        def blocks() -> Iterator[bytes]:
            yield self._lines([{name: name for name in self._columns}])
            while block := list(islice(rows, _ROWS_AT_A_TIME)):
                self._last = block[-1]
                yield self._lines(block)

        with closing(_read(path)) as old:
            self._columns = list(dict.fromkeys(chain(next(old), _FIRST_COLUMNS, *self._unwritten)))
            kept = (row for row in old if int(row["step"]) <= self._step)
            self._last, rows = {}, iter(merge(chain(kept, _merged(self._unwritten))))
            _replace(path, blocks())

    def _last_step(self, path: Path) -> int | None:
        return max((int(row["step"]) for row in islice(_read(path), 1, None)), default=None)

    def _lines(self, rows: Iterable[_Cells]) -> bytes:
        text = io.StringIO()
        lines = (map(row.get, self._columns) for row in rows)
        csv.writer(text, lineterminator="\n").writerows(lines)
        return text.getvalue().encode()


class _OutOfOrder(Exception):
    pass


def _merged(rows: Iterable[_Cells]) -> list[_Cells]:
    return list(_merged_in_order(sorted(rows, key=lambda row: int(row["step"]))))


def _merged_in_order(rows: Iterable[_Cells]) -> Iterator[_Cells]:
    """One row for each step. A step keeps the epoch in which it was taken."""
    held: _Cells = {}
    last = -1
    for row in rows:
        if (step := int(row["step"])) < last:
            raise _OutOfOrder
        if step == last:
            held = held | {k: v for k, v in row.items() if k != "epoch" or k not in held}
            continue
        if held:
            yield held
        held, last = row, step
    if held:
        yield held


def _replace(path: Path, blocks: Iterator[bytes]) -> None:
    """Taking rows off the end needs no room on the disk."""
    with path.open("rb") if path.is_file() else io.BytesIO() as old:
        same = 0
        for block in blocks:
            if old.read(len(block)) != block:
                break
            same += len(block)
        else:
            if old.read(1):
                os.truncate(path, same)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with create(path) as file:
            old.seek(0)
            while same and (part := old.read(min(same, 1 << 20))):
                file.write(part)
                same -= len(part)
            old.close()  # Windows cannot replace a file that is open.
            for part in chain([block], blocks):
                file.write(part)


def _read(path: Path) -> Generator[_Cells, None, None]:
    """A log's columns as a row's keys, and then its rows, also as a spreadsheet has saved them."""
    exists = path.is_file() or path.is_dir()
    try:
        with path.open(encoding="utf-8-sig") if exists else io.StringIO() as file:
            separator = max(",;\t", key=next(filter(str.strip, file), "").count)
            file.seek(0)
            yield from _rows(path, file, separator)
    except UnicodeDecodeError:
        raise _not_a_log(path, "it is not UTF-8") from None
    except csv.Error as error:
        raise _not_a_log(path, str(error)) from None


def _rows(path: Path, file: Iterable[str], separator: str) -> Iterator[_Cells]:
    text = ""
    reader = csv.reader(((text := one) for one in file), delimiter=separator, skipinitialspace=True)
    lines = filter(any, (list(map(str.strip, line)) for line in reader))
    names = next(lines, ["step"])
    header = [own if (own := n.lower().replace(" ", "_")) in _FIRST_COLUMNS else n for n in names]
    if "step" not in header:
        found = f"line {reader.line_num} is {separator.join(names)!r:.60}"
        raise _not_a_log(path, f"{found}, and not a header with a column 'step'")
    yield dict.fromkeys(header, "")
    for line in lines:
        if len(line) < len(header) and not text.endswith("\n"):
            return  # A power cut can leave the last line unfinished.
        row, at = dict(zip(header, line, strict=False)), reader.line_num
        if len(row) < len(line) and sum(map(bool, row.values())) < sum(map(bool, line)):
            raise _not_a_log(path, f"line {at} has a cell without a column name of its own")
        if not (step := _WHOLE_NUMBER.fullmatch(row.get("step", ""))):
            raise _not_a_log(path, f"line {at} has the step {row.get('step', '')!r:.60}")
        if "," in "".join(line) and (odd := next(filter(_WITH_A_COMMA.fullmatch, line), None)):
            raise _not_a_log(path, f"line {at} has the number {odd!r:.60}, with a comma")
        row["step"] = step[1]
        yield row


def _not_a_log(path: Path, problem: str) -> NotALog:
    return NotALog(
        f"{path} cannot be continued as a run's log: {problem}. Move it away, or save it again as "
        "UTF-8, with one header and rows of plain numbers with decimal points."
    )


def _as_text(name: str) -> str:
    return f"'{name}" if _NEEDS_A_QUOTE.match(name) else name
