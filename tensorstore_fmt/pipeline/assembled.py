"""A lazy tensor that is put together from other lazy tensors, as another format's shards are."""

from collections.abc import Iterator, Sequence

from ..format import boxes
from ..format.descriptors import CHUNK_BYTES, ScalarType
from ..format.tensors import PLAIN, Contiguous, LazyTensor, LiveTensor
from ..runtime.memory import Scratch
from .reader import Sink
from .stored import Place, extents_at

Block = tuple[LazyTensor, int, int, Sink, int]
"""(tensor, first byte, byte count, where they go, at which byte of it)."""


class AssembledTensor(LazyTensor):
    """Its shards hold each element once. They must take reads of any length in little memory."""

    __slots__ = ("_shards", "_spans")

    def __init__(
        self,
        dims: tuple[int, ...],
        data_type: ScalarType,
        shards: Sequence[tuple[boxes.Box, LazyTensor]],
    ) -> None:
        import numpy as np

        self.dims, self.data_type, self.options = dims, data_type, PLAIN
        self.nbytes, self.identity = sum(shard.nbytes for _, shard in shards), object()
        spans = (boxes.span(dims, cell) for cell, _ in shards)
        self._shards, self._spans = shards, np.array([(span.start, span.stop) for span in spans])

    def shards_in(self, selection: boxes.Box | None) -> Sequence[tuple[boxes.Box, LazyTensor]]:
        """At least those that the selection meets."""
        if selection is None or len(self._shards) < 2 or not all(selection):
            return self._shards
        span, (starts, stops) = boxes.span(self.dims, selection), self._spans.T
        return [self._shards[n] for n in ((starts < span.stop) & (stops > span.start)).nonzero()[0]]

    def read(self, start: int, out: memoryview) -> None:
        scratch = Scratch()
        for box, part in boxes.cover_bytes(self.dims, self.data_type.itemsize, start, out):
            for block in blocks_of(self, Contiguous(boxes.shape(box), self.data_type, part), box):
                read_block(block, scratch)


def blocks_of(
    tensor: LazyTensor, target: LiveTensor, selection: boxes.Box | None
) -> Iterator[Block]:
    """The reads that fill `target` with the selection, or with the whole tensor."""
    shards = tensor.shards_in(selection) if type(tensor) is AssembledTensor else [(None, tensor)]
    for cell, shard in shards:
        place = Place("", 0, shard.descriptor)
        for start, count, sink, at in extents_at(place, cell, target, selection):
            assert sink is not None
            # A shard that is read in one piece can take its checksum in the same pass.
            step = count if cell is not None and type(sink) is Contiguous else CHUNK_BYTES
            for done in range(0, count, step):
                yield shard, start + done, min(step, count - done), sink, at + done


def read_block(block: Block, scratch: Scratch) -> None:
    tensor, start, count, sink, at = block
    if type(sink) is Contiguous:
        tensor.read(start, sink.memory[at : at + count])
    else:
        tensor.read(start, data := scratch.get("block", CHUNK_BYTES)[:count])
        sink.write(at, data)
