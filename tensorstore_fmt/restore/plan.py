"""What a restore will do, and the targets that ask for a rule of their own."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from ..format.casting import cast
from ..format.descriptors import FLOATS, ScalarType
from ..format.tensors import LazyTensor, same_bytes
from ..format.tree import (
    MAPPINGS,
    SEQUENCES,
    SETS,
    KeyPath,
    Object,
    Sparse,
    Unreadable,
    name_of,
    show,
)
from ..frameworks import classes, pair_names
from .adapting import Adaptation, LoadReport, advice
from .loading import Accelerator, ReadPlan

Value = TypeVar("Value")
Later = Callable[[], Any]
"""Gives a value once the data has been read."""
_NESTING = frozenset({Object, *MAPPINGS, *SEQUENCES, *SETS})


@dataclass(eq=False)
class PerRank(Generic[Value]):
    """Marks a part of the tree that differs by rank, such as generators or a loader.

    It is stored as a list with one entry for each rank. As a target, it takes this rank's entry.

    Args:
        value: This rank's part. A restore fills it in place, or replaces it if it is a plain value.
    """

    value: Value


@dataclass(eq=False)
class Growable:
    """A target whose dicts, lists and sets take the checkpoint's contents, whatever their own.

    A tensor inside one is filled where it fits, and replaced where it does not. A random
    generator takes its state.
    """

    value: Any


@dataclass(eq=False)
class ShapedLike:
    """A target for a dict of new tensors, or for None. `value` has the result.

    Each tensor keeps its dtype, and takes the layout, device and shards of its namesake in `like`.
    """

    like: Mapping[str, Any]
    value: Any = None


@dataclass(frozen=True)
class PartialModule:
    """A module as a target, with tensors that the checkpoint leaves out on purpose."""

    module: Any
    left_out: Collection[Any]


@dataclass(frozen=True)
class NamedOptimizer:
    """An optimizer as a target for state by parameter name, in any order and grouping.

    It keeps its own hyperparameters. `names` has each parameter's name by its id.
    """

    optimizer: Any
    names: Mapping[int, str]


class Trial(Protocol):
    """A load that only the target's own code can accept or refuse, and that can be undone."""

    def run(self) -> None:
        """Load, and add to the plan's problems if the target refuses."""

    def undo(self) -> None: ...


class RestorePlan:
    """Collects the differences and the work. Nothing changes until the whole target is matched."""

    def __init__(
        self,
        name: str,
        strict: bool,
        verify: bool,
        rank: tuple[int, int],
        offered: Mapping[str, type],
        accelerator: Accelerator,
        adaptation: Adaptation,
        root: KeyPath,
    ) -> None:
        self.adaptation, self.report, self._root = adaptation, LoadReport(), root
        self.advice: dict[str, None] = {}
        self.name, self.strict, self.verify = name, strict, verify
        self.rank, self.world_size = rank
        self.offered, self._accelerator = offered, accelerator
        self.all_reads: list[ReadPlan] = []
        self.reads = self.new_reads()
        self.classless: dict[str, None] = {}
        """The names of the objects that come back as their parts."""
        self.problems: list[str] = []
        self.skipped: list[str] = []
        self.trials: list[Trial] = []
        self.filled: list[Any] = []
        """The tensors of torch's that the read fills in place."""
        self.tensor_actions: list[Later] = []
        """What finishes the tensors after the read. Objects' own loading code comes after it."""
        self.actions: list[Later] = []
        self._claimed: dict[Hashable, tuple[LazyTensor, KeyPath]] = {}

    def new_reads(self) -> ReadPlan:
        self.all_reads.append(ReadPlan(self.name, self.verify, offered=self.offered))
        return self.all_reads[-1]

    def problem(self, path: KeyPath, text: str) -> None:
        self.problems.append(f"{show(path)}: {text}")

    def _name(self, path: KeyPath, key: Any) -> str:
        return name_of((*path[len(self._root) :], key), ".")

    def renamed(self, path: KeyPath, stored: dict[Any, Any]) -> dict[Any, Any]:
        return self.adaptation.renamed(self._name(path, ""), stored)

    def pair(
        self, path: KeyPath, wanted: Collection[Any], stored: Collection[Any]
    ) -> tuple[dict[Any, Any], list[Any], list[Any]]:
        """What `pair_names` gives, without the names that the caller skips."""
        pairs, missing, unexpected = pair_names(wanted, stored)
        if not self.adaptation.skip:
            return pairs, missing, unexpected
        place, names = self._name(path, ""), (*wanted, *unexpected)
        left = {name: None for name in names if self.adaptation.skips(place, name_of((name,)))}
        self.report.skipped.extend(self._name(path, name) for name in left)
        return (
            {name: other for name, other in pairs.items() if name not in left},
            [name for name in missing if name not in left],
            [name for name in unexpected if name not in left],
        )

    @property
    def reported(self) -> int:
        report = self.report
        return sum(map(len, (report.loaded, report.skipped, report.missing, report.unexpected)))

    def note_loaded(self, path: KeyPath, keys: Iterable[Any]) -> None:
        place = self._name(path, "")
        self.report.loaded.extend([place + (k if type(k) is str else show([k])) for k in keys])

    def cast(self, stored: Any, live: Any, path: KeyPath) -> Any:
        """A stored float tensor in the live one's dtype, if the caller has asked for that."""
        if not (self.adaptation.cast or self.adaptation.advises) or not isinstance(
            stored, LazyTensor
        ):
            return stored
        found, wanted = stored.data_type.name, _dtype_of(live)
        if found == wanted or found not in FLOATS or wanted not in FLOATS:
            return stored
        if not self.adaptation.cast:
            self.advice["With cast=True, floats take the target's dtypes."] = None
            return stored
        result = cast(stored, ScalarType[wanted], show(path))
        result.identity = stored.identity, wanted  # Tied tensors stay tied.
        return result

    def advise(self, wanted: Mapping[Any, Any], stored: Mapping[Any, Any]) -> None:
        ours, theirs = (
            {str(name): _shape_of(value) for name, value in one.items()} for one in (wanted, stored)
        )
        floats = [
            {str(name): kind for name, value in one.items() if (kind := _dtype_of(value)) in FLOATS}
            for one in (wanted, stored)
        ]
        if text := advice(ours, theirs, *(({}, {}) if self.adaptation.cast else floats)):
            self.advice[text] = None

    def unmatched(
        self, path: KeyPath, missing: Collection[Any], unexpected: Collection[Any]
    ) -> None:
        """Names on one side only: problems if strict, and otherwise left alone."""
        self.report.missing.extend(self._name(path, key) for key in missing)
        self.report.unexpected.extend(self._name(path, key) for key in unexpected)
        found = self.problems if self.strict else self.skipped
        found += (f"{show((*path, key))}: not in the checkpoint" for key in missing)
        found += (f"{show((*path, key))}: not in the target" for key in unexpected)

    def load(self, stored: Any, reads: ReadPlan | None = None, *, on_host: bool = False) -> Later:
        """New tensors go where they were. `on_host` is for those that their taker will copy."""
        for found in unknown_objects(stored):
            if self.reads.has_class_for(found):
                continue
            if found.is_tensor:
                self.problems.append(
                    f"the checkpoint has {describe(found)}, and the target has no tensor of that "
                    "class. Import its library, or name the class with tsf.register"
                )
            self.classless[found.name] = None
        (reads or self.reads).want(stored, None if on_host else self._accelerator)
        return partial((reads or self.reads).build, stored)

    def mismatch(self, path: KeyPath, stored: Any, wanted: str) -> None:
        self.problem(path, f"the checkpoint has {describe(stored)}, the target {wanted}")

    def fits(
        self, stored: Any, dims: tuple[int, ...], data_type: ScalarType, path: KeyPath
    ) -> bool:
        if not isinstance(stored, LazyTensor):
            self.mismatch(path, stored, "a dense tensor")
        elif (stored.dims, stored.data_type) != (dims, data_type):
            self.mismatch(path, stored, f"{data_type.name}{list(dims)}")
        else:
            return True
        return False

    def claim(self, memory: Hashable, stored: LazyTensor, path: KeyPath) -> bool:
        """Whether this is the first name for the target's memory. Later ones must agree with it."""
        first, first_path = self._claimed.setdefault(memory, (stored, path))
        if first_path is path:
            return True
        if first.identity != stored.identity and not same_bytes(first, stored):
            self.problem(path, f"tied to {show(first_path)} in the target, but stored different")
        return False

    def is_claimed(self, memory: Hashable, stored: LazyTensor) -> bool:
        """Whether the target's memory is to be filled from another tensor already."""
        return memory in self._claimed and self._claimed[memory][0].identity != stored.identity


def _dtype_of(value: Any) -> str:
    if isinstance(value, LazyTensor):
        return value.data_type.name
    return str(getattr(value, "dtype", "")).removeprefix("torch.")


def _shape_of(value: Any) -> tuple[int, ...] | None:
    try:
        return value.dims if isinstance(value, LazyTensor) else tuple(value.shape)
    except (AttributeError, RuntimeError):  # It is no tensor, or one of a lazy module.
        return None


def unknown_objects(stored: Any) -> Iterator[Object]:
    """The objects in a lazy tree, also among its keys, that are neither built in nor registered."""
    pending = [stored]
    while pending:
        kind = type(value := pending.pop())
        if kind is Object:
            pending.append(value.parts)
            if not classes.is_known(value.name):
                yield value
        elif kind in _NESTING:
            items = (*value, *value.values()) if kind in MAPPINGS else value
            if not _NESTING.isdisjoint(map(type, items)):  # Most hold only names and tensors.
                pending += items


def describe(stored: Any) -> str:
    if type(stored) is Object:
        about = stored.details if stored.is_tensor else None
        kind = f" of {about['dtype']!r:.40} {about['shape']!r:.200}" if about else ""
        return f"a {show([stored.name])}{kind}"
    if type(stored) is Unreadable:
        return f"a value that cannot be read ({stored.reason})"
    if isinstance(stored, LazyTensor):
        return f"{stored.data_type.name}{list(stored.dims)}"
    if type(stored) is Sparse:
        return f"a sparse {stored.layout} {stored.parts[-1].data_type.name}{list(stored.dims)}"
    return "None" if stored is None else f"a value of type {type(stored).__name__}"
