"""A stand-in for a device that the host runs ahead of. Its memory is the CPU's."""

from contextlib import contextmanager
from unittest import mock

import torch

from loops.runtime.device import CudaDevice, Device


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
