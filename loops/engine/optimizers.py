"""A run's optimizers, with their state by parameter name."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from loops.snapshots.descriptions import describe
from loops.state.parts import Stored
from tensorstore_fmt.internal import NamedOptimizer

Group = dict[str, Any]

_GROUPS_CHANGED = (
    "The optimizer's parameter groups changed during the run. Give it every group at the start, "
    "with requires_grad=False on parameters that train later."
)

# For an optimizer that an earlier run in this process used: its groups as that run found them
# and as it left them. Without this, a decayed learning rate would pass for the initial one.
_used: weakref.WeakKeyDictionary[Optimizer, tuple[list[Group], list[Group]]]
_used = weakref.WeakKeyDictionary()


def hyperparameters(group: Group) -> Group:
    return {k: copy.deepcopy(v) for k, v in group.items() if k not in ("params", "param_names")}


def assign(group: Group, values: Group) -> None:
    for key, value in values.items():
        if isinstance(group.get(key), torch.Tensor):
            # A compiled or captured optimizer goes on reading the tensor that it was given.
            group[key].copy_(value) if torch.is_tensor(value) else group[key].fill_(value)
        else:
            group[key] = copy.deepcopy(value)


def _initial_groups(optimizer: Optimizer) -> list[Group]:
    groups = [hyperparameters(group) for group in optimizer.param_groups]
    for group, found, left in zip(groups, *_used.get(optimizer, ([], [])), strict=False):
        for key in [key for key in left if describe(group.get(key)) == describe(left[key])]:
            if key in found:
                group[key] = found[key]
            else:
                group.pop(key, None)
    return groups


def _is_unused(state: Any) -> bool:
    """Some optimizers also keep counters of their own there, which they cannot do without."""
    return not isinstance(state, dict) or state.get("step") == 0


def _has_modes(optimizer: Optimizer) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


class Optimizers:
    """The optimizers by name. Their state is stored by parameter name, so groups may change."""

    def __init__(self, by_name: Mapping[str, Optimizer], names: Mapping[int, str]) -> None:
        """`names` has the name of each parameter, by its id, in the model's order."""
        self.by_name, self._names = dict(by_name), names
        self.initial = {key: _initial_groups(optimizer) for key, optimizer in by_name.items()}
        self.parameters = {key: self._named(key) for key in by_name}
        self.all_parameters = self._in_order(
            {id(p): p for named in self.parameters.values() for p in named.values()}
        )
        self.saved_groups: list[Group] = []
        """The parameter groups of the snapshot that was restored last."""
        self._sizes = self._group_sizes()
        self.with_modes: list[Any] = [o for o in by_name.values() if _has_modes(o)]
        """Schedule-free optimizers, which train on other weights than those to evaluate."""
        self.may_be_evaluating = bool(self.with_modes)
        # A few optimizers, such as Adagrad, are made with state.
        self._unused_state = {
            key: {p: copy.deepcopy(s) for p, s in optimizer.state.items() if _is_unused(s)}
            for key, optimizer in by_name.items()
        }

    def _named(self, key: str) -> dict[str, torch.Tensor]:
        held = {id(p): p for group in self.by_name[key].param_groups for p in group["params"]}
        if strangers := [p for i, p in held.items() if i not in self._names]:
            raise ValueError(
                f"{len(strangers)} of the optimizer's {len(held)} parameters are not in the model "
                f"(the first has shape {tuple(strangers[0].shape)}). Make the optimizer from this "
                "model's parameters, after any sharding."
            )
        return self._in_order(held)

    def _in_order(self, held: Mapping[int, torch.Tensor]) -> dict[str, torch.Tensor]:
        # The model's order, so that regrouping does not change how a global norm is summed.
        return {name: held[i] for i, name in self._names.items() if i in held}

    def groups(self) -> Iterator[tuple[Group, Group]]:
        """Each parameter group, with its initial hyperparameters."""
        for key, optimizer in self.by_name.items():
            if len(optimizer.param_groups) != len(self.initial[key]):
                raise ValueError(_GROUPS_CHANGED)
            yield from zip(optimizer.param_groups, self.initial[key], strict=True)

    def _group_sizes(self) -> list[int]:
        return [len(group["params"]) for o in self.by_name.values() for group in o.param_groups]

    def check_groups(self) -> None:
        if self._group_sizes() != self._sizes:
            raise ValueError(_GROUPS_CHANGED)

    def train(self) -> None:
        self.may_be_evaluating = False
        for optimizer in self.with_modes:
            optimizer.train()

    def evaluate(self) -> None:
        """Put the weights to evaluate and to keep in the model, until the next `train`."""
        self.may_be_evaluating = bool(self.with_modes)
        for optimizer in self.with_modes:
            optimizer.eval()

    def names_in(self, group: Group) -> list[str]:
        return [self._names[id(parameter)] for parameter in group["params"]]

    def reset_hyperparameters(self) -> None:
        for group, initial in self.groups():
            for key in group.keys() - initial.keys() - {"params", "param_names"}:
                del group[key]
            assign(group, initial)

    def reset_state(self) -> None:
        for key, optimizer in self.by_name.items():
            optimizer.state.clear()
            optimizer.state.update(
                {p: copy.deepcopy(s) for p, s in self._unused_state[key].items()}
            )

    def zero_grad(self) -> None:
        for optimizer in self.by_name.values():
            if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
                optimizer.zero_grad()
                continue
            # The same as torch's own, whose profiler range alone costs 1.5% of a 5 ms step.
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None

    def release(self) -> None:
        for key, optimizer in self.by_name.items():
            _used[optimizer] = self.initial[key], [*map(hyperparameters, optimizer.param_groups)]

    def state_dict(self) -> dict[str, Any]:
        """An optimizer record of spec/loop-state.md for each optimizer."""
        return {key: self._record(key, optimizer) for key, optimizer in self.by_name.items()}

    def _record(self, key: str, optimizer: Optimizer) -> dict[str, Any]:
        state, live = optimizer.state_dict(), optimizer.param_groups
        groups = state.get("param_groups") if isinstance(state, dict) else None
        names = {
            number: name
            for packed, group in zip(groups or (), live, strict=False)
            for number, name in zip(packed["params"], self.names_in(group), strict=False)
        }
        if not names or "state" not in state or state["state"].keys() - names.keys():
            # State in a form of the optimizer's own cannot be given names, and is stored as it is.
            named = [hyperparameters(group) | {"params": self.names_in(group)} for group in live]
            return {"state": {}, "param_groups": named, "state_dict": state}
        by_name = {names[number]: value for number, value in state["state"].items()}
        return {
            **state,
            "state": {name: by_name[name] for name in self.parameters[key] if name in by_name},
            "param_groups": [
                {**group, "params": [names[number] for number in group["params"]]}
                for group in state["param_groups"]
            ],
        }

    def load_state_dict(self, stored: Stored) -> None:
        """Restore the state. The hyperparameters are for the schedule to set."""
        self.zero_grad()
        self.may_be_evaluating = bool(self.with_modes)
        stored.load_into({key: NamedOptimizer(o, self._names) for key, o in self.by_name.items()})
        groups = ((stored / key / "param_groups").load() for key in self.by_name)
        self.saved_groups = [group for each in groups for group in each]
