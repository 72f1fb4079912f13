"""torch and numpy. This module has what can be told of their objects without importing either."""

import random
import sys
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any, Protocol, cast

from ..format.descriptors import ScalarType
from ..format.encoding import has_state_dict
from ..format.tensors import LiveTensor, TensorOptions
from ..format.tree import Object, Sparse, TorchValue
from . import objects

NAMES = ("torch", "numpy")

# The names that torch.compile, DDP and their like put into a model's state dict.
COMPILED, CHECKPOINTED, REPLICATED = "_orig_mod", "_checkpoint_wrapped_module", "module"
WRAPPERS = frozenset({COMPILED, CHECKPOINTED, "_fsdp_wrapped_module"})
"""These can be nothing but wrappers, whereas a model can have its own submodule called "module"."""
POSSIBLE_WRAPPERS = WRAPPERS | {REPLICATED}


class Framework(Protocol):
    """What each of this package's framework modules provides."""

    def adapt(self, value: Any) -> Any:
        """What to store for one of its objects. NotImplemented for any other."""

    def allocate(
        self,
        dims: tuple[int, ...],
        data_type: ScalarType,
        order: tuple[int, ...] | None,
        device: Any,
    ) -> LiveTensor: ...

    def wrap(self, data: memoryview, dims: tuple[int, ...], data_type: ScalarType) -> Any:
        """A tensor on this memory, which it keeps alive."""

    def finish(self, tensor: Any, options: TensorOptions) -> Any:
        """The filled tensor as the kind of object that was saved."""

    def sparse(self, stored: Sparse, parts: list[Any]) -> Any: ...

    def symbol(self, symbol: TorchValue) -> Any: ...


def is_dtensor(value: object) -> bool:
    # Importing DTensor takes most of a second, and there can be none before it is imported.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_shard(tensor: Any) -> Any:
    """This rank's part of a DTensor, sharing its memory. Any other tensor is its own part."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def whole_of(tensor: Any) -> Any:
    """All of a DTensor. FSDP2 may keep shards on the host, where NCCL cannot gather them."""
    tensor = tensor.detach()
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if is_dtensor(tensor) else tensor


def new_gloo_group() -> Any:
    """A group of all ranks with the job's timeout. By itself it would wait for 30 minutes."""
    import torch.distributed as dist

    world: Any = dist.group.WORLD
    backends = [world._get_backend(device) for device in world._device_types]
    timeouts = [getattr(getattr(one, "options", None), "_timeout", None) for one in backends]
    return dist.new_group(backend="gloo", timeout=max(filter(None, timeouts), default=None))


def is_generator(value: object) -> bool:
    """Whether it is a random generator of torch's, numpy's or Python's."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy.random")
    return (
        isinstance(value, random.Random)
        or (torch is not None and isinstance(value, torch.Generator))
        or (numpy is not None and isinstance(value, numpy.Generator | numpy.RandomState))
    )


def generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    is_torchs = hasattr(generator, "manual_seed")
    return generator.get_state() if is_torchs else generator.get_state(legacy=False)


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "manual_seed"):
        generator.set_state(state)
    else:
        from .numpy_objects import set_state

        set_state(generator, state)


@cache
def named(name: str) -> Framework:
    if name not in NAMES:
        raise ValueError(f"framework must be 'torch', 'numpy' or None, not {name!r}.")
    return cast(Framework, import_module(f"{__name__}.{name}"))


def adapt(value: Any) -> Any:
    """What to store for an object that the format has no node for, or else NotImplemented."""
    entry = objects.registration_of(type(value))
    if entry is not None and entry.to_tree is not None:
        return Object(entry.name, entry.to_tree(value))
    stored: Any = NotImplemented
    for name in NAMES:
        if name in sys.modules and stored is NotImplemented:
            stored = named(name).adapt(value)
    if stored is NotImplemented and (entry is not None or not has_state_dict(value)):
        stored = objects.take_apart(value) or NotImplemented
    return replace(stored, name=entry.name) if entry and type(stored) is Object else stored


def without_wrappers(name: str, wrappers: Collection[str] = WRAPPERS) -> str:
    *path, last = name.split(".")
    return ".".join([*(part for part in path if part not in wrappers), last])


def unwrapped_model(model: Any) -> Any:
    """The module inside torch.compile, DDP and their like."""
    while len(inner := getattr(model, "_modules", ())) == 1 and set(inner) <= POSSIBLE_WRAPPERS:
        (model,) = model._modules.values()
    return model


def pair_names(
    wanted: Collection[Any], stored: Collection[Any]
) -> tuple[dict[Any, Any], list[Any], list[Any]]:
    """The stored name for each wanted one, and what is left of the wanted and of the stored."""
    pairs = {name: name for name in wanted if name in stored}
    if len(pairs) < len(wanted):
        for wrappers in (WRAPPERS, POSSIBLE_WRAPPERS):
            # All names are paired anew: under DDP, "module.w" may be another parameter's name.
            ours, theirs = _by_bare_name(wanted, wrappers), _by_bare_name(stored, wrappers)
            found = {
                name: match
                for bare, names in ours.items()
                if len(names) == len(theirs[bare])
                for name, match in zip(names, theirs[bare], strict=True)
            }
            if len(found) > len(pairs):
                pairs = found
    used = set(pairs.values())
    missing = [name for name in wanted if name not in pairs]
    return pairs, missing, [name for name in stored if name not in used]


def _by_bare_name(names: Collection[Any], wrappers: frozenset[str]) -> defaultdict[Any, list[Any]]:
    groups: defaultdict[Any, list[Any]] = defaultdict(list)
    for name in sorted(names, key=lambda name: len(name) if type(name) is str else 0):
        groups[without_wrappers(name, wrappers) if type(name) is str else name].append(name)
    return groups
