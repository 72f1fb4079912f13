"""Locks that end with their process."""

import errno
import os
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress

from ..errors import Locked

LOCK_NAME = ".lock"
BINARY: int = getattr(os, "O_BINARY", 0)

_held: set[int] = set()


def try_lock(descriptor: int) -> bool | None:
    """Take the file's lock without waiting. None if the file system has no locks."""
    try:
        if sys.platform == "win32":
            import msvcrt

            # Windows' locks bar readers too, so lock a byte far beyond any content.
            os.lseek(descriptor, 1 << 60, os.SEEK_SET)
            try:
                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            finally:
                os.lseek(descriptor, 0, os.SEEK_SET)
        else:
            import fcntl

            # lockf's locks are lost when the process closes any descriptor of the file.
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL):
            return None
        raise
    return True


def hold_directory(directory: str) -> Callable[[], None]:
    """Become the directory's one writer, or raise `Locked`. Returns what releases it."""
    descriptor = os.open(os.path.join(directory, LOCK_NAME), os.O_RDWR | os.O_CREAT | BINARY, 0o666)
    try:
        locked = try_lock(descriptor)
        if locked is False:
            owner = os.read(descriptor, 300).decode(errors="replace").strip()
            owner = owner if owner and owner.isprintable() else "another job"
            raise in_use(directory, owner)
        if locked is None:
            warnings.warn(
                f"{directory} is on a file system without locks, so nothing will stop a second "
                "job from writing there.",
                stacklevel=2,
            )
        # The name is a courtesy, and a full disk must not keep a run from being restored.
        with suppress(OSError):
            os.ftruncate(descriptor, 0)
            os.write(descriptor, describe_this_process().encode())
    except BaseException:
        os.close(descriptor)
        raise
    _held.add(descriptor)
    holder = os.getpid()

    def release() -> None:
        if os.getpid() == holder:
            _held.remove(descriptor)
            if locked and sys.platform != "win32":
                import fcntl

                # A child that has only just been forked may not have closed its copy yet.
                with suppress(OSError):
                    fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    return release


def in_use(directory: str, owner: str) -> Locked:
    return Locked(
        f"{directory} is in use by {owner}. "
        "Give each job a directory of its own, or open this one with readonly=True."
    )


def describe_this_process() -> str:
    import socket

    since = time.strftime("%Y-%m-%d %H:%M:%S %Z")
    return f"process {os.getpid()} on {socket.gethostname()}, since {since}"


def _close_in_child() -> None:
    # An orphaned loader worker must not keep its dead parent's lock. Unlocking would take the lock
    # from the parent too; closing does not.
    while _held:
        os.close(_held.pop())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_in_child)
