"""What tells one run's data from another's, and stays the same when a job is started again.

To miss a difference costs little, but a job whose data seems to change never finishes. So only
what is plainly data counts, and each piece has a name of its own, which is left out in doubt.
"""

import inspect
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from loops.data import hugging_face
from loops.data.holders import changed_in
from loops.data.loader import ResumableLoader
from loops.data.passes import Passes
from loops.data.probing import LARGEST_UNDONE, steady_parts
from loops.data.source import length_of, samplers_of
from loops.data.summary import file_name, is_arrow, spread, summary
from loops.runtime.digests import digest
from loops.runtime.libraries import closure_of
from loops.runtime.reachable import children, step_to
from tensorstore_fmt.internal import is_generator

_INDICES_SORTED, _FILES_SORTED, _SHARDS_SORTED = 1 << 16, 4096, 64
_FILES_MEASURED, _PARTS, _DEPTH, _OBJECTS = 4, 16, 5, 64

_NO_DATA = re.compile(
    r"cache|buffer|scratch|worker|transform|augment"
    r"|(\b|_)(te?mp|logs?|secret|password|ranks?|devices?|hosts?|state|epoch)(\b|_)",
    re.IGNORECASE,
)
_CHOOSES = re.compile(r"_?(fold|fold_?(id|idx|index)|split|subset|lang|language)")
_COUNTS_RANKS = ("world_size", "num_replicas", "num_processes")
_PLAIN_ITERATORS: tuple[Any, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))


def fingerprint_of(data: object) -> dict[str, str]:
    """Short texts that stand for a dataset, a loader, or a list or dict of them.

    Compare two on the names that both have. A name that begins with "order" is for what decides
    only the order of the samples. Taking it changes nothing, and never reads from a stream.
    """
    found = _Fingerprint()
    found.add(data, "")
    return found.texts


class _Fingerprint:
    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        self._seen: dict[int, object] = {}

    def add(self, data: Any, path: str) -> None:
        with suppress(Exception):  # Data that raises gives less evidence.
            self._add(data, path)

    def _put(self, name: str, path: str, text: object) -> None:
        self.texts[f"{name} of {path.lstrip('.')}" if path else name] = str(text)

    def _add(self, data: Any, path: str) -> None:
        if isinstance(data, ResumableLoader | Passes):
            self._add(data.data, path)
        elif type(data).__name__ == "CombinedLoader":
            self._add(data.iterables, path)
        elif isinstance(data, DataLoader):
            for sampler in samplers_of(data):
                if isinstance(sampler, torch.utils.data.SubsetRandomSampler):
                    self._add_split(sampler.indices, len(data.dataset), path)  # type: ignore[arg-type]
            self._add_tokenizer(data.collate_fn, f"{path}.collate_fn")
            self._add(data.dataset, path)
        elif type(data).__name__ == "IterableDatasetShard":
            self._add(data.dataset, path)
        elif _holds_sources(data):
            for index, (key, part) in enumerate(children(data, _PARTS)):
                self.add(part, path + step_to(key, index) * (len(data) > 1))
        elif hugging_face.is_stream(data):
            self._add_stages(data, path)
        elif _is_indexed(data):
            self._put("length", path, len(data))
            self._add_indexed(data, path)
        else:
            self._add_held(data, path, None, _DEPTH)

    def _add_indexed(self, data: Any, path: str) -> None:
        if type(data) is Subset:
            self._add_split(data.indices, len(data.dataset), path)  # type: ignore[arg-type]
            self.add(data.dataset, f"{path}.dataset")
        elif type(data) is torch.utils.data.ConcatDataset:
            self.add(data.datasets, f"{path}.datasets")
        elif hugging_face.is_table(data):
            if data._indices is not None:
                rows = data._indices
                is_short = len(rows) <= _INDICES_SORTED
                self._add_split(
                    rows.column(0).to_numpy() if is_short else rows, len(data.data), path
                )
            self._put("samples", path, summary(data.data))
            self._add_tokenizer(data._format_kwargs, path)
        elif type(data) is TensorDataset:
            self._put("samples", path, summary([summary(one) for one in data.tensors]))
        elif _is_column(data):
            self._put("samples", path, summary(data))
        elif not self._add_held(data, path, len(data), _DEPTH):
            for part, text in steady_parts(data).items():
                self._put("samples" + part, path, text)

    def _add_split(self, indices: Any, whole: int, path: str) -> None:
        """Without sorting them, indices that are as many as the samples are taken for a shuffle."""
        self._put("order", path, summary(indices))
        if len(indices) <= _INDICES_SORTED:
            numbers = indices.cpu() if isinstance(indices, torch.Tensor) else indices
            self._put("split", path, summary(np.sort(np.asarray(numbers))))
        elif len(indices) != whole:
            self._put("split", path, summary(indices))

    def _add_stages(self, stream: Any, path: str) -> None:
        """A stream of Hugging Face's has its files or tables in the stages that it begins with."""
        stages = list(hugging_face.stages(stream._ex_iterable))
        chosen = [
            (type(one).__name__[:4], getattr(one, "n", None))
            for one in stages
            if type(one).__name__.startswith(("Take", "Skip", "Filtered"))
        ]
        self._put("split", path, summary([chosen, stream.info.config_name, str(stream.split)]))
        shuffles = [one.generator for one in stages if hasattr(one, "generator")]
        self._put("order", path, f"{digest(shuffles):016x}")
        for number, stage in enumerate(one for one in stages if hasattr(one, "kwargs")):
            self._add_held(stage.kwargs, f"{path}.sources[{number}]", None, _DEPTH)
        for number, stage in enumerate(one for one in stages if hasattr(one, "fn_kwargs")):
            self._add_tokenizer([stage.function, stage.fn_kwargs], f"{path}.maps[{number}]")

    def _add_held(self, holder: Any, path: str, length: int | None, depth: int) -> bool:
        """Gives whether a dataset of this length is better not read. A stream's length is None."""
        if not depth or id(holder) in self._seen or len(self._seen) > _OBJECTS:
            return False
        self._seen[id(holder)] = holder
        held, is_enough = _held_by(holder), False
        if any(type(ranks := held.get(name)) is int and ranks > 1 for name in _COUNTS_RANKS):
            # It may hold only one rank's part.
            held = {name: one for name, one in held.items() if _is_source(one)}
        for name, value in held.items():
            step = f".{name}" if str(name).isidentifier() else f"[{summary(name)[:6]}]"
            with suppress(Exception):
                is_enough |= self._add_attribute(str(name), value, path + step, length, depth)
        return is_enough

    def _add_attribute(
        self, name: str, value: Any, path: str, length: int | None, depth: int
    ) -> bool:
        size = length_of(value) or 0
        if callable(value) and not _is_source(value):
            self._add_tokenizer(value, path)
        elif _NO_DATA.search(name):
            return size > LARGEST_UNDONE
        elif isinstance(value, str | int | os.PathLike) or is_generator(value):
            self._add_setting(name, value, path, is_stream=length is None)
        elif _is_source(value):
            if id(value) not in self._seen:
                self.add(value, path)
            return size == length
        elif _is_column(value) and not _is_record(value, length):
            if size < (length or 1):
                return False
            self._add_column(value, path, is_stream=length is None)
            return size == length or (isinstance(value, list) and size > LARGEST_UNDONE)
        elif isinstance(value, Iterable) and not isinstance(value, set | frozenset | bytes):
            return self._add_held(value, path, length, depth - 1)
        return False

    def _add_setting(self, name: str, value: Any, path: str, *, is_stream: bool) -> None:
        if _CHOOSES.fullmatch(name):
            self._put("split", path, summary(value))
        elif is_stream and name.endswith("seed"):
            self._put("order", path, summary(value))
        elif isinstance(value, str | os.PathLike) and (
            "://" in str(value) or os.path.isfile(value)
        ):
            self._add_column([value], path, is_stream=True)

    def _add_column(self, column: Any, path: str, *, is_stream: bool) -> None:
        count = len(column)
        if _is_blank(column):
            return
        first = None if is_arrow(column) or hasattr(column, "iloc") else column[0]
        is_short = isinstance(column, list | tuple) and count <= _FILES_SORTED
        are_files = is_short and file_name(first) is not None
        if _is_permutation(column):
            self._put("order", path, summary(column))
        elif not (are_files or (is_stream and isinstance(column, list))):
            self._put("samples", path, summary(column))
        else:
            self._put("order", path, summary(column))
            self._add_unordered(column, path, count)

    def _add_unordered(self, items: Sequence[Any], path: str, count: int) -> None:
        """Files come in any order from a folder, and a stream may shuffle its list."""
        if hugging_face.is_table(items[0]):
            self._put("length", path, sum(map(len, items)))
            path += f" in {count} shards"  # Their number often follows that of the workers.
        if isinstance(items[0], str | int | os.PathLike) and count <= _FILES_SORTED:
            named = sorted(((file_name(one) or one, one) for one in items), key=lambda one: one[0])
            self._put("samples", path, f"{digest([name for name, _ in named]):016x}")
            files = [named[at][1] for at in islice(spread(count), _FILES_MEASURED)]
            is_unique = len({name for name, _ in named}) == count
            if is_unique and all(type(one) is not int and os.path.isfile(one) for one in files):
                self._put("file sizes", path, summary(list(map(os.path.getsize, files))))
        elif count <= _SHARDS_SORTED:
            self._put("samples", path, summary(sorted(summary(one, count) for one in items)))
        else:
            self._put("length", path, count)

    def _add_tokenizer(self, holder: object, path: str) -> None:
        with suppress(Exception):
            for tokenizer in islice(_tokenizers_in(holder, 3), 1):
                ids = list(islice(spread(tokenizer.vocab_size), 256))
                self._put("tokenizer", path, f"{digest(tokenizer.convert_ids_to_tokens(ids)):016x}")


def _is_source(value: object) -> bool:
    kinds = (Dataset, DataLoader, ResumableLoader, Passes)
    return isinstance(value, kinds) or hugging_face.is_table(value) or hugging_face.is_stream(value)


def _holds_sources(value: object) -> bool:
    """Whether it is a list or a dict of datasets or loaders, and not one of samples."""
    first = [part for _, part in children(value, 1)] if isinstance(value, list | tuple) else []
    if isinstance(value, dict):
        return all(isinstance(key, str) for key in islice(value, 1))
    return any(_is_source(one) or isinstance(one, Iterator) for one in first)


def _is_indexed(value: object) -> bool:
    has_items = hasattr(type(value), "__getitem__") and not isinstance(value, IterableDataset)
    return has_items and length_of(value) is not None


def _is_column(value: object) -> bool:
    is_plain = isinstance(value, list | tuple | range | torch.Tensor | np.ndarray)
    return is_plain or is_arrow(value) or hasattr(type(value), "iloc")


def _is_record(value: Any, length: int | None) -> bool:
    """Whether it is a few columns or stages, and not a column itself."""
    if not isinstance(value, list | tuple) or not 0 < len(value) <= _PARTS or len(value) == length:
        return False
    if length is None:
        return isinstance(value[0], Dataset | DataLoader) or hugging_face.is_stream(value[0])
    return True


def _is_blank(column: Any) -> bool:
    """Whether its items are all alike, as in a table that training is still to fill."""
    if isinstance(column, torch.Tensor | np.ndarray | list) and len(column) > 1:
        items = [column[at] for at in islice(spread(len(column)), 8)]
        if len({summary(one, 1024) for one in items}) == 1:
            # Labels may be nearly all alike.
            return summary(column[:1024][1:]) == summary(column[:1024][:-1])
    return False


def _is_permutation(column: Any) -> bool:
    """Whether it seems to hold each number below its length once."""
    if not isinstance(column, list | torch.Tensor | np.ndarray) or getattr(column, "ndim", 1) != 1:
        return False
    first = column[:_FILES_SORTED]
    first = first if isinstance(first, list) else first.tolist()
    is_inside = all(type(one) is int and 0 <= one < len(column) for one in first)
    is_whole = len(first) == len(column) or first != sorted(first)
    return is_inside and is_whole and len(set(first)) == len(first)


def _held_by(holder: Any) -> Mapping[Any, Any]:
    if inspect.isgenerator(holder):
        is_new = inspect.getgeneratorstate(holder) == inspect.GEN_CREATED
        return inspect.getgeneratorlocals(holder) if is_new else {}
    if isinstance(holder, _PLAIN_ITERATORS):
        return {"items": holder.__reduce__()[1][0]}
    return {name: one for name, one in children(holder) if name not in changed_in(holder)}


def _tokenizers_in(value: Any, depth: int) -> Iterator[Any]:
    if hasattr(type(value), "convert_ids_to_tokens"):
        yield value
    elif depth and not (isinstance(value, type | torch.nn.Module) or inspect.ismodule(value)):
        parts = [part for _, part in children(value)]
        if isinstance(value, partial):
            parts = [value.func, *value.args, *value.keywords.values()]
        elif inspect.ismethod(value):
            parts = [value.__self__]
        elif inspect.isfunction(value):
            parts = list(closure_of(value).values())
            parts += map(value.__globals__.get, value.__code__.co_names)
        for part in parts:
            yield from _tokenizers_in(part, depth - 1)
