"""An `Accelerator` as a host: what it has prepared as parts, and the steps between its saves."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tensorstore_fmt as tsf
from loops.data.passes import difference_in
from loops.errors import notify
from loops.integrations.accelerate.passes import PassWatcher
from loops.integrations.patching import replaced
from loops.integrations.prepared import PreparedLoader
from loops.metrics.accumulators import RunningStates
from loops.runtime import wrappers
from loops.runtime.ranks import RankGroup, all_ranks, reminding
from loops.snapshots.host import Host, loop_part, trainer_record
from loops.snapshots.options import Snapshots
from loops.snapshots.settings import trainer_notices, trainer_settings
from loops.snapshots.snapshotter import Snapshotter
from loops.state import parts
from loops.state.model import bare_state
from loops.state.objects import UserObjects
from loops.state.parts import RANDOM, InPlace, OfEachRank, Part, Parts, Stored, Total
from loops.state.replicas import Buckets, pending_gradients, set_gradients

_NAME = "Accelerate"
_KEPT_IN_A_FOLDER = 2

_saving: list[Snapshotter] = []


def wait_for_save() -> None:
    """Wait for the process's one save in flight, whose folder any accelerator may use next."""
    while _saving:
        try:
            _saving[-1].wait()
        except Exception:
            _saving.pop()
            raise
        _saving.pop()


class AccelerateHost:
    """The script decides when to save, so this has a snapshotter and no checkpointer."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator: Any = accelerator
        self._stack = ExitStack()
        self._ranks: RankGroup | None = None
        self._group: Any = None
        self.snapshotter = Snapshotter(Host(_NAME, self._objects, self._parts, self._load))
        self.passes = PassWatcher(self.snapshotter.check)
        self._wrapped: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """A weak reference to each model in its wrappers, of which Accelerate keeps no list."""
        self._models: Sequence[Part] = ()
        """Those that the script's hooks have left to a save or a load."""
        self._orders: dict[int, list[int]] = {}
        self._updates = 0
        self._accumulating = self._warned = False
        self._watched: weakref.WeakSet[Any] = weakref.WeakSet()

    def __reduce__(self) -> Any:
        return AccelerateHost, (self._accelerator,)

    @contextmanager
    def together(self, call: str) -> Iterator[RankGroup]:
        """Begin a call that all ranks make, once the save before it has ended."""
        wait_for_save()
        message = (
            f"{call} is waiting for the other processes. All must call it, not only the main one."
        )
        with reminding(message):
            if self._ranks is None:
                self._ranks = self._stack.enter_context(all_ranks())
                self._group = self._stack.enter_context(all_ranks()).group
            self._ranks.max(0)
        yield self._ranks

    def close(self) -> None:
        if hasattr(self.snapshotter, "directory"):
            self.snapshotter.check.conclude()
            self.snapshotter.close()
        self._ranks = None
        self._stack.close()

    # Steps

    def add_model(self, model: Any, wrapped: Any) -> None:
        self._wrapped[model] = weakref.ref(wrapped)
        if not self._updates:
            self.snapshotter.note_start()

    def watch(self, optimizer: Any) -> None:
        # A wrapper that never ran Optimizer.__init__ takes no hooks.
        if optimizer not in self._watched and hasattr(optimizer, "_optimizer_step_post_hooks"):
            self._watched.add(optimizer)
            optimizer.register_step_post_hook(self._after_update)

    def before_backward(self, loss: Any) -> None:
        self._accumulating = True
        self.snapshotter.after_forward(loss)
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
        self.snapshotter.check.after_step(difference_in(one.passes for one in self._loaders()))

    # Saving and loading

    def save(self, folder: Path, after_commit: Callable[[], None]) -> None:
        """Copy the state aside, and write it in the background."""
        accelerator, snapshotter = self._accelerator, self.snapshotter
        ranks = self._open(folder, readonly=False)
        try:
            weights = list(map(bare_state, accelerator._models))
            for hook in accelerator._save_model_state_pre_hook.values():
                hook(accelerator._models, weights, str(folder))
            # A hook takes out the models that it saves itself, often on the main process alone.
            del weights[ranks.broadcast(len(weights)) :]
            for loader in filter(self.passes.is_left_for_good, self._loaders()):
                loader.end_pass()
            if self._accumulating and any(map(wrappers.shards, accelerator._models)):
                notify("FSDP2's gradients in mid-accumulation are not saved. Save after an update.")
            with replaced(self, _models=[Part(lambda one=one: one) for one in weights]):  # type: ignore[misc]
                # Nothing could take it again, so its copy never overlaps with the script.
                snapshotter.save(self._updates, background=True)
        except BaseException:
            snapshotter.close()
            raise
        snapshotter.directory.unlock_behind(after_commit)
        _saving.append(snapshotter)

    def load(self, path: Path) -> None:
        accelerator, snapshotter = self._accelerator, self.snapshotter
        folder, models = path.parent if path.is_file() else path, list(accelerator._models)
        for hook in accelerator._load_model_state_pre_hook.values():
            hook(models, str(folder))
        self._open(folder, readonly=True)
        targets = [InPlace(dict, partial(_load_model, model)) for model in models]
        with closing(snapshotter), replaced(self, _models=targets):
            resumed = snapshotter.restore(path if path.is_file() else None)
        assert resumed is not None
        self._updates = resumed.step
        self._buckets().regroup(self._orders)
        resumed.set_generators()
        snapshotter.note_start()
        snapshotter.announce(resumed)

    def _open(self, folder: Path, *, readonly: bool) -> RankGroup:
        accelerator, ranks = self._accelerator, self._ranks
        assert ranks is not None
        training = {
            "gradient_accumulation_steps": accelerator.gradient_accumulation_steps,
            "mixed_precision": accelerator.mixed_precision,
        }
        together = torch.nn.ModuleList(accelerator._models)
        self._settings = trainer_settings(training, None, together, accelerator.device, ranks)
        if not readonly:
            self.snapshotter.check.conclude()
        options = Snapshots(folder, keep_last=_KEPT_IN_A_FOLDER)
        self.snapshotter.open(options, ranks, readonly=readonly, group=self._group)
        return ranks

    def _load(self, file: tsf.File, is_new_branch: bool) -> list[str]:
        self._require_same_objects(file, len(self._models))
        notices, self._orders = trainer_notices(file, self._settings), {}
        parts.restore(self._parts(), file, self.snapshotter.ranks)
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
        accelerator, loaders = self._accelerator, self.passes.training or self._loaders()
        return UserObjects(
            _named("model", accelerator._models),
            _named("optimizer", [one.optimizer for one in accelerator._optimizers]),
            loaders[0].passes.data if loaders else None,
            {"registered": accelerator._custom_objects},
            "register_for_checkpointing",
            half_precision=accelerator.mixed_precision != "no",
            ignored=[self, accelerator, accelerator.state, accelerator.gradient_state],
        )

    def _loaders(self) -> list[PreparedLoader]:
        return [one for one in self._accelerator._dataloaders if isinstance(one, PreparedLoader)]

    def _buckets(self) -> Buckets:
        found = (self._wrapped[one]() for one in self._accelerator._models if one in self._wrapped)
        return Buckets([model for model in found if model is not None], self.snapshotter.ranks)

    def _parameters(self) -> list[torch.Tensor]:
        models = (one for one in self._accelerator._models if not wrappers.shards(one))
        return [parameter for model in models for parameter in model.parameters()]

    def _parts(self) -> Parts:
        accelerator, loaders, objects = self._accelerator, self._loaders(), self._objects()
        metrics = RunningStates(objects.modules)
        parameters, models = self._parameters(), self._models
        epoch = max((one.passes.epoch for one in self.passes.training or ()), default=0)
        gradients = pending_gradients(parameters) if self._accumulating else {}
        return {
            "loop": loop_part(self._updates, epoch),
            "model": models[0] if models else Part(dict),
            "optimizer": {
                name.replace("optimizer", "main"): one for name, one in objects.optimizers.items()
            },
            "trainer": {
                **trainer_record(_NAME, self._settings),
                "counts": Part(partial(self._counts, len(models))),
                "other_models": dict(enumerate(models[1:])),
                "schedulers": dict(enumerate(one.scheduler for one in accelerator._schedulers)),
                **({} if accelerator.scaler is None else {"scaler": accelerator.scaler}),
                "registered": dict(enumerate(accelerator._custom_objects)),
                "gradients": Part(lambda: gradients, partial(set_gradients, parameters)),
                "buckets": Part(self._buckets().state_dict, self._orders.update),
                "ranks": OfEachRank(
                    {
                        "place": Part(self._place, self._go_to),
                        "data": {
                            n: Part(one.state_dict, one.load_state_dict)
                            for n, one in enumerate(loaders)
                        },
                        "torchmetrics": Total(metrics.state_dict, metrics.load_sum),
                        "random": RANDOM,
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
            "training": training and [one in training for one in self._loaders()],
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
