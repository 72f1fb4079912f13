"""What the rest of the package needs of a place that holds files."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ..runtime.memory import Scratch
from ..runtime.threads import check_cancelled


@dataclass(frozen=True)
class WriteOptions:
    """How a file is to be committed, and what a store may assume in order to write it faster."""

    durable: bool = True
    """The commit waits until the file would survive a power cut."""
    exclusive: bool = False
    """A file that exists is a FileExistsError, where the store can tell."""
    size: int = 0
    """About how many bytes will come; 0 if that is unknown."""


class OutputStream(Protocol):
    """A file that is being written, from front to back."""

    def write(self, data: bytes | memoryview, /) -> object:
        """Append all of `data`, which the caller may reuse as soon as this returns."""


class Reader(Protocol):
    """An open file, for several threads at once. Dropping it closes it too."""

    name: str
    size: int
    window: int
    """How many bytes to ask for at a time."""
    threads: int
    """How many threads should ask at once."""
    requests: int
    """Its store's `requests`."""

    def read(self, offset: int, length: int) -> bytes: ...

    def read_into(self, offset: int, out: memoryview) -> None: ...

    def view(
        self, offset: int, length: int, scratch: Scratch
    ) -> AbstractContextManager[memoryview]:
        """The same bytes in the fastest way, to be used inside the block only."""

    def map(self) -> memoryview:
        """The whole file as new private memory: changes never reach the file."""

    def close(self) -> None: ...


def copy(reader: Reader, output: OutputStream) -> None:
    for at in range(0, reader.size, reader.window):
        check_cancelled()
        output.write(reader.read(at, min(reader.window, reader.size - at)))


class Store(Protocol):
    """A place that holds files. Failures are OSErrors, such as FileNotFoundError."""

    writes_can_be_late: bool
    """Whether a write or a removal can take effect after its writer has lost the directory."""
    requests: int
    """How many small requests should be under way at once: 1 where they hardly wait."""

    def open_reader(self, path: str) -> Reader: ...

    def create(self, path: str, options: WriteOptions) -> AbstractContextManager[OutputStream]:
        """A file that appears whole when the block ends, or not at all."""

    def touch(self, path: str) -> None:
        """Make an empty file, and then raise Locked if the directory has another owner."""

    def join(self, directory: str, name: str) -> str: ...

    def absolute(self, path: str) -> str:
        """One spelling for each file."""

    def public(self, path: str) -> Path | str:
        """The path as users get it."""

    def beside(self, path: str, location: str) -> str:
        """The file that `location` names in the manifest of `path`."""

    def is_directory(self, path: str) -> bool: ...

    def names(self, directory: str) -> list[str]:
        """What is in a directory now. Nothing, if there is no such directory."""

    def make_directory(self, directory: str) -> None: ...

    def remove(self, path: str, *, as_owner: bool = True) -> None:
        """Remove a file, if it is there. An owner that has lost its directory gets Locked."""

    def rename(self, path: str, target: str) -> None: ...

    def sync(self, directory: str) -> None:
        """Make the removals and renames so far survive a power cut."""

    def lock(self, directory: str) -> Callable[[], None]:
        """Become the directory's one writer, or raise Locked. Returns what releases it."""

    def clean(self, directory: str) -> None:
        """Remove what unfinished writes left. Only the directory's writer calls this."""


def file_size(store: Store, path: str) -> int:
    with closing(store.open_reader(path)) as reader:
        return reader.size
