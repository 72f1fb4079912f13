"""What a call of `fit` starts from, which tells its run from others."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

import tensorstore_fmt as tsf
from loops.data.passes import Passes
from loops.errors import SettingsChanged
from loops.runtime.libraries import package_of
from loops.runtime.ranks import RankGroup
from loops.snapshots.descriptions import Settings, flat
from loops.snapshots.fingerprints import fingerprints, samples_of, weights_of
from loops.snapshots.identity import Earlier, changes, decide
from loops.snapshots.settings import trainer_notices, trainer_settings
from loops.snapshots.snapshotter import Resumed, Snapshotter
from loops.snapshots.values import values_of
from loops.state.objects import by_kind

_OF_THE_TRAINER = (
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "precision"),
    *("limit_train_batches", "overfit_batches"),
)
_OF_LENGTH = ("T_max", "total_steps", "total_iters", "last_epoch", "_step_count")


class Identity:
    """The run is chosen by the settings that are known before the script's `setup` hooks.

    Others are known only once the weights are loaded, so a difference in them can only be refused.
    """

    def __init__(self, trainer: Any, snapshotter: Snapshotter, *, has_source: bool) -> None:
        self._trainer, self._snapshotter, self._has_source = trainer, snapshotter, has_source
        ranks = self._ranks = snapshotter.ranks
        self.settings = ranks.broadcast(_settings_of(trainer, ranks, has_source=has_source))
        self._early_weights = set(self.settings["weights"])
        self._stored: Settings = {}

    def compare(self, file: tsf.File, is_new_branch: bool) -> list[str]:
        """Gives notices of what has changed since a snapshot, or refuses it."""
        allowed = self._snapshotter.options.allow_changes
        notices = trainer_notices(file, self.settings, allowed, is_new_branch=is_new_branch)
        self._stored = file.load("trainer", "settings")
        return notices

    def note_weights(self) -> None:
        """Add those that the module's hooks have built."""
        module, ranks = self._trainer.lightning_module, self._ranks
        if _is_built_late(module) and not self._has_source:
            early = {k: v for k, v in self.settings["weights"].items() if k in self._early_weights}
            late = ranks.broadcast(weights_of({"model": module}, ranks.size))
            self.settings["weights"] = late | early

    def note_optimizers(self, resumed: Resumed | None) -> None:
        self._complete("optimizer", _optimizer_settings(self._trainer), resumed)

    def note_loaders(self, passes: Sequence[Passes], resumed: Resumed | None) -> None:
        """Add the data, if a hook has made it and will not make other data later."""
        trainer = self._trainer
        is_of_a_hook = trainer.fit_loop._data_source.is_module()
        if is_of_a_hook and not trainer.reload_dataloaders_every_n_epochs:
            loaders = {str(number): one.data for number, one in enumerate(passes)}
            samples = samples_of({"training data": loaders}, self._ranks)
            self._complete("samples", samples, None if self._snapshotter.is_new_branch else resumed)

    def _complete(self, group: str, own: dict[str, str], resumed: Resumed | None) -> None:
        own, before = self._ranks.broadcast(own), self._stored.get(group, {})
        self.settings[group] = self.settings.get(group, {}) | own
        if resumed is None:
            return
        run = Earlier(1, resumed.path, changes({group: before}, {group: own}, of_fit=False))
        choice = decide("resume", [run], allowed=self._snapshotter.options.allow_changes)
        if choice.action == "refuse":
            with self.giving_way():
                raise SettingsChanged(choice.line)

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        """A finished run that turns out to be another one must not stop the next start too."""
        try:
            yield
        except SettingsChanged as error:
            choice, runs = self._snapshotter.choice, self._snapshotter.directory.runs
            if choice is not None and choice.action == "result" and choice.line and runs:
                runs.forget_script()
                error.add_note("That run has finished, so the next start trains afresh.")
            raise


def _settings_of(trainer: Any, ranks: RankGroup, *, has_source: bool) -> Settings:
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
        found["weights"] = weights_of({"model": module}, ranks.size, early=_is_built_late(module))
    groups: Mapping[str, Any] = {"training": training, "limits": limits}
    return trainer_settings(groups, module, trainer.strategy.root_device, ranks) | found


def _is_built_late(module: LightningModule) -> bool:
    return any(
        is_overridden(name, module, LightningModule) for name in ("setup", "configure_model")
    )


def code_of(trainer: Any) -> dict[str, Any]:
    own = (one for one in trainer.callbacks if package_of(type(one)) != "lightning")
    return by_kind(own) | {"datamodule": trainer.datamodule}


def _optimizer_settings(trainer: Any) -> dict[str, str]:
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
