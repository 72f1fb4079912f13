"""The jobs that drills disturb. Each goes on from its directory, and knows what must be there."""

import dataclasses
import hashlib
import itertools
import multiprocessing
import random
import warnings
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import loops
import tensorstore_fmt as tsf
from loops import schedules

KEEP = 2
LARGE = 1_250_000
"""A `size` whose state is written directly to a disk, and in parts to S3."""
PLANS = {
    "simple": loops.Simple(3, schedules.decrement(1, 0.5)),
    "swa": loops.SWA(4, schedules.cyclic(0.1, 1, 2)),
    "simple-then-swa": loops.SimpleThenSWA(loops.Simple(2), loops.SWA(2)),
}


class Broken(AssertionError):
    """A promise did not hold."""


def expect(condition, problem):
    if not condition:
        raise Broken(problem)


@contextmanager
def no_complaints():
    """Inside, a fall-back past a damaged file is a broken promise, as is any other warning."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        try:
            yield
        except (tsf.Error, UserWarning, FileNotFoundError) as error:
            raise Broken(f"{type(error).__name__}: {error}") from error


class Receipts:
    """The commits that the job was told of. They are in shared memory, to outlast a SIGKILL."""

    def __init__(self):
        self._shared = multiprocessing.RawArray("q", [-1, 0])

    def add(self, step):
        if step is not None and step > self._shared[0]:
            self._shared[0] = step
            self._shared[1] += 1

    def read(self):
        """The last step, or -1, and how many there were."""
        return tuple(self._shared)


def digest(value):
    return hashlib.sha256(repr(_bits(value)).encode()).hexdigest()


def _bits(value):
    if isinstance(value, torch.Tensor):
        whole = value.full_tensor() if hasattr(value, "full_tensor") else value
        plain = whole.int_repr() if whole.is_quantized else whole.detach().to_dense()
        data = plain.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return value.dtype, value.shape, hashlib.sha256(data).digest()
    if dataclasses.is_dataclass(value):
        return _bits(vars(value))
    if isinstance(value, dict):
        return sorted((str(key), _bits(item)) for key, item in value.items())
    return list(map(_bits, value)) if isinstance(value, list | tuple) else value


def state_at(step, size):
    """Tensors that change at every step, at every third, and never, with some to compress."""

    def drawn(seed):
        return torch.randn(size, generator=torch.Generator().manual_seed(seed))

    return {
        "step": step,
        "weights": drawn(3 * step).bfloat16(),
        "best": drawn(3 * (step // 3) + 1),
        "frozen": drawn(2),
        "zeros": torch.zeros(size),
    }


@dataclass(frozen=True)
class Options:
    background: bool
    compress: bool
    incremental: bool

    def __str__(self):
        chosen = [name for name in ("compress", "incremental") if getattr(self, name)]
        return "+".join(["background" if self.background else "foreground", *chosen])


EVERY_OPTION = [Options(*flags) for flags in itertools.product((False, True), repeat=3)]


@dataclass(frozen=True)
class Overwrite:
    """`tsf.save` to one path, again and again."""

    compress: bool
    durable: bool = True
    size: int = 500
    name = "overwrite"

    def run(self, directory, receipts):
        path = directory.with_suffix(".tsf")
        for step in range(tsf.load(path)["step"] + 1 if path.exists() else 0, 3):
            tsf.save(state_at(step, self.size), path, compress=self.compress, durable=self.durable)
            receipts.add(step)
        return digest(tsf.load(path))

    def check(self, directory, last, count):
        path = directory.with_suffix(".tsf")
        if count or path.exists():
            with no_complaints():
                found = tsf.load(path)
            expect(digest(found) == digest(state_at(found["step"], self.size)), "wrong values")
            expect(found["step"] >= last, f"step {last} was committed and is lost")


@dataclass(frozen=True)
class Saves:
    """A loop written by hand, which saves and prunes at every step."""

    options: Options
    steps: int
    size: int
    carries_on: bool = False
    """After a failed save it takes the next step, with the same `Checkpoints`."""

    @property
    def name(self):
        return "large saves" if self.size >= LARGE else "saves"

    def run(self, directory, receipts, kind=tsf.Checkpoints):
        state = state_at(0, self.size)
        # The second half starts as a new process would: it cleans, restores and reuses data.
        for last in (self.steps // 2, self.steps):
            with kind(
                directory, KEEP, None, self.options.compress, self.options.incremental
            ) as checkpoints:
                checkpoints.restore(state)
                self._advance(checkpoints, state, last, receipts)
        return digest(state)

    def _advance(self, checkpoints, state, last, receipts):
        in_flight = None
        for step in range(state["step"] + 1, last + 1):
            for key, value in state_at(step, self.size).items():
                state[key] = value if key == "step" else state[key].copy_(value)
            try:
                checkpoints.wait()
                receipts.add(in_flight)
                checkpoints.save(step, state, background=self.options.background)
                in_flight = step
                receipts.add(None if self.options.background else step)
            except OSError:
                in_flight = None
                if not self.carries_on:
                    raise
        checkpoints.wait()
        receipts.add(in_flight)

    def check(self, directory, last, count):
        for step, path in committed(directory, last, count):
            same = digest(tsf.load(path)) == digest(state_at(step, self.size))
            expect(same, f"{path.name} has wrong values")


class Augmented(TensorDataset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        noise = torch.randn_like(image) * 0.1 + float(np.random.normal()) * 0.1
        return image * random.uniform(0.9, 1.1) + noise, label


@dataclass(frozen=True)
class Training:
    """`loops.fit` with shuffling, augmentation, dropout, batch norm and a frozen layer."""

    name: str
    options: Options
    samples: int = 22
    width: int = 256
    workers: int = 0
    every_seconds: int | None = 0
    """0 takes a snapshot at every chance: also in validation and in the batch-norm pass."""

    def arguments(self, directory):
        loops.seed_everything(0)
        images, labels = torch.randn(self.samples, 2, 4, 4), torch.randint(3, (self.samples,))
        data = Augmented(images, labels)
        model = nn.Sequential(
            *(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.2), nn.Flatten()),
            *(nn.Linear(16, self.width).requires_grad_(False), nn.Linear(self.width, 3)),
        )
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return {
            "model": model,
            "optimizer": torch.optim.AdamW(trained, lr=0.01),
            "train_loader": DataLoader(data, 4, shuffle=True, num_workers=self.workers),
            "validation": DataLoader(data, 12),
            "loss": loops.supervised(nn.functional.cross_entropy),
            "plan": PLANS[self.name],
            "snapshots": loops.Snapshots(
                directory,
                every_steps=1,
                every_seconds=self.every_seconds,
                keep_last=KEEP,
                **vars(self.options),
            ),
        }

    def run(self, directory, receipts):
        in_flight = None

        def note(event):
            nonlocal in_flight
            if isinstance(event, loops.events.RunStarted):
                expect(event.step >= receipts.read()[0], f"resumed from step {event.step}")
            if isinstance(event, loops.events.SnapshotEnded):
                # A save in the background has waited for the one before it.
                receipts.add(in_flight if event.background else event.step)
                in_flight = event.step

        arguments = self.arguments(directory)
        result = loops.fit(**arguments | {"listeners": [*arguments.get("listeners", ()), note]})
        receipts.add(result.step)
        return digest([arguments["model"].state_dict(), result.state, result.history])

    def check(self, directory, last, count):
        committed(directory, last, count)


@dataclass(frozen=True)
class History(Training):
    """It keeps every step's weights, whose base changes now and then, and a CSV file."""

    name: str = "history"
    options: Options = EVERY_OPTION[4]

    def arguments(self, directory):
        arguments = Training("simple", self.options, width=4096).arguments(directory)

        def shake(event):
            if isinstance(event, loops.events.StepEnded) and event.step % 5 == 0:
                for parameter in arguments["model"].parameters():
                    parameter.data.normal_(std=0.01)

        more = {"every_steps": 3, "every_seconds": None, "keep_weights_every": 1}
        return arguments | {
            "snapshots": dataclasses.replace(arguments["snapshots"], **more),
            "listeners": [shake, loops.listeners.CSV(directory / "log.csv")],
        }

    def run(self, directory, receipts):
        ending = super().run(directory, receipts)
        kept = [loops.read_weights(f"{directory}@{step}", "last") for step in range(1, 19)]
        return digest([ending, kept, (directory / "log.csv").read_text()])

    def check(self, directory, last, count):
        """Every step that was ever seen is there, and so is each up to the newest snapshot."""
        newest = max((step for step, _ in committed(directory, last, count)), default=0)
        found = {int(path.stem.split("-")[2]) for path in directory.glob("weights/*.tsf")}
        directory.parent.mkdir(parents=True, exist_ok=True)
        (directory.parent / f"seen-{max([newest, *found])}").touch()
        due = max(int(path.name[5:]) for path in directory.parent.glob("seen-*"))
        expect(found == set(range(1, due + 1)), f"of {due} kept steps, only {found} are left")
        with no_complaints():
            for path in directory.glob("weights/*.tsf"):
                tsf.verify(path)


def committed(directory, last, count):
    """The steps and paths in a directory. All must be intact, and none that is due may be gone."""
    found = [(int(path.stem.split("-")[2]), path) for path in sorted(directory.glob("*.tsf"))]
    with no_complaints():
        for _, path in found:
            tsf.verify(path)
    expect(not list(directory.glob("*.damaged")), "an intact checkpoint was set aside")
    expect((found[-1][0] if found else -1) >= last, f"step {last} was committed and is lost")
    expect(len(found) >= min(count, KEEP), f"only {len(found)} checkpoints are left")
    return found


def leftovers(directory):
    """Unfinished files, and data files that no checkpoint refers to."""
    unused = {*directory.parent.rglob("*.tsf-partial"), *directory.glob("data/*.tsf")}
    for path in directory.glob("*.tsf"):
        with tsf.open(path) as file:
            unused -= {directory / tensors.location for tensors in file.tensor_lists}
    return sorted(unused)
