"""numpy's objects that are no array of numbers: arrays of text or times, and generators."""

import re
from typing import Any

import numpy as np

from ..errors import UnsupportedValue
from ..format.tree import Object
from .objects import Builder, expect

ARRAY = "numpy.ndarray"
"""Its parts are its bytes, as uint8 with one more dimension. Its details are its dtype."""
STRINGS = "numpy.strings"
"""An array of strings of any length. Its parts are a flat list."""
FIXED_WIDTH = re.compile(r"(<U|\|S)[1-9][0-9]{0,8}|<[Mm]8(\[[0-9]{0,9}[A-Za-z]{1,2}\])?")

_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def take_apart(value: Any) -> Object | None:
    if type(value) in (np.str_, np.bytes_):
        return Object(f"numpy.{type(value).__name__}", value.__getnewargs__()[0])
    if type(value) in (np.ndarray, np.memmap):
        return _split_array(value)
    if isinstance(value, np.random.RandomState):
        return Object("numpy.random.RandomState", _checked(value.get_state(legacy=False)))
    if isinstance(value, np.random.Generator):
        # What it spawns comes from its seed, and not from its state.
        seed = getattr(value.bit_generator.seed_seq, "state", None)
        parts = {**_checked(value.bit_generator.state), "seed": seed}
        return Object("numpy.random.Generator", parts)
    return None


def _split_array(array: Any) -> Object | None:
    little = array.dtype.newbyteorder("<") if array.dtype.kind in "USMm" else array.dtype
    if FIXED_WIDTH.fullmatch(little.str):
        flat = np.ascontiguousarray(array, little).reshape(-1).view(np.uint8)
        return Object(ARRAY, np.asarray(flat).reshape(*array.shape, array.itemsize), little.str)
    if array.dtype.kind in "OT" and all(type(item) is str for item in array.flat):
        details = {"dtype": array.dtype.kind, "shape": array.shape}
        return Object(STRINGS, array.reshape(-1).tolist(), details)
    return None


def is_like(stored: Object, array: Any) -> bool:
    """Whether the stored object is an array with this one's dtype and shape."""
    if stored.name == STRINGS:
        return bool(stored.details == {"dtype": array.dtype.kind, "shape": array.shape})
    found = stored.name, stored.details, getattr(stored.parts, "dims", None)
    return found == (ARRAY, array.dtype.str.replace(">", "<"), (*array.shape, array.itemsize))


def _build_array(data: Any, dtype: str) -> Any:
    data = np.ascontiguousarray(data if type(data) is np.ndarray else data.cpu().numpy())
    if not FIXED_WIDTH.fullmatch(dtype) or data.dtype != np.uint8:
        raise ValueError(f"it has the dtype {dtype!r:.40}")
    if data.shape[-1] != np.dtype(dtype).itemsize:
        raise ValueError("its bytes do not make whole elements")
    flat = data.reshape(-1)
    if "U" in dtype and flat.view(np.uint32).max(initial=0) > 0x10FFFF:
        raise ValueError("it holds a character that Unicode lacks")
    return flat.view(dtype).reshape(data.shape[:-1])


def _build_strings(items: Any, details: dict[str, Any]) -> Any:
    dtype: Any = {"O": np.dtype(object), "T": np.dtypes.StringDType()}[details["dtype"]]
    return np.array([expect(item, str) for item in items], dtype).reshape(details["shape"])


def _checked(state: Any) -> Any:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise UnsupportedValue(f"its bit generator {state['bit_generator']!r:.40} is not numpy's")
    # numpy takes these positions on trust, and would read outside its buffers.
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("its position lies outside its state")
    return state


def set_state(generator: Any, state: dict[str, Any]) -> None:
    def on_host(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: on_host(item) for key, item in value.items()}
        return value.cpu().numpy() if hasattr(value, "cpu") else value

    if isinstance(generator, np.random.RandomState):
        generator.set_state(on_host(state))
    else:
        generator.bit_generator.state = on_host(state)


def _build_generator(state: Any, details: Any) -> Any:
    seed = _checked(state)["seed"]
    if seed is not None and not 4 <= seed["pool_size"] <= 1024:
        raise ValueError("its seed's pool has an impossible size")
    sequence = np.random.SeedSequence(0) if seed is None else np.random.SeedSequence(**seed)
    generator = np.random.Generator(_BIT_GENERATORS[state["bit_generator"]](sequence))
    set_state(generator, state)
    return generator


def _build_random_state(state: Any, details: Any) -> Any:
    generator = np.random.RandomState(_BIT_GENERATORS[_checked(state)["bit_generator"]](0))
    set_state(generator, state)
    return generator


BUILDERS: dict[str, Builder] = {
    ARRAY: _build_array,
    STRINGS: _build_strings,
    "numpy.str_": lambda text, _: np.str_(expect(text, str)),
    "numpy.bytes_": lambda data, _: np.bytes_(expect(data, bytes)),
    "numpy.random.Generator": _build_generator,
    "numpy.random.RandomState": _build_random_state,
}
