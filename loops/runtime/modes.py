"""Which of a model's layers are in training mode, and which of its parameters are frozen."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from loops.errors import notify
from loops.runtime.wrappers import bare_modules, reshard
from tensorstore_fmt.internal import some


def set_modes(roots: Iterable[nn.Module], modes: Mapping[nn.Module, bool]) -> None:
    for root in roots:
        root.train(modes[root])  # Some layers do more there than set their flag.
    for layer, training in modes.items():
        layer.training = training


class Modes:
    """Switches a model between training and evaluation, and keeps frozen layers frozen.

    A layer is frozen if it is in evaluation mode inside a model that is in training mode, and none
    of its parameters is trained. `from_pretrained` leaves evaluation mode without meaning that.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._found = self._now()
        self._frozen: set[nn.Module] = set()
        self._before: dict[nn.Module, bool] | None = None

    def _now(self) -> dict[nn.Module, bool]:
        return {module: module.training for module in self._model.modules()}

    def start_training(self, trained: Iterable[torch.Tensor]) -> None:
        self._frozen = self._frozen_beside(trained)
        self._model.train()
        for module in self._frozen:
            module.training = False

    def unfreeze(self, before: Iterable[torch.Tensor], now: Iterable[torch.Tensor]) -> None:
        """More parameters are trained than before, so their layers are frozen no longer."""
        for module in self._frozen_beside(before) - self._frozen_beside(now):
            module.training = True

    def report(self) -> None:
        """Say which layers stay in evaluation mode, and which single ones do not."""
        found, stay, leave = self._found, dict[str, None](), []
        layers = dict(bare_modules(self._model))
        for name, layer in layers.items():
            if _has_modes(layer) and layer in self._frozen:
                parts = name.split(".")
                paths = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
                stay[next(path for path in paths if layers[path] in self._frozen)] = None
            elif _has_modes(layer) and layer.training and not found[layer]:
                leave += [name] * found[layers[name.rpartition(".")[0]]]
        if stay:
            notify(
                f"These layers are in evaluation mode and are not trained, so their dropout and "
                f"batch norm stay off: {some(list(stay))}. To turn those on, call `model.train()` "
                "before fit."
            )
        if leave:
            notify(
                f"These layers are put in training mode, since their parameters are trained: "
                f"{some(leave)}. To keep their statistics, freeze them with "
                "`requires_grad_(False)`, or call their `eval()` in the model's own `train` method."
            )

    def _frozen_beside(self, trained: Iterable[torch.Tensor]) -> set[nn.Module]:
        _, root = next(bare_modules(self._model))
        ids = set(map(id, trained))
        return set(self._frozen_in(root, ids, True, False)) if self._found[root] else set()

    def _frozen_in(
        self, layer: nn.Module, trained: set[int], inherited: bool, is_adapted: bool
    ) -> Iterator[nn.Module]:
        """`inherited` is what holds for a layer without parameters, such as dropout."""
        is_adapted |= hasattr(layer, "peft_config")
        stays = inherited or not is_adapted
        if not self._found.get(layer, True):
            # PEFT freezes a whole base model, which is meant to keep its dropout.
            is_base = is_adapted and not inherited and not isinstance(layer, _NormBase)
            own = [] if is_base else list(map(id, layer.parameters()))
            if stays := trained.isdisjoint(own) if own else inherited:
                yield layer
        for child in layer.children():
            yield from self._frozen_in(child, trained, stays, is_adapted)

    @property
    def evaluating(self) -> bool:
        return self._before is not None

    def in_training(self) -> dict[nn.Module, bool]:
        """The modes that training goes on with, also during an evaluation."""
        return self._before or {}

    def evaluate(self) -> None:
        self._before = self._now()
        self._model.eval()

    def train_again(self) -> None:
        if self._before is not None:
            set_modes([self._model], self._before)
            self._before = None

    def restore(self) -> None:
        set_modes([self._model], self._found)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run a block in evaluation mode and without gradients."""
    modes = Modes(model)
    modes.evaluate()
    try:
        with torch.no_grad():
            yield
    finally:
        reshard(model)
        modes.restore()


def _has_modes(layer: nn.Module) -> bool:
    if isinstance(layer, _NormBase):
        return layer.track_running_stats
    return isinstance(layer, _DropoutNd) and layer.p > 0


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
