"""A run's two curves as tensors (spec/loop-state.md): its rows, and its values by step."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, repeat
from typing import Any, NamedTuple

from ..errors import CorruptFile
from ..runtime import gc_pause
from .descriptors import ScalarType
from .tensors import LazyTensor, TensorOptions


@dataclass(frozen=True)
class Row:
    """The results of an epoch, or of the steps up to a validation in mid-epoch."""

    epoch: int
    training_loss: float | None
    """Another library's trainer may evaluate before it has logged one."""
    smoothed_validation_loss: float | None = None
    validation_loss: float | None = None
    ema_validation_loss: float | None = None
    step: int | None = None
    learning_rate: float | None = None
    training_metrics: Mapping[str, float] = field(default_factory=dict)
    validation_metrics: Mapping[str, float] = field(default_factory=dict)
    ends_epoch: bool = True
    ema_validation_metrics: Mapping[str, float] = field(default_factory=dict)
    recent_loss: float | None = None
    """Where an epoch has earlier rows, its last has the mean since the row before here."""
    recent_metrics: Mapping[str, float] = field(default_factory=dict)

    def as_point(self) -> Row:
        """The row with the training means since the row before it, which is what a curve shows."""
        if self.recent_loss is None:
            return self
        recent: Any = {"training_loss": self.recent_loss, "training_metrics": self.recent_metrics}
        return dataclasses.replace(self, **recent, recent_loss=None, recent_metrics={})

    @property
    def training_loss_or_nan(self) -> float:
        return float("nan") if self.training_loss is None else self.training_loss


_GROUPS = [one.name for one in dataclasses.fields(Row) if one.name.endswith("_metrics")]
_WHOLE = {"epoch": int, "step": int, "ends_epoch": bool}


def _cells(row: Row) -> Iterator[tuple[str, float]]:
    for name, value in vars(row).items():
        if name in _GROUPS:
            yield from ((f"{name}/{key}", one) for key, one in value.items())
        elif value is not None:
            yield name, value


class Columns:
    """Turns a phase's rows into tensors, again and again as they grow, and each row only once."""

    def __init__(self) -> None:
        import numpy as np

        self._rows: Sequence[Row] = ()
        self._names: dict[str, int] = {}
        self._values, self._given = np.zeros((0, 0)), np.zeros((0, 0), bool)

    def __call__(self, rows: Sequence[Row]) -> Any:
        import numpy as np

        known = shared_length(rows, self._rows)
        new = [dict(_cells(row)) for row in rows[known:]]
        for name in (name for cells in new for name in cells):
            self._names.setdefault(name, len(self._names))
        room = (0, len(new)), (0, len(self._names) - self._values.shape[1])
        values, given = np.pad(self._values[:known], room), np.pad(self._given[:known], room)
        for number, cells in enumerate(new, known):
            columns = [self._names[name] for name in cells]
            values[number, columns], given[number, columns] = list(cells.values()), True
        self._rows, self._values, self._given = rows, values, given
        return {"names": list(self._names), "values": values, "given": given} if rows else []


def as_lazy(value: Any) -> Any:
    """An array of `Columns` as a file would give it. Any other value stays as it is."""
    if not hasattr(value, "tobytes"):
        return value
    data, options = value.tobytes(), TensorOptions(kind="numpy")

    def fill(start: int, out: memoryview) -> None:
        out[:] = data[start : start + len(out)]

    return LazyTensor(value.shape, ScalarType[value.dtype.name], fill, options)


def shared_length(rows: Sequence[Row], others: Sequence[Row]) -> int:
    """How many rows two curves begin with, of which one has grown out of the other."""
    count = min(len(rows), len(others))
    while count and rows[count - 1] is not others[count - 1]:
        count -= 1
    return count


@gc_pause.paused
def rows_of(stored: Mapping[str, Any]) -> tuple[Row, ...]:
    """The rows of what `Columns` gave, which need not be trusted. Raises ValueError."""
    names, (dims, values) = _names(stored), _elements(stored.get("values"), "float64")
    same_dims, given = _elements(stored.get("given"), "bool")
    if dims != same_dims or dims[1:] != (len(names),) or "epoch" not in names:
        raise ValueError("the curve's columns do not fit their names")
    count, defaults = dims[0], vars(Row(0, None))
    columns: dict[str, Any] = {name: repeat(value, count) for name, value in defaults.items()}
    columns |= {group: [{} for _ in range(count)] for group in _GROUPS}
    for at, name in enumerate(names):
        group, _, key = name.partition("/")
        numbers = values[at :: len(names)].tolist()
        if name in _WHOLE:
            if not all(abs(number) < 2**53 for number in numbers):
                raise ValueError(f"the curve's column {name!r} has no whole numbers")
            numbers = map(_WHOLE[name], numbers)
        cells = zip(numbers, given[at :: len(names)], strict=True)
        if group in _GROUPS:
            for metrics, (number, is_given) in zip(columns[group], cells, strict=True):
                if is_given:
                    metrics[key] = number
        elif name in defaults:
            columns[name] = [number if is_given else defaults[name] for number, is_given in cells]
    return tuple(map(Row, *columns.values()))


class Window(NamedTuple):
    """One value over some steps in a row."""

    step: int
    """The last of those steps."""
    mean: float
    """That of the finite values, or NaN if there is none."""
    highest: float
    """It is NaN if any value is."""


def read_windows(tree: Any, source: str) -> dict[str, list[Window]]:
    """A snapshot's curve by step, for each name. The tree need not be trusted."""
    if not isinstance(stored := tree.get("curve"), Mapping):
        return {}
    try:
        names, (dims, values) = _names(stored), _elements(stored.get("values"), "float64")
        width, last = stored.get("width"), stored.get("step")
        if not (type(width) is type(last) is int and 0 < width < 2**53 and 0 <= last < 2**53):
            raise ValueError("its width or its step is no count")
        if dims[:-1] != (len(names), 3):
            raise ValueError("the curve's columns do not fit their names")
    except ValueError as error:
        raise CorruptFile(f"In {source}, the curve by step is invalid: {error}.") from None
    lines = (values[n * dims[2] : (n + 1) * dims[2]] for n in range(3 * len(names)))
    return {
        name: [
            Window(min(number * width, last), total / count if count else math.nan, highest)
            for number, (total, count, highest) in enumerate(zip(*islice(lines, 3), strict=True), 1)
            if count or highest != -math.inf
        ]
        for name in names
    }


def _names(stored: Mapping[str, Any]) -> list[str]:
    names = stored.get("names")
    if type(names) is not list or not all(type(name) is str for name in names):
        raise ValueError("the curve's names are not a list of strings")
    return names


def _elements(tensor: Any, dtype: str) -> tuple[tuple[int, ...], Any]:
    """The shape and a flat view of a lazy tensor or an array. `tsf inspect` imports no numpy."""
    if isinstance(tensor, LazyTensor) and tensor.data_type.name == dtype:
        dims, data = tensor.dims, memoryview(bytearray(tensor.nbytes))
        if data:
            tensor.read(0, data)
    elif str(getattr(tensor, "dtype", None)) == dtype:
        dims, data = tensor.shape, memoryview(tensor.tobytes())
    else:
        raise ValueError(f"the curve lacks a tensor of {dtype}")
    return tuple(dims), data.cast("d") if dtype == "float64" else data
