"""What it takes to hook into another library's private parts."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


@contextmanager
def replaced(holder: object, **values: Any) -> Iterator[None]:
    """Give an object other attributes for the length of a block."""
    own = vars(holder)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            del own[name]
        own.update(before)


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


def copied_as(value: Any) -> tuple[Any, ...]:
    """What `__reduce__` gives for an object whose copy is to be that of another.

    A data module and a progress bar hold Lightning's trainer, so a spawned worker or `deepcopy`
    takes that along. What a run has put into it must stay behind.
    """
    return _itself, (value,)


def _itself(value: Any) -> Any:
    return value
