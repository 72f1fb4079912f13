"""The folder `weights/` of a run: the model at many steps, mostly as differences from a base.

Its files are apart from the checkpoints, so no retention touches them and no run resumes from them.
spec/directory.md has their names.
"""

import re
from collections.abc import Container, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import takewhile
from math import inf
from typing import Any, NamedTuple

from ..errors import CorruptFile, warn
from ..format.encoding import EncodedTree
from ..format.tensors import Reference
from ..pipeline.stored import FileSet
from ..runtime.threads import map_on_threads
from ..storage import Store
from ..storage.protocols import file_size
from .coordinator import SavePlan, SingleProcess
from .directory import Directory
from .history import Entry, Listing, lineage
from .incremental import content_hashes
from .relisting import Relisting
from .saves import Saves

WEIGHTS = "weights"
_CUT = r"(-cut)(?:-at-([0-9]+))?(?:-after-([0-9]+))?"
_NAME = re.compile(rf"([0-9]{{8,}})-step-([0-9]+)(?:-from-([0-9]+)|{_CUT})?\.tsf")


@dataclass(frozen=True)
class Kept:
    """What a file's name says."""

    sequence: int
    step: int
    base: int | None = None
    """The sequence of the file that it holds differences from."""
    is_cut: bool = False
    """It holds nothing, and says that the run went back to this step."""
    at: int | None = None
    """Of a cut: the sequence of the newest checkpoint when it was made."""
    after: int | None = None
    """Of a cut: the sequence that it continues, where that is not the one just before."""

    @property
    def name(self) -> str:
        numbers = {"from": self.base, "at": self.at, "after": self.after}
        end = "".join(f"-{word}-{n}" for word, n in numbers.items() if n is not None)
        return f"{self.sequence:08d}-step-{self.step}{'-cut' * self.is_cut}{end}.tsf"

    @property
    def location(self) -> str:
        return f"{WEIGHTS}/{self.name}"


def list_kept(store: Store, root: str) -> list[Kept]:
    return _kept_in(store.names(store.join(root, WEIGHTS)))


def _kept_in(names: Iterable[str]) -> list[Kept]:
    """In the order of their sequences."""
    files = []
    for found in filter(None, map(_NAME.fullmatch, names)):
        base, at, after = (int(n) if n else None for n in found.group(3, 5, 6))
        one = Kept(int(found[1]), int(found[2]), base, bool(found[4]), at, after)
        files += [one] if one.name == found[0] else []
    return sorted(files, key=lambda one: one.sequence)


def by_step(files: Sequence[Kept], *, abandoned: bool = False) -> dict[int, Kept]:
    """Each step's file in the history, in rising order. `abandoned` adds other steps' newest."""
    found: dict[int, Kept] = {}
    last_sequence, last_step = inf, inf
    for one in reversed(files):
        if one.sequence <= last_sequence and one.is_cut:
            last_step = min(last_step, one.step)
            last_sequence = last_sequence if one.after is None else one.after
        elif one.sequence <= last_sequence and one.step <= last_step:
            found.setdefault(one.step, one)
    others = {one.step: one for one in files if not one.is_cut} if abandoned else {}
    return dict(sorted((others | found).items()))


def _way_back(files: list[Kept], snapshot: Entry | None) -> int | None:
    """The sequence at which the weights were those that led to a snapshot, unless they are now."""
    if snapshot is None:
        return 0 if by_step(files) else None
    # Between two cuts, weights and snapshots are of one attempt.
    end = next((n for n, one in enumerate(files) if (one.at or 0) >= snapshot.sequence), None)
    then, now = (
        [one for one in by_step(some).values() if one.step <= snapshot.step]
        for some in (files[:end], files)
    )
    return None if end is None or then == now else files[end].sequence - 1


def _replaced(files: list[Kept], bases: Container[str]) -> list[Kept]:
    """What may go: a step's file once a resumed run has repeated the step, unless it is a base.

    A cut between the two keeps both, so that going back can be undone.
    """
    newest, cuts = {}, 0
    for one in files:
        cuts += one.is_cut
        newest[cuts, one.step, one.is_cut] = one
    return all_but(files, newest.values(), bases)


def all_but(files: list[Kept], staying: Iterable[Kept], bases: Container[str]) -> list[Kept]:
    """Those that neither stay, nor are the base of one that stays or of a file elsewhere."""
    kept = {*staying, *(one for one in files if one.name in bases)}
    needed = {one.base for one in kept}
    return [one for one in files if one not in kept and one.sequence not in needed]


def sizes_of(store: Store, root: str, files: list[Kept]) -> list[int]:
    """A file that a live run has just replaced counts as empty."""

    def size(one: Kept) -> int:
        try:
            return file_size(store, store.join(root, one.location))
        except FileNotFoundError:
            return 0

    return map_on_threads(size, files, store.requests)


class Weights(NamedTuple):
    """A step's weights that are about to be kept."""

    step: int
    plan: SavePlan


def _hashes(plan: SavePlan) -> dict[int, bytes]:
    tensors = (one for one in plan.sources if not isinstance(one, Reference))
    return content_hashes(dict(enumerate(tensors)))


@dataclass
class _Group:
    """A base, and the sizes of its file and of the differences from it."""

    base: Kept
    count: int
    total: int
    latest: int

    @property
    def pays(self) -> bool:
        """Differences grow with time. The mean cost of a step is lowest if a new base starts when
        the latest of them has passed that mean."""
        return self.latest * self.count <= self.total


class KeptWeights:
    """Writes the folder, for the directory's owner. Its saves go on beside the checkpoints'."""

    def __init__(self, directory: Directory) -> None:
        self._directory, self._store = directory, directory.store
        self._folder = directory.path(WEIGHTS)
        self._relisting = Relisting(self._store, self._folder)
        self._sizes: dict[Kept, int] = {}
        self._group: _Group | None = None
        self._last_sequence, self._last_step = 0, -1
        self._first_cut: int | None = None
        """The folder is empty, and the snapshots up to this sequence are of several attempts."""
        self._repeated: int | None = None
        """The step that is about to be kept, if its file is there already."""
        self._failed: tuple[int, Exception] | None = None
        self.saves = Saves(SingleProcess())

    def number_above(self, sequence: int) -> None:
        """Give no file a sequence up to this one."""
        self._last_sequence = max(self._last_sequence, sequence)

    def save(self, weights: Weights, background: bool) -> None:
        step, plan = weights
        if step == self._repeated:
            self._repeated = None
            return

        def write(sources: Any, replicas: object) -> None:
            try:
                self._write(step, plan.assemble([sources]))
            except Exception as error:
                self._failed = self._failed or (step, error)
                raise
            if self._failed is not None and step <= self._failed[0]:
                self._failed = None

        self.saves.save(plan, write, background=background)

    def require_up_to(self, step: int) -> None:
        """Wait for the weights that a snapshot follows, since a resume would not repeat them."""
        self.saves.join()
        if (failed := self._failed) is not None and failed[0] <= step:
            self.saves.wait()  # So that the error is raised only once.
            raise failed[1]

    def go_on_from(self, head: int | None, first: Weights | None) -> None:
        """Make the weights those that led to the snapshot which the run continues."""
        self.saves.wait()
        self._failed = self._first_cut = None
        self._directory.check()
        self._store.clean(self._folder)
        files, entries = self._list(), self._directory.entries()
        self._directory.number_above(max((one.at or 0 for one in files), default=0))
        line, newest = lineage(entries, head), entries[-1].sequence if entries else 0
        step, goes_back = line[-1].step if line else 0, head not in (None, newest)
        if not files:
            self._first_cut = newest if line != entries else None
        elif not line and first is not None and self._repeats(first, by_step(files)):
            self._repeated = first.step  # The same run was stopped before its first snapshot.
        elif (after := _way_back(files, line[-1] if line else None)) is not None:
            self._cut(step, newest, after)
        elif goes_back and (files[-1].at, files[-1].step) != (newest, step):
            self._cut(step, newest)

    def cut(self, step: int) -> None:
        """Abandon the steps after this one. Their files stay."""
        self.saves.wait()
        if max(by_step(self._list()), default=step) > step:
            self._cut(step, self._directory.newest_sequence())

    def _repeats(self, weights: Weights, history: dict[int, Kept]) -> bool:
        """Whether these are, bit for bit, the weights that the history begins with."""
        if min(history, default=None) == weights.step:
            path = self._directory.path(history[weights.step].location)
            with suppress(CorruptFile), closing(FileSet.open(self._store, path)) as file:
                stored = SingleProcess().plan(weights.step, None, file.tree, None)
                return _hashes(stored) == _hashes(weights.plan)
        return False

    def _list(self) -> list[Kept]:
        files = list_kept(self._store, self._directory.root)
        self.number_above(files[-1].sequence if files else 0)
        self._relisting.listed(0)
        return files

    def _cut(self, step: int, at: int, after: int | None = None) -> None:
        nothing = SingleProcess().plan(step, None, None, None).assemble([()])
        self._directory.number_above(at)
        self._commit(nothing, Kept(self._last_sequence + 1, step, None, True, at, after), None)

    def _write(self, step: int, encoded: EncodedTree) -> None:
        has_replaced = self._relisting.is_due() and bool(_replaced(self._look(step), ()))
        base = self._group.base if self._group and self._group.pays else None
        try:
            new = Kept(self._last_sequence + 1, step, base.sequence if base else None)
            self._commit(encoded, new, base)
        except (CorruptFile, FileNotFoundError) as error:
            if base is None:
                raise
            warn(f"{error}. The steps that need it are lost, and step {step} starts a new base.")
            self._commit(encoded, new := Kept(new.sequence, step), None)
        self._add_to_group([new])
        if has_replaced or step <= self._last_step:
            self._remove_replaced()
        self._last_step = max(self._last_step, step)
        self._relisting.saved()

    def _look(self, step: int) -> list[Kept]:
        """List the folder, and find the base and the sequence to go on with."""
        self._directory.check()
        if not (files := self._list()):
            self._store.make_directory(self._folder)
            if self._first_cut is not None:
                self._cut(step, self._first_cut)
        self._relisting.listed(len(files))
        attempt = takewhile(lambda one: not one.is_cut, reversed(files))
        self._last_step, self._group = max((one.step for one in attempt), default=-1), None
        # A cut that continues an earlier file may have left another model behind.
        starts = [one for one in files if one.after is not None or not (one.base or one.is_cut)]
        if starts and not (base := starts[-1]).is_cut:
            self._add_to_group([base, *(one for one in files if one.base == base.sequence)])
        return files

    def _add_to_group(self, files: list[Kept]) -> None:
        unknown = [one for one in files if one not in self._sizes]
        sizes = sizes_of(self._store, self._directory.root, unknown)
        self._sizes |= zip(unknown, sizes, strict=True)
        for one in files:
            group = self._group = self._group if one.base and self._group else _Group(one, 0, 0, 0)
            group.latest = self._sizes[one]
            group.count, group.total = group.count + 1, group.total + group.latest

    def _commit(self, encoded: EncodedTree, name: Kept, base: Kept | None) -> None:
        base_at = (self._store, self._directory.path(base.location)) if base else None
        self._directory.write(encoded, name.location, compress=True, exclusive=True, base=base_at)
        self._last_sequence = name.sequence

    def _remove_replaced(self) -> None:
        try:
            names = self._store.names(self._folder)
            # A base goes after all that need it.
            for one in reversed(_replaced(_kept_in(names), Listing.of(names).bases)):
                self._directory.check()
                self._store.sync(self._folder)
                self._store.remove(self._directory.path(one.location))
        except OSError as error:
            warn(f"Weights that were kept twice in {self._folder} were not removed: {error}")
