"""Metrics of predictions, their running totals, and recorded measurements.

A metric is one of three things:

- a value with `counts(predictions, targets)`, which returns a sum and what to divide it by;
- a torchmetrics object;
- a function of `(predictions, targets)` that returns the batch's mean.
"""

from loops.metrics.accumulators import Accumulators
from loops.metrics.accuracy import Accuracy, BinaryAccuracy, Perplexity, TopKAccuracy
from loops.metrics.records import Record, Recorder

__all__ = [
    "Accumulators",
    "Accuracy",
    "BinaryAccuracy",
    "Perplexity",
    "Record",
    "Recorder",
    "TopKAccuracy",
]
