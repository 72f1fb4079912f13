"""The machine's own file systems. A commit is: write aside, fsync, rename, fsync the directory."""

import errno
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from . import locks
from .appender import Appender
from .locks import BINARY, try_lock
from .protocols import Output, Reader, WriteOptions
from .readers import LocalReader

_PARTIAL = re.compile(r"\.(.*)\.[0-9a-f]{16}\.tsf-partial", re.DOTALL)


class LocalStore:
    """The `Store` for paths."""

    def open_reader(self, path: str) -> Reader:
        return LocalReader(path)

    @contextmanager
    def create(self, path: str, options: WriteOptions) -> Iterator[Output]:
        if options.exclusive:
            _refuse_existing(path)
        if _is_stream(path):
            with open(path, "wb", buffering=0) as stream:
                yield Appender(stream.fileno(), WriteOptions(durable=False))
            return
        target = os.path.realpath(path)
        directory, name = os.path.split(target)
        if not os.path.isdir(directory):
            raise FileNotFoundError(
                errno.ENOENT, f"There is no directory to write {name} in", directory
            )
        _remove_leftovers(directory, name, sole_writer=False)
        descriptor, partial = _open_partial(directory, name)
        try:
            with open(descriptor, "wb", buffering=0) as handle:
                appender = Appender(descriptor, options)
                try:
                    yield appender
                    appender.finish()
                finally:
                    appender.abandon()
                if options.durable:
                    _sync_file(descriptor)
                if options.exclusive:
                    _refuse_existing(path)
                if sys.platform == "win32":
                    handle.close()  # Elsewhere its lock protects it until it has its final name.
                os.replace(partial, target)
        except BaseException as error:
            with suppress(OSError):
                os.unlink(partial)
            if isinstance(error, OSError) and error.errno and error.filename is None:
                error.filename = path
            raise
        if options.durable:
            sync_directory(directory)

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
            self.make_directory(parent)
            os.makedirs(directory, exist_ok=True)
        sync_directory(parent)  # Whoever made it may have died before this.

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(path)

    def rename(self, path: str, target: str) -> None:
        os.replace(path, target)

    def sync(self, directory: str) -> None:
        sync_directory(directory)

    def lock(self, directory: str) -> Callable[[], None]:
        return locks.hold_directory(directory)

    def clean(self, directory: str) -> None:
        _remove_leftovers(directory, None, sole_writer=True)
        if os.path.isdir(directory):
            sync_directory(directory)  # A writer may have died just after a rename.


def _refuse_existing(path: str) -> None:
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)


def _is_stream(path: str) -> bool:
    """Whether it is a pipe or a device, which must be written to and never replaced."""
    try:
        return not stat.S_ISREG(os.stat(path).st_mode)
    except FileNotFoundError:
        return False


def _stem(name: str) -> str:
    return name[:50]  # Even at four bytes a character, the partial file's name fits in 255.


def _open_partial(directory: str, name: str) -> tuple[int, str]:
    while True:
        partial = os.path.join(directory, f".{_stem(name)}.{os.urandom(8).hex()}.tsf-partial")
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL | BINARY, 0o666)
        try:
            # Before it is locked, another save can take it for a leftover.
            if try_lock(descriptor) is not False and os.path.exists(partial):
                return descriptor, partial
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)


def _remove_leftovers(directory: str, name: str | None, sole_writer: bool) -> None:
    """Remove the partial files of dead writers: those for one target, or all of them."""
    with suppress(OSError):
        for entry in os.listdir(directory):
            found = _PARTIAL.fullmatch(entry)
            if found and (name is None or found[1] == _stem(name)):
                _remove_if_abandoned(os.path.join(directory, entry), sole_writer)


def _remove_if_abandoned(partial: str, sole_writer: bool) -> None:
    with suppress(OSError), open(partial, "r+b", buffering=0) as handle:
        locked = try_lock(handle.fileno())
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
            errno.EACCES,
            errno.EROFS,
        ):
            raise
