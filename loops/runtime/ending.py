"""Doing something once the script has ended, which means that it exits with status 0."""

import atexit
import builtins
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
    actions: list[Callable[[BaseException | None], object]] = field(default_factory=list)
    cause: BaseException | None = None
    """What has cut it short, where Python does not tell its exit handlers."""


_scripts: dict[int, _Script] = {}
"""By process, since a forked child has its parent's."""


def at_its_end(action: Callable[[BaseException | None], object]) -> None:
    """The action gets what has cut the script short, or None if it has ended."""
    if os.getpid() not in _scripts:
        _scripts[os.getpid()] = _Script()
        _note_exits()
        if multiprocessing.parent_process() is None:
            atexit.register(_end, os.getpid())
        else:  # Such a process ends without Python's exit handlers.
            multiprocessing.util.Finalize(None, _end, (os.getpid(),), exitpriority=-1)
    _scripts[os.getpid()].actions.append(action)


def once_it_has_ended(action: Callable[[], object]) -> None:
    at_its_end(lambda cause: cause is None and action())


def cut_short(cause: BaseException) -> None:
    """A signal has stopped a run. A script that then exits with 0 means to be started again."""
    script = _scripts.get(os.getpid(), _Script())
    if script.cause is None or type(cause) is not SystemExit:  # A signal says more than a status.
        script.cause = cause


def _note_exits() -> None:
    """Python tells its exit handlers of an exception, but not of the status given to `exit`.

    Nothing shows the status of a bare `raise SystemExit(1)`, so that counts as an end.
    """
    sys.exit = _noting(sys.exit)
    for name in {"exit", "quit"} & vars(builtins).keys():
        setattr(builtins, name, _noting(getattr(builtins, name)))


def _noting(stock: Callable[[Any], NoReturn]) -> Callable[..., NoReturn]:
    def exit(code: Any = None) -> NoReturn:
        if code:
            cut_short(SystemExit(code))
        stock(code)

    return exit


def cause_so_far() -> BaseException | None:
    """What is cutting the script short, if anything is."""
    error = sys.exception()  # In an exit handler, that of multiprocessing's child.
    error = error if getattr(error, "code", True) else None
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    return error or uncaught or _scripts.get(os.getpid(), _Script()).cause


def _end(process: int) -> None:
    cause = cause_so_far()
    for action in _scripts[process].actions if process == os.getpid() else ():
        with suppress(Exception):  # The script may have removed the directory.
            action(cause)
