"""The base of a file of differences: matching tensors with it, keeping it, and finding it again."""

import errno
import os
import re
import stat
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache

from ..errors import CorruptFile, Error, MissingFile, UnsupportedValue, warn
from ..format import manifest
from ..format.decoding import decode_tree
from ..format.descriptors import MAX_BASE_RANGES, BaseRanges, aligned
from ..format.encoding import EncodedTree, numbered_paths
from ..format.header import HEADER_BYTES
from ..format.manifest import BaseFile, FormatViolation
from ..format.tensors import Source
from ..storage import Reader, Store, WriteOptions, open_reader
from ..storage.local import LocalStore, few_entries
from ..storage.protocols import copy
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
_NOT_PORTABLE = re.compile(r"[:\\\x01-\x1f]")


@dataclass(frozen=True)
class Base:
    """A base that a writer has open."""

    file: ChunkReader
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
    encoded: EncodedTree, store: Store, path: str, target: str | None
) -> Iterator[Base]:
    """The base at `path`, for a file at `target` if that is in a store of the same kind."""
    path = store.absolute(path)
    name, location = os.path.basename(path), ""
    if target is not None:
        if (target := store.absolute(target)) == path:
            raise ValueError(f"{path} cannot be its own base. Save under another name.")
        if path.startswith(folder := os.path.join(os.path.dirname(target), "")):
            name = path.removeprefix(folder).replace(os.sep, "/").encode(errors="replace").decode()
            location = (
                name if manifest.is_location(name) and store.join(folder, name) == path else ""
            )
    file = ChunkReader(store.open_reader(path))
    with closing(file.reader):
        problem = _why_no_base(file) or (file.manifest.folder and "refers to a trainer's files")
        # A run looks after the bases of its own kept weights.
        is_kept = _KEPT_DIFFERENCES.fullmatch(os.path.basename(target or ""))
        if problem := problem or (None if is_kept else _mark(store, path, file.digest, target)):
            raise UnsupportedValue(
                f"{file.reader.name} cannot be a base, because it {problem}. Make a standalone "
                "file of it with `tsf pack`."
            )
        addresses = _match(encoded, file)
        if encoded.sources and not addresses:
            warn(
                f"No tensor has the name, shape and dtype of one in the base {file.reader.name}, "
                "so all are stored whole."
            )
        name = name.encode(errors="replace").decode()
        yield Base(file, BaseFile(location, file.digest, name), addresses)
        if not is_kept:
            store.open_reader(path).close()  # Retention may have listed it just before the mark.


def _mark(store: Store, path: str, digest: bytes, target: str | None) -> str | None:
    """Tell retention and later saves that a file is a base. Gives the problem if that matters."""
    is_of_a_run = _OF_A_RUN.fullmatch(os.path.basename(path))
    # Nothing is written to a server that the caller only reads from.
    if is_of_a_run or target is not None or isinstance(store, LocalStore):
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


def _why_no_base(file: ChunkReader) -> str | None:
    if file.manifest.base is not None:
        return "holds differences itself"
    return "refers to other files" if manifest.REFERENCES in file.manifest.features else None


def _match(encoded: EncodedTree, file: ChunkReader) -> dict[int, int]:
    """A tensor's counterpart has its path, or else is the only one with its last key."""
    places = [
        (entry.byte_offset + tensor.byte_offset, tensor)
        for entry in file.manifest.lists
        for tensor in entry.tensors
    ]
    decode_tree(file.manifest, _Unread([tensor for _, tensor in places]), file.reader.name)
    by_path, by_key = dict(numbered_paths(file.manifest.tree)), defaultdict(list)
    for path, number in by_path.items():
        by_key[path[-1:]].append(number)
    addresses = {}
    for path, position in numbered_paths(encoded.tree):
        source = encoded.sources[position]
        candidates = [by_path[path]] if path in by_path else by_key[path[-1:]]
        for address, tensor in [places[candidates[0]]] if len(candidates) == 1 else ():
            if (tensor.dims, tensor.data_type) == (source.dims, source.data_type):
                addresses[id(source)] = address
    return addresses


@dataclass(frozen=True)
class _Unread:
    """A `TensorTable` with which a tree is only checked."""

    descriptors: Sequence[object]

    def whole(self, number: int, options: object) -> object:
        return self.descriptors[number]

    def sharded(self, *node: object) -> None:
        return None


def open_for_reading(
    file: ChunkReader, open_beside: Callable[[str], Reader], given: Callable[[], Reader] | None
) -> ChunkReader:
    """The base of `file`: the one that the caller has given, or else the one beside it."""
    assert file.manifest.base is not None
    location, digest, label = file.manifest.base
    start = f"{file.reader.name} holds differences from {(location or label)[:300]!r}"
    advice = "Give that file as base= or --base."
    absent = f"{start}, which {'is missing' if location else 'did not lie beside it'}. {advice}"
    # A name that not every system allows is no location, and is still worth a look.
    portable = label if sys.platform == "win32" else _NOT_PORTABLE.sub("_", label)
    location = location or (label if manifest.is_location(portable) else "")
    if given is None and not location:
        raise MissingFile(absent)
    try:
        reader = open_beside(location) if given is None else given()
    except (OSError, MissingFile) as error:
        if given is not None or (isinstance(error, OSError) and error.errno not in ABSENT):
            raise
        base = _set_aside(lambda end: open_beside(location + end), digest, absent)
    else:
        try:
            base = ChunkReader(reader)
        except CorruptFile as error:
            raise type(error)(f"{start}, which cannot be read. {error}") from None
        if base.digest != digest:
            reader.close()
            path = os.path.realpath(reader.name) if os.path.islink(reader.name) else reader.name
            changed = f"{start}, and {reader.name} has other content. {advice}"
            base = _set_aside(lambda end: open_reader(path + end), digest, changed)
    try:
        chunks = [chunk for chunk in file.manifest.chunks if chunk.ranges]
        ranges = (one for chunk in chunks for one in chunk.ranges)
        if problem := _why_no_base(base):
            raise FormatViolation(f"its base {problem}").in_file(file.reader.name)
        if not all(HEADER_BYTES <= address <= base.end - count for _, address, count in ranges):
            raise FormatViolation("a range lies outside its base").in_file(file.reader.name)
        sizes = file.reader.size, base.reader.size
        manifest.check_inflation(sum(chunk.length for chunk in chunks), sizes, file.reader.name)
    except BaseException:
        base.reader.close()
        raise
    return base


def _set_aside(open_with: Callable[[str], Reader], digest: bytes, otherwise: str) -> ChunkReader:
    """A base that a save has replaced, or that a restore has found to be damaged in part."""
    for end in (f"{IN_USE}/{digest.hex()}.tsf", ".damaged"):
        try:
            base = ChunkReader(open_with(end))
        except CorruptFile:
            continue
        except OSError as error:
            if error.errno not in (*ABSENT, errno.EACCES):
                raise
            continue
        if base.digest == digest:
            return base
        base.reader.close()
    raise MissingFile(otherwise)
