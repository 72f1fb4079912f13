"""What the loader knows of Hugging Face's streams. Nothing here imports `datasets`."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from loops.runtime.reachable import children

_WRAPPERS_SEARCHED = 3


def is_stream(value: object) -> bool:
    module = sys.modules.get("datasets.iterable_dataset")
    return module is not None and isinstance(value, module.IterableDataset)


def is_table(value: object) -> bool:
    module = sys.modules.get("datasets.arrow_dataset")
    return module is not None and isinstance(value, module.Dataset)


def is_split_by_node(value: Any) -> bool:
    return is_stream(value) and value._distributed is not None


def must_keep_its_epoch(dataset: Any) -> bool:
    """Whether `set_epoch` would do more to a dataset than to shuffle it anew.

    It reorders even a stream that asks for no shuffling, and it changes which rows are in a part
    that is chosen by position, so that held-out rows would be trained on.
    """
    if is_stream(dataset) and not any(_shuffles(dataset._ex_iterable)):
        return True
    return any(map(_chooses_by_position, _stages_in(dataset)))


def _chooses_by_position(stage: Any) -> bool:
    if type(stage).__name__ not in ("TakeExamplesIterable", "SkipExamplesIterable"):
        return bool(getattr(stage, "with_indices", False))
    # These two hold the order of the shards, but not what is drawn before them.
    draws = any(hasattr(one, "generator") for one in stages(stage))
    return draws or not getattr(stage, "block_sources_order_when_shuffling", False)


def draws_at_random(dataset: object) -> bool:
    return any(hasattr(stage, "generator") for stage in _stages_in(dataset))


def has_no_seed(dataset: object) -> bool:
    """Without a seed, numpy takes 128 bits from the system."""
    bits = (one.generator.bit_generator for one in _stages_in(dataset) if hasattr(one, "generator"))
    entropies = (getattr(one.seed_seq, "entropy", None) for one in bits)
    return any(isinstance(one, int) and one.bit_length() > 96 for one in entropies)


def keep_shuffle_buffers(dataset: object) -> None:
    """Have the state of each stream in a dataset, or in its wrappers, cover its shuffle buffers."""
    for stream in _streams_in(dataset):
        if shuffles := list(_shuffles(stream._ex_iterable)):
            from loops.data.shuffle_buffer import make_resumable

            make_resumable(shuffles)


def accept_a_workers_state(dataset: object) -> None:
    """Let this worker's copy of each stream load a state that has fewer shards than the stream.

    `datasets` loads it into the whole stream, where that fails, and then into the worker's part.
    """
    for stream in _streams_in(dataset):
        if hasattr(stream, "_prepare_ex_iterable_for_iteration"):
            stream._prepare_ex_iterable_for_iteration = partial(_prepared, stream)


def _prepared(stream: Any, *arguments: Any, **options: Any) -> Any:
    prepare = partial(
        type(stream)._prepare_ex_iterable_for_iteration, stream, *arguments, **options
    )
    try:
        return prepare()
    except IndexError:
        state, stream._starting_state_dict = stream._starting_state_dict, None
        try:
            return prepare()
        finally:
            stream._starting_state_dict = state


def _streams_in(value: object, depth: int = _WRAPPERS_SEARCHED) -> Iterator[Any]:
    if is_stream(value):
        yield value
    elif depth and "datasets" in sys.modules:
        for _, part in children(value):
            yield from _streams_in(part, depth - 1)


def _stages_in(dataset: object) -> Iterator[Any]:
    return (one for stream in _streams_in(dataset) for one in stages(stream._ex_iterable))


def _shuffles(stage: Any) -> Iterator[Any]:
    return (one for one in stages(stage) if hasattr(one, "buffer_size"))


def stages(stage: Any) -> Iterator[Any]:
    """A stage of a stream, and all that it reads from."""
    yield stage
    inner = getattr(stage, "ex_iterable", None)
    for source in getattr(stage, "ex_iterables", ()) if inner is None else [inner]:
        yield from stages(source)
