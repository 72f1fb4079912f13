"""One attribute of the data's objects: who has changed it, and its value for a position."""

import copy
import enum
import os
import random
import re
from collections import deque
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

import tensorstore_fmt as tsf
from loops.runtime.digests import sample
from loops.runtime.reachable import children
from loops.runtime.rng import GLOBAL_GENERATORS
from loops.runtime.secrets import holds_a_secret
from loops.runtime.watch import (
    ABSENT,
    CONTAINERS,
    MOST_ITEMS,
    SCALARS,
    Contents,
    Packing,
    Watch,
    bytes_in,
    is_array,
    unpacked,
)
from tensorstore_fmt.internal import is_generator

_MOST_BYTES = 16 << 20
_CACHE_BYTES, _CACHE_ITEMS = 1 << 16, 256
_LIGHT_BYTES, _LIGHT_ITEMS = 1 << 14, 256
_SMALL_BYTES, _SMALL_ITEMS = 1 << 20, 1 << 16
"""More than this, where reading puts it, is taken for samples and not for state."""
_ITEMS_ENTERED = 32
_PROCESS = "p"
_FACTORIES = (None, int, float, list, dict, set)
_FLAG = re.compile("open|init|load|ready|set_?up|prepared|connected|warned")

Record = dict[str, Any]


class By(enum.Enum):
    SCRIPT = enum.auto()
    READING = enum.auto()
    EPOCH = enum.auto()
    """The dataset's `set_epoch`, where the loader calls it."""


class Attribute:
    """`namespace[name]`, which the `owner`'s class may give a default."""

    def __init__(self, owner: object, namespace: dict[str, Any], name: str, first: Any) -> None:
        self.owner, self.namespace, self.name, self.first = owner, namespace, name, first
        self.default = getattr(type(owner), name, None) if first is ABSENT else first
        self.changed_by: set[By] = set()
        self.assignments = 0
        self.stands_alone = False
        """Its last change came with nothing that cannot be saved, such as a file."""
        self.is_independent = False
        """It has changed while its neighbours did not."""
        self._stored: set[tuple[type, bool]] = set()
        self.is_rewritten = False
        """It is a container of numbers that has done more than to grow."""
        self._numbers: list[Any] = []
        contents = _bounded(first, Contents(), 3)
        self.watch = Watch(contents) if contents.containers or contents.arrays else None
        size, items = sum(map(bytes_in, contents.arrays)), sum(map(len, contents.containers))
        self.is_light = size <= _LIGHT_BYTES and items + 32 * len(contents.arrays) <= _LIGHT_ITEMS
        self.may_be_filled = size > _SMALL_BYTES and ("cache" in name or _is_blank(contents.arrays))
        """It seems to be a large array for samples, in which a change may go unnoticed."""
        self.as_given: Record | None = None
        if size <= _SMALL_BYTES and items <= _SMALL_ITEMS and not contents.objects:
            self.keep_as_given()

    @property
    def value(self) -> Any:
        return self.namespace.get(self.name, ABSENT)

    @property
    def is_the_process(self) -> bool:
        """Whether it holds this process's id, to tell what was made before a fork."""
        return "pid" in self.name and type(self.value) is int and self.value == os.getpid()

    def keep_as_given(self) -> None:
        if self.watch and self.as_given is None and not self.changed_by:
            with suppress(tsf.UnsupportedValue, tsf.LimitExceeded):
                self.as_given = self._packed(_MOST_BYTES)

    def follow(self) -> None:
        """Call this after each read, to tell a few counts or a pool from a log or a cache."""
        if isinstance(value := self.value, dict | list) and len(value) <= _CACHE_ITEMS:
            before, self._numbers = self._numbers, [one for _, one in children(value, None)]
            if before and {int, float}.issuperset(map(type, before + self._numbers)):
                self.is_rewritten |= self._numbers[: len(before)] != before

    @property
    def is_cache(self) -> bool:
        """Whether reading fills it, and most likely gives the same samples without it."""
        if self.changed_by != {By.READING}:
            return False
        if "cache" in self.name or not isinstance(self.value, dict | list | set):
            return "cache" in self.name or self.may_be_filled
        if self.is_rewritten or self.assignments > 1:
            return False
        return self.default is None or self._began_blank()

    def _began_blank(self) -> bool:
        if self.as_given is None:
            return any(one is None for _, one in children(self.first))
        return all(one is None for _, one in children(self.as_given["value"]))

    @property
    def is_state(self) -> bool:
        """Whether it is neither a log, nor a secret, nor what a first read sets up again."""
        value = self.value
        if is_generator(value):
            return True
        if holds_a_secret(value, self.name):
            return False
        if self.changed_by != {By.READING}:
            return self.stands_alone
        if type(value) is list and self.is_cache and self._began_blank() and not self.assignments:
            is_log = value and SCALARS.issuperset(map(type, value[:8])) and None not in value[:8]
            return self.stands_alone and not is_log
        if "cache" in self.name and type(value) in SCALARS:
            return False
        is_flag = isinstance(value, bool) and _FLAG.search(self.name)
        is_set_up = self.assignments == 1 and (is_flag or isinstance(value, str | PurePath))
        return self.stands_alone and not is_set_up

    def record(self) -> Record:
        """A copy of its value.

        Raises:
            UnsupportedValue: If it holds a new object.
            LimitExceeded: If it is too large.
        """
        if self.is_the_process:
            return {"value": None, "marks": _PROCESS}
        value, most_bytes, most_items = self.value, _MOST_BYTES, MOST_ITEMS
        if self.is_cache:
            most_bytes, most_items = _CACHE_BYTES, _CACHE_ITEMS
        elif self.assignments and By.SCRIPT not in self.changed_by:
            most_bytes, most_items = _SMALL_BYTES, _SMALL_ITEMS
        if isinstance(value, CONTAINERS) and len(value) > most_items:
            raise tsf.LimitExceeded("it is too large")
        record = self._packed(most_bytes)
        if (kind := (type(value), len(record["marks"]) > 1)) not in self._stored:
            tsf.dumps(record)  # What the format refuses must not make a whole snapshot fail.
            self._stored.add(kind)
        return record

    def _packed(self, most_bytes: int) -> Record:
        value, watch = self.value, self.watch
        if type(value) is range and len(value) <= 1 << 20:
            value = list(value)
        known = {id(one) for _, one in watch.contents.objects} if watch else ()
        try:
            record = Packing(value, watch, self.first, known, most_bytes).record
        except RecursionError:
            raise tsf.UnsupportedValue("it holds itself") from None
        if "k" in record["marks"] and value is not self.first:
            raise tsf.UnsupportedValue("it holds other objects")
        return {"value": copy_of(record["value"]), "marks": record["marks"]}

    def load(self, record: Record | None) -> None:
        """Without a record, it becomes what it was at first, as far as that is known."""
        record = record or self.as_given
        if record is not None and record["marks"] == _PROCESS:
            self.namespace[self.name] = os.getpid()
        elif record is not None:
            device = self.value.device if torch.is_tensor(self.value) else torch.device("cpu")
            copied = {**record, "value": copy_of(record["value"])}
            self.namespace[self.name] = unpacked(self.first, copied, device)
        elif self.first is ABSENT:
            self.namespace.pop(self.name, None)
        else:
            self.namespace[self.name] = self.first
        self._numbers = []


def is_global(value: object) -> bool:
    """The global generators are seeded for each batch, and saved with the run."""
    return any(value is one for one in GLOBAL_GENERATORS)


def _bounded(value: Any, contents: Contents, depth: int) -> Contents:
    """What a value holds, but not what the samples in a long list hold."""
    if is_global(value):
        contents.objects.append(("", value))
    elif isinstance(value, CONTAINERS):
        contents.containers.append(value)
        is_entered = depth and len(value) <= _ITEMS_ENTERED and len(contents.containers) < 64
        for _, item in children(value, _ITEMS_ENTERED if is_entered else 1):
            if is_entered:
                _bounded(item, contents, depth - 1)
            elif type(item) not in SCALARS:
                contents.objects.append(("", item))
    elif is_array(value) and (not isinstance(value, np.ndarray) or value.flags.writeable):
        contents.arrays.append(value)
    elif type(value) not in SCALARS:
        contents.objects.append(("", value))
    return contents


def _is_blank(arrays: list[Any]) -> bool:
    if (first := max(arrays, key=bytes_in)).ndim < 2:
        return False
    if isinstance(first, np.ndarray):
        return not any(first.flat[:: first.size // 16 + 1].tobytes())
    return first.layout is torch.strided and not first.is_meta and not sample(first, 16).any()


def copy_of(value: Any) -> Any:
    """A copy of a packed value, which stays as it is while the data is read on."""
    if type(value) in SCALARS or isinstance(value, np.generic | PurePath):
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return np.array(value)
    if isinstance(value, dict) and getattr(value, "default_factory", None) in _FACTORIES:
        copy_of(list(value))
        same = copy.copy(value)
        for key, item in value.items():
            same[key] = copy_of(item)
        return same
    if isinstance(value, CONTAINERS) and not isinstance(value, dict):
        items = value if SCALARS.issuperset(map(type, value)) else map(copy_of, value)
        return deque(items, value.maxlen) if isinstance(value, deque) else type(value)(items)
    if is_generator(value) and not (is_global(value) or isinstance(value, random.SystemRandom)):
        return copy.copy(value) if hasattr(value, "getstate") else copy.deepcopy(value)
    raise tsf.UnsupportedValue(f"it holds a new {type(value).__name__}")
