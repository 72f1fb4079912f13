import copy
import inspect
import os
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import accelerate
import pytest
import torch
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration
from torch import nn
from torch.utils.data import DataLoader

import loops
import tensorstore_fmt as tsf
from loops.integrations.accelerate import Accelerator
from tools.drills.trainer_jobs import with_accelerate

from .stops import crash, damage_newest, same

pytestmark = pytest.mark.filterwarnings("error::loops.Notice")


class Script:
    def __init__(self, kind=Accelerator, shuffle=True, **options):
        self.accelerator = kind(cpu=True, **options)
        torch.manual_seed(0)
        model = nn.Linear(1, 1)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        loader = DataLoader(torch.arange(14.0)[:, None], 2, shuffle=shuffle)
        self.model, self.optimizer, self.loader = self.accelerator.prepare(model, optimizer, loader)

    def train(self, batches=None, loader=None):
        """Gives each batch's first sample."""
        seen = []
        for batch in self.loader if loader is None else loader:
            self.accelerator.backward(self.model(batch).square().mean())
            self.optimizer.step()
            self.optimizer.zero_grad()
            seen.append(int(batch[0]))
            if len(seen) == batches:
                break
        return seen

    def loaded(self, *path):
        self.accelerator.load_state(*path)
        return self


def test_the_signatures_are_those_of_the_stock_class():
    for name in ("save_state", "load_state", "skip_first_batches"):
        ours, theirs = (
            [
                (one.kind,) if one.kind is one.VAR_KEYWORD else (one.name, one.default)
                for one in inspect.signature(getattr(kind, name)).parameters.values()
                if one.name != "background"
            ]
            for kind in (Accelerator, accelerate.Accelerator)
        )
        assert ours == theirs


@pytest.mark.parametrize("is_prepared", [True, False], ids=["prepared loader", "own batches"])
def test_only_what_changes_once_training_has_begun_is_found_state(tmp_path, is_prepared):
    first = Script()
    first.accelerator.save_state(tmp_path)
    first.model.setting, first.model.steps = "old", 0
    for batch in first.loader if is_prepared else torch.ones(7, 1):
        first.model(batch).sum().backward()
        first.optimizer.step()
        first.model.steps += 1
    first.accelerator.save_state(tmp_path)
    second = Script()
    second.model.setting, second.model.steps = "new", 0
    second.loaded(tmp_path)
    assert (second.model.setting, second.model.steps) == ("new", 7)


@pytest.mark.parametrize("done", [3, 7])
def test_a_loop_that_breaks_and_saves_goes_on_where_it_stopped(tmp_path, done):
    whole = Script()
    first, second = whole.train(), whole.train()
    assert first != second
    (broken := Script()).train(done)
    assert broken.accelerator.save_state(tmp_path) == tmp_path
    resumed = Script().loaded(tmp_path)
    assert resumed.loader.iteration == 0
    assert [resumed.train(), resumed.train()] == [first[done:], second]
    assert resumed.model.weight.equal(whole.model.weight)


@pytest.mark.parametrize("done", [3, 7])
def test_a_script_that_skips_batches_itself_does_not_skip_twice(tmp_path, done):
    whole = Script()
    epochs = [whole.train(), whole.train()]
    (broken := Script()).train(done)
    broken.accelerator.save_state(tmp_path)
    resumed, (epoch, skipped) = Script().loaded(tmp_path), divmod(done, 7)
    rest = resumed.accelerator.skip_first_batches(resumed.loader, skipped)
    assert resumed.train(loader=rest) == epochs[epoch][skipped:]


def test_a_copy_of_the_loader_gets_a_notice_and_costs_no_samples(tmp_path):
    (broken := Script()).train(3)
    broken.accelerator.save_state(tmp_path)
    resumed = Script().loaded(tmp_path)
    with pytest.warns(loops.Notice, match="copy of the prepared loader"):
        assert len(resumed.train(loader=accelerate.skip_first_batches(resumed.loader, 3))) == 4
    assert len(resumed.train()) == 7


def test_a_prepared_loader_is_still_a_loader():
    script = Script(shuffle=False)
    loader = script.loader
    assert isinstance(loader, DataLoader) and (len(loader), loader.total_batch_size) == (7, 2)
    assert script.accelerator.prepare(loader) is loader
    assert int(next(iter(loader))[0]) == 0
    inner = []
    for batch in loader:
        script.train(loader=[batch])
        inner.append(len(list(loader)))
    assert inner == [7] * 7
    assert len(list(pickle.loads(pickle.dumps(loader)))) == 7
    assert copy.deepcopy(Accelerator(cpu=True)).resume_verified is None


@pytest.mark.sampled
@pytest.mark.parametrize(
    "option", ["use_seedable_sampler", "use_stateful_dataloader", "dispatch_batches"]
)
def test_each_way_of_preparing_a_loader_resumes(job, option):
    options = {"options": {"dataloader_config": DataLoaderConfiguration(**{option: True})}}
    broken = job(**options)
    for step in (4, 7, 12):
        crash(with_accelerate, broken, step)
    assert same(with_accelerate(broken), with_accelerate(job(**options)))


def test_accumulation_closes_at_the_end_of_the_loader(job):
    crash(with_accelerate, broken := job(), 6)
    assert with_accelerate(broken)["steps"] == with_accelerate(job(stock=True))["steps"] == 3 * 7


def test_numbered_folders_are_pruned_after_a_commit_and_fall_back(tmp_path):
    def script():
        config = ProjectConfiguration(
            str(tmp_path), automatic_checkpoint_naming=True, total_limit=2
        )
        return Script(project_config=config)

    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        script().loaded()
    first, weights = script(), []
    for _ in range(4):
        first.train()
        weights.append(first.model.weight.detach().clone())
        first.accelerator.save_state()
    first.accelerator.wait_for_everyone()
    folders = tmp_path / "checkpoints"
    assert sorted(os.listdir(folders)) == ["checkpoint_2", "checkpoint_3"]
    assert script().loaded(folders / "checkpoint_2").model.weight.equal(weights[2])
    (folders / "checkpoint_4").mkdir()  # As a kill leaves it.
    damage_newest(folders / "checkpoint_3")
    with pytest.warns(loops.Notice, match="checkpoint_3 is damaged"):
        second = script().loaded()
    assert second.model.weight.equal(weights[2])
    assert second.accelerator.save_state().name == "checkpoint_4"
    (third := script()).accelerator.project_configuration.iteration = 4
    with pytest.raises(ValueError, match="already exists"):
        third.accelerator.save_state()


def test_it_takes_over_from_a_stock_checkpoint(tmp_path):
    (stock := Script(accelerate.Accelerator, shuffle=False)).train(3)
    stock.accelerator.save_state(tmp_path)
    with pytest.warns(loops.Notice, match="stock checkpoint"):
        ours = Script(shuffle=False).loaded(tmp_path)
    for one in (stock, ours):
        assert one.train(loader=one.accelerator.skip_first_batches(one.loader, 3)) == [6, 8, 10, 12]
    assert ours.model.weight.equal(stock.model.weight)
    ours.accelerator.save_state(tmp_path)
    assert Script(shuffle=False).loaded(tmp_path).model.weight.equal(stock.model.weight)


def test_hooks_can_take_a_model_over(tmp_path):
    def save(models, weights, folder):
        torch.save(weights.pop(), Path(folder, "own.pt"))

    def load(models, folder):
        models.pop().load_state_dict(torch.load(Path(folder, "own.pt")))

    (first := Script()).train(3)
    first.accelerator.register_save_state_pre_hook(save)
    first.accelerator.save_state(tmp_path)
    with pytest.raises(tsf.Mismatch, match="0 models and this script 1"):
        Script().loaded(tmp_path)
    (second := Script()).accelerator.register_load_state_pre_hook(load)
    assert second.loaded(tmp_path).model.weight.equal(first.model.weight)


def test_the_snapshot_holds_the_weights_of_its_call_whatever_follows(tmp_path):
    (script := Script()).train(3)
    weight = script.model.weight.detach().clone()
    script.accelerator.save_state(tmp_path)
    script.model.weight.data.zero_()
    script.train(2)
    resumed = Script().loaded(tmp_path)
    assert resumed.model.weight.equal(weight)
    assert [int(one["step"]) for one in resumed.optimizer.state.values()] == [3, 3]


@pytest.mark.parametrize("is_registered", [False, True])
def test_a_scheduler_or_an_average_that_no_checkpoint_holds_is_named_once(tmp_path, is_registered):
    script, schedulers = Script(), torch.optim.lr_scheduler
    warm_up = schedulers.LinearLR(script.optimizer)
    chained = schedulers.ChainedScheduler([warm_up])
    shadow, ema = torch.optim.swa_utils.AveragedModel(script.model), copy.deepcopy(script.model)
    schema = nn.Linear(1, 1)  # noqa: F841 (a frozen helper, whose name only looks alike)
    script.train(2)
    if is_registered:
        script.accelerator.register_for_checkpointing(chained, shadow, ema)
    else:
        with pytest.warns(loops.Notice, match="script: chained, ema, shadow, warm_up\\. "):
            script.accelerator.save_state(tmp_path)
    script.accelerator.save_state(tmp_path)


@pytest.mark.parametrize("is_registered", [False, True])
def test_a_resume_that_may_have_lost_an_average_is_not_verified(tmp_path, is_registered):
    def start(resumes):
        script = Script()
        ema = copy.deepcopy(script.model)
        if is_registered:
            script.accelerator.register_for_checkpointing(ema)
        if resumes:
            script.accelerator.load_state(tmp_path)
        for step, batch in enumerate(script.loader):
            script.train(loader=[batch])
            if step == 1 and not resumes:
                script.accelerator.save_state(tmp_path)
        script.accelerator.end_training()
        return script.accelerator.resume_verified

    warnings.filterwarnings("ignore", "No checkpoint holds")
    start(resumes=False)
    assert start(resumes=True) is (is_registered or None)


SAVES_AND_ENDS = """
import resource, signal, sys, torch
from loops.integrations.accelerate import Accelerator
accelerator = Accelerator(cpu=True)
model = accelerator.prepare(torch.nn.Linear(300, 300))
accelerator.save_state(sys.argv[1] + "/good")
accelerator.wait_for_everyone()
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
accelerator.save_state(sys.argv[1] + "/bad", background=True)
"""


def test_a_save_that_fails_after_the_script_has_ended_sets_its_status(tmp_path):
    command = [sys.executable, "-c", SAVES_AND_ENDS, str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "File too large" in done.stderr
    assert tsf.load(tmp_path / "good")["model"]["weight"].shape == (300, 300)


def test_what_is_not_supported_is_refused(monkeypatch):
    with pytest.raises(NotImplementedError, match="save_on_each_node"):
        Accelerator(cpu=True, project_config=ProjectConfiguration(save_on_each_node=True))
    kind = property(lambda self: accelerate.DistributedType.MEGATRON_LM)
    monkeypatch.setattr(Accelerator, "distributed_type", kind)
    with pytest.raises(NotImplementedError, match="does not support Megatron-LM"):
        Accelerator(cpu=True)
