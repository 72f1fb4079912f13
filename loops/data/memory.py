"""What reading changes in a sampler or a stream, and how to undo that."""

import collections
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from loops.runtime.digests import digest
from loops.runtime.libraries import package_of
from loops.runtime.reachable import OBJECTS_SEARCHED, children
from loops.runtime.rng import GLOBAL_GENERATORS
from loops.runtime.watch import ABSENT, filled, is_unchanged
from tensorstore_fmt.internal import generator_state, is_generator, set_generator_state

Changes = dict[Hashable, Callable[[], object]]
"""For each thing that has changed, the function that puts it back."""

LARGEST_OF_A_DATASET = 1 << 20

_CONTAINERS = (list, set, collections.deque)
_SCALARS = (bool, int, float, str, bytes)
_INDEX_TYPES = (torch.int64, torch.int32)


class Memory:
    """A copy of the attributes, containers, arrays and generators that some objects hold.

    Containers and arrays of more than `largest` items are taken for data, and are not copied. The
    search does not enter torch's objects or the standard library's, such as a model or a queue.
    """

    def __init__(
        self, roots: Iterable[object], skip: Iterable[object] = (), largest: int = sys.maxsize
    ) -> None:
        self._largest = largest
        self._copies: list[tuple[Any, Any]] = []
        self.holds_iterator = False
        """They hold an iterator that is under way, which can be neither copied nor put back."""
        seen = {id(value) for value in (*GLOBAL_GENERATORS, *skip)}
        queue = collections.deque(roots)
        while queue and len(seen) < OBJECTS_SEARCHED:
            value = queue.popleft()
            if id(value) not in seen and not isinstance(value, _SCALARS):
                seen.add(id(value))
                queue.extend(part for _, part in (children(value) if self._copy(value) else ()))

    def changes(self) -> Changes:
        found: Changes = {}
        for holder, before in self._copies:
            if isinstance(holder, dict):
                for key in before.keys() | holder.keys():
                    if not is_unchanged(old := before.get(key, ABSENT), holder.get(key, ABSENT)):
                        found[id(holder), key] = partial(_set_item, holder, key, old)
            elif is_generator(holder):
                if digest(generator_state(holder)) != digest(before):
                    found[id(holder)] = partial(set_generator_state, holder, before)
            elif isinstance(holder, np.ndarray):
                if holder.tobytes() != before.tobytes():
                    found[id(holder)] = partial(np.copyto, holder, before)
            elif len(holder) != len(before) or not all(map(is_unchanged, holder, before)):
                found[id(holder)] = partial(
                    filled, holder, set(before) if isinstance(holder, set) else before
                )
        return found

    def put_back(self) -> None:
        undo(self.changes())

    def _copy(self, value: Any) -> bool:
        """Gives whether to go on to what the value holds."""
        if isinstance(value, (dict, *_CONTAINERS)):
            if len(value) <= self._largest:
                self._copies.append((value, dict(value) if isinstance(value, dict) else [*value]))
            return True
        if type(value) is torch.Tensor:
            is_order = value.is_cpu and value.layout is torch.strided and not value.is_shared()
            return is_order and value.dtype in _INDEX_TYPES and self._copy(value.numpy())
        if type(value) is np.ndarray:
            if value.size <= self._largest and value.flags.writeable:
                self._copies.append((value, value.copy()))
        elif is_generator(value):
            if type(value).__name__ != "SystemRandom":
                self._copies.append((value, generator_state(value)))
        elif isinstance(value, tuple):
            return True
        elif _is_foreign(value):
            self.holds_iterator |= isinstance(value, Iterator) and not hasattr(value, "seek")
        elif hasattr(value, "__dict__"):
            self._copies.append((vars(value), dict(vars(value))))
            return True
        return False


def undo(changes: Changes) -> None:
    for put_back in changes.values():
        put_back()


def _is_foreign(value: object) -> bool:
    package = package_of(type(value))
    return (
        package in ("torch", "numpy")
        or package in sys.stdlib_module_names
        or isinstance(value, type | torch.nn.Module | torch.optim.Optimizer)
    )


def _set_item(holder: dict[Any, Any], key: Any, value: Any) -> None:
    if value is ABSENT:
        holder.pop(key, None)
    else:
        holder[key] = value
