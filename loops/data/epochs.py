"""Telling a sampler or a dataset its epoch, unless the script does that itself."""

import functools
import inspect
import multiprocessing
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
import torch

from loops.data.hugging_face import must_keep_its_epoch
from loops.runtime.reachable import children

NAMES_OF_THE_EPOCH = ("epoch", "_epoch", "current_epoch")
_WRAPPERS_SEARCHED = 3


@dataclass
class _Calls:
    """The calls of one object's `set_epoch` that no loader has made."""

    count: int = 0
    latest: int | None = None


_watched: weakref.WeakValueDictionary[int, _Calls] = weakref.WeakValueDictionary()


class _Noticed:
    """A class's `set_epoch`, which notes the calls on the objects that a loader watches.

    It is in the class, since one in the object would go with its copies and set the original.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        functools.update_wrapper(self, function)

    def __get__(self, target: object, kind: object = None) -> Any:
        return self if target is None else types.MethodType(self, target)

    def __call__(self, target: object, /, *arguments: Any, **options: Any) -> Any:
        result = self._function(target, *arguments, **options)
        if (calls := _watched.get(id(target))) is not None:
            calls.count += 1
            calls.latest = _number(next(iter((*arguments, *options.values())), None))
        return result


def _calls_on(target: object) -> _Calls:
    for kind in type(target).__mro__:
        if (method := vars(kind).get("set_epoch")) is not None:
            if inspect.isfunction(method):
                kind.set_epoch = _Noticed(method)  # type: ignore[attr-defined]
            break
    return _watched.setdefault(id(target), _Calls())


class EpochSetter:
    """Calls an object's `set_epoch`, until the script has set another number for a pass."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.can_be_set = callable(getattr(target, "set_epoch", None))
        self._must_keep = self.can_be_set and must_keep_its_epoch(target)
        self.is_scripts, self._restores = self._must_keep, True
        self.asked: int | None = None
        """The number that the script has given last."""
        self._calls = _calls_on(target) if self.can_be_set else _Calls()
        self.note()

    @property
    def is_automatic(self) -> bool:
        return self.can_be_set and not self.is_scripts

    def __call__(self, epoch: int) -> None:
        if self.is_automatic:
            self._set(epoch)

    def note(self) -> None:
        self._left_at, self._counted = self._now(), self._calls.count

    def look(self, epoch: int) -> None:
        """See whether something else has set the epoch since `note`."""
        if self._calls.count != self._counted:
            self.asked = self._calls.latest
        elif (now := self._now()) not in (self._left_at, epoch):
            self.asked, self.is_scripts = now, True
        self.note()

    def begin(self, epoch: int) -> None:
        self.is_scripts |= self.asked not in (None, epoch)

    def leave_to_the_script(self) -> None:
        self.is_scripts = True

    def never_call(self, *, restores: bool) -> None:
        """With `restores`, a saved position still sets the epoch that something else had set."""
        self._must_keep, self.is_scripts, self._restores = True, True, restores

    @property
    def shows_its_epoch(self) -> bool:
        return self._now() is not None

    def forget_call(self, epoch: int) -> None:
        """A call with this number says nothing of later epochs."""
        if self.asked == epoch and not self.is_scripts:
            self.asked = None

    def state_dict(self) -> int | None:
        if not self.is_scripts:
            return None
        return self._now() if self.asked is None else self.asked

    def load_state_dict(self, epoch: int | None, asked: int | None) -> None:
        self.is_scripts = self._must_keep or epoch is not None
        self.asked = asked if epoch is None else epoch
        if self._restores and self.asked not in (None, self._now()):
            self._set(self.asked)

    def _set(self, epoch: int | None) -> None:
        before = self._calls.count, self._calls.latest
        self.target.set_epoch(epoch)
        self._calls.count, self._calls.latest = before

    def _now(self) -> int | None:
        return epoch_of(self.target) if self.can_be_set else None


def epoch_of(target: object) -> int | None:
    """The epoch that a sampler or a dataset shows in an attribute, if it does."""
    found = (getattr(target, name, None) for name in NAMES_OF_THE_EPOCH)
    return next((int(one) for one in found if isinstance(one, int | np.integer)), None)


def _number(value: object) -> int | None:
    is_tensor = isinstance(value, torch.Tensor) and value.numel() == 1
    return int(value) if is_tensor or isinstance(value, int | np.integer) else None  # type: ignore[call-overload]


def unshare_epoch(holder: object, depth: int = _WRAPPERS_SEARCHED) -> None:
    """Give this worker its own copy of an epoch that a dataset keeps in shared memory.

    A worker that resumes may read an earlier epoch again while another has begun the next.
    """
    for name, value in children(holder):
        is_epoch = isinstance(name, str) and "epoch" in name and not isinstance(holder, dict)
        if is_epoch and isinstance(value, torch.Tensor) and value.is_shared():
            vars(holder)[name] = value.clone()
        elif is_epoch and isinstance(value, Synchronized):
            vars(holder)[name] = multiprocessing.Value(type(value.get_obj()), value.value)
        elif depth and not isinstance(value, type | types.ModuleType):
            unshare_epoch(value, depth - 1)
