"""Named values that a loss or a step reports beside the loss, as means by the loss's weights."""

import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from loops.engine.loss import Sums
from loops.runtime.device import Device, Number, device_at
from loops.runtime.ranks import RankGroup

Plain = dict[str, tuple[float, float]]

# Names that the curve and the listeners' columns have already.
_TAKEN = ("loss", "step", "epoch", "learning_rate")


def logged_number(name: str, value: Any, device: Device | None = None) -> Number:
    """A value as a number for sums. Without a device, a tensor stays on its own."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return (device or device_at(value.device)).keep(value.detach())
    if isinstance(value, numbers.Real):
        return float(value)
    found = f"has shape {tuple(value.shape)}" if hasattr(value, "shape") else None
    raise TypeError(
        f"The logged value {name!r} {found or f'is a {type(value).__name__}'}, and must be one "
        "number, such as a mean."
    )


class Logs:
    """This rank's running sums. On a GPU they stay there until they are read."""

    def __init__(self) -> None:
        self._sums: dict[str, Sums] = {}

    def __bool__(self) -> bool:
        return bool(self._sums)

    def log(self, values: Mapping[str, Any] | None, weight: float, device: Device) -> None:
        for name, value in (values or {}).items():
            if not (isinstance(name, str) and name.isprintable() and name) or name in _TAKEN:
                raise ValueError(
                    f"A logged value cannot be called {name!r}. Give one line of text other than "
                    f"{', '.join(_TAKEN)}."
                )
            number = logged_number(name, value, device)
            if weight:
                self._sums.setdefault(name, Sums()).add(number * weight, weight)

    def add(self, other: "Logs") -> None:
        for name, sums in other._sums.items():
            self._sums.setdefault(name, Sums()).add(sums.loss, sums.weight)

    def means(self) -> dict[str, float]:
        return {name: sums.mean() for name, sums in self._sums.items()}

    def unread_means(self) -> dict[str, Number]:
        return {name: sums.unread_mean() for name, sums in self._sums.items()}

    def means_over(self, ranks: RankGroup) -> dict[str, float]:
        """All ranks must call this together. They need not have logged the same names."""
        total = Logs()
        total.load_sum(ranks.gather(self.state_dict()))
        return total.means()

    def require_other_names(self, metrics: Collection[str]) -> None:
        for name in self._sums:
            if name in metrics:
                raise ValueError(
                    f"{name!r} is both a logged value and one of metrics=. Rename one."
                )

    def clear(self) -> None:
        self._sums.clear()

    def state_dict(self) -> Plain:
        return {name: sums.read() for name, sums in self._sums.items()}

    def load_sum(self, shares: Iterable[Plain]) -> None:
        self.clear()
        for share in shares:
            self.add_plain(share)

    def add_plain(self, share: Plain) -> None:
        for name, pair in share.items():
            self._sums.setdefault(name, Sums()).add(*pair)
