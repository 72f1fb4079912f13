"""When an owner lists its directory again, so that a large one costs a save no more."""

import os
from contextlib import suppress

from ..storage import Store
from ..storage.local import LocalStore

MANY_FILES = 100
"""A smaller directory is listed at every save. Each 25 files more put a listing off by one."""


class Relisting:
    """Between two listings the owner goes by what it has done itself.

    On a file system, a change by anyone else between two saves makes a listing due at once.
    """

    def __init__(self, store: Store, *folders: str) -> None:
        self._folders = folders if isinstance(store, LocalStore) else ()
        self._saves_left = 0
        self._stamps: list[tuple[int, int]] = []

    def is_due(self) -> bool:
        """Ask once at the start of each save. Unless that save calls `saved`, the next is due."""
        self._saves_left -= 1
        stamps, self._stamps = self._stamps, []
        return self._saves_left <= 0 or stamps != self._now()

    def listed(self, files: int) -> None:
        self._saves_left = (files - MANY_FILES) * 4 // MANY_FILES

    def saved(self) -> None:
        self._stamps = self._now()

    def _now(self) -> list[tuple[int, int]]:
        stamps = [(0, 0)]
        for folder in self._folders:
            with suppress(OSError):
                status = os.stat(folder)
                stamps.append((status.st_ino, status.st_ctime_ns))
        return stamps
