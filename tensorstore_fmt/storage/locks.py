"""Locks that end with their process."""

import math
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from ..errors import Locked, warn
from ..runtime.threads import sleep

LOCK_NAME = ".lock"
BINARY: int = getattr(os, "O_BINARY", 0)

_DEFAULT_SECONDS = 120.0
_OWNER = re.compile(r"process ([0-9]{1,9}) on (.*), since .*")

_held: set[int] = set()


def try_lock(descriptor: int, directory: str | None = None) -> bool | None:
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
    except BlockingIOError:
        return False
    except PermissionError:
        # Windows and SMB say this of a lock that is taken, and other mounts of every lock.
        return False if directory is None or _grants_locks(directory) else None
    except OSError:  # Mounts say this with many codes, some of which Python has no name for.
        return None
    return True


def _grants_locks(directory: str) -> bool:
    import tempfile

    with suppress(OSError), tempfile.TemporaryFile(dir=directory) as unshared:
        return bool(try_lock(unshared.fileno()))
    return True


def patience() -> float:
    """How many seconds to wait for a server, or for the lock of a machine that may have died."""
    setting = os.environ.get("TSF_RETRY_SECONDS", "")
    try:
        seconds = float(setting or _DEFAULT_SECONDS)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError(f"TSF_RETRY_SECONDS must be a number of seconds, not {setting!r}.")
    return seconds


def hold_directory(directory: str) -> Callable[[], None]:
    """Become the directory's one writer, or raise `Locked`. Returns what releases it."""
    descriptor = os.open(os.path.join(directory, LOCK_NAME), os.O_RDWR | os.O_CREAT | BINARY, 0o666)
    try:
        locked = try_lock(descriptor, directory)
        if locked is False:
            locked = _wait_for_lease(directory, descriptor)
        if locked is None:
            warn(
                f"{directory} is on a file system without locks, so nothing will stop a second "
                "job from writing there."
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


def _wait_for_lease(directory: str, descriptor: int) -> bool | None:
    """A file server keeps a dead machine's lock until its lease ends: 90 seconds for NFS."""
    owner = os.read(descriptor, 300).decode(errors="replace").strip()
    owner = owner if owner and owner.isprintable() else "another job"
    os.lseek(descriptor, 0, os.SEEK_SET)
    if _may_be_dead(owner, descriptor) and (seconds := patience()):
        warn(
            f"{directory} is locked by {owner}. If that machine has died, its lock ends soon, so "
            f"this job waits for up to {seconds:g} seconds."
        )
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            sleep(0.25)
            if (locked := try_lock(descriptor)) is not False:
                return locked
    raise in_use(directory, owner)


def _may_be_dead(owner: str, descriptor: int) -> bool:
    import socket

    if (found := _OWNER.fullmatch(owner)) is None:
        return False
    if found[2] != socket.gethostname():
        return True
    # A restarted container can have the host name of the one that died, and its process id too.
    if int(found[1]) == os.getpid():
        return not any(os.path.sameopenfile(descriptor, held) for held in list(_held))
    return sys.platform == "linux" and not os.path.exists(f"/proc/{found[1]}")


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
