"""The running totals that `self.log` keeps during an epoch."""

from typing import Any

from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _Metadata,
    _ResultMetric,
    _Sync,
)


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
