"""The variables around a hand-written loop, in which it may keep state that its job lacks.

A snapshot records a digest of each that the loop changes and reads again in a later step. A resume
that finds another value there is not exact, whatever its first steps give.

It holds the values themselves where setting them again is sure to be right: a pass's running
totals, and the results that only the code after a loop reads, such as the last loss.
"""

import gc
import inspect
import itertools
import types
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
from torch import nn

from loops.data import ResumableLoader
from loops.errors import notify, say
from loops.job.attributes import Attributes
from loops.job.frames import assign_in, is_number, small_copy, values_in
from loops.job.statement import Effects, Statement, effects_of, keeps_a_place, statement_at
from loops.runtime.clocks import clock_of
from loops.runtime.digests import digest, request_for
from loops.runtime.libraries import is_scripts
from loops.runtime.reachable import children
from loops.runtime.readback import Request
from loops.runtime.secrets import masked
from loops.runtime.watch import CONTAINERS, SCALARS, Contents, is_array, is_unchanged
from loops.state.search import OF_THE_SCRIPT
from loops.verdict.restored import ITERATOR_REMEDY, remedy_for
from tensorstore_fmt.internal import some

_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType)
_GROWING = (list, dict, set, deque)
_UNKNOWN = object()
_AN_ITERATOR = 0
"""It stands for the digest of a position, which cannot be read."""


class Variables:
    """Those of the frame that has the job's loop, and of the one that has its latest pass."""

    def __init__(self, frame: types.FrameType, attributes: Attributes) -> None:
        self._frame, self._attributes, now = frame, attributes, values_in(frame)
        self.statement = loop = _statement_in(frame, now)
        named = set(_names_in(frame.f_code))
        own = {k: v for k, v in now.items() if k in named and k.isidentifier() and k[0] != "_"}
        self.objects = {
            name: one
            for name, one in own.items()
            if type(one) not in SCALARS and not issubclass(type(one), _CODE)
            if name in loop.carried or name not in loop.assigned
        }
        """What the frame's code names, but for what an earlier loop has left in temporaries."""
        self.functions = {k: v for k, v in own.items() if k in loop.named and _is_a_function(v)}
        """The script's own, which the loop calls."""
        self._given = {k: v for k, v in attributes.values.items() if own.get(k, self) is v}
        self._passes: dict[tuple[types.CodeType, int], Statement] = {}
        self._pass: tuple[types.FrameType, Statement] | None = None
        self._data: Collection[object] = ()
        self._at_pass: dict[str, object] = {}
        """The outlines at the pass's start."""
        self._first: dict[str, int] | None = None
        """The digests at the loop's start."""
        self._recorded: Mapping[str, int] = {}
        self._results: dict[str, Any] = {}
        """Those of the snapshot, and then those of them that have been set."""
        self._lost: list[str] = []
        self._told: set[str] = set()

    def begin(self) -> None:
        """The script asks for its first step or epoch."""
        self._first = self._digests()

    def begin_pass(self, frame: types.FrameType, data: Collection[object]) -> None:
        """`data` has the objects whose state the pass holds."""
        if (key := (frame.f_code, frame.f_lasti)) not in self._passes:
            self._passes[key] = _statement_in(frame, values_in(frame))
        inner = self._passes[key]
        self._pass, self._data = (frame, inner), data
        own = inner.carried & (inner.assigned | inner.assigned_before)
        now = values_in(frame, inner.assigned) if own else {}
        self._at_pass = {name: _outline_of(now[name]) for name in own & now.keys()}

    def end_epoch(self) -> None:
        self._pass, self._data = None, ()

    # Looking

    @property
    def _innermost(self) -> tuple[types.FrameType, Statement]:
        """The loop over the pass if there is one, and else the job's."""
        return self._pass or (self._frame, self.statement)

    def _watched(self) -> Iterator[tuple[str, Contents | None, bool]]:
        """Each one's name, its contents unless it is an iterator, and whether it is assigned."""
        loop, (frame, inner) = self.statement, self._pass or (self._frame, Statement())
        scopes = [(self._frame, loop.carried | inner.carried, loop.assigned, "")]
        if frame is not self._frame:
            own = inner.carried & (inner.assigned | inner.assigned_before)
            scopes = [
                (self._frame, loop.carried, loop.assigned, ""),
                (frame, own, own, f" in {frame.f_code.co_name}"),
            ]
        # The script's iterators go on from such a loader's position, unless they keep its batches.
        has_place = any(isinstance(v, ResumableLoader) for v in self._attributes.loaded.values())
        for frame, live, assigned, where in scopes:
            now = values_in(frame, assigned) if live else {}
            for name in sorted(live & now.keys()):
                if self._is_no_loss(name, value := now[name]):
                    continue
                if _has_a_position(value):
                    goes_on = has_place and type(value) is not itertools.cycle
                    if not goes_on and (where or name in loop.named):
                        yield name + where, None, True
                elif name in assigned:
                    yield name + where, _contents_of(value), True
                elif issubclass(type(value), _GROWING) and name in loop.named:
                    # Found state watches its arrays, and knows which of them are saved.
                    yield name, Contents(_contents_of(value).containers), False

    def _is_left_out(self, name: str) -> bool:
        return any(map(self._attributes.is_left_out, (name, OF_THE_SCRIPT + name)))

    def _is_no_loss(self, name: str, value: object) -> bool:
        attributes = self._attributes
        if self._is_left_out(name):
            return True
        if type(value) in SCALARS:
            return clock_of(name.rstrip("0123456789"), value) is not None
        saved = (*attributes.values.values(), *attributes.loaded.values(), *self._data)
        return id(value) in attributes.held or any(value is one for one in saved)

    def is_done_with(self, loader: ResumableLoader[Any]) -> bool:
        """Whether a round has ended whose iterator over a loader no later round reads."""
        loop = self.statement
        holders = {
            name
            for name, one in ({} if self._pass else values_in(self._frame, loop.assigned)).items()
            if type(one) is types.GeneratorType and id(loader) in map(id, gc.get_referents(one))
        }
        return bool(holders) and holders <= loop.assigned - loop.carried

    def request(self) -> Request:
        """What `state_dict` reads from devices."""
        arrays = (one for _, held, _ in self._watched() if held for one in held.arrays)
        return request_for(arrays, whole=False)

    def _digests(self) -> dict[str, int]:
        return {name: _digest_of(held) for name, held, _ in self._watched()}

    def state_dict(self) -> dict[str, int]:
        """A container that the loop has not changed may be one start's own, as its options are."""
        if (first := self._first) is None:
            return dict(self._recorded)
        return {
            name: now
            for name, held, is_assigned in self._watched()
            if (now := _digest_of(held)) != first.get(name) or is_assigned or name in self._recorded
        }

    def load_state_dict(self, recorded: Mapping[str, int]) -> None:
        self._recorded = recorded

    def results(self) -> dict[str, Any]:
        """The small values that the innermost loop has assigned, and that are read again."""
        if self._first is None:
            return self._results
        frame, loop = self._innermost
        names = loop.assigned & (loop.read_after | (loop.carried if self._pass else set()))
        now = values_in(frame, loop.assigned) if names else {}
        found = {
            name: small_copy(now[name])
            for name in sorted(names & now.keys())
            if name.isidentifier() and not self._is_left_out(name)
            # Anything larger may have other names, which a copy would not serve.
            if name not in loop.carried or is_number(now[name])
            if type(now[name]) is not str or masked(now[name], name) is now[name]
        }
        return {name: one for name, one in found.items() if one is not NotImplemented}

    def load_results(self, results: dict[str, Any]) -> None:
        self._results = results

    def set_results(self) -> None:
        """The script is at the snapshot's loop again."""
        frame, loop = self._innermost
        now = values_in(frame, loop.assigned)
        self._results = {
            name: value
            for name, value in self._results.items()
            if name in loop.assigned
            if name not in now
            or not (self._outlasts_a_round(name) or self._is_no_loss(name, now[name]))
        }
        assign_in(frame, self._results)

    def _outlasts_a_round(self, name: str) -> bool:
        """An epoch's first lines may have used its first value already, so it is not set."""
        is_of_the_loop = self._pass is None or self._pass[0] is self._frame
        return is_of_the_loop and name in self.statement.carried

    def lost(self, *, is_after_a_pass: bool = False) -> list[tuple[str, str]]:
        """The kinds and names of those that are not as the snapshot recorded them.

        One that has no value is not among them, since reading it would raise.
        """
        now = self._digests()
        if is_after_a_pass and self._pass is not None:
            live = self._pass[1].used_after | self.statement.carried
            now = {name: one for name, one in now.items() if name.partition(" ")[0] in live}
        found = [
            ("iterator" if one == _AN_ITERATOR else "variable", name)
            for name, one in self._recorded.items()
            if name in now and (one == _AN_ITERATOR or one != now[name])
        ]
        self._lost = [name for _, name in found]
        self._told.update(name for kind, name in found if kind == "iterator")
        return found

    # Telling the user

    def report_changes(self) -> None:
        """Name each variable that the loop keeps state in, once, before a resume loses it."""
        self._report_stale_state()
        first, (frame, inner) = self._first or {}, self._pass or (None, Statement())
        now, names = values_in(frame, inner.assigned) if frame and self._at_pass else {}, []
        saved = {name for name in self.results() if not self._outlasts_a_round(name)}
        for name, held, _ in self._watched() if self._first is not None else ():
            bare = name.partition(" ")[0]
            if name in self._told or bare in (*self._attributes.values, *saved):
                continue
            if held is None:
                self._told.add(name)
                notify(f"A resume would begin the iterator {name} again. {ITERATOR_REMEDY}")
            elif name in first and name in self.statement.carried:
                names += [name] * (first[name] != _digest_of(held))
            elif bare in self._at_pass and bare in now:
                outline = _outline_of(now[bare])
                may_change = outline is _UNKNOWN and bare in inner.assigned
                names += [name] * (may_change or not is_unchanged(outline, self._at_pass[bare]))
        if names:
            self._told.update(names)
            notify(
                f"The loop keeps state in plain variables, which no snapshot holds: {some(names)}. "
                f"To resume exactly, {remedy_for(names[0])} If it is no state, name it in "
                "Snapshots(leave_out=[...])."
            )

    def _report_stale_state(self) -> None:
        """Name each variable that was given to the job, and is assigned in the job's stead."""
        now = values_in(self._frame, self.statement.assigned) if self._given else {}
        for name, first in list(self._given.items()):
            own, variable = self._attributes.values.get(name), now.get(name, first)
            if not is_unchanged(own, first):
                del self._given[name]
            elif not is_unchanged(variable, first):
                del self._given[name]
                notify(
                    f"The loop has assigned the variable `{name}`, and snapshots hold job.{name}, "
                    f"which still has its first value. Read and assign job.{name} in the loop."
                )

    def report_no_round(self) -> None:
        """The resume has come to the end of the pass, or else of the loop, without a round."""
        frame, loop = self._innermost
        now = values_in(frame, loop.assigned)
        names = sorted(loop.read_after & {*loop.assigned, *(() if self._pass else self._lost)})
        names = [one for one in names if one not in self._results]
        names = [one for one in names if one not in now or not self._is_no_loss(one, now[one])]
        names = [one for one in names if not _has_a_position(now.get(one))]
        if names:
            tell: Callable[[str], None] = notify if loop.used_after & now.keys() & {*names} else say
            tell(
                f"This start has no step left of the {'pass' if self._pass else 'loop'}, so it has "
                f"not set these variables, which the code after it reads: {some(names)}. To have "
                f"one restored, {remedy_for(names[0])}"
            )


def _names_in(code: types.CodeType) -> tuple[str, ...]:
    return (*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars)


def _statement_in(frame: types.FrameType, values: Mapping[str, Any]) -> Statement:
    code, calls = frame.f_code, dict[str, Effects]()
    for name in _names_in(code):
        _follow(name, frame, values, calls)
    return statement_at(code, frame.f_lasti, calls)


def _follow(
    name: str, frame: types.FrameType, values: Mapping[str, Any], calls: dict[str, Effects]
) -> Effects:
    """Enter what a function does to the frame's variables, also through those that it calls."""
    code, nothing = frame.f_code, frozenset[str]()
    if name not in calls and _is_a_function(values.get(name)):
        calls[name], function = (nothing, nothing), inspect.unwrap(values[name])
        if getattr(function, "__globals__", None) is frame.f_globals:
            cells, free = {*code.co_cellvars, *code.co_freevars}, {*function.__code__.co_freevars}
            namesakes = {*code.co_varnames, *cells, *free} - (free & cells)
            reads, assigns = (one - namesakes for one in effects_of(function.__code__))
            inner = [_follow(one, frame, values, calls) for one in sorted(reads)]
            calls[name] = (
                reads.union(*(one for one, _ in inner)),
                assigns.union(*(one for _, one in inner)),
            )
    return calls.get(name, (nothing, nothing))


def _is_a_function(value: object) -> bool:
    return type(value) is types.FunctionType and is_scripts(value)


def _has_a_position(value: object, *, looks_inside: bool = True) -> bool:
    if looks_inside and type(value) in (list, tuple, dict):
        return any(_has_a_position(one, looks_inside=False) for _, one in children(value, 16))
    if type(value) is types.GeneratorType:
        return keeps_a_place(value.gi_code)
    return issubclass(type(value), Iterator) and not hasattr(value, "write")


def _contents_of(value: Any) -> Contents:
    kind = type(value)
    if issubclass(kind, nn.Module):
        value = [*value.parameters()]
    elif issubclass(kind, np.generic):
        value = value.item()
    elif is_scripts(kind) and not issubclass(kind, CONTAINERS) and not is_array(value):
        value = {name: one for name, one in children(value) if not clock_of(str(name), one)}
    return Contents().add([value], "", {})


def _outline_of(value: Any) -> object:
    """What can be noted of a value in each epoch, without a wait for a device."""
    kind = type(value)
    return value if kind in SCALARS else len(value) if issubclass(kind, _GROWING) else _UNKNOWN


def _digest_of(held: Contents | None) -> int:
    if held is None:
        return _AN_ITERATOR
    return digest([held.digest(), *map(len, held.containers)]) >> 1
