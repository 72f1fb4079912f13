"""Which run a start belongs to, under `fit`, Transformers and Lightning."""

import itertools
import os
import signal
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import loops
import tensorstore_fmt as tsf
from tools.drills import trainer_jobs
from tools.drills.trainer_jobs import Model, with_fit, with_lightning, with_transformers
from tools.starts import Start, on_ranks, seed_as_a_new_process

from .stops import Crash, crash, crashing, in_another_process, killed_at_a_rename, same

trainers = pytest.mark.parametrize("script", [with_transformers, with_lightning])
each = pytest.mark.parametrize("script", [with_fit, with_transformers, with_lightning])
pytestmark = pytest.mark.filterwarnings("error::loops.Notice")
ASKS = {with_transformers: True, with_lightning: "last"}


def steps_taken(script, job):
    steps = []
    return script(replace(job, after_step=steps.append)), steps


def change(what, job, monkeypatch):
    """The job with one thing changed that makes it another run."""
    if what == "seed":
        monkeypatch.setattr(loops, "seed_everything", lambda _, own=loops.seed_everything: own(1))
    if what in ("attribute", "frozen"):
        monkeypatch.setattr(trainer_jobs, "Model", partial(edited, what))
    if what == "weights":
        monkeypatch.setattr(trainer_jobs, "Model", partial(on_a_base, 0.2))
    return replace(job, **{"data": {"samples": 42}, "setting": {"accumulate": 3}}.get(what, {}))


def on_a_base(value, job, is_marked=True):
    model = Model(job)
    torch.nn.init.constant_(model.layers[0].requires_grad_(False).weight, value)
    torch.nn.init.zeros_(model.layers[0].bias)
    model.layers[0].weight._is_hf_initialized = is_marked  # As from_pretrained leaves it.
    return model


def edited(what, job):
    model = on_a_base(0.1, job)
    if what == "frozen":
        model.layers[3].requires_grad_(False)
    else:
        model.layers[1].p = 0.5
    return model


@pytest.fixture(autouse=True)
def base(monkeypatch):
    monkeypatch.setattr(trainer_jobs, "Model", partial(on_a_base, 0.1))


@each
def test_a_finished_run_trains_afresh_under_a_trainer_and_gives_its_result_under_fit(script, job):
    first = script(run := job(epochs=1))
    again, steps = steps_taken(script, run)
    assert same(again, first) and steps == ([] if script is with_fit else [*range(1, 8)])
    if script is not with_fit:
        assert tsf.load(f"{run.directory}/earlier-runs/1")["loop"]["step"] == 7


@pytest.mark.sampled
@trainers
@pytest.mark.parametrize("ends", [True, False])
def test_a_finished_run_gives_its_result_only_if_its_script_was_cut_short(script, job, ends):
    def work(rank):
        script(run)
        ends or os.kill(os.getpid(), signal.SIGKILL)

    run = job(epochs=1)
    with Start([work]) as start:
        start.join()
    found, steps = steps_taken(script, run)
    assert same(found, script(job(epochs=1))) and bool(steps) == ends


@trainers
def test_a_cut_short_script_with_another_length_trains_afresh(script, job):
    script(run := job(epochs=1))
    in_another_process()
    assert steps_taken(script, replace(run, epochs=2))[1] == [*range(1, 15)]


@each
def test_an_unfinished_run_is_resumed(script, job):
    crash(script, run := job(epochs=1), 5)
    assert steps_taken(script, run)[1] == [4, 5, 6, 7]


@each
def test_an_unfinished_run_that_differs_only_in_its_data_is_refused(script, job):
    crash(script, run := job(epochs=1), 5)
    with pytest.raises(loops.SettingsChanged, match=r"length was 50 and is 42.*random split"):
        script(replace(run, samples=42))
    assert steps_taken(script, run)[1] == [4, 5, 6, 7]


@pytest.mark.sampled
@trainers
@pytest.mark.parametrize("what", ["data", "setting", "seed", "weights", "attribute", "frozen"])
def test_another_run_trains_as_stock_does_and_the_earlier_one_can_go_on(script, job, what):
    run = job(epochs=1, fixed=True)
    script(run) if what == "data" else crash(script, run, 5)
    with pytest.MonkeyPatch.context() as patch:
        other = change(what, run, patch)
        with pytest.warns(loops.Notice, match="Starting a new run.*differs.*earlier-runs/1"):
            found = script(other)
        assert same(found, script(replace(other, stock=True, directory=job().directory)))
    in_another_process()
    found, steps = steps_taken(script, run)
    assert steps == ([] if what == "data" else [4, 5, 6, 7])
    assert same(found, script(job(epochs=1, fixed=True, stock=True)))


@each
@pytest.mark.parametrize("what", ["data", "seed", "weights"])
def test_asking_to_resume_refuses_other_data_seeds_and_weights(script, job, what, monkeypatch):
    crash(script, run := job(epochs=1), 5)
    with pytest.raises(loops.SettingsChanged, match=what):
        script(replace(change(what, run, monkeypatch), resume=ASKS.get(script)))


def test_other_weights_that_may_come_from_a_hook_of_lightnings_are_refused(job, monkeypatch):
    monkeypatch.setattr(trainer_jobs, "Model", partial(on_a_base, 0.1, is_marked=False))
    crash(with_lightning, run := job(epochs=1), 5)
    monkeypatch.setattr(trainer_jobs, "Model", partial(on_a_base, 0.2, is_marked=False))
    with pytest.raises(loops.SettingsChanged, match="starting weights differ"):
        with_lightning(run)


@trainers
def test_asking_to_resume_applies_a_changed_setting(script, job):
    crash(script, run := job(epochs=1), 5)
    with pytest.warns(loops.Notice, match="changed settings: .* was 2 and is 3"):
        found, steps = steps_taken(script, replace(run, accumulate=3, resume=ASKS[script]))
    assert steps[0] == 4 and found["steps"] < 7


def test_a_finished_run_of_fit_with_other_code_is_refused_unless_that_is_allowed(job):
    with_fit(run := job(epochs=1))
    options = {"loss": lambda model, batch: 2 * model(**batch)["loss"]}
    with pytest.raises(loops.SettingsChanged, match="other code: loss"):
        with_fit(replace(run, options=options))
    options["snapshots"] = loops.Snapshots(run.directory, allow_changes=["code"])
    assert not steps_taken(with_fit, replace(run, options=options))[1]


@pytest.mark.sampled
@each
def test_fifty_requeues_with_harmless_changes_all_resume(script, job, monkeypatch):
    def requeued(number):
        """Another node, job, scratch folder, token, version and head, and maybe its own path."""
        seed_as_a_new_process(number)
        monkeypatch.setattr(torch, "__version__", f"2.{11 + number % 3}.0")
        places = {
            "hostname": f"node{number}",
            "job_id": 7000 + number,
            "data_path": f"/scratch/{number}/train.bin",
            "wandb_api_key": f"{number:040d}",
            "source": f"https://example.org/data.tar?X-Amz-Signature={number}",
        }
        monkeypatch.setattr(trainer_jobs.Module, "hparams", places)
        options = {
            with_fit: {"config": places},
            with_transformers: {"run_name": f"job {number}", "hub_token": f"hf_{number:034d}"},
        }
        last = max(Path(run.directory).glob("*.tsf"), default=None)
        resume = last if number % 4 == 3 else None
        return replace(run, options=options.get(script, {}), resume=resume)

    def after_step(step):
        steps.append(step)
        if step == number + 2:
            raise Crash

    monkeypatch.setattr(loops, "seed_everything", lambda seed: None)
    run = job(every=1, epochs=9, after_step=after_step)
    with pytest.warns(loops.Notice, match="no longer bit-exact: torch's version"):
        for number in range(51):
            steps = []
            with pytest.raises(Crash):
                script(requeued(number))
            assert steps == [number + 1, number + 2]
    assert not Path(run.directory, "earlier-runs").exists()


def steps_on_ranks(rank, script, job):
    steps = []
    with warnings.catch_warnings(action="ignore"):
        script(replace(job, after_step=steps.append))
    return steps


@pytest.mark.sampled
@each
def test_more_ranks_with_a_batch_size_that_makes_up_for_them_resume(script, job):
    crash(script, run := job(epochs=2), 5)
    found = on_ranks(2, steps_on_ranks, script, replace(run, accumulate=1), as_torchrun=True)
    assert found[0][0] == 4


def killed_while_moving(run, number, rank):
    with pytest.raises(Crash):
        killed_at_a_rename(crashing(replace(run, resume=False), 1), number, rank)


@pytest.mark.slow
def test_a_kill_while_an_earlier_run_moves_aside_loses_nothing(job):
    unbroken = with_transformers(job(epochs=1))
    for number in itertools.count(1):
        crash(with_transformers, run := job(epochs=1), 7)
        with Start([partial(killed_while_moving, run, number)]) as start:
            has_moved = start.join() == [0]
        found, steps = steps_taken(with_transformers, run)
        assert same(found, unbroken) and steps == [7]
        assert {f"checkpoint-{step}" for step in (3, 6, 7)} <= set(os.listdir(run.directory))
        if has_moved:
            break
    assert number > 5


@each
def test_no_secret_is_stored_or_printed(script, job, monkeypatch, capsys):
    secret = "hf_" + "s3cr3t" * 6
    given = {"token": secret, "urls": [f"s3://key:{secret}@bucket/a"], "db": {"password": secret}}
    monkeypatch.setattr(trainer_jobs.Module, "hparams", given)
    options = {with_fit: {"config": given}, with_transformers: {"hub_token": secret}}
    crash(script, run := job(epochs=1, options=options.get(script, {})), 5)
    script(run)
    ours = [one for one in Path(run.directory).rglob("*") if "checkpoint-" not in str(one)]
    stored = b"".join(one.read_bytes() for one in ours if one.is_file())
    assert b"s3cr3t" not in stored and "s3cr3t" not in str(capsys.readouterr())
