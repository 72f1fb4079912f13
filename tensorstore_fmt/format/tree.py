"""Nested state: what stands for a library's objects in a tree, and ways to go through one."""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any, NamedTuple

from ..errors import LimitExceeded, Mismatch, some
from . import limits
from .descriptors import ScalarType
from .tensors import PLAIN, LazyTensor, Reference, Source, TensorOptions

KeyPath = tuple[Any, ...]

MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered", Counter: "counter"}
SEQUENCES: dict[type, str] = {list: "list", tuple: "tuple"}
SETS: dict[type, str] = {set: "set", frozenset: "frozenset"}


@dataclass(frozen=True)
class TorchValue:
    """A torch.dtype (a ScalarType), a torch.device (a str) or a torch.Size (a tuple)."""

    kind: str
    value: Any

    def __str__(self) -> str:
        shown = self.value.name if self.kind == "dtype" else self.value
        return f"{self.kind}({shown})"


@dataclass(frozen=True)
class Scalar:
    """A numpy scalar."""

    data_type: int
    data: bytes


@dataclass(frozen=True)
class Object:
    """A value of a class that the format has no node for. Paths lead straight to its parts."""

    name: str
    parts: Any
    details: Any = None
    """Plain values that are of use only with the class, such as a deque's `maxlen`."""

    def __repr__(self) -> str:
        return f"{self.name.rpartition('.')[2]!r:.80}".strip("'") + f"({self.parts!r})"

    @property
    def is_tensor(self) -> bool:
        """Whether it stands for a tensor: one of a subclass, or a quantized one."""
        is_described = type(self.details) is dict and {"dtype", "shape"} <= self.details.keys()
        return is_described and not self.name.startswith("numpy.")


@dataclass(frozen=True)
class Unreadable:
    """Stands for a value of another format's that cannot be read, so that the rest is of use."""

    reason: str


def unwrapped(value: Any) -> Any:
    """An object's parts, and any other value as it is."""
    while type(value) is Object:
        value = value.parts
    return value


class Dense(NamedTuple):
    """A tensor to store. Two with the same identity, other than None, are tied."""

    source: Source | Reference
    identity: Hashable
    options: TensorOptions

    @property
    def dims(self) -> tuple[int, ...]:
        return self.source.dims

    @property
    def data_type(self) -> ScalarType:
        return self.source.data_type


_SPARSE_PARTS = {"coo": ("indices", "values"), "csr": ("crow_indices", "col_indices", "values")}


@dataclass(frozen=True, eq=False)
class Sparse:
    """A sparse tensor: (indices, values) for "coo", (row starts, columns, values) for "csr"."""

    layout: str
    dims: tuple[int, ...]
    parts: tuple[Any, ...]
    coalesced: bool = False
    options: TensorOptions = PLAIN

    @property
    def stored_pattern(self) -> Hashable:
        """Equal for tensors whose indices need one check between them. None if not in a file."""
        if not all(isinstance(part, LazyTensor) for part in self.parts):
            return None
        return self.dims, self.coalesced, *(part.identity for part in self.parts[:-1])


@dataclass(frozen=True, eq=False)
class Sharded:
    """A tensor to store as a grid of non-empty shards, each with the index of its first element.

    Two that have the same shard objects are tied.
    """

    dims: tuple[int, ...]
    data_type: ScalarType
    shards: tuple[tuple[tuple[int, ...], Source | Reference], ...]
    options: TensorOptions = PLAIN
    repeated: tuple[tuple[tuple[tuple[int, ...], ...], Reference], ...] = ()
    """Further shards that lie alike in many files, with that index for each of the files."""


def show(path: Iterable[Any]) -> str:
    """A path for a message. Keys can come from any file, so control codes are spelled out."""
    return "/".join(map(_show_key, path)) or "the root"


def _show_key(key: Any) -> str:
    try:
        text = key if type(key) is str and key.isprintable() else repr(key)
    except ValueError:
        return "(a huge integer)"
    return text if len(text) <= 200 else text[:200] + "..."


def name_of(path: KeyPath, separator: str = "/") -> str:
    """A path as one name, with its strings unchanged."""
    return separator.join(key if isinstance(key, str) else show([key]) for key in path)


def children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The keys and items of a mapping or a sequence; None for anything else."""
    if type(value) is Object:
        return children(value.parts)
    if type(value) in MAPPINGS:
        items: Iterable[tuple[Any, Any]] = value.items()
        return items
    return enumerate(value) if type(value) in SEQUENCES else None


def walk(value: Any, path: KeyPath = (), *, objects: bool = False) -> Iterator[tuple[KeyPath, Any]]:
    """Every value that is not a mapping or a sequence, with its path.

    objects: give each `Object` too, before its parts.
    """
    while type(value) is Object:
        if objects:
            yield path, value
        value = value.parts
    items = children(value)
    if items is None:
        yield path, value
        return
    for key, item in items:
        if type(item) in _NESTING:
            yield from walk(item, (*path, key), objects=objects)
        else:
            yield (*path, key), item


_NESTING = frozenset({*MAPPINGS, *SEQUENCES, Object})


def tensors(tree: Any) -> Iterator[tuple[KeyPath, LazyTensor]]:
    """Every tensor of a lazy tree, with its path. A sparse tensor gives each of its parts."""
    for path, leaf in walk(tree):
        if isinstance(leaf, LazyTensor):
            yield path, leaf
        elif type(leaf) is Sparse:
            for name, part in zip(_SPARSE_PARTS[leaf.layout], leaf.parts, strict=True):
                yield (*path, name), part


def distinct_tensors(tree: Any) -> list[LazyTensor]:
    """The tensors of a lazy tree, with tied ones once."""
    return list({tensor.identity: tensor for _, tensor in tensors(tree)}.values())


def total_bytes(tree: Any) -> int:
    return sum(tensor.nbytes for tensor in distinct_tensors(tree))


def map_leaves(
    value: Any, change: Callable[[Any], Any], finish: Callable[[Object], Any] | None = None
) -> Any:
    """A copy that shares no container with `value`, with `change` applied to all else.

    finish: gives what takes the place of an `Object` whose parts are done, also of a key.
    """
    kind = type(value)
    if kind in MAPPINGS:
        items = {key: map_leaves(item, change, finish) for key, item in value.items()}
        if finish is not None and not {Object, tuple}.isdisjoint(map(type, items)):
            items = {map_leaves(key, change, finish): item for key, item in items.items()}
        return _with_items(value, items, finish)
    if kind in SEQUENCES or kind in SETS:
        return kind([map_leaves(item, change, finish) for item in value])
    if kind is Object:
        copy = Object(value.name, map_leaves(value.parts, change, finish), value.details)
        return copy if finish is None else finish(copy)
    return change(value)


def map_paths(value: Any, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """`map_leaves` for a `change` that takes each leaf's path too. A set counts as a leaf."""
    if type(value) is Object:
        return replace(value, parts=map_paths(value.parts, change, path))
    if (items := children(value)) is None:
        return change(path, value)
    limits.check("depth", len(path), f"The depth of {show(path[:5])}/...")
    changed = {key: map_paths(item, change, (*path, key)) for key, item in items}
    return _with_items(value, changed) if isinstance(value, dict) else type(value)(changed.values())


def map_tensors(tree: Any, change: Callable[[LazyTensor], LazyTensor]) -> Any:
    """A copy of a lazy tree with `change` applied to each tensor that `tensors` gives."""

    def visit(leaf: Any) -> Any:
        if type(leaf) is Sparse:
            return replace(leaf, parts=tuple(map(change, leaf.parts)))
        return change(leaf) if isinstance(leaf, LazyTensor) else leaf

    return map_leaves(tree, visit)


def _with_items(
    mapping: Any, items: dict[Any, Any], finish: Callable[[Object], Any] | None = None
) -> Any:
    """The items in a mapping of this one's type, with a state dict's `_metadata`."""
    if type(mapping) is dict:
        return items
    copy = type(mapping)(items)
    if hasattr(mapping, "_metadata"):
        copy._metadata = map_leaves(mapping._metadata, lambda leaf: leaf, finish)
    return copy


def subtree(tree: Any, keys: Sequence[Any], source: str, *, as_typed: bool = False) -> Any:
    """The value that the keys lead to. A `Mismatch` names `source` and suggests other keys.

    as_typed: the keys may come from a command line, where "0" finds 0 and "a/b" goes deeper.
    """
    pending = list(keys)
    path: list[Any] = []
    while pending:
        key, tree = pending.pop(0), unwrapped(tree)
        is_position = type(tree) in SEQUENCES and type(key) is int and -len(tree) <= key < len(tree)
        if not is_position and not (isinstance(tree, dict) and key in tree):
            by_name = {name_of((unwrapped(found),)): found for found, _ in children(tree) or ()}
            if as_typed and key not in by_name and isinstance(key, str) and "/" in key:
                pending[:0] = key.split("/", 1)
                continue
            if not as_typed or key not in by_name:
                names = [show([found]) for found in by_name.values()]
                near = get_close_matches(show([key]), names[:10_000], n=5) or names
                hint = f" Keys there include: {some(near, 8)}." if near else ""
                raise Mismatch(f"{source} has no {key!r} in {show(path)}.{hint}")
            key = by_name[key]
        tree = tree[key]
        path.append(key)
    return tree


# The rules for a mapping's keys and a set's members, which the writer and the reader share.

_KEY_TAGS = ("int", "scalar", "tuple")
_MAX_COLLISIONS = 256
_KEYS_AT_A_TIME = 128


def is_key(node: Any) -> bool:
    if type(node) is not list:
        return True
    if node[:1] == ["object"]:
        return all(map(is_key, node[1:]))
    known = bool(node) and node[0] in _KEY_TAGS
    return known and (node[0] != "tuple" or all(map(is_key, node[1:])))


def problem_with_keys(keys: list[Any], kind: type = dict) -> str | None:
    """What keeps these keys from being stored together in a dict or a set, if anything."""
    others = [key for key in keys if type(key) is not str]
    if any(map(_has_nan, others)):
        return "a key is NaN"
    if len(others) <= _MAX_COLLISIONS:
        return None
    # Python's hash of a number is predictable, so keys can be chosen that take quadratic time.
    began = time.thread_time()
    hashes = sorted(map(hash, others))
    if any(a == b for a, b in zip(hashes, hashes[_MAX_COLLISIONS:], strict=False)):
        return f"more than {_MAX_COLLISIONS} keys have the same hash"
    # Different hashes can collide too, in ways that depend on Python's version. So try it. Ordinary
    # keys go into a table in less processor time than the lines above took.
    now, longest = time.thread_time(), 0.0
    deadline, table = now + 0.1 + 10 * (now - began), kind()
    for start in range(0, len(keys), _KEYS_AT_A_TIME):
        some_keys = keys[start : start + _KEYS_AT_A_TIME]
        table.update(zip(some_keys, some_keys, strict=True) if kind is dict else some_keys)
        before, now = now, time.thread_time()
        longest = max(longest, now - before)  # It may be a garbage collection.
        if now - longest > deadline:
            raise LimitExceeded(
                "The keys of a mapping or a set are chosen to collide in its table."
            )
    return None


def _has_nan(key: Any) -> bool:
    return any(map(_has_nan, key)) if type(key) is tuple else bool(key != key)
