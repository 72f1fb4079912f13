"""A run that is stopped after any turn of the machine ends as one that never stopped."""

import copy
import functools
import itertools

import pytest
from torch.optim import lr_scheduler

import loops
import tensorstore_fmt as tsf
from loops import schedules
from tensorstore_fmt.internal import Stage
from tests.loops.runs import PLANS, bits, everything, job, outcome
from tools.starts import seed_as_a_new_process

pytestmark = pytest.mark.filterwarnings("error::loops.Notice")


def snapshot_after_every_turn(directory):
    return loops.Snapshots(directory, every_seconds=0, keep_last=0, background=False)


def resumed_from_each(make, directory):
    """Each snapshot's stage and the outcome of a run from it, whose generators start elsewhere."""
    outcome(make(snapshots=snapshot_after_every_turn(directory / "all")))
    for number, path in enumerate(sorted((directory / "all").glob("*.tsf"))):
        own = directory / str(number)
        own.mkdir()
        (own / path.name).write_bytes(path.read_bytes())
        arguments = make(snapshots=loops.Snapshots(own, resume="must"))
        seed_as_a_new_process(number + 1)
        with tsf.open(path) as file:
            yield file.load("loop", "stage"), outcome(arguments)


def assert_exact_from_every_state(make, directory):
    expected = outcome(make())
    stages = set()
    for stage, found in resumed_from_each(make, directory):
        assert found == expected, f"after a restart in {stage}"
        stages.add(stage)
    return stages


@pytest.mark.sampled
@pytest.mark.parametrize("plan", PLANS)
def test_a_restart_in_any_state_gives_the_same_bits_and_curve(plan, tmp_path):
    stages = assert_exact_from_every_state(lambda **more: job(plan, samples=10, **more), tmp_path)
    assert {"training", "validating", "reviewing", "finished"} <= stages
    assert ("recomputing_norms" in stages) == (plan != "simple")
    assert ("handing_over" in stages) == (plan == "simple_then_swa")


@pytest.mark.slow
def test_all_features_together_resume_exactly_from_every_state(tmp_path):
    import torchmetrics  # It takes seconds, which only this test should pay.

    more = {"f1": torchmetrics.F1Score("multiclass", num_classes=3)}
    stages = assert_exact_from_every_state(functools.partial(everything, more), tmp_path)
    assert stages == {stage.value for stage in Stage} - {"new"}


def test_a_run_that_is_left_and_entered_again_after_each_event_equals_an_unbroken_one(tmp_path):
    expected = outcome(job("simple_then_swa"))
    starts, finished = 0, False
    while not finished:
        with loops.Run(**job("simple_then_swa", snapshots=tmp_path)) as run:
            list(itertools.islice(run, 2))
        starts, finished = starts + 1, run.result.finished
    assert starts > 20
    assert outcome(job("simple_then_swa", snapshots=tmp_path)) == expected


LONGER = {
    "epochs": lambda n: loops.Simple(n, schedules.reduce_on_plateau(patience=1), ema=0.5),
    "steps": lambda n: loops.Simple(steps=3 * n, validate_every_steps=5),
    "swa": lambda n: loops.SWA(n, schedules.decrement(1, 0.9)),
    "swa in steps": lambda n: loops.SWA(steps=3 * n, average_every_steps=2),
    "both": lambda n: loops.SimpleThenSWA(loops.Simple(1), loops.SWA(n)),
    "scheduler": lambda n: loops.Simple(
        n, schedules.by_epoch(lambda optimizer, _: lr_scheduler.StepLR(optimizer, 1, 0.7))
    ),
}


@pytest.mark.parametrize("name", LONGER)
def test_a_finished_run_that_is_given_more_equals_one_planned_that_long(name, tmp_path):
    assert loops.fit(**job(LONGER[name](2), snapshots=tmp_path)).finished
    with pytest.warns(loops.Notice, match="(epochs|steps) was . and is"):
        found = outcome(job(LONGER[name](4), snapshots=tmp_path))
    assert found == outcome(job(LONGER[name](4)))


def test_a_run_that_is_given_more_while_it_is_ending_equals_one_planned_that_long(tmp_path):
    short, long = LONGER["swa in steps"](2), LONGER["swa in steps"](3)
    expected = outcome(job(long))
    loops.fit(**job(short, snapshots=snapshot_after_every_turn(tmp_path / "all")))
    for path in sorted((tmp_path / "all").glob("*.tsf"))[-13:]:
        snapshots = loops.Snapshots(tmp_path / "all", resume=path, keep_last=0)
        with pytest.warns(loops.Notice):
            assert outcome(job(long, snapshots=snapshots)) == expected


def test_an_swa_phase_can_be_added_to_a_finished_simple_run(tmp_path):
    plan = PLANS["simple_then_swa"]
    loops.fit(**job(plan.simple, snapshots=tmp_path))
    with pytest.warns(loops.Notice, match="SWA epochs was absent"):
        assert outcome(job(plan, snapshots=tmp_path)) == outcome(job(plan))


def test_the_same_objects_can_be_fitted_again_as_in_a_notebook(tmp_path):
    plan = LONGER["scheduler"]
    arguments = job(plan(2), snapshots=tmp_path)
    loops.fit(**arguments)
    with pytest.warns(loops.Notice) as notices:
        found = outcome({**arguments, "plan": plan(4)})
    assert found == outcome(job(plan(4)))
    assert "optimizer lr" not in str(notices[0].message)


def test_a_finished_run_does_no_work_and_leaves_its_final_weights_in_the_model(tmp_path):
    first = job("simple_then_swa", snapshots=tmp_path)
    loops.fit(**first)
    files = sorted(tmp_path.iterdir())
    again = job("simple_then_swa", snapshots=tmp_path)
    again["model"].register_forward_hook(pytest.fail)
    untrained = copy.deepcopy(again["model"].state_dict())
    result = loops.fit(**again)
    assert result.finished and result.resumed_from.endswith(".tsf")
    assert bits(again["model"].state_dict()) == bits(first["model"].state_dict()) != bits(untrained)
    assert sorted(tmp_path.iterdir()) == files
