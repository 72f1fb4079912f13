"""What a run prints: plain lines for a batch job's log, and a progress bar for a terminal."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from loops import events
from loops.listeners.scalars import checked_interval

_STEP = re.compile(rb"(?:^|  )step (\d+)  ")


class LogLines:
    """Prints a line after every so many steps, every validation and every epoch.

    Args:
        every_steps: The steps between lines.
        path: A file to write to, in place of standard error. When a run goes back to a snapshot,
            the lines of later steps are taken out of it, so that it shows each step once.
    """

    observer = True

    def __init__(self, every_steps: int = 100, path: str | os.PathLike[str] | None = None) -> None:
        self._every_steps = checked_interval(every_steps, "LogLines")
        self._path = None if path is None else Path(path)
        self._formatter = LineFormatter()
        self._written: set[str] = set()

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.StepEnded):
            if event.step % self._every_steps == 0:
                parts = scores("", event.loss, event.metrics)
                self._write(f"step {event.step}  {'  '.join(parts)}  lr {event.learning_rate:.3g}")
            return
        if isinstance(event, events.RunStarted) and self._path is not None:
            self._written = _rewind(self._path, event.step)
        for line in self._formatter.lines(event):
            self._write(line)

    def _write(self, line: str) -> None:
        if self._path is None:
            print(line, file=sys.stderr, flush=True)
        elif line not in self._written:
            with self._path.open("a", encoding="utf-8") as file:
                print(line, file=file)


def _rewind(path: Path, step: int) -> set[str]:
    """Remove the lines of steps after `step`, and return that step's.

    A snapshot may come before or after its step's validation, so that may be run again.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.is_file():
        return set()
    lines = path.read_bytes().splitlines(keepends=True)
    steps = [int(found[1]) if (found := _STEP.search(line)) else -1 for line in lines]
    first = next((index for index, at in enumerate(steps) if at > step), len(lines))
    # Lines without a step stay, since they may be someone else's.
    later = zip(lines[first:], steps[first:], strict=True)
    kept = b"".join(line for line, at in later if at <= step)
    with path.open("r+b") as file:
        file.seek(sum(map(len, lines[:first])))
        file.write(kept)
        file.truncate()
    return {line.decode().rstrip() for line, at in zip(lines, steps, strict=True) if at == step}


def line_for(event: events.Event, total_epochs: int | None) -> str | None:
    match event:
        case events.RunStarted(finished=True):
            return f"Already finished, at step {event.step}: {event.resumed_from}"
        case events.RunStarted(resumed_from=str()):
            epoch = _epoch(event.epoch, event.phase, total_epochs)
            return f"Resumed at step {event.step}, {epoch}, from {event.resumed_from}"
        case events.EpochEnded(row=row):
            parts = [_epoch(row.epoch, event.phase, total_epochs), f"step {event.step}"]
            parts += scores("", row.training_loss, row.training_metrics)
            if row.validation_loss is not None:
                parts += scores("val ", row.validation_loss, row.validation_metrics)
            if row.ema_validation_loss is not None:
                parts += scores("ema ", row.ema_validation_loss, {})
            if row.learning_rate is not None:
                parts.append(f"lr {row.learning_rate:.3g}")
            return "  ".join(parts)
        case events.PhaseEnded(reason=reason) if reason not in ("epochs", "steps"):
            return f"The {_PHASES[event.phase]} phase ended at step {event.step}: {reason}"
    return None


class LineFormatter:
    """Turns events into lines. A validation at an epoch's end is part of that epoch's line."""

    def __init__(self) -> None:
        self._total_epochs: int | None = None
        self._validations: list[events.ValidationEnded] = []

    def lines(self, event: events.Event) -> list[str]:
        if isinstance(event, events.StepStarted) and not self._validations:
            return []
        lines = []
        if isinstance(event, events.RunStarted):
            self._total_epochs, self._validations = event.total_epochs, []
        elif isinstance(event, events.ValidationEnded):
            self._validations.append(event)
        elif isinstance(event, events.EpochEnded):
            self._validations = []
        elif self._validations and isinstance(event, events.StepStarted | events.RunEnded):
            parts = [f"step {self._validations[0].step}"]
            for done in self._validations:
                parts += scores(
                    "ema " if done.weights == "ema" else "val ", done.loss, done.metrics
                )
            lines, self._validations = ["  ".join(parts)], []
        line = line_for(event, self._total_epochs)
        return lines if line is None else [*lines, line]


def scores(prefix: str, loss: float, metrics: Mapping[str, float]) -> list[str]:
    return [f"{prefix}{name} {number(value)}" for name, value in {"loss": loss, **metrics}.items()]


def number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 0.001 <= abs(value) < 10_000 else f"{value:.3e}"


_PHASES = {"simple": "simple", "swa": "SWA"}


def _epoch(epoch: int, phase: str, total: int | None) -> str:
    """People count epochs from 1."""
    return f"epoch {epoch + 1}" + (f"/{total}" if total else "") + " (SWA)" * (phase == "swa")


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
