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
from loops.job.schedules import Schedule
from loops.runtime.device import device_at
from loops.runtime.ranks import RankGroup
from loops.snapshots.descriptions import Settings, describe, flat
from loops.snapshots.fingerprints import fingerprints
from loops.snapshots.identity import ANOTHER_DIRECTORY
from loops.snapshots.settings import environment
from loops.snapshots.values import HINTS, values_of
from loops.state.objects import UserObjects

LENGTH = "the loop's length"

trained_with: weakref.WeakSet[Any] = weakref.WeakSet()
"""Earlier jobs have had these optimizers and schedulers, and changed the script's options."""


def settings_of(
    objects: UserObjects,
    values: Mapping[str, Any],
    config: Mapping[Any, Any],
    schedules: Mapping[str, Schedule],
    device: torch.device,
    ranks: RankGroup,
) -> Settings:
    """All ranks must call this together."""
    settings: Settings = defaultdict(dict, config=flat("config", config))
    for name, module in objects.modules.items():
        settings["model"] |= layers_of(module, name)
    for name, optimizer in objects.optimizers.items():
        settings["optimizer"][f"{name}'s class"] = type(optimizer).__name__
        can_change = name not in schedules or schedules[name].can_change
        for group, key, text in _options_of(name, optimizer, name in schedules and can_change):
            settings[group][key] = text
        if name in schedules:
            settings["training" if can_change else "optimizer"] |= schedules[name].settings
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


def _options_of(name: str, optimizer: Optimizer, is_run_up: bool) -> list[tuple[str, str, str]]:
    """A scheduler's state has the first rate, so only one that `is_run_up` takes another."""
    found = []
    for number, group in enumerate(optimizer.param_groups):
        for option, value in group.items():
            kind = "environment" if option in KERNELS else "config"
            kind = "optimizer" if option == "initial_lr" and not is_run_up else kind
            is_derived = option == "lr" and "initial_lr" in group
            if option not in ("params", "param_names") and not is_derived:
                found.append((kind, _option(name, number, option), describe(value)))
    return found


def _option(name: str, group: int, option: str) -> str:
    return f"{name}'s {option}" + f" in group {group}" * bool(group)


def stored_settings(
    file: tsf.File,
    new: Settings,
    optimizers: Mapping[str, Optimizer],
    schedules: Mapping[str, Schedule],
) -> Settings:
    """A snapshot's settings, without the differences from `new` that are none."""
    old: Settings = defaultdict(dict, file.load("trainer", "settings"))
    for name in (name for name, one in optimizers.items() if one in trained_with):
        if name in schedules:
            schedules[name].require_same(old, trained_with, str(file.path))
        for group in ("config", "optimizer", "training", "environment"):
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


def way_on(old: Settings, new: Settings) -> str:
    """What a refusal ends with."""
    before, advice = old.get("optimizer", {}), ANOTHER_DIRECTORY
    now = new.get("optimizer", {})
    changed = (name for name, text in now.items() if before.get(name, text) != text)
    if any("'s initial_lr" in name or "'s scheduler" in name for name in changed):
        return (
            "To go on with another rate, make the optimizer and its schedulers as before, and set "
            f"the rate in its param_groups inside the loop, at the step that you choose. {advice}"
        )
    return advice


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
