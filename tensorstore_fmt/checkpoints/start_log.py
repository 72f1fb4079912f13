"""A run's starts: who made each, whether it still goes on, and how it ended."""

import os
import socket
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from ..format.loop_record import checked, pruned_from, trainer_of
from ..storage import Location
from .checks import CheckFiles

_BEAT_SECONDS = 60.0
_SILENT_SECONDS = 600.0
"""A start on another machine counts as killed after this, or three times its longest silence."""

Outcome = Literal["returned", "stopped", "failed", "diverged"]


@dataclass(frozen=True)
class Start:
    """What one start has last written of itself."""

    seen: float
    """When that was, in seconds since 1970."""
    step: int
    total_steps: int | None = None
    host: str = ""
    process: int = 0
    birth: str | None = None
    """What tells this process from any other that has had its id, where the system says."""
    longest_silence: float = 0.0
    outcome: Outcome | None = None
    cause: str | None = None
    finished_after: str | None = None
    """If a trainer has finished the run: the name of the newest snapshot then, or else ""."""
    ending: Any = None
    """What a snapshot of that end would have as `loop`, `curve` and the trainer's settings."""

    def ended(self, tree: Any, name: str) -> Any:
        """A snapshot's tree, with the run's end in place of its own position if that came after."""
        if self.finished_after != name or not isinstance(self.ending, dict) or pruned_from(tree):
            return tree
        position = {key: self.ending.get(key) for key in ("loop", "curve")}
        return (tree or self.ending) | position | {"final": None}

    def is_going_on(self) -> bool:
        if self.outcome is not None:
            return False
        own = _birth(os.getpid())
        if self.birth and own and self.birth.rpartition(" ")[0] == own.rpartition(" ")[0]:
            return self.birth == _birth(self.process)
        return time.time() - self.seen < max(_SILENT_SECONDS, 3 * self.longest_silence)


def last_start(checks: CheckFiles, *, with_curves: bool = False) -> tuple[int, Start | None]:
    """How many starts a run has had, and the latest one's record if that can be read."""
    if count := checks.last_start():
        with suppress(ValueError):
            start = checked(checks.read_start(count, lazily=True), Start, "start")
            if with_curves and start.ending is not None:
                start = checked(checks.read_start(count, lazily=False), Start, "start")
            return count, start
    return count, None


def with_ending(tree: Any, run: Location, name: str) -> Any:
    """The tree of a run's newest snapshot, as `Start.ended` gives it."""
    start = last_start(CheckFiles(run), with_curves=True)[1] if trainer_of(tree) else None
    return tree if start is None else start.ended(tree, name)


class StartLog:
    """Writes this start's record. Nothing depends on it, so a write that fails is passed over."""

    def __init__(self, directory: Location, *, writes: bool) -> None:
        self._files, self._writes = CheckFiles(directory, background=True), writes
        self._start: Start | None = None
        self._awaits_each = False
        self._number, self._first_step, self._written = 0, 0, 0.0

    def begin(self, step: int, total_steps: int | None, *, has_work: bool) -> None:
        """A start that finds its run finished leaves no record, unless it does take a step."""
        if self._writes and self._start is None:
            who = socket.gethostname(), os.getpid(), _birth(os.getpid())
            self._start, self._first_step = Start(0.0, step, total_steps, *who), step
            if has_work:
                self._write(step)
                self._files.wait()

    def is_recorded(self) -> bool:
        return 0 < self._number == self._files.last_start()

    def go_on(self, step: int) -> None:
        """Begin, or take back the end. The script may move the folder, so each write is awaited."""
        self._awaits_each = True
        if self._start is None:
            self.begin(step, None, has_work=True)
        elif self._start.outcome is not None:
            self._start = replace(self._start, outcome=None, cause=None, finished_after=None)
            self._write(step)

    def note(self, step: int) -> None:
        """Show that the start goes on. This is cheap enough for every step."""
        if self._number:
            is_due = time.monotonic() - self._written >= _BEAT_SECONDS
        else:
            is_due = self._start is not None and step > self._first_step
        if is_due:
            self._write(step)

    def finish(self, ending: Any = None) -> None:
        """A trainer has finished the run, and need not have saved at its end. `end` records it."""
        if self._start is not None:
            self._start = replace(self._start, finished_after=self._files.newest(), ending=ending)

    def end(self, step: int, outcome: Outcome, cause: str | None) -> None:
        # A forked worker may unwind its parent's stack.
        if self._number and self._start is not None and self._start.process == os.getpid():
            self._start = replace(self._start, outcome=outcome, cause=cause)
            self._write(step)
            self._files.wait()

    def _write(self, step: int) -> None:
        assert self._start is not None
        now = time.monotonic()
        longest = max(self._start.longest_silence, now - self._written if self._number else 0.0)
        self._start = replace(self._start, seen=time.time(), step=step, longest_silence=longest)
        self._number, self._written = self._number or self._files.last_start() + 1, now
        self._files.write_start(self._number, asdict(self._start))
        if self._awaits_each:
            self._files.wait()


def _birth(process: int) -> str | None:
    """The machine's boot, its space of process ids, and when the process began. None if gone."""
    with suppress(OSError, ValueError):
        state, *fields = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        # Another user's processes may be hidden, so only one's own are looked up.
        space = f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
        return None if state == b"Z" else f"{space} {int(fields[18])}"
    return None
