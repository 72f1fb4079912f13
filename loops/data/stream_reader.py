"""Reading one stream in one process, and finding a saved position in it by evidence.

There are four ways to a position: load the stream's own state, load an earlier one and read on,
read the epoch again, or read every epoch again. Which of them works for a stream cannot be told
from its class. So a cursor holds digests of the batches, and the first way that reproduces them is
taken.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from loops.data.found import DataState, Values
from loops.data.memory import Memory, undo
from loops.data.seeding import PassSeeds
from loops.data.source import Stateful
from loops.data.stream import Loaded, Stream, beginning
from loops.runtime.digests import chained, host_digest
from loops.runtime.nested import copy_of
from loops.runtime.rng import Key, ScopedRng

Cursor = dict[str, Any]
"""A reader's place, as spec/loop-state.md describes it."""

START: Cursor = {"batches": 0, "samples": 0, "ended": False, "dataset": None, "iterator": None}
_SAMPLES_BETWEEN_STATES = 1024
"""More than Hugging Face's `map` takes at once by default."""
_END = 0
"""Stands for the digest of the next batch where there is none."""


class Keys(NamedTuple):
    """What a stream's generators are seeded from."""

    seeds: PassSeeds
    opening: Key
    """For the start of each pass and its first batch, where a stream may shuffle its whole data."""
    rest: Key


class StreamReader:
    """Reads a stream, epoch after epoch, in the main process or in one worker.

    Each batch is read under generators seeded from its epoch and its number. `prepare` is called
    with each epoch before it is read.
    """

    def __init__(
        self,
        stream: Stream,
        keys: Keys,
        number: int,
        prepare: Callable[[int], object],
        found: DataState,
    ) -> None:
        self._found = found
        self._stream, self.keys, self._number, self._prepare = stream, keys, number, prepare
        self._rng = ScopedRng()
        self._pristine: Memory | None = None
        self._initial: Any = None
        """The stream's state before it was first read."""
        self._loaded: Loaded | None = None
        """The state that this pass began with, if it was given one."""
        self._batches = 0
        self._first: int | None = None
        self._whole_epochs = 0
        """How many epochs, from the first on, have been read to their ends."""
        self._cut: int | None = None
        """After how many batches each of those was left instead, if they were."""
        self._has_memory = False
        self.difference: str | None = None

    # Going to a place

    def start(self, epoch: int) -> None:
        """Begin an epoch without regard to what was read before."""
        self._open(epoch, {**START, "dataset": self._initial})
        self._loaded = None

    def go_on(self, epoch: int) -> None:
        """Begin the epoch after this one, wherever that was left, as a plain loop would."""
        has_read_early = isinstance(self._ahead, tuple) and bool(self._ahead[0])
        before = self._cursor["dataset"] if self._cursor and has_read_early else None
        after = None if before is None else self._state()
        is_used_up = self._open_next(epoch, None) or self._ended
        if before is None:
            return
        if is_used_up or beginning(before, after, self._state()) == "further on":
            self._open_next(epoch, before)  # The batch that was read early is still to come.

    def resume(self, epoch: int, cursor: Cursor, comparable: bool) -> None:
        """Go to a saved cursor: one in this epoch, or the one at the end of the epoch before."""
        self._initial = cursor.get("initial", self._initial)
        self._has_memory |= cursor.get("has_memory", False)
        stateless, was_left = cursor["dataset"] is None, cursor.get("left", False)
        if not comparable or "digest" not in cursor:
            cursor = {
                name: cursor[name]
                for name in (*START, "epoch", "first", "collator")
                if name in cursor
            }
        if cursor.get("epoch", epoch) == epoch and cursor["batches"]:
            self._find(epoch, cursor)
        elif "digest" in cursor and (self._has_memory if stateless else was_left):
            self._find(cursor["epoch"], cursor)
            difference = self.difference
            if not was_left:
                self._read_to_the_end()
            elif not stateless:
                self._peek()
            self.go_on(epoch)
            self.difference = difference
        else:
            has_ended = self._end_again(cursor)
            self._take_history(cursor)
            self._load_collator(cursor.get("collator"))
            self._open_next(epoch, None if has_ended else cursor["dataset"])

    def _end_again(self, cursor: Cursor) -> bool:
        """Read the end of the cursor's epoch again, if that gives the same batches.

        Nothing could check the state from after an epoch, which many streams take in their own way.
        """
        if not cursor.get("earlier") or self._stream.replay is False:
            return False
        before = self._stream.memory()
        self._open(cursor["epoch"], cursor["earlier"][0])
        if self._replay(cursor, True) and self._peek() == _END:
            return True
        before.put_back()
        return False

    def _find(self, epoch: int, cursor: Cursor) -> None:
        before = self._stream.memory()
        self._pristine = self._pristine or before
        ways = self._ways(epoch, cursor)
        for way in ways if len(ways) > 1 else ():
            if way(epoch, cursor, True):
                break
            before.put_back()
        else:
            usual = self._by_state if self._by_state in ways else self._by_epoch
            if not usual(epoch, cursor, False):
                self.difference = self._stream.why_it_differs(usual == self._by_state)
        self._take_history(cursor)

    def _take_history(self, cursor: Cursor) -> None:
        self._first, self._whole_epochs = cursor.get("first"), cursor.get("whole_epochs", 0)
        self._cut = cursor.get("cut")

    def _ways(self, epoch: int, cursor: Cursor) -> Sequence[Callable[[int, Cursor, bool], bool]]:
        assert self._pristine is not None
        has_state = cursor["dataset"] is not None or cursor["iterator"] is not None
        by_state = [self._by_state] if has_state else []
        no_choice = "digest" not in cursor or self._stream.is_one_shot
        if no_choice or (has_state and self._stream.replay is False):
            return by_state or [self._by_epoch]
        replays = [self._by_epoch]
        if 0 < epoch <= cursor["whole_epochs"]:
            # An attempt that fails leaves an iterator that is under way in another place.
            replays.insert(0 if self._pristine.holds_iterator else 1, self._by_run)
        earlier = [self._by_earlier_state] * (len(cursor.get("earlier", ())) == 2)
        return by_state + earlier + replays

    def _by_state(self, epoch: int, cursor: Cursor, on_trial: bool) -> bool:
        self._open(epoch, cursor)
        return self._next_agrees(cursor)

    def _by_earlier_state(self, epoch: int, cursor: Cursor, on_trial: bool) -> bool:
        """For a stream that draws for many samples at once, and would do so under other seeds."""
        self._open(epoch, cursor["earlier"][0])
        self._collator_at_start = cursor.get("collator_at_start", {})
        agrees = self._replay({**cursor, "digest": None}, on_trial) and cursor["next"] is not None
        self._digest, self._opening = cursor["digest"], cursor["opening"]
        return agrees

    def _by_run(self, epoch: int, cursor: Cursor, on_trial: bool) -> bool:
        assert self._pristine is not None
        self._pristine.put_back()
        self._open(0, START)
        for earlier in range(1, epoch + 1):
            if earlier == 1 and self._peek() != cursor["first"]:
                return False
            self._read_to_the_end(cursor.get("cut"))
            self.go_on(earlier)
        return self._replay(cursor, on_trial)

    def _by_epoch(self, epoch: int, cursor: Cursor, on_trial: bool) -> bool:
        self._open(epoch, {**START, "collator": cursor.get("collator_at_start")})
        return self._replay(cursor, on_trial)

    def _replay(self, cursor: Cursor, on_trial: bool) -> bool:
        """A trial gives up as soon as it can, since reading again may take hours."""
        samples, size = cursor["samples"], self._stream.batch_size or 1
        while self._samples < samples:
            # A stream may do something at its end, so that is reached again if it was before.
            most = None if cursor["ended"] else samples - self._samples
            try:
                self._count(*(self._read(most) if self._ahead is None else self._take_ahead()))
            except Exception:
                if on_trial:
                    return False  # The stream may not take the state that it was given.
                raise
            if on_trial and self._batches == 1 and cursor["opening"] not in (None, self._opening):
                return False
            if self._ended and self._samples < samples:
                if on_trial:
                    return False
                raise ValueError(
                    f"The data ended after {self._samples} items, before the saved position at "
                    f"{samples}. It has changed since, or is an iterator that was partly used."
                )
        # A short batch was the last one, unless the batch size has changed.
        self._ended |= cursor["ended"] and samples % size > 0
        return cursor.get("digest") in (None, self._digest) and self._next_agrees(cursor)

    def _next_agrees(self, cursor: Cursor) -> bool:
        return cursor.get("next") is None or cursor["next"] == self._peek()

    def _collator(self) -> Values:
        """What reading has changed in the `collate_fn`, which no stream's state covers."""
        self._found.note()
        return self._found.read_values("collate_fn")

    def _load_collator(self, values: Values | None) -> None:
        if values is not None:
            self._found.note()
            self._found.load_read_values("collate_fn", values)

    def _state(self) -> Any:
        return self._stream.state_of(self._stream.dataset)

    def _open_next(self, epoch: int, state: Any) -> bool:
        """Begin an epoch, from the state at the end of the one before it if that is given.

        Gives whether the stream was used up, and had to be put back to its first state.
        """
        before = None
        if state is not None:
            self._open(epoch, {**START, "dataset": state})
            if self._peek() != _END:
                return False
            # That was the rest of the earlier epoch, which is empty.
            before = self._loaded and self._loaded.since
        loaded = self._loaded
        if untouched := loaded.untouched() if loaded else {}:
            before = before or self._stream.memory()
        self._open(epoch, START)
        if (
            loaded
            and before
            and untouched
            and (self._peek() == _END or loaded.is_repeated(self._state()))
        ):
            # This stream would begin every pass at the state that was loaded.
            before.put_back()
            undo(untouched)
            self._open(epoch, START)
        if is_used_up := self._initial is not None and self._peek() == _END:
            self.start(epoch)
        return is_used_up

    def _open(self, epoch: int, cursor: Cursor) -> None:
        self._epoch, self.difference = epoch, None
        self._batches, self._samples = cursor["batches"], cursor["samples"]
        self._ended = cursor["ended"]
        self._opening = cursor.get("opening")
        self._earlier: list[Cursor] = cursor.get("earlier", [])
        self._digest = cursor.get("digest", None if self._batches else 0)
        self._ahead: tuple[list[Any], int, int] | Exception | None = None
        self._cursor: Cursor | None = None
        self._pristine = self._pristine or self._stream.memory()
        self._load_collator(cursor.get("collator"))
        self._collator_at_start = cursor.get("collator_at_start", self._collator())
        self._prepare(epoch)
        self._at_start = None if self._has_memory else self._stream.memory()
        seeds = self.keys.seeds.for_batch(self.keys.opening, epoch, self._number)
        self._items = self._rng.call_seeded(seeds, self._iterator, cursor)

    def _iterator(self, cursor: Cursor) -> Iterator[Any]:
        dataset, self._loaded = self._stream.dataset, None
        if self._initial is None:
            self._initial = self._state()
        if cursor["dataset"] is not None:
            before = self._stream.memory()
            dataset.load_state_dict(copy.deepcopy(cursor["dataset"]))
            self._loaded = Loaded(
                cursor["dataset"], before.changes(), self._stream.memory(), self._batches > 0
            )
        items: Any = iter(dataset)
        if cursor["iterator"] is not None:
            items.load_state_dict(copy.deepcopy(cursor["iterator"]))
        # The batch after a stream's state is read early, while the one before it may be in use.
        has_state = self._initial is not None or isinstance(items, Stateful)
        self._copies = has_state and not self._stream.is_fresh
        return items  # type: ignore[no-any-return]

    # Reading

    @property
    def batches(self) -> int:
        """How many this pass has given."""
        return self._batches

    def __iter__(self) -> Iterator[Any]:
        while True:
            found = self._read() if self._ahead is None else self._take_ahead()
            self._count(*found)
            if not found[0]:
                break
            yield found[0][0]
        self.end_pass(None)

    def end_pass(self, cut: int | None) -> None:
        """`cut` is the number of batches after which it was left, unless it was read to its end."""
        if self._whole_epochs == self._epoch and (self._epoch == 0 or cut == self._cut):
            self._whole_epochs, self._cut = self._whole_epochs + 1, cut
        if self._at_start is not None:
            self._has_memory = self._at_start.holds_iterator or bool(self._at_start.changes())

    def cursor(self, *, reads: bool = True) -> Cursor:
        """A stream's own state can be checked only by the batch that follows, so that is read."""
        if self._cursor is None:
            self._cursor = self._place()
        has_state = self._cursor["dataset"] is not None or self._cursor["iterator"] is not None
        return {
            **self._cursor,
            "next": self._peek() if has_state and (reads or self._ahead) else None,
            "epoch": self._epoch,
            "digest": self._digest,
            "opening": self._opening,
            "first": self._first,
            "whole_epochs": self._whole_epochs,
            "cut": self._cut,
            "earlier": self._earlier,
            "has_memory": self._has_memory,
            "initial": self._initial,
            "collator_at_start": self._collator_at_start,
        }

    def _place(self) -> Cursor:
        stream = self._stream
        return {
            "batches": self._batches,
            "samples": self._samples,
            "ended": self._ended,
            "dataset": self._state(),
            "iterator": None if self._items is stream.dataset else stream.state_of(self._items),
            "collator": self._collator(),
        }

    def _read_to_the_end(self, cut: int | None = None) -> None:
        for _ in islice(self, cut):
            pass

    def _peek(self) -> int | None:
        """The next batch's digest. An error is kept until that batch is asked for."""
        if self._ahead is None:
            self._cursor = self._cursor or self._place()
            try:
                self._ahead = self._read()
            except Exception as error:
                self._ahead = error
        return None if isinstance(self._ahead, Exception) else self._ahead[2]

    def _take_ahead(self) -> tuple[list[Any], int, int]:
        ahead, self._ahead = self._ahead, None
        if isinstance(ahead, Exception):
            raise ahead
        assert ahead is not None
        return ahead

    def _count(self, batch: list[Any], samples: int, digest: int) -> None:
        self._cursor = None
        if not batch:
            return
        self._batches, self._samples = self._batches + 1, self._samples + samples
        self._digest = None if self._digest is None else chained(self._digest, digest)
        due = self._earlier[-1]["samples"] + _SAMPLES_BETWEEN_STATES if self._earlier else 0
        if self._initial is not None and self._samples >= due:
            self._earlier = [*self._earlier[-1:], self._place() | {"digest": self._digest}]
        if self._batches == 1:
            self._opening = digest
            self._first = digest if self._epoch == 0 else self._first

    def _read(self, most: int | None = None) -> tuple[list[Any], int, int]:
        """The next batch in a list, which is empty at the end, with its size and its digest."""
        key = self.keys.rest if self._batches else self.keys.opening
        seeds = self.keys.seeds.for_batch(key, self._epoch, self._number, self._batches)
        batch, samples = self._rng.call_seeded(seeds, self._collated, most)
        if batch and self._loaded and self._loaded.after_a_batch is None:
            self._loaded.after_a_batch = self._state()
        batch = list(map(copy_of, batch)) if self._copies else batch
        return batch, samples, host_digest(batch[0]) if batch else _END

    def _collated(self, most: int | None) -> tuple[list[Any], int]:
        stream, items = self._stream, []
        size = stream.batch_size or 1
        try:
            # Not islice, which calls __iter__ again, and that may start a dataset afresh.
            for _ in range(0 if self._ended else min(size, most or size)):
                items.append(next(self._items))
        except StopIteration:
            self._ended = True
        if not items or (self._ended and stream.drop_last):
            return [], 0
        return [stream.collate(items[0] if stream.batch_size is None else items)], len(items)
