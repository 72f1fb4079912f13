"""A run's state as the named parts of a snapshot, in the layout of spec/loop-state.md."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn

import tensorstore_fmt as tsf
from loops.engine.batch_stream import BatchStream
from loops.engine.loss import Sums, autocast_dtype
from loops.engine.state import TrainingState
from loops.engine.weights import Fingerprints
from loops.errors import SettingsChanged, notify
from loops.machine.plans import Phase
from loops.machine.transitions import Resumed, advance
from loops.runtime.rng import RandomState, seed_from
from loops.runtime.settings_text import describe, digest, without_addresses
from loops.runtime.wrappers import bare_modules
from loops.snapshots import parts
from loops.snapshots.parts import InPlace, OfEachRank, Part, Parts, Stored, Total
from loops.snapshots.reading import read_record
from loops.snapshots.settings import Comparison, Settings, check_plan
from loops.snapshots.snapshotter import Snapshots
from tensorstore_fmt.internal import COMPILED, PartialModule, Progress, Stage, check

_VALIDATING = (Stage.VALIDATING, Stage.VALIDATING_EMA)


class SnapshotState:
    """Names each part of a run for the snapshotter, and judges whether a snapshot fits the run."""

    def __init__(self, state: TrainingState, options: Snapshots) -> None:
        self._state, self._options = state, options
        self._settings = state.ranks.broadcast(settings_of(state))
        self._fingerprints = Fingerprints()

    def left_out(self, *, afresh: bool = False) -> dict[str, str]:
        """The fingerprints of the parameters that snapshots leave out, which must not change."""
        frozen = self._state.weights.frozen() if self._options.skip_frozen else {}
        return self._fingerprints.of(frozen, afresh=afresh)

    def parts(self) -> Parts:
        """The parts to save. All ranks must save them together."""
        return _Layout(self._state, self._settings, self.left_out(), None).parts()

    def overlappable_tensors(self) -> list[torch.Tensor]:
        """Those of the parts' tensors that no forward or backward pass changes."""
        values = self._state.weights.overlappable()
        for optimizer in self._state.optimizers.by_name.values():
            entries = (entry for entry in optimizer.state.values() if isinstance(entry, dict))
            values += (value for entry in entries for value in entry.values())
        return list({id(value): value for value in values if torch.is_tensor(value)}.values())

    def check_that_it_can_be_saved(self) -> None:
        """Find a value that cannot be stored now, rather than hours into the run."""
        state = self._state
        self.left_out()
        for phase in reversed(state.rules.phases):
            state.rates.start_phase(phase)
            check({"resume": {"schedule": state.rates.state_dict()}})
        state.optimizers.reset_hyperparameters()
        if state.ranks.distributed:
            own = {"metrics": state.metrics, "listeners": state.listeners}
            check(
                {"config": state.config, "extras": state.extras.state_dict(replicated=False), **own}
            )
        else:
            check(parts.state_of(self.parts(), state.ranks))

    def compare(self, file: tsf.File) -> tuple[Progress, list[str]]:
        """The snapshot's progress, and what to tell the user. Raises if the run may not go on."""
        state, path, progress = self._state, str(file.path), read_record(file).progress
        if "resume" not in file.keys():  # noqa: SIM118 (a file is no dict)
            raise SettingsChanged(
                f"{path} was imported from another program, and holds no exact position. Load its "
                "weights in init= with loops.read_weights, and use another directory."
            )
        check_plan(state.rules.phases, progress, path)
        after, _ = advance(state.rules, progress, Resumed())
        ending = after.before_ending is not None and not state.rules.another_phase_follows(after)
        notices = Comparison(
            file.load("resume", "settings"),
            self._settings,
            defaults_of(state),
            path,
            progress,
            has_work=not ending,
            allowed=self._options.allow_changes,
            own_data=not state.batches.loader.shared,
        ).notices()
        self._fingerprints.check(file.load("resume", "frozen"), state.weights.parameters, path)
        if progress.stage in _VALIDATING and state.validation is None:
            raise SettingsChanged("The snapshot is from a validation, and this run has none.")
        return progress, notices

    def restore(self, file: tsf.File, progress: Progress) -> dict[str, torch.Tensor]:
        """Load every part. Gives the buffers in which this rank differs from the stored model.

        No rank waits for another here, since one may meet damage and leave.
        """
        state, rank = self._state, self._state.ranks.rank
        layout = _Layout(state, self._settings, file.load("resume", "frozen"), progress)
        parts.restore(layout.parts(), file, state.ranks)
        state.progress = progress
        state.step.check.forget()
        if is_from_these_ranks(file, state):
            return layout.own_buffers
        if rank:
            seed_from(state.arguments.seed, "training", rank, progress.step)
        return {}


def is_from_these_ranks(file: tsf.File, state: TrainingState) -> bool:
    return len(file.keys("resume", "ranks")) == state.ranks.size


class _Layout:
    """The parts of one snapshot, which is being saved or restored."""

    def __init__(
        self, state: TrainingState, settings: Any, frozen: dict[str, str], restored: Progress | None
    ) -> None:
        self._state, self._settings, self._frozen = state, settings, frozen
        self._restoring, self._progress = restored is not None, restored or state.progress
        self.own_buffers: dict[str, torch.Tensor] = {}

    def parts(self) -> Parts:
        state, weights = self._state, self._state.weights
        copies = {
            which: InPlace(partial(weights.copies.get, which), partial(weights.load_copy, which))
            for which in weights.copies
        }
        return {
            "loop": Part(lambda: state.record(self._frozen).to_plain()),
            "model": InPlace(self._model, self._load_model),
            "optimizer": InPlace(state.optimizers.state_dict, state.optimizers.load_state_dict),
            **{which: copies[which] for which in ("best", "average", "ema", "final")},
            "config": Part(lambda: state.config),
            "extras": InPlace(self._extras, self._load_extras),
            "resume": {
                "settings": Part(lambda: self._settings),
                "schedule": Part(state.rates.state_dict, self._load_schedule),
                "scaler": state.step.scaler,
                "sums": Part(self._sums, self._load_sums),
                "trained": Part(lambda: list(weights.trained), weights.mark_trained),
                "frozen": Part(lambda: self._frozen),
                "best_before_ending": copies["best_before_ending"],
                "ranks": OfEachRank(self._own_parts()),
            },
        }

    def _own_parts(self) -> Parts:
        state, batches = self._state, self._state.batches
        own = {
            "random": RandomState(),
            "data": batches,
            "data_before_norm_pass": Part(
                lambda: batches.bookmark, partial(setattr, batches, "bookmark")
            ),
            "metrics": Total(state.metrics.state_dict, state.metrics._load_sum),
            "norms": Total(lambda: state.batch_norm.sums, state.batch_norm.load_sums),
            "listeners": state.listeners,
        }
        if (validation := state.validation) is not None and self._progress.stage in _VALIDATING:
            sums = Total(validation.sums.read, validation.load_sums)
            own["validation"] = {"data": validation.batches, "sums": sums}
        if self._restoring or state.weights.swapped or state.ranks.size > 1:
            own["buffers"] = Part(self._buffers, self.own_buffers.update)
        if state.ranks.distributed:
            own["extras"] = InPlace(
                partial(state.extras.state_dict, replicated=False), state.extras.load_state_dict
            )
        return own

    @cached_property
    def _rank0_buffers(self) -> dict[str, torch.Tensor]:
        """Those of rank 0's buffers that differ from this rank's."""
        state = self._state
        alike = state.weights.swapped or state.ranks.size == 1
        return {} if alike else state.ranks.diff_from_rank0(state.weights.buffers())

    def _model(self) -> dict[str, Any]:
        model = self._state.weights.training()
        for name in self._frozen:
            del model[name]
        model.update(self._rank0_buffers)
        return model

    def _buffers(self) -> dict[str, torch.Tensor]:
        buffers = self._state.weights.buffers()
        if self._state.weights.swapped:
            return {} if self._progress.stage is Stage.FINISHED else buffers
        return {name: buffers[name] for name in self._rank0_buffers}

    def _load_model(self, stored: Stored) -> None:
        left_out = [self._state.weights.parameters[name] for name in self._frozen]
        stored.load_into(PartialModule(self._state.arguments.model, left_out))

    def _extras(self) -> dict[str, Any]:
        extras = self._state.extras
        of_rank0 = self._state.ranks.broadcast(extras.state_dict(replicated=False))
        found = of_rank0 | extras.state_dict(replicated=True)
        return {name: found[name] for name in extras.values}

    def _load_extras(self, stored: Stored) -> None:
        extras, names = self._state.extras, stored.names()
        if added := [name for name in extras.values if name not in names]:
            notify(f"The snapshot has no extras {added}, so they start as they were given.")
        of_a_rank = stored.file.lazy("resume", "ranks", 0) if self._state.ranks.distributed else {}
        extras.load_state_dict(stored, skip=of_a_rank.get("extras", ()))

    def _load_schedule(self, record: dict[str, Any]) -> None:
        if self._progress.phases:
            phase = self._state.rules.phase(self._progress)
            self._state.rates.resume(record, phase, self._progress)

    def _sums(self) -> list[tuple[float, float]]:
        return [self._state.epoch_sums.read(), self._state.sums_at_last_row.read()]

    def _load_sums(self, pairs: list[tuple[float, float]]) -> None:
        self._state.epoch_sums, self._state.sums_at_last_row = (Sums(*pair) for pair in pairs)


# Options of an optimizer that choose its kernels, and not what it computes.
_KERNELS = ("fused", "foreach", "capturable")


def settings_of(state: TrainingState) -> Settings:
    given = state.arguments
    settings: Settings = defaultdict(dict)
    settings["config"] = _flat("config", state.config)
    settings["model"] = {
        f"module {n or '(root)'}": _module(m) for n, m in bare_modules(state.model)
    }
    settings["seed"] = {
        "seed": describe(given.seed),
        "data seed": describe(state.batches.loader.seed),
    }
    settings["vocabulary"] = {
        f"extras[{name!r}]": f"a vocabulary with digest {digest(describe(vocabulary.to_record()))}"
        for name, vocabulary in state.extras.vocabularies().items()
    }
    settings["training"] = {
        "accumulate": describe(given.accumulate),
        "precision": str(autocast_dtype(given.precision) or torch.float32),
        "gradients": describe(given.gradients),
    }
    settings["limits"] = {"stop": describe(state.rules.stop), "non_finite": given.non_finite}
    _add_data(settings, "training", state.batches)
    if state.validation is not None:
        _add_data(settings, "validation", state.validation.batches)
    _add_optimizers(settings, state)
    for number, phase in enumerate(state.rules.phases):
        settings[f"phase {number}"] = _phase(phase)
    settings["environment"].update(_environment(state))
    return dict(settings)


def defaults_of(state: TrainingState) -> Settings:
    """The descriptions of the plan's options where they are left out."""
    return {
        f"phase {number}": {
            f"{type(phase).__name__} {field.name}": describe(field.default)
            for field in dataclasses.fields(phase)
        }
        for number, phase in enumerate(state.rules.phases)
    }


def _flat(name: str, value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping):
        return {name: describe(value)}
    return {k: v for key, item in value.items() for k, v in _flat(f"{name}[{key!r}]", item).items()}


def _module(module: nn.Module) -> str:
    kind = type(module).__name__.removeprefix("FSDP")
    return f"{kind}({without_addresses(module.extra_repr())})"


def _add_data(settings: Settings, name: str, batches: BatchStream) -> None:
    found = batches.loader.fingerprint
    settings["data"][f"{name} data's length"] = describe(found["length"])
    settings["data"][f"{name} data's subset"] = describe(found["subset"])
    group = "training" if name == "training" else "limits"
    settings[group][f"{name} batch size"] = describe(found["batch_size"])
    settings[group][f"{name} drop_last"] = describe(found["drop_last"])


def _add_optimizers(settings: Settings, state: TrainingState) -> None:
    optimizers = state.optimizers
    for key, optimizer in optimizers.by_name.items():
        label = "optimizer" if key == "main" else f"optimizer {key!r}"
        settings["optimizer"][label] = type(optimizer).__name__
        settings["optimizer"].update(
            {f"parameter {name} in {label}": "present" for name in optimizers.parameters[key]}
        )
        # By parameter rather than by group, so that mere regrouping is no change.
        holders: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for group, initial in zip(optimizer.param_groups, optimizers.initial[key], strict=True):
            for option, value in initial.items():
                holders[option][describe(value)] += optimizers.names_in(group)
        for option, by_value in holders.items():
            parts = [
                f"{value} for {len(names)} parameters ({digest(describe(set(names)))[:6]})"
                for value, names in sorted(by_value.items())
            ]
            text = next(iter(by_value)) if len(by_value) == 1 else " and ".join(parts)
            settings["environment" if option in _KERNELS else "training"][f"{label} {option}"] = (
                text
            )


def _phase(phase: Phase) -> dict[str, str]:
    name = type(phase).__name__
    return {f"{name} {f.name}": describe(getattr(phase, f.name)) for f in dataclasses.fields(phase)}


def _environment(state: TrainingState) -> dict[str, str]:
    found = {
        "torch's version": torch.__version__,
        "numpy's version": np.__version__,
        "the device": state.device.type,
        "the number of ranks": state.ranks.size,
        "the number of threads": torch.get_num_threads(),
        "the processor's instruction set": torch.backends.cpu.get_cpu_capability(),
        "torch.use_deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "torch.compile": any(COMPILED in module._modules for module in state.model.modules()),
    }
    if state.device.type == "cuda":
        found["the device"] = torch.cuda.get_device_name(state.device)
        found["cuDNN's benchmark mode"] = torch.backends.cudnn.benchmark
    return {name: str(value) for name, value in found.items()}
