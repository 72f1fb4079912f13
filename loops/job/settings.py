"""A job's settings as text, and their comparison with a snapshot's."""

import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

import tensorstore_fmt as tsf
from loops.data import ResumableLoader
from loops.data.source import fingerprint
from loops.engine.settings import KERNELS, layers_of
from loops.runtime.device import device_at
from loops.runtime.ranks import RankGroup
from loops.snapshots.descriptions import Settings, describe, flat
from loops.snapshots.fingerprints import fingerprints
from loops.snapshots.settings import environment
from loops.snapshots.values import HINTS, values_of
from loops.state.objects import UserObjects

LENGTH = "the loop's length"

trained_with: weakref.WeakSet[Optimizer] = weakref.WeakSet()
"""Those that a job of this process has had. Their options no longer say what the script chose."""


def settings_of(
    objects: UserObjects,
    values: Mapping[str, Any],
    config: Mapping[Any, Any],
    device: torch.device,
    ranks: RankGroup,
) -> Settings:
    """All ranks must call this together."""
    settings: Settings = defaultdict(dict, config=flat("config", config))
    for name, module in objects.modules.items():
        settings["model"] |= layers_of(module, name)
    for name, optimizer in objects.optimizers.items():
        settings["optimizer"][f"{name}'s class"] = type(optimizer).__name__
        for group, key, text in _options_of(name, optimizer):
            settings[group][key] = text
    together = nn.ModuleList(objects.modules.values())
    settings["environment"] |= environment(together, device_at(device), ranks)
    data = data_among({**objects.variables, **values}, values)
    for name, loader in data.items():
        found = loader.fingerprint if isinstance(loader, ResumableLoader) else fingerprint(loader)
        if found["batch_size"] is not None:
            settings["training"][f"{name}'s batch size"] = describe(found["batch_size"])
    # Only what all ranks have can be compared among them.
    names = ranks.gather(set(data))
    data = {name: one for name, one in data.items() if all(name in own for own in names)}
    settings |= fingerprints(objects.modules, data, objects.modules, ranks)
    settings |= values_of(objects.modules)
    for name, value in values.items():
        if isinstance(value, int | float | str):
            settings[HINTS] |= flat(f"the first value of job.{name}", value, name)
    return ranks.broadcast(dict(settings))


def data_among(variables: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """The loaders, and the datasets that neither they nor the job's state hold."""
    loaders = {k: v for k, v in variables.items() if isinstance(v, DataLoader | ResumableLoader)}
    held = {id(getattr(one, "dataset", None)) for one in loaders.values()} | {
        *map(id, state.values())
    }
    datasets = {k: v for k, v in variables.items() if isinstance(v, Dataset) and id(v) not in held}
    return loaders | datasets


def _options_of(name: str, optimizer: Optimizer) -> list[tuple[str, str, str]]:
    """A scheduler's state has the first rate, so a restore would undo a change to that."""
    found = []
    for number, group in enumerate(optimizer.param_groups):
        for option, value in group.items():
            kind = "environment" if option in KERNELS else "config"
            kind = "optimizer" if option == "initial_lr" else kind
            is_derived = option == "lr" and "initial_lr" in group
            if option not in ("params", "param_names") and not is_derived:
                found.append((kind, _option(name, number, option), describe(value)))
    return found


def _option(name: str, group: int, option: str) -> str:
    return f"{name}'s {option}" + f" in group {group}" * bool(group)


def stored_settings(file: tsf.File, new: Settings, optimizers: Mapping[str, Optimizer]) -> Settings:
    """A snapshot's settings, without the differences from `new` that are none."""
    old: Settings = defaultdict(dict, file.load("trainer", "settings"))
    for name in (name for name, one in optimizers.items() if one in trained_with):
        for group in ("config", "optimizer", "environment"):
            own = new.setdefault(group, {})
            for key in [key for key in (*own, *old[group]) if key.startswith(f"{name}'s ")]:
                own.pop(key, None)
                own |= {key: old[group][key]} if key in old[group] else {}
    lengths = old["limits"][LENGTH], new["limits"][LENGTH]
    for name, text in new["config"].items():
        # The entry that the loop's length comes from may have any name.
        if name.startswith("config") and (old["config"].get(name), text) == lengths:
            old["config"][name] = text
    return dict(old)


def changed_options(
    old: Settings, new: Settings, optimizers: Mapping[str, Optimizer]
) -> list[tuple[str, int, str, Any]]:
    """The options that the script has changed, which must outlast the restore."""
    return [
        (name, number, option, value)
        for name, optimizer in optimizers.items()
        for number, group in enumerate(optimizer.param_groups)
        for option, value in group.items()
        if (text := new["config"].get(key := _option(name, number, option))) is not None
        if old["config"].get(key, text) != text
    ]
