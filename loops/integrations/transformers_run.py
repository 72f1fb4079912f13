"""One call of a Transformers trainer's `train`: where it starts, and what its snapshots hold."""

import os
import re
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_callback import ExportableState

import tensorstore_fmt as tsf
from loops.engine.extras import by_class
from loops.engine.weights import Weights
from loops.errors import notify
from loops.integrations.feed import Feed, has_started_workers, start_workers
from loops.integrations.hosted import Buckets, HostedRun, RunSettings, loop_part
from loops.integrations.prepared import is_prepared, resumable
from loops.metrics.accumulators import RunningStates
from loops.runtime.rng import RandomState, seed_from
from loops.runtime.wrappers import Modes, Switches
from loops.snapshots import parts
from loops.snapshots.evidence import Subject
from loops.snapshots.parts import InPlace, OfEachRank, Part, Parts, Stored, Total
from loops.snapshots.snapshotter import Snapshots
from tensorstore_fmt.internal import PartialModule, Row, count_tagged, file_of_step

_TRAINING_ARGUMENTS = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "dataloader_drop_last"),
    *("optim", "learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("lr_scheduler_type", "warmup_steps", "max_grad_norm", "label_smoothing_factor"),
    *("seed", "data_seed", "bf16", "fp16"),
)
# These entries of `TrainerState` follow from this start's arguments and processes.
_OF_THIS_START = frozenset(
    {"max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps"}
    | {"train_batch_size", "is_local_process_zero", "is_world_process_zero", "stateful_callbacks"}
)
_STOCK_NAME = re.compile(r"checkpoint-([0-9]+)")
_RUNNING = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "current_flos")


class TransformersRun(transformers.TrainerCallback):
    """One call of `train`: its parts, and its place in Transformers' loop."""

    stock_loader: Any
    model: Any
    loader: Any

    def __init__(self, trainer: Any, directory: str, stack: ExitStack) -> None:
        self._trainer: Any = trainer
        self._directory, self._stack = directory, stack
        options = Snapshots(
            directory,
            every_steps=None,
            every_seconds=None,
            keep_last=max(trainer.args.save_total_limit or 0, 0),
            check_after_signal=trainer.check_after_signal,
        )
        subject = Subject({}, {}, None, {}, "the trainer's callbacks")
        self.hosted = HostedRun("Transformers", options, subject, stack)
        count_tagged(self.hosted.snapshotter.checkpoints)
        stack.enter_context(self.hosted.signals)
        self.epoch, self.seconds, self._began = 0, 0.0, time.time()
        self.stopped_early = self.wants_snapshot = self.has_no_steps_left = False
        self.taken_over: str | None = None
        """The stock checkpoint that this start goes on from."""
        self._origin: str | None = None
        """The checkpoint outside the directory's snapshots that the run first went on from."""
        self._elsewhere: str | None = None
        self._epoch_ended = False
        self._saved: dict[str, Any] = {}
        """Those of a snapshot's values that Transformers or a callback would reset at the start."""

    # Where to start

    def choose_start(self, resume: str | bool | None) -> str | None:
        """Gives the stock checkpoint to take over from, if that is where to start."""
        checkpoints, ranks = self.hosted.snapshotter.checkpoints, self.hosted.ranks
        steps = ranks.broadcast(checkpoints.steps())
        stock = ranks.broadcast(_newest_stock_checkpoint(self._directory, max(steps, default=-1)))
        if resume is False and (steps or stock):
            raise FileExistsError(
                f"{self._directory} holds an earlier run, and resume_from_checkpoint is False. "
                "Use another output_dir."
            )
        if resume is True and not (steps or stock):
            raise ValueError(f"No valid checkpoint found in output directory ({self._directory})")
        if isinstance(resume, str) and not _is_same(resume, self._directory):
            self._start_from(resume, steps)
        elif stock:
            self.taken_over = self._origin = stock
        return self.taken_over

    def _start_from(self, path: str, steps: list[int]) -> None:
        """A path outside the run's own snapshots applies once, so the same script can restart."""
        if not os.path.exists(path) and (named := _STOCK_NAME.fullmatch(os.path.basename(path))):
            path = f"{os.path.dirname(path) or '.'}@{named[1]}"
        checkpoints, file = self.hosted.snapshotter.checkpoints, file_of_step(path) or path
        if os.path.isfile(file) and _is_same(os.path.dirname(file) or ".", self._directory):
            checkpoints.rewind(os.path.basename(file))
        elif steps:
            origin = checkpoints.read(lambda one: one.lazy().get("trainer", {}).get("origin"))
            if origin is None or not _is_same(origin, path):
                raise FileExistsError(
                    f"{self._directory} holds snapshots of a run that did not start from {path}. "
                    "Call train() to go on with that run, or use another output_dir."
                )
        elif os.path.isfile(os.path.join(path, "trainer_state.json")):
            self.taken_over = self._origin = path
        else:
            self._elsewhere = self._origin = path

    def prepare(self, model: Any, loader: Any) -> None:
        trainer, args, hosted = self._trainer, self._trainer.args, self.hosted
        seed = args.seed if args.data_seed is None else args.data_seed
        self.model = model
        self.loader = resumable(loader, seed) if is_prepared(loader) else _Counted(loader, seed)
        self._feed: Feed = self.loader.feed if is_prepared(loader) else self.loader
        self._stack.callback(self._feed.close)
        self._optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        optimized = (p for group in self._optimizer.param_groups for p in group["params"])
        self._weights = Weights(model, optimized, hosted.ranks)
        self._frozen = self._base_weights()
        hosted.fingerprints.of(self._frozen)
        self._buckets = Buckets([model], hosted.ranks)
        self._switches = Switches({"model": trainer.model}, Modes(trainer.model))
        self._metrics = RunningStates({"model": trainer.model})
        subject, callbacks = hosted.subject, trainer.callback_handler.callbacks
        subject.modules, subject.optimizers = (
            {"model": trainer.model},
            {"optimizer": self._optimizer},
        )
        subject.data, subject.half_precision = (
            getattr(loader, "base_dataloader", loader),
            args.bf16 or args.fp16,
        )
        subject.code = {
            "compute_loss_func": trainer.compute_loss_func,
            **{type(one).__name__: one for one in callbacks if not _is_built_in(one)},
        }
        subject.ignored = [trainer, trainer.accelerator, trainer.state, args]
        groups = {
            "training": {name: getattr(args, name, None) for name in _TRAINING_ARGUMENTS},
            "limits": {"the number of steps": trainer.state.max_steps},
        }
        hosted.settings = RunSettings(groups, model, args.device, hosted.ranks)
        if isinstance(trainer.model, transformers.PreTrainedModel) and not self._frozen:
            hosted.metadata = {"config.json": trainer.model.config.to_json_string()}
        callbacks.insert(0, self)
        self._stack.callback(trainer.callback_handler.remove_callback, self)

    def _base_weights(self) -> dict[str, Any]:
        """The frozen parameters of a PEFT model that it gets from its base model at each start."""
        model = self._trainer.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if not getattr(model, "peft_config", None):
            return {}
        import peft

        # PEFT itself saves embeddings that were resized, whose new rows are random.
        live = self._weights.live()
        kept = set(map(id, peft.get_peft_model_state_dict(model, live, _adapter(model)).values()))
        frozen = self._weights.frozen().items()
        return {
            name: one
            for name, one in frozen
            if id(one) not in kept and ".original_module." not in name
        }

    def restore(self) -> tuple[int, int] | None:
        """Gives the epoch to start with and its batches that are done, if there is a snapshot."""
        hosted, trainer = self.hosted, self._trainer
        if self._elsewhere is not None:
            with tsf.open(self._elsewhere) as file:
                self._restore(file)
            path: str | None = self._elsewhere
            self._origin, trainer.state.best_model_checkpoint = path, None
        elif self.taken_over is None:
            path = hosted.snapshotter.restore_newest(self._restore)
        if self.taken_over is not None or path is None:
            return None
        self._buckets.regroup(self._saved["buckets"])
        if trainer.args.restore_callback_states_from_checkpoint:
            trainer._load_callback_state()
        for name in self._saved["started_workers"]:
            start_workers(trainer.get_eval_dataloader(None if name == "eval" else name))
        hosted.resumed(path)
        self.epoch = self._saved["place"]["epoch"]
        return self.epoch, self.loader.given

    def _restore(self, file: tsf.File) -> int:
        step = self.hosted.admit(file)
        self.hosted.fingerprints.check(
            file.load("trainer", "frozen"), self._weights.parameters, str(file.path)
        )
        self._frozen = {
            name: self._weights.parameters[name] for name in file.keys("trainer", "frozen")
        }
        self._saved = {"same_ranks": len(file.keys("trainer", "ranks")) == self.hosted.ranks.size}
        parts.restore(self._parts(), file, self.hosted.ranks)
        return step

    @property
    def is_restoring(self) -> bool:
        return bool(self._saved)

    # Transformers' loop

    def begin_epoch(self, epoch: int) -> dict[str, Any] | None:
        """The arguments of `_run_epoch` to change, or None if nothing is left of this epoch."""
        self.epoch, self._epoch_ended, self.has_no_steps_left = epoch, False, False
        if not self._saved:
            return {}
        trainer, place = self._trainer, self._end_restore()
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
        given, accumulate = self.loader.given, trainer.args.gradient_accumulation_steps
        # Transformers takes an epoch without a single batch for the end of the data.
        done = 1 if self.has_no_steps_left else given - given % accumulate
        changes = {
            "resume_from_checkpoint": self._directory,
            "steps_trained_in_current_epoch": done,
        }
        return changes | ({"num_update_steps_per_epoch": 0} if self.has_no_steps_left else {})

    def _end_restore(self) -> dict[str, Any]:
        trainer, saved, self._saved = self._trainer, self._saved, {}
        for name, callback in self._stateful_callbacks().items():
            if name in saved["callbacks"] and isinstance(callback, ExportableState):
                for attribute, value in saved["callbacks"][name].get("attributes", {}).items():
                    setattr(callback, attribute, value)
            elif name in saved["callbacks"]:
                callback.load_state_dict(saved["callbacks"][name])
        running = saved["running"]
        trainer._tr_loss.copy_(running.pop("_tr_loss"))
        vars(trainer).update(running)
        trainer._initial_num_input_tokens_seen = 0
        self._switches.load_state_dict(saved["switches"])
        RandomState().load_state_dict(saved["random"])
        place: dict[str, Any] = saved["place"]
        if not saved["same_ranks"] and self.hosted.ranks.rank:
            seed_from(
                trainer.args.seed, "training", self.hosted.ranks.rank, trainer.state.global_step
            )
        self.stopped_early, self.seconds = place["stopped_early"], place["seconds"]
        return place

    def on_pre_optimizer_step(self, *arguments: Any, **options: Any) -> None:
        self.hosted.snapshotter.wait_for_copy()

    def on_optimizer_step(self, *arguments: Any, **options: Any) -> None:
        self.hosted.steps.end(self._feed.difference)

    def on_epoch_end(self, *arguments: Any, **options: Any) -> None:
        self.hosted.snapshotter.wait_for_copy()
        self._epoch_ended = True

    def want_snapshot(self) -> None:
        state, self.wants_snapshot = self._trainer.state, True
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = f"{self._directory}@{state.global_step}"

    def between_steps(self) -> None:
        state, wanted, self.wants_snapshot = self._trainer.state, self.wants_snapshot, False
        is_best = state.best_model_checkpoint == f"{self._directory}@{state.global_step}"
        # Every snapshot of the best step has the tag, since `RUN@STEP` stands for the newest.
        self.hosted.between_steps(
            state.global_step,
            self._parts,
            wanted=wanted,
            best=is_best,
            last=wanted and self._trainer.control.should_training_stop,
        )

    def finish(self) -> None:
        if self._saved:
            self._end_restore()  # This start has fewer epochs than the snapshot has begun.
        self.hosted.finish()

    def _stop_reason(self) -> str | None:
        state = self._trainer.state
        if state.global_step >= state.max_steps:
            return "steps"
        return "patience" if self.stopped_early else None

    # The parts of a snapshot

    def _parts(self) -> Parts:
        trainer, state, reason = self._trainer, self._trainer.state, self._stop_reason()
        is_final = reason is not None and not trainer.args.load_best_model_at_end

        def later(name: str, state_dict: Any) -> Part:
            return Part(state_dict, partial(self._saved.__setitem__, name))

        epoch, curve = int(state.epoch or 0), _curve(state.log_history)
        scaler = trainer.accelerator.scaler
        return {
            "loop": loop_part(
                state.global_step, epoch, stop_reason=reason, curve=curve, left_out=self._frozen
            ),
            "model": InPlace(self._model_state, self.load_model),
            "optimizer": {"main": self._optimizer},
            "final": Part(lambda: {} if is_final else None),
            "trainer": {
                **self.hosted.own_parts(),
                "origin": Part(lambda: self._origin, partial(setattr, self, "_origin")),
                "frozen": Part(lambda: self.hosted.fingerprints.of(self._frozen)),
                "state": Part(self._trainer_state, lambda saved: vars(state).update(saved)),
                "scheduler": trainer.lr_scheduler,
                **({} if scaler is None else {"scaler": scaler}),
                "switches": later("switches", self._switches.state_dict),
                "buckets": later("buckets", self._buckets.state_dict),
                "started_workers": later("started_workers", self._started_workers),
                "ranks": OfEachRank(
                    {
                        "place": later("place", self._place),
                        "data": Part(self.loader.state_dict, self.loader.load_state_dict),
                        "random": later("random", RandomState().state_dict),
                        "running": later("running", self._running_values),
                        "callbacks": later("callbacks", self._callback_states),
                        "torchmetrics": Total(self._metrics.state_dict, self._metrics.load_sum),
                    }
                ),
            },
        }

    def _model_state(self) -> dict[str, Any]:
        model = self._weights.live()
        for name in self._frozen:
            del model[name]
        return model

    def load_model(self, stored: Stored) -> None:
        self._weights.reshard()
        stored.load_into(PartialModule(self.model, list(self._frozen.values())))

    def _trainer_state(self) -> dict[str, Any]:
        """Rank 0's, since the logs hold times."""
        trainer = self._trainer
        state = {
            name: value for name, value in vars(trainer.state).items() if name not in _OF_THIS_START
        }
        callbacks = [*trainer.callback_handler.callbacks, trainer.control]
        exportable: Any = [one for one in callbacks if isinstance(one, ExportableState)]
        exported = transformers.TrainerState(stateful_callbacks=exportable)
        state["stateful_callbacks"] = exported.stateful_callbacks
        shared: dict[str, Any] = self.hosted.ranks.broadcast(state)
        return shared

    def _place(self) -> dict[str, Any]:
        control = self._trainer.control
        return {
            "epoch": self.epoch,
            "data_ended": self.loader.end_of_dataloader or self._feed.epoch > self.epoch,
            "epoch_ended": self._epoch_ended,
            "epoch_stops": bool(control.should_epoch_stop),
            "training_stops": bool(control.should_training_stop),
            "stopped_early": bool(self.stopped_early),
            "seconds": self.seconds + time.time() - self._began,
        }

    def _running_values(self) -> dict[str, Any]:
        return {name: getattr(self._trainer, name) for name in (*_RUNNING, "_tr_loss")}

    def _started_workers(self) -> list[str]:
        loaders = getattr(self._trainer, "_eval_dataloaders", {})
        return [name for name, loader in loaders.items() if has_started_workers(loader)]

    def _stateful_callbacks(self) -> dict[str, Any]:
        return by_class(
            one
            for one in self._trainer.callback_handler.callbacks
            if isinstance(one, ExportableState) or hasattr(one, "load_state_dict")
        )

    def _callback_states(self) -> dict[str, Any]:
        return {
            name: one.state() if isinstance(one, ExportableState) else one.state_dict()
            for name, one in self._stateful_callbacks().items()
        }


class _Counted(Feed):
    """For a loader of the user's own, which Accelerate has not prepared."""

    @property
    def given(self) -> int:
        return self.loader.position if self.loader.epoch == self.epoch else 0

    @property
    def end_of_dataloader(self) -> bool:
        return self.given == self.loader.length


def _adapter(model: Any) -> str:
    return str(next(iter(model.peft_config)))


def _is_built_in(callback: object) -> bool:
    return type(callback).__module__.partition(".")[0] in ("transformers", "trl")


def _is_same(one: Any, other: Any) -> bool:
    return bool(os.path.realpath(one) == os.path.realpath(other))


def _newest_stock_checkpoint(directory: str, after: int) -> str | None:
    """The newest that is whole, if it is of a later step. `trainer_state.json` is written last."""
    named = ((_STOCK_NAME.fullmatch(one.name), one) for one in Path(directory).iterdir())
    later = {int(found[1]): one for found, one in named if found and int(found[1]) > after}
    for _, folder in sorted(later.items(), reverse=True):
        try:
            transformers.TrainerState.load_from_json(str(folder / "trainer_state.json"))
            return str(folder)
        except (OSError, ValueError) as error:
            notify(f"{folder} is not a whole checkpoint, so it is passed over: {error}")
    return None


def _curve(history: list[dict[str, Any]]) -> list[Row]:
    """A row for each step at which a loss was logged."""
    rows: dict[int, dict[str, Any]] = {}
    loss = torch.nan
    for entry in history:
        if "loss" in entry or "eval_loss" in entry:
            loss = float(entry.get("loss", loss))
            row = rows.setdefault(entry["step"], {"epoch": int(entry.get("epoch", 0) - 1e-9)})
            row["training_loss"] = loss
            if "eval_loss" in entry:
                row["validation_loss"] = float(entry["eval_loss"])
    return [Row(step=step, ends_epoch=False, **row) for step, row in rows.items()]
