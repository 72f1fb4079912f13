"""A Lightning run's learning curve: its losses, its validations' scores and its best steps."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from loops.machine.transitions import best_of
from loops.snapshots.scores import scores_in
from loops.snapshots.snapshotter import Snapshotter
from tensorstore_fmt.internal import RankedStep, Row


class Curve:
    """Has a row for each validation and epoch, and adds each step to the host's curve by step."""

    def __init__(self, trainer: Any, snapshotter: Snapshotter, rows: list[Row]) -> None:
        self._trainer, self._snapshotter, self.rows = trainer, snapshotter, rows
        self._losses: list[Any] = [0.0, 0]
        """The epoch's sum and count."""
        self._losses_before = self._step = 0
        self._scores: dict[str, float] = {}
        """What the validation that has just ended has logged on this rank."""
        self._marks: list[Any] = []
        self._best: tuple[RankedStep, ...] = ()

    @property
    def best_steps(self) -> list[int]:
        """Best first. A snapshot of release 1.1 has no step for its best score, which gets -1."""
        return [one.step for one in self._best]

    def before_batch(self) -> None:
        self._losses_before, self._step = self._losses[1], self._trainer.global_step + 1
        # A module without an optimizer gets a stand-in, which has no groups.
        for group in [group for one in self._trainer.optimizers for group in one.param_groups][:1]:
            self._snapshotter.host.curve.add(self._step, {"learning_rate": group.get("lr")})

    def add_loss(self, loss: torch.Tensor) -> None:
        trainer = self._trainer
        is_divided = trainer.lightning_module.automatic_optimization
        scale = trainer.accumulate_grad_batches if is_divided else 1
        loss = loss.detach().float().mean() * scale
        self._losses = [self._losses[0] + loss, self._losses[1] + 1]
        self._snapshotter.host.curve.add(self._step, {"loss": loss})

    def after_training_step(self, outputs: Any) -> None:
        """A batch may have no backward pass that Lightning knows of, as in SWA's last epoch."""
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        if self._losses[1] == self._losses_before and isinstance(loss, torch.Tensor):
            self.add_loss(loss)

    def before_hooks(self) -> None:
        """A score is no longer that of the weights if the hooks that follow change them."""
        self._marks = _marks_of(self._trainer.lightning_module)

    def _has_other_weights(self) -> bool:
        return self._marks != _marks_of(self._trainer.lightning_module)

    def note_scores(self, logged: Mapping[str, Any]) -> None:
        """Keep what a validation has logged, without the twins of `on_step=True`."""
        twins = {f"{name}_{kind}" for name in logged for kind in ("step", "epoch")}
        numbers = {n: float(v) for n, v in logged.items() if n not in twins and v.numel() == 1}
        self._scores = scores_in(numbers)

    def after_validation(self) -> None:
        """Enter rank 0's scores."""
        trainer, own, self._scores = self._trainer, self._scores, {}
        values, is_stale = self._snapshotter.ranks.broadcast((own, self._has_other_weights()))
        if values:
            row = Row(trainer.current_epoch, None, step=trainer.global_step, ends_epoch=False)
            loss = values.pop("loss", None)
            scored = replace(row, validation_loss=loss, validation_metrics=values)
            self.rows = [*self.rows, scored, *[row] * is_stale]

    def after_epoch(self, epoch: int, *, has_averaged: bool) -> None:
        """Enter the mean loss, in the row of the last validation if that was of these weights."""
        (total, count), self._losses = self._losses, [0.0, 0]
        is_stale = self._has_other_weights() or has_averaged
        total, count, stale = self._snapshotter.ranks.sum(float(total), count, is_stale)
        if count:
            rows, row = self.rows, Row(epoch, None, step=self._trainer.global_step)
            is_scored = bool(rows) and (rows[-1].epoch, rows[-1].step) == (row.epoch, row.step)
            if is_scored and not stale:
                *rows, row = rows
            self.rows = [*rows, replace(row, training_loss=total / count, ends_epoch=True)]

    def rank(self, judge: Any, trainer: Any, current: Any = None) -> Any:
        """Note each value that the checkpoint callback judges, as rank 0 has it."""
        value = self._snapshotter.ranks.broadcast(math.nan if current is None else float(current))
        if math.isfinite(value):
            sign = 1 if trainer.checkpoint_callback.mode == "min" else -1
            steps = (*self._best, RankedStep(trainer.global_step, value))
            self._best = best_of(steps, sign, self._snapshotter.options.keep_best)
        return judge(trainer, current)

    def state_dict(self) -> dict[str, Any]:
        """The entries of a rank's record. The rows are in the snapshot's `loop`."""
        return {
            "losses": self._losses,
            "best": self._best[0].value if self._best else None,
            **({"best_steps": [(one.step, one.value) for one in self._best]} if self._best else {}),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._losses = saved["losses"]
        alone = [] if saved["best"] is None else [(-1, saved["best"])]
        self._best = tuple(RankedStep(*one) for one in saved.get("best_steps", alone))


def _marks_of(module: Any) -> list[Any]:
    """What changes when a hook writes to a parameter or replaces a tensor, as pruning does."""
    written = [(id(one), one._version) for one in module.parameters()]
    # A buffer that is written in place is mostly a counter.
    return [*written, *map(id, module.buffers())]
