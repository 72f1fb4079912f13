"""The machine's own file systems. A commit is: write aside, fsync, rename, fsync the directory."""

import errno
import io
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from ..runtime.threads import check_cancelled
from . import locks
from .appender import Appender
from .locks import try_lock
from .permissions import Permissions
from .protocols import OutputStream, Reader, WriteOptions
from .readers import LocalReader

_PARTIAL = re.compile(r"\.(.*)\.[0-9a-f]{16}\.tsf-partial", re.DOTALL)
# A directory with more entries, or of more bytes, is not listed at each save.
_MANY_ENTRIES, _MANY_BYTES = 256, 16 << 10
_ATTEMPTS = 3
_NOT_SUPPORTED_BY_THE_KERNEL = 524  # Linux's own code, which Cray's DVS passes on.


class LocalStore:
    """The `Store` for paths."""

    writes_can_be_late = False
    requests = 1

    def open_reader(self, path: str) -> Reader:
        return LocalReader(path)

    @contextmanager
    def create(self, path: str, options: WriteOptions) -> Iterator[OutputStream]:
        if options.exclusive:
            _refuse_existing(path)
        if is_stream(path):
            with open(path, "wb", buffering=0) as stream:
                yield Appender(stream.fileno(), WriteOptions(durable=False))
            return
        target = os.path.realpath(path)
        directory, name = os.path.split(target)
        if not os.path.isdir(directory):
            raise FileNotFoundError(
                errno.ENOENT, f"There is no directory to write {name} in", directory
            )
        try:
            with _tidy(directory, name), _replacing(target, options) as output:
                yield output
        except OSError as error:
            if error.errno and error.filename is None:
                error.filename = path
            raise
        if options.durable:
            sync_directory(directory)

    def touch(self, path: str) -> None:
        Path(path).touch()

    def join(self, directory: str, name: str) -> str:
        return os.path.join(directory, *name.split("/"))

    def absolute(self, path: str) -> str:
        return os.path.realpath(path)

    def public(self, path: str) -> Path:
        return Path(path)

    def beside(self, path: str, location: str) -> str:
        near = self.join(os.path.dirname(path), location)
        # A link such as latest.tsf has its data beside its target. A cache made of links, as
        # Hugging Face's is, has it beside the link.
        if os.path.islink(path) and not os.path.exists(near):
            return self.join(os.path.dirname(os.path.realpath(path)), location)
        return near

    def is_directory(self, path: str) -> bool:
        return os.path.isdir(path)

    def names(self, directory: str) -> list[str]:
        try:
            return os.listdir(directory)
        except FileNotFoundError:
            return []

    def make_directory(self, directory: str) -> None:
        parent = os.path.dirname(os.path.abspath(directory))
        if not os.path.isdir(directory):
            if parent != os.path.abspath(directory):  # It may be a drive that is not there.
                self.make_directory(parent)
            os.makedirs(directory, exist_ok=True)
        sync_directory(parent)  # Whoever made it may have died before this.

    def remove(self, path: str, *, as_owner: bool = True) -> None:
        with suppress(FileNotFoundError):
            os.unlink(path)

    def rename(self, path: str, target: str) -> None:
        os.replace(path, target)

    def sync(self, directory: str) -> None:
        sync_directory(directory)

    def lock(self, directory: str) -> Callable[[], None]:
        release = locks.LocalOwner(directory)
        try:
            _try_a_commit(directory)
        except BaseException:
            release()
            raise
        return release

    def clean(self, directory: str) -> None:
        with suppress(OSError):
            _remove_leftovers(directory, os.listdir(directory), None)
        if os.path.isdir(directory):
            sync_directory(directory)  # A writer may have died just after a rename.


def _refuse_existing(path: str) -> None:
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)


def is_stream(path: str) -> bool:
    """Whether it is a pipe or a device, which must be written to and never replaced."""
    try:
        return not stat.S_ISREG(os.stat(path).st_mode)
    except FileNotFoundError:
        return False


class PartialFile(Appender):
    """A file that is written aside. It gets the permissions of the one that it will replace."""

    def __init__(self, file: io.FileIO, options: WriteOptions, old: Permissions | None) -> None:
        super().__init__(file.fileno(), options)
        self._file, self._is_durable, self._old = file, options.durable, old

    def finish(self) -> None:
        if self._file.closed:
            return
        super().finish()
        if self._old is not None:
            self._old.give_to(self._descriptor)
        if self._is_durable:
            _sync_file(self._descriptor)
        # A network file system reports a full quota at the latest when a descriptor is closed.
        # Closing a duplicate keeps the lock, which protects the file until it has its name.
        os.close(os.dup(self._descriptor))

    def close(self) -> None:
        """Wait for the commit without a descriptor, as one of many files must."""
        self.finish()
        self._file.close()


@contextmanager
def _replacing(target: str, options: WriteOptions) -> Iterator[PartialFile]:
    """A partial file, which takes the target's name when the block ends."""
    old = Permissions.of(target)
    file, partial = _open_partial(*os.path.split(target), 0o666 if old is None else 0o600)
    try:
        with file:
            output = PartialFile(file, options, old)
            try:
                yield output
                output.finish()
            finally:
                output.abandon()
            if options.exclusive:
                _refuse_existing(target)
            if sys.platform == "win32":
                file.close()
            check_cancelled()
            _rename(partial, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(partial)
        raise


def _rename(partial: str, target: str) -> None:
    try:
        os.replace(partial, target)
    except PermissionError as error:
        if sys.platform == "win32":
            error.add_note(
                "Windows cannot replace a file that is open, or that was loaded with mmap=True. "
                "Close it and drop its tensors, or save under another name."
            )
        raise


def _try_a_commit(directory: str) -> None:
    """Some mounts of object stores cannot rename. That must not show only hours into a run."""
    first, second = (_partial_name(directory, "probe", os.urandom(8).hex()) for _ in range(2))
    try:
        _create_new(first).close()
        os.replace(first, second)
    except OSError as error:
        # A disk that is full or failing must not keep a run from being restored.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
            advice = (
                f"{error.strerror}. A checkpoint is committed by writing a file and renaming it, "
                "and that fails here. For a mounted bucket, give its URL in place of this path"
            )
            raise OSError(error.errno, advice, directory) from None
    finally:
        for name in (first, second):
            with suppress(OSError):
                os.unlink(name)


def _stem(name: str) -> str:
    return name[:50]  # Even at four bytes a character, the partial file's name fits in 255.


def _partial_name(directory: str, name: str, digits: str) -> str:
    return os.path.join(directory, f".{_stem(name)}.{digits}.tsf-partial")


def _open_partial(directory: str, name: str, mode: int) -> tuple[io.FileIO, str]:
    for attempts_left in reversed(range(_ATTEMPTS)):
        partial = _partial_name(directory, name, os.urandom(8).hex())
        file = _create_new(partial, mode)
        # Before it is locked, another save can take it for a leftover. A mount that refuses the
        # lock every time has none.
        if not attempts_left or (try_lock(file.fileno()) is not False and os.path.exists(partial)):
            break
        file.close()
        with suppress(OSError):
            os.unlink(partial)
    return file, partial


def _create_new(path: str, mode: int = 0o666) -> io.FileIO:
    return io.FileIO(path, "x", opener=lambda name, flags: os.open(name, flags, mode))


@contextmanager
def _tidy(directory: str, name: str) -> Iterator[None]:
    """Remove what dead writers of this name left, at a cost that does not grow with the directory.

    In a large directory, an empty marker stands for as long as a save lasts. Only a save that finds
    the marker lists the directory.
    """
    entries, marker = few_entries(directory), _partial_name(directory, name, "0" * 16)
    if entries is not None:
        _remove_leftovers(directory, entries, name)
        yield
        return
    with suppress(OSError):
        if os.path.lexists(marker):
            _remove_leftovers(directory, os.listdir(directory), name)
        _create_new(marker).close()
    try:
        yield
    finally:
        with suppress(OSError):
            os.unlink(marker)


def few_entries(directory: str) -> list[str] | None:
    with suppress(OSError):
        if os.stat(directory).st_size <= _MANY_BYTES:
            with os.scandir(directory) as found:
                names = [entry.name for entry in islice(found, _MANY_ENTRIES)]
            return names if len(names) < _MANY_ENTRIES else None
    return None


def _remove_leftovers(directory: str, entries: list[str], name: str | None) -> None:
    """Remove the partial files of dead writers: for one target, or for the sole writer all."""
    for entry in entries:
        found = _PARTIAL.fullmatch(entry)
        if found and (name is None or found[1] == _stem(name)):
            _remove_if_abandoned(os.path.join(directory, entry), sole_writer=name is None)


def _remove_if_abandoned(partial: str, sole_writer: bool) -> None:
    with suppress(OSError), open(partial, "r+b", buffering=0) as handle:
        locked = try_lock(handle.fileno(), os.path.dirname(partial))
        if locked or (locked is None and sole_writer):
            if sys.platform == "win32":
                handle.close()
            os.unlink(partial)


def _sync_file(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":
        import fcntl

        # There, fsync stops at the drive's cache. Network volumes lack the stronger call.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def sync_file(path: str | os.PathLike[str]) -> None:
    """Make a file that other code has written survive a power cut."""
    with open(path, "r+b" if sys.platform == "win32" else "rb") as file:
        _sync_file(file.fileno())


def sync_directory(directory: str) -> None:
    if sys.platform == "win32":
        return
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            _sync_file(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # These say that the mount has no such operation, not that it failed.
        if error.errno not in (
            errno.EINVAL,
            errno.ENOSYS,
            errno.EOPNOTSUPP,
            errno.ENOTSUP,
            _NOT_SUPPORTED_BY_THE_KERNEL,
            errno.EACCES,
            errno.EROFS,
        ):
            raise
