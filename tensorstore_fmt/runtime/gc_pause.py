"""Pausing Python's cycle collector while many small objects are made.

A tensor takes about ten objects to describe, and none is in a cycle. Every so many of them set off
a pass over all the objects of the process, which doubles the time for a file of many tensors.
"""

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pausing = threading.Lock()


@contextmanager
def paused() -> Iterator[None]:
    """Only the call that pauses it resumes it, so overlapping calls cannot prolong the pause."""
    if not gc.isenabled() or not _pausing.acquire(blocking=False):
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    if _pausing.locked():
        gc.enable()
        _pausing.release()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_resume)
