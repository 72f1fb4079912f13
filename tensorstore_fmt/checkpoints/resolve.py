"""Which file a path, a directory, a step or `RUN@STEP` stands for."""

import errno
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from .. import storage
from ..errors import CorruptFile, Mismatch, warn
from ..file import File, open_file, show_only
from ..format.loop_record import pruned_from, read_loop, refuse_if_pruned, require_loop, trainer_of
from ..format.weights import select_weights, step_with, why_absent
from ..restore.matching import PARTLY_FILLED
from ..storage import Location, Store
from . import history
from .coordinator import Coordinator, SingleProcess
from .directory import Directory
from .folders import WRITING
from .history import Entry
from .kept import by_step, list_kept
from .start_log import with_ending

Result = TypeVar("Result")
STOCK_FOLDER = re.compile(r"checkpoint-([0-9]+)")


class Resolved(NamedTuple):
    """A file that a location stands for."""

    store: Store
    path: str
    names: Sequence[str] | None = None
    """The directory's listing, if the location is a directory."""
    is_step: bool = False
    """The location is `RUN@STEP`."""
    only_best: bool = False
    """The location is `RUN@best`, so the model is the best one under any of its names."""
    is_copy: bool = False
    """The best weights are a copy in a later snapshot, and the location stands for them alone."""

    def open(self) -> File:
        return self.narrowed(open_file(self.store, self.path))

    def narrowed(self, file: File) -> File:
        tree = file.lazy()
        if self.is_copy:
            loop = require_loop(tree, file.path, with_curves=True).at_its_best()
            weights = select_weights(tree, "best", file.path).weights
            show_only(file, {"loop": loop, "model": weights})
        elif self.only_best and (found := read_loop(tree, file.path)):
            view = tree | {"final": {}}
            if trainer_of(tree) and found.current_phase.best_is_ema:
                weights = select_weights(tree, "average", file.path).weights
                view |= {"model": weights, "best": {}, "pruned": ["training"]}
            show_only(file, view)
        return file

    def refuse_if_only_a_copy(self) -> None:
        """Call this where a run is to go on from the location."""
        if self.is_copy:
            with open_file(self.store, self.path) as file:
                refuse_if_pruned(file.lazy(), file.path)
            raise Mismatch(
                f"{self.store.public(os.path.dirname(self.path))} has only the weights of its best "
                "model, and a run cannot go on from those. Snapshots(keep_best=True) keeps the "
                "whole snapshot of a best model that is not the moving average."
            )

    def ended(self, tree: Any) -> Any:
        """The snapshot's tree. For a directory it has the run's end, even if that was not saved."""
        run, name = os.path.split(self.path)
        return tree if self.names is None else with_ending(tree, self.store.public(run), name)

    def holder_of(self, tree: Any, which: str) -> str | None:
        """`RUN@STEP`, if the weights that this snapshot calls `which` are that step's last."""
        if (step := step_with(tree := self.ended(tree), which, self.path)) is None:
            return None
        loop = require_loop(tree, self.path)
        is_average = loop.current_phase.best_is_ema and which == "best"
        if history.parse(os.path.basename(self.path)) is None:  # Its neighbours are not its run.
            if step == loop.progress.step and not is_average:
                return str(self.store.public(self.path))
            raise Mismatch(
                f"The {which} weights of {self.store.public(self.path)} are those of step {step}, "
                "which it does not hold. Give its run's directory, or `tsf pack` that."
            )
        run = self.store.public(os.path.dirname(self.path) or ".")
        _file_with(Directory(run), step, which)
        return f"{run}@{'best' if is_average else step}"


def resolve(
    location: Location, attempt: Callable[[Resolved], Result], main_files: Sequence[str] = ()
) -> Result:
    """Call `attempt`, which opens it, on the file that a path, a URL or a directory stands for.

    A directory of checkpoints stands for its newest one, and for older ones while the attempt meets
    damage. Any other directory stands for its one file that matches the first of `main_files`.
    `RUN@STEP` stands for one step of a run and `RUN@best` for its best, if no such path exists.
    """
    first = _file_of_step(location) or Resolved(*storage.locate(location))
    store, path, *_ = first
    try:
        # A file comes first, which spares an object store the question whether it is a directory.
        return attempt(first)
    except IsADirectoryError:
        if not store.is_directory(path):
            raise
    except FileNotFoundError as error:
        if main_files and error.errno == errno.ENOENT and _could_be_on_the_hub(location):
            error.strerror = (
                f"{error.strerror}. For a model on Hugging Face's Hub, give the folder that "
                "huggingface_hub.snapshot_download returns for its name"
            )
        raise
    names = store.names(path)

    def attempt_at(name: str) -> Result:
        return attempt(Resolved(store, store.join(path, name), names))

    if history.entries_in(names) and (found := newest(Directory(location), attempt_at)):
        _warn_of_later_folders(names, str(store.public(path)))
        return found[1]
    for pattern in main_files:
        matches = sorted(name for name in names if re.fullmatch(pattern, name))
        if len(matches) == 1:
            return attempt_at(matches[0])
        if matches:
            problem = f"Holds {len(matches)} files such as {matches[0]}. Name one of them"
            raise IsADirectoryError(errno.EISDIR, problem, str(store.public(path)))
    problem = (
        "Holds no checkpoint and no model" if main_files else "Holds no snapshot or checkpoint"
    )
    raise FileNotFoundError(errno.ENOENT, problem, str(store.public(path)))


def _could_be_on_the_hub(location: Location) -> bool:
    name = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+", os.fspath(location))
    return bool(name and not os.path.exists(name[1]) and not re.search(r"\.[a-z]+$", name[0]))


def _warn_of_later_folders(names: Sequence[str], run: str) -> None:
    last = max(entry.step for entry in history.entries_in(names))
    steps = [int(found[1]) for found in map(STOCK_FOLDER.fullmatch, names) if found]
    if max(steps, default=0) > last and WRITING not in names:
        warn(
            f"{run} stands for its snapshots, which end at step {last}. The stock trainer has gone "
            f"on since: for its weights, give the folder checkpoint-{max(steps)}."
        )


def file_at(location: Location, main_files: Sequence[str] = ()) -> Resolved:
    """What `resolve` would try first."""

    def exists(found: Resolved) -> Resolved:
        found.store.open_reader(found.path).close()
        return found

    return resolve(location, exists, main_files)


def newest(
    directory: Directory,
    attempt: Callable[[str], Result],
    head: int | None = None,
    coordinator: Coordinator = SingleProcess(),  # noqa: B008 (it has no state)
    *,
    sets_aside: bool = False,
) -> tuple[Entry, Result] | None:
    """Try the name of the newest checkpoint, and older ones while the attempt meets damage."""
    damaged: dict[Entry, CorruptFile] = {}

    def untried() -> list[str]:
        return [entry.name for entry in directory.lineage(head) if entry not in damaged][-1:]

    def present() -> list[str]:
        return [entry.name for entry in directory.entries()]

    def fall_back(used: Entry) -> None:
        # Only now that one is intact: with none, the next start must fail in the same way.
        for entry, error in damaged.items():
            reason = str(error).removesuffix(f" {PARTLY_FILLED}")
            warn(f"{reason} Using step {used.step} ({used.name}) instead.")
            if sets_aside:
                directory.set_aside(entry)

    while names := coordinator.lead(untried):
        entry = history.named(names[0])
        try:
            result = attempt(entry.name)
        except (CorruptFile, FileNotFoundError) as error:
            if entry.name not in coordinator.lead(present):
                continue  # The writer pruned it meanwhile, so there is a newer one.
            if not isinstance(error, CorruptFile):
                raise
            damaged[entry] = error
            continue
        if damaged:
            coordinator.lead(partial(fall_back, entry))
        return entry, result
    if not damaged and not coordinator.lead(present):
        return None
    listed = "".join(f"\n  {error}" for error in damaged.values())
    raise CorruptFile(
        f"No checkpoint in {directory.root} is intact. To start from the beginning, "
        f"move the directory away.{listed}"
    )


def checkpoint_of(directory: Directory, step: int | Location | None, head: int | None) -> Entry:
    """The checkpoint of a step, even an abandoned one, or at a path. None is the newest."""
    if isinstance(step, str | os.PathLike):
        if found := _file_of_step(step):
            found.refuse_if_only_a_copy()
        file = found.store.public(found.path) if found else step
        if (entry := directory.entry_at(file)) is None:
            path = storage.locate(file)[1]
            raise Mismatch(f"{path} is not one of the checkpoints in {directory.root}.")
        return entry
    line = directory.lineage(head)
    abandoned = [] if step is None else directory.entries()
    for entry in reversed(abandoned + line):
        if step in (None, entry.step) and not entry.damaged:
            return entry
    kept = by_step(list_kept(directory.store, directory.root), abandoned=True)
    if step in kept:
        steps = f" Its last snapshots are of the steps {history.steps_of(line)[-10:]}."
        raise Mismatch(
            f"{directory.root} has only the weights of step {step}, and a run cannot go on from "
            f"those.{steps * bool(line)}"
        )
    steps = f" Its last steps are {steps_with_weights(directory)[-10:]}." if line or kept else ""
    wanted = "checkpoint" if step is None else f"step {step}"
    raise FileNotFoundError(f"There is no {wanted} in {directory.root}.{steps}")


def file_of(directory: Directory, step: int | None, head: int | None = None) -> str:
    """A step's file. The history comes before what was abandoned, and snapshots before weights."""
    if step is not None and step not in history.steps_of(directory.lineage(head)):
        files = list_kept(directory.store, directory.root)
        is_abandoned_snapshot = any(entry.step == step for entry in directory.entries())
        if found := by_step(files, abandoned=not is_abandoned_snapshot).get(step):
            return found.location
    return checkpoint_of(directory, step, head).name


def steps_with_weights(directory: Directory) -> list[int]:
    """The steps of the history that have a checkpoint or kept weights."""
    kept = by_step(list_kept(directory.store, directory.root))
    return sorted({*history.steps_of(directory.lineage()), *kept})


def _file_of_step(location: Location) -> Resolved | None:
    """The file that `RUN@STEP` stands for. None if the location is not of that form."""
    run, at, step = os.fspath(location).rpartition("@")
    if not (run and at and re.fullmatch("[0-9]+|best", step)):
        return None
    store, path = storage.locate(location)
    folder, name = os.path.split(store.absolute(path))
    if name in store.names(folder) or not store.is_directory(storage.locate(run)[1]):
        return None
    directory = Directory(run)
    if step == "best":
        _, name, is_copy = best_in(directory)
    else:
        name, is_copy = file_of(directory, int(step)), False
    store, path = storage.locate(f"{run.rstrip('/')}/{name}")
    return Resolved(store, path, None, True, step == "best", is_copy)


class Best(NamedTuple):
    """Where a run's best model is."""

    step: int
    name: str
    is_copy: bool = False
    """The file is a later snapshot with a copy of those weights."""


def best_in(directory: Directory) -> Best:
    line = directory.lineage()
    tagged = [entry for entry in line if (entry.tag or "").startswith("best")]

    def look(name: str) -> Best:
        with directory.open(name) as file:
            tree = with_ending(file.lazy(), directory.location(), name)
        record = read_loop(tree, file.path)
        phase = (record.progress.best_phase or record.current_phase) if record else None
        if phase is None or phase.best_step is None:
            if tagged:
                return Best(tagged[-1].step, tagged[-1].name)
            why = why_absent(tree, "best") if record else "no checkpoint has the tag 'best'"
            raise Mismatch(f"{directory.root} has no best model: {why}.")
        step = phase.best_step
        own = [entry.name for entry in tagged if entry.step == step]
        if tree.get("best") is not None and (phase.best_is_ema or not own):
            return Best(step, name, is_copy=True)
        if pruned_from(tree) and step not in history.steps_of(line):
            raise Mismatch(f"{directory.root} has no best model: {why_absent(tree, 'best')}.")
        return Best(step, own[-1] if own else _file_with(directory, step, "best"))

    if (found := newest(directory, look)) is None:
        raise FileNotFoundError(f"There is no checkpoint in {directory.root}.")
    return found[1]


def _file_with(directory: Directory, step: int, which: str) -> str:
    """The file of the step whose weights a trainer's run calls `which`."""
    if step in (steps := steps_with_weights(directory)):
        return file_of(directory, step)
    is_stock = (folder := f"checkpoint-{step}") in directory.store.names(directory.root)
    advice = f"Give the folder {folder}." if is_stock else f"Its last steps are {steps[-10:]}."
    raise Mismatch(
        f"The {which} weights of {directory.root} are those of step {step}, and it holds no "
        f"snapshot of that step. {advice}"
    )
