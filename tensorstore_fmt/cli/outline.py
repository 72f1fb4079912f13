"""A tree in a screenful: repeated layers share a line, and what is long or deep is summed up."""

import re
import reprlib
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice
from typing import Any

from ..foreign.document import Unreadable, is_tensor
from ..format.tree import Sparse, TorchValue, children, distinct_tensors, name_of
from ..vocabulary import ByteSegmentEncoding
from .terminal import Cell, counted, size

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
    plain = isinstance(value, TorchValue) or type(value).__module__ in ("numpy", "ml_dtypes")
    return str(value) if plain else _BRIEF.repr(value)


def type_and_shape(tensor: Any) -> tuple[str, str]:
    if isinstance(tensor, Sparse):
        return f"{tensor.parts[-1].data_type.name} {tensor.layout}", str(list(tensor.dims))
    return tensor.data_type.name, str(list(tensor.dims))


def rows(tree: Any, folded: Sequence[str] = ()) -> list[list[Cell]]:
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
    if isinstance(value, list | tuple):
        return any(isinstance(item, dict | Sparse) or is_tensor(item) for item in value[:100])
    return isinstance(value, dict) and bool(value)


def _entries(value: Any, indent: str, room: int) -> Iterator[tuple[str, str, str, Any, int]]:
    """(branch, indent below it, label, one value, how many like it it stands for)"""
    groups: dict[Hashable, list[tuple[list[str], Any]]] = {}
    for key, item in children(value) or ():
        parts = _NUMBER.split(name_of((key,)))
        groups.setdefault((*parts[::2], _likeness(item)), []).append((parts, item))
    shown = list(groups.values())[: room if len(groups) <= room else room - 1]
    hidden = sum(map(len, groups.values())) - sum(map(len, shown))
    for number, group in enumerate(shown, 1):
        last = number == len(shown) and not hidden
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
    if is_tensor(value):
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
    times = f"{count:,} x " if count > 1 else ""
    total = times + size(sum(tensor.nbytes for tensor in tensors))
    taken = Cell(total if tensors else "", right=True)
    if value is _Nothing:
        return [Cell(label, "dim"), Cell(""), taken]
    if is_tensor(value) or isinstance(value, Sparse):
        return [Cell(label), Cell("{:8} {}".format(*type_and_shape(value)), "cyan"), taken]
    if tensors or _opens(value):
        held = counted(len(tensors), "tensor") if tensors else counted(len(value), "item")
        return [Cell(label, "bold"), Cell(held, "dim"), taken]
    return [Cell(label), Cell(brief(value)), taken]
