"""What may be removed from a directory of checkpoints. No I/O."""

import math
from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Protocol

from ..format.folders import Folder
from .history import NOT_FINITE, Clock, Entry, Listing, lineage


@dataclass(frozen=True)
class ManifestSummary:
    """What retention needs from a checkpoint's manifest."""

    locations: frozenset[str]
    clock: Clock | None
    folder: Folder | None
    """Without its links."""


class Manifests(Protocol):
    """Says what the checkpoints' manifests hold, for those few that a decision depends on."""

    def summary(self, entry: Entry) -> ManifestSummary | None:
        """None if it is damaged. An I/O error is raised, and then nothing may go."""

    def summaries(self, entries: list[Entry]) -> list[ManifestSummary | None]:
        """None for each that cannot be read, for whatever reason."""


@dataclass(frozen=True)
class Retention:
    """Which checkpoints a directory keeps."""

    keep_last: int
    keep_every_hours: float | None
    counts_tagged: bool = False
    """Whether a checkpoint that is kept for its tag takes the place of one of the last."""
    pinned: Container[int] = frozenset()
    """Steps whose tagged checkpoints stay too."""
    spared: frozenset[Entry] = frozenset()
    """These stay as well."""
    only_spared: bool = False
    """No rule above keeps any other, as when the user has named what is to stay."""

    def __post_init__(self) -> None:
        if type(self.keep_last) is not int or self.keep_last < 0:
            raise ValueError(
                f"keep_last must be a count, or 0 to keep all, not {self.keep_last!r}."
            )
        if self.keep_every_hours is not None and not self.keep_every_hours > 0:
            raise ValueError(f"keep_every_hours must be above 0, not {self.keep_every_hours!r}.")


KEEP_ALL = Retention(0, None)


class Removable(NamedTuple):
    """In the order in which they must go."""

    claims: list[int]
    checkpoints: list[Entry]
    data: list[str]


def what_may_go(
    listing: Listing, retention: Retention, manifests: Manifests, under_way: Collection[int] = ()
) -> Removable:
    """Decide every removal of a checkpoint or a data file.

    Args:
        under_way: The claimed sequences whose commits may still arrive, as the newest.
    """
    if retention.only_spared:
        kept = _with_what_they_need(listing, set(retention.spared))
    elif retention.keep_last:
        kept = _with_what_they_need(listing, _kept(listing, retention, manifests))
    else:
        kept = set(listing.entries)
    arriving = {sequence for sequence in under_way if sequence > listing.newest}
    return Removable(
        sorted(claim for claim in listing.claims if claim <= listing.newest),
        [entry for entry in listing.entries if entry not in kept],
        _unused_data(listing, kept, arriving, manifests),
    )


def _kept(listing: Listing, retention: Retention, manifests: Manifests) -> set[Entry]:
    def is_whole(entry: Entry) -> bool:
        summary = manifests.summary(entry)
        return summary is not None and all(name in listing.data for name in summary.locations)

    entries, line, last = listing.entries, lineage(listing.entries), retention.keep_last
    steps = list({entry.step: entry for entry in line}.values())
    tagged = _newest_of_each_tag(line, is_whole)
    if retention.counts_tagged:
        last = max(1, last - len({e.step for e in tagged} - {e.step for e in steps[-last:]}))
    intact = [entry for entry in entries if not entry.damaged]
    kept = {*steps[-last:], *intact[-last:], *tagged, *retention.spared}
    kept.update({e.step: e for e in line if e.tag and e.step in retention.pinned}.values())
    if line and not line[-1].is_finite:
        kept.update(islice((e for e in reversed(line) if e.is_finite and is_whole(e)), 1))
    if retention.keep_every_hours is not None:
        kept.update(_first_of_each_period(line, retention.keep_every_hours, manifests, is_whole))
    # A lower step may be a mistake, or another run's. Only a rewind gives a later step up.
    return kept | set(lineage(entries, by_step=False)) - set(line)


def _with_what_they_need(listing: Listing, kept: set[Entry]) -> set[Entry]:
    intact = [entry for entry in listing.entries if not entry.damaged]
    kept.update(entry for entry in intact if entry.name in listing.bases)
    # Without the name that goes back over it, an abandoned checkpoint would join the history.
    newest_kept = 0
    for entry in intact:
        if entry in kept or (entry.after is not None and entry.after < newest_kept):
            kept.add(entry)
            newest_kept = entry.sequence
    return kept | {entry for entry in listing.entries if entry.damaged}


def _first_of_each_period(
    line: list[Entry], hours: float, manifests: Manifests, is_whole: Callable[[Entry], bool]
) -> Iterator[Entry]:
    """Any change of period counts, also backwards, so a wrong clock can only keep more."""
    previous = 0.0
    for entry, summary in zip(line, manifests.summaries(line), strict=True):
        if (summary := summary or manifests.summary(entry)) and summary.clock is not None:
            period = (summary.clock[1] - summary.clock[0]) // (hours * 3600)
            if period != previous and is_whole(entry):
                previous = period
                yield entry


def _newest_of_each_tag(entries: list[Entry], is_whole: Callable[[Entry], bool]) -> set[Entry]:
    newest: dict[str, Entry] = {}
    for entry in entries:
        if entry.tag and entry.tag != NOT_FINITE and (entry.tag not in newest or is_whole(entry)):
            newest[entry.tag] = entry
    return set(newest.values())


def _unused_data(
    listing: Listing, kept: set[Entry], arriving: set[int], manifests: Manifests
) -> list[str]:
    # A checkpoint refers to the data that was written for it, so no manifest need say so.
    in_use = {*arriving, *(entry.sequence for entry in kept)}
    unused = {
        name: n for name, n in listing.data.items() if n > listing.earlier and n not in in_use
    }
    if not listing.entries:  # They may have been lost. Only a claim shows that there was none.
        return [name for name, n in unused.items() if n in listing.claims]
    oldest = min(unused.values(), default=math.inf)
    later = sorted((e for e in kept if e.sequence >= oldest), key=lambda e: -e.sequence)
    # The newest alone mostly settles it.
    for batch in (later[:1], later[1:]):
        for entry, summary in zip(
            batch, manifests.summaries(batch if unused else []), strict=False
        ):
            # A manifest that cannot be read might refer to any file up to its own sequence.
            unknown = [] if summary else [name for name, n in unused.items() if n <= entry.sequence]
            for location in summary.locations if summary else unknown:
                unused.pop(location, None)
    return list(unused)
