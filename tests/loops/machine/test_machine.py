"""The pure machine, driven by made-up reports."""

import subprocess
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

import loops
import tensorstore_fmt as tsf
from loops import schedules
from loops.machine import transitions as machine
from loops.machine.transitions import Action, Rules, advance
from tensorstore_fmt.format.loop_record import LoopRecord, read_loop
from tensorstore_fmt.internal import Progress, Row, Score, Stage
from tools import draw_machine


def report_for(rules, progress, batches, losses):
    """What a run would report whose epochs have `batches` steps."""
    loss = losses[progress.step % len(losses)]
    if progress.stage is Stage.TRAINING:
        rows = [row for phase in progress.phases for row in phase.curve if row.ends_epoch]
        at_end = progress.step - (rows[-1].step if rows else 0) == batches
        if at_end or rules.ending(progress):
            return machine.Exhausted() if at_end else machine.Cut()
        return machine.Stepped(loss, 0.0)
    return {
        Stage.VALIDATING: machine.Validated(Score(loss)),
        Stage.VALIDATING_EMA: machine.Validated(Score(loss - 1)),
        Stage.VALIDATING_FINAL: machine.Validated(Score(loss)),
        Stage.RECOMPUTING_NORMS: machine.Exhausted(),
        Stage.REVIEWING: machine.Summed(
            Row(progress.epoch, loss, step=progress.step, ends_epoch=bool(progress.epoch_end))
        ),
    }.get(progress.stage, machine.Ready())


def life(rules, batches, losses, between=lambda progress: progress, progress=None):
    progress, done = progress or Progress(), []
    while progress.stage is not Stage.FINISHED:
        progress, actions = advance(rules, progress, report_for(rules, progress, batches, losses))
        progress, done = between(progress), done + actions
        assert len(done) < 1000
    return progress, done


counts = st.integers(1, 4)
lengths = st.builds(dict, epochs=counts) | st.builds(dict, steps=st.integers(2, 9))
validations = st.builds(dict, validate_every=counts) | st.builds(dict, validate_every_steps=counts)
simple = st.builds(
    lambda length, validation, **more: loops.Simple(**length, **validation, **more),
    lengths,
    validations,
    schedule=st.sampled_from([schedules.constant(), schedules.reduce_on_plateau(0.5, 1, 0, 0.3)]),
    ema=st.sampled_from([None, 0.9]),
    patience=st.none() | counts,
)
swa = st.builds(
    lambda length, validation, every: loops.SWA(**length, **validation, average_every_steps=every),
    lengths,
    validations,
    st.sampled_from([None, 1, 2]),
)
plans = simple | swa | st.builds(loops.SimpleThenSWA, simple, swa)
criteria = st.builds(
    loops.StopCriteria,
    max_steps=st.none() | st.integers(0, 12),
    max_epochs=st.none() | counts,
    absolute_tolerance=st.sampled_from([None, 0.5]),
    calm_steps=counts,
)
losses = st.lists(st.sampled_from([1.0, 2.0, 3.0, float("inf")]), min_size=1, max_size=5)
quick = settings(max_examples=60, deadline=None, derandomize=True)


@quick
@given(plans, criteria, st.booleans(), counts, losses)
def test_saving_and_resuming_in_every_state_changes_nothing(plan, stop, validates, batches, losses):
    rules = Rules(plan._phases, stop, validates)

    def through_a_file(progress):
        record = tsf.loads(tsf.dumps({"loop": LoopRecord("SimpleLoopState", progress).to_plain()}))
        restored, actions = advance(
            rules, read_loop(record, "it", with_curves=True).progress, machine.Resumed()
        )
        assert (restored, actions) == (progress, [])
        return restored

    end, actions = life(rules, batches, losses, through_a_file)
    assert (end, actions) == life(rules, batches, losses)
    for start, stop in [("START_EPOCH", "END_EPOCH"), ("START_PHASE", "END_PHASE")]:
        assert actions.count(Action[start]) == actions.count(Action[stop])
    assert actions.count(Action.END_STEP) == end.step
    assert actions.count(Action.ADD_TO_AVERAGE) == end.phase.number_of_averaged_models


@quick
@given(plans, st.integers(0, 12), st.booleans(), counts, losses)
def test_lifting_a_limit_leads_where_having_none_does(plan, limit, validates, batches, losses):
    free = Rules(plan._phases, loops.StopCriteria(), validates)
    stopped, _ = life(
        Rules(plan._phases, loops.StopCriteria(max_steps=limit), validates), batches, losses
    )
    assert stopped.step <= limit
    lifted, _ = advance(free, stopped, machine.Resumed())
    found, expected = (
        life(free, batches, losses, progress=lifted)[0],
        life(free, batches, losses)[0],
    )
    assert (found.step, found.phases) == (expected.step, expected.phases)


def test_the_diagram_in_the_spec_is_the_one_that_the_table_gives():
    assert draw_machine.PAGE.read_text(encoding="utf-8") == draw_machine.page()


def test_the_machine_and_the_plans_need_no_torch():
    code = "import sys, loops, loops.machine; loops.Simple(1); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_public_name_can_be_imported():
    assert all(getattr(loops, name) is not None for name in loops.__all__)
