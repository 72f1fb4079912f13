"""From any format to any other: open, pick, check what the target can hold, write."""

import errno
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from .. import storage
from ..checkpoints.overtaken import again_if_overtaken
from ..foreign import formats
from ..foreign.document import Document, Target, notify, only_vocabulary, reporting
from ..foreign.formats import open_document
from ..foreign.model_files import with_dtype
from ..foreign.runs import default_weights, weights_of
from ..format.descriptors import FLOATS, Compress
from ..format.lightning_layout import as_checkpoint, with_unstored_marked
from ..format.tree import distinct_tensors, total_bytes
from ..storage import Location
from ..vocabulary import ByteSegmentEncoding
from .fitting import fitted, held_by
from .rounding import rounded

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

    What the target lacks, or holds in another form, gets a `ConversionWarning`. Byte order, a
    tensor's private attributes and whether numpy or torch owned an array get none.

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
            tree = document.subtree(keys)
            if to == "torch" and os.fspath(target).endswith(".ckpt"):
                if (checkpoint := as_checkpoint(tree)) is not tree:
                    notify("a .ckpt holds Lightning's own checkpoint, and no more of the snapshot")
                tree = with_unstored_marked(checkpoint)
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
    document = fitted(document, to, skip_unsupported, untie)
    tree = document.tree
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
        return only_vocabulary(document.subtree(keys), document.path)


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
    formats.converter(to).write(Document(to, held_by(vocabulary, to, skip=False)), output)


def check_target(target: Location, to: str | None, overwrite: bool) -> None:
    """Raise now, before long work, what writing one file there would raise."""
    store, path = storage.locate(target)
    target_at(target, to, overwrite)
    directory, name = os.path.split(store.absolute(path))
    if not overwrite and name in store.names(directory):
        raise FileExistsError(errno.EEXIST, "File exists", str(store.public(path)))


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
        folder = "" if to else " For a Hugging Face folder, end the name with a slash."
        choices = ", ".join(formats.TARGETS)
        raise ValueError(f"{problem}. Give one of these as --to: {choices}.{folder}")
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
