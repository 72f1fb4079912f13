"""The user's objects that take part in a step."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from loops.data import ResumableLoader
from loops.data.passes import Passes
from loops.runtime.wrappers import bare_modules

_EMPTY = ("Callback.state_dict", "LightningDataModule.state_dict")


def has_state(value: object) -> bool:
    """Whether it saves and loads itself. Lightning's base classes only have empty methods."""
    save = getattr(type(value), "state_dict", None) or getattr(value, "state_dict", None)
    is_empty = getattr(save, "__qualname__", "") in _EMPTY
    return callable(save) and hasattr(value, "load_state_dict") and not is_empty


def by_kind(objects: Iterable[Any]) -> dict[str, Any]:
    """By the names of their classes or functions, with a number from the second of a name on."""
    found: dict[str, Any] = {}
    for one in objects:
        name = str(one.__name__ if inspect.isroutine(one) else type(one).__name__)
        names = chain([name], (f"{name}#{number}" for number in count(2)))
        found[next(other for other in names if other not in found)] = one
    return found


@dataclass(frozen=True)
class UserObjects:
    """What a run watches. The first of the modules is the `model` of its snapshots."""

    modules: Mapping[str, nn.Module]
    optimizers: Mapping[str, Optimizer]
    data: Any
    code: Mapping[str, Any]
    """Whatever else may have state, such as the loss function."""
    where_to_save: str
    """Where the user puts an object to have it saved."""
    half_precision: bool = False
    """Whether the step runs under autocast."""
    ignored: Sequence[Any] = ()
    """What those objects refer to, and is not the user's, such as another library's trainer."""
    saved: Sequence[Any] = ()
    """What else the host saves, such as a scheduler, or a callback with `state_dict`."""
    loaders: Sequence[ResumableLoader[Any] | Passes] = ()
    """Those that train. Their positions hold the state in the data."""
    is_pausing: bool = False
    """The script has asked another library's trainer to stop, and the run is not finished."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """Those around a hand-written loop. They are watched as a function's global ones are."""

    def tensors(self, *, outside: bool = True) -> Iterator[tuple[str, str, torch.Tensor, bool]]:
        """Each buffer and parameter: its part, its name, itself, and whether it is saved.

        With `outside`, also the optimizers' parameters that no module has.
        """
        seen: set[int] = set()
        for root, model in self.modules.items():
            for path, module in bare_modules(model, root):
                if not (module._buffers or module._parameters):
                    continue
                for part, named in (("buffer", module._buffers), ("parameter", module._parameters)):
                    for name, tensor in named.items():
                        if tensor is not None and id(tensor) not in seen:
                            seen.add(id(tensor))
                            saved = name not in module._non_persistent_buffers_set
                            yield part, f"{path}.{name}", tensor, saved
        for root, optimizer in self.optimizers.items() if outside else ():
            held = (one for group in optimizer.param_groups for one in group["params"])
            for number, parameter in enumerate(one for one in held if id(one) not in seen):
                yield "parameter", f"{root}'s parameter {number}", parameter, True

    def trained(self) -> list[torch.Tensor]:
        tensors = self.tensors()
        return [one for part, _, one, _ in tensors if part == "parameter" and one.requires_grad]

    def changed_only_by_updates(self) -> Iterator[torch.Tensor]:
        """The tensors that a forward and backward pass is expected to leave as they are."""
        renormed = {
            id(layer.weight)
            for model in self.modules.values()
            for layer in model.modules()
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None
        }
        for optimizer in self.optimizers.values():
            for parameter in (one for group in optimizer.param_groups for one in group["params"]):
                if parameter.requires_grad and id(parameter) not in renormed:
                    yield parameter
                if type(state := getattr(optimizer, "state", {}).get(parameter)) is dict:
                    yield from filter(torch.is_tensor, state.values())
