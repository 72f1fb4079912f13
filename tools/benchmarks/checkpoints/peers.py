"""Each tool's durable save, and its restore into live tensors, at its best settings.

A peer that the `dev` extra lacks is imported where it is used, so that the others run without it.
"""

import mmap
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import tensorstore_fmt as tsf
from tensorstore_fmt.runtime import memory
from tensorstore_fmt.runtime.threads import cores

from .states import Tensors

warnings.filterwarnings("ignore", module="torch.distributed")
warnings.filterwarnings("ignore", module="zipnn")

OURS, OURS_COMPRESSED, RAW, MAPPED = "tsf", "tsf, compressed", "raw bytes", "map and copy"
OURS_SMALL = "tsf, small"
_NOISE = os.urandom(8 << 20)
_PLANNER = dcp.DefaultSavePlanner(enable_plan_caching=True)
_ZTENSOR_TYPES = {torch.float32: "f32", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class Tool:
    save: Callable[[Tensors, Path], object]
    restore: Callable[[Tensors, Path], object]
    spoils_input: bool = False
    needs_cuda: bool = False


def synced(save: Callable[[Tensors, Path], object]) -> Callable[[Tensors, Path], None]:
    def save_and_sync(tensors: Tensors, path: Path) -> None:
        save(tensors, path)
        for written in (path, path.parent):
            descriptor = os.open(written, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    return save_and_sync


def _copying(load: Callable[[Path], Tensors]) -> Callable[[Tensors, Path], None]:
    def restore(target: Tensors, path: Path) -> None:
        for name, tensor in load(path).items():
            target[name].copy_(tensor)

    return restore


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _save_raw(tensors: Tensors, path: Path) -> None:
    with path.open("wb") as file:
        for tensor in tensors.values():
            file.write(_bytes(tensor.cpu()).numpy())


def _restore_raw(target: Tensors, path: Path) -> None:
    with path.open("rb") as file:
        for tensor in target.values():
            host = tensor if tensor.is_cpu else torch.empty_like(tensor, device="cpu")
            file.readinto(_bytes(host).numpy())
            tensor.copy_(host)


def _restore_mapped(target: Tensors, path: Path) -> None:
    with path.open("rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    at = 0
    for tensor in target.values():
        stored = torch.frombuffer(pages, dtype=tensor.dtype, count=tensor.numel(), offset=at)
        tensor.copy_(stored.view(tensor.shape))
        at += tensor.nbytes


def _save_ztensor(tensors: Tensors, path: Path) -> None:
    import ztensor

    with ztensor.Writer(str(path)) as writer:
        for name, tensor in sorted(tensors.items()):
            data = _bytes(tensor.cpu()).numpy()
            writer.add(name, data, list(tensor.shape), _ZTENSOR_TYPES[tensor.dtype])


def _restore_ztensor(target: Tensors, path: Path) -> None:
    import ztensor

    with ztensor.open(str(path)) as source:
        for name in source:
            target[name].copy_(torch.from_dlpack(source[name]).view(target[name].shape))


def zipnn_coder() -> Any:
    import zipnn

    return zipnn.ZipNN(input_format="torch", threads=cores())


def _save_dcp(tensors: Tensors, path: Path, threads: int) -> None:
    """It syncs its own files."""
    writer = dcp.FileSystemWriter(path, thread_count=threads)
    dcp.save(tensors, storage_writer=writer, planner=_PLANNER)


def _restore_fastsafetensors(target: Tensors, path: Path) -> None:
    import fastsafetensors

    device = str(next(iter(target.values())).device)
    with fastsafetensors.fastsafe_open([str(path)], device=device, nogds=device == "cpu") as file:
        for name, tensor in target.items():
            tensor.copy_(file.get_tensor(name))


def _restore_instanttensor(target: Tensors, path: Path) -> None:
    import instanttensor

    device = next(iter(target.values())).device
    with instanttensor.safe_open(str(path), framework="pt", device=device) as file:
        for name, tensor in file.tensors():
            target[name].copy_(tensor)


def direct_io(path: Path, size: int, write: bool) -> None:
    """The disk's raw speed: long requests from one buffer, with no work on the bytes."""
    buffer = memory.allocate(8 << 20)
    buffer[:] = _NOISE
    descriptor = os.open(path, os.O_DIRECT | os.O_RDWR | os.O_CREAT)
    for _ in range(size // len(buffer)):
        (os.writev if write else os.readv)(descriptor, [buffer])
    os.fsync(descriptor)
    os.close(descriptor)


def _save_zipnn(tensors: Tensors, path: Path) -> None:
    with path.open("wb") as file:
        for tensor in tensors.values():
            packed = zipnn_coder().compress(tensor.cpu().reshape(-1))
            file.write(len(packed).to_bytes(8, "little"))
            file.write(packed)


def _restore_zipnn(target: Tensors, path: Path) -> None:
    with path.open("rb") as file:
        for tensor in target.values():
            packed = file.read(int.from_bytes(file.read(8), "little"))
            tensor.copy_(zipnn_coder().decompress(packed).view(tensor.shape))


def _restore_dcp(target: Tensors, path: Path) -> None:
    dcp.load(target, checkpoint_id=path)


_save_safetensors = synced(safetensors.torch.save_file)

TOOLS = {
    OURS: Tool(tsf.save, tsf.load_into),
    OURS_COMPRESSED: Tool(partial(tsf.save, compress=True), tsf.load_into),
    OURS_SMALL: Tool(partial(tsf.save, compress="small"), tsf.load_into),
    "torch.save": Tool(synced(torch.save), _copying(partial(torch.load, mmap=True))),
    "safetensors": Tool(_save_safetensors, _copying(safetensors.torch.load_file)),
    "fastsafetensors": Tool(_save_safetensors, _restore_fastsafetensors),
    "InstantTensor": Tool(_save_safetensors, _restore_instanttensor, needs_cuda=True),
    "DCP": Tool(partial(_save_dcp, threads=1), _restore_dcp),
    "DCP, threads": Tool(partial(_save_dcp, threads=cores()), _restore_dcp),
    "ztensor": Tool(synced(_save_ztensor), _restore_ztensor),
    # ZipNN rearranges the bits of the tensors that it is given.
    "ZipNN": Tool(synced(_save_zipnn), _restore_zipnn, spoils_input=True),
    RAW: Tool(synced(_save_raw), _restore_raw),
    MAPPED: Tool(synced(_save_raw), _restore_mapped),
}
PEERS = tuple(name for name in TOOLS if not name.startswith(OURS) and name not in (RAW, MAPPED))
