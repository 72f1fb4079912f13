"""What the loader knows of Hugging Face's streams. Nothing here imports `datasets`."""

import sys
from collections.abc import Iterator
from typing import Any

from loops.runtime.reachable import children

_WRAPPERS_SEARCHED = 3


def is_stream(value: object) -> bool:
    module = sys.modules.get("datasets.iterable_dataset")
    return module is not None and isinstance(value, module.IterableDataset)


def is_split_by_node(value: Any) -> bool:
    return is_stream(value) and value._distributed is not None


def is_unshuffled(value: Any) -> bool:
    return is_stream(value) and not any(_shuffles(value._ex_iterable))


def keep_shuffle_buffers(dataset: object) -> None:
    """Have the state of each stream in a dataset, or in its wrappers, cover its shuffle buffers."""
    streams = _streams_in(dataset, _WRAPPERS_SEARCHED) if "datasets" in sys.modules else ()
    for stream in streams:
        if shuffles := list(_shuffles(stream._ex_iterable)):
            from loops.data.shuffle_buffer import make_resumable

            make_resumable(shuffles)


def _streams_in(value: object, depth: int) -> Iterator[Any]:
    if is_stream(value):
        yield value
    elif depth:
        for _, part in children(value):
            yield from _streams_in(part, depth - 1)


def _shuffles(stage: Any) -> Iterator[Any]:
    if hasattr(stage, "buffer_size"):
        yield stage
    inner = getattr(stage, "ex_iterable", None)
    for source in getattr(stage, "ex_iterables", ()) if inner is None else [inner]:
        yield from _shuffles(source)
