"""Tensors that ranks hold under one name, and that turn out to differ."""

import collections
import dataclasses

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Replicate, Shard

import tensorstore_fmt as tsf
from tensorstore_fmt.distributed import PerRank, ShardedCheckpoints, StorageReader
from tests.gpu.overlap import held_back
from tools import second_reader

from .jobs import mesh


def state(rank, device="cpu"):
    large, same = torch.full((5000,), float(rank == 2)).to(device), torch.ones(5000).to(device)
    return {"same": same, "large": large, "tied": large, "small": torch.tensor(rank).to(device)}


def listed(tree):
    return {name: tensor.unique().tolist() for name, tensor in tree.items()}


def save_and_restore(rank, directory, mode):
    tree = state(rank, "cuda" if "overlap" in mode else "cpu")
    with (
        held_back(),
        ShardedCheckpoints(directory, incremental=mode == "incremental") as checkpoints,
    ):
        overlap = [tree["large"], tree["same"]] if "overlap" in mode else []
        overlap = [] if mode == "overlap on one" and rank else overlap
        checkpoints.save(1, tree, mode != "foreground", overlap=overlap)
        assert checkpoints.wait_for_copy()
        for tensor in tree.values():
            tensor.fill_(9)
        checkpoints.restore(tree)
        return listed(tree), listed(checkpoints.load())


def restore_on_fewer(rank, directory):
    with ShardedCheckpoints(directory) as run, pytest.warns(match="saved on 3 ranks.*of rank 0"):
        run.restore(tree := state(5))
    return listed(tree)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "mode",
    [
        "foreground",
        "background",
        "incremental",
        *(pytest.param(mode, marks=pytest.mark.gpu) for mode in ("overlap", "overlap on one")),
    ],
)
def test_each_rank_gets_its_own_back_and_any_other_reader_gets_rank_0s(on, tmp_path, mode):
    assert on(3, save_and_restore, tmp_path, mode) == [(listed(state(r)),) * 2 for r in range(3)]
    assert on(2, restore_on_fewer, tmp_path) == [listed(state(0))] * 2
    (path,) = tmp_path.glob("*.tsf")
    with pytest.warns(UserWarning, match="differed in large, tied, small.*of rank 0"):
        assert listed(tsf.load(path)) == listed(state(0))
    assert second_reader.read(path, (2, 3)) != second_reader.read(path)
    with tsf.open(path) as file:
        assert "objects" not in file.features
        assert file.version == (1, 2 if "overlap" in mode else 1)  # 1.2 notes a tensor's device.


def read_in_every_way(rank, directory):
    with ShardedCheckpoints(directory) as checkpoints:
        checkpoints.save(1, state(rank))
    dcp.load(through_dcp := state(7), storage_reader=StorageReader(directory))
    with tsf.open(directory) as file, tsf.Checkpoints(directory, readonly=True) as run:
        sliced = file.load() | {"large": file.slice("large")[:9]}
        return list(map(listed, (tsf.load(directory), run.load(), sliced, through_dcp)))


@pytest.mark.filterwarnings("error")
def test_every_reader_in_the_job_gives_a_rank_its_own(on, tmp_path):
    assert on(3, read_in_every_way, tmp_path) == [[listed(state(r))] * 4 for r in range(3)]
    with tsf.open(tmp_path) as file:
        assert file.load("same").all()


def save_alike(rank, directory):
    with ShardedCheckpoints(directory) as checkpoints:
        checkpoints.save(1, state(0))


def test_equal_replicas_are_stored_once_in_a_file_of_the_first_version(on, tmp_path):
    on(3, save_alike, tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.tsf")) < 2.2 * 20_000
    with tsf.open(tmp_path) as file:
        assert file.version == (1, 0)


@dataclasses.dataclass
class Held:
    weight: object
    history: object


def hybrid(rank, fill):
    weight = DTensor.from_local(torch.full((40,), fill), mesh(2, 2), [Replicate(), Shard(0)])
    return Held(weight, PerRank(collections.deque([fill] * (rank + 1), 7)))


def save_hybrid(rank, directory):
    with ShardedCheckpoints(directory) as checkpoints:
        checkpoints.save(1, {"held": hybrid(rank, float(rank))})
        checkpoints.restore({"held": (held := hybrid(0, 9.0))})
    return held.weight.to_local().unique().tolist(), list(held.history.value)


def test_replicas_of_a_shard_inside_an_object_come_back_to_their_ranks(on, tmp_path):
    assert on(4, save_hybrid, tmp_path) == [([rank], [rank] * (rank + 1)) for rank in range(4)]
    with pytest.warns(UserWarning, match="differed in held/weight"):
        assert tsf.load(tmp_path)["held"]["weight"].tolist() == [0] * 40 + [1] * 40
