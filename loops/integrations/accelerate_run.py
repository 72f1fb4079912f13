"""The objects that an `Accelerator` has prepared as a snapshot, and the steps between snapshots."""

import atexit
import os
import shutil
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tensorstore_fmt as tsf
from loops.engine.optimizers import optimizer_state
from loops.engine.weights import Weights
from loops.errors import notify
from loops.integrations.hosted import (
    Buckets,
    CheckedSteps,
    RunSettings,
    announce,
    loop_part,
    pending_gradients,
    require_trainer,
    set_gradients,
)
from loops.integrations.prepared import PreparedLoader
from loops.metrics.accumulators import RunningStates
from loops.runtime import wrappers
from loops.runtime.ranks import RankGroup, all_ranks
from loops.runtime.rng import RandomState, seed_from
from loops.snapshots import parts
from loops.snapshots.evidence import Subject
from loops.snapshots.parts import InPlace, OfEachRank, Part, Parts, Stored, Total
from loops.snapshots.reading import read_record
from loops.snapshots.snapshotter import Snapshots, Snapshotter
from tensorstore_fmt.internal import StagingBuffer, Worker, fail_at_exit, stage_in

_NAME = "Accelerate"
_KEPT_IN_A_FOLDER = 2
_PATIENCE_SECONDS = 30


class _InFlight:
    """The process's one save in flight. A thread sees it through, and then frees its folder."""

    def __init__(self) -> None:
        self.buffer = StagingBuffer(shared=True)
        self._copying: Worker[None] | None = None
        self._closing: Worker[None] | None = None
        self._process = os.getpid()
        atexit.register(self._at_exit)

    def start(self, snapshotter: Snapshotter, expired: list[Path]) -> None:
        def finish() -> None:
            try:
                copying.result()
            finally:
                snapshotter.close(None)
            for folder in () if snapshotter.dropped else expired:
                shutil.rmtree(folder)

        self._copying = copying = Worker(snapshotter.wait_for_copy, detached=True)
        self._closing, self._process = Worker(finish, detached=True), os.getpid()
        copying.start()
        self._closing.start()

    def wait_for_copy(self) -> None:
        if self._copying is not None:
            self._copying.wait()

    def wait(self) -> None:
        """Raises the save's error, if it failed."""
        if (closing := self._closing) is not None and self._process == os.getpid():
            closing.wait()
            self._copying = self._closing = None
            closing.result()

    def _at_exit(self) -> None:
        try:
            self.wait()
        except Exception as error:
            fail_at_exit(error)


in_flight = _InFlight()


class _Passes:
    """Follows the passes over the prepared loaders, to tell training from evaluation."""

    def __init__(self, steps: CheckedSteps) -> None:
        self._steps = steps
        self._under_way: list[PreparedLoader] = []
        self.training: list[PreparedLoader] | None = None
        """The loaders that were under way at the latest update. None before the first."""
        self._current: list[PreparedLoader] = []
        """Those of them that have not begun another pass since."""

    def batches(self, loader: PreparedLoader, own: Iterator[Any]) -> Iterator[Any]:
        if _among(loader, self._under_way) and _among(loader, self._current):
            # A pass inside the training pass over the same loader must not move its position.
            yield from loader.stock
            return
        if not loader.feed.goes_on:
            self._current = [one for one in self._current if one is not loader]
        self._under_way.append(loader)
        try:
            for batch in own:
                if self.training is None or _among(loader, self.training):
                    self._steps.begin(batch)
                yield batch
        finally:
            del self._under_way[next(n for n, one in enumerate(self._under_way) if one is loader)]

    def updated(self) -> None:
        self.training, self._current = list(self._under_way), list(self._under_way)

    def restored(self, training: list[PreparedLoader] | None) -> None:
        self.training, self._current = training, list(training or ())

    def is_left_for_good(self, loader: PreparedLoader) -> bool:
        """A script that breaks out of training and saves means to go on there. Evaluation not."""
        is_live = _among(loader, self._under_way) or loader.feed.goes_on
        return self.training is not None and not is_live and not _among(loader, self._current)


def _among(loader: object, loaders: list[Any]) -> bool:
    return any(one is loader for one in loaders)


class AccelerateRun:
    """The state of the objects that an `Accelerator` has prepared, as the parts of a snapshot."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator: Any = accelerator
        self._stack = ExitStack()
        self._ranks: RankGroup | None = None
        self._group: Any = None
        self.steps = CheckedSteps()
        self.passes = _Passes(self.steps)
        self.wrapped: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """A weak reference to each model in its wrappers, of which Accelerate keeps no list."""
        self._updates = 0
        self._accumulating = self._warned = False
        self._watched: weakref.WeakSet[Any] = weakref.WeakSet()

    def __reduce__(self) -> Any:
        return AccelerateRun, (self._accelerator,)

    @contextmanager
    def together(self, call: str) -> Iterator[RankGroup]:
        """Begin a call that all ranks make, once the save before it has ended."""
        in_flight.wait()
        message = (
            f"{call} is waiting for the other processes. All must call it, not only the main one."
        )
        reminder = threading.Timer(_PATIENCE_SECONDS, notify, (message,), {"of_this_rank": True})
        reminder.daemon = True
        reminder.start()
        try:
            if self._ranks is None:
                self._ranks = self._stack.enter_context(all_ranks())
                self._group = self._stack.enter_context(all_ranks())._group
            self._ranks.max(0)
        finally:
            reminder.cancel()
        yield self._ranks

    def close(self) -> None:
        self.steps.conclude()
        if self.steps.check is not None:
            self.steps.check.wait()
        self.steps.check, self._ranks = None, None
        self._stack.close()

    # Steps

    def watch(self, optimizer: Any) -> None:
        # A wrapper that never ran Optimizer.__init__ takes no hooks.
        if optimizer not in self._watched and hasattr(optimizer, "_optimizer_step_post_hooks"):
            self._watched.add(optimizer)
            optimizer.register_step_pre_hook(lambda *arguments: in_flight.wait_for_copy())
            optimizer.register_step_post_hook(self._after_update)

    def before_backward(self, loss: Any) -> None:
        self._accumulating = True
        self.steps.add_loss(loss)
        active = self._accelerator.gradient_state.active_dataloader
        if active is None or isinstance(active, PreparedLoader):
            return
        for loader in self._loaders():
            if loader.dataset is active.dataset:
                loader.end_pass()
                self._warn_of_other_loader()

    def _warn_of_other_loader(self) -> None:
        if not self._warned:
            self._warned = True
            notify(
                "This epoch is read through a copy of the prepared loader, whose position is not "
                "saved, so a resume is not exact. Iterate over the prepared loader itself: after "
                "load_state, it goes on where it stopped."
            )

    def _after_update(self, *arguments: Any) -> None:
        self._updates, self._accumulating = self._updates + 1, False
        self.passes.updated()
        differences = (loader.feed.difference for loader in self._loaders())
        self.steps.end(next(filter(None, differences), None))

    # Saving and loading

    def save(self, folder: Path) -> Snapshotter:
        """Copy the state aside. The optimizers' part of that goes on until their next step."""
        accelerator, snapshotter = self._accelerator, self._snapshotter(folder)
        ranks, subject = snapshotter.ranks, snapshotter.subject
        self.steps.conclude()
        snapshotter.open(**{"group": self._group} if ranks.distributed else {})
        try:
            stage_in(snapshotter.checkpoints, in_flight.buffer)
            weights = [Weights(model, (), ranks).live() for model in accelerator._models]
            for hook in accelerator._save_model_state_pre_hook.values():
                hook(accelerator._models, weights, str(folder))
            # A hook takes out the models that it saves itself, often on the main process alone.
            del weights[ranks.broadcast(len(weights)) :]
            for loader in filter(self.passes.is_left_for_good, self._loaders()):
                loader.end_pass()
            if self._accumulating and any(map(wrappers.shards, accelerator._models)):
                notify("FSDP2's gradients in mid-accumulation are not saved. Save after an update.")
            late = optimizer_state(subject.optimizers.values(), subject.trained())
            saved = self._parts(
                snapshotter, [Part(partial(weights.__getitem__, n)) for n in range(len(weights))]
            )
            snapshotter.save(self._updates, saved, best=False, background=True, overlap=late)
        except BaseException as error:
            snapshotter.close(type(error))
            raise
        self.steps.follow(snapshotter.check)
        return snapshotter

    def load(self, path: Path) -> None:
        accelerator, folder = self._accelerator, path.parent if path.is_file() else path
        snapshotter, notices = self._snapshotter(folder), list[str]()
        ranks, models = snapshotter.ranks, list(accelerator._models)
        for hook in accelerator._load_model_state_pre_hook.values():
            hook(models, str(folder))
        orders: dict[int, list[int]] = {}
        targets = [InPlace(dict, partial(_load_model, model)) for model in models]
        saved = self._parts(snapshotter, targets, orders)

        def restore(file: tsf.File) -> int:
            require_trainer(file, _NAME)
            self._require_same_objects(file, len(models))
            notices[:] = self._settings.notices(file)
            parts.restore(saved, file, ranks)
            self._updates = read_record(file).progress.step
            if ranks.rank and len(file.keys("trainer", "ranks")) != ranks.size:
                seed_from(torch.initial_seed(), "training", ranks.rank, self._updates)
            return self._updates

        snapshotter.open(readonly=True, **{"group": self._group} if ranks.distributed else {})
        with ExitStack() as stack:
            stack.push(snapshotter.close)
            if path.is_file():
                snapshotter.checkpoints.rewind(path)
            restored = snapshotter.restore_newest(restore)
        self._buckets(ranks).regroup(orders)
        self.steps.follow(snapshotter.check)
        announce(snapshotter.check, str(restored), self._updates, notices)

    def _require_same_objects(self, file: tsf.File, models: int) -> None:
        now, saved = self._counts(models), file.load("trainer", "counts")
        # As in Accelerate, a script may prepare less than was saved, for evaluation say.
        unequal = (kind for kind, count in now.items() if saved[kind] != count)
        wrong = (
            kind for kind in unequal if now[kind] > saved[kind] or kind == "registered objects"
        )
        if changed := [f"{saved[kind]} {kind} and this script {now[kind]}" for kind in wrong]:
            raise tsf.Mismatch(
                f"{file.path} has {'; '.join(changed)}. Prepare and register the same objects, in "
                "the same order, before load_state."
            )

    def _counts(self, models: int) -> dict[str, int]:
        accelerator = self._accelerator
        return {
            "models": models,
            "optimizers": len(accelerator._optimizers),
            "schedulers": len(accelerator._schedulers),
            "registered objects": len(accelerator._custom_objects),
        }

    def _snapshotter(self, folder: Path) -> Snapshotter:
        accelerator, ranks = self._accelerator, self._ranks
        assert ranks is not None
        loaders = self.passes.training or self._loaders()
        subject = Subject(
            _named("model", accelerator._models),
            _named("optimizer", [one.optimizer for one in accelerator._optimizers]),
            loaders[0].feed.data if loaders else None,
            {"registered": accelerator._custom_objects},
            "register_for_checkpointing",
            half_precision=accelerator.mixed_precision != "no",
            ignored=[self, accelerator, accelerator.state, accelerator.gradient_state],
        )
        training = {
            "gradient_accumulation_steps": accelerator.gradient_accumulation_steps,
            "mixed_precision": accelerator.mixed_precision,
        }
        together = torch.nn.ModuleList(accelerator._models)
        self._settings = RunSettings({"training": training}, together, accelerator.device, ranks)
        return Snapshotter(Snapshots(folder, keep_last=_KEPT_IN_A_FOLDER), ranks, subject)

    def _loaders(self) -> list[PreparedLoader]:
        return [one for one in self._accelerator._dataloaders if isinstance(one, PreparedLoader)]

    def _buckets(self, ranks: RankGroup) -> Buckets:
        found = (self.wrapped[one]() for one in self._accelerator._models if one in self.wrapped)
        return Buckets([model for model in found if model is not None], ranks)

    def _parameters(self) -> list[torch.Tensor]:
        models = (one for one in self._accelerator._models if not wrappers.shards(one))
        return [parameter for model in models for parameter in model.parameters()]

    def _parts(self, snapshotter: Snapshotter, models: Sequence[Part], orders: Any = None) -> Parts:
        accelerator, loaders, subject = self._accelerator, self._loaders(), snapshotter.subject
        metrics, parameters = RunningStates(subject.modules), self._parameters()
        epoch = max((one.feed.epoch for one in self.passes.training or ()), default=0)
        gradients = pending_gradients(parameters) if self._accumulating else {}
        buckets = self._buckets(snapshotter.ranks)
        return {
            "loop": loop_part(self._updates, epoch),
            "model": models[0] if models else Part(dict),
            "optimizer": {
                name.replace("optimizer", "main"): one for name, one in subject.optimizers.items()
            },
            "trainer": {
                "name": Part(lambda: _NAME),
                "settings": Part(self._settings.state_dict),
                "check": snapshotter.check,
                "counts": Part(partial(self._counts, len(models))),
                "other_models": dict(enumerate(models[1:])),
                "schedulers": dict(enumerate(one.scheduler for one in accelerator._schedulers)),
                **({} if accelerator.scaler is None else {"scaler": accelerator.scaler}),
                "registered": dict(enumerate(accelerator._custom_objects)),
                "gradients": Part(lambda: gradients, partial(set_gradients, parameters)),
                "buckets": Part(buckets.state_dict, lambda saved: orders.update(saved)),
                "ranks": OfEachRank(
                    {
                        "place": Part(self._place, self._go_to),
                        "data": {
                            n: Part(one.state_dict, one.load_state_dict)
                            for n, one in enumerate(loaders)
                        },
                        "torchmetrics": Total(metrics.state_dict, metrics.load_sum),
                        "random": RandomState(),
                    }
                ),
            },
        }

    def _place(self) -> dict[str, Any]:
        training = self.passes.training
        return {
            "step": self._accelerator.step,
            "sync_gradients": self._accelerator.sync_gradients,
            "accumulating": self._accumulating,
            "training": training and [_among(one, training) for one in self._loaders()],
        }

    def _go_to(self, place: dict[str, Any]) -> None:
        self._accelerator.step, self._accumulating = place["step"], place["accumulating"]
        self._accelerator.sync_gradients = place["sync_gradients"]
        flags = zip(self._loaders(), place["training"] or (), strict=False)
        self.passes.restored(
            None if place["training"] is None else [one for one, on in flags if on]
        )


def _named(kind: str, objects: list[Any]) -> dict[str, Any]:
    return {f"{kind} {number}" if number else kind: one for number, one in enumerate(objects)}


def _load_model(model: torch.nn.Module, stored: Stored) -> None:
    stored.load_into(model)
