"""Finding every place, in what a run was given, where training could keep state."""

import functools
import logging
import re
import types
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass
from itertools import chain, product
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from loops.data import ResumableLoader
from loops.runtime import wrappers
from loops.runtime.libraries import (
    closure_of,
    globals_in,
    is_scripts,
    methods_of,
    package_of,
    stock_attributes,
)
from loops.runtime.reachable import MODULE_HOOKS, OBJECTS_SEARCHED, OF_EVERY_MODULE, children
from loops.runtime.rng import GLOBAL_GENERATORS
from loops.runtime.watch import ABSENT, SCALARS, Contents, Watch, is_array
from loops.state.objects import UserObjects, has_state

OF_THE_SCRIPT = "script -> "
"""How the path of one of `UserObjects.variables` begins."""
_NOT_ENTERED = (type, types.ModuleType, logging.Logger, Dataset, DataLoader, ResumableLoader)
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_ALWAYS_SAVED = (Optimizer, LRScheduler)
_TENSOR_HOOKS = ("_post_accumulate_grad_hooks", "_backward_hooks")
_OPTIMIZER_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_OF_ONE_PROCESS = frozenset(
    {"_opt_called", "_accelerate_step_called", "_warned_capturable_if_run_uncaptured"}
    | {"grad_scale", "found_inf", "_flat_weights", "_flat_weight_refs", "_loss_function"}
    | {"_last_loaded_step", "_current_train_step_time", "_signature_columns", "_is_hf_initialized"}
    | {"_gradient_checkpointing_func", "_require_grads_hook", "_require_grads_hooks"}
    | OF_EVERY_MODULE
)
"""The supported libraries' flags, caches and clocks, which would be untrue in another process."""
_LAST_NAME = re.compile(r"(.*(?:\.|-> ))([^. ]*)")

Read = Callable[[], Mapping[str, Any]]


@dataclass(eq=False)
class Holder:
    """An object's attributes, or a function's variables, as they were at the start."""

    prefix: str
    owner: Any
    """The object, if what it holds may be saved and put back."""
    read: Read
    ignored: frozenset[str] = frozenset()
    first: dict[str, Any] = field(default_factory=dict)
    watches: dict[str, Watch] = field(default_factory=dict)
    last: tuple[Any, ...] = ()
    """The values at the latest look."""


@dataclass(eq=False)
class Whole:
    """A module, or an object with `state_dict`, that the host does not save."""

    path: str
    value: Any
    can_be_saved: bool
    layers: list[tuple[str, nn.Module]] = field(default_factory=list)
    first: object = None
    """What told its state at the start."""


class Search:
    """Walks from the run's objects through attributes and hooks, and then through closures.

    What lies behind a closure or a global variable is only watched, since it may belong to the
    script and not to the run. An optimizer and its scheduler are saved wherever they are.
    """

    def __init__(self, *, saves: bool) -> None:
        self.holders: dict[str, Holder] = {}
        self.wholes: dict[str, Whole] = {}
        self.trained: dict[str, torch.Tensor] = {}
        """The parameters that an optimizer has, and no saved module."""
        self.saved: dict[int, Any] = {}
        """The tensors of the saved modules, and those."""
        self.seen: dict[int, Any] = {id(one): one for one in GLOBAL_GENERATORS}
        self._saves, self._variables = saves, set[tuple[int, str]]()
        self._given: deque[tuple[str, Any]] = deque()
        self._captured: deque[tuple[str, Any]] = deque()

    def attribute_at(self, path: str) -> tuple[Holder, str] | None:
        found = _LAST_NAME.fullmatch(path)
        holder = found and self.holders.get(found[1])
        return (holder, found[2]) if found and holder else None

    def whole_at(self, path: str) -> Whole | None:
        """None if there was none, or if training has put something else in its place."""
        whole, (holder, name) = self.wholes.get(path), self.attribute_at(path) or (None, "")
        if whole and holder and holder.first.get(name) is whole.value:
            return whole if holder.read().get(name) is whole.value else None
        return whole

    def holds_new_state(self, value: object) -> bool:
        """Whether it is or has a module, or another object with a state, that training has made."""
        held = (one for _, one in Contents().add(value, "", {}).objects)
        return any(
            id(one) not in self.seen and not isinstance(one, type) and has_state(one)
            for one in held
        )

    def follow(self, holder: Holder, name: str, value: object) -> bool:
        """If an attribute's object was made anew, as a meter is, the new one stands for it."""
        inner = self.holders.get(f"{holder.prefix}{name}.")
        if inner is None or type(inner.owner) is not type(value) or id(value) in self.seen:
            return False
        if inner.owner is None or isinstance(value, nn.Module | Optimizer):
            return False
        inner.owner = holder.first[name] = value
        inner.read = lambda: dict(children(value))
        return True

    def add(self, objects: UserObjects) -> None:
        """Note how those objects are now that have not been met yet."""
        seen = self.seen
        for module in objects.modules.values():
            wrappers.reshard(module)
        # These are not held, since they hold the run and live as long as it does.
        seen |= dict.fromkeys(map(id, (objects.data, *objects.ignored)))
        for _, _, tensor, is_saved in objects.tensors(outside=False):
            if is_saved:
                seen[id(tensor)] = self.saved[id(tensor)] = tensor
        layers = (wrappers.bare_modules(root, name) for name, root in objects.modules.items())
        roots: list[tuple[str, Any]] = []
        for path, one in chain(*layers, objects.optimizers.items()):
            if id(one) not in seen:
                seen[id(one)] = one
                roots.append((path, one))
        seen |= {id(one): one for root in objects.modules.values() for one in root.modules()}
        given = {name: one for name, one in objects.code.items() if id(one) not in seen}
        seen |= {id(one): one for one in given.values() if not isinstance(one, list | dict)}
        self._pass_over(objects.saved)
        for path, one in roots:
            if isinstance(one, Optimizer):
                self._add_optimizer(path, one)
            elif not hasattr(type(one), "metric_state"):  # The host saves torchmetrics' totals.
                self._add_holder(path, one, self._saves)
        for name, one in given.items():
            if isinstance(one, list | dict):
                self._given += Contents().add(one, name, {}).objects
            elif not any(one is other for other in objects.saved):
                self._visit(name, one, self._saves, is_given=True)
        if variables := objects.variables:
            self._add_variables(OF_THE_SCRIPT, lambda: variables)
        for _ in range(OBJECTS_SEARCHED):
            if not (queue := self._given or self._captured):
                break
            path, one = queue.popleft()
            if id(one) not in seen:
                seen[id(one)] = one
                self._visit(path, one, self._saves and queue is self._given)

    def _visit(self, path: str, value: Any, can_save: bool, is_given: bool = False) -> None:
        # A proxy, or a module that loads lazily, may raise anything when it is looked at.
        with suppress(Exception):
            kind, queue = type(value), self._given if can_save else self._captured
            if kind in SCALARS or issubclass(kind, _NOT_ENTERED):
                return
            if kind is types.MethodType:
                queue += [(f"{path}.__self__", value.__self__), (path, value.__func__)]
            elif kind is functools.partial:
                held = {"func": value.func, "args": value.args, "keywords": value.keywords}
                self._add_variables(f"{path}.", lambda: held, queue)
            elif kind is types.FunctionType:
                self._add_function(path, value, queue)
            elif isinstance(value, nn.Module):
                self._add_module(path, value, can_save)
            elif isinstance(value, _ALWAYS_SAVED):
                if id(getattr(value, "state", value.__dict__)) not in self.seen:  # As in a wrapper.
                    self.wholes[path] = Whole(path, value, self._saves)
                    self._add_optimizer(path, value)
            elif has_state(value):
                self.wholes[path] = Whole(path, value, can_save)
                self._pass_over([value])
            elif package_of(kind) == "loops":
                parts = dict(children(value)) if callable(value) or is_dataclass(value) else {}
                queue += _objects_in(parts, f"{path}.")
            elif is_given or is_scripts(kind) or _keeps_training_state(value):
                self._add_holder(path, value, can_save)

    def _add_optimizer(self, path: str, optimizer: Any) -> None:
        for name in ("state", "param_groups"):
            part = getattr(optimizer, name, ABSENT)
            self.seen[id(part)] = part
        groups = getattr(optimizer, "param_groups", ())
        for number, one in enumerate(one for group in groups for one in group["params"]):
            # Transformers' stand-in for layerwise optimizers has a tensor that is never trained.
            if id(one) not in self.seen and isinstance(one, torch.Tensor) and one.requires_grad:
                self.seen[id(one)] = self.saved[id(one)] = one
                self.trained[f"{path}'s parameter {number}"] = one
                self._add_hooks(f"{path}'s parameter {number}", one, _TENSOR_HOOKS)
        if type(optimizer).state_dict is Optimizer.state_dict:
            self._add_holder(path, optimizer, self._saves)
            self._add_hooks(path, optimizer, _OPTIMIZER_HOOKS)
        else:
            self._pass_over([optimizer])

    def _add_module(self, path: str, module: nn.Module, can_save: bool) -> None:
        self.seen.pop(id(module))
        whole = self.wholes[path] = Whole(path, module, can_save)
        for name, layer in wrappers.bare_modules(module):
            if id(layer) not in self.seen:
                self.seen[id(layer)] = layer
                whole.layers.append((name, layer))
        self.seen |= {id(one): one for one in (module, *self.tensors_of(whole).values())}
        for name, layer in whole.layers:
            read = functools.partial(self._with_new_layers, layer, dict(layer._modules))
            self._add_holder(f"{path}.{name}" if name else path, layer, can_save, read)

    def _with_new_layers(self, layer: nn.Module, first: Mapping[str, Any]) -> Mapping[str, Any]:
        """A layer's attributes, and its new layers that have tensors, which `tensors_of` lacks."""
        new = {
            name: one
            for name, one in layer._modules.items()
            if one is not None and one is not first.get(name)
            if any(id(own) not in self.seen for own in chain(one.parameters(), one.buffers()))
        }
        return {**_of_a_layer(layer), **new} if new else _of_a_layer(layer)

    def tensors_of(self, whole: Whole) -> dict[str, torch.Tensor]:
        """A module's parameters and persistent buffers, without those that are saved anyway."""
        wrappers.reshard(whole.value)
        return {
            f"{path}.{name}": one
            for path, layer in whole.layers
            for named in (layer._parameters, layer._buffers)
            for name, one in named.items()
            if one is not None
            and id(one) not in self.saved
            and name not in layer._non_persistent_buffers_set
        }

    def count_hooks(self) -> int:
        """Those that the script has on the saved tensors and on the layers."""
        layers = (one.owner for one in self.holders.values() if isinstance(one.owner, nn.Module))
        places = chain(product(self.saved.values(), _TENSOR_HOOKS), product(layers, MODULE_HOOKS))
        hooks = (hook for one, name in places for hook in (getattr(one, name, None) or {}).values())
        return sum(is_scripts(getattr(hook, "func", hook)) for hook in hooks)

    def _add_holder(self, path: str, owner: Any, can_save: bool, read: Read | None = None) -> None:
        kind: Any = type(owner)
        ignored, queue = ignored_in(kind), self._given if can_save else self._captured
        if isinstance(owner, nn.Module):
            read = read or functools.partial(_of_a_layer, owner)
            for name, parameter in owner._parameters.items():
                self._add_hooks(f"{path}.{name}", parameter, _TENSOR_HOOKS)
                if name.endswith(("_orig", "_v")):  # Each forward pass derives the weight anew.
                    ignored |= {name.rpartition("_")[0]}
            self._add_hooks(path, owner, MODULE_HOOKS)
        read = read or (lambda: dict(children(owner)))
        self._watch(Holder(f"{path}.", owner if can_save else None, read, ignored), queue)
        if id(kind) not in self.seen:
            self.seen[id(kind)] = kind
            for base in filter(is_scripts, kind.__mro__):
                self._add_class(base)

    def _add_class(self, kind: type) -> None:
        if (id(kind), "") in self._variables:
            return
        self._variables.add((id(kind), ""))
        shared = [name for name in vars(kind) if not name.startswith(("__", "_abc"))]
        self._add_variables(
            f"{kind.__name__}.", lambda: {name: vars(kind).get(name) for name in shared}
        )
        self._captured += ((f"{kind.__name__}.{name}", one) for name, one in methods_of(kind))

    def _add_hooks(self, path: str, owner: Any, names: Iterable[str]) -> None:
        for name in names:
            if hooks := getattr(owner, name, None):
                # By their order, since their keys come from a counter of the process's.
                self._given += ((f"{path}.{name}[{n}]", h) for n, h in enumerate(hooks.values()))

    def _add_function(self, path: str, function: Any, queue: deque[tuple[str, Any]]) -> None:
        if not is_scripts(function):
            found = _objects_in(closure_of(function), f"{path} -> ")
            is_ours = package_of(function) == "loops"  # It only wraps what the script gave it.
            queue += (one for one in found if is_ours or isinstance(one[1], _ALWAYS_SAVED))
            return
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        space = function.__globals__
        places = {name: id(cell) for name, cell in cells.items()}
        places |= dict.fromkeys(globals_in(function.__code__), id(space))
        new = [name for name, place in places.items() if (place, name) not in self._variables]
        self._variables |= {(places[name], name) for name in new}

        def read() -> dict[str, Any]:
            now = closure_of(function)
            return {name: (now if name in cells else space).get(name) for name in new}

        self._add_variables(f"{path} -> ", read)

    def _add_variables(self, prefix: str, read: Read, queue: Any = None) -> None:
        self._watch(Holder(prefix, None, read), self._captured if queue is None else queue)

    def _watch(self, holder: Holder, queue: deque[tuple[str, Any]]) -> None:
        if self.holders.setdefault(holder.prefix, holder) is not holder:
            return
        now = holder.read()
        holder.last = tuple(now.values())
        for name in [name for name in now if name not in holder.ignored]:
            value = holder.first[name] = now[name]
            if type(value) not in SCALARS:
                contents = Contents().add(value, holder.prefix + name, self.seen)
                queue += (one for one in contents.objects if _is_worth_a_visit(one[1]))
                if contents.containers or contents.arrays:
                    holder.watches[name] = Watch(contents, later=True)

    def _pass_over(self, owners: Iterable[Any]) -> None:
        """These save themselves, so what they hold is neither saved again nor missed."""
        left = deque(owners)
        for _ in range(OBJECTS_SEARCHED):
            if not left:
                break
            owner = left.popleft()
            self.seen[id(owner)] = owner
            with suppress(Exception):
                contents = Contents().add([one for _, one in children(owner, None)], "", self.seen)
                left += (
                    one
                    for _, one in contents.objects
                    if id(one) not in self.seen
                    and not isinstance(one, (*_NOT_ENTERED, *_CODE))
                    and (is_scripts(type(one)) or isinstance(one, nn.Module) or has_state(one))
                )


@functools.lru_cache(maxsize=4096)
def ignored_in(kind: type) -> frozenset[str]:
    return stock_attributes(kind) | _OF_ONE_PROCESS


def _of_a_layer(layer: nn.Module) -> Mapping[str, Any]:
    if not (names := layer._non_persistent_buffers_set):
        return layer.__dict__
    return layer.__dict__ | {name: one for name, one in layer._buffers.items() if name in names}


def _objects_in(values: Mapping[str, Any], prefix: str) -> list[tuple[str, Any]]:
    contents = Contents()
    for name, value in values.items():
        contents.add(value, prefix + name, {})
    return contents.objects


def _is_worth_a_visit(value: object) -> bool:
    return not issubclass(type(value), (type, types.ModuleType, types.BuiltinFunctionType))


def _keeps_training_state(value: object) -> bool:
    """Whether a library's object does. One that holds no array is a logger, a client or a bar."""
    package = package_of(type(value))
    if package in ("torch", "numpy", "lightning", "accelerate"):
        return False
    is_namespace = isinstance(value, types.SimpleNamespace)
    return package == "trl" or is_namespace or any(is_array(one) for _, one in children(value))
