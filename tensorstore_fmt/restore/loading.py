"""One read of many tensors: say what is wanted, run the pipeline once, and build the values."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property
from math import prod
from typing import Any

from .. import frameworks
from ..errors import LimitExceeded, UnsupportedValue
from ..format import boxes, limits
from ..format.descriptors import CHUNK_BYTES
from ..format.manifest import COMPRESSION, FormatViolation
from ..format.tensors import DeviceCopies, LazyTensor, LiveTensor, TensorOptions, grouped
from ..format.tree import Object, Sparse, TorchValue, Unreadable, map_leaves, show, walk
from ..frameworks import classes, enums
from ..pipeline.assembled import Block, blocks_of, read_block
from ..pipeline.stored import Extents, FileSet, StoredTensor
from ..runtime.memory import Scratch
from ..runtime.threads import OrderedPool, cores

Accelerator = Callable[[], Any]
"""Gives the device for tensors that were saved from an accelerator."""


def load_tree(tree: Any, name: str, accelerator: Accelerator | None = None, **options: Any) -> Any:
    """The values of a lazy tree from the file `name`. The options are those of `ReadPlan`."""
    reads = ReadPlan(name, **options)
    reads.want(tree, accelerator)
    reads.run()
    return reads.build(tree)


def _require_first_files(tensors: Iterable[LazyTensor], selection: boxes.Box | None) -> None:
    """Nothing is allocated on the word of a manifest alone."""
    locations: defaultdict[FileSet, list[str]] = defaultdict(list)
    for tensor in tensors:
        if isinstance(tensor, StoredTensor) and tensor.files.needs_others:
            for _, place in tensor.shards_in(selection):
                locations[tensor.files].append(place.location)
                break
    for files, needed in locations.items():
        files.require(needed)


def _read_blocks(blocks: list[Block]) -> None:
    """A thread takes about a chunk's worth at a time, so that a small file needs none."""
    tasks = grouped(blocks, lambda block: block[2], CHUNK_BYTES)

    def read(number: int, scratch: Scratch) -> None:
        for block in tasks[number]:
            read_block(block, scratch)

    OrderedPool(len(tasks), min(cores(), 8)).run(read)


class ReadPlan:
    """Collects the tensors to fill, so that each chunk is read once however many share it."""

    def __init__(
        self,
        name: str,
        verify: bool = True,
        device: Any = None,
        framework: str | None = None,
        mmap: bool = False,
        offered: Mapping[str, type] | None = None,
    ) -> None:
        """`offered` has the classes that objects may come back as, besides the known ones."""
        if framework is not None:
            frameworks.named(framework)
        on_host = device is None or str(device).partition(":")[0] == "cpu"
        if not on_host and (mmap or framework == "numpy"):
            other = "mmap=True" if mmap else "framework='numpy'"
            raise ValueError(f"{other} gives tensors on the CPU, so it cannot go with {device=}.")
        self._name = name
        self._verify = verify
        self._device = device
        self._framework = framework
        self._mmap = mmap
        self._offered = offered or {}
        self._extents: defaultdict[FileSet, Extents] = defaultdict(lambda: defaultdict(list))
        self._blocks: list[Block] = []
        """What tensors from other sources give."""
        self._devices: set[DeviceCopies] = set()
        self._tensors: dict[Hashable, Any] = {}
        self._finished: dict[Hashable, Any] = {}
        self._allocated = 0
        self._limits = limits.current()
        self._mappings: dict[tuple[str, int], memoryview] = {}
        self._mapped: defaultdict[tuple[str, int], int] = defaultdict(int)

    @cached_property
    def _enums(self) -> enums.DefinedEnums:
        return enums.DefinedEnums()

    def want(self, tree: Any, accelerator: Accelerator | None = None) -> None:
        """Allocate a lazy tree's tensors for `build`: with `accelerator`, where each one was."""
        new: dict[Hashable, LazyTensor] = {}
        for path, leaf in walk(tree):
            if type(leaf) is Unreadable:
                where = f" at {show(path)}" if path else ""
                raise UnsupportedValue(
                    f"A value in {self._name}{where} cannot be read: {leaf.reason}."
                )
            for tensor in leaf.parts if type(leaf) is Sparse else (leaf,):
                if (
                    isinstance(tensor, LazyTensor)
                    and (key := self._key(tensor)) not in self._tensors
                ):
                    new.setdefault(key, tensor)
        if not self._mmap:
            self.reserve(sum(tensor.nbytes for tensor in new.values()))
            _require_first_files(new.values(), None)
        for key, tensor in new.items():
            device = self._device
            if accelerator is not None and (place := tensor.options.place) is not None:
                device = accelerator() if place == "accelerator" else place
            self._tensors[key] = (
                self._map(tensor) if self._mmap else self._new(tensor, None, device)
            )

    def reserve(self, size: int) -> None:
        self._allocated += size
        self._limits.check("loaded_bytes", self._allocated, f"The bytes to load from {self._name}")

    def new(self, tensor: LazyTensor, selection: boxes.Box | None) -> Any:
        """A new tensor that `run` will fill."""
        _require_first_files([tensor], selection)
        return self._new(tensor, selection, self._device)

    def empty(self, like: LazyTensor, dims: tuple[int, ...]) -> Any:
        """A new tensor for the caller to fill."""
        _require_first_files([like], None)
        return self._allocate(like, dims, None, self._device).owner

    def _new(self, tensor: LazyTensor, selection: boxes.Box | None, device: Any) -> Any:
        dims = tensor.dims if selection is None else boxes.shape(selection)
        order = tensor.options.order if selection is None else None
        self.fill(tensor, array := self._allocate(tensor, dims, order, device), selection)
        return array.owner

    def _allocate(
        self, tensor: LazyTensor, dims: tuple[int, ...], order: tuple[int, ...] | None, device: Any
    ) -> LiveTensor:
        framework = frameworks.named(self._framework_of(tensor.options))
        try:
            return framework.allocate(dims, tensor.data_type, order, device)
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "can't allocate memory" not in str(error):
                raise
            size = prod(dims) * tensor.data_type.itemsize
            raise LimitExceeded(
                f"There is no memory left for a tensor of {size:,} bytes in {self._name}. "
                "Load a subtree, or use mmap=True."
            ) from None

    def fill(self, tensor: LazyTensor, target: LiveTensor, selection: boxes.Box | None) -> None:
        """Have `run` fill a live tensor with the selection, or with all of the lazy one."""
        if target.copies is not None:
            self._devices.add(target.copies)
        if isinstance(tensor, StoredTensor):
            tensor.add_extents(self._extents[tensor.files], target, selection)
            return
        self._blocks += blocks_of(tensor, target, selection)

    def require_files(self) -> None:
        """Raise now for a file that is missing, before any tensor has changed."""
        for files, extents in self._extents.items():
            files.require(extents)

    def verify(self) -> None:
        """Raise the damage that `run` would meet, and fill nothing."""
        for files, extents in self._extents.items():
            files.read({at: [(*one[:2], None, 0) for one in own] for at, own in extents.items()})
        scratch = Scratch()
        for tensor, start, count, _, _ in self._blocks:
            tensor.read(start, scratch.get("block", count))

    def run(self, *, in_mappings: bool = False) -> None:
        """`in_mappings` checks mapped tensors where they lie, which spares a copy.

        A file that is cut short meanwhile then ends the process, as it would on their use.
        """
        mapped = {at: data for (at, _), data in self._mappings.items()} if in_mappings else None
        try:
            for files, extents in self._extents.items():
                files.read(extents, self._verify, mapped)
            if self._blocks:
                _read_blocks(self._blocks)
        finally:
            for device in self._devices:
                device.finish()

    def build(self, tree: Any) -> Any:
        """The values of a lazy tree that was wanted before the run."""
        return map_leaves(tree, self._value, self._object)

    def has_class_for(self, stored: Object) -> bool:
        return self._is_given(stored.name) or self._enums.class_of(stored) is not None

    def _is_given(self, name: str) -> bool:
        return classes.is_known(name) or classes.find(name, self._offered) is not None

    def _object(self, stored: Object) -> Any:
        if not self._is_given(stored.name) and (kind := self._enums.class_of(stored)) is not None:
            return enums.member(kind, stored, self._name)
        stored = Object(stored.name, stored.parts, self.build(stored.details))
        return classes.build(stored, self._offered, self._name, self._framework != "numpy")

    def _value(self, leaf: Any) -> Any:
        kind = type(leaf)
        if isinstance(leaf, LazyTensor):
            key = self._key(leaf)
            if leaf.options.kind != "parameter" and not leaf.options.requires_grad:
                return self._tensors[key]
            if (key, leaf.options) not in self._finished:
                framework = frameworks.named(self._framework_of(leaf.options))
                self._finished[key, leaf.options] = framework.finish(
                    self._tensors[key], leaf.options
                )
            return self._finished[key, leaf.options]
        if kind is TorchValue:
            return frameworks.named(self._framework or "torch").symbol(leaf)
        if kind is Sparse:
            parts = [self._tensors[self._key(part)] for part in leaf.parts]
            try:
                return frameworks.named(self._framework or "torch").sparse(leaf, parts)
            except ValueError as error:
                raise FormatViolation(str(error)).in_file(self._name) from None
        return leaf

    def _framework_of(self, options: TensorOptions) -> str:
        return self._framework or ("numpy" if options.kind == "numpy" else "torch")

    def _key(self, tensor: LazyTensor) -> Hashable:
        return (tensor.identity, "numpy") if tensor.options.kind == "numpy" else tensor.identity

    def _map(self, tensor: LazyTensor) -> Any:
        if not isinstance(tensor, StoredTensor):
            raise self._cannot_map("not a .tsf file")
        if (place := tensor.place) is None:
            raise self._cannot_map("sharded")
        file = tensor.files.get(place.location)
        if COMPRESSION in file.manifest.features:
            raise self._cannot_map("compressed")
        # Equal but separate tensors can share bytes in a file, and must not share memory.
        key = place.location, self._mapped[place.location, place.start]
        self._mapped[place.location, place.start] += bool(tensor.nbytes)
        if key not in self._mappings:
            self._mappings[key] = file.reader.map()
        if self._verify and tensor.nbytes:
            self._extents[tensor.files][place.location].append(
                (place.start, tensor.nbytes, None, 0)
            )
        data = self._mappings[key][place.start : place.start + tensor.nbytes]
        framework = frameworks.named(self._framework_of(tensor.options))
        return framework.wrap(data, tensor.dims, tensor.data_type)

    def _cannot_map(self, kind: str) -> UnsupportedValue:
        return UnsupportedValue(
            f"{self._name} is {kind}, so it cannot be mapped. Load it without mmap=True, or make "
            "a plain copy with `tsf pack`."
        )
