"""Trying a request again for a bounded time, and giving up with an error that is safe to print."""

import errno
import math
import os
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

Result = TypeVar("Result")

_DEFAULT_SECONDS = 120.0
# A server that has never answered is more often a wrong address than an outage.
_UNTIL_FIRST_ANSWER_SECONDS = 10.0
_LONGEST_PAUSE_SECONDS = 5.0

_BY_STATUS = {
    401: errno.EACCES,
    403: errno.EACCES,
    404: errno.ENOENT,
    412: errno.ESTALE,
    416: errno.ERANGE,
    501: errno.ENOSYS,
}
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)

_jitter = random.SystemRandom()  # The global generator belongs to the training run.


@dataclass(frozen=True)
class Fault:
    """What a failed request means, whichever library made it."""

    code: int
    text: str
    passing: bool = False
    """Whether the same request may well work in a moment."""

    @classmethod
    def of_status(cls, status: int, text: str) -> "Fault":
        return cls(_BY_STATUS.get(status, errno.EIO), text, status in _PASSING_STATUSES)

    @classmethod
    def of(cls, error: BaseException) -> "Fault":
        """For an error that is no store's own."""
        text = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        if isinstance(error, ConnectionError | TimeoutError):
            return cls(error.errno or errno.EIO, text, passing=True)
        for kind, code in _BY_CLASS.items():
            if isinstance(error, kind):
                return cls(code, os.strerror(code))
        return cls((isinstance(error, OSError) and error.errno) or errno.EIO, text)


_BY_CLASS = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    PermissionError: errno.EACCES,
    IsADirectoryError: errno.EISDIR,
    NotImplementedError: errno.ENOSYS,
}


@dataclass
class Retries:
    """Makes the requests to one server, and repeats those that fail for a passing reason."""

    judge: Callable[[Exception], Fault]
    scrub: Callable[[str], str]
    has_answered: threading.Event = field(default_factory=threading.Event)
    """Set once the server has answered this process."""

    def __call__(self, path: str, request: Callable[[], Result], *, once: bool = False) -> Result:
        patience = 0.0 if once else _patience()
        began: float | None = None
        attempts, pause = 0, 0.05
        while True:
            try:
                result = request()
            except Exception as error:
                fault = self.judge(error)
            else:
                self.has_answered.set()
                return result
            # Out here the library's error is not chained to ours. It may hold a signed URL.
            attempts += 1
            began = time.monotonic() if began is None else began
            waited = time.monotonic() - began
            most = math.inf if self.has_answered.is_set() else _UNTIL_FIRST_ANSWER_SECONDS
            allowed = min(patience, most)
            if not fault.passing or waited >= allowed:
                text = self.scrub(fault.text).rstrip(". ")
                if fault.passing and attempts > 1:
                    text += f" (gave up after {attempts} attempts in {waited:.0f} s)"
                raise OSError(fault.code, text, path)
            time.sleep(min(pause * _jitter.uniform(0.5, 1), allowed - waited))
            pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)


def _patience() -> float:
    setting = os.environ.get("TSF_RETRY_SECONDS", "")
    try:
        seconds = float(setting or _DEFAULT_SECONDS)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError(f"TSF_RETRY_SECONDS must be a number of seconds, not {setting!r}.")
    return seconds
