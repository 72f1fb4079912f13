"""Reading from a run whose retention may remove the files meanwhile."""

import errno
from collections.abc import Callable, Sequence
from typing import TypeVar

from .. import storage
from ..errors import MissingFile
from ..storage import Location
from ..storage.local import LocalStore, is_stream
from . import history

Result = TypeVar("Result")

_ATTEMPTS = 20


def again_if_overtaken(
    work: Callable[[], Result], sources: Sequence[Location], target: Location
) -> Result:
    """Repeat work that opens the sources and commits the target, while their files vanish.

    It ends when no run has moved on since the last failure, for then pruning is not the cause.
    """
    store, path = storage.locate(target)
    seen, attempts = None, 0
    while True:
        try:
            return work()
        except (MissingFile, OSError) as error:
            is_stale = isinstance(error, OSError) and error.errno == errno.ESTALE
            if not (is_stale or isinstance(error, MissingFile | FileNotFoundError)):
                raise
            before, seen = seen, list(map(_checkpoints_in, sources))
            has_written = isinstance(store, LocalStore) and is_stream(path)
            if has_written or seen == before or not (is_stale or any(seen)):
                raise
            if (attempts := attempts + 1) == _ATTEMPTS:
                error.add_note(
                    f"The run pruned what was being read {_ATTEMPTS} times. Raise its keep_last, "
                    "or try again when it has ended."
                )
                raise


def _checkpoints_in(source: Location) -> list[history.Entry]:
    store, path = storage.locate(source)
    return history.entries_in(store.names(path)) if store.is_directory(path) else []
