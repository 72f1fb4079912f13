"""Telling a reading of a clock, which belongs to one process, from a number of the run's."""

import re
import time
from collections.abc import Callable

from loops.runtime.secrets import words_of

CLOCKS: dict[str, Callable[[], float]] = {"wall": time.time, "monotonic": time.monotonic}
_IMPORTED = time.monotonic()
_OF_A_MOMENT = re.compile(r"\b(time|t|tic|tick|start|started|begin|began|clock|now|since|at)\b")
_HOUR, _MONTH = 3600, 30 * 24 * 3600


def clock_of(name: str, value: object) -> str | None:
    """A monotonic clock's readings are as small as a sum may be, so the name must fit too."""
    if type(value) is not float or value == round(value, 2):
        return None
    if abs(value - time.time()) < _MONTH:
        return "wall"
    is_recent = _IMPORTED - _HOUR < value <= time.monotonic()
    return "monotonic" if is_recent and _OF_A_MOMENT.search(words_of(name)) else None
