"""Copies between a CUDA device and the host, on a side stream and through pinned memory."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from queue import SimpleQueue
from typing import Any

import torch

from ..errors import warn
from ..format.descriptors import CHUNK_BYTES
from ..runtime import memory
from .folding import fold, to_host

_SLOTS = 8
_PORTABLE = 1  # Pinned for every device, not only the current one.
_RELAXED = 2  # The capture mode in which a thread's calls concern no other thread's graph.


@dataclass
class _Slot:
    buffer: torch.Tensor | None = None
    busy_until: Any = None


class CopyStream:
    """One device's side stream, whose work runs in order and apart from the training's.

    A few pinned buffers are used in turn, so that reading goes on while the device copies. Only
    this stream is ever waited for, and never the whole device.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._warned = False
        self._slots: SimpleQueue[_Slot] = SimpleQueue()
        for _ in range(_SLOTS):
            self._slots.put(_Slot())

    def follow_caller(self) -> None:
        """Make later copies wait for what the calling thread has launched so far."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))

    @contextmanager
    def _on_the_stream(self) -> Iterator[None]:
        """Any thread makes all its calls to the device inside this."""
        # On a new thread, the stream's context alone would end by making a context on device 0.
        with _beside_captures(), torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield

    def begin_copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        with self._on_the_stream():
            # torch would resolve these on the host's side, before the copy has arrived there.
            target.copy_(source.resolve_conj().resolve_neg(), non_blocking=True)

    def record_event(self) -> Any:
        with self._on_the_stream():
            return self._stream.record_event()

    def register(self, buffer: memoryview) -> bool:
        # torch's pinned allocator would round a large buffer up to a power of two, and keep it.
        runtime, address = torch.cuda.cudart(), memory.address_of(buffer)
        process = os.getpid()

        def unregister() -> None:
            if os.getpid() == process:  # A forked child must not use its parent's context.
                with self._on_the_stream():
                    runtime.cudaHostUnregister(address)

        with self._on_the_stream():
            if (
                runtime.cudaHostRegister(address, len(buffer), _PORTABLE)
                != runtime.cudaError.success
            ):
                with suppress(RuntimeError):  # The next kernel would report the error as its own.
                    torch.ones(1, device=self._device)
                return False
        memory.before_release(buffer, unregister)
        return True

    def pin(self, buffer: memoryview) -> None:
        """A copy to memory that is not pinned is slower, and as correct."""
        if not self.register(buffer) and not self._warned:
            self._warned = True
            warn(
                f"{len(buffer):,} bytes of host memory could not be pinned, so copies from and to "
                f"{self._device} are slower. WSL and some containers allow little pinning."
            )

    def begin_read(self, source: Any, pinned: memoryview) -> None:
        with torch.inference_mode():
            elements = source.elements
            host = torch.frombuffer(pinned, dtype=elements.dtype).view(elements.shape)
            self.begin_copy(host, elements)

    def finish(self) -> None:
        with self._on_the_stream():
            self.record_event().synchronize()

    def folds(self, sources: Sequence[Any]) -> list[bytes]:
        with self._on_the_stream(), torch.inference_mode():
            return to_host(fold([source.elements for source in sources]))

    def download(self, host: torch.Tensor, tensor: torch.Tensor) -> None:
        with self._pinned_like(host, stays_busy=False) as pinned:
            self.begin_copy(pinned, tensor)
            self.finish()
            _copy_on_host(host, pinned)

    def upload(self, tensor: torch.Tensor, host: torch.Tensor) -> None:
        """The host's memory is free on return. The copy may last until `finish`."""
        with self._pinned_like(host, stays_busy=True) as pinned:
            _copy_on_host(pinned, host)
            self.begin_copy(tensor, pinned)

    @contextmanager
    def _pinned_like(self, host: torch.Tensor, *, stays_busy: bool) -> Iterator[torch.Tensor]:
        slot = self._slots.get()
        try:
            if slot.busy_until is not None:
                with self._on_the_stream():
                    slot.busy_until.synchronize()
            if slot.buffer is None or len(slot.buffer) < host.nbytes:
                buffer = memory.allocate(max(host.nbytes, CHUNK_BYTES))
                self.pin(buffer)
                slot.buffer = torch.frombuffer(buffer, dtype=torch.uint8)
            yield slot.buffer[: host.nbytes].view(host.dtype).view(host.shape)
            slot.busy_until = self.record_event() if stays_busy else None
        finally:
            self._slots.put(slot)


@contextmanager
def _beside_captures() -> Iterator[None]:
    """By default, a wait or an allocation on any thread ruins a graph that another is capturing."""
    exchange, mode = _capture_mode_exchange(), ctypes.c_int(_RELAXED)
    has_changed = exchange is not None and exchange(ctypes.pointer(mode)) == 0
    try:
        yield
    finally:
        if exchange is not None and has_changed:
            exchange(ctypes.pointer(mode))


@cache
def _capture_mode_exchange() -> Callable[[Any], int] | None:
    """The driver's function, since torch has none."""
    with suppress(OSError, AttributeError):
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        return driver.cuThreadExchangeStreamCaptureMode
    return None


def _copy_on_host(target: torch.Tensor, source: torch.Tensor) -> None:
    # Tensor.copy_ would start a team of OpenMP threads for each of the pipeline's threads.
    memory.copy(*(memory.at(tensor.data_ptr(), tensor.nbytes) for tensor in (target, source)))


def copy_directly(target: torch.Tensor, source: torch.Tensor) -> None:
    """For tensors with no `CopyStream`. MPS crashes if two threads use it at once."""
    if target.is_cpu and source.is_cpu:
        target.copy_(source)
    else:
        with _one_at_a_time:
            target.copy_(source)


def stream_for(tensor: torch.Tensor) -> CopyStream | None:
    """None for a tensor on the host, and for devices other than CUDA's, which torch copies."""
    return _stream_of(tensor.device) if tensor.is_cuda else None


_stream_of = cache(CopyStream)
_one_at_a_time = threading.Lock()
