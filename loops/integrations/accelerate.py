"""Accelerate's `Accelerator` with exact resume, through `save_state` and `load_state`."""

import atexit
import os
import re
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
from loops.engine.weights import Weights
from loops.errors import notify
from loops.integrations.hosted import (
    Buckets,
    CheckedSteps,
    RunSettings,
    announce,
    loop_part,
    optimizer_state,
    pending_gradients,
    require_trainer,
    set_gradients,
)
from loops.metrics.accumulators import RunningStates
from loops.runtime import wrappers
from loops.runtime.ranks import RankGroup, all_ranks
from loops.runtime.rng import RandomState, seed_from
from loops.snapshots import parts
from loops.snapshots.evidence import Subject
from loops.snapshots.parts import InPlace, OfEachRank, Part, Parts, Stored, Total
from loops.snapshots.reading import read_record
from loops.snapshots.snapshotter import Snapshots, Snapshotter
from tensorstore_fmt.internal import (
    StagingBuffer,
    Worker,
    entries_in,
    fail_at_exit,
    file_of_step,
    missing_extra,
    stage_in,
)

try:
    import accelerate

    from loops.integrations.prepared import (
        PreparedLoader,
        is_prepared,
        refuse_unsupported,
        resumable,
    )
except ImportError as error:
    raise missing_extra("This Accelerator", "'tensorstore-fmt[accelerate]'") from error

__all__ = ["Accelerator"]

_NAME = "Accelerate"
_KEPT_IN_A_FOLDER = 2
_PATIENCE_SECONDS = 30


class _NoCheckpoint(FileNotFoundError, ValueError):
    """Accelerate raises ValueError for a folder that is missing."""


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


_in_flight = _InFlight()


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """`accelerate.Accelerator`, whose `load_state` goes on with the bits of an unbroken run.

    It takes the same arguments. `save_state` writes in the background, atomically and with
    checksums, and holds the position of each prepared loader.
    """

    _dataloaders: list[Any]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        refuse_unsupported(self)
        if self.project_configuration.save_on_each_node:
            raise NotImplementedError(
                "Exact resume does not support save_on_each_node. All ranks need one directory."
            )
        self._run = _Run(self)

    @property
    def resume_verified(self) -> bool | None:
        """Whether the steps after `load_state` had the same bits. None if none was compared."""
        return self._run.steps.verified

    def prepare_data_loader(self, data_loader: Any, *arguments: Any, **options: Any) -> Any:
        """As Accelerate does, but the loader has a position that `save_state` holds."""
        prepared = super().prepare_data_loader(data_loader, *arguments, **options)
        if isinstance(prepared, PreparedLoader) or not is_prepared(prepared):
            return prepared
        index = next(n for n, one in enumerate(self._dataloaders) if one is prepared)
        self._dataloaders[index] = loader = resumable(prepared, number=index)
        loader.watcher = self._run.passes
        return loader

    def prepare_model(self, model: Any, *arguments: Any, **options: Any) -> Any:
        prepared = super().prepare_model(model, *arguments, **options)
        self._run.wrapped[model] = weakref.ref(prepared)
        return prepared

    def prepare_optimizer(self, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        prepared = super().prepare_optimizer(optimizer, *arguments, **options)
        self._run.watch(prepared.optimizer)
        return prepared

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """As Accelerate does, without reading them. A restored loader does not skip twice."""
        if not isinstance(dataloader, PreparedLoader):
            return super().skip_first_batches(dataloader, num_batches)
        dataloader.skip(num_batches)
        return dataloader

    def backward(self, loss: Any, **options: Any) -> None:
        self._run.before_backward(loss)
        super().backward(loss, **options)

    def save_state(
        self, output_dir: str | None = None, safe_serialization: bool = True, **options: Any
    ) -> Path:
        """Begin to save the run in a folder, and give that folder. All processes must call this.

        The snapshot is on disk once `wait_for_everyone`, `end_training` or the next `save_state`
        or `load_state` has returned, or the script has ended. Nothing is ever pickled, whatever
        `safe_serialization` says.
        """
        if options:
            raise TypeError(f"save_state has no use for {', '.join(options)}.")
        config, expired = self.project_configuration, []
        with self._run.together("save_state") as ranks:
            if config.automatic_checkpoint_naming:
                earlier = ranks.broadcast(self._numbered_folders())
                folder = Path(self.project_dir, "checkpoints", f"checkpoint_{config.iteration}")
                if folder in earlier and ranks.broadcast(_holds_checkpoint(folder)):
                    raise ValueError(
                        f"Checkpoint directory {folder} already exists. Call load_state() to go "
                        "on with that run, or use another project_dir."
                    )
                if config.total_limit is not None and ranks.rank == 0:
                    others = [one for one in earlier if one != folder]
                    whole = [one for one in others if _holds_checkpoint(one)]
                    kept = whole[::-1][: max(config.total_limit - 1, 0)]
                    expired = [one for one in others if one not in kept]
            elif output_dir is None:
                raise ValueError("No output_dir provided and automatic checkpoint naming is off.")
            else:
                folder = Path(output_dir).expanduser()
        _in_flight.start(self._run.save(folder), expired)
        config.iteration += 1
        return folder

    def load_state(
        self,
        input_dir: str | None = None,
        load_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """Go on from a folder's newest intact snapshot, or from a stock checkpoint.

        Each prepared loader's next iterator gives the rest of the pass that it was in.

        Raises:
            FileNotFoundError: If there is no checkpoint, as after a kill during the first save.
        """
        config = self.project_configuration
        with self._run.together("load_state") as ranks:
            automatic = config.automatic_checkpoint_naming
            numbered = ranks.broadcast(self._numbered_folders()) if automatic else []
            if input_dir is None and not automatic:
                raise ValueError(
                    "No input_dir provided and automatic checkpoint naming is disabled."
                )
            named = [Path(file_of_step(input_dir) or input_dir).expanduser()] if input_dir else []
            found = ranks.broadcast([one for one in named or numbered if _holds_checkpoint(one)])
        if not found:
            where = input_dir or Path(self.project_dir, "checkpoints")
            raise _NoCheckpoint(
                f"There is no checkpoint in {where}. If a save to it had begun, that was cut off."
            )
        for folder in reversed(found):
            try:
                if ranks.broadcast(_is_stock(folder)):
                    self._load_stock_state(folder, load_kwargs, options)
                else:
                    self._run.load(folder)
                break
            except tsf.CorruptFile as error:
                if folder == found[0]:
                    raise
                notify(f"{folder} is damaged, so the checkpoint before it is used. {error}")
        if numbered:
            config.iteration = _number(numbered[-1]) + 1

    def wait_for_everyone(self) -> None:
        """As Accelerate does, and also until the latest `save_state` is on disk."""
        _in_flight.wait()
        super().wait_for_everyone()

    def end_training(self) -> None:
        """As Accelerate does, once the latest `save_state` is on disk."""
        _in_flight.wait()
        self._run.close()
        super().end_training()

    def _load_stock_state(self, folder: Path, load_kwargs: Any, options: dict[str, Any]) -> None:
        loaders = self._dataloaders
        self._dataloaders = [getattr(one, "stock", one) for one in loaders]
        try:
            super().load_state(str(folder), load_kwargs, **options)
        finally:
            self._dataloaders = loaders
        notify(
            f"{folder} is a stock checkpoint, which holds no loader's position. Use "
            "skip_first_batches to go on inside an epoch."
        )

    def _numbered_folders(self) -> list[Path]:
        folders = Path(self.project_dir, "checkpoints").glob("checkpoint_*")
        return sorted((one for one in folders if _number(one) >= 0), key=_number)


def _number(folder: Path) -> int:
    found = re.fullmatch(r"checkpoint_([0-9]+)", folder.name)
    return int(found[1]) if found else -1


def _has_snapshots(folder: Path) -> bool:
    return folder.is_dir() and bool(entries_in(os.listdir(folder)))


def _is_stock(folder: Path) -> bool:
    return (folder / "random_states_0.pkl").exists() and not _has_snapshots(folder)


def _holds_checkpoint(path: Path) -> bool:
    return path.is_file() or _has_snapshots(path) or _is_stock(path)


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


class _Run:
    """The state of the objects that an `Accelerator` has prepared, as the parts of a snapshot."""

    def __init__(self, accelerator: Accelerator) -> None:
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
        return _Run, (self._accelerator,)

    @contextmanager
    def together(self, call: str) -> Iterator[RankGroup]:
        """Begin a call that all ranks make, once the save before it has ended."""
        _in_flight.wait()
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
            optimizer.register_step_pre_hook(lambda *arguments: _in_flight.wait_for_copy())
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
            stage_in(snapshotter.checkpoints, _in_flight.buffer)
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
