"""Writes small files of every kind, which all later releases must open and resume.

    python -m tools.freeze tests/frozen/VERSION

Files that a release has written are never made again: a new version gets a new directory. The tests
build their expectations from the trees and the jobs here, in `freeze_runs` and in
`freeze_features`, so those may not change either.
"""

import hashlib
import json
import shutil
import sys
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import loops
import tensorstore_fmt as tsf
from loops import schedules
from tools import second_reader
from tools.conformance import json_form
from tools.starts import on_ranks

# Each run's plan, and the step in mid-epoch at which it is stopped.
RUNS = {
    "simple": (loops.Simple(4, schedules.decrement(1, 0.5), ema=0.9), 6),
    "swa": (loops.SWA(4, schedules.cyclic(0.1, 1, 2)), 10),
    "simple-then-swa": (loops.SimpleThenSWA(loops.Simple(2), loops.SWA(3)), 13),
}
METADATA = {"note": "frozen", "numbers": [1, 2.5]}


def pattern(*dims, start=0):
    """Numbers that look like weights, and have the same bits on any machine."""
    n = torch.arange(start, start + int(np.prod(dims)))
    return ((n * n * 7919 + n * 104729) % 2039 - 1019).view(dims) / 1024


def plain():
    tied = nn.Parameter(pattern(4, 3))
    model = OrderedDict(embedding=tied, head=tied, steps=torch.tensor(7), none=torch.ones(0, 2))
    model["conv"] = pattern(2, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    model._metadata = {"": {"version": 1}}
    return {
        "model": model,
        "types": [pattern(3).to(t) for t in (torch.bfloat16, torch.float8_e4m3fn, torch.complex64)],
        "sparse": (torch.eye(3).to_sparse_coo(), torch.eye(3).to_sparse_csr()),
        "numpy": [np.asfortranarray(np.arange(6, dtype=np.int16).reshape(2, 3)), np.float32(1.5)],
        "torch": [torch.float16, torch.device("cuda", 1), torch.Size([2, 3])],
        "keys": {0: None, (1, "a"): True, b"b": Counter(a=2), 2.5: {1, 2}, "é": frozenset()},
        "numbers": [2**100, -(2**63), float("inf"), float("nan"), -0.0, 1 - 2j],
    }


def compressed():
    """A file for each, since small tensors share a chunk: every width, and the other codecs."""
    noise = torch.tensor(list(hashlib.shake_128(b"noise").digest(512)), dtype=torch.uint8)
    return {
        "bool": pattern(4096) > 0,
        "bfloat16": pattern(2048).bfloat16(),
        "float32": pattern(1024),
        "int64": torch.arange(512),
        "zeros-and-noise": [torch.zeros(600_000), noise],
    }


def vocabulary():
    table = [(bytes([byte]), byte) for byte in b"abc "] + [(b"ab", 1), (b"abc", 2)]
    return {
        rule: tsf.ByteSegmentEncoding(table, 0, 63, special_tokens={"<end>": 3}, rule=rule)
        for rule in ("longest", "first")
    }


def incremental(step):
    return {"frozen": pattern(16, 16), "trained": pattern(8, 8, start=step), "step": step}


def sharded():
    return {"rows": pattern(5, 8), "columns": pattern(3, 6, start=1), "copied": pattern(40)}


def _save_shards(rank, directory):
    from torch.distributed import device_mesh, tensor

    from tensorstore_fmt.distributed import PerRank, ShardedCheckpoints

    mesh, tree = device_mesh.init_device_mesh("cpu", (2,)), sharded()
    for axis, name in enumerate(("rows", "columns")):
        tree[name] = tensor.distribute_tensor(tree[name], mesh, [tensor.Shard(axis)])
    with ShardedCheckpoints(directory) as checkpoints:
        checkpoints.save(1, tree | {"position": PerRank(10 + rank)})


def job(name, directory):
    """It draws from torch's generator, but only in ways that are the same on every processor."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(5, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2)
    )
    data = TensorDataset(pattern(16, 5), pattern(16, 2, start=100))

    def loss(model, batch):
        noise = torch.rand(batch[0].shape) * 0.2 * model.training
        return nn.functional.mse_loss(model(batch[0] + noise), batch[1])

    return {
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-3),
        "train_loader": DataLoader(data, 4, shuffle=True),
        "validation": DataLoader(data, 8),
        "loss": loss,
        "plan": RUNS[name][0],
        "snapshots": directory and loops.Snapshots(directory, keep_last=1),
        "config": {"width": 6},
        "extras": {"vocabulary": vocabulary()["longest"]},
        "listeners": [],
    }


def ending(arguments):
    """Run to the end: the result, and its losses and weights as one list of numbers."""
    result = loops.fit(**arguments)
    losses = [loss for row in result.history for loss in (row.training_loss, row.validation_loss)]
    weights = [tensor.flatten().float() for tensor in arguments["model"].state_dict().values()]
    return result, losses + torch.cat(weights).tolist()


def content_hash(form):
    return hashlib.sha256(json.dumps(form, sort_keys=True).encode()).hexdigest()


def freeze(root):
    root.mkdir(parents=True)
    on_ranks(2, _save_shards, root / "sharded", method="spawn")
    tsf.save(plain(), root / "plain.tsf", metadata=METADATA)
    for name, tree in compressed().items():
        tsf.save(tree, root / f"compressed-{name}.tsf", compress=True)
    tsf.save(vocabulary(), root / "vocabulary.tsf")
    with tsf.Checkpoints(root / "incremental", incremental=True) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, incremental(step))
    expected = {}
    for name, (_, stop) in RUNS.items():
        with loops.Run(**job(name, root / name)) as run:
            next(e for e in run if isinstance(e, loops.events.StepEnded) and e.step == stop)
        (path,) = (root / name).glob("*.tsf")
        assert second_reader.read(path) == json_form.of_file(path)
        content = content_hash(second_reader.read(path))
        expected[name] = {"content": content, "unbroken": ending(job(name, None))[1]}
    (root / "runs.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    from tools import freeze_features, freeze_runs

    torch.set_num_threads(1)
    freeze(root := Path(sys.argv[1]).resolve())
    freeze_runs.freeze(root / "stages")
    freeze_features.freeze(root / "features")
    for lock in list(root.rglob(".lock")):
        lock.unlink()
    for checks in list(root.rglob("checks")):
        shutil.rmtree(checks)  # They hold the bits of this processor.
