"""Generated Transformers scripts, with the stock trainer as the oracle."""

import gc
import importlib
import random
from contextlib import nullcontext
from dataclasses import dataclass

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from .stock import Launch, Runs, part, require_same
from .transformers_script import TRAINERS, train

__all__ = ["compare", "generate", "import_libraries", "is_valid"]

_OF_SENTENCES = ("sentences", "sentences with weights in the loss")
_WITH_HIDDEN_STATE = ("DPO with a moving reference", "GRPO", "sentences with weights in the loss")


@dataclass(frozen=True)
class SetUp:
    """The defaults are the simplest script, toward which a failing one is shrunk."""

    trainer: str = "Trainer"
    ranks: int = 1
    peft: bool = False
    bfloat16: bool = False
    dropout: bool = False
    shuffles: bool = False
    stream: bool = False
    workers: int = 0
    samples: int = 16
    accumulate: int = 1
    steps: int = 7
    saves: str = "steps"
    evaluates: str = "no"
    every: int = 2
    limit: int | None = None
    loads_best: bool = False
    only_model: bool = False
    counts_tokens: bool = False
    on_save: bool = False
    """A callback reads each folder as soon as it is saved."""
    kill: int = 5
    signal: str = "SIGKILL"
    changes_class: bool = False
    """The run also goes from stock to ours and from ours to stock."""

    @property
    def host(self):
        return self.trainer


def generate(number):
    """The set-up with this number, which is the same in every process."""
    chance = random.Random(f"Transformers set-up {number}")
    trainer = chance.choice(["Trainer", "Trainer", *TRAINERS])
    while True:
        found = SetUp(
            trainer=trainer,
            ranks=chance.choice([1, 1, 1, 2]),
            peft=chance.random() < 0.3,
            bfloat16=chance.random() < 0.2,
            dropout=chance.random() < 0.6,
            shuffles=chance.random() < 0.7,
            stream=chance.random() < 0.25,
            workers=chance.choice([0, 0, 0, 0, 1, 2]),
            samples=chance.choice([12, 16, 22]),
            accumulate=chance.choice([1, 1, 2, 3]),
            steps=chance.choice([6, 7, 8]),
            saves=chance.choice(["steps", "steps", "steps", "epoch", "epoch", "best", "no"]),
            evaluates=chance.choice(["no", "steps", "steps", "epoch"]),
            every=chance.choice([1, 2, 3]),
            limit=chance.choice([None, 1, 2]),
            loads_best=chance.random() < 0.4,
            only_model=chance.random() < 0.15,
            counts_tokens=chance.random() < 0.3,
            on_save=chance.random() < 0.3,
            kill=chance.randint(1, 7),
            signal=chance.choice(["SIGKILL", "SIGKILL", "SIGTERM"]),
            changes_class=chance.random() < 0.5,
        )
        if is_valid(found):
            return found


def is_valid(s):
    """Whether the stock class accepts the set-up."""
    misfits = (
        s.kill >= s.steps,
        s.saves == "best" and s.evaluates == "no",
        s.loads_best and (s.evaluates == "no" or s.saves not in (s.evaluates, "best")),
        s.stream and (s.shuffles or s.trainer not in ("Trainer", "module", "subclass", "SFT")),
        s.peft and s.trainer in ("module", "DPO with a moving reference", *_OF_SENTENCES),
        s.counts_tokens and s.trainer in ("GRPO", *_OF_SENTENCES),
        s.changes_class and s.trainer in _WITH_HIDDEN_STATE,
    )
    return not any(misfits)


def import_libraries():
    """Once, rather than in each process."""
    libraries = ("torch._dynamo", "torch.profiler", "torchdata.stateful_dataloader")
    for name in (*libraries, "transformers.models.llama.modeling_llama"):
        importlib.import_module(name)
    get_checkpoint_conversion_mapping("llama")  # The first call compiles patterns for a second.
    gc.freeze()  # Otherwise each process would copy all objects in its first collection.


def compare(s, fault=nullcontext):
    """Our class runs inside `fault()`."""
    with Runs(train, s, fault) as runs:
        stock, ours = runs.run("stock", Launch(True)), runs.run("ours", Launch(False))
        for name in ("weights", "logs", "calls"):
            require_same(f"the {name}", part(stock, name), part(ours, name))
        files = _without_cards(runs.files("stock"))
        require_same("the files", files, _without_cards(runs.files("ours")))
        _require_same_after_a_kill(s, runs, stock, files)
        if s.changes_class:
            runs.require_both_ways(s.kill, stock, _without_cards)


def _require_same_after_a_kill(s, runs, unbroken, files):
    resumed, found = runs.killed(s.kill), _without_cards(runs.files("killed"))
    require_same("the weights after a kill", part(unbroken, "weights"), part(resumed, "weights"))
    require_same("the logs after a kill", part(unbroken, "logs"), part(resumed, "logs"))
    if s.signal == "SIGTERM" and s.trainer in ("subclass", *_OF_SENTENCES):
        # A class that loads by itself gets a folder at the signal, which counts toward the limit.
        both = files.keys() & found.keys()
        files, found = ({name: one[name] for name in sorted(both)} for one in (files, found))
    require_same("the files after a kill", files, found)


def _without_cards(files):
    """A model card names the trainer's class, and may hold times."""
    return {name: None if name.endswith("README.md") else one for name, one in files.items()}
