"""A run's snapshot as plain values (spec/loop-state.md): its one schema, and its checker.

`loops` keeps its progress in these classes. The command and the converters read them without it.
"""

from __future__ import annotations

import dataclasses
import numbers
import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache
from types import UnionType
from typing import Any, Literal

from ..errors import CorruptFile, Mismatch, UnsupportedVersion
from .curves import Columns, Row, Window, as_lazy, read_windows, rows_of, shared_length
from .tree import map_leaves

VERSION = 2
KINDS: dict[str, tuple[Literal["simple", "swa"], ...]] = {
    "SimpleLoopState": ("simple",),
    "SWALoopState": ("swa",),
    "SimpleThenSWALoopState": ("simple", "swa"),
}
"""Each kind of record, with the kinds of its plan's phases."""


class Stage(StrEnum):
    """The machine's states. A run can be interrupted in any of them."""

    NEW = "new"
    BETWEEN_EPOCHS = "between_epochs"
    TRAINING = "training"
    VALIDATING = "validating"
    VALIDATING_EMA = "validating_ema"
    REVIEWING = "reviewing"
    HANDING_OVER = "handing_over"
    FINISHING = "finishing"
    RECOMPUTING_NORMS = "recomputing_norms"
    VALIDATING_FINAL = "validating_final"
    FINISHED = "finished"


@dataclass(frozen=True)
class Score:
    """What one validation found."""

    loss: float
    metrics: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class RankedStep:
    """A step that is among the best so far."""

    step: int
    value: float


@dataclass(frozen=True)
class Origin:
    """The snapshot at which a run branched off, or to which `start_from` took it back."""

    run: str
    """The name of that run's directory, or of a file that lies in none."""
    step: int
    given: str
    """The last name in what the user gave, by which a later start knows that it was applied."""
    path: str
    content: str | None = None
    """The size and a digest of the file, by which it is known under another name."""


@dataclass(frozen=True)
class FinalWeights:
    """Which weights a run ends with, and what their validation found."""

    which: Literal["last", "best", "ema", "average"]
    """ "ema" is a best model that was the moving average."""
    step: int
    score: Score | None = None

    @property
    def name(self) -> Literal["last", "best", "average"]:
        """What `select_weights` calls them. Its "ema" is the moving average of the last step."""
        return "best" if self.which == "ema" else self.which

    def in_words(self, origins: Sequence[Origin] = ()) -> str:
        if self.which in ("last", "average"):
            return "the last weights" if self.which == "last" else "the averaged weights"
        words = f"the best weights, {'the EMA ' * (self.which == 'ema')}of step {self.step}"
        earlier = next((one for one in origins if one.step >= self.step), None)
        return words + (f", inherited from {earlier.run:.100}@{earlier.step}" if earlier else "")


@dataclass(frozen=True)
class PhaseProgress:
    """How far one phase of a plan has come, and what it has found."""

    kind: Literal["simple", "swa"]
    epoch: int = 0
    step: int = 0
    last_validation_loss: float | None = None
    min_validation_loss: float | None = None
    best_epoch: int | None = None
    best_step: int | None = None
    number_of_averaged_models: int = 0
    schedule_state: Any = None
    curve: tuple[Row, ...] = ()
    best_loss: float | None = None
    """What the best model was chosen by: a training loss where there is no validation."""
    best_by: str | None = None
    """If `best_loss` is a metric's value: "min" or "max", a space, and the metric's name."""
    leaders: tuple[RankedStep, ...] = ()
    """The best first, where several best snapshots are kept."""
    patience_mark: float | None = None
    patience_waited: int = 0
    best_score: Score | None = None
    best_is_ema: bool = False

    @property
    def points(self) -> list[Row]:
        return [row.as_point() for row in self.curve]

    def new_validation_loss(self) -> float | None:
        """The latest validation loss of the last completed epoch, if it had one."""
        for row in reversed(self.curve):
            if row.epoch != self.curve[-1].epoch:
                break
            if row.validation_loss is not None:
                return row.validation_loss
        return None


@dataclass(frozen=True)
class Progress:
    """The machine's whole state."""

    stage: Stage = Stage.NEW
    step: int = 0
    phases: tuple[PhaseProgress, ...] = ()
    stop_reason: str | None = None
    seconds: float = 0.0
    factor: float = 1.0
    """The schedule's factor on the learning rate for this epoch."""
    averages: bool = False
    """The schedule wants this epoch's weights in the average."""
    epoch_end: Literal["complete", "cut"] | None = None
    """How this epoch's training ended, or None while it goes on."""
    score: Score | None = None
    ema_score: Score | None = None
    last_loss: float | None = None
    calm_steps: int = 0
    """Consecutive steps whose change of loss was within the tolerance."""
    skipped_steps: int = 0
    """Those that made no update, because their loss or their gradients were not finite."""
    skipped_in_a_row: int = 0
    final: FinalWeights | None = None
    before_ending: Progress | None = None
    """Where the phase began to end, which is where it goes on if it is given more to do."""

    @property
    def phase(self) -> PhaseProgress:
        return self.phases[-1]

    @property
    def epoch(self) -> int:
        phases = self.phases
        return phases[0].epoch if len(phases) == 1 else sum(phase.epoch for phase in phases)

    @property
    def curve(self) -> list[Row]:
        return [row for phase in self.phases for row in phase.curve]

    @property
    def points(self) -> list[Row]:
        return [row for phase in self.phases for row in phase.points]

    @property
    def best_phase(self) -> PhaseProgress | None:
        """The phase that the best model comes from."""
        return next((p for p in reversed(self.phases) if p.best_epoch is not None), None)


@dataclass(frozen=True)
class LoopRecord:
    """The entry `loop` of a snapshot."""

    kind: str
    progress: Progress
    left_out: tuple[str, ...] = ()
    """The frozen parameters that the snapshot does not hold."""
    by_step: Mapping[str, list[Window]] = field(default_factory=dict)
    """The snapshot's other curve, if it was read."""

    @classmethod
    def of(cls, phases: Sequence[str], progress: Progress, left_out: Iterable[str]) -> LoopRecord:
        """The record of a run whose plan has phases of these kinds."""
        kind = next(kind for kind, its_phases in KINDS.items() if its_phases == tuple(phases))
        return cls(kind, progress, tuple(left_out))

    @property
    def current_phase(self) -> PhaseProgress:
        """Before the run has started, this is its first phase with nothing done."""
        return (self.progress.phases or (PhaseProgress(KINDS[self.kind][0]),))[-1]

    def shows_more_by_step(self) -> bool:
        """Whether the rows are too far apart to show how the training loss went."""
        rows = sum(len(phase.curve) for phase in self.progress.phases)
        return bool(self.by_step.get("loss")) and (rows < 2 or self.progress.step >= 20 * rows)

    def at_its_best(self) -> Any:
        """The lazy `loop` that goes with the best weights alone, which ends at their step."""
        phase = self.progress.best_phase or self.current_phase
        step = phase.best_step or 0
        rows = tuple(row for row in phase.curve if (row.step or 0) <= step)
        ends_epoch = bool(rows) and rows[-1].ends_epoch
        known = {name: one for name, one in vars(phase).items() if name.startswith(("best", "min"))}
        known |= {"best_is_ema": False, "curve": rows}
        then = PhaseProgress("simple", (phase.best_epoch or 0) + ends_epoch, step, **known)
        stage = Stage.BETWEEN_EPOCHS if ends_epoch else Stage.TRAINING
        record = LoopRecord("SimpleLoopState", Progress(stage, step, (then,)), self.left_out)
        return map_leaves(record.to_plain(), as_lazy)

    def to_plain(self, cache: dict[int, Columns] | None = None) -> dict[str, Any]:
        """With the same `cache` each time, only the rows that are new are converted."""
        progress, phases, cache = (
            self.progress,
            self.progress.phases,
            {} if cache is None else cache,
        )
        pairs = ((cache.setdefault(n, Columns()), phase) for n, phase in enumerate(phases))
        position = _plain(progress, [{"curve": encode(phase.curve)} for encode, phase in pairs])
        if (before := progress.before_ending) is not None:
            position["before_ending"] = _plain(before, map(_own_rows, before.phases, phases))
        return {"kind": self.kind, "version": VERSION, **position, "left_out": list(self.left_out)}

    @staticmethod
    def without_curve(plain: dict[str, Any]) -> dict[str, Any]:
        """What kept weights have of the result of `to_plain`."""
        phases = [phase | {"curve": []} for phase in plain["phases"]]
        return plain | {"phases": phases, "before_ending": None}


def _own_rows(earlier: PhaseProgress, later: PhaseProgress) -> dict[str, Any]:
    shared = shared_length(earlier.curve, later.curve)
    return {"shared_rows": shared, "curve": Columns()(earlier.curve[shared:])}


def _plain(progress: Progress, curves: Iterable[dict[str, Any]]) -> dict[str, Any]:
    plain = dataclasses.asdict(dataclasses.replace(progress, phases=(), before_ending=None))
    plain["phases"] = [
        dataclasses.asdict(dataclasses.replace(phase, schedule_state=None, curve=()))
        | {"schedule_state": phase.schedule_state, **curve}
        for phase, curve in zip(progress.phases, curves, strict=True)
    ]
    return plain | {"stage": progress.stage.value}


def _with_curves(progress: Progress, plain: Any, later: Sequence[PhaseProgress] = ()) -> Progress:
    phases = []
    for number, (phase, stored) in enumerate(zip(progress.phases, plain["phases"], strict=True)):
        own = rows_of(found) if isinstance(found := stored.get("curve"), Mapping) else phase.curve
        shared = checked(stored.get("shared_rows", 0), int, "shared_rows")
        earlier = later[number].curve[:shared] if number < len(later) else ()
        phases.append(dataclasses.replace(phase, curve=earlier + own))
    if (before := progress.before_ending) is not None and before.phases:
        before = _with_curves(before, plain["before_ending"], phases)
    return dataclasses.replace(progress, phases=tuple(phases), before_ending=before)


def is_snapshot(tree: object) -> bool:
    record = tree.get("loop") if isinstance(tree, Mapping) else None
    kind = record.get("kind") if isinstance(record, Mapping) else None
    return isinstance(kind, str) and kind in KINDS


def has_only_weights(keys: Iterable[Any]) -> bool:
    """Whether these are the entries of a step's kept weights."""
    return set(keys) - {"ema"} == {"loop", "model"}


def read_loop(tree: Any, source: str, *, with_curves: bool = False) -> LoopRecord | None:
    """The loop record of a tree, which need not be trusted, or None if it is no snapshot.

    The curves are tensors. Unless they are asked for, nothing is read beyond the manifest.
    """
    if not is_snapshot(tree):
        return None
    record = tree["loop"]
    try:
        if (version := checked(record.get("version"), int, "version")) not in (1, VERSION):
            raise UnsupportedVersion(
                f"{source} holds a loop record of version {version}, and this release reads "
                f"versions 1 and {VERSION}. Upgrade tensorstore-fmt."
            )
        progress = checked(record, Progress, "loop")
        if not progress.phases and record.get("stage") != Stage.NEW:
            raise ValueError("it has no phase")
        if with_curves and progress.phases:
            progress = _with_curves(progress, record)
        left_out = checked(record.get("left_out") or (), tuple[str, ...], "left_out")
    except ValueError as error:
        raise CorruptFile(f"In {source}, the loop record is invalid: {error}.") from None
    by_step = read_windows(tree, source) if with_curves else {}
    return LoopRecord(record["kind"], progress, left_out, by_step)


def require_loop(tree: Any, source: str, *, with_curves: bool = False) -> LoopRecord:
    if (record := read_loop(tree, source, with_curves=with_curves)) is None:
        raise Mismatch(
            f"{source} is not a snapshot of a run: it has no loop record. "
            "tensorstore_fmt.load reads it."
        )
    return record


def trainer_of(tree: Any) -> str | None:
    """The library whose trainer took a snapshot, if that is not `loops` itself."""
    record = tree.get("trainer") if isinstance(tree, Mapping) else None
    name = record.get("name") if isinstance(record, Mapping) else None
    return name[:60] if isinstance(name, str) else None


def pruned_from(tree: Any) -> Sequence[Any]:
    """What `tsf prune` has taken out of a snapshot."""
    return found if isinstance(found := tree.get("pruned"), list) else ()


def refuse_if_pruned(tree: Any, source: str) -> None:
    if is_snapshot(tree) and pruned_from(tree):
        raise Mismatch(
            f"{source} is what `tsf prune` has left of a finished run, so no run can go on from "
            "it. To train from its final weights, read them with loops.read_weights, and use "
            "another directory."
        )


def read_origins(tree: Any, source: str) -> tuple[Origin, ...]:
    """Oldest first. The tree need not be trusted."""
    try:
        found = tree.get("origins") if is_snapshot(tree) else None
        origins: tuple[Origin, ...] = checked(found or (), tuple[Origin, ...], "origins")
    except ValueError as error:
        raise CorruptFile(f"In {source}, the run's origins are invalid: {error}.") from None
    return origins


def checked(value: Any, kind: Any, name: str) -> Any:
    """The value as the type that its field declares. Raises ValueError if it is of another."""
    if kind is Any:
        return value
    origin, arguments = _parts_of(kind)
    if origin in (UnionType, typing.Union):  # Each union here is "X | None".
        return None if value is None else checked(value, arguments[0], name)
    if arguments[:1] == (Row,) and isinstance(value, Mapping):
        return ()  # `_with_curves` reads columns.
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(checked(item, arguments[0], name) for item in value)
    if origin is Mapping and isinstance(value, Mapping):
        return {str(key): checked(item, arguments[1], key) for key, item in value.items()}
    if isinstance(value, str) and (kind is str or (origin is Literal and value in arguments)):
        return value
    if kind is Stage and value in list(Stage):
        return Stage(value)
    if kind is bool and isinstance(value, typing.SupportsInt) and value in (False, True):
        return bool(value)
    fits = not isinstance(value, int) or value.bit_length() < 64
    if kind in _NUMBERS and isinstance(value, _NUMBERS[kind]) and fits:
        return kind(value)
    if dataclasses.is_dataclass(kind):
        if not isinstance(value, Mapping):
            raise ValueError(f"an entry in {name!r:.60} is not a dict")
        # An entry that an older snapshot lacks takes its field's default.
        given = {
            key: checked(value.get(key), its_kind, key)
            for key, its_kind, required in _fields(typing.cast(Any, kind))
            if required or value.get(key) is not None
        }
        return typing.cast(Any, kind)(**given)
    raise ValueError(f"{name!r:.60} is not of type {getattr(origin or kind, '__name__', kind)}")


_NUMBERS: dict[Any, type] = {int: numbers.Integral, float: numbers.Real}


@cache
def _parts_of(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(kind), typing.get_args(kind)


@cache
def _fields(kind: type) -> list[tuple[str, Any, bool]]:
    """Each field's name and type, and whether it lacks a default."""
    types = typing.get_type_hints(kind)
    return [
        (each.name, types[each.name], each.default is each.default_factory)
        for each in dataclasses.fields(kind)
    ]
