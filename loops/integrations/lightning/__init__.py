"""Lightning's `Trainer` with exact resume: `Trainer(snapshots="runs/a")`.

A snapshot is taken where Lightning's loops are at rest: before or after a validation or an epoch's
hooks, or after a batch. So a resume sets their counters, and needs none of Lightning's own rules
for guessing where a checkpoint was taken.
"""

import os
from contextlib import ExitStack, nullcontext
from typing import Any

from loops.integrations.patching import replaced, require_version
from loops.runtime import rng
from loops.snapshots.options import Snapshots, as_options
from tensorstore_fmt.internal import missing_extra

try:
    require_version("lightning", "2.6")
    import lightning.pytorch as pl
    from lightning.pytorch import strategies
    from lightning.pytorch.loops.fit_loop import _FitLoop
    from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
    from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
    from lightning.pytorch.utilities.argparse import _parse_env_variables

    from loops.integrations.lightning.host import LightningHost
except ImportError as error:
    raise missing_extra("This Trainer", "'lightning>=2.6'") from error

__all__ = ["Trainer"]

_UNSUPPORTED = {
    strategies.DeepSpeedStrategy: "DeepSpeed",
    strategies.FSDPStrategy: "FSDP1",
    strategies.xla.XLAStrategy: "XLA",
    strategies.single_xla.SingleDeviceXLAStrategy: "XLA",
}


class Trainer(pl.Trainer):
    """`lightning.Trainer`, whose `fit` goes on from the newest snapshot and ends on the same bits.

    On a stop signal, `fit` saves after the step and raises `loops.Interrupted`.

    Args:
        snapshots: A directory, or `loops.Snapshots`. Without it, this is Lightning's own trainer.
        **options: The arguments of Lightning's trainer.

    Raises:
        NotImplementedError: For DeepSpeed, FSDP1 and XLA.
    """

    resume_verified: bool | None = None
    """Whether the steps that `fit` repeated had the same bits. None if none was compared."""

    fast_dev_run: int
    _start: "LightningHost | None" = None

    def __init__(
        self, *, snapshots: str | os.PathLike[str] | Snapshots | None = None, **options: Any
    ) -> None:
        self.snapshots = as_options(snapshots)
        super().__init__(**vars(_parse_env_variables(pl.Trainer)) | options)
        if self.snapshots is not None:
            self._refuse_unsupported()
            self.fit_loop.__class__ = _ResumableFitLoop
            self.fit_loop.epoch_loop.__class__ = _ResumableEpochLoop
            self._checkpoint_connector.__class__ = _SnapshotConnector

    def _refuse_unsupported(self) -> None:
        found = [name for kind, name in _UNSUPPORTED.items() if isinstance(self.strategy, kind)]
        if found:
            raise NotImplementedError(
                f"Exact resume does not support {found[0]}. One device, DDP and FSDP2 through "
                "ModelParallelStrategy are supported. For this run, leave out snapshots=."
            )

    # Lightning's private methods. tests/loops/integrations/ pins their signatures.

    def _run(
        self, model: pl.LightningModule, ckpt_path: Any = None, weights_only: bool | None = None
    ) -> Any:
        if self.snapshots is None or self.state.fn != "fit" or self.fast_dev_run:
            return super()._run(model, ckpt_path, weights_only)
        with ExitStack() as stack:
            stack.enter_context(replaced(self, _start=LightningHost(self, self.snapshots, stack)))
            return super()._run(model, ckpt_path, weights_only)

    def _run_stage(self) -> Any:
        if (run := self._start) is None:
            return super()._run_stage()
        try:
            with ExitStack() as stack:
                run.begin(stack)
                super()._run_stage()
                run.finish()
        finally:
            self.resume_verified = run.snapshotter.check.verified
        return None


def _run_of(trainer: Any) -> "LightningHost | None":
    """None outside `fit`'s own training, as in the trials of Lightning's tuner."""
    run: LightningHost | None = trainer._start
    return run if run is not None and run.is_training else None


class _SnapshotConnector(_CheckpointConnector):
    def _restore_modules_and_callbacks(
        self, checkpoint_path: Any = None, weights_only: bool | None = None
    ) -> None:
        """A snapshot goes before `ckpt_path`, so that the same script can be started again."""
        run = self.trainer._start  # type: ignore[attr-defined]
        if run is None or (checkpoint := run.open()) is None:
            super()._restore_modules_and_callbacks(checkpoint_path, weights_only)
        else:
            self._loaded_checkpoint = checkpoint
            self.restore_model()
            self.restore_datamodule()
            self.restore_callbacks()
        if run is not None:
            run.modules_restored()


class _ResumableFitLoop(_FitLoop):
    @property
    def restarted_mid_epoch(self) -> bool:
        run = _run_of(self.trainer)
        return bool(run and run.resumes_mid_epoch) or super().restarted_mid_epoch

    @property
    def done(self) -> bool:
        """An epoch that a limit cut short still has its hooks to run."""
        run = _run_of(self.trainer)
        return not (run and run.resumes_mid_epoch) and super().done

    @property
    def skip(self) -> bool:
        """`on_train_end` may set the final weights, so it runs for a finished run too."""
        run = _run_of(self.trainer)
        return not (run and run.is_restoring) and super().skip

    def _load_combined_loader_states(self) -> None:
        """This is called on each new set of loaders, just before their first iterator is made."""
        super()._load_combined_loader_states()
        if (run := self.trainer._start) is not None:  # type: ignore[attr-defined]
            run.stand_in_for(self._combined_loader)

    def on_save_checkpoint(self) -> dict[str, Any]:
        """Lightning's own checkpoints stay readable by its own trainer, whose loaders are plain."""
        state, run = super().on_save_checkpoint(), _run_of(self.trainer)
        return state if run is None else {k: v for k, v in state.items() if k != "combined_loader"}

    def on_advance_start(self) -> None:
        if (run := _run_of(self.trainer)) is not None:
            run.end_restore()
        super().on_advance_start()

    def on_advance_end(self) -> None:
        if (run := _run_of(self.trainer)) is None:
            super().on_advance_end()
            return
        run.before_epoch_hooks()
        super().on_advance_end()
        run.after_epoch()


class _ResumableEpochLoop(_TrainingEpochLoop):
    def reset(self) -> None:
        if not ((run := _run_of(self.trainer)) and run.resumes_mid_epoch):
            super().reset()

    def on_run_start(self, data_fetcher: Any) -> None:
        run = _run_of(self.trainer)
        if run is None or not run.resumes_mid_epoch:
            super().on_run_start(data_fetcher)
        else:
            # Reading ahead may start a loader's next cycle, whose draw came before the snapshot.
            with rng.preserved(), run.unread_if_past_the_last_batch():
                if self.trainer.current_epoch == 0:
                    iter(data_fetcher)  # Lightning does so in the later epochs.
                super().on_run_start(data_fetcher)
        if run is not None and (validates := run.begin_epoch(data_fetcher)) is not None:
            # The snapshot was taken between a batch and the validation that it set off.
            with replaced(self, _should_check_val_fx=lambda fetcher: validates):
                self.on_advance_end(data_fetcher)

    def advance(self, data_fetcher: Any) -> None:
        if (run := _run_of(self.trainer)) is None:
            super().advance(data_fetcher)
            return
        before = self.global_step
        run.before_batch(data_fetcher)
        super().advance(data_fetcher)
        run.after_batch(self.global_step - before)

    def on_advance_end(self, data_fetcher: Any) -> None:
        if (run := _run_of(self.trainer)) is None:
            super().on_advance_end(data_fetcher)
            return
        trainer, was_stopping = self.trainer, self.trainer.should_stop
        with replaced(trainer, should_stop=False):
            is_planned = self._should_check_val_fx(data_fetcher)
        if is_planned or (was_stopping and trainer.enable_validation):
            run.before_validation(is_planned)
        # A run that is paused gets a validation that an unbroken one does not have.
        with rng.preserved() if was_stopping and not is_planned else nullcontext():
            super().on_advance_end(data_fetcher)
        run.stopped_early |= trainer.should_stop and not was_stopping
        if not self._num_ready_batches_reached() and (self.done or not self._should_accumulate()):
            run.between_steps(mid_epoch=True, last=self.done)
