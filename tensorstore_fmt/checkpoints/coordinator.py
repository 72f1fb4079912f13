"""What `Checkpoints` needs of the processes that share a directory, and the case of just one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from .. import frameworks
from ..format.encoding import EncodedTree, encode_tree
from ..format.tensors import Reference, Source
from ..format.tree import KeyPath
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

    def differing(self, checksums: Callable[[], Mapping[int, bytes]]) -> Sequence[int]:
        """Compare the replicas across the processes, and give those that this one must store."""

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

    @property
    def differing_replicas(self) -> frozenset[KeyPath]:
        """The paths at which a save has found this process's tensor to differ from another's."""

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

    def max(self, number: Callable[[], int]) -> int:
        """The highest of the processes' numbers."""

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

    def differing(self, checksums: Callable[[], Mapping[int, bytes]]) -> Sequence[int]:
        return ()

    def write_data(
        self, sources: Sources, replicas: Mapping[int, Source], data: DataFiles, entry: Entry
    ) -> Sources:
        return data.deduplicate(sources, entry.data_location()) if data.incremental else sources

    def assemble(self, reports: list[Sources]) -> EncodedTree:
        return self.encoded.with_sources(reports[0])


class SingleProcess:
    """The coordinator of a process that has the directory to itself."""

    rank = None
    differing_replicas: frozenset[KeyPath] = frozenset()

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

    def max(self, number: Callable[[], int]) -> int:
        return number()

    def close(self) -> None:
        pass
