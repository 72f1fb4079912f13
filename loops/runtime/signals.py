"""Turning a request to stop into a flag that the loop reads between steps."""

import os
import signal
import threading
from types import FrameType, TracebackType
from typing import Any, NoReturn, Self

STOP_SIGNALS = tuple(
    signal.Signals[name] for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)
)


class Interrupted(SystemExit):
    """Training was stopped by a signal. Uncaught, it exits with status 128 + the signal.

    It is no `Exception`, so that `except Exception` cannot take a half-trained model for a
    finished one.
    """

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)

    def __str__(self) -> str:
        return f"Interrupted by {self.signal.name}"

    def __reduce__(self) -> tuple[type[Self], tuple[int]]:
        return type(self), (int(self.signal),)


class StopSignal:
    """Inside `with`, SIGTERM, SIGINT and SIGUSR1 set `requested` instead of ending the process.

    A second SIGINT raises `KeyboardInterrupt` at once. A request that the block never looked at
    raises `Interrupted` when the block ends, so that no signal is lost. Python handles signals
    on the main thread only: elsewhere no handler is set, and only `request` sets the flag.
    """

    def __init__(self) -> None:
        self._received: signal.Signals | None = None
        self._noticed = False
        self._interrupts = 0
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
        return self.received is not None

    def request(self, number: int = signal.SIGTERM) -> None:
        """Ask for a stop as that signal would, from any thread."""
        if self._received is None:
            self._received = signal.Signals(number)

    def exit(self) -> NoReturn:
        """Raise `Interrupted` for the signal that came."""
        received = self.received
        if received is None:
            raise RuntimeError("No stop was requested: call exit() only when `requested` is true.")
        raise Interrupted(received)

    def __enter__(self) -> Self:
        if self._previous:
            raise RuntimeError("This StopSignal is already in use. Make another to nest them.")
        self._owner = os.getpid()
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._put_back()
        if kind is None and self._received is not None and not self._noticed:
            self.exit()

    def _put_back(self) -> None:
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
        if number == signal.SIGINT:
            self._interrupts += 1
            if self._interrupts > 1:
                raise KeyboardInterrupt
