"""A loader with a position that can be saved."""

import gc
import operator
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from loops.data.indexed import IndexedSource
from loops.data.relocation import for_these_ranks, position_in
from loops.data.source import Batches, Position, fingerprint, makes_new_batches
from loops.data.sources import Sources, TurnTakingSources
from loops.data.stream_source import StreamSource
from loops.data.unseeded import unseeded_parts
from loops.errors import notify
from loops.runtime import signals
from loops.runtime.rng import drop_spare_normal
from tensorstore_fmt.internal import some

B = TypeVar("B")

_END = object()
_REQUIRED = {"epoch", "position", "kind", "mark", "seed", "ranks", "shared", "fingerprint"}


@dataclass
class _Pass:
    """What the loader knows of one of its iterators."""

    evaluates: bool
    is_left: bool = False
    stood_at: Position | None = None
    """Where it was when another iterator took over."""


class ResumableLoader(Generic[B]):
    """Gives a loader's batches so that a restart goes on with exactly the same ones.

    Their order, and every draw from the global generators while a batch is loaded, follow from the
    seed, the epoch and the batch's number.

    As with the loader that it wraps, and whose attributes it has, each iterator begins a new epoch.
    Only the first after `load_state_dict` or `seek` gives the rest of the epoch that it is in. A
    look at the very first batch, as with `next(iter(loader))`, does not count as an epoch.

    If the script seeds torch or the loader's `generator` before a pass, that pass and the later
    ones follow from the new seed. That does not hold with `seed`, while `fit` runs, where the ranks
    rely on a common seed, or for a stream whose persistent workers have started.

    Args:
        loader: A `DataLoader`, a list of batches or any other iterable of batches.
        seed: The random seed for the order and the augmentation. By default it follows from the
            global generators and the loader's own, and a saved position brings its seed back.
        share: Whether the data is divided among the ranks here. By default it is if all have the
            same, for which they must make the loader together.
        even: Give every rank the same number of batches, as training needs. A sample is
            repeated only where there are too few to go round, and a stream or `drop_last` drops
            the last incomplete round. With False, as for validation, no sample is ever repeated
            and a rank may get a batch fewer.
        replay: True never uses a stream's own `state_dict`, and False always does. By default a
            resume takes the quickest way that reproduces the saved position's digests, and gives a
            `Notice` if none does.

    Attributes:
        fingerprint: The data's `length`, a digest of any `subset`, `batch_size` and `drop_last`.

    Raises:
        TypeError: If `loader` is not an iterable of batches.
        ValueError: If the ranks have different parts of one dataset that overlap.
    """

    _SOURCES = Sources

    def __init__(
        self,
        loader: Iterable[B],
        seed: int | None = None,
        *,
        share: bool | None = None,
        even: bool = True,
        replay: bool | None = None,
    ) -> None:
        by_index = hasattr(loader, "__getitem__") and not isinstance(loader, Dataset)
        is_iterable = isinstance(loader, Iterable) or by_index
        if not is_iterable or isinstance(loader, str | bytes | Mapping):
            raise TypeError(
                "Expected a DataLoader, a list of batches or another iterable of batches, not a "
                f"{type(loader).__name__}. Wrap a dataset in torch.utils.data.DataLoader."
            )
        self.data, self.fingerprint = loader, fingerprint(loader)
        self._is_fresh = makes_new_batches(loader)
        self._sources = self._SOURCES(loader, seed, share, even, replay)
        self._adjustments = self._sources.adjustments
        self._position = Position()
        self._batches: Batches | None = None
        self._pass: _Pass | None = None
        """That of the iterator which the position belongs to. Without one, the next goes on."""
        self._leaves_at: int | None = None
        """After how many batches the consumer has been seen to leave a pass for the next."""
        self._was_left = False
        """The position that was loaded is from after a `break`, which was taken for a pause."""
        self._difference: str | None = None
        """Why the data does not go on as it was saved, if it does not."""
        self._expected: list[str] = []
        """What the loaded position shows to be inexact, unless its first read tells more."""
        self._later: Mapping[str, Any] | None = None
        """The found state of a loaded position, as it was at the place that was read ahead to."""
        self._reports = True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "data":
            raise AttributeError(name)
        return getattr(self.data, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name[0] == "_" or name in ("data", "fingerprint") or hasattr(type(self), name)
        if is_own or not hasattr(vars(self).get("data"), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.data, name, value)

    @property
    def seed(self) -> int:
        """The seed that was given, drawn or restored."""
        return self._sources.seeds.order

    @property
    def epoch(self) -> int:
        """The epoch that the position is in, from 0."""
        return self._settled().epoch

    @property
    def position(self) -> int:
        """How many batches of this epoch this rank has been given."""
        return self._settled().batch

    @property
    def length(self) -> int | None:
        """This rank's batches in a whole epoch, or None where that is unknown."""
        return self._sources.length()

    @property
    def remaining(self) -> int | None:
        """This rank's batches left in this epoch, or None where only reading on can tell."""
        return self._sources.current.remaining(self._settled())

    @property
    def shared(self) -> bool:
        """Whether the data is divided among the ranks here, and so must be the same on each."""
        return bool(self._sources.shared)

    def __len__(self) -> int:
        if (length := self.length) is None:
            raise TypeError("The length of this data is unknown.")
        return length

    def __bool__(self) -> bool:
        return True

    # Passes

    def __iter__(self) -> Iterator[B]:
        if (earlier := self._pass) is not None and self._can_be_left():
            if not earlier.is_left:
                earlier.stood_at = self._frozen()
            self._leave()
        # After a restore, an empty rest lets the code that follows an epoch run, as it would have.
        may_roll = self._leaves_at is not None and self._position.batch > 0
        self._pass = own = _Pass(evaluates=not torch.is_grad_enabled())
        try:
            self._follow_the_script()
            batch = self._advance()
            if batch is _END and may_roll:
                self._follow_the_script()
                batch = self._advance()
            while batch is not _END:
                yield batch
                if self._pass is not own:
                    self._take_back(own)
                batch = self._advance()
            self._pass, self._leaves_at, self._was_left = None, None, False
        except GeneratorExit:
            own.is_left = True
            raise

    def _rest_of_epoch(self) -> Iterator[B]:
        """For a consumer that starts each epoch itself."""
        while True:
            epoch, batch = self._position.epoch, self._advance()
            # Its call of `set_epoch` is for this epoch, and it may leave the next to the loader.
            self._adjustments.forget_calls(epoch)
            if batch is _END:
                return
            yield batch

    def _follow_the_script(self) -> None:
        if self._position.batch == 0 and self._batches is None:
            self._sources.follow_the_script(self._position.epoch)

    def _keep_seeds(self, keeps: bool) -> None:
        """A run seeds the global generators itself, which must not count as the script's doing."""
        self._sources.keep_seeds(keeps)

    def _can_be_left(self) -> bool:
        """An iterator goes on after a `break`, in a plain loop too."""
        stream = self._sources.stream
        return self._position.batch > 0 and not (stream and stream.is_one_shot)

    def _settled(self) -> Position:
        """The position, which is the next epoch's start if a `break` is known to mean that."""
        own = self._pass
        is_left = own is not None and own.is_left and self._can_be_left()
        if is_left and own and (own.evaluates or self._position.batch == self._leaves_at):
            self._leave()
        return self._position

    def _leave(self) -> None:
        """The consumer wants no more of this pass."""
        (epoch, batch), self._pass = self._position[:2], None
        if self._was_left:
            self._was_left = False
            notify(
                "The data's position was saved after a `break`, and the first pass after the "
                "restart went on from there. If the script begins a new pass after each `break`, "
                "as it does now, that one differed from an unbroken run's."
            )
        if (epoch, batch) == (0, 1) and not self._sources.was_peeked_at and self.length != 1:
            # A look at one batch, as for its shape, must not cost the script an epoch.
            self.close()
            self._sources.after_a_peek()
            self._position = Position()
            return
        self._leaves_at = batch
        self._end_pass()

    def _end_pass(self) -> None:
        position = self._position
        self._adjustments.found.look()
        if self._sources.current.remaining(position) == 0:
            self._advance()
            return
        if self._batches is not None:
            self._batches.close()
        self._batches = None
        self._position = Position(position.epoch + 1, 0, self._sources.current.leave(position))

    def _take_back(self, own: _Pass) -> None:
        """An iterator goes on after another was used inside its loop, or after a restore."""
        if (other := self._pass) is not None and not other.is_left:
            other.stood_at = self._frozen()
        if own.stood_at is not None:
            self._move(own.stood_at)
            self._leaves_at = own.stood_at = None
        self._pass = own

    def _go_on_in_the_script(self) -> None:
        """After a load in the midst of a script, which has made its iterators again by then.

        Those stand for the saved one. So the next begins a new pass if the script drops them
        unread, or had dropped that one.
        """
        place, was_left, self._was_left = self._position[:2], self._was_left, False
        if not self._can_be_left():
            return

        def leave() -> None:
            is_unread = self._pass is None and self._position[:2] == place
            if is_unread and not any(one.alive for one in waiting):
                self._pass = _Pass(evaluates=False, is_left=True)

        holders = () if was_left else gc.get_referrers(self)
        waiting = [weakref.finalize(v, leave) for v in holders if type(v) is types.GeneratorType]
        if was_left:
            leave()

    def _advance(self) -> Any:
        """The next batch, or `_END` once the position has moved on to the next epoch."""
        self._catch_up()
        batch, cursor = self._read()
        drop_spare_normal()
        epoch, position, _, _ = self._position
        if batch is _END:
            epoch, position = epoch + 1, -1
        self._position = Position(epoch, position + 1, cursor)
        self._catch_up()
        return batch

    def _catch_up(self) -> None:
        if (later := self._later) is not None and [*self._position[:2]] >= later["place"]:
            self._later = None
            self._adjustments.found.assign(later["values"], later["read"])

    def _read(self) -> tuple[Any, Any]:
        """The next batch and the cursor after it, or `_END` and the next epoch's cursor."""
        adjustments, opens = self._adjustments, self._batches is None
        adjustments.found.before_a_read(opens=opens)
        adjustments.look(self._position.epoch)
        if self._batches is None:
            if adjustments.begin(self._position.epoch):
                self._sources.current.close()  # Workers that stay would go on setting it.
            self._is_fresh = makes_new_batches(self.data)
            self._batches = self._sources.open(self._position)
        try:
            with signals.reading:
                item = next(self._batches)
        except StopIteration as end:
            self._batches, item = None, (_END, end.value)
        except BaseException:
            self._pass = None  # The next iterator tries that batch again.
            self.close()
            raise
        finally:
            adjustments.note()
        if opens and (lost := adjustments.lost()):
            # The next batches may be the same as before, so a run's verdict may not tell of it.
            self._difference = lost
            notify(lost, of_this_rank=True)
        difference = self._sources.current.difference
        if self._expected:
            difference, self._expected = difference or " ".join(self._expected), []
        if difference is not None and self._difference is None:
            self._difference = difference
            if self._reports:
                notify(difference, of_this_rank=True)
        return item

    def _report_differences(self, reports: bool) -> None:
        """A run turns the notice off while its own verdict is to speak of the data."""
        self._reports = reports

    def _leave_out(self, patterns: Sequence[str]) -> None:
        """Save nothing at or below the paths that match, such as "dataset.cache"."""
        self._adjustments.found.leave_out(patterns)

    def _account(self) -> tuple[list[str], list[str]]:
        """The paths that a position holds unasked, and what will make a resume inexact."""
        paths, problems = self._adjustments.account()
        if isinstance(source := self._sources.current, IndexedSource):
            paths += source.state_in_workers
        return sorted(set(paths)), problems + unseeded_parts(self.data)

    # The position

    def _up_to_date(self, state: dict[str, Any]) -> dict[str, Any]:
        """An earlier position with what has changed since, for a consumer that has read ahead.

        Take that position just before reading on. A resume reads those batches as they were read
        then, and goes on with the state of now.
        """
        found = self._adjustments.found
        found.before_a_save(searches=True)
        if self._later is not None or not (now := found.state_dict()):
            return state
        later = {"place": [*self._position[:2]], "values": now["values"], "read": now["read"]}
        then = state["adjustments"]["found"]
        adjustments = state["adjustments"] | {"found": then | {"missing": now["missing"]}}
        return state | {"adjustments": adjustments, "later": later}

    def seek(self, epoch: int, position: int = 0) -> None:
        """Go to a place in the data. Nothing happens if the loader is there already.

        Args:
            epoch: The epoch, from 0.
            position: How many of its batches to pass over.
        """
        epoch, position = operator.index(epoch), operator.index(position)
        if epoch < 0 or position < 0:
            raise ValueError(f"Cannot seek to epoch {epoch}, batch {position}: both count from 0.")
        self._pass = self._leaves_at = None
        if (epoch, position) != self._position[:2]:
            self._move(Position(epoch, position))
        self._catch_up()

    def state_dict(self) -> dict[str, Any]:
        position = self._settled()
        self._adjustments.found.before_a_save()
        self._adjustments.look(position.epoch)
        with signals.reading:
            cursor = self._sources.current.freeze_cursor(position.cursor)
        self._adjustments.note()
        return {
            "epoch": position.epoch,
            "position": position.batch,
            "kind": self._sources.kind,
            "mark": cursor,
            **self._sources.state_dict(),
            "reseeding": self._sources.reseeding_state(),
            "fingerprint": dict(self.fingerprint),
            "adjustments": self._adjustments.state_dict(),
            "later": self._later,
            "workers": self._workers(),
            "leaves_at": self._leaves_at,
            "left": self._pass is not None and self._pass.is_left and self._can_be_left(),
        }

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go to a saved position.

        Args:
            state: What `state_dict` gave on this rank, or the list of every rank's.
        """
        if not isinstance(state, Mapping):
            process, processes = self._sources.process
            state = state[process if len(state) == processes else 0]
        if missing := _REQUIRED - state.keys():
            raise ValueError(
                f"This is not the state of a ResumableLoader: it lacks {sorted(missing)}."
            )
        self._adopt_seeds(state)
        self._sources.load_reseeding(state.get("reseeding"))
        position = position_in(state, self._sources, self.fingerprint)
        self._move(for_these_ranks(position, state, self._sources))
        in_mid_pass = position.batch > 0 and position.comparable
        adjustments = state.get("adjustments", {})
        same_ranks = state["ranks"] == self._sources.share.ranks
        self._adjustments.load_state_dict(
            adjustments, in_mid_pass=in_mid_pass, same_ranks=same_ranks
        )
        self._later = state.get("later") if same_ranks else None
        self._catch_up()
        self._expected = unseeded_parts(self.data)
        moved = adjustments.get("found", {}).get("moved")
        can_go_on = (
            state.get("workers") == self._workers() and self._adjustments.found.holds_reading
        )
        if moved and not can_go_on:
            self._expected.append(
                f"Reading changes {some(moved, 3)}, and the data is now read by other processes, "
                "so the batches differ from an unbroken run's."
            )
        self._leaves_at = state.get("leaves_at", 0 if state.get("stops_early") else None)
        self._was_left = state.get("left", False)

    def close(self) -> None:
        """End the workers. The position stays, and iterating starts new ones."""
        self._position = self._frozen()
        batches, self._batches = self._batches, None
        try:
            if batches is not None:
                batches.close()
        finally:
            self._sources.current.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _indices(self, epoch: int, batch: int) -> list[Any] | None:
        """The dataset's indices of a recent batch, where it has any."""
        source = self._sources.current
        return source.indices(epoch, batch) if isinstance(source, IndexedSource) else None

    def _shared_digest(self) -> int | None:
        """That of the latest round, for a stream that is divided because it began alike."""
        source = self._sources.current
        is_guess = self._sources.is_compared and self.shared
        return source.latest if is_guess and isinstance(source, StreamSource) else None

    def _adopt_seeds(self, state: Mapping[str, Any]) -> None:
        self._sources.adopt(state, self.close)

    def _workers(self) -> int:
        return self.data.num_workers if isinstance(self.data, DataLoader) else 0

    def _frozen(self) -> Position:
        self._adjustments.found.look()
        cursor = self._sources.current.freeze_cursor(self._position.cursor, reads=False)
        return self._position._replace(cursor=cursor)

    def _move(self, position: Position) -> None:
        # At an epoch's end there is nothing to throw away, and persistent workers can stay.
        if self._batches is not None and self._sources.current.remaining(self._position) == 0:
            self._advance()
        if self._batches is not None:
            self.close()
        self._position, self._pass, self._difference = position, None, None


class TurnTakingLoader(ResumableLoader[Any]):
    """One process's batches, of which each rank loads every so many, and gets `ELSEWHERE` for the
    others. Its position is the same on all ranks, and for any number of them.
    """

    _SOURCES = TurnTakingSources

    def __init__(self, data: Iterable[Any], seed: int | None) -> None:
        share = None
        if isinstance(data, ResumableLoader):
            seed, share, data = data._sources.given_seed, data._sources.given_share, data.data
        super().__init__(data, seed, share=share)
