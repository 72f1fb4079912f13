"""Lightning's `Trainer` with exact resume: `Trainer(snapshots="runs/a")`.

A snapshot is taken where Lightning's loops are at rest: before or after a validation or an epoch's
hooks, or after a batch. So a resume sets their counters, and needs none of Lightning's own rules
for guessing where a checkpoint was taken.
"""

import os
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from typing import Any

import tensorstore_fmt as tsf
from loops.integrations.patching import replaced, wrapped
from loops.integrations.support import require_version
from loops.runtime import rng
from loops.runtime.signals import Interrupted
from loops.snapshots.options import Snapshots, as_options
from tensorstore_fmt.internal import Row, missing_extra, resolve, trainer_of

try:
    require_version("lightning", "2.6")
    import lightning.pytorch as pl
    from lightning.pytorch import strategies
    from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
    from lightning.pytorch.loops.fit_loop import _FitLoop
    from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
    from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
    from lightning.pytorch.utilities.argparse import _parse_env_variables

    from loops.integrations.lightning.callbacks import is_tuning
    from loops.integrations.lightning.files import RunFiles
    from loops.integrations.lightning.host import LightningHost
    from tensorstore_fmt.lightning import LIGHTNING, TsfCheckpointIO
except ImportError as error:
    raise missing_extra("This Trainer", "'lightning>=2.6,<2.7'") from error

__all__ = ["Trainer"]

_UNSUPPORTED = {
    strategies.DeepSpeedStrategy: "DeepSpeed",
    strategies.FSDPStrategy: "FSDP1",
    strategies.xla.XLAStrategy: "XLA",
    strategies.single_xla.SingleDeviceXLAStrategy: "XLA",
}


class Trainer(pl.Trainer):
    """`lightning.Trainer`, whose `fit` goes on with the same run if that is unfinished, exactly.

    On a stop signal, `fit` saves after the step and raises `loops.Interrupted`. As in Lightning, a
    resume in mid-epoch does not call `on_train_epoch_start` again, unless that hook sets something
    that no snapshot can hold, such as an open file.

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
    _names_last = False
    _tuned: tuple[Any, ...] = ()
    _curve: list[Row] | None = None
    """That of this trainer's latest `fit`, if it took steps and returned."""

    def __init__(
        self, *, snapshots: str | os.PathLike[str] | Snapshots | None = None, **options: Any
    ) -> None:
        self.snapshots = as_options(snapshots)
        # LightningCLI finds the other options by reading how `options` is passed on.
        for name, value in vars(_parse_env_variables(pl.Trainer)).items():
            options.setdefault(name, value)
        super().__init__(**options)
        self._checkpoint_connector.__class__ = _SnapshotConnector
        if self.snapshots is not None:
            self._refuse_unsupported()
            self._files = RunFiles(self, self.snapshots.directory)
            self.fit_loop.__class__ = _ResumableFitLoop
            self.fit_loop.epoch_loop.__class__ = _ResumableEpochLoop
            self.fit_loop.epoch_loop.val_loop.__class__ = _ResumableValidationLoop

    def save_checkpoint(
        self, filepath: Any, weights_only: bool | None = None, storage_options: Any = None
    ) -> None:
        """Write Lightning's own checkpoint, with the arguments of Lightning's own method."""
        is_on_exception = self.interrupted and self.state.stage is not None
        if self.snapshots is not None and (_run_of(self) or is_on_exception):
            self._files.before_checkpoint(filepath)
        super().save_checkpoint(filepath, weights_only, storage_options)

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
        options, names_last, self._names_last = self.snapshots, self._names_last, False
        if is_tuning(self) and self.state.fn == "fit":
            return self._tune(model, ckpt_path, weights_only)
        if options is None or self.state.fn != "fit" or self.fast_dev_run:
            return super()._run(model, ckpt_path, weights_only)
        curve, self._curve = self._curve, None
        if curve is not None and ckpt_path is None and self._is_at_its_limit():
            self._curve = curve
            return super()._run(model, ckpt_path, weights_only)
        if _is_snapshot(ckpt_path) and options.resume == "auto" and options.start_from is None:
            options, ckpt_path = replace(options, start_from=ckpt_path), None
        run = LightningHost(self, options, self._files, None if ckpt_path else curve)

        def set_up(setup_environment: Any) -> None:
            setup_environment()  # The ranks have met, and no logger has chosen its version.
            run.choose_run(ckpt_path, names_last)

        setting_up = wrapped(self.strategy, "setup_environment", set_up)
        with closing(run), replaced(self, _start=run), setting_up:
            result = super()._run(model, ckpt_path, weights_only)
        self._curve = run.curve.rows if run.has_stepped else curve
        return result

    def _is_at_its_limit(self) -> bool:
        epochs = -1 if self.max_epochs is None else self.max_epochs
        return 0 <= self.max_steps <= self.global_step or 0 <= epochs <= self.current_epoch

    def _tune(self, model: pl.LightningModule, *arguments: Any) -> Any:
        """What the tuner finds may differ at each start, so it does not tell runs apart."""
        self._tuned = ("lr", "learning_rate", "batch_size")
        finders = map(vars, vars(self)["callbacks"])
        self._tuned += tuple(one.get("_attr_name") or one.get("_batch_arg_name") for one in finders)
        return super()._run(model, *arguments)

    def _run_stage(self) -> Any:
        if (run := self._start) is None:
            return super()._run_stage()
        try:
            with ExitStack() as stack:
                stack.callback(run.loaders.close)
                run.begin(stack)
                super()._run_stage()
                run.finish()
        except Interrupted as stop:
            raise stop._plain() from None
        finally:
            self.resume_verified = run.snapshotter.check.verified
        return None


def _run_of(trainer: Any) -> "LightningHost | None":
    """None outside `fit`'s own training, as in the trials of Lightning's tuner."""
    run: LightningHost | None = trainer._start
    return run if run is not None and run.is_training else None


def _is_snapshot(location: Any) -> bool:
    """Whether it is a snapshot of a Lightning run, `RUN@STEP`, or a directory that has one."""

    def read(found: Any) -> bool:
        with found.open() as file:
            return trainer_of(file.lazy()) == LIGHTNING

    if not isinstance(location, str | os.PathLike) or os.fspath(location).endswith(".ckpt"):
        return False
    try:
        return resolve(location, read)
    except (OSError, ImportError, ValueError, tsf.Error):
        return False  # Whoever reads it next says what is wrong.


class _SnapshotConnector(_CheckpointConnector):
    def _select_ckpt_path(self, state_fn: Any, ckpt_path: Any, *more: Any, **options: Any) -> Any:
        self.trainer._names_last = ckpt_path == "last"  # type: ignore[attr-defined]
        return super()._select_ckpt_path(state_fn, ckpt_path, *more, **options)

    def restore_training_state(self) -> None:
        if (run := self.trainer._start) is not None and not run.is_training:  # type: ignore[attr-defined]
            run.note_optimizers()
        super().restore_training_state()

    def resume_start(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        if _is_snapshot(checkpoint_path):
            self._ckpt_path = checkpoint_path
            self._loaded_checkpoint = TsfCheckpointIO().load_checkpoint(checkpoint_path)
        else:
            super().resume_start(checkpoint_path, weights_only)

    def _restore_modules_and_callbacks(
        self, checkpoint_path: Any = None, weights_only: bool | None = None
    ) -> None:
        """A snapshot goes before `ckpt_path`, so that the same script can be started again."""
        run = self.trainer._start  # type: ignore[attr-defined]
        if run is None or (checkpoint := run.open()) is None:
            checkpoint_path = checkpoint_path if run is None else run.ckpt_path
            super()._restore_modules_and_callbacks(checkpoint_path, weights_only)
        else:
            self._loaded_checkpoint = checkpoint
            self.restore_model()
            self.restore_datamodule()
            self.restore_callbacks()
        if run is not None:
            run.modules_restored()


class _ResumableFitLoop(_FitLoop):
    _is_running = False

    def run(self) -> None:
        """A finder may run its trials from a hook of the training itself."""
        run = _run_of(self.trainer) if self._is_running else None
        with (
            replaced(self, _is_running=True),
            replaced(run, is_training=False) if run else nullcontext(),
        ):
            super().run()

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

    def setup_data(self) -> None:
        run = self.trainer._start  # type: ignore[attr-defined]
        is_due = self._combined_loader is None or self._should_reload_train_dl
        with run.loaders.making(self._data_source) if run and is_due else nullcontext():
            super().setup_data()

    def _load_combined_loader_states(self) -> None:
        """This is called on each new set of loaders, just before their first iterator is made."""
        super()._load_combined_loader_states()
        if (run := self.trainer._start) is not None:  # type: ignore[attr-defined]
            run.loaders.stand_in(self._combined_loader)

    def on_run_start(self) -> None:
        super().on_run_start()
        if (run := _run_of(self.trainer)) is not None:
            run.end_restore()

    def on_advance_start(self) -> None:
        if not ((run := _run_of(self.trainer)) and run.resumes_mid_epoch):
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
            run.loaders.begin_resumed_epoch(data_fetcher, super().on_run_start)
        if run is not None and (validates := run.begin_epoch()) is not None:
            # The snapshot was taken between a batch and the validation that it set off.
            with replaced(self, _should_check_val_fx=lambda fetcher: validates):
                self.on_advance_end(data_fetcher)

    def advance(self, data_fetcher: Any) -> None:
        if (run := _run_of(self.trainer)) is None:
            super().advance(data_fetcher)
            return
        before = self.global_step
        run.loaders.before_batch(data_fetcher)
        super().advance(data_fetcher)
        run.after_batch(self.global_step - before)

    def on_advance_end(self, data_fetcher: Any) -> None:
        if (run := _run_of(self.trainer)) is None:
            super().on_advance_end(data_fetcher)
            return
        trainer, was_asked = self.trainer, self.trainer.should_stop
        was_stopping = was_asked and trainer.fit_loop._can_stop_early
        with replaced(trainer, should_stop=False):
            is_planned = self._should_check_val_fx(data_fetcher)
        if validates := is_planned or (was_stopping and trainer.enable_validation):
            run.before_validation(is_planned)
        # A run that is paused gets a validation that an unbroken one does not have.
        with rng.preserved() if was_stopping and not is_planned else nullcontext():
            super().on_advance_end(data_fetcher)
        if trainer.should_stop and not was_asked:
            run.note_early_stop()
        is_best = validates and run.after_validation()
        is_between_steps = self.done or not self._should_accumulate()
        if not self._num_ready_batches_reached() and (is_between_steps or is_best):
            run.between_steps(mid_epoch=True, last=self.done)


class _ResumableValidationLoop(_EvaluationLoop):
    def on_run_start(self) -> None:
        if (run := _run_of(self.trainer)) is not None and self.trainer.sanity_checking:
            run.before_sanity_check()
        super().on_run_start()

    def on_run_end(self) -> Any:
        if (run := _run_of(self.trainer)) is None or self.trainer.sanity_checking:
            return super().on_run_end()
        # Lightning keeps each logged value for good, so only those that it replaces are new.
        metrics = self.trainer._logger_connector._callback_metrics
        run.curve.before_hooks()
        before, outputs = dict(metrics), super().on_run_end()
        run.curve.note_scores({k: v for k, v in metrics.items() if v is not before.get(k)})
        return outputs

    def _evaluation_step(
        self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any
    ) -> None:
        super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)
        if (run := _run_of(self.trainer)) is not None:
            run.after_validation_batch()

    def setup_data(self) -> None:
        run = self.trainer._start  # type: ignore[attr-defined]
        is_due = self._combined_loader is None or self._should_reload_val_dl
        with run.loaders.making(self._data_source) if run and is_due else nullcontext():
            super().setup_data()


# A profiler's report has these names. Pickle goes by the qualified ones, which stay.
for _loop in (_ResumableFitLoop, _ResumableEpochLoop, _ResumableValidationLoop):
    _loop.__name__ = _loop.__bases__[0].__name__
