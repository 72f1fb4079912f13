"""Which steps of a live directory a follower has yet to load."""

from dataclasses import dataclass, field

from . import kept
from .directory import Directory


@dataclass
class Follower:
    """Remembers the files that it has seen, and the steps that have been loaded."""

    directory: Directory
    with_kept: bool
    loaded: set[int] = field(default_factory=set)
    _seen: set[str] = field(default_factory=set)

    def is_new(self, step: int) -> bool:
        return step not in self.loaded

    def look(self) -> list[tuple[int, str]]:
        """The new files with their steps, in order. The first look gives only the newest."""
        # Kept weights are committed before the snapshot that follows them, so list them second.
        line = self.directory.lineage()
        files = kept.list_kept(self.directory.store, self.directory.root) if self.with_kept else []
        went_back = [entry.step for entry in line if entry.after and entry.name not in self._seen]
        went_back += (one.step for one in files if one.is_cut and one.location not in self._seen)
        found = [(one.step, one.location) for one in kept.by_step(files).values()]
        found += ((entry.step, entry.name) for entry in line)
        new = sorted((one for one in found if one[1] not in self._seen), key=lambda one: one[0])
        is_first = not self._seen
        self._seen.update((name for _, name in found), (one.location for one in files))
        if went_back:
            self.loaded = {step for step in self.loaded if step < min(went_back)}
        return new[-1:] if is_first else new
