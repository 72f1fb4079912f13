"""Reading the folder that a checkpoint names. A file is checked whole before any of it is used."""

import posixpath
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from math import prod
from typing import Any, ClassVar

from xxhash import xxh3_128

from ..errors import CorruptFile, Mismatch, MissingFile
from ..format.folders import Folder, Link
from ..format.manifest import check_inflation, require
from ..format.tensors import LazyTensor, TensorOptions
from ..format.tree import show, subtree
from ..runtime.memory import Scratch
from ..runtime.threads import check_cancelled, cores, map_on_threads
from ..storage import Reader

Open = Callable[[str], Reader]


def digest_of(reader: Reader) -> bytes:
    running, scratch = xxh3_128(), Scratch()
    for at in range(0, reader.size, reader.window):
        check_cancelled()
        with reader.view(at, min(reader.window, reader.size - at), scratch) as data:
            running.update(data)
    return running.digest()


class FolderFiles:
    """The files of one checkpoint's folder, which open when first needed."""

    parse: ClassVar[Callable[[Reader, Open, ExitStack], Any]]
    """Gives a file's lazy tree. `foreign`, which has the readers and lies above this, sets it."""

    def __init__(self, record: Folder, open_beside: Open, owner: str) -> None:
        self.record, self._open_beside, self._owner = record, open_beside, owner
        self._intact: set[str] = set()
        self._trees: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._opened: ExitStack | None = ExitStack()

    def fill_in(self, tree: Any) -> None:
        """Put an unread tensor at each link's place."""
        links = self.record.links
        distinct = {(one.file, one.keys): prod(one.dims) * one.data_type.itemsize for one in links}
        check_inflation(sum(distinct.values()), map(self._size, self.record.files), self._owner)
        for link in links:
            holder: Any = None
            value = tree
            for key in link.path:
                in_list = type(value) is list and type(key) is int and 0 <= key < len(value)
                is_there = in_list or (isinstance(value, dict) and key in value)
                require(is_there, "a link leads out of its tree")
                holder, value = value, value[key]
            require(value is None, "a link's place is taken")
            options = TensorOptions(place=link.place)
            fill, identity = partial(self._read, link), (id(self), *link[1:])
            holder[link.path[-1]] = LazyTensor(link.dims, link.data_type, fill, options, identity)

    def problems(self) -> dict[str, CorruptFile]:
        """One for each file that is not as it was written."""

        def problem(name: str) -> CorruptFile | None:
            try:
                self.open(name).close()
            except CorruptFile as error:
                return error
            return None

        names = list(self.record.files)
        found = zip(names, map_on_threads(problem, names, min(cores(), 8)), strict=True)
        return {name: error for name, error in found if error is not None}

    def verify(self) -> None:
        for problem in self.problems().values():
            raise problem
        for link in self.record.links:
            self._tensor(link)

    def open(self, name: str) -> Reader:
        reader = self._find(name)
        size, digest = self.record.files[name]
        if name not in self._intact and (reader.size != size or digest_of(reader) != digest):
            reader.close()
            how = "fails its checksum"
            if reader.size != size:
                how = f"has {reader.size:,} bytes in place of {size:,}"
            raise CorruptFile(f"{self._owner} is damaged: its file {reader.name} {how}.")
        self._intact.add(name)
        return reader

    def close(self) -> None:
        opened, self._opened, self._trees = self._opened, None, {}
        if opened is not None:
            opened.close()

    def _find(self, name: str) -> Reader:
        in_place = posixpath.join(self.record.location, name)
        for location in (f"{self.record.aside}/{name}", in_place) * (name in self.record.files):
            try:
                return self._open_beside(location)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                continue
        raise MissingFile(
            f"{self._owner} needs {in_place!r}, which is missing. Copy the whole directory, or "
            "make a standalone file with `tsf pack` where the directory is whole."
        )

    def _size(self, name: str) -> int:
        with closing(self._find(name)) as reader:
            return reader.size

    def _tree(self, name: str) -> Any:
        with self._lock:
            if (opened := self._opened) is None:
                raise ValueError(f"{self._owner} has been closed. Read inside its with block.")
            if name not in self._trees:
                reader = opened.enter_context(closing(self.open(name)))
                beside = partial(posixpath.join, posixpath.dirname(name))
                self._trees[name] = FolderFiles.parse(
                    reader, lambda n: self.open(beside(n)), opened
                )
            return self._trees[name]

    def _read(self, link: Link, start: int, out: memoryview) -> None:
        self._tensor(link).read(start, out)

    def _tensor(self, link: Link) -> LazyTensor:
        try:
            found = subtree(self._tree(link.file), link.keys, link.file)
        except Mismatch:
            found = None
        if not isinstance(found, LazyTensor) or (found.dims, found.data_type) != link[3:5]:
            raise CorruptFile(
                f"{self._owner} is malformed: {link.file} does not hold {show(link.path)}."
            )
        return found
