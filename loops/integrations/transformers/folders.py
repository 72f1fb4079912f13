"""The `checkpoint-N` folders: Transformers' own code writes them, and a snapshot commits each."""

import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import transformers
from transformers.trainer_utils import sort_checkpoints

from loops.integrations.patching import replaced
from loops.integrations.stock_files import StockFiles
from loops.snapshots.snapshotter import Snapshotter

SAVING = (
    *("_maybe_log_save_evaluate", "_save_checkpoint", "save_model", "_save"),
    *("_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state"),
)
LOADING = ("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler")
_STATE = "trainer_state.json"
# Their overrides do not read what they have written. Of TRL, that is its model card.
_KNOWN = ("transformers", "trl", "peft", "loops")


def is_overridden(holder: object, names: Iterable[str]) -> bool:
    """Whether code that is unknown to us stands for any of these methods."""
    kinds = [one for one in type(holder).__mro__ if one.__module__.partition(".")[0] not in _KNOWN]
    return any(name in vars(one) for one in (holder, *kinds) for name in names)


def may_look_at_the_folder(trainer: Any) -> bool:
    """Whether any code could read a checkpoint, or change the weights, while it is being saved."""
    unused = transformers.TrainerCallback.on_save
    hooks = (one.on_save for one in trainer.callback_handler.callbacks)
    return (
        trainer.args.push_to_hub
        or any(getattr(one, "__func__", None) is not unused for one in hooks)
        or is_overridden(trainer.accelerator.unwrap_model(trainer.model), ["save_pretrained"])
    )


def save(
    trainer: Any, snapshotter: Snapshotter, stock: Callable[[], object], *, is_undisturbed: bool
) -> None:
    """Run Transformers' save. The next snapshot commits it, and only then are old ones deleted."""
    directory, state = snapshotter.directory, trainer.state
    name = f"checkpoint-{state.global_step}"
    folder = directory.begin_folder(name, ".*")
    files = StockFiles(folder, snapshotter.ranks, is_undisturbed=is_undisturbed)
    with ExitStack() as stack:
        stack.enter_context(files.watching())
        stack.enter_context(replaced(transformers.trainer, rotate_checkpoints=lambda **_: None))
        if folder is not None and is_undisturbed:
            folder.last, write = _STATE, partial(state.save_to_json, str(folder.partial(_STATE)))
            stack.enter_context(replaced(state, save_to_json=lambda path: write()))
        stock()
    if folder is not None:
        kept = {name, os.path.basename(state.best_model_checkpoint or name)}
        folder.after_commit = partial(_rotate, directory, trainer.args.save_total_limit, kept)
    snapshotter.stock_files = files


def finish(trainer: Any, output_dir: str, directory: Any) -> None:
    """Leave what Transformers would. `directory` is None if no snapshot commits the folders."""
    limit, best = trainer.args.save_total_limit, trainer.state.best_model_checkpoint or ""
    last, kept = f"checkpoint-{trainer.state.global_step}", {os.path.basename(best)}
    keeps_best_alone = limit == 1 and os.path.isdir(best)
    if directory is None:
        for path in sort_checkpoints(output_dir) if keeps_best_alone else ():
            if os.path.basename(path) not in kept:
                shutil.rmtree(path, ignore_errors=True)
    elif keeps_best_alone or os.path.isdir(os.path.join(output_dir, last)):
        if keeps_best_alone and last not in kept:
            directory.runs.note_finished()
        # A kill may have come between the last commit and its rotation.
        _rotate(directory, limit, kept if keeps_best_alone else kept | {last})
        directory.folders.free()


def _rotate(directory: Any, limit: int | None, kept: set[str]) -> None:
    """As Transformers does, but the last folder with finite state stays too."""
    if (folders := directory.folders) is None or limit is None or limit <= 0:
        return
    names = [os.path.basename(one) for one in sort_checkpoints(folders.root, use_mtime=True)]
    others = [name for name in names if name not in kept]
    finite = folders.last_finite() if directory.not_finite else None
    for name in others[: max(len(names) - limit, 0)]:
        if finite is None or name != finite.location:
            folders.remove(name)
