"""Reading a torch.distributed.checkpoint folder, beside torch's own reader.

python -m tools.benchmarks.dcp [--rounds N] [--tensors N] [--ranks N] [--directory PATH]
"""

import argparse
import io
import pickle
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tensorstore_fmt as tsf
from tensorstore_fmt.convert import convert

from ..starts import on_ranks
from .checkpoints.timing import Samples, disk_size, extra_memory, interleaved, remove, warm

RANKS, OURS, STOCK = 2, "tsf", "torch"
LARGE = [(16384, 1024), *[(2048, 1024), (1024, 1024), (1024,)] * 34]
# Each has its tensors' shapes, and the dimension that is sharded.
STATES = {
    "rows": (LARGE, 0),
    "columns": (LARGE, -1),
    "small tensors": ([(64, 64)] * 2000, 0),
}


def save(rank: int, name: str, folder: Path) -> None:
    mesh, (shapes, axis) = init_device_mesh("cpu", (RANKS,)), STATES[name]
    state = {
        str(n): distribute_tensor(torch.rand(shape), mesh, [Shard(axis)], src_data_rank=None)
        for n, shape in enumerate(shapes)
    }
    dcp.save(state, checkpoint_id=folder)


def save_as_many_ranks(folder: Path, tensors: int, ranks: int) -> None:
    """A folder like that of more ranks than can be started. Rank r's rows hold the number r."""
    folder.mkdir()
    size, properties = torch.Size([4 * ranks, 16]), TensorProperties(torch.float32)
    values = {
        f"model.layers.{n}.weight": dcp.TensorStorageMetadata(properties, size, [])
        for n in range(tensors)
    }
    places = {}
    for rank in range(ranks):
        torch.save(torch.full((4, 16), float(rank)), item := io.BytesIO())
        length = (folder / (file := f"__{rank}_0.distcp")).write_bytes(item.getvalue() * tensors)
        length //= tensors
        for n, (name, value) in enumerate(values.items()):
            at = [4 * rank, 0]
            value.chunks.append(dcp.ChunkStorageMetadata(torch.Size(at), torch.Size([4, 16])))
            places[MetadataIndex(name, at, rank)] = _StorageInfo(file, n * length, length)
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(values, None, places)))


def memory_to_convert(rank: int, folder: Path, target: Path) -> float:
    return extra_memory(convert, folder, target)


def measure(name: str, directory: Path, rounds: int) -> None:
    folder, target, shapes = directory / "dcp", directory / "out.tsf", STATES[name][0]
    on_ranks(RANKS, save, name, folder, method="spawn")
    warm(folder)
    # A new process has no freed memory that would hide the need.
    (memory,) = on_ranks(1, memory_to_convert, folder, target, method="spawn")
    remove(target)
    live = {str(n): torch.zeros(shape) for n, shape in enumerate(shapes)}

    def stock_load() -> object:
        state = {str(n): torch.empty(shape) for n, shape in enumerate(shapes)}
        dcp.load(state, checkpoint_id=folder, no_dist=True)
        return state

    actions = {
        "load": {OURS: lambda: tsf.load(folder), STOCK: stock_load},
        "load, verify=False": {OURS: lambda: tsf.load(folder, verify=False), STOCK: stock_load},
        "load_into": {
            OURS: lambda: tsf.load_into(live, folder),
            STOCK: lambda: dcp.load(live, checkpoint_id=folder, no_dist=True),
        },
        "convert": {
            OURS: lambda: convert(folder, target),
            STOCK: lambda: dcp_to_torch_save(folder, target),
        },
    }
    largest = max(tensor.nbytes for tensor in live.values()) / 2**20
    print(f"{name}: {disk_size(folder) / 1e6:.0f} MB, the largest tensor has {largest:.2f} MiB")
    print(f"  memory to convert   {memory:6.0f} MiB")
    samples = Samples()
    for action, tools in actions.items():
        for tool in interleaved(tools, rounds):
            samples.time(action, tool, tools[tool])
            if target.exists():
                remove(target)
        times, ratio = samples.medians()[action], samples.paired_ratio(action, OURS, STOCK)
        print(
            f"  {action:20}{times[OURS]:6.0f} ms, torch {times[STOCK]:6.0f} ms, ratio {ratio:.2f}"
        )
    remove(folder)


def measure_many_ranks(directory: Path, tensors: int, ranks: int) -> None:
    save_as_many_ranks(folder := directory / "dcp", tensors, ranks)
    (memory,) = on_ranks(1, memory_to_convert, folder, directory / "out.tsf", method="spawn")
    print(f"{tensors:,} tensors from {ranks} ranks\n  memory to convert   {memory:6.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tensors", type=int, default=3000)
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--directory", type=Path)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is")
    with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
        for name in STATES:
            measure(name, Path(directory), arguments.rounds)
        measure_many_ranks(Path(directory), arguments.tensors, arguments.ranks)


if __name__ == "__main__":
    main()
