"""Reading a few of a dataset's samples, and leaving no trace of that."""

import functools
import inspect
import random
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch

from loops.data.epochs import NAMES_OF_THE_EPOCH
from loops.data.holders import changed_in, holders_in
from loops.data.memory import Memory
from loops.data.source import owned_generators
from loops.data.summary import spread, summary
from loops.runtime.reachable import children
from loops.runtime.rng import ScopedRng, reseed
from loops.runtime.watch import ABSENT

LARGEST_UNDONE = 1 << 16
_SAMPLES, _DRAWS, _PARTS = 4, 3, 16
"""A third draw makes it unlikely that an augmentation which is seldom applied goes unnoticed."""


def steady_parts(dataset: Any) -> dict[str, str]:
    """A digest of each part of a few samples, unless it differs from itself under fixed seeds."""
    owners = list(_owners(dataset))
    has_an_epoch = any(getattr(one, name, None) for one in owners for name in NAMES_OF_THE_EPOCH)
    if has_an_epoch or any(changed_in(one) for _, one in holders_in("", dataset)):
        return {}
    owned = owned_generators(dataset, "").values()
    generators = [one for one in owned if not isinstance(one, random.SystemRandom)]
    rng, draws = ScopedRng(), []
    with _undone(owners, generators) as can_be_undone:
        for _ in range(_DRAWS * can_be_undone):
            parts: dict[str, list[str]] = {}
            for index in islice(spread(len(dataset)), _SAMPLES):
                for generator in generators:
                    reseed(generator, index % 2**32)
                for name, part in _parts(rng.call(("probe", index), dataset.__getitem__, index)):
                    parts.setdefault(name, []).append(summary(part, _PARTS))
            draws.append(parts)
    return {
        name: summary(texts)
        for name, texts in (draws[0] if draws else {}).items()
        if all(other.get(name) == texts for other in draws)
    }


def _parts(sample: Any) -> list[tuple[str, Any]]:
    if isinstance(sample, Mapping | tuple) and len(sample) <= _PARTS:
        pairs = sample.items() if isinstance(sample, Mapping) else enumerate(sample)
        return [(f"[{key!r}]", part) for key, part in pairs]
    return [("", sample)]


def _owners(value: object, depth: int = 5) -> Iterator[Any]:
    """A dataset and those inside it, also behind torch's wrappers, where `Memory` stops."""
    if not isinstance(value, list | tuple):
        yield value
    for _, part in children(value, _PARTS) if depth else ():
        if isinstance(part, torch.utils.data.Dataset | list | tuple):
            yield from _owners(part, depth - 1 if hasattr(value, "__dict__") else min(depth - 1, 2))


@contextmanager
def _undone(owners: list[Any], generators: list[Any]) -> Iterator[bool]:
    """Put back what reading changes, which also closes a file that it has opened.

    Such a file may be kept in an attribute, a class, a global variable or a function's cache.
    """
    kinds = {kind for one in owners for kind in type(one).__mro__[:-1]}
    kinds = {one for one in kinds if not one.__module__.startswith(("torch.", "typing", "abc"))}
    members = [member for kind in kinds for member in vars(kind).values()]
    variables = [
        (one.__globals__, name, one.__globals__[name])
        for one in filter(inspect.isfunction, members)
        for name in one.__code__.co_names
        if name in one.__globals__
    ]
    held = [*members, *(value for _, _, value in variables)]
    held += [part for one in owners for _, part in children(one)]
    roots = [vars(one) if isinstance(one, threading.local) else one for one in held]
    memory = Memory([*owners, *generators, *roots], largest=LARGEST_UNDONE)
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(memory.put_back)
        for kind in kinds:
            stack.callback(_put_back_attributes, kind, dict(vars(kind)))
        for one in owners:
            if not hasattr(one, "__dict__"):
                stack.callback(_put_back_attributes, one, dict(children(one)))
        for namespace, name, value in variables:
            stack.callback(namespace.__setitem__, name, value)
        for one in held:
            if isinstance(one, functools._lru_cache_wrapper) and not one.cache_info().currsize:
                stack.callback(one.cache_clear)
        yield not memory.holds_iterator


def _put_back_attributes(holder: object, before: dict[str, Any]) -> None:
    for name, value in dict(children(holder)).items():
        if (old := before.get(name, ABSENT)) is ABSENT:
            delattr(holder, name)
        elif old is not value:
            setattr(holder, name, old)
