"""Cutting tensors into chunks. A large tensor has its own, and small ones share."""

from dataclasses import dataclass, field

from ..format.descriptors import ALIGNMENT, CHUNK_BYTES, OWNS_ITS_CHUNKS, aligned
from ..format.tensors import Contiguous, Source
from ..runtime import core

PADDING = bytes(ALIGNMENT)


@dataclass(slots=True)
class ChunkPlan:
    """What one chunk is made of."""

    length: int = 0
    pieces: list[tuple[Source, int, int]] = field(default_factory=list)
    """(tensor, first byte, byte count) for each piece, which is then padded to 64 bytes."""

    @property
    def is_one_piece(self) -> bool:
        """Whether it is one of a tensor's chunks, whose digest has this chunk's checksum in it."""
        return self.pieces[0][2] == self.length >= core.SHORTEST

    def gather(self, out: memoryview) -> memoryview:
        """Copy the chunk's bytes to the start of `out`."""
        at = 0
        for source, start, count in self.pieces:
            end, padded = at + count, at + aligned(count)
            if type(source) is Contiguous and count == source.nbytes < 4096:
                out[at:end] = source.memory
            else:
                source.read(start, out[at:end])
            out[end:padded] = PADDING[: padded - end]
            at = padded
        return out[:at]


def plan_chunks(sources: list[Source]) -> list[ChunkPlan]:
    plans: list[ChunkPlan] = []
    shared = None
    for source in sources:
        size = source.nbytes
        if size >= OWNS_ITS_CHUNKS:
            shared = None
            for start in range(0, size, CHUNK_BYTES):
                count = min(CHUNK_BYTES, size - start)
                plans.append(ChunkPlan(aligned(count), [(source, start, count)]))
        elif size:
            if shared is None or shared.length + size > CHUNK_BYTES:
                shared = ChunkPlan()
                plans.append(shared)
            shared.pieces.append((source, 0, size))
            shared.length += aligned(size)
    return plans
