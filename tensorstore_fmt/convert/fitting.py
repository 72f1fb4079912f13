"""A document in the form that a format can hold, with an error or a note for each difference."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..errors import UnsupportedValue, some
from ..foreign import formats, model_files
from ..foreign.document import (
    Document,
    is_column_major,
    is_tensor,
    note_losses,
    notify,
    only_vocabulary,
)
from ..format import limits
from ..format.loop_record import is_snapshot
from ..format.tensors import LazyTensor
from ..format.tree import (
    KeyPath,
    Object,
    Unreadable,
    children,
    map_leaves,
    map_tensors,
    show,
    tensors,
    total_bytes,
    unwrapped,
    walk,
)
from ..vocabulary import ByteSegmentEncoding

_VOCABULARY_FORMATS = ("tiktoken", "tokenizers")
# As safetensors' metadata "format", these say only which library wrote the file.
_LIBRARIES = ("pt", "np", "tf", "flax", "mlx")


def fitted(document: Document, to: str, skip_unsupported: bool, untie: bool) -> Document:
    """The arguments are those of `convert`. A converter notes what only its own format changes."""
    tree, metadata, files = document.tree, document.metadata, dict[str, bytes]()
    if to not in _VOCABULARY_FORMATS:
        files = document.small_files()
    elif not isinstance(tree, ByteSegmentEncoding):
        tree = only_vocabulary(tree, document.path)
        notify(f"only the vocabulary of {document.path} is converted")
    if to != "tsf":
        tree, metadata = _as_parts([tree, dict(metadata)], to)
    whole, tree = tree, held_by(tree, to, skip_unsupported)
    if untie or to in ("npz", "lamp"):
        tree = _untie(tree, quietly=untie)
    carried = {
        name: data
        for name, data in files.items()
        if to == "huggingface" or (to == "tsf" and model_files.travels(name))
    }
    note_losses(document, files.keys() - carried.keys())
    if formats.FORMATS[to].has_metadata:
        metadata, carried = _without_credentials(metadata), _without_credentials(carried)
    elif lost := [str(k) for k, v in metadata.items() if k != "format" or v not in _LIBRARIES]:
        notify(f"the format {to} has no place for the metadata: {some(lost)}")
    _note_lost_options(tree, to)
    if not formats.FORMATS[to].nests and not formats.converter(to).takes_whole(tree):
        _note_lost_containers(whole, to)
        if to not in ("npy", "lamp"):
            _note_changed_names(tree)
    return replace(document, tree=tree, metadata=metadata, small_files=carried.copy)


def _as_parts(tree: Any, to: str) -> Any:
    """The tree with its parts for each object that the format has no form for."""
    keeps, lost = formats.converter(to).keeps, dict[str, None]()

    def finish(stored: Object) -> Any:
        if keeps(stored):
            return stored
        if stored.name == "numpy.ndarray":
            return Unreadable(f"an array of {stored.details!r:.40}")
        lost[show([stored.name])] = None
        return stored.parts

    changed = map_leaves(tree, lambda leaf: leaf, finish)
    if lost:
        notify(f"the format {to} has no classes, so it gets the plain parts of {some(list(lost))}")
    return changed


def held_by(tree: Any, to: str, skip: bool) -> Any:
    """The tree without what the format cannot hold, if the caller has agreed to that."""
    converter = formats.converter(to)
    whole = converter.takes_whole(tree)
    problems: dict[KeyPath, str] = {}
    for path, leaf in walk(tree):
        if isinstance(leaf, Unreadable):
            problems[path] = leaf.reason
        elif not whole and (reason := converter.lacks(leaf)):
            problems[path] = reason
    if not problems:
        return tree
    listed = some([f"{show(path)} ({reason})" for path, reason in problems.items()])
    if () in problems:
        raise UnsupportedValue(f"The format {to} cannot hold this: {problems[()]}.")
    if not skip:
        pick_some = "one model with --weights" if is_snapshot(tree) else "a subtree with --key"
        raise UnsupportedValue(
            f"The format {to} cannot hold {listed}. Pick {pick_some}, or leave these out with "
            "--skip-unsupported."
        )
    notify(f"left out: {listed}")
    return _without(tree, (), problems)


def _without(value: Any, path: KeyPath, unwanted: dict[KeyPath, str]) -> Any:
    if type(value) is Object and path not in unwanted:
        return replace(value, parts=_without(value.parts, path, unwanted))
    if (items := children(value)) is None:
        return None if path in unwanted else value  # None keeps a sequence's positions.
    kept = {key: _without(item, (*path, key), unwanted) for key, item in items}
    if not isinstance(value, dict):
        return type(value)(kept.values())
    mapping = copy.copy(value)
    for key, item in kept.items():
        mapping[key] = item
        if (*path, key) in unwanted:
            del mapping[key]
    return mapping


def _untie(tree: Any, quietly: bool) -> Any:
    untied = map_tensors(tree, lambda t: LazyTensor(t.dims, t.data_type, t.read, t.options))
    before, after = total_bytes(tree), total_bytes(untied)
    limits.check("inflated_bytes", after - 1024 * before, "The bytes that untying adds")
    if not quietly and after > before:
        notify("the target has no ties, so a tied tensor is written under each of its names")
    return untied


def _without_credentials(files: Mapping[Any, Any]) -> dict[Any, Any]:
    clean = model_files.storable(files)
    changed = (name for name, one in files.items() if clean[name] is not one and clean[name] != one)
    if names := list(changed):
        notify(f"credentials are left out of {some(names)}")
    return clean


def _note_lost_options(tree: Any, to: str) -> None:
    """What a tree remembers of its tensors besides their elements."""
    lost: dict[str, list[str]] = {}
    for path, tensor in tensors(tree) if to != "tsf" else ():
        kind, requires_grad, order, place = tensor.options
        keeps_order = to in ("npy", "npz") and is_column_major(tensor)
        has = {
            "the device": place is not None,
            "nn.Parameter or requires_grad": to != "torch"
            and (kind == "parameter" or requires_grad),
            "the memory layout": to != "torch" and order is not None and not keeps_order,
        }
        for what in filter(has.__getitem__, has):
            lost.setdefault(what, []).append(show(path))
    for what, names in lost.items():
        notify(f"{what} is not kept for {some(names, 3)}")


def _note_lost_containers(tree: Any, to: str) -> None:
    found = list(_containers(tree, ()))
    if empty := [show(path) for path, container in found if path and not container]:
        notify(f"the format {to} has no place for empty containers: {some(empty)}")
    # A module that has no entry loads as its first version would.
    versioned = [
        show([*path, name] if name else path)
        for path, container in found
        if isinstance(entries := getattr(container, "_metadata", None), dict)
        for name, entry in entries.items()
        if entry not in ({}, {"version": 1})
    ]
    if versioned:
        notify(f"the modules' versions in a state dict's _metadata are lost: {some(versioned, 3)}")


def _containers(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if (items := children(value)) is not None:
        yield path, unwrapped(value)
        for key, item in items:
            yield from _containers(item, (*path, key))


def _note_changed_names(tree: Any) -> None:
    paths = [path for path, leaf in walk(tree) if is_tensor(leaf)]
    if nested := [path for path in paths if len(path) > 1]:
        notify(f"nested keys, such as {show(nested[0])}, are joined with dots")
    elif paths == [()]:
        notify("the tensor has no name, and gets the name 'tensor'")
    if others := [path for path in paths if len(path) == 1 and type(path[0]) is not str]:
        notify(f"positions and keys that are no strings, such as {show(others[0])}, become strings")
