"""Copying a state aside for a background save, and the checksums that prove a late copy."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from xxhash import xxh3_128_digest

from ..format.descriptors import CHUNK_BYTES, OWNS_ITS_CHUNKS, aligned
from ..format.header import HEADER_BYTES
from ..format.tensors import (
    Contiguous,
    DeviceCopies,
    Reference,
    Source,
    Staged,
    in_batches,
    read_and_hash,
)
from ..frameworks import local_shard
from ..frameworks.folding import OWN_FOLD_BYTES, fold_on_host
from ..runtime import memory
from ..runtime.headroom import has_room_for
from ..runtime.threads import OrderedPool, cores
from .coordinator import Sources
from .incremental import content_hashes

_BATCH_BYTES = 4 << 20
_FOREGROUND_BYTES = 64 << 20

Copies = list[tuple[Source, Contiguous]]


class StagingBuffer:
    """Memory that is kept from save to save, because page faults cost more than the copy."""

    _memory, _pinned = memoryview(b""), False

    def reserve(self, sources: Sources) -> bool:
        """Make room for these tensors. False if that would come too near a limit on memory."""
        live = (source for source in sources if not isinstance(source, Reference))
        size = HEADER_BYTES + sum(aligned(source.nbytes) for source in live)
        if size > len(self._memory):
            self.release()
            # The margin is never touched, and saves a new start when the state grows a little.
            if has_room_for(size + size // 16):
                with suppress(OSError, MemoryError):
                    self._memory = memory.allocate(size + size // 16)
        return size <= len(self._memory)

    def assign(self, sources: Sources) -> tuple[Sources, Copies]:
        """The same tensors in the reserved memory, and the copies that will put their bytes there.

        They lie as they will in a file, so that a disk can take them from here.
        """
        live = {n: source for n, source in enumerate(sources) if not isinstance(source, Reference)}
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

    def with_small_ones_copied(self, sources: Sources) -> Sources:
        """For a save in the foreground, which would wait for each tensor on a device by itself."""
        room, small = max(_FOREGROUND_BYTES, len(self._memory)) - HEADER_BYTES, {}
        on_devices = [(n, one) for n, one in enumerate(sources) if getattr(one, "copies", None)]
        for position, source in sorted(on_devices, key=lambda pair: pair[1].nbytes):
            if (room := room - aligned(source.nbytes)) >= 0:
                small[position] = source
        small = dict(sorted(small.items()))
        if not (small and self.reserve(list(small.values()))):
            return sources
        staged, copies = self.assign(list(small.values()))
        copy(copies)
        return list((dict(enumerate(sources)) | dict(zip(small, staged, strict=True))).values())

    def release(self) -> None:
        self._memory, self._pinned = memoryview(b""), False


def copy(copies: Copies) -> None:
    copy_and_fold(copies, ())


def copy_and_fold(copies: Copies, checked: Iterable[Source]) -> dict[int, bytes]:
    """Devices copy on their side streams while the host's tensors are copied on threads.

    The threads hash a large tensor's chunks as they copy them, which costs no time. The result has
    the fold of each of `checked` that is on a device, by its id. Each device is waited for once.
    """
    devices: defaultdict[DeviceCopies, dict[int, Source]] = defaultdict(dict)
    on_host, folds = [], dict[int, bytes]()
    for source in checked:
        if source.copies is not None:
            devices[source.copies][id(source)] = source
    try:
        for number, (source, place) in enumerate(copies):
            if source.copies is not None:
                devices.setdefault(source.copies, {})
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
        for device, own in list(devices.items()):
            if own:
                folds |= zip(own, device.folds(list(own.values())), strict=True)
                del devices[device]
    finally:
        for device in devices:
            device.finish()
    return folds


def private_copy(source: Source, folds: Mapping[int, bytes]) -> Source:
    place = memoryview(bytearray(source.nbytes))
    if source.nbytes < OWN_FOLD_BYTES and id(source) in folds:
        place[:] = folds[id(source)]
    else:
        for start in range(0, source.nbytes, _BATCH_BYTES):
            source.read(start, place[start : start + _BATCH_BYTES])
    return Contiguous(source.dims, source.data_type, place)


def have_their_folds(copies: Copies, folds: Mapping[int, bytes]) -> bool:
    return all(fold_on_host(place.memory) == folds[id(source)] for source, place in copies)


def checksums(
    sources: Mapping[int, Source], folds: Mapping[int, bytes] | None = None
) -> dict[int, bytes]:
    """What tells whether a tensor has changed, or equals another. Each is read where it lies."""
    folds = copy_and_fold([], sources.values()) if folds is None else folds
    found = content_hashes({n: one for n, one in sources.items() if one.copies is None})
    return found | {n: xxh3_128_digest(folds[id(one)]) for n, one in sources.items() if one.copies}


def tensor_checksums(tensors: Iterable[Any]) -> list[bytes]:
    """`checksums` for torch's dense tensors."""
    from ..frameworks.torch import as_live

    return [one for _, one in sorted(checksums(dict(enumerate(map(as_live, tensors)))).items())]


def on_devices_among(tensors: Iterable[Any], copies: Copies) -> Copies:
    """The copies of these tensors that may go on beside the caller.

    On the host, the checksum that such a copy needs takes nearly as long as the copy itself.
    """
    on_devices = [one for one in copies if one[0].copies is not None]
    shards = map(local_shard, tensors) if on_devices else ()
    addresses = {one.data_ptr() for one in shards if not (one.is_sparse or one.is_sparse_csr)}
    return [one for one in on_devices if one[0].owner.data_ptr() in addresses]


def address_of(source: Any) -> int:
    """Where the live tensor of a source lies, or 0 if it is none of torch's."""
    address = getattr(getattr(source, "owner", None), "data_ptr", None)
    return 0 if address is None else int(address())


def as_tensor(source: Any) -> Any:
    """A torch tensor with the bytes of a source, which may be a copy in the buffer."""
    from ..frameworks.torch import as_flat

    return as_flat(source.memory, source.data_type) if type(source) is Contiguous else source.owner
