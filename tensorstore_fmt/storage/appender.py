"""Writing a local file's bytes as fast as its disk takes them."""

import ctypes
import errno
import os
from functools import partial

from ..runtime import memory
from ..runtime.memory import PAGE
from ..runtime.threads import Worker
from .protocols import WriteOptions

_WRITE_BACK_BYTES = 4 << 20
_SYNC_BYTES = 16 << 20
_BLOCK_BYTES = 8 << 20
_LONG = 1 << 20
_LARGE = 16 << 20
_START_WRITING = 2
# By their types in statfs. A network or FUSE mount needs the cache to keep many requests in flight,
# and may upload the whole file at each sync or take no write after one.
_ON_LOCAL_DISKS = {
    0xEF53: "ext4",
    0x58465342: "xfs",
    0x9123683E: "btrfs",
    0xF2F52010: "f2fs",
    0x2FC12FC1: "zfs",
    0xCA451A4E: "bcachefs",
    0x794C7630: "overlay",
}


class Appender:
    """The `OutputStream` of a local file.

    A large file on a local disk is written by direct I/O, which takes a fraction of the processor
    time that filling the page cache does. Long runs of whole pages go straight to the disk. Other
    bytes are gathered into blocks, which a thread writes.
    """

    def __init__(self, descriptor: int, options: WriteOptions) -> None:
        self._descriptor = descriptor
        self._written = self._started = self._synced = self._filled = 0
        self._writing: Worker[None] | None = None
        self._syncing: Worker[None] | None = None
        self._direct = False
        self._blocks: list[memoryview] = []
        is_large = options.durable and not 0 < options.size < _WRITE_BACK_BYTES
        self._syncs_early = is_large and file_system_type(descriptor) in _ON_LOCAL_DISKS
        # Without a device number, it spreads over several disks or lies on another file system.
        on_one_disk = self._syncs_early and os.major(os.fstat(descriptor).st_dev)
        if on_one_disk and options.size >= _LARGE and self._set_direct(True):
            self._blocks = [memory.allocate(_BLOCK_BYTES) for _ in range(2)]
            # Direct writes keep the disk busy already, unless it has to wait for them.
            self._syncs_early = options.slow

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data).cast("B") if len(data) else memoryview(b"")
        if not self._blocks or (not self._filled and _is_long_and_aligned(rest)):
            self._finish_writing()
            self._append(rest)
            return
        while rest:
            count = min(len(rest), _BLOCK_BYTES - self._filled)
            memory.copy(self._blocks[0][self._filled : self._filled + count], rest[:count])
            rest, self._filled = rest[count:], (self._filled + count) % _BLOCK_BYTES
            if not self._filled:
                self._finish_writing()
                self._writing = Worker(partial(self._append, self._blocks[0]))
                self._writing.start()
                self._blocks.reverse()

    def finish(self) -> None:
        """Write what is left, and raise any error of the threads. The caller's fsync follows."""
        self._finish_writing()
        if self._blocks:
            self._set_direct(False)
            self._append(self._blocks[0][: self._filled])
        # The kernel reports a failed write-back once, so the final fsync would not repeat it.
        self._finish_syncing()

    def abandon(self) -> None:
        """Wait for the threads whatever happens: the descriptor's number is about to be reused."""
        # In this order, because a write can start a sync.
        if self._writing is not None:
            self._writing.cancel()
        if self._syncing is not None:
            self._syncing.cancel()

    def _finish_writing(self) -> None:
        if self._writing is not None:
            self._writing.result()
            self._writing = None

    def _finish_syncing(self) -> None:
        if self._syncing is not None:
            self._syncing.result()
            self._syncing = None

    def _append(self, rest: memoryview) -> None:
        while rest:
            try:
                count = os.write(self._descriptor, rest)
            except OSError as error:
                # Some mounts take the flag but not the write, and a short one ends the alignment.
                if error.errno == errno.EINVAL and self._direct and self._set_direct(False):
                    continue
                raise
            if not count:
                raise OSError(errno.EIO, "The file system accepts no more bytes")
            self._written += count
            rest = rest[count:]
        if self._syncs_early:
            if not self._direct:
                self._start_write_back()
            self._start_sync()

    def _start_write_back(self) -> None:
        # Left alone, the disk would idle until fsync. This is only a hint: a sync reports errors.
        # It stops short of the pages still being filled, which would be written twice.
        types = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
        filled = self._written - self._written % _WRITE_BACK_BYTES
        if filled > self._started and (start := memory.linux_call("sync_file_range", *types)):
            start(self._descriptor, self._started, filled - self._started, _START_WRITING)
            self._started = filled

    def _start_sync(self) -> None:
        # A drive, or a virtual disk's host, has a cache of its own that only a sync empties.
        if self._written - self._synced >= _SYNC_BYTES and (
            not self._syncing or self._syncing.done
        ):
            self._finish_syncing()
            self._synced = self._written
            self._syncing = Worker(partial(os.fdatasync, self._descriptor))
            self._syncing.start()

    def _set_direct(self, direct: bool) -> bool:
        import fcntl

        try:
            flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL) & ~os.O_DIRECT
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags | (os.O_DIRECT if direct else 0))
        except OSError:
            return False
        self._direct = direct
        return True


def _is_long_and_aligned(data: memoryview) -> bool:
    return len(data) >= _LONG and not len(data) % PAGE and not memory.address_of(data) % PAGE


def file_system_type(descriptor: int) -> int | None:
    """The `f_type` that Linux's statfs gives. None on other systems."""
    fstatfs = memory.linux_call("fstatfs", ctypes.c_int, ctypes.c_void_p)
    status = (ctypes.c_uint32 * 64)()  # The type comes first, and is little-endian.
    return None if fstatfs is None or fstatfs(descriptor, status) else int(status[0])
