"""Watching a library's own code write a checkpoint, so that a snapshot need not repeat its tensors.

A tensor that goes into one of the library's files unchanged becomes a link to that file. Where
nothing can look at the folder before the snapshot is taken, the large writes are also put off until
then, and are made from the snapshot's copies.
"""

import copy
import importlib
import os
import re
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from loops.integrations.patching import replaced
from loops.runtime.ranks import RankGroup
from tensorstore_fmt.internal import is_dtensor, local_shard, tensor_checksums

if TYPE_CHECKING:
    from tensorstore_fmt.checkpoints.folders import FolderSave

Keys = tuple[Any, ...]

# The modules that hold safetensors' `save_file`, each with its name for it.
_SAVE_FILE = {
    "safetensors.torch": "save_file",
    "transformers.modeling_utils": "safe_save_file",
    "peft.peft_model": "safe_save_file",
    "accelerate.utils.other": "safe_save_file",
}
_OF_ONE_RANK = ("rng_state", "random_states", "dl_state_dict")
_FIRST_SHARDED = re.compile(r"(pytorch_model_fsdp|optimizer)(\.bin|_0/\.metadata)")
_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool}
_DTYPES |= {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_PLAIN = (type(None), bool, int, float, str)


class _Written(NamedTuple):
    file: str
    keys: Keys
    tensor: torch.Tensor
    """It is held so that no other can take its address."""
    checksum: bytes | None = None


class StockFiles:
    """One save by a library's own code. All ranks make it, and `folder` is the leader's alone.

    Args:
        is_undisturbed: Nothing of the user's runs between the writes and the snapshot.
    """

    def __init__(
        self, folder: "FolderSave | None", ranks: RankGroup, *, is_undisturbed: bool
    ) -> None:
        self.folder, self._ranks, self._is_undisturbed = folder, ranks, is_undisturbed
        self._by_memory: dict[Keys, _Written] = {}
        self._by_name: dict[Keys, _Written] = {}
        self._stamps: dict[str, object] = {}
        self._copies: dict[Keys, int] = {}
        """The places in `folder.tensors`."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Inside this, the calling thread's writes of tensors to the folder go through here."""
        with ExitStack() as stack:
            patches: list[tuple[Any, str, Any]] = [(torch, "save", self._pickle)]
            patches += [(sys.modules.get(m), n, self._safetensors) for m, n in _SAVE_FILE.items()]
            if self._ranks.distributed:
                checkpoint: Any = importlib.import_module("torch.distributed.checkpoint")
                stack.enter_context(replaced(checkpoint, save=partial(self._dcp, checkpoint.save)))
            for module, name, ours in patches:
                if hasattr(module, name):
                    write = partial(self._write, threading.get_ident(), getattr(module, name), ours)
                    stack.enter_context(replaced(module, **{name: write}))
            yield

    def _write(self, thread: int, stock: Any, ours: Any, /, *given: Any, **options: Any) -> Any:
        name = self._name_of(given[1]) if len(given) == 2 else None
        if name is None or threading.get_ident() != thread:
            return stock(*given, **options)
        return ours(partial(stock, **options), given[0], name)

    def _name_of(self, path: object) -> str | None:
        if self.folder is None or not isinstance(path, str | os.PathLike):
            return None
        found, folder = Path(path).resolve(), self.folder.path.resolve()
        return found.relative_to(folder).as_posix() if folder in found.parents else None

    def _safetensors(self, write: Any, tensors: Any, name: str) -> None:
        # safetensors would refuse all but dense tensors. The snapshot holds the rest.
        dense = {key: one.contiguous() for key, one in tensors.items() if _is_dense(one)}
        self._take(lambda given, path: write(_untied(given), path), dense, name)

    def _pickle(self, write: Any, state: Any, name: str) -> None:
        if name.startswith(_OF_ONE_RANK) or not _is_plain(state) or not any(_tensors(state)):
            assert self.folder is not None
            write(state, self.folder.path / name)
        else:
            self._take(write, state, name, streams=True)

    def _dcp(self, write: Any, /, *given: Any, **options: Any) -> Any:
        path = getattr(options.get("storage_writer"), "path", None)
        if (name := self._name_of(path)) is not None and "state_dict" in options:
            self._note_names(options["state_dict"], f"{name}/.metadata", 1)
        return write(*given, **options)

    def _note_names(self, state: Any, file: str, depth: int) -> None:
        """FSDP's files hold gathered or resharded tensors, which only their names identify."""
        if self._is_undisturbed and (kind := _FIRST_SHARDED.fullmatch(file)):
            for keys, tensor in _tensors(state):
                self._by_name[kind[1], *keys[depth:]] = _Written(file, keys, tensor)

    def _take(self, write: Any, state: Any, name: str, *, streams: bool = False) -> None:
        folder = self.folder
        assert folder is not None
        found = [(keys, one) for keys, one in _tensors(state) if _can_be_linked(one)]
        self._note_names(state, name, 0)
        checksums: Iterable[bytes | None] = [None] * len(found)
        if self._is_undisturbed:
            late = partial(_write_late, write, _mapped(state, self._for_later))
            folder.write_later(name, late, streams)
        else:
            write(state, folder.path / name)
            self._stamps[name] = folder.stamp(name)
            checksums = tensor_checksums(one for _, one in found)
        for (keys, one), checksum in zip(found, checksums, strict=True):
            self._by_memory[_memory(one)] = _Written(name, keys, one, checksum)

    def _for_later(self, tensor: torch.Tensor) -> Any:
        assert self.folder is not None
        if not _can_be_linked(tensor):
            return tensor.detach().clone()
        if (memory := _memory(tensor)) not in self._copies:
            self._copies[memory] = len(self.folder.tensors)
            self.folder.tensors.append(tensor)
        return _Copy(self._copies[memory], tensor.shape)

    def link(self, tree: dict[str, Any], optimizer: Any) -> tuple[dict[str, Any], set[int]]:
        """The tree without what the files hold, and the addresses of those that get no copy."""
        own, ranks, folder = dict(_tensors(tree)), self._ranks, self.folder
        links: dict[Keys, _Written] = {}
        if folder is not None:
            intact = {name for name, stamp in self._stamps.items() if folder.stamp(name) == stamp}
            for path, one in own.items():
                found = self._by_memory.get(_memory(one)) if _can_be_linked(one) else None
                if found and (self._is_undisturbed or found.file in intact):
                    links[path] = found
            links = self._linked_by_name(tree, own, optimizer) | links
        paths = ranks.broadcast(list(links))
        if ranks.size > 1 or not self._is_undisturbed:
            # A replica that differs is saved for each rank, and one that has changed as it is now.
            dense = [path for path in paths if _can_be_linked(own.get(path))]
            now = dict(zip(dense, tensor_checksums(own[path] for path in dense), strict=True))
            then = {path: one.checksum for path, one in links.items() if one.checksum}
            each = [*ranks.gather(now), ranks.broadcast(now | then)]
            paths = [path for path in paths if len({one.get(path) for one in each}) == 1]
        if folder is not None:
            folder.note_written()
            for path in paths:
                folder.link(path, *links[path][:3])
        copied = {memory[0] for memory in self._copies}
        addresses = {local_shard(own[path]).data_ptr() for path in paths}
        return _without(tree, paths), addresses - copied

    def _linked_by_name(
        self, tree: dict[str, Any], own: dict[Keys, torch.Tensor], optimizer: Any
    ) -> dict[Keys, _Written]:
        if not self._by_name:
            return {}
        names = {id(one): name for name, one in tree["model"].items()}
        groups = optimizer.param_groups if optimizer is not None else ()
        numbered = dict(enumerate(names.get(id(one)) for g in groups for one in g["params"]))
        links = {}
        for path, one in own.items():
            match path:
                case "model", name:
                    found = self._by_name.get(("pytorch_model_fsdp", name))
                case "optimizer", "main", "state", number, key:
                    found = self._by_name.get(("optimizer", "state", numbered.get(number), key))
                case _:
                    continue
            is_alike = found and (found.tensor.shape, found.tensor.dtype) == (one.shape, one.dtype)
            if found and is_alike and is_dtensor(one) and one.dtype in _DTYPES:
                links[path] = found
        return links


class _Copy(NamedTuple):
    number: int
    shape: torch.Size


def _write_late(write: Any, state: Any, copies: list[torch.Tensor], target: Any) -> None:
    write(_mapped(state, lambda one: copies[one.number].detach().view(one.shape), _Copy), target)


def _mapped(value: Any, function: Callable[[Any], Any], kind: type = torch.Tensor) -> Any:
    """Plain containers anew, with a function's result for each value of a kind."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(one, function, kind) for one in value)
    if isinstance(value, dict):
        changed = copy.copy(value)  # With a state dict's `_metadata`.
        changed.update((key, _mapped(one, function, kind)) for key, one in value.items())
        return changed
    return value


def _without(tree: Any, paths: Iterable[Keys]) -> Any:
    """The tree's own containers may be live ones, as an optimizer's state is."""
    copies = {(): copy.copy(tree)}
    for path in paths:
        for depth in range(1, len(path)):
            if (keys := path[:depth]) not in copies:
                holder = copies[keys[:-1]]
                copies[keys] = holder[keys[-1]] = copy.copy(holder[keys[-1]])
        copies[path[:-1]][path[-1]] = None
    return copies[()]


def _tensors(value: Any, path: Keys = ()) -> Iterator[tuple[Keys, torch.Tensor]]:
    if type(value) in (dict, OrderedDict, list):
        for key, one in enumerate(value) if type(value) is list else value.items():
            if type(one) in _PLAIN or type(key) not in (str, int):
                continue
            if isinstance(one, torch.Tensor):
                yield (*path, key), one
            else:
                yield from _tensors(one, (*path, key))


def _is_plain(value: Any) -> bool:
    """Whether our reader of pickles is sure to give it back."""
    if type(value) in (dict, OrderedDict):
        return all(type(key) in _PLAIN and _is_plain(one) for key, one in value.items())
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in _PLAIN or _is_dense(value)


def _is_dense(value: Any) -> bool:
    is_tensor = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_tensor and value.layout is torch.strided and not (value.is_meta or value.is_quantized)


def _can_be_linked(value: Any) -> bool:
    return (
        _is_dense(value) and value.dtype in _DTYPES and value.is_contiguous() and value.numel() > 0
    )


def _memory(tensor: torch.Tensor) -> Keys:
    return tensor.data_ptr(), tensor.shape, tensor.dtype, tensor.get_device()


def _untied(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses tensors that share memory, as the tied weights of a plain module do."""
    first: dict[int, str] = {}
    return {
        name: one
        if first.setdefault(one.untyped_storage().data_ptr(), name) == name
        else one.clone()
        for name, one in tensors.items()
    }
