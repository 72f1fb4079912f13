"""Sharded saves and loads beside DCP's file-system writer, and a manifest for 1,024 ranks.

python -m tools.benchmarks.sharded [--only ranks|simulated] [--rounds N] [--directory PATH]
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import msgpack
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import tensorstore_fmt as tsf
from tensorstore_fmt import storage
from tensorstore_fmt.checkpoints.history import Entry
from tensorstore_fmt.distributed import ShardedCheckpoints, StorageReader, StorageWriter
from tensorstore_fmt.distributed.planning import LocalShards, ShardedSave, Share, assign_to_ranks
from tensorstore_fmt.distributed.shards import RankData, ShardName, report
from tensorstore_fmt.format.descriptors import aligned
from tensorstore_fmt.format.tensors import Reference
from tensorstore_fmt.pipeline.writer import write_file
from tensorstore_fmt.runtime import gc_pause

from ..starts import on_ranks
from .checkpoints.timing import Samples, evict, interleaved, remove, warm

RANKS, SIMULATED_RANKS = 2, 1024
PEER, THROUGH_DCP, OWN = "DCP, FileSystemWriter", "DCP, StorageWriter", "ShardedCheckpoints"


def measure_on_rank(rank: int, directory: Path, rounds: int) -> None:
    mesh = init_device_mesh("cpu", (RANKS,))
    state = {
        name: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None).clone()
        if tensor.dim()
        else tensor.clone()
        for name, tensor in tsf.load(directory / "state.tsf", mmap=True).items()
    }
    target = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    samples, path = Samples(), directory / "checkpoint"

    def save(tool: str) -> None:
        if tool == OWN:
            with ShardedCheckpoints(path) as checkpoints:
                checkpoints.save(0, state)
        else:
            kind: Any = dcp.FileSystemWriter if tool == PEER else StorageWriter
            dcp.save(state, storage_writer=kind(path))  # Both sync their files by default.

    def load(tool: str) -> None:
        if tool == OWN:
            with ShardedCheckpoints(path, readonly=True) as checkpoints:
                checkpoints.restore(target)
        else:
            kind: Any = dcp.FileSystemReader if tool == PEER else StorageReader
            dcp.load(target, storage_reader=kind(path))

    def timed(measure: str, tool: str, before: Any, action: Any) -> None:
        if rank == 0:
            before(path)
        dist.barrier()
        samples.time(measure, tool, lambda: (action(tool), dist.barrier()))

    for tool in interleaved((PEER, THROUGH_DCP, OWN), rounds):
        timed("Save", tool, remove, save)
        for measure, before in ("Load from disk", evict), ("Load from the page cache", warm):
            for tensor in target.values():
                tensor.zero_()
            timed(measure, tool, before, load)
            assert all(torch.equal(_local(target[name]), _local(state[name])) for name in state)
        dist.barrier()
    if rank == 0:
        size = sum(tensor.nbytes for tensor in state.values())
        print(f"distilgpt2 with AdamW state, {size / 1e6:.0f} MB, on {RANKS} ranks; medians in ms")
        for measure, tools in samples.medians().items():
            for tool in (PEER, THROUGH_DCP, OWN):
                ratio = tools[PEER] / tools[tool]
                print(f"  {measure:26}{tool:24}{tools[tool]:6.0f}  {ratio:.2f} times DCP's speed")
    dist.destroy_process_group()


def _local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[no-any-return]


def on_two_ranks(directory: Path, rounds: int) -> None:
    from .checkpoints import states

    tsf.save(states.distilgpt2("cpu").tensors(), directory / "state.tsf")
    states.distilgpt2.cache_clear()
    on_ranks(RANKS, measure_on_rank, directory, rounds, method="spawn")


def large_model() -> dict[str, tuple[int, ...]]:
    """The shapes of a transformer with 8 billion parameters."""
    width, hidden, keys, tokens = 4096, 14336, 1024, 128256
    block = {"query": (width, width), "key": (keys, width), "value": (keys, width)}
    block |= {"out": (width, width), "gate": (hidden, width), "up": (hidden, width)}
    shapes: dict[str, tuple[int, ...]] = {"embed": (tokens, width), "head": (tokens, width)}
    for layer in range(32):
        shapes |= {f"layers.{layer}.{name}.weight": shape for name, shape in block.items()}
        shapes[f"layers.{layer}.down.weight"] = (width, hidden)
        shapes |= {f"layers.{layer}.norm{number}.weight": (width,) for number in (1, 2)}
    return shapes | {"norm.weight": (width,)}


def simulated(directory: Path) -> None:
    """Rank 0's work is real. The other ranks' messages are made up, and no shard is written."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=SIMULATED_RANKS)
    mesh = init_device_mesh("cpu", (SIMULATED_RANKS,))

    def cell(dims: tuple[int, ...], rank: int) -> Any:
        rows = -(-dims[0] // SIMULATED_RANKS)
        count = min(rows, dims[0] - rank * rows)
        return ((rank * rows, *[0] * len(dims[1:])), (count, *dims[1:])) if count > 0 else None

    def tensor(dims: tuple[int, ...]) -> DTensor:
        local, stride = torch.empty(cell(dims, 0)[1]), (*dims[1:], 1)
        return DTensor.from_local(local, mesh, [Shard(0)], shape=torch.Size(dims), stride=stride)

    tree = {
        part: {name: tensor(dims) for name, dims in large_model().items()}
        for part in ("model", "exp_avg", "exp_avg_sq")
    }
    total = sum(t.numel() * 4 for part in tree.values() for t in part.values())
    cells: dict[Any, Any] = {}
    LocalShards(tree, None, cells)
    local = clocked("each rank, every save: describe its tree", LocalShards, tree, None, cells)
    shapes = [shard.dims for shard in local.tensors]
    held = [[cell(dims, rank) for dims in shapes] for rank in range(SIMULATED_RANKS)]
    messages = list(map(msgpack.packb, held))
    shares = clocked(
        "rank 0, first save only: share the tensors out",
        lambda: assign_to_ranks(local.item_sizes(), received(messages)),
    )
    messages = []
    for rank, (share, _, in_bulk) in enumerate(shares):
        location, digest, start = Entry(1, 0).data_location(rank), os.urandom(16), 64
        stored: list[Any] = []
        for dims in (held[rank][number][1] for number in share):
            stored.append(Reference(dims, tsf.ScalarType.float32, location, digest, start))
            start += aligned(stored[-1].nbytes)
        names = [ShardName(t, held[rank][t][0], "", n < in_bulk) for n, t in enumerate(share)]
        messages.append(msgpack.packb(report(RankData(names, stored, local.own, ""), stored)))
    del held
    path = directory / "manifest.tsf"

    @gc_pause.paused
    def commit() -> None:
        encoded = ShardedSave(local, Share(), 0, None, set()).assemble(received(messages))
        write_file(encoded, *storage.locate(path))

    clocked("rank 0, every save, in the background: write the manifest", commit)
    with tsf.limits(inflated_bytes=total):  # The check would look at the shards' files.
        clocked("each rank, on loading: open the manifest", lambda: tsf.open(path).close())
    count = sum(len(share.written) for share in shares)
    print(
        f"  {len(shapes)} tensors of {total / 1e9:.0f} GB in {count:,} shards: "
        f"the manifest has {path.stat().st_size / 1e6:.1f} MB"
    )
    dist.destroy_process_group()


@gc_pause.paused
def received(messages: list[bytes]) -> list[Any]:
    return [msgpack.unpackb(message, use_list=False) for message in messages]


def clocked(what: str, action: Any, *arguments: Any) -> Any:
    start = time.perf_counter()
    result = action(*arguments)
    print(f"  {what:60}{time.perf_counter() - start:7.3f} s")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["ranks", "simulated"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--directory", help="a directory on the disk to measure")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        if options.only != "simulated":
            on_two_ranks(Path(directory), options.rounds)
        if options.only != "ranks":
            print(f"A model of 8 billion parameters with AdamW state, on {SIMULATED_RANKS:,} ranks")
            simulated(Path(directory))


if __name__ == "__main__":
    main()
