"""Generated Accelerate scripts, with the stock `Accelerator` as the oracle."""

import gc
import importlib
import random
from contextlib import nullcontext
from dataclasses import dataclass

from .accelerate_script import SHAPES, train
from .stock import Launch, Runs, part, require_same

__all__ = ["compare", "generate", "import_libraries", "is_valid"]


@dataclass(frozen=True)
class SetUp:
    """The defaults are the simplest script, toward which a failing one is shrunk."""

    shape: str = "counter"
    ranks: int = 1
    data: str = "fixed"
    dropout: bool = False
    samples: int = 24
    workers: int = 0
    drop_last: bool = False
    accumulate: int = 1
    evaluates: bool = False
    every: int = 2
    automatic: bool = False
    limit: int | None = None
    safe_serialization: bool = True
    background: bool = False
    split_batches: bool = False
    dispatch_batches: bool | None = None
    stateful: bool = False
    kill: int = 3
    signal: str = "SIGKILL"
    changes_class: bool = False
    """The run also goes from stock to ours and from ours to stock."""

    @property
    def host(self):
        return f"Accelerate, as in '{self.shape}'"

    @property
    def is_seeded_our_way(self):
        """A stock stateful loader draws its first epoch before it gets the seedable sampler."""
        return self.data in ("shuffled", "augmented") or (self.data == "seedable" and self.stateful)

    @property
    def is_read_by_one_rank(self):
        is_default = self.dispatch_batches is None
        return self.ranks > 1 and (self.data == "stream" if is_default else self.dispatch_batches)


def generate(number):
    """The set-up with this number, which is the same in every process."""
    chance = random.Random(f"Accelerate set-up {number}")
    shape = chance.choice(list(SHAPES))
    while True:
        found = SetUp(
            shape=shape,
            ranks=chance.choice([1, 1, 2]),
            data=chance.choice(
                ["fixed", "seedable", "seedable", "stream", "shuffled", "augmented"]
            ),
            dropout=chance.random() < 0.6,
            samples=chance.choice([24, 26, 32]),
            workers=chance.choice([0, 0, 0, 0, 1, 2]),
            drop_last=chance.random() < 0.2,
            accumulate=chance.choice([1, 1, 2, 3]),
            evaluates=chance.random() < 0.4,
            every=chance.choice([1, 2, 3]),
            automatic=chance.random() < 0.5,
            limit=chance.choice([None, None, 1, 2]),
            safe_serialization=chance.random() < 0.7,
            background=chance.random() < 0.3,
            split_batches=chance.random() < 0.25,
            dispatch_batches=chance.choice([None, None, True, False]),
            stateful=chance.random() < 0.3,
            kill=chance.randint(1, 12),
            signal=chance.choice(["SIGKILL", "SIGKILL", "SIGTERM"]),
            changes_class=chance.random() < 0.6,
        )
        if is_valid(found):
            return found


def is_valid(s):
    """Whether the stock class accepts the set-up, and the kill comes before its end."""
    batches = s.samples // (4 if s.split_batches else 4 * s.ranks)
    misfits = (
        s.kill > 3 * (batches // s.accumulate),
        s.automatic and s.shape in ("examples", "diffusers"),
        s.limit is not None and not s.automatic,
        # These count epochs by the loader's length.
        s.data == "stream" and s.shape in ("examples", "diffusers"),
        # With a stateful loader, the examples' script would skip twice under the stock class.
        s.stateful and s.shape == "examples",
        # The stock class does not restore `iteration`.
        s.changes_class and (s.shape == "iteration" or s.is_seeded_our_way),
        # The stock class loses a stateful loader's place where one rank reads for all.
        s.changes_class and s.stateful and s.is_read_by_one_rank,
        # Its folder lacks pending gradients, and its resume draws once more than an unbroken run.
        s.changes_class and s.dropout and s.accumulate > 1 and s.shape in ("examples", "counter"),
        # Nobody saves the generators of a rank that does not call `save_state`.
        s.shape == "diffusers" and s.ranks > 1 and s.dropout,
    )
    return not any(misfits)


def import_libraries():
    """Once, rather than in each process."""
    for name in ("torch._dynamo", "torch.profiler", "torchdata.stateful_dataloader"):
        importlib.import_module(name)
    gc.freeze()  # Otherwise each process would copy all objects in its first collection.


def compare(s, fault=nullcontext):
    """Our class runs inside `fault()`."""

    def with_places(files):
        return {n: _place(s, one) if "dl_state" in n else one for n, one in files.items()}

    with Runs(train, s, fault) as runs:
        stock, ours = runs.run("stock", Launch(True)), runs.run("ours", Launch(False))
        expected, files = runs.files("stock"), runs.files("ours")
        require_same("the calls", part(stock, "calls"), part(ours, "calls"))
        require_same("the files' names", list(expected), list(files))
        if not s.is_seeded_our_way:
            for name in ("logs", "weights"):
                require_same(f"the {name}", part(stock, name), part(ours, name))
            require_same("the files", with_places(expected), with_places(files))
        resumed = runs.killed(s.kill)
        for whole, rest in zip(part(ours, "logs"), part(resumed, "logs"), strict=True):
            require_same("the logs after a kill", whole[len(whole) - len(rest) :], rest)
        require_same("the weights after a kill", part(ours, "weights"), part(resumed, "weights"))
        # The script's own files stay, of a folder whose background save the kill has cut off.
        found = {name: one for name, one in runs.files("killed").items() if ".torn" not in name}
        require_same("the files after a kill", with_places(files), with_places(found))
        if s.changes_class:
            runs.require_both_ways(s.kill, stock, with_places)


def _place(s, state):
    """The batches that a stateful loader's state has read. It has several ways to say so."""
    if s.is_read_by_one_rank:
        return None  # Each rank writes its own count to the one file.
    if state["_iterator_finished"]:
        return "all"
    if s.workers:
        return state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"]
    return state["_num_yielded"]
