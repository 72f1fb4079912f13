"""What a run puts into the trainer, in a form that a copy or a pickle of the trainer leaves out.

A data module and a progress bar hold the trainer, so a spawned worker or `deepcopy` takes it along.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from loops.integrations.patching import replaced


def copied_as(value: Any) -> tuple[Any, ...]:
    """What `__reduce__` gives for an object whose copy is to be that of another."""
    return _itself, (value,)


def _itself(value: Any) -> Any:
    return value


def wrapped(holder: Any, name: str, around: Callable[..., Any]) -> AbstractContextManager[None]:
    """In a block, calls of a method go to `around`, with the method before their arguments."""
    return replaced(holder, **{name: _Wrapped(getattr(holder, name), around)})


class _Wrapped:
    def __init__(self, method: Callable[..., Any], around: Callable[..., Any]) -> None:
        self._method, self._around = method, around

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._around(self._method, *arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return copied_as(self._method)
