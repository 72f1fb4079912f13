"""Which of a loader's objects may have state in their attributes, and what has changed in them."""

import inspect
import re
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler

from loops.data.hugging_face import is_stream
from loops.data.source import Stateful, can_be_rebuilt, owned_generators, samplers_of
from loops.runtime.libraries import package_of
from loops.runtime.reachable import children

MOST_HOLDERS = 32
_PARTS = re.compile("dataset|transform|augment|collat|_format_kwargs")
"""An attribute with such a name is part of the data. Another may be a trainer or a client."""
_NOT_THE_DATAS = re.compile(r"\b(_ex_iterable|_sources|_?trainer|model)\b")

_changed: dict[int, set[str]] = {}


def roots_of(loader: Any) -> dict[str, Any]:
    if can_be_rebuilt(loader):
        return {"collate_fn": loader.collate_fn, "dataset": loader.dataset}
    return {} if isinstance(loader, DataLoader) else {"dataset": loader}


def batching_of(loader: Any) -> Iterator[tuple[str, Any]]:
    for number, sampler in enumerate(samplers_of(loader) if can_be_rebuilt(loader) else ()):
        if type(sampler) in (BatchSampler, RandomSampler):
            yield f"sampler {number}", sampler


def holders_in(path: str, value: Any, depth: int = 5) -> Iterator[tuple[str, Any]]:
    """An object, its datasets and transforms, and the helpers from its own package."""
    if not depth or is_stream(value) or inspect.isroutine(value) or isinstance(value, type):
        return
    is_container = isinstance(value, list | tuple | dict)
    if isinstance(value, torch.Tensor) or (is_container and path.endswith("dataset")):
        return  # These are samples.
    is_module = isinstance(value, torch.nn.Module)
    is_map_style = isinstance(value, Dataset) and not isinstance(value, IterableDataset)
    # Only a stream is asked for its own state.
    saves_itself = isinstance(value, Stateful) and hasattr(value, "__iter__")
    saves_itself &= not (is_module or is_map_style)
    if type(getattr(value, "__dict__", None)) is dict and not saves_itself:
        yield path, value
    for name, part in [
        *children(value, MOST_HOLDERS),
        *(value._modules if is_module else {}).items(),
    ]:
        is_part = is_container or isinstance(part, Dataset) or _PARTS.search(name)
        if is_part or _is_helper(part, value) or (is_module and name in value._modules):
            yield from holders_in(f"{path}.{name}", part, depth - 1)


def _is_helper(part: object, owner: object) -> bool:
    package, owners = package_of(type(part)), package_of(type(owner))
    is_host = any(hasattr(type(part), name) for name in ("fit", "train", "save_pretrained"))
    return package in (owners, "__main__") and package not in ("datasets", "torch") and not is_host


def generators_in(roots: dict[str, Any]) -> dict[str, Any]:
    """The data's own generators by their paths, also those in closures and global variables."""
    found = (one for name, root in roots.items() for one in owned_generators(root, name).items())
    return {path: one for path, one in found if not _NOT_THE_DATAS.search(path)}


def note_change(holder: object, name: str) -> None:
    with suppress(TypeError):  # It cannot be referred to weakly.
        if id(holder) not in _changed:
            weakref.finalize(holder, _changed.pop, id(holder), None)
        _changed.setdefault(id(holder), set()).add(name)


def changed_in(holder: object) -> set[str]:
    """The attributes that have changed while a loader of this process was reading from it."""
    return _changed.get(id(holder), set())
