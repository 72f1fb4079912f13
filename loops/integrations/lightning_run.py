"""One call of a Lightning trainer's `fit`: its place in the loops, and what its snapshots hold."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import EarlyStopping, ProgressBar
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _Metadata,
    _ResultMetric,
    _Sync,
)

import tensorstore_fmt as tsf
from loops.engine.weights import Weights
from loops.errors import notify
from loops.integrations.feed import Feed, has_started_workers, start_workers
from loops.integrations.hosted import (
    Buckets,
    HostedRun,
    RunSettings,
    loop_part,
    pending_gradients,
    replaced,
    set_gradients,
)
from loops.metrics.accumulators import RunningStates
from loops.runtime import rng
from loops.runtime.wrappers import Modes, Switches
from loops.snapshots.evidence import Subject
from loops.snapshots.parts import OfEachRank, Part, Parts
from loops.snapshots.reading import read_record
from loops.snapshots.snapshotter import Snapshots
from tensorstore_fmt.internal import PartialModule, Row, load_with_classes
from tensorstore_fmt.lightning import storable

_METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


def _logged_totals(results: Any) -> dict[str, Any]:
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


def _restore_logged_totals(trainer: Any, saved: dict[str, Any]) -> None:
    module = trainer.lightning_module
    for key, one in saved.items():
        meta = _Metadata(**one["call"])
        meta.sync = _Sync(trainer.strategy.reduce, **one["sync"])
        total = _ResultMetric(meta, is_tensor=one["state"] is not None)
        state = one["state"] or {"value": module.get_submodule(meta.metric_attribute)}
        vars(total).update(state, _update_count=1)
        trainer.fit_loop.epoch_loop._results[key] = total.to(module.device)
        # Lightning resets the totals in what it takes for an epoch's first batch.
        trainer._logger_connector._first_loop_iter = False


class LightningRun(pl.Callback):
    """One call of `fit`: its parts, and its place in Lightning's loops."""

    hosted: HostedRun

    def __init__(self, trainer: Any, options: Snapshots, stack: ExitStack) -> None:
        self._trainer: Any = trainer
        self._options, self._stack = options, stack
        self._is_sharded = isinstance(trainer.strategy, strategies.ModelParallelStrategy)
        self.is_training = self.resumes_mid_epoch = self.stopped_early = False
        self._feeds: list[Feed] = []
        self._positions: list[dict[str, Any]] | None = None
        """Those after the latest batch, where Lightning has read one more."""
        self._saved: dict[str, Any] = {}
        """This rank's state in the snapshot, until the loop has come to its place."""
        self._path: str | None = None
        self._frozen: dict[str, Any] = {}
        self._curve: list[Row] = []
        self._losses: list[Any] = [0.0, 0]
        self._best: float | None = None
        self._is_cut = False

    @property
    def is_restoring(self) -> bool:
        return bool(self._saved)

    # The restore

    def open(self) -> dict[str, Any] | None:
        """The newest snapshot as one of Lightning's checkpoints, if there is one."""
        trainer, module = self._trainer, self._trainer.lightning_module
        self._refuse_unsupported()
        subject = Subject({"model": module}, {}, None, {}, "a callback or on_save_checkpoint")
        self.hosted = hosted = HostedRun("Lightning", self._options, subject, self._stack)
        groups = {
            "training": {
                "hparams": dict(module.hparams),
                "accumulate_grad_batches": trainer.accumulate_grad_batches,
                "gradient_clip_val": trainer.gradient_clip_val,
                "precision": trainer.precision,
            },
            "limits": {"max_steps": trainer.max_steps, "max_epochs": trainer.max_epochs},
        }
        hosted.settings = RunSettings(groups, module, trainer.strategy.root_device, hosted.ranks)
        self._switches = Switches({"model": module}, Modes(module))
        self._weights = Weights(module, module.parameters(), hosted.ranks)
        self._frozen = self._weights.frozen() if self._options.skip_frozen else {}
        hosted.fingerprints.of(self._frozen)
        self._checkpoint: dict[str, Any] | None = None
        self._path = hosted.snapshotter.resume(self._restore)
        checkpoint, self._checkpoint = self._checkpoint, None
        return checkpoint

    def _refuse_unsupported(self) -> None:
        trainer = self._trainer
        if self._is_sharded and trainer.strategy.device_mesh["tensor_parallel"].size() > 1:
            raise NotImplementedError(
                "Exact resume does not support tensor parallelism. Give ModelParallelStrategy "
                "tensor_parallel_size=1, or leave out snapshots=."
            )
        if (self._options.keep_best or 0) > 1:
            notify("Under Lightning, keep_best keeps one snapshot. ModelCheckpoint has save_top_k.")
        if self._options.keep_best and not getattr(trainer.checkpoint_callback, "monitor", None):
            raise ValueError(
                "keep_best needs a ModelCheckpoint with monitor=, to say what is best."
            )

    def _restore(self, file: tsf.File) -> int:
        trainer, ranks, step = self._trainer, self.hosted.ranks, self.hosted.admit(file)
        parameters, left_out = self._weights.parameters, file.load("trainer", "frozen")
        self.hosted.fingerprints.check(left_out, parameters, str(file.path))
        frozen = {name: parameters[name] for name in left_out}
        same_ranks = len(file.keys("trainer", "ranks")) == ranks.size
        saved = load_with_classes(file, "trainer", "ranks", ranks.rank * same_ranks)
        checkpoint = load_with_classes(file, "trainer", "checkpoint") | saved.pop("checkpoint")
        if self._is_sharded:
            file.load_into(PartialModule(trainer.lightning_module, list(frozen.values())), "model")
            file.load_into(self._optimizers(), "optimizer")
        else:
            checkpoint["state_dict"] = load_with_classes(file, "model")
            checkpoint["state_dict"].update({name: one.detach() for name, one in frozen.items()})
            checkpoint["optimizer_states"] = list(load_with_classes(file, "optimizer").values())
        saved["gradients"] = (
            file.load("trainer", "gradients") if same_ranks and not self._is_sharded else {}
        )
        if not same_ranks:
            saved["random"] = None if ranks.rank else saved["random"]
            saved["torchmetrics"] = {} if ranks.rank else saved["torchmetrics"]
        self._saved, self._checkpoint = saved, checkpoint
        self._curve = read_record(file).progress.curve
        return step

    def begin(self, stack: ExitStack) -> None:
        """The strategy is set up, and Lightning has restored what it knows of."""
        trainer, hosted, saved = self._trainer, self.hosted, self._saved
        module, loop = trainer.lightning_module, trainer.fit_loop
        stack.enter_context(hosted.signals)
        stack.enter_context(replaced(self, is_training=True))
        stack.callback(self._close_feeds)
        callbacks = [
            one for one in trainer.callbacks if not type(one).__module__.startswith("lightning.")
        ]
        subject = hosted.subject
        subject.code = {type(one).__name__: one for one in callbacks}
        subject.half_precision = "16" in str(trainer.precision)
        subject.ignored = [trainer, self]
        trainer.callbacks.insert(0, self)
        stack.callback(trainer.callbacks.remove, self)
        self._metrics = RunningStates({"model": module})
        self._buckets = Buckets([trainer.strategy.model], hosted.ranks)
        if self._path is None:
            return
        epochs = loop.epoch_loop
        for one in (
            loop,
            epochs,
            epochs.val_loop,
            epochs.automatic_optimization,
            epochs.manual_optimization,
        ):
            one.on_iteration_done()  # This turns off Lightning's own rules for a restart.
        stack.enter_context(replaced(trainer, num_sanity_val_steps=0))
        self.resumes_mid_epoch, self.stopped_early = saved["mid_epoch"], saved["stopped_early"]
        trainer.should_stop = self.stopped_early
        self._losses, self._best = saved["losses"], saved["best"]
        for name in _METRICS:
            getattr(trainer._logger_connector, name).update(saved[name])
        self._buckets.regroup(saved["buckets"])
        hosted.resumed(self._path)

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
        self._put_feeds_in(loop._combined_loader)
        self._used_up = saved["used_up"]
        loop._last_train_dl_reload_epoch = saved["loaders_made_in"]
        if not loop._should_reload_train_dl:
            for feed, position in zip(self._feeds, saved["data"], strict=True):
                feed.load_state_dict(position)
        trainer.accumulate_grad_batches = saved["accumulate"] or trainer.accumulate_grad_batches
        _restore_logged_totals(trainer, saved["logged"])
        self._metrics.load_sum([saved["torchmetrics"]])
        self._switches.load_state_dict(saved["switches"])
        set_gradients(list(module.parameters()), saved["gradients"])
        if saved["random"] is None:
            rng.seed_from(
                torch.initial_seed(), "training", trainer.global_rank, trainer.global_step
            )
        else:
            rng.RandomState().load_state_dict(saved["random"])

    # The data

    def feed(self, combined: Any) -> None:
        """Stand in for the loaders. `trainer.train_dataloader` still gives the user's own."""
        self._close_feeds()
        loaders = [one.data if isinstance(one, Feed) else one for one in combined.flattened]
        combined.flattened = loaders
        self._feeds = [Feed(loader, number=number) for number, loader in enumerate(loaders)]
        for feed in self._feeds:
            feed.set_epoch(self._trainer.current_epoch)
        self._put_feeds_in(combined)
        if self._saved:
            combined._flattened = [_Unread(feed) for feed in self._feeds]

    def _put_feeds_in(self, combined: Any) -> None:
        combined._flattened = list(self._feeds)

    def _close_feeds(self) -> None:
        for feed in self._feeds:
            feed.close()

    def _validation_loaders(self) -> list[Any] | None:
        combined = self._trainer.fit_loop.epoch_loop.val_loop._combined_loader
        return None if combined is None else list(combined.flattened)

    # Lightning's loops

    def begin_epoch(self, fetcher: Any) -> None:
        trainer, subject = self._trainer, self.hosted.subject
        subject.optimizers = self._optimizers()
        subject.data = (
            self._feeds[0].data if len(self._feeds) == 1 else [one.data for one in self._feeds]
        )
        if self.resumes_mid_epoch:
            iterator = fetcher.combined_loader._iterator
            if self._used_up is not None:
                iterator._consumed = [
                    a or b for a, b in zip(iterator._consumed, self._used_up, strict=True)
                ]
            for bar in (one for one in trainer.callbacks if isinstance(one, ProgressBar)):
                bar.on_train_epoch_start(trainer, trainer.lightning_module)
        self._is_cut, self.resumes_mid_epoch = False, False

    def before_batch(self, fetcher: Any) -> None:
        has_read_ahead = bool(getattr(fetcher, "batches", None))
        self._positions = [feed.state_dict() for feed in self._feeds] if has_read_ahead else None

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self.hosted.steps.begin(batch)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: torch.Tensor) -> None:
        self.hosted.steps.add_loss(loss)
        scale = trainer.accumulate_grad_batches if pl_module.automatic_optimization else 1
        self._losses = [self._losses[0] + loss.detach().float().mean() * scale, self._losses[1] + 1]

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self.hosted.snapshotter.wait_for_copy()

    def after_batch(self, steps: int) -> None:
        for _ in range(steps):
            self.hosted.steps.end(next(filter(None, (f.difference for f in self._feeds)), None))

    def after_epoch(self) -> None:
        trainer, (total, count) = self._trainer, self._losses
        stoppers = (one for one in trainer.callbacks if isinstance(one, EarlyStopping))
        self.stopped_early |= trainer.should_stop and any(
            one.stopping_reason.value for one in stoppers
        )
        if self._is_cut:
            return  # With a higher limit, the run goes on from the snapshot inside this epoch.
        validation = trainer.callback_metrics.get("val_loss")
        total, count = self.hosted.ranks.sum(float(total), count)
        row = Row(
            trainer.current_epoch - 1,
            total / count if count else torch.nan,
            validation_loss=None if validation is None else float(validation),
            step=trainer.global_step,
        )
        self._curve = [*self._curve, self.hosted.ranks.broadcast(row)]
        self._losses, self._positions = [0.0, 0], None
        for feed in self._feeds:
            feed.end_pass()
        self.between_steps(
            mid_epoch=False, last=self._stop_reason(False) is not None or trainer.should_stop
        )

    def between_steps(self, *, mid_epoch: bool, last: bool) -> None:
        score = getattr(self._trainer.checkpoint_callback, "best_model_score", None)
        best = float(score) if self._options.keep_best and score is not None else None
        is_best, self._best, self._is_cut = best != self._best, best, mid_epoch and last
        parts = partial(self._parts, mid_epoch)
        self.hosted.between_steps(
            self._trainer.global_step, parts, wanted=is_best, best=is_best, last=last
        )

    def finish(self) -> None:
        self._saved = {}
        self.hosted.finish()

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

    def _parts(self, mid_epoch: bool) -> Parts:
        trainer, module = self._trainer, self._trainer.lightning_module
        # The strategy would gather or copy what the ranks can write where it lies.
        in_place = {
            "lightning_module_state_dict": self._weights.live,
            "optimizer_state": lambda one: one.state_dict(),
        }
        with replaced(trainer.strategy, **in_place if self._is_sharded else {}):
            checkpoint = storable(trainer._checkpoint_connector.dump_checkpoint(False))
        model = checkpoint.pop("state_dict")
        frozen = {name: one for name, one in self._frozen.items() if not one.requires_grad}
        for name in frozen:
            model.pop(name, None)
        # With ZeRO, only rank 0 has the optimizers' state.
        optimizers = dict(zip(self._optimizers(), checkpoint.pop("optimizer_states"), strict=True))
        own_keys = {"callbacks", "loops", type(trainer.datamodule).__qualname__} & checkpoint.keys()
        own = self._own_state(mid_epoch) | {
            "checkpoint": {key: checkpoint.pop(key) for key in own_keys}
        }
        is_open = trainer.fit_loop._should_accumulate() if module.automatic_optimization else True
        gradients = (
            pending_gradients(list(module.parameters())) if is_open and not self._is_sharded else {}
        )
        reason = self._stop_reason(mid_epoch)
        step, epoch = trainer.global_step, trainer.current_epoch
        return {
            "loop": loop_part(step, epoch, stop_reason=reason, curve=self._curve, left_out=frozen),
            "model": Part(lambda: model),
            "optimizer": Part(lambda: optimizers),
            "final": Part(lambda: reason and {}),
            "trainer": {
                **self.hosted.own_parts(),
                "frozen": Part(lambda: self.hosted.fingerprints.of(frozen)),
                "checkpoint": Part(lambda: checkpoint),
                "gradients": Part(lambda: gradients),
                "ranks": OfEachRank({name: Part(partial(own.get, name)) for name in own}),
            },
        }

    def _own_state(self, mid_epoch: bool) -> dict[str, Any]:
        trainer, loop, validation = (
            self._trainer,
            self._trainer.fit_loop,
            self._validation_loaders(),
        )
        is_scheduled = any(
            isinstance(one, pl.callbacks.GradientAccumulationScheduler) for one in trainer.callbacks
        )
        return {
            "mid_epoch": mid_epoch,
            "stopped_early": self.stopped_early,
            "random": rng.RandomState().state_dict(),
            "data": self._positions or [feed.state_dict() for feed in self._feeds],
            "used_up": getattr(loop._combined_loader._iterator, "_consumed", None),
            "loaders_made_in": loop._last_train_dl_reload_epoch,
            "validation_workers": validation and list(map(has_started_workers, validation)),
            "accumulate": trainer.accumulate_grad_batches if is_scheduled else None,
            "switches": self._switches.state_dict(),
            "buckets": self._buckets.state_dict(),
            "logged": _logged_totals(loop.epoch_loop._results),
            "torchmetrics": self._metrics.state_dict(),
            "losses": self._losses,
            "best": self._best,
            **{name: dict(getattr(trainer._logger_connector, name)) for name in _METRICS},
        }


class _Unread:
    """Gives Lightning a loader's length, and no batch, until the loader has been restored."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed

    def __len__(self) -> int:
        return len(self._feed)

    def __iter__(self) -> Any:
        return iter(())
