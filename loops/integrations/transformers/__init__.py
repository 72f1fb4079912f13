"""Transformers' `Trainer` with exact resume, and the mixin that gives that to its subclasses."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

import tensorstore_fmt as tsf
from loops.integrations.patching import replaced
from loops.integrations.support import refuse_unsupported, require_local, require_version
from loops.snapshots.options import Snapshots, as_options
from loops.state.parts import Stored
from tensorstore_fmt.internal import missing_extra

try:
    require_version("transformers", "5.27")
    require_version("accelerate", "1.16")
    import transformers

    from loops.integrations.transformers import start
    from loops.integrations.transformers.host import SHARDED_AT_LOAD_TIME, TransformersHost
except ImportError as error:
    raise missing_extra("This Trainer", "'tensorstore-fmt[transformers]'") from error

__all__ = ["ExactResume", "Trainer"]

_NOT_FOR_THE_HUB = (
    *("*.tsf", "*.tsf.*", ".lock", ".writing", ".replaced"),
    *(".runs", ".unended-*", "earlier-runs"),
)


class ExactResume(transformers.Trainer):
    """A mixin for subclasses of `transformers.Trainer`: `class Mine(ExactResume, SFTTrainer)`.

    Each `checkpoint-N` is Transformers' own, and a small snapshot beside it has its checksums and
    what it lacks. `train` goes on from the newest, and ends on the bits of an unbroken run.

    Args:
        snapshots: `loops.Snapshots` or a directory, for snapshots by the clock and other options.
            The other arguments are those of the class that this is mixed into.
    """

    check_after_signal = False
    """After a signal's snapshot, take two more steps, so that the resume has some to compare."""
    resume_verified: bool | None = None
    """Whether the steps that `train` repeated had the same bits. None if none was compared."""

    _run: "TransformersHost | None" = None
    _resume: str | bool | None = None
    _snapshots: Snapshots | None = None
    _seed_before: int | None = None
    """torch's seed before Transformers sets its own."""

    def __init__(self, *arguments: Any, snapshots: Any = None, **options: Any) -> None:
        self._snapshots, given = as_options(snapshots), (*arguments, *options.values())
        self._seed_before = torch.initial_seed()
        args = next((one for one in given if isinstance(one, transformers.TrainingArguments)), None)
        require_local(args and args.output_dir, "output_dir", "Give the URL as snapshots=.")
        # Transformers cannot checkpoint a model that was sharded as it was loaded. Snapshots can.
        if args is None or not any(getattr(one, SHARDED_AT_LOAD_TIME, False) for one in given):
            super().__init__(*arguments, **options)
            return
        with replaced(args, save_only_model=True):
            super().__init__(*arguments, **options)
        self.args.save_only_model = args.save_only_model

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        """Train, or go on where `output_dir` holds this same run unfinished.

        Args:
            resume_from_checkpoint: None decides by what the run starts from. True continues the
                newest run, and False starts a new one. A path is a `checkpoint-N` folder, a
                snapshot, or `RUN@STEP`.
            *arguments: As for Transformers' own `train`.
            **options: The same.

        Returns:
            Transformers' `TrainOutput`.

        Raises:
            Interrupted: On a stop signal, after the step is finished and saved.
            NotImplementedError: Before the first step, for a set-up that cannot resume exactly.
            SettingsChanged: If the run to go on with has other data, weights or optimizer settings.
        """
        self._refuse_unsupported()
        if self.args.push_to_hub:
            self._keep_snapshots_from_the_hub()
        is_path = not isinstance(resume_from_checkpoint, bool | None)
        self._resume = os.fspath(resume_from_checkpoint) if is_path else resume_from_checkpoint
        return super().train(None, *arguments, **options)

    def push_to_hub(self, *arguments: Any, **options: Any) -> Any:
        """As Transformers does, which uploads `output_dir`, but without the snapshots."""
        self._keep_snapshots_from_the_hub()
        return super().push_to_hub(*arguments, **options)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if self._run is not None:
            self._run.stock_loader = dataloader
        return super().set_initial_training_values(args, dataloader)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._run is None:
            return super().get_resumed_dataloader(dataloader, num_batches)
        if self._run.has_no_steps_left:
            return ()
        if self._run.start.taken_over is not None:
            dataloader.set_epoch(self._run.epoch)
            dataloader.skip(num_batches)
        return dataloader

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        if self._run is not None:
            self._run.snapshotter.check.before_batch(inputs)
        loss = super().training_step(model, inputs, *arguments, **options)
        if self._run is not None:
            self._run.after_forward(loss)
        return loss

    # Transformers' private methods. tests/loops/integrations/ pins their signatures.

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: Any = None,
        resume_from_checkpoint: str | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        with ExitStack() as stack:
            output_dir = self._get_output_dir(trial)
            names_newest = start.is_newest(self._resume, output_dir)
            run = TransformersHost(self, output_dir, stack)
            stack.enter_context(replaced(self, _run=run))
            stack.callback(lambda: setattr(self, "resume_verified", run.snapshotter.check.verified))
            stock = run.choose_start(self._resume, names_newest, trial)
            if stock is not None and not self.is_fsdp_enabled:
                self._load_from_checkpoint(stock)
            if args.auto_find_batch_size and batch_size is not None:
                found = start.saved_batch_size(run.start, run.snapshotter.directory)
                batch_size = min(batch_size, found or batch_size)
            return super()._inner_training_loop(
                batch_size, args, stock, trial, ignore_keys_for_eval
            )

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        """The restore needs the optimizer and decides the first epoch, so all is prepared here."""
        run, stock = self._running(), resume_from_checkpoint
        first = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, stock, trial
        )
        run.prepare(*super()._prepare_for_training(max_steps, run.stock_loader, stock))
        return run.restore() or first

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> Any:
        return self._running().model, self._running().loader

    def _run_epoch(self, *arguments: Any, **options: Any) -> None:
        run = self._running()
        if (changes := run.begin_epoch(options)) is not None:
            super()._run_epoch(*arguments, **options | changes)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._run is None or self._run.start.taken_over is not None:
            super()._load_rng_state(checkpoint)

    def _evaluate(
        self, trial: Any, ignore_keys_for_eval: list[str] | None, skip_scheduler: bool = False
    ) -> dict[str, float]:
        run = self._running()
        if run.is_restoring:
            return {}  # The first attempt did what eval_on_start asks for.
        with run.evaluating():
            return super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler)

    def _maybe_log_save_evaluate(self, *arguments: Any, **options: Any) -> None:
        norm = arguments[1] if len(arguments) > 1 else options.get("grad_norm")
        with self._running().after_step(norm):
            super()._maybe_log_save_evaluate(*arguments, **options)

    def _finalize_training(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        run = self._running()
        run.finish()
        # What a limit of 1 deletes at the end has gone already, with its snapshots.
        with replaced(transformers.trainer, sort_checkpoints=lambda **_: []):
            return super()._finalize_training(trial, num_train_samples, start_time - run.seconds)

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        if self._run is None or best is None:
            super()._load_best_model()
        elif os.path.isdir(best):
            start.verify(best)
            super()._load_best_model()
        else:
            with tsf.open(best) as file:
                self._run.frozen.load_model(Stored(file, ("model",)))

    # Helpers

    def _running(self) -> "TransformersHost":
        assert self._run is not None
        return self._run

    def _refuse_unsupported(self) -> None:
        args = self.args
        refuse_unsupported(self.accelerator)
        reasons = {
            "tensor parallelism": self.get_tp_size() > 1 and "DDP and FSDP2 are supported.",
            "save_on_each_node": args.save_on_each_node and "All ranks need one directory.",
        }
        for name, reason in reasons.items():
            if reason:
                raise NotImplementedError(f"Exact resume does not support {name}. {reason}")

    def _keep_snapshots_from_the_hub(self) -> None:
        if self.args.should_save:
            rules = Path(self.args.output_dir or ".", ".gitignore")
            rules.parent.mkdir(parents=True, exist_ok=True)
            present = rules.read_bytes().splitlines() if rules.exists() else []
            lacking = [rule.encode() for rule in _NOT_FOR_THE_HUB if rule.encode() not in present]
            rules.write_bytes(b"\n".join([*present, *lacking, b""]))


class Trainer(ExactResume):
    """`transformers.Trainer` with `ExactResume`. It takes the same arguments."""
