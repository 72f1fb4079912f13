"""A `cuda` device for the CPU build of torch, on which the code for GPUs runs unchanged.

    python -m pytest -m gpu                                 uses it if torch has no CUDA
    EMU_DEVICES=2 python -m tools.emulated_cuda SCRIPT      or `-m MODULE`; the default is 1 device

A program gets it by importing `tools.emulated_cuda.on` before torch.

The kernels are the CPU's, and give its bits. What differs from the CPU is what goes wrong on a GPU:

- An operator refuses tensors on different devices, and "nccl" refuses tensors on the host.
- A non-blocking copy to or from pinned memory happens only once something waits for it.
- New and freed memory is full of NaN.
- Work that uses memory without waiting for another stream's use of it is reported as a race.
- Each device has its own generator, and each thread its own current device and streams.

It has no driver, cuDNN, CUDA graphs, sparse tensors or real NCCL, and its timing means nothing.
"""

import ctypes
import sys
from contextlib import contextmanager
from functools import cache

_COUNTS = "syncs", "kernels", "copies", "races", "to_host", "live", "peak"


def is_on():
    return f"{__name__}.on" in sys.modules


def counts():
    """Totals for this process, over all its threads and devices.

    syncs: The times that the host has waited for the device.
    kernels, copies: How many have been launched.
    races: The uses of memory that lacked a wait for another stream. The first five are printed.
    to_host: The bytes that were copied to the host.
    live, peak: The bytes of device memory.
    after_fork: The calls that forked children have made, which CUDA does not allow.
    """
    totals = dict(zip(_COUNTS, library().emu_counts().contents, strict=True))
    return totals | {"after_fork": library().emu_calls_after_fork()}


def calls_on(device):
    """How many calls have used the device with this index. The first would make a context there.

    A call such as `Event.synchronize` uses the thread's current device, which is 0 on a new thread.
    """
    return library().emu_calls_on(device)


@contextmanager
def without_races():
    """Fails if streams race inside. Without the emulated device, it checks nothing."""
    before = is_on() and counts()["races"]
    yield
    if is_on() and (races := counts()["races"] - before):
        raise AssertionError(
            f"{races} races, of which the last: {library().emu_last_race().decode()}"
        )


@cache
def library():
    from .build import build

    loaded = ctypes.CDLL(build(), ctypes.RTLD_GLOBAL)
    loaded.emu_counts.restype = ctypes.POINTER(ctypes.c_long * len(_COUNTS))
    loaded.emu_calls_on.restype = loaded.emu_calls_after_fork.restype = ctypes.c_long
    loaded.emu_last_race.restype = ctypes.c_char_p
    loaded.emu_host_register.argtypes = ctypes.c_void_p, ctypes.c_size_t
    loaded.emu_host_unregister.argtypes = (ctypes.c_void_p,)
    return loaded
