"""Accuracies and perplexity. Each gives a sum and a count, on the device of its arguments."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

Counts = tuple[torch.Tensor, torch.Tensor | int]
_LOGITS = WeakIdKeyDictionary()


@dataclass(frozen=True)
class Accuracy:
    """How often the largest score is the label's. Labels are indices or one-hot.

    Args:
        axis: The axis of the classes. Scores of shape (batch, time, classes) need -1.
        ignore_index: Labels with this value do not count.
    """

    axis: int = 1
    ignore_index: int = -100

    def counts(self, predictions: torch.Tensor, targets: torch.Tensor) -> Counts:
        labels = _labels(self, predictions, targets, self.axis)
        counted = labels != self.ignore_index
        return ((predictions.argmax(self.axis) == labels) & counted).sum(), counted.sum()


@dataclass(frozen=True)
class TopKAccuracy:
    """How often the label's score is among the largest.

    Args:
        k: How many of the largest count. It is clamped to the number of classes.
        axis, ignore_index: As for `Accuracy`.
    """

    k: int = 5
    axis: int = 1
    ignore_index: int = -100

    def __post_init__(self) -> None:
        if self.k < 1:
            raise ValueError(f"{self} needs a k of at least 1.")

    def counts(self, predictions: torch.Tensor, targets: torch.Tensor) -> Counts:
        labels = _labels(self, predictions, targets, self.axis)
        counted = labels != self.ignore_index
        best = predictions.topk(min(self.k, predictions.shape[self.axis]), self.axis).indices
        found = (best == labels.unsqueeze(self.axis)).any(self.axis)
        return (found & counted).sum(), counted.sum()


@dataclass(frozen=True)
class BinaryAccuracy:
    """How often `prediction >= threshold` agrees with a label of 0 or 1.

    Args:
        threshold: By default it is 0.5 for probabilities, and 0 for logits. The predictions of an
            epoch or a validation are logits if any lies outside 0 to 1, or if `supervised` gave
            them to torch's criterion for logits.
    """

    threshold: float | None = None

    def counts(self, predictions: torch.Tensor, targets: torch.Tensor) -> Counts:
        amount, count, as_probabilities, logits = self._counts(predictions, targets)
        return torch.where(logits, amount, as_probabilities), count

    def _counts(self, predictions: torch.Tensor, targets: torch.Tensor) -> tuple[Any, ...]:
        """The right ones as logits, all, the right ones as probabilities, and whether they are."""
        if predictions.squeeze().shape != targets.squeeze().shape:
            raise ValueError(
                f"{self} needs one prediction for each target, and got predictions of shape "
                f"{tuple(predictions.shape)} and targets of shape {tuple(targets.shape)}."
            )
        labels = targets.reshape(predictions.shape) >= 0.5
        thresholds = (0, 0.5) if self.threshold is None else (self.threshold,) * 2
        amount, as_probabilities = (((predictions >= one) == labels).sum() for one in thresholds)
        are_logits = ((predictions < 0) | (predictions > 1)).any() | (predictions in _LOGITS)
        return amount, labels.numel(), as_probabilities, are_logits


def mark_as_logits(predictions: object) -> None:
    """Logits that all happen to lie between 0 and 1 would pass for probabilities."""
    if isinstance(predictions, torch.Tensor):
        _LOGITS[predictions] = True


@dataclass(frozen=True)
class Perplexity:
    """e to the power of the mean cross entropy of all tokens.

    The logits must be those for the labels, and so shifted already, as `causal_lm` gives them.

    Args:
        axis, ignore_index: As for `Accuracy`.
    """

    axis: int = -1
    ignore_index: int = -100

    def counts(self, predictions: torch.Tensor, targets: torch.Tensor) -> Counts:
        labels = _labels(self, predictions, targets, self.axis).flatten().long()
        logits = predictions.movedim(self.axis, -1).reshape(len(labels), -1).float()
        total = torch.nn.functional.cross_entropy(
            logits, labels, ignore_index=self.ignore_index, reduction="sum"
        )
        return total, (labels != self.ignore_index).sum()

    def _of_mean(self, mean: float) -> float:
        return math.inf if mean > 709 else math.exp(mean)


def _labels(metric: object, scores: torch.Tensor, targets: torch.Tensor, axis: int) -> torch.Tensor:
    """The targets as class indices, in the shape of the scores without their class axis."""
    if -scores.ndim <= axis < scores.ndim:
        if scores.shape[axis] == 1:
            raise ValueError(f"{metric} got one score a sample. Use BinaryAccuracy for those.")
        shape = list(scores.shape)
        del shape[axis]
        if list(targets.shape) == shape:
            return targets
        if targets.shape == scores.shape:
            return (targets.byte() if targets.dtype == torch.bool else targets).argmax(axis)
        if targets.ndim == scores.ndim and list(targets.squeeze(axis).shape) == shape:
            return targets.squeeze(axis)
    raise ValueError(
        f"{metric} cannot match predictions of shape {tuple(scores.shape)} with targets of shape "
        f"{tuple(targets.shape)}. Set `axis` to the axis of the classes."
    )
