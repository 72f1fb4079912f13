"""`tsf verify`."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated, Any

import typer

from .. import storage
from ..checkpoints import history
from ..checkpoints.kept import list_kept
from ..checkpoints.resolve import STOCK_FOLDER, Resolved, file_at
from ..display import terminal
from ..display.terminal import Cell
from ..errors import Error
from ..file import File
from ..foreign.document import byte_counter
from ..foreign.files import as_file
from ..foreign.formats import MAIN_FILES, opener_of, read_at
from ..format import header
from ..pipeline.stored import FileSet
from ..runtime.memory import Scratch
from ..storage import Reader, Store
from ..storage.urls import without_credentials
from . import options

_ATTEMPTS = 20


def verify(
    paths: Annotated[list[str], options.path("PATH...", ".tsf files, or runs' directories.")],
    as_json: options.AsJson = False,
    base: options.Base = None,
) -> None:
    """Check every byte of checkpoints, and of the files that they refer to."""
    results = []
    for path in paths:
        for name, problem in _results(path, base):
            results.append({"path": name, "ok": problem is None, "error": problem})
            if not as_json and problem is None:
                terminal.line(Cell("ok      ", "green"), name)
            elif not as_json:
                terminal.line(Cell("FAILED  ", "red"), str(problem))
    if as_json:
        terminal.print_json(results)
    if not all(result["ok"] for result in results):
        raise typer.Exit(1)


def _results(location: str, base: str | None) -> Iterator[tuple[str, str | None]]:
    for _ in range(_ATTEMPTS):
        try:
            store = storage.locate(location)[0]
            files, is_run = _files(location)
        except (Error, OSError) as error:
            yield without_credentials(location), terminal.explain(error)
            return
        pruned = 0
        for file in files:
            try:
                _verify(store, file, base)
                yield str(store.public(file)), None
            except (Error, OSError) as error:
                if is_run and file not in _files(location)[0]:
                    pruned += 1  # A live run prunes its files while we read.
                else:
                    yield str(store.public(file)), terminal.explain(error)
        if pruned < len(files):
            return
    name = without_credentials(location)
    yield name, f"The run in {name} pruned each checkpoint before it could be checked. Try again."


def _files(location: str) -> tuple[list[str], bool]:
    """The files to check, and whether they are a run's."""
    store, path = storage.locate(location)
    if not store.is_directory(path):
        return [file_at(location).path], False
    names = store.names(path)
    kept = [one.location for one in list_kept(store, path) if not one.is_cut]
    if entries := history.entries_in(names):
        intact = [entry for entry in entries if not entry.damaged]
        for entry in entries if intact else ():
            if entry.damaged:
                terminal.note(f"{entry.name} was set aside earlier")
        names = [entry.name for entry in intact or entries]
        return [store.join(path, name) for name in (*names, *kept)], True
    if kept:
        return [store.join(path, name) for name in kept], True
    run, name = os.path.split(store.absolute(path).rstrip("/"))
    if step := STOCK_FOLDER.fullmatch(name):
        own = [one for one in history.entries_in(store.names(run)) if one.step == int(step[1])]
        if own:  # Its checksums are in the snapshot beside it.
            return [store.join(run, entry.name) for entry in own], False
    found = [store.join(path, name) for name in sorted(names) if name.endswith(".tsf")]
    return found or [file_at(location, MAIN_FILES).path], False


def _verify(store: Store, path: str, base: str | None) -> None:
    reader = store.open_reader(path)
    if header.other_format(reader.read(0, min(reader.size, header.HEADER_BYTES))):
        reader.close()
        with ExitStack() as opened, as_file(read_at(opened, Resolved(store, path)), opened) as file:
            file.verify()
        return
    with terminal.progress("Checking") as show:
        sizes = [reader.size]
        advance = byte_counter(lambda done: show(done, sum(sizes)))

        def open_beside(location: str) -> Any:
            other = store.open_reader(store.beside(path, location))
            sizes.append(other.size)
            return _Counted(other, advance)

        counted: Any = _Counted(reader, advance)
        with File(FileSet(counted, open_beside, opener_of(base))) as file:
            file.verify()


class _Counted:
    """A Reader that tells how much of its data has been looked at."""

    def __init__(self, reader: Reader, advance: Callable[[int], object]) -> None:
        self._reader = reader
        self._advance = advance

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    @contextmanager
    def view(self, offset: int, length: int, scratch: Scratch) -> Iterator[memoryview]:
        with self._reader.view(offset, length, scratch) as data:
            yield data
        self._advance(length)
