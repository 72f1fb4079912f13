"""What two attempts at the same steps are compared by, and what a difference suggests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from loops.data import ResumableLoader
from loops.data.source import owned_generators
from loops.runtime.digests import dense_parts, digest, sample, sampled_digest
from loops.runtime.reachable import reachable
from loops.runtime.rng import GLOBAL_GENERATORS, RandomState
from loops.state.objects import UserObjects
from tensorstore_fmt.internal import some

Digests = dict[tuple[str, str], int]
"""By part and name, in the order in which a difference would spread through a step."""

_LARGEST_ATTRIBUTE_BYTES = 1 << 20
_ELEMENTS_COMPARED = 32
_ONLY_FOR_WARNINGS = "._opt_called"


def of_state(objects: UserObjects, digest: Callable[[Any], int] = digest) -> Digests:
    """The generators, the buffers, the optimizers and the parameters."""
    found = {("generator", name): state for name, state in RandomState().state_dict().items()}
    tensors = {(part, name): tensor for part, name, tensor, _ in objects.tensors()}
    names = {id(tensor): name for (_, name), tensor in tensors.items()}
    found |= {key: tensor for key, tensor in tensors.items() if key[0] == "buffer"}
    for root, optimizer in objects.optimizers.items():
        for index, group in enumerate(optimizer.param_groups):
            for key in sorted(group.keys() - {"params", "param_names"}):
                found["optimizer", f"{root}.param_groups[{index}][{key!r}]"] = group[key]
            for parameter in group["params"]:
                if state := optimizer.state.get(parameter):
                    found["optimizer", f"{root}.state[{names.get(id(parameter), '')}]"] = state
    return {key: digest(value) for key, value in (found | tensors).items()}


def of_attributes(objects: UserObjects) -> Digests:
    """Everything else that the user's objects hold, whether or not it is saved.

    The parts are "loading", "training", and "owned" for the paths of the data's own generators.
    """
    data = objects.data.data if isinstance(objects.data, ResumableLoader) else objects.data
    loading = {"data": data}
    if isinstance(data, DataLoader):
        loading = {"dataset": data.dataset, "collate_fn": data.collate_fn}
    training = {**objects.modules, **objects.optimizers, **objects.code}
    skip = [*GLOBAL_GENERATORS, objects.data, *objects.modules.values(), *objects.ignored]
    skip += [tensor for _, _, tensor, _ in objects.tensors()]
    for optimizer in objects.optimizers.values():
        skip += [optimizer.state, optimizer.param_groups]
    found: Digests = {}
    for part, roots in (("loading", loading), ("training", training)):
        for name, root in roots.items():
            for path, value in reachable(root, name, (one for one in skip if one is not root)):
                # A dataset's arrays can be larger than memory, and are not what has state.
                is_data = part == "loading" or isinstance(value, np.ndarray)
                is_large = is_data and _size(value) >= _LARGEST_ATTRIBUTE_BYTES
                if not is_large and not path.endswith(_ONLY_FOR_WARNINGS):
                    found[part, path] = sampled_digest(value)
    for name, root in loading.items():
        found |= {("owned", path): 0 for path in owned_generators(root, name)}
    return found


def _size(value: object) -> int:
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    return value.nbytes if isinstance(value, np.ndarray) else 0


def differing(one: Digests, other: Digests) -> list[tuple[str, str]]:
    return [key for key in one | other if one.get(key) != other.get(key)]


@dataclass(frozen=True)
class Baseline:
    """A run just before its first step after a snapshot."""

    state: Digests
    attributes: Digests

    def lost_state(self, resumed: "Baseline", where_to_save: str) -> tuple[str, str, str] | None:
        """The part and name of the first thing that the restore got wrong, and why it may have."""
        if not (lost := differing(self.state, resumed.state)):
            return None
        part, name = lost[0]
        advice = {
            "generator": f"Put loops.RandomState() in {where_to_save}."
            if where_to_save == "the job"
            else "Something draws from it after a restart only, such as a listener at RunStarted.",
            "buffer": "It is probably registered with persistent=False, and so not in the state "
            "dict.",
            "optimizer": "The optimizer's state_dict and load_state_dict probably lose or recast "
            "it.",
            "parameter": "It is probably missing from the model's state dict.",
        }
        return part, name, f"It is not restored. {advice[part]}"

    def cause_in_data(self, resumed: "Baseline") -> str:
        # With workers, the main process's copy of a generator never moves.
        owned = [path for part, path in self.attributes if part == "owned"]
        paths = self._changed(resumed, "loading") or owned
        return (
            "The data probably owns a generator or other state"
            + (f": {some(paths, 4)}. " if paths else ", or depends on the clock or on a file. ")
            + "Draw from the global generators of torch, numpy or random, which are seeded for "
            "each batch. A stream's state_dict must hold all that decides its next sample."
        )

    def cause_in_training(self, resumed: "Baseline", where_to_save: str) -> str | None:
        if not (paths := self._changed(resumed, "training")):
            return None
        return (
            f"This was not restored: {some(paths, 4)}. The likely cause is an object missing from "
            f"{where_to_save}. Put it there; an object of your own class needs state_dict and "
            "load_state_dict."
        )

    def _changed(self, resumed: "Baseline", part: str) -> list[str]:
        return [path for of, path in differing(self.attributes, resumed.attributes) if of == part]


def elements(parameters: Sequence[Any], *, gradients: bool = False) -> np.ndarray:
    """A row of a few elements for each parameter or its gradient, to tell a difference's size."""
    rows = np.zeros((len(parameters), _ELEMENTS_COMPARED))
    for row, parameter in zip(rows, parameters, strict=True):
        tensor = parameter.grad if gradients else parameter
        if tensor is not None and tensor.layout is torch.strided:
            for part in dense_parts(tensor)[:1]:
                picked = sample(part, _ELEMENTS_COMPARED).cpu()
                row[: len(picked)] = (picked.abs() if picked.is_complex() else picked).tolist()
    return rows


@dataclass(frozen=True)
class Rounding:
    """How far apart two attempts can be after one step if their kernels only round differently."""

    loss: float
    gradients: float

    @classmethod
    def of(cls, objects: UserObjects, parameters: Sequence[torch.Tensor]) -> "Rounding":
        narrow = any(parameter.element_size() < 4 for parameter in parameters)
        # CUDA's convolutions round float32 inputs to 11 bits by default.
        if narrow or objects.half_precision or any(parameter.is_cuda for parameter in parameters):
            return cls(1e-3, 3e-2)
        return cls(3e-6, 1e-4)

    def explains_loss(self, one: float, other: float) -> bool:
        return abs(one - other) <= self.loss * max(abs(one), abs(other), 0.1)

    def explains_update(
        self,
        parameters: Sequence[torch.Tensor],
        before: np.ndarray,
        weights: tuple[np.ndarray, np.ndarray],
        gradients: tuple[np.ndarray, np.ndarray],
    ) -> bool:
        """Whether the gradients agree, and no update differs by more than its gradient explains."""
        norm, tiny = np.linalg.norm, np.finfo(float).tiny
        with np.errstate(all="ignore"):
            if not norm(gradients[0] - gradients[1]) <= self.gradients * norm(gradients[0]):
                return False
            spread = norm(gradients[0] - gradients[1], axis=1) / (norm(gradients[0], axis=1) + tiny)
            if not gradients[0].any():
                spread += self.gradients  # A custom step may have cleared them.
            ulp = np.array([_precision(parameter) for parameter in parameters])
            moved = np.maximum(norm(weights[0] - before, axis=1), norm(weights[1] - before, axis=1))
            allowed = 4 * ulp * norm(weights[0], axis=1) + 100 * np.maximum(spread, ulp) * moved
            return bool((norm(weights[0] - weights[1], axis=1) <= allowed).all())


def _precision(tensor: torch.Tensor) -> float:
    return torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 2.0**-23
