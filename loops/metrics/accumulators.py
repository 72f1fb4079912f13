"""Running totals of metrics, kept apart by key."""

import copy
import math
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any, Protocol

import torch

from loops.metrics.accuracy import BinaryAccuracy

SumOverRanks = Callable[[list[float]], list[float]]


class Accumulators:
    """Totals of the named metrics under any number of keys, such as "training" and "validation".

    `update` leaves its sums on the device; only `compute` and `state_dict` wait for it.

    Args:
        metrics: Metrics by name, as `fit` takes them.
        device: Where torchmetrics objects keep their state, for the ranks to exchange.
    """

    def __init__(
        self, metrics: Mapping[str, Any], device: torch.device | str | None = None
    ) -> None:
        self._device = device
        self._metrics: dict[str, Any] = {}
        for name, metric in metrics.items():
            if isinstance(metric, torch.nn.ModuleDict):  # A torchmetrics.MetricCollection.
                self._metrics |= {f"{name}/{part}": member for part, member in metric.items()}
            else:
                self._metrics[name] = metric
        for name, metric in self._metrics.items():
            if isinstance(metric, type) or not (hasattr(metric, "counts") or callable(metric)):
                raise TypeError(
                    f"The metric {name!r} is {metric!r}. Expected a value such as "
                    "loops.metrics.Accuracy(), a torchmetrics object, or a function of "
                    "(predictions, targets)."
                )
        self._totals: dict[str, dict[str, _Total]] = {}
        self._twins: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._metrics)

    def update(self, key: str, predictions: Any, targets: Any) -> None:
        """Add one batch.

        Args:
            key: Which totals to add it to.
            predictions, targets: What the metrics take.
        """
        if self._metrics and predictions is None:
            raise ValueError(
                f"The metrics ({', '.join(self._metrics)}) need predictions. Return "
                "loops.Output(loss, predictions=..., targets=...) from the loss function."
            )
        with torch.no_grad():
            twins = self._under(self._twins[key]) if key in self._twins else {}
            for name, total in self._under(key).items():
                counted = total.update(predictions, targets)
                if twin := twins.get(name):
                    twin.add(counted) if counted else twin.update(predictions, targets)

    def compute(self, key: str, sum_over_ranks: SumOverRanks | None = None) -> dict[str, float]:
        """Read the metrics.

        Args:
            key: Which totals to read.
            sum_over_ranks: Adds up a list of numbers over all ranks, which must then all make this
                call. torchmetrics objects gather their own state, over the default process group.

        Returns:
            Each metric's value by name, or NaN where nothing was counted.
        """
        totals = self._under(key)
        own = {name: total.sums() for name, total in totals.items()}
        sums = [number for numbers in own.values() for number in numbers]
        if sum_over_ranks is not None and sums:
            sums = sum_over_ranks(sums)
        values: dict[str, float] = {}
        left = iter(sums)
        for name, total in totals.items():
            amount, count, *more = islice(left, len(own[name]))
            value = (
                total.value(amount, count, more, sum_over_ranks is not None) if count else math.nan
            )
            values |= _flattened(name, value)
        return values

    def reset(self, key: str) -> None:
        """Start again from nothing.

        Args:
            key: Which totals to clear.
        """
        self._totals.pop(key, None)

    def state_dict(self) -> dict[str, Any]:
        """This rank's totals."""
        return {
            key: {name: total.state() for name, total in totals.items()}
            for key, totals in self._totals.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Metrics that the state lacks start from nothing, and those that are gone are dropped."""
        self._load_sum([state])

    def _also_under(self, key: str, twin: str) -> None:
        """Add each batch of one key to another too, mostly without computing it again."""
        self._twins[key] = twin

    def _load_sum(self, states: list[Mapping[str, Any]]) -> None:
        """Take the totals of several ranks together, as when a run resumes on fewer ranks."""
        self._totals.clear()
        for key, saved in (item for state in states for item in state.items()):
            for name, total in self._under(key).items():
                if name in saved and saved[name].keys() <= total.state().keys():
                    total.add(saved[name])

    def _empty(self) -> "Accumulators":
        """The same metrics, with totals of their own."""
        other = copy.copy(self)
        other._totals = {}
        return other

    def _add(self, state: Mapping[str, Any]) -> None:
        """Add the totals that another process has of the same metrics."""
        for key, saved in state.items():
            for name, total in self._under(key).items():
                total.add(saved[name])

    def _unmergeable(self) -> list[str]:
        """The metrics whose totals `_add` cannot add."""
        return [
            name
            for name, metric in self._metrics.items()
            if hasattr(metric, "metric_state")
            and any(
                part.full_state_update is not False or part.dist_sync_on_step
                for part in _metrics_in(metric).values()
            )
        ]

    def _under(self, key: str) -> dict[str, "_Total"]:
        if key not in self._totals:
            self._totals[key] = {name: self._new(metric) for name, metric in self._metrics.items()}
        return self._totals[key]

    def _new(self, metric: Any) -> "_Total":
        if not hasattr(metric, "metric_state"):
            return _Binary(metric) if type(metric) is BinaryAccuracy else _Ratio(metric)
        own = copy.deepcopy(metric)
        return _TorchMetric(own if self._device is None else own.to(self._device))


class RunningStates:
    """The running state of the torchmetrics objects in some modules, which no state dict holds."""

    def __init__(self, modules: Mapping[str, torch.nn.Module]) -> None:
        self._metrics: dict[str, Any] = {}
        for name, module in modules.items():
            self._metrics |= _metrics_in(module, name)

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {"updates": metric._update_count, "state": copy.deepcopy(metric.metric_state)}
            for name, metric in self._metrics.items()
        }

    def load_sum(self, states: list[Mapping[str, Any]]) -> None:
        for name, metric in self._metrics.items():
            shares = [state[name] for state in states if name in state]
            if shares or not states:
                metric.reset()
            for share in (share for share in shares if share["updates"]):
                _add_state(metric, share["state"], metric._update_count, share["updates"])


class _Total(Protocol):
    def update(self, predictions: Any, targets: Any) -> Mapping[str, Any] | None:
        """Gives the batch's own counts for `add`, where it has them."""

    def sums(self) -> tuple[float, ...]:
        """An amount, a count and any more, to be added up over the ranks."""

    def value(self, amount: float, count: float, more: list[float], all_ranks: bool) -> Any: ...

    def state(self) -> dict[str, Any]: ...

    def add(self, state: Mapping[str, Any]) -> None: ...


class _Ratio:
    """A sum and a count, for a metric with `counts` or a function that gives a mean."""

    def __init__(self, metric: Any) -> None:
        self._metric = metric
        self._amount: Any = 0
        self._count: Any = 0

    def update(self, predictions: Any, targets: Any) -> Mapping[str, Any]:
        if hasattr(self._metric, "counts"):
            amount, count = self._metric.counts(predictions, targets)
        else:
            count = len(predictions)
            amount = _widened(self._metric(predictions, targets)) * count
        self.add(counted := {"amount": _widened(amount), "count": _widened(count)})
        return counted

    def sums(self) -> tuple[float, ...]:
        return float(self._amount), float(self._count)

    def value(self, amount: float, count: float, more: list[float], all_ranks: bool) -> float:
        of_mean: Callable[[float], float] = getattr(self._metric, "_of_mean", float)
        return of_mean(amount / count)

    def state(self) -> dict[str, Any]:
        return {"amount": _number(self._amount), "count": _number(self._count)}

    def add(self, state: Mapping[str, Any]) -> None:
        self._amount = self._amount + state["amount"]
        self._count = self._count + state["count"]


class _Binary:
    """Counts both ways, since only all the predictions together show whether they are logits."""

    _NAMES = ("amount", "count", "as_probabilities", "logits")

    def __init__(self, metric: BinaryAccuracy) -> None:
        self._metric, self._sums = metric, list[Any]([0] * len(self._NAMES))

    def update(self, predictions: Any, targets: Any) -> Mapping[str, Any]:
        counted = dict(zip(self._NAMES, self._metric._counts(predictions, targets), strict=True))
        self.add(counted)
        return counted

    def sums(self) -> tuple[float, ...]:
        return tuple(map(float, self._sums))

    def value(self, amount: float, count: float, more: list[float], all_ranks: bool) -> float:
        as_probabilities, logits = more
        return (amount if logits else as_probabilities) / count

    def state(self) -> dict[str, Any]:
        return dict(zip(self._NAMES, map(_number, self._sums), strict=True))

    def add(self, state: Mapping[str, Any]) -> None:
        state = {"as_probabilities": state["amount"], "logits": 0, **state}
        self._sums = [own + state[name] for own, name in zip(self._sums, self._NAMES, strict=True)]


class _TorchMetric:
    """A torchmetrics object. Its own `state_dict` leaves out the running state."""

    def __init__(self, metric: Any) -> None:
        self._metric = metric
        self._metric.reset()
        self._updates = 0

    def update(self, predictions: Any, targets: Any) -> None:
        if isinstance(predictions, torch.Tensor):
            predictions = predictions.detach()
            if predictions.device != self._metric.device:
                self._metric.to(predictions.device)
        self._metric.update(*([predictions] if targets is None else [predictions, targets]))
        self._updates += 1

    def sums(self) -> tuple[float, ...]:
        return 0.0, self._updates

    def value(self, amount: float, count: float, more: list[float], all_ranks: bool) -> Any:
        for part in _metrics_in(self._metric).values():
            part._to_sync, part._computed = all_ranks and part.sync_on_compute, None
            part._update_count = max(1, part._update_count)  # Another rank may have the data.
        return self._metric.compute()

    def state(self) -> dict[str, Any]:
        parts = _metrics_in(self._metric)
        states = {name: copy.deepcopy(part.metric_state) for name, part in parts.items()}
        return {"updates": self._updates, "states": states}

    def add(self, state: Mapping[str, Any]) -> None:
        if not state["updates"]:
            return
        for name, part in _metrics_in(self._metric).items():
            _add_state(part, state["states"][name], self._updates, state["updates"])
        self._updates += state["updates"]


def _metrics_in(module: torch.nn.Module, prefix: str = "") -> dict[str, Any]:
    """A `MetricCollection` has a `metric_state` too, which is that of its members."""
    found = module.named_modules(prefix=prefix)
    return {name: part for name, part in found if hasattr(type(part), "update_count")}


def _add_state(metric: Any, state: Mapping[str, Any], updates: int, more_updates: int) -> None:
    saved = {key: _moved(value, metric.device) for key, value in state.items()}
    metric._update_count = updates + more_updates
    if updates:
        metric.merge_state(saved)
    else:
        for key, value in saved.items():
            setattr(metric, key, value)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value


def _widened(value: Any) -> Any:
    """Sums of fractions are kept in float64, which a Python float stores exactly."""
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.float() if value.is_mps else value.double()
    return value


def _number(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


def _flattened(name: str, value: Any) -> dict[str, float]:
    """A result with several numbers, such as one for each class, as `name/0`, `name/1`, ..."""
    if isinstance(value, torch.Tensor):
        value = value.squeeze().tolist()
    if not isinstance(value, Mapping | list | tuple):
        return {name: float(value)}
    values: dict[str, float] = {}
    for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
        values |= _flattened(f"{name}/{key}", part)
    return values
