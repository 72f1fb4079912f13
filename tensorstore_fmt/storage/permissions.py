"""Who may use a local file, carried over to the file that replaces it."""

import os
import stat
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

_ACL = "system.posix_acl_access"


@dataclass(frozen=True)
class Permissions:
    """What a write in place would have left as it was."""

    mode: int
    owner: int
    group: int
    acl: bytes | None

    @classmethod
    def of(cls, path: str) -> Self | None:
        """None if there is no such file, and on Windows."""
        if sys.platform == "win32":
            return None
        try:
            status, acl = os.stat(path), None
        except FileNotFoundError:
            return None
        if sys.platform == "linux":
            with suppress(OSError):
                acl = os.getxattr(path, _ACL)
        return cls(status.st_mode & 0o777, status.st_uid, status.st_gid, acl)

    def give_to(self, descriptor: int) -> None:
        """For a new private file. Whatever the system refuses lets nobody else in."""
        for owner in (self.owner, -1):  # Only root may give a file away.
            with suppress(OSError):
                os.fchown(descriptor, owner, self.group)
                break
        # With an ACL, the group's bits are the most that the ACL's entries allow.
        mode = self.mode
        if os.fstat(descriptor).st_gid != self.group or not self._give_acl(descriptor):
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        with suppress(OSError):  # Some mounts have one mode for all files.
            os.fchmod(descriptor, mode)

    def _give_acl(self, descriptor: int) -> bool:
        if sys.platform == "linux":
            with suppress(OSError):
                if self.acl is None:
                    os.removexattr(descriptor, _ACL)  # The directory's default.
                else:
                    os.setxattr(descriptor, _ACL, self.acl)
                return True
        return self.acl is None
