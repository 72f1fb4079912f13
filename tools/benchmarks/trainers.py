"""Checkpoints and resumes in Transformers, Lightning and Accelerate, beside their stock classes.

python -m tools.benchmarks.trainers [--only WORD]
"""

import argparse
import copy
import gc
import io
import logging
import random
import shutil
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from unittest import mock

import accelerate
import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from loops.integrations.accelerate_run import _InFlight
from loops.integrations.hosted import HostedRun
from torch.utils.data import DataLoader, Dataset

import loops
from loops.integrations import accelerate as our_accelerate
from loops.integrations import lightning as our_lightning
from loops.integrations import transformers as our_transformers
from loops.runtime.digests import digest
from loops.snapshots.snapshotter import Snapshotter

from .checkpoints.timing import interleaved

MODEL, BATCH, TOKENS, SAMPLES = "sentence-transformers/all-MiniLM-L12-v2", 2, 32, 24_000
EVERY, CHECKPOINTS = 8, 6
NEAR, FAR, ACCUMULATE = 10, 10_000, 10


class Stop(Exception):
    pass


class Passages(Dataset):
    """Python's help pages. Each sample is cut at a random place, as its augmentation."""

    def __init__(self):
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.ids = torch.tensor(tokenizer(" ".join(topics.values()), verbose=False)["input_ids"])

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        start = index * 3 + random.randrange(TOKENS)
        return {"input_ids": self.ids[start : start + TOKENS]}


class Model(torch.nn.Module):
    """All of the encoder is trained, which brings the state to about 400 MB."""

    _keys_to_ignore_on_save = ()  # The stock Trainer asks for it on resuming.

    def __init__(self, inner, before_batch):
        super().__init__()
        self.inner, self.before_batch = inner.train(), before_batch

    def trained(self):
        return torch.optim.AdamW(self.inner.parameters(), 1e-5, fused=True)

    def forward(self, input_ids):
        if self.before_batch() == "skip":
            return {"loss": self.inner.bert.embeddings.LayerNorm.bias.sum() * 0}
        return {"loss": self.inner(input_ids, labels=input_ids).loss}


@dataclass(frozen=True)
class Start:
    directory: Path
    variant: str
    every: int
    accumulate: int
    steps: int


def with_transformers(start, model, data):
    arguments = transformers.TrainingArguments(
        str(start.directory),
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=start.accumulate,
        max_steps=start.steps,
        save_steps=start.every,
        save_total_limit=1,
        use_cpu=True,
        disable_tqdm=True,
    )
    kind = our_transformers.Trainer if start.variant == "ours" else transformers.Trainer
    trainer = kind(model, arguments, train_dataset=data, optimizers=(model.trained(), None))
    if start.variant != "ours":
        # As for a PreTrainedModel: its own files, with tied weights stored once.
        trainer._save = lambda folder, **options: _save_weights(model, folder)
    trainer.train(resume_from_checkpoint=any(start.directory.glob("checkpoint-*")) or None)


def _save_weights(model, folder):
    from safetensors.torch import save_model

    Path(folder).mkdir(exist_ok=True)
    save_model(model, f"{folder}/model.safetensors")


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return self.model.trained()


def with_lightning(start, model, data):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    options = {"max_steps": start.steps, "accumulate_grad_batches": start.accumulate, **quiet}
    if start.variant == "ours":
        snapshots = loops.Snapshots(start.directory, every_steps=start.every, keep_last=1)
        trainer = our_lightning.Trainer(snapshots=snapshots, enable_checkpointing=False, **options)
    else:
        saver = ModelCheckpoint(start.directory, every_n_train_steps=start.every)
        plugins = [AsyncCheckpointIO()] if "Async" in start.variant else []
        trainer = lightning.Trainer(callbacks=[saver], plugins=plugins, **options)
    path = next(start.directory.glob("*.ckpt"), None)
    trainer.fit(Module(model), DataLoader(data, BATCH, shuffle=True), ckpt_path=path)


def with_accelerate(start, model, data):
    kind = our_accelerate.Accelerator if start.variant == "ours" else accelerate.Accelerator
    accelerator = kind(cpu=True, gradient_accumulation_steps=start.accumulate)
    loader = DataLoader(data, BATCH, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, model.trained(), loader)
    done = torch.nn.ParameterDict({"steps": torch.zeros((), dtype=torch.float64)})
    accelerator.register_for_checkpointing(done.requires_grad_(False))
    if start.directory.exists():
        accelerator.load_state(str(start.directory))
        loader = accelerator.skip_first_batches(loader, int(done["steps"]) * start.accumulate)
    try:
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                if (step := int(done["steps"].add_(1))) % start.every == 0:
                    accelerator.save_state(str(start.directory))
                if step == start.steps:
                    break
    finally:
        accelerator.wait_for_everyone()


WAITS_FOR_THE_COPY = (Snapshotter, "wait_for_copy")
TRAINERS: dict[tuple[str, str], tuple[Callable, list]] = {
    ("Transformers", "stock"): (with_transformers, [(transformers.Trainer, "_save_checkpoint")]),
    ("Transformers", "ours"): (
        with_transformers,
        [
            (HostedRun, "between_steps"),
            (our_transformers.Trainer, "_save_checkpoint"),
            WAITS_FOR_THE_COPY,
        ],
    ),
    ("Lightning", "stock"): (with_lightning, [(ModelCheckpoint, "on_train_batch_end")]),
    ("Lightning", "AsyncCheckpointIO"): (with_lightning, [(ModelCheckpoint, "on_train_batch_end")]),
    ("Lightning", "ours"): (with_lightning, [(HostedRun, "between_steps"), WAITS_FOR_THE_COPY]),
    ("Accelerate", "stock"): (with_accelerate, [(accelerate.Accelerator, "save_state")]),
    ("Accelerate", "ours"): (
        with_accelerate,
        [(our_accelerate.Accelerator, "save_state"), (_InFlight, "wait_for_copy")],
    ),
}
"""Each one's script, and the calls in which its training waits for a checkpoint."""


class Bench:
    def __init__(self):
        self._pretrained = transformers.AutoModelForMaskedLM.from_pretrained(MODEL)
        self._data = Passages()

    def run(self, script, start, before_batch=lambda number: None):
        """Gives the model, the time of the start, and that of each batch."""
        times = []

        def note():
            times.append(time.perf_counter())
            return before_batch(len(times) - 1)

        loops.seed_everything(0)
        model = Model(copy.deepcopy(self._pretrained), note)
        gc.collect()
        began = time.perf_counter()
        with suppress(Stop), redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()):
            script(start, model, self._data)
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()
        return model, began, times

    def checkpoint_at(self, script, start, batches):
        """All but the last step skip the model, since only the position matters."""

        def before_batch(number):
            if number == batches:
                raise Stop
            return "skip" if number < batches - ACCUMULATE else None

        self.run(script, replace(start, every=batches // ACCUMULATE), before_batch)

    def time_to_resume(self, script, start):
        _, began, times = self.run(script, start, _stop)
        return times[0] - began

    def is_exact(self, script, start):
        """`start` has a checkpoint after its first step."""
        fresh = replace(start, directory=start.directory.with_name("unbroken"))
        ends = [
            self.run(script, one, lambda number, last=last: number == last and _stop(number))[0]
            for one, last in ((start, 2 * ACCUMULATE), (fresh, 3 * ACCUMULATE))
        ]
        shutil.rmtree(fresh.directory, ignore_errors=True)
        return digest(ends[0].state_dict()) == digest(ends[1].state_dict())

    def stalls(self, script, start, calls):
        """For each checkpoint but the first, the wait in `calls`, and the time of its steps."""
        waits = [0.0] * (CHECKPOINTS + 2)
        last, period = EVERY * (CHECKPOINTS + 1), [0]

        def before_batch(number):
            # A period begins in the step that ends with a checkpoint.
            period[0] = (number + 1) // EVERY
            if number == last - 1:
                raise Stop

        with _timing(
            calls, lambda seconds: waits.__setitem__(period[0], waits[period[0]] + seconds)
        ):
            times = self.run(script, start, before_batch)[2][EVERY - 1 :: EVERY]
        periods = [later - earlier for earlier, later in pairwise(times)]
        shutil.rmtree(start.directory, ignore_errors=True)
        return waits[2 : CHECKPOINTS + 1], periods[1:]


def _stop(number):
    raise Stop


@contextmanager
def _timing(calls, add):
    depth = [0]

    def timed(function):
        def call(*arguments, **options):
            if threading.current_thread() is not threading.main_thread():
                return function(*arguments, **options)
            began, depth[0] = time.perf_counter(), depth[0] + 1
            try:
                return function(*arguments, **options)
            finally:
                depth[0] -= 1
                add(0 if depth[0] else time.perf_counter() - began)

        return call

    with ExitStack() as stack:
        for holder, name in calls:
            stack.enter_context(mock.patch.object(holder, name, timed(getattr(holder, name))))
        yield


def measure(bench, library, variants, root, rounds):
    script = TRAINERS[library, "ours"][0]
    stalls, periods = {one: [] for one in variants}, {one: [] for one in (*variants, None)}
    for variant in interleaved(periods, 2):
        start = Start(root / "stalls", variant or "stock", EVERY if variant else FAR, 1, FAR)
        waits, times = bench.stalls(script, start, TRAINERS[library, variant or "stock"][1])
        stalls.get(variant, []).extend(waits)
        periods[variant] += times
    for variant in variants:
        starts = {
            batches: Start(root / str(batches), variant, FAR, ACCUMULATE, FAR)
            for batches in (NEAR, FAR)
        }
        for batches, start in starts.items():
            bench.checkpoint_at(script, start, batches)
        size = sum(one.stat().st_size for one in starts[NEAR].directory.rglob("*") if one.is_file())
        resumes = {NEAR: [], FAR: []}
        for batches in interleaved(starts, rounds):
            resumes[batches].append(bench.time_to_resume(script, starts[batches]))
        stall = median(stalls[variant])
        cells = [
            f"{library}, {variant}",
            "yes" if bench.is_exact(script, starts[NEAR]) else "no",
            f"{stall * 1e3:.0f} ms ({stall / median(stalls['stock']):.2f})",
            f"{(median(periods[variant]) - median(periods[None])) * 1e3:.0f} ms",
            *(f"{median(resumes[batches]) * 1e3:.0f} ms" for batches in (NEAR, FAR)),
            f"{size / 1e6:.0f} MB",
        ]
        print("|", " | ".join(cells), "|", flush=True)
        for start in starts.values():
            shutil.rmtree(start.directory)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", default="", help="a library's name")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--directory", type=Path, default=".", help="on the disk to measure")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    heads = ["Trainer", "Exact", "Stall (of stock)", "Cost in all"]
    heads += [f"Resume at batch {NEAR}", f"At batch {FAR:,}", "Written"]
    print("|", " | ".join(heads), f"|\n{'|---' * len(heads)}|")
    bench = Bench()
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=options.directory) as root:
        for library in dict.fromkeys(name for name, _ in TRAINERS):
            if options.only.lower() in library.lower():
                variants = [variant for name, variant in TRAINERS if name == library]
                measure(bench, library, variants, Path(root).resolve(), options.rounds)


if __name__ == "__main__":
    main()
