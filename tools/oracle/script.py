"""A set-up's objects, and the plain PyTorch loop that says what they mean, without `loops`."""

import copy
import hashlib
import random
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from .data import DATA, RESHUFFLED, Batches, Samples
from .models import OPTIMIZERS, TASKS

CLIP, DECAY = 0.5, 0.5


@dataclass
class Outcome:
    """What a run did. `samples` and `modes` are by step."""

    weights: dict
    samples: dict
    modes: dict
    numbers: list
    """For each epoch: the training loss, the validation loss and the validation's accuracy."""
    draw: float
    """Python's next random number after the run."""
    by_step: list
    """Each step's loss and learning rate, where the script itself has taken the steps."""

    @property
    def digest(self):
        parts = (one.tobytes() for one in self.weights.values())
        return hashlib.sha256(b"".join(parts)).hexdigest()


def seed(number):
    torch.manual_seed(number), np.random.seed(number), random.seed(number)


class Script:
    """It starts from the same weights under any seed, as a fine-tune does."""

    def __init__(self, set_up, rank=0, ranks=1):
        self.set_up, self.task, randomness = set_up, TASKS[set_up.task], set_up.randomness
        torch.set_default_dtype(torch.float64)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            dropout = 0.3 if "dropout" in randomness else 0
            self.model = self.task.model(set_up.backbone, self.task.outputs, dropout)
        self.optimizer = OPTIMIZERS[set_up.optimizer](self.model.trained())
        samples = Samples(set_up.samples, self.task.target, "augmentation" in randomness)
        self.loader = DATA[set_up.data](set_up, samples, rank, ranks)
        self.validation = [*Batches(Samples(14, self.task.target, False), 4)]
        self.step, self.is_observed, self.verified = 0, False, None
        self._samples, self._modes, self._by_step = defaultdict(list), {}, []
        self.model.watch = self._watch

    def _watch(self, inputs):
        if self.is_observed or not torch.is_grad_enabled():
            return
        numbers = inputs[:, 0].long()
        self._samples[self.step] += numbers.tolist()
        self._modes[self.step] = [layer.training for layer in self.model.modules()]
        for name in ("sampler", "batch_sampler"):
            if report := getattr(getattr(self.loader, name, None), "report", None):
                report(numbers)

    def noise(self):
        """A factor for the training loss."""
        draws = "numpy in the loss" in self.set_up.randomness and torch.is_grad_enabled()
        return 0.5 + np.random.random() if draws else 1

    def at_epoch_start(self, epoch):
        """What the script's own listener does."""
        if self.set_up.listener == "unfreezes" and epoch == 1:
            self.model.backbone.requires_grad_(True)
        if self.set_up.listener == "counts epochs from one":
            self.loader.dataset.set_epoch(epoch + 1)

    def start_epoch(self, epoch):
        self.model.train()
        for layer in self.model.meant_to_evaluate():
            layer.eval()
        for group in self.optimizer.param_groups:
            group["lr"] = self.optimizer.defaults["lr"] * DECAY ** (epoch * self.set_up.decays)

    def update(self, batches):
        """One step on the mean over all the batches' items. Gives their sum and their count."""
        self.optimizer.zero_grad()
        terms = []
        for batch in batches:
            mean, count, _ = self.task.plain(self.model, batch)
            terms.append((mean * self.noise(), float(count)))
        terms, self.step = [term for term in terms if term[1]], self.step + 1
        if total := sum(count for _, count in terms):
            sum(mean * (count / total) for mean, count in terms).backward()
            if self.set_up.clips:
                gradients = [one.grad for one in self.model.parameters() if one.grad is not None]
                norm = torch.nn.utils.get_total_norm(gradients)
                torch._foreach_mul_(gradients, (CLIP / norm).clamp(max=1))
            self.optimizer.step()
        summed, rate = sum(m.item() * n for m, n in terms), self.optimizer.param_groups[0]["lr"]
        self._by_step.append([summed / total if total else None, rate])
        return np.array([summed, total])

    @torch.no_grad()
    def validate(self):
        if not self.set_up.validates:
            return None, None
        self.model.eval()
        terms = [(*self.task.plain(self.model, batch), batch[1]) for batch in self.validation]
        total = sum(float(count) for _, count, _, _ in terms)
        loss = sum(mean.item() * float(count) for mean, count, _, _ in terms if count) / total
        if not self.task.is_binary:
            return loss, None
        threshold = 0.5 if self.set_up.task == "probabilities" else 0
        right = sum(int(((found >= threshold) == truth).sum()) for _, _, found, truth in terms)
        return loss, right / total

    def row(self, sums):
        with np.errstate(invalid="ignore"):
            return [float(sums[0] / sums[1]), *self.validate()]

    def outcome(self, numbers):
        weights = {name: one.numpy().copy() for name, one in self.model.state_dict().items()}
        samples = dict(self._samples)
        return Outcome(weights, samples, self._modes, numbers, random.random(), self._by_step)


def plain_loop(set_up):
    """One process stands for all ranks, with as many batches in a step as they have together."""
    script, numbers = Script(set_up), []
    if set_up.peeks:
        next(iter(script.loader))
    for epoch in range(set_up.epochs):
        if set_up.data in RESHUFFLED:
            script.loader.dataset.set_epoch(epoch)
        script.at_epoch_start(epoch)
        script.start_epoch(epoch)
        batches, sums = map(copy.deepcopy, islice(script.loader, set_up.limit)), np.zeros(2)
        while group := list(islice(batches, set_up.accumulate * set_up.ranks)):
            sums += script.update(group)
        numbers.append(script.row(sums))
    return script.outcome(numbers)
