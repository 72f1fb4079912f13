"""Reading a run's state or weights, also while it is running. Only tensors need torch."""

import os
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import tensorstore_fmt as tsf
from loops.machine.state import LoopState, loop_state
from tensorstore_fmt.internal import (
    LoopRecord,
    RunDirectory,
    load_tree,
    require_loop,
    resolve,
    select_weights,
)

T = TypeVar("T")
Location = str | os.PathLike[str]
Framework = Literal["torch", "numpy"] | None


def _read(location: Location, function: Callable[[tsf.File, LoopRecord, Any], T]) -> T:
    """`function` also gets what `resolve` has found."""

    def attempt(found: Any) -> T:
        with found.open() as file:
            return function(file, require_loop(file.lazy(), file.path), found)

    return resolve(location, attempt)


def read_state(path: Location, *, framework: Framework = None) -> LoopState:
    """Read a run's state, also while it is running.

    Args:
        path: A snapshot, `RUN@STEP`, or a run's directory for its newest intact snapshot.
        framework: "numpy" gives arrays, and needs no torch.

    Returns:
        A `SimpleLoopState`, an `SWALoopState` or a `SimpleThenSWALoopState`.

    Raises:
        Mismatch: If the file is not a snapshot.
    """

    def read(file: tsf.File, record: LoopRecord, found: Any) -> LoopState:
        tree = file.lazy()
        record = require_loop(tree, file.path, with_curves=True)
        if tree.get("model") != {}:
            select_weights(tree, "last", file.path)  # It refuses a model that is malformed.
        wanted = {
            key: tree[key] for key in ("model", "optimizer", "best", "average") if key in tree
        }
        return loop_state(record, load_tree(wanted, file.path, framework=framework))

    return _read(path, read)


def read_history(path: Location, *, by_step: bool = False) -> list[dict[str, Any]]:
    """Read a run's learning curve, ready for `pandas.DataFrame`.

    Args:
        path: As for `read_state`.
        by_step: Give the curve by step instead. It has a row for each of up to 512 equal windows of
            steps, with the last `step`, and with each value's mean as `NAME` and its highest as
            `NAME_max`.

    Returns:
        A flat dict for each epoch, and for each validation in mid-epoch. All have the same keys,
            and what a row lacks is None. A metric or a logged value has the keys `training_NAME`
            and `validation_NAME`. The training values are means since the row before.

    Raises:
        Mismatch: If the file is not a snapshot.
    """

    def read(file: tsf.File, record: LoopRecord, found: Any) -> LoopRecord:
        return require_loop(found.ended(file.lazy()), file.path, with_curves=True)

    record = _read(path, read)
    return _with_all_keys(_windows(record) if by_step else _points(record))


def _windows(record: LoopRecord) -> list[dict[str, Any]]:
    rows: dict[int, dict[str, Any]] = {}
    for name, windows in record.by_step.items():
        for step, mean, highest in windows:
            rows.setdefault(step, {"step": step}).update({name: mean, f"{name}_max": highest})
    return [rows[step] for step in sorted(rows)]


def _points(record: LoopRecord) -> list[dict[str, Any]]:
    rows = []
    for phase in record.progress.phases:
        for row in phase.points:
            flat = {"step": row.step, "epoch": row.epoch, "phase": phase.kind} | vars(row)
            del flat["recent_loss"], flat["recent_metrics"]
            for group in ("training", "validation", "ema_validation"):
                named: Any = flat.pop(f"{group}_metrics")
                flat |= {f"{group}_{name}": value for name, value in named.items()}
            rows.append(flat)
    return rows


def read_weights(
    path: Location,
    which: Literal["final", "best", "average", "ema", "last"] | None = None,
    *,
    framework: Framework = None,
) -> dict[str, Any]:
    """Read one of a run's models.

    Args:
        path, framework: As for `read_state`. A step may also be one whose weights were kept.
        which: "final" is what a finished run left in the model, "last" the training weights, "best"
            the best model, "ema" the moving average, and "average" SWA's, or else the moving one.
            An average comes with the training weights' buffers, unless the run has ended with it.
            The default is "final", or "last" for `RUN@STEP`.

    Returns:
        A state dict of plain tensors, without frozen parameters that the snapshots leave out.

    Raises:
        Mismatch: If the run has no such model.
    """

    def read(file: tsf.File, record: LoopRecord, found: Any) -> dict[str, Any]:
        chosen = which or ("last" if found.is_step else "final")
        if holder := found.holder_of(file.lazy(), chosen):
            return read_weights(holder, "last", framework=framework)
        lazy = select_weights(file.lazy(), chosen, file.path).weights
        weights: dict[str, Any] = load_tree(lazy, file.path, framework=framework)
        return weights

    return _read(path, read)


def read_runs(folder: Location) -> list[dict[str, Any]]:
    """Read how each run in a folder stands, ready for `pandas.DataFrame`. It needs no torch.

    Args:
        folder: A run's directory, or a folder or URL with runs up to four levels below it.

    Returns:
        A flat dict for each run, with the keys `run`, `trainer`, `state`, `cause`, `step`,
            `total_steps`, `snapshot_step`, `snapshot_age`, `restarts`, `verdict`, `weights`,
            `weights_step`, `validation_loss`, `last_validation_loss`, `training_loss`,
            `skipped_steps` and `size`. A metric has the key
            `validation_NAME`, a value of the config `config.NAME`, and a setting in which the runs
            differ `settings.NAME`. All have the same keys, and what a row lacks is None.
            `validation_loss` and the metrics are the score of `read_weights(run, weights)`.

    Raises:
        FileNotFoundError: If there is no run.
    """
    rows = RunDirectory.rows_for(folder)
    prefixes = {"validation_metrics": "validation_", "config": "config.", "settings": "settings."}
    for row in rows:
        for group, prefix in prefixes.items():
            row |= {f"{prefix}{name}": value for name, value in row.pop(group).items()}
    return _with_all_keys(rows)


def _with_all_keys(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    columns = dict.fromkeys(name for row in rows for name in row)
    return [columns | row for row in rows]
