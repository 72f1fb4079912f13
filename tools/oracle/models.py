"""The models, losses and optimizers that set-ups combine.

Each batch is a pair of sample numbers and targets, so a model's input tells which samples it saw.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, CLASSES, TIME, MOST_SAMPLES = 6, 40, 5, 40

OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.05),
    "momentum": partial(torch.optim.SGD, lr=0.02, momentum=0.9, weight_decay=0.01),
    "adamw": partial(torch.optim.AdamW, lr=0.01, eps=1e-4),
    "rmsprop": partial(torch.optim.RMSprop, lr=0.003, eps=1e-4),
    "adagrad": partial(torch.optim.Adagrad, lr=0.03, eps=1e-4),
}


def _layers(dropout, *, norm=False):
    middle = [nn.BatchNorm1d(WIDTH)] if norm else []
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *middle, nn.Tanh(), nn.Dropout(dropout))


def _tied(dropout):
    first, second = _layers(dropout), _layers(dropout)
    second[0].weight = first[0].weight
    return nn.Sequential(first, second)


def _partly_frozen(dropout):
    return nn.Sequential(_layers(0, norm=True).requires_grad_(False), _layers(dropout)).eval()


def _made_for_inference(dropout):
    class Taught(nn.Module):
        def __init__(self):
            super().__init__()
            with torch.inference_mode():
                self.teacher = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
            self.student = _layers(dropout)

        def forward(self, x):
            return self.student(x) + self.teacher(x.detach())

    return Taught()


def _with_metrics(dropout):
    from torchmetrics import MeanSquaredError, MetricCollection

    layers = _layers(dropout)
    layers[0].scores = MetricCollection([MeanSquaredError()])
    return layers


BACKBONES = {
    "plain": _layers,
    "batch norm": partial(_layers, norm=True),
    "tied": _tied,
    "pretrained": lambda dropout: _layers(dropout, norm=True).eval(),
    "pretrained without norms": lambda dropout: _layers(dropout).eval(),
    "frozen pretrained": lambda dropout: _layers(dropout, norm=True).eval().requires_grad_(False),
    "partly frozen pretrained": _partly_frozen,
    "outside the optimizer": lambda dropout: _layers(dropout, norm=True).eval(),
    "with a teacher": _made_for_inference,
    "with metrics": _with_metrics,
}
WITH_LIVE_NORMS = ("batch norm", "pretrained")


class Model(nn.Module):
    """Gives a vector for each of a sample's positions."""

    def __init__(self, kind, outputs, dropout):
        super().__init__()
        self.kind, self.watch = kind, None
        self.register_buffer("table", torch.randn(MOST_SAMPLES, WIDTH))
        self.backbone = BACKBONES[kind](dropout)
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(WIDTH, outputs)

    def trained(self):
        return (self.head if self.kind == "outside the optimizer" else self).parameters()

    def meant_to_evaluate(self):
        """The layers that a plain loop puts back in evaluation mode after `train()`."""
        if self.kind == "partly frozen pretrained":
            return [self.backbone[0]]
        is_frozen = self.kind == "frozen pretrained" and not self.backbone[0].weight.requires_grad
        return [self.backbone] if is_frozen or self.kind == "outside the optimizer" else []

    def forward(self, numbers):
        if self.watch is not None:
            self.watch(numbers)
        inputs = self.table[numbers.long()] + numbers.frac()[..., None]
        return self._scores(inputs)

    def _scores(self, inputs):
        with torch.set_grad_enabled(
            torch.is_grad_enabled() and self.kind != "outside the optimizer"
        ):
            features = self.backbone(inputs.flatten(0, 1))
        return self.head(self.dropout(features)).unflatten(0, inputs.shape[:2])


class Probabilities(Model):
    def forward(self, numbers):
        return super().forward(numbers).sigmoid()


class LanguageModel(Model):
    def forward(self, input_ids):
        return super().forward(input_ids.double())


class ShiftsItsLabels(LanguageModel):
    """As most of Transformers' decoders do."""

    def forward(self, input_ids, labels=None):
        logits = super().forward(input_ids)
        return {"logits": logits, "loss": None if labels is None else self.loss(logits, labels)}

    def loss(self, logits, labels):
        return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])


class TakesShiftedLabels(ShiftsItsLabels):
    """As BART's family does."""

    def loss(self, logits, labels):
        return F.cross_entropy(logits.transpose(1, 2), labels)


@dataclass(frozen=True)
class Task:
    """What is learned. `plain` gives a batch's mean loss, its count of items and the outputs."""

    model: type[Model]
    outputs: int
    target: Callable
    plain: Callable
    criterion: Callable | None = None
    """For `supervised`."""
    is_binary: bool = False


def positions(number):
    """The input of a sample, whose first entry is its number."""
    return (number + torch.arange(TIME, dtype=torch.float64) * (1 + number % 3)) % MOST_SAMPLES


def _padded(number):
    """Samples 4 to 7 are all padding, so that a batch can have no target at all."""
    length = 0 if 4 <= number < 8 else 2 + number * 7 % (TIME - 1)
    return positions(number).long().masked_fill(torch.arange(TIME) >= length, -100)


def _supervised(model, outputs, target, criterion, count, **more):
    def plain(model, batch):
        found = model(batch[0])
        return criterion(found, batch[1]), count(batch[1]), found

    return Task(model, outputs, target, plain, criterion, **more)


def _tokens(logits, targets, **options):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), **options)


def _class_weights():
    return torch.arange(CLASSES, dtype=torch.float64) % 4 + 0.5


def _masked(model, batch):
    mask = batch[1] >= 0
    errors = (model(batch[0])[..., 0] - batch[1] / CLASSES).square()
    return (errors * mask).sum() / mask.sum(), mask.sum(), None


def _next_token(model, batch):
    found = model(batch[0].long())
    logits, targets = found["logits"] if isinstance(found, dict) else found, batch[1][:, 1:]
    return _tokens(logits[:, :-1], targets), (targets >= 0).sum(), None


def _binary(model, criterion):
    def target(number):
        return (positions(number)[:, None] % 5 == 0).double()

    return _supervised(model, 1, target, criterion, torch.numel, is_binary=True)


TASKS = {
    "regression": _supervised(
        Model, 1, lambda number: positions(number)[:, None].sin(), F.mse_loss, torch.numel
    ),
    "padded": _supervised(Model, CLASSES, _padded, _tokens, lambda targets: (targets >= 0).sum()),
    "weighted classes": _supervised(
        Model,
        CLASSES,
        lambda number: positions(number).long(),
        lambda logits, targets: _tokens(logits, targets, weight=_class_weights()),
        lambda targets: _class_weights()[targets].sum(),
    ),
    "masked": Task(Model, 1, _padded, _masked),
    "logits": _binary(Model, nn.BCEWithLogitsLoss()),
    "probabilities": _binary(Probabilities, nn.BCELoss()),
    "language": Task(LanguageModel, CLASSES, _padded, _next_token),
    "language that shifts": Task(ShiftsItsLabels, CLASSES, _padded, _next_token),
    "language that does not shift": Task(TakesShiftedLabels, CLASSES, _padded, _next_token),
}
