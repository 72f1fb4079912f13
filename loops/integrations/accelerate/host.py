"""An `Accelerator` as a host: what it has prepared as parts, and the steps between its saves."""

import multiprocessing.util
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.checkpointing import load_custom_state

import tensorstore_fmt as tsf
from loops.data.passes import difference_in
from loops.errors import notify
from loops.integrations.accelerate.meeting import all_come
from loops.integrations.accelerate.passes import PassWatcher
from loops.integrations.accelerate.starts import Starts
from loops.integrations.accelerate.stock import run_save
from loops.integrations.accelerate.unregistered import report_unregistered, why_steps_prove_nothing
from loops.integrations.patching import replaced
from loops.integrations.prepared import PreparedLoader
from loops.integrations.stock_files import StockFiles
from loops.metrics.accumulators import RunningStates
from loops.runtime import wrappers
from loops.runtime.ranks import RankGroup, all_ranks, reminding
from loops.snapshots.host import Host, loop_part, trainer_record
from loops.snapshots.options import Snapshots
from loops.snapshots.settings import trainer_notices, trainer_settings
from loops.snapshots.snapshotter import Snapshotter
from loops.state import parts
from loops.state.found import FoundState
from loops.state.objects import UserObjects
from loops.state.parts import RANDOM, InPlace, OfEachRank, Part, Parts, Stored, Total
from loops.state.replicas import Buckets, ShardedGradients, pending_gradients, set_gradients
from tensorstore_fmt.internal import RunDirectory, check

_NAME = "Accelerate"
_STOCK_NAMES = (
    r"(model|pytorch_model|optimizer|scheduler|sampler|dl_state_dict)(_fsdp)?(_[0-9]+)?"
    r"(\.safetensors|\.bin|/.*)|scaler\.pt|(random_states|custom_checkpoint)_[0-9]+\.pkl"
)
_UNKNOWN_EPOCH = (
    "it was saved after an epoch's last batch, and the script does not say which epoch it goes on "
    "with. The next pass was a full one. Start the loop over epochs at loader.iteration."
)
_PATIENCE_SECONDS = {"save_state": 10, "load_state": 60}

_directories: weakref.WeakSet[RunDirectory] = weakref.WeakSet()


def wait_for_saves() -> None:
    """Any accelerator may use a folder next. An error is left for the one that saved."""
    for directory in list(_directories):
        directory.join()


class AccelerateHost:
    """The script decides when to save, so this has a snapshotter and no checkpointer."""

    def __init__(self, accelerator: Any) -> None:
        self._owner = weakref.ref(accelerator, self.forget)
        self._stack = ExitStack()
        self._ranks: RankGroup | None = None
        self._group: Any = None
        self.snapshotter = Snapshotter(
            Host(
                _NAME,
                self._objects,
                self._parts,
                self._load,
                device=lambda: self._accelerator.device,
            )
        )
        self._alone = Snapshotter(self.snapshotter.host)
        """For calls that the main process makes by itself."""
        self._alone.found = self.snapshotter.found
        self._saving: Snapshotter | None = None
        self.passes = PassWatcher(self._before_batch)
        self._is_watching = False
        self._wrapped: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """A weak reference to each model in its wrappers, of which Accelerate keeps no list."""
        self._models: Sequence[Part] = ()
        """Those that the script's hooks have left to a save or a load."""
        self._in_use, self._is_saving, self._strict = self.snapshotter, False, True
        self._orders: dict[int, list[int]] = {}
        self._updates, self._starts = 0, Starts(wait_for_saves)
        self._accumulating = self._warned = self._has_searched = False
        self._watched: weakref.WeakSet[Any] = weakref.WeakSet()

    def __reduce__(self) -> Any:
        return AccelerateHost, (self._accelerator,)

    @property
    def _accelerator(self) -> Any:
        """It is freed once the script drops it, with its models and its loaders' workers."""
        return self._owner()

    def forget(self, *_: object) -> None:
        """Let go of the objects that are watched, so that they are freed with the script's."""
        self._alone.found = self.snapshotter.found = FoundState()
        self._is_watching = False

    def wait(self) -> None:
        """Wait for this accelerator's save in flight, and raise its error."""
        saving, self._saving = self._saving, None
        wait_for_saves()
        if saving is not None:
            saving.wait()

    def meet(self, call: str) -> RankGroup:
        """Begin a call, once the save before it has ended. Gives the ranks that make it."""
        self.wait()
        accelerator = self._accelerator
        needs_all = self._is_sharded() or (
            call == "save_state" and accelerator.project_configuration.automatic_checkpoint_naming
        )
        with reminding(f"{call} is waiting for the other processes. All must call it."):
            moment = self._updates, accelerator.step
            if not (needs_all or all_come(call, moment, _PATIENCE_SECONDS[call])):
                return RankGroup()
            if self._ranks is None:
                self._ranks = self._stack.enter_context(all_ranks())
                self._group = self._stack.enter_context(all_ranks()).group
            self._ranks.max(0)
        return self._ranks

    def close(self) -> None:
        self.wait()
        for snapshotter in (self.snapshotter, self._alone):
            if hasattr(snapshotter, "directory"):
                snapshotter.check.conclude()
                snapshotter.close()
        self._starts.end()
        self._ranks = None
        self._stack.close()

    def _is_sharded(self) -> bool:
        return any(map(wrappers.shards, self._accelerator._models))

    # Steps

    def add_model(self, model: Any, wrapped: Any) -> None:
        self._wrapped[model], self._is_watching = weakref.ref(wrapped), False
        if not self._updates:
            self.snapshotter.note_start()

    def watch(self, optimizer: Any) -> None:
        # A wrapper that never ran Optimizer.__init__ takes no hooks.
        if optimizer not in self._watched and hasattr(optimizer, "_optimizer_step_post_hooks"):
            self._watched.add(optimizer)
            optimizer.register_step_post_hook(self._after_update)

    def _note_training(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            self.snapshotter.watch()

    def _before_batch(self, batch: Any) -> None:
        self._note_training()
        self.snapshotter.check.before_batch(batch)

    def before_backward(self, loss: Any) -> None:
        self._accumulating = True
        self._before_batch(None)
        self.snapshotter.after_forward(loss)
        values = {"loss": loss.detach().float().mean()}
        for optimizer in self._accelerator._optimizers[:1]:
            values["learning_rate"] = optimizer.param_groups[0].get("lr")
        self.snapshotter.host.curve.add(self._updates + 1, values)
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
        if self._accelerator is None:
            return
        self._note_training()
        self._updates, self._accumulating = self._updates + 1, False
        self.passes.updated()
        self._starts.note(self._updates)
        self.snapshotter.check.after_step(difference_in(one.passes for one in self._loaders()))

    # Saving and loading

    def save(
        self,
        folder: Path,
        ranks: RankGroup,
        stock: Callable[[], object],
        after_commit: Callable[[], None],
        *,
        background: bool,
    ) -> None:
        """Run Accelerate's own save, and commit it with a snapshot."""
        accelerator = self._accelerator
        if accelerator.process_index != ranks.rank:  # The main process has gone on without it.
            run_save(accelerator, stock, None)
            return
        if self._updates and not (self._has_searched or ranks.rank):
            self._has_searched = True
            report_unregistered(accelerator)
        snapshotter = self._open(folder, ranks, readonly=False)
        has_begun = snapshotter.found.is_watching
        try:
            is_undisturbed = not (accelerator.is_fsdp2 and accelerator._save_model_state_pre_hook)
            begun = snapshotter.directory.begin_folder("", _STOCK_NAMES)
            files = StockFiles(begun, ranks, is_undisturbed=is_undisturbed)
            # Accelerate cannot save a model that the script has sharded itself.
            can_save = accelerator.is_fsdp2 or not self._is_sharded()
            weights = run_save(accelerator, stock, files if can_save else None)
            # A hook takes out the models that it saves itself, often on the main process alone.
            del weights[ranks.broadcast(len(weights)) :]
            for loader in filter(self.passes.is_left_for_good, self._loaders()):
                loader.end_pass()
            if begun is not None:
                begun.after_commit = after_commit
            snapshotter.stock_files = files
            models = [Part(lambda one=one: one) for one in weights]  # type: ignore[misc]
            with replaced(self, _models=models, _is_saving=can_save), snapshotter.with_one_wait():
                # Nothing could take it again, so its copy never overlaps with the script.
                snapshotter.save(self._updates, background=background)
        except BaseException:
            snapshotter.stock_files = None
            snapshotter.close()
            raise
        self._starts.saves(folder, snapshotter.directory.starts, self._updates)
        if not has_begun:
            self.forget()  # What the script sets before it trains is no state.
        snapshotter.directory.unlock_behind()
        self._saving = snapshotter
        _directories.add(snapshotter.directory)
        if not background:
            self.wait()
        elif multiprocessing.parent_process() is not None:
            # Such a process ends without Python's exit handlers.
            multiprocessing.util.Finalize(None, self.wait, exitpriority=0)

    def load(self, path: Path, ranks: RankGroup, *, strict: bool) -> None:
        snapshotter = self._open(path.parent if path.is_file() else path, ranks, readonly=True)
        with closing(snapshotter), replaced(self, _strict=strict, _models=()):
            resumed = snapshotter.restore(path if path.is_file() else None)
        assert resumed is not None
        self._updates = resumed.step
        self._buckets().regroup(self._orders)
        resumed.finish()
        snapshotter.note_start()
        snapshotter.announce(resumed)
        why = None if ranks.rank else why_steps_prove_nothing(self._accelerator)
        if why := ranks.broadcast(why):
            snapshotter.check.withhold(why)
        epochs = set(_epochs_in([one.state_dict() for one in self._accelerator._custom_objects]))
        for loader in self._loaders():
            is_at_end = loader.passes.goes_on and loader.end_of_dataloader
            if is_at_end and loader.passes.epoch not in epochs:
                loader.tell_of_a_guess(partial(snapshotter.check.withhold, _UNKNOWN_EPOCH))

    def count_on(self) -> None:
        """A stock checkpoint has no count of updates, but most optimizers do."""
        states = (s for one in self._accelerator._optimizers for s in one.optimizer.state.values())
        steps = (one["step"] for one in states if isinstance(one, dict) and "step" in one)
        self._updates = int(next(steps, self._updates))

    def _open(self, folder: Path, ranks: RankGroup, *, readonly: bool) -> Snapshotter:
        accelerator, is_alone = self._accelerator, ranks is not self._ranks
        snapshotter = self._in_use = self._alone if is_alone else self.snapshotter
        training = {
            "gradient_accumulation_steps": accelerator.gradient_accumulation_steps,
            "mixed_precision": accelerator.mixed_precision,
        }
        together = torch.nn.ModuleList(accelerator._models)
        self._settings = ranks.broadcast(
            trainer_settings({"training": training}, together, accelerator.device, ranks)
        )
        if is_alone:
            self._settings["environment"]["the number of ranks"] = str(accelerator.num_processes)
        if is_alone and not (readonly or hasattr(snapshotter, "directory")):
            notify(
                "Only the main process has called save_state, so the others' random generators are "
                "not saved. For an exact resume, call it on all of them."
            )
        if not readonly:
            snapshotter.check.conclude()
        group = None if is_alone else self._group
        # The self-check writes into the folder within a step, since the script may remove it next.
        options = Snapshots(folder, keep_last=1, background=False)
        snapshotter.open(options, ranks, readonly=readonly, group=group)
        return snapshotter

    def _load(self, file: tsf.File, is_new_branch: bool) -> list[str]:
        accelerator = self._accelerator
        folder = RunDirectory.folder_of(file) or os.path.dirname(file.path)
        # Accelerate gives the hooks no model that FSDP has sharded.
        models = [] if accelerator.is_fsdp2 else list(accelerator._models)
        for hook in accelerator._load_model_state_pre_hook.values():
            hook(models, folder)
        self._models = [
            InPlace(dict, partial(_load_model, model, self._strict))
            for model in (accelerator._models if accelerator.is_fsdp2 else models)
        ]
        self._require_same_objects(file, len(self._models))
        notices, self._orders = trainer_notices(file, self._settings), {}
        parts.restore(self._parts(), file, self._in_use.ranks)
        if (was_alone := file.lazy("trainer").get("alone")) and self._in_use.ranks.distributed:
            notices.append(
                "The main process saved this alone, so the others' random draws are new ones."
            )
        if was_alone and self._in_use.ranks.rank:
            # Rank 0's position fits only by its count.
            for passes in (one.passes for one in self._loaders() if one.passes.goes_on):
                given = passes.given
                passes.skip(0)
                passes.skip(given)
        for number, one in enumerate(accelerator._custom_objects):
            if number not in file.keys("trainer", "registered"):
                load_custom_state(one, folder, number)
        return notices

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

    def _objects(self) -> UserObjects:
        if (accelerator := self._accelerator) is None:
            return UserObjects({}, {}, None, {}, "")
        training = self.passes.training
        loaders = [one for one in self._loaders() if not training or one in training]
        return UserObjects(
            _named("model", accelerator._models),
            _named("optimizer", [one.optimizer for one in accelerator._optimizers]),
            loaders[0].passes.data if loaders else None,
            {},
            "register_for_checkpointing",
            half_precision=accelerator.mixed_precision != "no",
            ignored=[self, accelerator, accelerator.state, accelerator.gradient_state],
            saved=[*accelerator._custom_objects, *accelerator._schedulers],
            loaders=[one.passes for one in loaders],
        )

    def _loaders(self) -> list[PreparedLoader]:
        return [one for one in self._accelerator._dataloaders if isinstance(one, PreparedLoader)]

    def _buckets(self) -> Buckets:
        found = (self._wrapped[one]() for one in self._accelerator._models if one in self._wrapped)
        return Buckets([model for model in found if model is not None], self._in_use.ranks)

    def _parameters(self) -> list[torch.Tensor]:
        models = (one for one in self._accelerator._models if not wrappers.shards(one))
        return [parameter for model in models for parameter in model.parameters()]

    def _parts(self) -> Parts:
        accelerator, loaders, objects = self._accelerator, self._loaders(), self._objects()
        metrics = RunningStates(objects.modules)
        parameters, models = self._parameters(), self._models
        epoch = max((one.passes.epoch for one in self.passes.training or ()), default=0)
        gradients = pending_gradients(parameters) if self._accumulating else {}
        sharded = ShardedGradients(accelerator._models, is_open=self._accumulating)
        return {
            "loop": loop_part(self._updates, epoch),
            "model": models[0] if models else Part(dict),
            "optimizer": {
                name.replace("optimizer", "main"): one for name, one in objects.optimizers.items()
            },
            "trainer": {
                **trainer_record(_NAME, self._settings),
                "alone": Part(lambda: self._in_use is self._alone),
                "counts": Part(partial(self._counts, len(models))),
                "other_models": dict(enumerate(models[1:])),
                "schedulers": dict(enumerate(one.scheduler for one in accelerator._schedulers)),
                **({} if accelerator.scaler is None else {"scaler": accelerator.scaler}),
                "registered": self._registered(),
                "gradients": Part(lambda: gradients, partial(set_gradients, parameters)),
                "sharded_gradients": InPlace(
                    sharded.reduced,
                    lambda stored: sharded.set_reduced(sharded.read_reduced(stored)),
                ),
                "buckets": Part(self._buckets().state_dict, self._orders.update),
                "ranks": OfEachRank(
                    {
                        "place": Part(self._place, self._go_to),
                        "data": {
                            n: Part(one.state_dict, one.load_state_dict)
                            for n, one in enumerate(loaders)
                        },
                        "torchmetrics": Total(metrics.state_dict, metrics.load_sum),
                        "syncs": self._buckets().syncs,
                        "unreduced": Part(sharded.own, sharded.set_own),
                        "random": RANDOM,
                    }
                ),
            },
        }

    def _registered(self) -> dict[int, Any]:
        """What only a pickle can hold is left to Accelerate's own file."""
        found = dict(enumerate(self._accelerator._custom_objects))
        for number, one in list(found.items()) if self._is_saving else ():
            try:
                check(Part(one.state_dict))
            except tsf.UnsupportedValue:
                del found[number]
        return found

    def _place(self) -> dict[str, Any]:
        training = self.passes.training
        return {
            "step": self._accelerator.step,
            "sync_gradients": self._accelerator.sync_gradients,
            "accumulating": self._accumulating,
            "training": None if training is None else [one in training for one in self._loaders()],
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


def _load_model(model: torch.nn.Module, strict: bool, stored: Stored) -> None:
    stored.file.load_into(model, *stored.keys, strict=strict)


def _epochs_in(states: Iterable[Any]) -> Iterator[int]:
    """What a script's registered objects call their epoch. A scheduler's `last_epoch` is not."""
    for state in (one for one in states if isinstance(one, Mapping)):
        for name, value in state.items():
            if type(value) is int and "epoch" in str(name).lower() and name != "last_epoch":
                yield value
        yield from _epochs_in(state.values())
