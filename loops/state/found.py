"""Found state: what training has changed in the run's objects, though nobody named it."""

import os
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import is_
from typing import Any

import torch
from torch import nn

import tensorstore_fmt as tsf
from loops.runtime.clocks import CLOCKS, clock_of
from loops.runtime.digests import WHOLE, dense_parts, digests, request_for, tensor_digests
from loops.runtime.libraries import is_scripts, methods_of, package_of
from loops.runtime.ranks import RankGroup
from loops.runtime.reachable import children, is_left_out
from loops.runtime.readback import Request, reading_ahead
from loops.runtime.secrets import holds_a_secret
from loops.runtime.watch import (
    ABSENT,
    CONTAINERS,
    SCALARS,
    Contents,
    Packing,
    filled,
    is_unchanged,
    unpacked,
)
from loops.state.objects import UserObjects
from loops.state.parts import Part
from loops.state.search import OF_THE_SCRIPT, Holder, Search, Whole
from tensorstore_fmt.internal import check, is_dtensor

_LEAST_LIMIT_BYTES = 256 << 20
_TIMES_THE_MODEL = 4
"""An attribute may take the larger of these. A float32 average is twice a bfloat16 model."""
_PLAIN = (torch.Tensor, nn.Parameter)
_STOPS = frozenset({"should_training_stop", "should_stop"})


@dataclass(frozen=True)
class LeftBehind:
    """Something that training has changed, and that no snapshot holds."""

    reason: str
    matters: bool
    """It is, or has, a tensor, an array or a generator of the run's. A number may be a counter."""


class FoundState:
    """Watches the run's objects from its start on, and saves what changes in them.

    Without `saves`, whatever changes is only named.
    """

    def __init__(self, *, saves: bool = True) -> None:
        self._search = Search(saves=saves)
        self.leave_out: Collection[str] = ()
        """Patterns for paths that are neither saved nor named."""
        self._saves, self._limit, self._device = saves, _LEAST_LIMIT_BYTES, torch.device("cpu")
        self._changed: dict[str, None] = {}
        self._at_start: dict[str, int] = {}
        """The digest of each place that had arrays."""
        self._hooks, self._of_this_process = 0, set[str]()
        self._iterators: list[str] = []
        self.is_watching = False
        self.saved: list[str] = []
        self.left: dict[str, LeftBehind] = {}
        """Those two are of the latest `records`."""

    def watch(self, objects: UserObjects) -> None:
        """Change counts from now on, for the objects that are not watched yet."""
        search, self.is_watching = self._search, True
        search.add(objects)
        model = list(search.saved.values())
        self._limit = max(self._limit, _TIMES_THE_MODEL * sum(one.nbytes for one in model))
        self._device = next((one.device for one in model if not one.is_cpu), self._device)
        with reading_ahead(self.requests):
            self._note_start()

    def _note_start(self) -> None:
        search = self._search
        for holder in search.holders.values():
            for watch in holder.watches.values():
                watch.note_arrays()
        with_arrays = [
            holder.prefix + name
            for holder in search.holders.values()
            for name, watch in holder.watches.items()
            if watch.contents.arrays
        ]
        for whole in search.wholes.values():
            whole.first = self._signature(whole) if whole.first is None else whole.first
        for path in (*with_arrays, *search.wholes):
            if path not in self._at_start and not self._is_left_out(path):
                self._at_start[path] = self.digest_at(path)
        self._hooks, self._iterators = search.count_hooks(), []
        weights = [one for one in search.saved.values() if one.requires_grad and one.ndim > 1]
        first = set(tensor_digests(weights)) if with_arrays else set()
        for holder in (one for one in search.holders.values() if one.owner is not None):
            for name, watch in holder.watches.items():
                # A start hook would take its copy of the first weights from the resumed ones.
                tensors = [one for one in watch.contents.arrays if torch.is_tensor(one)]
                if first.intersection(tensor_digests(tensors)):
                    self._changed[holder.prefix + name] = None
        for holder in search.holders.values():
            if holder.owner is not None or holder.prefix == OF_THE_SCRIPT:
                names = (name for name, one in holder.first.items() if _is_an_iterator(one))
                self._iterators += (holder.prefix + name for name in names)

    # Looking

    def requests(self) -> Iterator[Request]:
        """What a look at all the objects, and the digests, will read of their tensors."""
        search, same, changed = self._search, Contents(), Contents()
        for holder in search.holders.values():
            yield from (watch.request() for watch in holder.watches.values())
            for name, value in holder.read().items():
                if type(value) not in SCALARS and name not in holder.ignored:
                    is_same = value is holder.first.get(name)
                    is_same &= holder.prefix + name not in self._changed
                    (same if is_same else changed).add(value, "", {})
        for path in (*search.trained, *search.wholes):
            with suppress(Exception):
                same.add(self._value_at(path), "", {})
        yield request_for([*same.arrays, *changed.arrays], whole=False)
        yield request_for(changed.arrays, whole=True)

    def _look(self) -> None:
        changed = self._changed
        for holder in self._search.holders.values():
            now = holder.read()
            if len(now) != len(holder.last) or not all(map(is_, now.values(), holder.last)):
                holder.last = tuple(now.values())
                for name in list(_assigned(holder, now)):
                    if not self._search.follow(holder, name, now.get(name)):
                        changed[holder.prefix + name] = None
            for name, watch in holder.watches.items():
                if watch.has_changed():
                    changed[holder.prefix + name] = None
        for path, whole in self._search.wholes.items():
            if path not in changed and self._signature(whole) != whole.first:
                changed[path] = None

    def _signature(self, whole: Whole) -> object:
        if not whole.layers:
            return self.digest_at(whole.path)
        tensors = list(self._search.tensors_of(whole).values())
        return tensor_digests(tensors), [one._version for one in tensors if not one.is_inference()]

    def digest_at(self, path: str) -> int:
        """A quick one of what is at a path now. 0 stands for nothing."""
        with suppress(Exception):  # The script's own `state_dict` may raise anything.
            value = self._value_at(path)
            mark = ["new state"] if self._search.holds_new_state(value) else []
            if is_scripts(type(value)) and not isinstance(value, (*CONTAINERS, torch.Tensor)):
                value = dict(children(value))
            return 0 if value is ABSENT else Contents().add([value, *mark], "", {}).digest()
        return 0

    def _value_at(self, path: str) -> Any:
        search = self._search
        if path in search.trained:
            return search.trained[path]
        if (whole := search.whole_at(path)) is not None:
            return search.tensors_of(whole) if whole.layers else whole.value.state_dict()
        holder, name = search.attribute_at(path) or (None, "")
        return ABSENT if holder is None else holder.read().get(name, ABSENT)

    def _is_left_out(self, path: str) -> bool:
        return is_left_out(path, self.leave_out)

    # Saving

    def records(self, *, is_pausing: bool = False) -> dict[str, Any]:
        """What to store, by path. It also sets `saved` and `left`.

        If the script `is_pausing` the run, what made it do so would stop the next start too.
        """
        self._look()
        records, self.left = {}, {}
        for path in (*self._search.trained, *self._changed):
            if not (self._is_left_out(path) or (is_pausing and self._may_stop(path))):
                found = self._record(path)
                if isinstance(found, LeftBehind):
                    self.left[path] = found
                elif found is not None:
                    records[path] = found
        for path in self._flags_beside_the_rest(records):
            self.left[path] = LeftBehind("it may stand for something that is not saved", False)
            del records[path]
        for path in (one for one in self._iterators if not self._is_left_out(one)):
            self.left[path] = LeftBehind("an iterator's position cannot be read", False)
        self._of_this_process = {
            path for path, one in records.items() if "clock" in one or "is_path" in one
        }
        self.saved = [path for path, one in records.items() if "clock" not in one]
        return records

    def _may_stop(self, path: str) -> bool:
        """Whether it is a flag, or a callback's number, of an object that can ask for a stop."""
        holder, name = self._search.attribute_at(path) or (None, "")
        if holder is None or holder.owner is None:
            return False
        kinds = (bool,) if isinstance(holder.owner, nn.Module) else (bool, int, float)
        bases = filter(is_scripts, type(holder.owner).__mro__)
        names = (one.__code__.co_names for base in bases for _, one in methods_of(base))
        return type(holder.read().get(name)) in kinds and any(map(_STOPS.intersection, names))

    def _record(self, path: str) -> dict[str, Any] | LeftBehind | None:
        search, whole = self._search, self._search.whole_at(path)
        why = "it is behind a closure or a global" if self._saves else "it is not in the checkpoint"
        if path in search.trained:
            if not self._saves:
                return LeftBehind(why, True)
            # A trainer clears only its model's gradients, so these may go on adding up.
            gradient = search.trained[path].grad
            own = gradient.to_local() if is_dtensor(gradient) else gradient  # type: ignore[union-attr]
            return _of_tensors({"": search.trained[path]}) | {"gradient": own}
        if whole is not None:
            if not whole.can_be_saved:
                return LeftBehind(why, True)
            if whole.layers:
                return _of_tensors(search.tensors_of(whole))
            return self._packed(lambda: Packing(whole.value.state_dict(), None, None, (), 1 << 62))
        if (place := search.attribute_at(path)) is None:
            return None
        holder, name = place
        value, first = holder.read().get(name, ABSENT), holder.first.get(name, ABSENT)
        watch = holder.watches.get(name)
        has_new_state = search.holds_new_state(value)
        is_log = value is first and (watch is None or watch.has_only_grown()) and not has_new_state
        had_arrays = watch is not None and bool(watch.contents.arrays)
        matters = has_new_state or (had_arrays and not is_log)
        if holder.owner is None:
            return None if is_log else LeftBehind(why, matters)
        if value is ABSENT:
            # A module keeps a layer or a parameter elsewhere than the None that stood for it.
            is_moved = isinstance(holder.owner, nn.Module) and _is_registered(holder.owner, name)
            return None if is_moved else {}
        if holds_a_secret(value, name):
            return None
        if clock := clock_of(name, value):
            return {"clock": clock} if value <= time.time() else None
        if value is not first and (number := self._alias_of(value)) is not None:
            return {"alias": number, "is_itself": id(value) in search.saved}
        found = self._packed(lambda: Packing(value, watch, first, search.seen, self._limit))
        if isinstance(found, LeftBehind):
            return None if is_log and isinstance(value, list) else LeftBehind(found.reason, matters)
        if isinstance(value, str | os.PathLike) and os.path.isabs(value) and os.path.exists(value):
            return found | {"is_path": True}
        is_buffer = isinstance(holder.owner, nn.Module) and name in holder.owner._buffers
        return found | {"is_buffer": True} if is_buffer else found

    def _alias_of(self, value: object) -> int | None:
        """The number of the saved tensor that a value is another name for."""
        if type(value) not in _PLAIN or not (isinstance(value, torch.Tensor) and value.numel()):
            return None
        with suppress(RuntimeError):  # A sparse tensor has no address.
            own = value.data_ptr(), value.shape, value.stride(), value.dtype
            for number, one in enumerate(self._search.saved.values()):
                if type(one) in _PLAIN and one.data_ptr() == own[0]:
                    return number if (one.shape, one.stride(), one.dtype) == own[1:] else None
        return None

    def _packed(self, pack: Any) -> dict[str, Any] | LeftBehind:
        try:
            record: dict[str, Any] = pack().record
            if record["marks"] or type(record["value"]) is int:
                check(Part(lambda: record))
        except tsf.LimitExceeded:
            return LeftBehind(f"it has over {self._limit >> 20} MiB or too many items", True)
        except Exception as error:  # The script's own `state_dict` may raise anything.
            cause = str(error).partition(": ")[2] or str(error)
            return LeftBehind(f"it cannot be stored: {cause.partition('. ')[0].rstrip('.')}", True)
        return record

    def _flags_beside_the_rest(self, records: Mapping[str, Any]) -> list[str]:
        """A flag that came with a file handle, or a cache's length, would be untrue without it."""
        found = [path for path, one in records.items() if one.get("value") is True]
        found *= bool(found) and self._search.count_hooks() != self._hooks  # Or with a hook.
        for path, left in self.left.items():
            holder, _ = self._search.attribute_at(path) or (None, "")
            kinds = (bool, int) if "MiB" in left.reason else (bool,)
            for name, value in holder.read().items() if holder and holder.owner else ():
                if type(value) in kinds and holder and holder.prefix + name in records:
                    found.append(holder.prefix + name)
        return list(dict.fromkeys(found))

    def digests(self) -> Iterator[tuple[tuple[str, str], int]]:
        """Of the latest `records`. An `attribute` must come back, and a `value` may be no state.

        A `constant` may be none either, but no repeated step proves that it does not matter.
        """
        for path, first in self._at_start.items():
            if path not in self._changed:
                whole = self._search.wholes.get(path)
                is_copy = whole is not None and whole.can_be_saved and bool(whole.layers)
                yield ("attribute" if is_copy else "constant", path), first
        for path in (*self.saved, *self.left):
            matters = path not in self.left or self.left[path].matters
            if path in self._iterators:
                yield ("constant", path), 1
            elif path not in self._of_this_process:
                yield ("attribute" if matters else "value", path), self.digest_at(path)

    # Restoring

    def restore(self, records: Mapping[str, Any]) -> None:
        """Put a snapshot's records in place. What fails shows in the digests."""
        for path in [path for path in self._changed if path not in records]:
            # The run has gone back, in this process, to before it changed.
            holder, name = self._search.attribute_at(path) or (None, "")
            if holder and holder.owner is not None and not self._search.whole_at(path):
                _assign(holder.owner, name, holder.first.get(name, ABSENT), False)
        for path, record in records.items():
            if not self._is_left_out(path):
                with suppress(Exception):
                    self._put(path, record)
                self._changed |= {} if path in self._search.trained else {path: None}

    def _put(self, path: str, record: dict[str, Any]) -> None:
        search, whole = self._search, self._search.wholes.get(path)
        if "tensors" in record:
            live = search.tensors_of(whole) if whole else {"": search.trained[path]}
            for name, parts in record["tensors"].items():
                is_plain = type(live[name]) in _PLAIN
                own = [live[name]] if is_plain else dense_parts(live[name])
                for part, stored in zip(own, parts, strict=True):
                    if is_plain or part.shape == stored.shape:
                        filled(part, stored)
            if (gradient := record.get("gradient")) is not None and record["is_sharded"]:
                live[""].grad = torch.zeros_like(live[""])
                filled(dense_parts(live[""].grad)[0], gradient)
            elif gradient is not None:
                live[""].grad = gradient.to(live[""].device)
        elif whole is not None and not whole.layers and record.get("value") is not None:
            _load_state(whole.value, unpacked(None, record, self._device))
        elif (place := search.attribute_at(path)) and place[0].owner is not None:
            holder, name = place
            first = holder.first.get(name)
            value: Any = ABSENT
            if "clock" in record:
                value = CLOCKS[record["clock"]]()
            elif "alias" in record:
                tensor = list(search.saved.values())[record["alias"]]
                value = tensor if record["is_itself"] else tensor.detach()
            elif record:
                value = unpacked(first, record, self._device)
            # A time, or a scratch folder that is gone, is better set again by the script.
            is_stale = "clock" in record or ("is_path" in record and not os.path.exists(value))
            if is_stale and hasattr(holder.owner, name):
                return
            _assign(holder.owner, name, value, record.get("is_buffer", False))


def shared_among(ranks: RankGroup, records: Mapping[str, Any]) -> list[str]:
    """The paths of the records that all ranks have alike. They must call this together."""
    if ranks.size == 1:
        return list(records)
    # The format itself stores a whole tensor once if all have the same, and else each rank's.
    alike = {
        path: [*record["tensors"], record.get("gradient") is None]
        if "tensors" in record
        else record
        for path, record in records.items()
        if not record.get("is_sharded")
    }
    own = dict(zip(alike, digests(alike.values(), WHOLE), strict=True))
    first, *others = ranks.gather(own)
    return [path for path in first if all(other.get(path) == first[path] for other in others)]


def _of_tensors(tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    parts = {name: dense_parts(one) for name, one in tensors.items()}
    return {"tensors": parts, "is_sharded": any(map(is_dtensor, tensors.values()))}


def _is_registered(module: nn.Module, name: str) -> bool:
    return name in module._modules or name in module._parameters or name in module._buffers


def _is_an_iterator(value: object) -> bool:
    return package_of(type(value)) in ("itertools", "builtins") and isinstance(value, Iterator)


def _assigned(holder: Holder, now: Mapping[str, Any]) -> Iterator[str]:
    for name in (*now, *(holder.first.keys() - now.keys())):
        one, other = holder.first.get(name, ABSENT), now.get(name, ABSENT)
        if not is_unchanged(one, other) and name not in holder.ignored:
            yield name


def _assign(owner: Any, name: str, value: Any, is_buffer: bool) -> None:
    if isinstance(owner, nn.Module) and (is_buffer or name in owner._buffers):
        owner.register_buffer(name, None if value is ABSENT else value, persistent=False)
    elif value is ABSENT:
        with suppress(AttributeError):
            object.__delattr__(owner, name)
    elif hasattr(owner, "__dict__") and not hasattr(type(owner), "__slots__"):
        vars(owner)[name] = value
    else:
        object.__setattr__(owner, name, value)


def _load_state(target: Any, state: Any) -> None:
    """An optimizer keeps its groups, which a wrapper around it may share."""
    groups = getattr(target, "param_groups", [])
    target.load_state_dict(state)
    if isinstance(target, torch.optim.Optimizer):
        for group, loaded in zip(groups, target.param_groups, strict=True):
            group.update(loaded)
        target.param_groups = groups
