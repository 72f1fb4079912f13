"""What `self.log` was given: a validation's scores, and the running totals of an epoch."""

import re
from collections.abc import Mapping
from typing import Any

from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _Metadata,
    _ResultMetric,
    _Sync,
)

_VALIDATION = re.compile(r"^(val|valid|validation|eval)[_/]|[_/](val|valid|validation)$")


def scores_in(logged: Mapping[str, Any]) -> dict[str, float]:
    """A validation's values, with `val_loss` as `loss`, and without the twins of `on_step=True`."""
    twins = {f"{name}_{kind}" for name in logged for kind in ("step", "epoch")}
    # A name with the prefix comes last, and so goes before a plain `loss`.
    names = sorted(logged.keys() - twins, key=lambda one: (bool(_VALIDATION.search(one)), one))
    return {_VALIDATION.sub("", n): float(logged[n]) for n in names if logged[n].numel() == 1}


def marks_of(module: Any) -> list[Any]:
    """What changes when a hook writes to a parameter or replaces a tensor, as pruning does."""
    written = [(id(one), one._version) for one in module.parameters()]
    # A buffer that is written in place is mostly a counter.
    return [*written, *map(id, module.buffers())]


class _RestoredSync(_Sync):
    """Lightning drops `sync_dist` on one rank, so the call may differ on another number of them."""

    def __eq__(self, other: Any) -> bool:
        self.should = other.should
        return True


def logged_totals(results: Any) -> dict[str, Any]:
    """The epoch's running totals of `self.log`, each with the arguments of its call."""
    found = {}
    for key, total in results.items():
        meta, sync = total.meta, total.meta.sync
        if meta.on_epoch and not total.has_reset and sync.group is None:
            found[key] = {
                "call": {**vars(meta), "reduce_fx": meta.reduce_fx.__name__, "_sync": None},
                "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
                "state": dict(total.metric_state) if total.is_tensor else None,
            }
    return found


def restore_logged_totals(trainer: Any, saved: dict[str, Any]) -> None:
    module = trainer.lightning_module
    for key, one in saved.items():
        meta = _Metadata(**one["call"])
        meta.sync = _RestoredSync(trainer.strategy.reduce, **one["sync"])
        total = _ResultMetric(meta, is_tensor=one["state"] is not None)
        state = one["state"] or {"value": module.get_submodule(meta.metric_attribute)}
        vars(total).update(state, _update_count=1)
        trainer.fit_loop.epoch_loop._results[key] = total.to(module.device)
        # Lightning resets the totals in what it takes for an epoch's first batch.
        trainer._logger_connector._first_loop_iter = False
