"""Python's objects as their plain parts with a class's name, and the way back.

A name in a file only picks among the classes of this module's table, those that were registered,
those that the target of a restore holds, and the Enums that are defined. It is never imported.
"""

import argparse
import collections
import copy
import dataclasses
import enum
import os
import pathlib
import random
import sys
import types
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, MutableSet, Set
from collections.abc import Sequence as AnySequence
from contextlib import suppress
from typing import Any

from ..errors import UnsupportedValue, warn
from ..format import limits
from ..format.tree import MAPPINGS, SEQUENCES, SETS, Object

Builder = Callable[[Any, Any], Any]
"""Makes a value from its parts and details. It may raise anything for those of a hostile file."""

_SCALARS: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    bytes: bytes.__bytes__,
    int: int.__int__,
    float: float.__float__,
    complex: complex.__complex__,
}
"""Each with what gives a subclass's plain value."""
_NATIVE = (type(None), bool, *_SCALARS, *MAPPINGS, *SEQUENCES, *SETS)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_FACTORIES = {
    kind.__name__: kind
    for kind in (bool, *_SCALARS, *MAPPINGS, *SEQUENCES, *SETS, collections.deque)
}


def name_of_class(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def expect(value: Any, *kinds: type) -> Any:
    """The value, if it has one of the types. A builder checks with this what a file gives it."""
    if type(value) not in kinds:
        raise TypeError(f"it has a {type(value).__name__} in place of a {kinds[0].__name__}")
    return value


# The standard library's classes, which come back as they were.


def _path(value: pathlib.PurePath) -> tuple[Any, Any]:
    text = value.as_posix()
    return (text if text.isprintable() else os.fsencode(text)), None


def _factory_name(value: collections.defaultdict[Any, Any]) -> str | None:
    """Empty for a factory that is the user's own code."""
    if (factory := value.default_factory) is None:
        return None
    return next((name for name, known in _FACTORIES.items() if known is factory), "")


def _build_defaultdict(parts: Any, factory: Any) -> Any:
    if factory == "":
        warn(
            "A defaultdict comes back without its default_factory, because that was code. Set it "
            "again, or fill a live one with load_into."
        )
    return collections.defaultdict(_FACTORIES[factory] if factory else None, expect(parts, dict))


def _build_random(parts: Any, details: Any) -> random.Random:
    generator = random.Random(0)
    generator.setstate(parts)
    return generator


def _attributes(kind: type) -> Builder:
    def build(parts: Any, details: Any) -> Any:
        value = kind()
        vars(value).update({expect(name, str): item for name, item in parts.items()})
        return value

    return build


def _path_of(kind: type) -> Builder:
    return lambda parts, _: kind(os.fsdecode(parts))


_STANDARD: dict[type, tuple[str, Callable[[Any], tuple[Any, Any]], Builder]] = {
    type(pathlib.Path()): ("pathlib.Path", _path, _path_of(pathlib.Path)),
    **{
        kind: (f"pathlib.{kind.__name__}", _path, _path_of(kind))
        for kind in (pathlib.PurePosixPath, pathlib.PureWindowsPath)
    },
    **{
        kind: (name_of_class(kind), lambda value: (dict(vars(value)), None), _attributes(kind))
        for kind in _NAMESPACES
    },
    collections.deque: (
        "collections.deque",
        lambda value: (list(value), value.maxlen),
        lambda parts, maxlen: collections.deque(expect(parts, list), maxlen),
    ),
    collections.defaultdict: (
        "collections.defaultdict",
        lambda value: (dict(value), _factory_name(value)),
        _build_defaultdict,
    ),
    random.Random: ("random.Random", lambda value: (value.getstate(), None), _build_random),
    bytearray: (
        "builtins.bytearray",
        lambda value: (bytes(value), None),
        lambda parts, _: bytearray(expect(parts, bytes)),
    ),
    range: (
        "builtins.range",
        lambda value: ((value.start, value.stop, value.step), None),
        lambda parts, _: range(*parts),
    ),
}
BUILDERS: dict[str, Builder] = {name: build for name, _, build in _STANDARD.values()}


# The user's own classes.


@dataclasses.dataclass(frozen=True)
class Registration:
    kind: type
    name: str
    to_tree: Callable[[Any], Any] | None
    from_tree: Callable[[Any], Any] | None


_by_class: dict[type, Registration] = {}
_by_name: dict[str, Registration] = {}


def add_registration(entry: Registration) -> None:
    earlier = _by_name.get(entry.name)
    # A notebook's cell or a reloaded module makes the same class anew.
    if earlier is not None and name_of_class(earlier.kind) != name_of_class(entry.kind):
        raise ValueError(f"{entry.name!r} is registered for {name_of_class(earlier.kind)} already.")
    _by_class[entry.kind] = _by_name[entry.name] = entry


def registration(name: str) -> Registration | None:
    return _by_name.get(name)


def registration_of(kind: type) -> Registration | None:
    return _by_class.get(kind)


def is_built_in(kind: type) -> bool:
    return kind in _NATIVE or kind in _STANDARD


def has_parts(kind: type) -> bool:
    """Whether `take_apart` knows how to store a class's objects."""
    bases = (enum.Enum, pathlib.PurePath, Mapping, AnySequence, Set, *_SCALARS, *_NAMESPACES)
    # This package's own records are nodes, markers or placeholders, and no user's data.
    is_ours = kind.__module__.startswith("tensorstore_fmt.") and not issubclass(kind, enum.Enum)
    return not is_ours and (issubclass(kind, bases) or dataclasses.is_dataclass(kind))


def take_apart(value: Any) -> Object | None:
    """None for the types that the format holds as they are, and for those that it cannot hold."""
    kind = type(value)
    if kind in _STANDARD:
        name, split, _ = _STANDARD[kind]
        return Object(name, *split(value))
    if kind in _NATIVE or not has_parts(kind):
        return None
    try:
        return Object(name_of_class(kind), *_split(value))
    except (MemoryError, RecursionError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise UnsupportedValue(f"reading this {kind.__name__} raised {cause}") from error


def _split(value: Any) -> tuple[Any, Any]:
    if isinstance(value, enum.Enum):
        return (value.value, None) if _is_simple(value.value) else (value.name, "name")
    for base, plain in _SCALARS.items():
        if isinstance(value, base):
            return plain(value), None
    if isinstance(value, pathlib.PurePath | collections.UserString):
        return str(value), None
    if isinstance(value, Mapping | AnySequence | Set):
        limits.check("manifest_bytes", len(value), f"The items of a {type(value).__name__}")
    if isinstance(value, Mapping):
        return items_of(value), None
    if isinstance(value, tuple):
        return tuple(value), getattr(value, "_fields", None)
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return {name: getattr(value, name) for name in names}, None
    if isinstance(value, _NAMESPACES):
        return dict(vars(value)), None
    return (frozenset(value) if isinstance(value, Set) else list(items_of(value).values())), None


def items_of(container: Any) -> dict[Any, Any]:
    """A mapping's or a sequence's. What OmegaConf cannot resolve stays as it was written."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is None or not omegaconf.OmegaConf.is_config(container):
        return dict(container.items() if isinstance(container, Mapping) else enumerate(container))
    items = items_of(omegaconf.OmegaConf.to_container(container))
    for key in items:
        with suppress(omegaconf.errors.OmegaConfBaseException):
            items[key] = container[key]
    return items


def _is_simple(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_simple, value))
    return value is None or type(value) in (bool, *_SCALARS)


def rebuild(kind: Any, parts: Any, details: Any) -> Any:
    """A new object of a class that `has_parts`."""
    if issubclass(kind, enum.Enum):
        return kind[parts] if details == "name" else kind(parts)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        if details not in (None, kind._fields):
            raise TypeError(f"it was saved with the fields {details}")
        return kind._make(parts)
    if issubclass(kind, _NAMESPACES):
        return _attributes(kind)(parts, None)
    if not dataclasses.is_dataclass(kind):
        return kind(parts)
    given = {field.name for field in dataclasses.fields(kind) if field.init}
    if unknown := parts.keys() - {field.name for field in dataclasses.fields(kind)}:
        raise TypeError(f"it has no fields {sorted(map(str, unknown))}")
    value = kind(**{name: item for name, item in parts.items() if name in given})  # type: ignore[operator]
    if not isinstance(value, Mapping):
        _set_fields(value, parts)  # Its __post_init__ may have changed them a second time.
    return value


def has_fixed_fields(value: Any) -> bool:
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, Mapping)
    return is_dataclass or (isinstance(value, tuple) and hasattr(value, "_fields"))


def is_mutable(value: Any) -> bool:
    """Whether `refill` changes the object itself."""
    if (entry := _by_class.get(type(value))) is not None and entry.from_tree is not None:
        # One that is hashed by its value, or has state outside its attributes, is replaced.
        kind: Any = type(value)
        by_identity = kind.__hash__ in (None, object.__hash__)
        return by_identity and kind.__new__ is object.__new__ and hasattr(value, "__dict__")
    if dataclasses.is_dataclass(value):
        return not value.__dataclass_params__.frozen  # type: ignore[union-attr]
    return isinstance(value, (MutableMapping, MutableSequence, MutableSet, *_NAMESPACES))


def refill(value: Any, parts: Any, details: Any) -> Any:
    """The object with these parts: itself if it `is_mutable`, and otherwise a new one."""
    if (entry := _by_class.get(type(value))) is not None and entry.from_tree is not None:
        new = entry.from_tree(parts)
        if not is_mutable(value):
            return new
        _update(vars(value), dict(vars(new)))
    elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = value if is_mutable(value) else copy.copy(value)
        _set_fields(value, parts)
    elif not is_mutable(value):
        return range(*parts) if type(value) is range else rebuild(type(value), parts, None)
    elif isinstance(value, Mapping):
        _update(value, parts)
    elif isinstance(value, _NAMESPACES):
        _update(vars(value), parts)
    elif type(value) is collections.deque:
        value.__init__(parts, details)  # type: ignore[misc]
    elif len(value) != len(parts) or not all(map(_same, items_of(value).values(), parts)):
        while value:
            value.pop()
        for item in parts:
            (value.add if isinstance(value, Set) else value.append)(item)  # type: ignore[attr-defined]
    return value


def _set_fields(value: Any, parts: dict[str, Any]) -> None:
    for name, item in parts.items():
        object.__setattr__(value, name, item)


def _update(mapping: Any, parts: dict[Any, Any]) -> None:
    """Equal entries are left alone, so a read-only config passes and interpolations stay."""
    old = items_of(mapping)
    if list(old) != list(parts):
        for key in old:
            del mapping[key]
        old = {}
    for key, item in parts.items():
        if key not in old or not _same(old[key], item):
            mapping[key] = item


def _same(one: Any, other: Any) -> bool:
    return one is other or (
        type(one) is type(other) and _is_simple(one) and repr(one) == repr(other)
    )
