"""The settings that a run's objects hold themselves, such as a loss's weight or a teacher."""

import functools
import inspect
import re
import types
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from loops.runtime.clocks import clock_of
from loops.runtime.libraries import is_scripts, methods_of, package_of, variables_read_by
from loops.runtime.reachable import children
from loops.runtime.secrets import words_of
from loops.runtime.wrappers import bare_modules
from loops.snapshots.descriptions import Settings, flat, text_digest
from loops.snapshots.fingerprints import LOADED, weights_of
from loops.state.search import ignored_in

VALUES, HINTS = "values", "hints"
"""A fraction or a teacher tells runs apart. A count, a flag or a text may belong to one start."""

_COMPUTING = ("trainer", "loss", "collator")
_OF_TIME = re.compile(
    r"\b(times?|t|seconds?|secs?|minutes?|hours?|elapsed|timeout|deadline|sleep|delay|pause|wait)\b"
)
_OF_A_STOP = re.compile(r"\b(stop|kill|crash|die|fail|interrupt|preempt)")
_A_COEFFICIENT = re.compile(r"(.* )?(alpha|beta|gamma|lambda|lam|tau|weight|temperature|margin)")
_DEPTH = 2


def values_of(given: Mapping[str, Any]) -> Settings:
    """`given` has the modules, and the functions and objects that the script gave, by role."""
    modules = {role: one for role, one in given.items() if isinstance(one, nn.Module)}
    walk = _Walk({id(one) for module in modules.values() for one in module.parameters()})
    for role, value in given.items():
        with suppress(Exception):  # A proxy may raise anything when it is looked at.
            walk.visit(role, value, role in _COMPUTING or role in modules, _DEPTH)
    found = {
        group: {name: ", ".join(texts) for name, texts in walk.found[group].items()}
        for group in (VALUES, HINTS)
    }
    if "model" in modules:
        frozen = sum(not one.requires_grad for one in modules["model"].parameters())
        found[VALUES]["the number of frozen parameters"] = str(frozen)
    return found


class _Walk:
    def __init__(self, parameters: set[int]) -> None:
        self.found = {group: defaultdict[str, dict[str, None]](dict) for group in (VALUES, HINTS)}
        self._parameters, self._seen = parameters, set[int]()

    def visit(self, role: str, value: Any, computes: bool, depth: int) -> None:
        """Only what `computes` the loss or the batches counts with its texts and its variables."""
        if isinstance(value, nn.Module):
            for _, layer in bare_modules(value):
                if id(layer) not in self._seen:
                    self._seen.add(id(layer))
                    self._add(_attributes(layer, role), computes, depth)
        elif id(value) not in self._seen:
            self._seen.add(id(value))
            self._add(_parts(value, role, computes), computes, depth)
        if computes:
            kinds = map(type, value.modules() if isinstance(value, nn.Module) else [value])
            bases = (base for kind in dict.fromkeys(kinds) for base in kind.__mro__)
            for base in [one for one in bases if is_scripts(one) and id(one) not in self._seen]:
                self._seen.add(id(base))
                for method in (one for name, one in methods_of(base) if name != "__init__"):
                    self._add(_variables(method, base.__name__), computes, 0)

    def _add(self, parts: Iterator[tuple[str, str, Any]], computes: bool, depth: int) -> None:
        for prefix, name, value in parts:
            if isinstance(value, int | float | str):
                if group := _group_of(name, value, computes):
                    for path, text in flat(prefix + name, value, name).items():
                        self.found[group][path][text] = None
            elif isinstance(value, nn.Module) and any(True for _ in value.parameters()):
                if computes and self._parameters.isdisjoint(map(id, value.parameters())):
                    self._add_teacher(prefix + name, value)
            elif depth and _has_settings(value):
                self.visit(name, value, computes, depth - 1)

    def _add_teacher(self, path: str, module: nn.Module) -> None:
        weights = weights_of({"": module}, 1, early=True)
        group = VALUES if weights else HINTS
        weights = weights or weights_of({"": module}, 1)
        if not any(name.endswith(" shards") for name in weights):
            digests = "".join(one.removesuffix(LOADED) for one in weights.values())
            self.found[group][f"the digest of {path}"][text_digest(digests)] = None


def _group_of(name: str, value: object, computes: bool) -> str | None:
    words = words_of(name)
    if _OF_TIME.search(words) or _OF_A_STOP.search(words) or clock_of(name, value):
        return None
    if isinstance(value, float) or (type(value) is int and _A_COEFFICIENT.fullmatch(words)):
        return VALUES
    return HINTS if computes or isinstance(value, int) else None


def _has_settings(value: object) -> bool:
    if isinstance(value, types.FunctionType):
        return is_scripts(value)
    is_code = isinstance(value, functools.partial | nn.Module)
    return is_code or (callable(value) and not isinstance(value, type) and is_scripts(type(value)))


def _parts(value: Any, role: str, computes: bool) -> Iterator[tuple[str, str, Any]]:
    if isinstance(value, functools.partial):
        parts = {"func": value.func, **{f"args[{n}]": one for n, one in enumerate(value.args)}}
        yield from ((f"{role}'s ", name, one) for name, one in (parts | value.keywords).items())
    elif isinstance(value, types.MethodType):
        yield from _attributes(value.__self__, role)
    elif isinstance(value, types.FunctionType):
        if computes and (is_scripts(value) or package_of(value) == "loops"):
            yield from _variables(inspect.unwrap(value), role)
    else:
        yield from _attributes(value, role)


def _variables(function: Any, role: str) -> Iterator[tuple[str, str, Any]]:
    return ((f"{role}'s ", name, one) for name, one in variables_read_by(function))


def _attributes(owner: Any, role: str) -> Iterator[tuple[str, str, Any]]:
    """By the name of the class, so that a model's layers of one kind share a name."""
    kind: type = type(owner)
    ignored = frozenset[str]() if role == "collator" else ignored_in(kind)
    prefix, is_own = kind.__name__.removeprefix("FSDP") + ".", is_scripts(kind)
    for name, value in () if isinstance(owner, dict | list | tuple) else children(owner):
        if name not in ignored and (is_own or not name.startswith("_")):
            yield prefix, name, value
