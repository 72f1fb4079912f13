"""One start of a run: the machine's turns, and the snapshots and stops between them."""

import math
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import tensorstore_fmt as tsf
from loops import events
from loops.engine.batch_stream import MicroBatches
from loops.engine.divergence import Replay
from loops.engine.evaluation import Validation, metric_values
from loops.engine.logs import Logs
from loops.engine.loss import Sums
from loops.engine.snapshot_state import SnapshotState, is_from_these_ranks
from loops.engine.state import Arguments, TrainingState
from loops.engine.step import StepResult
from loops.errors import Diverged, diverged, notify
from loops.machine.plans import SWA, Simple
from loops.machine.transitions import (
    Action,
    Cut,
    Evaluated,
    Exhausted,
    Ready,
    Report,
    Resumed,
    Stepped,
    Summed,
    Validated,
    advance,
)
from loops.runtime import rng, wrappers
from loops.runtime.signals import Interrupted, StopSignal, stop_message
from loops.snapshots.self_check import CHANGED, Verdict
from tensorstore_fmt.internal import Progress, Row, Stage, some, span

_threads_with_a_run: list[int] = []


@contextmanager
def _alone() -> Iterator[None]:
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
    """Does the work of each of the machine's stages, carries out its actions, and saves and stops.

    `outbox` gets each event after the listeners, for a caller who iterates over the run.
    """

    def __init__(
        self, arguments: Arguments, stack: ExitStack, outbox: deque[events.Event], checks: bool
    ) -> None:
        stack.enter_context(_alone())
        self._signals = stack.enter_context(StopSignal())
        self.state = state = TrainingState(arguments, stack)
        if arguments.recover is not None and state.ranks.size > 1:
            raise ValueError(
                "recover= needs a single process, since the other ranks would not know of the "
                "error. Give torchrun --max-restarts in its place."
            )
        self.resumed_from: str | None = None
        self.paused_by: str | None = None
        self.resume_verified: bool | None = None
        self._outbox = outbox
        self._snapshotter = state.snapshotter
        self._check = state.snapshotter.check if checks and state.snapshotter else None
        self._verdict: Verdict | None = None
        self._obstacle: str | None = None
        """Why the steps after the latest restore cannot be compared with the first attempt's."""
        self._steps = 0
        """How many steps this start has taken."""
        self._rehearsed = self._muted = False
        self._next_trial = 1
        self._announced = False
        self._recoveries = 0
        self._before = state.progress
        """The progress before the latest report."""
        self._result = StepResult(Sums())
        self._rewind: Callable[[], None] | None = None
        """While a step is under way, what puts torch's generators back to its start."""
        self._saved: Progress | None = None
        self._never_finite: set[str] = set()
        self._saw_bad_loss = False
        """A listener has read a loss that is not finite, so the device's flag is worth a read."""
        self._clock_origin, self._agreed_seconds = time.monotonic(), 0.0
        stack.push(self._end)
        if self._snapshotter is not None:
            self._snapshot_state = SnapshotState(state, self._snapshotter.options)
            self._snapshot_state.check_that_it_can_be_saved()
            self._snapshotter.open()
            stack.push(self._snapshotter.close)

    @property
    def finished(self) -> bool:
        return self.state.progress.stage is Stage.FINISHED

    @property
    def over(self) -> bool:
        return self.state.progress.stage is Stage.FINISHED or self.paused_by is not None

    @property
    def stop_reason(self) -> str | None:
        return self.state.progress.stop_reason if self.finished else self.paused_by

    # The life of a start

    def start(self) -> None:
        state, given, snapshotter = self.state, self.state.arguments, self._snapshotter
        self.resumed_from = None if snapshotter is None else snapshotter.resume(self._restore)
        if self.resumed_from is None:
            state.optimizers.zero_grad()
            rng.seed_everything(given.seed)
            if given.init is not None:
                given.init(given.model)
            if state.distinct_ranks.rank:
                rng.seed_from(given.seed, "training", state.ranks.rank)
            if given.init is not None or snapshotter is None:
                state.weights.note_frozen()
        if snapshotter is not None and self._obstacle is not None:
            snapshotter.abandon_later_weights()
        self._agreed_seconds = state.progress.seconds
        self._clock_origin = time.monotonic() - self._agreed_seconds
        self._at_start = state.progress
        self._announce(self.resumed_from)
        if snapshotter is not None:
            # A resumed run does not call init, so it would lack what that did to frozen parameters.
            self._snapshot_state.left_out(afresh=given.init is not None and not self.resumed_from)
            # A parameter may hold infinities on purpose, as a mask does.
            self._never_finite = set(state.weights.not_finite())
            if snapshotter.is_branching:
                self.save("start", wait=True)
            elif given.recover is not None and self.resumed_from is None:
                self.save("start")

    def turn(self) -> None:
        """Do one piece of work: a step, a validation batch or a decision."""
        try:
            self._turn()
        except Exception as error:
            self._recover_from(error)

    def _turn(self) -> None:
        progress = self.state.progress
        stage = progress.stage
        if self.state.takes_turns:
            # What listeners and optimizers draw is then the same on all ranks, and needs no saving.
            rng.seed_from(self.state.arguments.seed, stage.name, progress.epoch, progress.step)
        if stage is not Stage.TRAINING:
            self.wait_for_copy()
        self._advance(_WORK[stage](self) if stage in _WORK else Ready())

    def between_turns(self) -> None:
        """Save or stop, if any rank has a reason to."""
        try:
            self._between_turns()
        except Exception as error:
            self._recover_from(error)

    def leave(self, *, after_a_turn: bool) -> None:
        """The caller is done with the run, whether or not it has finished."""
        if after_a_turn:
            self._between_turns()
        self._save_for_exit("end")
        self._conclude()
        # A signal that came during the last save must not end one rank alone.
        if number := self.state.ranks.max(self._signals.received or 0)[0]:
            self._interrupt(signal.Signals(int(number)))

    def _between_turns(self) -> None:
        state, snapshotter = self.state, self._snapshotter
        number, late, self._agreed_seconds, suspicious = state.ranks.max(
            self._signals.received or 0,
            snapshotter is not None and snapshotter.is_late(),
            self._seconds(),
            self._saw_bad_loss,
        )
        if suspicious:
            self._saw_bad_loss = False
            state.step.check.read_flag()
        if state.rules.stop.restart_counting:
            self.paused_by = self._limit_of_this_start()
        leaving = number or self.paused_by
        if snapshotter is not None:
            step, reviewed = state.progress.step, self._before.stage is Stage.REVIEWING
            is_best = reviewed and step in self._best_steps()
            reason = (
                "end" if self.finished else snapshotter.due(step, is_best=is_best, late=bool(late))
            )
            if reason in ("best", "end") or (reason and not leaving):
                self.save(reason)
            elif self._steps and not self._rehearsed and not leaving:
                self._rehearsed = True
                self._snapshot_state.rehearse()
        if leaving:
            self._save_for_exit("signal" if number else "end")
        if leaving or self.finished:
            self._conclude()
        if number:
            self._record_steps_for_the_resume()
            self._interrupt(signal.Signals(int(number)))

    def _best_steps(self) -> list[int | None]:
        phase = self.state.progress.best_phase
        return [phase.best_step, *(one.step for one in phase.leaders)] if phase else []

    def _conclude(self) -> None:
        if self._check is not None:
            self._tell(self._check.conclude())

    def _tell(self, verdict: Verdict | None) -> None:
        if verdict is None:
            return
        if self.resume_verified is not False:
            self.resume_verified = verdict.verified
        # From here on, the loader speaks for itself.
        self.state.batches.loader._reports = True
        verdict.tell(self.state.ranks)
        first = verdict.step if verdict.verified is False else None
        fields = verdict.verified, str(verdict), verdict.resumed_at, first, verdict.part
        self._emit(events.ResumeChecked, *fields, verdict.rounding)

    def _record_steps_for_the_resume(self) -> None:
        """After a signal's snapshot, take steps that the resume will repeat, and undo them."""
        state, snapshotter, check = self.state, self._snapshotter, self._check
        if snapshotter is None or check is None or not snapshotter.options.check_after_signal:
            return
        if self.finished or not check.is_recording:
            return
        if state.ranks.max(not state.listeners.only_observe)[0]:
            check.leave_out_listeners()
        last, signals, self._muted = state.progress.step + 2, self._signals._count, True
        try:
            # The resumed run will meet the same error, with its listeners there to hear of it.
            with suppress(Exception) if state.ranks.size == 1 else nullcontext():
                while state.progress.step < last and not self.finished:
                    if state.ranks.max(self._signals._count > signals)[0]:
                        break
                    self._turn()
            check.wait()
            snapshotter.restore_newest(self._restore)
        finally:
            self._muted = False

    def _seconds(self) -> float:
        """The run's time, over all its starts, by this rank's clock."""
        return time.monotonic() - self._clock_origin

    def _limit_of_this_start(self) -> str | None:
        state, origin, now = self.state, self._at_start, self.state.progress
        if now.before_ending is not None:
            return None
        if not now.phases or now.stage not in (Stage.TRAINING, Stage.BETWEEN_EPOCHS):
            return None
        reason = state.rules.stop._limit_reached(
            now.step - origin.step,
            now.epoch - origin.epoch,
            self._agreed_seconds - origin.seconds,
        )
        # What needs no further step is still done: an epoch's validation, or the run's end.
        if reason is None or state.rules.ending(now):
            return None
        return None if now.stage is Stage.TRAINING and state.batches.at_end() else reason

    def _interrupt(self, received: signal.Signals) -> None:
        if self.state.ranks.rank == 0:
            directory = None if self._snapshotter is None else self._snapshotter.directory
            print(stop_message(received, self.state.progress.step, directory), file=sys.stderr)
        raise Interrupted(received)

    # Failures

    def _recover_from(self, error: Exception) -> None:
        state, snapshotter, recovery = self.state, self._snapshotter, self.state.arguments.recover
        transient = recovery is not None and isinstance(error, recovery.errors)
        gives_up = recovery is None or not transient or self._recoveries == recovery.times
        failed = state.progress.step + (self._rewind is not None or not self._steps)
        if isinstance(error, Diverged):
            if gives_up or (recovery is not None and recovery.skip_batches):
                self._explain(error)
            failed = error.step or failed
            if snapshotter is not None and not transient:
                path = snapshotter.newest_path()
                last = f"The last good snapshot is {path}." if path else "There is no snapshot yet."
                error.args = (f"{error} {last}",)
                snapshotter.abandon_later_weights(max(failed - 1, 0))
        if recovery is None or snapshotter is None or gives_up:
            if recovery is not None and transient:
                error.add_note(f"The run has recovered {recovery.times} times, which is its limit.")
            raise error
        self._recoveries, self._rewind = self._recoveries + 1, None
        count = -(-recovery.skip_batches // state.batches_a_step)
        if count:
            self._conclude()  # No later step can be compared with an earlier attempt's.
            path = snapshotter.restore_before(failed - count + 1, self._restore)
        else:
            path = snapshotter.restore_newest(self._restore)
        if path is None:
            raise error
        notice = f"Recovering from {error!r} with {path} ({self._recoveries} of {recovery.times})."
        if count:
            first = max(failed - count, state.progress.step) + 1
            state.skips.add(first, first + count - 1)
            notice += f" The data of these steps is left out: {span(first, first + count - 1)}."
            snapshotter.abandon_later_weights()
        notify(notice)
        self._before = Progress()
        self._announce(path, compares=not count)
        if count:
            self.save("start", wait=True)  # A later start must leave out the same steps.

    def _explain(self, error: Diverged) -> None:
        """Add to the error where the first value that is not finite arose."""

        def go_back() -> bool:
            snapshotter = self._snapshotter
            return snapshotter is not None and bool(snapshotter.restore_newest(self._restore))

        replay = Replay(self.state, go_back, self._turn, self._bad_parameters, self._signals)
        check, self._check, self._muted = self._check, None, True
        try:
            replay.explain(error, self._rewind)
        finally:
            self._check, self._muted = check, False

    def _announce(self, resumed_from: str | None, *, compares: bool = True) -> None:
        state, self._announced = self.state, True
        is_new = self._snapshotter is not None and self._snapshotter.is_branching
        if (
            resumed_from is not None
            and self._check is not None
            and compares
            and not (self.finished or is_new)
        ):
            self._check.resumed(state.progress.step, self._obstacle)
            state.batches.loader._reports = False
        totals = zip(*map(state.rates.length, state.rules.phases), strict=True)
        steps, epochs = (None if None in each else sum(each) for each in totals)
        self._emit(
            events.RunStarted,
            state.arguments.model,
            state.optimizers.by_name,
            state.device.where,
            self._snapshotter and self._snapshotter.directory,
            resumed_from,
            self.finished,
            steps,
            epochs,
            state.config,
        )

    def _end(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self.finished:
            self._leave_stage()
        if self._announced:
            reason = (
                "interrupted" if isinstance(error, Interrupted | KeyboardInterrupt) else "error"
            )
            reason = reason if error else self.stop_reason or "left"
            self._emit(events.RunEnded, self.finished, reason)

    def _emit(self, kind: type[events.Event], *fields: Any, epoch: int | None = None) -> None:
        if self._muted:
            return
        progress = self.state.progress
        phase = (progress.phases or self.state.rules.phases[:1])[-1].kind
        event = kind(progress.step, progress.epoch if epoch is None else epoch, phase, *fields)
        self.state.listeners.emit(event)
        if kind is not events.StepStarted:
            self._outbox.append(event)

    # Snapshots

    def save(self, reason: str, *, wait: bool = False) -> None:
        state, snapshotter, began = self.state, self._snapshotter, time.monotonic()
        if snapshotter is None:
            raise ValueError("This run has no snapshots= directory to save in.")
        snapshotter.wait_for_copy()
        self._refuse_divergence()
        background = snapshotter.options.background and not wait and reason != "end"
        self._emit(events.SnapshotStarted, reason)
        # Only the usual step is known to leave the weights alone until its update.
        overlaps = reason in ("steps", "seconds") and state.progress.stage is Stage.TRAINING
        overlaps = overlaps and state.arguments.step is None
        snapshotter.pin(filter(None, self._best_steps()))
        snapshotter.save(
            state.progress.step,
            self._snapshot_state.parts(),
            best=reason == "best",
            background=background,
            overlap=self._snapshot_state.overlappable_tensors(
                snapshotter.left_alone if overlaps else {}
            ),
        )
        self._saved, self._rehearsed = state.progress, self._rehearsed or self._steps > 0
        self._snapshot_state.report_replicas(snapshotter.differing_replicas())
        self._emit(events.SnapshotEnded, reason, background, time.monotonic() - began)

    def wait_for_copy(self) -> None:
        """Wait until no snapshot is reading the weights."""
        if self._snapshotter is not None:
            self._snapshotter.wait_for_copy()

    def _save_for_exit(self, reason: str) -> None:
        """Make sure that this position is on disk, if the run has a directory."""
        if (snapshotter := self._snapshotter) is not None:
            snapshotter.wait_for_copy()
            if (
                self._saved is not self.state.progress
                or self.state.ranks.max(snapshotter.dropped)[0]
            ):
                self.save(reason, wait=True)
            snapshotter.wait()

    def _bad_parameters(self) -> list[str]:
        return [name for name in self.state.weights.not_finite() if name not in self._never_finite]

    def _refuse_divergence(self) -> None:
        """A finite loss can have NaN gradients, which show in the loss only a step later."""
        self.state.step.check.read_flag()
        bad = self._bad_parameters()
        if self.state.ranks.max(len(bad))[0]:
            which = f"The parameter {bad[0]}" if bad else "A parameter on another rank"
            step = self.state.progress.step
            raise diverged(f"{which} is not finite after step {step}.", step)

    def _restore(self, file: tsf.File) -> int:
        """Set the whole run from a snapshot, whatever state an error has left it in."""
        state = self.state
        progress, notices = self._snapshot_state.compare(file)
        self._leave_stage()
        if is_from_these_ranks(file, state):
            self._warm_up_ddp(progress)
        own_buffers = self._snapshot_state.restore(file, progress)
        with rng.preserved():
            self._advance(Resumed())
            self._enter_stage()
            if own_buffers and state.progress.stage is progress.stage:
                state.weights.load(own_buffers)
        self._saved = state.progress
        self._obstacle = CHANGED if notices else None
        for notice in () if self._muted else notices:
            notify(notice)
        return state.progress.step

    def _warm_up_ddp(self, progress: Progress) -> None:
        """Take a step whose results the restore is about to overwrite.

        DDP regroups its buckets after its first step, and from three ranks up the grouping decides
        the order in which gradients are added.
        """
        state = self.state
        over = progress.stage is Stage.FINISHED and not state.rules.reopens(progress)
        if over or state.distinct_ranks.size < 3 or not progress.step:
            return
        if not wrappers.replicas(state.model):
            return
        if state.batches.one_shot:
            notify("With data that can be read only once, DDP on three ranks or more is not exact.")
            return
        state.batches.start_pass(0)
        if (batches := state.batches.take(1)) is not None:
            self._run_step(batches, 0, 0)

    # The work of the stages

    def _advance(self, report: Report) -> None:
        state = self.state
        self._report, self._before = report, state.progress
        state.progress, actions = advance(state.rules, state.progress, report)
        for action in actions:
            _ACTIONS[action](self)

    def _train(self) -> Report:
        state = self.state
        ending = state.rules.ending(state.progress)
        batches = None if ending else state.batches.take(state.batches_a_step)
        if batches is None:
            self.wait_for_copy()
            return Cut() if ending and not state.batches.at_end() else Exhausted()
        self._emit(events.StepStarted, batches.batches)
        self._prepare_step()
        if self._check is not None:
            self._check.before_step(batches.batches[: batches.real], batches.numbers)
        self._rewind = rng.torch_rewinder()
        self._result = result = self._step(batches)
        self._rewind = None
        self._steps += 1
        if self._check is not None:
            in_data = state.batches.loader._difference
            self._verdict = self._check.after_step(result.sums.mean, in_data)
        loss = result.sums.mean() if state.rules.stop._watches_loss else None
        return Stepped(loss, self._seconds() if state.ranks.size == 1 else self._agreed_seconds)

    def _prepare_step(self) -> None:
        """Follow what listeners and validations have done to the model since the last step."""
        state, snapshotter = self.state, self._snapshotter
        if unfrozen := state.weights.track_trainable():
            self._refuse_unsynchronized(unfrozen)
            self._next_trial = max(self._next_trial, self._steps)
        if state.optimizers.may_be_evaluating:
            self.wait_for_copy()
            state.optimizers.train()
        if snapshotter is not None:
            state.optimizers.check_groups()
            if state.batches.groups == 1:
                state.weights.check_structure()
            if self._steps == self._next_trial and state.arguments.step is None:
                snapshotter.try_overlap(state.weights.updated())
        state.rates.before_step()

    def _refuse_unsynchronized(self, unfrozen: list[str]) -> None:
        if self.state.model is not self.state.arguments.model and self.state.ranks.size > 1:
            raise ValueError(
                f"{some(unfrozen)} was frozen when the run began, so DistributedDataParallel does "
                "not exchange its gradients, and the ranks would drift apart. Leave it unfrozen "
                "from the start, with a learning rate of 0 until it should train."
            )

    def _step(self, batches: MicroBatches) -> StepResult:
        state, progress = self.state, self.state.progress
        if progress.step + 1 in state.skips:
            self.wait_for_copy()
            state.step.logs = Logs()
            return StepResult(Sums(), updated=False)
        buffers = state.weights.copy_of_buffers() if state.step.check.skips else None
        result = self._run_step(batches, progress.step, progress.epoch)
        self.wait_for_copy()
        if result.finite:
            state.epoch_sums.add(result.sums.loss, result.sums.weight)
            state.step.logs.require_other_names(state.arguments.metrics or ())
            state.epoch_logs.add(state.step.logs)
            state.row_logs.add(state.step.logs)
        if result.updated:
            state.rates.after_update()
            phase = state.rules.phase(progress)
            if isinstance(phase, Simple) and phase.ema is not None:
                state.weights.update_average("ema", 1 - phase.ema)
        elif buffers and not result.finite:
            # The forward pass may have put NaN in batch-norm statistics.
            state.weights.load(buffers)
        return result

    def _run_step(self, batches: MicroBatches, step: int, epoch: int) -> StepResult:
        given = self.state.arguments
        if given.step is not None:
            return self.state.step.run_custom(given.step, batches, step, epoch)
        assert given.loss is not None
        return self.state.step.run(given.loss, batches, step)

    def _validate(self) -> Report:
        validation = self._validation()
        return Evaluated() if validation.next_batch() else Validated(validation.score())

    def _validation(self) -> Validation:
        assert self.state.validation is not None
        return self.state.validation

    def _sum_up(self) -> Report:
        state, progress = self.state, self.state.progress
        state.step.check.read_flag()
        ends_epoch = progress.epoch_end is not None
        sums = now = Sums(*state.epoch_sums.read())
        if not ends_epoch:
            before, state.sums_at_last_row = state.sums_at_last_row, now
            sums = Sums(now.loss - before.loss, now.weight - before.weight)
        logs = state.epoch_logs if ends_epoch else state.row_logs
        row = Row(
            progress.epoch,
            sums.mean(),
            step=progress.step,
            learning_rate=state.rates.last,
            training_metrics=metric_values(state.metrics, "training", logs, state.distinct_ranks),
            ends_epoch=ends_epoch,
        )
        state.row_logs.clear()
        return Summed(row)

    def _measure_norms(self) -> Report:
        state, phase = self.state, self.state.rules.phase(self.state.progress)
        assert isinstance(phase, SWA)
        # Data without a length may have no end either.
        trained_on = state.progress.phase.step * state.batches_a_step
        most = phase.norm_batches or (trained_on if state.batches.length is None else math.inf)
        group = state.batches.take_round(most) if state.batch_norm.layers else None
        if group is None:
            return Exhausted()
        assert state.inference is not None
        state.batch_norm.measure(group, state.batches.groups, state.inference, state.in_order)
        return Evaluated()

    # The machine's actions

    def _start_phase(self) -> None:
        self.state.rates.start_phase(self.state.rules.phase(self.state.progress))
        self._emit(events.PhaseStarted)

    def _end_phase(self) -> None:
        self._emit(events.PhaseEnded, self.state.progress.stop_reason)

    def _start_epoch(self) -> None:
        state, phase = self.state, self.state.progress.phase
        # A phase that is counted in steps takes the data from where the one before it stopped.
        takes_over = len(state.progress.phases) > 1 and phase.epoch == 0
        if not (
            takes_over and state.rules.phase(state.progress).steps and not state.batches.at_end()
        ):
            state.batches.start_pass()
        state.epoch_sums, state.sums_at_last_row = Sums(), Sums()
        state.epoch_logs.clear()
        state.metrics.reset("training")
        state.rates.start_epoch(state.progress.factor, phase.epoch, phase.new_validation_loss())
        self._emit(events.EpochStarted)

    def _end_epoch(self) -> None:
        row = self.state.progress.phase.curve[-1]
        self._emit(events.EpochEnded, row, epoch=row.epoch)

    def _end_step(self) -> None:
        state, result = self.state, self._result
        read_loss = partial(self._read_loss, result)
        readers = read_loss, self._metrics_so_far, state.step.logs.means
        self._emit(events.StepEnded, state.rates.last, not result.updated, *readers)
        state.optimizers.zero_grad()
        if self._snapshotter is not None and not self._muted:
            step = state.progress.step
            self._snapshotter.keep_weights(range(step, step + 1), self._snapshot_state.parts)
        verdict, self._verdict = self._verdict, None
        self._tell(verdict)

    def _metrics_so_far(self) -> dict[str, float]:
        return self.state.metrics.compute("training") | self.state.epoch_logs.means()

    def _read_loss(self, result: StepResult) -> float:
        loss = result.sums.mean()
        self._saw_bad_loss |= not math.isfinite(loss)
        return loss

    def _start_validation(self) -> None:
        self.state.step.check.read_flag()
        self._settle_weights()
        ema = self.state.progress.stage is Stage.VALIDATING_EMA
        self._validation().start()
        self._enter_stage()
        self._emit(events.ValidationStarted, "ema" if ema else "model")

    def _end_validation(self) -> None:
        assert isinstance(self._report, Validated)
        self._leave_stage()
        which = "ema" if self._before.stage is Stage.VALIDATING_EMA else "model"
        self._emit(
            events.ValidationEnded, which, self._report.score.loss, self._report.score.metrics
        )

    def _keep_best(self) -> None:
        weights = self.state.weights
        weights.copies["best"] = None  # So that there are not two at once.
        self._settle_weights()
        weights.copies["best"] = weights.clone()

    def _settle_weights(self) -> None:
        """Put the weights that are to be evaluated or kept in the model."""
        self.wait_for_copy()
        self.state.optimizers.evaluate()
        self.state.weights.settle()

    def _add_to_average(self) -> None:
        self.wait_for_copy()
        self.state.optimizers.evaluate()
        self.state.weights.update_average(
            "average", 1 / self.state.progress.phase.number_of_averaged_models
        )

    def _mark_ending(self) -> None:
        copies = self.state.weights.copies
        copies["best_before_ending"] = copies["best"]

    def _reopen(self) -> None:
        state, copies = self.state, self.state.weights.copies
        copies.update(best=copies["best_before_ending"], best_before_ending=None, final=None)
        state.batch_norm.sums = {}
        state.batches.back_to_bookmark()

    def _hand_over(self) -> None:
        state, copies = self.state, self.state.weights.copies
        state.optimizers.evaluate()
        if state.rules.restores_best(self._before):
            state.weights.load(copies["best"] or {})
        copies.update(ema=None, best_before_ending=None)
        state.optimizers.reset_state()

    def _start_norm_pass(self) -> None:
        state = self.state
        self._settle_weights()
        if state.batch_norm.layers:
            state.batches.bookmark = state.batches.state_dict()
            state.batches.start_pass(goes_on=state.batches.one_shot)
        self._enter_stage()

    def _finish(self) -> None:
        state, weights = self.state, self.state.weights
        if self._before.stage is Stage.RECOMPUTING_NORMS:
            # Buffers other than the recomputed ones go back to what training left in them.
            weights.swap_back()
            weights.swap_in(weights.copies["average"] or {})
            state.batch_norm.finish()
            weights.copies["final"] = weights.clone()
        else:
            self._settle_weights()
            restores = state.rules.restores_best(state.progress)
            weights.copies["final"] = weights.copies["best"] if restores else {}
            self._enter_stage()

    # What a stage needs in the model, whether it was entered just now or in an earlier process

    def _enter_stage(self) -> None:
        state, stage = self.state, self.state.progress.stage
        if weights := state.weights.copies.get(_SWAPPED_IN.get(stage, "")):
            state.weights.swap_in(weights)
        if stage in (Stage.VALIDATING, Stage.VALIDATING_EMA):
            state.modes.evaluate()

    def _leave_stage(self) -> None:
        if self.state.modes.evaluating:
            self.state.weights.reshard()
            self.state.modes.train_again()
        self.state.weights.swap_back()


_WORK: dict[Stage, Callable[[Trainer], Report]] = {
    Stage.TRAINING: Trainer._train,
    Stage.VALIDATING: Trainer._validate,
    Stage.VALIDATING_EMA: Trainer._validate,
    Stage.REVIEWING: Trainer._sum_up,
    Stage.RECOMPUTING_NORMS: Trainer._measure_norms,
}
_ACTIONS: dict[Action, Callable[[Trainer], None]] = {
    Action.START_PHASE: Trainer._start_phase,
    Action.END_PHASE: Trainer._end_phase,
    Action.START_EPOCH: Trainer._start_epoch,
    Action.END_EPOCH: Trainer._end_epoch,
    Action.END_STEP: Trainer._end_step,
    Action.START_VALIDATION: Trainer._start_validation,
    Action.END_VALIDATION: Trainer._end_validation,
    Action.KEEP_BEST: Trainer._keep_best,
    Action.ADD_TO_AVERAGE: Trainer._add_to_average,
    Action.MARK_ENDING: Trainer._mark_ending,
    Action.REOPEN: Trainer._reopen,
    Action.HAND_OVER: Trainer._hand_over,
    Action.START_NORM_PASS: Trainer._start_norm_pass,
    Action.FINISH: Trainer._finish,
}
_SWAPPED_IN = {
    Stage.VALIDATING_EMA: "ema",
    Stage.RECOMPUTING_NORMS: "average",
    Stage.FINISHED: "final",
}
