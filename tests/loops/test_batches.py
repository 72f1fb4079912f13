from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

from loops.batches import AmbiguousBatchSize, batch_size, on_device, to_device
from loops.data import ResumableLoader
from tests.loops.data.support import Noisy, until

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Sample:
    x: torch.Tensor
    name: str


class Graph:
    def to(self, device):
        return f"graph on {device}"


def test_nested_batches_move_in_containers_of_their_own_types():
    x = torch.zeros(2)
    batch = OrderedDict(a=Pair(x, [x, (x, 3)]), b=Sample(x, "n"), c=UserDict(x=x), d=Graph())
    moved = to_device(batch, "meta")
    assert [type(moved), *map(type, moved.values())] == [OrderedDict, Pair, Sample, UserDict, str]
    tensors = [moved["a"].x, moved["a"].y[0], moved["a"].y[1][0], moved["b"].x, moved["c"]["x"]]
    assert all(tensor.is_meta for tensor in tensors)
    assert (moved["a"].y[1][1], moved["b"].name, moved["d"]) == (3, "n", "graph on meta")
    assert batch["b"].x is batch["c"]["x"] is x


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    moved = to_device([pack_sequence([torch.zeros(3), torch.zeros(2)])], "meta")[0]
    assert moved.data.is_meta and moved.batch_sizes.is_cpu


def test_a_batch_that_is_there_already_is_not_rebuilt():
    batch = {"x": [torch.zeros(2)], "y": Sample(torch.zeros(2), "n")}
    assert to_device(batch, "cpu") is batch


@pytest.mark.parametrize(
    "batch",
    [
        torch.zeros(4, 2),
        [torch.zeros(4, 2), np.zeros(4)],
        {"x": Sample(torch.zeros(4), "n"), "scale": torch.tensor(2.0), "ids": list("abcd")},
        pack_sequence([torch.zeros(n) for n in (9, 5, 2, 1)]),
    ],
)
def test_the_size_is_the_first_dimension_that_all_parts_share(batch):
    assert batch_size(batch) == 4


@pytest.mark.parametrize(
    ("batch", "cause"), [((torch.zeros(7, 4), torch.zeros(4)), r"\[4, 7\]"), (3, "no tensor")]
)
def test_an_ambiguous_size_asks_for_a_weight(batch, cause):
    with pytest.raises(AmbiguousBatchSize, match=f"{cause}.*weight="):
        batch_size(batch)


def test_on_device_moves_every_batch_of_the_epoch():
    loader = ResumableLoader(DataLoader(Noisy(10), 3))
    assert [(b.is_meta, loader.position) for b in on_device(loader, "meta")] == [
        (True, position) for position in (1, 2, 3, 4)
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("pin_memory", [False, True])
def test_copying_to_cuda_keeps_batches_and_position_and_never_waits(pin_memory):
    batches, states = until(ResumableLoader(DataLoader(Noisy(40), 3, shuffle=True), 0), 1)
    loader = ResumableLoader(DataLoader(Noisy(40), 3, shuffle=True, pin_memory=pin_memory), 0)
    torch.cuda.init()
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = [(batch + 0, loader.state_dict()) for batch in on_device(loader, "cuda")]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(batch.is_cuda for batch, _ in got)
    assert [batch.tolist() for batch, _ in got] == batches
    assert [state for _, state in got] == [state for _, state in states[1:-1]]
