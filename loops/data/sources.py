"""The source for a loader's kind of data, with its seeds and its division among the ranks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from loops.data import hugging_face
from loops.data.adjustments import Adjustments
from loops.data.comparison import Comparison, together
from loops.data.indexed import IndexedSource
from loops.data.order import Order, sampler_of
from loops.data.seeding import DataSeeds, PassSeeds, Reseeding, draws_nothing, fixed_in_workers
from loops.data.source import (
    Batches,
    BatchSource,
    Position,
    RankSlice,
    Stateful,
    can_be_rebuilt,
    fingerprint,
    knows_its_rank,
    makes_new_batches,
    samplers_of,
)
from loops.data.stream import Stream
from loops.data.stream_source import StreamSource
from loops.data.workers import unchanged
from loops.runtime.digests import digest


class Sources:
    """Holds one loader's `current` source, and makes a new one whenever its first seeds change."""

    divides_anew = True
    """Whether a `DistributedSampler`'s data is divided here, where no sample need be repeated."""

    def __init__(
        self, given: Any, seed: int | None, share: bool | None, even: bool, replay: bool | None
    ) -> None:
        self.given_seed, self.given_share, self._given = seed, share, given
        self._data: Any = given
        if isinstance(given, Sequence) and not isinstance(given, Stateful):
            self._data = DataLoader(self._data, batch_size=None, collate_fn=unchanged)
        self._loader = loader = self._data if can_be_rebuilt(self._data) else None
        self._dataset: Any = given if loader is None else loader.dataset
        self.stream: Stream | None = None
        if loader is None or isinstance(self._dataset, IterableDataset):
            self.stream = self._stream(replay)
        self.kind = "indexed" if self.stream is None else "stream"
        self.adjustments = Adjustments(self._data)
        distributed = dist.is_available() and dist.is_initialized()
        self.process = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        self.share = RankSlice(*self.process, even)
        self._reseeding = Reseeding(given) if seed is None and not draws_nothing(given) else None
        """None where the passes do not follow the script's seeding."""
        self._keeps_seeds = False
        self.seeds = DataSeeds.of(given, seed)
        self._draws_its_own = False
        """The ranks have the same data, and each takes a random sample of it."""
        self.was_peeked_at = False
        """Its first epoch was begun again after one batch, under other seeds."""
        self.is_compared = False
        """It is a stream whose first batches on the ranks decide whether it is shared."""
        stay = loader is not None and loader.persistent_workers
        self._passes = PassSeeds(self.seeds, [], None if seed is None else [], stay)
        self.shared = self._decide_sharing(share)
        """None until the first batch, where that cannot be read twice."""
        self._renew()

    def length(self) -> int | None:
        return None if self.shared is None else self.current.length()

    def keep_seeds(self, keeps: bool) -> None:
        """Stop following the script's seeding, or begin to again."""
        self._keeps_seeds = keeps

    def reseeding_state(self) -> list[int | None] | None:
        return self._reseeding.state_dict() if self._reseeding and not self._keeps_seeds else None

    def load_reseeding(self, state: Sequence[Any] | None) -> None:
        if self._reseeding is None or self._keeps_seeds:
            return
        if state is None:
            self._reseeding = None
        else:
            self._reseeding.load_state_dict(state)

    def follow_the_script(self, epoch: int) -> None:
        """Take new seeds for a pass that begins, if the script has seeded a generator."""
        if self._reseeding is None or self._keeps_seeds or self._must_draw_alike():
            return
        if epoch and self.stream and self._passes.workers_stay:
            return  # They go on with the seeds that they began with, as a plain loader's do.
        if found := self._reseeding.seeds_after(*self._passes.at(epoch)):
            found = found.others("rank", self.share.rank) if self._draws_its_own else found
            earlier = [one for one in self._passes.reseeds if one[0] < epoch]
            self._passes.reseeds = [*earlier, (epoch, found)]

    def _must_draw_alike(self) -> bool:
        """Whether the ranks rely on having the same seeds."""
        if self.stream is None and type(sampler_of(self._data)) is DistributedSampler:
            return False
        return self.process[1] > 1 and (self.shared is not False or self.is_compared)

    def open(self, position: Position) -> Batches:
        if self._passes.of_workers is None:
            loader = self._loader
            may_fix = loader is not None and loader.num_workers and loader.worker_init_fn
            is_tried = may_fix and not (self.stream and self._must_draw_alike())
            self._passes.of_workers = fixed_in_workers(self._data) if is_tried else []
        if self.shared is not None:
            return self.current.open(position)

        def is_shared(first: Any) -> bool:
            with together() as ranks:
                self.shared = ranks.agree_on(digest(first))
            return self.shared

        assert isinstance(self.current, StreamSource)
        return self.current.open(position, is_shared)

    def after_a_peek(self) -> None:
        self.was_peeked_at = True
        self._passes.reseeds = [(epoch, one.others("again")) for epoch, one in self._passes.reseeds]
        self._renew()

    def state_dict(self) -> dict[str, Any]:
        return {
            "seed": self.seeds.order,
            "seeds": list(self.seeds),
            "reseeds": [[epoch, *one] for epoch, one in self._passes.reseeds],
            "of_workers": self._passes.of_workers,
            "peeked": self.was_peeked_at,
            "ranks": self.share.ranks,
            "shared": self.shared,
            "compared": self.is_compared,
        }

    def adopt(self, state: Mapping[str, Any], close: Callable[[], None]) -> None:
        """Take on the seeds of a saved position. It calls `close` before it replaces the source."""
        before, basis = self.state_dict(), (self.seeds, self.shared, self.is_compared)
        # On another number of ranks all get rank 0's state, and these need seeds of their own.
        needs_own = self.given_share is False and state["ranks"] != self.share.ranks
        if self.given_seed in (None, state["seed"]) and not needs_own:
            self.seeds = DataSeeds(*state.get("seeds", [state["seed"]] * 3))
            reseeds = state.get("reseeds", ())
            self._passes.reseeds = [(one[0], DataSeeds(*one[1:])) for one in reseeds]
            self._passes.of_workers = state.get("of_workers", [])
        if self.is_compared and state["shared"] is not None:
            self.shared = state["shared"] if self.shared is None else self.shared
            self.is_compared = self.shared or state.get("compared", False)
        self.was_peeked_at = state.get("peeked", False)
        if self.state_dict() != before:
            close()
        is_same = basis == (self.seeds, self.shared, self.is_compared)
        if not is_same or self.was_peeked_at != before["peeked"]:
            self._renew()

    def _stream(self, replay: bool | None) -> Stream:
        if not replay:
            hugging_face.keep_shuffle_buffers(self._dataset)
        loader, is_fresh = self._loader, makes_new_batches(self._given)
        if loader is None:
            return Stream(self._dataset, None, False, unchanged, replay, is_fresh)
        batching = loader.batch_size, loader.drop_last, loader.collate_fn
        return Stream(self._dataset, *batching, replay, is_fresh)

    def _renew(self) -> None:
        seeds = self.seeds.others("again") if self.was_peeked_at else self.seeds
        seeds = seeds.others("rank", self.share.rank) if self._draws_its_own else seeds
        self._passes.first = seeds
        self.current = self._make(self._passes, self.share, bool(self.shared), self._turn())

    def _turn(self) -> tuple[int, int]:
        return 0, 1

    def _make(
        self, seeds: PassSeeds, share: RankSlice, shared: bool, turn: tuple[int, int]
    ) -> BatchSource:
        given = seeds, self.adjustments, share, shared
        if self.stream is None:
            return IndexedSource(self._data, self._order(seeds), *given, turn)
        return StreamSource(self.stream, self._loader, *given, self.is_compared)

    def _order(self, seeds: PassSeeds) -> Order:
        return Order(self._data, seeds, self.adjustments, of_all_ranks=self.divides_anew)

    def _divides_itself(self) -> bool:
        is_split = hugging_face.is_split_by_node(self._dataset)
        return is_split or knows_its_rank(samplers_of(self._data))

    def _decide_sharing(self, share: bool | None) -> bool | None:
        """This also gives all ranks the seeds of rank 0, unless each is to have its own."""
        sampler = None if self.stream else sampler_of(self._data)
        if self.divides_anew and type(sampler) is DistributedSampler:
            self.share = RankSlice(sampler.rank, sampler.num_replicas, self.share.even)
            return True
        if share is False or self.process[1] == 1:
            return not (self.stream or self._divides_itself()) if share is None else share
        share = False if share is None and self._divides_itself() else share
        if share is not None and self.given_seed is not None:
            return share
        with together() as ranks:
            own, common = self.seeds, ranks.broadcast(self.seeds)
            self.seeds = common if self.given_seed is None else own
            if share is not None:
                return share
            alone = RankSlice(0, 1, False)
            found = Comparison(
                ranks,
                self._loader,
                self.adjustments,
                PassSeeds(self.seeds),
                lambda seeds, turn: self._make(seeds, alone, True, turn),
                self._order,
            )
            self.is_compared = self.stream is not None
            shared = (
                found.of_stream() if self.stream else found.of_indexed(fingerprint(self._given))
            )
            may_be_own = shared and self.divides_anew and not ranks.agree_on(own[:3])
            if may_be_own and found.is_a_random_sample(PassSeeds(own), self.stream is not None):
                self._draws_its_own, self.is_compared = True, False
                return False
            return shared


class TurnTakingSources(Sources):
    """For `global_accumulate`: one process's batches, of which each rank loads every so many."""

    divides_anew = False

    def _decide_sharing(self, share: bool | None) -> bool:
        if self.stream is not None:
            raise ValueError(
                "global_accumulate loads each micro-batch by its position, and this data "
                f"({type(self._dataset).__name__}) can only be read from front to back. Give a "
                "plain DataLoader of a dataset with __getitem__ and __len__, or a list of batches, "
                "or use accumulate=."
            )
        if share is False or self._divides_itself() or not super()._decide_sharing(share):
            raise ValueError(
                "global_accumulate divides the data among the ranks itself, and this data is tied "
                "to a rank, by its samples, its sampler or share=False. Give every rank a "
                "DataLoader of the whole dataset, with shuffle=True in place of a "
                "DistributedSampler."
            )
        self.share = RankSlice(0, 1, False)
        self.adjustments.found.holds_reading = self.process[1] == 1
        return True

    def _turn(self) -> tuple[int, int]:
        return self.process
