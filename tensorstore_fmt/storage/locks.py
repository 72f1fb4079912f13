"""The one owner of a directory, and the lock that refuses a second one early."""

import math
import os
import re
import sys
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress

from ..errors import Locked, warn
from ..runtime.threads import sleep

LOCK_NAME = ".lock"
RECORD_BYTES = 1024
BINARY: int = getattr(os, "O_BINARY", 0)

_DEFAULT_SECONDS = 120.0
_OWNER = re.compile(r"process ([0-9]{1,9}) on (.*), since .*")
# Release 1.1 wrote no token on a file system.
_RECORD = re.compile(r"(?:([0-9a-f]{32}) |(?=process ))([^\n]{1,300})\n?([0-9]*)")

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


class Owner(ABC):
    """The right to write to a directory, which belongs to whoever last put a record in `.lock`.

    Nothing can tell a dead owner on another machine from a slow one, and a restarted job must not
    wait. So an owner checks at every change that its record is still there. spec/directory.md has
    the whole protocol.
    """

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self._token, self._process = os.urandom(16).hex(), os.getpid()
        self._attempts, self._description = 0, ""

    @abstractmethod
    def _read(self) -> bytes:
        """What `.lock` holds now, never from a cache."""

    def check(self) -> None:
        token, owner, _ = self._owner()
        if (token, owner) != (self._token, self._description):
            raise Locked(
                f"{self.directory} has been taken over by {owner}, so this job may write there no "
                "more. Give each job a directory of its own."
            )

    def _new_record(self) -> bytes:
        """Each attempt's differs, so one that arrives late gives the directory back to nobody."""
        self._attempts += 1
        again = f" (attempt {self._attempts})" if self._attempts > 1 else ""
        self._description = describe_this_process() + again
        return f"{self._token} {self._description}\n".encode()

    def _owner(self) -> tuple[str, str, str]:
        """The record's token, who wrote it, and the inode of the directory that it was for."""
        with suppress(FileNotFoundError):
            found = _RECORD.match(self._read().decode(errors="replace"))
            if found and found[2].isprintable():
                return found[1] or "", found[2], found[3]
        return "", f"whoever moved it, or removed or changed {LOCK_NAME}", ""


class LocalOwner(Owner):
    """The owner of a directory on a file system. Calling it frees the directory.

    Making one raises `Locked` if another has the lock, which ends with its process. Some file
    systems have none, and some have one for each node.
    """

    def __init__(self, directory: str) -> None:
        super().__init__(directory)
        self._path, self._inode = os.path.join(directory, LOCK_NAME), os.stat(directory).st_ino
        self._descriptor, self._locked = self._lock()
        _held.add(self._descriptor)
        self._must_record, self._recording = True, threading.Lock()
        try:
            if self._locked is None:
                warn(
                    f"{directory} is on a file system without locks. A second job that opens it "
                    "takes it over, and this one then stops at its next save."
                )
            self._record()
            self._left = self._owner()[0] if self._must_record else ""
            """The token that is there for as long as ours cannot be written."""
        except BaseException:
            self()
            raise

    def __call__(self) -> None:
        if os.getpid() == self._process:
            self._must_record = False
            _held.remove(self._descriptor)
            if self._locked and sys.platform != "win32":
                import fcntl

                # A child that has only just been forked may not have closed its copy yet.
                with suppress(OSError):
                    fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            os.close(self._descriptor)

    def check(self) -> None:
        with self._recording:
            unchanged = "", self._left, self._token
            if self._must_record and self._is_in_place() and self._owner()[0] in unchanged:
                self._record()
                if self._must_record:
                    return  # The lock alone must do, until removing files has made room.
        try:
            super().check()
        except PermissionError:
            # SMB's locks bar all other descriptors, so nobody can have changed the record either.
            if not (self._locked and self._is_in_place()):
                raise

    def _lock(self, *, is_new: bool = False) -> tuple[int, bool | None]:
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | BINARY, 0o666)
        try:
            locked = try_lock(descriptor, self.directory)
            if locked is False and not self._is_another_directorys():
                locked = self._wait_for_lease(descriptor)
            if is_new or not self._is_linked():
                return descriptor, locked
            os.unlink(self._path)  # A copy that is made of links must not share the file.
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)
        return self._lock(is_new=True)

    def _wait_for_lease(self, descriptor: int) -> bool | None:
        """A file server keeps a dead machine's lock until its lease ends: 90 seconds for NFS."""
        owner = "another job"
        with suppress(PermissionError):
            owner = found if _OWNER.fullmatch(found := self._owner()[1]) else owner
        if _may_be_dead(owner, descriptor) and (seconds := patience()):
            warn(
                f"{self.directory} is locked by {owner}. If that machine has died, its lock ends "
                f"soon, so this job waits for up to {seconds:g} seconds."
            )
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                sleep(0.25)
                if (locked := try_lock(descriptor)) is not False:
                    return locked
        raise in_use(self.directory, owner)

    def _record(self) -> None:
        """A full disk must not keep a run from being restored, so `check` tries again."""
        record = self._new_record() + b"%d\n" % self._inode
        with suppress(OSError):
            os.ftruncate(self._descriptor, 0)  # This alone stops any earlier owner.
            os.lseek(self._descriptor, 0, os.SEEK_SET)
            while record:
                record = record[os.write(self._descriptor, record) :]
            os.close(os.dup(self._descriptor))  # A network file system sends it on at a close.
            self._must_record = False

    def _read(self) -> bytes:
        with open(self._path, "rb", buffering=0) as file:
            return file.read(RECORD_BYTES)

    def _is_in_place(self) -> bool:
        with suppress(FileNotFoundError):
            return os.path.samestat(os.stat(self._path), os.fstat(self._descriptor))
        return False

    def _is_linked(self) -> bool:
        return os.path.islink(self._path) or os.stat(self._path).st_nlink > 1

    def _is_another_directorys(self) -> bool:
        with suppress(PermissionError):
            return self._is_linked() and self._owner()[2] not in ("", str(self._inode))
        return False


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
