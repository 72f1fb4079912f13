"""What holds in all the checkpointer's hosts: `fit`, Transformers, Lightning, Accelerate, `Job`."""

import itertools
import os
import re
import resource
import signal
import threading
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
import transformers
from typer.testing import CliRunner

import loops
import tensorstore_fmt as tsf
from loops.integrations.transformers import Trainer
from loops.runtime.device import CudaDevice
from tensorstore_fmt.cli.app import app
from tests.gpu.overlap import held_back
from tests.loops.runs import bits
from tools.drills.restarts import by_itself, restarts
from tools.drills.trainer_jobs import HOSTS, Model, with_fit, with_lightning, with_transformers
from tools.starts import Start, on_ranks

from .stops import crash, damage_newest, in_another_process, reads, same, terminate

each = pytest.mark.parametrize("script", HOSTS.values(), ids=HOSTS)
# Under Accelerate, the loop and its evaluations are the script's own.
each_with_a_loop = pytest.mark.parametrize("script", [with_fit, with_transformers, with_lightning])
each_with_a_checkpointer = pytest.mark.parametrize(
    "script", [with_fit, with_transformers, with_lightning, HOSTS["job"]]
)
pytestmark = pytest.mark.filterwarnings("error::loops.Notice")


def steps_in(job):
    return tsf.Checkpoints(job.directory, readonly=True).steps()


def from_step(step, job, action):
    """The job, with `action(model)` before each batch once that step is done."""
    done = []
    return replace(
        job,
        after_step=done.append,
        in_forward=lambda model: done and done[-1] >= step and action(model),
    )


# Resuming


@pytest.mark.sampled
@each
@pytest.mark.parametrize("stream", [False, True], ids=["indexed", "stream"])
def test_a_crash_after_any_step_ends_on_the_unbroken_bits(script, job, stream):
    options = {"every": 1, "samples": 26, "epochs": 2, "stream": stream}
    unbroken, broken = script(job(**options)), job(**options)
    for step in range(2, unbroken["steps"] + 1):
        crash(script, broken, step)
    assert same(script(broken), unbroken)
    in_another_process()
    steps = []  # A finished run stays as it is.
    assert same(script(replace(broken, after_step=steps.append)), unbroken) and not steps


@pytest.mark.sampled
@each
def test_a_collection_of_metrics_in_the_model_is_saved_with_its_totals(script, job):
    from torchmetrics import Accuracy, F1Score, MetricCollection

    def scores():
        kinds = Accuracy, F1Score
        return MetricCollection([kind("multiclass", num_classes=2) for kind in kinds])

    script(unbroken := job(scores=scores()))
    crash(script, broken := job(scores=scores()), 7)
    script(resumed := replace(broken, scores=scores()))
    assert bits(resumed.scores.compute()) == bits(unbroken.scores.compute())


@each
def test_the_curve_by_step_has_each_steps_loss_also_after_a_crash(script, job, monkeypatch):
    def forward(self, x, labels):
        output = plain(self, x, labels)
        losses.extend([output["loss"].item()] * torch.is_grad_enabled())
        return output

    plain, losses, options = Model.forward, [], {"samples": 24, "epochs": 2}
    monkeypatch.setattr(Model, "forward", forward)
    script(unbroken := job(**options))
    rows = loops.read_history(unbroken.directory, by_step=True)
    means = torch.tensor(losses).view(6, 2).mean(1).tolist()
    assert [row["loss"] for row in rows] == pytest.approx(means)
    assert 0 < max(row["learning_rate"] for row in rows) <= 0.01
    crash(script, broken := job(**options), 5)
    script(broken)
    assert loops.read_history(broken.directory, by_step=True) == rows


@each_with_a_checkpointer
def test_a_run_records_how_each_start_ended(script, job):
    def status():
        (row,) = loops.read_runs(run.directory)
        return row["state"], row["cause"], row["restarts"]

    crash(script, run := job(epochs=2), 5)
    assert status() == ("failed", "Crash", 0)
    terminate(script, run, 8)
    assert status() == ("stopped", "SIGTERM", 1)
    script(run)
    assert status()[::2] == ("finished", 2)
    final = bits(loops.read_weights(run.directory))
    assert not CliRunner().invoke(app, ["prune", run.directory, "--keep=final", "--yes"]).exit_code
    assert status()[0] == "finished" and bits(loops.read_weights(run.directory)) == final


@pytest.mark.parametrize("ends_with_best", [False, True])
def test_a_pruned_run_of_transformers_keeps_the_folder_of_its_final_weights(job, ends_with_best):
    options = {"eval_strategy": "steps", "eval_steps": 3, "greater_is_better": True}
    options |= {"metric_for_best_model": "loss", "load_best_model_at_end": ends_with_best}
    with_transformers(run := job(epochs=2, options=options))
    final, (row,) = bits(loops.read_weights(run.directory)), loops.read_runs(run.directory)
    assert (row["weights"] == "best") == ends_with_best
    assert (bits(loops.read_weights(f"{run.directory}@best")) == final) == ends_with_best
    for _ in range(2):
        done = CliRunner().invoke(app, ["prune", run.directory, "--keep", "final", "--yes"])
        assert done.exit_code == 0
    (folder,) = Path(run.directory).glob("checkpoint-*")
    assert (folder.name == "checkpoint-14") != ends_with_best
    assert {"model.safetensors", "optimizer.pt"} & set(os.listdir(folder)) == {"model.safetensors"}
    assert bits(loops.read_weights(run.directory)) == final
    assert CliRunner().invoke(app, ["verify", run.directory]).exit_code == 0
    with_transformers(run)
    assert [one["state"] for one in loops.read_runs(run.directory)] == ["finished"] * 2


@each
def test_a_resume_says_that_it_is_verified(script, job, capsys):
    crash(script, broken := job(every=4), 7)
    assert script(broken)["verified"] is True
    assert "is verified" in capsys.readouterr().err


@pytest.mark.sampled
@each
def test_a_counter_in_a_module_is_found_and_saved(script, job, monkeypatch, capsys):
    def forward(self, x, labels):
        self.calls = getattr(self, "calls", 0) + self.training
        return plain(self, x * (1 + self.calls / 100), labels)

    plain = Model.forward
    monkeypatch.setattr(Model, "forward", forward)
    crash(script, broken := job(every=4), 7)
    assert re.search(
        r"also hold what training has changed in model.*\.calls", capsys.readouterr().err
    )
    resumed = script(broken)
    assert resumed["verified"] is True and same(resumed, script(job(every=4)))


@each
def test_a_buffer_that_alone_differs_is_not_blamed_on_rounding(script, job):
    crash(script, broken := job(every=4, ballast=3), 7)
    with pytest.warns(loops.Notice, match=r"the buffer .*ballast differs(?!.*no larger than)"):
        script(replace(broken, in_forward=lambda model: model.ballast.add_(1000)))


@pytest.mark.sampled
@each_with_a_checkpointer
def test_a_damaged_newest_snapshot_falls_back(script, job, unbroken_end):
    unbroken = unbroken_end(script)
    crash(script, broken := job(), 11)
    damage_newest(broken.directory)
    with pytest.warns(UserWarning, match="Using step"):
        assert same(script(broken), unbroken)


@each
def test_a_resume_does_not_read_the_epochs_earlier_samples(script, job):
    broken = job(samples=400, epochs=1, fixed=True, accumulate=1, every=40)
    crash(script, broken, 85)
    with reads() as read:
        script(broken)
    assert sorted({index for index in read if index >= 30}) == list(range(320, 400))


@each
def test_another_programs_directory_is_refused(script, job):
    used = job()
    with tsf.Checkpoints(used.directory) as checkpoints:
        checkpoints.save(1, {"weights": torch.ones(2)})
    with pytest.raises(tsf.Mismatch, match=r"snapshot of another program|not a snapshot"):
        script(used)


@pytest.mark.parametrize("script", [with_fit, HOSTS["accelerate"]])
def test_a_changed_setting_gets_a_notice_and_no_verdict(script, job):
    crash(script, broken := job(), 5)
    with pytest.warns(loops.Notice, match="changed settings: .* was 2 and is 3"):
        assert script(replace(broken, accumulate=3))["verified"] is None


PAUSE_AT = 5


class TransformersPause(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **options):
        control.should_save = control.should_training_stop = state.global_step == PAUSE_AT


class LightningPause(lightning.Callback):
    def on_train_batch_end(self, trainer, *arguments):
        trainer.should_stop = trainer.global_step == PAUSE_AT


@each_with_a_loop
def test_a_pause_does_not_finish_the_run(script, job):
    options = {"eval_strategy": "no"} if script is with_transformers else {}
    if script is with_fit:
        options = {"stop": loops.StopCriteria(max_steps=PAUSE_AT, restart_counting=True)}
    pause = {
        with_transformers: {"callbacks": [TransformersPause()]},
        with_lightning: {"options": {"callbacks": [LightningPause()]}},
    }.get(script, {})
    paused = job(options=options)
    assert script(replace(paused, **pause))["steps"] == PAUSE_AT
    ending = [script(paused) for _ in range(4 if script is with_fit else 1)][-1]
    assert ending["bits"] == script(job(options={} if script is with_fit else options))["bits"]


BEST = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True}
# The loss falls, so with these the best model is an early one.
EARLY_STOPPING = {
    "fit": lambda: {
        "options": {
            "plan": loops.Simple(3, validate_every_steps=3, patience=loops.Patience(3, mode="max"))
        }
    },
    "transformers": lambda **more: {
        "options": BEST | {"greater_is_better": True, **more},
        "callbacks": [transformers.EarlyStoppingCallback(3)],
    },
    "transformers, restoring": lambda: EARLY_STOPPING["transformers"](
        restore_callback_states_from_checkpoint=True
    ),
    "lightning": lambda: {
        "options": {
            "callbacks": [lightning.pytorch.callbacks.EarlyStopping("val_loss", 0, 4, mode="max")]
        }
    },
}


@pytest.mark.parametrize("name", EARLY_STOPPING)
def test_early_stopping_counts_on_across_a_crash_and_stays_stopped(name, job):
    def script(job):
        return HOSTS[name.partition(",")[0]](replace(job, **EARLY_STOPPING[name]()))

    stock = script(job(stock=True, fixed=True))
    crash(script, broken := job(fixed=True), 8)
    assert 8 < stock["steps"] < 21
    assert same(script(broken), stock)
    in_another_process()
    assert same(script(replace(broken, in_forward=pytest.fail)), stock)


# Signals


@pytest.mark.sampled
@each
def test_sigterm_after_any_step_ends_on_the_unbroken_bits(script, job):
    unbroken, broken = script(job(samples=26, epochs=2)), job(samples=26, epochs=2)
    for step in range(1, unbroken["steps"] + 1):
        terminate(script, broken, step)
    assert same(script(broken), unbroken)


@each
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP"])
def test_the_scripts_own_handler_runs_once_the_snapshot_is_on_disk(script, job, name):
    number, seen = signal.Signals[name], []
    stopped = job(every=100, after_step=lambda step: step == 4 and signal.raise_signal(number))
    handler = lambda *_: seen.append(steps_in(stopped))  # noqa: E731
    before = signal.signal(number, handler)
    try:
        with pytest.raises(loops.Interrupted) as stop:
            script(stopped)
    finally:
        assert signal.signal(number, before) is handler
    assert (stop.value.code, seen) == (128 + number, [[4]])


@each
def test_under_nohup_a_hang_up_stays_ignored(script, job):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert script(job(after_step=lambda _: signal.raise_signal(signal.SIGHUP)))["steps"] == 21
    finally:
        signal.signal(signal.SIGHUP, before)


@each_with_a_checkpointer
def test_steps_after_a_signal_give_the_resume_something_to_compare(script, job, monkeypatch):
    monkeypatch.setattr(Trainer, "check_after_signal", True)
    broken = job()
    if script is not with_transformers:
        snapshots = loops.Snapshots(broken.directory, every_steps=3, check_after_signal=True)
        broken = replace(broken, options={"snapshots": snapshots})
    terminate(script, broken, 4)
    assert steps_in(broken) == [3, 4]
    assert script(broken)["verified"] is True


@each_with_a_loop
@pytest.mark.parametrize("step", [1, 7, 20])
def test_a_signal_in_an_evaluation_waits_for_no_further_batch(script, job, step, unbroken_end):
    batches = []

    def in_evaluation(model):
        if not model.training:
            batches.append(signal.raise_signal(signal.SIGTERM))

    with pytest.raises(loops.Interrupted):
        script(from_step(step, broken := job(every=100), in_evaluation))
    assert len(batches) == 1 and steps_in(broken)[-1] >= step
    assert same(script(broken), unbroken_end(script, every=100))


def hang_until_saved(job):
    signal.raise_signal(signal.SIGTERM)
    deadline = time.monotonic() + 60
    while not steps_in(job):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def hang_in_an_evaluation(script, job, stops, rank):
    def hang(model):
        if stops and rank == 1 and not model.training:
            hang_until_saved(job)

    return script(from_step(1, job, hang)) | {"verified": None}


@pytest.mark.sampled
@pytest.mark.parametrize("script", [with_transformers, with_lightning, HOSTS["job"]])
def test_the_snapshot_is_written_even_if_a_rank_hangs_in_an_evaluation(script, job):
    def start(job, stops):
        return Start([partial(hang_in_an_evaluation, script, job, stops)] * 2, as_torchrun=True)

    with start(job(every=100), False) as running:
        unbroken = running.results()
    broken, stops = job(every=100), [False, True]
    statuses = restarts(lambda: start(broken, stops.pop()), [by_itself], unbroken.__eq__)
    assert list(statuses) == [[143, 143]]


@each_with_a_loop
def test_the_snapshot_is_written_even_if_an_epochs_hooks_hang(script, job, unbroken_end):
    def hang(*arguments, **options):
        ends = script is not with_fit or isinstance(arguments[0], loops.events.EpochEnded)
        if ends and next(epochs) == 2:
            hang_until_saved(broken)

    hang.observer, broken, epochs = True, job(every=100), itertools.count(1)
    in_transformers, in_lightning = transformers.TrainerCallback(), lightning.Callback()
    in_transformers.on_epoch_end = in_lightning.on_train_epoch_end = hang
    hooks = {
        with_fit: {"options": {"listeners": [hang]}},
        with_transformers: {"callbacks": [in_transformers]},
        with_lightning: {"options": {"callbacks": [in_lightning]}},
    }
    with pytest.raises(loops.Interrupted):
        script(replace(broken, **hooks[script]))
    assert same(script(broken), unbroken_end(script, every=100))


@each_with_a_checkpointer
def test_the_snapshot_is_written_even_if_a_step_hangs_after_a_long_one(script, job, monkeypatch):
    monkeypatch.setattr("loops.snapshots.policy.LONG_SECONDS", 0.2)
    batches = itertools.count(1)

    def slow(model):
        if model.training and (number := next(batches)) in (2, 3):
            time.sleep(0.3) if number == 2 else hang_until_saved(broken)

    with pytest.raises(loops.Interrupted):
        script(replace(broken := job(every=100, accumulate=1), in_forward=slow))
    assert steps_in(broken) == [2, 3]


def signal_the_group(script, job, in_evaluation, rank):
    def send(model):
        if in_evaluation is not None and torch.is_grad_enabled() != in_evaluation:
            os.killpg(0, signal.SIGTERM)
            time.sleep(0.2)  # For dying workers to be noticed in here.

    return script(from_step(8, job, send)) | {"verified": None}


@pytest.mark.sampled
@each
def test_a_signal_to_the_whole_group_saves_though_it_ends_the_workers(script, job):
    options = {"every": 100, "evaluation_workers": 1}
    (unbroken,) = on_ranks(1, lambda rank: signal_the_group(script, job(**options), None, rank))
    places = [None, *[True] * (script is not HOSTS["accelerate"]), False]
    work = partial(signal_the_group, script, job("broken", **options))
    stops = [by_itself] * (len(places) - 1)
    statuses = restarts(lambda: Start([partial(work, places.pop())]), stops, unbroken)
    assert list(statuses) == [[143]] * len(stops)


# Guards


def with_few_snapshots(script, job):
    options = {"save_total_limit": 2} if script is with_transformers else {}
    return replace(job, every=1, ballast=3, options=options)


@pytest.mark.sampled
@each
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_the_last_finite_snapshot_is_never_pruned_and_the_run_names_it(script, job, value):
    def spoil(model):
        if torch.is_grad_enabled():
            model.ballast.fill_(value)

    bad = from_step(4, with_few_snapshots(script, job()), spoil)
    with pytest.warns(
        loops.Notice, match=r"in model\..*ballast\..* is kept: .*-step-4\.tsf"
    ) as said:
        script(bad)
    assert len(said.list) - sum(one.category is not loops.Notice for one in said) == 1
    assert steps_in(bad)[0] == 4 and steps_in(bad)[1] > 10
    assert all(one.isfinite().all() for one in loops.read_weights(f"{bad.directory}@4").values())


@pytest.mark.sampled
@each
def test_the_last_finite_snapshot_outlasts_a_restart_and_a_rewind_to_it_ends_well(script, job):
    def after_step(step):
        steps.append(step)
        if step == 8:
            signal.raise_signal(signal.SIGTERM)

    def spoil(model):
        if 4 in steps:
            model.ballast.fill_(torch.nan)

    bad, steps = with_few_snapshots(script, job()), []
    with pytest.warns(loops.Notice, match="NaN"), pytest.raises(loops.Interrupted):
        script(replace(bad, after_step=after_step, in_forward=spoil))
    first = steps_in(bad)[0]
    with pytest.raises(loops.Notice, match=f"step 8 has NaN.*is kept: .*-step-{first}"):
        script(replace(bad, in_forward=pytest.fail))
    with pytest.warns(loops.Notice, match="is kept"):
        script(bad)
    assert first in (3, 4) and steps_in(bad)[0] == first
    assert CliRunner().invoke(app, ["rewind", bad.directory, str(first)]).exit_code == 0
    assert same(script(bad), script(with_few_snapshots(script, job())))


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["transformers", "lightning", "accelerate", "job"])
def test_a_diverged_run_keeps_its_last_finite_weights(name, job):
    def poison(model):
        if torch.is_grad_enabled():
            model.layers[0].bias.data.fill_(torch.nan)

    with pytest.warns(loops.Notice, match=r"NaN or an infinity in model\..*is kept"):
        HOSTS[name](bad := from_step(4, with_few_snapshots(HOSTS[name], job()), poison))
    assert all(one.isfinite().all() for one in loops.read_weights(f"{bad.directory}@4").values())


@pytest.mark.sampled
@each
def test_a_mask_that_was_infinite_from_the_start_is_no_alarm(script, job, monkeypatch):
    monkeypatch.setattr(torch, "ones", partial(ones_or_a_mask, torch.ones))
    script(masked := with_few_snapshots(script, job()))
    assert min(steps_in(masked)) > 10
    assert any(one.isinf().any() for one in loops.read_weights(masked.directory, "last").values())


def ones_or_a_mask(ones, *size, **options):
    return ones(*size, **options) * -torch.inf if size == (3,) else ones(*size, **options)


@each
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(races=True))])
def test_a_snapshot_holds_the_state_of_its_step_whatever_the_script_writes_next(
    script, job, device
):
    def weights(run, wait):
        def write(model):
            if wait:
                for thread in threading.enumerate():
                    thread.name == "tsf-save" and model.training and thread.join()
            model.layers[3].weight.data[5, 7] += 0.01

        if script in (with_fit, with_lightning):
            snapshots = loops.Snapshots(run.directory, every_steps=3, keep_last=0)
            run = replace(run, options={"snapshots": snapshots})
        script(from_step(6, run, write))
        return {n: bits(loops.read_weights(f"{run.directory}@{n}")) for n in steps_in(run)}

    warnings.filterwarnings("ignore", "A parameter or its optimizer state changed")
    expected = weights(job(device=device), wait=True)
    with held_back():
        found = weights(job(device=device), wait=False)
    common = found.keys() & expected.keys()
    assert len(common) >= len(expected) - 1 and all(found[n] == expected[n] for n in common)


def under_a_memory_limit(rank, script, job):
    def limit(step):
        if step == 1:
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + 3 * job.ballast, -1))

    return script(replace(job, after_step=limit))["steps"]


@pytest.mark.sampled
@each
def test_a_state_that_does_not_fit_in_memory_twice_is_saved_all_the_same(script, job, capfd):
    large = job(ballast=100_000_000, samples=16, epochs=1, every=2)
    if script is with_fit:
        large = replace(large, options={"validation": None})  # It would keep the best model.
    assert on_ranks(1, under_a_memory_limit, script, large) == [2]
    assert steps_in(large)[-1] == 2
    for path in Path(large.directory).glob("*.tsf"):
        tsf.verify(path)
        path.unlink()


@each
@pytest.mark.gpu
def test_cudnns_dropout_state_is_renewed_in_each_step(script, job, monkeypatch):
    def make(self, job):
        plain(self, job)
        self.layers.append(Recurrent(2, 2, num_layers=2, dropout=0.5))

    class Recurrent(torch.nn.RNN):
        def forward(self, inputs):
            return super().forward(inputs)[0]

    plain, renew = Model.__init__, CudaDevice.renew_dropout_state
    monkeypatch.setattr(Model, "__init__", make)
    with mock.patch.object(CudaDevice, renew.__name__, autospec=True, side_effect=renew) as renewed:
        script(job(epochs=1, accumulate=1, device="cuda"))
    assert renewed.call_count == 13


def drift_apart(rank, script, job):
    def drift(model):
        model.layers[0].bias.data += rank / 100

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        script(replace(job, in_forward=drift))
    return [str(one.message) for one in said if one.category is loops.Notice]


@pytest.mark.sampled
@each
def test_replicas_that_differ_are_reported_once(script, job):
    (notice,), others = on_ranks(2, drift_apart, script, job(epochs=1), as_torchrun=True)
    assert "different values of trained parameters" in notice and "layers.0.bias" in notice
    assert not others
