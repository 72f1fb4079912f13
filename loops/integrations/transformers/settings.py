"""What a trainer's arguments, model and logs mean for its snapshots."""

import dataclasses
import math
import os
import re
from typing import Any

import torch

from loops.runtime.libraries import package_of
from loops.runtime.ranks import RankGroup
from loops.snapshots.descriptions import Settings
from loops.snapshots.fingerprints import chosen, fingerprints
from loops.snapshots.options import Snapshots
from loops.snapshots.settings import trainer_settings
from loops.snapshots.values import values_of
from loops.state.model import bare_state
from loops.state.objects import by_kind
from tensorstore_fmt.internal import Row

_NOT_OF_TRAINING = re.compile(
    r"(_|do_|eval_|per_device_eval|save_|push_|include_|torch_|fsdp|vllm_|trackio|log_).*"
    r"|dataloader_(?!drop_last).*|gradient_checkpointing.*|.*_full_eval|.*_to_print|jit_.*"
    r"|use_cpu|use_cache|use_vllm|disable_tqdm|debug|tf32|full_determinism|deepspeed|skip_memory_metrics"
    r"|parallelism_config|distributed_config|accelerator_config|auto_find_batch_size|ignore_data_skip"
    r"|restore_callback_states_from_checkpoint|enable_jit_checkpoint|batch_eval_metrics"
    r"|prediction_loss_only|activation_offloading|per_device_train_batch_size"
    r"|gradient_accumulation_steps|max_steps|num_train_epochs"
    r"|predict_with_generate|generation_(max_length|num_beams|config)"
)
"""Arguments that say how a run is logged, evaluated, saved or spread over its hardware."""
_OF_LOADING = (
    *("_name_or_path", "base_model_name_or_path", "revision", "architectures", "auto_mapping"),
    *("dtype", "use_cache", "problem_type", "inference_mode", "init_lora_weights"),
    *("pad_token_id", "bos_token_id", "eos_token_id"),
)
"""Entries of a configuration that loading or training itself sets."""


def settings_of(trainer: Any, trial: Any, ranks: RankGroup) -> Settings:
    """What a call of `train` starts from, with the arguments of a subclass and of an adapter."""
    args, model = trainer.args, trainer.accelerator.unwrap_model(trainer.model)
    names = (field.name for field in dataclasses.fields(args))
    training = {n: getattr(args, n) for n in names if not _NOT_OF_TRAINING.fullmatch(n)}
    # Another split of a step's samples into batches trains the same model.
    batch = {
        n: getattr(args, n) for n in ("per_device_train_batch_size", "gradient_accumulation_steps")
    }
    training["a rank's batch size in a step"] = math.prod(batch.values())
    configs: dict[str, Any] = {"config": getattr(model, "config", None)} | {
        f"adapter {name}": one for name, one in (getattr(model, "peft_config", None) or {}).items()
    }
    for name, config in configs.items():
        if hasattr(config, "to_dict"):
            training[name] = {k: v for k, v in config.to_dict().items() if k not in _OF_LOADING}
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    defaults = getattr(optimizer, "defaults", {}).items()
    training["optimizer"] = {k: v for k, v in defaults if k not in ("fused", "foreach", "params")}
    training["trial"] = trial if isinstance(trial, dict) else getattr(trial, "params", {})
    limits = {"max_steps": args.max_steps, "num_train_epochs": args.num_train_epochs}
    groups = {"training": training, "batch": batch, "limits": limits}
    data = {"training data": trainer.train_dataset, "validation data": trainer.eval_dataset}
    found = fingerprints({"model": trainer.model}, data, code_of(trainer) | {"model": model}, ranks)
    found |= values_of(code_of(trainer) | {"model": model, "collator": trainer.data_collator})
    # An earlier trainer of this process leaves its own seed behind.
    found["seed"] = (
        {} if trainer._seed_before in (None, args.seed) else chosen(trainer._seed_before)
    )
    return trainer_settings(groups, trainer.model, args.device, ranks) | found


def code_of(trainer: Any) -> dict[str, Any]:
    """The functions and objects that the script has given the trainer, and the trainer itself."""
    stock = ("transformers", "trl", "loops")
    own = (one for one in trainer.callback_handler.callbacks if package_of(type(one)) not in stock)
    return by_kind(own) | {"trainer": trainer, "loss": trainer.compute_loss_func}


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


_METRIC = re.compile(r"eval_(?!loss$).*(?<!time)(?<!_per_second)")
"""Times differ between two runs that are the same."""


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
                row["validation_metrics"] = {
                    name.removeprefix("eval_"): float(value)
                    for name, value in entry.items()
                    if _METRIC.fullmatch(name) and isinstance(value, int | float)
                }
    return [Row(step=step, ends_epoch=False, **row) for step, row in rows.items()]
