"""What the Python code of `torch.cuda` needs from torch's C extension, and the CPU build lacks."""

import os
from types import SimpleNamespace

import torch
from torch import _C, cuda

from . import calls_on, counts, library

_DEVICES = int(os.environ.get("EMU_DEVICES", "1"))
_MEMORY_BYTES = 80 << 30


class Event(torch.Event):
    def __new__(cls, *arguments, **options):
        return super().__new__(cls, "cuda")

    def __init__(self, *arguments, **options):
        pass


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if not identity:
            cuda._lazy_init()
            new = torch.Stream(torch.device("cuda", cuda._get_device_index(device, optional=True)))
            identity = _identity(new)
        return super().__new__(cls, **identity)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


def _identity(stream):
    return {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}


def install():
    _install_devices()
    _install_streams()
    _install_memory()
    _install_data_parallel()


def _install_devices():
    def start():
        cuda.default_generators = tuple(map(torch.ops.emulated.generator, range(_DEVICES)))

    def exchange_device(index):
        before = _C._cuda_getDevice()
        if index >= 0:
            _C._accelerator_setDeviceIndex(index)
        return before

    def after_fork():
        is_bad = cuda._initialized or cuda._is_in_bad_fork()
        cuda._initialized, cuda._is_in_bad_fork = False, lambda: is_bad

    def lazy_init(plain=cuda._lazy_init):
        if cuda._is_in_bad_fork():
            library().emu_note_call()  # torch raises now, which a finalizer would hide.
        plain()

    cuda._lazy_init = lazy_init
    os.register_at_fork(after_in_child=after_fork)
    cuda._queued_calls.clear()  # They check the device's architecture.
    _C._cuda_init = start
    _C._cuda_getDeviceCount = cuda.device_count = lambda: _DEVICES
    _C._cuda_getDevice = lambda: library().emu_exchange_device(-1)
    _C._cuda_setDevice = cuda._exchange_device = exchange_device
    cuda._maybe_exchange_device = library().emu_exchange_device
    _C._cuda_hasPrimaryContext = lambda index: calls_on(index) > 0
    cuda.is_bf16_supported = lambda including_emulation=True: True
    cuda.get_device_properties = lambda device=None: SimpleNamespace(
        name="Emulated GPU", major=9, minor=0, total_memory=_MEMORY_BYTES, multi_processor_count=1
    )


def _install_streams():
    def current_stream(index):
        return tuple(_identity(_C._accelerator_getStream(index)).values())

    cuda.Stream, cuda.Event = Stream, Event
    _C._cuda_getCurrentStream = current_stream
    _C._cuda_getCurrentRawStream = lambda index: current_stream(index)[0]
    _C._cuda_getDefaultStream = lambda index: (index, *current_stream(index)[1:])
    _C._cuda_setStream = lambda **identity: _C._accelerator_setStream(torch.Stream(**identity))
    _C._cuda_synchronize = lambda: _C._accelerator_synchronizeDevice(_C._cuda_getDevice())
    _C._cuda_set_sync_debug_mode = lambda mode: library().emu_forbid_waits(mode == 2)
    cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False


def _install_memory():
    def statistics(device=None):
        return {"allocated_bytes": {"all": {"current": counts()["live"], "peak": counts()["peak"]}}}

    cuda._cudart = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: library().emu_host_register(address, size),
        cudaHostUnregister=library().emu_host_unregister,
        cudaMemGetInfo=lambda index: (_MEMORY_BYTES - counts()["live"], _MEMORY_BYTES),
        cudaError=SimpleNamespace(success=0),
    )
    cuda.memory.memory_stats_as_nested_dict = statistics
    _C._cuda_resetPeakMemoryStats = lambda index: library().emu_reset_peak()
    _C._cuda_emptyCache = _C._cuda_clearCublasWorkspaces = lambda: None
    _on_the_device("resize_", torch.ops.emulated.resize_storage)
    _on_the_device("clone", torch.clone)


def _install_data_parallel():
    def scatter(tensor, devices, sizes, dim, streams):
        parts = tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
        return [part.cuda(device) for part, device in zip(parts, devices, strict=False)]

    def gather(tensors, dim, device):
        return torch.cat([one.cpu() if device == -1 else one.cuda(device) for one in tensors], dim)

    def broadcast(tensors, devices, buffer_size):
        return [[one.detach().cuda(device) for one in tensors] for device in devices]

    _C._scatter, _C._gather, _C._broadcast_coalesced = scatter, gather, broadcast
    cuda.nccl.is_available = lambda tensors: False


def _on_the_device(name, operator):
    """Give a storage's method to an operator, which takes a tensor of the storage's bytes."""
    method = getattr(torch.UntypedStorage, name)

    def call(storage, *arguments):
        if storage.device.type != "cuda":
            return method(storage, *arguments)
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        result = operator(whole, *arguments)
        return storage if result is None else result.untyped_storage()

    setattr(torch.UntypedStorage, name, call)
