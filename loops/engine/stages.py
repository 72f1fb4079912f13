"""The work of each of the machine's stages, and the actions that the machine asks for."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from loops import events
from loops.engine.batch_stream import MicroBatches
from loops.engine.custom_step import run_custom
from loops.engine.evaluation import Validation, metric_values
from loops.engine.loss import Sums
from loops.engine.state import TrainingState
from loops.engine.step import StepResult
from loops.errors import Diverged
from loops.machine.plans import SWA, Simple, loss_for_schedule
from loops.machine.transitions import (
    Action,
    Cut,
    Evaluated,
    Exhausted,
    Ready,
    Report,
    Stepped,
    Summed,
    Validated,
    advance,
)
from loops.runtime import rng, wrappers
from loops.verdict.self_check import SelfCheck
from tensorstore_fmt.internal import Progress, Row, Stage, some

VALIDATING = (Stage.VALIDATING, Stage.VALIDATING_EMA, Stage.VALIDATING_FINAL)
MOST_SKIPPED_IN_A_ROW = 100
"""float16's scaler halves at each, so no scale is left to try long before that."""


class Stages:
    """Takes a run's turns. `outbox` gets each event after the listeners, for a `Run`'s caller."""

    def __init__(self, state: TrainingState, outbox: deque[events.Event]) -> None:
        self.state, self._outbox = state, outbox
        self.is_muted = self.has_stepped = False
        self.before = state.progress
        """The progress before the latest report."""
        self.position = object()
        """It is another object after each report."""
        self.rewind: Callable[[], None] | None = None
        """While a step is under way, what puts torch's generators back to its start."""
        self.saw_bad_loss = False
        """A listener has read a loss that is not finite, so the device's flag is worth a read."""
        self._result = StepResult(Sums())
        self.start_clock()

    def start_clock(self) -> None:
        self.agreed_seconds = self.state.progress.seconds
        self._clock_origin = time.monotonic() - self.agreed_seconds

    def seconds(self) -> float:
        """The run's time, over all its starts, by this rank's clock."""
        return time.monotonic() - self._clock_origin

    @contextmanager
    def muted(self) -> Iterator[None]:
        """No listener hears of the turns in this block."""
        self.is_muted = True
        try:
            yield
        finally:
            self.is_muted = False

    def emit(self, kind: type[events.Event], *fields: Any, epoch: int | None = None) -> None:
        if self.is_muted:
            return
        progress = self.state.progress
        phase = (progress.phases[-1] if progress.phases else self.state.rules.phases[0]).kind
        event = kind(progress.step, progress.epoch if epoch is None else epoch, phase, *fields)
        self.state.listeners.emit(event)
        if kind is not events.StepStarted:
            self._outbox.append(event)

    def turn(self, check: SelfCheck | None = None) -> None:
        """Do one piece of work: a step, a validation batch or a decision."""
        progress = self.state.progress
        stage = progress.stage
        if self.state.ranks_alike:
            # What listeners and optimizers draw is then the same on all ranks, and needs no saving.
            rng.seed_from(self.state.seed.value, stage.name, progress.epoch, progress.step)
        if stage is Stage.TRAINING:
            self.advance(self._train(check))
        else:
            self.advance(_WORK[stage](self) if stage in _WORK else Ready())

    def advance(self, report: Report) -> None:
        state = self.state
        self._report, self.before, self.position = report, state.progress, object()
        state.progress, actions = advance(state.rules, state.progress, report)
        for action in actions:
            _ACTIONS[action](self)

    # The work of the stages

    def _train(self, check: SelfCheck | None) -> Report:
        state = self.state
        ending = state.rules.ending(state.progress)
        batches = None if ending else state.batches.take(state.batches_a_step)
        if batches is None:
            return Cut() if ending and not state.batches.at_end() else Exhausted()
        self.emit(events.StepStarted, batches.batches)
        self._prepare_step()
        if check is not None and check.is_watching:
            check.before_batch(batches.batches[: batches.real], batches.numbers)
        self.rewind = rng.torch_rewinder()
        self._result = result = self._step(batches)
        self.rewind, self.has_stepped = None, True
        if check is not None and check.is_watching:
            loss_sums = result.sums.loss, result.sums.weight
            check.after_step(state.batches.loader._difference, loss_sums)
        skipped = result.overflowed or not result.finite
        if skipped and state.progress.skipped_in_a_row + 1 >= MOST_SKIPPED_IN_A_ROW:
            raise _never_finite(state.progress, result)
        if state.options is not None:
            values = {
                "loss": result.sums.unread_mean(),
                "learning_rate": state.rates.last,
                "gradient_norm": state.step.gradient_norm,
                "skipped": skipped,
            }
            state.curve.add(state.progress.step + 1, values | state.step.logs.unread_means())
        loss = result.sums.mean() if state.rules.stop._watches_loss else None
        seconds = self.seconds() if state.ranks.size == 1 else self.agreed_seconds
        return Stepped(loss, seconds, skipped)

    def _prepare_step(self) -> None:
        """Follow what listeners and validations have done to the model since the last step."""
        state = self.state
        if unfrozen := state.weights.track_trainable():
            self._refuse_unsynchronized(unfrozen)
            trained = state.weights.trained
            state.modes.unfreeze((trained[n] for n in trained.keys() - unfrozen), trained.values())
        if not state.listeners.only_observe and state.weights.has_other_names():
            state.weights.check_structure()
        state.optimizers.zero_grad()
        if state.optimizers.may_be_evaluating:
            state.optimizers.train()
        if state.options is not None:
            state.optimizers.check_groups()
            if state.batches.groups == 1:
                state.weights.check_structure()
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
            state.step.begin()
            return StepResult(Sums(), updated=False)
        buffers = state.weights.copy_of_buffers() if state.step.check.skips else None
        result = self.run_step(batches, progress.step, progress.epoch)
        if result.finite:
            state.epoch_sums.add(result.sums.loss, result.sums.weight)
        if result.finite and state.step.logs:
            state.step.logs.require_other_names(state.arguments.metrics or ())
            state.epoch_logs.add(state.step.logs)
            state.row_logs.add(state.step.logs)
        if result.updated:
            state.rates.after_update()
            phase = state.rules.phase(progress)
            if isinstance(phase, Simple) and phase.ema is not None:
                earlier = state.rates.updates - 1
                most = (1 + earlier) / (10 + earlier) if state.ema_warms_up else 1
                state.weights.update_average("ema", 1 - min(phase.ema, most))
        elif buffers and not result.finite:
            # The forward pass may have put NaN in batch-norm statistics.
            state.weights.load(buffers)
        return result

    def run_step(self, batches: MicroBatches, step: int, epoch: int) -> StepResult:
        given = self.state.arguments
        if given.step is not None:
            return run_custom(self.state.step, given.step, batches, step, epoch)
        assert given.loss is not None
        return self.state.step.run(given.loss, batches, step)

    def _validate(self) -> Report:
        validation = self.validation
        return Evaluated() if validation.next_batch() else Validated(validation.score())

    @property
    def validation(self) -> Validation:
        assert self.state.validation is not None
        return self.state.validation

    def _sum_up(self) -> Report:
        state, progress = self.state, self.state.progress
        state.step.check.read_flag()
        sums, before = Sums(*state.epoch_sums.read()), state.sums_at_last_row
        recent = Sums(sums.loss - before.loss, sums.weight - before.weight).mean()
        values = partial(metric_values, state.metrics, ranks=state.distinct_ranks)
        row = Row(progress.epoch, recent, step=progress.step, learning_rate=state.rates.last)
        if progress.epoch_end is None:
            row = replace(row, training_metrics=values("recent", state.row_logs), ends_epoch=False)
            state.sums_at_last_row = sums
        else:
            metrics = values("training", state.epoch_logs)
            row = replace(row, training_loss=sums.mean(), training_metrics=metrics)
            if 0 < before.weight < sums.weight:
                metrics = values("recent", state.row_logs)
                row = replace(row, recent_loss=recent, recent_metrics=metrics)
        state.row_logs.clear()
        state.metrics.reset("recent")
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
        self.emit(events.PhaseStarted)

    def _end_phase(self) -> None:
        self.emit(events.PhaseEnded, self.state.progress.stop_reason)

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
        state.metrics.reset("recent")
        state.rates.start_epoch(state.progress.factor, phase.epoch, loss_for_schedule(phase))
        self.emit(events.EpochStarted)

    def _end_epoch(self) -> None:
        row = self.state.progress.phase.curve[-1]
        self.emit(events.EpochEnded, row, epoch=row.epoch)

    def _end_step(self) -> None:
        state, result = self.state, self._result
        read_loss = partial(self._read_loss, result)
        readers = read_loss, self._metrics_so_far, state.step.logs.means
        more = state.step.gradient_norm, state.progress.skipped_steps
        self.emit(events.StepEnded, state.rates.last, not result.updated, *readers, *more)
        state.optimizers.zero_grad()

    def _metrics_so_far(self) -> dict[str, float]:
        return self.state.metrics.compute("training") | self.state.epoch_logs.means()

    def _read_loss(self, result: StepResult) -> float:
        loss = result.sums.mean()
        self.saw_bad_loss |= not math.isfinite(loss)
        return loss

    def _start_validation(self) -> None:
        self.state.step.check.read_flag()
        if self.state.progress.final is None:
            self._settle_weights()
        self.validation.start()
        self.enter_stage()
        self.emit(events.ValidationStarted, _validated_in(self.state.progress))

    def _end_validation(self) -> None:
        assert isinstance(self._report, Validated)
        score = self._report.score
        self._train_again()
        self.emit(events.ValidationEnded, _validated_in(self.before), score.loss, score.metrics)
        if self.state.progress.final is None:
            self.state.weights.swap_back()

    def _keep_best(self) -> None:
        weights = self.state.weights
        weights.copies["best"] = None  # So that there are not two at once.
        self._settle_weights()
        weights.copies["best"] = weights.clone()

    def _settle_weights(self) -> None:
        """Put the weights that are to be evaluated or kept in the model."""
        self.state.weights.check_structure()
        self.state.optimizers.evaluate()
        self.state.weights.settle()

    def _add_to_average(self) -> None:
        self.state.weights.check_structure()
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
        if state.rules.restores_best(self.before):
            state.weights.load(copies["best"] or {})
        copies.update(ema=None, best_before_ending=None)
        state.optimizers.reset_state()

    def _start_norm_pass(self) -> None:
        state = self.state
        self._settle_weights()
        if state.batch_norm.layers:
            state.batches.bookmark = state.batches.state_dict()
            state.batches.start_pass(goes_on=state.batches.one_shot)
        self.enter_stage()

    def _finish(self) -> None:
        state, weights = self.state, self.state.weights
        if self.before.stage is Stage.RECOMPUTING_NORMS:
            # Buffers other than the recomputed ones go back to what training left in them.
            weights.swap_back()
            weights.swap_in(weights.copies["average"] or {})
            state.batch_norm.finish()
            weights.copies["final"] = weights.clone()
        else:
            self._settle_weights()
            restores = state.rules.restores_best(state.progress)
            weights.copies["final"] = weights.copies["best"] if restores else {}
            self.enter_stage()

    # What a stage needs in the model, whether it was entered just now or in an earlier process

    def enter_stage(self) -> None:
        state, stage = self.state, self.state.progress.stage
        if weights := state.weights.copies.get(_SWAPPED_IN.get(stage, "")):
            state.weights.swap_in(weights)
        if stage in VALIDATING:
            state.modes.evaluate()

    def leave_stage(self) -> None:
        self._train_again()
        self.state.weights.swap_back()

    def _train_again(self) -> None:
        if self.state.modes.evaluating:
            wrappers.reshard(self.state.model)
            self.state.modes.train_again()


def _validated_in(progress: Progress) -> str:
    if progress.final is not None and progress.final.which in ("ema", "average"):
        return progress.final.which
    return "ema" if progress.stage is Stage.VALIDATING_EMA else "model"


def _never_finite(progress: Progress, result: StepResult) -> Diverged:
    last, what = progress.step + 1, "gradients were" if result.finite else "loss was"
    error = Diverged(
        f"Steps {last - progress.skipped_in_a_row} to {last} were all skipped, so the run is not "
        f"learning. In the last, the {what} not finite."
    )
    error.step = last
    return error


_WORK: dict[Stage, Callable[[Stages], Report]] = {
    **dict.fromkeys(VALIDATING, Stages._validate),
    Stage.REVIEWING: Stages._sum_up,
    Stage.RECOMPUTING_NORMS: Stages._measure_norms,
}
_ACTIONS: dict[Action, Callable[[Stages], None]] = {
    Action.START_PHASE: Stages._start_phase,
    Action.END_PHASE: Stages._end_phase,
    Action.START_EPOCH: Stages._start_epoch,
    Action.END_EPOCH: Stages._end_epoch,
    Action.END_STEP: Stages._end_step,
    Action.START_VALIDATION: Stages._start_validation,
    Action.END_VALIDATION: Stages._end_validation,
    Action.KEEP_BEST: Stages._keep_best,
    Action.ADD_TO_AVERAGE: Stages._add_to_average,
    Action.MARK_ENDING: Stages._mark_ending,
    Action.REOPEN: Stages._reopen,
    Action.HAND_OVER: Stages._hand_over,
    Action.START_NORM_PASS: Stages._start_norm_pass,
    Action.FINISH: Stages._finish,
}
_SWAPPED_IN = {
    Stage.VALIDATING_EMA: "ema",
    Stage.RECOMPUTING_NORMS: "average",
    Stage.VALIDATING_FINAL: "final",
    Stage.FINISHED: "final",
}
