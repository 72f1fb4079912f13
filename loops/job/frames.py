"""Reading and setting the variables of a script's frame, and which values a snapshot may hold."""

import ctypes
import inspect
import sys
import types
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from loops.runtime.watch import SCALARS

_MOST_BYTES, _MOST_ITEMS = 1 << 20, 256


def values_in(frame: types.FrameType, passing: Collection[str] = ()) -> dict[str, Any]:
    """Before Python 3.13, a function's frame would keep values alive in a dict.

    So that drops the `passing` ones, and generators, whose end may mean that a pass is left.
    """
    own, code = frame.f_locals, frame.f_code
    hidden = {*code.co_varnames, *code.co_cellvars} if code.co_flags & inspect.CO_OPTIMIZED else ()
    found = {name: one for name, one in frame.f_globals.items() if name not in hidden} | dict(own)
    for name, one in list(own.items()) if hidden and type(own) is dict else ():
        if name in passing or type(one) is types.GeneratorType:
            del own[name]
    return found


def assign_in(frame: types.FrameType, values: Mapping[str, Any]) -> None:
    """Set variables as the frame's own code would."""
    own, code = frame.f_locals, frame.f_code
    is_function = code.co_flags & inspect.CO_OPTIMIZED
    for name, value in values.items():
        is_own = name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        (own if is_own or not is_function else frame.f_globals)[name] = value
    if is_function and sys.version_info < (3, 13):  # There, `f_locals` is only a copy.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        values_in(frame)


def is_number(value: Any) -> bool:
    """Whether it is a scalar, or a plain tensor of one element."""
    is_tensor = type(value) is torch.Tensor and value.layout is torch.strided
    return type(value) in SCALARS or isinstance(value, np.number) or (is_tensor and not value.ndim)


def small_copy(value: Any, *, may_nest: bool = True) -> Any:
    """A number, a small array or one container of those, without gradients. Else NotImplemented."""
    kind = type(value)
    if kind is torch.Tensor and value.layout is torch.strided and not value.is_nested:
        is_plain = not (value.is_meta or value.is_quantized) and value.nbytes <= _MOST_BYTES
        return value.detach() if is_plain else NotImplemented
    if kind is np.ndarray and value.dtype.kind in "biuf":
        return value if value.nbytes <= _MOST_BYTES else NotImplemented
    if kind in SCALARS or (isinstance(value, np.generic) and value.dtype.kind in "biuf"):
        return value
    if not may_nest or kind not in (list, tuple, dict) or len(value) > _MOST_ITEMS:
        return NotImplemented
    if kind is dict and not all(type(key) in (str, int) for key in value):
        return NotImplemented
    items = [small_copy(one, may_nest=False) for one in (value.values() if kind is dict else value)]
    if any(one is NotImplemented for one in items):
        return NotImplemented
    return dict(zip(value, items, strict=True)) if kind is dict else kind(items)
