import argparse
import os
import pathlib

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import OmegaConf

import tensorstore_fmt as tsf
from tensorstore_fmt.convert import convert
from tensorstore_fmt.lightning import TsfCheckpointIO
from tests.foreign.trees import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Regression(lightning.LightningModule):
    def __init__(self, width=4):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(width, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]


def fit(epochs, directory, plugins=None, resume=None, seed=0, make=Regression):
    batches = torch.utils.data.DataLoader(torch.linspace(0, 1, 32).reshape(8, 4), batch_size=2)
    torch.manual_seed(seed)
    model = make()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        plugins=plugins,
        callbacks=[ModelCheckpoint(directory, filename="{epoch}")],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, batches, ckpt_path=resume)
    return model.state_dict()


def test_the_trainer_saves_prunes_and_resumes_to_the_same_weights():
    fit(2, "new/run", [TsfCheckpointIO(compress=True)])
    assert os.listdir("new/run") == ["epoch=1.ckpt"]
    assert tsf.load("new/run/epoch=1.ckpt")["hyper_parameters"] == {"width": 4}
    resumed = fit(4, "new/run", [TsfCheckpointIO()], "new/run/epoch=1.ckpt", seed=1)
    assert_same_bits(resumed, fit(4, "unbroken"))


def test_lightnings_own_checkpoints_resume_with_the_plugin_and_convert_both_ways():
    fit(2, "old")
    expected = fit(4, "unbroken")
    assert_same_bits(fit(4, "a", [TsfCheckpointIO()], "old/epoch=1.ckpt", seed=1), expected)
    convert("old/epoch=1.ckpt", "converted.tsf")
    assert_same_bits(fit(4, "b", [TsfCheckpointIO()], "converted.tsf", seed=1), expected)
    convert("b/epoch=3.ckpt", "back.ckpt")
    assert_same_bits(Regression.load_from_checkpoint("back.ckpt").state_dict(), expected)


class Configured(Regression):
    def __init__(self, setting):
        super().__init__()
        self._hparams = {}
        self.save_hyperparameters(*[setting] * OmegaConf.is_config(setting))


@pytest.mark.parametrize(
    ("setting", "stored"),
    [
        (pathlib.Path("data"), {"setting": pathlib.Path("data")}),
        ([argparse.Namespace(a=1)], {"setting": [argparse.Namespace(a=1)]}),
        (OmegaConf.create({"a": [1], "b": "${a}"}), {"a": [1], "b": [1]}),
        (torch.nn.ReLU, {}),
    ],
)
def test_a_hyperparameter_is_saved_or_left_out_and_the_run_resumes(setting, stored, recwarn):
    options = {"plugins": [TsfCheckpointIO()], "make": lambda: Configured(setting)}
    fit(1, "run", **options)
    found = tsf.load("run/epoch=0.ckpt")["hyper_parameters"]
    assert {name: one for name, one in found.items() if name != "width"} == stored
    assert any("left out" in str(w.message) for w in recwarn) == (setting is torch.nn.ReLU)
    assert_same_bits(fit(2, "run", resume="run/epoch=0.ckpt", **options), fit(2, "unbroken"))


def test_a_damaged_checkpoint_stops_the_trainer():
    fit(1, "run", [TsfCheckpointIO()])
    with open("run/epoch=0.ckpt", "r+b") as file:
        file.seek(65)
        file.write(b"\xff\xff")
    with pytest.raises(tsf.CorruptFile, match="checksum"):
        fit(2, "run", [TsfCheckpointIO()], "run/epoch=0.ckpt")


def test_a_checkpoint_that_lightning_rotates_out_still_serves_as_a_base(tmp_path):
    weights = {"w": torch.randn(1000)}
    TsfCheckpointIO().save_checkpoint(weights, base := tmp_path / "epoch=0.ckpt")
    tsf.save(weights, tmp_path / "tuned.tsf", base=base)
    with pytest.warns(match="its old content is kept"):
        TsfCheckpointIO().remove_checkpoint(base)
    assert not base.exists() and tsf.load(tmp_path / "tuned.tsf")["w"].equal(weights["w"])
