"""Running one set-up under Lightning's own trainer and under ours, unbroken and killed."""

import gc
import importlib
import logging
import os
import random
import signal
import tempfile
import warnings
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial

import loops

from .checks import pattern, require, start
from .data import ADAPTIVE, DIVIDED, WITH_WORKERS
from .lightning_script import CALLBACKS, LOADERS, OPTIONS, SCHEDULERS, run
from .models import OPTIMIZERS
from .script import seed

__all__ = ["SetUp", "compare", "generate", "import_libraries", "is_valid"]

_SEEDS = (1, None, 1, 2)
"""None goes on from where the run before has left the generators."""
_RANDOMNESS = ("dropout", "shuffle", "own generator", "augmentation")
_BACKBONES = ("plain", "batch norm", "tied", "partly frozen pretrained", "with metrics")
_SIZED = {"loader", "loader with epochs", "stateful loader", "rotating sampler", *ADAPTIVE}
_FINDERS = {"batch size finder", "rate finder", "rate finder in training"}
_REWRITE_THE_MODEL = {name for name in CALLBACKS if "swa" in name or "pruning" in name}
_REWRITE_THE_MODEL |= {"backbone finetuning", "unfreezing", "averaging by epoch", "ema"}
_SAVERS = {"the best two", "every second step", "one name"}


@dataclass(frozen=True)
class SetUp:
    """The defaults are the simplest script, toward which a failing one is shrunk."""

    host: str = "lightning"
    backbone: str = "plain"
    task: str = "regression"
    data: str = "loader"
    optimizer: str = "sgd"
    scheduler: str | None = None
    samples: int = 16
    batch_size: int = 4
    epochs: int = 3
    workers: int = 0
    accumulate: int = 1
    validates: bool = False
    checkpoints: bool = False
    callbacks: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    has_save_hook: bool = False
    tunes: bool = False
    """The tuner looks for a learning rate first."""
    asks_for_last: bool = False
    drops: bool = False
    """Dropout on fixed data, whose masks must be the stock trainer's."""
    randomness: tuple[str, ...] = ()
    launch: str | None = None
    kill: float = 0.5
    """The share of the batches after which the run is killed."""
    signal: str = "SIGKILL"
    save_every: int = 1
    background: bool = False

    @property
    def ranks(self):
        return 2 if self.launch else 1


def generate(number):
    """The set-up with this number, which is the same in every process."""
    chance = random.Random(f"lightning set-up {number}")

    def some(choices, *counts):
        return tuple(chance.sample(list(choices), chance.choice(counts)))

    while True:
        found = SetUp(
            backbone=chance.choice(_BACKBONES),
            task=chance.choice(["regression", "logits"]),
            data=chance.choice([*LOADERS, *["loader", "stateful loader"] * 2]),
            optimizer=chance.choice(list(OPTIMIZERS)),
            scheduler=chance.choice([None, *SCHEDULERS, "over the whole run"]),
            samples=chance.choice([16, 22, 24]),
            epochs=chance.choice([2, 3, 4]),
            workers=chance.choice([0] * 8 + [1, 2]),
            accumulate=chance.choice([1, 1, 2, 3]),
            validates=chance.random() < 0.6,
            checkpoints=chance.random() < 0.5,
            callbacks=some(CALLBACKS, 0, 1, 1, 2),
            options=some(OPTIONS, 0, 1, 1, 2),
            has_save_hook=chance.random() < 0.3,
            tunes=chance.random() < 0.1,
            asks_for_last=chance.random() < 0.2,
            drops=chance.random() < 0.4,
            randomness=some(_RANDOMNESS, 0, 0, 0, 1, 2),
            launch="torchrun" if chance.random() < 0.15 else None,
            kill=round(chance.random(), 2),
            signal=chance.choice(["SIGKILL", "SIGKILL", "SIGTERM"]),
            save_every=chance.choice([1, 2, 3, 5, 100]),
            background=chance.random() < 0.5,
        )
        if is_valid(found):
            return found


def is_valid(s):
    """Whether the kinds fit together, so that the stock trainer runs them."""
    chosen, options, randomness = set(s.callbacks), set(s.options), set(s.randomness)
    searches = s.tunes or chosen & _FINDERS
    has_swa = any("swa" in name for name in chosen)
    misfits = (
        s.workers and s.data not in {*WITH_WORKERS, "stateful loader"},
        "shuffle" in randomness and s.data not in ("loader", "stateful loader"),
        "own generator" in randomness and s.data != "loader",
        s.data in DIVIDED and not s.launch,
        s.data == "endless stream" and ("limited epochs" not in options or searches),
        # Lightning reads one batch ahead, and so trains on a buffer that has been refilled.
        s.data.startswith("refilled"),
        s.data.startswith("list"),  # Lightning takes a list for several loaders.
        s.data not in _SIZED and (has_swa or "batch size finder" in chosen),
        "spike detection" in chosen and searches,  # Stock cannot load that callback's state.
        # Stock's lottery ticket puts float32 weights back.
        any("pruning" in name for name in chosen) and options & {"double precision", "bfloat16"},
        s.tunes and "TensorBoard" in options,  # A restart's search opens a version of its own.
        "overfitting" in options and s.data != "loader",
        len(chosen & (_FINDERS | _REWRITE_THE_MODEL)) + s.tunes > 1,
        len(chosen & _SAVERS) > 1 or {"progress bar", "rich progress bar"} <= chosen,
        searches and (s.launch or s.asks_for_last or s.scheduler == "plateau"),
        "scheduled accumulation" in chosen and (s.accumulate > 1 or searches or has_swa),
        chosen & {"backbone finetuning", "unfreezing"} and (s.launch or s.scheduler),
        "barebones" in options and (chosen or s.scheduler == "plateau" or len(options) > 1),
        len([name for name in options if "valid" in name or "limit" in name or "overf" in name])
        > 1,
        s.launch and (s.data in (*ADAPTIVE, "rotating sampler") or s.workers),
    )
    return not any(misfits)


def import_libraries():
    """Once, rather than in each process."""
    for name in ("datasets", "s3fs", "torch._dynamo", "torch.utils.tensorboard"):
        importlib.import_module(name)
    with tempfile.TemporaryDirectory() as root:
        _quietly(SetUp(checkpoints=True), root, stock=True)  # Lightning imports more as it goes.
    gc.freeze()  # A collection in each process would copy all of this one's memory.


def compare(s):
    """Raises a `Disagreement` unless our trainer does what the stock one does."""
    seeds = _SEEDS if s.randomness else _SEEDS[:1]
    with tempfile.TemporaryDirectory() as root:
        stock, ours = (
            start(s.launch, partial(_runs, s, seeds, f"{root}/{name}", name == "stock"))
            for name in ("stock", "ours")
        )
        for expected, found in zip(stock, ours, strict=True):
            _require_as_stock(s, expected, found)
        _require_same_after_a_kill(s, f"{root}/killed", [runs[0] for runs in ours])


def _require_as_stock(s, stock, ours):
    expected, found = (pattern([one.digest for one in runs]) for runs in (stock, ours))
    require(found == expected, f"the runs' digests under seeds {_SEEDS}", expected, found)
    if not set(s.randomness) - {"dropout"}:
        names = ("samples", "hooks", "saves", "digest", "logs", "files", "callbacks")
        require_same(stock[0], ours[0], names)
    elif not (s.tunes or set(s.callbacks) & _FINDERS):  # A search ends when its loss rises.
        require_same(stock[0], ours[0], ("hooks", "saves"))


def require_same(one, other, names, when=""):
    for name in names:
        expected, found = _first_difference(getattr(one, name), getattr(other, name))
        require(expected == found, f"the {name}{when}", expected, found)


def require_same_end(unbroken, resumed):
    """What a run that was stopped must have in common with an unbroken one."""
    require_same(
        unbroken, resumed, ("digest", "logs", "files", "callbacks", "draw"), " after a kill"
    )
    require(resumed.verified is not False, "the verdict", None, False)


def _first_difference(one, other):
    if isinstance(one, list) and isinstance(other, list):
        one, other = dict(enumerate(one)), dict(enumerate(other))
    if isinstance(one, dict) and isinstance(other, dict):
        for key in one | other:
            if one.get(key) != other.get(key):
                return tuple(
                    (key, part) for part in _first_difference(one.get(key), other.get(key))
                )
    return one, other


def _require_same_after_a_kill(s, root, unbroken):
    ends = [call for call in unbroken[0].hooks if call[0] == "on_train_batch_end"]
    last = int(s.kill * (len(ends) - 1))

    def kill(number):
        if number == last:
            os.killpg(0, getattr(signal, s.signal))

    def work(after_batch, rank):
        seed(_SEEDS[0])
        return _quietly(s, root, after_batch=after_batch)

    require(start(s.launch, partial(work, kill)) is None, "the kill", last, "no stop")
    resumed = start(s.launch, partial(work, lambda number: None))
    for before, after in zip(unbroken, resumed, strict=True):
        require_same_end(before, after)


def _runs(s, seeds, root, stock, rank):
    outcomes = []
    for turn, number in enumerate(seeds):
        if number is not None:
            seed(number)
        outcomes.append(_quietly(s, f"{root}-{turn}", stock=stock))
    return outcomes


def _quietly(s, root, **options):
    logging.disable(logging.ERROR)
    with (
        open(os.devnull, "w") as out,
        redirect_stdout(out),
        warnings.catch_warnings(record=True) as said,
    ):
        warnings.simplefilter("always", loops.Notice)
        outcome = run(s, root, **options)
    notices = [str(one.message) for one in said if one.category is loops.Notice]
    require(not notices, "a false alarm", None, notices)
    return outcome
