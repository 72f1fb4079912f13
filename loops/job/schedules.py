"""A job's schedulers. Their state has their settings in it, so a restore would undo a change."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from loops.engine.optimizers import assign
from loops.engine.rates import in_any_order
from loops.errors import SettingsChanged
from loops.snapshots.descriptions import Settings, describe
from loops.state.objects import has_state

_RUNNING = frozenset({"_last_lr", "_step_count", "_schedulers", "lr_lambdas", "optimizer"})


class Schedule:
    """The schedulers of one optimizer, as the script has made them."""

    def __init__(self, name: str, optimizer: Optimizer, found: list[Any], is_fresh: bool) -> None:
        self._name, self._optimizer = name, optimizer
        inner = {id(one) for scheduler in found for one in _with_inner(scheduler)[1:]}
        self.schedulers = [one for one in found if id(one) not in inner]
        only = self.schedulers[0] if len(self.schedulers) == 1 else None
        is_by_count = isinstance(only, LRScheduler) and not isinstance(only, ReduceLROnPlateau)
        self.can_change = is_fresh and is_by_count and hasattr(only, "last_epoch")
        """Its rates follow from its count of steps, so another can be run up to that count."""
        self._first = copy.deepcopy(only.state_dict()) if only and self.can_change else {}
        self._rates = [copy.deepcopy(group.get("lr")) for group in optimizer.param_groups]
        self.settings = self._described()
        self._is_changed = False

    def _described(self) -> dict[str, str]:
        found: dict[str, str] = {}
        every = [one for scheduler in self.schedulers for one in _with_inner(scheduler)]
        for number, one in enumerate(every):
            own = {k: v for k, v in one.state_dict().items() if k not in _RUNNING}
            own |= {"class": type(one).__name__, "functions": getattr(one, "lr_lambdas", None)}
            name = f"{self._name}'s scheduler" + f" {number + 1}" * bool(number)
            found |= {f"{name}'s {key}": describe(value) for key, value in own.items()}
        return found

    def compare(self, old: Settings) -> None:
        before = old.get("training", {})
        changes = (before.get(name, text) != text for name, text in self.settings.items())
        self._is_changed = self.can_change and any(changes)

    def require_same(self, old: Settings, used: Any, path: str) -> None:
        """A scheduler that is made anew for a used optimizer starts from that one's last rate."""
        before = old.get("training", {}) | old.get("optimizer", {})
        changed = [name for name, text in self.settings.items() if before.get(name, text) != text]
        if changed and not any(one in used for one in self.schedulers):
            raise SettingsChanged(
                f"{path} was made with another value of {changed[0]}, and this optimizer has "
                "trained already. To change the schedule, make the optimizer anew as well."
            )

    def apply(self) -> None:
        """After a restore, a changed schedule is run up to the old one's place, as under `fit`."""
        if not self._is_changed:
            return
        (scheduler,) = self.schedulers
        count = scheduler.last_epoch - self._first["last_epoch"]
        scheduler.load_state_dict(copy.deepcopy(self._first))
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=False):
            assign(group, {"lr": rate})
        with in_any_order():
            for _ in range(count):
                scheduler.step()


def schedules_of(
    optimizers: Mapping[str, Optimizer], objects: Iterable[Any], used: Any
) -> dict[str, Schedule]:
    """By the optimizer's name. `used` has the optimizers that have trained in this process."""
    found = {id(one): one for one in objects if _is_a_scheduler(one)}.values()
    return {
        name: Schedule(name, optimizer, own, optimizer not in used)
        for name, optimizer in optimizers.items()
        if (own := [one for one in found if getattr(one, "optimizer", None) is optimizer])
    }


def _is_a_scheduler(value: object) -> bool:
    """Those of other libraries are known by their names."""
    kind = type(value)
    return issubclass(kind, LRScheduler) or (
        "schedul" in kind.__name__.lower() and has_state(value)
    )


def _with_inner(scheduler: Any) -> list[Any]:
    inner = getattr(scheduler, "_schedulers", ())
    return [scheduler, *(one for part in inner for one in _with_inner(part))]
