"""Ctrl-C at any moment of a save: no file gets wrong values, nothing writes on, and nothing hangs.

    python -m tools.drills.interrupts

KeyboardInterrupt is first raised at each line that the calling thread runs, in turn, in any
library. Then real SIGINTs come from another process, at random moments. Each time the job changes
its tensors and saves again, as a handler would.
"""

import faulthandler
import gc
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import sys
import threading
import time
import warnings
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch

import tensorstore_fmt as tsf

from . import command
from .jobs import Broken, expect, leftovers, no_complaints

HANGS_AFTER_SECONDS = 60


@dataclass(frozen=True)
class Job:
    """Every element of step s is s."""

    name: str
    size: int = 70_000
    background: bool = False
    overlap: bool = False
    incremental: bool = False
    compress: bool = False
    one_file: bool = False

    def state(self):
        return {"weights": torch.zeros(self.size), "small": torch.zeros(100), "step": 0}

    def save(self, checkpoints, directory, state, step):
        checkpoints.wait_for_copy()
        for name in ("weights", "small"):
            state[name].numpy()[:] = step  # No version counter sees this.
        state["step"] = step
        if self.one_file:
            tsf.save(state, directory / "model.tsf")
        else:
            overlap = [state["weights"]] if self.overlap else []
            checkpoints.save(step, state, self.background, overlap=overlap)

    def open(self, directory):
        return tsf.Checkpoints(directory, 3, None, self.compress, self.incremental)

    def check(self, directory, last):
        steps = []
        for path in sorted(directory.glob("*.tsf")):
            with no_complaints():
                found = tsf.load(path)
            steps.append(found["step"] if self.one_file else int(path.stem.split("-")[2]))
            extremes = (end for name in ("weights", "small") for end in found[name].aminmax())
            values = {found["step"], *map(float, extremes)}
            expect(values == {steps[-1]}, f"{path.name} holds the values {sorted(values)}")
        expect(steps[-1] >= last, f"step {last} was committed and is lost")


JOBS = [
    Job("one file", one_file=True),
    Job("one large file", 5_000_000, one_file=True),
    Job("foreground", 300_000),
    Job("background", background=True),
    Job("large, in the background", 5_000_000, background=True),
    Job("overlapped", background=True, overlap=True),
    Job("incremental", incremental=True),
    Job("incremental and compressed, in the background", 600_000, True, False, True, True),
]


def drill(root, seed, every, signals):
    """Seeds 0 to `every` - 1 each try their share of the lines."""
    counts = Counter()
    for job in JOBS:
        counts += each_line(job, root / "run", seed, every)
    chance = random.Random(seed)
    for job in itertools.islice(itertools.cycle(JOBS), signals):
        counts += real_signal(job, root / "run", chance)
    expect(counts["interrupts at a line"], "no line was interrupted")
    return counts


def each_line(job, directory, seed=0, every=1):
    counts = Counter()
    for line in itertools.count(seed % every, every):
        shutil.rmtree(directory, ignore_errors=True)
        faulthandler.dump_traceback_later(HANGS_AFTER_SECONDS, exit=True, file=sys.__stderr__)
        tracer = _Tracer(line)
        try:
            last = _interrupted(job, directory, tracer.during, steps=[2, 3])
            job.check(directory, last)
        except Broken as broken:
            raise Broken(f"{job.name}, interrupted at {tracer.place}: {broken}") from broken
        finally:
            faulthandler.cancel_dump_traceback_later()
        if tracer.place is None:
            return counts
        counts.update(["interrupts at a line", f"interrupts at a line: {job.name}"])


class _Tracer:
    def __init__(self, lines_before):
        self._left, self.place = lines_before, None

    def during(self, work):
        before = sys.gettrace()
        sys.settrace(self._trace)
        try:
            work()
        finally:
            sys.settrace(before)

    def _trace(self, frame, event, argument):
        if event == "line" and frame.f_code.co_filename != __file__:
            self._left -= 1
            if self._left == -1:
                self.place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                raise KeyboardInterrupt
        return self._trace


def real_signal(job, directory, chance):
    shutil.rmtree(directory, ignore_errors=True)
    context = multiprocessing.get_context("fork")
    ready, last = context.Event(), context.RawValue("q", 0)

    def run():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        last.value = _interrupted(job, directory, during, itertools.count(2))

    def during(work):
        try:
            ready.set()
            work()
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)

    (child := context.Process(target=run)).start()
    expect(ready.wait(HANGS_AFTER_SECONDS), f"{job.name} did not start")
    time.sleep(chance.uniform(0.001, 0.05))
    sent = 0
    # Python drops an interrupt that arrives in a finalizer, and then a user presses the key again.
    while child.is_alive() and sent < HANGS_AFTER_SECONDS:
        os.kill(child.pid, signal.SIGINT)
        sent += 1
        child.join(1)
    child.kill()
    child.join()
    expect(child.exitcode == 0, f"{job.name} hung or failed, with status {child.exitcode}")
    job.check(directory, last.value)
    return Counter({"SIGINTs": 1, f"SIGINTs: {job.name}": 1, "SIGINTs sent again": sent - 1})


def _interrupted(job, directory, during, steps):
    """Save until `during` interrupts that, and once more. Gives the last step."""
    before, state = _resources(), job.state()

    def work():
        for step in steps:
            job.save(checkpoints, directory, state, step)
        checkpoints.close()

    with _slow_writes() as writes, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "A checkpoint was dropped")
        checkpoints = job.open(directory)
        job.save(checkpoints, directory, state, 1)
        with suppress(KeyboardInterrupt):
            during(work)
        last = state["step"] + 1
        if not job.background:
            _expect_quiet(writes, before)
        try:
            job.save(checkpoints, directory, state, last)
        except tsf.Error:  # It was closed already, so the directory must be free.
            checkpoints = job.open(directory)
            job.save(checkpoints, directory, state, last)
        checkpoints.close()
        _expect_quiet(writes, before)
    expect(gc.isenabled(), "the cycle collector stayed off")
    expect(_resources() == before, "a descriptor stayed open")
    expect(job.one_file or not leftovers(directory), "files were left behind")
    expect(not list(directory.glob(".*partial")), "an unfinished file was left behind")
    return last


def _resources():
    return len(os.listdir("/proc/self/fd")), threading.active_count()


@contextmanager
def _slow_writes():
    """Each write starts late, so that one which outlives its call is seen."""
    writes = []

    def late(write, descriptor, data, *offset):
        time.sleep(0.0005)
        writes.append(len(data))
        return write(descriptor, data, *offset)

    with mock.patch.multiple(os, write=partial(late, os.write), pwrite=partial(late, os.pwrite)):
        yield writes


def _expect_quiet(writes, before):
    count = len(writes)
    time.sleep(0.003)
    # A worker that was called off before it began may still have to start, in order to end.
    deadline = time.monotonic() + 5
    while threading.active_count() > before[1] and time.monotonic() < deadline:
        time.sleep(0.001)
    expect(len(writes) == count, "it wrote after the call had ended")
    expect(threading.active_count() == before[1], "a thread outlived the call")


if __name__ == "__main__":
    command.main(drill, __doc__.partition("\n")[0], seed=0, every=1, signals=2000)
