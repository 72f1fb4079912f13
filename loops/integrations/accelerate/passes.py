"""Telling the passes that train from those that evaluate, in a loop that names neither."""

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakSet

from loops.integrations.prepared import PreparedLoader


class PassWatcher:
    """Follows the passes over the prepared loaders, to tell training from evaluation."""

    def __init__(self, before_batch: Callable[[Any], None]) -> None:
        self._before_batch = before_batch
        self._under_way: list[PreparedLoader] = []
        self.training: WeakSet[PreparedLoader] | None = None
        """The loaders that were under way at the latest update. None before the first."""
        self._current: WeakSet[PreparedLoader] = WeakSet()
        """Those of them that have not begun another pass since."""

    def batches(self, loader: PreparedLoader, own: Iterator[Any]) -> Iterator[Any]:
        if loader in self._under_way and loader in self._current:
            # A pass inside the training pass over the same loader must not move its position.
            yield from loader.stock
            return
        if not loader.passes.goes_on:
            self._current.discard(loader)
        self._under_way.append(loader)
        try:
            for batch in own:
                if self.training is None or loader in self.training:
                    self._before_batch(batch)
                yield batch
        finally:
            self._under_way.remove(loader)

    def updated(self) -> None:
        self.restored(self._under_way)

    def restored(self, training: list[PreparedLoader] | None) -> None:
        self.training = None if training is None else WeakSet(training)
        self._current = WeakSet(training or ())

    def is_left_for_good(self, loader: PreparedLoader) -> bool:
        """A script that breaks out of training and saves means to go on there. Evaluation not."""
        is_live = loader in self._under_way or loader.passes.goes_on
        return self.training is not None and not is_live and loader not in self._current
