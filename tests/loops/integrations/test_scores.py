"""Under the trainers, a reported score is that of weights which can be read, by their name."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from lightning.pytorch import callbacks
from typer.testing import CliRunner

import loops
import tensorstore_fmt as tsf
from tensorstore_fmt.cli.app import app
from tests.loops.runs import bits
from tools.drills import trainer_jobs
from tools.drills.trainer_jobs import Model, Samples, with_accelerate, with_lightning
from tools.starts import Start

from .stops import Crash, crash, crashing, same, signalled


def run_tsf(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0
    return " ".join(done.output.split())


def loss_of(job, weights):
    (model := Model(job).eval()).load_state_dict(
        {name.removeprefix("model."): one for name, one in weights.items() if name != "history"}
    )
    batch = torch.utils.data.default_collate(list(Samples(10, augments=False)))
    return pytest.approx(model(**batch)["loss"].item(), rel=1e-5)


def scored(job):
    """The run's row, once its score has been found to be that of the weights that it names."""
    (row,) = loops.read_runs(job.directory)
    assert row["validation_loss"] == loss_of(job, loops.read_weights(row["run"], row["weights"]))
    return row["state"], row["weights"], row["weights_step"]


class Ranking(transformers.TrainerCallback):
    """Adds a metric that is lowest at one step."""

    def __init__(self, best):
        self.best = best

    def on_evaluate(self, args, state, control, metrics, **options):
        metrics["eval_distance"] = abs(state.global_step - self.best) + state.global_step / 100


def train(job, best, snapshots=None, **options):
    """Fourteen steps, with an evaluation after every second and a checkpoint after every fourth."""
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 4} | options
    options |= {"metric_for_best_model": "distance", "greater_is_better": False}
    job = replace(job, epochs=2, options=options)
    trainer = trainer_jobs.transformers_trainer(job, callbacks=[Ranking(best)])
    trainer._snapshots = snapshots
    trainer.train()
    return trainer


@pytest.mark.sampled
@pytest.mark.parametrize("ends_with_best", [False, True])
def test_the_best_model_is_the_checkpoint_that_transformers_names(job, ends_with_best):
    with pytest.raises(Crash):
        train(crashing(run := job(), 10), 6, load_best_model_at_end=ends_with_best)
    assert scored(run) == ("failed", "best", 4)
    run_tsf("prune", run.directory, "--keep", "last", "--yes")  # The resume needs the best.
    trainer = train(run, 6, load_best_model_at_end=ends_with_best)
    assert trainer.state.best_global_step == 6
    best = tsf.load(folder := trainer.state.best_model_checkpoint)
    assert folder == f"{run.directory}/checkpoint-4"
    for _ in ("whole", "pruned", "pruned twice"):
        assert scored(run) == ("finished", *(("best", 4) if ends_with_best else ("last", 14)))
        assert bits(loops.read_weights(run.directory)) == bits({**trainer.model.state_dict()})
        for found in (tsf.load(folder), loops.read_weights(f"{run.directory}@best")):
            assert found.keys() == best.keys() and all(found[n].equal(best[n]) for n in best)
        assert "best model step 4," in run_tsf("inspect", run.directory)
        run_tsf("prune", run.directory, "--keep", "best", "--yes")


def test_with_keep_best_a_step_that_transformers_does_not_save_can_be_the_best(job):
    run = job()
    trainer = train(run, 6, loops.Snapshots(run.directory, keep_best=True))
    run_tsf("prune", run.directory, "--keep", "best", "--yes")
    (loss,) = (e["eval_loss"] for e in trainer.state.log_history if e["step"] == 6)
    assert loss == loss_of(run, loops.read_weights(f"{run.directory}@best"))
    assert Path(trainer.state.best_model_checkpoint, "model.safetensors").exists()


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("best", "options", "expected"),
    [
        (4, {"save_total_limit": 1, "load_best_model_at_end": True}, ("best", 4)),
        (4, {"save_total_limit": 1}, ("best", 4)),
        (6, {"save_strategy": "best"}, ("best", 6)),
        (14, {"load_best_model_at_end": True}, ("best", 14)),
        (14, {"eval_strategy": "epoch"}, ("last", 14)),
    ],
)
def test_a_run_that_ends_after_its_last_snapshot_has_finished(job, best, options, expected):
    trainer = train(run := job(), best, **options)
    logged = {e["step"]: e["eval_loss"] for e in trainer.state.log_history if "eval_loss" in e}
    for _ in ("whole", "pruned"):
        assert scored(run) == ("finished", *expected)
        rows = loops.read_history(run.directory)
        assert {r["step"]: r["validation_loss"] for r in rows if r["validation_loss"]} == logged
        assert loops.read_history(run.directory, by_step=True)[-1]["step"] == 14
        assert "finished (steps) done 2 epochs, 14 steps" in run_tsf("inspect", run.directory)
        if expected[0] == "last" or "load_best_model_at_end" in options:
            assert bits(loops.read_weights(run.directory)) == bits({**trainer.model.state_dict()})
        else:
            with pytest.raises(tsf.Mismatch, match="those of step 14, and it holds no snapshot"):
                loops.read_weights(run.directory)
        run_tsf("prune", run.directory, "--keep", "final", "--yes")


def test_a_run_without_checkpoints_has_its_score_and_one_that_was_rewound_is_paused(job):
    trainer = train(unsaved := job("runs/a"), 4, save_strategy="no")
    train(rewound := job("runs/b"), 4)
    run_tsf("rewind", rewound.directory, "best")
    first, second = loops.read_runs(Path(unsaved.directory).parent)
    assert (first["state"], first["step"], first["weights"]) == ("finished", 14, None)
    assert first["validation_loss"] == loss_of(unsaved, trainer.model.state_dict())
    assert (second["state"], second["step"]) == ("paused", 4)
    train(job("runs/c"), 4)
    assert "output_dir" not in run_tsf("status", Path(unsaved.directory).parent)


def test_lightning_has_a_score_only_for_the_steps_that_it_has_validated(job):
    options = {"check_val_every_n_epoch": 2, "val_check_interval": 1.0}
    with_lightning(run := job(options=options))
    (row,), rows = loops.read_runs(run.directory), loops.read_history(run.directory)
    assert [one["step"] for one in rows if one["validation_loss"]] == [14]
    assert (row["weights"], row["validation_loss"]) == ("last", None)
    assert row["last_validation_loss"] == rows[1]["validation_loss"]
    with pytest.raises(tsf.Mismatch, match=r"keep_best=True.*best_model_path"):
        loops.read_weights(f"{run.directory}@best")
    with_lightning(run := job(epochs=2))  # The last validation is one batch before the end.
    assert loops.read_runs(run.directory)[0]["validation_loss"] is None


@pytest.mark.parametrize("at_epoch_end", [False, True])
def test_weights_that_a_hook_has_changed_after_their_validation_have_no_score(job, at_epoch_end):
    pruning = callbacks.ModelPruning("l1_unstructured", prune_on_train_epoch_end=at_epoch_end)
    with_lightning(
        run := job(epochs=2, options={"callbacks": [pruning], "val_check_interval": 1.0})
    )
    (row,) = loops.read_runs(run.directory)
    assert row["validation_loss"] is None and row["last_validation_loss"] > 0


@pytest.mark.sampled
@pytest.mark.parametrize("averages", [False, True])
def test_lightnings_scores_and_metrics_are_those_of_the_weights_it_validates(
    job, averages, monkeypatch
):
    def validation_step(self, batch):
        plain(self, batch)
        self.log("val/distance", abs(self.global_step - 4.0), logger=False)

    def with_best(job):
        judge = callbacks.ModelCheckpoint(monitor="val/distance")
        options = {
            "callbacks": [judge, *[callbacks.EMAWeightAveraging(decay=0.5)] * averages],
            "enable_checkpointing": True,
            "val_check_interval": 3,  # Step 4 is validated in the middle of an accumulation.
            "snapshots": loops.Snapshots(job.directory, every_steps=5, keep_best=True),
        }
        return with_lightning(replace(job, samples=48, epochs=2, options=options))

    plain = trainer_jobs.Module.validation_step
    monkeypatch.setattr(trainer_jobs.Module, "validation_step", validation_step)
    crash(with_best, run := job(), 5)
    assert scored(run) == ("failed", "best", 4)
    assert same(with_best(run), with_best(job()))
    for _ in ("whole", "pruned"):
        assert scored(run) == ("finished", "average" if averages else "last", 12)
        assert loops.read_runs(run.directory)[0]["validation_distance"] == 8
        (row,) = (one for one in loops.read_history(run.directory) if one["step"] == 4)
        assert row["validation_loss"] == loss_of(run, loops.read_weights(f"{run.directory}@best"))
        run_tsf("prune", run.directory, "--keep", "best", "--yes")


def test_a_script_under_accelerate_records_how_it_ended(job):
    def after(script, **changes):
        with Start([lambda rank: script(replace(run, **changes))]) as started:
            started.join()
        (row,) = loops.read_runs(run.directory)
        return row["state"], row["cause"], row["restarts"]

    run = job()
    assert after(lambda one: with_accelerate(crashing(one, 4))) == ("failed", "Crash", 0)
    assert after(lambda one: with_accelerate(signalled(one, 7))) == ("stopped", "SIGTERM", 1)
    exits = {"after_step": lambda step: step == 10 and sys.exit(3)}
    assert after(with_accelerate, **exits) == ("failed", "SystemExit: 3", 2)
    assert after(with_accelerate, background=True) == ("finished", None, 3)


def test_only_the_folder_that_accelerate_saved_to_last_has_the_scripts_end(tmp_path):
    accelerator = trainer_jobs.our_accelerate.Accelerator(cpu=True)
    accelerator.prepare(torch.nn.Linear(1, 1))
    for name in "abab":
        accelerator.save_state(tmp_path / name)
    assert [row["state"] for row in loops.read_runs(tmp_path)] == ["paused", "running"]
    accelerator.end_training()
    found = [(row["state"], row["restarts"]) for row in loops.read_runs(tmp_path)]
    assert found == [("paused", 0), ("finished", 0)]
