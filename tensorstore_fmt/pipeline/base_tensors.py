"""A base that is no whole `.tsf` file, as data with addresses: its tensors, ordered by name."""

from bisect import bisect_right
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from itertools import accumulate
from typing import Any

import msgpack
from xxhash import xxh3_128

from ..format.descriptors import BaseRanges, aligned
from ..format.header import HEADER_BYTES
from ..format.tensors import LazyTensor, blocks
from ..format.tree import distinct_tensors, name_of, tensors
from ..runtime.memory import Scratch
from ..runtime.threads import check_cancelled, cores, map_on_threads
from ..storage import Reader


class BaseTensors:
    """An open checkpoint of any kind, which reads as a `ChunkReader` does when that is a base."""

    def __init__(
        self, tree: Any, reader: Reader, file_digest: bytes | None, opened: ExitStack
    ) -> None:
        """`file_digest` is that of a `.tsf` file. This takes over what `opened` would close."""
        self.reader, self.file_digest = reader, file_digest
        found = sorted(tensors(tree), key=lambda one: name_of(one[0], "."))
        self.paths = [tuple(name_of((key,)) for key in path) for path, _ in found]
        self.tensors = [tensor for _, tensor in found]
        sizes = (aligned(tensor.nbytes) for tensor in self.tensors)
        self.addresses = list(accumulate(sizes, initial=HEADER_BYTES))
        self.end = self.addresses[-1]
        self.close: Callable[[], None] = opened.pop_all().close

    @property
    def digest(self) -> bytes:
        return self.file_digest or self.content_digest

    @cached_property
    def content_digest(self) -> bytes:
        """It is the same in every format, and takes a pass over all the tensors."""
        distinct = distinct_tensors(self.tensors)
        found = map_on_threads(_digest_of, distinct, min(max(cores(), 2), 8))
        digests = {tensor.identity: digest for tensor, digest in zip(distinct, found, strict=True)}
        rows = [
            (".".join(path), tensor.dims, tensor.data_type, digests[tensor.identity])
            for path, tensor in zip(self.paths, self.tensors, strict=True)
        ]
        return xxh3_128(msgpack.packb(rows)).digest()

    def gather(self, ranges: BaseRanges, length: int, verify: bool, scratch: Scratch) -> memoryview:
        """These ranges of its data, with zeros between them."""
        out, filled = scratch.get("base", length), 0
        for at, address, count in ranges:
            number, end = bisect_right(self.addresses, address) - 1, address + count
            while (start := max(self.addresses[number], address)) < end:
                tensor, skipped = self.tensors[number], start - self.addresses[number]
                if (taken := min(tensor.nbytes - skipped, end - start)) > 0:
                    first = at + start - address
                    out[filled:first] = bytes(first - filled)
                    tensor.read(skipped, out[first : (filled := first + taken)])
                number += 1
        out[filled:] = bytes(length - filled)
        return out


def _digest_of(tensor: LazyTensor) -> bytes:
    running = xxh3_128()
    for block in blocks(tensor):
        check_cancelled()
        running.update(block)
    return running.digest()
