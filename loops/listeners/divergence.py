"""Stopping a run whose loss has blown up."""

import math
from collections.abc import Mapping
from typing import Any

from loops import events
from loops.errors import Diverged, diverged


class DivergenceCheck:
    """Raises `Diverged` when the loss is not finite, or has spiked.

    A run refuses to save a non-finite loss even without it. This ends the run sooner, and on a
    finite blow-up too. It runs on every rank, so that all stop together.

    Args:
        factor: A loss of so many times the first one that it saw counts as a spike.
        every_steps: The steps between checks. On a GPU, each check waits for the device.
    """

    def __init__(self, factor: float | None = None, every_steps: int = 10) -> None:
        if every_steps < 1 or (factor is not None and not factor > 1):
            raise ValueError(
                "DivergenceCheck needs a factor above 1 and every_steps of at least 1, and got "
                f"{factor} and {every_steps}."
            )
        self._factor = factor
        self._every_steps = every_steps
        self._first: float | None = None

    def __call__(self, event: events.Event) -> None:
        if not isinstance(event, events.StepEnded) or event.skipped or not event._has_loss:
            return
        if self._first is not None and event.step % self._every_steps:
            return
        loss = event.loss
        if not math.isfinite(loss):
            raise diverged(f"The loss is {loss} at step {event.step}.", event.step)
        if self._first is None:
            self._first = loss
        elif self._factor and self._first and loss > self._factor * abs(self._first):
            error = Diverged(
                f"The loss is {loss:.4g} at step {event.step}, more than {self._factor:g} times "
                f"its first value of {self._first:.4g}. Try a lower learning rate, or clipping."
            )
            error.step = event.step
            raise error

    def state_dict(self) -> dict[str, Any]:
        return {"first": self._first}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._first = state["first"]
