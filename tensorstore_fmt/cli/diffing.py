"""`tsf diff`."""

import cmath
import math
import numbers
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from typing import Annotated, Any

import typer

from ..display import terminal
from ..display.outline import brief, type_and_shape
from ..display.terminal import Cell, number
from ..errors import UnsupportedValue
from ..foreign import formats
from ..foreign.document import Document, is_tensor, name_filter
from ..foreign.formats import open_document
from ..foreign.runs import weights_of
from ..format.loop_record import is_snapshot
from ..format.tree import KeyPath, Object, Sparse, Unreadable, children, name_of, show, total_bytes
from . import options

_STYLES = {"added": "green", "removed": "red"}
_LARGEST = 5


def diff(
    first: Annotated[
        str, options.path("A", "A file of any format, a run's or a model's directory.")
    ],
    second: Annotated[str, options.path("B", "The same or another kind.")],
    atol: Annotated[
        float, typer.Option("--atol", "--tolerance", min=0, help="Ignore differences up to this.")
    ] = 0.0,
    rtol: Annotated[
        float, typer.Option("--rtol", min=0, help="Also ignore this share of A's value.")
    ] = 0.0,
    key: options.Keys = None,
    weights: options.Weights = None,
    filters: options.Filters = None,
    as_json: options.AsJson = False,
    base: options.Base = None,
) -> None:
    """Say what was added, removed, reshaped and changed from A to B, and by how much.

    Without a tolerance, tensors are compared bit for bit. Metadata is not compared.
    """
    if cmath.isnan(atol + rtol):
        raise ValueError("A tolerance cannot be NaN.")
    with (
        open_document(first, base=base, holds=True) as a,
        open_document(second, base=base, holds=True) as b,
        ExitStack() as opened,
    ):
        any_run = is_snapshot(a.tree) or is_snapshot(b.tree)
        nested = all(formats.FORMATS[document.format].nests for document in (a, b))

        def values(document: Document) -> dict[Hashable, tuple[str, Any]]:
            which = weights if is_snapshot(document.tree) or not any_run else None
            tree = opened.enter_context(weights_of(document, which and str(which))).subtree(
                key or ()
            )
            return _named(tree, nested, name_filter(filters or ()))

        old, new = values(a), values(b)
        if filters and not (old or new):
            raise ValueError("No name matches the filter, so nothing was compared.")
        changes = list(_changes(old, new, atol, rtol))
        unchanged = len(old.keys() | new.keys()) - len(changes)
        # The optimizer's moments and the curve would blur how far two runs' models are apart.
        of_runs = is_snapshot(a.tree) and is_snapshot(b.tree) and not (key or weights or filters)
        distance = _distance(old, new, changes, "model/" * of_runs)
    if as_json:
        terminal.print_json(
            {
                "same": not changes,
                "unchanged": unchanged,
                "distance": distance,
                "differences": changes,
            }
        )
    else:
        if distance is not None:
            _print_distance(distance, "the model's " * of_runs)
        _print(changes, unchanged, bool(atol or rtol))
    if changes:
        raise typer.Exit(1)


def _leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """An empty container below the root is a value too, and a sparse tensor is its parts."""
    while isinstance(value, Object):
        if value.details is not None:
            yield from _leaves(value.details, (*path, "(details)"))
        value = value.parts
    if isinstance(value, Sparse):
        yield path, f"{value.layout} {list(value.dims)}"
        value = list(value.parts)
    if (items := children(value)) is None or (path and not value):
        yield path, value
        return
    for key, item in items:
        yield from _leaves(item, (*path, key))


def _named(
    tree: Any, nested: bool, wanted: Callable[[str], bool]
) -> dict[Hashable, tuple[str, Any]]:
    """Beside a format without nesting, values pair up by the dotted names that it would give."""
    found: dict[Hashable, tuple[str, Any]] = {}
    for path, leaf in _leaves(tree):
        if wanted(name := name_of(path, "/" if nested else ".")):
            if isinstance(leaf, Unreadable):
                raise UnsupportedValue(f"Cannot compare {show(path)}: {leaf.reason}.")
            if not nested and name in found:
                raise UnsupportedValue(f"Two values would be named {name!r}. Pick a subtree.")
            found[path if nested else name] = name or "(root)", leaf
    return found


def _changes(
    old: dict[Hashable, tuple[str, Any]],
    new: dict[Hashable, tuple[str, Any]],
    atol: float,
    rtol: float,
) -> Iterator[dict[str, Any]]:
    done, total = 0, sum(total_bytes(value) for _, value in old.values())
    compared: dict[Hashable, dict[str, Any] | None] = {}

    def compare_once(a: Any, b: Any) -> dict[str, Any] | None:
        pair = tuple(value.identity if is_tensor(value) else id(value) for value in (a, b))
        if pair not in compared:
            compared[pair] = _compare(a, b, atol, rtol)
        return compared[pair]

    with terminal.progress("Comparing") as progress:
        for key, (name, a) in old.items():
            if key not in new:
                yield {"name": name, "change": "removed", "a": _described(a)}
            elif change := compare_once(a, b := new[key][1]):
                yield {"name": name, **change, "a": _described(a), "b": _described(b)}
            progress(done := done + total_bytes(a), total)
    for key, (name, b) in new.items():
        if key not in old:
            yield {"name": name, "change": "added", "b": _described(b)}


def _distance(
    old: dict[Hashable, tuple[str, Any]],
    new: dict[Hashable, tuple[str, Any]],
    changes: list[dict[str, Any]],
    prefix: str,
) -> dict[str, Any] | None:
    """Over the floating-point tensors that both sides have in one shape. Tied ones count once."""
    by_name = {change["name"]: change for change in changes if "norm" in change}
    tensors: dict[Hashable, tuple[Any, Any]] = {}
    for key, (name, a) in old.items():
        b = new.get(key, (name, None))[1]
        is_comparable = is_tensor(a) and is_tensor(b) and a.dims == b.dims
        if is_comparable and name.startswith(prefix) and "float" in a.data_type.name:
            tensors.setdefault((a.identity, b.identity), (a, by_name.get(name)))
    if not (changed := [change for _, change in tensors.values() if change]):
        return None
    from .numbers import statistics

    def norm_of(tensor: Any, change: dict[str, Any] | None) -> float:
        if change and 0 < change["relative_norm"] < math.inf:
            return float(change["norm"] / change["relative_norm"])
        return statistics(tensor).norm

    norm = math.hypot(*(change["norm"] for change in changed))
    size = math.hypot(*(norm_of(*one) for one in tensors.values()))
    largest = sorted(changed, key=lambda change: -change["relative_norm"])[:_LARGEST]
    return {
        "norm": norm,
        "relative_norm": norm / size if size else math.inf if norm else 0.0,
        "tensors": len(tensors),
        "changed": len(changed),
        "not_finite": sum(change["not_finite"] for change in changed),
        "largest": {change["name"]: change["relative_norm"] for change in largest},
    }


def _print_distance(found: dict[str, Any], whose: str) -> None:
    count = f"{found['changed']:,} of {whose}{terminal.counted(found['tensors'], 'float tensor')}"
    left_out = f", apart from {found['not_finite']:,} NaN or inf" * bool(found["not_finite"])
    overall = f"{number(found['norm'])}, relative {number(found['relative_norm'])}"
    largest = [f"{name}, relative {number(value)}" for name, value in found["largest"].items()]
    rows = [("" if at else "largest", text) for at, text in enumerate(largest)]
    terminal.fields([("distance", f"{overall}, in {count}{left_out}"), *rows])
    terminal.line()


def _compare(a: Any, b: Any, atol: float, rtol: float) -> dict[str, Any] | None:
    if not (is_tensor(a) and is_tensor(b)):
        return None if _same_value(a, b, atol, rtol) else {"change": "changed"}
    if a.dims != b.dims:
        return {"change": "reshaped"}
    from .numbers import difference

    found = difference(a, b, atol, rtol)
    if a.data_type != b.data_type:
        return {"change": "retyped", **(asdict(found) if found else {})}
    return None if found is None else {"change": "changed", **asdict(found)}


def _same_value(a: Any, b: Any, atol: float, rtol: float) -> bool:
    if type(a) is not type(b):
        return False
    if a == b or (a != a and b != b):
        return True
    inexact = isinstance(a, numbers.Complex) and not isinstance(a, numbers.Integral)
    return inexact and cmath.isfinite(a) and abs(a - b) <= atol + rtol * abs(a)


def _described(value: Any) -> str:
    return " ".join(type_and_shape(value)) if is_tensor(value) else brief(value)


def _detail(change: dict[str, Any]) -> str:
    sides = [change[side] for side in "ab" if side in change]
    if "differing" not in change:
        return " → ".join(sides)
    parts = [] if change["change"] == "changed" else [" → ".join(sides)]
    parts.append(f"{change['differing']:,} of {change['elements']:,} differ")
    if change["not_finite"] < change["differing"]:
        parts.append(f"max {number(change['max_absolute'])}")
        parts.append(f"relative {number(change['relative_norm'])}")
    if change["not_finite"]:
        parts.append(f"{change['not_finite']:,} NaN or inf")
    return ", ".join(parts)


def _print(changes: list[dict[str, Any]], unchanged: int, tolerant: bool) -> None:
    if not changes:
        within = " within the tolerance" if tolerant else ""
        terminal.line(f"No differences{within} in {terminal.counted(unchanged, 'value')}.")
        return
    terminal.table(
        [
            [
                Cell(c["name"]),
                Cell(c["change"], _STYLES.get(c["change"], "yellow")),
                Cell(_detail(c)),
            ]
            for c in changes
        ]
    )
    counts = Counter(change["change"] for change in changes) + Counter(unchanged=unchanged)
    terminal.line()
    terminal.line(", ".join(f"{count:,} {kind}" for kind, count in counts.items()) + ".")
