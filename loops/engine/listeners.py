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
from loops.runtime.signals import Interrupted
from loops.runtime.wrappers import saved_buffers
from loops.state.objects import has_state
from loops.state.parts import by_class

_MODE, _FLAG = attrgetter("training"), attrgetter("requires_grad")
_LARGEST_BUFFER = 1 << 16
"""A larger one would take too long to copy at each event. Running statistics are far smaller."""


def is_built_in(listener: Listener) -> bool:
    return type(listener).__module__.startswith("loops.listeners.")


def _is_observer(listener: Listener) -> bool:
    return bool(getattr(listener, "observer", False))


def _runs_users_code(listener: Listener) -> bool:
    """`Scalars` does too, but gives that code only numbers."""
    return not is_built_in(listener) or isinstance(listener, Scalars)


def reason_for_the_end(error: BaseException | None, stop_reason: str | None) -> str:
    """That of `RunEnded`."""
    if error is None:
        return stop_reason or "left"
    return "interrupted" if isinstance(error, Interrupted | KeyboardInterrupt) else "error"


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
        self._listeners = [one for one in listeners if rank == 0 or not _is_observer(one)]
        guard, rng = _Guard(modules), ScopedRng()

        def observe(call: Listener, event: Event) -> None:
            rng.call((seed.value, "observer", type(event).__name__, event.step), call, event)

        def delivery_to(listener: Listener) -> Listener:
            # The library's own observers draw nothing, which spares them the cost of seeding.
            if not (_is_observer(listener) and _runs_users_code(listener)):
                return listener
            return partial(observe, listener if is_built_in(listener) else partial(guard, listener))

        self._deliveries = list(map(delivery_to, self._listeners))
        self.run_users_code = any(map(_runs_users_code, listeners))
        self.only_observe = all(map(_is_observer, self._listeners))

    def emit(self, event: Event) -> None:
        for deliver in self._deliveries:
            deliver(event)

    def _stateful(self) -> dict[str, Any]:
        return by_class(filter(has_state, self._listeners))

    def state_dict(self) -> dict[str, Any]:
        return {key: listener.state_dict() for key, listener in self._stateful().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for key, listener in self._stateful().items():
            if key in state:
                listener.load_state_dict(state[key])
