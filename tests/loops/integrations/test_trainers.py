"""What holds for each of the three libraries' trainers, beyond what holds for every host."""

import importlib
import inspect
import json
import sys
import warnings

import pytest
from typer.testing import CliRunner

import loops
import tensorstore_fmt as tsf
from tensorstore_fmt.cli.app import app
from tools.drills import trainer_jobs, trainers
from tools.drills.trainer_jobs import SCRIPTS
from tools.starts import seed_as_a_new_process

from .stops import crash, same

each = pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
pytestmark = pytest.mark.filterwarnings("error::loops.Notice")


@pytest.mark.parametrize(
    ("only", "count"),
    [
        ("transformers, (one checkpoint|2 ranks|a stream on 2|FSDP2's)", 4),
        ("lightning, (1 rank|2 ranks|FSDP2 on)", 3),
        ("accelerate, (1 rank|one checkpoint|3 ranks|FSDP2's)", 4),
    ],
    ids=list(SCRIPTS),
)
def test_real_kills_on_one_rank_and_on_several(only, count, tmp_path, monkeypatch, capsys):
    monkeypatch.undo()  # The drill has the product's own rule for copies.
    trainers.drill(tmp_path.resolve(), rounds=1, seed=0, only=only)
    assert capsys.readouterr().out.count("ends on the unbroken run's bits") == count


@each
def test_a_script_that_sets_no_seed_goes_on_in_the_same_order(
    script, job, monkeypatch, unbroken_end
):
    warnings.filterwarnings("ignore", "This start counts as the run")
    unbroken = unbroken_end(script)
    crash(script, broken := job(), 5)
    monkeypatch.setattr(trainer_jobs.loops, "seed_everything", lambda _: seed_as_a_new_process(99))
    assert same(script(broken), unbroken)


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_command_and_read_weights_know_the_run(name, job):
    steps = SCRIPTS[name](done := job(every=1))["steps"]
    shown = CliRunner().invoke(app, ["inspect", done.directory]).output
    assert name.title() in shown and f"{steps} steps" in shown
    report = json.loads(CliRunner().invoke(app, ["inspect", done.directory, "--json"]).output)
    assert (report["trainer"], report["loop"]["step"]) == (name.title(), steps)
    assert any("layers.0.weight" in key for key in loops.read_weights(done.directory, "last"))
    assert loops.read_state(done.directory).optimizer["state"]
    tsf.verify(f"{done.directory}@{steps}")


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_older_library_is_refused_at_the_import(name, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda library: "1.0")
    monkeypatch.delitem(sys.modules, f"loops.integrations.{name}")
    with pytest.raises(ImportError, match="pip install") as refusal:
        importlib.import_module(f"loops.integrations.{name}")
    assert f"{name} is at 1.0" in str(refusal.value.__cause__)


OVERRIDDEN = {
    "transformers.ExactResume": {
        "_evaluate": "trial, ignore_keys_for_eval, skip_scheduler",
        "_finalize_training": "trial, num_train_samples, start_time",
        "_init_training_state": "max_steps, num_update_steps_per_epoch, num_train_epochs, "
        "resume_from_checkpoint, trial",
        "_inner_training_loop": "batch_size, args, resume_from_checkpoint, trial, "
        "ignore_keys_for_eval",
        "_load_best_model": "",
        "_load_rng_state": "checkpoint",
        "_maybe_log_save_evaluate": "tr_loss, grad_norm, model, trial, epoch, "
        "ignore_keys_for_eval, start_time, learning_rate",
        "_prepare_for_training": "max_steps, train_dataloader, resume_from_checkpoint",
        "_run_epoch": "model, epoch, train_dataloader, steps_in_epoch, num_update_steps_per_epoch, "
        "trial, ignore_keys_for_eval, start_time, resume_from_checkpoint, epochs_trained, "
        "steps_trained_in_current_epoch",
    },
    "lightning.Trainer": {"_run": "model, ckpt_path, weights_only", "_run_stage": ""},
    "lightning._SnapshotConnector": {
        "_restore_modules_and_callbacks": "checkpoint_path, weights_only",
        "_select_ckpt_path": "state_fn, ckpt_path, model_provided, model_connected",
        "restore_training_state": "",
        "resume_start": "checkpoint_path, weights_only",
    },
    "lightning._ResumableFitLoop": dict.fromkeys(
        (
            *("_load_combined_loader_states", "done", "on_advance_end", "on_advance_start"),
            *("on_run_start", "run", "setup_data", "skip"),
        ),
        "",
    ),
    "lightning._ResumableValidationLoop": {
        **dict.fromkeys(("on_run_start", "on_run_end", "setup_data"), ""),
        "_evaluation_step": "batch, batch_idx, dataloader_idx, dataloader_iter",
    },
    "lightning._ResumableEpochLoop": {
        **dict.fromkeys(("advance", "on_advance_end", "on_run_start"), "data_fetcher"),
        "reset": "",
    },
    "prepared._Shard": {"_update_state_dict": ""},
    "prepared._Dispatcher": {"_update_state_dict": ""},
}


@pytest.mark.parametrize("name", OVERRIDDEN)
def test_the_private_methods_that_are_overridden_keep_their_signatures(name):
    module, _, kind = name.partition(".")
    classes = getattr(importlib.import_module(f"loops.integrations.{module}"), kind).__mro__
    ours = [one for one in classes if one.__module__.startswith("loops.")]
    theirs = classes[len(ours)]
    found = {}
    for method in (method for one in ours for method in vars(one) if not method.startswith("__")):
        is_private = method.startswith("_") or theirs.__name__.startswith("_")
        if is_private and hasattr(theirs, method):
            function = getattr(getattr(theirs, method), "fget", getattr(theirs, method))
            found[method] = ", ".join(list(inspect.signature(function).parameters)[1:])
    assert found == OVERRIDDEN[name]
