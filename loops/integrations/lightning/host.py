"""A Lightning trainer as a host: its place in the loops, its parts and its boundaries."""

import os
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import ProgressBar

import tensorstore_fmt as tsf
from loops.data.passes import difference_in
from loops.integrations.lightning.callbacks import BuiltIns, has_save_hooks, with_keys_as_text
from loops.integrations.lightning.curve import Curve
from loops.integrations.lightning.files import RunFiles
from loops.integrations.lightning.identity import Identity, code_of
from loops.integrations.lightning.loaders import Loaders
from loops.integrations.lightning.logged import logged_totals, restore_logged_totals
from loops.integrations.patching import copied_as, replaced, wrapped
from loops.metrics.accumulators import RunningStates
from loops.runtime.libraries import package_of
from loops.runtime.modes import Modes, Switches
from loops.runtime.ranks import all_ranks
from loops.runtime.secrets import masked
from loops.snapshots.checkpointer import Checkpointer
from loops.snapshots.host import Host, loop_part, trainer_record
from loops.snapshots.options import Snapshots
from loops.snapshots.policy import Boundary
from loops.snapshots.settings import note_end
from loops.snapshots.snapshotter import Resumed, Snapshotter
from loops.snapshots.starts import Start, choose_run
from loops.state.model import FrozenParameters, bare_state
from loops.state.objects import UserObjects, has_state
from loops.state.parts import RANDOM, OfEachRank, Part, Parts, Stored
from loops.state.replicas import Buckets, ShardedGradients, pending_gradients, set_gradients
from tensorstore_fmt.internal import Row, items_of, load_with_classes, require_loop
from tensorstore_fmt.lightning import LIGHTNING, UNSTORED, key_of_model, storable

_HOW_TO_START_AFRESH = "To train afresh, give snapshots= another directory."
_METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


class LightningHost:
    """One call of `fit`: its parts, and its place in Lightning's loops."""

    def __init__(
        self, trainer: Any, options: Snapshots, files: RunFiles, rows: list[Row] | None
    ) -> None:
        """With the `rows` of an earlier `fit`'s curve, the trainer goes on from its live state."""
        self._trainer: Any = trainer
        self._options, self._files, self.loaders = options, files, Loaders(trainer)
        host = Host(
            LIGHTNING,
            self._objects,
            self._parts,
            self._load,
            requests=lambda: self._frozen.requests(),
            device=lambda: trainer.strategy.root_device,
        )
        self.snapshotter = Snapshotter(host)
        self._is_sharded = isinstance(trainer.strategy, strategies.ModelParallelStrategy)
        self.is_training = self.resumes_mid_epoch = self._stopped_early = False
        self._is_live, self.curve = rows is not None, Curve(trainer, self.snapshotter, rows or [])
        self.has_stepped = self._is_out_of_time = False
        self._wants_snapshot = False
        self._stack, self._start_up = ExitStack(), ExitStack()
        self._resumed: Resumed | None = None
        self._saved: dict[str, Any] = {}
        """This rank's state in the snapshot, until the loop has come to its place."""
        self._checkpoint: dict[str, Any] | None = None
        self._mid_epoch, self._is_cut = True, False
        self._validates: bool | None = None
        """Between a batch and its validation: whether an unbroken run has that validation too."""

    def __reduce__(self) -> tuple[Any, ...]:
        return copied_as(None)

    def close(self) -> None:
        with self._stack, self._start_up:
            self.loaders.close()

    @property
    def is_restoring(self) -> bool:
        return bool(self._saved)

    def _objects(self) -> UserObjects:
        trainer, data = self._trainer, [one.data for one in self.loaders.passes]
        stock = [one for one in trainer.callbacks if package_of(type(one)) == "lightning"]
        own = code_of(trainer)
        schedulers = [one.scheduler for one in trainer.lr_scheduler_configs]
        return UserObjects(
            {"model": trainer.lightning_module},
            self._optimizers(),
            data[0] if len(data) == 1 else data,
            own,
            "an attribute of the module or a callback",
            half_precision="16" in str(trainer.precision),
            ignored=[trainer, self, *stock],
            saved=[*schedulers, *filter(has_state, own.values())],
            loaders=self.loaders.passes,
            is_pausing=trainer.should_stop
            and trainer.fit_loop._can_stop_early
            and self._stop_reason(self._mid_epoch) is None,
        )

    # The restore

    def choose_run(self, ckpt_path: Any, names_last: bool) -> None:
        """Make the run that this start belongs to the directory's newest, and join its files."""
        trainer, snapshotter, options = self._trainer, self.snapshotter, self._options
        self._ranks = ranks = self._stack.enter_context(all_ranks())
        snapshotter.open(options, ranks)
        self._stack.callback(snapshotter.close)
        source = ckpt_path or options.start_from
        is_own = ckpt_path and self._files.wrote_last(ckpt_path)
        is_own = is_own or (options.start_from and snapshotter.directory.holds(options.start_from))
        is_asked = ranks.broadcast(bool(is_own or (names_last and not self._is_live)))
        self._identity = Identity(trainer, snapshotter, has_source=source is not None)
        how = "ckpt_path", _HOW_TO_START_AFRESH
        elsewhere = None if is_asked or source is None else os.fspath(source)
        asked = Start("resume" if is_asked else "auto", *how, elsewhere)
        choose_run(snapshotter, self._identity.settings, asked)
        has_snapshots = ranks.broadcast(bool(snapshotter.directory.steps()))
        self._is_live &= not has_snapshots
        self.ckpt_path = self._files.rejoin(ckpt_path, has_snapshots)

    def open(self) -> dict[str, Any] | None:
        """The newest snapshot as one of Lightning's checkpoints, if there is one."""
        trainer, module, ranks = self._trainer, self._trainer.lightning_module, self._ranks
        self._refuse_unsupported()
        self._identity.note_weights()
        self._switches = Switches({"model": module}, Modes(module))
        state = bare_state(module) if self._options.skip_frozen else {}
        names = {name for name, one in state.items() if not getattr(one, "requires_grad", True)}
        self._frozen = FrozenParameters(module, names, ranks, leaves_out=True)
        self._built_ins = BuiltIns(trainer)
        with self._identity.giving_way():
            self._resumed = self.snapshotter.resume()
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint is not None:
            self.loaders.expect_restore(self._saved)
            self._built_ins.prepare(self._saved, checkpoint, self._start_up)
            if not self.snapshotter.is_new_branch:
                self._files.keep_folders(checkpoint["callbacks"])
            # The positions hold the loaders' own states.
            checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)
            if trainer.precision == "64-true":
                module.double()  # Lightning does so only after it has loaded the weights.
        return checkpoint

    def note_optimizers(self) -> None:
        if not (self._built_ins.has_finder or self._trainer._tuned or self._is_live):
            self._identity.note_optimizers(self._resumed)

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
        ranks, notices = self._ranks, self._identity.compare(file, is_new_branch)
        self._frozen.check(file.load("trainer", "frozen"), str(file.path))
        same_ranks = len(file.keys("trainer", "ranks")) == ranks.size
        saved = Stored(file, ("trainer", "ranks", ranks.rank * same_ranks)).load()
        checkpoint = Stored(file, ("trainer", "checkpoint")).load() | saved.pop("checkpoint")
        if self._is_sharded:
            self._frozen.load_model(Stored(file, ("model",)))
            file.load_into(self._optimizers(), "optimizer")
        else:
            left_out = self._frozen.missing_from(file).items()
            model = checkpoint[key_of_model(checkpoint)] = load_with_classes(file, "model")
            model.update({name: one.detach() for name, one in left_out})
            extra = [name for name in model if name.endswith("_extra_state")]
            model.update({name: Stored(file, ("model", name)).load() for name in extra})
            checkpoint["optimizer_states"] = list(load_with_classes(file, "optimizer").values())
        has_gradients = same_ranks and not self._is_sharded
        saved["gradients"] = file.load("trainer", "gradients") if has_gradients else {}
        saved["reduced"] = {}
        if same_ranks and "sharded_gradients" in file.keys("trainer"):
            sharded = ShardedGradients([self._trainer.lightning_module])
            saved["reduced"] = sharded.read_reduced(Stored(file, ("trainer", "sharded_gradients")))
        if not same_ranks:
            saved["unreduced"] = {}
        if ranks.rank and not same_ranks:
            saved["torchmetrics"] = {}
        self._saved, self._checkpoint = saved, checkpoint
        self.curve.rows = require_loop(file.lazy(), file.path, with_curves=True).progress.curve
        return notices

    def modules_restored(self) -> None:
        """A frozen parameter that a checkpoint has changed is no longer the script's own."""
        self._frozen.find_moved()

    def begin(self, stack: ExitStack) -> None:
        """The strategy is set up, and Lightning has restored what it knows of."""
        trainer, saved, loop = self._trainer, self._saved, self._trainer.fit_loop
        self._start_up.close()
        # Lightning's own handler would wait for ranks that may have had no signal.
        if (own := trainer._signal_connector._original_handlers.get(signal.SIGTERM)) is not None:
            trainer._signal_connector._register_signal(signal.SIGTERM, own)
        self._checkpointer = stack.enter_context(Checkpointer(self.snapshotter, self._ranks))
        stack.enter_context(replaced(self, is_training=True))
        self._files.begin(stack)
        # No callback of ours, since scripts copy and count the trainer's.
        epochs = loop.epoch_loop
        optimizations = epochs.automatic_optimization, epochs.manual_optimization
        self._follow(stack, trainer._logger_connector, "on_batch_start", self._before_batch)
        self._follow(stack, trainer.strategy, "pre_backward", self._before_backward)
        for one in optimizations:
            self._follow(
                stack, one, "run", lambda _, result: self.curve.after_training_step(result)
            )
        if self._options.keep_best:
            stack.enter_context(
                wrapped(trainer.checkpoint_callback, "check_monitor_top_k", self.curve.rank)
            )
        self._runs_hooks = bool(self._ranks.max(has_save_hooks(trainer))[0])
        self._metrics = RunningStates({"model": trainer.lightning_module})
        self._buckets = Buckets([trainer.strategy.model], self._ranks)
        self._frozen.note()  # They may have been moved to a device, or cast.
        total = trainer.max_steps if trainer.max_steps >= 0 else None
        self._checkpointer.start(trainer.global_step, total_steps=total)
        stack.callback(lambda: note_end(self._identity.settings, self._objects(), self._ranks))
        if self._resumed is None:
            if self.ckpt_path:
                self.snapshotter.directory.add_origin(self.ckpt_path, trainer.global_step)
            if not self._is_live:
                self._files.load_state_dict(None)
            # The run may overwrite the checkpoint that it began from.
            self._wants_snapshot = self._files.began_from is not None and not self._is_live
            return
        is_branch = self.snapshotter.is_new_branch
        self._files.load_state_dict({} if is_branch else saved.get("files", {}))
        trainer._checkpoint_connector._ckpt_path = self._files.began_from
        for one in (loop, epochs, epochs.val_loop, *optimizations):
            one.on_iteration_done()  # This turns off Lightning's own rules for a restart.
        stack.enter_context(replaced(trainer, num_sanity_val_steps=0))
        self.resumes_mid_epoch, self._stopped_early = saved["mid_epoch"], saved["stopped_early"]
        self._is_out_of_time = trainer.should_stop and self._built_ins.is_out_of_time
        trainer.should_stop |= self._stopped_early or saved.get("stop_is_pending", False)
        self._validates = saved.get("validates")
        self.curve.load_state_dict(saved)
        for name in _METRICS:
            getattr(trainer._logger_connector, name).update(saved[name])
        self._buckets.regroup(saved["buckets"])
        self.snapshotter.announce(self._resumed)
        self._built_ins.load_state_dict(saved, early=True)
        self.loaders.remake(saved, are_outdated=self._built_ins.has_finder)

    def end_restore(self) -> None:
        """Set what `on_train_start` or the making of the loaders may have changed."""
        trainer, saved = self._trainer, self._saved
        self._identity.note_loaders(self.loaders.passes, self._resumed)
        self.snapshotter.watch()
        if not saved:
            return
        loop, module, self._saved = trainer.fit_loop, trainer.lightning_module, {}
        assert self._resumed is not None
        if self.resumes_mid_epoch:
            _set_again(trainer, self._resumed.unsaved)
        self.loaders.load_state_dict(saved)
        self._built_ins.load_state_dict(saved, early=False)
        # After a start from a .ckpt or a finder, Lightning skips that epoch's plateau schedulers.
        loop._restarting = saved.get("restarting", False)
        loop.epoch_loop.val_loop._seen_batches_per_dataloader.update(saved.get("validated", {}))
        restore_logged_totals(trainer, saved["logged"])
        self._metrics.load_sum([saved["torchmetrics"]])
        self._switches.load_state_dict(saved["switches"])
        self._buckets.syncs.load_state_dict(saved.get("syncs", ()))
        set_gradients(list(module.parameters()), saved["gradients"])
        (sharded := ShardedGradients([module])).set_reduced(saved["reduced"])
        sharded.set_own(saved.get("unreduced", {}))
        self._resumed.finish()

    # Lightning's loops

    def begin_epoch(self) -> bool | None:
        """Gives `_validates`, if the run resumes just before a validation."""
        trainer, epochs = self._trainer, self._trainer.fit_loop.epoch_loop
        if self.resumes_mid_epoch:
            for bar in (one for one in trainer.callbacks if isinstance(one, ProgressBar)):
                bar.on_train_epoch_start(trainer, trainer.lightning_module)
        self._is_cut = (
            self.resumes_mid_epoch and epochs.done and not epochs._num_ready_batches_reached()
        )
        validates, self._validates, self.resumes_mid_epoch = self._validates, None, False
        return validates

    def _follow(
        self, stack: ExitStack, holder: Any, name: str, action: Callable[[Any, Any], None]
    ) -> None:
        """In training, give `action` the first argument and the result of each call of a method."""

        def followed(method: Any, first: Any, *more: Any, **options: Any) -> Any:
            result = method(first, *more, **options)
            if self.is_training and self._trainer.training:
                action(first, result)
            return result

        stack.enter_context(wrapped(holder, name, followed))

    def _before_batch(self, batch: Any, _: None) -> None:
        self.curve.before_batch()
        self.snapshotter.check.before_batch(batch)

    def _before_backward(self, loss: torch.Tensor, _: None) -> None:
        self.snapshotter.after_forward(loss)
        self.curve.add_loss(loss)

    def after_batch(self, steps: int) -> None:
        self.has_stepped = True
        if self._trainer.fit_loop.epoch_loop._num_ready_batches_reached():
            self.loaders.after_last_batch()
        for _ in range(steps):
            self.snapshotter.check.after_step(difference_in(self.loaders.passes))

    def before_validation(self, is_planned: bool) -> None:
        # FSDP2's gradients would be lost on another number of ranks.
        if not (self._is_sharded and self._trainer.fit_loop._should_accumulate()):
            loaders = self.loaders.validation or ()
            has_workers = any(getattr(one, "num_workers", 0) for one in loaders)
            with replaced(self, _validates=is_planned):
                self._boundary(True, next="evaluation", provisional=True, has_workers=has_workers)

    def before_sanity_check(self) -> None:
        # No step has been taken, so nothing is saved. Its few batches must not be timed either.
        with replaced(self, _runs_hooks=False):
            self._boundary(True, next="evaluation", provisional=True)

    def after_validation_batch(self) -> None:
        self._checkpointer.poll()

    def after_validation(self) -> bool:
        """Enter the score. Gives whether these weights are among the best that are to be kept."""
        self.curve.after_validation()
        return self._trainer.global_step in self.curve.best_steps

    def note_early_stop(self) -> None:
        """A stop that is asked for during a validation finishes the run. Any other is a pause."""
        self._stopped_early = True

    def before_epoch_hooks(self) -> None:
        self._boundary(True, next="hooks", provisional=True)
        self.curve.before_hooks()

    def after_epoch(self) -> None:
        trainer = self._trainer
        self._stopped_early |= trainer.should_stop and self._built_ins.has_stopped_early
        if self._is_cut:
            return  # With a higher limit, the run goes on from the snapshot inside this epoch.
        epoch = trainer.current_epoch - 1
        self.curve.after_epoch(epoch, has_averaged=self._built_ins.has_averaged_after(epoch))
        self.loaders.end_epoch()
        stops = trainer.should_stop and trainer.fit_loop._can_stop_early
        self.between_steps(mid_epoch=False, last=self._stop_reason(False) is not None or stops)

    def between_steps(self, *, mid_epoch: bool, last: bool) -> None:
        self._is_cut = mid_epoch and last
        if last and self._trainer.should_stop:
            self._is_out_of_time = self._ranks.broadcast(self._built_ins.is_out_of_time)
        requested, self._wants_snapshot = self._wants_snapshot, False
        self._boundary(mid_epoch, ends=last, requested=requested)

    def _boundary(self, mid_epoch: bool, **more: Any) -> None:
        step, best = self._trainer.global_step, self.curve.best_steps
        self._mid_epoch = mid_epoch
        self._checkpointer.between_steps(
            Boundary(
                step, is_best=step in best, best_steps=best, runs_hooks=self._runs_hooks, **more
            )
        )

    def finish(self) -> None:
        self._saved = {}
        self._checkpointer.finish()

    def _stop_reason(self, mid_epoch: bool) -> str | None:
        trainer = self._trainer
        if 0 <= trainer.max_steps <= trainer.global_step:
            return "steps"
        if not mid_epoch and 0 <= trainer.max_epochs <= trainer.current_epoch:
            return "epochs"
        if not trainer.fit_loop._can_stop_early:
            return None
        return (
            "patience" if self._stopped_early else "max_seconds" if self._is_out_of_time else None
        )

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
            checkpoint = _without_secrets(trainer._checkpoint_connector.dump_checkpoint(False))
        self._frozen.find_moved()
        is_averaged = "current_model_state" in checkpoint and not self._is_sharded
        model = checkpoint.pop("current_model_state" if is_averaged else "state_dict")
        model = self._frozen.without_left_out(model)
        averages = self._built_ins.averages(checkpoint, model)
        final = averages.pop("final", {})
        # With ZeRO, only rank 0 has the optimizers' state.
        optimizers = dict(zip(self._optimizers(), checkpoint.pop("optimizer_states"), strict=True))
        checkpoint["callbacks"] = with_keys_as_text(checkpoint["callbacks"])
        datamodule = type(trainer.datamodule).__qualname__
        own_keys = [one for one in checkpoint if one in ("callbacks", "loops", datamodule)]
        own = self._own_state() | {"checkpoint": {key: checkpoint.pop(key) for key in own_keys}}
        is_open = trainer.fit_loop._should_accumulate() if module.automatic_optimization else True
        gradients = (
            pending_gradients(list(module.parameters())) if is_open and not self._is_sharded else {}
        )
        sharded = ShardedGradients([module], is_open=is_open)
        own["unreduced"] = sharded.own()
        reason = self._stop_reason(self._mid_epoch) if self._validates is None else None
        frozen = self._frozen.left_out()
        step, epoch = trainer.global_step, trainer.current_epoch
        return {
            "loop": loop_part(
                step,
                epoch,
                stop_reason=reason,
                curve=self.curve.rows,
                left_out=frozen,
                best_steps=[one for one in self.curve.best_steps if one >= 0][:1],
                validates_average=is_averaged,
                ends_with="average" if final else "last",
            ),
            "model": Part(lambda: model),
            "optimizer": Part(lambda: optimizers),
            **{name: Part(partial(averages.get, name)) for name in averages},
            "final": Part(lambda: reason and final),
            "trainer": {
                **trainer_record(LIGHTNING, self._identity.settings),
                "frozen": Part(lambda: frozen),
                "checkpoint": Part(lambda: checkpoint),
                "gradients": Part(lambda: gradients),
                "sharded_gradients": Part(sharded.reduced),
                "ranks": OfEachRank({name: Part(partial(own.get, name)) for name in own}),
            },
        }

    def _own_state(self) -> dict[str, Any]:
        trainer, loop = self._trainer, self._trainer.fit_loop
        return {
            "mid_epoch": self._mid_epoch,
            "stopped_early": self._stopped_early,
            "stop_is_pending": trainer.should_stop and not loop._can_stop_early,
            "restarting": loop.restarting and self._mid_epoch,
            "validated": dict(loop.epoch_loop.val_loop._seen_batches_per_dataloader),
            "random": RANDOM.state_dict(),
            **self.loaders.state_dict(),
            **self._built_ins.state_dict(),
            "files": self._files.state_dict(),
            "switches": self._switches.state_dict(),
            "buckets": self._buckets.state_dict(),
            "syncs": self._buckets.syncs.state_dict(),
            "logged": logged_totals(loop.epoch_loop._results),
            "torchmetrics": self._metrics.state_dict(),
            **self.curve.state_dict(),
            **({} if self._validates is None else {"validates": self._validates}),
            **{name: dict(getattr(trainer._logger_connector, name)) for name in _METRICS},
        }


def _without_secrets(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A hyperparameter with a secret in it is left out, as one that cannot be stored is."""
    checkpoint = storable(checkpoint)
    unstored = dict(masked(checkpoint.get(UNSTORED, {})))
    for key in ("hyper_parameters", "datamodule_hyper_parameters"):
        given = items_of(checkpoint.get(key) or {})
        hidden = {name: masked(one, name) for name, one in given.items()}
        texts = {name: repr(one) for name, one in hidden.items() if one is not given[name]}
        if texts:
            checkpoint[key] = {name: one for name, one in hidden.items() if name not in texts}
            unstored[key] = unstored.get(key, {}) | texts
    return checkpoint | {UNSTORED: unstored} if unstored else checkpoint


def _set_again(trainer: Any, unsaved: Sequence[str]) -> None:
    """Call each `on_train_epoch_start` that sets what no snapshot can hold, such as a file."""
    module = trainer.lightning_module
    for role, owner in (code_of(trainer) | {"model": module}).items():
        hook = getattr(owner, "on_train_epoch_start", None)
        names = getattr(getattr(hook, "__code__", None), "co_names", ())
        if hook is not None and any(f"{role}.{name}" in unsaved for name in names):
            hook(*() if owner is module else (trainer, module))
