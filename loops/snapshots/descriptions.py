"""Settings as text that is the same in every process, and has no secrets."""

import argparse
import dataclasses
import enum
import functools
import os
import re
import socket
import types
from collections.abc import Mapping, MutableSequence
from typing import Any

import xxhash

from loops.runtime.secrets import is_secret, masked, masked_text
from tensorstore_fmt.internal import check_nesting, items_of

Settings = dict[str, dict[str, str]]
"""Descriptions by name, in groups that are each treated in one way."""

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID", "AWS_BATCH_JOB_ID")
_SIMPLE = (bool, int, float, str, type(None))


def describe(value: Any) -> str:
    if isinstance(value, _SIMPLE):
        return repr(float(value) if isinstance(value, float) else value)  # numpy's float64 is one.
    if isinstance(value, Mapping):
        items = sorted(f"{describe(key)}: {describe(item)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(describe, value)) + "]"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(describe, value))) + "}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (field.name for field in dataclasses.fields(value) if field.compare)
        settings = ", ".join(f"{name}={describe(getattr(value, name))}" for name in fields)
        return f"{type(value).__name__}({settings})"
    if isinstance(value, functools.partial):
        return f"partial({describe([value.func, value.args, value.keywords])})"
    if isinstance(value, types.FunctionType):
        return _function(value)
    if hasattr(value, "tolist") and not isinstance(value, type):
        return describe(value.tolist())
    if type(value).__repr__.__qualname__ == "object.__repr__":
        return type(value).__name__
    return without_addresses(repr(value))


def _function(function: types.FunctionType) -> str:
    """By the names and the plain constants that it uses, which is where a changed number shows."""
    code = function.__code__
    used = [*code.co_consts, *(function.__defaults__ or ())]
    used += [function.__globals__.get(name) for name in code.co_names]
    for cell in function.__closure__ or ():
        try:
            used.append(cell.cell_contents)
        except ValueError:  # a variable that has no value yet
            continue
    numbers = [value for value in used if isinstance(value, int | float)]
    return f"a function of {', '.join([*code.co_names, *map(repr, numbers)]) or 'its arguments'}"


def without_addresses(text: str) -> str:
    return _ADDRESS.sub("", text)


def text_digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())


def plain_config(config: Any) -> dict[Any, Any]:
    """The user's settings, from a mapping, a dataclass or a namespace, without secrets."""
    check_nesting(config)
    plain = {} if config is None else _plain(config)
    if not isinstance(plain, dict):
        raise TypeError(
            "config must be a dict, a dataclass or an argparse.Namespace, "
            f"not {type(config).__name__}."
        )
    return dict(masked(plain))


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, argparse.Namespace | types.SimpleNamespace):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in items_of(value).items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, MutableSequence):
        return list(map(_plain, items_of(value).values()))
    if isinstance(value, enum.Enum):
        return value.name
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def flat(name: str, value: Any, key: object = None) -> dict[str, str]:
    """A description for each value in nested mappings, but for secrets."""
    if is_secret(name if key is None else key, value):
        return {}
    if not isinstance(value, Mapping):
        return {name: _without_job(masked_text(describe(masked(value))), value)}
    items = items_of(value).items()
    return {k: v for own, item in items for k, v in flat(f"{name}[{own!r}]", item, own).items()}


def _without_job(text: str, value: object) -> str:
    """A path or a name may have the scheduler's id for this job in it, or the node's name."""
    if isinstance(value, str | os.PathLike):
        for own in (*map(os.environ.get, _JOB_IDS), socket.gethostname()):
            if own and len(own) > 3 and not own.isalpha():
                text = re.sub(rf"(?<![^\W_]){re.escape(own)}(?![^\W_])", "<this job>", text)
    return text
