"""Reading a run's state or weights, also while it is running. Only tensors need torch."""

import os
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import tensorstore_fmt as tsf
from loops.machine.state import LoopState, loop_state
from tensorstore_fmt.internal import (
    LoopRecord,
    load_tree,
    open_file,
    read_loop,
    resolve,
    select_weights,
)

T = TypeVar("T")
Location = str | os.PathLike[str]
Framework = Literal["torch", "numpy"] | None


def read_record(file: tsf.File) -> LoopRecord:
    if (record := read_loop(file.lazy(), file.path)) is None:
        raise tsf.Mismatch(
            f"{file.path} is not a snapshot of a run: it has no loop record. "
            "tensorstore_fmt.load reads it."
        )
    return record


def _read(location: Location, function: Callable[[tsf.File, LoopRecord], T]) -> T:
    def attempt(store: Any, path: str) -> T:
        with open_file(store, path) as file:
            return function(file, read_record(file))

    return resolve(location, attempt)


def read_state(path: Location, *, framework: Framework = None) -> LoopState:
    """The loop state in a snapshot, or in the newest intact one of a run's directory."""

    def read(file: tsf.File, record: LoopRecord) -> LoopState:
        tree = file.lazy()
        select_weights(tree, "last", file.path)  # It refuses a snapshot without a model.
        wanted = {
            key: tree[key] for key in ("model", "optimizer", "best", "average") if key in tree
        }
        return loop_state(record, load_tree(wanted, file.path, framework=framework))

    return _read(path, read)


def read_weights(
    path: Location,
    which: Literal["final", "best", "average", "ema", "last"] = "final",
    *,
    framework: Framework = None,
) -> dict[str, Any]:
    """A state dict of plain tensors, from a snapshot or a run's directory.

    "average" is SWA's, or else the moving average. An average comes with the buffers of training;
    only "final" has recomputed batch-norm statistics. Frozen parameters that the snapshots leave
    out are not in the result.
    """

    def read(file: tsf.File, record: LoopRecord) -> dict[str, Any]:
        lazy = select_weights(file.lazy(), which, file.path).weights
        weights: dict[str, Any] = load_tree(lazy, file.path, framework=framework)
        return weights

    return _read(path, read)
