"""A validation's scores among the values that a script has logged."""

import re
from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")

OF_A_VALIDATION = re.compile(r"^(val|valid|validation|eval)[_/]|[_/](val|valid|validation)$")


def scores_in(logged: Mapping[str, T]) -> dict[str, T]:
    """A validation's values, with `val_loss` as `loss`."""
    # A name with the prefix comes last, and so goes before a plain `loss`.
    names = sorted(logged, key=lambda one: (bool(OF_A_VALIDATION.search(one)), one))
    return {OF_A_VALIDATION.sub("", name): logged[name] for name in names}
