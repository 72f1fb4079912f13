"""A Lightning trainer as a host: its place in the loops, its parts and its boundaries."""

import math
import signal
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import EarlyStopping, ProgressBar

import tensorstore_fmt as tsf
from loops.data.passes import Passes, difference_in, has_started_workers, start_workers
from loops.integrations.lightning.logged import logged_totals, restore_logged_totals
from loops.integrations.patching import replaced
from loops.machine.transitions import best_of
from loops.metrics.accumulators import RunningStates
from loops.runtime.modes import Modes, Switches
from loops.runtime.ranks import all_ranks
from loops.snapshots.checkpointer import Checkpointer
from loops.snapshots.host import Host, loop_part, trainer_record
from loops.snapshots.options import Snapshots
from loops.snapshots.policy import Boundary
from loops.snapshots.settings import trainer_notices, trainer_settings
from loops.snapshots.snapshotter import Resumed, Snapshotter
from loops.state.model import FrozenParameters, bare_state
from loops.state.objects import UserObjects
from loops.state.parts import RANDOM, OfEachRank, Part, Parts, Stored
from loops.state.replicas import Buckets, pending_gradients, set_gradients
from tensorstore_fmt.internal import RankedStep, Row, load_with_classes, require_loop
from tensorstore_fmt.lightning import storable

_NAME = "Lightning"
_METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


class LightningHost(pl.Callback):
    """One call of `fit`: its parts, and its place in Lightning's loops."""

    def __init__(self, trainer: Any, options: Snapshots, stack: ExitStack) -> None:
        self._trainer: Any = trainer
        self._options, self._stack = options, stack
        self.snapshotter = Snapshotter(Host(_NAME, self._objects, self._parts, self._load))
        self._is_sharded = isinstance(trainer.strategy, strategies.ModelParallelStrategy)
        self.is_training = self.resumes_mid_epoch = self.stopped_early = False
        self._passes: list[Passes] = []
        self._positions: list[dict[str, Any]] | None = None
        """Those after the latest batch, where Lightning has read one more."""
        self._resumed: Resumed | None = None
        self._saved: dict[str, Any] = {}
        """This rank's state in the snapshot, until the loop has come to its place."""
        self._checkpoint: dict[str, Any] | None = None
        self._curve: list[Row] = []
        self._losses: list[Any] = [0.0, 0]
        self._best: tuple[RankedStep, ...] = ()
        self._mid_epoch, self._is_cut = True, False
        self._validates: bool | None = None
        """Between a batch and its validation: whether an unbroken run has that validation too."""

    @property
    def is_restoring(self) -> bool:
        return bool(self._saved)

    def _objects(self) -> UserObjects:
        trainer, data = self._trainer, [one.data for one in self._passes]
        own = (
            c
            for c in trainer.callbacks
            if not type(c).__module__.startswith(("lightning.", "loops."))
        )
        return UserObjects(
            {"model": trainer.lightning_module},
            self._optimizers(),
            data[0] if len(data) == 1 else data,
            {type(one).__name__: one for one in own},
            "a callback or on_save_checkpoint",
            half_precision="16" in str(trainer.precision),
            ignored=[trainer, self],
        )

    # The restore

    def open(self) -> dict[str, Any] | None:
        """The newest snapshot as one of Lightning's checkpoints, if there is one."""
        trainer, module = self._trainer, self._trainer.lightning_module
        self._refuse_unsupported()
        self._ranks = ranks = self._stack.enter_context(all_ranks())
        self.snapshotter.open(self._options, ranks)
        self._stack.callback(self.snapshotter.close)
        training = {
            "hparams": dict(module.hparams),
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
            "gradient_clip_val": trainer.gradient_clip_val,
            "precision": trainer.precision,
        }
        limits = {"max_steps": trainer.max_steps, "max_epochs": trainer.max_epochs}
        self._settings = trainer_settings(
            training, limits, module, trainer.strategy.root_device, ranks
        )
        self._switches = Switches({"model": module}, Modes(module))
        state = bare_state(module) if self._options.skip_frozen else {}
        names = {name for name, one in state.items() if not getattr(one, "requires_grad", True)}
        self._frozen = FrozenParameters(module, names, ranks, leaves_out=True)
        self._resumed = self.snapshotter.resume()
        checkpoint, self._checkpoint = self._checkpoint, None
        return checkpoint

    def _refuse_unsupported(self) -> None:
        trainer, judge = self._trainer, self._trainer.checkpoint_callback
        if self._is_sharded and trainer.strategy.device_mesh["tensor_parallel"].size() > 1:
            raise NotImplementedError(
                "Exact resume does not support tensor parallelism. Give ModelParallelStrategy "
                "tensor_parallel_size=1, or leave out snapshots=."
            )
        if self._options.keep_best and not (getattr(judge, "monitor", None) and judge.save_top_k):
            raise ValueError(
                "keep_best needs a ModelCheckpoint with monitor=, and a save_top_k other than 0, "
                "to say what is best."
            )

    def _load(self, file: tsf.File, is_new_branch: bool) -> list[str]:
        ranks, notices = self._ranks, trainer_notices(file, self._settings)
        self._frozen.check(file.load("trainer", "frozen"), str(file.path))
        same_ranks = len(file.keys("trainer", "ranks")) == ranks.size
        saved = load_with_classes(file, "trainer", "ranks", ranks.rank * same_ranks)
        checkpoint = load_with_classes(file, "trainer", "checkpoint") | saved.pop("checkpoint")
        if self._is_sharded:
            self._frozen.load_model(Stored(file, ("model",)))
            file.load_into(self._optimizers(), "optimizer")
        else:
            left_out = self._frozen.missing_from(file).items()
            checkpoint["state_dict"] = load_with_classes(file, "model")
            checkpoint["state_dict"].update({name: one.detach() for name, one in left_out})
            checkpoint["optimizer_states"] = list(load_with_classes(file, "optimizer").values())
        has_gradients = same_ranks and not self._is_sharded
        saved["gradients"] = file.load("trainer", "gradients") if has_gradients else {}
        if ranks.rank and not same_ranks:
            saved["torchmetrics"] = {}
        self._saved, self._checkpoint = saved, checkpoint
        self._curve = require_loop(file.lazy(), file.path).progress.curve
        return notices

    def modules_restored(self) -> None:
        """A frozen parameter that a checkpoint has changed is no longer the script's own."""
        self._frozen.find_moved()

    def begin(self, stack: ExitStack) -> None:
        """The strategy is set up, and Lightning has restored what it knows of."""
        trainer, saved, loop = self._trainer, self._saved, self._trainer.fit_loop
        # Lightning's own handler would wait for ranks that may have had no signal.
        if (own := trainer._signal_connector._original_handlers.get(signal.SIGTERM)) is not None:
            trainer._signal_connector._register_signal(signal.SIGTERM, own)
        self._checkpointer = stack.enter_context(Checkpointer(self.snapshotter, self._ranks))
        stack.enter_context(replaced(self, is_training=True))
        stack.callback(self._close_passes)
        trainer.callbacks.insert(0, self)
        stack.callback(trainer.callbacks.remove, self)
        if self._options.keep_best:
            judge = trainer.checkpoint_callback
            rank = partial(self._rank, judge.check_monitor_top_k)
            stack.enter_context(replaced(judge, check_monitor_top_k=rank))
        self._metrics = RunningStates({"model": trainer.lightning_module})
        self._buckets = Buckets([trainer.strategy.model], self._ranks)
        self._frozen.note()  # They may have been moved to a device, or cast.
        self._checkpointer.start(trainer.global_step)
        if self._resumed is None:
            return
        epochs = loop.epoch_loop
        optimizations = epochs.automatic_optimization, epochs.manual_optimization
        for one in (loop, epochs, epochs.val_loop, *optimizations):
            one.on_iteration_done()  # This turns off Lightning's own rules for a restart.
        stack.enter_context(replaced(trainer, num_sanity_val_steps=0))
        self.resumes_mid_epoch, self.stopped_early = saved["mid_epoch"], saved["stopped_early"]
        trainer.should_stop = self.stopped_early
        self._losses, self._validates = saved["losses"], saved.get("validates")
        alone = [] if saved["best"] is None else [(-1, saved["best"])]
        self._best = tuple(RankedStep(*one) for one in saved.get("best_steps", alone))
        for name in _METRICS:
            getattr(trainer._logger_connector, name).update(saved[name])
        self._buckets.regroup(saved["buckets"])
        self.snapshotter.announce(self._resumed)

    def end_restore(self) -> None:
        """Set what `on_train_start` or the making of the loaders may have changed."""
        trainer, saved = self._trainer, self._saved
        if not saved:
            return
        loop, module, self._saved = trainer.fit_loop, trainer.lightning_module, {}
        if saved["validation_workers"] is not None and trainer.enable_validation:
            trainer.validating = True
            loop.epoch_loop.val_loop.setup_data()
            trainer.training = True
            for loader, started in zip(
                self._validation_loaders() or (), saved["validation_workers"], strict=False
            ):
                if started:
                    start_workers(loader)
        self._put_passes_in(loop._combined_loader)
        self._used_up = saved["used_up"]
        loop._last_train_dl_reload_epoch = saved["loaders_made_in"]
        if not loop._should_reload_train_dl:
            for passes, position in zip(self._passes, saved["data"], strict=True):
                passes.load_state_dict(position)
            self._positions = saved["data"] if self.resumes_mid_epoch else None
        trainer.accumulate_grad_batches = saved["accumulate"] or trainer.accumulate_grad_batches
        restore_logged_totals(trainer, saved["logged"])
        self._metrics.load_sum([saved["torchmetrics"]])
        self._switches.load_state_dict(saved["switches"])
        set_gradients(list(module.parameters()), saved["gradients"])
        assert self._resumed is not None
        self._resumed.set_generators()

    # The data

    def stand_in_for(self, combined: Any) -> None:
        """Stand in for the loaders. `trainer.train_dataloader` still gives the user's own."""
        self._close_passes()
        loaders = [one.data if isinstance(one, Passes) else one for one in combined.flattened]
        combined.flattened = loaders
        self._passes = [Passes(loader, number=number) for number, loader in enumerate(loaders)]
        for passes in self._passes:
            passes.set_epoch(self._trainer.current_epoch)
        self._put_passes_in(combined)
        if self._saved:
            combined._flattened = [_Unread(passes) for passes in self._passes]

    def unread_if_past_the_last_batch(self) -> AbstractContextManager[None]:
        loop = self._trainer.fit_loop
        if not loop.epoch_loop._num_ready_batches_reached():
            return nullcontext()
        return replaced(loop._combined_loader, _flattened=list(map(_Unread, self._passes)))

    def _put_passes_in(self, combined: Any) -> None:
        combined._flattened = list(self._passes)

    def _close_passes(self) -> None:
        for passes in self._passes:
            passes.close()

    def _validation_loaders(self) -> list[Any] | None:
        combined = self._trainer.fit_loop.epoch_loop.val_loop._combined_loader
        return None if combined is None else list(combined.flattened)

    # Lightning's loops

    def begin_epoch(self, fetcher: Any) -> bool | None:
        """Gives `_validates`, if the run resumes just before a validation."""
        trainer = self._trainer
        if self.resumes_mid_epoch:
            iterator = fetcher.combined_loader._iterator
            if self._used_up is not None:
                iterator._consumed = [
                    a or b for a, b in zip(iterator._consumed, self._used_up, strict=True)
                ]
            for bar in (one for one in trainer.callbacks if isinstance(one, ProgressBar)):
                bar.on_train_epoch_start(trainer, trainer.lightning_module)
        validates, self._validates = self._validates, None
        self._is_cut, self.resumes_mid_epoch = False, False
        return validates

    def before_batch(self, fetcher: Any) -> None:
        has_read_ahead = bool(getattr(fetcher, "batches", None))
        self._positions = (
            [passes.state_dict() for passes in self._passes] if has_read_ahead else None
        )

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self.snapshotter.check.before_batch(batch)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: torch.Tensor) -> None:
        self.snapshotter.after_forward(loss)
        scale = trainer.accumulate_grad_batches if pl_module.automatic_optimization else 1
        self._losses = [self._losses[0] + loss.detach().float().mean() * scale, self._losses[1] + 1]

    def after_batch(self, steps: int) -> None:
        if self._trainer.fit_loop.epoch_loop._num_ready_batches_reached():
            self._positions = None
        for _ in range(steps):
            self.snapshotter.check.after_step(difference_in(self._passes))

    def before_validation(self, is_planned: bool) -> None:
        # No snapshot holds FSDP2's gradients.
        if not (self._is_sharded and self._trainer.fit_loop._should_accumulate()):
            loaders = self._validation_loaders() or ()
            has_workers = any(getattr(one, "num_workers", 0) for one in loaders)
            with replaced(self, _validates=is_planned):
                self._boundary(True, next="evaluation", provisional=True, has_workers=has_workers)

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self._boundary(True, next="evaluation", provisional=True)

    def on_validation_batch_end(self, *arguments: Any, **options: Any) -> None:
        self._checkpointer.poll()

    def before_epoch_hooks(self) -> None:
        self._boundary(True, next="hooks", provisional=True)

    def after_epoch(self) -> None:
        trainer, (total, count) = self._trainer, self._losses
        stoppers = (one for one in trainer.callbacks if isinstance(one, EarlyStopping))
        self.stopped_early |= trainer.should_stop and any(
            one.stopping_reason.value for one in stoppers
        )
        if self._is_cut:
            return  # With a higher limit, the run goes on from the snapshot inside this epoch.
        validation = trainer.callback_metrics.get("val_loss")
        total, count = self._ranks.sum(float(total), count)
        row = Row(
            trainer.current_epoch - 1,
            total / count if count else torch.nan,
            validation_loss=None if validation is None else float(validation),
            step=trainer.global_step,
        )
        self._curve = [*self._curve, self._ranks.broadcast(row)]
        self._losses, self._positions = [0.0, 0], None
        for passes in self._passes:
            passes.end_pass()
        self.between_steps(
            mid_epoch=False, last=self._stop_reason(False) is not None or trainer.should_stop
        )

    def between_steps(self, *, mid_epoch: bool, last: bool) -> None:
        self._is_cut = mid_epoch and last
        self._boundary(mid_epoch, ends=last)

    def _boundary(self, mid_epoch: bool, **more: Any) -> None:
        step, best = self._trainer.global_step, [one.step for one in self._best]
        self._mid_epoch = mid_epoch
        self._checkpointer.between_steps(
            Boundary(step, is_best=step in best, best_steps=best, **more)
        )

    def _rank(self, judge: Any, trainer: Any, current: Any = None) -> Any:
        """Note each value that the checkpoint callback judges, as rank 0 has it."""
        value = self._ranks.broadcast(math.nan if current is None else float(current))
        if math.isfinite(value):
            sign = 1 if trainer.checkpoint_callback.mode == "min" else -1
            steps = (*self._best, RankedStep(trainer.global_step, value))
            self._best = best_of(steps, sign, self._options.keep_best)
        return judge(trainer, current)

    def finish(self) -> None:
        self._saved = {}
        self._checkpointer.finish()

    def _stop_reason(self, mid_epoch: bool) -> str | None:
        trainer = self._trainer
        if 0 <= trainer.max_steps <= trainer.global_step:
            return "steps"
        if not mid_epoch and 0 <= trainer.max_epochs <= trainer.current_epoch:
            return "epochs"
        return "patience" if self.stopped_early and trainer.fit_loop._can_stop_early else None

    # The parts of a snapshot

    def _optimizers(self) -> dict[str, Any]:
        optimizers = [getattr(one, "_optimizer", one) for one in self._trainer.optimizers]
        return (
            {"main": optimizers[0]}
            if len(optimizers) == 1
            else {str(n): one for n, one in enumerate(optimizers)}
        )

    def _parts(self) -> Parts:
        trainer, module = self._trainer, self._trainer.lightning_module
        # The strategy would gather or copy what the ranks can write where it lies.
        in_place = {
            "lightning_module_state_dict": partial(bare_state, module),
            "optimizer_state": lambda one: one.state_dict(),
        }
        with replaced(trainer.strategy, **in_place if self._is_sharded else {}):
            checkpoint = storable(trainer._checkpoint_connector.dump_checkpoint(False))
        self._frozen.find_moved()
        model = self._frozen.without_left_out(checkpoint.pop("state_dict"))
        # With ZeRO, only rank 0 has the optimizers' state.
        optimizers = dict(zip(self._optimizers(), checkpoint.pop("optimizer_states"), strict=True))
        datamodule = type(trainer.datamodule).__qualname__
        own_keys = [one for one in checkpoint if one in ("callbacks", "loops", datamodule)]
        own = self._own_state() | {"checkpoint": {key: checkpoint.pop(key) for key in own_keys}}
        is_open = trainer.fit_loop._should_accumulate() if module.automatic_optimization else True
        gradients = (
            pending_gradients(list(module.parameters())) if is_open and not self._is_sharded else {}
        )
        reason = self._stop_reason(self._mid_epoch) if self._validates is None else None
        frozen = self._frozen.left_out()
        step, epoch = trainer.global_step, trainer.current_epoch
        return {
            "loop": loop_part(step, epoch, stop_reason=reason, curve=self._curve, left_out=frozen),
            "model": Part(lambda: model),
            "optimizer": Part(lambda: optimizers),
            "final": Part(lambda: reason and {}),
            "trainer": {
                **trainer_record(_NAME, self._settings),
                "frozen": Part(lambda: frozen),
                "checkpoint": Part(lambda: checkpoint),
                "gradients": Part(lambda: gradients),
                "ranks": OfEachRank({name: Part(partial(own.get, name)) for name in own}),
            },
        }

    def _own_state(self) -> dict[str, Any]:
        trainer, loop = self._trainer, self._trainer.fit_loop
        validation = self._validation_loaders()
        is_scheduled = any(
            isinstance(one, pl.callbacks.GradientAccumulationScheduler) for one in trainer.callbacks
        )
        return {
            "mid_epoch": self._mid_epoch,
            "stopped_early": self.stopped_early,
            "random": RANDOM.state_dict(),
            "data": self._positions or [passes.state_dict() for passes in self._passes],
            "used_up": getattr(loop._combined_loader._iterator, "_consumed", None),
            "loaders_made_in": loop._last_train_dl_reload_epoch,
            "validation_workers": validation and list(map(has_started_workers, validation)),
            "accumulate": trainer.accumulate_grad_batches if is_scheduled else None,
            "switches": self._switches.state_dict(),
            "buckets": self._buckets.state_dict(),
            "logged": logged_totals(loop.epoch_loop._results),
            "torchmetrics": self._metrics.state_dict(),
            "losses": self._losses,
            "best": self._best[0].value if self._best else None,
            **({"best_steps": [(one.step, one.value) for one in self._best]} if self._best else {}),
            **({} if self._validates is None else {"validates": self._validates}),
            **{name: dict(getattr(trainer._logger_connector, name)) for name in _METRICS},
        }


class _Unread:
    """Gives Lightning a loader's length, and no batch."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes

    def __len__(self) -> int:
        return len(self._passes)

    def __iter__(self) -> Any:
        return iter(())
