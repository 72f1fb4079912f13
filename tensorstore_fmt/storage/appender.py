"""Appending to a local file so that the disk is busy from the first bytes on."""

import ctypes
import errno
import os
import sys
from contextlib import suppress
from functools import partial

from ..runtime import memory
from ..runtime.threads import BackgroundThread
from .protocols import WriteOptions

_WRITE_BACK_BYTES = 4 << 20
_SYNC_BYTES = 16 << 20
_BLOCK_BYTES = 8 << 20
_LARGE = 16 << 20
_START_WRITING = 2


class Appender:
    """The `Output` of a local file.

    A large file's bytes are gathered into blocks, which a thread writes by direct I/O. That takes a
    fraction of the processor time that filling the page cache does.
    """

    def __init__(self, descriptor: int, options: WriteOptions) -> None:
        self._descriptor = descriptor
        self._written = self._started = self._synced = self._filled = 0
        self._writing: BackgroundThread | None = None
        self._syncing: BackgroundThread | None = None
        self._direct = False
        self._blocks: list[memoryview] = []
        self._syncs_early = options.durable and sys.platform == "linux"
        # A network mount has no device number, and needs the cache to keep many requests in flight.
        on_a_disk = self._syncs_early and os.major(os.fstat(descriptor).st_dev)
        if on_a_disk and options.size >= _LARGE and self._set_direct(True):
            self._blocks = [memory.allocate(_BLOCK_BYTES) for _ in range(2)]
            # Direct writes keep the disk busy already, unless it has to wait for them.
            self._syncs_early = options.slow

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data).cast("B") if len(data) else memoryview(b"")
        if not self._blocks:
            self._append(rest)
            return
        while rest:
            count = min(len(rest), _BLOCK_BYTES - self._filled)
            memory.copy(self._blocks[0][self._filled : self._filled + count], rest[:count])
            rest, self._filled = rest[count:], (self._filled + count) % _BLOCK_BYTES
            if not self._filled:
                _finish(self._writing)
                self._writing = BackgroundThread(partial(self._append, self._blocks[0]))
                self._blocks.reverse()

    def finish(self) -> None:
        """Write what is left, and raise any error of the threads. The caller's fsync follows."""
        _finish(self._writing)
        if self._blocks:
            self._set_direct(False)
            self._append(self._blocks[0][: self._filled])
        # The kernel reports a failed write-back once, so the final fsync would not repeat it.
        _finish(self._syncing)

    def abandon(self) -> None:
        """Wait for the threads whatever happens: the descriptor's number is about to be reused."""
        while True:
            with suppress(KeyboardInterrupt):
                # In this order, because a write can start a sync.
                if self._writing is not None:
                    self._writing.wait()
                if self._syncing is not None:
                    self._syncing.wait()
                return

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
            _finish(self._syncing)
            self._synced = self._written
            self._syncing = BackgroundThread(partial(os.fdatasync, self._descriptor))

    def _set_direct(self, direct: bool) -> bool:
        import fcntl

        try:
            flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL) & ~os.O_DIRECT
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags | (os.O_DIRECT if direct else 0))
        except OSError:
            return False
        self._direct = direct
        return True


def _finish(task: BackgroundThread | None) -> None:
    if task is not None:
        task.finish()
