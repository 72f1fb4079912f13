"""Limits that keep a hostile file from taking all memory or time. The writer obeys them too."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from functools import lru_cache

from ..errors import LimitExceeded


def _physical_memory() -> int:
    with suppress(AttributeError, OSError, ValueError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return 1 << 40


@dataclass(frozen=True)
class Limits:
    """The limits in force. `limits` describes each."""

    manifest_bytes: int = 128 << 20
    depth: int = 100
    inflated_bytes: int = 4 << 30
    loaded_bytes: int = _physical_memory()
    parsed_bytes: int = 64 << 20

    def check(self, name: str, found: int, what: str) -> None:
        if found > (limit := getattr(self, name)):
            raise LimitExceeded(
                f"{what}: {found:,} is over the limit {name}={limit:,}. If you trust the source, "
                f"raise it with `with tsf.limits({name}=...)` or TSF_LIMITS={name}=..."
            )


_overrides: ContextVar[Limits | None] = ContextVar("limits", default=None)


def current() -> Limits:
    return _overrides.get() or _parsed(os.environ.get("TSF_LIMITS", ""))


def check(name: str, found: int, what: str) -> None:
    """Raise `LimitExceeded` if `found` is over the limit of this name."""
    current().check(name, found, what)


@lru_cache(maxsize=1)
def _parsed(variable: str) -> Limits:
    names = [field.name for field in fields(Limits)]
    values = {}
    for setting in filter(None, variable.split(",")):
        name, _, value = (part.strip() for part in setting.partition("="))
        if name not in names or not value.isdecimal():
            raise LimitExceeded(
                f"TSF_LIMITS holds {setting!r}. Write NAME=NUMBER, with commas between them; "
                f"the names are {', '.join(names)}."
            )
        values[name] = int(value)
    return Limits(**values)


@contextmanager
def limits(
    *,
    manifest_bytes: int | None = None,
    depth: int | None = None,
    inflated_bytes: int | None = None,
    loaded_bytes: int | None = None,
    parsed_bytes: int | None = None,
) -> Iterator[None]:
    """Change the limits for the reads and writes that start inside a `with` block.

    Args:
        manifest_bytes: The size of a manifest (128 MiB).
        depth: How deeply a tree nests (100).
        inflated_bytes: What a file's data may expand to, beyond 1,024 times its stored size (4
            GiB).
        loaded_bytes: The new tensors that one call may allocate (the machine's memory).
        parsed_bytes: The memory for a manifest's containers, beyond 16 times its size (64 MiB).

    Returns:
        A context manager. Input past a limit raises `LimitExceeded`.
    """
    given = {
        "manifest_bytes": manifest_bytes,
        "depth": depth,
        "inflated_bytes": inflated_bytes,
        "loaded_bytes": loaded_bytes,
        "parsed_bytes": parsed_bytes,
    }
    changed = {name: value for name, value in given.items() if value is not None}
    token = _overrides.set(replace(current(), **changed))
    try:
        yield
    finally:
        _overrides.reset(token)
