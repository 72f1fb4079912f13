"""A small FSDP2 job, and its state as whole tensors by torch's own means."""

from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from tensorstore_fmt.format.tree import map_leaves, walk


@cache
def mesh(*shape, device="cpu"):
    shape = shape or (dist.get_world_size(),)
    return init_device_mesh(device, shape, mesh_dim_names=("a", "b")[: len(shape)])


class Model(nn.Module):
    """Tied weights, uneven shards, a weight of one row, and buffers that are not sharded."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(37, 16)
        self.hidden = nn.Linear(16, 16)
        self.gate = nn.Linear(16, 1)
        self.head = nn.Linear(16, 37, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("table", torch.randn(50, 16))

    def forward(self, tokens):
        hidden = self.hidden(self.embed(tokens) + self.table[tokens])
        return self.head(hidden * self.gate(hidden).sigmoid())


def job(seed, steps=0, sharded=True):
    torch.manual_seed(seed)
    model = Model()
    if sharded:
        fully_shard(model, mesh=mesh())
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.01)}
    train(state, steps)
    return state


def train(state, steps):
    for step in range(steps):
        tokens = (torch.arange(8) * 3 + step) % 37
        nn.functional.cross_entropy(state["model"](tokens), tokens.flip(0)).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()


def bits(tree):
    """Each leaf by its path, in a form that compares exactly."""

    def whole(leaf):
        if hasattr(leaf, "state_dict"):
            return map_leaves(leaf.state_dict(), whole)
        if not isinstance(leaf, torch.Tensor):
            return leaf
        leaf = leaf.full_tensor() if isinstance(leaf, DTensor) else leaf
        data = leaf.detach().to_dense().flatten().clone().view(torch.uint8)
        return f"{leaf.dtype} {list(leaf.shape)} {data.numpy().tobytes().hex()}"

    return dict(walk(map_leaves(tree, whole)))


def flip_a_bit(path, at=100):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
