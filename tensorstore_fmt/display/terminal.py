"""Everything that `tsf` prints goes through here, so that no text from a file acts as a code.

Colour and progress bars appear only on a terminal, and `NO_COLOR` turns the colour off.
"""

import codecs
import json
import math
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TextIO

from ..format.tree import unwrapped

_STYLES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33", "cyan": "36"}
_BARS = "▁▂▃▄▅▆▇█"
_GAP = "  "
_NARROWEST_NAME = 20


@dataclass(frozen=True)
class Cell:
    """Text for a line or a table, with one of `_STYLES`, and whether it is aligned to the right."""

    text: str
    style: str = ""
    right: bool = False


def visible(text: str) -> str:
    """The text with control characters, and others that cannot be seen, spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def width() -> int:
    """The columns that there are. A pipe has no limit, unless COLUMNS sets one."""
    if sys.stdout.isatty() or os.environ.get("COLUMNS"):
        return max(shutil.get_terminal_size().columns, 20)
    return sys.maxsize


def line(*cells: Cell | str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    coloured, text = _is_coloured(stream), ""
    for cell in cells:
        part, style = (cell, "") if isinstance(cell, str) else (cell.text, cell.style)
        part = visible(part)
        text += f"\x1b[{_STYLES[style]}m{part}\x1b[0m" if coloured and style and part else part
    stream.write(text.rstrip(" ") + "\n")


def note(message: object) -> None:
    _tell("note", "yellow", message)


def error(message: object) -> None:
    _tell("error", "red", message)


def _tell(label: str, style: str, message: object) -> None:
    """On standard error. Further lines are indented, so that they cannot pass for new messages."""
    first, *rest = str(message).split("\n")
    line(Cell(f"{label}: ", style), first, stream=sys.stderr)
    for more in rest:
        line(_GAP, more, stream=sys.stderr)


def explain(failure: BaseException) -> str:
    return " ".join([_cause(failure), *getattr(failure, "__notes__", ())])


def _cause(failure: BaseException) -> str:
    if isinstance(failure, FileExistsError):
        return f"{failure.filename or failure} exists. Add --overwrite to replace it."
    if isinstance(failure, OSError) and failure.filename and failure.strerror:
        return f"{failure.filename}: {failure.strerror}."
    return "There is not enough memory." if isinstance(failure, MemoryError) else str(failure)


def fields(rows: Sequence[tuple[str, str]]) -> None:
    """Labels with their values, which wrap under themselves."""
    indent = max((len(label) for label, _ in rows), default=0) + len(_GAP)
    for label, value in rows:
        parts = textwrap.wrap(visible(value), max(width() - indent, 8), break_on_hyphens=False)
        for n, part in enumerate(parts or [""]):
            line(Cell(("" if n else label).ljust(indent), "dim"), part)


def table(rows: Sequence[Sequence[Cell]], *, headed: bool = False) -> None:
    """Aligned columns after a name. Nothing is cut off: what does not fit goes on further lines."""
    widths = [max(_length(cell.text) for cell in column) for column in zip(*rows, strict=True)]
    if sum(widths) + len(_GAP) * (len(widths) - 1) <= width():
        # rich takes 0.3 ms for a row, which would be half a minute for 100,000 tensors.
        for row in rows:
            padded = [_pad(cell, size) for cell, size in zip(row, widths, strict=True)]
            line(*(part for cell in padded for part in (cell, _GAP)))
        return
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    def text(cell: Cell) -> Text:
        return Text(visible(cell.text), cell.style, overflow="fold")

    if sum(widths[1:]) + len(_GAP) * len(widths) + _NARROWEST_NAME <= width():
        columns = [
            Column(justify="right" if c.right else "left", no_wrap=True) for c in rows[0][1:]
        ]
    else:
        # The cells after the name share one column. There a number needs its heading beside it.
        columns, labels = [Column()], [f"{c.text}=" * (headed and c.right) for c in rows[0][1:]]
        rows = [
            [name, Cell(_GAP.join(a + b.text for a, b in zip(labels, cells, strict=True)))]
            for name, *cells in rows[headed:]
        ]
    grid = Table.grid(Column(), *columns, padding=(0, len(_GAP)))
    for name, *cells in rows:
        label = name.text.lstrip("├└│─ ")  # A long name folds beside a tree's branches.
        first = Table.grid(Column(no_wrap=True), Column())
        first.add_row(text(Cell(name.text.removesuffix(label))), text(Cell(label, name.style)))
        grid.add_row(first, *map(text, cells))
    Console(width=width(), force_terminal=_is_coloured(sys.stdout)).print(grid)


def wide_table(names: Sequence[Cell], columns: Mapping[str, Sequence[Cell]]) -> None:
    """Headed columns. Those that do not fit go in further tables, which repeat the names."""
    tables: list[list[Sequence[Cell]]] = []
    room = 0
    for head, cells in columns.items():
        column = [Cell(head, "dim", cells[0].right), *cells]
        if (needed := len(_GAP) + max(_length(cell.text) for cell in column)) > room:
            tables.append([names])
            room = width() - max(_length(name.text) for name in names)
        tables[-1].append(column)
        room -= needed
    for number, one in enumerate(tables):
        if number:
            line()
        table(list(zip(*one, strict=True)), headed=True)


def print_text(blocks: Iterable[bytes]) -> None:
    """Decoded text for a terminal: its lines and tabs stay, and other codes are spelled out."""
    for text in codecs.iterdecode(blocks, "utf-8", "backslashreplace"):
        pieces = re.split(r"(\r?\n|\t)", text)
        shown = "".join(piece if n % 2 else visible(piece) for n, piece in enumerate(pieces))
        sys.stdout.buffer.write(shown.encode(sys.stdout.encoding, "backslashreplace"))


def print_json(value: object) -> None:
    sys.stdout.write(json.dumps(_plain(value), indent=2) + "\n")


@contextmanager
def progress(description: str, *, in_bytes: bool = True) -> Iterator[Callable[[int, int], None]]:
    """A function of (done, total) that draws a bar on a terminal. A total of 0 is unknown."""
    if not _is_interactive(sys.stderr):
        yield lambda done, total: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = [
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn() if in_bytes else bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
    ]
    console = Console(stderr=True)
    with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(visible(description), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total or None)


def size(count: float) -> str:
    from rich.filesize import decimal

    return decimal(round(count))


def number(value: float | None) -> str:
    return "-" if value is None else str(value) if isinstance(value, int) else f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _shared(texts: Sequence[str]) -> str:
    return os.path.commonprefix(list(texts))  # noqa: RUF071 (they need not be paths)


def without_folder(paths: Sequence[str]) -> list[str]:
    """The paths or URLs without the folder that all are in."""
    start = max(map(_shared(paths).rfind, ("/", os.sep))) + 1
    return [path[start:] for path in paths]


def shortened(texts: Sequence[str], longest: int) -> list[str]:
    """Long texts without their middles, or else from where they differ. No two become equal."""
    long, half = [text for text in texts if len(text) > longest], longest // 2
    start = max(len(_shared(long)) - longest // 4, 0)
    end = start + longest
    for short in (
        {one: f"{one[:half]}…{one[1 - half :]}" for one in long},
        {one: "…" * bool(start) + one[start:end] + "…" * (len(one) > end) for one in long},
    ):
        if len(set(short.values())) == len(short):
            return [short.get(text, text) for text in texts]
    return list(texts)


def sparkline(values: Sequence[float], columns: int) -> str:
    """A bar for each value, or for the mean of each run of them; "!" where one is not finite."""
    count = min(len(values), columns)
    runs = [values[len(values) * n // count : len(values) * (n + 1) // count] for n in range(count)]
    # Halved, so that the span of any two floats is a float.
    points = [sum(value / len(run) / 2 for value in run) for run in runs]
    finite = [point for point in points if math.isfinite(point)]
    low = min(finite, default=0.0)
    span = max(finite, default=0.0) - low or 1.0
    return "".join(
        _BARS[round((point - low) / span * (len(_BARS) - 1))] if math.isfinite(point) else "!"
        for point in points
    )


def _is_interactive(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def _is_coloured(stream: TextIO) -> bool:
    return _is_interactive(stream) and not os.environ.get("NO_COLOR")


def _length(text: str) -> int:
    text = visible(text)
    if text.lstrip("├└│─ ").isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _pad(cell: Cell, columns: int) -> Cell:
    space = " " * (columns - _length(cell.text))
    return Cell(space + cell.text if cell.right else cell.text + space, cell.style)


def _plain(value: object) -> object:
    """Strict JSON has no NaN, bytes or keys other than strings, so those become strings."""
    if isinstance(value := unwrapped(value), Mapping):
        return {str(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=str)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, int) and value.bit_length() > 4096:
        return hex(value)
    return value if value is None or isinstance(value, int | str) else str(value)
