"""Every reason to save a run or to stop it, as one function without I/O, clock or state."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from loops.snapshots.options import Snapshots

Work = Literal["step", "evaluation", "hooks"]
Standby = Literal["copy", "copy or write", "write"]

STEPS_AFTER_A_SIGNAL = 2
LONG_SECONDS = 5.0
"""Work of this length could use up too much of the 30 seconds that a launcher allows."""
_COPIES_IN_THE_TIME = 50
_SHORT_SECONDS = 0.05
"""A standby's copy is cheap if so many fit in the time since the last, or if this short."""


class Boundary(NamedTuple):
    """What a host says of a place between two pieces of its work."""

    step: int
    next: Work = "step"
    provisional: bool = False
    """The step's own evaluation or hooks are still to come, and a boundary after them."""
    requested: bool = False
    """The trainer's own strategy asks for a checkpoint."""
    is_best: bool = False
    best_steps: Sequence[int] = ()
    ends: bool = False
    """This start takes no further step."""
    may_overlap: Callable[[], bool] = lambda: True
    """Whether nothing but a forward and backward pass comes before the next update."""
    has_workers: bool = False
    """The next work needs processes that a signal to the whole job would end."""
    position: object = None
    """The same object for as long as the run has not moved, if the host can tell that."""
    runs_hooks: bool = False
    """Taking a snapshot calls the script's save hooks, so none is taken that is not written."""
    is_frequent: bool = False
    """Many such boundaries have come, so even short copies for a standby would add up."""


class Facts(NamedTuple):
    """What the checkpointer knows. Where ranks may differ, it is the highest of their values."""

    signal: float
    signals: float
    """How many have come."""
    dropped: float
    """The latest snapshot has failed the proof of its overlapped copy."""
    seconds_overdue: float
    """How long ago `every_seconds` ran out. It is negative until then."""
    next_seconds: float
    """How long the next kind of work took last time, or -1. With hooks, the longest time."""
    copy_seconds: float
    """How long the last copy for a standby took."""
    seconds_since_copy: float
    last_step: int
    """That of the last boundary before this one that was not provisional."""
    seen_step: int
    """That of the last boundary of any kind."""
    saved_step: int
    saved_as_best: int | None
    is_saved: bool
    """The latest snapshot is of this very position."""
    is_new_branch: bool
    is_rehearsed: bool
    stopping: tuple[int, float] | None
    """Once a signal's snapshot is taken: its step, and the count of signals then."""


class Decision(NamedTuple):
    """What the checkpointer is to do, in the order of these fields."""

    keeps_weights: bool = False
    saves: str | None = None
    """The reason for a snapshot."""
    rehearses: bool = False
    """Try a snapshot without writing it, so that a value which cannot be stored shows now."""
    waits: bool = False
    """The position must be on disk before the run goes on."""
    standby: Standby | None = None
    """Have a snapshot ready during the next work, which a signal commits without waiting for it."""
    stops: bool = False


def decide(options: Snapshots | None, at: Boundary, facts: Facts) -> Decision:
    if options is None:
        return Decision(stops=bool(facts.signal))
    if facts.stopping is not None:
        step, signals = facts.stopping
        is_recorded = at.step >= step + STEPS_AFTER_A_SIGNAL
        return Decision(stops=is_recorded or at.ends or facts.signals > signals)
    keeps_weights = _reaches(options.keep_weights_every, facts.seen_step, at.step)
    reason = _reason_to_save(options, at, facts)
    if facts.signal or at.ends:
        records = options.check_after_signal and reason is not None and not at.ends
        return Decision(keeps_weights, reason, waits=True, stops=bool(facts.signal) and not records)
    has_stepped = at.step > facts.last_step and not at.provisional
    rehearses = has_stepped and not (reason or facts.is_rehearsed or at.runs_hooks)
    return Decision(keeps_weights, reason, rehearses, standby=_standby(at, facts))


def _reason_to_save(options: Snapshots, at: Boundary, facts: Facts) -> str | None:
    if at.provisional:
        return "signal" if facts.signal and at.step != facts.saved_step else None
    if at.is_best and options.keep_best and at.step != facts.saved_as_best:
        return "best"
    if facts.is_saved and not facts.dropped:
        return None
    if at.ends:
        return "end"
    if facts.signal:
        return "signal"
    if facts.is_new_branch:
        return "start"
    if at.requested:
        return "request"
    if facts.dropped or _reaches(options.every_steps, facts.last_step, at.step):
        return "steps"
    return "seconds" if facts.seconds_overdue >= 0 else None


def _reaches(every: int | None, before: int, now: int) -> bool:
    return every is not None and now // every > before // every


def _standby(at: Boundary, facts: Facts) -> Standby | None:
    is_long = facts.next_seconds > LONG_SECONDS
    if at.runs_hooks:
        may_be_long = is_long or facts.next_seconds < 0
        return "write" if at.next != "step" and (may_be_long or at.has_workers) else None
    if at.next == "step" and not is_long:
        return None
    if at.next != "step" and (is_long or (facts.next_seconds < 0 and at.next == "evaluation")):
        return "copy or write"
    # Work may take far longer than it did last time, as when every tenth epoch draws samples.
    short = 0 if at.is_frequent else _SHORT_SECONDS
    affordable = max(short, facts.seconds_since_copy / _COPIES_IN_THE_TIME)
    return "copy" if facts.copy_seconds < affordable or at.has_workers else None
