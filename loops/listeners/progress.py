"""A progress bar, for a terminal."""

from __future__ import annotations

import os
import time
from datetime import timedelta
from typing import TYPE_CHECKING, TextIO

from loops import events
from loops.listeners.lines import LineFormatter, scores

if TYPE_CHECKING:
    from rich.live import Live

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
        self._live: Live | None = None
        self._total: int | None = None
        self._first = (0, 0.0)
        """The step and the time from which the speed is measured."""
        self._drawn = 0.0

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.StepEnded):
            now = time.monotonic()
            if not self._first[1]:
                self._first = event.step, now  # The first step pays for starting up.
            if now - self._drawn >= REDRAW_SECONDS:
                self._draw(event, "  ".join(scores("", event.loss, event.metrics)))
            return
        if isinstance(event, events.RunStarted):
            self._start(event)
        if self._live is None:
            return
        for line in self._formatter.lines(event):
            self._live.console.print(line, markup=False, highlight=False, emoji=False)
        if isinstance(event, events.ValidationStarted):
            if time.monotonic() - self._drawn >= REDRAW_SECONDS / 2:
                self._draw(event, "validating")
        elif isinstance(event, events.RunEnded):
            self._live.stop()
            self._live = None

    def _start(self, event: events.RunStarted) -> None:
        from rich.console import Console
        from rich.live import Live

        self._total, self._first = event.total_steps, (event.step, 0.0)
        if self._live is None:
            # A thread that redraws would take the interpreter from training, and hold locks while
            # workers are forked.
            self._live = Live(
                console=Console(stderr=True, soft_wrap=False),
                auto_refresh=False,
                transient=True,
                redirect_stdout=os.isatty(1),
            )
            self._live.start()
            # A run that is killed could not bring the cursor back.
            self._live.console.show_cursor(True)

    def _draw(self, event: events.Event, status: str) -> None:
        from rich.progress_bar import ProgressBar as Bar
        from rich.table import Table
        from rich.text import Text

        if self._live is None:
            return
        self._drawn = now = time.monotonic()
        parts = [f"step {event.step}" + (f"/{self._total}" if self._total else "")]
        steps, seconds = event.step - self._first[0], now - self._first[1]
        if steps > 0 and self._first[1] and seconds > 0:
            speed = steps / seconds
            parts.append(f"{speed:.1f} steps/s" if speed >= 1 else f"{1 / speed:.1f} s/step")
            if self._total:
                left = max(0, self._total - event.step) / speed
                parts.append(f"{timedelta(seconds=round(left))} left")
        text = Text("  ".join([*parts, status]), no_wrap=True, overflow="ellipsis")
        row = Table.grid(padding=(0, 1))
        width = min(30, self._live.console.width - 56)
        if self._total and width >= 8:
            text.truncate(self._live.console.width - width - 1, overflow="ellipsis")
            row.add_row(Bar(self._total, event.step, width), text)
        else:
            row.add_row(text)
        self._live.update(row, refresh=True)
