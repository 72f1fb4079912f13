"""The state in a job's data that lasts from one pass to the next."""

from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader

from loops.data import ResumableLoader
from loops.data.found import DataState
from loops.data.holders import roots_of
from loops.data.source import owned_generators, samplers_of
from loops.job.attributes import Record
from loops.job.workers import ReportingWorkers
from loops.runtime.digests import digest

SEQUENCES = (list, tuple, range, torch.Tensor, np.ndarray)


class JobData:
    """What outlasts a pass: the state in a dataset and in a sampler, and persistent workers."""

    def __init__(self, leave_out: Iterable[str]) -> None:
        self._leave_out = list(leave_out)
        self._known: list[tuple[Any, DataState]] = []
        self._at_end: dict[tuple[int, str], int] | None = None
        self.is_scripts: set[tuple[int, str]] = set()
        """What the script sets between passes, and so will set again."""
        self.workers: ReportingWorkers | None = None
        self._with_deaf_workers: Any = None

    def found_in(self, loader: Any) -> list[DataState]:
        """That of the dataset, and that of the samplers. A loader may be new in each epoch."""
        parts: list[tuple[Any, Callable[[], DataState]]] = []
        if isinstance(loader, DataLoader):
            samplers = [*samplers_of(loader), SimpleNamespace(generator=loader.generator)]
            holders = [(f"sampler {n}", one) for n, one in enumerate(samplers)]
            holders = [one for one in holders if hasattr(one[1], "__dict__")]
            roots = {"collate_fn": loader.collate_fn, "dataset": loader.dataset}
            parts = [
                (loader.dataset, lambda: DataState(roots)),
                (samplers[-2], lambda: DataState({}, holders)),
            ]
        elif not isinstance(loader, SEQUENCES):
            parts = [(loader, lambda: DataState(roots_of(loader)))]
        known = {id(owner): found for owner, found in self._known}
        self._known = [(owner, known.get(id(owner)) or make()) for owner, make in parts]
        for _, found in self._known:
            found.leave_out(self._leave_out)
        return [found for _, found in self._known]

    def state_dict(self) -> list[Record]:
        for _, found in self._known:
            found.before_a_save(searches=True)
        return [found.state_dict() for _, found in self._known]

    def load(self, states: list[Record], takes: Callable[..., bool] = lambda *_: True) -> None:
        """`takes` says of a number in that list and a path whether its value is set."""
        for number, ((_, found), state) in enumerate(zip(self._known, states, strict=False)):
            values = {k: one for k, one in state.get("values", {}).items() if takes(number, k)}
            found.load_state_dict(state | {"values": values})

    def go_back(self, states: list[Record], is_scripts: Iterable[Any]) -> None:
        """Go to the start of a pass that another process began."""
        self.is_scripts = set(map(tuple, is_scripts))
        self.load(states)

    def go_on_after(self, states: list[Record], is_scripts: Iterable[Any]) -> None:
        """Go on from another process's pass, but keep what the script has just set."""
        self.is_scripts = set(map(tuple, is_scripts))
        self.load(states, lambda *key: key not in self.is_scripts)

    def note_start(self) -> list[Record]:
        states = self.state_dict()
        if (before := self._at_end) is not None:
            now = _digests(states).items()
            self.is_scripts = {key for key, one in now if before.get(key) != one}
        return states

    def note_end(self) -> None:
        self._at_end = _digests(self.state_dict())

    def new_workers(self, loader: DataLoader[Any], states: Mapping[int, Any]) -> ReportingWorkers:
        """They replace any others. Those that the script has started report nothing."""
        self.close()
        if (iterator := cast(Any, loader._iterator)) is not None:
            iterator._shutdown_workers()
        self.workers = ReportingWorkers(loader, states)
        return self.workers

    def end_workers_of(self, loader: DataLoader[Any]) -> None:
        """They are started with the stop signals blocked, so `close` must end them."""
        self._with_deaf_workers = loader

    def close(self) -> None:
        workers, self.workers = self.workers, None
        if workers is not None:
            workers.close()
        loader, self._with_deaf_workers = self._with_deaf_workers, None
        if getattr(loader, "_iterator", None) is not None:
            loader._iterator._shutdown_workers()
            loader._iterator = None


def _digests(states: list[Record]) -> dict[tuple[int, str], int]:
    return {
        (number, path): digest(record)
        for number, state in enumerate(states)
        for path, record in state.get("values", {}).items()
    }


def parts_of(loader: Any) -> list[Any]:
    """The objects whose state a pass over this loader holds."""
    if isinstance(loader, SEQUENCES):
        return []
    inner = loader.data if isinstance(loader, ResumableLoader) else loader
    parts = [inner, getattr(inner, "dataset", None), getattr(inner, "collate_fn", None)]
    parts += samplers_of(inner)
    return [loader, *parts, *owned_generators(parts, "").values()]
