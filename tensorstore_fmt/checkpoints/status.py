"""How the runs in a folder stand. Only names, manifests and the small records are read."""

import errno
import math
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ..errors import Error
from ..format.loop_record import FinalWeights, Progress, Score, Stage, read_loop, trainer_of
from ..format.weights import step_with
from ..runtime.threads import map_on_threads
from ..storage import Location, Store
from ..storage.local import LocalStore
from ..storage.protocols import file_size
from . import history
from .checks import CHECKS, CheckFiles, verdict_of
from .directory import Directory
from .plain_values import plain_values
from .resolve import newest, steps_with_weights
from .runs import EARLIER
from .start_log import Start, last_start

_DEEPEST = 4
_NO_SETTINGS = (
    "run",
    "request",
    "environment",
    "weights",
    "samples",
    "code",
    "model",
    "vocabulary",
)
_OF_OUTPUT = re.compile(
    r"(?i)(.*[\W_])?((output|out|logs?|logging|save|run|results?|checkpoints?|ckpt|snapshots?|root)"
    r"_?(dir|directory|folder)|(run|job)_?(name|id))\W*"
)
"""Such a setting differs among any runs, and says no more than their directories."""


@dataclass(frozen=True)
class Status:
    """One run's row. `loops.read_runs` describes the fields."""

    run: str
    state: str = "unfinished"
    cause: str | None = None
    trainer: str | None = None
    step: int = 0
    total_steps: int | None = None
    snapshot_step: int | None = None
    snapshot_age: float | None = None
    restarts: int = 0
    verdict: str | None = None
    weights: str | None = None
    weights_step: int | None = None
    validation_loss: float | None = None
    validation_metrics: Mapping[str, float] = field(default_factory=dict)
    last_validation_loss: float | None = None
    training_loss: float | None = None
    skipped_steps: int = 0
    size: int = 0
    settings: Mapping[str, str] = field(default_factory=dict)
    config: Mapping[Any, Any] = field(default_factory=dict)


def statuses(locations: Iterable[Location]) -> list[Status]:
    """Each keeps only those of its settings in which the runs differ."""
    runs = runs_in(locations)
    found = map_on_threads(status_of, runs, max((one.store.requests for one in runs), default=1))
    values: dict[str, set[str]] = {}
    for name, text in (item for one in found for item in one.settings.items()):
        values.setdefault(name, set()).add(text)
    return [
        replace(one, settings={n: text for n, text in one.settings.items() if len(values[n]) > 1})
        for one in found
    ]


def rows_for(*locations: Location) -> list[dict[str, Any]]:
    """The status of each run in these places, as plain values."""
    return [asdict(one) for one in statuses(locations)]


def runs_in(locations: Iterable[Location]) -> list[Directory]:
    """The runs in these places or below them, each once."""
    found: dict[str, Directory] = {}
    for place in map(Directory, locations):
        if not (roots := list(_below(place.store, place.root, _DEEPEST))):
            raise FileNotFoundError(errno.ENOENT, "Holds no run", str(place.location()))
        found |= {root: Directory(place.store.public(root)) for root in roots}
    return list(found.values())


def _below(store: Store, folder: str, depth: int) -> Iterator[str]:
    try:
        names = store.names(folder)
    except (NotADirectoryError, PermissionError):
        return
    if history.entries_in(names) or (
        CHECKS in names and CheckFiles(store.public(folder)).last_start()
    ):
        yield folder
        names, depth = [name for name in names if name == EARLIER], 2
    for name in sorted(names, key=_in_natural_order) if depth else ():
        if not name.startswith("."):
            yield from _below(store, store.join(folder, name), depth - 1)


def _in_natural_order(name: str) -> tuple[str, int, str]:
    stem = name.rstrip("0123456789")
    return stem, len(name), name


def status_of(directory: Directory, *, with_size: bool = True) -> Status:
    where = directory.location()
    checks = CheckFiles(where)
    (count, start), verdicts = last_start(checks), list(map(verdict_of, checks.verdicts()))
    # A branch's first start has a verdict too.
    restarts = count - 1 if count else len(verdicts)
    verdicts = verdicts if restarts or "not compared" not in verdicts else []
    status = Status(
        str(where),
        restarts=restarts or len(verdicts),
        verdict="not exact" if "not exact" in verdicts else next(reversed(verdicts), None),
        size=size_of(directory.store, directory.root) if with_size else 0,
    )
    found = None
    try:
        found = newest(directory, lambda name: _with_snapshot(status, directory, name, start))
        if found is None and start is not None:
            status = _with_record(status, directory, start.ended({}, ""))
    except (Error, OSError) as error:
        status = replace(status, state="unreadable", cause=str(error))
    name, status = (found[0].name, found[1]) if found else ("", status)
    return status if start is None else _with_start(status, start, name)


def _with_snapshot(status: Status, directory: Directory, name: str, start: Start | None) -> Status:
    (tree, clock), entry = plain_values(directory.store, directory.path(name)), history.named(name)
    saved = clock[1] if clock else None
    if saved is None and directory.is_local:
        saved = os.path.getmtime(directory.path(name))
    age = saved and max(time.time() - saved, 0.0)
    status = replace(status, step=entry.step, snapshot_step=entry.step, snapshot_age=age)
    status = _with_record(status, directory, start.ended(tree, name) if start else tree)
    if not entry.is_finite:
        return replace(status, state="diverged", cause="Its state has NaN or an infinity.")
    return status


def _with_record(status: Status, directory: Directory, tree: Any) -> Status:
    if (record := read_loop(tree, status.run)) is None:
        return status
    progress, loss = record.progress, _dict_at(tree, "curve").get("last_loss")
    if type(loss) is not float:
        loss = progress.curve[-1].training_loss if progress.curve else None
    if progress.stage is Stage.FINISHED:
        status = replace(status, state="finished", cause=progress.stop_reason)
    chosen, is_held = _weights_of(tree, progress, directory)
    score = chosen.score or Score(math.nan)
    losses = (phase.last_validation_loss for phase in reversed(progress.phases))
    return replace(
        status,
        trainer=trainer_of(tree),
        step=max(progress.step, status.step),
        weights=chosen.name if is_held else None,
        weights_step=chosen.step,
        validation_loss=None if math.isnan(score.loss) else score.loss,
        validation_metrics=score.metrics,
        last_validation_loss=next((one for one in losses if one is not None), None),
        training_loss=loss,
        skipped_steps=progress.skipped_steps,
        settings=_settings_of(tree),
        config=_dict_at(tree, "config"),
    )


def _weights_of(tree: Any, progress: Progress, directory: Directory) -> tuple[FinalWeights, bool]:
    """The final weights, or else the best, or else the last, and whether the run holds them."""

    def are_held(which: str) -> bool:
        step = step_with(tree, which, directory.root)
        return step is None or step in steps_with_weights(directory)

    final = progress.final if progress.stage is Stage.FINISHED else None
    if final is not None and are_held("final"):
        return final, True
    is_fit, phases = not trainer_of(tree), progress.phases
    if is_fit and tree.get("final") and progress.phase.number_of_averaged_models:
        return FinalWeights("average", progress.step), True
    for phase in () if tree.get("final") == {} else reversed(phases):
        if phase.best_step is not None and are_held("best"):
            # Release 1.1 recorded the loss alone.
            least = phase.min_validation_loss if is_fit and not phase.best_by else None
            score = phase.best_score or (None if least is None else Score(least))
            return FinalWeights("best", phase.best_step, score), True
    if final is not None:
        return final, False  # The script may have saved them itself.
    if is_fit or not phases:
        return FinalWeights("last", progress.step), True
    which: Any = "average" if progress.phase.best_is_ema else "last"
    return FinalWeights(which, progress.step, progress.score), True


def _with_start(status: Status, start: Start, newest_name: str) -> Status:
    status = replace(status, total_steps=start.total_steps)
    if start.is_going_on():
        state, cause = "running", f"process {start.process} on {start.host}"
    elif status.state == "unreadable":
        return status
    elif start.outcome in ("stopped", "failed", "diverged") and status.state != "finished":
        state, cause = start.outcome, start.cause or ""
    elif status.state != "unfinished":
        return status
    elif start.outcome is None:
        state, cause = "killed", f"process {start.process} on {start.host}"
    elif start.finished_after == newest_name:
        return replace(status, state="finished", step=start.step)
    else:
        return replace(status, state="paused", cause=start.cause)
    return replace(status, state=state, cause=cause, step=max(start.step, status.step))


def _dict_at(tree: Any, *keys: str) -> dict[Any, Any]:
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree if isinstance(tree, dict) else {}


def _settings_of(tree: Any) -> dict[str, str]:
    groups = _dict_at(tree, "trainer" if trainer_of(tree) else "resume", "settings")
    return {
        name: text
        for group in groups
        if group not in _NO_SETTINGS
        for name, text in _dict_at(groups, group).items()
        if type(name) is type(text) is str
        and not _OF_OUTPUT.fullmatch(name)
        # A seed that the run drew follows from the script's own, or from nothing.
        and not (group == "seed" and text.isdecimal() and len(text) > 10)
    }


def size_of(store: Store, path: str) -> int:
    """The bytes of a file, or of all in a folder but its earlier runs. What has gone counts 0."""
    with suppress(OSError):
        if isinstance(store, LocalStore):
            if not os.path.isdir(path) or os.path.islink(path):
                return os.lstat(path).st_size
        else:
            with suppress(IsADirectoryError):
                return file_size(store, path)
        names = (name for name in store.names(path) if name != EARLIER)
        return sum(size_of(store, store.join(path, name)) for name in names)
    return 0
