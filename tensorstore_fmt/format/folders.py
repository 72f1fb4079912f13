"""A manifest's record of a folder that another library wrote, and of the tensors that lie in it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .descriptors import ScalarType
from .manifest import decode_dims, decode_scalar_type, is_location, is_size, require
from .tensors import PLACES
from .tree import KeyPath

REPLACED = ".replaced"
_MALFORMED = "its folder is malformed"


class Link(NamedTuple):
    """A tensor of the tree that one of the folder's files holds."""

    path: KeyPath
    """Its place in the tree, where None is stored."""
    file: str
    keys: KeyPath
    """Its place in that file."""
    dims: tuple[int, ...]
    data_type: ScalarType
    place: str | None = None
    """As in `TensorOptions`."""


class Folder(NamedTuple):
    """The files that a trainer's own code wrote for a checkpoint."""

    location: str
    """Relative to the checkpoint's directory. It is empty for that directory itself."""
    token: str
    """It differs for each save to one location."""
    files: Mapping[str, tuple[int, bytes]]
    """Each file's size and XXH3-128."""
    links: Sequence[Link]

    @property
    def aside(self) -> str:
        """Where the files go when a later save takes their place."""
        return f"{REPLACED}/{self.token}"

    def encoded(self) -> list[Any]:
        numbers = {name: number for number, name in enumerate(self.files)}
        files = [(name, *found) for name, found in self.files.items()]
        links = [
            (one.path, numbers[one.file], *one[2 : 6 if one.place else 5]) for one in self.links
        ]
        return [self.location, self.token, files, links]


def decode_folder(field: Any, *, with_links: bool = True) -> Folder:
    location, token, rows, links = _row(field, str, str, list, list)
    require(not location or is_location(location), _MALFORMED)
    require(re.fullmatch("[0-9a-f]{1,32}", token), _MALFORMED)
    files = {}
    for name, size, digest in (_row(row, str, int, bytes) for row in rows):
        is_new = is_location(name) and name not in files
        require(is_new and is_size(size) and len(digest) == 16, _MALFORMED)
        files[name] = size, digest
    names = list(files)
    return Folder(location, token, files, [_link(row, names) for row in links if with_links])


def _link(row: Any, names: list[str]) -> Link:
    place = row[5] if type(row) is list and len(row) == 6 and row[5] in PLACES else None
    path, number, keys, dims, code = _row(row[:5] if place else row, list, int, list, list, int)
    has_keys = path and all(type(key) in (str, int) for key in (*path, *keys))
    require(has_keys and 0 <= number < len(names), _MALFORMED)
    data_type = decode_scalar_type(code)
    dims = decode_dims(dims, data_type.itemsize)
    return Link(tuple(path), names[number], tuple(keys), dims, data_type, place)


def _row(row: Any, *kinds: type) -> list[Any]:
    require(type(row) is list and tuple(map(type, row)) == kinds, _MALFORMED)
    return list(row)
