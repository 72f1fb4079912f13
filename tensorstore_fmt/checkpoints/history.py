"""What the names in a directory say, and which checkpoints to keep. No I/O."""

import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache

DATA = "data"
DAMAGED = ".damaged"
TAG = re.compile(r"[a-z][a-z0-9_]{0,31}")

_STEM = r"([0-9]{8,})-step-([0-9]+)"
_CHECKPOINT = re.compile(rf"{_STEM}(?:-after-([0-9]+))?(?:\.({TAG.pattern}))?\.tsf(\.damaged)?")
_DATA_FILE = re.compile(rf"{_STEM}(?:-rank-([0-9]+))?(?:-stable)?\.tsf")
_CLAIM = re.compile(r"\.claim-([0-9]{8,})")

Clock = tuple[float, float]


@dataclass(frozen=True)
class Entry:
    """What a checkpoint's file name says."""

    sequence: int
    step: int
    after: int | None = None
    """The sequence that it continues, where that is not the one just before."""
    tag: str | None = None
    damaged: bool = False

    @property
    def name(self) -> str:
        after = "" if self.after is None else f"-after-{self.after}"
        tag = "" if self.tag is None else f".{self.tag}"
        return f"{self._stem}{after}{tag}.tsf{DAMAGED if self.damaged else ''}"

    def data_location(self, rank: int | None = None) -> str:
        return f"{DATA}/{self._stem}{'' if rank is None else f'-rank-{rank:05d}'}.tsf"

    @property
    def _stem(self) -> str:
        return f"{self.sequence:08d}-step-{self.step}"


@lru_cache(maxsize=1 << 16)
def parse(name: str) -> Entry | None:
    """None for any name that this package would not have written."""
    if (found := _CHECKPOINT.fullmatch(name)) is None:
        return None
    after = None if found[3] is None else int(found[3])
    entry = Entry(int(found[1]), int(found[2]), after, found[4], bool(found[5]))
    return entry if entry.name == name else None


def data_sequence(name: str) -> int | None:
    found = _DATA_FILE.fullmatch(name)
    return None if found is None else int(found[1])


def data_rank(location: str) -> int | None:
    found = _DATA_FILE.fullmatch(location.removeprefix(f"{DATA}/"))
    return None if found is None or found[3] is None else int(found[3])


def stable_location(location: str) -> str:
    """The second data file of a save, for unchanged content that it moves out of older files."""
    return f"{location.removesuffix('.tsf')}-stable.tsf"


def claim_name(sequence: int) -> str:
    return f".claim-{sequence:08d}"


def claims_in(names: Iterable[str]) -> set[int]:
    """The sequences of the saves on an object store that are not known to be over."""
    return {int(found[1]) for found in map(_CLAIM.fullmatch, names) if found}


def checked_step(step: int, tag: str | None) -> int:
    """The step as an int, if a name can be made of it and the tag."""
    if isinstance(step, bool) or not hasattr(step, "__index__") or operator.index(step) < 0:
        raise ValueError(f"A step is a whole number from 0 up, not {step!r:.60}.")
    if tag is not None and not TAG.fullmatch(tag):
        raise ValueError(f"A tag is a short word in lower case, such as 'best', not {tag!r}.")
    return operator.index(step)


def entries_in(names: Iterable[str]) -> list[Entry]:
    return sorted(filter(None, map(parse, names)), key=lambda entry: (entry.sequence, entry.name))


def lineage(entries: list[Entry], head: int | None = None, *, by_step: bool = True) -> list[Entry]:
    """The checkpoints that led to the newest one, or to sequence `head`, oldest first.

    The others are from attempts that were abandoned by going back. A damaged checkpoint is left
    out, but its name still tells what it continued.

    by_step: a save with a lower step counts as going back, as a rewind does.
    """
    found = []
    last_sequence, last_step = head, None
    for entry in reversed(entries):
        if last_sequence is not None and entry.sequence > last_sequence:
            continue
        if by_step and last_step is not None and entry.step > last_step:
            continue
        last_sequence = entry.sequence - 1 if entry.after is None else entry.after
        last_step = entry.step
        if not entry.damaged:
            found.append(entry)
    return found[::-1]


@dataclass(frozen=True)
class Retention:
    """Which checkpoints a directory keeps."""

    keep_last: int
    keep_every_hours: float | None
    counts_tagged: bool = False
    """Whether a checkpoint that is kept for its tag takes the place of one of the last."""
    pinned: frozenset[int] = frozenset()
    """Steps whose tagged checkpoints stay too."""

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
        kept = {*line[-last:], *intact[-last:], *tagged}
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
        if entry.tag and (entry.tag not in newest or is_whole(entry)):
            newest[entry.tag] = entry
    return set(newest.values())
