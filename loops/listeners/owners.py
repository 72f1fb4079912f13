"""Which run each of the logs at one path belongs to. A hidden file beside them records that."""

import json
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import tensorstore_fmt as tsf
from loops import events
from tensorstore_fmt.internal import create


@dataclass(frozen=True)
class Owner:
    """The run that writes the log with this number."""

    number: int
    run: str | None = None
    """A random name, which its snapshots hold too. It is None for a log of unknown origin."""
    directory: str | None = None
    """That of its snapshots, relative to the record, so that the two can move together."""
    has_saved: bool = False
    """Until it has, a fresh start in its directory is the same run trying again."""


class Owners:
    """The record of the logs' owners, with the run that started last at the end."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self.all = [Owner(**entry) for entry in json.loads(path.read_bytes())]
        except (FileNotFoundError, ValueError, TypeError):
            self.all = []  # The logs are then of unknown origin, and are kept.
        self._stored = list(self.all)

    def new(self, is_taken: Callable[[int], bool]) -> Owner:
        """A number for a new log, as yet without a run."""
        first = max((owner.number for owner in self.all), default=0) + 1
        return Owner(next(number for number in count(first) if not is_taken(number)))

    def put_last(self, owner: Owner) -> None:
        self.all = [*(other for other in self.all if other.number != owner.number), owner]

    def mark_saved(self, number: int) -> None:
        self.all = [replace(o, has_saved=True) if o.number == number else o for o in self.all]

    def save(self) -> None:
        if self.all != self._stored:
            with create(self._path) as file:
                file.write(json.dumps(list(map(vars, self.all))).encode())
            self._stored = list(self.all)

    def find(self, start: events.RunStarted, run: str | None) -> Owner | None:
        """The log that this start goes on with. `run` is the name in its snapshot, if any."""
        here = self._relative(start.directory)
        if here is None:
            return None
        in_directory = [owner for owner in reversed(self.all) if owner.directory == here]
        found = [owner for owner in in_directory if run and owner.run == run]
        if not resumes_in_place(start):
            found += [owner for owner in in_directory if not owner.has_saved]
        elif run is None:
            found += in_directory
        else:
            found += [o for o in self.all if o.run == run and self._has_moved(o.directory)]
        return next(iter(found), None)

    def source(self, start: events.RunStarted, run: str | None) -> Owner | None:
        """The log of the run with this name. Among copies, that of the snapshot's directory."""
        there = self._relative(os.path.dirname(start.resumed_from or ""))
        named = [owner for owner in self.all if owner.run == run]
        return min(named, key=lambda owner: owner.directory != there, default=None)

    def for_start(self, owner: Owner, start: events.RunStarted, run: str | None) -> Owner:
        """What to record of a log that this start takes. A copy of a run keeps the run's name."""
        in_place = resumes_in_place(start)
        name = owner.run or (in_place and run) or secrets.token_hex(8)
        directory = self._relative(start.directory)
        return Owner(owner.number, name, directory, owner.has_saved or in_place)

    def _relative(self, directory: str | None) -> str | None:
        if directory is None or "://" in directory:
            return directory
        return os.path.relpath(real_path(directory), self._path.parent)

    def _has_moved(self, directory: str | None) -> bool:
        is_local = directory is not None and "://" not in directory
        return is_local and not (self._path.parent / str(directory)).exists()


def real_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def has_saved(directory: str | None) -> bool:
    """Whether a snapshot that was begun is committed. A bucket is not asked at every step."""
    if directory is None or "://" in directory:
        return directory is not None
    with tsf.Checkpoints(directory, readonly=True) as checkpoints:
        return bool(checkpoints.steps())


def resumes_in_place(start: events.RunStarted) -> bool:
    """Whether the run goes on from its own snapshot, and is neither new nor a new branch."""
    if start.resumed_from is None or start.directory is None:
        return False
    return real_path(start.resumed_from).parent == real_path(start.directory)
