"""A Transformers trainer as a host: its parts and its boundaries."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import transformers
from transformers.trainer_utils import compare_trainer_and_checkpoint_args

import tensorstore_fmt as tsf
from loops.data.passes import Passes, has_started_workers, start_workers
from loops.errors import notify
from loops.integrations.patching import replaced
from loops.integrations.prepared import is_prepared, resumable
from loops.integrations.transformers import callbacks, folders, settings, start
from loops.metrics.accumulators import RunningStates
from loops.runtime.device import device_at
from loops.runtime.modes import Modes, Switches
from loops.runtime.ranks import all_ranks
from loops.snapshots.checkpointer import Checkpointer
from loops.snapshots.host import Host, loop_part, trainer_record
from loops.snapshots.policy import Boundary
from loops.snapshots.settings import environment, note_end, trainer_notices
from loops.snapshots.snapshotter import Resumed, Snapshotter
from loops.state import parts
from loops.state.model import FrozenParameters, bare_state
from loops.state.objects import UserObjects
from loops.state.parts import RANDOM, InPlace, OfEachRank, Part, Parts, Total
from loops.state.replicas import Buckets
from tensorstore_fmt.internal import model_settings

_NAME = "Transformers"
SHARDED_AT_LOAD_TIME = "is_distributed_loading_by_transformers"
_RUNNING = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "current_flos")


class TransformersHost(transformers.TrainerCallback):
    """One call of `train`: its parts, and its place in Transformers' loop."""

    stock_loader: Any
    model: Any
    loader: Any

    def __init__(self, trainer: Any, directory: str, stack: ExitStack) -> None:
        self._trainer: Any = trainer
        self._directory, self._stack = directory, stack
        options, args = settings.options(trainer, directory), trainer.args
        self._can_save = args.save_only_model or not getattr(trainer, SHARDED_AT_LOAD_TIME, False)
        self._has_folders = self._can_save and start.is_same(options.directory, directory)
        """Whether the snapshots commit Transformers' folders, and leave their tensors to them."""
        self._stock_save = trainer._save_checkpoint
        self._has_own_saving = folders.is_overridden(trainer, folders.SAVING)
        self._has_own_loading = folders.is_overridden(trainer, folders.LOADING)
        host = Host(
            _NAME,
            self._objects,
            self._parts_to_save,
            self._load,
            lambda: trainer.args.seed,
            lambda: self._metadata,
            before_save=self._before_save,
            requests=lambda: self.frozen.requests(),
            device=lambda: trainer.args.device,
        )
        self._ranks, self.snapshotter = stack.enter_context(all_ranks()), Snapshotter(host)
        self.snapshotter.open(options, self._ranks, counts_best=True)
        stack.callback(self.snapshotter.close)
        if self._has_folders and (own := self.snapshotter.directory.folders) is not None:
            own.free()  # Deleting a folder is how users of Transformers go back, or start afresh.
        self._checkpointer = stack.enter_context(Checkpointer(self.snapshotter, self._ranks))
        self.epoch, self.seconds, self._began = 0, 0.0, time.time()
        self._stopped_early = self._wants_snapshot = self.has_no_steps_left = False
        self.start = start.Point()
        self._loss: Any = 0.0
        self._saved_step: int | None = None
        self._resumed: Resumed | None = None
        self._epoch_ended = self._evaluates = False
        self._saved: dict[str, Any] = {}
        """Those of a snapshot's values that Transformers or a callback would reset at the start."""

    # Where to start

    def choose_start(self, resume: str | bool | None, names_newest: bool, trial: Any) -> str | None:
        """Gives the folder that Transformers' own code is to load, if there is one."""
        trainer, ranks = self._trainer, self._ranks
        self._settings = ranks.broadcast(settings.settings_of(trainer, trial, ranks))
        chosen = self.start = start.choose(
            resume, names_newest, self._directory, self.snapshotter, self._settings
        )
        if self._has_folders and (own := self.snapshotter.directory.folders) is not None:
            own.spares = not trainer.args.save_only_model
        if chosen.taken_over or not self._has_own_loading:
            return chosen.taken_over
        folders_in = None if self._has_folders else self._directory
        return start.folder_for_a_subclass(chosen, self.snapshotter.directory, folders_in)

    def prepare(self, model: Any, loader: Any) -> None:
        trainer, args, ranks = self._trainer, self._trainer.args, self._ranks
        seed = args.seed if args.data_seed is None else args.data_seed
        self.model = model
        self.loader = resumable(loader, seed) if is_prepared(loader) else Passes(loader, seed)
        self._passes: Passes = self.loader.passes if is_prepared(loader) else self.loader
        self._stack.callback(self._passes.close)
        self._optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        base = settings.left_out(trainer, model, self.snapshotter.options)
        self.frozen = FrozenParameters(model, base, ranks, leaves_out=True)
        self._buckets = Buckets([model], ranks)
        self._switches = Switches({"model": trainer.model}, Modes(trainer.model))
        self._metrics = RunningStates({"model": trainer.model})
        self._settings["limits"]["the number of steps"] = str(trainer.state.max_steps)
        self._settings["environment"] = ranks.broadcast(
            environment(model, device_at(args.device), ranks)
        )
        self._stack.callback(lambda: note_end(self._settings, self._objects(), ranks))
        can_be_loaded = not base or hasattr(trainer.model, "peft_config")
        self._metadata = model_settings(trainer.model) if can_be_loaded else {}
        trainer.callback_handler.callbacks.insert(0, self)
        self._stack.callback(trainer.callback_handler.remove_callback, self)

    def _objects(self) -> UserObjects:
        trainer, args = self._trainer, self._trainer.args
        return UserObjects(
            {"model": trainer.model},
            {"optimizer": self._optimizer},
            self._passes.data,
            settings.code_of(trainer),
            "an attribute of the model, the trainer or a callback",
            half_precision=args.bf16 or args.fp16,
            ignored=[self, trainer.accelerator, trainer.state, trainer.control, args],
            saved=[trainer.lr_scheduler, *callbacks.with_state(trainer).values()],
            loaders=[self._passes],
            is_pausing=trainer.control.should_training_stop and self._stop_reason() is None,
        )

    def restore(self) -> tuple[int, int] | None:
        """Gives the epoch to start with and its batches that are done, if there is a snapshot."""
        trainer = self._trainer
        chosen, snapshotter = self.start, self.snapshotter
        if chosen.elsewhere is not None:
            self._resumed = snapshotter.start_from(chosen.elsewhere)
        elif chosen.back_to is not None:
            self._resumed = snapshotter.go_back(chosen.back_to, chosen.given)
        elif chosen.taken_over is None:
            self._resumed = snapshotter.resume()
        elif chosen.given is not None:
            snapshotter.directory.add_origin(chosen.given, trainer.state.global_step)
        self._checkpointer.start(trainer.state.global_step, total_steps=trainer.state.max_steps)
        if self._resumed is None:
            return None
        self._saved_step = trainer.state.global_step
        self._find_best()
        own = os.path.join(self._directory, f"checkpoint-{self._saved_step}", "trainer_state.json")
        with suppress(OSError, ValueError, TypeError):  # The run itself takes nothing from it.
            stored = transformers.TrainerState.load_from_json(own)
            compare_trainer_and_checkpoint_args(trainer.args, stored)  # type: ignore[no-untyped-call]
        self._buckets.regroup(self._saved["buckets"])
        if trainer.args.restore_callback_states_from_checkpoint:
            trainer._load_callback_state()
        for name in self._saved["started_workers"]:
            start_workers(trainer.get_eval_dataloader(None if name == "eval" else name))
        self.snapshotter.announce(self._resumed)
        self.epoch = self._saved["place"]["epoch"]
        return self.epoch, self.loader.given

    def _find_best(self) -> None:
        """The run may have moved since, and a snapshot may stand for the best checkpoint."""
        state, directory = self._trainer.state, self.snapshotter.directory
        step = _step_in(state.best_model_checkpoint)
        folder = os.path.join(self._directory, f"checkpoint-{step}")
        if self._ranks.broadcast(os.path.isdir(folder)):
            state.best_model_checkpoint = folder
        elif "@" in (state.best_model_checkpoint or "") and self.start.elsewhere is None:
            state.best_model_checkpoint = f"{directory.name}@{step}"
        elif state.best_model_checkpoint and not os.path.isdir(state.best_model_checkpoint):
            notify(f"The best checkpoint is gone, and is ignored: {state.best_model_checkpoint}")
            state.best_model_checkpoint = None

    def _load(self, file: tsf.File, is_new_branch: bool) -> list[str]:
        allowed = self.snapshotter.options.allow_changes
        notices = trainer_notices(file, self._settings, allowed, is_new_branch=is_new_branch)
        if changed := self.snapshotter.directory.changed_files(file):
            notify(
                f"These files are not as they were saved: {', '.join(changed)}. The run takes "
                "nothing from them, and goes on from the state in its snapshot."
            )
        self.frozen.check(file.load("trainer", "frozen"), str(file.path))
        parts.restore(self._parts(), file, self._ranks)
        return notices

    @property
    def is_restoring(self) -> bool:
        return self._resumed is not None

    # Transformers' loop

    def begin_epoch(self, given: dict[str, Any]) -> dict[str, Any] | None:
        """The arguments of `_run_epoch` to change, or None if nothing is left of this epoch."""
        self.epoch, self._epoch_ended, self.has_no_steps_left = given["epoch"], False, False
        if not self.is_restoring:
            return {}
        trainer, place = self._trainer, self._end_restore()
        if "evaluates" in place:
            place |= self._repeat_evaluation(place, given)
        control, ended = trainer.control, place["data_ended"]
        # Any other stop was a pause, as for a time limit.
        control.should_training_stop = self._stop_reason() is not None
        control.should_epoch_stop = place["epoch_stops"]
        is_cut = control.should_training_stop or control.should_epoch_stop
        if place["epoch_ended"] and (is_cut or ended or not place["training_stops"]):
            self._epoch_ended = True
            return None
        self.has_no_steps_left = is_cut or ended
        if trainer.args.ignore_data_skip and not self.has_no_steps_left:
            notify("With ignore_data_skip, the epoch starts again, so the resume is not exact.")
            self.loader.skip(0)
        taken, accumulate = self.loader.given, trainer.args.gradient_accumulation_steps
        # Transformers takes an epoch without a single batch for the end of the data.
        done = 1 if self.has_no_steps_left else taken - taken % accumulate
        changes = {
            "resume_from_checkpoint": self._directory,
            "steps_trained_in_current_epoch": done,
        }
        return changes | ({"num_update_steps_per_epoch": 0} if self.has_no_steps_left else {})

    def _end_restore(self) -> dict[str, Any]:
        trainer, saved, resumed = self._trainer, self._saved, self._resumed
        assert resumed is not None
        self._saved, self._resumed = {}, None
        callbacks.set_states(trainer, saved["callbacks"])
        running = saved["running"]
        trainer._tr_loss.copy_(running.pop("_tr_loss"))
        vars(trainer).update(running)
        self._switches.load_state_dict(saved["switches"])
        resumed.finish()
        place: dict[str, Any] = saved["place"]
        self._stopped_early, self.seconds = place["stopped_early"], place["seconds"]
        return place

    def _repeat_evaluation(self, place: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """Do what followed the snapshot in its step. Gives the place after that."""
        trainer, self._epoch_ended = self._trainer, place["epoch_ended"]
        vars(trainer.control).update(
            should_log=False,
            should_evaluate=True,
            should_save=place["evaluates"]["then_saves"],
            should_epoch_stop=place["epoch_stops"],
            should_training_stop=place["training_stops"],
        )
        names = ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")
        trainer._maybe_log_save_evaluate(trainer._tr_loss, None, *map(given.get, names))
        after, self._epoch_ended = self._place(), False
        return after

    def on_epoch_begin(self, *arguments: Any, **options: Any) -> None:
        if not self.snapshotter.found.is_watching:
            self.snapshotter.watch()

    def on_optimizer_step(self, *arguments: Any, **options: Any) -> None:
        self.snapshotter.check.after_step(self._passes.difference)
        values = {"loss": self._loss, "learning_rate": self._optimizer.param_groups[0].get("lr")}
        values["skipped"] = self._trainer.accelerator.optimizer_step_was_skipped
        self.snapshotter.host.curve.add(self._trainer.state.global_step + 1, values)
        self._loss = 0.0

    def after_forward(self, share: Any) -> None:
        """Transformers has scaled a micro-batch's loss, so that a step's add up to its own."""
        self.snapshotter.after_forward(share)
        self._loss = self._loss + share.detach().float()

    def on_epoch_end(self, *arguments: Any, **options: Any) -> None:
        self._checkpointer.between_steps(self._boundary(next="hooks", provisional=True))
        self._epoch_ended = True

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """A stop that is asked for in this block finishes the run. Any other is a pause."""
        has_workers = self._trainer.args.dataloader_num_workers > 0
        at = self._boundary(next="evaluation", provisional=True, has_workers=has_workers)
        with replaced(self, _evaluates=True):
            self._checkpointer.between_steps(at)
        was_stopping = self._trainer.control.should_training_stop
        yield
        self._stopped_early |= self._trainer.control.should_training_stop and not was_stopping

    def on_prediction_step(self, *arguments: Any, **options: Any) -> None:
        self._checkpointer.poll()

    @contextmanager
    def after_step(self, norm: Any) -> Iterator[None]:
        """Transformers logs, evaluates and saves in this block, and a boundary follows it.

        The snapshot comes after `on_save`, so that it holds what callbacks do there.
        """
        trainer = self._trainer
        self.snapshotter.host.curve.add(trainer.state.global_step, {"gradient_norm": norm})
        try:
            # A subclass's own code may come before or after ours, so this goes around all of it.
            with replaced(trainer, _save_checkpoint=partial(self._save, trainer._save_checkpoint)):
                yield
        except BaseException:
            if self._wants_snapshot:
                self._between_steps()
            raise
        self._between_steps()

    def _save(self, stock: Callable[..., object], *arguments: Any, **options: Any) -> None:
        """Transformers' strategy asks for a checkpoint."""
        trainer, state = self._trainer, self._trainer.state
        if self._has_folders:
            # The snapshot follows at once, unless a signal has had its own already.
            is_seen = self._has_own_saving or self._checkpointer.is_stopping
            is_undisturbed = not (is_seen or folders.may_look_at_the_folder(trainer))
            write = partial(stock, *arguments, **options)
            folders.save(trainer, self.snapshotter, write, is_undisturbed=is_undisturbed)
        elif self._can_save:
            stock(*arguments, **options)
        else:
            trainer.store_flos()
            if state.best_global_step == state.global_step:
                state.best_model_checkpoint = (
                    f"{self.snapshotter.directory.name}@{state.global_step}"
                )
        self._wants_snapshot = True

    def _before_save(self, reason: str | None) -> None:
        """What a subclass loads by itself must be saved by it, also on a signal."""
        lacks_folder = self._has_folders and self.snapshotter.stock_files is None
        is_just_in_time = reason == "signal" and self._trainer.args.enable_jit_checkpoint
        if reason is not None and lacks_folder and (self._has_own_loading or is_just_in_time):
            write = partial(self._stock_save, self.model, self._trainer._trial)
            folders.save(self._trainer, self.snapshotter, write, is_undisturbed=False)
        if reason is not None:
            self._saved_step = self._trainer.state.global_step

    def _between_steps(self) -> None:
        trainer, requested, self._wants_snapshot = self._trainer, self._wants_snapshot, False
        is_unsaved = (
            trainer._snapshots is not None and self._saved_step != trainer.state.global_step
        )
        # With an epoch's strategy, Transformers' own last save is still to come.
        is_last = self._epoch_ended and is_unsaved
        ends = (requested or is_last) and trainer.control.should_training_stop
        self._checkpointer.between_steps(self._boundary(requested=requested, ends=ends))
        self.snapshotter.stock_files = None

    def _boundary(self, **more: Any) -> Boundary:
        step, best = self._trainer.state.global_step, self._best_steps()
        # Every snapshot of the best step has the tag, since `RUN@STEP` stands for the newest.
        return Boundary(step, is_best=step in best, best_steps=best, **more)

    def _best_steps(self) -> list[int]:
        """The best evaluation may be of a step that Transformers does not save, and never loads."""
        state = self._trainer.state
        named = _step_in(state.best_model_checkpoint)
        kept = state.best_global_step if self.snapshotter.options.keep_best else None
        steps = (named, kept) if self._ends_with_best() else (kept, named)
        return list(dict.fromkeys(filter(None, steps)))

    def _ends_with_best(self) -> bool:
        best = _step_in(self._trainer.state.best_model_checkpoint)
        return bool(self._trainer.args.load_best_model_at_end and best)

    def finish(self) -> None:
        if self.is_restoring:
            self._end_restore()  # This start has fewer epochs than the snapshot has begun.
        self._checkpointer.finish()
        directory, ranks = self.snapshotter.directory, self._ranks
        if not ranks.rank:
            folders.finish(self._trainer, self._directory, directory if self._has_folders else None)
        if (reason := self._stop_reason()) is not None:
            curve = self.snapshotter.host.curve.state_at(self._trainer.state.global_step, ranks)
            record = {"name": _NAME, "settings": self._settings}
            directory.starts.finish({"loop": self._loop(reason), "curve": curve, "trainer": record})

    def _stop_reason(self) -> str | None:
        state = self._trainer.state
        if state.global_step >= state.max_steps:
            return "steps"
        return "patience" if self._stopped_early else None

    # The parts of a snapshot

    def _parts_to_save(self) -> Parts:
        self.frozen.find_moved()
        return self._parts()

    def _loop(self, reason: str | None) -> Any:
        state = self._trainer.state
        return loop_part(
            state.global_step,
            int(state.epoch or 0),
            stop_reason=reason,
            curve=settings.curve(self._ranks.broadcast(state.log_history)),
            left_out=self.frozen.left_out(),
            best_steps=self._best_steps(),
            ends_with="best" if self._ends_with_best() else "last",
        ).state_dict()

    def _parts(self) -> Parts:
        trainer, frozen = self._trainer, self.frozen
        reason = None if self._evaluates else self._stop_reason()
        is_final = reason is not None and not self._ends_with_best()

        def later(name: str, state_dict: Any) -> Part:
            return Part(state_dict, partial(self._saved.__setitem__, name))

        scaler = trainer.accelerator.scaler
        return {
            "loop": Part(partial(self._loop, reason)),
            "model": InPlace(
                lambda: frozen.without_left_out(bare_state(self.model)), frozen.load_model
            ),
            "optimizer": {"main": self._optimizer},
            "final": Part(lambda: {} if is_final else None),
            "trainer": {
                **trainer_record(_NAME, self._settings),
                "frozen": Part(frozen.left_out),
                "batch_size": Part(lambda: trainer._train_batch_size),
                "state": Part(
                    partial(callbacks.trainer_state, trainer, self._ranks),
                    partial(callbacks.set_trainer_state, trainer),
                ),
                "scheduler": trainer.lr_scheduler,
                **({} if scaler is None else {"scaler": scaler}),
                "switches": later("switches", self._switches.state_dict),
                "buckets": later("buckets", self._buckets.state_dict),
                "started_workers": later("started_workers", self._started_workers),
                "ranks": OfEachRank(
                    {
                        "place": later("place", self._place),
                        "data": Part(self.loader.state_dict, self.loader.load_state_dict),
                        "random": RANDOM,
                        "running": later("running", self._running_values),
                        "callbacks": later("callbacks", partial(callbacks.states, trainer)),
                        "torchmetrics": Total(self._metrics.state_dict, self._metrics.load_sum),
                    }
                ),
            },
        }

    def _place(self) -> dict[str, Any]:
        control = self._trainer.control
        return {
            "epoch": self.epoch,
            "data_ended": self.loader.end_of_dataloader or self._passes.epoch > self.epoch,
            "epoch_ended": self._epoch_ended,
            "epoch_stops": bool(control.should_epoch_stop),
            "training_stops": bool(control.should_training_stop),
            "stopped_early": bool(self._stopped_early),
            "seconds": self.seconds + time.time() - self._began,
            **({"evaluates": {"then_saves": bool(control.should_save)}} if self._evaluates else {}),
        }

    def _running_values(self) -> dict[str, Any]:
        return {name: getattr(self._trainer, name) for name in (*_RUNNING, "_tr_loss")}

    def _started_workers(self) -> list[str]:
        loaders = getattr(self._trainer, "_eval_dataloaders", {})
        return [name for name, loader in loaders.items() if has_started_workers(loader)]


def _step_in(checkpoint: str | None) -> int | None:
    """That of a `checkpoint-N` folder, or of `RUN@STEP`."""
    found = re.search(r"(?:checkpoint-|@)([0-9]+)/?$", checkpoint or "")
    return int(found[1]) if found else None
