"""A half-finished run of each task in `Job`, Transformers, Lightning and Accelerate."""

import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import loops

from .files import pattern
from .runs import Line, record, sgd

STOP = 6
"""The step, in the middle of the second of three epochs, after which each run is stopped."""


class Noisy(nn.Linear):
    def __init__(self):
        super().__init__(5, 1)
        self.load_state_dict({"weight": pattern(1, 5), "bias": pattern(1)})

    def forward(self, x):
        return {"loss": (super().forward(x + 0.2 * torch.rand(x.shape)) - 1).square().mean()}


class LineWithLoss(Line):
    def forward(self, x):
        errors = super().forward(x) - (2 * x + 0.5)
        return {"loss": (errors * errors).sum() / 2}


@dataclass(frozen=True)
class Task:
    """What a host trains, in four batches an epoch."""

    model: Callable
    inputs: torch.Tensor
    optimizer: Callable
    for_transformers: dict
    """Its arguments. Without a `learning_rate` among them, it is given the optimizer."""

    def data(self):
        return [{"x": row} for row in self.inputs]

    def loader(self):
        return DataLoader(self.data(), len(self.inputs) // 4, shuffle=True)


# By their folders. The first has the usual optimizer, and the second the same bits everywhere.
# Transformers writes its own folder only for the second, since a signal alone asks for none.
TASKS = {
    "features": Task(
        Noisy,
        pattern(16, 5),
        partial(torch.optim.AdamW, lr=0.05, eps=1e-3),
        {"learning_rate": 0.05, "adam_epsilon": 1e-3},
    ),
    "exact": Task(
        LineWithLoss,
        torch.arange(8) / 4 - 1,
        sgd,
        {"lr_scheduler_type": "constant", "max_grad_norm": 0.0, "save_steps": STOP},
    ),
}


def _stop_at(step, stop):
    if step == stop:
        signal.raise_signal(signal.SIGTERM)


def in_job(task, directory, stop):
    torch.manual_seed(0)
    model, loader = task.model(), task.loader()
    optimizer = task.optimizer(model.parameters())
    with loops.Job(directory, model=model, optimizer=optimizer, scale=1.0) as job:
        for _ in job.epochs(3):
            job.scale /= 2
            for _, batch in job.batches(loader):
                _stop_at(job.step + 1, stop)
                loss = model(**batch)["loss"]
                optimizer.zero_grad()
                (loss * job.scale).backward()
                optimizer.step()
                job.log(loss=loss)
    return model


def in_transformers(task, directory, stop):
    import transformers

    from loops.integrations.transformers import Trainer

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **options):
            _stop_at(state.global_step, stop)

    options = {"per_device_train_batch_size": len(task.inputs) // 4, **task.for_transformers}
    options |= {"use_cpu": True, "disable_tqdm": True, "logging_strategy": "no"}
    arguments, model = transformers.TrainingArguments(str(directory), **options), task.model()
    optimizer = None if "learning_rate" in options else task.optimizer(model.parameters())
    given = {"train_dataset": task.data(), "optimizers": (optimizer, None), "callbacks": [Stop]}
    Trainer(model, arguments, **given).train()
    return model


def in_lightning(task, directory, stop):
    import lightning

    from loops.integrations.lightning import Trainer

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = task.model()

        def training_step(self, batch):
            _stop_at(self.global_step + 1, stop)
            return self.layer(**batch)

        def configure_optimizers(self):
            return task.optimizer(self.parameters())

    torch.manual_seed(0)
    trainer = Trainer(max_epochs=3, snapshots=directory, barebones=True, accelerator="cpu")
    trainer.fit(module := Module(), task.loader())
    return module


def in_accelerate(task, directory, stop):
    from loops.integrations.accelerate import Accelerator

    torch.manual_seed(0)
    accelerator, model = Accelerator(cpu=True), task.model()
    optimizer = task.optimizer(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, task.loader())
    with suppress(FileNotFoundError):
        accelerator.load_state(directory)
    batches = (batch for _ in range(loader.iteration, 3) for batch in loader)
    for step, batch in enumerate(batches, 1):
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()
        if step == stop:
            accelerator.save_state(directory)
            break
    accelerator.end_training()
    return model


HOSTS = {one.__name__[3:]: one for one in (in_job, in_transformers, in_lightning, in_accelerate)}


def numbers(model):
    return [number for one in model.state_dict().values() for number in one.flatten().tolist()]


def freeze(root):
    for folder, task in TASKS.items():
        for name, train in HOSTS.items():
            with suppress(loops.Interrupted):
                train(task, root / folder / name, STOP)
            with tempfile.TemporaryDirectory() as scratch:
                unbroken = train(task, Path(scratch, name), None)
            record(root / folder / "endings.json", {name: numbers(unbroken)})
