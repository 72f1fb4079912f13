"""A Lightning script for a set-up, with each built-in callback and option, and what it did."""

import csv
import hashlib
import os
import random
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch import callbacks, loggers, plugins
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import loops
from loops.integrations.lightning import Trainer

from .data import DATA, Samples
from .models import OPTIMIZERS, TASKS
from .reports import finished_row, require_close, require_weights


class Unfreezing(callbacks.BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.backbone, train_bn=False)

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(pl_module.backbone, optimizer)


class RateFinderInTraining(callbacks.LearningRateFinder):
    """As in Lightning's manual."""

    def on_fit_start(self, *arguments):
        pass

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 1:
            self.lr_find(trainer, pl_module)


class AveragingByEpoch(callbacks.WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


def _saver(**options):
    return lambda root: callbacks.ModelCheckpoint(**options)


def _pruner(method="l1_unstructured", **options):
    return lambda root: callbacks.ModelPruning(method, amount=0.2, **options)


_SEARCH = {"min_lr": 1e-3, "max_lr": 0.1, "num_training_steps": 14}
CALLBACKS = {
    "backbone finetuning": lambda root: callbacks.BackboneFinetuning(1),
    "unfreezing": lambda root: Unfreezing(),
    "batch size finder": lambda root: callbacks.BatchSizeFinder(steps_per_trial=1, max_trials=2),
    "rate finder": lambda root: callbacks.LearningRateFinder(**_SEARCH),
    "rate finder in training": lambda root: RateFinderInTraining(**_SEARCH),
    "device statistics": lambda root: callbacks.DeviceStatsMonitor(cpu_stats=False),
    "early stopping": lambda root: callbacks.EarlyStopping("score", patience=1),
    "scheduled accumulation": lambda root: callbacks.GradientAccumulationScheduler({0: 3, 1: 2}),
    "lambda": lambda root: callbacks.LambdaCallback(on_train_epoch_end=lambda *_: torch.rand(())),
    "rate monitor": lambda root: callbacks.LearningRateMonitor(log_weight_decay=True),
    "the best two": _saver(monitor="score", save_top_k=2, save_last=True),
    "every second step": _saver(every_n_train_steps=2, save_top_k=-1, save_last="link"),
    "one name": _saver(filename="model", monitor="score", save_top_k=3, every_n_train_steps=3),
    "summary": lambda root: callbacks.ModelSummary(),
    "rich summary": lambda root: callbacks.RichModelSummary(),
    "progress bar": lambda root: callbacks.TQDMProgressBar(),
    "rich progress bar": lambda root: callbacks.RichProgressBar(),
    "on exception": lambda root: callbacks.OnExceptionCheckpoint(root),
    "pruning": _pruner(),
    "pruning without a lottery": _pruner(use_lottery_ticket_hypothesis=False),
    "pruning that keeps its masks": _pruner(
        "random_unstructured",
        use_global_unstructured=False,
        make_pruning_permanent=False,
        resample_parameters=True,
    ),
    "spike detection": lambda root: callbacks.SpikeDetection(window=3, rtol=1e9),
    "swa": lambda root: callbacks.StochasticWeightAveraging(0.01, 2, annealing_epochs=2),
    "linear swa": lambda root: callbacks.StochasticWeightAveraging(0.01, 1, 3, "linear"),
    "throughput": lambda root: callbacks.ThroughputMonitor(lambda batch: len(batch[0])),
    "timer": lambda root: callbacks.Timer(timedelta(hours=1)),
    "averaging by epoch": lambda root: AveragingByEpoch(),
    "ema": lambda root: callbacks.EMAWeightAveraging(decay=0.8, update_every_n_steps=2),
}
OPTIONS = {
    "double precision": {"precision": "64-true"},
    "bfloat16": {"precision": "bf16-true"},
    "mixed precision": {"precision": "bf16-mixed"},
    "max_steps": {"max_steps": 8},
    "min_epochs": {"min_epochs": 3},
    "min_steps": {"min_steps": 14},
    "max_time": {"max_time": {"hours": 1}},
    "limited epochs": {"limit_train_batches": 3},
    "limited validation": {"limit_val_batches": 1, "num_sanity_val_steps": -1},
    "overfitting": {"overfit_batches": 2},
    "validation in mid-epoch": {"val_check_interval": 2},
    "validation across epochs": {"val_check_interval": 5, "check_val_every_n_epoch": None},
    "validation every second epoch": {"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0},
    "clipping": {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"},
    "reloading": {"reload_dataloaders_every_n_epochs": 1},
    "reloading every second epoch": {"reload_dataloaders_every_n_epochs": 2},
    "debugging": {"detect_anomaly": True, "profiler": "simple", "enable_autolog_hparams": False},
    "barebones": {"barebones": True, "logger": False, "log_every_n_steps": 0}
    | {"enable_checkpointing": False, "enable_progress_bar": False},
    "no sampler of Lightning's": {"use_distributed_sampler": False},
    "a plugin": lambda: {"plugins": [plugins.io.TorchCheckpointIO()]},
    "TensorBoard": lambda: {"logger": True},
}
SCHEDULERS = {
    "by step": lambda one: {"scheduler": _lr.ExponentialLR(one, 0.9), "interval": "step"},
    "by epoch": lambda one: _lr.StepLR(one, 1, 0.5),
    "plateau": lambda one: {
        "scheduler": _lr.ReduceLROnPlateau(one, "max", 0.5, patience=0),
        "monitor": "score",
    },
}
_lr = torch.optim.lr_scheduler


class Endless(IterableDataset):
    """It keeps its place from one pass to the next."""

    def __init__(self, samples):
        self.samples, self.place = samples, 0

    def __iter__(self):
        while True:
            self.place += 1
            yield self.samples[self.place % len(self.samples)]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Rotating(list):
    def set_epoch(self, epoch):
        self.append(self.pop(0))


LOADERS = DATA | {
    "stateful loader": lambda s, samples, *_: StatefulDataLoader(
        samples, batch_size=s.batch_size, shuffle="shuffle" in s.randomness, num_workers=s.workers
    ),
    "endless stream": lambda s, samples, *_: DataLoader(Endless(samples), s.batch_size),
    "rotating sampler": lambda s, samples, *_: DataLoader(
        samples, s.batch_size, sampler=Rotating(range(s.samples))
    ),
}


class Module(pl.LightningModule):
    """It starts from the same weights under any seed, as a fine-tune does."""

    def __init__(self, set_up, after_batch):
        super().__init__()
        self.save_hyperparameters({"lr": 0.02, "batch_size": set_up.batch_size})
        self.set_up, self.task, self.after_batch = set_up, TASKS[set_up.task], after_batch
        with torch.random.fork_rng():
            torch.manual_seed(0)
            dropout = 0.3 if set_up.drops or "dropout" in set_up.randomness else 0
            self.net = self.task.model(set_up.backbone, self.task.outputs, dropout)
        self.seen = {}

    @property
    def backbone(self):
        return self.net.backbone

    def _samples(self, count, augments=False):
        """A reload brings other data."""
        reloads = self.trainer.reload_dataloaders_every_n_epochs > 0
        return Samples(count + 4 * self.current_epoch * reloads, self.task.target, augments)

    def train_dataloader(self):
        s = self.set_up
        samples = self._samples(s.samples, "augmentation" in s.randomness)
        sized = type(s)(
            **vars(s) | {"samples": len(samples), "batch_size": self.hparams.batch_size}
        )
        return LOADERS[s.data](sized, samples, self.global_rank, s.ranks)

    def val_dataloader(self):
        return DataLoader(self._samples(8), 4)

    def _loss(self, batch):
        return self.task.plain(self.net, [one.to(self.dtype) for one in batch])[0]

    def training_step(self, batch):
        numbers = batch[0][:, 0].long()
        self.seen[self.trainer.fit_loop.total_batch_idx] = numbers.tolist()
        for name in ("sampler", "batch_sampler"):
            sampler = getattr(self.trainer.train_dataloader, name, None)
            getattr(sampler, "report", lambda numbers: None)(numbers)
        loss = self._loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=len(numbers))
        self.log("score", [3.0, 1.0, 2.0, 4.0][self.current_epoch % 4] + self.global_step / 64)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self._loss(batch), on_step=True, on_epoch=True, sync_dist=True)

    def configure_optimizers(self):
        s = self.set_up
        trained = (one for one in self.parameters() if one.requires_grad)
        optimizer = OPTIMIZERS[s.optimizer](trained, lr=self.hparams.lr)
        if s.scheduler == "over the whole run":
            total = self.trainer.estimated_stepping_batches
            schedule = _lr.LambdaLR(optimizer, lambda step: 1 / (1 + step / abs(total)))
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]
        return [optimizer], [SCHEDULERS[s.scheduler](optimizer)] if s.scheduler else []


class Recorder(pl.Callback):
    """Notes each hook but those that save and load, with the place in the run."""

    def __init__(self):
        self.calls = []

    def note(self, name, trainer):
        self.calls.append((name, trainer.current_epoch, trainer.global_step))
        if name == "on_train_batch_end":
            trainer.lightning_module.after_batch(trainer.fit_loop.total_batch_idx)


for _name in vars(pl.Callback):
    if _name.startswith(("on_", "setup", "teardown")) and "checkpoint" not in _name:
        setattr(Recorder, _name, lambda self, trainer, *_, n=_name, **__: self.note(n, trainer))


class SaveCounter(pl.Callback):
    saves = 0

    def on_save_checkpoint(self, trainer, pl_module, checkpoint):
        self.saves += 1


_OTHER_VALIDATION = {
    *("bfloat16", "mixed precision", "limited validation", "overfitting"),
    *("reloading", "reloading every second epoch"),
}
"""With these, a plain pass over the validation data gives another loss."""


@dataclass
class Outcome:
    digest: str
    """Of the weights and the optimizer's state."""
    samples: dict
    hooks: list
    saves: int
    """The calls of `on_save_checkpoint` that no snapshot's file accounts for."""
    files: dict
    logs: list
    callbacks: dict
    draw: float
    verified: bool | None


def run(s, root, *, stock=False, after_batch=lambda number: None):
    """`root` is the folder of Lightning's own files. The snapshots go beside it."""
    module, recorder, counter = Module(s, after_batch), Recorder(), SaveCounter()
    chosen = [CALLBACKS[name](root) for name in s.callbacks]
    options = {
        "accelerator": "cpu",
        "devices": s.ranks,
        "strategy": "ddp" if s.launch else "auto",
        "max_epochs": s.epochs,
        "accumulate_grad_batches": s.accumulate,
        "limit_val_batches": None if s.validates else 0,
        "default_root_dir": root,
        "logger": loggers.CSVLogger(root, flush_logs_every_n_steps=4),
        "log_every_n_steps": 1,
        "callbacks": [*chosen, *[counter] * s.has_save_hook, recorder],
        "enable_checkpointing": s.checkpoints
        or any(isinstance(one, callbacks.Checkpoint) for one in chosen),
        "enable_progress_bar": any(isinstance(one, callbacks.ProgressBar) for one in chosen),
        "enable_model_summary": False,
    }
    for more in map(OPTIONS.get, s.options):
        options |= more() if callable(more) else more
    folder = f"{root}-snapshots"
    snapshots = loops.Snapshots(
        folder, every_steps=s.save_every, keep_last=0, background=s.background
    )
    trainer = pl.Trainer(**options) if stock else Trainer(snapshots=snapshots, **options)
    if s.tunes:
        Tuner(trainer).lr_find(module, min_lr=1e-3, max_lr=0.1, num_training=14)
    trainer.fit(module, ckpt_path="last" if s.asks_for_last else None)
    trainer.strategy.barrier()
    outcome = Outcome(
        _digest([module.state_dict(), trainer.optimizers[0].state_dict()], root),
        module.seen,
        recorder.calls,
        counter.saves - len(list(Path(folder).glob("*.tsf"))) * s.has_save_hook,
        *_files(root),
        {name: _digest(_shown(one), root) for name, one in zip(s.callbacks, chosen, strict=True)}
        | {"hparams": dict(module.hparams)},
        random.random() + torch.rand(()).item(),
        getattr(trainer, "resume_verified", None),
    )
    if not (stock or s.launch or _OTHER_VALIDATION & {*s.options}):
        _require_true_score(module, finished_row(folder, trainer.global_step))
    return outcome


def _require_true_score(module, row):
    if row["validation_loss"] is not None:
        require_weights(row, module.state_dict())
        with torch.no_grad(), torch.random.fork_rng():
            losses = [module.eval()._loss(batch) for batch in module.val_dataloader()]
        require_close("score", sum(losses).item() / len(losses), row["validation_loss"], 1e-5)


def _shown(callback):
    """What a script may read from a callback after `fit`."""
    names = ("best_model_path", "best_k_models", "last_model_path", "lrs", "optimal_batch_size")
    found = [getattr(callback, name, None) for name in (*names, "stopped_epoch", "last_val")]
    if isinstance(callback, callbacks.SpikeDetection):
        found.append(callback.running_mean.compute())
    return [*found, getattr(getattr(callback, "optimal_lr", None), "results", None)]


def _files(root):
    """Each file's name, with what a checkpoint holds, and the rows of the logs."""
    files, rows = {}, []
    for path in sorted(Path(root).rglob("*.*")):
        name = str(path.relative_to(root)).partition(".tfevents")[0]
        files[name] = path.is_symlink() and os.readlink(path)
        if path.suffix == ".ckpt":
            loaded = torch.load(path, weights_only=False)
            files[name] = {key: _digest(one, root) for key, one in loaded.items()}
        elif path.suffix == ".csv":
            for row in csv.DictReader(path.read_text().splitlines()):
                is_timed = ("time" in key or "per_sec" in key for key in row)
                rows.append(
                    {k: v for (k, v), t in zip(row.items(), is_timed, strict=True) if v and not t}
                )
    return files, rows


_OF_ONE_PROCESS = ("time_elapsed", "_base_seed", "_shared_seed")


def _digest(value, root):
    def plain(one):
        if isinstance(one, torch.Tensor):
            return str(one.dtype), one.tolist()
        if isinstance(one, Mapping):
            return sorted(
                (plain(str(k)), repr(plain(v))) for k, v in one.items() if k not in _OF_ONE_PROCESS
            )
        if isinstance(one, list | tuple):
            return list(map(plain, one))
        return one.replace(root, "") if isinstance(one, str) else one

    return hashlib.sha256(repr(plain(value)).encode()).hexdigest()[:12]
