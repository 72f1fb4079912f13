"""Everything that the package raises on purpose, apart from the operating system's own errors."""

import sys
import warnings
from collections.abc import Sequence


class Error(Exception):
    """The base of this package's errors."""


class CorruptFile(Error):
    """A file is damaged, breaks a rule of the format, or is not a `.tsf` file."""


class MissingFile(CorruptFile):
    """A file that a checkpoint refers to is gone, or another file has taken its name."""


class UnsupportedVersion(Error):
    """A file needs a newer reader."""


class UnsupportedValue(Error):
    """A value cannot be stored, or cannot be given back in the form that was asked for."""


class LimitExceeded(Error):
    """A file or a tree is beyond the `limits` in force."""


class Mismatch(Error):
    """A checkpoint does not fit what it is loaded into, or lacks what was asked for."""


class Locked(Error):
    """Another writer holds the directory."""


class MissingExtra(Error, ImportError):
    """An optional dependency is not installed."""


def some(names: Sequence[str], limit: int = 6, separator: str = ", ") -> str:
    """The first few names for a message, and how many more there are."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return separator.join(name[:300] for name in names[:limit]) + more


def span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first} to {last}"


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """A warning that points at the caller's line, and not at ours."""
    frame, level = sys._getframe(), 1
    inside = ("tensorstore_fmt.", "contextlib")
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(inside):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def missing_extra(purpose: str, package: str) -> MissingExtra:
    return MissingExtra(f"{purpose} needs {package}. Install it with: pip install {package}")
