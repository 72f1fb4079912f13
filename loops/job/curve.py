"""A job's curve: by step, and with a row for each pass and for each validation that is logged."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from loops.runtime.ranks import RankGroup
from loops.runtime.readback import Request, numbers, request_for_numbers
from loops.snapshots.curve import StepCurve
from loops.snapshots.scores import OF_A_VALIDATION, scores_in
from tensorstore_fmt.internal import Row

_OF_TRAINING = re.compile(r"^train(ing)?[_/]|^(?=loss$)")


class Curve(StepCurve):
    """Its rows are rank 0's, and their values stay on their device until a snapshot is taken.

    `marks` gives what changes with the weights. An epoch's last step stays open while `is_open`,
    for what the script logs after the pass.
    """

    losses: Any
    """The sum and the count of the steps' losses for each row, and for the row to come."""
    _unread: list[tuple[Row, dict[str, Any], dict[str, Any]]]
    """Rows that are yet to be entered, with their training values and their scores."""

    def __init__(self, marks: Callable[[], object], is_open: Callable[[], bool]) -> None:
        super().__init__()
        self._marks, self._is_open = marks, is_open
        self.load_rows((), np.zeros((2, 1)))

    def add_row(self, epoch: int, step: int, logged: Mapping[str, Any], *, ends: bool) -> None:
        """In a step only a validation's names count. After a pass, those beside them do too."""
        scores = {name: one for name, one in logged.items() if OF_A_VALIDATION.search(name)}
        rest = {name: one for name, one in logged.items() if ends and name not in scores}
        if scores:
            scores |= {name: rest.pop(name) for name in [*rest] if not _OF_TRAINING.match(name)}
            self._scored = self._marks()
        training = {_OF_TRAINING.sub("", name): one for name, one in rest.items()}
        self._unread.append(
            (Row(epoch, None, step=step, ends_epoch=ends), training, scores_in(scores))
        )

    def request_for_rows(self) -> Request:
        return request_for_numbers(self._unread_values())

    def _unread_values(self) -> list[Any]:
        return [one for _, a, b in self._unread for one in (*a.values(), *b.values())]

    def rows_at(self, step: int, ranks: RankGroup) -> list[Row]:
        """Those of a snapshot of this step. All ranks must call this together."""
        values = iter(numbers(self._unread_values()))
        read = [
            (row, {k: next(values) for k in training}, {k: next(values) for k in scores})
            for row, training, scores in self._unread
        ]
        read, is_stale = ranks.broadcast((read, self._scored != self._marks()))
        self._unread = []
        for row, training, scores in read:
            self._enter_row(row, training, scores)
        last = self._rows[-1] if self._rows else None
        if is_stale and last and last.step == step and _has_a_score(last):
            # The script has changed the weights since, so the score is not theirs.
            self._rows.append(Row(last.epoch, None, step=step, ends_epoch=False))
        self.state_at(step, ranks)
        for number, (total, count) in enumerate(self.losses.T[:-1].tolist()):
            row = self._rows[number]
            if count and row.training_loss is None and (row.step or 0) <= self._step:
                self._rows[number] = replace(row, training_loss=total / count)
        return list(self._rows)

    def _enter_row(self, row: Row, training: dict[str, float], scores: dict[str, float]) -> None:
        if not self._rows or (self._rows[-1].epoch, self._rows[-1].step) != (row.epoch, row.step):
            self._rows.append(row)
        old = self._rows[-1]
        self._rows[-1] = replace(
            old,
            ends_epoch=old.ends_epoch or row.ends_epoch,
            training_loss=training.pop("loss", old.training_loss),
            validation_loss=scores.pop("loss", old.validation_loss),
            training_metrics={**old.training_metrics, **training},
            validation_metrics={**old.validation_metrics, **scores},
        )

    def state_at(self, step: int, ranks: RankGroup) -> dict[str, Any]:
        return super().state_at(step - self._is_open(), ranks)

    def _enter(self, means: Mapping[str, Any], last: int) -> None:
        missing = len(self._rows) + 1 - self.losses.shape[1]
        self.losses = np.pad(self.losses, [(0, 0), (0, missing)])
        if "loss" in means:
            steps, losses = means["loss"]
            index = np.searchsorted([row.step or 0 for row in self._rows], steps)
            np.add.at(self.losses[0], index, losses)
            np.add.at(self.losses[1], index, 1)
        super()._enter(means, last)

    def load_rows(self, rows: Sequence[Row], losses: Any) -> None:
        """Call this once the weights are restored."""
        self._rows, self._scored = list(rows), self._marks()
        self.losses, self._unread = np.array(losses), []


def _has_a_score(row: Row) -> bool:
    return row.validation_loss is not None or bool(row.validation_metrics)
