"""Filling an optimizer through its own `load_state_dict`, with its hooks.

Three rules come before torch's. State follows names, it takes its parameter's memory layout, and it
keeps its dtype.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer

from ..format.tensors import LazyTensor
from ..format.tree import KeyPath, map_leaves, walk
from ..frameworks import is_dtensor, pair_names
from ..frameworks.torch import DTYPES, is_plain
from . import tensors
from .plan import Later, NamedOptimizer, RestorePlan, describe

_SHAPED_LIKE_THE_PARAMETER = frozenset(
    {"acc_delta", "ax", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq"}
    | {"momentum_buffer", "prev", "square_avg", "step_size", "sum"}
)
_SCALARS = frozenset({"step", "eta", "mu", "mu_product"})


def match(plan: RestorePlan, optimizer: Optimizer, stored: Any, path: KeyPath) -> None:
    if not hasattr(optimizer, "param_groups"):  # A wrapper that never ran Optimizer.__init__.
        _hand_over(plan, optimizer, stored)
        return
    problems, stored = len(plan.problems), _with_numbers(stored)
    groups = _groups_in_live_order(plan, optimizer, stored, path)
    if len(plan.problems) == problems:
        _match_state(plan, optimizer, {**stored, "param_groups": groups}, path)
    elif _has_own_code(optimizer):
        # Adapting a state that does not fit is what such code is for.
        del plan.problems[problems:]
        _hand_over(plan, optimizer, stored)


def _with_numbers(stored: Any) -> Any:
    """DCP turns the state's keys into text, under which no parameter would find its own."""
    if not _is_optimizer_state(stored):
        return stored
    numbers = {
        str(number): number for group in stored["param_groups"] for number in group["params"]
    }
    return {**stored, "state": {numbers.get(key, key): v for key, v in stored["state"].items()}}


def _hand_over(plan: RestorePlan, optimizer: Optimizer, stored: Any) -> None:
    state = plan.load(stored, on_host=True)
    plan.actions.append(lambda: optimizer.load_state_dict(state()))


def match_by_name(plan: RestorePlan, target: NamedOptimizer, stored: Any, path: KeyPath) -> None:
    """`stored` is an optimizer record of spec/loop-state.md."""
    optimizer = target.optimizer
    if isinstance(stored, dict) and "state_dict" in stored and not stored.get("state"):
        match(plan, optimizer, stored["state_dict"], (*path, "state_dict"))
        return
    if not _is_optimizer_state(stored):
        plan.problem(path, f"the checkpoint has {describe(stored)}, not an optimizer's state")
        return
    saved = {frozenset(group["params"]): group for group in stored["param_groups"]}
    groups: list[dict[str, Any]] = []
    names: list[str] = []
    for live in optimizer.param_groups:
        own = [target.names[id(parameter)] for parameter in live["params"]]
        # What is no hyperparameter is a running value, which the optimizer's own code may read.
        running = saved.get(frozenset(own), {}).items()
        kept = {key: value for key, value in running if key not in optimizer.defaults}
        groups.append(live | kept | {"params": list(range(len(names), len(names) + len(own)))})
        names += own
    plan.unmatched((*path, "state"), (), stored["state"].keys() - set(names))
    state = {n: stored["state"][name] for n, name in enumerate(names) if name in stored["state"]}
    numbered = {**stored, "state": state, "param_groups": groups}
    _match_state(plan, optimizer, numbered, path, dict(enumerate(names)))


def _has_own_code(optimizer: Optimizer) -> bool:
    overrides = (
        getattr(optimizer.load_state_dict, "__func__", None) is not Optimizer.load_state_dict
    )
    return overrides or bool(optimizer._optimizer_load_state_dict_pre_hooks)


def _is_optimizer_state(stored: Any) -> bool:
    return (
        isinstance(stored, dict)
        and isinstance(stored.get("state"), dict)
        and isinstance(stored.get("param_groups"), list)
        and all(
            isinstance(group, dict)
            and isinstance(group.get("params"), list)
            and all(type(number) in (int, str) for number in group["params"])
            and all(isinstance(stored["state"].get(number, {}), dict) for number in group["params"])
            for group in stored["param_groups"]
        )
    )


def _groups_in_live_order(
    plan: RestorePlan, optimizer: Optimizer, stored: Any, path: KeyPath
) -> list[dict[str, Any]]:
    """The stored groups, whose parameters are paired by name if both sides have names."""
    if not _is_optimizer_state(stored):
        plan.problem(path, f"the checkpoint has {describe(stored)}, not an optimizer's state")
        return []
    groups = [dict(group) for group in stored["param_groups"]]
    ours, theirs = ([len(g["params"]) for g in side] for side in (optimizer.param_groups, groups))
    if ours != theirs:
        plan.problem(path, f"the checkpoint has groups of {theirs} parameters, the target {ours}")
        return []
    for position, (live, group) in enumerate(zip(optimizer.param_groups, groups, strict=True)):
        where = (*path, "param_groups", position)
        lacking, foreign = (
            set(getattr(optimizer, "defaults", ())) - set(group),
            set(group) - set(live),
        )
        if lacking and (foreign := foreign - {"initial_lr", "param_names"}):
            kind = type(optimizer).__name__
            plan.problem(
                where, f"saved from another optimizer: {kind} has no {sorted(map(str, foreign))}"
            )
        if "param_names" in live and "param_names" in group:
            by_name = dict(zip(map(str, group["param_names"]), group["params"], strict=False))
            pairs, missing, _ = pair_names(live["param_names"], by_name)
            for name in missing:
                plan.problem(where, f"the checkpoint's group has no parameter {name!r}")
            group["params"] = [
                by_name[name] for name in map(pairs.get, live["param_names"]) if name
            ]
    return groups


def _match_state(
    plan: RestorePlan,
    optimizer: Optimizer,
    stored: dict[str, Any],
    path: KeyPath,
    names: Mapping[int, str] | None = None,
) -> None:
    """`stored` has its groups and their parameters in the live order."""
    sides = list(zip(optimizer.param_groups, stored["param_groups"], strict=True))
    parameters = {
        number: parameter
        for live, group in sides
        for number, parameter in zip(group["params"], live["params"], strict=True)
        if number in stored["state"]
    }
    problems, has_own_code = len(plan.problems), _has_own_code(optimizer)
    state: dict[Any, dict[Any, Later]] = {}
    for number, parameter in parameters.items():
        # The optimizer's own code may read the old state, so then that is not overwritten.
        old = {} if has_own_code else optimizer.state.get(parameter, {})
        where = (*path, "state", number if names is None else names[number])
        state[number] = {
            key: _match_entry(plan, parameter, old.get(key), found, (*where, key))
            for key, found in stored["state"][number].items()
        }
    if has_own_code:
        del plan.problems[problems:]
    others = {key: value for key, value in stored["state"].items() if key not in parameters}
    rest = plan.load({**stored, "state": others})

    def load() -> None:
        whole = rest()
        for number, entries in state.items():
            whole["state"][number] = {key: value() for key, value in entries.items()}
        whole["state"] = {key: whole["state"][key] for key in stored["state"]}
        for live, group in zip(optimizer.param_groups, whole["param_groups"], strict=True):
            if "param_names" in live and "param_names" in group:
                group["param_names"] = list(live["param_names"])
            for key, value in group.items():
                if isinstance(value, torch.Tensor) and isinstance(live.get(key), torch.Tensor):
                    group[key] = value.to(live[key].device)
        _load_without_casts(optimizer, whole)

    plan.actions.append(load)


def _match_entry(
    plan: RestorePlan, parameter: torch.Tensor, old: Any, stored: Any, path: KeyPath
) -> Later:
    """State of its parameter's shape gets its layout, which fused kernels take on trust."""
    if not isinstance(stored, LazyTensor) or stored.options.kind == "numpy" or path[-1] in _SCALARS:
        return plan.load(stored, on_host=True)
    if stored.dims != tuple(parameter.shape) or parameter.layout is not torch.strided:
        if path[-1] in _SHAPED_LIKE_THE_PARAMETER and stored.dims != tuple(parameter.shape):
            shape = list(parameter.shape)
            plan.problem(path, f"the checkpoint has {describe(stored)}, its parameter {shape}")
        return plan.load(stored, on_host=True)
    if _is_like(old, parameter) and old.dtype == DTYPES[stored.data_type]:
        tensors.match(plan, old, stored, path)
        return lambda: old
    fresh = tensors.new_like(plan.reads, stored, parameter)
    return lambda: fresh


def _is_like(old: Any, parameter: torch.Tensor) -> bool:
    if not (is_plain(old) or is_dtensor(old)) or old.layout is not torch.strided:
        return False
    return (old.device, old.shape, old.stride()) == (
        parameter.device,
        parameter.shape,
        parameter.stride(),
    )


def _load_without_casts(optimizer: Optimizer, whole: dict[str, Any]) -> None:
    """torch casts state to its parameter's dtype, and remakes any iterable, such as a deque.

    Such entries are taken out after the optimizer's pre-hooks, and put in before its post-hooks.
    """
    withheld: list[tuple[torch.Tensor, Any, Any]] = []
    reached = False

    def withhold(_: Optimizer, given: dict[str, Any]) -> dict[str, Any]:
        nonlocal reached
        reached = True
        state = dict(given["state"])
        for number, parameter, key, value in _spoiled_entries(optimizer, given):
            withheld.append((parameter, key, value))
            stand_in = torch.empty(0, dtype=value.dtype) if torch.is_tensor(value) else None
            state[number] = state[number] | {key: stand_in}
        return given | {"state": state}

    def put_in(_: Optimizer) -> None:
        for parameter, key, value in withheld:
            optimizer.state[parameter][key] = _on_device_of(parameter, value)

    with ExitStack() as hooks:
        if hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks"):
            hooks.enter_context(optimizer.register_load_state_dict_pre_hook(withhold))
            hooks.enter_context(optimizer.register_load_state_dict_post_hook(put_in, prepend=True))
        spoiled = _spoiled_entries(optimizer, whole)
        optimizer.load_state_dict(whole)
    # A wrapper passes the call on to another optimizer, whose casts can only be undone afterwards.
    for _, parameter, key, value in () if reached else spoiled:
        found = optimizer.state.get(parameter, {}).get(key)
        if isinstance(found, str | deque) or getattr(found, "dtype", None) == parameter.dtype:
            optimizer.state[parameter][key] = _on_device_of(parameter, value)


def _spoiled_entries(
    optimizer: Optimizer, whole: dict[str, Any]
) -> list[tuple[Any, Any, Any, Any]]:
    """(number, parameter, key, value) for each entry that torch would not load as it is."""

    def is_spoiled(parameter: torch.Tensor, leaf: Any) -> bool:
        if not isinstance(leaf, torch.Tensor):
            return isinstance(leaf, Iterable) or hasattr(leaf, "__array__")
        return parameter.is_meta or (
            parameter.is_floating_point() and leaf.dtype != parameter.dtype
        )

    sides = zip(optimizer.param_groups, whole["param_groups"], strict=False)
    return [
        (number, parameter, key, value)
        for live, group in sides
        for number, parameter in zip(group["params"], live["params"], strict=False)
        for key, value in whole["state"].get(number, {}).items()
        if key != "step" and any(is_spoiled(parameter, leaf) for _, leaf in walk(value))
    ]


def _on_device_of(parameter: torch.Tensor, value: Any) -> Any:
    device = "cpu" if parameter.is_meta else parameter.device

    def move(leaf: Any) -> Any:
        if type(leaf) is deque:
            return deque(map_leaves(list(leaf), move), leaf.maxlen)
        return leaf.to(device) if torch.is_tensor(leaf) else leaf

    return map_leaves(value, move)
