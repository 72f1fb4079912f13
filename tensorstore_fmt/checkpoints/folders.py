"""Making another library's save to a local folder atomic, from outside its code.

The snapshot that names the folder's files is the commit. Until then, `.writing` marks the save as
unfinished, and the files that it replaces wait in `.replaced`.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_128

from ..errors import warn
from ..format.folders import REPLACED, Folder, Link
from ..format.manifest import is_location
from ..format.tree import KeyPath
from ..pipeline.folder_files import digest_of
from ..runtime.threads import cores, map_on_threads
from ..storage import OutputStream, WriteOptions
from ..storage.local import LocalStore, sync_directory, sync_file
from . import history
from .directory import Directory
from .history import Entry

WRITING = ".writing"
_MARK = ".mark"
_HOOKS_NANOSECONDS = 600 * 10**9
_OF_THE_RUN = re.compile(r"\.lock|.*\.tsf(\.damaged|-partial)?")
_WRITTEN_WHOLE = (".safetensors", ".bin", ".pt", ".pth", ".pkl", ".ckpt", ".distcp", ".metadata")

Stamp = tuple[int, int, int] | None


class LateWrite(NamedTuple):
    """A file that is written once the save's tensors have been copied aside."""

    write: Callable[[list[Any], Any], object]
    """Takes the copies of the save's `tensors`, and where to write."""
    streams: bool
    """It takes a file object in place of a path, which spares the page cache and a second pass."""


class _Hashing:
    """A file object that notes the size and the digest of what it passes on."""

    def __init__(self, output: OutputStream) -> None:
        self._output, self.size, self.running = output, 0, xxh3_128()
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        try:
            self._output.write(view)
        except OSError as error:
            self.error = self.error or error
            raise
        self.running.update(view)
        self.size += len(view)
        return len(view)

    def flush(self) -> None:
        """The file is synced as it is closed."""


class FolderSave:
    """One save to a folder in a run's directory, from before its first write to its commit.

    Args:
        stock_names: What the library writes. Other files that are in the folder are left alone.
        earlier: The record of the files that are there, if they have one.
        sequence: That of the directory's newest snapshot.
    """

    def __init__(
        self, root: Path, location: str, stock_names: str, earlier: Folder | None, sequence: int
    ) -> None:
        self.path, self._root, self._location = root / location, root, location
        self._links: list[Link] = []
        self.tensors: list[Any] = []
        """Those that the late writes need. They are copied aside with the snapshot's own."""
        self._late: dict[str, LateWrite] = {}
        self.last: str | None = None
        """The file whose arrival tells the library that the folder is whole."""
        self.after_commit: Callable[[], object] = lambda: None
        present, recorded = self._listing(), earlier.files if earlier else ()
        stock = {name for name in present if re.fullmatch(stock_names, name)}
        known = stock | {name for name in recorded if name in present}
        self._replaced = known | (set() if earlier else _written_with(stock, present))
        token = earlier.token if earlier else _token()
        self._aside = root / REPLACED / token
        mark = {"location": location, "token": token, "sequence": sequence}
        is_new = not (self._replaced if self.path == root else self.path.exists())
        (root / WRITING).mkdir(exist_ok=True)
        (root / WRITING / _MARK).write_text(json.dumps(mark | {"new": is_new and stock_names}))
        if earlier is not None:
            self._aside.mkdir(parents=True, exist_ok=True)
        for name in self._replaced:
            (self._aside / name).parent.mkdir(parents=True, exist_ok=True)
            if name in stock or (name in known and name.endswith(_WRITTEN_WHOLE)):
                os.replace(self.path / name, self._aside / name)
            else:  # A hook may add to such a file.
                os.replace(
                    shutil.copy2(self.path / name, self.partial(".copy")), self._aside / name
                )
        self._before = self._listing()
        self._written: list[str] = []

    def partial(self, name: str) -> Path:
        """Where a file is written until it is whole."""
        (path := self._root / WRITING / name).parent.mkdir(parents=True, exist_ok=True)
        return path

    def note_written(self) -> None:
        """Call this once the library's code has run on all ranks."""
        now = self._listing()
        self._written = [
            name
            for name, stamp in now.items()
            if stamp != self._before.get(name)
            # A log that was there may have grown meanwhile.
            and (
                name not in self._before or name in self._replaced or name.endswith(_WRITTEN_WHOLE)
            )
        ]
        for name in self._replaced - {*now, *self._late, self.last}:
            shutil.copy2(self._aside / name, self.path / name)  # The library would have left it.

    def seal(self, copies: list[Any]) -> Folder:
        """Do the late writes, and make all the files last. Gives the record to commit."""
        sync_file(self._root / WRITING / _MARK)
        for directory in filter(Path.is_dir, (self._root / WRITING, self._aside, self._root)):
            sync_directory(str(directory))

        def finish(name: str) -> tuple[int, bytes]:
            late = self._late.get(name)
            if late is not None and late.streams:
                found = self._stream(late, copies, path := self.partial(name))
            else:
                path = self.partial(name) if late or name == self.last else self.path / name
                if late is not None:
                    late.write(copies, path)
                with closing(LocalStore().open_reader(str(path))) as reader:
                    found = reader.size, digest_of(reader)
                sync_file(path)
            if late is not None:
                os.replace(path, self.path / name)
            return found

        names = list(dict.fromkeys(filter(None, (*self._late, *self._written, self.last))))
        files = dict(zip(names, map_on_threads(finish, names, 2 * min(cores(), 4)), strict=True))
        if self.last is not None:
            os.replace(self.partial(self.last), self.path / self.last)
        for directory in {self._root, *((self.path / name).parent for name in names)}:
            sync_directory(str(directory))
        return Folder(self._location, _token(), files, self._links)

    def _stream(self, late: LateWrite, copies: list[Any], path: Path) -> tuple[int, bytes]:
        options = WriteOptions(size=sum(one.nbytes for one in copies))
        with LocalStore().create(str(path), options) as output:
            hashing = _Hashing(output)
            try:
                late.write(copies, hashing)
            except RuntimeError as error:  # torch.save hides a full disk behind one of its own.
                raise hashing.error or error from None
        return hashing.size, hashing.running.digest()

    def write_later(
        self, name: str, write: Callable[[list[Any], Any], object], streams: bool
    ) -> None:
        self._late[name] = LateWrite(write, streams)

    def link(self, path: KeyPath, file: str, keys: KeyPath, tensor: Any) -> None:
        """The snapshot leaves this tensor out, since a file holds it."""
        from ..frameworks.torch import place_of, scalar_type

        about = tuple(tensor.shape), scalar_type(tensor.dtype), place_of(tensor)
        self._links.append(Link(path, file, keys, *about))

    def stamp(self, name: str) -> Stamp:
        """What changes when a file is written or removed."""
        try:
            found = (self.path / name).stat()
        except OSError:
            return None
        return found.st_ino, found.st_size, found.st_mtime_ns

    def _listing(self) -> dict[str, Stamp]:
        return {name: self.stamp(name) for name in _files_in(self.path, self._root)}


class Folders:
    """The folders that the snapshots of a local directory name. Only its owner has one."""

    def __init__(self, directory: Directory) -> None:
        self._directory, self.root = directory, Path(directory.root)
        self.spares = False
        """Retention passes over a snapshot for as long as its folder is in place."""

    def begin(self, location: str, stock_names: str) -> FolderSave:
        """No other save may be under way."""
        self.settle()
        earlier = [one for one in self.in_place().values() if one.location == location]
        sequence = self._directory.newest_sequence()
        return FolderSave(self.root, location, stock_names, next(iter(earlier), None), sequence)

    def in_place(self) -> dict[Entry, Folder]:
        """The snapshots whose files are where the library put them."""
        return {
            entry: one
            for entry, one in self._directory.folders().items()
            if (self.root / one.location).is_dir() and not (self.root / one.aside).exists()
        }

    def spared(self) -> frozenset[Entry]:
        return frozenset(self.in_place() if self.spares else ())

    def last_finite(self) -> Folder | None:
        """That of the newest snapshot with finite state, if it has one."""
        entry = history.last_finite(self._directory.lineage())
        return None if entry is None else self._directory.folders().get(entry)

    def settle(self) -> None:
        """End the save that was begun last: undo it, unless a snapshot has committed it."""
        root = self.root
        if not is_saving(root):
            return
        with suppress(FileNotFoundError, json.JSONDecodeError):  # Then it had touched nothing.
            mark = json.loads((root / WRITING / _MARK).read_bytes())
            location, token, folders = mark["location"], mark["token"], self._directory.folders()
            later = {one.location for e, one in folders.items() if e.sequence > mark["sequence"]}
            if location not in later and is_location(f"{location or 'root'}/{token}"):
                _undo(root, root / location, root / REPLACED / token, mark["new"])
        shutil.rmtree(root / WRITING)

    def after_commit(self, save: FolderSave | None) -> None:
        """Any snapshot has been committed. It stands even if this fails."""
        try:
            self.settle()
            if save is not None:
                save.after_commit()
            if save is not None or (self.root / REPLACED).exists():
                self.free()
        except OSError as error:
            warn(f"Old checkpoints in {self.root} were not removed: {error}")

    def remove(self, location: str) -> None:
        """Give a folder up, with its snapshots. A kill leaves no part of it under its name."""
        (self.root / REPLACED).mkdir(exist_ok=True)
        os.replace(self.root / location, self.root / REPLACED / _token())

    def free(self) -> None:
        """Delete the snapshots whose files are gone or replaced, and the files that none needs."""
        in_place, needed = self.in_place(), self.last_finite()
        for entry, one in self._directory.folders().items():
            has_files = (self.root / one.aside).exists()
            if entry not in in_place and not (has_files and one == needed):
                self._directory.remove(entry)
        if (replaced := self.root / REPLACED).exists():
            sync_directory(str(self.root))  # No snapshot may come back after its files have gone.
            for path in [
                one for one in replaced.iterdir() if not needed or one.name != needed.token
            ]:
                shutil.rmtree(path)
            with suppress(OSError):
                replaced.rmdir()


def is_saving(directory: Path) -> bool:
    """Whether a trainer's save in this directory is under way, or was killed."""
    return (directory / WRITING).exists()


def _written_with(names: set[str], present: Mapping[str, Stamp]) -> set[str]:
    """What a hook may have written for a save that has no record. Hooks run before the library."""
    times = {name: stamp[2] for name, stamp in present.items() if stamp}
    last = max((times.get(name, 0) for name in names), default=0)
    return {name for name, time in times.items() if last - _HOOKS_NANOSECONDS < time <= last}


def _undo(root: Path, path: Path, aside: Path, new_names: str | None) -> None:
    for name in list(_files_in(aside, root)):
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(aside / name, path / name)
    shutil.rmtree(aside, ignore_errors=True)
    if new_names and path != root:
        shutil.rmtree(path, ignore_errors=True)
    elif new_names:
        for name in [name for name in _files_in(path, root) if re.fullmatch(new_names, name)]:
            (path / name).unlink()
    sync_directory(str(path if path.is_dir() else root))


def _token() -> str:
    return os.urandom(8).hex()


def _files_in(path: Path, root: Path) -> Iterator[str]:
    for top, folders, names in os.walk(path):
        if Path(top) == root:
            folders[:] = (name for name in folders if name not in (WRITING, REPLACED))
        if path == root:
            names[:] = (name for name in names if not _OF_THE_RUN.fullmatch(name))
        relative = (Path(top, name).relative_to(path).as_posix() for name in names)
        yield from filter(is_location, relative)
