"""Telling the gradients that an update has used up from those of an open accumulation."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer


class Updates:
    """Follows an optimizer's steps by one small parameter, since a look at all would be slow."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.rate: Any = None
        """The learning rate of the latest update, until the host takes it."""
        self._parameter: torch.Tensor | None = None
        self._gradient: torch.Tensor | None = None
        self._version, self._is_cleared, self._is_kept = 0, False, False
        # A wrapper that never ran Optimizer.__init__ takes no hooks.
        has_hooks = hasattr(optimizer, "_optimizer_step_post_hooks")
        self._hook = optimizer.register_step_post_hook(self._note) if has_hooks else None

    def parameters(self) -> Iterable[torch.Tensor]:
        return (one for group in self.optimizer.param_groups for one in group["params"])

    def _note(self, optimizer: Optimizer, *_: object) -> None:
        self.rate = optimizer.param_groups[0].get("lr")
        if (parameter := self._parameter) is None or parameter.grad is None:
            used = (one for one in self.parameters() if one.grad is not None)
            parameter = self._parameter = min(used, key=torch.Tensor.numel, default=None)
        if parameter is not None and (gradient := parameter.grad) is not None:
            self._is_kept |= gradient is self._gradient
            self._is_cleared = self._gradient is not None
            self._gradient, self._version = gradient, gradient._version

    @property
    def has_used_up(self) -> bool:
        """Whether the gradients are the last update's, and the script drops those each time."""
        if self._parameter is None or self._is_kept or not self._is_cleared:
            return False
        gradient = self._parameter.grad
        is_same = gradient is not None and gradient is self._gradient
        return is_same and gradient is not None and gradient._version == self._version

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()
