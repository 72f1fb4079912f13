"""Delivering a run's events to its listeners."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from loops.events import Event, Listener
from loops.listeners import Scalars
from loops.runtime.modes import set_modes
from loops.runtime.ordered_sum import Flat
from loops.runtime.rng import ScopedRng, Seed
from loops.runtime.wrappers import saved_buffers
from loops.state.objects import has_state
from loops.state.parts import by_class

_MODE, _FLAG = attrgetter("training"), attrgetter("requires_grad")
_LARGEST_BUFFER = 1 << 16
"""A larger one would take too long to copy at each event. Running statistics are far smaller."""


def is_built_in(listener: Listener) -> bool:
    return type(listener).__module__.startswith("loops.listeners.")


class _Guard:
    """Calls an observer, and puts back what a look at the model may have changed in it."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._roots = list(modules)
        self._layers = [layer for root in self._roots for layer in root.modules()]
        self._with_buffers = [layer for layer in self._layers if layer._buffers]
        self._parameters = [one for root in self._roots for one in root.parameters()]
        self._copies = Flat()

    def __call__(self, observer: Listener, event: Event) -> None:
        modes, flags = list(map(_MODE, self._layers)), list(map(_FLAG, self._parameters))
        self._copies.copy(self._buffers())
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            observer(event)
        if self._copies.fits(buffers := self._buffers()):
            self._copies.copy_to([one.data for one in buffers])  # It counts as no change.
        if modes != list(map(_MODE, self._layers)):
            set_modes(self._roots, dict(zip(self._layers, modes, strict=True)))
        if flags != list(map(_FLAG, self._parameters)):
            for parameter, flag in zip(self._parameters, flags, strict=True):
                parameter.requires_grad = flag

    def _buffers(self) -> list[torch.Tensor]:
        return [one for one in saved_buffers(self._with_buffers) if _can_be_put_back(one)]


def _can_be_put_back(buffer: torch.Tensor) -> bool:
    if type(buffer) is not torch.Tensor or buffer.layout is not torch.strided:
        return False
    is_writable = buffer.is_contiguous() and not (buffer.is_inference() or buffer.is_quantized)
    return is_writable and buffer.numel() <= _LARGEST_BUFFER


class Listeners:
    """Delivers events to the listeners, and keeps the state of those that have any."""

    def __init__(
        self, listeners: Sequence[Listener], seed: Seed, rank: int, modules: Iterable[nn.Module]
    ) -> None:
        self._listeners = [
            (listener, observes)
            for listener in listeners
            for observes in [bool(getattr(listener, "observer", False))]
            if rank == 0 or not observes
        ]
        self._seed, self._rng, self._guard = seed, ScopedRng(), _Guard(modules)
        # The library's own observers draw nothing, which spares them the cost of their own seeds.
        # `Scalars` runs the user's code, which gets only numbers.
        self._users = {id(one) for one in listeners if not is_built_in(one)}
        self._may_draw = self._users | {id(one) for one in listeners if isinstance(one, Scalars)}
        self.run_users_code = bool(self._may_draw)
        self.only_observe = all(observes for _, observes in self._listeners)

    def emit(self, event: Event) -> None:
        for listener, observes in self._listeners:
            if observes and id(listener) in self._may_draw:
                key = (self._seed.value, "observer", type(event).__name__, event.step)
                call = partial(self._guard, listener) if id(listener) in self._users else listener
                self._rng.call(key, call, event)
            else:
                listener(event)

    def _stateful(self) -> dict[str, Any]:
        return by_class(listener for listener, _ in self._listeners if has_state(listener))

    def state_dict(self) -> dict[str, Any]:
        return {key: listener.state_dict() for key, listener in self._stateful().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for key, listener in self._stateful().items():
            if key in state:
                listener.load_state_dict(state[key])
