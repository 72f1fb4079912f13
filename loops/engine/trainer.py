"""One start of a run: its turns, with a boundary for the checkpointer after each."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from loops import events
from loops.engine import scoring
from loops.engine.arguments import Arguments
from loops.engine.host import FitHost
from loops.engine.listeners import reason_for_the_end
from loops.engine.recovery import Recoverer
from loops.engine.stages import Stages
from loops.engine.state import TrainingState
from loops.errors import notify
from loops.runtime import rng
from loops.runtime.signals import Interrupted
from loops.snapshots.checkpointer import Checkpointer
from loops.snapshots.policy import Boundary, Work
from loops.snapshots.snapshotter import Resumed, Snapshotter
from tensorstore_fmt.internal import Progress, Stage

_threads_with_a_run: list[int] = []


@contextmanager
def alone_in_the_process() -> Iterator[None]:
    """A block for a run, which gives a notice if another thread has one."""
    own = threading.get_ident()
    if any(thread != own for thread in _threads_with_a_run):
        notify(
            "Another thread is training too. The two share the random generators, so neither "
            "is reproducible or resumes exactly. Use a process for each."
        )
    _threads_with_a_run.append(own)
    try:
        yield
    finally:
        _threads_with_a_run.remove(own)


class Trainer:
    """Starts or resumes a run, takes its turns, and ends it. `stack` undoes its set-up."""

    def __init__(self, arguments: Arguments, stack: ExitStack, outbox: deque[events.Event]) -> None:
        stack.enter_context(alone_in_the_process())
        self.state = state = TrainingState(arguments, stack)
        if arguments.recover is not None and state.ranks.size > 1:
            raise ValueError(
                "recover= needs a single process, since the other ranks would not know of the "
                "error. Give torchrun --max-restarts in its place."
            )
        self.resumed_from: str | None = None
        self.paused_by: str | None = None
        self._stages = Stages(state, outbox)
        self._host = FitHost(self._stages)
        self.snapshotter = snapshotter = Snapshotter(self._host.host()) if state.options else None
        self._check = snapshotter.check if snapshotter else None
        self._checkpointer = stack.enter_context(Checkpointer(snapshotter, state.ranks))
        self._recoverer = Recoverer(
            self._stages, self._host, snapshotter, self._checkpointer.signals
        )
        self._announced = False
        stack.push(self._end)
        if snapshotter is not None and state.options is not None:
            self._host.check_that_it_can_be_saved()
            snapshotter.open_if_only_to_read(state.options, state.ranks)
            stack.callback(snapshotter.close)

    @property
    def finished(self) -> bool:
        return self.state.progress.stage is Stage.FINISHED

    @property
    def over(self) -> bool:
        return self.state.progress.stage is Stage.FINISHED or self.paused_by is not None

    @property
    def stop_reason(self) -> str | None:
        return self.state.progress.stop_reason if self.finished else self.paused_by

    @property
    def origins(self) -> Sequence[Any]:
        """The snapshots that the run has branched off from, or gone back to."""
        return self.snapshotter.directory.origins if self.snapshotter else ()

    def start(self) -> None:
        state, given = self.state, self.state.arguments
        resumed = self.snapshotter.resume() if self.snapshotter else None
        if self.snapshotter is not None and not self.finished:
            self.snapshotter.require_writable()
        self.resumed_from = resumed.path if resumed else None
        if resumed is None:
            if state.seeds_generators:
                rng.seed_everything(state.seed.value)
            if given.init is not None:
                given.init(given.model)
                self._host.note_init()
            if state.distinct_ranks.rank:
                rng.seed_from(state.seed.value, "training", state.ranks.rank)
        self._stages.start_clock()
        self._at_start = state.progress
        self._host.note_start()
        is_new_branch = self.snapshotter is not None and self.snapshotter.is_new_branch
        self._announce(resumed, compares=not is_new_branch)
        if resumed is None:
            scoring.require_best_metric(self._stages)
        if is_new_branch or (given.recover is not None and resumed is None):
            self.save("start", waits=is_new_branch)

    def turn(self) -> None:
        """Do one piece of work: a step, a validation batch or a decision."""
        try:
            self._stages.turn(self._check)
            self._tell_verdict()
        except Exception as error:
            self._recover_from(error)

    def between_turns(self, *, alone: bool) -> None:
        """Let the checkpointer save or stop. With `alone`, no code of the caller's runs next."""
        try:
            self._between_turns(alone=alone)
        except Exception as error:
            self._recover_from(error)

    def leave(self) -> None:
        """The caller is done with the run, whether or not it has finished."""
        self._between_turns(leaves=True)
        self._checkpointer.finish()

    def save(self, reason: str, *, waits: bool) -> None:
        self._checkpointer.save(self._boundary(), reason, waits=waits)

    def _between_turns(self, *, alone: bool = False, leaves: bool = False) -> None:
        state, stages, checkpointer = self.state, self._stages, self._checkpointer
        reviews = self._host.has_hooks and state.progress.stage is Stage.REVIEWING
        work: Work = "hooks" if reviews else "step"
        agreed = checkpointer.agree(work, stages.seconds(), stages.saw_bad_loss)
        stages.agreed_seconds, suspicious = agreed[-2:]
        if suspicious:
            stages.saw_bad_loss = False
            state.step.check.read_flag()
        if state.rules.stop.restart_counting:
            self.paused_by = self._limit_of_this_start()
        ends = leaves or self.over
        try:
            checkpointer.between_steps(self._boundary(work, alone=alone, ends=ends), agreed)
        except Interrupted:
            self._tell_verdict()
            raise
        if ends and self._check is not None:
            self._check.conclude()
            self._tell_verdict()
        if checkpointer.is_stopping and not stages.is_muted:
            self._take_steps_for_the_resume()

    def _boundary(
        self, work: Work = "step", *, alone: bool = False, ends: bool = False
    ) -> Boundary:
        state, progress = self.state, self.state.progress
        phase = progress.best_phase if state.rules.kept_best else None
        best = [phase.best_step or 0, *(one.step for one in phase.leaders)] if phase else []
        return Boundary(
            progress.step,
            work,
            is_best=progress.step in best and self._stages.before.stage is Stage.REVIEWING,
            best_steps=best,
            ends=ends,
            may_overlap=self._host.a_plain_step_follows if alone else lambda: False,
            position=self._stages.position,
        )

    def _take_steps_for_the_resume(self) -> None:
        """After a signal's snapshot, take the steps that the self-check records, and undo them."""
        assert self.snapshotter is not None
        if not self._host.only_observers:
            self.snapshotter.check.leave_out_listeners()
        try:
            with self._stages.muted():
                try:
                    while True:
                        self._stages.turn(self._check)
                        self._between_turns()
                except Exception:
                    # The resumed run will meet the same error, with its listeners there to hear it.
                    if self.state.ranks.size == 1:
                        self._checkpointer.stop_if_saved()
                    raise
        except Interrupted:
            self._host.go_on(self.snapshotter.restore())
            raise

    def _limit_of_this_start(self) -> str | None:
        state, origin, now = self.state, self._at_start, self.state.progress
        if now.before_ending is not None:
            return None
        if not now.phases or now.stage not in (Stage.TRAINING, Stage.BETWEEN_EPOCHS):
            return None
        reason = state.rules.stop._limit_reached(
            now.step - origin.step,
            now.epoch - origin.epoch,
            self._stages.agreed_seconds - origin.seconds,
        )
        # What needs no further step is still done: an epoch's validation, or the run's end.
        if reason is None or state.rules.ending(now):
            return None
        return None if now.stage is Stage.TRAINING and state.batches.at_end() else reason

    def _recover_from(self, error: Exception) -> None:
        self._checkpointer.stop_if_saved()
        resumed, skips = self._recoverer.recover(error)
        self._tell_verdict()
        self._stages.before = Progress()
        self._announce(resumed, compares=not skips)
        if skips:
            self.save("start", waits=True)  # A later start must leave out the same steps.

    # Events

    def _announce(self, resumed: Resumed | None, *, compares: bool) -> None:
        state, snapshotter = self.state, self.snapshotter
        steps, epochs = state.rates.run_length(state.rules.phases)
        position = resumed and self._stages.position
        self._checkpointer.start(state.progress.step, position, total_steps=steps)
        if snapshotter is not None and resumed is not None:
            compares &= not self.finished
            snapshotter.announce(resumed, compares=compares)
            state.batches.loader._report_differences(not compares)
        self._announced = True
        self._stages.emit(
            events.RunStarted,
            state.arguments.model,
            state.optimizers.by_name,
            state.device.where,
            snapshotter and snapshotter.directory.name,
            resumed and resumed.path,
            self.finished,
            steps,
            epochs,
            state.config,
            state.progress.skipped_steps,
        )
        if snapshotter is not None:
            snapshotter.watch()
        self._host.go_on(resumed)
        if resumed is not None and self._host.has_other_validation:
            scoring.revalidate_best(self._stages)
        elif self.finished and state.progress.final is None:
            scoring.score_final(self._stages)

    def _tell_verdict(self) -> None:
        if (verdict := self._checkpointer.new_verdict()) is not None:
            self.state.batches.loader._report_differences(True)
            self._stages.emit(events.ResumeChecked, *verdict.event_fields)

    def _end(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self.finished:
            self._stages.leave_stage()
        if not self._announced:
            return
        if self.snapshotter is not None:
            self._host.note_end()
        final = self.state.progress.final if self.finished else None
        score = final and final.score
        self._stages.emit(
            events.RunEnded,
            self.finished,
            reason_for_the_end(error, self.stop_reason),
            final and final.in_words(self.origins),
            score and {"loss": score.loss, **score.metrics},
        )
