"""Writing a local file's bytes as fast as its disk takes them."""

import ctypes
import errno
import os
from collections.abc import Callable
from functools import partial

from ..runtime import memory
from ..runtime.threads import Worker
from .protocols import WriteOptions

_WRITE_BACK_BYTES = 4 << 20
_SYNC_BYTES = 16 << 20
_ALLOCATE_BYTES = 64 << 20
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

    A large file on a local disk `is_direct`: until the first `write`, threads may `claim` its next
    pages and write them side by side. That direct I/O takes a fraction of the processor time that
    filling the page cache does.
    """

    def __init__(self, descriptor: int, options: WriteOptions) -> None:
        self._descriptor = descriptor
        self._written = self._started = self._synced = self._allocated = 0
        self._syncing: Worker[None] | None = None
        self.is_direct = self._has_claims = False
        is_large = not 0 < options.size < _WRITE_BACK_BYTES
        is_local = is_large and file_system_type(descriptor) in _ON_LOCAL_DISKS
        self._size = options.size if is_local else 0
        self._syncs_early = is_local and options.durable
        # Without a device number, it spreads over several disks or lies on another file system.
        on_one_disk = self._syncs_early and os.major(os.fstat(descriptor).st_dev)
        if on_one_disk and options.size >= _LARGE:
            self._set_direct(True)

    def claim(self, length: int) -> Callable[[memoryview], None]:
        """Take the next whole pages. Any thread may call the result, with page-aligned memory."""
        self._has_claims, self._syncs_early = True, False
        return partial(self._write_all, offset=self._extend(length))

    def write(self, data: bytes | memoryview) -> None:
        """All that was claimed must have been written."""
        if self.is_direct:
            self._set_direct(False)
        data = memoryview(data).cast("B") if len(data) else memoryview(b"")
        offset = self._extend(len(data))
        self._write_all(data, offset if self._has_claims else None)
        if self._syncs_early:
            self._start_write_back()
            self._start_sync()

    def finish(self) -> None:
        """Raise any error of an early sync. The caller's fsync follows."""
        if self._allocated > self._written:
            os.ftruncate(self._descriptor, self._written)
        # The kernel reports a failed write-back once, so the final fsync would not repeat it.
        self._finish_syncing()

    def abandon(self) -> None:
        """Wait for the thread whatever happens: the descriptor's number is about to be reused."""
        if self._syncing is not None:
            self._syncing.cancel()

    def _finish_syncing(self) -> None:
        if self._syncing is not None:
            self._syncing.result()
            self._syncing = None

    def _extend(self, length: int) -> int:
        """Give the offset of the next bytes, and have the disk's blocks allocated ahead of them.

        Direct writes that make a file longer wait for each other, and ordinary ones take a third
        longer. If the allocation fails, they just do.
        """
        offset, start = self._written, self._allocated
        self._written += length
        if start < min(self._written, self._size):
            self._allocated = min(self._written + _ALLOCATE_BYTES, self._size)
            types = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
            if allocate := memory.linux_call("fallocate", *types):
                allocate(self._descriptor, 0, start, self._allocated - start)
        return offset

    def _write_all(self, rest: memoryview, offset: int | None) -> None:
        """A pipe takes no offset."""
        while rest:
            was_direct = self.is_direct
            try:
                if offset is None:
                    count = os.write(self._descriptor, rest)
                else:
                    offset += (count := os.pwrite(self._descriptor, rest, offset))
            except OSError as error:
                # Some mounts take the flag but not the write, and a short one ends the alignment.
                if error.errno == errno.EINVAL and was_direct and self._set_direct(False):
                    continue
                raise
            if not count:
                raise OSError(errno.EIO, "The file system accepts no more bytes")
            rest = rest[count:]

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
        self.is_direct = direct
        return True


def file_system_type(descriptor: int) -> int | None:
    """The `f_type` that Linux's statfs gives. None on other systems."""
    fstatfs = memory.linux_call("fstatfs", ctypes.c_int, ctypes.c_void_p)
    status = (ctypes.c_uint32 * 64)()  # The type comes first, and is little-endian.
    return None if fstatfs is None or fstatfs(descriptor, status) else int(status[0])
