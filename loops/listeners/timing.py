"""Listeners that measure a run: the time that its parts take, its memory, and profiler traces."""

import mmap
import os
import sys
import time
from pathlib import Path

import torch

from loops import events
from loops.listeners.console import show
from loops.listeners.files import LogFolder
from loops.listeners.scalars import checked_interval
from loops.metrics import Recorder

MIB = 2**20


class Timing:
    """Records the milliseconds of each "step", wait for "data", "validation" and "snapshot".

    These are times on the host. A GPU works behind it, so there a step's time is right only on
    average.

    Args:
        recorder: The `Recorder` to use. By default it makes one, which is its attribute `recorder`.
        quiet: Do not print the summary when the run ends.
    """

    observer = True

    def __init__(self, recorder: Recorder | None = None, *, quiet: bool = False) -> None:
        self.recorder = Recorder() if recorder is None else recorder
        self._quiet = quiet
        self._last = self._validating = time.perf_counter()

    def __call__(self, event: events.Event) -> None:
        now = time.perf_counter()
        match event:
            case events.StepStarted():
                self.recorder.record("data", 1000 * (now - self._last), "ms")
            case events.StepEnded():
                self.recorder.record("step", 1000 * (now - self._last), "ms")
            case events.ValidationEnded():
                self.recorder.record("validation", 1000 * (now - self._validating), "ms")
            case events.ValidationStarted():
                self._validating = now
            case events.SnapshotEnded():
                self.recorder.record("snapshot", 1000 * event.seconds, "ms")
            case events.RunEnded() if not self._quiet and self.summary():
                show(self.summary())
        self._last = now

    def summary(self) -> str:
        """Sum up the times.

        Returns:
            A line for each kind, with its median (P50) and its P90.
        """
        return "\n".join(
            f"{name} time: P50 {self.recorder.percentile(name, 50):.2f} ms, "
            f"P90 {self.recorder.percentile(name, 90):.2f} ms"
            for name in ("step", "data", "validation", "snapshot")
            if self.recorder.records(name)
        )


class Memory:
    """Records "host memory" and, on CUDA, "device memory" and its peak, in MiB.

    Host memory is this process's resident set: the current one on Linux, and its peak on macOS. It
    is not recorded on Windows.

    Args:
        recorder, quiet: As for `Timing`.
        every_steps: The steps between measurements. There is also one when the run ends.
    """

    observer = True

    def __init__(
        self, recorder: Recorder | None = None, *, every_steps: int = 100, quiet: bool = False
    ) -> None:
        self.recorder = Recorder() if recorder is None else recorder
        self._every_steps = checked_interval(every_steps, "Memory")
        self._quiet = quiet
        self._device = torch.device("cpu")

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.RunStarted):
            self._device = event.device
        elif isinstance(event, events.StepEnded) and event.step % self._every_steps == 0:
            self._measure()
        elif isinstance(event, events.RunEnded):
            self._measure()
            if not self._quiet and self.summary():
                show(self.summary())

    def summary(self) -> str:
        """Sum up the measurements.

        Returns:
            A line for each kind of memory, with its highest value.
        """
        return "\n".join(
            f"{name}: at most {self.recorder.percentile(name, 100):.0f} MiB"
            for name in ("host memory", "peak device memory")
            if self.recorder.records(name)
        )

    def _measure(self) -> None:
        sizes = {"host memory": _resident_bytes()}
        if self._device.type == "cuda":
            sizes["device memory"] = torch.cuda.memory_allocated(self._device)
            sizes["peak device memory"] = torch.cuda.max_memory_allocated(self._device)
        for name, size in sizes.items():
            if size is not None:
                self.recorder.record(name, size / MIB, "MiB")


def _resident_bytes() -> int | None:
    if sys.platform == "linux":
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    elif sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    else:
        return None


class Profiler(LogFolder):
    """Writes traces of torch's profiler, for Perfetto or Chrome.

    Args:
        directory: Where the files `step-N.json` go. If it has another run's, this run's go to a
            subfolder.
        every_steps: One step in so many is traced.
    """

    _KIND, _PATTERN = "profiler", "step-*.json"

    def __init__(self, directory: str | os.PathLike[str], every_steps: int = 1000) -> None:
        super().__init__(directory)
        self._every_steps = checked_interval(every_steps, "Profiler")
        self._profile: torch.profiler.profile | None = None
        self._unwritten: tuple[int, torch.profiler.profile] | None = None

    def _hear(self, event: events.Event) -> None:
        if isinstance(event, events.StepStarted):
            if (event.step + 1) % self._every_steps == 0:
                self._profile = torch.profiler.profile(record_shapes=True, acc_events=True)
                self._profile.start()
        elif self._profile is not None:
            # Anything but the step's end means that the step failed.
            profile, self._profile = self._profile, None
            profile.stop()
            if isinstance(event, events.StepEnded):
                self._unwritten = event.step, profile

    def _write(self) -> None:
        if self._unwritten is not None:
            # torch exports a trace only once.
            (step, profile), self._unwritten = self._unwritten, None
            profile.export_chrome_trace(str(self._folder / f"step-{step}.json"))
