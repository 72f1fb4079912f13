"""Which class a stored object comes back as: one that is built in, registered or a target's."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ..errors import Error, Mismatch, UnsupportedValue
from ..format.encoding import has_state_dict
from ..format.manifest import FormatViolation
from ..format.tree import Object, children
from . import adapt, objects
from .objects import Builder, Registration, name_of_class

_OF_NUMPY = {"ndarray", "strings", "str_", "bytes_", "random.Generator", "random.RandomState"}
_BUILT_IN = {
    *objects.BUILDERS,
    *(f"numpy.{name}" for name in _OF_NUMPY),
    *(f"torch.{name}" for name in ("constant", "Generator", "quantized")),
}


def register(
    kind: type,
    name: str,
    to_tree: Callable[[Any], Any] | None = None,
    from_tree: Callable[[Any], Any] | None = None,
) -> None:
    """Store the objects of a class under a name, and have `load` give them back.

    A dataclass, namedtuple, Enum, mapping, sequence or tensor subclass needs neither function.

    Args:
        kind: The class. Its subclasses need registering too.
        name: What files call it, such as "myproject.Tokenizer". Keep it when the class moves.
        to_tree: Gives an object's state as values that can be stored.
        from_tree: Makes an object from that state. It gets whatever a file holds under the name.

    Raises:
        TypeError: If the class needs the two functions, and lacks one.
        ValueError: If the name or the class cannot be registered.
    """
    if not isinstance(kind, type) or not isinstance(name, str):
        raise TypeError(
            "Give the class and then its name: register(kind, name, to_tree, from_tree)."
        )
    if not name.isprintable() or not name or name in _BUILT_IN:
        raise ValueError(f"{name!r} cannot be a class's name. Use one such as 'myproject.Config'.")
    if objects.is_built_in(kind) or name_of_class(kind) in _STORED_AS_THEY_ARE:
        raise ValueError(f"The format stores a {kind.__name__} itself, so it cannot be registered.")
    is_automatic = objects.has_parts(kind) or _is_tensor_class(kind)
    if not (callable(to_tree) and callable(from_tree)) and (
        to_tree or from_tree or not is_automatic
    ):
        raise TypeError(f"{kind.__name__} needs two functions, to_tree and from_tree.")
    objects.add_registration(Registration(kind, name, to_tree, from_tree))


_STORED_AS_THEY_ARE = ("torch.Tensor", "torch.nn.parameter.Parameter", "numpy.ndarray")


def is_known(name: str) -> bool:
    return name in _BUILT_IN or objects.registration(name) is not None


def is_built_in(name: str) -> bool:
    return name in _BUILT_IN


def build(stored: Object, classes: Mapping[str, type], source: str, with_torch: bool) -> Any:
    """The value of an object whose parts have been read. Without a class, that is its parts."""
    if stored.name in _BUILT_IN:
        if stored.name.startswith("torch.") and not with_torch:
            return stored.parts
        try:
            return _builder(stored.name)(stored.parts, stored.details)
        except (Error, Warning, MemoryError):
            raise
        except Exception as error:
            problem = f"its {stored.name} is malformed ({error!s:.200})"
            raise FormatViolation(problem).in_file(source) from None
    entry = objects.registration(stored.name)
    kind = entry.kind if entry else find(stored.name, classes)
    if kind is None or (_is_tensor_class(kind) and not with_torch):
        return stored.parts
    try:
        if entry is not None and entry.from_tree is not None:
            return entry.from_tree(stored.parts)
        if _is_tensor_class(kind):
            from .torch_objects import rebuild

            return rebuild(kind, stored.parts, stored.details)
        return objects.rebuild(kind, stored.parts, stored.details)
    except Exception as error:
        raise Mismatch(
            f"{source} holds a {stored.name}, and a {kind.__name__} cannot be made of it: "
            f"{type(error).__name__}: {error}"
        ) from error


def _builder(name: str) -> Builder:
    if name.startswith("torch."):
        from .torch_objects import BUILDERS
    elif name.startswith("numpy."):
        from .numpy_objects import BUILDERS
    else:
        from .objects import BUILDERS
    return BUILDERS[name]


def _is_tensor_class(kind: type) -> bool:
    return "torch" in sys.modules and issubclass(kind, sys.modules["torch"].Tensor)


def find(name: str, classes: Mapping[str, type]) -> type | None:
    """A script's classes are in `__main__` only while it is the one that runs."""
    return classes.get(name) or classes.get(name.rpartition(".")[2])


def offered_by(targets: Iterable[Any]) -> dict[str, type]:
    """The classes that a restore may make: those in the targets' own states, by name.

    To them come the ones that libraries have declared safe for `torch.load`. A new optimizer has no
    state yet, so that is the only way to know the class of an 8-bit one.
    """
    torch = sys.modules.get("torch")
    safe = [] if torch is None else torch.serialization.get_safe_globals()
    usable = [
        k for k in safe if isinstance(k, type) and (objects.has_parts(k) or _is_tensor_class(k))
    ]
    own = list(_classes_in(list(targets)))
    return {kind.__name__: kind for kind in own} | {name_of_class(k): k for k in usable + own}


def _classes_in(pending: list[Any]) -> Iterator[type]:
    seen: dict[int, Any] = {}
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        if (items := children(value)) is not None:
            pending += (one for pair in items for one in pair)
        elif type(value) in (set, frozenset):
            pending += value
        elif (stored := parts_of(value)) is not None:
            pending.append(stored.parts)
            if not is_known(stored.name):
                yield type(value)
        elif has_state_dict(value):
            pending.append(value.state_dict())


def parts_of(value: Any) -> Object | None:
    """What would be stored for a live value, if that is an object."""
    try:
        stored = adapt(value)
    except UnsupportedValue:
        return None
    return stored if type(stored) is Object else None
