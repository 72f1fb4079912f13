"""Copying a state aside for a background save, and noticing a change while that goes on."""

from collections.abc import Iterable
from typing import Any

from ..format.descriptors import CHUNK_BYTES, OWNS_ITS_CHUNKS, aligned
from ..format.header import HEADER_BYTES
from ..format.tensors import Contiguous, Reference, Source, Staged, in_batches, read_and_hash
from ..frameworks import is_dtensor, local_shard
from ..runtime import memory
from ..runtime.threads import OrderedPool, cores
from .coordinator import Sources

_BATCH_BYTES = 4 << 20
_SAMPLES = 8

Copies = list[tuple[Source, Contiguous]]


class StagingBuffer:
    """Memory that is kept from save to save, because page faults cost more than the copy."""

    def __init__(self, *, shared: bool = False) -> None:
        """A shared buffer serves one directory after another, and outlives each."""
        self._shared = shared
        self._memory = memoryview(b"")
        self._pinned = False

    def assign(self, sources: Sources) -> tuple[Sources, Copies]:
        """The same tensors in this buffer, and the copies that will put their bytes there.

        They lie as they will in a file, so that a disk can take them from here.
        """
        live = {n: source for n, source in enumerate(sources) if not isinstance(source, Reference)}
        size = HEADER_BYTES + sum(aligned(source.nbytes) for source in live.values())
        if size > len(self._memory):
            self._memory, self._pinned = memoryview(b""), False
            # The margin is never touched, and saves a new start when the state grows a little.
            self._memory = memory.allocate(size + size // 16)
        staged, copies, at = list(sources), [], HEADER_BYTES
        for position, source in live.items():
            if not self._pinned and source.copies is not None:
                source.copies.pin(self._memory)
                self._pinned = True
            place = Contiguous(source.dims, source.data_type, self._memory[at : at + source.nbytes])
            place.staged = Staged(self._memory, at, {})
            staged[position] = place
            copies.append((source, place))
            at += aligned(source.nbytes)
        return staged, copies

    def release(self) -> None:
        if not self._shared:
            self._memory, self._pinned = memoryview(b""), False


def copy(copies: Copies) -> None:
    """Devices copy on their side streams while the host's tensors are copied on threads.

    The threads hash a large tensor's chunks as they copy them, which costs no time.
    """
    devices, on_host = set(), []
    try:
        for number, (source, place) in enumerate(copies):
            if source.copies is not None:
                devices.add(source.copies)
                source.copies.begin_read(source, place.memory)
            else:
                on_host.append((number, source))
        batches = in_batches(on_host, _BATCH_BYTES)

        def copy_batch(batch: int, scratch: memory.Scratch) -> None:
            for number, source, start, count in batches[batch]:
                place = copies[number][1]
                if place.staged is None or source.nbytes < OWNS_ITS_CHUNKS:
                    source.read(start, place.memory[start : start + count])
                    continue
                for at in range(start, start + count, CHUNK_BYTES):
                    out = place.memory[at : at + CHUNK_BYTES]
                    place.staged.digests[at] = read_and_hash(source, at, out, streaming=True)

        OrderedPool(len(batches), min(cores(), 8)).run(copy_batch)
    finally:
        for device in devices:
            device.finish()


def private_copy(source: Source) -> Source:
    place = memoryview(bytearray(source.nbytes))
    for start in range(0, source.nbytes, _BATCH_BYTES):
        source.read(start, place[start : start + _BATCH_BYTES])
    return Contiguous(source.dims, source.data_type, place)


class MutationGuard:
    """Notices a change to tensors that their owner has promised to leave alone for a while.

    Fused kernels and `.data` bypass torch's version counter. So for a tensor on the host, a few of
    its bytes are compared too.
    """

    def __init__(self, tensors: Iterable[Any]) -> None:
        # Other devices cannot be read from one thread while another computes on them.
        tensors = [tensor for tensor in tensors if tensor.is_cpu or tensor.is_cuda]
        tensors += [local_shard(tensor) for tensor in tensors if is_dtensor(tensor)]
        # An alias keeps the memory alive even if the tensor's `.data` is replaced.
        self._watched = [(t.detach(), t._version) for t in tensors if not t.is_sparse]
        self._addresses = {t.data_ptr() for t in tensors if not (t.is_sparse or t.is_sparse_csr)}
        self._samples: list[tuple[memoryview, bytes]] = []

    def watch(self, source: Source) -> bool:
        """Whether the source is one of the tensors. If so, its present bytes are noted."""
        if not hasattr(source.owner, "data_ptr") or source.owner.data_ptr() not in self._addresses:
            return False
        if type(source) is Contiguous:
            sample = source.memory[:: source.nbytes // _SAMPLES | 1]
            self._samples.append((sample, sample.tobytes()))
        return True

    def untouched(self) -> bool:
        return all(tensor._version == version for tensor, version in self._watched) and all(
            sample.tobytes() == before for sample, before in self._samples
        )
