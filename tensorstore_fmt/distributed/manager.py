"""A directory of checkpoints that all ranks write together, and how those ranks agree."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import msgpack
import torch.distributed as dist

from ..checkpoints import Checkpoints
from ..checkpoints.retention import Retention
from ..errors import CorruptFile, Error, Mismatch
from ..format.descriptors import Compress
from ..format.tree import KeyPath
from ..frameworks import new_gloo_group
from ..runtime import gc_pause
from ..storage import Location
from .planning import Planner, ShardedSave

Result = TypeVar("Result")

_left_to_the_parent: list[Any] = []


class ShardedCheckpoints(Checkpoints):
    """`Checkpoints` for a distributed job. All ranks make every call but `steps` and `path`.

    Trees may hold DTensors and `PerRank` values. Everything else is expected to be the same on all
    ranks, and a tensor that is not is stored for each. An error on one rank is raised on all. A
    function given to `read` must not wait for other ranks, which may have met damage and left it.

    Args:
        directory, keep_last, keep_every_hours, compress, incremental, readonly: As for
            `Checkpoints`.
        group: A gloo group that nothing else uses, if only some of the job's ranks take part.
    """

    def __init__(
        self,
        directory: Location,
        keep_last: int = 5,
        keep_every_hours: float | None = None,
        compress: Compress = False,
        incremental: bool = False,
        readonly: bool = False,
        *,
        group: Any = None,
    ) -> None:
        retention = Retention(keep_last, keep_every_hours)
        self._open(directory, retention, compress, incremental, readonly, RankCoordinator(group))

    @property
    def differing_replicas(self) -> frozenset[KeyPath]:
        """The paths at which a save has found this rank's tensor to differ from another rank's."""
        return self._coordinator.differing_replicas


class RankCoordinator:
    """The `Coordinator` of a job's ranks. It has its own group, to talk while training does."""

    def __init__(self, group: Any = None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise Error(
                "ShardedCheckpoints needs torch.distributed.init_process_group to have been "
                "called. In one plain process, tsf.Checkpoints opens the same directory."
            )
        self._owns_group = group is None
        self._group: Any = new_gloo_group() if group is None else group
        if "gloo" not in dist.get_backend(self._group):
            raise ValueError("group must be a gloo group: dist.new_group(ranks, backend='gloo').")
        self._index, self._size = self.rank = (
            dist.get_rank(self._group),
            dist.get_world_size(self._group),
        )
        self._planner = Planner(self._index)
        self._unusable: str | None = None
        self._process = os.getpid()
        self._call, self._exchanges = "", 0

    @property
    def differing_replicas(self) -> frozenset[KeyPath]:
        return frozenset(self._planner.differing)

    def begin(self, call: str) -> None:
        self._call, self._exchanges = call, 0

    def plan(
        self, step: int, tag: str | None, tree: Any, metadata: Mapping[Any, Any] | None
    ) -> ShardedSave:
        return self._planner.plan(self.gather_decide_scatter, step, tag, tree, metadata)

    def gather_decide_scatter(
        self, work: Callable[[], Any], decide: Callable[[list[Any]], Sequence[Any]]
    ) -> Any:
        """Rank 0 gets every rank's result, and decides on a reply for each.

        Both are plain values, and lists arrive as tuples.
        """
        own: BaseException | None = None
        self._exchanges += 1
        place = self._call, self._exchanges
        try:
            message = _pack((place, None, work()))
        except BaseException as error:
            own, message = error, _pack((place, _describe(error, self._index), None))
        replies = []
        if messages := self._gather(message):
            places, failures, results = zip(*_unpack_all(messages), strict=True)
            # Damage makes a load fall back, which must not hide another kind of error.
            verdict = min(filter(None, failures), key=lambda failure: failure[0], default=None)
            if len(set(places)) > 1:
                verdict = _describe(own := _different_calls(places), 0)
            if verdict is None:
                try:
                    replies = [_pack((None, reply)) for reply in decide(list(results))]
                except BaseException as error:
                    own, verdict = error, _describe(error, 0)
            replies = replies or [_pack((verdict, None))] * self._size
        verdict, reply = _unpack(self._scatter(replies))
        if verdict is None:
            return reply
        try:
            if own is not None and (
                _describe(own, self._index)[1] == verdict[1] or not isinstance(own, Exception)
            ):
                raise own
            raise _rebuild(*verdict[1:]) from own
        finally:
            del own  # No cycle keeps the error's frames and buffers alive.

    def lead(self, work: Callable[[], Result]) -> Result:
        result: Result = self.gather_decide_scatter(lambda: None, lambda _: [work()] * self._size)
        return result

    def each(self, work: Callable[[], Result]) -> Result:
        results: list[Result] = []
        self.gather_decide_scatter(lambda: results.append(work()), lambda nothing: nothing)
        return results.pop()

    def gather(self, work: Callable[[], Any], then: Callable[[list[Any]], None]) -> None:
        @gc_pause.paused  # A manifest can have a million shards.
        def decide(results: list[Any]) -> list[None]:
            then(results)
            return [None] * self._size

        self.gather_decide_scatter(work, decide)

    def max(self, number: Callable[[], int]) -> int:
        return int(self.gather_decide_scatter(number, lambda found: [max(found)] * self._size))

    def close(self) -> None:
        group, self._group = self._group, None
        self._unusable = "These checkpoints have been closed."
        # A forked child has none of the group's threads, and would wait for them for ever.
        if os.getpid() != self._process:
            _left_to_the_parent.append(group)
        elif group is not None and self._owns_group and dist.is_initialized():
            with suppress(ValueError):  # It went with an earlier default group.
                dist.destroy_process_group(group)

    def _gather(self, message: bytes) -> list[Any]:
        messages = [None] * self._size if self._index == 0 else None
        with self._talking():
            dist.gather_object(message, messages, group=self._group, group_dst=0)
        return messages or []

    def _scatter(self, replies: list[bytes]) -> Any:
        reply = [None]
        with self._talking():
            dist.scatter_object_list(reply, replies or None, group=self._group, group_src=0)
        return reply[0]

    @contextmanager
    def _talking(self) -> Iterator[None]:
        if self._unusable is not None:
            raise Error(self._unusable)
        # After a broken exchange, the next one could be paired with the rest of this one.
        self._unusable = "The ranks lost contact earlier. Start the job again."
        try:
            yield
        except RuntimeError as error:
            raise Error(
                f"Rank {self._index} lost contact with another rank, which has died, has not made "
                "the same call, or has taken longer than the job's timeout. Checkpoints that were "
                "committed are whole."
            ) from error
        self._unusable = None


def _different_calls(places: Sequence[tuple[str, int]]) -> Mismatch:
    rank = next(rank for rank, place in enumerate(places) if place != places[0])
    ours, theirs = places[0][0], places[rank][0]
    return Mismatch(
        f"Rank 0 is in {ours}, and rank {rank} in {'another ' * (ours == theirs)}{theirs}. All "
        "ranks must make the same calls, in the same order."
    )


def _pack(value: Any) -> bytes:
    data: bytes = msgpack.packb(value, unicode_errors="backslashreplace")
    return data


def _unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, use_list=False)


@gc_pause.paused
def _unpack_all(messages: list[bytes]) -> list[Any]:
    return list(map(_unpack, messages))


def _describe(error: BaseException, rank: int) -> tuple[Any, ...]:
    kind = type(error)
    code = error.errno if isinstance(error, OSError) and type(error.errno) is int else None
    text = str(error).removeprefix(f"[Errno {code}] ")
    return isinstance(error, CorruptFile), (kind.__module__, kind.__name__), code, text, rank


def _rebuild(names: tuple[str, str], code: int | None, text: str, rank: int) -> Exception:
    """Another rank's error in the same class, so that all ranks take the same `except` branch."""
    kind = getattr(sys.modules.get(names[0]), names[1], None)
    if isinstance(kind, type) and issubclass(kind, Exception):
        with suppress(Exception):
            message = f"On rank {rank}: {text}"
            return kind(message) if code is None else kind(code, message)
    return Error(f"On rank {rank}: {names[1]}: {text}")
