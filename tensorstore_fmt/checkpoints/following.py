"""Loading each new step of a directory while its writer goes on and prunes."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from ..errors import CorruptFile, warn
from ..file import File
from ..format.loop_record import Stage, read_loop
from . import kept
from .coordinator import Coordinator
from .directory import Directory


class Follower:
    """Remembers the files that it has seen, and the steps that have been loaded."""

    def __init__(self, directory: Directory, coordinator: Coordinator, *, with_kept: bool) -> None:
        self._directory, self._coordinator, self._with_kept = directory, coordinator, with_kept
        self._loaded: set[int] = set()
        self._seen: set[str] = set()

    def follow(
        self,
        read: Callable[[Callable[[File], bool], str], bool],
        fill: Callable[[File], None],
        every_seconds: float,
        timeout: float | None,
    ) -> Iterator[int]:
        """Yield each new step after `fill`. `read` calls a function on the file of a name."""
        coordinator, last = self._coordinator, time.monotonic()

        def look() -> list[tuple[int, str]] | None:
            new = self._look()
            is_over = timeout is not None and time.monotonic() - last >= timeout
            return None if is_over and not new else new

        def take(is_new: bool, file: File) -> bool:
            if is_new:
                fill(file)
            record = read_loop(file.lazy(), file.path)
            return record is not None and record.progress.stage is Stage.FINISHED

        coordinator.begin("follow")
        while (new := coordinator.lead(look)) is not None:
            finished = False
            for step, name in new:
                is_new = coordinator.lead(partial(self._is_new, step))
                try:
                    finished = read(partial(take, is_new), name)
                except (CorruptFile, FileNotFoundError) as error:
                    if coordinator.lead(partial(self._directory.has, name)):
                        warn(f"Step {step} is passed over. {error}")
                    continue
                if is_new:
                    self._loaded.add(step)
                    yield step
                    coordinator.begin("follow")
                last = time.monotonic()
            if finished:
                return
            time.sleep(0 if new else every_seconds)

    def _is_new(self, step: int) -> bool:
        return step not in self._loaded

    def _look(self) -> list[tuple[int, str]]:
        """The new files with their steps, in order. The first look gives only the newest."""
        # Kept weights are committed before the snapshot that follows them, so list them second.
        directory = self._directory
        line = directory.lineage()
        files = kept.list_kept(directory.store, directory.root) if self._with_kept else []
        went_back = [entry.step for entry in line if entry.after and entry.name not in self._seen]
        went_back += (one.step for one in files if one.is_cut and one.location not in self._seen)
        found = [(one.step, one.location) for one in kept.by_step(files).values()]
        found += ((entry.step, entry.name) for entry in line)
        new = sorted((one for one in found if one[1] not in self._seen), key=lambda one: one[0])
        is_first = not self._seen
        self._seen.update((name for _, name in found), (one.location for one in files))
        if went_back:
            self._loaded = {step for step in self._loaded if step < min(went_back)}
        return new[-1:] if is_first else new
