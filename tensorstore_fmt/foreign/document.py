"""What all converters share: a file as a lazy tree, where it comes from and where it goes."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, TypeGuard

from .. import frameworks
from ..checkpoints.resolve import Resolved
from ..errors import Mismatch, UnsupportedValue, some, warn
from ..file import File
from ..format.descriptors import Compress, ScalarType
from ..format.manifest import FormatViolation, Replicas, is_location
from ..format.tensors import LazyTensor, Source, blocks
from ..format.tree import (
    Dense,
    KeyPath,
    Object,
    map_tensors,
    name_of,
    show,
    subtree,
    total_bytes,
    walk,
)
from ..format.weights import select_weights
from ..pipeline.bases import ABSENT, BaseOpener, refuse_if_base
from ..runtime.threads import check_cancelled, shielded
from ..storage import Location, OutputStream, Reader, Store, WriteOptions
from ..storage.local import PartialFile
from ..vocabulary import ByteSegmentEncoding

if TYPE_CHECKING:
    from zipfile import ZipFile


@dataclass(frozen=True)
class Document:
    """A file of any format, or a directory that stands for one, as a lazy tree."""

    format: str
    tree: Any
    metadata: Mapping[Any, Any] = field(default_factory=dict)
    check: Callable[[], None] | None = None
    """Checks all of its checksums, if it has any. Reading a tensor checks that tensor's."""
    file: File | None = None
    path: str = ""
    size: int = 0
    replicas: Replicas | None = None
    base: str | None = None
    """If it holds differences, the name of their base."""
    steps: Sequence[int] = ()
    """Where it was taken from a directory of checkpoints, the steps that are there."""
    ignored: Sequence[str] = ()
    """Where it was taken from a model's directory, the other files that are there."""
    small_files: Callable[[], dict[str, bytes]] = dict
    """Reads those that go with its weights, such as a tokenizer's. Settings are in the metadata."""
    found: Resolved | None = None
    """The file that its source stood for."""
    losses: Sequence[str] = ()
    """What the file has and the tree lacks, for a conversion to say."""

    def subtree(self, keys: Sequence[Any]) -> Any:
        """The keys may be as a user types them, where "0" finds 0 and "a/b" goes deeper."""
        return subtree(self.tree, keys, self.path, as_typed=True)


@dataclass(frozen=True)
class Input:
    """An open file, and the way to the files that it names."""

    reader: Reader
    open_beside: Callable[[str], Reader]
    closing: ExitStack
    opened: list[Reader] = field(default_factory=list)
    """The other files that have been opened for it."""
    pattern: str = ""
    verify: bool = True
    open_base: BaseOpener | None = None
    json: dict[str, Any] = field(default_factory=dict)
    """Its content, if it is a JSON file."""
    archive: "ZipFile | None" = None
    """Its directory, if it is a zip archive that has been opened already."""
    has_fallback: bool = False
    """It was picked from a directory, where an older file may stand in for it."""

    def beside(self, name: object) -> "Input":
        """Another file, which stays open for as long as this one."""
        reader = self.open(name)
        self.closing.callback(reader.close)
        self.opened.append(reader)
        return replace(self, reader=reader)

    def open(self, name: object) -> Reader:
        """Open a file by a name that comes from this one, and so cannot be trusted."""
        relative = name.removeprefix("./") if isinstance(name, str) else ""
        if not relative.isprintable() or not is_location(relative):
            raise FormatViolation(
                f"it names {name!r:.200}, which is not a file inside its directory"
            )
        try:
            return self.open_beside(relative)
        except OSError as error:
            if not isinstance(error, FileNotFoundError) and error.errno not in ABSENT:
                raise  # Such as a limit of the process, which says nothing of the files.
            raise FormatViolation(f"it needs {relative!r:.200}, which {_why_not(error)}") from None

    def tensor(self, offset: int, dims: tuple[int, ...], data_type: ScalarType) -> LazyTensor:
        return LazyTensor(dims, data_type, lambda at, out: self.reader.read_into(offset + at, out))


Writing = Callable[[OutputStream], object]


@dataclass(frozen=True)
class Target:
    """Where a conversion writes, and how."""

    store: Store
    path: str
    overwrite: bool = False
    compress: Compress = False
    shard_bytes: int = 0
    base: Location | None = None
    """What a `.tsf` file is to hold the differences from."""
    durable: bool = True

    def write(self, writing: Writing) -> None:
        self.write_files({self.path: writing})

    def write_bytes(self, data: bytes) -> None:
        self.write(pieces([data]))

    def write_files(
        self, files: Mapping[str, Writing], before_commit: Callable[[], object] = lambda: None
    ) -> None:
        """Commit none until all are written, and the first, which names the others, last."""
        shielded(lambda: self._write_files(files, before_commit))

    def _write_files(
        self, files: Mapping[str, Writing], before_commit: Callable[[], object]
    ) -> None:
        with ExitStack() as stack:
            options = WriteOptions(self.durable, exclusive=not self.overwrite)
            for path, writing in files.items():
                refuse_if_base(self.store, path)
                writing(output := stack.enter_context(self.store.create(path, options)))
                if len(files) > 1 and isinstance(output, PartialFile):
                    output.close()
            check_cancelled()
            before_commit()


def pieces(content: Iterable[bytes | Source]) -> Writing:
    def write(output: OutputStream) -> None:
        for piece in content:
            for block in [piece] if isinstance(piece, bytes) else blocks(piece):
                check_cancelled()
                output.write(block)

    return write


@dataclass(frozen=True)
class Converter:
    """Reads and writes one format."""

    read: Callable[[Input], Document]
    write: Callable[[Document, Target], Mapping[str, LazyTensor] | None]
    """Gives the tensors that it has written, if they may be fewer than the document's."""
    lacks: Callable[[Any], str | None] = lambda leaf: None
    """Says why a file of the format cannot hold a value, if it cannot."""
    takes_whole: Callable[[Any], bool] = lambda tree: False
    """Whether it has a form for this very kind of tree, whatever `lacks` says of the values."""
    keeps: Callable[[Object], bool] = lambda stored: False
    """Whether it has a form for an object. Of any other, it gets the parts."""


def _why_not(error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return "is missing. Copy the whole directory"
    return f"cannot be read ({error.strerror or error})"


def is_tensor(value: object) -> TypeGuard[LazyTensor]:
    return isinstance(value, LazyTensor)


def is_column_major(tensor: LazyTensor) -> bool:
    return tensor.options.order == tuple(reversed(range(len(tensor.dims))))


def as_lazy(value: Any) -> Any:
    """One of numpy's values as it would stand in a file's lazy tree."""
    stored = frameworks.adapt(value)
    if type(stored) is Object:
        return replace(stored, parts=as_lazy(stored.parts))
    if type(stored) is not Dense:
        return value
    array: Any = stored.source
    return LazyTensor(array.dims, array.data_type, array.read, stored.options)


def byte_counter(listener: Callable[[int], object]) -> Callable[[int], None]:
    """Adds up counts from any thread, and tells each new sum."""
    lock, done = threading.Lock(), 0

    def add(count: int) -> None:
        nonlocal done
        with lock:
            done += count
            listener(done)

    return add


def reporting(tree: Any, progress: Callable[[int, int], object]) -> Any:
    """The same tree, whose tensors tell (bytes read, bytes in all) as they are read."""
    total = total_bytes(tree)
    advance = byte_counter(lambda done: progress(done, total))

    def wrap(tensor: LazyTensor) -> LazyTensor:
        def fill(start: int, out: memoryview) -> None:
            tensor.read(start, out)
            advance(len(out))

        return LazyTensor(tensor.dims, tensor.data_type, fill, tensor.options, tensor.identity)

    return map_tensors(tree, wrap)


def name_filter(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Passes a name that contains a pattern or matches it as a glob; with no pattern, any name."""
    return lambda name: not patterns or any(p in name or fnmatchcase(name, p) for p in patterns)


def by_dotted_name(tree: Any) -> dict[str, LazyTensor]:
    """The dense tensors under the names that a format without nesting gives them."""
    found: dict[str, LazyTensor] = {}
    for path, leaf in walk(tree):
        if is_tensor(leaf):
            name = name_of(path, ".") if path else "tensor"
            if not name.isascii() and name.encode(errors="replace").decode() != name:
                raise UnsupportedValue(f"The name {name!r:.200} is not valid Unicode.")
            if name in found:
                raise UnsupportedValue(f"Two tensors would be named {name!r}. Pick a subtree.")
            found[name] = leaf
    return found


def vocabularies(tree: Any) -> dict[ByteSegmentEncoding, KeyPath]:
    """Each distinct vocabulary, with the first path that it has."""
    found: dict[ByteSegmentEncoding, KeyPath] = {}
    seen = set()  # A hash goes through the whole table, and a file can name one many times.
    for path, leaf in walk(tree):
        if isinstance(leaf, ByteSegmentEncoding) and id(leaf) not in seen:
            seen.add(id(leaf))
            found.setdefault(leaf, path)
    return found


def only_vocabulary(tree: Any, source: str) -> ByteSegmentEncoding:
    found = vocabularies(tree)
    if len(found) > 1:
        paths = some(list(map(show, found.values())))
        raise Mismatch(f"{source} has several vocabularies: {paths}. Pick one with --key.")
    if not found:
        raise Mismatch(f"{source} has no vocabulary.")
    return next(iter(found))


class ConversionWarning(UserWarning):
    """The target lacks something that the source has, or holds it in another form."""


def notify(message: str) -> None:
    warn(message, ConversionWarning)


def note_losses(document: Document, files: Iterable[str] = ()) -> None:
    """Say what the source has and no copy of it will. `files` are small ones that stay behind."""
    if document.replicas is not None:
        notify("where the ranks' replicas of a tensor differed, only rank 0's is taken")
    for loss in document.losses:
        notify(loss)
    if others := sorted([*document.ignored, *files]):
        notify(f"the model's other files are not converted: {some(others)}")


def pick_weights(tree: Any, which: str, source: str, *, quietly: bool = False) -> dict[Any, Any]:
    """One of a run's models, with a notice of each way in which it is not the stored one."""
    weights, left_out, casts = select_weights(tree, which, source)
    if left_out and not quietly:
        notify(f"the snapshot does not hold the frozen parameters {some(left_out)}")
    if casts:
        notify(f"the {which} weights are cast to the model's dtype: {some(casts)}")
    return weights


def kind_of(leaf: object) -> str:
    """What a value of a lazy tree is, in a word or two."""
    if hasattr(leaf, "data_type"):
        return f"{leaf.data_type.name} tensor"
    names = {"Sparse": "sparse tensor", "ByteSegmentEncoding": "vocabulary", "NoneType": "None"}
    return str(getattr(leaf, "kind", names.get(type(leaf).__name__, type(leaf).__name__)))
