"""A run's settings as text, which a snapshot stores and a later start compares with its own."""

from __future__ import annotations

import dataclasses
from collections import defaultdict

import torch
from torch import nn

from loops.engine.batch_stream import BatchStream
from loops.engine.loss import autocast_dtype
from loops.engine.state import TrainingState
from loops.errors import SettingsChanged
from loops.machine.plans import Phase
from loops.runtime.wrappers import bare_modules
from loops.snapshots.descriptions import Settings, describe, flat, text_digest, without_addresses
from loops.snapshots.fingerprints import fingerprints
from loops.snapshots.settings import environment
from loops.snapshots.values import values_of
from tensorstore_fmt.internal import Progress, Stage

# Options of an optimizer that choose its kernels, and not what it computes.
KERNELS = ("fused", "foreach", "capturable")
EMA_WARMUP = "Simple ema_warmup"


def settings_of(state: TrainingState) -> Settings:
    given = state.arguments
    settings: Settings = defaultdict(dict)
    settings["config"] = flat("config", state.config)
    settings["model"] = layers_of(state.model)
    settings["seed"] = seeds_of(state)
    settings["vocabulary"] = {
        f"extras[{name!r}]": f"a vocabulary with digest {text_digest(describe(one.to_record()))}"
        for name, one in state.extras.vocabularies().items()
    }
    settings["training"] = {
        "accumulate": describe(state.batches_a_step) + " over all ranks" * state.ranks_alike,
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
    if EMA_WARMUP in settings["phase 0"]:
        settings["phase 0"][EMA_WARMUP] = describe(state.ema_warms_up)
    settings["environment"].update(environment(state.model, state.device, state.ranks))
    if state.ranks_alike:
        settings["environment"]["the number of ranks"] = "any"
    # `init` may load the weights, and does not run on resuming.
    modules = state.objects.modules if given.init is None else {}
    data = {"training data": given.train_loader, "validation data": given.validation}
    code = {name: one for name, one in state.objects.code.items() if not hasattr(one, "observer")}
    found = fingerprints(modules, data, {**code, **state.objects.modules}, state.ranks)
    found |= state.ranks.broadcast(values_of({**code, **state.objects.modules}))
    return dict(settings) | found | {"seed": settings["seed"] | found["seed"]}


def seeds_of(state: TrainingState) -> dict[str, str]:
    return {"seed": describe(state.seed.value), "data seed": describe(state.batches.loader.seed)}


def defaults_of(state: TrainingState) -> Settings:
    """The descriptions of the plan's options where they are left out."""
    return {
        f"phase {number}": {
            f"{type(phase).__name__} {field.name}": describe(field.default)
            for field in dataclasses.fields(phase)
        }
        for number, phase in enumerate(state.rules.phases)
    }


def layers_of(model: nn.Module, root: str = "") -> dict[str, str]:
    return {f"module {n or '(root)'}": _module(m) for n, m in bare_modules(model, root)}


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
                f"{value} for {len(names)} parameters ({text_digest(describe(set(names)))[:6]})"
                for value, names in sorted(by_value.items())
            ]
            text = next(iter(by_value)) if len(by_value) == 1 else " and ".join(parts)
            settings["environment" if option in KERNELS else "training"][f"{label} {option}"] = text


def _phase(phase: Phase) -> dict[str, str]:
    name = type(phase).__name__
    return {f"{name} {f.name}": describe(getattr(phase, f.name)) for f in dataclasses.fields(phase)}


def check_plan(phases: tuple[Phase, ...], progress: Progress, path: str) -> None:
    """Refuse a plan that does not contain what the run has done already."""
    done = [phase.kind for phase in progress.phases]
    planned = [phase.kind for phase in phases]
    problem = None
    if planned[: len(done)] != done:
        problem = f"it has run the phases {done}, and this plan has {planned}"
    elif progress.phases:
        position = progress.before_ending or progress
        plan, phase = phases[len(done) - 1], position.phase
        begun = phase.epoch + (position.stage is not Stage.BETWEEN_EPOCHS)
        if plan.epochs is not None and plan.epochs < begun:
            problem = f"it has begun {begun} epochs, and this plan has {plan.epochs}"
        elif plan.steps is not None and plan.steps < phase.step:
            problem = f"it has trained for {phase.step} steps, and this plan has {plan.steps}"
    if problem:
        raise SettingsChanged(
            f"{path} was made with another plan: {problem}. Go back to an earlier snapshot with "
            "Snapshots(resume=path), or use another directory."
        )
