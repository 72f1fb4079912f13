"""Doing something once the script has ended, which means that it exits with status 0."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn


@dataclass
class _Script:
    actions: list[Callable[[], object]] = field(default_factory=list)
    is_cut_short: bool = False


_scripts: dict[int, _Script] = {}
"""By process, since a forked child has its parent's."""


def once_it_has_ended(action: Callable[[], object]) -> None:
    if os.getpid() not in _scripts:
        _scripts[os.getpid()] = _Script()
        _note_exits()
        if multiprocessing.parent_process() is None:
            atexit.register(_end, os.getpid())
        else:  # Such a process ends without Python's exit handlers.
            multiprocessing.util.Finalize(None, _end, (os.getpid(),), exitpriority=-1)
    _scripts[os.getpid()].actions.append(action)


def cut_short() -> None:
    """A signal has stopped a run. A script that then exits with 0 means to be started again."""
    _scripts.get(os.getpid(), _Script()).is_cut_short = True


def _note_exits() -> None:
    """Python tells its exit handlers of an exception, but not of the status given to `sys.exit`."""
    stock = sys.exit

    def exit(status: Any = None, /) -> NoReturn:
        _scripts.get(os.getpid(), _Script()).is_cut_short |= bool(status)
        stock(status)

    sys.exit = exit


def _end(process: int) -> None:
    error = sys.exception()  # That of multiprocessing's child, which is still being handled.
    has_failed = error is not None and bool(getattr(error, "code", True))
    has_failed |= hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    if process == os.getpid() and not (has_failed or _scripts[process].is_cut_short):
        for action in _scripts[process].actions:
            with suppress(Exception):  # The script may have removed the directory.
                action()
