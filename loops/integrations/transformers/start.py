"""Where a call of `train` starts: at a snapshot, at a stock checkpoint, or at the beginning."""

import os
import re
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import sort_checkpoints

import tensorstore_fmt as tsf
from loops.errors import notify
from loops.runtime.secrets import masked_text
from loops.snapshots import starts
from loops.snapshots.descriptions import Settings
from loops.snapshots.snapshotter import Snapshotter
from tensorstore_fmt.internal import RunDirectory

_STOCK_NAME = re.compile(r"checkpoint-([0-9]+)")
_STATE = "trainer_state.json"
_HOW_TO_START_AFRESH = "To train afresh, give resume_from_checkpoint=False."


@dataclass
class Point:
    """Where to start. With nothing set, the run goes on from its newest snapshot, if it has one."""

    taken_over: str | None = None
    """A checkpoint that the stock class wrote."""
    elsewhere: str | None = None
    """A snapshot of another run."""
    back_to: str | None = None
    """The name of one of this run's snapshots."""
    given: str | None = None
    """What the script called that checkpoint. It applies once."""


def is_newest(resume: str | bool | None, output_dir: str) -> bool:
    """What `get_last_checkpoint` gives means "go on", also if it is torn or a snapshot is later."""
    newest = next(reversed(sort_checkpoints(output_dir)), None)
    return isinstance(resume, str) and any(is_same(resume, p) for p in (newest, output_dir) if p)


def choose(
    resume: str | bool | None,
    names_newest: bool,
    output_dir: str,
    snapshotter: Snapshotter,
    settings: Settings,
) -> Point:
    """Find the run that this start belongs to, and its place in that run."""
    ranks, directory, options = snapshotter.ranks, snapshotter.directory, snapshotter.options
    steps = ranks.broadcast(directory.steps())
    # Beside snapshots that lie elsewhere, a later folder is one whose snapshot was cut off.
    after = max(steps, default=-1) if is_same(directory.name, output_dir) or not steps else 1 << 62
    stock = ranks.broadcast(None if ranks.rank else _newest_stock_checkpoint(output_dir, after))
    if resume is True and not (steps or stock):
        raise ValueError(f"No valid checkpoint found in output directory ({output_dir})")
    source = None if options.start_from is None else os.fspath(options.start_from)
    found, request = Point(taken_over=stock), "afresh" if resume is False else "auto"
    if isinstance(resume, str) and _is_inside(resume, output_dir):
        # A command that names a folder which was then the newest must not go back to it later.
        settings["request"] = {"checkpoint": os.path.basename(resume.rstrip("/"))}
        asked = directory.read(lambda file: file.lazy().get("trainer", {}).get("settings", {}))
        was_newest = (asked or {}).get("request") == settings["request"]
    else:
        was_newest = False
    if resume is True or names_newest:
        request = "resume"
    elif isinstance(resume, str):
        found = _named(resume, output_dir, snapshotter)
        is_own_folder = found.taken_over and _is_inside(resume, output_dir)
        is_applied = was_newest or directory.has_started_from(found.given or resume)
        if found.back_to or (is_own_folder and (is_applied or _step_of(resume) > after)):
            request, stock = "resume", None if found.back_to or is_applied else stock
        else:
            source = found.given
    elif source is not None and directory.holds(source):
        request, source = "resume", None
    how = "resume_from_checkpoint", _HOW_TO_START_AFRESH
    start = starts.Start(request, *how, source, output_dir, bool(stock and steps))  # type: ignore[arg-type]
    try:
        choice = starts.choose_run(snapshotter, settings, start)
    except FileNotFoundError:
        raise ValueError(f"Can't find a valid checkpoint at {masked_text(str(source))}") from None
    if found.given is None:
        return found if request == "resume" else Point()
    # A finished run goes back again, as with the stock class, unless that was this script's doing.
    is_done = choice.action == "result" and not choice.was_cut_short and request == "resume"
    if choice.action != "new" and (source is not None or is_applied) and not is_done:
        return Point()
    if choice.moved_to and found.taken_over and _is_inside(found.taken_over, output_dir):
        name = os.path.basename(found.taken_over.rstrip("/"))
        found.taken_over = os.path.join(output_dir, choice.moved_to, name)
    if found.taken_over and not os.path.isfile(os.path.join(found.taken_over, _STATE)):
        raise ValueError(f"Can't find a valid checkpoint at {masked_text(found.taken_over)}")
    return found


def folder_for_a_subclass(point: Point, directory: RunDirectory, beside: str | None) -> str | None:
    """The snapshot has all that we know of, but a subclass may have put more in its folder.

    A run that simply goes on is taken back to its newest snapshot that has a folder. `beside` is
    where the folders are, if no snapshot commits them.
    """

    def folder_of(file: tsf.File) -> str | None:
        if (folder := directory.folder_of(file)) or beside is None:
            return folder
        folder = os.path.join(beside, f"checkpoint-{file.load('loop', 'step')}")
        return folder if os.path.isdir(folder) else None

    for step in [None] if point != Point() else reversed(directory.steps()):
        if step is not None:
            directory.rewind(step)
        if (folder := _read(point, directory, folder_of)) is not None:
            return str(folder)
    if steps := tsf.Checkpoints(directory.name, readonly=True).steps():
        directory.rewind(steps[-1])
    if steps or point.elsewhere:
        notify("The snapshot has no checkpoint folder, so the subclass's loading does not run.")
    return None


def saved_batch_size(point: Point, directory: RunDirectory) -> int | None:
    """What `auto_find_batch_size` had found."""
    if point.taken_over is not None:
        path = os.path.join(point.taken_over, _STATE)
        size = transformers.TrainerState.load_from_json(path).train_batch_size
    else:
        size = _read(point, directory, lambda one: one.lazy().get("trainer", {}).get("batch_size"))
    return int(size) if size else None


def _read(point: Point, directory: RunDirectory, function: Callable[[tsf.File], Any]) -> Any:
    """Look at the snapshot that the run will go on from."""
    if point.elsewhere is not None:
        with tsf.open(point.elsewhere) as file:
            return function(file)
    if point.back_to is not None:
        directory.rewind(point.back_to)
    return directory.read(function)


def _named(resume: str, output_dir: str, snapshotter: Snapshotter) -> Point:
    own, location = snapshotter.directory.name, _as_step(resume)
    if _is_inside(resume, output_dir) and _step_of(resume) in snapshotter.directory.steps():
        location = f"{os.fspath(snapshotter.options.directory)}@{_step_of(resume)}"
    # The script has saved the model there again, in shards, so the stock class's code loads it.
    shards = Path(resume, "model.safetensors.index.json")
    with suppress(tsf.CorruptFile) if shards.exists() else nullcontext():
        if _is_own(file := _snapshot_at(location), own):
            return Point(back_to=os.path.basename(file or ""), given=location)
        if file is not None:
            return Point(elsewhere=location, given=location)
    return Point(taken_over=resume, given=resume)


def _is_own(file: str | None, directory: str) -> bool:
    return file is not None and is_same(os.path.dirname(file) or ".", directory)


def _is_inside(path: str, output_dir: str) -> bool:
    return _step_of(path) >= 0 and is_same(os.path.dirname(path.rstrip("/")) or ".", output_dir)


def _step_of(path: str) -> int:
    named = _STOCK_NAME.fullmatch(os.path.basename(path.rstrip("/")))
    return int(named[1]) if named else -1


def verify(folder: str) -> None:
    """Check the weights in a `checkpoint-N` against its snapshot, if it has one."""
    if (file := _snapshot_at(folder)) is not None:
        with tsf.open(file) as opened:
            opened.load("model")


def is_same(one: Any, other: Any) -> bool:
    return bool(os.path.realpath(one) == os.path.realpath(other))


def _as_step(path: str) -> str:
    parent = os.path.dirname(path.rstrip("/")) or "."
    return f"{parent}@{_step_of(path)}" if _step_of(path) >= 0 else path


def _snapshot_at(path: str) -> str | None:
    """The file that a snapshot's path, a run, `RUN@STEP` or one of our folders stands for."""
    with suppress(FileNotFoundError, IsADirectoryError), tsf.open(_as_step(path)) as file:
        return None if file.version is None else str(file.path)
    return None


def _newest_stock_checkpoint(directory: str, after: int) -> str | None:
    """The newest that is whole, if it is of a later step. `trainer_state.json` is written last."""
    named = ((_STOCK_NAME.fullmatch(one.name), one) for one in Path(directory).glob("checkpoint-*"))
    later = {int(found[1]): one for found, one in named if found and int(found[1]) > after}
    for _, folder in sorted(later.items(), reverse=True):
        try:
            transformers.TrainerState.load_from_json(str(folder / _STATE))
        except (OSError, ValueError) as error:
            notify(f"{folder} is not a whole checkpoint, so it is passed over: {error}")
            continue
        # A snapshot that was found damaged, or was left by going back, still claims its folder.
        if not any(Path(directory).glob(f"*-step-{folder.name.partition('-')[2]}[.-]*tsf*")):
            return str(folder)
    return None
