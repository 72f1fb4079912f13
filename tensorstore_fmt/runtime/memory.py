"""Raw host memory: addresses, copies that release the GIL, and buffers on huge pages."""

import ctypes
import mmap
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache

if sys.byteorder != "little":
    raise ImportError("tensorstore_fmt runs on little-endian machines only")

PAGE = 4096
"""What direct I/O needs addresses, offsets and lengths to be multiples of."""
HUGE_PAGE = 2 << 20
_WIPE_ON_FORK = 18
_WRITABLE = 0x200

_from_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def at(address: int, length: int) -> memoryview:
    """A writable view of memory that the caller keeps alive.

    `Tensor.numpy()` would do as well, but it is slower and makes the storage unresizable for good.
    """
    view: memoryview = (
        _from_memory(address, length, _WRITABLE) if length else memoryview(bytearray())
    )
    return view


def address_of(view: memoryview) -> int:
    import numpy as np

    return int(np.frombuffer(view, np.uint8).__array_interface__["data"][0])


def copy(target: memoryview, source: memoryview) -> None:
    if len(source) < 1 << 18:  # Handing the GIL over and back would take longer than the copy.
        target[:] = source
    else:
        import numpy as np

        np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))


def move_down(buffer: memoryview, start: int, end: int, distance: int) -> memoryview:
    """Move a range of the buffer toward its start, and give it in its new place."""
    if distance:
        address = address_of(buffer) + start
        ctypes.memmove(address - distance, address, end - start)
    return buffer[start - distance : end - distance]


@cache
def linux_call(name: str, *argument_types: type) -> Callable[..., int] | None:
    """A function of Linux's C library, which runs without the GIL. None on other systems."""
    if sys.platform != "linux":
        return None
    function = getattr(ctypes.CDLL(None, use_errno=True), name, None)
    if function is not None:
        function.argtypes = argument_types
    return function


def advise(address: int, length: int, advice: int) -> bool:
    """Call madvise on the pages that hold the range, and say whether that worked."""
    madvise = linux_call("madvise", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    before = address % mmap.PAGESIZE
    return madvise is not None and madvise(address - before, length + before, advice) == 0


def prefer_huge_pages(address: int, length: int) -> None:
    """Page faults are most of the cost of filling fresh memory, and huge pages have far fewer."""
    if length >= HUGE_PAGE and sys.platform == "linux":
        advise(address, length, mmap.MADV_HUGEPAGE)


class _Pages(mmap.mmap):
    on_release: Callable[[], object]


class _WatchedPages(_Pages):
    """Only these have a finalizer, because an interrupt that arrives in one is lost."""

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.on_release()


def before_release(buffer: memoryview, action: Callable[[], object]) -> None:
    """Run `action` just before memory from `allocate` is unmapped."""
    assert isinstance(buffer.obj, _Pages)
    buffer.obj.on_release = action
    buffer.obj.__class__ = _WatchedPages


def allocate(length: int) -> memoryview:
    """Page-aligned memory that goes back to the system as soon as it is dropped.

    A forked child finds it zeroed, so whoever keeps contents there must note the process.
    """
    if sys.platform != "linux":
        return memoryview(_Pages(-1, max(length, 1)))[:length]
    # Linux starts a mapping on a huge page only if it is a whole number of them long.
    spare = -length % HUGE_PAGE if length > HUGE_PAGE else 0
    pages = _Pages(-1, max(length + spare, 1), flags=mmap.MAP_PRIVATE)
    # Shared with a forked loader worker, every page would be copied at its next write.
    for advice in (mmap.MADV_HUGEPAGE, _WIPE_ON_FORK):
        with suppress(OSError):
            pages.madvise(advice)
    return memoryview(pages)[:length]


def recycled(length: int) -> memoryview:
    """Memory from malloc, for a moment's use. Unlike `allocate`'s, it is mostly paged in."""
    if length < 1 << 18:
        return memoryview(bytearray(length))
    import numpy as np

    return np.empty(length, np.uint8).data


def _paged(length: int) -> memoryview:
    """`recycled` memory that starts on a page."""
    buffer = recycled(length + PAGE)
    return buffer[-ctypes.addressof(ctypes.c_char.from_buffer(buffer)) % PAGE :]


class Scratch:
    """One thread's reusable buffers, by purpose."""

    def __init__(self) -> None:
        self._buffers: dict[str, memoryview] = {}
        self._parts: defaultdict[int, Scratch] = defaultdict(Scratch)

    def part(self, number: int) -> "Scratch":
        """Further buffers, for one of several results that must last side by side."""
        return self._parts[number]

    def lend(self, purpose: str, buffer: memoryview) -> None:
        """Have `get` give the start of this buffer, if it is long enough."""
        self._buffers[purpose] = buffer

    def get(self, purpose: str, length: int) -> memoryview:
        buffer = self._buffers.get(purpose)
        if buffer is None or len(buffer) < length:
            buffer = allocate(length) if length >= HUGE_PAGE else _paged(length)
            self._buffers[purpose] = buffer
        return buffer[:length]
