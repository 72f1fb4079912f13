"""Telling the script's own code from that of the libraries that it uses."""

import dis
import inspect
import re
import sys
import sysconfig
import types
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, cast

_STOCK = ("torch", "transformers", "accelerate", "lightning", "loops")
_ASSIGNED = re.compile(r"\bself\.(\w+)(?=[\w., ]*(?::[^=\n]+)? [-+|]?= )")


def package_of(code: Any) -> str:
    """That of a class or a function."""
    return str(getattr(code, "__module__", "")).partition(".")[0]


def is_scripts(code: Any) -> bool:
    """Whether a class or a function comes from neither Python nor an installed package."""
    return _is_scripts(str(getattr(code, "__module__", "")))


@lru_cache(maxsize=4096)
def _is_scripts(module: str) -> bool:
    package = module.partition(".")[0]
    if package in ("loops", "tensorstore_fmt", *_STOCK) or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_installed = file.startswith(sysconfig.get_path("purelib")) or "-packages" in file
    return module == "__main__" or not is_installed


def methods_of(kind: type) -> Iterator[tuple[str, types.FunctionType]]:
    """Those that the class itself defines, without their decorators."""
    for name, member in list(vars(kind).items()):
        member = member.fget if isinstance(member, property) else member
        if isinstance(member, types.FunctionType | staticmethod | classmethod):
            function = inspect.unwrap(cast(Any, getattr(member, "__func__", member)))
            if isinstance(function, types.FunctionType):
                yield name, function


@lru_cache(maxsize=4096)
def globals_in(code: types.CodeType) -> tuple[str, ...]:
    """The names of the module's variables that a function reads or sets."""
    kinds = ("LOAD_GLOBAL", "STORE_GLOBAL")
    uses = (one for one in dis.get_instructions(code) if one.opname in kinds)
    inner = (one for one in code.co_consts if isinstance(one, types.CodeType))
    return (*(one.argval for one in uses), *(name for one in inner for name in globals_in(one)))


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    """The present values of the variables that a function closes over."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found


def variables_read_by(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Those of its closure and its module that it does not set, and its arguments' defaults."""
    code = function.__code__
    stores = ("STORE_GLOBAL", "STORE_DEREF")
    stored = {one.argval for one in dis.get_instructions(code) if one.opname in stores}
    found = {name: function.__globals__.get(name) for name in globals_in(code)}
    found |= closure_of(function)
    arguments = reversed(code.co_varnames[: code.co_argcount])
    found |= dict(zip(arguments, reversed(function.__defaults__ or ()), strict=False))
    return ((name, one) for name, one in found.items() if name not in stored)


@lru_cache(maxsize=4096)
def stock_attributes(kind: type) -> frozenset[str]:
    """Those that an object has from a stock base class, whose own library looks after them.

    A layer's options are not among them, since a schedule may change one, such as dropout's rate.
    """
    names: set[str] = set()
    for base in kind.__mro__:
        is_layer = base.__name__ not in ("Module", "LightningModule") and any(
            one.__name__ == "Module" for one in base.__mro__
        )
        package = package_of(base)
        if package in _STOCK and (package == "lightning" or not is_layer):
            names |= vars(base).keys() | getattr(base, "__annotations__", {}).keys()
            names |= _assigned_in(base.__module__)
    return frozenset(names)


@lru_cache(maxsize=256)
def _assigned_in(module: str) -> frozenset[str]:
    with suppress(OSError, TypeError):  # It was installed without its source.
        return frozenset(_ASSIGNED.findall(inspect.getsource(sys.modules[module])))
    return frozenset()
