"""What runs and the command do with an open `Checkpoints`, beyond its public methods."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from .. import storage
from ..file import File
from ..storage import Location
from . import history
from .manager import Checkpoints, steps_with_weights
from .staging import StagingBuffer


def count_tagged(checkpoints: Checkpoints) -> None:
    """Make `keep_last` include the tagged checkpoints, as far as the newest still stays."""
    checkpoints._retention = replace(checkpoints._retention, counts_tagged=True)


def pin_steps(checkpoints: Checkpoints, steps: Iterable[int]) -> None:
    """From the next save on, retention also keeps the tagged checkpoints of these steps."""
    checkpoints._retention = replace(checkpoints._retention, pinned=frozenset(steps))


def stage_in(checkpoints: Checkpoints, buffer: StagingBuffer) -> None:
    """Copy background saves to this buffer, which no other save may be using meanwhile."""
    checkpoints._saves.buffer = buffer


def keep_weights(
    checkpoints: Checkpoints, step: int, tree: Any, metadata: Any, background: bool
) -> None:
    """Only the leader's tree is stored, and no other process waits for that."""
    if checkpoints._kept is not None:
        checkpoints._kept.save(step, tree, metadata, background)


def wait_for_weights(checkpoints: Checkpoints) -> None:
    if checkpoints._kept is not None:
        checkpoints._kept.saves.wait()


def abandon_weights_after(checkpoints: Checkpoints, step: int) -> None:
    if checkpoints._kept is not None:
        checkpoints._kept.cut(step)


def rewind_for_good(checkpoints: Checkpoints, step: int) -> list[int]:
    """Commit a copy of a step's checkpoint as the newest. Gives the steps that are left behind."""
    directory, before = checkpoints._directory, steps_with_weights(checkpoints)
    entry, line = checkpoints._find(step), checkpoints._lineage()
    checkpoints._read(File.verify, entry)
    abandon_weights_after(checkpoints, step)
    if line[-1:] != [entry]:
        directory.copy(entry, directory.next_entry(step, None, entry.sequence))
    return sorted(set(before) - set(steps_with_weights(checkpoints)))


def holds(checkpoints: Checkpoints, location: Location) -> bool:
    """Whether the file is one of the directory's checkpoints."""
    entry = history.parse(os.path.basename(storage.locate(location)[1]))
    return entry is not None and checkpoints._directory.holds(location, entry)
