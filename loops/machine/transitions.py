"""The life of a run: `advance(rules, progress, report) -> (progress, actions)`, and no torch.

Each stage stands for one piece of work, such as a step or a validation batch. A turn is: the
trainer does that work and reports how it went, `advance` enters the report in the progress and
picks a row of `TRANSITIONS`, and the trainer carries out the actions that come back. A snapshot can
be taken between any two turns. spec/loop-machine.md is drawn from `TRANSITIONS`.

All that decides what a run does next is in this file, in this order: the reports, the actions, the
guards and updates, the table, and `advance`.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Any, TypeVar

from loops.machine.plans import SWA, Phase, Simple, StopCriteria
from loops.schedules import reduce_on_plateau
from tensorstore_fmt.internal import (
    FinalWeights,
    PhaseProgress,
    Progress,
    RankedStep,
    Row,
    Score,
    Stage,
)


@dataclass(frozen=True)
class Ready:
    """There was nothing to do but decide."""


@dataclass(frozen=True)
class Resumed:
    """The progress was restored from a snapshot, perhaps under other rules."""


@dataclass(slots=True)
class Stepped:
    """One optimizer step was taken."""

    loss: float | None
    """Only read from the device where a tolerance needs it."""
    seconds: float
    skipped: bool = False
    """It made no update, because its loss or its gradients were not finite."""


@dataclass(frozen=True)
class Cut:
    """The phase may take no further step, although its epoch has batches left."""


@dataclass(frozen=True)
class Evaluated:
    """One batch went through the model without training it."""


@dataclass(frozen=True)
class Exhausted:
    """The training data has been passed over once."""


@dataclass(frozen=True)
class Validated:
    """A validation has seen all its batches."""

    score: Score


@dataclass(frozen=True)
class Revalidated:
    """The validation data has changed since the snapshot, so its scores say nothing."""

    best: Score | None
    """The best model's on the new data, if the phase has one."""
    best_before_ending: Score | None


@dataclass(frozen=True)
class Summed:
    """The losses and metrics since the last row of the curve were added up."""

    row: Row
    """The training half of the curve's next row."""


Report = Ready | Resumed | Stepped | Cut | Evaluated | Exhausted | Validated | Revalidated | Summed


class Action(StrEnum):
    """What the trainer must do before the next turn."""

    START_PHASE = auto()
    END_PHASE = auto()
    START_EPOCH = auto()
    END_EPOCH = auto()
    END_STEP = auto()
    START_VALIDATION = auto()
    END_VALIDATION = auto()
    KEEP_BEST = auto()
    ADD_TO_AVERAGE = auto()
    MARK_ENDING = auto()
    REOPEN = auto()
    HAND_OVER = auto()
    START_NORM_PASS = auto()
    FINISH = auto()


T = TypeVar("T")
_RUN_ENDINGS = ("max_steps", "max_epochs", "max_seconds", "converged")
_LAST_STAGES = (Stage.FINISHING, Stage.RECOMPUTING_NORMS, Stage.VALIDATING_FINAL, Stage.FINISHED)


def _quick_replace(value: T, **changes: Any) -> T:
    """`dataclasses.replace` for each step's count, where that would cost 1% of a 5 ms step."""
    result = object.__new__(type(value))
    result.__dict__.update(value.__dict__, **changes)
    return result


def _beats(loss: float, lowest: float | None) -> bool:
    return math.isfinite(loss) and (lowest is None or loss < lowest)


def _ranking(plan: Simple, score: Score) -> tuple[float, str | None, int]:
    """The value that ranks a model, its `best_by`, and the sign that makes lower better."""
    if (best := plan.best) is None:
        return score.loss, None, 1
    return best._value(score), f"{best.mode} {best.metric}", -1 if best.mode == "max" else 1


def _best_is_reviewed(phase: PhaseProgress) -> bool:
    """Otherwise it comes from the validation under way, which has yet to count as a gain."""
    return any(row.step == phase.best_step for row in phase.curve)


def _with_phase(progress: Progress, **changes: Any) -> Progress:
    return replace(progress, phases=(*progress.phases[:-1], replace(progress.phase, **changes)))


@dataclass(frozen=True)
class Rules:
    """The plan and the limits of one start of a run, with the guards and updates made of them."""

    phases: tuple[Phase, ...]
    stop: StopCriteria
    has_validation: bool
    kept_best: int = 0
    """How many of the best snapshots are kept."""

    def phase(self, progress: Progress) -> Phase:
        return self.phases[len(progress.phases) - 1]

    # Guards

    def ending(self, progress: Progress) -> str | None:
        """Why the current phase takes no further step, if it takes none."""
        plan, phase, stop = self.phase(progress), progress.phases[-1], self.stop
        if plan.steps is not None and phase.step >= plan.steps:
            return "steps"
        if plan.epochs is not None and phase.epoch >= plan.epochs:
            return "epochs"
        if plan.patience and phase.patience_waited >= plan.patience.validations:
            return "patience"
        if stop._watches_loss and progress.calm_steps > stop.calm_steps:
            return "converged"
        return self._limit(progress) if stop._has_limits else None

    def ending_between_epochs(self, progress: Progress) -> str | None:
        reason = self.ending(progress)
        if reason is None and self.phase(progress)._decide(progress.phase).stop:
            return "schedule"
        return reason

    def _limit(self, progress: Progress) -> str | None:
        if self.stop.restart_counting:
            return None
        return self.stop._limit_reached(progress.step, progress.epoch, progress.seconds)

    def goes_on(self, progress: Progress) -> bool:
        return progress.before_ending is None

    def another_phase_follows(self, progress: Progress) -> bool:
        if len(progress.phases) == len(self.phases):
            return False
        return progress.stop_reason not in _RUN_ENDINGS and self._limit(progress) is None

    def validation_due(self, progress: Progress) -> bool:
        if not self.has_validation:
            return False
        plan, phase = self.phase(progress), progress.phase
        if progress.epoch_end is None:
            every = plan.validate_every_steps
            return every is not None and phase.step % every == 0
        if phase.curve and phase.curve[-1].step == progress.step:
            return False
        # A phase that ends on a step, rather than on an epoch, is judged by its last weights too.
        if progress.before_ending is not None:
            return True
        return plan.validate_every_steps is None and (phase.epoch + 1) % plan.validate_every == 0

    def average_due(self, progress: Progress, *, epoch_complete: bool) -> bool:
        plan = self.phase(progress)
        if not isinstance(plan, SWA):
            return False
        if plan.average_every_steps is None:
            return epoch_complete and progress.averages
        return not epoch_complete and progress.phase.step % plan.average_every_steps == 0

    def reopens(self, progress: Progress) -> bool:
        """Whether a phase that had begun to end has more to do under these rules."""
        before = progress.before_ending
        if before is None:
            return False
        mid_epoch = before.stage is Stage.TRAINING
        reason = self.ending(before) if mid_epoch else self.ending_between_epochs(before)
        if reason is None:
            return True
        follows = self.another_phase_follows(replace(progress, stop_reason=reason))
        if progress.stage is Stage.HANDING_OVER:
            return not follows
        return follows and progress.stage in _LAST_STAGES

    def has_ema(self, progress: Progress) -> bool:
        plan = self.phase(progress)
        return isinstance(plan, Simple) and plan.ema is not None

    def restores_best(self, progress: Progress) -> bool:
        plan = self.phase(progress)
        wanted = isinstance(plan, Simple) and plan.restore_best is not False
        return wanted and progress.phase.best_step is not None

    def final_weights(self, progress: Progress) -> FinalWeights:
        """What the run ends with, and its score if a validation has given that already."""
        phase = progress.phase
        if phase.number_of_averaged_models:
            return FinalWeights("average", progress.step)
        if self.restores_best(progress):
            step = phase.best_step or 0
            return FinalWeights("ema" if phase.best_is_ema else "best", step, phase.best_score)
        loss, score = phase.last_validation_loss, None
        for row in phase.curve[-1:]:
            if loss is not None and row.validation_loss is not None and row.step == progress.step:
                score = Score(loss, row.validation_metrics)
        return FinalWeights("last", progress.step, score)

    def final_needs_validation(self, progress: Progress) -> bool:
        return self.has_validation and self.final_weights(progress).score is None

    # Bookkeeping

    def choose_final(self, progress: Progress) -> Progress:
        return replace(progress, final=self.final_weights(progress))

    def start_phase(self, progress: Progress) -> Progress:
        phase = PhaseProgress(self.phases[len(progress.phases)].kind)
        return Progress(
            step=progress.step,
            phases=(*progress.phases, phase),
            seconds=progress.seconds,
            skipped_steps=progress.skipped_steps,
        )

    def start_epoch(self, progress: Progress) -> Progress:
        decision = self.phase(progress)._decide(progress.phase)
        progress = _with_phase(progress, schedule_state=decision.state)
        return replace(progress, factor=decision.factor, averages=decision.average, epoch_end=None)

    def count_step(self, progress: Progress, report: Stepped) -> Progress:
        loss, previous, phase = report.loss, progress.last_loss, progress.phases[-1]
        calm = loss is not None and previous is not None and self.stop._is_calm(previous, loss)
        return _quick_replace(
            progress,
            step=progress.step + 1,
            phases=(*progress.phases[:-1], _quick_replace(phase, step=phase.step + 1)),
            seconds=report.seconds,
            skipped_steps=progress.skipped_steps + report.skipped,
            skipped_in_a_row=progress.skipped_in_a_row + 1 if report.skipped else 0,
            last_loss=loss,
            calm_steps=progress.calm_steps + 1 if calm else 0,
        )

    def count_average(self, progress: Progress) -> Progress:
        count = progress.phase.number_of_averaged_models + 1
        return replace(_with_phase(progress, number_of_averaged_models=count), averages=False)

    def begin_ending(self, progress: Progress, reason: str) -> Progress:
        return replace(progress, stop_reason=reason, before_ending=progress)

    def reopen(self, progress: Progress) -> Progress:
        assert progress.before_ending is not None
        return progress.before_ending

    def review(self, progress: Progress, row: Row) -> Progress:
        """Enter a row in the curve, with the validation that went before it, and judge it."""
        plan, phase = self.phase(progress), progress.phase
        scores = [score for score in (progress.score, progress.ema_score) if score is not None]
        curve = phase.curve
        if scores:
            row = self._with_scores(progress, row, scores)
            phase = replace(phase, last_validation_loss=row.validation_loss)
            if plan.patience:
                mark, waited = plan.patience._count(
                    phase.patience_mark, phase.patience_waited, scores
                )
                phase = replace(phase, patience_mark=mark, patience_waited=waited)
        elif curve and curve[-1].step == row.step and not curve[-1].ends_epoch:
            # The epoch's last step was validated already: the two share one row.
            row = replace(
                curve[-1],
                training_loss=row.training_loss,
                training_metrics=row.training_metrics,
                recent_loss=curve[-1].training_loss,
                recent_metrics=curve[-1].training_metrics,
                ends_epoch=True,
            )
            curve = curve[:-1]
        phase = replace(phase, curve=(*curve, row), epoch=phase.epoch + row.ends_epoch)
        return replace(progress, phases=(*progress.phases[:-1], phase), score=None, ema_score=None)

    def _with_scores(self, progress: Progress, row: Row, scores: list[Score]) -> Row:
        plan, loss = self.phase(progress), scores[0].loss
        earlier = (before.smoothed_validation_loss for before in reversed(progress.phase.curve))
        previous = next((x for x in earlier if x is not None and math.isfinite(x)), None)
        smoothed = loss
        if isinstance(plan, Simple) and previous is not None and plan.smoothing != 1:
            smoothed = plan.smoothing * loss + (1 - plan.smoothing) * previous
        return replace(
            row,
            validation_loss=loss,
            smoothed_validation_loss=smoothed,
            validation_metrics=scores[0].metrics,
            ema_validation_loss=scores[1].loss if len(scores) > 1 else None,
            ema_validation_metrics=scores[1].metrics if len(scores) > 1 else {},
        )

    def judge(self, progress: Progress, score: Score, *, validated: bool) -> tuple[Progress, bool]:
        """Rank the weights in the model by their score. True if they are the new best model."""
        plan, phase, loss = self.phase(progress), progress.phase, score.loss
        is_lowest = validated and _beats(loss, phase.min_validation_loss)
        if isinstance(plan, SWA):
            changes = {"best_loss": loss, "min_validation_loss": loss} if is_lowest else {}
            return _with_phase(progress, **changes), False
        by_training_loss = plan.restore_best and not self.has_validation
        if not (validated or by_training_loss) or not plan._is_eligible(phase.epoch):
            return progress, False
        if is_lowest:
            progress = _with_phase(progress, min_validation_loss=loss)
        value, by, sign = _ranking(plan, score)
        if not math.isfinite(value):
            return progress, False
        # After a change of the metric, the earlier values say nothing.
        record, leaders = (phase.best_loss, phase.leaders) if by == phase.best_by else (None, ())
        if self.kept_best > 1:
            if not leaders and record is not None and phase.best_step is not None:
                leaders = (RankedStep(phase.best_step, record),)
            leaders = best_of((*leaders, RankedStep(progress.step, value)), sign, self.kept_best)
        progress = _with_phase(progress, leaders=leaders if self.kept_best > 1 else ())
        if record is not None and sign * value >= sign * record:
            return progress, False
        best = {"best_loss": value, "best_epoch": progress.epoch, "best_step": progress.step}
        is_ema, kept = progress.stage is VALIDATING_EMA, score if validated else None
        return _with_phase(progress, best_by=by, best_score=kept, best_is_ema=is_ema, **best), True

    def rescore(self, progress: Progress, best: Score | None) -> Progress:
        """Put the best model's score on new data in place of all that there was to beat."""
        plan, phase = self.phase(progress), progress.phase
        marks = ("last_validation_loss", "min_validation_loss", "best_loss", "patience_mark")
        new: dict[str, Any] = dict.fromkeys(marks) | {"best_score": best}
        if best is not None and isinstance(plan, Simple):
            value, new["best_by"], sign = _ranking(plan, best)
            new["best_loss"] = value if math.isfinite(value) else None
            new["min_validation_loss"] = best.loss if math.isfinite(best.loss) else None
            # The other leaders rank last, and keep their snapshots until others take their places.
            known = {phase.best_step: value} if math.isfinite(value) else {}
            new["leaders"] = tuple(
                RankedStep(one.step, known.get(one.step, sign * math.inf)) for one in phase.leaders
            )
            if plan.patience and _best_is_reviewed(phase):
                new["patience_mark"], _ = plan.patience._count(None, 0, [best])
        progress = _with_phase(progress, **new)
        if isinstance(plan.schedule, reduce_on_plateau) and (state := phase.schedule_state):
            lowest, since = self.plateau(progress)
            state = state | {"minimum": math.inf if lowest is None else lowest}
            state["minimum_epoch"] = max(since, state["minimum_epoch"])
            progress = _with_phase(progress, schedule_state=state)
        return progress

    def plateau(self, progress: Progress) -> tuple[float | None, int]:
        """After `rescore`, the loss that a plateau schedule waits to beat, and from which epoch."""
        phase = progress.phase
        # A schedule goes by the training weights, and the best model may be their moving average.
        if phase.best_epoch is None or self.has_ema(progress) or not _best_is_reviewed(phase):
            return None, 0
        return phase.min_validation_loss, phase.best_epoch + 1


@dataclass(frozen=True)
class Transition:
    """One row of the table: from these stages, on these reports, if the guard holds."""

    sources: tuple[Stage, ...]
    reports: tuple[type[Report], ...]
    label: str
    guard: Callable[[Rules, Progress], bool]
    target: Stage
    actions: tuple[Action, ...] = ()
    update: Callable[[Rules, Progress], Progress] | None = None


def _always(rules: Rules, progress: Progress) -> bool:
    return True


def _epoch_is_over(rules: Rules, progress: Progress) -> bool:
    return progress.epoch_end is not None


def _is_validating(rules: Rules, progress: Progress) -> bool:
    return rules.has_validation and (progress.stage is not REVIEWING or progress.score is not None)


def _without_scores(rules: Rules, progress: Progress) -> Progress:
    return replace(progress, score=None, ema_score=None)


def _has_average(rules: Rules, progress: Progress) -> bool:
    return progress.phase.number_of_averaged_models > 0


def _reopens_in_mid_epoch(rules: Rules, progress: Progress) -> bool:
    return rules.reopens(progress) and rules.reopen(progress).stage is Stage.TRAINING


NEW, BETWEEN_EPOCHS, TRAINING = Stage.NEW, Stage.BETWEEN_EPOCHS, Stage.TRAINING
VALIDATING, VALIDATING_EMA, REVIEWING = Stage.VALIDATING, Stage.VALIDATING_EMA, Stage.REVIEWING
HANDING_OVER, FINISHING = Stage.HANDING_OVER, Stage.FINISHING
RECOMPUTING_NORMS, VALIDATING_FINAL = Stage.RECOMPUTING_NORMS, Stage.VALIDATING_FINAL
FINISHED = Stage.FINISHED
_ENDING = tuple(stage for stage in Stage if stage not in (NEW, TRAINING))

# The first row that fits the stage, the report and its guard is taken.
# fmt: off
TRANSITIONS = (
    Transition((NEW,), (Ready,), "start", _always,
               BETWEEN_EPOCHS, (Action.START_PHASE,), Rules.start_phase),

    Transition((BETWEEN_EPOCHS,), (Ready,), "the phase goes on", Rules.goes_on,
               TRAINING, (Action.START_EPOCH,), Rules.start_epoch),
    Transition((BETWEEN_EPOCHS,), (Ready,), "another phase follows", Rules.another_phase_follows,
               HANDING_OVER, (Action.END_PHASE,)),
    Transition((BETWEEN_EPOCHS,), (Ready,), "the run is over", _always,
               FINISHING, (Action.END_PHASE,)),

    Transition((TRAINING,), (Stepped, Exhausted, Cut), "validation is due", Rules.validation_due,
               VALIDATING, (Action.START_VALIDATION,)),
    Transition((TRAINING,), (Stepped,), "a step", _always,
               TRAINING),
    Transition((TRAINING,), (Exhausted, Cut), "the epoch is over", _always,
               REVIEWING),

    Transition((VALIDATING,), (Evaluated,), "a batch", _always,
               VALIDATING),
    Transition((VALIDATING,), (Validated,), "there is a moving average", Rules.has_ema,
               VALIDATING_EMA, (Action.START_VALIDATION,)),
    Transition((VALIDATING_EMA,), (Evaluated,), "a batch", _always,
               VALIDATING_EMA),
    Transition((VALIDATING, VALIDATING_EMA), (Validated,), "validated", _always,
               REVIEWING),
    Transition((VALIDATING, VALIDATING_EMA, REVIEWING), (Revalidated,),
               "a validation was on the old data", _is_validating,
               VALIDATING, (Action.START_VALIDATION,), _without_scores),

    Transition((REVIEWING,), (Summed,), "at an epoch's end", _epoch_is_over,
               BETWEEN_EPOCHS, (Action.END_EPOCH,)),
    Transition((REVIEWING,), (Summed,), "in mid-epoch", _always,
               TRAINING),

    Transition((HANDING_OVER,), (Ready,), "next phase", _always,
               BETWEEN_EPOCHS, (Action.HAND_OVER, Action.START_PHASE), Rules.start_phase),

    Transition((FINISHING,), (Ready,), "there is an SWA average", _has_average,
               RECOMPUTING_NORMS, (Action.START_NORM_PASS,)),
    Transition((FINISHING,), (Ready,), "not validated yet", Rules.final_needs_validation,
               VALIDATING_FINAL, (Action.FINISH, Action.START_VALIDATION), Rules.choose_final),
    Transition((FINISHING,), (Ready,), "best or last weights", _always,
               FINISHED, (Action.FINISH,), Rules.choose_final),
    Transition((RECOMPUTING_NORMS,), (Evaluated,), "a batch", _always,
               RECOMPUTING_NORMS),
    Transition((RECOMPUTING_NORMS,), (Exhausted,), "to be validated", Rules.final_needs_validation,
               VALIDATING_FINAL, (Action.FINISH, Action.START_VALIDATION), Rules.choose_final),
    Transition((RECOMPUTING_NORMS,), (Exhausted,), "recomputed", _always,
               FINISHED, (Action.FINISH,), Rules.choose_final),
    Transition((VALIDATING_FINAL,), (Evaluated,), "a batch", _always,
               VALIDATING_FINAL),
    Transition((VALIDATING_FINAL,), (Revalidated,), "it was on the old data", _always,
               VALIDATING_FINAL, (Action.START_VALIDATION,)),
    Transition((VALIDATING_FINAL,), (Validated,), "validated", _always,
               FINISHED),

    Transition(_ENDING, (Resumed,), "given more, in mid-epoch", _reopens_in_mid_epoch,
               TRAINING, (Action.REOPEN,), Rules.reopen),
    Transition(_ENDING, (Resumed,), "given more", Rules.reopens,
               BETWEEN_EPOCHS, (Action.REOPEN,), Rules.reopen),
)
# fmt: on

_FROM = {stage: [row for row in TRANSITIONS if stage in row.sources] for stage in Stage}


def advance(rules: Rules, progress: Progress, report: Report) -> tuple[Progress, list[Action]]:
    """The progress after this report, and what must be done before the next turn."""
    progress, actions = _record(rules, progress, report)
    for row in _FROM[progress.stage]:
        if isinstance(report, row.reports) and row.guard(rules, progress):
            if row.update is not None:
                progress = row.update(rules, progress)
            if progress.stage is not row.target:
                progress = replace(progress, stage=row.target)
            return progress, [*actions, *row.actions]
    if isinstance(report, Resumed | Revalidated):
        return progress, actions
    raise ValueError(f"A run that is {progress.stage} cannot report {report}.")


def _record(rules: Rules, progress: Progress, report: Report) -> tuple[Progress, list[Action]]:
    """Enter what the report says in the progress, which stays in its stage."""
    actions: list[Action] = []
    training = progress.stage is TRAINING
    is_best = False
    match report:
        case Stepped():
            progress = rules.count_step(progress, report)
            if rules.average_due(progress, epoch_complete=False):
                progress, actions = rules.count_average(progress), [Action.ADD_TO_AVERAGE]
            actions.append(Action.END_STEP)
        case Exhausted() | Cut() if training:
            complete = isinstance(report, Exhausted)
            if complete and rules.average_due(progress, epoch_complete=True):
                progress, actions = rules.count_average(progress), [Action.ADD_TO_AVERAGE]
            if reason := rules.ending(progress):
                progress = rules.begin_ending(progress, reason)
                actions.append(Action.MARK_ENDING)
            progress = replace(progress, epoch_end="complete" if complete else "cut")
        case Ready() if progress.stage is BETWEEN_EPOCHS and progress.before_ending is None:
            if reason := rules.ending_between_epochs(progress):
                progress, actions = rules.begin_ending(progress, reason), [Action.MARK_ENDING]
        case Validated(score) if progress.final is not None:
            progress = replace(progress, final=replace(progress.final, score=score))
            actions.append(Action.END_VALIDATION)
        case Validated(score):
            progress, is_best = rules.judge(progress, score, validated=True)
            if progress.stage is VALIDATING_EMA:
                progress = replace(progress, ema_score=score)
            else:
                progress = replace(progress, score=score)
            actions.append(Action.END_VALIDATION)
        case Revalidated(best, best_before_ending):
            before = progress.before_ending
            before = before and rules.rescore(before, best_before_ending)
            progress = replace(rules.rescore(progress, best), before_ending=before)
        case Summed(row):
            progress, is_best = rules.judge(
                progress, Score(row.training_loss_or_nan), validated=False
            )
            progress = rules.review(progress, row)
    if is_best:
        actions.insert(0, Action.KEEP_BEST)
    return progress, actions


def best_of(steps: Iterable[RankedStep], sign: int, count: int) -> tuple[RankedStep, ...]:
    """The best first, which has the lowest value times `sign`. A step counts by its best value."""
    ranked = sorted(steps, key=lambda one: sign * one.value)
    firsts = {one.step: one for one in reversed(ranked)}
    return tuple(one for one in ranked if firsts[one.step] is one)[:count]
