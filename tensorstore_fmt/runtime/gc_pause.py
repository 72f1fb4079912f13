"""Pausing Python's cycle collector while many small objects are made.

A tensor takes about ten objects to describe, and none is in a cycle. Every so many of them set off
a pass over all the objects of the process, which doubles the time for a file of many tensors.
"""

import gc
import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_pausing: dict[None, object] = {}
"""The call that has paused it. Only that resumes it, so overlapping calls cannot prolong it."""


def paused(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        me = object()
        # An interrupt can skip either of the two `finally` blocks, but not both.
        try:
            try:
                if gc.isenabled() and _pausing.setdefault(None, me) is me:
                    gc.disable()
                return function(*args, **kwargs)
            finally:
                _resume(me)
        finally:
            _resume(me)

    return call


def _resume(caller: object) -> None:
    if caller is not None and _pausing.get(None) is caller:
        gc.enable()
        _pausing.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: _resume(_pausing.get(None)))
