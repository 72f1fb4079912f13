"""Delivering a run's events to its listeners."""

from collections.abc import Mapping, Sequence
from typing import Any

from loops.engine.extras import has_state
from loops.events import Event, Listener
from loops.listeners import Scalars
from loops.runtime.rng import ScopedRng
from loops.state.parts import by_class


def _is_ours(listener: Listener) -> bool:
    """`Scalars` runs the user's code."""
    is_built_in = type(listener).__module__.startswith("loops.listeners.")
    return is_built_in and not isinstance(listener, Scalars)


class Listeners:
    """Delivers events to the listeners, and keeps the state of those that have any."""

    def __init__(self, listeners: Sequence[Listener], seed: int, rank: int) -> None:
        self._listeners = [
            (listener, observes)
            for listener in listeners
            for observes in [bool(getattr(listener, "observer", False))]
            if rank == 0 or not observes
        ]
        self._seed, self._rng = seed, ScopedRng()
        # The library's own observers draw nothing, which spares them the cost of their own seeds.
        self._may_draw = {id(one) for one in listeners if not _is_ours(one)}
        self.run_users_code = bool(self._may_draw)
        self.only_observe = all(observes for _, observes in self._listeners)

    def emit(self, event: Event) -> None:
        for listener, observes in self._listeners:
            if observes and id(listener) in self._may_draw:
                key = (self._seed, "observer", type(event).__name__, event.step)
                self._rng.call(key, listener, event)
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
