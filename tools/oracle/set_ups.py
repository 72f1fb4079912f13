"""The seeded generator: which kinds of model, data, optimizer and listener a script combines."""

import math
import random
from dataclasses import dataclass

from .data import ADAPTIVE, DATA, DIVIDED, WITH_WORKERS
from .models import BACKBONES, OPTIMIZERS, TASKS, WITH_LIVE_NORMS

OBSERVERS = ("samples in evaluation mode", "samples in training mode", "takes gradients")
LISTENERS = (*OBSERVERS, "unfreezes", "counts epochs from one")
RANDOMNESS = ("dropout", "shuffle", "own generator", "augmentation", "numpy in the loss")
ENDINGS = ("last", "best", "ema", "average")
LAUNCHES = ("group", "torchrun", "variables")


@dataclass(frozen=True)
class SetUp:
    """The defaults are the simplest script, toward which a failing one is shrunk."""

    host: str = "fit"
    backbone: str = "plain"
    task: str = "regression"
    data: str = "loader"
    optimizer: str = "sgd"
    samples: int = 24
    batch_size: int = 4
    epochs: int = 3
    workers: int = 0
    accumulate: int = 1
    clips: bool = False
    decays: bool = False
    validates: bool = False
    listener: str | None = None
    randomness: tuple[str, ...] = ()
    launch: str | None = None
    """How two ranks meet. Without it there is one process."""
    limit: int | None = None
    """A loop of one's own leaves each pass after so many batches."""
    peeks: bool = False
    """A loop of one's own looks at one batch before it begins."""
    kill: float = 0.5
    """The share of the steps after which the run is killed."""
    signal: str = "SIGKILL"
    save_every: int = 1
    ending: str = "last"
    """The weights that `fit` is to end with, in the run whose reports are checked."""

    @property
    def ranks(self):
        return 2 if self.launch else 1


def generate(number):
    """The set-up with this number, which is the same in every process."""
    chance = random.Random(f"set-up {number}")

    def sometimes(share, choices, otherwise=None):
        return chance.choice(list(choices)) if chance.random() < share else otherwise

    # The tests know the first set-ups by their numbers.
    is_a_job = number >= 100 and number % 4 == 0
    while True:
        found = SetUp(
            host="job" if is_a_job else sometimes(0.25, ["own loop"], "fit"),
            backbone=chance.choice(list(BACKBONES)),
            task=chance.choice(list(TASKS)),
            data=chance.choice(list(DATA)),
            optimizer=chance.choice(list(OPTIMIZERS)),
            samples=chance.choice([16, 24, 26, 30]),
            batch_size=chance.choice([2, 4]),
            epochs=chance.choice([2, 3, 4]),
            workers=sometimes(0.2, [1, 2], 0),
            accumulate=sometimes(0.5, [2, 3, 4], 1),
            clips=chance.random() < 0.3,
            decays=chance.random() < 0.3,
            validates=chance.random() < 0.5,
            listener=sometimes(0.5, LISTENERS),
            randomness=tuple(chance.sample(RANDOMNESS, sometimes(0.45, [1, 1, 2], 0))),
            launch=sometimes(0.45, LAUNCHES),
            limit=sometimes(0.3, [2, 3]),
            peeks=chance.random() < 0.1,
            kill=round(chance.random(), 2),
            signal=sometimes(0.3, ["SIGTERM"], "SIGKILL"),
            save_every=chance.choice([1, 1, 2, 3]),
            ending=ENDINGS[number % len(ENDINGS)],
        )
        if is_valid(found):
            return found


def is_valid(s):
    """Whether the kinds fit together, and a plain loop says what the outcome must be."""
    is_own = s.host == "own loop"
    shuffles = {"shuffle", "own generator"} & set(s.randomness)
    misfits = (
        is_own and (s.launch or s.accumulate > 1 or s.listener in OBSERVERS),
        s.host == "job" and (s.launch or s.listener in OBSERVERS),
        s.host == "fit" and (s.limit or s.peeks),
        s.workers and s.data not in WITH_WORKERS,
        shuffles and s.data not in ("loader", "loader with epochs"),
        "augmentation" in s.randomness and s.data in ("list", "list of one rank"),
        s.listener == "unfreezes" and (s.backbone != "frozen pretrained" or s.launch),
        s.listener == "counts epochs from one" and s.data != "loader with epochs",
        s.data in DIVIDED and not s.launch,
        # DDP hangs on lists of two lengths, and `fit` refuses them.
        s.data == "list of one rank" and math.ceil(s.samples / s.batch_size) % 2,
        s.launch and s.backbone == "outside the optimizer",  # DDP waits for its gradients.
        # One process stands for the ranks, which it cannot where each has a state of its own.
        s.launch and (s.data in ADAPTIVE or s.backbone in WITH_LIVE_NORMS or s.workers > 1),
    )
    return not any(misfits)
