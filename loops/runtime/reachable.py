"""A bounded search through what an object holds, for state that a checkpoint would miss."""

import functools
import logging
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

import numpy as np
import torch

from loops.runtime.libraries import closure_of, package_of
from tensorstore_fmt.internal import is_generator

# A dataset may hold millions of objects. State sits near the top, in transforms and wrappers.
OBJECTS_SEARCHED = 5000
_ITEMS_SEARCHED = 64

_PLAIN = (str, bytes, int, float, torch.Tensor, np.ndarray, np.generic)
_SHARED = (type, types.ModuleType, types.NoneType, logging.Logger)
OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def reachable(root: object, name: str, skip: Iterable[object] = ()) -> Iterator[tuple[str, object]]:
    """The numbers, strings, arrays and generators that `root` holds, with their paths from `name`.

    It follows attributes, containers and closures, nearest first, and calls no property.
    """
    seen = {id(value): value for value in skip}
    most = len(seen) + OBJECTS_SEARCHED
    queue = deque([(name, root)])
    while queue and len(seen) < most:
        path, value = queue.popleft()
        kind = type(value)
        if id(value) in seen or issubclass(kind, _SHARED):
            continue
        if issubclass(kind, _PLAIN):
            yield path, value
            continue
        # Whether two equal tuples are one object is chance, and must not decide the paths.
        if not issubclass(kind, tuple):
            seen[id(value)] = value
        # A proxy, or a module that loads lazily, may raise anything when it is looked at.
        with suppress(Exception):
            if is_generator(value):
                yield path, value
            else:
                queue.extend((path + step, part) for step, part in _parts(value))


def children(value: object, most: int | None = _ITEMS_SEARCHED) -> Iterable[tuple[Any, Any]]:
    """A container's first items with their keys or numbers, or any other object's attributes."""
    if isinstance(value, dict | list | tuple | deque | set | frozenset):
        return islice(value.items() if isinstance(value, dict) else enumerate(value), most)
    found = list(getattr(value, "__dict__", {}).items())
    kind: Any = type(value)
    for slot in _slots(kind):
        with suppress(AttributeError):  # It has no value yet.
            found.append((slot.__name__, slot.__get__(value)))
    return found


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[Any]:
    owners = (one for one in kind.__mro__ if "__slots__" in vars(one))
    members = (member for one in owners for member in vars(one).values())
    return [one for one in members if isinstance(one, types.MemberDescriptorType)]


def step_to(key: object, index: int) -> str:
    """What a container's item adds to a path."""
    return f"[{key!r}]" if isinstance(key, str | int) else f"[item {index}]"


def is_left_out(path: str, patterns: Collection[str]) -> bool:
    """Whether a path is, or lies below, one that matches a pattern of `Snapshots.leave_out`."""
    return path in patterns or any(
        fnmatchcase(path, one + below) for one in patterns for below in ("", "[.[ ]*")
    )


def _parts(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict | list | tuple | deque):
        for index, (key, part) in enumerate(children(value)):
            yield step_to(key, index), part
    elif isinstance(value, types.MethodType | types.BuiltinMethodType):
        yield ".__self__", value.__self__
    elif isinstance(value, functools.partial):
        yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif isinstance(value, types.FunctionType):
        yield from _captured(value)
    else:
        attributes = dict(getattr(value, "__dict__", {}))
        if isinstance(value, torch.nn.Module):
            own = {name: part for name, part in attributes.items() if name not in OF_EVERY_MODULE}
            hooks = [name for name in MODULE_HOOKS if attributes[name]]
            own |= {name: list(attributes[name].values()) for name in hooks}
            attributes = {**own, **value._parameters, **value._buffers, **value._modules}
        elif isinstance(value, torch.optim.Optimizer):
            # Hooks are numbered by a counter of the process's, which must not decide the paths.
            hooks = [name for name in attributes if name.endswith("_hooks")]
            attributes |= {name: list(attributes[name].values()) for name in hooks}
        yield from ((f".{name}", part) for name, part in attributes.items())
        for name in ("__getitem__", "__getitems__", "__iter__", "__call__", "forward", "step"):
            if isinstance(method := getattr(type(value), name, None), types.FunctionType):
                yield from ((f".{name}{step}", part) for step, part in _captured(method))


def _captured(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    """What a function closes over, and what it names of its own module's variables."""
    if package_of(function) == "torch":
        return
    yield from ((f" -> {name}", value) for name, value in closure_of(function).items())
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        # Following imported functions would search whole libraries.
        if not isinstance(value, types.FunctionType) or value.__module__ == function.__module__:
            yield f" -> {name}", value
