"""Freeing a run's space down to what its user names.

What stays is whole on disk before anything is removed, and a snapshot goes before its files. So a
kill at any moment loses nothing that was to be kept, and pruning again finishes the work.
"""

import os
import re
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import frameworks
from ..errors import Locked, Mismatch
from ..file import File, folder_files
from ..format.encoding import encode_tree
from ..format.folders import Folder
from ..format.loop_record import Progress, Stage, pruned_from, require_loop, trainer_of
from ..format.tree import total_bytes
from ..format.weights import select_weights, step_with
from . import history, kept
from .directory import Directory
from .folders import Folders
from .history import Entry, Listing
from .resolve import best_in
from .retention import Removable, Retention, what_may_go
from .runs import EARLIER, Runs
from .start_log import with_ending
from .status import size_of, status_of

CHOICES = ("last", "best", "final", "weights")
_QUIET_SECONDS = 3600
"""A remote run without a record of its starts may be live for this long after a snapshot."""
_ONLY_TO_RESUME = re.compile(r"(optimizer|scheduler|scaler|rng_state)(_[0-9]+)?(\.pth?|\.bin|/.+)")


@dataclass(frozen=True)
class Plan:
    """What pruning does to one run."""

    staying: frozenset[Entry]
    slimmed: Entry | None
    """The snapshot with the final weights, if they go into a new one without the optimizer."""
    going: Removable
    folders: list[str]
    files: list[str]
    """Kept weights, and what a trainer's folder has only for resuming."""
    freed: int
    """About how many bytes."""

    @property
    def has_work(self) -> bool:
        return any((self.slimmed, self.folders, self.files, *self.going))


def prune(directory: Directory, keep: Collection[str], *, does_it: bool) -> Plan:
    """Raises `Locked` for a live run, and `Mismatch` for checkpoints that are no run's."""
    with ExitStack() as stack:
        above, name = os.path.split(os.path.dirname(directory.root))
        # A start may bring an earlier run back to the top of its directory.
        for one in [Directory(directory.store.public(above))] * (name == EARLIER) + [directory]:
            _refuse_if_live(one)
            if does_it:
                stack.callback(one.take())
                Runs(one)  # It finishes a move that a kill has cut off.
        if not does_it:
            return _plan(directory, keep)
        if directory.is_local:
            Folders(directory).settle()
        _carry_out(directory, plan := _plan(directory, keep), "best" in keep)
        if directory.is_local:
            Folders(directory).free()
        return plan


def _refuse_if_live(directory: Directory) -> None:
    status = status_of(directory, with_size=False)
    if status.state == "running":
        raise Locked(f"{status.run} is running, in {status.cause}. Prune it once it has ended.")
    is_recent = status.snapshot_age is not None and status.snapshot_age < _QUIET_SECONDS
    if status.state == "unfinished" and is_recent and directory.store.writes_can_be_late:
        raise Locked(f"{status.run} may be running, since it has saved within the last hour.")


def _plan(directory: Directory, keep: Collection[str]) -> Plan:
    listing = directory.listing()
    if not (line := history.lineage(listing.entries)):
        return Plan(frozenset(), None, Removable([], [], []), [], [], 0)
    last = line[-1]
    with directory.open(last.name) as file:
        tree = _tree_of(directory, file)
    progress, step = require_loop(tree, file.path).progress, step_with(tree, "final", file.path)
    final = next((entry for entry in reversed(line) if entry.step == step), last)
    has_final = progress.stage is Stage.FINISHED and step in (None, final.step)
    slims = has_final and last.is_finite and "last" not in keep and not pruned_from(tree)
    staying = set() if slims else {last, *[final] * ("final" in keep)}
    if not last.is_finite and (finite := history.last_finite(line)):
        staying.add(finite)
    weights = kept.list_kept(directory.store, directory.root)
    names = set[str]()
    # A trainer that goes on needs its best checkpoint, to end with it or to rotate around it.
    if "best" in keep or (trainer_of(tree) and not has_final):
        names = _best_files(directory, tree, progress)
        if slims and progress.final is not None and progress.final.which == "best":
            names -= {entry.name for entry in line if entry.step == progress.final.step}
    staying.update(entry for entry in line if entry.name in names)
    wanted = [one for one in weights if "weights" in keep or one.location in names]
    going = what_may_go(listing, _only(staying), directory)
    folders = directory.folders()
    needed = {folders[e].location for e in folders if e not in going.checkpoints}
    bases = Listing.of(directory.store.names(directory.path(kept.WEIGHTS))).bases
    unwanted = kept.all_but(weights, wanted, bases)
    # A cut says which of the others are abandoned, so it goes last and only with all of them.
    files = [one.location for one in reversed(unwanted) if not one.is_cut]
    files += [one.location for one in unwanted if one.is_cut and unwanted == weights]
    added, folder = 0, folders.get(last) if pruned_from(tree) else None
    if slims:
        with directory.open(last.name) as file, directory.open(final.name) as holder:
            shares = final in going.checkpoints
            slim, folder = _slim(directory, file, holder, "best" in keep, shares=shares)
        added = total_bytes(slim)
    if folder is not None:
        needed.add(folder.location)
        place = Path(directory.path(folder.location))
        inside = (one.relative_to(place).as_posix() for one in place.rglob("*"))
        files += (f"{folder.location}/{name}" for name in filter(_ONLY_TO_RESUME.fullmatch, inside))
    places = sorted({one.location for one in folders.values()} - needed - {""})
    paths = [*(entry.name for entry in going.checkpoints), *going.data, *places, *files]
    freed = sum(size_of(directory.store, directory.path(path)) for path in paths) - added
    return Plan(frozenset(staying), final if slims else None, going, places, files, max(freed, 0))


def _tree_of(directory: Directory, newest: File) -> Any:
    return with_ending(newest.lazy(), directory.location(), os.path.basename(newest.path))


def _best_files(directory: Directory, tree: Any, progress: Progress) -> set[str]:
    """That of the best model, and any other that a trainer's own files call the best."""
    found = set()
    with suppress(Mismatch, FileNotFoundError):  # It has no best model.
        if not (best := best_in(directory)).is_copy:
            found.add(best.name)
    others = {one.step for one in progress.phase.leaders} if trainer_of(tree) else ()
    return found | {entry.name for entry in directory.lineage() if entry.step in others}


def _only(staying: Collection[Entry]) -> Retention:
    return Retention(0, None, spared=frozenset(staying), only_spared=True)


def _slim(
    directory: Directory, last: File, holder: File, best: bool, *, shares: bool
) -> tuple[Any, Folder | None]:
    """A snapshot with the final weights as its model, and the trainer's files that it keeps."""
    tree, record = _tree_of(directory, last), "trainer" if "trainer" in last.lazy() else "resume"
    is_last = holder.path == last.path and not tree.get("final")
    which = "last" if holder.path != last.path or tree.get("final") is None else "final"
    slim = {key: tree[key] for key in ("loop", "curve", "config", "origins") if key in tree}
    slim |= {
        "model": select_weights(holder.lazy(), which, holder.path).weights,
        "final": {},
        record: {key: tree[record][key] for key in ("name", "settings") if key in tree[record]},
        "pruned": ["optimizer"] if is_last else ["optimizer", "last"],
    }
    final = require_loop(tree, last.path).progress.final
    if final is not None and final.which in ("best", "ema"):
        slim["best"] = {}
    elif best and tree.get("best") is not None:
        slim["best"] = select_weights(tree, "best", last.path).weights
    if (found := folder_files(holder)) is None or not shares or not found.record.location:
        return slim, None
    folder = found.record
    files = {name: one for name, one in folder.files.items() if not _ONLY_TO_RESUME.fullmatch(name)}
    links = [link for link in folder.links if link.path[0] == "model" and len(link.path) == 2]
    slim["model"] |= {link.path[1]: None for link in links}
    return slim, folder._replace(files=files, links=links)


def _carry_out(directory: Directory, plan: Plan, best: bool) -> None:
    staying, store = set(plan.staying), directory.store
    directory.clean()
    for entry in staying:  # An older snapshot may be all that can stand in for a damaged one.
        with directory.open(entry.name) as file:
            file.verify()
    if plan.slimmed is not None:
        last = directory.lineage()[-1]
        with directory.open(last.name) as file, directory.open(plan.slimmed.name) as holder:
            holder.verify()
            shares = plan.slimmed in plan.going.checkpoints
            tree, folder = _slim(directory, file, holder, best, shares=shares)
            staying.add(entry := directory.next_entry(last.step, None, None))
            encoded = encode_tree(tree, file.metadata, frameworks.adapt)
            clock = directory.next_clock()
            directory.commit(encoded, entry.name, compress=False, clock=clock, folder=folder)
    for location in plan.folders:
        with suppress(FileNotFoundError):
            Folders(directory).remove(location)
    directory.prune(_only(staying))
    directory.sync()
    for location in plan.files:
        store.remove(directory.path(location))
