"""Several runs in one directory. The newest lies at its top, and the others in `earlier-runs/`.

A run's files keep their places relative to each other, so each subfolder is a whole run. Before a
move, `.runs` records it, and the directory's next owner finishes one that a kill has cut off.
"""

import os
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any

from .. import frameworks
from ..errors import Error
from ..file import File, open_file
from ..format.encoding import encode_tree
from ..format.folders import REPLACED
from ..pipeline.bases import IN_USE, before_replacing
from ..storage import Store
from ..storage.local import LocalStore
from . import history, origins
from .checks import CHECKS, prove_a_snapshot
from .directory import Directory
from .kept import WEIGHTS
from .resolve import STOCK_FOLDER

EARLIER, LEDGER, _UNENDED = "earlier-runs", ".runs", ".unended-"
_OF_A_RUN = (history.DATA, WEIGHTS, CHECKS, REPLACED, "lightning-files")


class Runs:
    """The runs of a directory, by numbers from 1 in the order of their first starts.

    Only the directory's owner has one.
    """

    def __init__(self, directory: Directory) -> None:
        self._directory, self._store, self.root = directory, directory.store, directory.root
        self._ledger: dict[str, Any] = {}
        with suppress(FileNotFoundError), directory.open(LEDGER) as file:
            self._ledger = file.load()
        self._finish_moves()

    @property
    def newest(self) -> int:
        return int(self._ledger.get("newest") or max(self._parked(), default=0) + 1)

    def numbers(self) -> list[int]:
        return sorted({*self._parked(), self.newest})

    def place_of(self, number: int) -> str:
        return str(self._store.public(self._folder(number)))

    @staticmethod
    def subfolder(number: int) -> str:
        """Where a run lies while another is the newest."""
        return f"{EARLIER}/{number}"

    def has_snapshots(self) -> bool:
        return bool(self._directory.entries())

    def snapshots(self, number: int) -> Generator[File, None, None]:
        """Those of a run that can be opened, newest first. Each is open until the next is taken."""
        folder = self._folder(number)
        for entry in reversed(history.lineage(history.entries_in(self._store.names(folder)))):
            try:
                file = open_file(self._store, self._store.join(folder, entry.name))
            except (Error, FileNotFoundError):
                continue
            with file:
                yield file

    # What a run began from

    has_applied = staticmethod(origins.has_applied)

    @staticmethod
    def require(start: str) -> None:
        """No run gives way to one that cannot begin."""
        if origins.content_of(start) is None and not os.path.exists(os.path.expanduser(start)):
            raise FileNotFoundError(f"Checkpoint file not found: {start}")  # Lightning's words.

    # How a run and its script ended

    def claim(self) -> Callable[[], None]:
        """A script starts the newest run. Gives what it calls once it has ended with status 0."""
        if self.has_finished(self.newest):
            self._write(finished=[n for n in self._ledger["finished"] if n != self.newest])
        self._store.touch(path := self._directory.path(f"{_UNENDED}{self.newest}"))
        return partial(self._store.remove, path, as_owner=False)

    def is_unended(self, number: int) -> bool:
        return f"{_UNENDED}{number}" in self._store.names(self.root)

    def forget_script(self) -> None:
        self._store.remove(self._directory.path(f"{_UNENDED}{self.newest}"))

    def note_finished(self) -> None:
        """The newest run has finished, and its last snapshot is about to be deleted."""
        self._write(finished=sorted({*self._ledger.get("finished", ()), self.newest}))

    def has_finished(self, number: int) -> bool:
        return number in self._ledger.get("finished", ())

    # Moving

    def make_newest(self, number: int | None, folders: str | None) -> bool:
        """Put a run at the top, or make room there for a new one. Gives whether anything moved.

        `folders` is a local directory whose `checkpoint-N` belong to the runs too.
        """
        if number == (before := self.newest):
            return False
        folders = folders and os.path.realpath(folders)
        beside = folders if folders != self.root else None
        leaving = self._names(self._store, self.root, with_folders=folders == self.root)
        has_run = any(map(history.parse, leaving)) or any(map(STOCK_FOLDER.fullmatch, leaving))
        moves: list[Any] = [[None, "", self.subfolder(before), leaving]] * has_run
        if beside and (names := _folders_in(beside)):
            moves.append([beside, "", self.subfolder(before), names])
        if number is not None:
            coming = self._names(self._store, self._home(number), with_folders=True)
            # What a start has left that took no snapshot belongs with no other run.
            moves += [[None, "", self.subfolder(before), leaving]] * (not has_run)
            moves.append([None, self.subfolder(number), "", coming[::-1]])
            if beside and (names := _folders_in(os.path.join(beside, EARLIER, str(number)))):
                moves.append([beside, self.subfolder(number), "", names])
        if not moves:
            return False
        self._write(newest=number or max(self.numbers()) + 1, moves=moves)
        self._finish_moves()
        return True

    def _finish_moves(self) -> None:
        while moves := self._ledger.get("moves"):
            beside, source, target, names = moves[0]
            store, root = (LocalStore(), beside) if beside else (self._store, self.root)
            source, target = (store.join(root, one) if one else root for one in (source, target))
            present = set(store.names(source))
            if names := [name for name in names if name in present]:
                store.make_directory(target)
                for name in names:
                    _move(store, store.join(source, name), store.join(target, name))
                store.sync(target)
                store.sync(source)
            if isinstance(store, LocalStore) and source != root:
                with suppress(OSError):
                    os.rmdir(source)
            self._write(moves=moves[1:])

    @staticmethod
    def _names(store: Store, folder: str, *, with_folders: bool) -> list[str]:
        """A run's entries. Its snapshots come first, since they must not lie without the rest."""
        names = store.names(folder)
        own = [name for name in names if name in _OF_A_RUN and _is_ours(store, folder, name)]
        stock = [name for name in names if with_folders and STOCK_FOLDER.fullmatch(name)]
        return [*(entry.name for entry in history.entries_in(names)), *own, *stock]

    def _parked(self) -> list[int]:
        return [
            int(name)
            for name in self._store.names(self._directory.path(EARLIER))
            if name.isdecimal()
        ]

    def _folder(self, number: int) -> str:
        return self.root if number == self.newest else self._home(number)

    def _home(self, number: int) -> str:
        return self._directory.path(self.subfolder(number))

    def _write(self, **changes: Any) -> None:
        ledger = self._ledger | {"newest": self.newest} | changes
        self._directory.write(encode_tree(ledger, None, frameworks.adapt), LEDGER)
        self._ledger = ledger


def signs_of_a_run(directory: Directory) -> list[str]:
    """The names in a directory without snapshots that some run has written."""
    store, root = directory.store, directory.root
    found = [f"{history.DATA}/"] * bool(directory.listing().data)
    with suppress(NotADirectoryError):
        found += [f"{CHECKS}/"] * prove_a_snapshot(store.names(store.join(root, CHECKS)))
    suffixes = (".ckpt", ".pt", ".pth", ".safetensors", ".tsf", history.DAMAGED)
    others = (n for n in store.names(root) if n.endswith(suffixes) or STOCK_FOLDER.fullmatch(n))
    return found + sorted(others)


def _is_ours(store: Store, folder: str, name: str) -> bool:
    """The script may have a `data` or a `weights` folder of its own there."""
    if name not in (history.DATA, WEIGHTS):
        return True
    return any("-step-" in one and ".tsf" in one for one in store.names(store.join(folder, name)))


def _folders_in(directory: str) -> list[str]:
    return [name for name in LocalStore().names(directory) if STOCK_FOLDER.fullmatch(name)]


def _move(store: Store, source: str, target: str) -> None:
    is_shared = os.path.basename(source) in (history.DATA, WEIGHTS)
    if store.is_directory(source) and (is_shared or not isinstance(store, LocalStore)):
        store.make_directory(target)
        for name in store.names(source):
            if "-step-" in name or not is_shared:
                _move(store, store.join(source, name), store.join(target, name))
        store.sync(target)
    else:
        if history.parse(os.path.basename(source)) and store.is_directory(source + IN_USE):
            before_replacing(store, source, None)  # Files of differences look for it here.
        store.rename(source, target)
