"""Carrying out the policy: the facts, the ranks' agreement on them, the snapshots and the stop."""

import signal
import time
from collections.abc import Sequence
from typing import Any, NoReturn, Self

from loops.errors import Diverged, say
from loops.runtime.ending import cut_short
from loops.runtime.ranks import RankGroup
from loops.runtime.secrets import masked_text
from loops.runtime.signals import Interrupted, RunSignals
from loops.snapshots.policy import Boundary, Facts, Standby, Work, decide
from loops.snapshots.snapshotter import Snapshotter
from loops.verdict.compare import Verdict


class Checkpointer:
    """Saves and stops a run where its host says that it may. All ranks make every call but `poll`.

    Inside `with`, it handles the stop signals. Without a snapshotter it only stops.
    """

    def __init__(self, snapshotter: Snapshotter | None, ranks: RankGroup) -> None:
        self._snapshotter, self._ranks = snapshotter, ranks
        self.signals = RunSignals()
        self._saved_as_best: int | None = None
        self._is_rehearsed = self._stands_by = False
        self._stopping: tuple[int, float] | None = None
        self._took: dict[Work, float] = {}
        self._longest: dict[Work, float] = {}
        self._copy_seconds, self._copied_at = 0.0, time.monotonic()
        self._told: Verdict | None = None
        self._starts: Any = None
        """The directory's log of starts, once this one has begun."""
        self._note_start(0, None)

    def __enter__(self) -> Self:
        self.signals.__enter__()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: object
    ) -> None:
        ending = error
        try:
            if isinstance(error, Exception):
                self.stop_if_saved()
        except Interrupted as stop:
            ending = stop
            raise
        finally:
            try:
                if self._starts is not None:
                    self._starts.end(self._seen_step, *outcome_of(ending))
            finally:
                self.signals.__exit__(kind, error, None)

    @property
    def is_stopping(self) -> bool:
        """A signal's snapshot is on disk, and the steps that follow are only for the self-check."""
        return self._stopping is not None

    def start(self, step: int, position: object = None, *, total_steps: int | None = None) -> None:
        """The run is about to go on from this step, afresh or from a checkpoint."""
        self._note_start(step, position)
        if (snapshotter := self._snapshotter) is not None:
            snapshotter.note_start()
            self._starts = snapshotter.directory.starts
            self._starts.begin(step, total_steps, has_work=not snapshotter.had_finished)

    def _note_start(self, step: int, position: object) -> None:
        self._last_step = self._seen_step = self._saved_step = step
        self._position, self._saved_at = position, time.monotonic()
        self._work: tuple[Work, float] = "step", self._saved_at

    def agree(self, next: Work, *more: float) -> Sequence[float]:
        """The first part of `between_steps`. The highest of each of `more` is at its end."""
        now, snapshotter = time.monotonic(), self._snapshotter
        self._took[self._work[0]] = now - self._work[1]
        interval = snapshotter.options.every_seconds if snapshotter else None
        return self._ranks.max(
            self.signals.received or 0,
            self.signals.count(),
            snapshotter is not None and snapshotter.directory.dropped,
            -1.0 if interval is None else now - self._saved_at - interval,
            self._took.get(next, -1.0),
            self._copy_seconds,
            now - self._copied_at,
            *more,
        )

    def between_steps(self, at: Boundary, agreed: Sequence[float] | None = None) -> None:
        """Do what the policy asks for here. Raises `Interrupted` to stop the run."""
        snapshotter = self._snapshotter
        agreed = agreed or self.agree(at.next)
        number, count, dropped, overdue, next_seconds, copy_seconds, since_copy, *_ = agreed
        if at.runs_hooks:
            # No cheap copy stands by, so a short time proves nothing once the work has been long.
            longest = self._longest.get(at.next)
            next_seconds = -1 if longest is None else max(next_seconds, longest)
            self._longest[at.next] = next_seconds
        facts = Facts(
            number,
            count,
            dropped,
            overdue,
            next_seconds,
            copy_seconds,
            since_copy,
            self._last_step,
            self._seen_step,
            self._saved_step,
            self._saved_as_best,
            at.position is not None and at.position is self._position,
            snapshotter is not None and snapshotter.is_new_branch,
            self._is_rehearsed,
            self._stopping,
        )
        decision = decide(snapshotter.options if snapshotter else None, at, facts)
        if number:
            self.signals.request(int(number))
        if snapshotter is not None:
            snapshotter.directory.starts.note(at.step)
            if self._stands_by:
                self._stands_by = False
                snapshotter.directory.release_standby()
            if dropped or snapshotter.directory.not_finite:
                snapshotter.report()
            if decision.keeps_weights:
                snapshotter.keep_weights(at.step)
            if decision.saves:
                self.save(at, decision.saves, waits=decision.waits)
            if decision.rehearses:
                self._is_rehearsed = True
                snapshotter.rehearse()
            if decision.waits:
                snapshotter.wait()
                if snapshotter.directory.dropped:
                    self.save(at, "signal" if number else "end", waits=True)
            if decision.standby:
                self._stand_by(snapshotter, at, decision.standby)
        self._last_step, self._seen_step = self._last_step if at.provisional else at.step, at.step
        if decision.stops:
            self._stop()
        if number and self._stopping is None:
            self._stopping = at.step, count
        self._work = at.next, time.monotonic()

    def save(self, at: Boundary, reason: str, *, waits: bool) -> None:
        """Take a snapshot now."""
        snapshotter, began = self._snapshotter, time.monotonic()
        if snapshotter is None:
            raise ValueError("This run has no snapshots= directory to save in.")
        with snapshotter.with_one_wait():
            snapshotter.host.before_save(reason)
            in_background = snapshotter.save(
                at.step,
                background=snapshotter.options.background and not waits,
                # The best weights would be lost with a snapshot that is dropped.
                overlaps=at.next == "step" and not (waits or at.is_best) and at.may_overlap(),
                is_best=at.is_best,
                best_steps=at.best_steps,
            )
        self._saved_step, self._position, self._saved_at = at.step, at.position, time.monotonic()
        self._saved_as_best = at.step if at.is_best else self._saved_as_best
        self._is_rehearsed |= at.step > self._last_step
        snapshotter.host.after_save(reason, in_background, self._saved_at - began)

    def poll(self) -> None:
        """Call this inside an evaluation. It stops the run if a signal has its snapshot already."""
        if self._starts is not None:
            self._starts.note(self._seen_step)
        snapshotter = self._snapshotter if self._stands_by else None
        if snapshotter is not None and (number := snapshotter.directory.standby_outcome()):
            self.signals.request(number)
            self._stop()

    def new_verdict(self) -> Verdict | None:
        """The verdict on the resume, if this has not given it before."""
        verdict = self._snapshotter.check.verdict if self._snapshotter else None
        if verdict is self._told:
            return None
        self._told = verdict
        return verdict

    def stop_if_saved(self) -> None:
        """Call this on an error, which may only mean that a signal has ended another process."""
        if self._stopping is not None:
            self._stop()
        self.poll()

    def finish(self) -> None:
        """The run takes no more steps. This waits until its snapshots are on disk."""
        if self._snapshotter is not None:
            self._snapshotter.check.conclude()
            self._snapshotter.wait()
        # A signal that came during the last save must not end one rank alone.
        if number := self._ranks.max(self.signals.received or 0)[0]:
            self.signals.request(int(number))
            self._stop()

    def _stop(self) -> NoReturn:
        snapshotter, received = self._snapshotter, self.signals.received or signal.SIGTERM
        outcome = "Nothing was saved, because the run has no snapshots= directory."
        if snapshotter is not None:
            snapshotter.check.conclude()
            snapshotter.wait()
            outcome = f"Saved in {snapshotter.directory.name}; run the same command to go on."
            if not snapshotter.directory.steps():
                outcome = "It had taken no step, so nothing was saved."
        step = self._seen_step = self._seen_step if self._stopping is None else self._stopping[0]
        self._stopping, self._stands_by = None, False
        say(f"Stopped by {received.name} at step {step}. {outcome}")
        cut_short(Interrupted(received))
        raise Interrupted(received)

    def _stand_by(self, snapshotter: Snapshotter, at: Boundary, how: Standby) -> None:
        self._stands_by = True
        if at.step != self._saved_step and snapshotter.options.background and how != "write":
            began = time.monotonic()
            with snapshotter.with_one_wait():
                snapshotter.host.before_save(None)
                is_copied = snapshotter.save(
                    at.step, background=True, best_steps=at.best_steps, standby=self.signals.peek
                )
            self._copy_seconds, self._copied_at = time.monotonic() - began, began
            if is_copied:
                return
        if at.step != self._saved_step and how != "copy":
            self.save(at, "seconds", waits=how != "write")
        if at.step == self._saved_step and at.next == "evaluation":
            snapshotter.directory.stand_by_last(self.signals.peek)


def outcome_of(error: BaseException | None) -> tuple[Any, str | None]:
    """How a start has ended, and the cause, for its record."""
    if isinstance(error, Interrupted | KeyboardInterrupt):
        return "stopped", getattr(error, "signal", signal.SIGINT).name
    is_left = isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)
    if error is None or is_left:
        return "returned", None
    text = masked_text(str(error).strip().partition("\n")[0][:2000])[:400]
    if isinstance(error, Diverged):
        return "diverged", text
    return "failed", f"{type(error).__name__}: {text}".removesuffix(": ")
