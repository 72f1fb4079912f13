"""Passes over data, in groups of batches of which every rank has the same number."""

import copy
import math
from collections import UserDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch

from loops.batches import on_device, to_device
from loops.data.comparison import differs_between_ranks
from loops.data.indexed import ELSEWHERE
from loops.data.loader import ResumableLoader
from loops.runtime.nested import copy_of
from loops.runtime.ranks import RankGroup


class MicroBatches(NamedTuple):
    """The batches of one step on this rank."""

    batches: list[Any]
    real: int
    """The batches after these are fillers, which keep this rank in step with the others."""
    place: tuple[int, int] = (0, 0)
    """The number of the pass, and that of the first batch in it."""
    numbers: Sequence[int] = ()
    """Those of the real batches in the pass."""
    total: int = 0
    """Where the ranks take turns, how many batches they have together."""

    def again(self) -> "MicroBatches":
        """For another pass over these batches. Call this before the first."""
        return MicroBatches(list(map(_own_container, self.batches)), *self[1:])


def _own_container(batch: Any) -> Any:
    """A loss may take entries out of its batch, as with `batch.pop("labels")`."""
    if type(batch) in (dict, list):
        return batch.copy()
    return copy.copy(batch) if isinstance(batch, UserDict) else batch


class BatchStream:
    """Gives a loader's batches on the device, pass by pass, with the ranks kept in step."""

    def __init__(
        self,
        name: str,
        data: Iterable[Any],
        seed: int | None,
        device: torch.device,
        ranks: RankGroup,
    ) -> None:
        self.loader: ResumableLoader[Any] = (
            data if isinstance(data, ResumableLoader) else ResumableLoader(data, seed, even=False)
        )
        self.one_shot = isinstance(data, Iterator)
        self._name, self._device, self._ranks = name, device, ranks
        self._batches: Iterator[Any] | None = None
        self._pass = -1
        self.groups = 0
        """How many groups this pass has given."""
        self.latest = MicroBatches([], 0)
        self.bookmark: dict[str, Any] | None = None
        """Where training stopped, while the batch-norm pass uses the data."""
        length = self.loader.length
        longest, unknown = ranks.max(length or 0, length is None)
        self.length = None if unknown else int(longest)
        if self.length == 0:
            raise self._empty()
        differs = self.loader.fingerprint != ranks.broadcast(self.loader.fingerprint)
        if ranks.max(self.loader.shared and differs)[0]:
            raise differs_between_ranks(f"{name} data")
        if name == "training" and data is self.loader:
            self.loader._follow_the_script()
        self.loader._keep_seeds(True)

    def _empty(self) -> ValueError:
        return ValueError(
            f"The {self._name} data gives no batch. It is empty, or has fewer samples than a "
            "batch and drop_last=True."
        )

    def start_pass(self, number: int | None = None, *, goes_on: bool = False) -> None:
        """Go to the start of the next pass, or of the one with that number, or else just go on."""
        if goes_on and self.loader.epoch == self._pass:
            self.groups = 0
            return
        self._pass = self._pass + 1 if number is None else number
        self._batches, self.groups = None, 0
        self.loader.seek(self._pass)

    def at_end(self) -> bool:
        """Whether the pass is known to be over, without reading from it."""
        loader = self.loader
        left = 0 if loader.epoch != self._pass else loader.remaining
        return not self._ranks.max(left != 0)[0]

    def take(self, count: int) -> MicroBatches | None:
        """Up to `count` batches, or None at the end of the pass."""
        batches: list[Any] = []
        place = self._pass, self.loader.position
        if self.loader.epoch == self._pass:
            if self._batches is None:
                self._batches = on_device(self.loader, self._device)
            for batch in islice(self._batches, count):
                is_safe = self.loader._is_fresh or len(batches) == count - 1
                batches.append(batch if is_safe else copy_of(batch))
        group = self._grouped(batches, place)
        if group.batches or group.total:
            self.groups, self.latest = self.groups + 1, group.again()
            return group
        if self.groups == 0:
            raise self._empty()
        return None

    def take_round(self, most: float = math.inf) -> MicroBatches | None:
        """A batch for each rank, until the pass has given `most` groups."""
        return self.take(1) if self.groups < most else None

    def _grouped(self, batches: list[Any], place: tuple[int, int]) -> MicroBatches:
        evened = batches if self._ranks.size == 1 else self._evened(batches)
        return MicroBatches(evened, len(batches), place, range(place[1], place[1] + len(batches)))

    def _require_the_same(self, digest: int) -> None:
        highest, negated_lowest = self._ranks.max(digest >> 12, -(digest >> 12))
        if highest != -negated_lowest:
            raise ValueError(
                f"The {self._name} stream began with the same batch on all ranks, so it is divided "
                "among them, but it now differs between them. If it divides itself, pass "
                "loops.ResumableLoader(loader, share=False). Otherwise seed it alike on all ranks."
            )

    def _evened(self, batches: list[Any]) -> list[Any]:
        if (latest := self.loader._shared_digest()) is not None:
            self._require_the_same(latest)
        counts = self._ranks.each(len(batches))
        most = max(counts)
        filler = batches[-1] if batches else None
        if most > 0 == min(counts):
            # Not a batch that this rank had earlier, which it would lack after a restart.
            lender = counts.index(most)
            lent = to_device(filler, "cpu") if self._ranks.rank == lender else None
            lent = self._ranks.broadcast(lent, lender)
            filler = filler if batches else to_device(lent, self._device)
        return batches + [_own_container(filler) for _ in range(most - len(batches))]

    def state_dict(self) -> dict[str, Any]:
        return {"pass": self._pass, "groups": self.groups, "loader": self.loader.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batches = None
        self._pass, self.groups = state["pass"], state["groups"]
        self.loader.load_state_dict(state["loader"])

    def back_to_bookmark(self) -> None:
        bookmark, self.bookmark = self.bookmark, None
        if bookmark is not None:
            self.load_state_dict(bookmark)

    def close(self) -> None:
        self._batches = None
        self.loader._keep_seeds(False)
        self.loader.close()


class TurnTakingStream(BatchStream):
    """For a `TurnTakingLoader`: a group is the same batches on any number of ranks."""

    def take_round(self, most: float = math.inf) -> MicroBatches | None:
        count = int(min(self._ranks.size, most - self.groups))
        if count <= 0 or (group := self.take(count)) is None:
            return None
        self.groups += group.total - 1  # As one process counts them.
        return group

    def _grouped(self, batches: list[Any], place: tuple[int, int]) -> MicroBatches:
        own = {n: batch for n, batch in enumerate(batches, place[1]) if batch is not ELSEWHERE}
        return MicroBatches(list(own.values()), len(own), place, list(own), len(batches))
