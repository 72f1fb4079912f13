"""The state that the user brings to a run besides the model."""

from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import nn

import tensorstore_fmt as tsf
from loops.errors import notify
from loops.runtime.digests import WHOLE, digests
from loops.runtime.ranks import RankGroup, is_parallel
from loops.runtime.reachable import children
from loops.snapshots.descriptions import describe
from loops.state.objects import has_state
from loops.state.parts import Stored
from tensorstore_fmt.internal import (
    Growable,
    check_nesting,
    generator_state,
    is_dtensor,
    is_generator,
)

_HOLDS_MODULES = (nn.Module, dict, list, tuple)


def _state(value: Any) -> Any:
    if is_generator(value):
        return generator_state(value)
    if type(value) is dict:
        return {key: _state(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_state, value))
    return value.state_dict() if has_state(value) else value


def _is_replicated(value: object) -> bool:
    kinds = nn.Module | nn.Parameter | tsf.ByteSegmentEncoding
    return isinstance(value, kinds) or is_dtensor(value)


class Extras:
    """The values and objects in `extras=`, which are saved and restored with the run."""

    def __init__(self, given: Mapping[str, Any] | None) -> None:
        self.values = given if isinstance(given, MutableMapping) else dict(given or {})
        """The user's own dict, so that a number which the script replaces there is saved."""
        if strange := [name for name in self.values if not isinstance(name, str)]:
            raise TypeError(f"The names in extras= must be strings, and {strange[0]!r} is not.")
        check_nesting({"extras": dict(self.values)})
        self._given = {
            k: v for k, v in self.values.items() if isinstance(v, int | float | str | bytes)
        }
        self._reported: set[str] = set()
        self.first_given = {name: describe(value) for name, value in self._given.items()}
        """The plain values as the run's first start gave them."""

    def modules(self) -> list[nn.Module]:
        return [value for value in self.values.values() if isinstance(value, nn.Module)]

    def nested_modules(self) -> dict[str, nn.Module]:
        """The modules by their paths, also those inside dicts and lists."""
        found, left = {}, [(f"extras[{name!r}]", value) for name, value in self.values.items()]
        for path, value in left:
            if isinstance(value, nn.Module):
                found[path] = value
            elif type(value) in (dict, list, tuple):
                items = children(value, None)
                left += [(f"{path}[{k!r}]", v) for k, v in items if isinstance(v, _HOLDS_MODULES)]
        return found

    def parameters(self) -> dict[str, torch.Tensor]:
        found: dict[str, torch.Tensor] = {}
        for name, value in self.values.items():
            if isinstance(value, nn.Module):
                found.update(value.named_parameters(prefix=f"extras.{name}"))
            elif isinstance(value, torch.Tensor):
                found[f"extras.{name}"] = value
        return found

    def unshared_ids(self) -> set[int]:
        """The parameters whose gradients neither DDP nor FSDP2 exchanges."""
        shared = {id(p) for m in self.modules() if is_parallel(m) for p in m.parameters()}
        return set(map(id, self.parameters().values())) - shared

    def vocabularies(self) -> dict[str, tsf.ByteSegmentEncoding]:
        return {k: v for k, v in self.values.items() if isinstance(v, tsf.ByteSegmentEncoding)}

    def state_dict(self, *, replicated: bool) -> dict[str, Any]:
        """Those that are the same on all ranks, or those that each rank may have its own of."""
        return {
            # A module goes in whole, so that the format sees through its wrappers.
            name: value if isinstance(value, nn.Module) else _state(value)
            for name, value in self.values.items()
            if _is_replicated(value) == replicated
        }

    def report_differences(self, states: Mapping[str, Any], ranks: RankGroup) -> None:
        """For ranks that should all have the same `states`. They must call this together."""
        own = dict(zip(states, digests(states.values(), WHOLE), strict=True))
        first, *others = ranks.gather(own)
        for name in first.keys() - self._reported:
            if any(other.get(name) != first[name] for other in others):
                self._reported.add(name)
                notify(
                    f"extras[{name!r}] differs between the ranks, so the result may depend on "
                    "their number, and snapshots hold only rank 0's. With global_accumulate, "
                    "change extras in a listener, and not in the loss, which sees some batches."
                )

    def load_state_dict(self, stored: Stored, skip: Collection[str] = ()) -> None:
        """Restore the extras, in the user's own object wherever that can be changed in place."""
        given = {name: self.values.get(name) for name in stored.names() if name not in skip}
        # Only what lies inside a container may have grown. A tensor on its own must fit.
        targets = {
            name: value if isinstance(value, torch.Tensor | np.ndarray) else Growable(value)
            for name, value in given.items()
            if not isinstance(value, tsf.ByteSegmentEncoding)
        }
        for name, target in targets.items():
            (stored / name).load_into(target)
            now = target.value if isinstance(target, Growable) else target
            if name not in self.values or now is not given[name]:
                self.values[name] = now

    def compare_given(self, first_given: Mapping[str, str]) -> None:
        """After a restore: a value that the script now starts with has no effect, so say that."""
        for name, value in self._given.items():
            now = self.values.get(name)
            if describe(value) not in (describe(now), first_given.get(name)):
                notify(
                    f"extras[{name!r}] is given as {value!r}, and the run keeps the snapshot's "
                    f"{now!r}. Settings belong in config=."
                )
        self.first_given |= first_given
