"""Accelerate's prepared loaders with a position, for its own scripts and for Transformers.

Their own code still moves, divides and marks the batches. It reads them from a `Passes`, and reads
ahead to find the last one, so the position is noted before each further read.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, SeedableRandomSampler
from accelerate.utils import send_to_device, synchronize_rng_states

from loops.data.passes import Passes
from loops.data.source import can_be_rebuilt, samplers_of
from loops.integrations import stateful


class _ReadAhead(Passes):
    """Notes the position after each of the prepared loader's batches, which takes `reads` reads."""

    def __init__(self, data: Any, seed: int | None, number: int, reads: int) -> None:
        super().__init__(data, seed, number)
        self.reads = reads
        self.positions: deque[dict[str, Any]] = deque()

    def _batches(self, token: object) -> Iterator[Any]:
        self.positions.clear()
        for count, batch in enumerate(super()._batches(token), 1):
            yield batch
            if count % self.reads == 0:
                self.positions.append(self.state_dict())

    def _draw_as_torch_does(self) -> None:
        # A stateful loader makes its first iterator, and that draw, when it is prepared.
        if getattr(self.data, "_initial_iter_for_state_dict", False) and not self._started_before:
            self._started_before = True
        else:
            super()._draw_as_torch_does()


class PreparedLoader:
    """What `prepare` gives, with `state_dict` and `load_state_dict`. Make one with `resumable`."""

    stock: Any
    passes: _ReadAhead
    watcher: Any
    """Its `batches` takes the loader and each of its passes, and gives what the script gets."""
    given: int
    """How many batches of this pass it has given."""
    _position: dict[str, Any] | None
    _first: Any
    _cut_first: bool
    dataset: Any
    _on_guess: Callable[[], object] | None = None
    """Set while it was restored to the end of a pass, and the script has not said which is next."""
    end_of_dataloader: bool
    rng_types: Any

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.stock.__class__

    @property
    def iteration(self) -> int:
        """A script that reads this goes on in that epoch, even if no batch of it is left."""
        self._on_guess = None
        return int(vars(self)["iteration"])

    @iteration.setter
    def iteration(self, epoch: int) -> None:
        vars(self)["iteration"] = epoch

    def __reduce__(self) -> Any:
        return self.stock.__reduce__()

    def __iter__(self) -> Iterator[Any]:
        return self._pass() if self.watcher is None else self.watcher.batches(self, self._pass())

    def _pass(self) -> Iterator[Any]:
        passes = self.passes
        if read := stateful.take_loaded_position(passes.data):
            self.skip(read // passes.reads)
        if (on_guess := self._on_guess) is not None:
            self.end_pass()  # The pass is a full one, as with Accelerate's own loader.
            on_guess()
        if not passes.goes_on:
            self.end_pass()
            # This comes before the seed is taken from the sampler's generator.
            if rng_types := vars(self.stock).get("rng_types"):
                synchronize_rng_states(rng_types, self.stock.synchronized_generator)
        if not (passes.goes_on and self.end_of_dataloader):
            self.iteration, self._cut_first = passes.epoch, False
            for batch in super().__iter__():  # type: ignore[misc]
                # Only rank 0 reads what it dispatches.
                passes.under_way, passes.goes_on, self.given = True, False, self.given + 1
                is_behind = passes.positions and not self.end_of_dataloader
                self._position = passes.positions.popleft() if is_behind else None
                self._tell_stock(self._position)
                yield batch
        self.end_pass()

    def tell_of_a_guess(self, tell: Callable[[], object]) -> None:
        """Have `tell` called if the next pass begins before the script has said which it is."""
        self._on_guess = tell

    def end_pass(self) -> None:
        self.passes.end_pass()
        self._on_guess = None
        self.given, self._position, self._first = 0, None, None
        self.iteration = self.passes.epoch
        self._tell_stock()

    def _tell_stock(self, position: dict[str, Any] | None = None) -> None:
        """Accelerate saves a stateful loader's state, from which the stock class can go on."""
        if not self.stock.use_stateful_dataloader:
            return
        data = self.passes.data
        state = stateful.state_after(
            vars(self)["dl_state_dict"],
            self.given * self.passes.reads,
            data.batch_size or getattr(data.batch_sampler, "batch_size", 1),
            is_finished=self.end_of_dataloader if self.given else self.passes.epoch > 0,
        )
        self.stock.dl_state_dict = stateful.with_stream(state, position and position["loader"])

    def set_epoch(self, epoch: int) -> None:
        self._on_guess = None
        if epoch != self.passes.next_epoch:
            self.end_pass()
            self.passes.set_epoch(epoch)
        if self._has_self_seeding_sampler():
            self.iteration = epoch
        else:
            super().set_epoch(epoch)  # type: ignore[misc]

    def _has_self_seeding_sampler(self) -> bool:
        """Whether it has TRL's sampler, which seeds its generator when it first hears of an epoch.

        The pass seeds that generator and then sets the epoch, so for the sampler's own order to
        hold, that call must be the first.
        """
        kinds = (kind for one in samplers_of(self.passes.data) for kind in type(one).__mro__)
        return can_be_rebuilt(self.passes.data) and any(
            kind.__name__ == "RepeatSampler" for kind in kinds
        )

    def skip(self, batches: int) -> None:
        """Make the next iterator begin after this many batches, unless it does already."""
        self._on_guess = None
        if self.passes.goes_on and batches == self.given:
            return
        if not self.passes.goes_on or (self.end_of_dataloader and not batches):
            self.end_pass()
        if batches or self.passes.goes_on:
            self.passes.skip(batches * self.passes.reads)
            self.given, self._position = batches, None
            self.end_of_dataloader = self.passes.loader.length is not None and batches >= len(
                self.stock
            )
            self._tell_stock()

    def state_dict(self) -> dict[str, Any]:
        before = self._position
        return {
            "feed": self.passes.up_to_date(before) if before else self.passes.state_dict(),
            "given": self.given,
            "ended": bool(self.given) and self.end_of_dataloader,
            "first": self._first,
            "sampler_seeds": [one.initial_seed for one in self._seedable()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for sampler, seed in zip(self._seedable(), state["sampler_seeds"], strict=False):
            sampler.initial_seed = seed
        self.passes.load_state_dict(state["feed"])
        self.given, self.end_of_dataloader = state["given"], state["ended"]
        self._position, self._first, self.iteration = None, state["first"], self.passes.epoch
        self._tell_stock(state["feed"] if self.given and not self.end_of_dataloader else None)

    def _seedable(self) -> list[Any]:
        """Such a sampler takes torch's seed, which differs at each start unless it is set."""
        return [
            one for one in samplers_of(self.passes.data) if isinstance(one, SeedableRandomSampler)
        ]

    def _update_state_dict(self) -> None:
        """Accelerate would ask a stateful loader for its state after every batch."""


class _Shard(PreparedLoader, DataLoaderShard):  # type: ignore[misc]
    pass


class _Dispatcher(PreparedLoader, DataLoaderDispatcher):  # type: ignore[misc]
    def slice_fn(self, batch: Any, part: slice, **ranks: int) -> Any:
        """The first cut of a pass is kept to fill up its last batch, so a resume needs it too."""
        cut = self.stock.slice_fn(batch, part, **ranks)
        if self._cut_first or self._drop_last or ranks["num_processes"] == 1:
            return cut
        self._cut_first, self._first = True, cut if self._first is None else self._first
        return send_to_device(self._first, self.state.device)


def resumable(stock: Any, seed: int | None, number: int = 0, watcher: Any = None) -> PreparedLoader:
    """A twin of a prepared loader, which is left as it is."""
    dispatches = isinstance(stock, DataLoaderDispatcher)
    reads = stock.state.num_processes if dispatches and not stock.split_batches else 1
    twin: PreparedLoader = object.__new__(_Dispatcher if dispatches else _Shard)
    passes = _ReadAhead(stock.base_dataloader, seed, number, reads)
    own = {"stock": stock, "passes": passes, "base_dataloader": passes, "rng_types": None}
    vars(twin).update({name: value for name, value in vars(stock).items() if name != "slice_fn"})
    vars(twin).update(own, watcher=watcher)
    twin.end_pass()
    return twin


def is_prepared(loader: object) -> bool:
    return isinstance(loader, DataLoaderShard | DataLoaderDispatcher)
