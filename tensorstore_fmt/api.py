"""The functions that work on one file."""

import errno
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from os import PathLike
from typing import IO, Any, TypeVar

from . import frameworks, storage
from .checkpoints.overtaken import again_if_overtaken
from .checkpoints.resolve import Resolved, resolve
from .errors import MissingFile
from .file import File, fill, show_only
from .foreign import formats
from .foreign.document import Document, Input, Target, note_losses
from .foreign.files import as_file
from .foreign.runs import default_weights, weights_of
from .format.descriptors import Compress, checked_compress
from .format.encoding import EncodedTree, encode_tree
from .format.tree import subtree
from .frameworks.pretrained import is_instance, with_settings
from .pipeline.writer import opened_base, rehearse, write_file, write_stream
from .restore import Adaptation, LoadReport, PerRank
from .runtime import gc_pause
from .storage import Location, Reader, file_objects
from .storage.readers import BufferReader

Result = TypeVar("Result")


@gc_pause.paused
def save(
    tree: Any,
    path: Location | IO[bytes],
    *,
    compress: Compress = False,
    metadata: Mapping[Any, Any] | None = None,
    durable: bool = True,
    base: Location | None = None,
) -> None:
    """Write a tree of tensors and plain values. `path` has the old file or the new, never a mix.

    Args:
        tree: Tensors, arrays, plain values and objects with `state_dict`, in dicts and lists.
        path: A path, a URL, or a binary file object, which is written in place and flushed.
            A name that ends in .safetensors gets that format, for a model or a flat dict of
            tensors.
        compress: Lossless compression. True uses the fast codec. "small" is about 1% smaller and
            several times slower, and release 1.0 can read it.
        metadata: Plain values that `open` shows without reading the tree's tensors.
        durable: Whether to wait until the file would survive a power cut.
        base: Anything that `load` reads, such as a model's folder, to store only the differences
            from. This implies compression. Readers need the base, and find it if it lies in this
            file's directory or below, under the relative name that it had.

    Raises:
        UnsupportedValue: If a value cannot be stored. Nothing has been written then.
        ValueError: If the suffix is that of another format which `convert` writes, such as .pt.
        OSError: If the disk or the network fails.
    """
    if isinstance(tree, str | PathLike) and not isinstance(path, str | PathLike):
        raise TypeError("The tree comes first, and the path second: save(tree, path).")
    if isinstance(path, str | PathLike):
        formats.refuse_directory(path)
        store, at = storage.locate(path)
        name, promised = str(store.public(at)), formats.promised_by(store, at)
    else:
        output, name = file_objects.FileOutput(path), file_objects.name_of(path)
        promised = formats.for_target(name)
    if promised == "safetensors":
        if compress or base is not None:
            raise ValueError(
                f"{name} would be a safetensors file, and that format has no compression. Leave "
                f"out {'compress' if base is None else 'base'}=, or end the name in .tsf."
            )
        from .foreign.safetensors import writing_of_live

        writing = writing_of_live(tree, metadata or {}, name)
        if isinstance(path, str | PathLike):
            Target(store, at, overwrite=True).write(writing)
        else:
            writing(output)
    else:
        formats.require_suffix(name, promised, "tsf")
        encoded, other = _encode(tree, metadata, base), formats.base_at(base)
        if isinstance(path, str | PathLike):
            write_file(encoded, store, at, compress=compress, durable=durable, base=other)
        else:
            with opened_base(encoded, other) as opened:
                write_stream(encoded, output, name, compress, base=opened)
    getattr(path, "flush", lambda: None)()


def _encode(tree: Any, metadata: Any, base: Location | None) -> EncodedTree:
    return formats.encode_model(tree, with_settings(tree, metadata), {}, base)


def check(tree: Any, *, compress: Compress = False) -> None:
    """Raise what saving this tree would, or this rank's part of it, without writing anything."""

    def adapt(value: Any) -> Any:
        if type(value) is PerRank:
            return [value.value]
        return frameworks.adapt(frameworks.local_shard(value))

    rehearse(encode_tree(tree, None, adapt), checked_compress(compress))


@gc_pause.paused
def dumps(
    tree: Any,
    *,
    compress: Compress = False,
    metadata: Mapping[Any, Any] | None = None,
    base: Location | None = None,
) -> bytes:
    """Serialize a tree to bytes.

    Args:
        tree, compress, metadata, base: As for `save`.

    Returns:
        The bytes that `save` would write.

    Raises:
        UnsupportedValue: If a value cannot be stored.
    """
    encoded = _encode(tree, metadata, base)
    output = file_objects.roomy_buffer(sum(source.nbytes for source in encoded.sources))
    with opened_base(encoded, formats.base_at(base)) as opened:
        write_stream(encoded, output, "the data", compress, base=opened)
    output.truncate()
    return output.getvalue()


def open(path: Location | IO[bytes], *, verify: bool = True, base: Location | None = None) -> File:
    """Read a file's manifest, to look at it or to load parts of it.

    Args:
        path, verify, base: As for `load`.

    Returns:
        A `File`, to be closed or used in a `with` block.

    Raises:
        CorruptFile: If the manifest is damaged, or the format is unknown.
        UnsupportedVersion: If the file needs a newer release.
    """
    return _with_document(path, verify, base, lambda file, _: file)


@gc_pause.paused
def load(
    path: Location | IO[bytes],
    *,
    device: Any = None,
    framework: str | None = None,
    mmap: bool = False,
    verify: bool = True,
    base: Location | None = None,
) -> Any:
    """Read a checkpoint into new tensors.

    Args:
        path: A path, a URL or a binary file object. It may also be a safetensors, torch.save, numpy
            or lamp file, a model's directory, or a run's, which stands for its newest intact
            checkpoint. `RUN@STEP` stands for one step of a run.
        device: Where torch's tensors go. The default is the CPU.
        framework: "numpy" gives arrays and needs no torch. "torch" gives tensors for arrays too.
        mmap: Map the file and copy nothing. Tensors are row-major, and changes to them never reach
            the file. Nothing may write to the file in place while they are in use.
        verify: Whether to check the tensors' checksums. The manifest's is always checked.
        base: For a file of differences, its base, if that does not lie where it did beside the
            file.

    Returns:
        The tree that was saved.

    Raises:
        CorruptFile: If the file is damaged, or lacks a file that it refers to.
        UnsupportedVersion: If the file needs a newer release.
        UnsupportedValue: If a value cannot be given in the form that was asked for.
        LimitExceeded: If the file is beyond the `limits`.
    """

    def read(file: File, _: Document) -> Any:
        with file:
            return file.load(device=device, framework=framework, mmap=mmap)

    return _with_document(path, verify, base, read)


@gc_pause.paused
def loads(
    data: bytes | bytearray | memoryview,
    *,
    device: Any = None,
    framework: str | None = None,
    base: Location | None = None,
) -> Any:
    """Read a tree from bytes. It raises what `load` raises.

    Args:
        data: A whole file, as `dumps` gives it.
        device, framework, base: As for `load`.

    Returns:
        The tree that was saved.
    """
    with _open_alone(BufferReader(data), True, base)[0] as file:
        return file.load(device=device, framework=framework)


@gc_pause.paused
def load_into(
    target: Any,
    path: Location | IO[bytes],
    *,
    strict: bool = True,
    base: Location | None = None,
    rename: Mapping[str, str] | None = None,
    skip: str | Iterable[str] = (),
    cast: bool = False,
) -> LoadReport:
    """Restore a checkpoint into live objects, in place.

    Args:
        target: A tensor, a module, an optimizer, an object with `load_state_dict`, or dicts and
            lists of them. Plain values in those are replaced. From a run, a module gets the final
            weights, or the last if the run has not finished.
        path, base: As for `load`.
        strict: With False, names that are on one side only get a warning and not an error.
        rename: The target's prefix for each of the checkpoint's, as in `{"encoder.": "backbone."}`.
            The longest that matches a name is replaced.
        skip: Names to leave alone on both sides, as patterns such as "head.*".
        cast: Whether to convert floats of 16 bits or more to the target's dtypes.

    Returns:
        A `LoadReport`.

    Raises:
        Mismatch: If names, shapes or dtypes differ. Nothing has changed then, and the message
            suggests the options that would fit.
        CorruptFile: If the file is damaged. The target may then be partly filled.
    """
    adaptation = Adaptation(rename, skip, cast, advises=True)
    is_module = is_instance(target, "torch.nn", "Module")

    def use(file: File, document: Document) -> LoadReport:
        with file:
            if not is_module or (which := default_weights(document)) is None:
                return fill(file, target, (), strict, adaptation)
            with weights_of(document, which) as model:
                assert model.file is not None
                show_only(model.file, model.tree)
                return fill(model.file, target, (), strict, adaptation)

    return _with_document(path, True, base, use)


def verify(path: Location | IO[bytes], *, base: Location | None = None) -> None:
    """Check every byte of a checkpoint, and of the files that it refers to.

    Args:
        path: One .tsf file, as a path, a URL or a binary file object. It may also be a torch.save
            file or a torch.distributed.checkpoint folder, whose CRCs are checked.
        base: As for `load`.

    Raises:
        CorruptFile: On any damage.
    """
    # A directory's older checkpoint must not stand in for a damaged one here.
    if isinstance(path, str | PathLike):
        store, name = storage.locate(path)
        if store.is_directory(name) and formats.DCP_METADATA not in store.names(name):
            advice = "Is a directory. Give one file, or use `tsf verify` for all of its checkpoints"
            raise IsADirectoryError(errno.EISDIR, advice, name)
    with open(path, base=base) as file:
        file.verify()


def pack(
    source: Location,
    target: Location,
    *keys: Any,
    compress: Compress = False,
    base: Location | None = None,
) -> None:
    """Stream a checkpoint into one standalone file. It raises what `load` and `save` raise.

    Args:
        source: Anything that `load` reads, such as a sharded or an incremental checkpoint.
        target: The file to write. It is replaced if it exists.
        *keys: The path to a subtree to take in place of the whole, such as "model".
        compress, base: As for `save`. The target then needs that base.
    """
    formats.refuse_directory(target)
    store, path = storage.locate(target)
    formats.require_suffix(str(store.public(path)), formats.promised_by(store, path), "tsf")

    def write() -> None:
        with ExitStack() as opened:
            document = opened.enter_context(formats.open_document(source, base=base, holds=True))
            document = opened.enter_context(weights_of(document, None, as_copy=not keys))
            note_losses(document)
            tree = subtree(document.tree, keys, document.path)
            encoded = formats.encode_model(tree, document.metadata, document.small_files(), base)
            # The target may be the source, and Windows cannot replace a file that is open.
            # An upload that is lost at its commit needs the source again.
            close = (lambda: None) if "://" in path else opened.close
            options: Any = {"before_commit": close, "base": formats.base_at(base)}
            write_file(encoded, store, path, compress=compress, **options)

    again_if_overtaken(write, [source], target)


def _with_document(
    source: Location | IO[bytes],
    verify: bool,
    base: Location | None,
    use: Callable[[File, Document], Result],
) -> Result:
    """Open what the source stands for. In a run's directory, damage leads to an older file."""
    if not isinstance(source, str | PathLike):
        return use(*_open_alone(file_objects.reader_of(source), verify, base))

    def attempt(found: Resolved) -> Result:
        with ExitStack() as opened:
            options: Any = {"verify": verify, "open_base": formats.opener_of(base)}
            file = as_file(document := formats.read_at(opened, found, **options), opened)
        return use(file, document)

    return resolve(source, attempt, formats.MAIN_FILES)


def _open_alone(reader: Reader, verify: bool, base: Location | None) -> tuple[File, Document]:
    with ExitStack() as opened:
        source = Input(
            opened.enter_context(closing(reader)),
            _nothing_beside,
            opened,
            verify=verify,
            open_base=formats.opener_of(base),
        )
        return as_file(document := formats.read_whole(source), opened), document


def _nothing_beside(location: str) -> Reader:
    raise MissingFile(f"The data refers to {location!r}. Open it by its path, where that lies.")
