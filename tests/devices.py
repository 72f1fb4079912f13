"""A stand-in for a GPU, whose work is done only when it is waited for. Its memory is the CPU's."""

import threading
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch

from loops.runtime.device import CudaDevice, Device
from tensorstore_fmt.frameworks.devices import CopyStream


class LateDevice(Device):
    """Keeps numbers as tensors, and leaves garbage in each copy until something waits for it."""

    copies_ahead = True
    keep = CudaDevice.keep

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.started = self.arrived = 0

    def start_copies(self, tensors):
        self.started += 1
        garbage = [
            torch.full_like(one, torch.nan if one.is_floating_point() else 77) for one in tensors
        ]
        return garbage, [one.clone() for one in tensors]

    def wait_for(self, event, copies):
        self.arrived += 1
        for target, source in zip(copies, event, strict=True):
            target.copy_(source)


@contextmanager
def standing_in(device=None):
    device = device or LateDevice()
    with mock.patch("loops.runtime.device._make", lambda where: device):
        yield device


class LateStream(CopyStream):
    """Copies happen only when waited for, so a missing wait gives wrong values.

    The caller's own stream is late too: work in `launched` runs only once the copies follow it.
    Overlapped copies first call `before_overlapped`, and are counted in `overlapped`.
    """

    _on_the_stream = staticmethod(nullcontext)

    def __init__(self, before_overlapped=lambda: time.sleep(0.05)):
        super().__init__(torch.device("cpu"))
        self.queue, self.done, self.pinned, self.lock = [], 0, [], threading.Lock()
        self.launched, self.overlapped, self.before_overlapped = [], 0, before_overlapped

    def _new_stream(self):
        return None

    def follow_caller(self):
        while self.launched:
            self.launched.pop(0)()

    def register(self, buffer):
        self.pinned.append(len(buffer))
        return True

    def begin_copy(self, target, source):
        with self.lock:
            self.queue.append((target, source))

    def record_event(self):
        end = len(self.queue)

        def synchronize():
            if threading.current_thread().name == "tsf-save":
                self.before_overlapped()
                self.overlapped += 1
            with self.lock, torch.inference_mode():
                for target, source in self.queue[self.done : end]:
                    target.copy_(source)
                self.done = max(self.done, end)

        return SimpleNamespace(synchronize=synchronize)


@contextmanager
def late_stream(*before_overlapped):
    """Every tensor is copied as if it were on a GPU."""
    stream = LateStream(*before_overlapped)
    with mock.patch("tensorstore_fmt.frameworks.devices.stream_for", lambda tensor: stream):
        yield stream
