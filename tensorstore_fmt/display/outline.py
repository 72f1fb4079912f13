"""A tree in a few lines, in which layers of the same shape share one."""

import re
import reprlib
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice
from typing import Any

from ..format.tensors import LazyTensor
from ..format.tree import (
    Object,
    Sparse,
    TorchValue,
    Unreadable,
    children,
    distinct_tensors,
    name_of,
    unwrapped,
)
from ..vocabulary import ByteSegmentEncoding
from .terminal import Cell, counted, size

# In a snapshot these repeat the model's names, or are of use to `loops` alone.
_FOLDED = ("optimizer", "best", "average", "ema", "final", "resume", "trainer")
_NOT_IN_THE_OUTLINE = ("loop", "origins", "curve", "pruned")
_ROWS = 24
_NUMBER = re.compile(r"(?<![^.])(\d{1,9})(?![^.])")


class _Brief(reprlib.Repr):
    def repr_int(self, value: int, level: int) -> str:
        bits = value.bit_length()
        return super().repr_int(value, level) if bits <= 4096 else f"an integer of {bits} bits"


_BRIEF = _Brief()
_BRIEF.maxstring = _BRIEF.maxother = 60
_BRIEF.maxlevel = 2


def brief(value: Any) -> str:
    """A value that is not a tensor, in a few words."""
    if isinstance(value, ByteSegmentEncoding):
        return f"vocabulary of {counted(value.size, 'id')}"
    if isinstance(value, Unreadable):
        return f"unreadable: {value.reason}"
    if isinstance(value, Object):
        if value.name == "numpy.ndarray":
            return f"array of {brief(value.details)} {list(getattr(value.parts, 'dims', ())[:-1])}"
        if "random" in value.name.split("."):
            return value.name
        parts = (
            " ".join(type_and_shape(value.parts))
            if isinstance(value.parts, LazyTensor)
            else brief(value.parts)
        )
        return f"{value.name.rpartition('.')[2]:.60} {parts}"
    plain = isinstance(value, TorchValue) or type(value).__module__ in ("numpy", "ml_dtypes")
    return str(value) if plain else _BRIEF.repr(value)


def type_and_shape(tensor: Any) -> tuple[str, str]:
    if isinstance(tensor, Sparse):
        return f"{tensor.parts[-1].data_type.name} {tensor.layout}", str(list(tensor.dims))
    return tensor.data_type.name, str(list(tensor.dims))


def snapshot_outline(tree: dict[Any, Any]) -> list[list[Cell]]:
    held = {k: v for k, v in tree.items() if k not in _NOT_IN_THE_OUTLINE and not _is_empty(v)}
    return outline_of(held, _FOLDED)


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, dict) and not value)


def outline_of(tree: Any, folded: Sequence[str] = ()) -> list[list[Cell]]:
    """`folded` names entries of the root that are to take one line each."""
    if children(tree) is None:
        return [_row("(root)", tree, 1)]
    found: list[list[Cell]] = []
    for branch, indent, label, value, count in _entries(tree, "", 2 * _ROWS):
        found.append(_row(branch + label, value, count))
        if label not in folded and _opens(value):
            found += _deepest_that_fits(value, indent)
    return found


def _deepest_that_fits(value: Any, indent: str) -> list[list[Cell]]:
    found = list(_below(value, indent, 1))
    for depth in range(2, 6):
        deeper = list(islice(_below(value, indent, depth), _ROWS + 1))
        if not len(found) < len(deeper) <= _ROWS:
            break
        found = deeper
    return found


def _below(value: Any, indent: str, depth: int) -> Iterator[list[Cell]]:
    for branch, inner, label, item, count in _entries(value, indent, _ROWS):
        yield _row(branch + label, item, count)
        if depth > 1 and _opens(item):
            yield from _below(item, inner, depth - 1)


def _opens(value: Any) -> bool:
    if isinstance(value := unwrapped(value), list | tuple):
        items = map(unwrapped, value[:100])
        return any(isinstance(item, dict | Sparse | LazyTensor) for item in items)
    return isinstance(value, dict) and bool(value)


def _entries(value: Any, indent: str, room: int) -> Iterator[tuple[str, str, str, Any, int]]:
    """(branch, indent below it, label, one value, how many like it it stands for)"""
    groups: dict[Hashable, list[tuple[list[str], Any]]] = {}
    for key, item in children(value) or ():
        parts = _NUMBER.split(name_of((key,)))
        groups.setdefault((*parts[::2], _likeness(item)), []).append((parts, item))
    shown = list(groups.values())[: room if len(groups) <= room else room - 1]
    hidden = sum(map(len, groups.values())) - sum(map(len, shown))
    for position, group in enumerate(shown, 1):
        last = position == len(shown) and not hidden
        columns = zip(*(parts for parts, _ in group), strict=True)
        label = "".join(map(_span, columns))
        branch, below = ("└─ ", "   ") if last else ("├─ ", "│  ")
        yield indent + branch, indent + below, label, group[0][1], len(group)
    if hidden:
        yield indent + "└─ ", "", f"… {hidden:,} more", _Nothing, 1


class _Nothing:
    """Stands for the value of a line that has none."""


def _likeness(value: Any, depth: int = 3) -> Hashable:
    """Equal for values that would be shown in the same way."""
    if isinstance(value, LazyTensor):
        return value.data_type, value.dims
    if (items := children(value)) is None:
        return type_and_shape(value) if isinstance(value, Sparse) else brief(value)
    return tuple((key, _likeness(item, depth - 1)) for key, item in items) if depth else id(value)


def _span(parts: tuple[str, ...]) -> str:
    if len(set(parts)) == 1:
        return parts[0]
    numbers = sorted(set(map(int, parts)))
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{{{numbers[0]}..{numbers[-1]}}}"
    listed = numbers if len(numbers) <= 4 else [*numbers[:2], "…", numbers[-1]]
    return f"{{{','.join(map(str, listed))}}}"


def _row(label: str, value: Any, count: int) -> list[Cell]:
    """The name, what the value is, and the size of its tensors."""
    tensors = distinct_tensors(value)
    kind = f"{value.name.rpartition('.')[2]:.60}, " if isinstance(value, Object) else ""
    times = f"{count:,} x " if count > 1 else ""
    total = times + size(sum(tensor.nbytes for tensor in tensors))
    taken = Cell(total if tensors else "", right=True)
    if value is _Nothing:
        return [Cell(label, "dim"), Cell(""), taken]
    if isinstance(value, LazyTensor | Sparse):
        return [Cell(label), Cell("{:8} {}".format(*type_and_shape(value)), "cyan"), taken]
    if (tensors and children(value) is not None) or _opens(value):
        held = (
            counted(len(tensors), "tensor") if tensors else counted(len(unwrapped(value)), "item")
        )
        return [Cell(label, "bold"), Cell(kind + held, "dim"), taken]
    return [Cell(label), Cell(brief(value)), taken]
