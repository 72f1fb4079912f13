"""The base of a file of differences: opening it, keeping it, and finding it again."""

import errno
import os
import posixpath
import re
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial

from ..errors import CorruptFile, Error, MissingFile, UnsupportedValue, warn
from ..format import manifest
from ..format.decoding import decode_tree
from ..format.descriptors import ALIGNMENT, MAX_BASE_RANGES, BaseRanges, aligned
from ..format.encoding import EncodedTree, numbered_paths
from ..format.header import HEADER_BYTES, MAGIC
from ..format.manifest import BaseFile, FormatViolation
from ..format.tensors import Source
from ..runtime.memory import Scratch
from ..storage import Reader, Store, WriteOptions, open_reader
from ..storage.local import LocalStore, few_entries
from ..storage.protocols import copy
from .base_tensors import BaseTensors
from .counterparts import Candidate, counterparts
from .folder_files import Open
from .reader import ChunkReader

ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP)
IN_USE = ".in-use"
"""How the name ends of the folder beside a base which says that it is one."""

# These are names in a run's directory, which spec/directory.md has.
_OF_A_RUN = re.compile(r"[0-9]{8,}-step-[0-9]+.*\.tsf")
_KEPT_DIFFERENCES = re.compile(r"[0-9]{8,}-step-[0-9]+-from-[0-9]+\.tsf")
_NEEDED_BY_A_RUN = re.compile(
    r"(.*[/\\])?(weights|data)[/\\][0-9]{8,}-step-[0-9]+(-rank-[0-9]+)?(-stable)?\.tsf"
)
_ROTATED = re.compile(r"[/\\]checkpoint[-_][0-9]+[/\\][^/\\]*$")
_IN_THE_HUBS_CACHE = re.compile(r"models--[^/]+/snapshots/.*")
_NOT_PORTABLE = re.compile(r"[:\\\x01-\x1f]")


OpenBase = ChunkReader | BaseTensors
ReadBase = Callable[[Reader, Open], BaseTensors]
"""Reads a checkpoint of any format, and takes over its reader. `foreign` has the one that does."""
BaseAt = tuple[Store, str] | tuple[Store, str, ReadBase]
"""Where a writer's base is. Without the third item, it must be a whole `.tsf` file."""


@dataclass(frozen=True)
class BaseOpener:
    """What a reader needs for a base that is not a whole `.tsf` file beside it."""

    read: ReadBase
    given: Callable[[], tuple[Reader, Open]] | None = None
    """Opens the file that the user has named, and gives the way to those beside it."""


@dataclass(frozen=True)
class Base:
    """A base that a writer has open."""

    file: OpenBase
    record: BaseFile
    addresses: dict[int, int]
    """By the id of a source, where its counterpart starts."""

    def ranges(self, pieces: Sequence[tuple[Source, int, int]]) -> BaseRanges:
        """For a chunk of these pieces, each a tensor, its first byte and a count."""
        found: list[tuple[int, int, int]] = []
        at = 0
        for source, start, count in pieces:
            if (address := self.addresses.get(id(source))) is not None:
                first, origin, length = found[-1] if found else (0, 0, -1)
                if first + length == at and origin + length == address + start:
                    found[-1] = first, origin, length + aligned(count)
                else:
                    found.append((at, address + start, aligned(count)))
            at += aligned(count)
        return tuple(sorted(sorted(found, key=lambda one: -one[2])[:MAX_BASE_RANGES]))


@contextmanager
def open_for_writing(
    encoded: EncodedTree, target: str | None, store: Store, path: str, read: ReadBase | None = None
) -> Iterator[Base]:
    """The base at `path`, for a file at `target` if that is in a store of the same kind."""
    given = path
    file = _open_any(
        store.open_reader(path), lambda n: store.open_reader(store.beside(given, n)), read
    )
    with closing(file):
        file_digest = file.file_digest if isinstance(file, BaseTensors) else file.digest
        if file_digest is None:  # In a cache that is made of links, only a link has its neighbours.
            folder, own = os.path.split(path)
            path = store.join(store.absolute(folder or "."), own)
        else:
            path = store.absolute(path)
        if target is not None and (target := store.absolute(target)) == store.absolute(path):
            raise ValueError(f"{path} cannot be its own base. Save under another name.")
        # A run looks after the bases of its own kept weights.
        is_kept = _KEPT_DIFFERENCES.fullmatch(os.path.basename(target or ""))
        problem = _why_no_base(file)
        if problem := problem or (None if is_kept else _mark(store, path, file.digest, target)):
            raise UnsupportedValue(
                f"{file.reader.name} cannot be a base, because it {problem}. Make a standalone "
                "file of it with `tsf pack`."
            )
        if file_digest is None and _ROTATED.search(path):
            warn(
                f"The base {file.reader.name} lies in a trainer's checkpoint, which its rotation "
                "may delete. Convert it to a .tsf file, and keep that as the base."
            )
        addresses = counterparts(encoded, _candidates(file), partial(_sample, file, Scratch()))
        if encoded.sources and not addresses:
            warn(
                f"No tensor has the name, shape and dtype of one in the base {file.reader.name}, "
                "so all are stored whole."
            )
        location, name = _names_of(store, path, target, with_folder=file_digest is None)
        yield Base(file, BaseFile(location, file.digest, name), addresses)
        if not is_kept:
            store.open_reader(path).close()  # Retention may have listed it just before the mark.


def _open_any(reader: Reader, open_beside: Open, read: ReadBase | None) -> OpenBase:
    """A whole `.tsf` file is read by its own addresses, as release 1.1 can."""
    if read is None or reader.read(0, min(reader.size, len(MAGIC))) == MAGIC:
        file = ChunkReader(reader)
        # A trainer rotates its folders whatever needs them, so those are refused.
        if read is None or file.manifest.folder or not _why_no_base(file):
            return file
    return read(reader, open_beside)


def _names_of(store: Store, path: str, target: str | None, with_folder: bool) -> tuple[str, str]:
    """The base's location beside the target, if it has one, and its name for messages."""
    name, location = "/".join(path.replace(os.sep, "/").split("/")[-1 - with_folder :]), ""
    if cached := _IN_THE_HUBS_CACHE.search(path.replace(os.sep, "/")):
        name = cached[0]
    if target is not None and path.startswith(folder := os.path.join(os.path.dirname(target), "")):
        name = path.removeprefix(folder).replace(os.sep, "/").encode(errors="replace").decode()
        location = name if manifest.is_location(name) and store.join(folder, name) == path else ""
    return location, name.encode(errors="replace").decode()


def _mark(store: Store, path: str, digest: bytes, target: str | None) -> str | None:
    """Tell retention and later saves that a file is a base. Gives the problem if that matters."""
    is_of_a_run = _OF_A_RUN.fullmatch(os.path.basename(path))
    # Nothing is written to a server that the caller only reads from.
    is_cached = isinstance(store, LocalStore) and os.path.islink(path)
    if is_of_a_run or ((target is not None or isinstance(store, LocalStore)) and not is_cached):
        try:
            if digest.hex() not in store.names(folder := path + IN_USE):
                store.make_directory(folder)
                store.touch(store.join(folder, digest.hex()))
                store.sync(folder)
            store.open_reader(path).close()
        except OSError as error:
            if is_of_a_run:
                return f"could not be marked as one, so its run may remove it ({error.strerror})"
    return None


def before_replacing(store: Store, path: str, digest: bytes | None) -> None:
    """The path is about to get a file of this digest, or none. Set aside a base that is there."""
    path, marks = store.absolute(path), []
    try:
        marks = store.names(path + IN_USE) if store.is_directory(path + IN_USE) else []
    except OSError as error:
        # One may be allowed to write and not to list, or the server may take only uploads.
        if not isinstance(error, PermissionError) and error.errno != errno.ENOSYS:
            raise
    if isinstance(store, LocalStore) and os.path.isfile(path):
        marks = [*marks, *_needed_beside(path)]
    if not (marks or _NEEDED_BY_A_RUN.fullmatch(path)):
        return
    try:
        old = ChunkReader(store.open_reader(path))
    except (CorruptFile, FileNotFoundError):
        return
    with closing(old.reader) as reader:
        if old.digest != digest and _NEEDED_BY_A_RUN.fullmatch(path):
            problem = "Other files of its run may need this one as it is. Write to another name"
            raise FileExistsError(errno.EEXIST, problem, reader.name)
        if old.digest == digest or old.digest.hex() not in marks:
            return
        aside = store.join(path + IN_USE, name := f"{old.digest.hex()}.tsf")
        store.make_directory(path + IN_USE)
        if isinstance(store, LocalStore):
            with suppress(OSError):  # A link takes no room, and is as private as the file was.
                os.link(path, aside)
        if name not in store.names(path + IN_USE):
            with store.create(aside, WriteOptions(size=reader.size)) as output:
                copy(reader, output)
        store.sync(path + IN_USE)
    warn(
        f"{reader.name} is the base of a file of differences, so its old content is kept as "
        f"{store.public(aside)}. Delete that once no such file needs it."
    )


def _needed_beside(path: str) -> Iterator[str]:
    """The digests of the bases of a file's neighbours, which may have moved without the marks."""
    folder, own = os.path.split(path)
    for name in few_entries(folder) or ():
        other = os.path.join(folder, name)
        if name.endswith(".tsf") and name != own and not _OF_A_RUN.fullmatch(name):
            with suppress(OSError):
                if stat.S_ISREG((status := os.stat(other)).st_mode):
                    yield from _base_of(other, (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=1024)
def _base_of(path: str, status: object) -> tuple[str, ...]:
    """A file is read again only once its `status` has changed."""
    with suppress(Error), closing(LocalStore().open_reader(path)) as reader:
        if (base := ChunkReader(reader).manifest.base) is not None:
            return (base.digest.hex(),)
    return ()


def refuse_if_base(store: Store, path: str) -> None:
    """Before a file of another format is replaced. No reader would find it if it were set aside."""
    if isinstance(store, LocalStore) and os.path.isdir(path + IN_USE) and os.path.isfile(path):
        problem = (
            "It is the base of a file of differences, which would be lost. Write somewhere else, "
            f"or delete the folder {os.path.basename(path)}{IN_USE} if no such file is needed"
        )
        raise PermissionError(errno.EBUSY, problem, path)


def _why_no_base(file: OpenBase) -> str | None:
    if isinstance(file, BaseTensors):
        return None
    if file.manifest.folder:
        return "refers to a trainer's files"
    if file.manifest.base is not None:
        return "holds differences itself"
    return "refers to other files" if manifest.REFERENCES in file.manifest.features else None


def _candidates(file: OpenBase) -> dict[tuple[str, ...], Candidate]:
    if isinstance(file, BaseTensors):
        rows = zip(file.paths, file.addresses, file.tensors, strict=False)
        return {path: Candidate(at, tensor.dims, tensor.data_type) for path, at, tensor in rows}
    lists = file.manifest.lists
    descriptors = [tensor for entry in lists for tensor in entry.tensors]
    decode_tree(file.manifest, _Unread(descriptors), file.reader.name)
    places = [
        Candidate(entry.byte_offset + tensor.byte_offset, tensor.dims, tensor.data_type)
        for entry in lists
        for tensor in entry.tensors
    ]
    return {path: places[number] for path, number in numbered_paths(file.manifest.tree)}


def _sample(file: OpenBase, scratch: Scratch, address: int, count: int) -> bytes:
    return bytes(file.gather(((0, address, count),), count, True, scratch))


@dataclass(frozen=True)
class _Unread:
    """A `TensorTable` with which a tree is only checked."""

    descriptors: Sequence[object]

    def whole(self, number: int, options: object) -> object:
        return self.descriptors[number]

    def sharded(self, *node: object) -> None:
        return None


def open_for_reading(file: ChunkReader, open_beside: Open, opener: BaseOpener | None) -> OpenBase:
    """The base of `file`: the one that the caller has given, or else the one beside it."""
    assert file.manifest.base is not None
    location, digest, label = file.manifest.base
    given = None if opener is None else opener.given
    by_tensors = manifest.BASE_TENSORS in file.manifest.features
    start = f"{file.reader.name} holds differences from {(location or label)[:300]!r}"
    advice = f"Give that {'file or its folder' if by_tensors else 'file'} as base= or --base."
    absent = f"{start}, which {'is missing' if location else 'did not lie beside it'}. {advice}"
    # A name that not every system allows is no location, and is still worth a look.
    portable = label if sys.platform == "win32" else _NOT_PORTABLE.sub("_", label)
    location = location or (label if manifest.is_location(portable) else "")
    if (given is None and not location) or (by_tensors and opener is None):
        raise MissingFile(absent)

    def beside_the_base(name: str) -> Reader:
        return open_beside(posixpath.join(posixpath.dirname(location), name))

    def if_it_is_the_base(reader: Reader) -> OpenBase | None:
        base = opener.read(reader, beside) if by_tensors and opener else ChunkReader(reader)
        with ExitStack() as opened:
            opened.callback(base.close)
            if base.digest == digest or getattr(base, "content_digest", None) == digest:
                opened.pop_all()
                return base
        return None

    beside: Open = beside_the_base
    try:
        reader, beside = (open_beside(location), beside) if given is None else given()
    except (OSError, MissingFile) as error:
        if given is not None or (isinstance(error, OSError) and error.errno not in ABSENT):
            raise
        base = _set_aside(
            lambda end: if_it_is_the_base(open_beside(location + end)), digest, absent
        )
    else:
        try:
            found = if_it_is_the_base(reader)
        except CorruptFile as error:
            raise type(error)(f"{start}, which cannot be read. {error}") from None
        path = os.path.realpath(reader.name) if os.path.islink(reader.name) else reader.name
        changed = f"{start}, and {reader.name} has other content. "
        changed += "Give the base as it was then, or a copy of it, as base= or --base."
        base = found or _set_aside(
            lambda end: if_it_is_the_base(open_reader(path + end)), digest, changed
        )
    try:
        chunks = [chunk for chunk in file.manifest.chunks if chunk.ranges]
        ranges = [one for chunk in chunks for one in chunk.ranges]
        if problem := _why_no_base(base):
            raise FormatViolation(f"its base {problem}").in_file(file.reader.name)
        if not all(HEADER_BYTES <= address <= base.end - count for _, address, count in ranges):
            raise FormatViolation("a range lies outside its base").in_file(file.reader.name)
        if by_tensors and any(number % ALIGNMENT for one in ranges for number in one):
            raise FormatViolation("a range in its base is not aligned").in_file(file.reader.name)
        sizes = file.reader.size, base.end if by_tensors else base.reader.size
        manifest.check_inflation(sum(chunk.length for chunk in chunks), sizes, file.reader.name)
    except BaseException:
        base.close()
        raise
    return base


def _set_aside(
    attempt: Callable[[str], OpenBase | None], digest: bytes, otherwise: str
) -> OpenBase:
    """A base that a save has replaced, or that a restore has found to be damaged in part."""
    for end in (f"{IN_USE}/{digest.hex()}.tsf", ".damaged"):
        try:
            if (base := attempt(end)) is not None:
                return base
        except CorruptFile:
            continue
        except OSError as error:
            if error.errno not in (*ABSENT, errno.EACCES):
                raise
    raise MissingFile(otherwise)
