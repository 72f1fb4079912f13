"""Work on other threads, where no KeyboardInterrupt can reach it.

A signal's handler can raise between any two bytecodes of the main thread, also in a `finally` block
or inside `threading`. So whatever owns a descriptor, a buffer or another thread runs on a worker,
and the caller does nothing but wait. An interrupt asks the worker to stop, and is raised once the
worker has cleaned up.
"""

from __future__ import annotations

import _thread
import contextvars
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

from .memory import Scratch

Item = TypeVar("Item")
Result = TypeVar("Result")

_POLL_SECONDS = 0.05
# After so long, a further interrupt leaves a worker that is stuck in a call. It commits nothing.
_PATIENCE_SECONDS = 5.0
# At a limit on memory, a new thread can die before its first line. Then its waiter does the work.
_START_SECONDS = 2.0

_current: contextvars.ContextVar[Worker[object] | None]
_current = contextvars.ContextVar("worker", default=None)


class Cancelled(BaseException):
    """Ends the work of a caller that was interrupted. No handler of errors is meant to catch it."""


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def shielded(work: Callable[[], Result]) -> Result:
    """Do the work out of an interrupt's reach. It has ended when this returns or raises."""
    if _current.get() is not None:
        return work()
    worker = Worker(work, "tsf-call")
    try:
        worker.start()
        worker.wait()
    except BaseException:
        worker.cancel()
        raise
    return worker.result()


def check_cancelled() -> None:
    """Raise `Cancelled` if the caller whom this thread works for has been interrupted."""
    worker = _current.get()
    while worker is not None:
        if worker.cancelled:
            raise Cancelled("The call was interrupted.")
        worker = worker.parent


def sleep(seconds: float) -> None:
    """`time.sleep`, which ends early in `Cancelled`."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        check_cancelled()
        time.sleep(min(left, _POLL_SECONDS))


class _Started(threading.Event):
    """Takes the place of the event that `Thread.start` would wait for without end."""

    def wait(self, timeout: float | None = None) -> bool:
        return super().wait(_POLL_SECONDS)


class Worker(Generic[Result]):
    """Work on a thread of its own. Record the worker first, and then start it.

    It is cancelled with the worker that made it, unless it is `detached`. The interpreter waits for
    it at exit.
    """

    def __init__(
        self, work: Callable[[], Result], name: str = "tsf-save", *, detached: bool = False
    ) -> None:
        self.parent = None if detached else _current.get()
        self.cancelled = False
        self.error: BaseException | None = None
        self._work, self._name, self._context = [work], name, contextvars.copy_context()
        self._results: list[Result] = []
        self._runner: dict[None, object] = {}
        """Who does the work: None if nobody will. `setdefault` settles that in one step."""
        self._thread: threading.Thread | None = None
        self._finished = False
        self._due = math.inf
        self._running = threading.Lock()
        self._running.acquire()

    @property
    def done(self) -> bool:
        return self._finished or self._runner.get(None, self) is None

    def start(self) -> None:
        self._due = time.monotonic() + _START_SECONDS
        if sys.is_finalizing():
            self._run_here()
        elif _current.get() is not None:
            self._launch(self._run_here)
        else:
            # An interrupt in Thread's start, join or is_alive corrupts it. This is one C call.
            try:
                _thread.start_new_thread(self._supervise, ())
            except (RuntimeError, MemoryError):
                self._run_here()

    def wait(self) -> BaseException | None:
        """The work's error, if it failed. This can be interrupted, and then called again."""
        while not self.done:
            if self._running.acquire(timeout=_POLL_SECONDS):
                self._running.release()
            elif not self._runner and time.monotonic() > self._due:
                self._run_here()
        if (thread := self._thread) is not None and _current.get() is not None:
            if thread.is_alive():
                thread.join()
            self._thread = None
        return self.error

    def result(self) -> Result:
        """Wait, and give the work's result or raise its error. Call this once."""
        if self.wait() is None:
            return self._results.pop()
        try:
            assert self.error is not None
            raise self.error
        finally:
            self.error = None  # No cycle keeps the error's frames and buffers alive.

    def cancel(self) -> None:
        """Ask the work to stop, and wait until it has, whether or not it was ever started."""
        self.cancelled = True
        self._runner.setdefault(None, None)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                self.wait()
                self.error = None
                return
            except BaseException:
                if time.monotonic() > deadline:
                    raise

    def _supervise(self) -> None:
        """Start the thread and see it end. A join would enter this one in threading's table."""
        ended, has_run = threading.Lock(), False
        ended.acquire()

        def run() -> None:
            nonlocal has_run
            has_run = self._run()
            ended.release()

        self._launch(run)
        ended.acquire()
        while self._thread is not None and self._thread.is_alive():
            time.sleep(0)
        self._thread = None  # Its end runs Python code, which could swallow an interrupt.
        if has_run:
            self._finish()

    def _launch(self, run: Callable[[], object]) -> None:
        thread = threading.Thread(target=run, name=self._name, daemon=False)
        thread._started = _Started()  # type: ignore[attr-defined]
        try:
            # After the main thread has ended, a new thread is refused or is not waited for.
            if threading.main_thread().is_alive():
                with suppress(RuntimeError):
                    thread.start()
                    self._thread = thread
                    return
        except BaseException as error:
            self.error, self.cancelled = error, True
        if thread.ident is None:
            run()
        else:
            self._thread = thread

    def _run_here(self) -> None:
        if self._run():
            self._finish()

    def _finish(self) -> None:
        self._finished = True
        self._running.release()

    def _run(self) -> bool:
        """Do the work, unless it has been taken or called off."""
        if self._runner.setdefault(None, me := object()) is not me:
            return False
        try:
            self._results.append(self._context.run(self._call))
        except BaseException as error:
            self.error = self.error or error
        return True

    def _call(self) -> Result:
        token = _current.set(self)  # type: ignore[arg-type]
        try:
            check_cancelled()
            return self._work.pop()()
        finally:
            _current.reset(token)


def map_on_threads(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> list[Result]:
    """For work that mostly waits, such as requests to a server. The first error stops it."""
    if len(items) == 1:
        return [function(items[0])]
    results: dict[int, Result] = {}

    def call(number: int, scratch: Scratch) -> None:
        results[number] = function(items[number])

    OrderedPool(len(items), threads).run(call)
    return [results[number] for number in range(len(items))]


class OrderedPool:
    """Runs tasks 0 to count - 1 in rising order, on several threads.

    The first error stops them all and is raised. No thread outlives `run`, because tasks touch
    memory that only the caller keeps alive.
    """

    def __init__(self, count: int, threads: int) -> None:
        self._tasks = iter(range(count))
        self._threads = min(count, threads)
        self._turn = 0
        self._errors: list[BaseException] = []

    def run(self, task: Callable[[int, Scratch], object]) -> None:
        if self._threads > 1:
            self._changed = threading.Condition()
            shielded(lambda: self._run_on_threads(task))
            return
        scratch = Scratch()
        for number in self._tasks:
            check_cancelled()
            task(number, scratch)

    def in_turn(self, number: int, action: Callable[[], Result]) -> Result | None:
        """Run `action` after those of all earlier tasks, or not at all after an error."""
        if self._threads == 1:
            return action()
        with self._changed:
            self._changed.wait_for(lambda: self._turn == number or self._errors)
        if self._errors:
            return None
        result = action()
        with self._changed:
            self._turn += 1
            self._changed.notify_all()
        return result

    def _run_on_threads(self, task: Callable[[int, Scratch], object]) -> None:
        helpers = [Worker(lambda: self._work(task), "tsf-chunks") for _ in range(self._threads - 1)]
        try:
            for helper in helpers:
                helper.start()
        except BaseException as error:
            self._fail(error)
            for helper in helpers:
                helper.cancel()
            raise
        self._work(task)
        for helper in helpers:
            try:
                helper.result()
            except BaseException as error:
                self._fail(error)
        if self._errors:
            try:
                raise self._errors[0]
            finally:
                self._errors.clear()  # No cycle keeps the error's frames and buffers alive.

    def _work(self, task: Callable[[int, Scratch], object]) -> None:
        scratch = Scratch()
        try:
            while not self._errors:
                check_cancelled()
                with self._changed:
                    number = next(self._tasks, None)
                if number is None:
                    return
                task(number, scratch)
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._errors.append(error)
            self._changed.notify_all()
