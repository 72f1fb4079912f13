"""A model's layers and their modes, seen through torch.compile, DDP and their like."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tensorstore_fmt.internal import CHECKPOINTED, COMPILED, REPLICATED


def _inner(module: nn.Module) -> str | None:
    if isinstance(module, DistributedDataParallel | nn.DataParallel):
        return REPLICATED
    return next((name for name in (COMPILED, CHECKPOINTED) if name in module._modules), None)


def bare_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """`named_modules`, as it would be without the wrappers."""
    while inner := _inner(module):
        module = getattr(module, inner)
    yield path, module
    for name, child in module._modules.items():
        if child is not None:
            yield from bare_modules(child, f"{path}.{name}" if path else name)


def bare_name(model: nn.Module, name: str) -> str:
    """A state dict's key, as it would be without the wrappers."""
    if not (REPLICATED in name or COMPILED in name or CHECKPOINTED in name):
        return name
    kept = []
    module: Any = model
    for part in name.split("."):
        inner = _inner(module) if module is not None else None
        if inner == CHECKPOINTED and part != inner:
            # This wrapper leaves its own name out of state dicts.
            module, inner = module._modules[inner], None
        if part != inner:
            kept.append(part)
        module = module._modules.get(part) if module is not None else None
    return ".".join(kept)


def replicas(model: nn.Module) -> list[DistributedDataParallel]:
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]


def shards(model: nn.Module) -> list[Any]:
    """The modules that `fully_shard` was applied to."""
    return [module for module in model.modules() if hasattr(type(module), "_get_fsdp_state")]


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward, FSDP2 keeps whole copies that would go stale."""
    if "torch.distributed.fsdp" in sys.modules and torch.distributed.is_initialized():
        for module in shards(model):
            module.reshard()


class Modes:
    """Switches a model between training and evaluation, and keeps frozen layers frozen.

    A layer is frozen if it is in evaluation mode inside a model that is in training mode.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._found = self._now()
        self._before: list[tuple[nn.Module, bool]] | None = None

    def _now(self) -> list[tuple[nn.Module, bool]]:
        return [(module, module.training) for module in self._model.modules()]

    def _apply(self, modes: list[tuple[nn.Module, bool]]) -> None:
        # Through train(), since some layers do more there than set their flag.
        self._model.train(modes[0][1])
        for module, training in modes:
            module.training = training

    def start_training(self) -> list[nn.Module]:
        """Returns the frozen layers."""
        _, root = next(bare_modules(self._model))
        frozen = [module for module, training in self._found if root.training and not training]
        self._model.train()
        for module in frozen:
            module.training = False
        return frozen

    @property
    def evaluating(self) -> bool:
        return self._before is not None

    def in_training(self) -> dict[nn.Module, bool]:
        """The modes that training goes on with, also during an evaluation."""
        return dict(self._before or ())

    def evaluate(self) -> None:
        self._before = self._now()
        self._model.eval()

    def train_again(self) -> None:
        if self._before is not None:
            self._apply(self._before)
            self._before = None

    def restore(self) -> None:
        self._apply(self._found)


class Switches:
    """The `requires_grad` flags and layer modes that have been changed since the run began.

    Those that the script sets before the run are left to it, so that it can set them differently.
    """

    def __init__(self, models: Mapping[str, nn.Module], modes: Modes) -> None:
        self._modes = modes
        self._layers = dict(
            pair for root, one in models.items() for pair in bare_modules(one, root)
        )
        self._at_start = self._now()

    def _parameters(self) -> dict[str, nn.Parameter]:
        return {
            f"{path}.{name}": parameter
            for path, layer in self._layers.items()
            for name, parameter in layer._parameters.items()
            if parameter is not None
        }

    def _now(self) -> dict[str, dict[str, bool]]:
        training = self._modes.in_training()
        return {
            "requires_grad": {name: one.requires_grad for name, one in self._parameters().items()},
            "training": {
                name: training.get(one, one.training) for name, one in self._layers.items()
            },
        }

    def state_dict(self) -> dict[str, dict[str, bool]]:
        return {
            kind: {name: on for name, on in now.items() if on != self._at_start[kind].get(name)}
            for kind, now in self._now().items()
        }

    def load_state_dict(self, changed: Mapping[str, Mapping[str, bool]]) -> None:
        wanted = {kind: {**flags, **changed[kind]} for kind, flags in self._at_start.items()}
        for name, parameter in self._parameters().items():
            parameter.requires_grad_(wanted["requires_grad"].get(name, parameter.requires_grad))
        # From the root down, since a layer's train() sets those inside it too.
        for name, layer in self._layers.items():
            if layer.training != wanted["training"][name]:
                layer.train(wanted["training"][name])
