"""An open checkpoint, and slices of its tensors."""

import copy
import operator
import posixpath
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from math import prod
from typing import Any, Self

from .display import text_of_tree
from .errors import Error, Mismatch, some, warn
from .format import boxes, tree
from .format.descriptors import TensorDescriptor, TensorList
from .format.manifest import OBJECTS, FormatViolation
from .format.tensors import LazyTensor
from .format.tree import KeyPath, Sparse, show
from .frameworks.classes import offered_by
from .pipeline.folder_files import FolderFiles
from .pipeline.stored import FileSet
from .restore import Adaptation, LoadReport, ReadPlan, device_for, load_tree, rank_in_job, restore
from .runtime import gc_pause
from .storage import Store


class Slice:
    """Index it as a tensor, to read just those elements.

    It takes integers, slices and `...`, and for the first dimension also a list, an array or a
    tensor of rows.
    """

    def __init__(self, tensor: LazyTensor, begin: Callable[[], ReadPlan]) -> None:
        self.dims = self.shape = tensor.dims
        self.data_type = tensor.data_type
        self._tensor = tensor
        self._begin = begin

    def __getitem__(self, index: Any) -> Any:
        index = index if isinstance(index, tuple) else (index,)
        if index and (type(first := index[0]) is list or getattr(first, "ndim", 0) == 1):
            return self._rows(first if type(first) is list else first.tolist(), index[1:])
        selection, kept = _select(self.dims, index)
        reads = self._begin()
        reads.reserve(prod(boxes.shape(selection)) * self.data_type.itemsize)
        result = reads.new(self._tensor, selection)
        reads.run()
        return result.reshape(kept) if len(kept) < len(selection) else result

    def _rows(self, rows: list[Any], rest: tuple[Any, ...]) -> Any:
        if any(type(row) is not int and not hasattr(row, "__index__") for row in rows):
            raise IndexError("A list of rows must hold integers.")
        shape = len(rows), *_select(self.dims, (slice(0), *rest))[1][1:]
        reads = self._begin()
        reads.reserve(prod(shape) * self.data_type.itemsize)
        result = reads.empty(self._tensor, shape)
        # In the file's order, neighbouring rows are read from a chunk that was checked once.
        for position in sorted(range(len(rows)), key=rows.__getitem__):
            result[position] = self[(rows[position], *rest)]
        return result


def _select(dims: tuple[int, ...], index: tuple[Any, ...]) -> tuple[boxes.Box, list[int]]:
    """The indices along each dimension, and the result's shape."""
    given = [item for item in index if item is not ...]
    if len(given) > len(dims) or len(index) > len(given) + 1:
        raise IndexError(f"Too many indices for a tensor of shape {list(dims)}.")
    gap = len(given) if len(given) == len(index) else [one is ... for one in index].index(True)
    given[gap:gap] = [slice(None)] * (len(dims) - len(given))
    selection, kept = [], []
    for size, item in zip(dims, given, strict=True):
        has_dimensions = getattr(item, "ndim", 0) > 0
        if isinstance(item, slice):
            axis = range(size)[item]
            if axis.step < 0:
                raise IndexError("A slice's step must be positive. Read it, and then flip it.")
            kept.append(len(axis))
        elif isinstance(item, bool) or not hasattr(item, "__index__") or has_dimensions:
            raise IndexError(
                "Index with integers, slices and `...`, or with rows in the first dimension, not "
                f"with this {type(item).__name__}."
            )
        elif -size <= (position := operator.index(item)) < size:
            axis = range(position % size, position % size + 1)
        else:
            raise IndexError(f"Index {position} is out of range for a dimension of size {size}.")
        selection.append(axis)
    return tuple(selection), kept


class File:
    """What `tsf.open` returns. Only the manifest has been read, and methods read what they need.

    Methods take keys that lead from the root to a subtree, as in `file.load("optimizer", "state")`.
    They raise `Mismatch` if there is no such subtree, and `CorruptFile` if they meet damage.

    Attributes:
        path: The file's path or URL.
        size: The bytes in this file, without the files that it refers to.
        version: The format's major and minor version, or None for another format.
        features: The optional features of the format that the file uses.
        tensor_lists: Where its tensors lie, as `TensorList` values.
    """

    def __init__(
        self,
        files: FileSet,
        verify: bool = True,
        rank: tuple[int, int] | None = None,
        has_fallback: bool = False,
    ) -> None:
        self._has_fallback, self._has_warned, self._is_view = has_fallback, False, False
        self._files, self._tree, self._verify, self._rank = files, files.tree, verify, rank
        self._accelerator: Any = None
        self._trees: dict[tuple[int, int], Any] = {}
        self.path = files.name
        self.size = files.root.reader.size
        self.version: tuple[int, int] | None = files.root.version
        self.features: tuple[str, ...] = tuple(files.root.manifest.features)
        self.tensor_lists: tuple[TensorList, ...] = tuple(files.root.manifest.all_lists())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __contains__(self, key: Any) -> bool:
        root = tree.unwrapped(self._tree)
        return isinstance(root, dict) and key in root

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """A notebook shows what `tsf inspect` would."""
        try:
            printer.text(text_of_tree(self._tree, self.path))
        except (ValueError, Error) as error:  # It may have been closed.
            printer.text(f"{self!r}: {error}")

    def close(self) -> None:
        """Close the file. Tensors that have been loaded stay valid."""
        self._files.close()

    @cached_property
    def metadata(self) -> dict[Any, Any]:
        """What the writer gave as `metadata`."""
        stored = self._files.metadata
        return (
            load_tree(stored, self.path, framework="numpy") if OBJECTS in self.features else stored
        )

    @cached_property
    def descriptors(self) -> dict[KeyPath, TensorDescriptor]:
        """Each tensor by its path. A sparse one has an entry for each of its parts."""
        found = tree.tensors(self._tree)
        return {path: tensor.descriptor for path, tensor in found}

    def keys(self, *keys: Any) -> list[Any]:
        """List a container in the tree.

        Args:
            *keys: The path to a mapping or a sequence.

        Returns:
            The mapping's keys, or the sequence's positions.
        """
        items = tree.children(self._find(keys))
        if items is None:
            raise Mismatch(f"In {self.path}, {show(keys)} is not a mapping or a sequence.")
        return [key for key, _ in items]

    def lazy(self, *keys: Any) -> Any:
        """Look at the tree without reading its tensors.

        Args:
            *keys: The path to a subtree.

        Returns:
            The tree with a placeholder for each tensor, which `save` reads as it writes.
        """
        return tree.map_leaves(self._find(keys), lambda leaf: leaf)

    @gc_pause.paused
    def load(
        self, *keys: Any, device: Any = None, framework: str | None = None, mmap: bool = False
    ) -> Any:
        """Read the tree or a subtree into new tensors.

        Args:
            *keys: The path to a subtree.
            device, framework, mmap: As for `tsf.load`.

        Returns:
            The values that were saved there.
        """
        options = {"verify": self._verify, "device": device, "framework": framework, "mmap": mmap}
        return load_tree(self._of_rank(keys), self.path, **options)

    @gc_pause.paused
    def load_into(
        self,
        target: Any,
        *keys: Any,
        strict: bool = True,
        rename: Mapping[str, str] | None = None,
        skip: str | Iterable[str] = (),
        cast: bool = False,
    ) -> LoadReport:
        """Restore the tree or a subtree into live objects.

        Args:
            target, strict, rename, skip, cast: As for `tsf.load_into`.
            *keys: The path to a subtree.

        Returns:
            A `LoadReport`.
        """
        return fill(self, target, keys, strict, Adaptation(rename, skip, cast))

    def slice(self, *keys: Any, device: Any = None, framework: str | None = None) -> Slice:
        """Read a part of one dense tensor, as in `file.slice("model", "fc.weight")[:128]`.

        Args:
            *keys: The path to the tensor.
            device, framework: As for `tsf.load`.

        Returns:
            An object with a `shape`. Indexing it with integers, slices and `...`, or with a list
            of rows, reads just those elements.
        """
        tensor = self._of_rank(keys)
        if not isinstance(tensor, LazyTensor):
            raise Mismatch(f"In {self.path}, {show(keys)} is not a dense tensor.")
        return Slice(tensor, partial(ReadPlan, self.path, self._verify, device, framework))

    def verify(self) -> None:
        """Check every byte of this file and of the files that it refers to."""
        self._files.verify()
        if self._files.folder is not None:
            self._files.folder.verify()
        sparse = (found for found in tree.walk(self._tree) if type(found[1]) is Sparse)
        for path, tensor in {found[1].stored_pattern: found for found in sparse}.values():
            from .format.sparse import problem_in_file

            if problem := problem_in_file(tensor):
                raise FormatViolation(f"in {show(path)}, {problem}").in_file(self.path)

    def _find(self, keys: KeyPath) -> Any:
        return tree.subtree(self._tree, keys, self.path)

    def _of_rank(self, keys: KeyPath) -> Any:
        """The subtree with this rank's own tensors, where the ranks' replicas differed."""
        if (replicas := self._files.root.manifest.replicas) is None or self._is_view:
            return self._find(keys)
        if (rank := self._rank or rank_in_job()) not in self._trees:
            self._trees[rank] = self._files.tree_of_rank(*rank)
        found = tree.subtree(self._trees[rank], keys, self.path)
        has_others = replicas.world_size != rank[1] and not self._has_warned
        if has_others and (paths := self._files.differing_in(found)):
            self._has_warned = True
            warn(
                f"{self.path} was saved on {replicas.world_size} ranks, which differed in "
                f"{some([show((*keys, *path)) for path in paths], 3)}. This job has {rank[1]}, so "
                "it gets those of rank 0."
            )
        return found


def show_only(file: File, view: Any) -> None:
    """Make an open file stand for another tree of its tensors, which is the same on all ranks."""
    file._tree, file._is_view = view, True


def lazy_of_rank(file: File, *keys: Any) -> Any:
    """What `File.load` would read."""
    return file._of_rank(keys)


def restoring_to(file: File, device: Any) -> File:
    """The same open file, whose restores put what was on an accelerator on this device."""
    same = copy.copy(file)
    same._accelerator = device
    return same


def load_with_classes(file: File, *keys: Any, device: Any = None, as_saved: bool = False) -> Any:
    """`File.load`, which also makes the classes that were declared safe for `torch.load`.

    With `as_saved`, tensors go where a restore would put them.
    """
    options = {"verify": file._verify, "device": device, "offered": offered_by([])}
    accelerator = partial(device_for, (), file._accelerator) if as_saved else None
    return load_tree(file._of_rank(keys), file.path, accelerator, **options)


@gc_pause.paused
def load_into_if_intact(file: File, target: Any, *keys: Any, strict: bool) -> None:
    """`File.load_into` for a caller who goes on after damage, which leaves the target unchanged."""
    fill(file, target, keys, strict, verify_first=True)


def fill(
    file: File,
    target: Any,
    keys: KeyPath,
    strict: bool,
    adaptation: Adaptation | None = None,
    *,
    verify_first: bool = False,
) -> LoadReport:
    # The older file that would take this one's place may lack what this one has filled.
    options: Any = {"verify_first": verify_first or (file._has_fallback and not strict)}
    options |= {"strict": strict, "verify": file._verify, "device": file._accelerator}
    options |= {"path": keys, "rank": file._rank, "adaptation": adaptation}
    return restore(target, file._of_rank(keys), file.path, **options)


def folder_files(file: File | None) -> FolderFiles | None:
    """The files that a trainer's own code wrote for this snapshot, if it has any."""
    return None if file is None or file.version is None else file._files.folder


def digest_of(file: File) -> bytes:
    return file._files.root.digest


def needed_files(file: File) -> list[str]:
    """The locations at which reading its tensors may look for other files."""
    files, base = file._files, file._files.root.manifest.base
    found = [*files.locations, *([base.location] if base and base.location else [])]
    if files.folder is not None:
        record = files.folder.record
        for folder in (record.aside, record.location):
            found += (posixpath.join(folder, name) for name in record.files)
    return found


def open_file(
    store: Store, path: str, verify: bool = True, rank: tuple[int, int] | None = None
) -> File:
    """One of a directory's files, which an older one stands in for if it is damaged."""
    return File(FileSet.open(store, path), verify, rank, has_fallback=True)
