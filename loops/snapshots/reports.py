"""Telling the user what a run's snapshots have shown, each thing once."""

from collections.abc import Iterable, Sequence
from typing import Any

from loops.errors import notify, say
from loops.state.found import FoundState
from loops.state.objects import UserObjects
from tensorstore_fmt.internal import some


class Reports:
    """Knows what this start has said already."""

    def __init__(self) -> None:
        self._told: set[str] = set()
        self._saves = 0

    def note_restored(self, paths: Iterable[str]) -> None:
        """An earlier start has named this found state."""
        self._told |= {f"found {path}" for path in paths}

    def of_found_state(self, objects: UserObjects, found: FoundState) -> None:
        """After a save, name what it has found to be state, and what it had to leave."""
        self._saves += 1
        is_due = self._saves.bit_count() == 1  # A look at the data may take milliseconds.
        accounts = [one._account() for one in objects.loaders if is_due]
        paths = [*found.saved, *(path for held, _ in accounts for path in held)]
        saved = [path for path in paths if self.is_news(f"found {path}")]
        for problem in filter(self.is_news, (one for _, problems in accounts for one in problems)):
            notify(problem)
        left = {path: one for path, one in found.left.items() if self.is_news(f"left {path}")}
        reasons = [f"{path} ({one.reason})" for path, one in left.items()]
        line = f"Snapshots also hold what training has changed in {some(saved, 8)}. " * bool(saved)
        if reasons:
            line += f"Training has changed this, and no snapshot holds it: {some(reasons, 4)}."
        if any(one.matters for one in left.values()):
            notify(f"{line} To resume exactly, put it in {objects.where_to_save}.")
        elif line:
            say(line.rstrip())

    def of_replicas(self, objects: UserObjects, paths: Iterable[Sequence[Any]]) -> None:
        """Buffers may differ among the ranks. Parameters that are trained together should not."""
        model = next(iter(objects.modules), "model")
        differing = {f"{model}.{path[1]}" for path in paths if path[0] == "model"}
        if not (new := differing - self._told):
            return
        self._told |= new
        trained = [name for _, name, tensor, _ in objects.tensors() if tensor.requires_grad]
        if names := [name.partition(".")[2] for name in trained if name in new]:
            notify(
                f"The ranks hold different values of trained parameters: {some(names)}. Each "
                "rank's are saved, so a resume is exact. Unless the forward pass changes them on "
                "purpose, their gradients are not exchanged, or a device is failing."
            )

    def is_news(self, matter: str) -> bool:
        is_new = matter not in self._told
        self._told.add(matter)
        return is_new
