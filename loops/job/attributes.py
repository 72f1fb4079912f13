"""A job's attributes as a tree to store, and back.

What still is the object that the script gave is filled in place, since the script has other names
for it. What has been assigned since comes back as a new value, since it may have been a view of the
data. spec/loop-state.md has the marks that tell the two apart.
"""

import copy
import enum
import functools
import io
import logging
import re
import sys
import threading
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import tensorstore_fmt as tsf
from loops.data.attribute import copy_of, is_global
from loops.errors import SettingsChanged
from loops.runtime.libraries import is_scripts
from loops.runtime.reachable import children, step_to
from loops.runtime.secrets import masked
from loops.runtime.watch import CONTAINERS, SCALARS, STORED, bytes_in, filled, is_array, mapped
from loops.state.objects import has_state
from tensorstore_fmt.internal import is_dtensor

Record = dict[str, Any]

_WITHOUT_STATE = (
    *(type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType),
    *(functools.partial, logging.Logger, io.IOBase, DataLoader, np.ufunc, np.dtype, re.Pattern),
    *(type(threading.Lock()), type(threading.RLock())),
)
_ITEMS_NOTED = 4096
_MOST_COPIED_BYTES, _BYTES_OF_AN_ITEM = 16 << 20, 16
_BYTES_OF_A_NODE = 2048
"""An epoch's start copies each attribute up to that size. Items count by the time they take."""

_round_trips: dict[type, bool] = {}


def loads_itself(value: object) -> bool:
    """Whether it is restored only through a live object, such as a module."""
    is_stateful = has_state(value) and not isinstance(value, type)
    return is_stateful or isinstance(value, nn.Parameter) or is_dtensor(value)


@dataclass
class _Noted:
    """An object, and those that it held at some moment."""

    value: Any = None
    held: dict[Any, "_Noted"] = field(default_factory=dict)


_NOTHING = _Noted()


class Attributes:
    """The values in a dict that the script goes on changing. `others` are never looked into."""

    def __init__(self, values: dict[str, Any], leave_out: Collection[str], *others: object) -> None:
        self.values, self.leave_out, self.others = values, leave_out, others
        self.first: dict[str, Any] = {}
        """What loads itself, by its path, as the script gave it."""
        self.held: dict[int, Any] = {}
        """All the other objects that it gave."""
        self.given = self.at_pass = self._noted(values, "", self.held, None, self.first)
        self.loaded = dict(self.first)
        """What stood for each of `first` at the latest look."""
        self.of_a_pass: dict[int, Any] = {}
        """What was restored for the objects of a pass, which the script is yet to make again."""

    def note_pass(self) -> None:
        """What an epoch's first lines have assigned, the rest of it may know by other names."""
        self.at_pass = self._noted(self.values, "", {}, _ITEMS_NOTED, {})
        self.of_a_pass = {}

    def _noted(
        self, value: Any, path: str, seen: dict[int, Any], most: int | None, first: dict[str, Any]
    ) -> _Noted:
        if id(value) in seen or self.is_left_out(path):
            return _Noted(value)
        if loads_itself(value):
            if not any(value is one for one in first.values()):
                first[path] = value
            return _Noted(value)
        if not isinstance(value, tuple | DataLoader):
            seen[id(value)] = value
        if is_array(value) or self.has_no_state(value) or _is_plain(value):
            return _Noted(value)
        held = {
            key: self._noted(one, _path_to(path, value, key, index), seen, most, first)
            for index, (key, one) in enumerate(() if _is_flat(value) else children(value, most))
            if type(one) not in SCALARS
        }
        return _Noted(value, held)

    def is_left_out(self, path: str) -> bool:
        return any(path == one or fnmatchcase(path, one) for one in self.leave_out)

    def has_no_state(self, value: object) -> bool:
        is_other = any(value is one for one in self.others)
        return is_other or isinstance(value, _WITHOUT_STATE) or is_global(value)

    def packed(self) -> Record:
        """The tree to store, whose arrays are the live ones. It brings `loaded` up to date.

        Raises:
            UnsupportedValue: For a value that a resume could not bring back.
        """
        packing = _Packing(self)
        record = packing.record(self.values)
        self.loaded = self.first | packing.loaded
        return record

    def copies(self, but: Mapping[str, Any]) -> list[Record]:
        """A record of each small attribute, which stays as it is while the run goes on.

        Those that are the very objects in `but` are passed over.
        """
        found = []
        for name, value in self.values.items():
            with suppress(tsf.LimitExceeded):
                if not (loads_itself(value) or but.get(name, self) is value):
                    found.append(_Packing(self, copies=True).record({name: value}))
        return found

    def check(self, name: str, value: object) -> None:
        """Raise what a snapshot would if this were assigned."""
        packing = _Packing(self)
        packing.record({name: value})
        self.loaded |= packing.loaded

    def load(self, record: Record, *, in_pass: bool = False) -> None:
        """Set the attributes. With `in_pass`, the script has just run its epoch's first lines."""
        unpacking = _Unpacking(record["marks"], self.loaded, in_pass)
        stored = record["value"].items()
        self.values |= {name: unpacking.value(self.values.get(name), one) for name, one in stored}
        self.of_a_pass |= unpacking.of_a_pass


class _Unpacking:
    def __init__(self, marks: str, loaded: Mapping[str, Any], in_pass: bool) -> None:
        self._marks, self._loaded, self._in_pass = enumerate(marks.split("\n")), loaded, in_pass
        self._made: dict[int, Any] = {}
        self._class_named = functools.cache(_class_named)
        self.of_a_pass: dict[int, Any] = {}

    def value(self, live: Any, stored: Any) -> Any:
        """What is to stand in the place of `live`."""
        if type(stored) in SCALARS:
            return stored
        number, whole_mark = next(self._marks)
        mark, is_of_the_pass = whole_mark.removeprefix("p"), whole_mark[0] == "p"
        if is_of_the_pass and self._in_pass and live is not None:
            mark = "="
        found = self._made[number] = self._target(mark[0], mark[1:], live, stored)
        if mark[0] in "k@*v":
            return found
        if isinstance(stored, CONTAINERS):
            old = {} if live is None or _is_flat(stored) else dict(children(live, None))
            found = _with_contents(found, stored, lambda key, one: self.value(old.get(key), one))
        elif found is not stored and not _is_read_only(found):
            found = self._made[number] = filled(found, stored)
        if is_of_the_pass and not self._in_pass:
            self.of_a_pass[id(found)] = found
        return found

    def _target(self, how: str, rest: str, live: Any, stored: Any) -> Any:
        if how == "@":
            return self._made[int(rest)]
        if how == "*":
            return self._loaded.get(rest, live)
        if how == "v":
            return self._class_named(rest)[stored[0]]
        if how == "+":
            kind = self._class_named(rest)
            return next(base for base in _BASES if issubclass(kind, base)).__new__(kind)
        if how == "k":
            return live
        return stored if how == "n" or live is None else live if how == "=" else copy.copy(live)


def _is_read_only(array: Any) -> bool:
    if isinstance(array, torch.Tensor):  # One that is expanded cannot be written to.
        return array.layout is torch.strided and torch._debug_has_internal_overlap(array) == 1
    return isinstance(array, np.ndarray) and not array.flags.writeable


_BASES: tuple[Any, ...] = (dict, list, tuple, types.SimpleNamespace, object)


def _with_contents(target: Any, stored: Any, unpack: Callable[[Any, Any], Any]) -> Any:
    contents = mapped(stored, unpack, as_plain=False)
    if isinstance(target, tuple):
        return contents if type(target) in STORED else tuple.__new__(type(target), contents)
    if isinstance(target, CONTAINERS) or not isinstance(contents, dict):
        return target if contents is target else filled(target, contents)
    for name in [name for name, _ in children(target) if name not in contents]:
        object.__delattr__(target, name)
    for name, value in contents.items():
        if isinstance(getattr(type(target), name, None), types.MemberDescriptorType):
            object.__setattr__(target, name, value)
        else:
            vars(target)[name] = value
    return target


class _Packing:
    def __init__(self, attributes: Attributes, *, copies: bool = False) -> None:
        self._attributes, self._copies, self._bytes_left = attributes, copies, _MOST_COPIED_BYTES
        self._paths = {id(one): path for path, one in attributes.first.items()}
        self._marks: list[str] = []
        self._seen: dict[int, int] = {}
        self.loaded: dict[str, Any] = {}

    def record(self, values: Mapping[str, Any]) -> Record:
        given, at_pass = self._attributes.given.held, self._attributes.at_pass.held
        found = {
            name: self._packed(one, name, given.get(name, _NOTHING), at_pass.get(name, _NOTHING))
            for name, one in values.items()
            if not self._attributes.is_left_out(name)
        }
        return {"value": found, "marks": "\n".join(self._marks)}

    def _marked(self, mark: str, value: Any = ()) -> Any:
        self._marks.append(mark)
        return value

    def _packed(self, value: Any, path: str, given: _Noted, at_pass: _Noted) -> Any:
        attributes, kind = self._attributes, type(value)
        if attributes.leave_out and attributes.is_left_out(path):
            return self._marked("k")
        if kind in SCALARS:
            return value
        if id(value) in self._seen:
            return self._marked(f"@{self._seen[id(value)]}")
        if kind not in STORED and loads_itself(value):
            return self._marked(f"*{self._path_of(value, path)}")
        is_given = value is given.value
        in_pass = "p" * (value is at_pass.value or id(value) in attributes.of_a_pass)
        if kind not in STORED and attributes.has_no_state(value):
            if not (is_given or in_pass or isinstance(value, DataLoader)):
                raise _refusal(path, value, "that the job was not given")
            return self._marked("k")
        if isinstance(value, enum.Enum):
            return self._marked(f"v{_name_of(kind)}", (value.name,))
        if isinstance(value, Iterator):
            advice = "For data, use job.batches, or give the job a loops.ResumableLoader."
            raise _refusal(path, value, "and an iterator's position cannot be read", advice)
        if _is_plain(value):
            return self._marked("n", value)
        if not isinstance(value, tuple):
            self._seen[id(value)] = len(self._marks)
        if is_array(value):
            self._count(bytes_in(value))
            own = value.detach() if isinstance(value, torch.Tensor) else value
            mark = "=" if is_given else f"{in_pass}n"
            return self._marked(mark, copy_of(own) if self._copies else own)
        mark = "=" if is_given else in_pass + _how_to_make(value, path, given)
        return self._marked_contents(mark, value, path, given, at_pass)

    def _marked_contents(
        self, mark: str, value: Any, path: str, given: _Noted, at_pass: _Noted
    ) -> Any:
        self._marks.append(mark)
        kind: type = type(value)
        is_container, numbers = isinstance(value, CONTAINERS), iter(range(sys.maxsize))
        if not (is_container or _keeps_all_in_attributes(kind)):
            raise _refusal(path, value, "whose state is not in its attributes")
        contents = value if is_container else dict(children(value))
        self._count(len(contents) * _BYTES_OF_AN_ITEM)

        def pack(key: Any, one: Any) -> Any:
            index = next(numbers)
            if type(one) is str and not is_container and masked(one, key) is not one:
                return self._marked("k")
            if type(one) in SCALARS and is_container:
                return one
            own = _path_to(path, value, key, index)
            return self._packed(one, own, *(n.held.get(key, _NOTHING) for n in (given, at_pass)))

        if isinstance(contents, set):
            return set(contents)
        is_known = type(contents) in STORED and not (
            isinstance(value, defaultdict) and mark[-1] != "n"
        )
        return mapped(contents, pack, as_plain=not is_known)

    def _path_of(self, value: Any, path: str) -> str:
        """That of the object which the script gave, and which a resume fills in its stead."""
        own = self._paths.get(id(value), path)
        is_alike = type(self._attributes.first.get(own)) is type(value)
        if not is_alike or self.loaded.setdefault(own, value) is not value:
            advice = f"Give Job(...) its own {type(value).__name__} there from the start."
            raise _refusal(path, value, "and a resume would have none to load it into", advice)
        self._paths[id(value)] = own
        return own

    def _count(self, size: int) -> None:
        self._bytes_left -= size + _BYTES_OF_A_NODE
        if self._copies and self._bytes_left < 0:
            raise tsf.LimitExceeded("it is too large")


def _how_to_make(value: Any, path: str, given: _Noted) -> str:
    kind = type(value)
    if kind in STORED and not (kind is defaultdict and type(given.value) is kind):
        return "n"
    if type(given.value) is kind:
        return "c"
    if _may_be_made(kind):
        return f"+{_name_of(kind)}"
    raise _refusal(path, value, "that the job was not given")


def _refusal(path: str, value: object, why: str, advice: str = "") -> tsf.UnsupportedValue:
    advice = advice or (
        "Give it to Job(...) from the start, inside an object with state_dict and load_state_dict."
    )
    return tsf.UnsupportedValue(
        f"job.{path} cannot be saved: it is a {type(value).__name__}, {why}. {advice} If it is no "
        f"state, give the job loops.Snapshots(directory, leave_out=[{path!r}])."
    )


def _path_to(path: str, holder: Any, key: Any, index: int) -> str:
    if path and isinstance(holder, CONTAINERS):
        return path + step_to(key, index)
    return f"{path}.{key}" if path else key


def _is_flat(value: Any) -> bool:
    return isinstance(value, list | tuple) and SCALARS.issuperset(map(type, value))


def _is_plain(value: Any) -> bool:
    """Whether the format gives it back as it is, such as a path, a dtype or a numpy scalar."""
    if (found := _round_trips.get(kind := type(value))) is None:
        found = False
        if not (isinstance(value, CONTAINERS) or is_array(value) or is_dataclass(value)):
            with suppress(Exception):
                found = type(tsf.loads(tsf.dumps([value]))[0]) is kind
        if not isinstance(value, np.ndarray):  # One of objects is no array.
            _round_trips[kind] = found
    return found


@functools.lru_cache(maxsize=1024)
def _keeps_all_in_attributes(kind: type) -> bool:
    """A class that is written in C has state that no attribute shows."""
    own = (one for one in kind.__mro__ if one not in (object, types.SimpleNamespace))
    return all(
        "__slots__" in vars(one) or one.__basicsize__ <= _Noted.__basicsize__ for one in own
    ) or issubclass(kind, types.SimpleNamespace)


def _may_be_made(kind: type) -> bool:
    """A file names these classes, so they are only such as hold values. None of their code runs."""
    holds_values = is_dataclass(kind) or hasattr(kind, "_make") or issubclass(kind, enum.Enum)
    return holds_values or is_scripts(kind) or kind is types.SimpleNamespace


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _class_named(name: str) -> Any:
    module, _, path = name.partition(":")
    with suppress(KeyError):
        found = functools.reduce(
            lambda at, key: vars(at)[key], path.split("."), sys.modules[module]
        )
        if isinstance(found, type) and _may_be_made(found):
            return found
    return _class_anywhere(name)


def _class_anywhere(name: str) -> type:
    """A class may be defined in a function, or under another name."""
    found, left = [], {object: None}
    seen = set(left)
    while left:
        new = [one for one in type.__subclasses__(left.popitem()[0]) if one not in seen]
        seen.update(new)
        left |= dict.fromkeys(new)
        found += [one for one in new if _name_of(one) == name and _may_be_made(one)]
    if not found:
        raise SettingsChanged(
            f"The snapshot holds an object of the class {name}, which this script has not defined "
            "before its loop."
        )
    return found[-1]
