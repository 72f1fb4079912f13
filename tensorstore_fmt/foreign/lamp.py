"""lamp's files: a JSON descriptor beside blobs of raw tensors, each padded to 8 bytes.

Its JSON library leaves out None, empty collections and defaults; the reader takes them written too.
This follows lamp's source as of December 2024. lamp's encoder never tries a segment of the table's
greatest length, and the rule "first" does. The ids are the same for every table that lamp trains,
because its single bytes stand first.
"""

import json
import math
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from ..errors import CorruptFile, UnsupportedValue, some
from ..format.descriptors import ScalarType
from ..format.loop_record import KINDS, LoopRecord, PhaseProgress, is_snapshot, read_loop
from ..format.manifest import FormatViolation, decode_dims, decode_scalar_type, is_size, require
from ..format.tensors import LazyTensor
from ..format.tree import walk
from ..vocabulary import ByteSegmentEncoding
from .document import (
    Converter,
    Document,
    Input,
    Target,
    Writing,
    is_tensor,
    kind_of,
    notify,
    pick_weights,
    pieces,
)

_KINDS = tuple(KINDS)
_REQUIRED: Any = object()
# lamp's API page gives this code for bfloat16. Its code, like PyTorch's, uses 15.
_DOCUMENTED_BFLOAT16 = 16


def read(source: Input) -> Document:
    content = source.json
    if "unknownToken" in content:
        return Document("lamp", _vocabulary(content))
    if "activeFactor" in content:
        return Document("lamp", _plateau(content))
    blobs = _BlobReader(source)
    tree = _snapshot(content, blobs) if "type" in content else blobs.tensors(content)
    blobs.check_apart()
    return Document("lamp", tree)


def _get(fields: Any, key: str, kind: type, default: Any = _REQUIRED) -> Any:
    value = fields.get(key) if isinstance(fields, dict) else None
    if value is None and default is not _REQUIRED:
        return default
    return _typed(value, kind, f"the field {key!r}")


def _typed(value: Any, kind: type, what: str) -> Any:
    if type(value) is int and value.bit_length() < 64 and kind in (int, float):
        return kind(value)
    if kind is int or type(value) is not kind:
        raise FormatViolation(f"{what} is missing or is not of type {kind.__name__}")
    return value


def _byte(value: Any) -> int:
    require(
        type(value) is int and -128 <= value <= 255, "a byte is not an integer from -128 to 255"
    )
    return int(value & 0xFF)


def _vocabulary(content: dict[str, Any]) -> ByteSegmentEncoding:
    table = []
    for entry in _get(content, "encoding", list, []):
        require(type(entry) is list and len(entry) == 2, "an entry is not a segment with an id")
        segment = bytes(map(_byte, _typed(entry[0], list, "a segment")))
        table.append((segment, _typed(entry[1], int, "an id")))
    unknown = _get(content, "unknownToken", int), _byte(content.get("unknownByte"))
    try:
        return ByteSegmentEncoding(table, *unknown, rule="first")
    except ValueError as error:
        raise FormatViolation(str(error)) from None


def _plateau(content: dict[str, Any]) -> dict[str, Any]:
    minimum = _get(content, "min", float, sys.float_info.max)
    return {
        "minimum": math.inf if minimum == sys.float_info.max else minimum,
        "minimum_epoch": _get(content, "minLoc", int, -1),
        "factor": _get(content, "activeFactor", float),
    }


class _BlobReader:
    def __init__(self, source: Input) -> None:
        self._source = source
        self._opened: dict[str, Input] = {}
        self._extents: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)

    def tensors(self, fields: Any) -> list[LazyTensor]:
        location = _get(fields, "location", str).removeprefix("./")
        base, length = _get(fields, "byteOffset", int), _get(fields, "byteLength", int)
        descriptors = _get(fields, "tensors", list, [])
        if not descriptors:
            return []
        if location not in self._opened:
            self._opened[location] = self._source.beside(location)
        blob = self._opened[location]
        inside = is_size(base) and is_size(length) and base + length <= blob.reader.size
        require(inside, f"a list reaches past the end of {location!r}, which may be cut short")
        tensors = []
        for descriptor in descriptors:
            start, size = _get(descriptor, "byteOffset", int), _get(descriptor, "byteLength", int)
            code = _get(descriptor, "dataType", int)
            known = (
                ScalarType.bfloat16 if code == _DOCUMENTED_BFLOAT16 else decode_scalar_type(code)
            )
            dims = decode_dims(_get(descriptor, "dims", list, []), known.itemsize)
            tensors.append(blob.tensor(base + start, dims, known))
            require(
                size == tensors[-1].nbytes, "a tensor's byteLength does not agree with its dims"
            )
            require(0 <= start <= length - size, "a tensor lies outside its list")
            if size:
                self._extents[location].append((base + start, base + start + size))
        return tensors

    def check_apart(self) -> None:
        for extents in self._extents.values():
            require(all(a[1] <= b[0] for a, b in pairwise(sorted(extents))), "two tensors overlap")

    def named(self, fields: Any) -> dict[str, LazyTensor]:
        """A list as a state dict, in which positions are the names."""
        return {str(position): tensor for position, tensor in enumerate(self.tensors(fields))}


def _snapshot(content: dict[str, Any], blobs: _BlobReader) -> dict[str, Any]:
    kind = _get(content, "type", str).rpartition(".")[2]
    require(kind in KINDS, f"its type is {kind!r:.60}, and not one of {', '.join(KINDS)}")
    simple, swa = (content, None) if kind == _KINDS[0] else (None, content)
    if kind == _KINDS[2]:
        simple, swa = _get(content, "simple", dict), _get(content, "swa", dict, None)
    phases: list[dict[str, Any]] = []
    loop = {"kind": kind, "version": 1, "stage": "training", "step": 0, "phases": phases}
    tree: dict[str, Any] = {"loop": loop}
    if simple is not None:
        phases.append(_phase("simple", simple, 0))
        tree |= _model_and_optimizer(simple, blobs)
        if best := _get(simple, "minValidationLossModel", list, None):
            require(len(best) == 2, "the best model is not an epoch with a list")
            phases[0]["best_epoch"] = _typed(best[0], int, "the best model's epoch")
            tree["best"] = blobs.named(best[1])
    if swa is not None:
        if simple is not None and (tree["model"] or tree["optimizer"]["main"]["tensors"]):
            tree["extras"] = {"simple": {key: tree[key] for key in ("model", "optimizer")}}
            notify("the simple phase's own model and optimizer are kept in extras/simple")
        phases.append(_phase("swa", swa, sum(phase["epoch"] for phase in phases)))
        phases[-1]["number_of_averaged_models"] = _get(swa, "numberOfAveragedModels", int)
        tree |= _model_and_optimizer(swa, blobs)
        if average := _get(swa, "averagedModels", dict, None):
            tree["average"] = blobs.named(average)
    read_loop(tree, "lamp's state")  # It refuses epochs that add up beyond what a record holds.
    return tree


def _model_and_optimizer(state: dict[str, Any], blobs: _BlobReader) -> dict[str, Any]:
    # Nothing says which parameter an optimizer's tensor belongs to, so they stay a list.
    tensors = blobs.tensors(_get(state, "optimizer", dict))
    return {
        "model": blobs.named(_get(state, "model", dict)),
        "optimizer": {"main": {"state": {}, "param_groups": [], "tensors": tensors}},
    }


def _phase(kind: str, state: dict[str, Any], first_epoch: int) -> dict[str, Any]:
    newest_first = _get(state, "learningCurve", list, [])
    return {
        "kind": kind,
        "epoch": _get(state, "epoch", int),
        "last_validation_loss": _get(state, "lastValidationLoss", float, None),
        "min_validation_loss": _get(state, "minValidationLoss", float, None),
        "curve": [_row(row, first_epoch) for row in reversed(newest_first)],
    }


def _row(row: Any, first_epoch: int) -> dict[str, Any]:
    require(type(row) is list and 2 <= len(row) <= 4, "a row of the curve is malformed")
    losses = [None if loss is None else _typed(loss, float, "a loss") for loss in row[2:]]
    return {
        "epoch": first_epoch + _typed(row[0], int, "a row's epoch"),
        "training_loss": _typed(row[1], float, "a row's training loss"),
        "smoothed_validation_loss": losses[0] if len(losses) == 2 else None,
        "validation_loss": losses[-1] if losses else None,
    }


_PLATEAU = {"minimum": "min", "minimum_epoch": "minLoc", "factor": "activeFactor"}
# lamp's ids are Scala's Chars, and its encoder packs a segment into 7 bytes.
_MAX_ID, _MAX_SEGMENT = 0xFFFF, 7


def takes_whole(tree: Any) -> bool:
    return isinstance(tree, ByteSegmentEncoding) or is_snapshot(tree) or _is_plateau(tree)


def lacks(leaf: Any) -> str | None:
    return None if is_tensor(leaf) else kind_of(leaf)


def write(document: Document, target: Target) -> None:
    tree, blobs = document.tree, _BlobWriter(target)
    if isinstance(tree, ByteSegmentEncoding):
        content = _vocabulary_fields(tree)
    elif (loop := read_loop(tree, document.path, with_curves=True)) is not None:
        content = _loop_state(tree, loop, blobs)
    elif _is_plateau(tree):
        started = tree["minimum"] not in (None, math.inf)
        content = {_PLATEAU[key]: tree[key] for key in _PLATEAU if started or key == "factor"}
    else:
        content = blobs.tensor_list(".data", _in_order(tree))
    try:
        text = json.dumps(_without_empty(content), separators=(",", ":"), allow_nan=False)
    except ValueError:
        raise UnsupportedValue("lamp's JSON cannot hold a loss that is NaN or infinite.") from None
    target.write_files({target.path: pieces([text.encode()]), **blobs.files})


def _is_plateau(tree: Any) -> bool:
    if not isinstance(tree, dict) or tree.keys() != _PLATEAU.keys():
        return False
    return all(value is None or type(value) in (int, float) for value in tree.values())


def _without_empty(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_empty(item) for key, item in value.items() if item not in (None, [])}
    return list(map(_without_empty, value)) if isinstance(value, list) else value


def _in_order(tree: Any) -> list[LazyTensor]:
    found = [(path, leaf) for path, leaf in walk(tree) if is_tensor(leaf)]
    if any(list(map(str, path)) not in ([], [str(n)]) for n, (path, _) in enumerate(found)):
        notify("lamp's tensors have no names: they keep only their order")
    return [tensor for _, tensor in found]


class _BlobWriter:
    def __init__(self, target: Target) -> None:
        self._path = target.path
        self.files: dict[str, Writing] = {}

    def tensor_list(self, suffix: str, tensors: Sequence[LazyTensor]) -> dict[str, Any]:
        content: list[bytes | LazyTensor] = []
        descriptors, end = [], 0
        for tensor in tensors:
            place = {"byteOffset": end, "byteLength": tensor.nbytes}
            descriptors.append({"dims": [*tensor.dims], "dataType": int(tensor.data_type), **place})
            padding = bytes(-tensor.nbytes % 8)
            content += (tensor, padding)
            end += tensor.nbytes + len(padding)
        self.files[self._path + suffix] = pieces(content)
        location = os.path.basename(self._path) + suffix
        return {"tensors": descriptors, "location": location, "byteOffset": 0, "byteLength": end}


def _vocabulary_fields(vocabulary: ByteSegmentEncoding) -> dict[str, Any]:
    special = [(name.encode(), id_) for name, id_ in vocabulary.special_tokens.items()]
    table = [*vocabulary.encoding, *special]
    unknown = vocabulary.size if vocabulary.unknown_token is None else vocabulary.unknown_token
    if max(unknown, vocabulary.size - 1) > _MAX_ID:
        raise UnsupportedValue(f"lamp's ids end at {_MAX_ID:,}, and this has {vocabulary.size:,}.")
    too_long = any(len(segment) > _MAX_SEGMENT for segment, _ in table)
    if vocabulary.rule != "first" or special or too_long:
        notify(
            f"lamp takes the first match of up to {_MAX_SEGMENT} bytes and has no special tokens: "
            "ids decode the same, but a text will be cut differently"
        )
    if any(vocabulary.template):
        notify(f"lamp does not hold the ids around a text: {vocabulary.template}")
    if vocabulary.unknown_token is None:
        notify(f"lamp needs an unknown token, which gets the id {unknown}")
    return {
        "encoding": [[memoryview(segment).cast("b").tolist(), id_] for segment, id_ in table],
        "unknownToken": unknown,
        "unknownByte": int.from_bytes(bytes([vocabulary.unknown_byte]), signed=True),
    }


def _loop_state(tree: dict[str, Any], loop: LoopRecord, blobs: _BlobWriter) -> dict[str, Any]:
    combined = loop.kind == _KINDS[2]
    expected = list(KINDS[loop.kind])
    phases = loop.progress.phases or (loop.current_phase,)
    if [phase.kind for phase in phases] != expected[: len(phases)]:
        raise CorruptFile(f"The snapshot's phases are not those of a {loop.kind}.")
    _notify_left_out(tree, loop)
    states: dict[str, Any] = {}
    for number, phase in enumerate(phases):
        prefix = f".{phase.kind}" if combined else ""
        # lamp empties the simple phase's lists at the hand-over.
        own = tree if phase is phases[-1] else {}
        state = states[phase.kind] = {
            "model": blobs.tensor_list(f"{prefix}.model", _in_order(own.get("model"))),
            "optimizer": blobs.tensor_list(f"{prefix}.optimizer", _optimizer_tensors(own)),
            "epoch": phase.epoch,
            "lastValidationLoss": phase.last_validation_loss,
            "minValidationLoss": phase.min_validation_loss,
        }
        if phase.kind == "swa":
            state["numberOfAveragedModels"] = phase.number_of_averaged_models
            if tree.get("average") is not None:
                average = _whole(tree, "average")
                state["averagedModels"] = blobs.tensor_list(f"{prefix}.averagemodel", average)
        elif tree.get("best") is not None:
            best = blobs.tensor_list(f"{prefix}.minvalidmodel", _whole(tree, "best"))
            state["minValidationLossModel"] = [phase.best_epoch or 0, best]
        state["learningCurve"] = _curve(phase, sum(p.epoch for p in phases[:number]))
    # lamp's reader wants the type first.
    return {"type": loop.kind, **(states if combined else states[expected[0]])}


def _whole(tree: dict[str, Any], which: str) -> list[LazyTensor]:
    return _in_order(pick_weights(tree, which, "the snapshot"))


def _optimizer_tensors(tree: dict[str, Any]) -> list[LazyTensor]:
    """Only those that came from lamp: it could not tell which of torch's is which."""
    found = walk(tree.get("optimizer"))
    return [leaf for path, leaf in found if path[:2] == ("main", "tensors") and is_tensor(leaf)]


def _curve(phase: PhaseProgress, first_epoch: int) -> list[list[Any]]:
    rows = []
    for row in (row for row in reversed(phase.curve) if row.ends_epoch):
        smoothed = [row.smoothed_validation_loss] if phase.kind == "simple" else []
        rows.append([row.epoch - first_epoch, row.training_loss, *smoothed, row.validation_loss])
    return rows


def _notify_left_out(tree: dict[str, Any], loop: LoopRecord) -> None:
    kept = ("loop", "model", "best", "average")
    lost = {
        str(path[0]): None
        for path, leaf in walk(tree)
        if leaf is not None
        and path[:3] != ("optimizer", "main", "tensors")
        and (path[0] not in kept or (path[0] != "loop" and not is_tensor(leaf)))
    }
    if any(row.step is not None for row in loop.progress.curve):
        lost["the curve's steps, learning rates and metrics"] = None
    if lost:
        notify(f"lamp's loop state has no place for what is in: {some(list(lost), 10)}")


LAMP = Converter(read, write, lacks, takes_whole)
