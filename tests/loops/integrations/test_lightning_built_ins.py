"""Each of Lightning's own callbacks and options does what it does in stock, and resumes exactly."""

import inspect
from contextlib import suppress
from dataclasses import replace

import lightning
import pytest
from lightning.pytorch import callbacks

import loops
from tools.oracle.lightning import SetUp, require_same, require_same_end
from tools.oracle.lightning_script import CALLBACKS, OPTIONS, run
from tools.oracle.script import seed

from .stops import Crash, in_another_process

pytestmark = pytest.mark.filterwarnings("error::loops.Notice")

USUAL = SetUp(
    backbone="batch norm",
    optimizer="adamw",
    scheduler="by epoch",
    samples=12,
    validates=True,
    checkpoints=True,
    drops=True,
    save_every=2,
)
NEEDS = {
    "backbone finetuning": {"scheduler": None},
    "unfreezing": {"scheduler": None},
    "early stopping": {"epochs": 5},
    "min_epochs": {"callbacks": ("early stopping",), "epochs": 5},
    "min_steps": {"callbacks": ("early stopping",), "epochs": 6},
}
SET_UPS = {
    **{name: replace(USUAL, callbacks=(name,), **NEEDS.get(name, {})) for name in CALLBACKS},
    **{name: replace(USUAL, options=(name,), **NEEDS.get(name, {})) for name in OPTIONS},
    "swa without batch norm": replace(USUAL, callbacks=("swa",), backbone="plain"),
    "the tuner": replace(USUAL, tunes=True),
    "a save hook": replace(USUAL, has_save_hook=True),
    "the last checkpoint": replace(
        USUAL, callbacks=("the best two",), asks_for_last=True, save_every=100
    ),
    "a stateful loader": replace(USUAL, data="stateful loader", callbacks=("every second step",)),
    "an endless stream": replace(USUAL, data="endless stream", options=("limited epochs",)),
    "a sampler that counts set_epoch": replace(USUAL, data="rotating sampler"),
    "a dataset with set_epoch": replace(USUAL, data="loader with epochs"),
}


@pytest.mark.sampled
@pytest.mark.parametrize("set_up", SET_UPS.values(), ids=SET_UPS)
def test_it_is_stock_and_ends_the_same_after_a_crash_at_every_batch(set_up, tmp_path):
    def start(name, crash_at=None, **options):
        def crash(number):
            if number == crash_at:
                raise Crash

        seed(1)
        return run(set_up, str(tmp_path / name), after_batch=crash, **options)

    stock, ours = start("stock", stock=True), start("ours")
    require_same(stock, ours, ("samples", "hooks", "saves", "digest", "logs", "files", "callbacks"))
    for number in range(sum(call[0] == "on_train_batch_end" for call in ours.hooks)):
        with suppress(Crash):
            start("broken", number)
    require_same_end(ours, start("broken"))
    in_another_process()
    require_same_end(ours, start("broken"))  # A finished run stays as it is.
    assert loops.read_weights(tmp_path / "broken-snapshots", "final")


def test_no_built_in_callback_is_left_out(tmp_path):
    built_in = {getattr(callbacks, name) for name in callbacks.__all__}
    tried = {kind for make in CALLBACKS.values() for kind in type(make(tmp_path)).__mro__}
    assert built_in - tried == {callbacks.BasePredictionWriter}  # It has no part in `fit`.


def test_no_option_is_left_out():
    in_every_set_up = {"accelerator", "devices", "strategy", "max_epochs", "default_root_dir"}
    in_every_set_up |= {"accumulate_grad_batches", "callbacks", "enable_model_summary"}
    outside_fit = {"limit_test_batches", "limit_predict_batches", "inference_mode"}
    without_state = {"num_nodes", "benchmark", "deterministic", "sync_batchnorm", "model_registry"}
    without_snapshots = {"fast_dev_run"}
    tried = {name for one in OPTIONS.values() for name in (one() if callable(one) else one)}
    others = inspect.signature(lightning.Trainer).parameters.keys() - tried
    assert others == in_every_set_up | outside_fit | without_state | without_snapshots
