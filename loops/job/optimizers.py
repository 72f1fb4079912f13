"""A job's optimizers: their updates, their parameter groups and the gradients that they await."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from loops.state.parts import Stored
from loops.state.replicas import pending_gradients


class Updates:
    """Follows an optimizer's steps by one small parameter, since a look at all would be slow."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.rate: Any = None
        """The learning rate of the latest update, until the step ends."""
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


class Optimizers:
    """Follows the optimizers that the job has now, by their names."""

    def __init__(self) -> None:
        self.by_name: dict[str, Optimizer] = {}
        self._updates: dict[str, Updates] = {}

    def follow(self, optimizers: Mapping[str, Optimizer]) -> None:
        """The script may have made one anew."""
        for name, optimizer in optimizers.items():
            if self.by_name.get(name) is not optimizer:
                if name in self._updates:
                    self._updates[name].close()
                self.by_name[name], self._updates[name] = optimizer, Updates(optimizer)

    def parameters(self) -> Iterator[torch.Tensor]:
        return (one for updates in self._updates.values() for one in updates.parameters())

    def versions(self) -> list[int]:
        """What changes when a trained parameter is written to."""
        return [one._version for one in self.parameters() if not one.is_inference()]

    @property
    def await_an_update(self) -> bool:
        """There are some, and none has stepped since `end_step`."""
        return bool(self._updates) and all(one.rate is None for one in self._updates.values())

    def end_step(self) -> Any:
        """Gives the first optimizer's learning rate, if that has stepped since the last call."""
        rates = []
        for updates in self._updates.values():
            rates.append(updates.rate)
            updates.rate = None
        return rates[0] if rates else None

    @property
    def are_accumulating(self) -> bool:
        return not all(one.has_used_up for one in self._updates.values())

    def open_gradients(self, parameters: list[torch.Tensor]) -> dict[int, torch.Tensor]:
        """Those that the next update may use, as in an accumulation, by their number."""
        done = (one for one in self._updates.values() if one.has_used_up)
        used_up = {id(parameter) for one in done for parameter in one.parameters()}
        pending = pending_gradients(parameters).items()
        return {number: one for number, one in pending if id(parameters[number]) not in used_up}

    def groups(self, name: str, known: Mapping[str, torch.Tensor]) -> list[list[str]]:
        """The names in each of an optimizer's parameter groups."""
        names = {id(one): key for key, one in known.items()}
        groups = self.by_name[name].param_groups
        return [[names.get(id(one), "") for one in group["params"]] for group in groups]

    def load(self, name: str, stored: Stored, known: Mapping[str, torch.Tensor]) -> None:
        """The script may have added groups since its start, as when it unfreezes layers."""
        optimizer, groups = self.by_name[name], stored.file.load("trainer", "groups").get(name, ())
        are_known = all(one in known for own in groups for one in own)
        if are_known and groups != self.groups(name, known):
            optimizer.state.clear()
            optimizer.param_groups[:] = [
                {**optimizer.defaults, "params": [known[one] for one in own]} for own in groups
            ]
        stored.load_into(optimizer)

    def close(self) -> None:
        for updates in self._updates.values():
            updates.close()
