"""A run's settings as text that is the same in every process, and what a change to each means."""

import argparse
import dataclasses
import enum
import functools
import os
import re
import types
from collections.abc import Collection, Mapping, MutableSequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

import tensorstore_fmt as tsf
from loops.errors import SettingsChanged
from loops.runtime.device import Device, device_at
from loops.runtime.ranks import RankGroup
from tensorstore_fmt.internal import (
    COMPILED,
    Progress,
    Stage,
    check_nesting,
    items_of,
    require_loop,
    some,
)

Settings = dict[str, dict[str, str]]
"""Descriptions by name, in groups that are each treated in one way."""

REFUSED_CHANGES = ("config", "model", "data", "seed", "vocabulary")
_OPTION = re.compile(r"(?:, )?\b(\w+)=(?:\([^()]*\)|[^,()]*)")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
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
    """The user's settings as a dict, from a mapping, a dataclass or parsed arguments."""
    check_nesting(config)
    plain = {} if config is None else _plain(config)
    if not isinstance(plain, dict):
        raise TypeError(
            "config must be a dict, a dataclass or an argparse.Namespace, "
            f"not {type(config).__name__}."
        )
    return plain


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


def flat(name: str, value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping):
        return {name: describe(value)}
    return {k: v for key, item in value.items() for k, v in flat(f"{name}[{key!r}]", item).items()}


def environment(model: nn.Module, device: Device, ranks: RankGroup) -> dict[str, str]:
    found = {
        "torch's version": torch.__version__,
        "numpy's version": np.__version__,
        **device.settings(),
        "the number of ranks": ranks.size,
        "the number of threads": torch.get_num_threads(),
        "the processor's instruction set": torch.backends.cpu.get_cpu_capability(),
        "torch.use_deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "torch.compile": any(COMPILED in module._modules for module in model.modules()),
    }
    return {name: str(value) for name, value in found.items()}


def trainer_settings(
    training: Mapping[str, Any],
    limits: Mapping[str, Any] | None,
    model: nn.Module,
    device: torch.device,
    ranks: RankGroup,
) -> Settings:
    """Rank 0's settings in another library's trainer. `limits` decide how long its run is."""
    own = {
        group: {
            name: text for key, value in values.items() for name, text in flat(key, value).items()
        }
        for group, values in {"training": training, "limits": limits}.items()
        if values is not None
    }
    return ranks.broadcast(own | {"environment": environment(model, device_at(device), ranks)})


def trainer_notices(file: tsf.File, now: Settings) -> list[str]:
    """What has changed since a trainer's snapshot. Raises if that could have no effect."""
    old, progress = file.load("trainer", "settings"), require_loop(file.lazy(), file.path).progress
    has_work = progress.stage is not Stage.FINISHED or old.get("limits") != now.get("limits")
    return Comparison(old, now, {}, str(file.path), progress, has_work, (), True).notices()


def _same_module(one: str, other: str) -> bool:
    """Equal but for options that only one names: torch 2.13 prints batch norm's bias, 2.11 not."""
    both = {*_OPTION.findall(one)} & {*_OPTION.findall(other)}
    shared = {
        _OPTION.sub(lambda found: found[0] * (found[1] in both), text) for text in (one, other)
    }
    return len(shared) == 1


def _differences(old: Settings, new: Settings, group: str) -> list[tuple[str, str]]:
    """Each changed setting's name, and a sentence about it."""
    before, now = old.get(group, {}), new.get(group, {})
    return [
        (name, f"{name} was {before.get(name, 'absent')} and is {now.get(name, 'absent')}")
        for name in {**before, **now}
        if before.get(name) != now.get(name)
    ]


def _listed(changes: list[tuple[str, str]]) -> str:
    return some([sentence for _, sentence in changes], 6, "; ")


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The settings of a snapshot at `path`, beside those of this start."""

    old: Settings
    new: Settings
    defaults: Settings
    """What a setting is taken to have been if the snapshot is older than it."""
    path: str
    progress: Progress
    has_work: bool
    """Whether this start will train at all."""
    allowed: Collection[str]
    own_data: bool
    """Each rank has its own data, whose length depends on how many ranks there are."""

    def notices(self) -> list[str]:
        """What to tell the user. Raises `SettingsChanged` if the run may not go on."""
        if changes := self._of("optimizer"):
            raise self._refusal(changes, "Its optimizer state does not fit this run.")
        applied: list[tuple[str, str]] = []
        for group in REFUSED_CHANGES:
            changes = self._of(group)
            if changes and group not in self.allowed:
                advice = f"To go on from it all the same, give Snapshots allow_changes=[{group!r}]."
                raise self._refusal(changes, _CAUSES.get(group, "") + advice)
            applied += changes
        limits, training = self._of("limits"), self._of("training")
        self._sort_plan_changes(limits, training)
        if training and not self.has_work:
            raise self._refusal(
                training, "That run has done all its training, so the change would have no effect."
            )
        notices = []
        if applied := applied + training + limits:
            notices.append(f"Resuming with changed settings: {_listed(applied)}.")
        if self.has_work and (changes := self._of("environment")):
            notices.append(f"The resumed run is no longer bit-exact: {_listed(changes)}.")
        return notices

    def _of(self, group: str) -> list[tuple[str, str]]:
        defaults = self.defaults.get(group, {}) if group in self.old else {}
        changes = _differences({group: defaults | self.old.get(group, {})}, self.new, group)
        environment = dict(_differences(self.old, self.new, "environment"))
        if group == "data" and self.own_data and "the number of ranks" in environment:
            return []
        if group == "model" and "torch's version" in environment:
            before, now = self.old.get(group, {}), self.new.get(group, {})
            return [c for c in changes if not _same_module(before.get(c[0], ""), now.get(c[0], ""))]
        if group in ("training", "environment"):
            # A new release of torch may give an optimizer a new option.
            both = self.old.get(group, {}).keys() & self.new.get(group, {}).keys()
            return [change for change in changes if change[0] in both]
        return changes

    def _sort_plan_changes(self, limits: list[Any], training: list[Any]) -> None:
        current = len(self.progress.phases) - 1
        for number in range(2):
            changes = self._of(f"phase {number}")
            if changes and number < current:
                raise self._refusal(changes, "That phase is over, and the next one has started.")
            for change in changes:
                only_length = change[0].endswith((" epochs", " steps", " patience"))
                (limits if only_length or number > current else training).append(change)

    def _refusal(self, changes: list[tuple[str, str]], reason: str) -> SettingsChanged:
        return SettingsChanged(
            f"{self.path} was made with other settings: {_listed(changes)}. {reason} "
            "For a new run, use another directory."
        )


_CAUSES = {
    "data": "A random split changes with each start unless loops.seed_everything comes before it. "
}
