"""Storing the plain objects in an optimizer's state, such as GaLore's projectors."""

from functools import cache, partial
from typing import Any

from torch.optim import Optimizer

import tensorstore_fmt as tsf
from loops.runtime.libraries import methods_of, package_of

_NOT_PLAIN = ("state_dict", "__slots__", "__dataclass_fields__", "__del__", "__enter__")


def register_optimizer_objects(kind: Any = Optimizer) -> None:
    """Register each plain class that a defined optimizer's own code names. A file chooses none."""
    _register_for(kind)
    for subclass in kind.__subclasses__():
        register_optimizer_objects(subclass)


@cache
def _register_for(optimizer: type) -> None:
    for _, method in methods_of(optimizer) if package_of(optimizer) != "torch" else ():
        named: list[Any] = list(map(method.__globals__.get, method.__code__.co_names))
        for kind in named:
            is_plain = type(kind) is type and kind.__bases__ == (object,)
            is_plain = is_plain and not any(hasattr(kind, name) for name in _NOT_PLAIN)
            if is_plain and package_of(kind) == package_of(optimizer):
                name = f"{package_of(kind)}.{kind.__qualname__}"
                tsf.register(kind, name, lambda one: dict(vars(one)), partial(_made, kind))


def _made(kind: type, attributes: dict[str, Any]) -> Any:
    value: Any = object.__new__(kind)
    vars(value).update(attributes)
    return value
