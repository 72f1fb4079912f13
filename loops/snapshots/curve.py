"""A run's curve by step, which has a bounded size and never waits for the device in a step."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from loops.runtime.device import Number, device_at
from loops.runtime.ranks import RankGroup
from loops.runtime.readback import Request, elements, read
from tensorstore_fmt.internal import is_dtensor

WINDOWS = 512
"""Once the steps would need more, each two neighbours are merged."""
_STACKED = 256
"""So many numbers of one name become one tensor, since each tensor takes a block of the device."""
_EMPTY = np.array([0.0, 0.0, -np.inf])[:, None]
"""A window's sum and count of finite values, and its highest value."""

_Noted = tuple[Any, Any]
"""Steps, and a value for each."""


class StepCurve:
    """Named values by step, as the mean and the highest of each window of steps.

    A host only calls `add`. The values are read when a snapshot is taken, and are summed in the
    order of their steps, so the result does not depend on where the snapshots fall.
    """

    _step: int
    """The last that is in the windows."""
    _width: int
    _windows: dict[str, Any]
    _loose: defaultdict[tuple[str, Any], list[_Noted]]
    """Single values, by their name and device."""
    _noted: defaultdict[str, list[_Noted]]

    def __init__(self) -> None:
        self.load_state_dict(None)

    def add(self, step: int, values: Mapping[str, Number | None]) -> None:
        """Note numbers, or tensors of one element, of a step that is counted from 1.

        Several values of one name and step, as of micro-batches or of ranks, count as their mean.
        """
        for name, value in values.items() if step > self._step else ():
            if type(value) is not float and isinstance(value, torch.Tensor):
                whole = value.full_tensor() if is_dtensor(value) else value  # type: ignore[attr-defined]
                value = device_at(whole.device).keep(whole.detach())
            if value is not None:
                loose = self._loose[key := (name, getattr(value, "device", None))]
                loose.append((step, value))
                if len(loose) == _STACKED:
                    self._stack(key)

    def _stack(self, key: tuple[str, Any]) -> None:
        steps, values = zip(*self._loose.pop(key), strict=True)
        stacked = torch.stack(values) if torch.is_tensor(values[0]) else np.array(values, float)
        self._noted[key[0]].append((np.array(steps), stacked))

    def request(self) -> Request:
        """What `state_at` reads from devices."""
        for key in list(self._loose):
            self._stack(key)
        stacked = (one for parts in self._noted.values() for _, one in parts)
        return elements, list(filter(torch.is_tensor, stacked))

    def _take(self) -> dict[str, list[_Noted]]:
        """All that was noted, on the host."""
        found = map(np.frombuffer, read(*self.request()))
        noted, self._noted = self._noted, defaultdict(list)
        return {
            name: [(at, next(found) if torch.is_tensor(one) else one) for at, one in parts]
            for name, parts in noted.items()
        }

    def state_at(self, step: int, ranks: RankGroup) -> dict[str, Any]:
        """What a snapshot of this step holds. All ranks must call this together."""
        shares, means, begun = ranks.gather(self._take()), {}, {}
        for name in sorted({name for share in shares for name in share}):
            parts = [part for share in shares for part in share.get(name, ())]
            steps, values = map(np.concatenate, zip(*parts, strict=True))
            if (is_later := steps > step).any():
                begun[name] = steps[is_later].tolist(), values[is_later].tolist()
            steps, index, counts = np.unique(steps[~is_later], False, True, True)
            means[name] = steps, np.bincount(index, values[~is_later]) / counts
        with np.errstate(all="ignore"):
            self._enter(means, step)
        self._go_on_with(begun, ranks.rank)
        names, count = sorted(self._windows), -(-self._step // self._width)
        values = np.array([self._windows[name][:, :count] for name in names])
        losses = self._windows.get("loss", _padded(_EMPTY))
        total, steps = losses[:2, count * 31 // 32 : count].sum(1).tolist()
        return {
            "step": self._step,
            "width": self._width,
            "names": names,
            "values": values.reshape(len(names), 3, count),
            "last_loss": total / steps if steps else None,
            "begun": begun,
        }

    def _enter(self, means: Mapping[str, _Noted], last: int) -> None:
        while self._step < last:
            if self._step == self._width * WINDOWS:
                self._width *= 2
                self._windows = {name: _merged(one) for name, one in self._windows.items()}
            first, self._step = self._step, min(last, self._width * WINDOWS)
            for name, (steps, values) in means.items():
                if not (is_due := (first < steps) & (steps <= self._step)).any():
                    continue
                index, due = (steps[is_due] - 1) // self._width, values[is_due]
                total, count, highest = self._windows.setdefault(name, _padded(_EMPTY))
                np.add.at(total, index, np.where(np.isfinite(due), due, 0))
                np.add.at(count, index, np.isfinite(due))
                np.maximum.at(highest, index, due)

    def _go_on_with(self, begun: Mapping[str, _Noted], rank: int) -> None:
        """A snapshot may fall between a step's micro-batches. One rank keeps those of all."""
        for name, (steps, values) in () if rank else begun.items():
            self._noted[name].append((np.array(steps), np.array(values)))

    def load_state_dict(self, state: Mapping[str, Any] | None, rank: int = 0) -> None:
        """Without a state, as in a snapshot of an earlier release, it is empty."""
        state = state or {"step": 0, "width": 1, "names": (), "values": (), "begun": {}}
        self._step, self._width = state["step"], state["width"]
        self._windows = dict(zip(state["names"], map(_padded, state["values"]), strict=True))
        self._loose, self._noted = defaultdict(list), defaultdict(list)
        self._go_on_with(state["begun"], rank)


def _padded(windows: Any) -> Any:
    return np.concatenate([windows, _EMPTY.repeat(WINDOWS - windows.shape[1], 1)], 1)


def _merged(windows: Any) -> Any:
    left, right = windows[:, ::2], windows[:, 1::2]
    return _padded(np.vstack([left[:2] + right[:2], np.maximum(left[2], right[2])]))
