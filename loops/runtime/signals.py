"""Turning a request to stop into a flag that the loop reads between steps."""

import _thread
import os
import signal
import threading
import time
from types import FrameType, TracebackType
from typing import Any, NoReturn, Self

from torch.utils.data._utils import signal_handling

from loops.runtime.ending import cut_short

_WATCH: Any = signal_handling

STOP_SIGNALS = tuple(
    signal.Signals[name]
    for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP")
    if hasattr(signal, name)
)
STUCK_SECONDS = 2.0
_LATE_SIGNAL_SECONDS = 0.5


class _Reading:
    """Marks a wait for data, which may never end and which a second signal can abandon."""

    since: float | None = None

    def __enter__(self) -> None:
        self.since = time.monotonic()

    def __exit__(self, *error: object) -> None:
        self.since = None


reading = _Reading()


class Interrupted(SystemExit):
    """Training was stopped by a signal. Uncaught, it exits with status 128 + the signal.

    It is no `Exception`, so that `except Exception` cannot take a half-trained model for a
    finished one. After Ctrl-C, it is also a `KeyboardInterrupt`.
    """

    def __new__(cls, number: int) -> Any:
        return super().__new__(_ByCtrlC if number == signal.SIGINT else cls)

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)

    def _plain(self) -> "Interrupted":
        """The same, but no `KeyboardInterrupt`, which Lightning would turn into the status 1."""
        (plain := SystemExit.__new__(Interrupted)).__init__(self.signal)  # type: ignore[misc]
        return plain

    def __str__(self) -> str:
        return f"Interrupted by {self.signal.name}"

    def __reduce__(self) -> tuple[type[Self], tuple[int]]:
        return type(self), (int(self.signal),)


class _ByCtrlC(Interrupted, KeyboardInterrupt):
    pass


class StopSignal:
    """Inside `with`, a stop signal sets `requested` instead of ending the process.

    The signals are SIGTERM, SIGINT, SIGUSR1 and, unless it is ignored, SIGHUP. The handler that the
    script had set for one runs when the block ends, and so after the save. Loader workers that die
    of the same signal raise no error until they are asked for a batch.

    A second SIGINT raises `KeyboardInterrupt` at once. A scheduler and a launcher often each send
    SIGTERM, so a second of the other signals lets the step finish too. It raises `Interrupted` only
    in a `ResumableLoader` that goes on waiting for a batch for two seconds.

    A request that the block never looked at raises `Interrupted` when the block ends, so that no
    signal is lost. Python handles signals on the main thread only: elsewhere no handler is set,
    and only `request` sets the flag.
    """

    def __init__(self) -> None:
        self._received: signal.Signals | None = None
        self._noticed = False
        self._came: list[int] = []
        self._terminals: list[int] = []
        self._stuck = False
        self._previous: dict[int, Any] = {}
        self._owner = os.getpid()

    @property
    def received(self) -> signal.Signals | None:
        """The first signal that came, if one has."""
        received = self._received
        if received is not None:
            self._noticed = True
        return received

    @property
    def requested(self) -> bool:
        """Whether a signal has come, or `request` has been called."""
        return self.received is not None

    def request(self, number: int = signal.SIGTERM) -> None:
        """Ask for a stop, from any thread.

        Args:
            number: The signal to act as.
        """
        if self._received is None:
            self._received = signal.Signals(number)

    def exit(self) -> NoReturn:
        """End the program for the signal that came.

        Raises:
            Interrupted: If a stop was requested.
            RuntimeError: If none was.
        """
        received = self.received
        if received is None:
            raise RuntimeError("No stop was requested: call exit() only when `requested` is true.")
        cut_short(Interrupted(received))
        raise Interrupted(received)

    def __enter__(self) -> Self:
        if self._previous:
            raise RuntimeError("This StopSignal is already in use. Make another to nest them.")
        self._owner = os.getpid()
        if threading.current_thread() is threading.main_thread():
            self._terminals = list(filter(os.isatty, (1, 2)))
            for number in STOP_SIGNALS:
                if number.name != "SIGHUP" or signal.getsignal(number) is not signal.SIG_IGN:
                    self._previous[number] = signal.signal(number, self._handle)
            self._check_workers = _WATCH._error_if_any_worker_fails
            _WATCH._error_if_any_worker_fails = self._check_workers_unless_stopping
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        handlers = dict(self._previous)
        self._put_back()
        for number in dict.fromkeys(filter(None, [self._received, *self._came])):
            handler = handlers.get(number)
            if callable(handler) and handler is not signal.default_int_handler:
                handler(number, None)
        if kind is None and self._received is not None and not self._noticed:
            self.exit()

    def _check_workers_unless_stopping(self) -> None:
        """torch calls this on SIGCHLD, and would raise wherever the main thread happens to be."""
        try:
            self._check_workers()
        except RuntimeError:
            # A scheduler signals a job's processes one by one, so the workers may be first.
            deadline = time.monotonic() + _LATE_SIGNAL_SECONDS
            while self._received is None and time.monotonic() < deadline:
                time.sleep(0.01)
            if self._received is None:
                raise

    def _put_back(self) -> None:
        if self._previous:
            _WATCH._error_if_any_worker_fails = self._check_workers
        while self._previous:
            number, handler = self._previous.popitem()
            # None stands for a handler that was set from C, which Python cannot set again.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._owner:
            # A forked child has no loop that reads the flag, and its parent may be ending it.
            self._put_back()
            signal.raise_signal(number)
            return
        self.request(number)
        self._came.append(number)
        # After a hang-up, any line that is printed to the terminal would raise before the save.
        for lost in (one for one in self._terminals if not os.isatty(one)):
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), lost)
        if number == signal.SIGINT and self._came.count(number) > 1:
            raise KeyboardInterrupt
        if self._stuck and reading.since is not None:
            self._stuck = False
            name = signal.Signals(number).name
            os.write(
                2, f"Stopped by {name} while waiting for data, with no new snapshot.\n".encode()
            )
            self.exit()
        if len(self._came) == 2:
            # A Thread takes locks that the interrupted code may hold.
            _thread.start_new_thread(self._watch_reads, (number, time.monotonic()))

    def _watch_reads(self, number: int, began: float) -> None:
        while self._previous and not self._noticed:
            since = reading.since
            if since is not None and time.monotonic() - max(since, began) > STUCK_SECONDS:
                self._stuck = True
                if hasattr(signal, "pthread_kill"):
                    signal.pthread_kill(threading.main_thread().ident or 0, number)
                else:
                    _thread.interrupt_main(signal.Signals(number))
                return
            time.sleep(0.05)


class RunSignals(StopSignal):
    """`StopSignal` for a checkpointer, which also asks from other threads."""

    def peek(self) -> int:
        """The signal's number or 0, without taking it as seen."""
        return self._received or 0

    def count(self) -> int:
        return len(self._came)
