"""A stored Enum's member, found among those that the process has without running their code."""

import enum
import sys
from contextlib import suppress
from functools import cached_property
from inspect import getattr_static
from pathlib import Path
from typing import Any, cast

from ..errors import warn
from ..format.tree import Object, show
from .objects import name_of_class

_MOST_STEPS = 20


class DefinedEnums:
    """The classes that one read has looked up. A file can name any number of them."""

    def __init__(self) -> None:
        self._in_modules: dict[str, type[enum.Enum] | None] = {}

    def class_of(self, stored: Object) -> type[enum.Enum] | None:
        if isinstance(stored.parts, dict | list) or stored.details not in (None, "name"):
            return None
        if (name := stored.name) not in self._in_modules:
            self._in_modules[name] = _in_its_module(name)
        return self._in_modules[name] or self._latest.get(name)

    @cached_property
    def _latest(self) -> dict[str, type[enum.Enum]]:
        """These include the classes that a function has defined."""
        kinds: list[type[enum.Enum]] = [enum.Enum]
        for kind in kinds:
            kinds += type.__subclasses__(kind)
        return {name_of_class(kind): kind for kind in kinds}


def member(kind: Any, stored: Object, source: str) -> Any:
    """The stored value itself, with a warning, if the class has no such member any more."""
    members = kind._member_map_ if stored.details == "name" else kind._value2member_map_
    with suppress(KeyError, TypeError):
        return members[stored.parts]
    if issubclass(kind, enum.Flag) and type(stored.parts) is int:
        with suppress(ValueError):  # The standard library's own code combines flags.
            return vars(enum.Flag)["_missing_"].__func__(kind, stored.parts)
    warn(f"{source} holds a {show([stored.name])} that the class lacks, so it is a plain value.")
    return stored.parts


def _in_its_module(name: str) -> type[enum.Enum] | None:
    """A script is `__mp_main__` in a spawned process, and goes by its file's name if imported."""
    script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    scripts = ("__mp_main__", Path(script).stem)
    steps = name.split(".", _MOST_STEPS)
    for count in range(1, len(steps)):
        module = ".".join(steps[:count])
        found: Any = sys.modules.get(module, sys.modules["__main__"] if module in scripts else None)
        for step in steps[count:]:
            found = getattr_static(found, step, None)
        if issubclass(type(found), enum.EnumType):
            return cast(type[enum.Enum], found)
    return None
