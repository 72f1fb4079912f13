"""The one function that fills live objects, and its way through the target's containers.

A restore means what the target's own `load_state_dict` means, with these rules first: names, shapes
and dtypes are checked before anything changes, nothing is cast, and wrappers' prefixes are ignored.
"""

import sys
import warnings
from collections.abc import Callable, MutableMapping
from functools import lru_cache
from typing import Any

from .. import frameworks
from ..errors import CorruptFile, Mismatch, UnsupportedValue, some
from ..format.tensors import LazyTensor
from ..format.tree import Dense, KeyPath, children, show
from ..frameworks import pair_names
from .plan import (
    Growable,
    Later,
    NamedOptimizer,
    PartialModule,
    PerRank,
    RestorePlan,
    ShapedLike,
    describe,
)

PARTLY_FILLED = "The target is now partly filled."
_MARKED_TARGETS = (PerRank, Growable, ShapedLike, PartialModule, NamedOptimizer)


def restore(
    target: Any,
    stored: Any,
    name: str,
    *,
    path: KeyPath = (),
    strict: bool = True,
    verify: bool = True,
    rank: tuple[int, int] | None = None,
) -> None:
    """Fill `target` from a lazy tree, which lies at `path` in the file `name`.

    rank: this rank and the number of ranks, for a `PerRank`. By default, those of the whole job.
    """
    if not isinstance(target, MutableMapping | list) and not _holds_live(target):
        raise TypeError(
            f"A {type(target).__name__} cannot be filled in place. Give a tensor, a module, an "
            "optimizer, an object with load_state_dict, or a dict or a list of them."
        )
    plan = RestorePlan(name, strict, verify, rank or _rank_in_job())
    try:
        if _match_live(plan, target, stored, path) is not None:
            raise TypeError("A tuple's plain values cannot be replaced. Give a list or a dict.")
        _check(plan)
        _fill(plan)
    finally:
        # These refer to the plan and to the target, which must not wait for the cycle collector.
        del plan.trials[:], plan.tensor_actions[:], plan.actions[:]
    if plan.skipped:
        warnings.warn(f"Not loaded from {name}: {some(plan.skipped, 5, '; ')}.", stacklevel=4)


def _rank_in_job() -> tuple[int, int]:
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def _check(plan: RestorePlan) -> None:
    """Raise for all that does not fit, with the target's tensors as they were."""
    try:
        if not plan.problems:
            plan.reads.require_files()
            for trial in plan.trials:
                trial.run()
        if plan.problems:
            listed = "".join(f"\n  {problem}" for problem in plan.problems)
            raise Mismatch(f"{plan.name} does not fit the target, which is unchanged:{listed}")
    except Exception:
        for trial in reversed(plan.trials):
            trial.undo()
        raise


def _fill(plan: RestorePlan) -> None:
    try:
        plan.reads.run()
        for action in (*plan.tensor_actions, *plan.actions):
            action()
    except CorruptFile as error:
        raise type(error)(f"{error} {PARTLY_FILLED}") from None
    except Exception as error:
        error.add_note(PARTLY_FILLED)
        raise
    if plan.problems:
        listed = "".join(f"\n  {problem}" for problem in plan.problems)
        raise Mismatch(
            f"The target's own loading code refused {plan.name}. {PARTLY_FILLED}{listed}"
        )


def _is_array(value: Any) -> bool:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    return (torch is not None and isinstance(value, torch.Tensor)) or (
        numpy is not None and isinstance(value, numpy.ndarray)
    )


def _is_live(value: Any) -> bool:
    return (
        _is_array(value)
        or (hasattr(value, "load_state_dict") and not isinstance(value, type))
        or isinstance(value, _MARKED_TARGETS)
    )


def _holds_live(value: Any) -> bool:
    if isinstance(value, MutableMapping) and not _is_live(value):
        return any(map(_holds_live, value.values()))
    return any(map(_holds_live, value)) if isinstance(value, list | tuple) else _is_live(value)


def _match(plan: RestorePlan, target: Any, stored: Any, path: KeyPath) -> Later | None:
    """Plan to fill the target. A result is what its container must hold in its place."""
    if _holds_live(target):
        return _match_live(plan, target, stored, path)
    if hasattr(target, "state_dict"):
        plan.problem(path, f"a {type(target).__name__} has no load_state_dict method")
    value = plan.load(stored)
    # The caller may hold the same list or dict under another name.
    if type(target) is type(stored) and isinstance(target, dict | list | set):
        plan.actions.append(lambda: _refill(target, value()))
        return None
    return value


def _refill(container: Any, value: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(value)


def _match_live(plan: RestorePlan, target: Any, stored: Any, path: KeyPath) -> Later | None:
    if _is_live(target):
        try:
            _match_object(plan, target, stored, path)
        except UnsupportedValue as error:
            plan.problem(path, str(error))
        return None
    is_mapping = isinstance(target, MutableMapping)
    if children(stored) is None or is_mapping != isinstance(stored, dict):
        plan.mismatch(path, stored, f"a {type(target).__name__}")
        return None
    keys = list(target) if is_mapping else list(range(len(target)))
    items = dict(children(stored) or ())
    pairs, missing, unexpected = pair_names(keys, items)
    plan.unmatched(path, missing, unexpected)
    replaced = {}
    for key, stored_key in pairs.items():
        if (value := _match(plan, target[key], items[stored_key], (*path, key))) is not None:
            replaced[key] = value
    if isinstance(target, tuple) and replaced:
        return lambda: tuple(replaced[n]() if n in replaced else v for n, v in enumerate(target))
    plan.actions.append(lambda: [target.__setitem__(key, new()) for key, new in replaced.items()])
    return None


def _match_growable(plan: RestorePlan, target: Any, stored: Any, path: KeyPath) -> Later:
    """What is to stand in the target's place: the target itself wherever it can be changed."""
    if isinstance(target, dict) and isinstance(stored, dict):
        named = {k: _match_growable(plan, target.get(k), v, (*path, k)) for k, v in stored.items()}
        plan.actions.append(lambda: _refill(target, {key: new() for key, new in named.items()}))
    elif isinstance(target, list | tuple) and isinstance(stored, list | tuple):
        old = dict(enumerate(target))
        items = [_match_growable(plan, old.get(n), v, (*path, n)) for n, v in enumerate(stored)]
        if isinstance(target, tuple):
            return lambda: tuple(item() for item in items)
        plan.actions.append(lambda: _refill(target, [item() for item in items]))
    elif frameworks.is_generator(target):
        state = plan.load(stored)
        plan.actions.append(lambda: frameworks.set_generator_state(target, state()))
    elif _is_array(target) and not _can_take(plan, target, stored):
        return plan.load(stored)
    elif (replacement := _match(plan, target, stored, path)) is not None:
        return replacement
    return lambda: target


def _can_take(plan: RestorePlan, target: Any, stored: Any) -> bool:
    """Whether a tensor or an array can be filled from the stored value."""
    if not isinstance(stored, LazyTensor) or stored.dims != tuple(target.shape):
        return False
    same_type = str(target.dtype).removeprefix("torch.") == stored.data_type.name
    dense = frameworks.adapt(frameworks.local_shard(target)) if same_type else None
    return type(dense) is Dense and not plan.is_claimed(dense.identity, stored)


def _match_object(plan: RestorePlan, target: Any, stored: Any, path: KeyPath) -> None:
    if isinstance(target, PerRank):
        _match_per_rank(plan, target, stored, path)
    elif isinstance(target, Growable):
        value = _match_growable(plan, target.value, stored, path)
        plan.actions.append(lambda: setattr(target, "value", value()))
    elif "torch" in sys.modules and (match := _torch_matcher(target.__class__)):
        match(plan, target, stored, path)
    elif hasattr(target, "load_state_dict"):
        state = plan.load(stored)
        plan.actions.append(lambda: target.load_state_dict(state()))
    else:
        _match_numpy_array(plan, target, stored, path)


@lru_cache(maxsize=64)
def _torch_matcher(kind: type) -> Callable[[RestorePlan, Any, Any, KeyPath], None] | None:
    """What plans for a target of this class, if it is one of torch's."""
    import torch

    from . import modules, optimizers, tensors

    matchers: dict[type, Callable[[RestorePlan, Any, Any, KeyPath], None]] = {
        torch.Tensor: tensors.match,
        ShapedLike: tensors.match_new,
        torch.nn.Module: modules.match,
        PartialModule: modules.match,
        torch.optim.Optimizer: optimizers.match,
        NamedOptimizer: optimizers.match_by_name,
    }
    return next((match for base, match in matchers.items() if issubclass(kind, base)), None)


def _match_numpy_array(plan: RestorePlan, target: Any, stored: Any, path: KeyPath) -> None:
    from ..frameworks import numpy

    live = numpy.as_live(target)
    if not target.flags.writeable:
        plan.problem(path, "the target's array is read-only")
    elif plan.fits(stored, live.dims, live.data_type, path) and plan.claim(
        numpy.identity(target), stored, path
    ):
        plan.reads.fill(stored, live, None)


def _match_per_rank(plan: RestorePlan, target: PerRank[Any], stored: Any, path: KeyPath) -> None:
    """No other rank's entry is read."""
    if type(stored) is not list:
        plan.problem(path, f"the checkpoint has {describe(stored)}, not an entry for each rank")
    elif len(stored) != plan.world_size:
        text = f"it was saved on {len(stored)} ranks, and this job has {plan.world_size}"
        advice = ". Pass strict=False to leave it, and load the list to share it out anew"
        if plan.strict:
            plan.problem(path, text + advice)
        else:
            plan.skipped.append(f"{show(path)}: {text}")
    elif (value := _match(plan, target.value, stored[plan.rank], (*path, plan.rank))) is not None:
        plan.actions.append(lambda: setattr(target, "value", value()))
