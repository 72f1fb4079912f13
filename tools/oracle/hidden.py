"""Generated scripts with state that they do not name, and whether a kill gets a true verdict."""

import os
import random
import signal
import tempfile
import time
import warnings
from collections import Counter
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import torch

import loops

from . import set_ups
from .checks import require, start
from .hosts import under_fit
from .plain import import_libraries
from .script import Script, seed
from .stock import comparable

__all__ = ["compare", "generate", "import_libraries", "is_valid", "verdicts"]

verdicts = Counter()
"""How the resumes so far have ended."""


class Scale(torch.nn.Module):
    """Multiplies the head's output in training. `advance` changes it, and gives the factor."""

    def __init__(self, advance, **attributes):
        super().__init__()
        self.register_buffer("running", torch.ones(()), persistent=False)
        self.advance = advance
        vars(self).update(attributes)

    def forward(self, output):
        return output * self.advance(self, output.detach()) if torch.is_grad_enabled() else output


def _counts(holder, output):
    holder.calls += 1
    return 1 + holder.calls / 50


def _follows(holder, output):
    holder.running = 0.9 * holder.running + 0.1 * output.abs().mean()
    return 1 / holder.running


def _draws(holder, output):
    return 0.5 + holder.generator.random()


def _queues(holder, output):
    holder.queue = [*(holder.queue or [])[-2:], output.mean()]
    return 1 + sum(holder.queue).tanh() / 4


def _averages(holder, output):
    holder.average.lerp_(output.mean(), 0.1)
    return 1


def _logs(holder, output):
    holder.log.append(output.mean().item())
    return 1


def _times(holder, output):
    holder.last = time.time()
    return 1


# What each kind does, the attributes that it starts with, and the one that is a result of the run.
KINDS = {
    "counter": (_counts, lambda: {"calls": 0}, None),
    "buffer that is not persistent": (_follows, dict, None),
    "generator": (_draws, lambda: {"generator": np.random.default_rng(0)}, None),
    "queue": (_queues, lambda: {"queue": None}, None),
    "average": (_averages, lambda: {"average": torch.zeros(())}, "average"),
    "log": (_logs, lambda: {"log": []}, None),
    "clock": (_times, lambda: {"last": 0.0}, None),
}
PLACES = ("module", "hook", "closure")


class Hook:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, module, inputs, output):
        return self.scale(output)


@dataclass(frozen=True)
class SetUp(set_ups.SetUp):
    hidden: str = "counter"
    place: str = "module"


def generate(number):
    chance = random.Random(f"hidden state {number}")
    while True:
        plain = set_ups.generate(chance.randrange(1 << 30))
        hidden = {"hidden": chance.choice(list(KINDS)), "place": chance.choice(PLACES)}
        found = SetUp(**asdict(plain) | hidden | {"save_every": chance.choice([1, 2, 3, 4])})
        if is_valid(found) and (not found.launch or chance.random() < 0.2):
            return found


def is_valid(s):
    # An observer with gradients would advance the state too.
    return set_ups.is_valid(s) and s.host == "fit" and s.listener != "takes gradients"


def compare(s):
    unbroken = start(s.launch, partial(_run, s, None, None))
    step = 1 + int(s.kill * unbroken[0]["last step"])
    with tempfile.TemporaryDirectory() as directory:
        stopped = start(s.launch, partial(_run, s, directory, step))
        require(stopped is None, "the kill", step, "no stop")
        resumed = start(s.launch, partial(_run, s, directory, None))
    is_same = [one["end"] for one in unbroken] == [one["end"] for one in resumed]
    verdict = resumed[0]["verified"]
    verdicts[f"ended on {'the same' if is_same else 'other'} bits with the verdict {verdict}"] += 1
    require(is_same or s.place == "closure", "the bits after a kill", "the same", "others")
    require(is_same or verdict is not True, "the verdict", "no 'verified' on other bits", verdict)
    require(not is_same or verdict is not False, "a false alarm", None, resumed[0]["notices"])


def _run(s, directory, kill_at, rank):
    def after_step(step):
        if step == kill_at:
            os.killpg(0, getattr(signal, s.signal))

    seed(1)
    script, (advance, attributes, result) = Script(s, rank, s.ranks), KINDS[s.hidden]
    scale, model = Scale(advance, **attributes()), script.model
    if s.place == "module":
        model.head = torch.nn.Sequential(model.head, scale)
    else:
        closure = lambda module, inputs, output: scale(output)  # noqa: E731
        model.head.register_forward_hook(Hook(scale) if s.place == "hook" else closure)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", loops.Notice)
        outcome = script.outcome(under_fit(script, directory, after_step))
    return {
        "end": [outcome.digest, result and comparable(getattr(scale, result))],
        "last step": max(outcome.samples, default=0),
        "verified": script.verified,
        "notices": [str(one.message) for one in said],
    }
