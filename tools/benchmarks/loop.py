"""What `fit` costs a step beside a plain loop and Lightning, and how soon a late resume gets going.

python -m tools.benchmarks.loop [steps] [tiny] [checks] [resume] [loaders] [log] [--rounds N]
"""

import argparse
import contextlib
import io
import logging
import statistics
import tempfile
import time
import warnings
from collections import deque
from itertools import islice, product
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import loops
from loops import events

from .checkpoints.timing import extra_memory, milliseconds

BATCH_SIZE = 32
FEATURES = 64
TURN = 10
"""Steps that a loop takes before the other has its turn."""
TURNS = 8
NO_STATE = ["loss.__self__.times", "loss.__self__.rival"]


class Samples(Dataset):
    def __init__(self, size):
        self.size = size
        self.inputs, self.labels = torch.randn(1024, FEATURES), torch.randint(10, (1024,))

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.inputs[index % 1024], self.labels[index % 1024]


class Job:
    """The same work for every loop. Each call of the loss notes the time."""

    def __init__(self, width, steps):
        loops.seed_everything(0)
        self.model = nn.Sequential(
            nn.Linear(FEATURES, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, 10),
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.loader = DataLoader(Samples(steps * BATCH_SIZE), BATCH_SIZE, shuffle=True)
        self.times = []
        self.rival = iter(())

    def loss(self, model, batch):
        if len(self.times) % TURN == 0:
            deque(islice(self.rival, TURN), maxlen=0)
        self.times.append(time.perf_counter())
        return F.cross_entropy(model(batch[0]), batch[1])

    def seconds_a_step(self):
        """The mean of each turn after the first, without the step that follows the rival."""
        turns = [self.times[at + 1 : at + TURN] for at in range(TURN, len(self.times), TURN)]
        return [(times[-1] - times[0]) / (len(times) - 1) for times in turns]


def plain_steps(job):
    for batch in job.loader:
        job.optimizer.zero_grad()
        job.loss(job.model, batch).backward()
        job.optimizer.step()
        yield


def plain(job):
    deque(plain_steps(job), maxlen=0)


def fit(job):
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stderr(io.StringIO()):
        plan = loops.Simple(epochs=1)
        loops.fit(
            job.model, job.optimizer, job.loader, loss=job.loss, plan=plan, snapshots=directory
        )


def lightning(job):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.model

        def training_step(self, batch):
            return job.loss(self.model, batch)

        def configure_optimizers(self):
            return job.optimizer

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        trainer = pl.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
        trainer.fit(Module(), job.loader)


def race(loop, width):
    """Seconds a step of `loop` and of a plain loop, in pairs of neighbouring turns.

    A machine's speed drifts by more than the gap to be measured, so the plain loop runs inside the
    other's loss function, a few steps at a time.
    """
    job, rival = Job(width, TURN * TURNS), Job(width, TURN * TURNS)
    job.rival = plain_steps(rival)
    loop(job)
    return list(zip(job.seconds_a_step(), rival.seconds_a_step(), strict=True))


def width_for(seconds):
    """The width at which a plain step takes so long on this machine."""
    width = 768
    for _ in range(4):
        taken = statistics.median(base for _, base in race(plain, width))
        width = 16 * round(width * (seconds / taken) ** 0.5 / 16)
    return width


def compare(width, rounds):
    # A plain loop against itself shows the method's own error.
    entries = {"fit": fit, "Lightning": lightning, "plain": plain}
    pairs = {name: [] for name in entries}
    for _ in range(rounds):
        for name, loop in entries.items():
            pairs[name] += race(loop, width)
    print(f"Width {width}, one thread, medians of {len(pairs['fit'])} pairs of turns")
    print(f"  {'':10} {'ms a step':>9} {'plain':>7} {'over plain':>18} {'quartiles':>17}")
    for name, own in pairs.items():
        one, base = (1e3 * statistics.median(column) for column in zip(*own, strict=True))
        extra = 1e6 * statistics.median(one - base for one, base in own)
        low, middle, high = statistics.quantiles([one / base - 1 for one, base in own], n=4)
        gap = f"{extra:+7.0f} µs {middle:+7.1%} {low:+9.1%} {high:+7.1%}"
        print(f"  {name:10} {one:9.3f} {base:7.3f} {gap}")


def self_check(every=200, snapshots=3):
    """What lies between an update and the next loss beyond the usual, over the time of the run.

    The machine drifts by more than 1% between two runs, so that is timed within one. Snapshots and
    records are written in the foreground, and the snapshots' own time is taken off.
    """
    job, updated, saving = Job(width_for(0.05), every * (snapshots + 1)), [], []
    job.optimizer.register_step_post_hook(lambda *_: updated.append(time.perf_counter()))

    def note(event):
        if isinstance(event, events.SnapshotEnded):
            saving.append(event.seconds)

    note.observer = True
    with tempfile.TemporaryDirectory() as directory:
        options = {
            "plan": loops.Simple(1),
            "snapshots": loops.Snapshots(
                directory, every_steps=every, background=False, leave_out=NO_STATE
            ),
        }
        loops.fit(job.model, job.optimizer, job.loader, loss=job.loss, listeners=[note], **options)
    gaps = [loss - update for update, loss in zip(updated, job.times[1:], strict=False)][
        every - 1 :
    ]
    checks = sum(gaps) - len(gaps) * statistics.median(gaps) - sum(saving[:snapshots])
    whole = job.times[-1] - job.times[every - 1] - sum(saving[:snapshots])
    size = sum(parameter.nbytes for parameter in job.model.parameters())
    print(f"The self-check, with {size / 1e6:.0f} MB of weights and a snapshot every {every} steps")
    print(f"  a step takes {1e3 * whole / every / snapshots:.1f} ms")
    print(f"  the check takes {1e3 * checks / snapshots:.1f} ms a snapshot: {checks / whole:.2%}")


def resume_late(samples=1_000_000):
    """Really train through 99% of an epoch, and then time several restarts."""
    loaded = []

    def start(directory):
        job = Job(16, samples // BATCH_SIZE)
        listener = lambda e: isinstance(e, events.RunStarted) and loaded.append(time.perf_counter())  # noqa: E731
        snapshots = loops.Snapshots(directory, leave_out=NO_STATE)
        options = {"plan": loops.Simple(epochs=1), "snapshots": snapshots, "listeners": [listener]}
        return job, loops.Run(job.model, job.optimizer, job.loader, loss=job.loss, **options)

    def until(run, step):
        with run:
            next(e for e in run if isinstance(e, events.StepEnded) and e.step >= step)

    late = int(0.99 * samples) // BATCH_SIZE
    after_loading, in_all = [], []
    with tempfile.TemporaryDirectory() as directory:
        until(start(directory)[1], late)
        for _ in range(7):
            began = time.perf_counter()
            job, run = start(directory)
            until(run, late)
            assert len(job.times) == 1
            after_loading.append(job.times[0] - loaded[-1])
            in_all.append(job.times[0] - began)
    print(f"Resuming at step {late:,} of {samples // BATCH_SIZE:,}, {samples:,} shuffled samples")
    print(f"  from the loaded state to the first step {statistics.median(after_loading):6.3f} s")
    print(f"  from building the run to the first step {statistics.median(in_all):6.3f} s")


def loaders(rounds):
    """Batches from a `ResumableLoader` beside the plain loader's, with nothing else to do."""
    print("ResumableLoader's speed over a plain loader's, and what it adds to a batch")
    samples = Samples(8192)
    tensors = TensorDataset(samples.inputs.repeat(8, 1), samples.labels.repeat(8))
    for dataset, size in product((samples, tensors), (4, 128)):
        plain = DataLoader(dataset, size, shuffle=True)
        pair = plain, loops.ResumableLoader(DataLoader(dataset, size, shuffle=True))
        times = [[milliseconds(deque, one, 0) for one in pair] for _ in range(rounds)]
        speed = statistics.median(base / one for base, one in times)
        extra = 1e3 * statistics.median(one - base for base, one in times) / len(plain)
        print(f"  {type(dataset).__name__:14} batches of {size:<4}{speed:5.2f} {extra:+5.0f} µs")


def resume_log():
    """A start finds a CSV log that is longer than its snapshot, and takes the last rows out."""
    print("Resuming beside a CSV log")
    for rows in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "log.csv")
            with path.open("w") as file:
                file.write("step,epoch,loss,learning_rate\n")
                file.writelines(f"{n},0,{1 / n!r},0.001\n" for n in range(1, rows + 1))
            log = loops.listeners.CSV(path)
            log._path, log._number, log._step = path, 1, rows - 100
            began = time.perf_counter()
            memory = extra_memory(log._write)
            print(f"  {rows:9,} rows {time.perf_counter() - began:5.1f} s {memory:5.0f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = {
        "steps": lambda: compare(width_for(0.005), options.rounds),
        "tiny": lambda: compare(16, options.rounds),
        "checks": self_check,
        "resume": resume_late,
        "loaders": lambda: loaders(options.rounds),
        "log": resume_log,
    }
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; default: all"
    )
    parser.add_argument("--rounds", type=int, default=16)
    options = parser.parse_args()
    if options.rounds < 2 or not set(options.parts) <= parts.keys():
        parser.error(f"the parts are {', '.join(parts)}, and --rounds is at least 2")
    torch.set_num_threads(1)
    for part in options.parts or parts:
        parts[part]()


if __name__ == "__main__":
    main()
