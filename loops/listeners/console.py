"""Plain lines about a run, for a batch job's log."""

from __future__ import annotations

import math
import os
import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from loops import events
from loops.listeners.files import LogFile, append
from loops.listeners.scalars import checked_interval

_STEP = re.compile(rb"(?:^|  )step (\d+)(?:/\d+)?  ")


class LogLines(LogFile):
    """Prints a line after every so many steps, every validation and every epoch.

    A step's line has the total, the speed and the time left.

    Args:
        every_steps: The steps between lines.
        path: A file to write to, in place of standard error. When a run goes back to a snapshot,
            the lines of later steps are taken out of it, so that it shows each step once. Another
            run's log at the path is renamed, as from train.log to train.run-1.log.
    """

    def __init__(self, every_steps: int = 100, path: str | os.PathLike[str] | None = None) -> None:
        super().__init__("" if path is None else path)
        self._every_steps = checked_interval(every_steps, "LogLines")
        self._has_file = path is not None
        self._formatter = LineFormatter()
        self._unwritten: list[str] = []
        self._total_steps: int | None = None
        self._first: tuple[int, float] | None = None
        """This start's first step, and when it ended. Warming up would spoil the speed."""
        self._repeated: set[str] | None = None
        """The file's lines of the start's step, once those of later steps have been taken out."""

    def __call__(self, event: events.Event) -> None:
        if self._has_file:
            super().__call__(event)
        elif type(event) is events.StepEnded and self._first and event.step % self._every_steps:
            self._formatter.skipped_steps = event.skipped_steps  # Most events are such steps.
        else:
            for line in self._lines(event):
                show(line)

    def _lines(self, event: events.Event) -> list[str]:
        lines = self._formatter.lines(event)
        if isinstance(event, events.RunStarted):
            self._total_steps, self._first = event.total_steps, None
        if not isinstance(event, events.StepEnded):
            return lines
        first = self._first = self._first or (event.step, time.monotonic())
        if event.step % self._every_steps:
            return lines
        total = event._total_steps or self._total_steps  # A job learns it from its loader.
        total = total and max(total, event.step)
        parts = [f"step {event.step}" + (f"/{total}" if total else "")]
        parts += scores_of_a_step(event)
        parts += [f"lr {event.learning_rate:.3g}"] * (not math.isnan(event.learning_rate))
        if (norm := event.gradient_norm) is not None:
            parts.append(f"grad norm {number(norm)}")
        parts += skipped(event.skipped_steps)
        if event.step > first[0] and (seconds := time.monotonic() - first[1]):
            parts.append(speed(rate := (event.step - first[0]) / seconds))
            if total:
                parts.append(f"{timedelta(seconds=round((total - event.step) / rate))} left")
        return ["  ".join(parts)]

    def _hear(self, event: events.Event) -> None:
        if isinstance(event, events.RunStarted):
            self._unwritten, self._repeated = [], None
        self._unwritten += self._lines(event)

    def _write(self) -> None:
        if self._repeated is None:
            self._repeated = _rewind(self._file(), self._start.step) if self._number else set()
        elif not self._unwritten:
            return
        text = "".join(f"{line}\n" for line in self._unwritten if line not in self._repeated)
        append(self._file(), text.encode(errors="backslashreplace"))
        self._unwritten = []

    def _last_step(self, path: Path) -> int | None:
        found = map(_STEP.search, path.read_bytes().splitlines())
        return max((int(step[1]) for step in found if step), default=None)


def show(line: str) -> None:
    with suppress(OSError):  # Standard error may be a file on a full disk.
        print(line, file=sys.stderr, flush=True)


def _rewind(path: Path, step: int) -> set[str]:
    """Remove the lines of steps after `step`, and return that step's.

    A snapshot may come before or after its step's validation, so that may be run again.
    """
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
    return {
        line.decode(errors="replace").rstrip()
        for line, at in zip(lines, steps, strict=True)
        if at == step
    }


def line_for(event: events.Event, total_epochs: int | None, skipped_steps: int) -> str | None:
    match event:
        case events.RunStarted(finished=True):
            return f"Already finished, at step {event.step}: {event.resumed_from}"
        case events.RunStarted(resumed_from=str()):
            epoch = _epoch(event.epoch, event.phase, total_epochs)
            return f"Resumed at step {event.step}, {epoch}, from {event.resumed_from}"
        case events.EpochEnded(row=row):
            parts = [_epoch(row.epoch, event.phase, total_epochs), f"step {event.step}"]
            parts += scores("", row.training_loss_or_nan, row.training_metrics)
            if row.validation_loss is not None:
                parts += scores("val ", row.validation_loss, row.validation_metrics)
            if row.ema_validation_loss is not None:
                parts += scores("ema ", row.ema_validation_loss, row.ema_validation_metrics)
            if row.learning_rate is not None:
                parts.append(f"lr {row.learning_rate:.3g}")
            return "  ".join([*parts, *skipped(skipped_steps)])
        case events.RunEnded(weights=str(weights), score=score):
            parts = [f"val {name} {number(value)}" for name, value in (score or {}).items()]
            ending = f"step {event.step}  finished with {weights}"
            return "  ".join([ending, *parts, *skipped(skipped_steps)])
        case events.PhaseEnded(reason=reason) if reason not in ("epochs", "steps"):
            return f"The {_PHASES[event.phase]} phase ended at step {event.step}: {reason}"
    return None


class LineFormatter:
    """Turns events into lines. A validation at an epoch's end is part of that epoch's line."""

    def __init__(self) -> None:
        self._total_epochs: int | None = None
        self._validations: list[events.ValidationEnded] = []
        self.skipped_steps = 0

    def lines(self, event: events.Event) -> list[str]:
        if isinstance(event, events.StepEnded):
            self.skipped_steps = event.skipped_steps
            return []
        if isinstance(event, events.StepStarted) and not self._validations:
            return []
        lines = []
        if isinstance(event, events.RunStarted):
            self._total_epochs, self._validations = event.total_epochs, []
            self.skipped_steps = event.skipped_steps
        elif isinstance(event, events.ValidationEnded):
            self._validations.append(event)
        elif isinstance(event, events.EpochEnded) or getattr(event, "finished", False):
            self._validations = []
        elif self._validations and isinstance(event, events.StepStarted | events.RunEnded):
            parts = [f"step {self._validations[0].step}"]
            for done in self._validations:
                parts += scores(
                    "ema " if done.weights == "ema" else "val ", done.loss, done.metrics
                )
            lines, self._validations = ["  ".join(parts)], []
        line = line_for(event, self._total_epochs, self.skipped_steps)
        return lines if line is None else [*lines, line]


def scores(prefix: str, loss: float, metrics: Mapping[str, float]) -> list[str]:
    return [f"{prefix}{name} {number(value)}" for name, value in {"loss": loss, **metrics}.items()]


def scores_of_a_step(event: events.StepEnded) -> list[str]:
    """A hand-written loop may log no loss."""
    values = ({"loss": event.loss} if event._has_loss else {}) | event.metrics
    return [f"{name} {number(value)}" for name, value in values.items()]


def speed(steps_a_second: float) -> str:
    return (
        f"{steps_a_second:.1f} steps/s"
        if steps_a_second >= 1
        else f"{1 / steps_a_second:.1f} s/step"
    )


def skipped(count: int) -> list[str]:
    return [f"skipped {count}"] * bool(count)


def number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 0.001 <= abs(value) < 10_000 else f"{value:.3e}"


_PHASES = {"simple": "simple", "swa": "SWA"}


def _epoch(epoch: int, phase: str, total: int | None) -> str:
    """People count epochs from 1."""
    return (
        f"epoch {epoch + 1}"
        + (f"/{max(total, epoch + 1)}" if total else "")
        + " (SWA)" * (phase == "swa")
    )
