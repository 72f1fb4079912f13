"""What the names in a directory say. No I/O."""

import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from ..pipeline.bases import IN_USE

DATA = "data"
DAMAGED = ".damaged"
TAG = re.compile(r"[a-z][a-z0-9_]{0,31}")
NOT_FINITE = "nonfinite"
"""How the tag ends of a snapshot whose weights or optimizer state hold NaN or an infinity."""

_STEM = r"([0-9]{8,})-step-([0-9]+)"
_CHECKPOINT = re.compile(rf"{_STEM}(?:-after-([0-9]+))?(?:\.({TAG.pattern}))?\.tsf(\.damaged)?")
_DATA_FILE = re.compile(rf"{_STEM}(?:-rank-([0-9]+))?(?:-stable)?\.tsf")
_CLAIM = re.compile(r"\.claim-([0-9]{8,})")
_EARLIER = re.compile(r"([0-9]{8,})\.earlier")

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

    @property
    def is_finite(self) -> bool:
        return not (self.tag or "").endswith(NOT_FINITE)

    def data_location(self, rank: int | None = None) -> str:
        return f"{DATA}/{self._stem}{'' if rank is None else f'-rank-{rank:05d}'}.tsf"

    @property
    def _stem(self) -> str:
        return f"{self.sequence:08d}-step-{self.step}"


@dataclass
class Listing:
    """What the names in a directory and in its `data/` say."""

    entries: list[Entry]
    claims: set[int]
    """The sequences of the saves that are not known to be over."""
    bases: set[str]
    """The names of the files that a file of differences needs."""
    data: dict[str, int]
    """The sequence of each data file, by its location."""
    earlier: int
    """The data files up to this sequence are those of a run that has lost its checkpoints."""
    last: int
    """The highest sequence that any name has."""

    @classmethod
    def of(cls, names: Sequence[str], data_names: Sequence[str] = ()) -> "Listing":
        entries, claims = entries_in(names), set(_numbers(_CLAIM, names))
        bases = {name.removesuffix(IN_USE) for name in names if name.endswith(IN_USE)}
        data = data_in(f"{DATA}/{name}" for name in data_names)
        earlier = max(_numbers(_EARLIER, data_names), default=0)
        last = max([earlier, *claims, *data.values(), *(one.sequence for one in entries[-1:])])
        return cls(entries, claims, bases, data, earlier, last)

    @property
    def newest(self) -> int:
        return self.entries[-1].sequence if self.entries else 0


@lru_cache(maxsize=1 << 16)
def parse(name: str) -> Entry | None:
    """None for any name that this package would not have written."""
    if (found := _CHECKPOINT.fullmatch(name)) is None:
        return None
    after = None if found[3] is None else int(found[3])
    entry = Entry(int(found[1]), int(found[2]), after, found[4], bool(found[5]))
    return entry if entry.name == name else None


def named(name: str) -> Entry:
    """The entry of a name that this package has made."""
    entry = parse(name)
    assert entry is not None
    return entry


def data_in(locations: Iterable[str]) -> dict[str, int]:
    found = ((one, _DATA_FILE.fullmatch(one.removeprefix(f"{DATA}/"))) for one in locations)
    return {location: int(name[1]) for location, name in found if name}


def data_rank(location: str) -> int | None:
    found = _DATA_FILE.fullmatch(location.removeprefix(f"{DATA}/"))
    return None if found is None or found[3] is None else int(found[3])


def stable_location(location: str) -> str:
    """The second data file of a save, for unchanged content that it moves out of older files."""
    return f"{location.removesuffix('.tsf')}-stable.tsf"


def claim_name(sequence: int) -> str:
    return f".claim-{sequence:08d}"


def earlier_location(sequence: int) -> str:
    return f"{DATA}/{sequence:08d}.earlier"


def _numbers(pattern: re.Pattern[str], names: Iterable[str]) -> list[int]:
    return [int(found[1]) for found in map(pattern.fullmatch, names) if found]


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


def steps_of(line: Iterable[Entry]) -> list[int]:
    return list(dict.fromkeys(entry.step for entry in line))


def last_finite(line: list[Entry]) -> Entry | None:
    """The newest of these checkpoints whose state holds no NaN or infinity."""
    return next((entry for entry in reversed(line) if entry.is_finite), None)
