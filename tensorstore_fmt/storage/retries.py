"""Which failures of a server will pass, and trying again until they have."""

from __future__ import annotations

import errno
import math
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from ..runtime.threads import sleep
from . import locks

Result = TypeVar("Result")
Causes = Sequence[BaseException]
"""A library's error, and then the errors that led to it."""

# A server that has never answered is more often a wrong address than an outage.
_UNTIL_FIRST_ANSWER_SECONDS = 10.0
_LONGEST_PAUSE_SECONDS = 5.0
_UPLOAD_ATTEMPTS = 3

_BY_STATUS = {
    401: errno.EACCES,
    403: errno.EACCES,
    404: errno.ENOENT,
    412: errno.ESTALE,
    416: errno.ERANGE,
    501: errno.ENOSYS,
}
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_BY_CLASS = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    PermissionError: errno.EACCES,
    IsADirectoryError: errno.EISDIR,
    NotImplementedError: errno.ENOSYS,
}
# An error of theirs that has no status means that no whole answer came, or no new token.
_TRANSPORTS = ("aiohttp.", "google.auth.", "http.client.", "requests.", "ssl.", "urllib3.")
_BAD_CERTIFICATE = ("SSLCertVerificationError", "CertificateError")  # From ssl and from urllib3.

_jitter = random.SystemRandom()  # The global generator belongs to the training run.


class UploadLost(OSError):
    """Nothing was committed, and the upload cannot go on. A new one may well succeed."""


def repeat_if_lost(write: Callable[[], Result]) -> Result:
    """Call `write`, which makes one file from its first byte, again after an `UploadLost`."""
    for _ in range(_UPLOAD_ATTEMPTS - 1):
        with suppress(UploadLost):
            return write()
    return write()


@dataclass(frozen=True)
class Fault:
    """What a failed request means, whichever library made it."""

    code: int
    text: str
    passing: bool = False
    """Whether the same request may well work in a moment."""

    @classmethod
    def of_status(cls, status: int, text: str) -> Fault:
        return cls(_BY_STATUS.get(status, errno.EIO), text, status in _PASSING_STATUSES)

    @classmethod
    def of(cls, causes: Causes) -> Fault:
        """The causes decide. fsspec, for one, calls any error of a web server a missing file."""
        for cause in causes:
            if type(cause).__name__ in _BAD_CERTIFICATE:
                return cls(errno.EIO, f"The server's certificate is not trusted: {cause}")
        for cause in causes:
            if status := _status_of(cause):
                message = getattr(cause, "message", "")
                return cls.of_status(status, f"The server answered with status {status}. {message}")
            is_transport = f"{type(cause).__module__}.".startswith(_TRANSPORTS)
            if is_transport or isinstance(cause, ConnectionError | TimeoutError):
                return cls(errno.EIO, f"{type(cause).__name__}: {cause}", passing=True)
        error = causes[0]
        for kind, code in _BY_CLASS.items():
            if isinstance(error, kind):
                return cls(code, os.strerror(code))
        text = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        return cls((isinstance(error, OSError) and error.errno) or errno.EIO, text)


def _status_of(error: BaseException) -> int | None:
    """aiohttp has `status`, Azure `status_code`, gcsfs `code`, and requests has a `response`."""
    for holder in error, getattr(error, "response", None):
        for name in "status", "status_code", "code":
            if (status := str(getattr(holder, name, ""))).isdecimal():
                return int(status) if 400 <= int(status) < 600 else None
    return None


def _causes(error: BaseException | None, unrelated: BaseException | None) -> Causes:
    """`unrelated` is an error that the caller was handling, which Python chains to any other."""
    causes = []
    while error is not None and error is not unrelated and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    return causes


@dataclass
class Retries:
    """Makes the requests to one server, and repeats those that fail for a passing reason."""

    judge: Callable[[Causes], Fault]
    scrub: Callable[[str], str]
    has_answered: threading.Event = field(default_factory=threading.Event)
    """Set once the server has answered this process."""

    def __call__(self, path: str, request: Callable[[], Result], *, once: bool = False) -> Result:
        """With `once`, the request is a step of an upload, and a passing fault is `UploadLost`."""
        patience, handled = locks.patience(), sys.exception()
        began: float | None = None
        attempts, pause = 0, 0.05
        while True:
            try:
                result = request()
            except Exception as error:
                fault = self.judge(_causes(error, handled) or [error])
            else:
                self.has_answered.set()
                return result
            # Out here the library's error is not chained to ours. It may hold a signed URL.
            attempts += 1
            began = time.monotonic() if began is None else began
            waited = time.monotonic() - began
            most = math.inf if self.has_answered.is_set() else _UNTIL_FIRST_ANSWER_SECONDS
            allowed = min(patience, most)
            if once or not fault.passing or waited >= allowed:
                text = self.scrub(fault.text).rstrip(". ")
                if fault.passing and attempts > 1:
                    text += f" (gave up after {attempts} attempts in {waited:.0f} s)"
                is_lost = once and fault.passing and patience
                raise (UploadLost if is_lost else OSError)(fault.code, text, path)
            sleep(min(pause * _jitter.uniform(0.5, 1), allowed - waited))
            pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)
