"""What it takes to hook into another library's private parts."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Any


def require_version(library: str, oldest: str) -> None:
    """An older version has other private methods, and would pass our overrides by in silence."""
    found = metadata.version(library)
    # Each of the libraries depends on this one.
    from packaging.version import Version

    if Version(found).release < Version(oldest).release:
        raise ImportError(f"{library} is at {found}, and must be at {oldest} or later.")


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
