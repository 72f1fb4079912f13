"""Work on other threads: one job in the background, or numbered tasks in a worker pool."""

import contextvars
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from .memory import Scratch


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class BackgroundThread:
    """Work on a thread of its own. That is no daemon, so the interpreter waits for it at exit."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self._done = threading.Event()
        self.error: BaseException | None = None
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._run,), name="tsf-save", daemon=False
        )
        # After the main thread has ended, a new thread is refused or is not waited for.
        if threading.main_thread().is_alive():
            with suppress(RuntimeError):
                self._thread.start()
                return
        self._run()

    @property
    def done(self) -> bool:
        return self._done.is_set()

    def _run(self) -> None:
        try:
            work, self._work = self._work, None
            assert work is not None
            work()
        except BaseException as error:
            self.error = error
        finally:
            self._done.set()

    def wait(self) -> BaseException | None:
        self._done.wait()  # Unlike a join, this can be interrupted and then tried again.
        if self._thread.ident is not None:
            self._thread.join()
        return self.error

    def finish(self) -> None:
        """Wait, and raise the work's error if it failed."""
        if (error := self.wait()) is not None:
            raise error


class OrderedPool:
    """Runs tasks 0 to count - 1 in rising order, on the calling thread and on helpers.

    The first error stops them all and is raised. No helper outlives `run`, even after a
    KeyboardInterrupt, because tasks touch memory that only the caller keeps alive.
    """

    def __init__(self, count: int, threads: int) -> None:
        self._tasks = iter(range(count))
        self._threads = min(count, threads)
        self._changed = threading.Condition()
        self._turn = self._helping = 0
        self._errors: list[BaseException] = []

    def run(self, task: Callable[[int, Scratch], None]) -> None:
        helpers = []
        try:
            for _ in range(self._threads - 1):
                helper = threading.Thread(target=self._help, args=(task,), name="tsf-chunks")
                try:
                    helper.start()
                except RuntimeError:
                    break  # Python 3.12 starts no thread during exit. The rest do the work.
                helpers.append(helper)
            self._work(task)
        except BaseException as error:
            self._fail(error)
        # An interrupted Thread.join forgets that the thread still runs, so count them instead.
        while self._helping:
            try:
                with self._changed:
                    self._changed.wait_for(lambda: not self._helping)
            except BaseException as error:
                self._fail(error)
        for helper in helpers:
            helper.join()
        if self._errors:
            first = self._errors[0]
            self._errors[:] = [Exception()]  # No cycle keeps the error's frames and buffers alive.
            try:
                raise first
            finally:
                del first

    def _help(self, task: Callable[[int, Scratch], None]) -> None:
        with self._changed:
            self._helping += 1
        self._work(task)
        with self._changed:
            self._helping -= 1
            self._changed.notify_all()

    def in_turn(self, number: int, action: Callable[[], None]) -> None:
        """Run `action` after those of all earlier tasks, or not at all after an error."""
        with self._changed:
            self._changed.wait_for(lambda: self._turn == number or self._errors)
        if not self._errors:
            action()
            with self._changed:
                self._turn += 1
                self._changed.notify_all()

    def _work(self, task: Callable[[int, Scratch], None]) -> None:
        scratch = Scratch()
        try:
            while not self._errors:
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
