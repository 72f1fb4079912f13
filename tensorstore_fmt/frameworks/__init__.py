"""torch and numpy. Neither is imported until one of its objects is met or asked for."""

import random
import sys
from functools import cache
from importlib import import_module
from typing import Any, Protocol, cast

from ..format.descriptors import ScalarType
from ..format.tensors import LiveTensor, TensorOptions
from ..format.tree import Sparse, TorchValue

NAMES = ("torch", "numpy")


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
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


@cache
def named(name: str) -> Framework:
    if name not in NAMES:
        raise ValueError(f"framework must be 'torch', 'numpy' or None, not {name!r}.")
    return cast(Framework, import_module(f"{__name__}.{name}"))


def adapt(value: Any) -> Any:
    """What to store for an object of torch's or numpy's. NotImplemented for any other."""
    for name in NAMES:
        if name in sys.modules and (adapted := named(name).adapt(value)) is not NotImplemented:
            return adapted
    return NotImplemented
