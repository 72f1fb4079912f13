"""A run's progress bar, for a terminal."""

import os
import time
from typing import TYPE_CHECKING, TextIO

from loops import events
from loops.listeners.console import LineFormatter, scores_of_a_step, skipped, speed

if TYPE_CHECKING:
    from rich.progress import Progress

REDRAW_SECONDS = 0.25


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


class ProgressBar:
    """One bar for the whole run, below a line for each epoch.

    It is drawn between steps, a few times a second, and only then reads the loss from the device.
    """

    observer = True

    def __init__(self) -> None:
        self._formatter = LineFormatter()
        self._bar: Progress | None = None
        self._drawn = 0.0

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.RunStarted):
            self._bar = self._bar or _started_bar()
            self._bar.reset(self._bar.task_ids[0], total=event.total_steps, completed=event.step)
        if (bar := self._bar) is None:
            return
        for line in self._formatter.lines(event):
            bar.console.print(line, markup=False, highlight=False, emoji=False)
        if isinstance(event, events.StepEnded):
            if time.monotonic() - self._drawn >= REDRAW_SECONDS:
                bar.update(bar.task_ids[0], total=event._total_steps)  # None leaves it as it is.
                parts = [*scores_of_a_step(event), *skipped(event.skipped_steps)]
                self._draw(bar, event, "  ".join(parts))
        elif isinstance(event, events.ValidationStarted):
            if time.monotonic() - self._drawn >= REDRAW_SECONDS / 2:
                self._draw(bar, event, "validating")
        elif isinstance(event, events.RunEnded):
            bar.stop()
            self._bar = None

    def _draw(self, bar: "Progress", event: events.Event, status: str) -> None:
        (task,), self._drawn = bar.tasks, time.monotonic()
        bar.update(task.id, completed=event.step)
        parts = [f"step {event.step}" + (f"/{task.total}" if task.total else "")]
        if task.speed:
            parts.append(speed(task.speed))
        bar.update(task.id, description="  ".join([*parts, status]), refresh=True)


def _started_bar() -> "Progress":
    from rich import console, progress

    terminal = console.Console(stderr=True, soft_wrap=False)
    if_there_is_room = progress.BarColumn(terminal.width // 5), progress.TimeRemainingColumn()
    bar = progress.Progress(
        *(if_there_is_room if terminal.width >= 70 else ()),
        progress.TextColumn("{task.description}", markup=False),
        console=terminal,
        # A thread that redraws would take the interpreter from training, and hold locks while
        # workers are forked.
        auto_refresh=False,
        speed_estimate_period=3600,
        transient=True,
        redirect_stdout=os.isatty(1),
    )
    bar.add_task("", total=None)
    bar.start()
    bar.console.show_cursor(True)  # A run that is killed could not bring it back.
    return bar
