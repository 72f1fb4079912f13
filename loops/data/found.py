"""The state in a dataset, its transforms and its collator, which a position holds unasked.

An assignment is noticed at each read, by identity. A change in place costs more to notice, so it
is looked for when a position is taken, and around a few reads, to learn who makes it.
"""

import operator
import random
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import torch

import tensorstore_fmt as tsf
from loops.data.attribute import Attribute, By, Record, is_global
from loops.data.epochs import NAMES_OF_THE_EPOCH
from loops.data.holders import MOST_HOLDERS, generators_in, holders_in, note_change
from loops.runtime.digests import digest
from loops.runtime.reachable import OF_EVERY_MODULE, is_left_out
from loops.runtime.watch import ABSENT, is_unchanged
from tensorstore_fmt.internal import is_generator

Values = dict[str, Record]

_SECRET = re.compile(r"(^|_)(token|secret|password|credentials?|(api|access)_key)$")
_TIME_BETWEEN_SEARCHES = 200
"""With a position after every batch, large values are compared in this part of the time."""


class DataState:
    """Finds the attributes that change in a loader's objects, and saves and restores them.

    Unlike the run's `FoundState`, it tells the script's changes from those of reading, which a
    resume may repeat. Call `before_a_read` before each read, and `note` after it.

    What reading changes in a stream is not held here, since a resume reads the stream again.
    """

    def __init__(
        self,
        roots: dict[str, Any],
        others: Iterable[tuple[str, Any]] = (),
        *,
        is_stream: bool = False,
    ) -> None:
        self._is_stream = is_stream
        self.holds_reading = not is_stream
        """Whether what reading changes is saved."""
        found = chain(others, *(holders_in(*root) for root in roots.items()))
        unique = {id(one): (path, one) for path, one in reversed([*islice(found, MOST_HOLDERS)])}
        self._holders = dict(reversed(unique.values()))
        self._live = {path: vars(one) for path, one in self._holders.items()}
        self._noted = {path: dict(now) for path, now in self._live.items()}
        self._views = [*(now.values() for now in self._live.values()), [ABSENT]]
        self._last = [*chain(*self._views)]
        """The values of all attributes in a row, and a mark for their end, for a quick look."""
        self._attributes: dict[str, Attribute] = {}
        for path, first in self._noted.items():
            for name, value in first.items():
                self._add(path, name, value)
        direct = {id(one.first) for one in self._attributes.values()}
        deeper = {path: one for path, one in generators_in(roots).items() if id(one) not in direct}
        self._attributes |= {path: Attribute(None, deeper, path, deeper[path]) for path in deeper}
        every = self._attributes.items()
        self._generators = {path: one for path, one in every if is_generator(one.first)}
        self._unchanged = {
            path: one
            for path, one in every
            if one.watch and not isinstance(one.first, random.SystemRandom)
        }
        self._changed: dict[str, Attribute] = {}
        self._filling: list[Attribute] = []
        self._left_out: Sequence[str] = ()
        self._reads = self._saved_at = 0
        self._searches = False
        """Changes in place are looked for around this read."""
        self._next_search = 0.0
        self._started: Values | None = None
        """The values that the workers were started with."""
        self._is_restored = False
        self._expected: dict[str, str] = {}
        """For each attribute that the loaded position lacks, what to say unless it changes."""

    def _add(self, path: str, name: str, first: Any) -> Attribute | None:
        holder = self._holders.get(path)
        is_epoch = name in NAMES_OF_THE_EPOCH and hasattr(holder, "set_epoch")
        if holder is None or is_epoch or name in OF_EVERY_MODULE or _SECRET.search(name):
            return None
        if is_global(first):
            return None
        key = f"{path}.{name}"
        if key not in self._attributes:
            self._attributes[key] = Attribute(holder, holder.__dict__, name, first)
        return self._attributes[key]

    def leave_out(self, patterns: Sequence[str]) -> None:
        self._left_out = patterns

    def not_left_out(self, paths: Iterable[str]) -> list[str]:
        return [path for path in paths if not self._is_left_out(path)]

    def _is_left_out(self, path: str) -> bool:
        return is_left_out(path, self._left_out)

    # Noticing changes

    def look(self) -> None:
        self._searches = False
        self._scan(By.SCRIPT, self._is_stream)

    def before_a_read(self, *, opens: bool, is_alone: bool = False) -> None:
        """`is_alone` says that nothing but reading has changed the data since the last `note`."""
        self._reads += 1
        self._searches = opens or self._reads.bit_count() == 1
        if not is_alone:
            self._scan(By.SCRIPT, self._is_stream)

    def note(self, by: By = By.READING, *, in_light_ones: bool = False) -> None:
        self._scan(by, self._is_stream or in_light_ones)
        for attribute in self._filling:
            attribute.follow()

    def before_a_save(self, *, searches: bool = False) -> None:
        is_next, self._saved_at = self._reads - self._saved_at <= 1, self._reads
        is_due = not is_next or self._reads.bit_count() == 1
        start = time.perf_counter()
        self._searches = searches or is_due or start >= self._next_search
        self._scan(By.SCRIPT, True)
        if self._searches:
            self._next_search = start + (time.perf_counter() - start) * _TIME_BETWEEN_SEARCHES
        self._searches = False

    def _scan(self, by: By, in_light_ones: bool) -> None:
        found = {}
        if not all(map(operator.is_, chain(*self._views), self._last)):
            found = self._assigned()
            for attribute in found.values():
                attribute.assignments += 1
        if self._searches or in_light_ones:
            for path, one in self._unchanged.items():
                if (self._searches or one.is_light) and one.watch and one.watch.has_changed():
                    found[path] = one
        if found:
            self._mark(found, by)

    def _assigned(self) -> dict[str, Attribute]:
        found, self._last = {}, [*chain(*self._views)]
        for path, now in self._live.items():
            before, self._noted[path] = self._noted[path], dict(now)
            for name, value in self._noted[path].items():
                old = before.get(name, ABSENT)
                if not is_unchanged(old, value) and (one := self._add(path, name, old)):
                    found[f"{path}.{name}"] = one
        return found

    def _mark(self, found: dict[str, Attribute], by: By) -> None:
        for path, one in found.items():
            # Only reading draws from the data's generators, though that may be noticed later.
            is_drawn = is_generator(one.value) and one.value is one.first
            one.changed_by.add(By.READING if is_drawn else by)
            if self._unchanged.pop(path, None) or path not in self._changed:
                if by is By.READING and isinstance(one.value, dict | list):
                    self._filling.append(one)
                if not is_drawn:
                    note_change(one.owner, one.name)
            self._changed[path] = one
        if all(one.is_independent or is_generator(one.value) for one in found.values()):
            return
        unsaved = [one for one in found.values() if one.is_cache or _cannot_be_saved(one)]
        makers = [one.owner for one in found.values() if is_generator(one.value)]
        for one in found.values():
            beside = [other for other in unsaved if other.owner is one.owner and other is not one]
            if one.is_the_process:  # Transformers' collator makes its generator anew without it.
                one.stands_alone = not beside and any(owner is one.owner for owner in makers)
            elif not one.is_independent:
                one.stands_alone = not self._depends_on(one, beside, by)
                together = sum(other.owner is one.owner for other in found.values())
                one.is_independent = one.stands_alone and together == 1

    def _depends_on(self, one: Attribute, beside: list[Attribute], by: By) -> bool:
        """Whether it may describe something that is not saved, as a flag or a shard's number."""
        if type(one.value) is type(one.default) is int and one.default == 0 < one.value:
            # It is a counter, unless it began by standing for something.
            return any(other.default is not None and other.assignments for other in beside)
        neighbours = (other for other in self._attributes.values() if other.owner is one.owner)
        is_filled = (other.may_be_filled and other is not one for other in neighbours)
        return bool(beside) or (by is By.READING and any(is_filled))

    # Values

    def values(self) -> Values:
        return self._recorded()[0]

    def _recorded(self) -> tuple[Values, dict[str, str]]:
        """The values to save, and a sentence for each that a resume needs and will not have."""
        values, missing = {}, {}
        for path, one in (self._generators | self._changed).items():
            is_read = one.changed_by != {By.SCRIPT}
            if self._is_left_out(path) or one.value is ABSENT or not one.is_state:
                continue
            if is_read and not self.holds_reading:
                if not self._is_stream and By.READING in one.changed_by and not one.is_cache:
                    missing[path] = (
                        f"Reading changes {path}, which each rank does in its own turns."
                    )
                continue
            try:
                values[path] = one.record()
            except (tsf.UnsupportedValue, tsf.LimitExceeded) as error:
                # What reading assigns, such as a file or a shard, it will assign again.
                if not (one.is_cache or (is_read and one.assignments) or _is_handle(one.value)):
                    missing[path] = (
                        f"The data's {path} cannot be saved, since {error}, so a resume is exact "
                        "only if the script sets it again."
                    )
        return values, missing

    def read_values(self, below: str) -> Values:
        """Those under a path that reading has changed."""
        return {
            path: one.record()
            for path, one in self._changed.items()
            if path.startswith(below) and By.READING in one.changed_by and one.is_state
            if not (self._is_left_out(path) or _cannot_be_saved(one))
        }

    def load_read_values(self, below: str, values: Values) -> None:
        others = [path for path in self.read_values(below) if path not in values]
        self._load(dict.fromkeys(others) | values, values)

    def moved_by_reading(self) -> list[str]:
        """The paths of what later samples may depend on, unlike a cache or a lazy set-up."""
        return [
            path
            for path, one in self._changed.items()
            if By.READING in one.changed_by and one.is_state and not self._is_left_out(path)
            if is_generator(one.value) or not (one.is_cache or _is_lazy(one))
        ]

    def assign(self, values: Values, read: Iterable[str] = ()) -> None:
        """What would be saved now and is not among the values goes back to what it was."""
        others = (path for path in self.values() if path in self._changed and path not in values)
        self._load(dict.fromkeys(others) | values, read)

    def _load(self, values: Mapping[str, Record | None], read: Iterable[str]) -> None:
        for path, record in values.items():
            holder, _, name = path.rpartition(".")
            one = self._attributes.get(path) or self._add(holder, name, ABSENT)
            if one is None or self._is_left_out(path):
                continue
            one.keep_as_given()
            one.load(record)
            if path in read or path not in self._generators:
                one.changed_by = one.changed_by or {By.READING if path in read else By.SCRIPT}
                one.stands_alone = True
                if one.value is not one.first:
                    is_container = isinstance(one.value, dict | list | set)
                    one.assignments = max(one.assignments, 1 if is_container else 2)
                if self._unchanged.pop(path, None) and path in read:
                    self._filling.append(one)
                self._changed[path] = one
        self._assigned()

    @contextmanager
    def starting_workers(self, *, in_mid_pass: bool, stay: bool) -> Iterator[None]:
        """The workers that the block starts get what those that they replace were started with."""
        goes_on, self._is_restored = in_mid_pass or (stay and self._is_restored), False
        self.note()
        now = self.values()
        if not goes_on or self._started is None:
            self._started = now
            yield
            return
        # The workers see a tensor in shared memory as it is now.
        self.assign(self._started | {path: now[path] for path in self._shared() if path in now})
        try:
            yield
        finally:
            self.assign(now)

    def _shared(self) -> list[str]:
        tensors = ((path, one.value) for path, one in self._changed.items())
        return [path for path, one in tensors if torch.is_tensor(one) and one.is_shared()]

    # The position

    def account(self) -> tuple[list[str], list[str]]:
        values, missing = self._recorded()
        held = {*values, *self._first_generators(), *self.read_values("collate_fn")}
        return self.not_left_out(held), list(missing.values())

    def _first_generators(self) -> Values:
        """A stream is read again from these, and so need not have seeded them."""
        found = self._generators.items() if self._is_stream else ()
        return {path: one.as_given for path, one in found if one.as_given}

    def state_dict(self) -> dict[str, Any]:
        """Call `before_a_save` first."""
        if not (self._generators or self._changed):
            return {}
        values, missing = self._recorded()
        return {
            "values": values,
            "read": [path for path in values if By.READING in self._attributes[path].changed_by],
            "moved": self.moved_by_reading() if self.holds_reading else [],
            "missing": missing,
            "started": self._started,
            "first": self._first_generators(),
        }

    def reset(self) -> None:
        self.before_a_save(searches=True)
        self.assign({})

    def load_state_dict(self, state: Mapping[str, Any], *, with_reading: bool = True) -> None:
        """Without `with_reading`, what reading had changed, on another rank, is passed over."""
        read, values = state.get("read", ()), state.get("values", {})
        if not (with_reading and self.holds_reading):
            own = {*read, *self._generators}
            values = {path: one for path, one in values.items() if path not in own}
        self._load(values, read)
        self._started = state.get("started") if with_reading else None
        self._is_restored, self._expected = True, dict(state.get("missing", {}))
        for path, record in state.get("first", {}).items() if with_reading else ():
            one = self._generators.get(path)
            if one and not self._is_left_out(path) and digest(record) != digest(one.as_given):
                one.as_given = record
                one.load(None)

    def lost(self) -> str | None:
        """Call this after the first read that follows a restore."""
        expected, self._expected = self._expected, {}
        changed = self._changed if self.holds_reading or self._is_stream else {}
        return " ".join(text for path, text in expected.items() if path not in changed) or None


def _cannot_be_saved(attribute: Attribute) -> bool:
    try:
        attribute.record()
    except (tsf.UnsupportedValue, tsf.LimitExceeded):
        return True
    return False


def _is_lazy(attribute: Attribute) -> bool:
    """Whether it was set once and had no value before, or is a file or a shard."""
    is_set_once = attribute.default is None and attribute.assignments == 1
    return is_set_once or (attribute.assignments > 0 and _cannot_be_saved(attribute))


def _is_handle(value: object) -> bool:
    return hasattr(type(value), "close")
