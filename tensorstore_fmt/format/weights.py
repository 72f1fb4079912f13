"""Which of a snapshot's models is the final, the best, the average or the last."""

from typing import Any, NamedTuple

from ..errors import CorruptFile, Mismatch
from .casting import cast
from .loop_record import Stage, has_only_weights, pruned_from, read_loop, trainer_of
from .tensors import LazyTensor
from .tree import map_tensors

_WHY_ABSENT = {
    "final": "the run has not finished",
    "best": "a best model takes a Simple phase with validation, or with restore_best=True",
    "average": "no SWA phase has averaged yet",
    "ema": "the current phase keeps no moving average",
}
CHOICES = (*_WHY_ABSENT, "last")
_WHY_NO_BEST = {
    "Transformers": "that takes metric_for_best_model, and a checkpoint of an evaluated step",
    "Lightning": "its snapshots have one only with Snapshots(keep_best=True) and a ModelCheckpoint "
    "with monitor=. That callback's own best file is the .ckpt at its best_model_path",
    "Accelerate": "under Accelerate, only the script knows which checkpoint is the best",
    "Job": "only the script knows which model is the best. One that it has assigned to the job, as "
    "job.NAME, is the entry trainer/ranks/0/values/value/NAME",
}


def why_absent(tree: Any, which: str) -> str:
    """Why a snapshot has no such weights, as the end of a sentence."""
    if pruned_from(tree):
        return "`tsf prune` has kept none"
    is_trainers = which == "best" and trainer_of(tree) in _WHY_NO_BEST
    return _WHY_NO_BEST[trainer_of(tree) or ""] if is_trainers else _WHY_ABSENT[which]


class Selection(NamedTuple):
    weights: dict[Any, Any]
    """A lazy state dict of plain tensors."""
    left_out: tuple[str, ...]
    casts: list[str]
    """Each change of dtype that the weights took, in words."""


def step_with(tree: Any, which: str, source: str) -> int | None:
    """A trainer's best and final weights may be the model of another step's snapshot."""
    if not trainer_of(tree) or tree.get(which) is not None or not (loop := read_loop(tree, source)):
        return None
    final = loop.progress.final
    if final is not None and which == "final":
        return final.step
    is_best = which == "best" or (which == "final" and loop.progress.stage is Stage.FINISHED)
    return loop.current_phase.best_step if is_best else None


def select_weights(tree: Any, which: str, source: str) -> Selection:
    """The model with one overlay in its place. "average" is SWA's, or else the moving average."""
    if which not in CHOICES:
        raise ValueError(f"The weights must be one of {', '.join(CHOICES)}, not {which!r}.")
    if (loop := read_loop(tree, source)) is None:
        raise Mismatch(f"{source} is not a snapshot of a run, so it has no {which} weights.")
    if which == "last" and "last" in pruned_from(tree):
        raise Mismatch(f"{source} has no last weights: `tsf prune` has kept only the final ones.")
    key = "ema" if which == "average" and not tree.get(which) and tree.get("ema") else which
    final, phase = loop.progress.final, loop.current_phase
    if final is not None and which == final.which == "average" and tree.get("final") is not None:
        key = "final"  # It has the batch-norm statistics that its score was found with.
    # Kept weights are the only ones in their file, so they are what its default gives too.
    is_kept = has_only_weights(tree)
    is_best = which == "best" and phase.best_step == loop.progress.step and not phase.best_is_ema
    is_model = which == "last" or (is_kept and (which == "final" or is_best))
    model, overlay = tree.get("model"), {} if is_model else tree.get(key)
    if overlay is None and is_kept:
        raise Mismatch(f"{source} has only the weights of its step, and no {which} weights.")
    if overlay is None:
        others = [name for name in CHOICES if tree.get(name) is not None]
        others += ["last"] * ("last" not in pruned_from(tree))
        why = why_absent(tree, which)
        raise Mismatch(f"{source} has no {which} weights: {why}. It has: {', '.join(others)}.")
    if model == {} and trainer_of(tree) and not loop.left_out:
        raise Mismatch(
            f"{source} has no model. If a hook of the script saved it, read the file that the hook "
            "wrote in that folder."
        )
    if not isinstance(model, dict) or not isinstance(overlay, dict):
        raise CorruptFile(f"{source} is malformed: its model or {which} weights are not a dict.")

    weights = map_tensors(model, lambda tensor: tensor)
    # By identity, so that a tensor which the overlay has under one name changes under all.
    changed: dict[object, LazyTensor] = {}
    casts = set()
    for name, new in overlay.items():
        old = model.get(name)
        if name not in model or _sort(old) != _sort(new):
            misfit = f"{key}/{name!s:.200} does not fit the model"
            raise CorruptFile(f"{source} is malformed: {misfit}.")
        if isinstance(old, LazyTensor):
            if new.data_type != old.data_type:
                casts.add(f"{new.data_type.name} to {old.data_type.name}")
            changed[old.identity] = cast(new, old.data_type, f"{key}/{name!s:.200}")
        else:
            weights[name] = new
    weights = map_tensors(
        weights, lambda tensor: _as_plain_tensor(changed.get(tensor.identity, tensor))
    )
    return Selection(weights, loop.left_out, sorted(casts))


def _sort(value: Any) -> str | None:
    return _as_plain_tensor(value).options.kind if isinstance(value, LazyTensor) else None


def _as_plain_tensor(tensor: LazyTensor) -> LazyTensor:
    kind = "numpy" if tensor.options.kind == "numpy" else "tensor"
    return tensor.with_options(tensor.options._replace(kind=kind, requires_grad=False))
