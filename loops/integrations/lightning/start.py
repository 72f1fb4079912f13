"""What a call of `fit` starts from, as far as that is known before the script's `setup` hooks."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from loops.runtime.libraries import package_of
from loops.runtime.ranks import RankGroup
from loops.snapshots.descriptions import Settings, flat
from loops.snapshots.fingerprints import fingerprints, weights_of
from loops.snapshots.settings import trainer_settings
from loops.snapshots.values import values_of
from loops.state.objects import by_kind

HOW_TO_START_AFRESH = "To train afresh, give snapshots= another directory."
_OF_THE_TRAINER = (
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "precision"),
    *("limit_train_batches", "overfit_batches"),
)
_OF_LENGTH = ("T_max", "total_steps", "total_iters", "last_epoch", "_step_count")


def settings_of(trainer: Any, ranks: RankGroup, *, has_source: bool) -> Settings:
    """With `has_source`, a checkpoint is about to replace the weights."""
    module, datamodule = trainer.lightning_module, trainer.datamodule
    training = {name: getattr(trainer, name) for name in _OF_THE_TRAINER}
    training["hparams"] = {k: v for k, v in module.hparams.items() if k not in trainer._tuned}
    training["the step that it begins at"] = trainer.global_step
    if datamodule is not None:
        own = {
            k: v
            for k, v in vars(datamodule).items()
            if isinstance(v, int | float | str | os.PathLike)
        }
        given = own | dict(datamodule.hparams)
        training["datamodule"] = {
            name: os.fspath(one) if isinstance(one, os.PathLike) else one
            for name, one in given.items()
            if not name.startswith("_") and name not in trainer._tuned and not trainer.global_step
        }
    limits = {"max_steps": trainer.max_steps, "max_epochs": trainer.max_epochs}
    sources = {
        "training data": trainer.fit_loop._data_source,
        "validation data": trainer.fit_loop.epoch_loop.val_loop._data_source,
    }
    data = {name: one.instance for name, one in sources.items() if not one.is_module()}
    found = fingerprints({}, data, code_of(trainer) | {"model": module}, ranks)
    for group, values in values_of(code_of(trainer) | {"model": module}).items():
        # The tuner has set those, and `hparams` has the others.
        known = tuple(f".{name}" for name in (*trainer._tuned, *module.hparams))
        found[group] = {name: one for name, one in values.items() if not name.endswith(known)}
    if not has_source:
        found["weights"] = weights_of({"model": module}, ranks.size, early=is_built_late(module))
    groups: Mapping[str, Any] = {"training": training, "limits": limits}
    return trainer_settings(groups, module, trainer.strategy.root_device, ranks) | found


def is_built_late(module: LightningModule) -> bool:
    return any(
        is_overridden(name, module, LightningModule) for name in ("setup", "configure_model")
    )


def code_of(trainer: Any) -> dict[str, Any]:
    own = (one for one in trainer.callbacks if package_of(type(one)) != "lightning")
    return by_kind(own) | {"datamodule": trainer.datamodule}


def set_again(trainer: Any, unsaved: Sequence[str]) -> None:
    """Call each `on_train_epoch_start` that sets what no snapshot can hold, such as a file."""
    module = trainer.lightning_module
    for role, owner in (code_of(trainer) | {"model": module}).items():
        hook = getattr(owner, "on_train_epoch_start", None)
        names = getattr(getattr(hook, "__code__", None), "co_names", ())
        if hook is not None and any(f"{role}.{name}" in unsaved for name in names):
            hook(*() if owner is module else (trainer, module))


def optimizer_settings(trainer: Any) -> dict[str, str]:
    """The options that new optimizers and schedulers have, which a restore would overwrite."""
    found: dict[str, Any] = {}
    for number, optimizer in enumerate(trainer.optimizers):
        for index, group in enumerate(optimizer.param_groups):
            own = {k: v for k, v in group.items() if k not in ("fused", "foreach", "initial_lr")}
            own["lr"] = group.get("initial_lr", group.get("lr"))
            found[f"optimizer {number}'s group {index}"] = own
    for number, config in enumerate(trainer.lr_scheduler_configs):
        own = {k: v for k, v in vars(config.scheduler).items() if not k.startswith("_")}
        found[f"scheduler {number}"] = {k: v for k, v in own.items() if k not in _OF_LENGTH}
    numbers = {
        name: {k: v for k, v in own.items() if isinstance(v, int | float)}
        for name, own in found.items()
    }
    return {path: text for name, own in numbers.items() for path, text in flat(name, own).items()}
