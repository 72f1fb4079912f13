"""The average of several checkpoints' weights, as a document that is computed while it is read."""

import os
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from ..checkpoints.directory import Directory
from ..checkpoints.resolve import steps_with_weights
from ..errors import Mismatch, some
from ..foreign import model_files
from ..foreign.document import Document, by_dotted_name
from ..foreign.formats import open_document
from ..foreign.runs import default_weights, weights_of
from ..format.descriptors import FLOATS, numpy_dtype
from ..format.loop_record import is_snapshot
from ..format.tensors import LazyTensor, same_bytes
from ..format.tree import map_tensors
from ..storage import Location, locate
from .adapters import require_averageable
from .rounding import is_quantized

_AVERAGED = (*FLOATS, "complex64", "complex128")
_ELEMENTS_AT_A_TIME = 1 << 17


def last_steps(run: Location, count: int) -> list[str]:
    """A run's last steps that have a snapshot or kept weights, oldest first, as RUN@STEP."""
    store, path = locate(run)
    if not store.is_directory(path):
        raise ValueError(f"--last takes a run's directory, and {store.public(path)} is none.")
    steps = steps_with_weights(Directory(run))
    if len(steps) < count:
        raise Mismatch(f"{store.public(path)} has only {len(steps)} steps, not {count}: {steps}.")
    return [f"{os.fspath(run).rstrip('/')}@{step}" for step in steps[-count:]]


@contextmanager
def open_average(
    sources: Sequence[Location],
    keys: tuple[Any, ...],
    weights: str | None,
    decay: float,
    base: Location | None,
) -> Iterator[Document]:
    """Each source counts `decay` times as much as the next. The last gives all that is no float."""
    if not 0 < decay <= 1:
        raise ValueError(f"The decay is {decay}; it must be above 0, and at most 1.")
    with ExitStack() as opened:
        # The newest get descriptors first. Many older steps are kept weights, which are not pruned.
        each = (open_document(one, base=base, holds=True) for one in reversed(sources))
        documents = list(map(opened.enter_context, each))[::-1]
        any_run = any(is_snapshot(document.tree) for document in documents)
        needed = next((one.base for one in documents if one.base is not None), None)
        for number, document in enumerate(documents):
            if document.check is not None:
                document.check()
            # Keys lead into the whole snapshot, unless one of its models is asked for.
            which = weights or (None if keys else default_weights(document))
            which = which if is_snapshot(document.tree) else None if any_run else weights
            documents[number] = opened.enter_context(weights_of(document, which))
        trees = [document.subtree(keys) for document in documents]
        named = list(map(by_dotted_name, trees))
        for document, tensors in zip(documents, named, strict=True):
            _require_alike(tensors, named[-1], document.path, documents[-1].path)
        _require_same_meaning(documents)
        factors = [decay**age for age in reversed(range(len(sources)))]
        means: dict[Hashable, LazyTensor] = {}
        for name, last in named[-1].items():
            if last.data_type.name in _AVERAGED:
                means.setdefault(last.identity, _mean([one[name] for one in named], factors))
            elif "float" in last.data_type.name:
                raise Mismatch(
                    f"{name} is {last.data_type.name}, whose values mean nothing without their "
                    "scales. Average the weights before they are quantized."
                )
            elif is_quantized(name, last) and not all(
                same_bytes(n[name], last) for n in named[:-1]
            ):
                raise Mismatch(
                    f"{name} is {last.data_type.name} and differs among the sources. Quantized "
                    "values mean nothing without their scales, so average the weights before they "
                    "are quantized."
                )
        require_averageable(documents, named, factors)
        if not means:
            raise Mismatch(f"{documents[-1].path} has no floating-point tensor to average.")
        tree = map_tensors(trees[-1], lambda tensor: means.get(tensor.identity, tensor))
        yield replace(documents[-1], tree=tree, check=None, base=needed)


def _require_alike(
    tensors: dict[str, LazyTensor], others: dict[str, LazyTensor], path: str, other_path: str
) -> None:
    def form(tensor: LazyTensor | None) -> str:
        return "absent" if tensor is None else f"{tensor.data_type.name}{list(tensor.dims)}"

    forms = ((name, form(tensors.get(name)), form(others.get(name))) for name in tensors | others)
    if differing := [f"{name} is {one} and {other}" for name, one, other in forms if one != other]:
        raise Mismatch(f"{path} and {other_path} cannot be averaged: {some(differing, 4, '; ')}.")


def _require_same_meaning(documents: Sequence[Document]) -> None:
    """Tensors of one shape cannot be averaged if their rows stand for different things."""
    known: dict[str, tuple[str, Any]] = {}
    for document in documents:
        for what, value in _meanings(document).items():
            path, first = known.setdefault(what, (document.path, value))
            if value != first:
                raise Mismatch(f"{path} and {document.path} cannot be averaged: {what}.")


def _meanings(document: Document) -> dict[str, Any]:
    """What must be the same, by the words for a difference."""
    from ..foreign.model_folders import merged_layers

    files = document.small_files()
    found: dict[str, Any] = {
        f"their {name} differs, and only the main weights are averaged": data
        for name, data in files.items()
        if name.endswith(".safetensors")
    }
    found["an adapter is merged in one and not in the other"] = merged_layers(document)
    labels = model_files.config_in(document.metadata).get("id2label")
    if isinstance(labels, dict) and any(label != f"LABEL_{n}" for n, label in labels.items()):
        found["their id2label gives the classes other numbers or names"] = labels
    tokenizer = model_files.parsed(files.get("tokenizer.json"))
    with suppress(KeyError, TypeError):  # It has no tokenizer, or one of an unknown form.
        vocabulary = tokenizer["model"]["vocab"]
        if not isinstance(vocabulary, dict):
            vocabulary = {piece[0]: number for number, piece in enumerate(vocabulary)}
        vocabulary |= {one["content"]: one["id"] for one in tokenizer["added_tokens"]}
        found["their tokenizers give the tokens other ids"] = vocabulary
    return found


def _mean(tensors: list[LazyTensor], factors: list[float]) -> LazyTensor:
    """It is summed in float64, and rounded to the tensors' type at the end."""
    import numpy as np

    last, dtype = tensors[-1], numpy_dtype(tensors[-1].data_type)
    wide, step = np.dtype("complex128" if dtype.kind == "c" else "float64"), _ELEMENTS_AT_A_TIME

    def fill(start: int, out: memoryview) -> None:
        values = np.frombuffer(out, dtype)
        total = np.full(len(values), -0.0, wide)  # The sum of negative zeros stays one.
        with np.errstate(invalid="ignore", over="ignore"):
            for tensor, factor in zip(tensors, factors, strict=True):
                tensor.read(start, out)
                for at in range(0, len(values), step):
                    total[at : at + step] += values[at : at + step].astype(wide) * factor
            total /= sum(factors)
            values[:] = total

    return LazyTensor(last.dims, last.data_type, fill, last.options)
