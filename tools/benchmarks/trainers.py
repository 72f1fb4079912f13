"""Checkpoints and resumes in each host, beside the stock classes and a loop with `torch.save`.

python -m tools.benchmarks.trainers [--only PATTERN] [--trained all|half|lora] [--rounds N]

All times are taken in the script's own model and optimizer, so this runs on any release.
"""

import argparse
import copy
import gc
import io
import logging
import random
import re
import shutil
import tempfile
import time
import warnings
from collections import defaultdict
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import accelerate
import lightning
import peft
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch.utils.data import DataLoader, Dataset

import loops
from loops.integrations import accelerate as our_accelerate
from loops.integrations import lightning as our_lightning
from loops.integrations import transformers as our_transformers

from ..drills.jobs import digest
from .checkpoints.timing import interleaved

MODEL, BATCH, TOKENS, SAMPLES = "sentence-transformers/all-MiniLM-L12-v2", 2, 32, 24_000
EVERY, CHECKPOINTS = 8, 6
NEAR, FAR, ACCUMULATE = 10, 10_000, 10
OWN, BACKGROUND = "ours, own snapshots", "ours, in the background"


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


class TimedAdamW(torch.optim.AdamW):
    """It notes when its work begins, which is after every hook and after a closure."""

    def _init_group(self, *arguments):
        self.note("update begins")
        return super()._init_group(*arguments)


class Model(torch.nn.Module):
    """With all of the encoder trained, the state is about 400 MB."""

    def __init__(self, inner, before_batch):
        super().__init__()
        self.inner, self.before_batch, self.times = inner.train(), before_batch, defaultdict(list)
        self.learning = [one for one in inner.parameters() if one.requires_grad]
        self.learning[0].register_post_accumulate_grad_hook(lambda _: self.note("backward ends"))

    def note(self, moment):
        self.times[moment].append(time.perf_counter())

    def trained(self):
        optimizer = TimedAdamW(self.learning, 1e-5, fused=True)
        optimizer.note = self.note
        optimizer.register_step_post_hook(lambda *_: self.note("update ends"))
        return optimizer

    def forward(self, input_ids):
        if self.before_batch() == "skip":
            return {"loss": self.learning[-1].sum() * 0}
        return {"loss": self.inner(input_ids, labels=input_ids).loss}


@dataclass(frozen=True)
class Start:
    directory: Path
    variant: str
    every: int
    accumulate: int
    steps: int


def with_fit(start, model, data):
    optimizer, loader = model.trained(), DataLoader(data, BATCH, shuffle=True)
    if start.variant == "ours":
        options = {"plan": loops.Simple(steps=start.steps), "accumulate": start.accumulate}
        options["snapshots"] = loops.Snapshots(
            start.directory, every_steps=start.every, keep_last=1
        )
        loops.fit(model, optimizer, loader, loss=lambda m, batch: m(**batch)["loss"], **options)
        return
    path, parts = start.directory / "state.pt", {"model": model, "optimizer": optimizer}
    for name, state in torch.load(path).items() if path.exists() else ():
        parts[name].load_state_dict(state)
    start.directory.mkdir(exist_ok=True)
    for number, batch in enumerate(loader, 1):
        model(**batch)["loss"].backward()
        if number % start.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
        if number % (start.accumulate * start.every) == 0:
            torch.save({name: part.state_dict() for name, part in parts.items()}, path)


def with_transformers(start, model, data):
    arguments = transformers.TrainingArguments(
        str(start.directory),
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=start.accumulate,
        max_steps=start.steps,
        save_steps=start.every,
        save_strategy="no" if start.variant == OWN else "steps",
        save_total_limit=1,
        remove_unused_columns=False,
        use_cpu=True,
        disable_tqdm=True,
    )
    kind = transformers.Trainer if start.variant == "stock" else our_transformers.Trainer
    options = {"train_dataset": data, "optimizers": (model.trained(), None)}
    if start.variant == OWN:
        options["snapshots"] = loops.Snapshots(
            start.directory, every_steps=start.every, keep_last=1
        )
    trainer = kind(model.inner, arguments, **options)
    trainer.compute_loss = lambda _, inputs, **options: model(**inputs)["loss"]
    trainer.train(resume_from_checkpoint=any(start.directory.glob("checkpoint-*")) or None)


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
    kind = accelerate.Accelerator if start.variant == "stock" else our_accelerate.Accelerator
    options = {"background": True} if start.variant == BACKGROUND else {}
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
                    accelerator.save_state(str(start.directory), **options)
                if step == start.steps:
                    break
    finally:
        accelerator.wait_for_everyone()


HOSTS = {
    "fit": (with_fit, ("stock", "ours")),
    "Transformers": (with_transformers, ("stock", "ours", OWN)),
    "Lightning": (with_lightning, ("stock", "AsyncCheckpointIO", "ours")),
    "Accelerate": (with_accelerate, ("stock", "ours", BACKGROUND)),
}


class Bench:
    def __init__(self, trained):
        self._pretrained = transformers.AutoModelForMaskedLM.from_pretrained(MODEL)
        if trained == "half":
            encoder = self._pretrained.bert
            torch.nn.ModuleList([encoder.embeddings, encoder.encoder.layer[:3]]).requires_grad_(
                False
            )
        elif trained == "lora":
            adapter = peft.LoraConfig(r=16, target_modules="all-linear")
            self._pretrained = peft.get_peft_model(self._pretrained, adapter)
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

    def stalls(self, script, start):
        """For each checkpoint but the first: the time that is no work, and that of its steps.

        The former lies between the update and the next forward pass, and before the next update.
        """
        last = EVERY * (CHECKPOINTS + 1)
        model, _, forward = self.run(script, start, lambda n: n == last - 1 and _stop(n))
        shutil.rmtree(start.directory, ignore_errors=True)
        ends, begins, backward = map(
            model.times.get, ("update ends", "update begins", "backward ends")
        )
        after = range(2 * EVERY, last, EVERY)
        waits = [forward[n] - ends[n - 1] + begins[n] - backward[n] for n in after]
        return waits, [later - earlier for earlier, later in pairwise(forward[EVERY - 1 :: EVERY])][
            1:
        ]


def _stop(number):
    raise Stop


def measure(bench, library, root, rounds):
    script, variants = HOSTS[library]
    # None stands for a run without checkpoints.
    waits, periods = ({one: [] for one in (*variants, None)} for _ in range(2))
    for variant in interleaved(periods, 2):
        start = Start(root / "stalls", variant or "stock", EVERY if variant else FAR, 1, FAR)
        found = bench.stalls(script, start)
        waits[variant] += found[0]
        periods[variant] += found[1]
    stalls = {one: median(waits[one]) - median(waits[None]) for one in variants}
    for variant in variants:
        starts = {
            batches: Start(root / str(batches), variant, FAR, ACCUMULATE, FAR)
            for batches in (NEAR, FAR)
        }
        for batches, start in starts.items() if rounds else [(NEAR, starts[NEAR])]:
            bench.checkpoint_at(script, start, batches)
        size = sum(one.stat().st_size for one in starts[NEAR].directory.rglob("*") if one.is_file())
        resumes = {NEAR: [], FAR: []}
        for batches in interleaved(starts, rounds):
            resumes[batches].append(bench.time_to_resume(script, starts[batches]))
        cells = [
            f"{library}, {variant}",
            "yes" if bench.is_exact(script, starts[NEAR]) else "no",
            f"{stalls[variant] * 1e3:.0f} ms ({stalls[variant] / stalls['stock']:.2f})",
            f"{(median(periods[variant]) - median(periods[None])) * 1e3:.0f} ms",
            *(f"{median(one) * 1e3:.0f} ms" if one else "" for one in resumes.values()),
            f"{size / 1e6:.1f} MB",
        ]
        print("|", " | ".join(cells), "|", flush=True)
        for start in starts.values():
            shutil.rmtree(start.directory, ignore_errors=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", default="", help="a pattern for the hosts' names")
    parser.add_argument("--trained", choices=("all", "half", "lora"), default="all")
    parser.add_argument("--rounds", type=int, default=7, help="of resumes; 0 times none")
    parser.add_argument("--directory", type=Path, default=".", help="on the disk to measure")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    heads = ["Trainer", "Exact", "Stall (of stock)", "Cost in all"]
    heads += [f"Resume at batch {NEAR}", f"At batch {FAR:,}", "Written"]
    print("|", " | ".join(heads), f"|\n{'|---' * len(heads)}|")
    bench = Bench(options.trained)
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=options.directory) as root:
        for library in HOSTS:
            if re.search(options.only, library, re.IGNORECASE):
                measure(bench, library, Path(root).resolve(), options.rounds)


if __name__ == "__main__":
    main()
