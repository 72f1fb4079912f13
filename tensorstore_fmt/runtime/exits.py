"""Finishing work before the process ends, and ending with the status 1 if that fails.

A forked child of multiprocessing leaves by `os._exit`, which skips `atexit`. But it first runs the
hooks of `threading`. No hook at all is sure to run in other forked children, or in daemons.
"""

import atexit
import ctypes
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import memory

_parent_at_fork: list[object] = []
"""In a forked child: what `_parent` gave at the fork. multiprocessing changes that afterwards."""


def at_exit(finish: Callable[[], None]) -> None:
    """Call `finish` at the end of this process, and of each forked child that `can_wait`."""
    atexit.register(_at_exit, finish)
    with suppress(RuntimeError):  # The main thread has ended already.
        threading._register_atexit(_at_exit_of_child, finish)  # type: ignore[attr-defined]


def can_wait() -> bool:
    """Whether this process can be relied on to run `at_exit`'s functions from now on."""
    if (parent := _parent()) is None:
        return not _parent_at_fork
    # A daemon, such as a Pool's worker, is killed as soon as its parent has had the result.
    is_daemon = sys.modules["multiprocessing"].current_process().daemon
    return not is_daemon and parent not in _parent_at_fork and threading.main_thread().is_alive()


def _parent() -> Any:
    """None unless multiprocessing has started this process, or one that it was forked from."""
    module = sys.modules.get("multiprocessing.process")
    return module and module.parent_process()


def _note_fork() -> None:
    _parent_at_fork[:] = [_parent()]


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)


def _at_exit_of_child(finish: Callable[[], None]) -> None:
    if _parent() is None or not can_wait():
        return
    try:
        finish()
    except Exception as failure:
        _report(failure)
        raise SystemExit(1) from None


def _at_exit(finish: Callable[[], None]) -> None:
    """No scheduler must take a lost checkpoint for a success."""
    try:
        finish()
    except Exception as failure:
        # Python ignores errors at exit, and `os._exit` skips other libraries' exit handlers. So
        # where it can, the C library sets the status, once Python has done all that.
        pointer = ctypes.c_void_p
        if register := memory.linux_call("__cxa_atexit", pointer, pointer, pointer):
            register(ctypes.cast(ctypes.CDLL(None)._exit, pointer), 1, None)
            raise
        try:
            _report(failure)
        finally:
            os._exit(1)


def _report(failure: Exception) -> None:
    traceback.print_exception(failure)
    sys.stdout.flush()
    sys.stderr.flush()
