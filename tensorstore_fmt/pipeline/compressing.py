"""Compressing one chunk, by itself or as its differences from a base."""

from collections import Counter

from ..format import codecs, differences
from ..format.descriptors import DIFFERENCES, EXPONENTS, Chunk, Compress, ScalarType
from ..format.tensors import bytes_of
from ..runtime import core, memory
from ..runtime.memory import Scratch
from .bases import Base
from .cutting import ChunkPlan

# Differences take longer to read, so they must be smaller than this share of the chunk alone.
_WORTH_A_BASE = 0.97


def compress_chunk(
    compress: Compress, base: Base | None, plan: ChunkPlan, out: memoryview, scratch: Scratch
) -> Chunk:
    """Put the chunk's stored bytes at the start of `out`, where the fast codec writes by itself."""
    source, start, count = plan.pieces[0]
    data_type = source.data_type if len(plan.pieces) == 1 else _most_common_type(plan)
    # Splitting into planes makes the copy, unless there is only one plane.
    if (width := codecs.WIDTHS[data_type]) > 1 and count == plan.length:
        data = bytes_of(source, start, count, scratch)
    else:
        data = plan.gather(scratch.get("gathered", plan.length))
    scratch.lend("encoded", out)
    codec, parts = codecs.encode(data, data_type, compress, scratch)
    if ranges := base.ranges(plan.pieces) if base and parts else ():
        assert base is not None
        before = base.file.gather(ranges, plan.length, True, scratch.part(-1))
        changes = differences.encode(data, before, width, scratch.part(-2))
        if len(changes) < _WORTH_A_BASE * sum(map(len, parts)):
            codec, parts = DIFFERENCES, [changes]
    end = 0
    for part in [memoryview(one) for one in parts]:
        if codec != EXPONENTS or part.obj is not out.obj:
            memory.copy(out[end : end + len(part)], part)
        end += len(part)
    ranges = ranges if codec == DIFFERENCES else ()
    return Chunk(plan.length, end, codec, core.checksum(out[:end]), ranges)


def _most_common_type(plan: ChunkPlan) -> ScalarType:
    sizes: Counter[ScalarType] = Counter()
    for source, _, count in plan.pieces:
        sizes[source.data_type] += count
    return sizes.most_common(1)[0][0]
