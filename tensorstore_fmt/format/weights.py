"""One of a run's models, put together from its snapshot as spec/loop-state.md says."""

from typing import Any, NamedTuple

from ..errors import Mismatch
from .descriptors import ScalarType, numpy_dtype
from .loop_record import InvalidRecord, read_loop
from .tensors import LazyTensor
from .tree import map_tensors

_WHY_ABSENT = {
    "final": "the run has not finished",
    "best": "a best model takes a Simple phase with validation, or with restore_best=True",
    "average": "no SWA phase has averaged yet",
    "ema": "the current phase keeps no moving average",
}
CHOICES = (*_WHY_ABSENT, "last")


class Selection(NamedTuple):
    weights: dict[Any, Any]
    """A lazy state dict of plain tensors."""
    left_out: tuple[str, ...]
    casts: list[str]
    """Each change of dtype that the weights took, in words."""


def select_weights(tree: Any, which: str, source: str) -> Selection:
    """The model with one overlay in its place. "average" is SWA's, or else the moving average."""
    if which not in CHOICES:
        raise ValueError(f"The weights must be one of {', '.join(CHOICES)}, not {which!r}.")
    if (loop := read_loop(tree, source)) is None:
        raise Mismatch(f"{source} is not a snapshot of a run, so it has no {which} weights.")
    key = "ema" if which == "average" and not tree.get(which) and tree.get("ema") else which
    model, overlay = tree.get("model"), {} if which == "last" else tree.get(key)
    if overlay is None:
        others = [name for name in CHOICES if name == "last" or tree.get(name) is not None]
        raise Mismatch(
            f"{source} has no {which} weights: {_WHY_ABSENT[which]}. It has: {', '.join(others)}."
        )
    if not isinstance(model, dict) or not isinstance(overlay, dict):
        raise InvalidRecord(f"{source} is malformed: its model or {which} weights are not a dict.")

    weights = map_tensors(model, lambda tensor: tensor)
    # By identity, so that a tensor which the overlay has under one name changes under all.
    changed: dict[object, LazyTensor] = {}
    casts = set()
    for name, new in overlay.items():
        old = model.get(name)
        if name not in model or _sort(old) != _sort(new):
            misfit = f"{key}/{name!s:.200} does not fit the model"
            raise InvalidRecord(f"{source} is malformed: {misfit}.")
        if isinstance(old, LazyTensor):
            if new.data_type != old.data_type:
                casts.add(f"{new.data_type.name} to {old.data_type.name}")
            changed[old.identity] = cast(new, old.data_type)
        else:
            weights[name] = new
    weights = map_tensors(weights, lambda tensor: _plain(changed.get(tensor.identity, tensor)))
    return Selection(weights, loop.left_out, sorted(casts))


def _sort(value: Any) -> str | None:
    return _plain(value).options.kind if isinstance(value, LazyTensor) else None


def _plain(tensor: LazyTensor) -> LazyTensor:
    kind = "numpy" if tensor.options.kind == "numpy" else "tensor"
    return tensor.with_options(tensor.options._replace(kind=kind, requires_grad=False))


def cast(tensor: LazyTensor, data_type: ScalarType) -> LazyTensor:
    """The tensor in another dtype, converted as it is read."""
    if tensor.data_type == data_type:
        return tensor
    import numpy as np

    old, new = numpy_dtype(tensor.data_type), numpy_dtype(data_type)

    def fill(start: int, out: memoryview) -> None:
        values = np.empty(len(out) // new.itemsize, old)
        tensor.read(start // new.itemsize * old.itemsize, values.view(np.uint8).data)
        out[:] = values.astype(new).view(np.uint8).data

    return LazyTensor(tensor.dims, data_type, fill, tensor.options)
