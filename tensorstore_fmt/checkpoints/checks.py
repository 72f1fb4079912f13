"""The folder `checks/` of a run's directory: the steps after snapshots, verdicts, and starts.

No resume depends on these files. So they are committed atomically but never synced, and whoever
reads them takes a missing or damaged one for one that was never written.
"""

import re
import threading
from contextlib import suppress
from typing import Any

from .. import frameworks, storage
from ..errors import Error
from ..file import open_file
from ..format.encoding import encode_tree
from ..pipeline.writer import write_file
from ..runtime.threads import Worker
from . import history
from .relisting import Relisting

CHECKS = "checks"
VERDICTS = "resumes.tsf"
VERDICT_WORDS = ("verified", "restored", "not exact", "not compared")
_VERDICTS_KEPT = 1000
_START_FILE = re.compile(r"start-([0-9]{1,9})\.tsf")
_STEPS_FILE = re.compile(r"\.?step-([0-9]+)-[\w-]+\.tsf(\.[0-9a-f]{16}\.tsf-partial)?")


def _steps_file(step: int, label: str, rank: int) -> str:
    return f"step-{step}-{label}-rank-{rank}.tsf"


def prove_a_snapshot(names: list[str]) -> bool:
    """Whether these files show that one was committed. Steps are recorded while it is in flight."""
    steps = {found[1] for name in names if (found := _STEPS_FILE.fullmatch(name))}
    return len(steps) > 1 or VERDICTS in names


def verdict_of(resume: dict[str, Any]) -> str:
    if type(verified := resume.get("verified")) is bool:
        return "verified" if verified else "not exact"
    return "restored" if resume.get("is_restored") is True else "not compared"


class CheckFiles:
    """Reads and writes the folder. A background write replaces any of its name that still waits."""

    def __init__(self, directory: storage.Location, *, background: bool = False) -> None:
        self._store, root = storage.locate(directory)
        self._root = self._store.absolute(root)
        self._folder = self._store.join(self._root, CHECKS)
        self._background, self._made = background, False
        self._lock = threading.Lock()
        self._waiting: dict[str, Any] = {}
        self._prune_below: int | None = None
        self._writing: Worker[None] | None = None
        self._idle, self._relisting = True, Relisting(self._store)
        self.error: Exception | None = None
        """Why a write has failed, if one has."""

    def read_steps(self, step: int, label: str, rank: int) -> Any:
        """Raises FileNotFoundError, another OSError or a `tsf.Error`."""
        return self._read(_steps_file(step, label, rank))

    def write_steps(self, step: int, label: str, rank: int, tree: Any, *, prunes: bool) -> None:
        """With `prunes`, also remove the files of earlier steps that have no snapshot."""
        self._write(_steps_file(step, label, rank), tree, step if prunes else None)

    def _read(self, name: str, *, lazily: bool = False) -> Any:
        self.wait()
        with open_file(self._store, self._store.join(self._folder, name)) as file:
            return file.lazy() if lazily else file.load(framework="numpy")

    def _write(self, name: str, tree: Any, prune_below: int | None = None) -> None:
        with self._lock:
            self._waiting[name] = tree
            self._prune_below = self._prune_below if prune_below is None else prune_below
            starts, self._idle = self._idle, False
        if starts:
            self._writing = Worker(self._write_all, "tsf-checks", detached=True)
            self._writing.start()
        if not self._background:
            self.wait()

    def wait(self) -> None:
        if self._writing is not None:
            self._writing.wait()

    def verdicts(self) -> list[dict[str, Any]]:
        """What each resume found, oldest first."""
        with suppress(OSError, Error):
            found = self._read(VERDICTS, lazily=True)
            return [one for one in found if isinstance(one, dict)] if type(found) is list else []
        return []

    def last_start(self) -> int:
        """The number of the run's latest start, from 1, or else 0."""
        with suppress(OSError, Error):
            found = map(_START_FILE.fullmatch, self._store.names(self._folder))
            return max((int(one[1]) for one in found if one), default=0)
        return 0

    def read_start(self, number: int, *, lazily: bool) -> Any:
        with suppress(OSError, Error):
            return self._read(f"start-{number}.tsf", lazily=lazily)

    def newest(self) -> str:
        """The name of the newest snapshot beside the folder, or else ""."""
        line = history.lineage(history.entries_in(self._store.names(self._root)))
        return line[-1].name if line else ""

    def write_start(self, number: int, record: dict[str, Any]) -> None:
        self._write(f"start-{number}.tsf", record)

    def add_verdict(self, verdict: dict[str, Any], *, replaces_last: bool) -> None:
        before = self.verdicts()
        kept = before[:-1] if replaces_last else before
        self._write(VERDICTS, [*kept, verdict][-_VERDICTS_KEPT:])

    def _write_all(self) -> None:
        while True:
            with self._lock:
                trees, self._waiting = self._waiting, {}
                prune_below, self._prune_below = self._prune_below, None
                self._idle = not trees
            if not trees:
                return
            try:
                for name, tree in trees.items():
                    self._commit(name, tree)
                if prune_below is not None:
                    if self._relisting.is_due():
                        self._prune(prune_below)
                    self._relisting.saved()
            except (OSError, Error) as error:
                self.error = error

    def _commit(self, name: str, tree: Any) -> None:
        if self._store.requests == 1 and not self._store.is_directory(self._root):
            return  # The script has deleted that checkpoint, which must not come back in part.
        if not self._made:
            self._store.make_directory(self._folder)
            self._made = True
        path = self._store.join(self._folder, name)
        write_file(encode_tree(tree, None, frameworks.adapt), self._store, path, durable=False)

    def _prune(self, below: int) -> None:
        beside, names = self._store.names(self._root), self._store.names(self._folder)
        self._relisting.listed(len(beside))
        kept = {entry.step for entry in history.entries_in(beside)}
        for name in names:
            # This takes in the partial files that a kill has left on a remote store.
            found = _STEPS_FILE.fullmatch(name)
            if found and int(found[1]) < below and int(found[1]) not in kept:
                self._store.remove(self._store.join(self._folder, name), as_owner=False)
