"""Limits, tolerances, patience, divergence and recovery."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import loops
import tensorstore_fmt as tsf
from loops import StopCriteria, schedules
from loops.events import StepEnded, StepStarted
from tests.loops.runs import bits, interrupt, job, on, outcome, regression, scripted


def given_losses(losses, plan=None, **options):
    """A run whose step number n has the loss `losses[n]`."""
    batches = [torch.tensor([float(loss)], dtype=torch.float64) for loss in losses]
    arguments = regression(plan or loops.Simple(1), train_loader=batches, **options)
    return {**arguments, "loss": lambda model, batch: model.bias.sum() * 0 + batch[0]}


@pytest.mark.parametrize(
    ("stop", "steps", "reason"),
    [
        (StopCriteria(max_steps=4), 4, "max_steps"),
        (StopCriteria(max_epochs=2), 6, "max_epochs"),
        (StopCriteria(max_seconds=1e-9), 1, "max_seconds"),
    ],
)
def test_a_run_at_its_limit_takes_no_further_step_on_resuming(stop, steps, reason, tmp_path):
    plan = loops.SimpleThenSWA(loops.Simple(5), loops.SWA(2))
    for _ in range(2):
        result = loops.fit(**regression(plan, stop=stop, snapshots=tmp_path))
        assert (result.step, result.stop_reason, result.finished) == (steps, reason, True)
        assert result.state.swa is None


def test_a_raised_limit_goes_on_as_if_it_had_not_been_there(tmp_path):
    loops.fit(**job("simple_then_swa", stop=StopCriteria(max_steps=6), snapshots=tmp_path))
    with pytest.warns(loops.Notice, match="max_steps=6"):
        found = outcome(job("simple_then_swa", snapshots=tmp_path))
    assert found == outcome(job("simple_then_swa"))


def test_limits_that_count_from_each_start_pause_the_run_without_changing_it(tmp_path):
    stop = StopCriteria(max_steps=4, restart_counting=True)
    results = [loops.fit(**job(stop=stop, snapshots=tmp_path)) for _ in range(3)]
    assert [(r.step, r.finished, r.stop_reason) for r in results] == [
        *[(4, False, "max_steps"), (8, False, "max_steps"), (12, True, "epochs")]
    ]
    assert outcome(job(stop=stop, snapshots=tmp_path)) == outcome(job())


@pytest.mark.parametrize("tolerance", ["absolute_tolerance", "relative_tolerance"])
def test_the_run_converges_after_more_than_ten_calm_steps_across_a_restart(tolerance, tmp_path):
    losses = [100, 100, 100, 50] + [50 + 0.01 * n for n in range(20)]
    stop = StopCriteria(**{tolerance: 0.02 if tolerance.startswith("a") else 0.0004})
    interrupt(given_losses(losses, stop=stop, snapshots=tmp_path), step=9)
    result = loops.fit(**given_losses(losses, stop=stop, snapshots=tmp_path))
    assert (result.step, result.stop_reason) == (4 + 11, "converged")


def test_patience_ends_its_own_phase_only_and_counts_across_a_restart(tmp_path):
    plan = loops.SimpleThenSWA(loops.Simple(20, patience=loops.Patience(2)), loops.SWA(2))
    interrupt(regression(plan, snapshots=tmp_path, **scripted([3, 2, 2.5])), step=10)
    result = loops.fit(**regression(plan, snapshots=tmp_path, **scripted([math.nan, 9, 9, 9])))
    assert (result.state.simple.epoch, result.state.swa.epoch) == (4, 2)


def test_patience_can_watch_a_metric_that_should_rise():
    values = iter([0.1, 0.5, 0.55, 0.4, 0.9])
    arguments = regression(
        loops.Simple(9, patience=loops.Patience(2, "score", "max", min_gain=0.1)),
        metrics={"score": lambda _, targets: next(values) if targets is None else 0},
        validation=[torch.zeros(1)],
        validation_loss=lambda model, batch: loops.Output(batch.sum(), predictions=batch),
    )
    result = loops.fit(**arguments)
    assert (result.epochs, result.stop_reason) == (4, "patience")
    assert result.history[-1].validation_metrics == {"score": 0.4}


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_loss_names_its_step_and_the_last_good_snapshot(bad, tmp_path, either_device):
    snapshots = loops.Snapshots(tmp_path, every_steps=3, keep_last=1)
    with pytest.raises(loops.Diverged, match=r"at step 5\..*The last good snapshot is .*step-3"):
        loops.fit(
            **given_losses([1, 1, 1, 1, bad, 1, 1], snapshots=snapshots, device=either_device)
        )
    assert tsf.Checkpoints(tmp_path).steps() == [3]


@pytest.mark.gpu
def test_a_flag_on_the_device_is_read_once_a_listener_has_seen_a_bad_loss():
    seen = []
    listeners = [on(StepEnded, lambda event: seen.append(event.loss))]
    with pytest.raises(loops.Diverged, match="at step 2"):
        loops.fit(**given_losses([1, math.nan, 1, 1], listeners=listeners, device="cuda"))
    assert len(seen) == 2


def test_weights_spoilt_by_the_gradient_of_a_finite_loss_reach_no_snapshot(tmp_path):
    snapshots = loops.Snapshots(tmp_path, every_steps=1, keep_last=1)
    arguments = given_losses([1, 0, 1], snapshots=snapshots)
    arguments["loss"] = lambda model, batch: (model.bias.square().sum() * batch[0]).sqrt()
    with pytest.raises(loops.Diverged, match="bias is not finite after step 2"):
        loops.fit(**arguments)
    assert loops.read_weights(tmp_path, "last")["bias"].isfinite().all()


def test_a_skipped_step_leaves_weights_statistics_schedule_and_mean_as_without_its_batch():
    def run(poisoned):
        plan = loops.Simple(1, schedules.from_step(lambda updates: 0.5**updates))
        arguments = regression(plan, non_finite="skip")
        model = arguments["model"] = torch.nn.Sequential(
            torch.nn.BatchNorm1d(3), arguments["model"]
        )
        if poisoned:
            arguments["train_loader"].insert(1, (torch.full((2, 3), math.nan), torch.zeros(2, 1)))
        return bits([loops.fit(**arguments).last_loss, model.state_dict()])

    assert run(poisoned=True) == run(poisoned=False)


def test_a_float16_overflow_holds_the_schedule_back_and_the_scale_is_saved(tmp_path):
    def steps(stop_at=None, **options):
        heard = []
        plan = loops.Simple(4, lambda o, _: torch.optim.lr_scheduler.ExponentialLR(o, 0.5))
        arguments = regression(plan, precision="float16", **options)
        arguments["loss"] = loops.supervised(lambda a, b: F.mse_loss(a.float(), b) * 4)
        arguments["listeners"] = [
            on(StepEnded, lambda e: heard.append((e.skipped, e.learning_rate)))
        ]
        interrupt(arguments, stop_at) if stop_at else loops.fit(**arguments)
        return heard

    unbroken = steps()
    skipped = [skipped for skipped, _ in unbroken]
    assert skipped[:2] == [True, True] and not all(skipped)
    updates = [0, *itertools.accumulate(not s for s in skipped)][:-1]
    assert [rate for _, rate in unbroken] == [0.1 * 0.5**count for count in updates]
    assert steps(2, snapshots=tmp_path) + steps(snapshots=tmp_path) == unbroken


def failing(at, error=ConnectionError):
    calls = itertools.count(1)

    def fail(event):
        if isinstance(event, StepStarted | loops.events.ValidationStarted) and next(calls) in at:
            raise error("the network is down")

    return [fail]


def test_recovery_from_transient_errors_ends_with_the_bits_of_an_unbroken_run(tmp_path):
    plan = loops.Simple(3, ema=0.5)
    options = {
        "snapshots": loops.Snapshots(tmp_path, every_steps=3),
        "listeners": failing({2, 8, 14}),
    }
    with pytest.warns(loops.Notice, match="Recovering from ConnectionError") as notices:
        found = outcome(job(plan, recover=loops.Recovery(OSError), **options))
    assert (found, len(notices)) == (outcome(job(plan)), 3)


@pytest.mark.filterwarnings("ignore::loops.Notice")
def test_recovery_is_bounded_and_only_for_the_errors_that_are_declared(tmp_path):
    options = {"snapshots": tmp_path, "recover": loops.Recovery(OSError, times=2)}
    with pytest.raises(ConnectionError, match="recovered 2 times"):
        loops.fit(**job(listeners=failing({1, 2, 3}), **options))
    with pytest.raises(KeyError):
        loops.fit(**job(listeners=failing({3}, KeyError), **options))
    assert tsf.Checkpoints(tmp_path).steps() == [0]
