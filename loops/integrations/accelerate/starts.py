"""The record of a script's start, in the folder that it has last saved to."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from loops.runtime.ending import at_its_end, cause_so_far
from loops.snapshots.checkpointer import outcome_of


class Starts:
    """The loop is the script's own, so its start lasts from its first save to its end."""

    _latest: ClassVar["Starts | None"] = None
    """How the script ends says nothing of an accelerator that another has followed."""

    def __init__(self, wait_for_saves: Callable[[], None]) -> None:
        self._wait_for_saves, self._earlier_cause = wait_for_saves, cause_so_far()
        self._logs: dict[Path, Any] = {}
        self._log: Any = None
        self._step = 0

    def note(self, step: int) -> None:
        self._step = step
        if self._log is not None:
            self._log.note(step)

    def saves(self, folder: Path, log: Any, step: int) -> None:
        """`log` is a new one for this folder. An earlier one goes on, if its record is there."""
        if not self._logs:
            at_its_end(self._end)
        earlier = self._logs.get(folder := folder.absolute())
        self._logs[folder] = log = earlier if earlier and earlier.is_recorded() else log
        if (latest := Starts._latest) is not None and latest._log not in (None, log):
            latest._log.end(latest._step, "returned", f"The script went on in {folder.name}.")
            latest._log = None
        Starts._latest, self._log, self._step = self, log, step
        log.go_on(step)

    def end(self) -> None:
        """The script says that its training is over, which it may do in a `finally`."""
        self._end(cause_so_far())

    def _end(self, cause: BaseException | None) -> None:
        log, self._log = self._log, None
        if log is not None:
            self._wait_for_saves()
            if (cause := None if cause is self._earlier_cause else cause) is None:
                log.finish()
            log.end(self._step, *outcome_of(cause))
