"""Lightning's files, hooks and tools beside snapshots, each against the stock trainer."""

import copy
import csv
import multiprocessing
import pickle
import signal
import sys
import tomllib
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger
from packaging.requirements import Requirement
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import loops
import tensorstore_fmt as tsf
from loops.integrations.lightning import Trainer
from tensorstore_fmt.convert import convert
from tensorstore_fmt.lightning import TsfCheckpointIO
from tests.loops.runs import bits

from .stops import Crash, in_another_process

pytestmark = pytest.mark.filterwarnings("error::loops.Notice")
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class Net(lightning.LightningModule):
    def __init__(self, lr: float = 0.01, crash_at: int | None = None):
        super().__init__()
        self.save_hyperparameters("lr")
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(0.2))
        self.crash_at, self.seen = crash_at, []

    def training_step(self, batch):
        if self.global_step == self.crash_at:
            raise Crash
        self.seen += batch.tolist()
        self.log("loss", loss := self.layers(batch[:, None] / 8).square().mean())
        return loss

    def validation_step(self, batch):
        self.log("val", self.layers(batch[:, None] / 8).mean())

    def train_dataloader(self):
        return DataLoader(range(8), 2)

    def val_dataloader(self):
        return DataLoader(range(6), 2)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


@pytest.fixture
def make(tmp_path):
    """Makes our trainer for a run's name, or the stock one for None."""

    def make(name, every=3, **options):
        usual = {"max_epochs": 3, "logger": False, "enable_checkpointing": False, **QUIET}
        options = usual | {"default_root_dir": tmp_path / f"{name}-files"} | options
        if name is None:
            return lightning.Trainer(**options)
        snapshots = loops.Snapshots(tmp_path / name, every_steps=every, keep_last=0)
        return Trainer(snapshots=snapshots, **options)

    return make


def fitted(trainer, net=None, *loaders, **options):
    net = net or Net()
    with suppress(Crash):
        trainer.fit(net, *loaders, **options)
    return net


def weights(net):
    return bits(dict(net.state_dict()))


# Checkpoints


@pytest.mark.sampled
@pytest.mark.parametrize(("writer", "reader"), [("a", None), (None, "b"), ("a", "b")])
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_checkpoint_in_mid_epoch_goes_on_as_stocks_does(make, tmp_path, writer, reader, kind):
    def go_on(writer, reader, folder):
        saver = callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=3)
        options = {"callbacks": [saver], "enable_checkpointing": True}
        fitted(make(writer, every=1, **options), None, kind(range(10), 2))
        return fitted(make(reader), None, kind(range(10), 2), ckpt_path=folder / "step=3.ckpt").seen

    assert go_on(writer, reader, tmp_path / "mixed") == go_on(None, None, tmp_path / "stock")


def test_a_missing_checkpoint_raises_stocks_error(make, tmp_path):
    with pytest.raises(FileNotFoundError) as stock:
        make(None).fit(Net(), ckpt_path=tmp_path / "missing.ckpt")
    with pytest.raises(FileNotFoundError) as ours:
        make("a").fit(Net(), ckpt_path=tmp_path / "missing.ckpt")
    assert str(ours.value) == str(stock.value)


def test_a_snapshot_serves_as_ckpt_path_and_converts_for_load_from_checkpoint(make, tmp_path):
    unbroken = weights(fitted(make(None), Net(0.03)))
    fitted(make("a"), Net(0.03))
    at_six = weights(fitted(make(None, max_steps=6), Net(0.03)))
    assert weights(fitted(make("b"), Net(0.03), ckpt_path=f"{tmp_path}/a@6")) == unbroken
    for trainer in (make("c"), make(None, plugins=[TsfCheckpointIO()])):
        trainer.validate(net := Net(), ckpt_path=f"{tmp_path}/a@6", verbose=False)
        assert weights(net) == at_six
    convert(f"{tmp_path}/a@6", path := tmp_path / "six.ckpt")
    net = Net.load_from_checkpoint(path)
    assert weights(net) == at_six and net.hparams == {"lr": 0.03}
    assert fitted(make(None), ckpt_path=path).global_step == 12


def test_a_hyperparameter_that_is_a_class_never_comes_back_as_something_else(make, tmp_path):
    class Chosen(Net):
        def __init__(self, activation=torch.nn.ReLU):
            super().__init__()
            self.save_hyperparameters("activation")

    fitted(make("a"), Chosen(torch.nn.GELU))
    with pytest.raises(tsf.UnsupportedValue, match=r"hyper_parameters/activation.*GELU"):
        convert(tmp_path / "a", tmp_path / "a.ckpt")
    with pytest.warns(UserWarning, match="left out"):
        convert(tmp_path / "a", tmp_path / "a.ckpt", skip_unsupported=True)
    assert torch.load(tmp_path / "a.ckpt")["hyper_parameters"] == {"lr": 0.01}


def test_another_runs_checkpoint_in_the_same_folder_is_never_replaced(make, tmp_path):
    def options():
        return {"callbacks": [callbacks.ModelCheckpoint(tmp_path)], "enable_checkpointing": True}

    fitted(make("a", **options()), Net(crash_at=7))
    (other := tmp_path / "epoch=2-step=12.ckpt").write_text("another run's")
    fitted(make("a", **options()))
    assert other.read_text() == "another run's" and other.with_stem(f"{other.stem}-v1").exists()


def test_a_second_fit_of_one_trainer_goes_on_from_the_live_model(make):
    def twice(trainer):
        net = fitted(trainer)
        torch.nn.init.ones_(net.layers[0].bias)
        trainer.fit_loop.max_epochs = 4
        return weights(fitted(trainer, net))

    with pytest.warns(loops.Notice, match="Starting a new run"):
        assert twice(make("a")) == twice(make(None))


# Logs


def test_a_refused_start_leaves_the_log_alone_and_a_resume_completes_it(make, tmp_path):
    def rows(name, net):
        logger = CSVLogger(tmp_path, str(name), version=0)
        try:
            fitted(make(name, logger=logger, log_every_n_steps=1), net)
        except tsf.Locked:
            assert net.global_step == 0
        return list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))

    so_far = rows("a", Net(crash_at=8))
    with tsf.Checkpoints(tmp_path / "a"):
        assert rows("a", Net()) == so_far
    assert rows("a", Net()) == rows(None, Net())


def test_the_cli_has_every_option_and_restarts_in_its_log_version(tmp_path, monkeypatch):
    def options(kind):
        parser = LightningArgumentParser()
        parser.add_lightning_class_args(kind, "trainer")
        return set(parser.get_defaults().trainer.keys())

    def start(*more):
        given = [f"--trainer.snapshots={tmp_path}/a", f"--trainer.default_root_dir={tmp_path}"]
        arguments = ["fit", "--trainer.max_epochs=2", *given, *more]
        return LightningCLI(Net, trainer_class=Trainer, trainer_defaults=QUIET, args=arguments)

    assert options(Trainer) == options(lightning.Trainer) | {"snapshots"}
    monkeypatch.setattr(sys, "argv", ["train.py"])
    with pytest.raises(Crash):
        start("--model.crash_at=6")
    assert start().trainer.global_step == 8
    assert [one.name for one in (tmp_path / "lightning_logs").iterdir()] == ["version_0"]


# Hooks, workers and copies


class Saving(Net):
    def __init__(self, signals_at=None):
        super().__init__()
        self.signals_at, self.saved_at, self.batches_after = signals_at, [], 0

    def on_save_checkpoint(self, checkpoint):
        self.saved_at.append(self.global_step)

    def validation_step(self, batch):
        if self.global_step == self.signals_at:
            self.batches_after += 1
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(("long", "step", "batches"), [(5, 4, 1), (0, 8, 1), (5, 8, 3)])
def test_with_a_save_hook_a_signal_waits_only_for_an_evaluation_known_to_be_short(
    make, tmp_path, monkeypatch, long, step, batches
):
    monkeypatch.setattr("loops.snapshots.policy.LONG_SECONDS", long)
    with pytest.raises(loops.Interrupted):
        fitted(make("a", every=100), net := Saving(signals_at=step))
    written = [int(one.stem.rpartition("-")[2]) for one in sorted(tmp_path.glob("a/*.tsf"))]
    assert net.batches_after == batches and net.saved_at == written and written[-1] == step
    assert weights(fitted(make("a", every=100), Saving())) == weights(fitted(make(None), Saving()))


class Wrapping(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.sampled
@pytest.mark.parametrize("kind", [DataLoader, Wrapping, StatefulDataLoader])
@pytest.mark.parametrize("persistent", [True, False])
def test_no_worker_outlives_fit(make, kind, persistent):
    before = set(multiprocessing.active_children())
    loader = kind(range(8), 2, num_workers=1, persistent_workers=persistent)
    fitted(trainer := make("a", max_steps=6), None, loader)
    assert trainer.global_step == 6 and set(multiprocessing.active_children()) <= before


def test_the_trainer_can_be_copied_and_pickled_while_it_trains(make):
    steps = []

    class Copying(callbacks.Callback):
        def __reduce__(self):
            return callbacks.Callback, ()

        def on_train_epoch_end(self, trainer, pl_module):
            steps.extend(
                one.global_step
                for one in (copy.deepcopy(trainer), pickle.loads(pickle.dumps(trainer)))
            )

    fitted(make("a", max_epochs=1, callbacks=[Copying()], enable_checkpointing=True))
    assert steps == [4, 4]


def test_a_reloaded_loader_is_made_again_from_the_same_draws_and_counters(make):
    class Stages(lightning.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.stage = 0

        def train_dataloader(self):
            self.stage += 1
            return DataLoader(torch.rand(8) + self.stage + self.trainer.global_step, 2)

        def state_dict(self):
            return {"stage": self.stage}

        def load_state_dict(self, state):
            self.stage = state["stage"]

    def start(name, crash_at=None):
        trainer = make(name, every=1, max_epochs=5, reload_dataloaders_every_n_epochs=2)
        return weights(fitted(trainer, Net(crash_at=crash_at), Stages()))

    for step in (2, 5, 8, 10, 14):
        start("a", step)
    assert start("a") == start(None)


# What the run's readers say


@pytest.mark.parametrize(
    ("averaging", "which"),
    [
        (lambda: callbacks.EMAWeightAveraging(decay=0.8), "ema"),
        (lambda: callbacks.StochasticWeightAveraging(0.01, 1), "average"),
    ],
)
def test_last_is_the_training_weights_and_final_the_average(make, tmp_path, averaging, which):
    class Before(callbacks.Callback):
        def on_train_end(self, trainer, pl_module):
            self.weights = weights(pl_module)

    final = weights(fitted(make(None, callbacks=[last := Before(), averaging()])))
    fitted(make("a", callbacks=[averaging()]))
    found = [bits(loops.read_weights(tmp_path / "a", one)) for one in ("last", "final", which)]
    assert found == [last.weights, final, final] and last.weights != final
    convert(tmp_path / "a", tmp_path / "a.ckpt")
    in_stocks_file = final if which == "ema" else last.weights
    assert weights(Net.load_from_checkpoint(tmp_path / "a.ckpt")) == in_stocks_file


def test_the_curve_has_the_loss_of_a_step_that_calls_backward_itself(make, tmp_path):
    class Manual(Net):
        def training_step(self, batch):
            (loss := super().training_step(batch)).backward()
            self.optimizers().step()
            losses.append(loss.item())
            return loss

    net, losses = Manual(), []
    net.automatic_optimization = False
    fitted(make("a", max_epochs=1), net)
    (row,) = loops.read_history(tmp_path / "a")
    assert row["training_loss"] == pytest.approx(sum(losses) / 4)


def test_a_run_that_has_used_up_max_time_is_finished(make, tmp_path):
    class Late(callbacks.Timer):
        def time_elapsed(self, stage="train"):
            return self._offset + self.steps

        def on_train_batch_start(self, *arguments):
            self.steps += 1

        steps = 0

    first = fitted(make("a", callbacks=[Late({"seconds": 5})]))
    in_another_process()
    again = fitted(make("a", callbacks=[Late({"seconds": 5})]), Net(crash_at=0))
    assert len(first.seen) == 10
    assert bits(loops.read_weights(tmp_path / "a", "final")) == weights(first) == weights(again)


def test_the_extra_allows_only_the_tested_release():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    (allowed,) = (
        Requirement(one).specifier for one in project["optional-dependencies"]["lightning"]
    )
    major, minor = map(int, metadata.version("lightning").split(".")[:2])
    assert [f"{major}.{minor + step}.0" in allowed for step in (-1, 0, 1)] == [False, True, False]
