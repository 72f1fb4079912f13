import os
import signal
from dataclasses import replace

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import MeanMetric

import loops
import tensorstore_fmt as tsf
from loops.integrations.lightning import Trainer
from tensorstore_fmt.lightning import TsfCheckpointIO
from tests.loops.runs import bits
from tools.drills.trainer_jobs import (
    Job,
    Module,
    Samples,
    Stream,
    lightning_trainer,
    loader,
    outcome,
    with_lightning,
)

from .stops import crash, in_another_process, same, terminate

pytestmark = pytest.mark.filterwarnings("error::loops.Notice")


def script_with(kind=Module, data=None, more=dict):
    """`data` gives the arguments of `fit` for a job, and `more` those of the trainer."""

    def script(job):
        loops.seed_everything(0)
        job = replace(job, options=job.options | more())
        module, trainer = kind(job), lightning_trainer(job)
        validation = DataLoader(Samples(10, augments=False), 4)
        usual = {"train_dataloaders": loader(job), "val_dataloaders": validation}
        trainer.fit(module, **usual if data is None else data(job))
        return outcome(
            module, trainer.optimizers[0], trainer.global_step, trainer, log=module.history.item()
        )

    return script


def steps_in(job):
    return tsf.Checkpoints(job.directory, readonly=True).steps()


class Data(lightning.LightningDataModule):
    """Its data grows with each loader that it makes."""

    def __init__(self, job):
        super().__init__()
        self.job, self.validations = job, 0

    def train_dataloader(self):
        return loader(replace(self.job, samples=20 + 6 * self.trainer.current_epoch))

    def val_dataloader(self):
        return DataLoader(Samples(10, augments=False), 4)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.validations += self.trainer.validating
        return batch | {"x": batch["x"] + self.validations / 100}

    def state_dict(self):
        return {"validations": self.validations}

    def load_state_dict(self, state):
        self.validations = state["validations"]


class OnSeveral(Module):
    def training_step(self, batch):
        parts = [part for part in batch.values() if part is not None]
        return super().training_step(
            {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
        )


class WithTorchmetrics(Module):
    def __init__(self, job):
        super().__init__(job)
        self.mean = MeanMetric()

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.mean(loss.detach())
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss


class Manual(Module):
    """Two optimizers, of which the second accumulates over three batches."""

    def __init__(self, job):
        super().__init__(job)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers()[: 1 + (batch_idx % 3 == 2)]:
            optimizer.step()
            optimizer.zero_grad()

    def on_train_batch_end(self, *arguments):
        self.job.after_step(self.trainer.fit_loop.total_batch_idx)

    def configure_optimizers(self):
        halves = self.model.layers[:3], self.model.layers[3:]
        return [torch.optim.Adam(half.parameters(), 0.01) for half in halves]


class Unfreeze(callbacks.BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.model.layers[0])

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(pl_module.model.layers[0], optimizer)


class Finetuned(Module):
    def configure_optimizers(self):
        return torch.optim.Adam([one for one in self.parameters() if one.requires_grad], 0.01)


def several(mode, streams):
    def data(job):
        sets = {"long": Samples(26, augments=True), "short": Samples(9, augments=True)}
        loaders = {
            name: DataLoader(Stream(one) if streams else one, 4, shuffle=not streams)
            for name, one in sets.items()
        }
        return {"train_dataloaders": lightning.pytorch.utilities.CombinedLoader(loaders, mode)}

    return script_with(OnSeveral, data, lambda: {"limit_val_batches": 0})


def persistent(job):
    options = {"batch_size": 4, "num_workers": 1, "persistent_workers": True}
    return {
        "train_dataloaders": DataLoader(Samples(26, augments=True), shuffle=True, **options),
        "val_dataloaders": DataLoader(Samples(10, augments=False), **options),
    }


def stateful(**options):
    def data(job):
        samples = Samples(26, augments=True)
        return {"train_dataloaders": StatefulDataLoader(samples, 4, shuffle=True, **options)}

    return script_with(data=data, more=lambda: {"limit_val_batches": 0})


SET_UPS = {
    "a stateful loader with workers": stateful(num_workers=1),
    "a stateful loader with persistent workers": stateful(num_workers=1, persistent_workers=True),
    "validation at the end of an epoch": script_with(more=lambda: {"val_check_interval": 1.0}),
    "validation across epochs": script_with(
        more=lambda: {"val_check_interval": 5, "check_val_every_n_epoch": None, "max_steps": 11}
    ),
    "a limit on batches": script_with(more=lambda: {"limit_train_batches": 6}),
    "a data module that reloads": script_with(
        data=lambda job: {"datamodule": Data(job)},
        more=lambda: {"reload_dataloaders_every_n_epochs": 1},
    ),
    "loaders that cycle": several("max_size_cycle", streams=False),
    "streams that cycle": several("max_size_cycle", streams=True),
    "streams of two lengths": several("max_size", streams=True),
    "persistent workers": script_with(data=persistent),
    "torchmetrics": script_with(WithTorchmetrics),
    "manual optimization": script_with(Manual, more=lambda: {"accumulate_grad_batches": 1}),
    "a moving average": script_with(
        more=lambda: {"callbacks": [callbacks.EMAWeightAveraging(decay=0.8)]}
    ),
    "unfreezing": script_with(Finetuned, more=lambda: {"callbacks": [Unfreeze()]}),
    "scheduled accumulation": script_with(
        more=lambda: {
            "accumulate_grad_batches": 1,
            "callbacks": [callbacks.GradientAccumulationScheduler({0: 3, 1: 2})],
        }
    ),
    "bfloat16 and a progress bar": script_with(
        more=lambda: {"precision": "bf16-mixed", "enable_progress_bar": True}
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize("script", SET_UPS.values(), ids=SET_UPS)
def test_sigterm_after_any_step_ends_on_the_unbroken_bits(job, script):
    unbroken, broken = script(job(samples=26)), job(samples=26)
    for step in range(1, 9):
        terminate(script, broken, step)
    assert same(script(broken), unbroken)
    assert same(script(broken), unbroken)


def test_a_higher_limit_goes_on_inside_the_epoch(job, unbroken_end):
    broken, unbroken = job(), unbroken_end(with_lightning)
    assert with_lightning(replace(broken, options={"max_steps": 5}))["steps"] == 5
    with pytest.warns(loops.Notice, match="max_steps was 5 and is -1"):
        assert with_lightning(replace(broken, resume="last"))["bits"] == unbroken["bits"]


def with_snapshots(job, **options):
    snapshots = loops.Snapshots(job.directory, **{"every_steps": 3} | options)
    return replace(job, options=job.options | {"snapshots": snapshots})


def test_it_takes_the_options_that_fit_takes(job, unbroken_end):
    options = {"keep_last": 2, "compress": True, "incremental": True, "check_after_signal": True}
    terminate(with_lightning, broken := with_snapshots(job(), **options), 10)
    assert steps_in(broken) == [9, 10]
    with pytest.raises(FileExistsError, match="resume is 'never'"):
        with_lightning(with_snapshots(broken, resume="never"))
    assert with_lightning(broken) == unbroken_end(with_lightning) | {"verified": True}
    with pytest.raises(FileNotFoundError, match="resume is 'must'"):
        with_lightning(with_snapshots(job(), resume="must"))


def test_frozen_parameters_can_be_left_out(job):
    class Frozen(Finetuned):
        def __init__(self, job):
            super().__init__(job)
            self.model.layers[0].requires_grad_(False)

    script = script_with(Frozen)
    crash(script, broken := with_snapshots(job(), skip_frozen=True), 5)
    assert "model.layers.0.weight" not in tsf.load(broken.directory)["model"]
    assert same(script(broken), script(job()))


def test_keep_best_follows_the_checkpoint_callback(job):
    with pytest.raises(ValueError, match="needs a ModelCheckpoint with monitor="):
        with_lightning(with_snapshots(job(), keep_best=True))
    best = callbacks.ModelCheckpoint(monitor="val_loss", mode="max", filename="{step}")
    options = {"callbacks": [best], "enable_checkpointing": True}
    with_lightning(kept := with_snapshots(job(options=options), keep_best=True, keep_last=1))
    assert best.best_model_path.endswith(f"step={steps_in(kept)[0]}.ckpt")
    assert len(steps_in(kept)) == 2


def test_keep_best_keeps_as_many_as_it_says_also_across_a_crash(job):
    def script(job):
        best = callbacks.ModelCheckpoint(monitor="val_loss", mode="max", save_top_k=2)
        options = {"callbacks": [best], "enable_checkpointing": True}
        with_lightning(with_snapshots(replace(job, options=options), keep_best=2, keep_last=1))
        return sorted(int(path.split("step=")[1][:-5]) for path in best.best_k_models)

    crash(script, kept := job(), 11)
    assert [*script(kept), 21] == steps_in(kept) and len(steps_in(kept)) == 3


@pytest.mark.parametrize("plugins", [[], [TsfCheckpointIO()]], ids=["torch.save", "the plugin"])
def test_lightnings_own_checkpoints_go_both_ways_and_a_snapshot_comes_first(job, tmp_path, plugins):
    def fit(job, path=None):
        saver = callbacks.ModelCheckpoint(tmp_path / "own", "last", save_on_train_epoch_end=True)
        options = {"callbacks": [saver], "enable_checkpointing": True, "plugins": list(plugins)}
        trainer = lightning_trainer(replace(job, options=job.options | options))
        trainer.fit(Module(job), loader(job), loader(job), ckpt_path=path)
        return trainer.global_step, saver.best_model_path

    _, path = fit(job(stock=True, epochs=1))
    os.rename(path, first := tmp_path / "first.ckpt")
    steps, path = fit(ours := job(epochs=2), first)
    assert steps == 14 and steps_in(ours) == [8, 9, 12, 14]
    assert fit(job(stock=True, epochs=4, options={"max_steps": 18}), path)[0] == 18
    first.unlink()
    in_another_process()
    assert fit(ours, first)[0] == 14


def test_callbacks_see_the_users_own_loader(job):
    class Look(lightning.Callback):
        def on_train_batch_end(self, trainer, *arguments):
            assert type(trainer.train_dataloader) is DataLoader
            next(iter(trainer.train_dataloader))

    assert with_lightning(job(options={"callbacks": [Look()]}))["steps"] == 21


@pytest.mark.filterwarnings("ignore:.*will run with no optimizer")
def test_a_module_without_an_optimizer_runs_and_resumes(tmp_path):
    class Counting(lightning.LightningModule):
        def __init__(self, dies_at=None):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))
            self.ends = lambda index: index == dies_at

        def training_step(self, batch, index):
            if self.ends(index):
                raise MemoryError
            self.total += batch.sum()

        def configure_optimizers(self):
            return None

    def fit(module):
        snapshots = loops.Snapshots(tmp_path, every_steps=1)
        options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
        trainer = Trainer(snapshots=snapshots, max_epochs=1, **options)
        trainer.fit(module, DataLoader(torch.arange(6.0)))
        return module.total

    with pytest.raises(MemoryError):
        fit(Counting(dies_at=4))
    assert fit(Counting()) == 15


def test_the_tuner_and_other_stages_take_no_snapshots(job):
    class Tuned(Module):
        lr = 0.01

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    tuned = job(options={"limit_val_batches": 0})
    Tuner(lightning_trainer(tuned)).lr_find(Tuned(tuned), loader(tuned), num_training=20)
    lightning_trainer(replace(tuned, options={})).validate(
        Tuned(tuned), loader(tuned), verbose=False
    )
    assert not os.path.exists(tuned.directory)


def test_under_slurm_the_job_is_put_back_in_the_queue_after_the_snapshot(job, monkeypatch):
    calls = []
    monkeypatch.setenv("SLURM_JOB_ID", "12")
    monkeypatch.setattr(
        "lightning.pytorch.trainer.connectors.signal_connector.call",
        lambda command: calls.append((command, steps_in(stopped))),
    )
    stopped = job(
        options={"plugins": [SLURMEnvironment()]},
        after_step=lambda step: step == 4 and os.kill(os.getpid(), signal.SIGUSR1),
    )
    monkeypatch.setattr(SLURMEnvironment, "world_size", lambda self: 1)
    with pytest.raises(loops.Interrupted):
        with_lightning(stopped)
    assert calls == [(["scontrol", "requeue", "12"], [3, 4])]


def test_an_unstorable_state_shows_at_the_first_snapshot(job):
    class Odd(Module):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["odd"] = nn.functional.relu

    steps = []
    with pytest.raises(tsf.UnsupportedValue, match="odd"):
        script_with(Odd)(job(every=1000, after_step=steps.append))
    assert steps == [1, 2]  # That before the first validation.


def test_deepspeed_is_refused(tmp_path):
    class DeepSpeed(lightning.pytorch.strategies.DeepSpeedStrategy):
        def __init__(self):  # The real one needs the package and a GPU.
            lightning.pytorch.strategies.DDPStrategy.__init__(self)

    with pytest.raises(NotImplementedError, match="does not support DeepSpeed"):
        Trainer(snapshots=tmp_path, strategy=DeepSpeed(), accelerator="cpu")


def test_without_snapshots_it_is_the_stock_trainer(job):
    ours = with_lightning(job(options={"snapshots": None}))
    assert ours == with_lightning(job(stock=True))
    with pytest.raises(TypeError, match="must be a directory"):
        Trainer(snapshots=True)


def test_a_branch_ends_on_its_parents_bits_and_both_keep_their_weights(tmp_path):
    def run(name, **options):
        loops.seed_everything(0)
        job = Job(tmp_path / name)
        snapshots = loops.Snapshots(job.directory, keep_weights_every=3, **options)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        module, trainer = Module(job), Trainer(snapshots=snapshots, max_steps=9, **quiet)
        trainer.fit(module, loader(job))
        return bits(module.state_dict())

    assert run("a", every_steps=4) == run("b", start_from=f"{tmp_path}/a@4")
    kept = [bits(loops.read_weights(f"{tmp_path}/{name}@6")) for name in "ab"]
    assert kept[0] == kept[1] != bits(loops.read_weights(f"{tmp_path}/a@3"))
