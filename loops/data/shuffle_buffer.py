"""Hugging Face's shuffle buffer, with a state from which the buffer can be filled again.

The buffer works in rounds: it is filled up, permuted, and gives all but half of its size. So a
sample stays for another round with a chance of one in two, and the oldest in a buffer of n came
about log2(n) rounds ago. The state is that of the source and the generator at that round, and a
count of what was given since. A resume repeats those rounds, with stand-ins for what was in the
buffer before them, since all of that has left it by now.

That does not bound the time for nested shuffles, or for a wrapper that keeps leftover tokens
outside its state. `datasets` also finds its place in a shard by reading that from its start.
"""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from functools import cache
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import iterable_dataset as stages


def make_resumable(shuffles: Iterable[Any]) -> None:
    for stage in shuffles:
        if type(stage) is stages.BufferShuffledExamplesIterable and _shuffles_alike():
            stage.__class__ = ResumableShuffle


@cache
def _shuffles_alike() -> bool:
    """Another version of `datasets` may shuffle in another way, and then keeps its own."""
    source: Any = stages.ExamplesIterable(lambda: ((n, {}) for n in range(50)), {})
    kinds = stages.BufferShuffledExamplesIterable, ResumableShuffle
    stock, own = (list(kind(source, 7, np.random.default_rng(0))) for kind in kinds)
    return stock == own


def _staying_resumable(name: str) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        stage = getattr(super(ResumableShuffle, self), name)(*arguments, **options)
        stage.__class__ = ResumableShuffle
        return stage

    return method


class ResumableShuffle(stages.BufferShuffledExamplesIterable):  # type: ignore[misc]
    """It gives the same samples in the same order. Its state is the stock one, and one entry."""

    shift_rngs = _staying_resumable("shift_rngs")
    shuffle_data_sources = _staying_resumable("shuffle_data_sources")
    shard_data_sources = _staying_resumable("shard_data_sources")
    reshard_data_sources = _staying_resumable("reshard_data_sources")
    load_state_dict = stages._BaseExamplesIterable.load_state_dict

    def _init_state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = super()._init_state_dict()
        self._entry = "shuffle_buffer"
        while self._entry in state:  # Two shuffles in a row share one dict.
            self._entry += "_"
        state[self._entry] = None
        return state

    def __iter__(self) -> Iterator[Any]:
        return self._shuffled(_Examples())

    def _iter_arrow(self) -> Iterator[Any]:
        return self._shuffled(_Tables())

    def _shuffled(self, buffer: "_Examples | _Tables") -> Iterator[Any]:
        state, generator, kept, repeated = self._state_dict, deepcopy(self.generator), 0, 0
        if state and state[self._entry]:
            start, repeated = state[self._entry]
            source_state, generator.bit_generator.state, kept = json.loads(start)
            self.ex_iterable.load_state_dict(source_state)
        source, given = buffer.read(self.ex_iterable), 0
        rounds = np.zeros(kept, dtype=int)
        """The round in which each sample in the buffer came."""
        starts: deque[tuple[int, int, str]] = deque()
        for number in count():
            starts.append((number, given, self._start(generator, len(rounds)) if state else ""))
            size = buffer.fill(source, len(rounds), self.buffer_size)
            if not size:
                return
            rounds = np.append(rounds, np.full(size - len(rounds), number))
            while starts[0][0] < rounds.min():
                starts.popleft()
            _, before, start = starts[0]
            order, is_last = generator.permutation(size), size < self.buffer_size
            leaving = size if is_last else size - self.buffer_size // 2
            for item in buffer.take(order, leaving):
                given += 1
                if given > repeated:
                    if state:
                        state[self._entry] = [start, given - before]
                    yield item
            if is_last:
                return
            rounds = rounds[order[leaving:]]

    def _start(self, generator: np.random.Generator, kept: int) -> str:
        """As text, since the stages above this one may copy its state for every sample."""
        entries = self.ex_iterable.state_dict().items()
        source = {name: value for name, value in entries if not name.startswith(self._entry)}
        return json.dumps(
            [source, generator.bit_generator.state, kept], default=lambda n: n.tolist()
        )


class _Examples:
    """A buffer of pairs of a key and a sample."""

    def __init__(self) -> None:
        self._held: list[Any] = []

    def read(self, source: Any) -> Any:
        return iter(source)

    def fill(self, source: Iterator[Any], kept: int, size: int) -> int:
        """Gives how many samples it holds then, of which `kept` are from the round before."""
        self._held += [None] * (kept - len(self._held))
        for item in source:
            self._held.append(item)
            if len(self._held) >= size:
                break
        return len(self._held)

    def take(self, order: Any, leaving: int) -> list[Any]:
        shuffled = [self._held[index] for index in order.tolist()]
        self._held = shuffled[leaving:]
        return shuffled[:leaving]


class _Tables:
    """A buffer of Arrow tables, which gives one table in each round."""

    def __init__(self) -> None:
        self._held: list[Any] = []
        self._key = None

    def read(self, source: Any) -> Any:
        return source.iter_arrow()

    def fill(self, source: Iterator[Any], kept: int, size: int) -> int:
        rows = kept
        for self._key, table in source:
            if kept and not self._held and len(table):
                self._held.append(table.take(np.zeros(kept, dtype=int)))
            self._held += [table] * bool(len(table))
            if (rows := rows + len(table)) >= size:
                break
        return rows

    def take(self, order: Any, leaving: int) -> list[Any]:
        shuffled = pa.concat_tables(self._held).take(order)
        self._held = [shuffled.slice(leaving)]
        return [(self._key, shuffled.slice(0, leaving))]
