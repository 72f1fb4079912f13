"""What a trainer's arguments, model and logs mean for its snapshots."""

import dataclasses
import os
from typing import Any

import torch

from loops.snapshots.options import Snapshots
from loops.state.model import bare_state
from tensorstore_fmt.internal import Row

OF_TRAINING = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "dataloader_drop_last"),
    *("optim", "learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("lr_scheduler_type", "warmup_steps", "max_grad_norm", "label_smoothing_factor"),
    *("seed", "data_seed", "bf16", "fp16"),
)


def left_out(trainer: Any, wrapped: Any, options: Snapshots) -> set[str]:
    """The frozen parameters that come from elsewhere at each start, as a PEFT model's base does."""
    live = bare_state(wrapped)
    frozen = {name for name, one in live.items() if _is_frozen(one)}
    model = trainer.accelerator.unwrap_model(wrapped, keep_torch_compile=False)
    if options.skip_frozen or not getattr(model, "peft_config", None):
        return frozen if options.skip_frozen else set()
    import peft

    # PEFT itself saves embeddings that were resized, whose new rows are random.
    adapter = next(iter(model.peft_config))
    kept = set(map(id, peft.get_peft_model_state_dict(model, live, adapter).values()))
    return {name for name in frozen if not (id(live[name]) in kept or ".original_module." in name)}


def _is_frozen(value: object) -> bool:
    return isinstance(value, torch.nn.Parameter) and not value.requires_grad


def options(trainer: Any, directory: str) -> Snapshots:
    """Each trial of a search has a directory of its own."""
    args = trainer.args
    given: Snapshots | None = trainer._snapshots
    if given is None:
        keep_last = 1 if args.save_only_model else max(args.save_total_limit or 0, 0)
        given = Snapshots(directory, every_steps=None, every_seconds=None, keep_last=keep_last)
    elif directory != args.output_dir:
        trial = os.path.basename(directory)
        given = dataclasses.replace(given, directory=f"{os.fspath(given.directory)}/{trial}")
    checks = given.check_after_signal or trainer.check_after_signal
    return dataclasses.replace(given, check_after_signal=checks)


def curve(history: list[dict[str, Any]]) -> list[Row]:
    """A row for each step at which a loss was logged."""
    rows: dict[int, dict[str, Any]] = {}
    loss = None
    for entry in history:
        if "loss" in entry or "eval_loss" in entry:
            loss = float(entry["loss"]) if "loss" in entry else loss
            row = rows.setdefault(entry["step"], {"epoch": int(entry.get("epoch", 0) - 1e-9)})
            row["training_loss"] = loss
            if "eval_loss" in entry:
                row["validation_loss"] = float(entry["eval_loss"])
    return [Row(step=step, ends_epoch=False, **row) for step, row in rows.items()]
