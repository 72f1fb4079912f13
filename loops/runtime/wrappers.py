"""A model's layers, seen through torch.compile, DDP and their like."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tensorstore_fmt.internal import CHECKPOINTED, COMPILED


def _inner(module: nn.Module) -> str | None:
    if not (inner := module._modules):
        return None
    if "module" in inner and isinstance(module, (DistributedDataParallel, nn.DataParallel)):
        return "module"
    return COMPILED if COMPILED in inner else CHECKPOINTED if CHECKPOINTED in inner else None


def bare_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """`named_modules`, as it would be without the wrappers."""
    left = [(path, module)]
    while left:
        path, module = left.pop()
        while inner := _inner(module):
            module = getattr(module, inner)
        yield path, module
        if module._modules:
            prefix, named = f"{path}." if path else "", reversed(module._modules.items())
            left += [(prefix + name, child) for name, child in named if child is not None]


def bare_name(model: nn.Module, name: str) -> str:
    """A state dict's key, as it would be without the wrappers."""
    if not ("module" in name or COMPILED in name or CHECKPOINTED in name):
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


def saved_buffers(layers: Iterable[nn.Module]) -> list[torch.Tensor]:
    """Those in the state dict. Others may be caches, which must agree with plain attributes."""
    return [
        buffer
        for layer in layers
        for name, buffer in layer._buffers.items()
        if buffer is not None and name not in layer._non_persistent_buffers_set
    ]
