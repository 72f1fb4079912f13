"""What the listeners that write files share: each run has its own log, which cannot end the run."""

import io
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from loops import events
from loops.errors import notify, say
from loops.listeners.owners import Owner, Owners, has_saved, real_path, resumes_in_place
from tensorstore_fmt.internal import create

_RETRIES = (events.EpochEnded, events.SnapshotStarted, events.RunEnded)


class NotALog(ValueError):
    """A file that a listener cannot go on with."""


_BAD_INPUT = (NotALog, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)


class Log(ABC):
    """A listener that finds its run's log, and holds back what it cannot write until it can."""

    observer = True
    _path: Path
    _start: events.RunStarted

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in os.fspath(path):
            raise ValueError(f"{type(self).__name__} writes to a local path, not to a URL.")
        self._given = Path(path)
        self._run: str | None = None
        """The run's name in `Owners`. It is empty for a new run that has no log yet."""
        self._owner: Owner | None = None
        self._is_running = self._may_have_saved = self._is_failing = False

    def __call__(self, event: events.Event) -> None:
        # If an earlier listener raises at the start, this one hears only of the end.
        self._is_running |= isinstance(event, events.RunStarted)
        if not self._is_running:
            return
        if isinstance(event, events.RunStarted):
            self._start, self._path = event, real_path(self._given)
            self._run = self._run if event.resumed_from else ""
            self._owner, self._may_have_saved, self._is_failing = None, False, False
        # The snapshot that a signal commits in the middle of other work has no event.
        is_stopped = isinstance(event, events.RunEnded) and event.reason == "interrupted"
        self._may_have_saved |= is_stopped or isinstance(event, events.SnapshotEnded)
        self._hear(event)
        if not self._is_failing or isinstance(event, _RETRIES):
            self._try_to_write(event)
        if isinstance(event, events.RunEnded):
            self._run, self._is_running = None, False

    def state_dict(self) -> dict[str, Any]:
        return {"run": self._run}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._run = state.get("run")

    def _try_to_write(self, event: events.Event) -> None:
        is_start = event is self._start
        try:
            if not self._start.finished:
                self._catch_up()
            elif is_start:
                owners = Owners(self._record())
                if self._run and (owner := owners.find(self._start, self._run)):
                    self._note_unknown(owners)
                    self._take(owners, owner)
            self._is_failing = False
        except (OSError, NotALog) as error:
            is_known, self._is_failing = self._is_failing, True
            if is_start and isinstance(error, NotALog if self._start.resumed_from else _BAD_INPUT):
                raise
            if not (is_known or self._start.finished):
                notify(
                    f"The log {self._given} cannot be written at step {event.step}. The run goes "
                    f"on, and tries again at each snapshot and epoch. The cause: {error}"
                )

    def _catch_up(self) -> None:
        if self._owner is None:
            self._owner = self._claim()
            self._run = self._owner.run
        self._write()
        if self._may_have_saved and not self._owner.has_saved and has_saved(self._start.directory):
            owners = Owners(self._record())
            owners.mark_saved(self._owner.number)
            owners.save()
            self._owner = replace(self._owner, has_saved=True)

    def _claim(self) -> Owner:
        """Find the run's log or begin one, which for a copy or a branch has the steps so far."""
        start, run = self._start, self._run
        self._record().parent.mkdir(parents=True, exist_ok=True)
        owners = Owners(self._record())
        self._note_unknown(owners)
        # A snapshot of release 1.1 has no name, and the record may have been left behind in a move.
        is_nameless = run is None or (bool(run) and not any(owner.run for owner in owners.all))
        source = owners.source(start, None if is_nameless else run)
        found = owners.find(start, run)
        if not found and source and is_nameless and resumes_in_place(start):
            found = source if self._may_continue(source) else None
        owner = owners.for_start(found or owners.new(self._is_taken), start, run)
        self._take(owners, owner)
        is_begun = found is not None and (found.has_saved or found is source)
        self._open(owner, None if is_begun else source)
        return owner

    def _take(self, owners: Owners, owner: Owner) -> None:
        if owner not in owners.all:
            owners.put_last(owner)
        owners.save()

    @abstractmethod
    def _record(self) -> Path:
        """Where the logs' owners are recorded."""

    @abstractmethod
    def _is_taken(self, number: int) -> bool:
        """Whether something has the name of the log with this number."""

    @abstractmethod
    def _note_unknown(self, owners: Owners) -> None:
        """Give a number to a log at the path that the record lacks."""

    @abstractmethod
    def _may_continue(self, unknown: Owner) -> bool:
        """Whether a resumed run may take a log of unknown origin for its own."""

    @abstractmethod
    def _open(self, owner: Owner, source: Owner | None) -> None:
        """Get the log ready. `source` is another that has the steps before this start."""

    @abstractmethod
    def _hear(self, event: events.Event) -> None:
        """Keep what the event adds to the log."""

    @abstractmethod
    def _write(self) -> None:
        """Write what has been kept. After an error it is still kept."""


class LogFile(Log):
    """The path has the log of the run that started last, and the others have numbers beside it."""

    _number: int
    """It is 0 for a pipe or a device, which is only written to."""

    @abstractmethod
    def _last_step(self, path: Path) -> int | None:
        """The highest step in a file, if it has any."""

    def _file(self) -> Path:
        """A run that has started since may have moved this one's log aside."""
        aside = self._numbered(self._number)
        return aside if aside.exists() else self._path

    def _numbered(self, number: int) -> Path:
        return self._path.with_stem(f"{self._path.stem}.run-{number}")

    def _record(self) -> Path:
        return self._path.with_name(f".{self._path.name}.runs")

    def _is_taken(self, number: int) -> bool:
        return self._numbered(number).exists()

    def _claim(self) -> Owner:
        is_device = self._path.exists() and not (self._path.is_file() or self._path.is_dir())
        if is_device or str(self._given.parent) in ("/dev", "/dev/fd", "/proc/self/fd"):
            self._path, self._number = self._given, 0
            return Owner(0, "", has_saved=True)
        return super()._claim()

    def _note_unknown(self, owners: Owners) -> None:
        if self._path.exists() and (
            self._is_taken(owners.all[-1].number)
            if owners.all
            else self._last_step(self._path) is not None
        ):
            owners.put_last(owners.new(self._is_taken))
            owners.save()

    def _may_continue(self, unknown: Owner) -> bool:
        if self._path.is_relative_to(real_path(self._start.directory or "")):
            return True
        self._number = unknown.number
        return (self._last_step(self._file()) or 0) <= self._start.step

    def _take(self, owners: Owners, owner: Owner) -> None:
        """A kill between any two of these steps leaves each log where the record will find it."""
        last = owners.all[-1] if owners.all else owner
        if last.number != owner.number and self._path.exists():
            aside = self._path.rename(self._numbered(last.number))
            say(f"{self._given} had another run's log, which is now {aside}.")
        owners.put_last(owner)
        owners.save()
        if self._is_taken(owner.number):
            self._numbered(owner.number).rename(self._path)

    def _open(self, owner: Owner, source: Owner | None) -> None:
        self._number = owner.number
        if source and self._is_taken(source.number) and not self._path.exists():
            copy(self._numbered(source.number), self._path)


class LogFolder(Log):
    """The first run's files are in the folder itself, and each later run's in a subfolder."""

    _KIND: str
    _PATTERN: str
    _folder: Path

    def _numbered(self, number: int) -> Path:
        return self._path if number == 1 else self._path / f"run-{number}"

    def _record(self) -> Path:
        return self._path / f".{self._KIND}.runs"

    def _is_taken(self, number: int) -> bool:
        return any(self._numbered(number).glob(self._PATTERN))

    def _note_unknown(self, owners: Owners) -> None:
        if not owners.all and self._is_taken(1):
            owners.put_last(Owner(1))

    def _may_continue(self, unknown: Owner) -> bool:
        return self._run is None

    def _open(self, owner: Owner, source: Owner | None) -> None:
        self._folder = self._numbered(owner.number)
        self._folder.mkdir(exist_ok=True)
        if owner.number > 1 and not self._is_taken(owner.number):
            say(f"{self._given} has another run's files, so this run's go to {self._folder}.")


def copy(source: Path, target: Path) -> None:
    with source.open("rb") as old, create(target) as new:
        shutil.copyfileobj(old, new)


def append(path: Path, data: bytes, in_place_of: bytes = b"") -> None:
    """Write at a file's end, or over its last bytes. If that fails, the file is as it was."""
    with io.FileIO(path, "r+" if in_place_of else "a") as file:
        start = file.seek(-len(in_place_of), os.SEEK_END) if file.seekable() else None
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            if start is not None and path.is_file():
                file.truncate(start + len(in_place_of))
                file.seek(start)
                file.write(in_place_of)
            raise
