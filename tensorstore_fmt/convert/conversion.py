"""From any format to any other: open, pick, check what the target can hold, write."""

import copy
import errno
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from .. import storage
from ..checkpoints.overtaken import again_if_overtaken
from ..errors import UnsupportedValue, some
from ..foreign import formats
from ..foreign.document import (
    Document,
    Target,
    is_tensor,
    note_lost_replicas,
    notify,
    only_vocabulary,
    pick_weights,
    reporting,
)
from ..foreign.formats import open_document
from ..foreign.model_files import storable, with_dtype
from ..foreign.runs import default_weights, weights_of
from ..format import limits
from ..format.descriptors import FLOATS, Compress
from ..format.lightning_layout import as_checkpoint, with_unstored_marked
from ..format.loop_record import is_snapshot
from ..format.tensors import LazyTensor
from ..format.tree import (
    KeyPath,
    Object,
    Unreadable,
    children,
    distinct_tensors,
    map_leaves,
    map_tensors,
    show,
    subtree,
    total_bytes,
    walk,
)
from ..storage import Location
from ..vocabulary import ByteSegmentEncoding
from .rounding import rounded

_VOCABULARY_FORMATS = ("tiktoken", "tokenizers")
SHARD_BYTES = 5_000_000_000


@dataclass(frozen=True)
class Conversion:
    """What `convert` did. Tied tensors count once.

    Attributes:
        source_format, target_format: The formats' names, as `to` takes them.
        tensors, tensor_bytes: How many tensors were written, and their uncompressed size.
    """

    source_format: str
    target_format: str
    tensors: int
    tensor_bytes: int


def convert(
    source: Location,
    target: Location,
    *keys: Any,
    to: str | None = None,
    weights: str | None = None,
    overwrite: bool = False,
    compress: Compress = False,
    skip_unsupported: bool = False,
    untie: bool = False,
    shard_bytes: int = SHARD_BYTES,
    pattern: str = "",
    progress: Callable[[int, int], object] | None = None,
    dtype: str | None = None,
    base: Location | None = None,
) -> Conversion:
    """Write a file, a run's newest snapshot or a model's directory in another format.

    Whatever the target holds in another form than the source gets a `ConversionWarning`.

    Args:
        source: Anything that `tsf.load` reads, or a vocabulary's file.
        target: A path or a URL. One that ends in "/" is a Hugging Face model directory. A
            snapshot of a Lightning run becomes Lightning's own checkpoint in a ".ckpt".
        *keys: The path to a subtree to convert in place of the whole.
        to: The target's format, where its suffix does not tell.
        weights: Take one of a run's models: "final", "best", "average", "ema" or "last".
        overwrite: Whether to replace a target that exists.
        compress: For a .tsf target, as for `tsf.save`.
        skip_unsupported: Leave out what the target cannot hold.
        untie: Write a tied tensor under each of its names.
        shard_bytes: The most that one file of a model's directory takes.
        pattern: For a tiktoken source, how it splits text: "gpt2", "cl100k", "o200k" or a regex.
        progress: Is called with the bytes done and the bytes in all, from any thread.
        dtype: Round each floating-point tensor of 16 bits or more to "bfloat16", "float16",
            "float32" or "float64". Scales of quantized weights stay, as does what the model's
            library keeps in float32. A value that is too large for the type is an error.
        base: The source's base, as for `tsf.load`. If the source needs none, a .tsf target holds
            only the differences from it.

    Returns:
        A `Conversion`.

    Raises:
        FileExistsError: If the target exists, without `overwrite`.
        UnsupportedValue: If the target cannot hold a value, without `skip_unsupported`.
    """
    if dtype not in (None, *FLOATS):
        raise ValueError(f"dtype is {dtype!r}; it must be one of {', '.join(FLOATS)}.")
    to, output = target_at(target, to, overwrite, compress, shard_bytes)

    def attempt() -> Conversion:
        with ExitStack() as opened:
            found = open_document(source, pattern=pattern, base=base, holds=True)
            document = opened.enter_context(found)
            own = with_base(output, to, base, is_needed=document.base is not None)
            as_model = to == "huggingface" and not keys
            which = weights or (default_weights(document) if as_model else None)
            picked = weights_of(
                document, which, as_exported=as_model, as_copy=to == "tsf" and not keys
            )
            document = opened.enter_context(picked)
            tree = pick(document, keys, None)
            if to == "torch" and os.fspath(target).endswith(".ckpt"):
                tree = with_unstored_marked(as_checkpoint(tree))
            if dtype is not None:
                tree = rounded(tree, dtype, document.metadata)
                document = replace(document, metadata=with_dtype(document.metadata, [dtype]))
            document = replace(document, tree=tree)
            return write(document, to, own, progress, skip_unsupported, untie)

    return again_if_overtaken(attempt, [source], target)


def write(
    document: Document,
    to: str,
    output: Target,
    progress: Callable[[int, int], object] | None,
    skip_unsupported: bool = False,
    untie: bool = False,
) -> Conversion:
    """Fit a document to a format, say what that loses, and write it."""
    tree, files = document.tree, document.small_files
    document = replace(
        document, metadata=storable(document.metadata), small_files=lambda: storable(files())
    )
    if to in _VOCABULARY_FORMATS and not isinstance(tree, ByteSegmentEncoding):
        tree = only_vocabulary(tree, document.path)
        notify(f"only the vocabulary of {document.path} is converted")
    if to != "tsf":
        tree, metadata = _as_parts([tree, dict(document.metadata)], to)
        document = replace(document, metadata=metadata)
    tree = _fit(tree, to, skip_unsupported)
    if untie or to in ("npz", "lamp"):
        tree = _untie(tree, quietly=untie)
    _notify_losses(document, tree, to)
    if document.check is not None:
        document.check()
    if progress is not None:
        tree = reporting(tree, progress)
    tree = formats.converter(to).write(replace(document, tree=tree), output) or tree
    return Conversion(document.format, to, len(distinct_tensors(tree)), total_bytes(tree))


def read_vocabulary(source: Location, *keys: Any, pattern: str = "") -> ByteSegmentEncoding:
    """Read a vocabulary from a file of any format, or from a run.

    Args:
        source: A .tsf file, a run, a tokenizer.json, a tiktoken file or lamp's JSON.
        *keys: The path to a subtree, where the source has several vocabularies.
        pattern: As for `convert`.

    Returns:
        A `ByteSegmentEncoding`.

    Raises:
        Error: If the source has no vocabulary, or several.
    """
    store, path = storage.locate(source)
    if store.is_directory(path) and "tokenizer.json" in store.names(path):
        source = f"{os.fspath(source)}/tokenizer.json"
    with open_document(source, pattern=pattern) as document:
        return only_vocabulary(pick(document, keys, None), document.path)


def write_vocabulary(
    vocabulary: ByteSegmentEncoding,
    target: Location,
    *,
    to: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write a vocabulary alone.

    Args:
        vocabulary: A `ByteSegmentEncoding`.
        target: A path or a URL.
        to: "tsf", "tokenizers", "tiktoken" or "lamp", where the suffix does not tell.
        overwrite: Whether to replace a target that exists. Otherwise that is a `FileExistsError`.
    """
    to, output = target_at(target, to, overwrite)
    formats.converter(to).write(Document(to, _fit(vocabulary, to, skip=False)), output)


def check_target(target: Location, to: str | None, overwrite: bool) -> None:
    """Raise now, before long work, what writing one file there would raise."""
    store, path = storage.locate(target)
    target_at(target, to, overwrite)
    directory, name = os.path.split(store.absolute(path))
    if not overwrite and name in store.names(directory):
        raise FileExistsError(errno.EEXIST, "File exists", str(store.public(path)))


def pick(document: Document, keys: tuple[Any, ...], weights: str | None) -> Any:
    tree = document.tree
    if weights is not None:
        tree = pick_weights(tree, weights, document.path)
    return subtree(tree, keys, document.path, as_typed=True)


def target_at(
    location: Location,
    to: str | None,
    overwrite: bool,
    compress: Compress = False,
    shard: int = SHARD_BYTES,
) -> tuple[str, Target]:
    store, path = storage.locate(location)
    is_directory = store.is_directory(path)
    if to in (None, "safetensors") and is_directory:
        to = "huggingface"
    to = to or formats.for_target(os.fspath(location))
    if to not in formats.FORMATS:
        problem = (
            f"There is no format {to!r}" if to else f"{store.public(path)} has no known suffix"
        )
        raise ValueError(f"{problem}. Give one of these as --to: {', '.join(formats.TARGETS)}.")
    if is_directory and to != "huggingface":
        raise ValueError(f"{store.public(path)} is a directory. Name a file in it.")
    if to != "huggingface":
        formats.refuse_directory(location)
        formats.require_suffix(str(store.public(path)), formats.promised_by(store, path), to)
    if compress and not formats.FORMATS[to].compresses:
        raise ValueError(f"The format {to} has no compression; tsf and npz have.")
    return to, Target(store, path, overwrite, compress, shard)


def with_base(output: Target, to: str, base: Location | None, *, is_needed: bool) -> Target:
    """A base that no source needs is the one to write differences from."""
    if base is None or is_needed:
        return output
    if to != "tsf":
        notify(f"the base is not used: the source needs none, and {to} has no differences")
    return replace(output, base=base)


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


def _fit(tree: Any, to: str, skip: bool) -> Any:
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


def _notify_losses(document: Document, tree: Any, to: str) -> None:
    entry = formats.FORMATS[to]
    note_lost_replicas(document)
    for loss in document.losses:
        notify(loss)
    small = [] if to in ("tsf", "huggingface", *_VOCABULARY_FORMATS) else document.small_files()
    if others := sorted([*document.ignored, *small]):
        notify(f"the model's other files are not converted: {some(others)}")
    # safetensors' "format" says only which library wrote the file.
    lost = [str(key) for key in document.metadata if key != "format"]
    if lost and not entry.has_metadata:
        notify(f"the format {to} has no place for the metadata: {some(lost)}")
    if not entry.nests and to not in ("npy", "lamp"):
        nested = (path for path, leaf in walk(tree) if len(path) > 1 and is_tensor(leaf))
        if (path := next(nested, None)) is not None:
            notify(f"nested keys, such as {show(path)}, are joined with dots")
