"""Background saves: staging a copy of the state, and writing it while the caller goes on."""

import atexit
import ctypes
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..format.descriptors import aligned
from ..format.tensors import Contiguous, Reference, Source, in_batches
from ..frameworks import is_dtensor, local_shard
from ..runtime import memory
from ..runtime.threads import BackgroundThread, OrderedPool, cores
from .coordinator import Coordinator, Sources

_BATCH_BYTES = 4 << 20

Copies = list[tuple[Source, memoryview]]


class StagingBuffer:
    """Memory that is kept from save to save, because page faults cost more than the copy."""

    def __init__(self) -> None:
        self._memory = memoryview(b"")
        self._pinned = False

    def assign(self, sources: Sources) -> tuple[Sources, Copies]:
        """The same tensors in this buffer, and the copies that will put their bytes there."""
        live = {n: source for n, source in enumerate(sources) if not isinstance(source, Reference)}
        size = sum(aligned(source.nbytes) for source in live.values())
        if size > len(self._memory):
            self.release()
            # The margin is never touched, and saves a new start when the state grows a little.
            self._memory = memory.allocate(size + size // 16)
        staged, copies, at = list(sources), [], 0
        for position, source in live.items():
            if not self._pinned and source.copies is not None:
                source.copies.pin(self._memory)
                self._pinned = True
            place = self._memory[at : at + source.nbytes]
            staged[position] = Contiguous(source.dims, source.data_type, place)
            copies.append((source, place))
            at += aligned(source.nbytes)
        return staged, copies

    def release(self) -> None:
        self._memory, self._pinned = memoryview(b""), False


def copy(copies: Copies) -> None:
    """Devices copy on their side streams while the host's tensors are copied on threads."""
    devices, on_host = set(), []
    try:
        for number, (source, place) in enumerate(copies):
            if source.copies is not None:
                devices.add(source.copies)
                source.copies.begin_read(source, place)
            else:
                on_host.append((number, source))
        batches = in_batches(on_host, _BATCH_BYTES)

        def copy_batch(batch: int, scratch: memory.Scratch) -> None:
            for number, source, start, count in batches[batch]:
                source.read(start, copies[number][1][start : start + count])

        OrderedPool(len(batches), min(cores(), 8)).run(copy_batch)
    finally:
        for device in devices:
            device.finish()


class MutationGuard:
    """Notices a change to tensors that their owner has promised to leave alone for a while."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        tensors = list(tensors)
        tensors += [local_shard(tensor) for tensor in tensors if is_dtensor(tensor)]
        # An alias keeps the memory alive even if the tensor's `.data` is replaced.
        self._watched = [(t.detach(), t._version) for t in tensors if not t.is_sparse]
        self._addresses = {t.data_ptr() for t in tensors if not (t.is_sparse or t.is_sparse_csr)}

    def covers(self, source: Source) -> bool:
        return hasattr(source.owner, "data_ptr") and source.owner.data_ptr() in self._addresses

    def untouched(self) -> bool:
        return all(tensor._version == version for tensor, version in self._watched)


@dataclass(frozen=True)
class _Overlap:
    """A copy that goes on beside the caller, and the write that follows it."""

    thread: BackgroundThread
    guard: MutationGuard
    write: Callable[[], None]


class BackgroundSaves:
    """Runs at most one save at a time: first its copy and then its write, each on a thread."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._buffer = StagingBuffer()
        self._overlap: _Overlap | None = None
        self._writing: BackgroundThread | None = None
        self._error: BaseException | None = None

    def start(
        self, sources: Sources, overlap: Iterable[Any], write: Callable[[Sources], None]
    ) -> None:
        """Stage the sources, and then call `write` with the copies. Call `wait` first."""
        late: Copies = []
        found: list[tuple[Sources, MutationGuard]] = []

        def stage() -> bool:
            guard = MutationGuard(overlap)
            staged, copies = self._buffer.assign(sources)
            found.append((staged, guard))
            now: Copies = []
            for one in copies:
                (late if guard.covers(one[0]) else now).append(one)
            copy(now)
            return bool(late)

        overlaps = self._coordinator.any(stage)
        staged, guard = found.pop()
        _in_flight[self] = os.getpid()
        if overlaps:
            self._overlap = _Overlap(
                BackgroundThread(lambda: copy(late)), guard, partial(write, staged)
            )
        else:
            self._writing = BackgroundThread(partial(write, staged))

    def wait_for_copy(self) -> bool:
        """False if the copy was dropped. An error is kept for `wait`."""
        if (overlap := self._overlap) is None:
            return True
        overlap.thread.wait()
        self._overlap = None

        def touched() -> bool:
            overlap.thread.finish()
            # Only this thread can judge: torch moves a version after the change, not before it.
            return not overlap.guard.untouched()

        try:
            if self._coordinator.any(touched):
                return False
            self._writing = BackgroundThread(overlap.write)
        except Exception as error:
            self._error = error
        return True

    def wait(self) -> None:
        if not self.wait_for_copy():
            warnings.warn(
                "A checkpoint was dropped, because a tensor given as `overlap` changed before "
                "wait_for_copy() was called.",
                stacklevel=3,
            )
        error = self._error if self._writing is None else self._writing.wait()
        self._writing = self._error = None
        _in_flight.pop(self, None)
        if error is not None:
            error.add_note("This happened in a background save. Older checkpoints were kept.")
            raise error

    def close(self, after_error: bool = False) -> None:
        # If the write has begun, it has begun on all ranks and will end. But ranks that know
        # nothing of this error may never come to agree that the copy is done.
        if after_error and self._overlap is not None:
            self._coordinator.abort_soon()
        try:
            self.wait()
        finally:
            self._buffer.release()


_in_flight: dict[BackgroundSaves, int] = {}


def _fail_the_process() -> None:
    """Make the exit status 1, so that a scheduler does not take a lost checkpoint for a success.

    Python ignores errors at exit, and `os._exit` here would skip other libraries' exit handlers and
    the flushing of files. So the C library sets the status, once Python has done all that.
    """
    pointer = ctypes.c_void_p
    if register := memory.linux_call("__cxa_atexit", pointer, pointer, pointer):
        register(ctypes.cast(ctypes.CDLL(None)._exit, pointer), 1, None)


@atexit.register
def _finish_at_exit() -> None:
    errors = []
    for background, process in list(_in_flight.items()):
        try:
            if process == os.getpid():
                background.close(after_error=True)
        except Exception as error:
            errors.append(error)
    if errors:
        _fail_the_process()
        raise errors[0] if len(errors) == 1 else ExceptionGroup("Background saves failed", errors)
