"""The folder `weights/` of a run: the model at many steps, mostly as differences from a base.

Its files are apart from the checkpoints, so no retention touches them and no run resumes from them.
spec/directory.md has their names.
"""

import re
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from ..errors import CorruptFile, warn
from ..format.encoding import EncodedTree
from ..pipeline.writer import write_file
from ..runtime.threads import map_on_threads
from ..storage import Store
from .coordinator import SingleProcess
from .saves import Saves

WEIGHTS = "weights"
_NAME = re.compile(r"([0-9]{8,})-step-([0-9]+)(?:-from-([0-9]+)|(-cut))?\.tsf")


@dataclass(frozen=True)
class Kept:
    """What a file's name says."""

    sequence: int
    step: int
    base: int | None = None
    """The sequence of the file that it holds differences from."""
    is_cut: bool = False
    """It holds nothing, and says that the run went back to this step."""

    @property
    def location(self) -> str:
        end = "-cut" if self.is_cut else "" if self.base is None else f"-from-{self.base}"
        return f"{WEIGHTS}/{self.sequence:08d}-step-{self.step}{end}.tsf"


def list_kept(store: Store, root: str) -> list[Kept]:
    """In the order of their sequences."""
    files = []
    for name in store.names(store.join(root, WEIGHTS)):
        if found := _NAME.fullmatch(name):
            base = int(found[3]) if found[3] else None
            one = Kept(int(found[1]), int(found[2]), base, bool(found[4]))
            files += [one] if one.location == f"{WEIGHTS}/{name}" else []
    return sorted(files, key=lambda one: one.sequence)


def by_step(files: Iterable[Kept], *, abandoned: bool = False) -> dict[int, Kept]:
    """Each step's newest file, in rising order. Those that the run went back over are abandoned."""
    found: dict[int, Kept] = {}
    for one in files:
        if not one.is_cut:
            found[one.step] = one
        elif not abandoned:
            found = {step: other for step, other in found.items() if step <= one.step}
    return dict(sorted(found.items()))


def sizes_of(store: Store, root: str, files: list[Kept]) -> list[int]:
    """A file that a live run has just replaced counts as empty."""

    def size(one: Kept) -> int:
        try:
            with closing(store.open_reader(store.join(root, one.location))) as reader:
                return reader.size
        except FileNotFoundError:
            return 0

    return map_on_threads(size, files, store.requests)


class KeptWeights:
    """Writes the folder, for the directory's owner. Its saves go on beside the checkpoints'."""

    def __init__(self, store: Store, root: str) -> None:
        self._store, self._root, self._folder = store, root, store.join(root, WEIGHTS)
        self._sizes: dict[Kept, int] = {}
        self._is_clean = False
        self.saves = Saves(SingleProcess())

    def save(self, step: int, tree: Any, metadata: Any, background: bool) -> None:
        plan = SingleProcess().plan(step, None, tree, metadata)

        def write(sources: Any, replicas: object) -> None:
            self._write(step, plan.assemble([sources]))

        self.saves.save(plan, write, background=background)

    def cut(self, step: int) -> None:
        """Abandon the steps after this one. Each stays readable until the run replaces it."""
        self.saves.wait()
        files = list_kept(self._store, self._root)
        if max(by_step(files), default=step) > step:
            nothing = SingleProcess().plan(step, None, None, None).assemble([()])
            self._commit(nothing, Kept(files[-1].sequence + 1, step, is_cut=True), None)

    def _write(self, step: int, encoded: EncodedTree) -> None:
        if not self._is_clean:
            self._store.make_directory(self._folder)
            self._store.clean(self._folder)
            self._is_clean = True
        files = list_kept(self._store, self._root)
        sequence, base = files[-1].sequence + 1 if files else 1, self._base_that_pays(files)
        try:
            self._commit(
                encoded, new := Kept(sequence, step, base.sequence if base else None), base
            )
        except (CorruptFile, FileNotFoundError) as error:
            if base is None:
                raise
            warn(f"{error}. The steps that need it are lost, and step {step} starts a new base.")
            self._commit(encoded, new := Kept(sequence, step), None)
        self._remove_replaced([*files, new])

    def _base_that_pays(self, files: list[Kept]) -> Kept | None:
        """Differences grow with time. The mean cost of a step is lowest if a new base starts when
        the latest of them has passed that mean."""
        base = next((one for one in files[::-1] if one.base is None and not one.is_cut), None)
        if base is None:
            return None
        group = [base, *(one for one in files if one.base == base.sequence)]
        unknown = [one for one in group if one not in self._sizes]
        self._sizes |= zip(unknown, sizes_of(self._store, self._root, unknown), strict=True)
        sizes = [self._sizes[one] for one in group]
        return base if sizes[-1] * len(sizes) <= sum(sizes) else None

    def _commit(self, encoded: EncodedTree, name: Kept, base: Kept | None) -> None:
        store, path = self._store, self._store.join(self._root, name.location)
        other = (store, store.join(self._root, base.location)) if base else None
        write_file(encoded, store, path, compress=True, exclusive=True, base=other)

    def _remove_replaced(self, files: list[Kept]) -> None:
        """A resumed run repeats steps. An older file of a step stays only as a base."""
        newest = set(by_step(files, abandoned=True).values())
        needed = {one.base for one in newest}
        old = [one for one in files if not (one.is_cut or one in newest or one.sequence in needed)]
        try:
            for one in reversed(old):  # A base goes after all that need it.
                self._store.sync(self._folder)
                self._store.remove(self._store.join(self._root, one.location))
        except OSError as error:
            warn(f"Weights that were kept twice in {self._folder} were not removed: {error}")
