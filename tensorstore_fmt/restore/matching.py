"""The one function that fills live objects, and its way through the target's containers.

A restore means what the target's own `load_state_dict` means, with these rules first: names, shapes
and dtypes are checked before anything changes, nothing is cast, and wrappers' prefixes are ignored.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from functools import cache, lru_cache
from typing import Any

from .. import frameworks
from ..errors import CorruptFile, Mismatch, UnsupportedValue, some, warn
from ..format.descriptors import ScalarType
from ..format.encoding import has_state_dict
from ..format.tensors import LazyTensor
from ..format.tree import MAPPINGS, Dense, KeyPath, Object, children, show, unwrapped, walk
from ..frameworks import classes, objects
from .adapting import Adaptation, LoadReport
from .plan import (
    Growable,
    Later,
    NamedOptimizer,
    PartialModule,
    PerRank,
    RestorePlan,
    ShapedLike,
    describe,
    unknown_objects,
)

Matcher = Callable[[RestorePlan, Any, Any, KeyPath], Later | None]

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, *MAPPINGS, list, tuple})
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
    verify_first: bool = False,
    device: Any = None,
    adaptation: Adaptation | None = None,
) -> LoadReport:
    """Fill `target` from a lazy tree, which lies at `path` in the file `name`.

    rank: this rank and the number of ranks, for a `PerRank`. By default, those of the whole job.
    verify_first: read everything twice, so that damage leaves the target unchanged.
    device: for new tensors that were saved from an accelerator. By default, the target's own.
    """
    if not isinstance(target, dict | list) and not _holds(target, _is_fillable):
        raise TypeError(
            f"A {type(target).__name__} cannot be filled in place. Give a tensor, a module, an "
            "optimizer, an object with load_state_dict, a dataclass, or a dict or a list of them."
        )
    offered = classes.offered_by(_marked_values(target)) if any(unknown_objects(stored)) else {}
    accelerator = cache(lambda: device_for(target, device))
    rank, adaptation = rank or rank_in_job(), adaptation or Adaptation()
    plan = RestorePlan(name, strict, verify, rank, offered, accelerator, adaptation, path)
    try:
        if _match_live(plan, target, plan.cast(stored, target, path), path) is not None:
            raise TypeError(
                f"A {type(target).__name__}'s plain values cannot be replaced. Put it in a dict."
            )
        _check(plan, verify_first)
        _fill(plan)
    finally:
        # These refer to the plan and to the target, which must not wait for the cycle collector.
        del plan.trials[:], plan.filled[:], plan.tensor_actions[:], plan.actions[:]
    if plan.skipped:
        warn(f"Not loaded from {name}: {some(plan.skipped, 5, '; ')}.")
    if plan.classless:
        warn(
            f"{name} holds objects of classes that the target has none of, so they came back as "
            f"their plain parts: {some([show([kind]) for kind in plan.classless])}. Name such a "
            "class with tsf.register."
        )
    if unused := adaptation.unused():
        warn(f"No name in {name} or in the target matches {some(unused)}.")
    return plan.report


def _marked_values(target: Any) -> Iterator[Any]:
    """The target, and all that lies behind the markers in it."""
    yield target
    for _, leaf in walk(target):
        for value in vars(leaf).values() if isinstance(leaf, _MARKED_TARGETS) else ():
            yield from _marked_values(value)


def device_for(target: Any, given: Any) -> Any:
    from ..frameworks.torch import device_among

    return given or device_among(
        leaf for value in _marked_values(target) for _, leaf in walk(value)
    )


def rank_in_job() -> tuple[int, int]:
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def _check(plan: RestorePlan, verify_first: bool) -> None:
    """Raise for all that does not fit, with the target's tensors as they were."""
    try:
        if not plan.problems:
            plan.reads.require_files()
            for reads in plan.all_reads if verify_first else ():
                reads.verify()
            for trial in plan.trials:
                trial.run()
        if plan.problems:
            listed = "".join(f"\n  {problem}" for problem in plan.problems)
            listed += "".join(f"\n{text}" for text in plan.advice)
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
        or (callable(getattr(value, "load_state_dict", None)) and not isinstance(value, type))
        or isinstance(value, _MARKED_TARGETS)
    )


def _parts(value: Any) -> Object | None:
    """A live object that has no loading code of its own, taken apart, if it has several parts."""
    if type(value) in _PLAIN or (_is_live(value) and not objects.registration_of(type(value))):
        return None
    if isinstance(value, MutableMapping) and type(value) not in MAPPINGS and has_state_dict(value):
        return objects.take_apart(value)
    found = classes.parts_of(value)
    if found is None or found.is_tensor:
        return None
    return found if children(found) is not None or objects.registration_of(type(value)) else None


def _is_fillable(value: Any) -> bool:
    return (
        _is_live(value)
        or frameworks.is_generator(value)
        or (_parts(value) is not None and objects.is_mutable(value))
    )


def _holds(value: Any, test: Callable[[Any], bool]) -> bool:
    if (items := children(value)) is None:
        if test(value):
            return True
        items = children(_parts(value)) or ()
    return any(_holds(item, test) for _, item in items)


def _match(plan: RestorePlan, target: Any, stored: Any, path: KeyPath) -> Later | None:
    """Plan to fill the target. A result is what its container must hold in its place."""
    if _holds(target, _is_live) or (children(target) is None and _can_refill(target, stored)):
        return _match_live(plan, target, stored, path)
    if children(target) is not None and _holds(target, _is_fillable):
        value = _match_growable(plan, target, stored, path)
        return None if isinstance(target, dict | list) and _are_alike(target, stored) else value
    if has_state_dict(target):
        plan.problem(path, f"a {type(target).__name__} has no load_state_dict method")
    value = plan.load(stored)
    # The caller may hold the same list or dict under another name.
    if type(target) is type(stored) and isinstance(target, dict | list | set):
        plan.actions.append(lambda: _refill(target, value()))
        return None
    return value


def _are_alike(container: Any, stored: Any) -> bool:
    """Whether both are mappings, or both sequences."""
    return children(stored) is not None and (
        isinstance(container, dict) == isinstance(unwrapped(stored), dict)
    )


def _can_refill(target: Any, stored: Any) -> bool:
    """Whether the target is an object that takes the stored value, and is not replaced by it."""
    if frameworks.is_generator(target):
        return True
    if (own := _parts(target)) is None:
        return False
    if objects.registration_of(type(target)) is not None:
        return children(own) is None or _are_alike(own.parts, stored)
    return _are_alike(own.parts, stored) and (
        type(stored) is Object or _holds(target, _is_fillable)
    )


def _refill(container: Any, value: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(value)


def _match_live(plan: RestorePlan, target: Any, stored: Any, path: KeyPath) -> Later | None:
    if (own := _parts(target)) is not None or frameworks.is_generator(target):
        return _match_parts(plan, target, own, stored, path, _match)
    if _is_live(target):
        try:
            _match_object(plan, target, stored, path)
        except UnsupportedValue as error:
            plan.problem(path, str(error))
        return None
    return _match_items(plan, target, stored, path)


def _match_items(plan: RestorePlan, target: Any, stored: Any, path: KeyPath) -> Later | None:
    """Plan for a dict, a list or a tuple, whose keys must be those of the stored one."""
    if not _are_alike(target, stored):
        plan.mismatch(path, stored, f"a {type(target).__name__}")
        return None
    keys = list(target) if isinstance(target, dict) else list(range(len(target)))
    items = plan.renamed(path, as_stored := _items(plan, stored))
    pairs, missing, unexpected = plan.pair(path, keys, items)
    plan.unmatched(path, missing, unexpected)
    if (missing or unexpected) and plan.adaptation.advises and isinstance(target, dict):
        plan.advise(target, as_stored)
    match_if_alike = _tensor_matcher() if "torch" in sys.modules else None
    replaced, loaded = {}, list[Any]()
    for key, stored_key in pairs.items():
        live, found, where = target[key], items[stored_key], (*path, key)
        if match_if_alike is None or not match_if_alike(plan, live, found, where):
            plan.note_loaded(path, loaded)  # The report keeps the target's order.
            loaded, before = [], plan.reported
            if (value := _match(plan, live, plan.cast(found, live, where), where)) is not None:
                replaced[key] = value
            if plan.reported > before:  # It has reported its own entries.
                continue
        loaded.append(key)
    plan.note_loaded(path, loaded)
    if isinstance(target, tuple) and replaced:
        return lambda: tuple(replaced[n]() if n in replaced else v for n, v in enumerate(target))
    plan.actions.append(lambda: [target.__setitem__(key, new()) for key, new in replaced.items()])
    return None


def _items(plan: RestorePlan, stored: Any) -> dict[Any, Any]:
    """A stored container's items, under keys such as a live one has."""
    pairs = children(stored) or ()
    return {plan.load(key)() if type(key) in (Object, tuple) else key: v for key, v in pairs}


def _match_parts(
    plan: RestorePlan, target: Any, own: Object | None, stored: Any, path: KeyPath, match: Matcher
) -> Later | None:
    """Fill the parts that `own` has of an object, and then put them back into it."""
    if own is None or frameworks.is_generator(target):
        _match_generator(plan, target, stored, path)
        return None
    if objects.has_fixed_fields(target):
        if type(stored) is Object and stored.details not in (None, own.details):
            plan.problem(path, f"the checkpoint has the fields {stored.details}, not {own.details}")
        match = match if match is _match_growable else _match_live
    elif type(target) is deque or objects.registration_of(type(target)):
        match = _match_growable
    new = match(plan, own.parts, stored.parts if type(stored) is Object else stored, path)
    details = stored.details if type(stored) is Object and stored.name == own.name else own.details

    def value() -> Any:
        return objects.refill(target, own.parts if new is None else new(), details)

    if objects.is_mutable(target):
        plan.actions.append(value)
        return None
    is_all_live = all(_is_fillable(item) for _, item in children(own) or [(None, None)])
    return None if is_all_live and match is _match_live else value


def _match_generator(plan: RestorePlan, target: Any, stored: Any, path: KeyPath) -> None:
    """The stored value is a generator, or its state as the generator gives it."""
    state, own = unwrapped(stored), frameworks.generator_state(target)
    if _is_array(own):
        plan.fits(state, tuple(own.shape), ScalarType.uint8, path)
    elif not isinstance(state, type(own)) and not (type(own) is dict and type(state) is tuple):
        plan.mismatch(path, stored, f"a {type(target).__name__}")
    elif type(state) is dict and state.get("bit_generator") != own["bit_generator"]:
        plan.problem(path, f"the checkpoint has no state of a {own['bit_generator']}")
    value = plan.load(state)
    plan.actions.append(lambda: frameworks.set_generator_state(target, value()))


def _match_growable(plan: RestorePlan, target: Any, stored: Any, path: KeyPath) -> Later:
    """What is to stand in the target's place: the target itself wherever it can be changed."""
    if children(target) is None and _can_refill(target, stored):
        new = _match_parts(plan, target, _parts(target), stored, path, _match_growable)
        return new or (lambda: target)
    if children(target) is not None and _are_alike(target, stored):
        old = dict(children(target) or ())
        items = {
            key: _match_growable(plan, old.get(key), item, (*path, key))
            for key, item in _items(plan, stored).items()
        }
        if isinstance(target, tuple):
            return lambda: tuple(item() for item in items.values())

        def contents() -> Any:
            found = {key: item() for key, item in items.items()}
            return found if isinstance(target, dict) else list(found.values())

        plan.actions.append(lambda: _refill(target, contents()))
    elif children(target) is not None or (
        _is_array(target) and not _can_take(plan, target, stored)
    ):
        return plan.load(stored)
    elif (replacement := _match(plan, target, stored, path)) is not None:
        return replacement
    return lambda: target


def _can_take(plan: RestorePlan, target: Any, stored: Any) -> bool:
    """Whether a tensor or an array can be filled from the stored value."""
    if type(stored) is Object and stored.is_tensor and hasattr(target, "__tensor_flatten__"):
        from ..frameworks.torch_objects import is_like

        return is_like(stored, target)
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


@cache
def _tensor_matcher() -> Callable[[RestorePlan, Any, Any, KeyPath], bool]:
    from .tensors import match_if_alike

    return match_if_alike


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
    from ..frameworks import numpy, numpy_objects

    if not target.flags.writeable:
        plan.problem(path, "the target's array is read-only")
    elif target.dtype.kind not in "USMmOT":
        live = numpy.as_live(target)
        fits = plan.fits(stored, live.dims, live.data_type, path)
        if fits and plan.claim(numpy.identity(target), stored, path):
            plan.reads.fill(stored, live, None)
    elif type(stored) is Object and numpy_objects.is_like(stored, target):
        value = plan.load(stored)
        plan.tensor_actions.append(lambda: target.__setitem__(..., value()))
    else:
        plan.mismatch(path, stored, f"an array of {target.dtype}{list(target.shape)}")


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
