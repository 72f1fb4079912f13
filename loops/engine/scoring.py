"""Validations that are not in the plan, and leave no trace in the training."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from loops.engine.evaluation import Validation
from loops.engine.stages import Stages
from loops.machine.plans import Simple
from loops.machine.transitions import Revalidated
from tensorstore_fmt.internal import Score, Stage


def require_best_metric(stages: Stages) -> None:
    """Refuse an unknown `Best` before the first step. Only validating shows what is logged."""
    state, plan = stages.state, stages.state.rules.phases[0]
    best, known = plan.best if isinstance(plan, Simple) else None, state.arguments.metrics or ()
    if best is None or best.metric in ("loss", *known):
        return
    with _extra_validation(stages) as validation:
        while validation.next_batch() and best.metric not in validation.score().metrics:
            pass
        best._value(validation.score())


def revalidate_best(stages: Stages) -> None:
    """Score the best model on validation data that has changed since the restored snapshot.

    A validation that the snapshot was taken in begins again. All ranks must call this together.
    """
    state, progress, copies = stages.state, stages.state.progress, stages.state.weights.copies
    if not progress.phases:
        return
    if progress.stage is not Stage.RECOMPUTING_NORMS:
        stages.leave_stage()
    best = earlier = (
        _score(stages, copies["best"]) if progress.phase.best_step is not None else None
    )
    before = progress.before_ending
    if before is not None and before.phase.best_step != progress.phase.best_step:
        earlier = _score(stages, copies["best_before_ending"])
    stages.advance(Revalidated(best, earlier))
    state.rates.restart_plateau(progress.step, *state.rules.plateau(state.progress))
    if progress.stage is Stage.FINISHED:
        score_final(stages)


def score_final(stages: Stages) -> None:
    """For a finished run whose snapshot has no score of its final weights on this data."""
    state = stages.state
    stages.leave_stage()
    final = state.rules.final_weights(state.progress)
    score = final.score or _score(stages, state.weights.copies["final"])
    state.progress = replace(state.progress, final=replace(final, score=score))
    stages.enter_stage()


def _score(stages: Stages, weights: dict[str, Any] | None) -> Score | None:
    if weights is None or stages.state.validation is None:
        return None
    stages.state.weights.swap_in(weights)
    with _extra_validation(stages) as validation:
        return validation.finish()


@contextmanager
def _extra_validation(stages: Stages) -> Iterator[Validation]:
    state, validation = stages.state, stages.validation
    buffers, totals = state.weights.copy_of_buffers(), state.running_states.state_dict()
    # After a pass without gradients, DDP would not send rank 0's buffers before the next step.
    replicated = [m for m in state.model.modules() if isinstance(m, DistributedDataParallel)]
    sends = {module: module.require_forward_param_sync for module in replicated}
    validation.start()
    state.modes.evaluate()
    try:
        yield validation
    finally:
        state.weights.load(buffers)
        stages.leave_stage()
        state.running_states.load_sum([totals])
        for module, flag in sends.items():
            module.require_forward_param_sync = flag
