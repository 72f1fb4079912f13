"""One small training script for each host: `fit`, Transformers, Lightning, Accelerate and `Job`.

Each takes a `Job`, runs with our class or with the stock one, and gives what the run ended with.
"""

import os
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import accelerate
import lightning
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import loops
from loops.integrations import accelerate as our_accelerate
from loops.integrations import lightning as our_lightning
from loops.integrations import transformers as our_transformers

from .jobs import digest

BATCH = 4
SHARDED = "SHARDED_STATE_DICT"  # The stock classes need a GPU to gather the shards.


@dataclass(frozen=True)
class Job:
    """With the defaults, an epoch has 13 batches on one rank and 7 on two, the last one short."""

    directory: str
    stock: bool = False
    fixed: bool = False
    """No shuffling and no augmentation."""
    stream: bool = False
    sharded: bool = False
    """The script applies FSDP2 itself."""
    plugin: bool = False
    """Accelerate's plugin applies FSDP2."""
    device: str = "cpu"
    gpus_in_a_process: int = 1
    """The most that Transformers may use, through DataParallel."""
    float16: bool = False
    """With its scaler."""
    fused: bool = False
    """For AdamW. Transformers chooses the fused one by itself."""
    samples: int = 50
    workers: int = 0
    accumulate: int = 2
    epochs: int = 3
    every: int = 3
    ballast: int = 0
    """Elements of a buffer that makes a snapshot take longer."""
    after_step: Callable[[int], object] = lambda step: None
    in_forward: Callable[[nn.Module], object] = lambda model: None
    """It is called with the model before each batch. Gradients are off in an evaluation."""
    evaluation_workers: int = 0
    """They are persistent."""
    scores: nn.Module | None = None
    """Metrics that the model holds, and updates in training."""
    keeps_one: bool = False
    """Transformers' `save_total_limit=1`."""
    keep_weights_every: int | None = None
    """For each host but Accelerate."""
    background: bool = False
    """For Accelerate's `save_state`."""
    resume: object = None
    """Transformers' `resume_from_checkpoint`, or Lightning's `ckpt_path`."""
    callbacks: tuple = ()
    """Further ones for Transformers, whose arguments have none."""
    options: dict = field(default_factory=dict)
    """Further arguments for the trainer."""


class Samples(Dataset):
    """It notes what it is asked for in `read`, where that is in this process."""

    read: list[int] = []  # noqa: RUF012

    def __init__(self, count, augments):
        generator = torch.Generator().manual_seed(count)
        self.x = torch.randn(count, 8, generator=generator)
        self.augments = augments

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        Samples.read.append(index)
        x = self.x[index]
        if self.augments:
            x = x + 0.1 * torch.randn(8) + 0.1 * random.random() + float(np.random.rand()) * 0.1
        return {"x": x, "labels": (self.x[index].sum() > 0).long()}


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        return (self.samples[index] for index in range(first, len(self.samples), stride))


class Model(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(8, 16), nn.Dropout(0.3), nn.ReLU(), nn.Linear(16, 16), nn.Linear(16, 2)
        )
        self.register_buffer("ballast", torch.ones(job.ballast))
        self.in_forward, self.scores = job.in_forward, job.scores

    def forward(self, x, labels):
        self.in_forward(self)
        logits = self.layers(x)
        if self.scores is not None and self.training:
            self.scores.update(logits.detach(), labels)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def shard(model, job):
    mesh = init_device_mesh(job.device, (world_size(),))
    for layer in (model.layers[0], model.layers[3], model):
        fully_shard(layer, mesh=mesh)
    return model


def allow_the_plugin_on_cpus():
    """Accelerate sets its FSDP plugin aside unless it finds GPUs, though gloo can run it."""
    state, set_up = accelerate.state.AcceleratorState, accelerate.state.AcceleratorState.__init__

    def set_up_with_the_plugin(self, *arguments, **options):
        plugin = options.get("fsdp_plugin") or self._shared_state.get("fsdp_plugin")
        set_up(self, *arguments, **options)
        if plugin is not None:
            self.distributed_type, self.fsdp_plugin = accelerate.DistributedType.FSDP, plugin

    state.__init__ = set_up_with_the_plugin


def adamw(model, job):
    return torch.optim.AdamW(model.parameters(), 0.01, fused=job.fused or None)


def snapshots_of(job):
    kept = job.keep_weights_every
    return loops.Snapshots(job.directory, every_steps=job.every, keep_weights_every=kept)


def world_size():
    return int(os.environ.get("WORLD_SIZE", "1"))


def dataset(job):
    samples = Samples(job.samples, augments=not job.fixed)
    return Stream(samples) if job.stream else samples


def loader(job):
    shuffle = not (job.fixed or job.stream)
    return DataLoader(dataset(job), BATCH, shuffle=shuffle, num_workers=job.workers)


def evaluation_loader(job, samples=10):
    workers = {"num_workers": job.evaluation_workers, "persistent_workers": job.evaluation_workers}
    return DataLoader(Samples(samples, augments=False), BATCH, **workers)


def outcome(model, optimizer, steps, trainer, **more):
    return {
        "bits": digest([model.state_dict(), optimizer.state_dict()["state"]]),
        "steps": steps,
        "verified": getattr(trainer, "resume_verified", None),
        **more,
    }


def with_fit(job):
    def watch(event):
        if isinstance(event, loops.events.StepEnded):
            job.after_step(event.step)

    watch.observer = True
    loops.seed_everything(0)
    model = shard(Model(job), job) if job.sharded else Model(job)
    optimizer = adamw(model, job)
    options = {
        "device": job.device,
        "precision": "float16" if job.float16 else None,
        "loss": lambda model, batch: model(**batch)["loss"],
        "plan": loops.Simple(job.epochs),
        "validation": evaluation_loader(job),
        "accumulate": job.accumulate,
        "snapshots": snapshots_of(job),
        "listeners": [watch],
    }
    result = loops.fit(model, optimizer, loader(job), **options | job.options)
    return outcome(model, optimizer, result.step, result, log=digest(result.history))


def transformers_trainer(job, kind=None, callbacks=(), model=None):
    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **options):
            job.after_step(state.global_step)

    loops.seed_everything(0)
    steps = job.epochs * -(-job.samples // (BATCH * job.accumulate * world_size()))
    arguments = {
        "output_dir": job.directory,
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": job.accumulate,
        "num_train_epochs": job.epochs,
        "max_steps": steps if job.stream else -1,
        "learning_rate": 0.01,
        "warmup_steps": 2,
        "save_steps": job.every,
        "save_total_limit": 1 if job.keeps_one else None,
        "logging_steps": 4,
        "eval_strategy": "epoch",
        "dataloader_num_workers": job.workers or job.evaluation_workers,
        "dataloader_persistent_workers": bool(job.evaluation_workers),
        "per_device_eval_batch_size": BATCH,
        "train_sampling_strategy": "sequential" if job.fixed else "random",
        "ddp_find_unused_parameters": False,
        "use_cpu": job.device == "cpu",
        "fp16": job.float16,
        "disable_tqdm": True,
        "report_to": "none",
    }
    if job.plugin:
        allow_the_plugin_on_cpus()
        config = {"version": 2, "auto_wrap_policy": "NO_WRAP", "state_dict_type": SHARDED}
        arguments |= {"fsdp": True, "fsdp_config": config}
    arguments = transformers.TrainingArguments(**arguments | job.options)
    arguments._n_gpu = min(arguments.n_gpu, job.gpus_in_a_process)
    kind = kind or (transformers.Trainer if job.stock else our_transformers.Trainer)
    if job.keep_weights_every and not job.stock:
        kind = partial(kind, snapshots=snapshots_of(job))
    model = model or Model(job)
    if job.sharded:
        # Transformers sets these on a model that it shards as it loads it.
        model.is_distributed_loading_by_transformers = True
        model.config = SimpleNamespace(distributed_config=SimpleNamespace(dp_replicate_size=1))
    trainer = kind(
        shard(model, job) if job.sharded else model,
        arguments,
        train_dataset=dataset(job),
        eval_dataset=Samples(10, augments=False),
        callbacks=[Watch(), *callbacks, *job.callbacks],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def transformers_outcome(trainer):
    logged = [
        (entry["step"], name, entry[name])
        for entry in trainer.state.log_history
        for name in ("loss", "eval_loss", "learning_rate")
        if name in entry
    ]
    return outcome(trainer.model, trainer.optimizer, trainer.state.global_step, trainer, log=logged)


def with_transformers(job):
    trainer = transformers_trainer(job)
    trainer.train(job.resume)
    return transformers_outcome(trainer)


class Module(lightning.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.model, self.job = Model(job), job
        # A save hook could keep the numbers too, but no snapshot then stands by.
        self.register_buffer("history", torch.zeros((), dtype=torch.float64))

    def configure_model(self):
        if self.job.sharded:
            shard(self.model, self.job)

    def training_step(self, batch):
        loss = self.model(**batch)["loss"]
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.model(**batch)["loss"], sync_dist=True)

    def on_train_batch_end(self, *arguments):
        if not self.trainer.fit_loop._should_accumulate():
            self.job.after_step(self.global_step)

    def on_train_epoch_end(self):
        self.history.mul_(0.5).add_(sum(sorted(map(float, self.trainer.callback_metrics.values()))))

    def configure_optimizers(self):
        optimizer = adamw(self, self.job)
        schedulers = torch.optim.lr_scheduler
        plateau = schedulers.ReduceLROnPlateau(optimizer, "max", factor=0.8, patience=0)
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.97), "interval": "step"},
            {"scheduler": schedulers.StepLR(optimizer, 1, 0.9), "interval": "epoch"},
            {"scheduler": plateau, "monitor": "loss"},
        ]


def lightning_trainer(job):
    strategies = lightning.pytorch.strategies
    several = world_size() > 1
    strategy = strategies.ModelParallelStrategy(world_size(), 1) if job.sharded else "ddp"
    options = {
        "accelerator": job.device,
        "precision": "16-mixed" if job.float16 else None,
        "devices": world_size(),
        "strategy": strategy if several else "auto",
        "max_epochs": job.epochs,
        "accumulate_grad_batches": job.accumulate,
        "val_check_interval": 4,
        "default_root_dir": f"{job.directory}-lightning",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    if job.stock:
        return lightning.Trainer(**options | job.options)
    return our_lightning.Trainer(**{"snapshots": snapshots_of(job)} | options | job.options)


def with_lightning(job):
    loops.seed_everything(0)
    module, trainer = Module(job), lightning_trainer(job)
    trainer.fit(module, loader(job), evaluation_loader(job), ckpt_path=job.resume)
    log = module.history.item()
    return outcome(module, trainer.optimizers[0], trainer.global_step, trainer, log=log)


class Counters:
    def __init__(self):
        self.epoch = self.batches = self.steps = 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def with_accelerate(job):
    """It saves every `every` batches, and so also in the middle of an accumulation."""
    kind = accelerate.Accelerator if job.stock else our_accelerate.Accelerator
    options = {"cpu": job.device == "cpu", "gradient_accumulation_steps": job.accumulate}
    options |= {"mixed_precision": "fp16" if job.float16 else None} | job.options
    if job.plugin:
        allow_the_plugin_on_cpus()
        options["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2, state_dict_type=SHARDED
        )
    accelerator = kind(**options)
    loops.seed_everything(0)
    model, done = Model(job), Counters()
    model = shard(model, job) if job.sharded else model
    optimizer = adamw(model, job)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    if job.sharded:
        model = accelerator.prepare_model(model, evaluation_mode=True)
        optimizer = accelerator.prepare(optimizer)
    else:
        model, optimizer = accelerator.prepare(model, optimizer)
    validation = evaluation_loader(job, 30)
    batches, validation, scheduler = accelerator.prepare(loader(job), validation, scheduler)
    accelerator.register_for_checkpointing(done)
    if not job.stock:
        with suppress(FileNotFoundError):
            accelerator.load_state(job.directory)
    how = {"background": True} if job.background and not job.stock else {}
    with loops.StopSignal() as stop:

        def save_if(is_due):
            """A signal may come to one rank alone."""
            stops = (
                accelerator.reduce(torch.tensor(int(stop.requested), device=accelerator.device)) > 0
            )
            if is_due or stops:
                accelerator.save_state(job.directory, **how)
            if stops:
                accelerator.wait_for_everyone()
                stop.request()
                stop.exit()

        while done.epoch < job.epochs:
            for batch in batches:
                with accelerator.accumulate(model):
                    accelerator.backward(model(**batch)["loss"])
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                done.batches += 1
                done.steps += accelerator.sync_gradients
                if accelerator.sync_gradients or not (job.sharded or job.plugin):
                    save_if(done.batches % job.every == 0)
                if accelerator.sync_gradients:
                    job.after_step(done.steps)
                    save_if(False)
            with torch.no_grad():
                for number, batch in enumerate(validation):
                    model(**batch)
                    if number == 1:
                        break
            done.epoch += 1
    accelerator.wait_for_everyone()
    getattr(model, "reshard", lambda: None)()
    return outcome(model, optimizer, done.steps, accelerator)


def with_job(job):
    """A loop of one's own. A batch holds all the micro-batches of a step."""
    loops.seed_everything(0)
    if world_size() > 1 and not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo" if job.device == "cpu" else "nccl")
    if job.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    model = Model(job).to(job.device)
    if world_size() > 1:
        model = shard(model, job) if job.sharded else DistributedDataParallel(model)
    optimizer, data, validation = adamw(model, job), dataset(job), evaluation_loader(job)
    order = {"shuffle": not (job.fixed or job.stream)}
    if world_size() > 1 and not job.stream:
        order = {"sampler": DistributedSampler(data, **order)}
    batches = DataLoader(data, BATCH * job.accumulate, num_workers=job.workers, **order)
    scaler = torch.amp.GradScaler(job.device, enabled=job.float16)
    state = {"model": model, "optimizer": optimizer, "scaler": scaler, "history": []}
    options = {"snapshots": snapshots_of(job), "listeners": []} | job.options

    def loss_of(batch):
        batch = {name: one.to(job.device, non_blocking=True) for name, one in batch.items()}
        with torch.autocast(job.device, torch.float16, enabled=job.float16):
            return model(**batch)["loss"]

    with loops.Job(**options, **state) as own:
        for epoch in own.epochs(job.epochs):
            getattr(batches.sampler, "set_epoch", lambda _: None)(epoch)
            model.train()
            for _, batch in own.batches(batches):
                losses, starts = [], range(0, len(batch["x"]), BATCH)
                for at in starts:
                    losses.append(loss_of({k: v[at : at + BATCH] for k, v in batch.items()}))
                    scaler.scale(losses[-1] / len(starts)).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                own.log(loss=torch.stack(losses).mean())
                job.after_step(own.step + 1)
            model.eval()
            with torch.no_grad():
                own.history.append(sum(map(loss_of, validation)).item())
    getattr(model, "reshard", lambda: None)()
    return outcome(model, optimizer, own.step, own, log=own.history)


SCRIPTS = {
    "transformers": with_transformers,
    "lightning": with_lightning,
    "accelerate": with_accelerate,
}
HOSTS = {"fit": with_fit, **SCRIPTS, "job": with_job}
