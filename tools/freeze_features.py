"""For `freeze`: files and half-finished runs with what release 1.1 added.

The tests build their expectations from the trees and the jobs below, so those may not change.
"""

import argparse
import hashlib
import json
import signal
import tempfile
from collections import deque
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader

import loops
import tensorstore_fmt as tsf
from tools import freeze_runs
from tools.freeze import pattern, sharded
from tools.starts import on_ranks

STOP = 6
"""The step, in mid-epoch, after which each trainer is stopped."""


def objects():
    return {"options": argparse.Namespace(lr=0.5, layers=(1, 2)), "recent": deque([1, 2], 5)}


def weights(step):
    """A step changes a few elements."""
    noise = torch.tensor(list(hashlib.shake_128(b"weights").digest(4 * 8192))).view(4, -1)
    values = (noise[0] - noise[1]) * (noise[2] + noise[3] * 256) / 2**24
    values[:step] += 1
    return {"weights": values.bfloat16(), "step": step}


def _on_rank(rank, root):
    from torch.distributed import device_mesh, tensor

    from tensorstore_fmt.distributed import ShardedCheckpoints, planning

    mesh, tree = device_mesh.init_device_mesh("cpu", (3,)), sharded()
    for axis, name in enumerate(("rows", "columns")):
        tree[name] = tensor.distribute_tensor(tree[name], mesh, [tensor.Shard(axis)])
    with mock.patch.object(planning, "MANY_RANKS", 2), ShardedCheckpoints(root / "grids") as saves:
        saves.save(1, tree | {"differs": pattern(4, start=rank)})
    with loops.Run(**any_ranks(root / "any-ranks")) as run:
        next(e for e in run if isinstance(e, loops.events.StepEnded) and e.step == 5)


def any_ranks(directory):
    """It has the same bits on any processor, as the job that it is made from has."""

    def loss(model, batch):
        errors = model(batch[0]) - batch[1]
        return loops.Output((errors * errors).mean(), logs={"first": errors[0]})

    snapshots = directory and loops.Snapshots(directory, keep_last=1, keep_weights_every=2)
    changes = {"accumulate": 1, "global_accumulate": 4, "skip_steps": [3], "extras": None}
    return freeze_runs.job("simple-then-swa", snapshots) | changes | {"loss": loss}


class Noisy(nn.Linear):
    def __init__(self):
        super().__init__(5, 1)
        self.load_state_dict({"weight": pattern(1, 5), "bias": pattern(1)})

    def forward(self, x):
        return {"loss": (super().forward(x + 0.2 * torch.rand(x.shape)) - 1).square().mean()}


def _data():
    return [{"x": row} for row in pattern(16, 5)]


def _stop_at(step, stop):
    if step == stop:
        signal.raise_signal(signal.SIGTERM)


def in_transformers(directory, stop):
    import transformers

    from loops.integrations.transformers import Trainer

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **options):
            _stop_at(state.global_step, stop)

    options = {"per_device_train_batch_size": 4, "learning_rate": 0.05, "adam_epsilon": 1e-3}
    options |= {"use_cpu": True, "disable_tqdm": True, "logging_strategy": "no"}
    arguments = transformers.TrainingArguments(str(directory), **options)
    Trainer(model := Noisy(), arguments, train_dataset=_data(), callbacks=[Stop]).train()
    return model


def in_lightning(directory, stop):
    import lightning

    from loops.integrations.lightning import Trainer

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = Noisy()

        def training_step(self, batch):
            _stop_at(self.global_step + 1, stop)
            return self.layer(**batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.05, eps=1e-3)

    torch.manual_seed(0)
    trainer = Trainer(max_epochs=3, snapshots=directory, barebones=True, accelerator="cpu")
    trainer.fit(module := Module(), DataLoader(_data(), 4, shuffle=True))
    return module


def in_accelerate(directory, stop):
    from loops.integrations.accelerate import Accelerator

    torch.manual_seed(0)
    accelerator, model = Accelerator(cpu=True), Noisy()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, eps=1e-3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(_data(), 4, True))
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


TRAINERS = {one.__name__[3:]: one for one in (in_transformers, in_lightning, in_accelerate)}


def numbers(model):
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


def freeze(root):
    root.mkdir(parents=True)
    tsf.save(objects(), root / "objects.tsf")
    tsf.save(weights(0), root / "base.tsf", compress=True)
    tsf.save(weights(9), root / "differences.tsf", base=root / "base.tsf")
    endings = {"any-ranks": freeze_runs.ending(any_ranks(None))}
    on_ranks(3, _on_rank, root, method="spawn")
    with tempfile.TemporaryDirectory() as scratch:
        for name, train in TRAINERS.items():
            with suppress(loops.Interrupted):
                train(root / name, STOP)
            endings[name] = numbers(train(Path(scratch, name), None))
    (root / "endings.json").write_text(json.dumps(endings) + "\n")
