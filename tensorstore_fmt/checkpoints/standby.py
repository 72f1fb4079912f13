"""A snapshot on standby: it has been copied, and is written only if some rank asks for that."""

import threading
from collections.abc import Callable

from ..runtime.threads import shielded
from .coordinator import Coordinator

_POLL_SECONDS = 0.2


class Standby:
    """Holds a save's worker back. `is_wanted` gives a number other than 0 to ask for the write."""

    def __init__(self, is_wanted: Callable[[], int]) -> None:
        self._is_wanted, self._is_released = is_wanted, False
        self._woken = threading.Event()
        self.reason = 0
        """What `is_wanted` gave on some rank, once that was not 0."""

    def wait(self, coordinator: Coordinator) -> bool:
        """Whether it is wanted. This runs beside the caller, who may be stuck in any work."""
        while not self.reason:
            self._woken.wait(_POLL_SECONDS)
            self._woken.clear()
            self.reason = coordinator.max(self._is_wanted)
            if not self.reason and coordinator.max(lambda: self._is_released):
                return False
        return True

    def release(self) -> None:
        """Give it up, unless it is wanted by now. A later signal gets a snapshot of its own."""
        wanted = self._is_wanted()
        self._is_wanted, self._is_released = lambda: wanted, True
        shielded(self._woken.set)

    def wake_if_wanted(self) -> bool:
        """Have the worker look at once if this rank knows that it is wanted, and give whether."""
        if is_wanted := bool(self.reason or self._is_wanted()):
            shielded(self._woken.set)
        return is_wanted
