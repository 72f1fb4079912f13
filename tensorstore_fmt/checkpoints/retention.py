"""Which checkpoints a directory keeps. No I/O."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from .history import NOT_FINITE, Clock, Entry, lineage


@dataclass(frozen=True)
class Retention:
    """Which checkpoints a directory keeps."""

    keep_last: int
    keep_every_hours: float | None
    counts_tagged: bool = False
    """Whether a checkpoint that is kept for its tag takes the place of one of the last."""
    pinned: frozenset[int] = frozenset()
    """Steps whose tagged checkpoints stay too."""
    spared: frozenset[Entry] = frozenset()
    """These stay as well."""

    def __post_init__(self) -> None:
        if type(self.keep_last) is not int or self.keep_last < 0:
            raise ValueError(
                f"keep_last must be a count, or 0 to keep all, not {self.keep_last!r}."
            )
        if self.keep_every_hours is not None and not self.keep_every_hours > 0:
            raise ValueError(f"keep_every_hours must be above 0, not {self.keep_every_hours!r}.")

    def expired(
        self,
        entries: list[Entry],
        clock: Callable[[Entry], Clock | None],
        is_whole: Callable[[Entry], bool],
    ) -> list[Entry]:
        """What to remove, oldest first. Damaged files are left for their owner to look at.

        A checkpoint that lacks a data file takes no other's place as a tag's or an hour's.
        """
        if not self.keep_last:
            return []
        intact = [entry for entry in entries if not entry.damaged]
        line = lineage(entries)
        last, tagged = self.keep_last, _newest_of_each_tag(line, is_whole)
        if self.counts_tagged:
            last = max(1, last - len(tagged - set(line[-last:])))
        kept = {*line[-last:], *intact[-last:], *tagged, *self.spared}
        if line and not line[-1].is_finite:
            kept.update(islice((e for e in reversed(line) if e.is_finite and is_whole(e)), 1))
        kept.update({e.step: e for e in line if e.tag and e.step in self.pinned}.values())
        # A lower step may be a mistake, so only a rewind ends what is kept for good.
        on_line = set(line)
        passed = [entry for entry in lineage(entries, by_step=False) if entry not in on_line]
        kept |= _newest_of_each_tag(passed, is_whole)
        if self.keep_every_hours is not None:
            for candidates in (line[: -self.keep_last], passed):
                # Derived from the files alone, so that the deadlines outlast a restart.
                reached = 0.0
                for entry in candidates:
                    started, saved = clock(entry) or (0.0, 0.0)
                    period = (saved - started) // (self.keep_every_hours * 3600)
                    if period > reached and is_whole(entry):
                        kept.add(entry)
                        reached = period
        return [entry for entry in intact if entry not in kept]


def _newest_of_each_tag(entries: list[Entry], is_whole: Callable[[Entry], bool]) -> set[Entry]:
    newest: dict[str, Entry] = {}
    for entry in entries:
        if entry.tag and entry.tag != NOT_FINITE and (entry.tag not in newest or is_whole(entry)):
            newest[entry.tag] = entry
    return set(newest.values())
