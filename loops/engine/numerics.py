"""Numbers out of range in a step: the check for NaN, and float16's loss scaler."""

from __future__ import annotations

import math
from typing import Any

import torch

from loops.errors import diverged
from loops.runtime.device import Number
from loops.runtime.readback import Request, numbers, request_for_numbers


class NonFiniteCheck:
    """Notices a loss that is NaN or infinite. On a GPU it keeps a flag there, to be read later."""

    def __init__(self, *, skips: bool) -> None:
        self.skips = skips
        self._first_bad: torch.Tensor | None = None

    def passes(self, loss: Number, step: int) -> bool:
        """Whether to make the update of this step, which is counted from 1."""
        if type(loss) is not float and not self.skips:
            bad = torch.where(loss.isfinite(), 0, step)
            first = self._first_bad
            self._first_bad = bad if first is None else torch.where(first > 0, first, bad)
            return True
        if math.isfinite(loss):
            return True
        if self.skips:
            return False
        raise diverged(f"The loss is {float(loss)} at step {step}.", step)

    def request(self) -> Request:
        """What `read_flag` reads."""
        return request_for_numbers([self._first_bad])

    def read_flag(self) -> None:
        first, self._first_bad = self._first_bad, None
        if first is not None and (step := int(*numbers([first]))):
            raise diverged(f"The loss is not finite at step {step}.", step)

    def forget(self) -> None:
        self._first_bad = None


class LossScaler:
    """Scales the loss for float16, and steps the optimizers whether or not it is enabled."""

    def __init__(self, device: torch.device, *, enabled: bool) -> None:
        self._device, self.enabled = device, enabled
        self.load_state_dict(None)

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        return self._scaler.scale(loss) if self.enabled else loss

    def unscale(self, optimizers: list[torch.optim.Optimizer]) -> None:
        for optimizer in filter(_has_gradients, optimizers):
            self._scaler.unscale_(optimizer)

    def step(self, optimizers: list[torch.optim.Optimizer]) -> bool:
        """False if float16 has had no gradient to step on."""
        for optimizer in optimizers:
            if not self.enabled:
                optimizer.step()
            elif _has_gradients(optimizer):
                self._scaler.step(optimizer)
                self._has_stepped = True
        return self._has_stepped or not self.enabled

    def adjust(self) -> bool:
        """Call once the gradients at hand are used up. False if an update overflowed in float16."""
        if not self._has_stepped:
            return True
        self._has_stepped = False
        scale = self._scaler.get_scale()
        self._scaler.update()
        return bool(self._scaler.get_scale() >= scale)

    def state_dict(self) -> dict[str, Any] | None:
        return dict(self._scaler.state_dict()) if self.enabled else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        # A new one, because after an error the old one may be in the middle of a step.
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=self.enabled)
        self._has_stepped = False
        if state:
            self._scaler.load_state_dict(state)


def _has_gradients(optimizer: torch.optim.Optimizer) -> bool:
    return any(p.grad is not None for group in optimizer.param_groups for p in group["params"])
