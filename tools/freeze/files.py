"""Files with every feature of the format but `folder`, which the trainers in `hosts` write."""

import argparse
import hashlib
from collections import Counter, OrderedDict, deque
from unittest import mock

import numpy as np
import torch
from torch import nn

import tensorstore_fmt as tsf
from tools.starts import on_ranks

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


def objects():
    return {"options": argparse.Namespace(lr=0.5, layers=(1, 2)), "recent": deque([1, 2], 5)}


def weights(step):
    """A step changes a few elements."""
    noise = torch.tensor(list(hashlib.shake_128(b"weights").digest(4 * 8192))).view(4, -1)
    values = (noise[0] - noise[1]) * (noise[2] + noise[3] * 256) / 2**24
    values[:step] += 1
    return {"weights": values.bfloat16(), "step": step}


def vocabulary_with_a_template():
    table, special = [(b"a", 0), (b"b", 1), (b"", 2)], {"<start>": 3}
    options = {"rule": "tiktoken", "definition": ".", "template": ([3], [])}
    return tsf.ByteSegmentEncoding(table, special_tokens=special, **options)


def placed():
    """Each tensor's key is its place."""
    return {"accelerator": pattern(3), "pinned": pattern(4)}


def _save_placed(path):
    """Lazy tensors can have a place without a GPU."""
    tsf.save(placed(), path)
    with tsf.open(path) as file:
        tensors = file.lazy().items()
        tsf.save(
            {at: one.with_options(one.options._replace(place=at)) for at, one in tensors}, path
        )


def _save_shards(rank, directory, as_grids):
    from torch.distributed import device_mesh, tensor

    from tensorstore_fmt.distributed import PerRank, ShardedCheckpoints, planning

    mesh = device_mesh.init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    own = {"differs": pattern(4, start=rank)} if as_grids else {"position": PerRank(10 + rank)}
    tree = sharded() | own
    for axis, name in enumerate(("rows", "columns")):
        tree[name] = tensor.distribute_tensor(tree[name], mesh, [tensor.Shard(axis)])
    many = mock.patch.object(planning, "MANY_RANKS", 2 if as_grids else planning.MANY_RANKS)
    with many, ShardedCheckpoints(directory) as checkpoints:
        checkpoints.save(1, tree)


def freeze(root):
    (features := root / "features").mkdir()
    on_ranks(2, _save_shards, root / "sharded", False)
    on_ranks(3, _save_shards, features / "grids", True)
    tsf.save(plain(), root / "plain.tsf", metadata=METADATA)
    for name, tree in compressed().items():
        tsf.save(tree, root / f"compressed-{name}.tsf", compress=True)
    tsf.save(vocabulary(), root / "vocabulary.tsf")
    with tsf.Checkpoints(root / "incremental", incremental=True) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, incremental(step))
    tsf.save(objects(), features / "objects.tsf")
    tsf.save(vocabulary_with_a_template(), features / "template.tsf")
    _save_placed(features / "places.tsf")
    tsf.save(weights(0), features / "base.tsf", compress=True)
    tsf.save(weights(9), features / "differences.tsf", base=features / "base.tsf")
    tsf.save({"weights": weights(0)["weights"]}, features / "base.safetensors")
    tsf.save(weights(9), features / "base-tensors.tsf", base=features / "base.safetensors")
