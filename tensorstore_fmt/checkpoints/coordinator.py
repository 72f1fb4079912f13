"""What `Checkpoints` needs of the processes that share a directory, and the case of just one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from .. import frameworks
from ..format.encoding import EncodedTree, encode_tree
from ..format.tensors import Reference, Source
from .history import Entry, checked_step
from .incremental import DataFiles

Result = TypeVar("Result")
Sources = Sequence[Source | Reference]


class SavePlan(Protocol):
    """One process's part in a save. It shares nothing with the tree but the tensors' memory."""

    @property
    def sources(self) -> Sources:
        """The tensors that this process stores."""

    @property
    def replicas(self) -> Mapping[int, Source]:
        """The tensors that other processes are thought to hold too, by a number of the plan's."""

    def union(self, replicas: Callable[[], list[int]]) -> Collection[int]:
        """The replicas that any of the processes names. They all call this."""

    def differing(self, hashes: Callable[[], Mapping[int, bytes]]) -> Sequence[int] | None:
        """Compare some replicas across the processes, which all call this.

        Gives those that this process must store its own of, or None if no process must.
        """

    def write_data(
        self, sources: Sources, replicas: Mapping[int, Source], data: DataFiles, entry: Entry
    ) -> Any:
        """Store what goes into data files, from these tensors or copies of them. Gives a report."""

    def assemble(self, reports: list[Any]) -> EncodedTree:
        """On the leader: what the checkpoint's own file holds."""


class Coordinator(Protocol):
    """All processes make the same calls in the same order. An error on one is raised on all.

    The leader is the one that locks, names, commits and prunes.
    """

    @property
    def rank(self) -> tuple[int, int] | None:
        """This process's rank and the number of ranks, or None for a process on its own."""

    def begin(self, call: str) -> None:
        """Name the call that the next exchanges belong to. A process in another is an error."""

    def plan(
        self, step: int, tag: str | None, tree: Any, metadata: Mapping[Any, Any] | None
    ) -> SavePlan: ...

    def lead(self, work: Callable[[], Result]) -> Result:
        """Only the leader does the work. All get its result, which is made of plain values."""

    def each(self, work: Callable[[], Result]) -> Result:
        """All do the work, and each gets its own result."""

    def gather(self, work: Callable[[], Any], then: Callable[[list[Any]], None]) -> None:
        """All do the work, and then the leader gets their results."""

    def any(self, question: Callable[[], bool]) -> bool:
        """Whether the answer is yes for any process."""

    def abort_soon(self) -> None:
        """This process is leaving on an error, so the next `any` does not wait long for others."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class _WholeTree:
    encoded: EncodedTree

    @property
    def sources(self) -> Sources:
        return self.encoded.sources

    @property
    def replicas(self) -> Mapping[int, Source]:
        return {}

    def union(self, replicas: Callable[[], list[int]]) -> Collection[int]:
        return ()

    def differing(self, hashes: Callable[[], Mapping[int, bytes]]) -> None:
        return None

    def write_data(
        self, sources: Sources, replicas: Mapping[int, Source], data: DataFiles, entry: Entry
    ) -> Sources:
        return data.deduplicate(sources, entry.data_location()) if data.incremental else sources

    def assemble(self, reports: list[Sources]) -> EncodedTree:
        return self.encoded.with_sources(reports[0])


class SingleProcess:
    """The coordinator of a process that has the directory to itself."""

    rank = None

    def begin(self, call: str) -> None:
        pass

    def plan(
        self, step: int, tag: str | None, tree: Any, metadata: Mapping[Any, Any] | None
    ) -> SavePlan:
        checked_step(step, tag)
        return _WholeTree(encode_tree(tree, metadata, frameworks.adapt))

    def lead(self, work: Callable[[], Result]) -> Result:
        return work()

    each = lead

    def gather(self, work: Callable[[], Any], then: Callable[[list[Any]], None]) -> None:
        then([work()])

    def any(self, question: Callable[[], bool]) -> bool:
        return question()

    def abort_soon(self) -> None:
        pass

    def close(self) -> None:
        pass
