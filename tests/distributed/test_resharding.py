"""What is saved on some ranks comes back with equal bits on any others."""

import os
from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel

import tensorstore_fmt as tsf
from tensorstore_fmt.distributed import PerRank, ShardedCheckpoints
from tensorstore_fmt.distributed.planning import assign_to_ranks
from tensorstore_fmt.storage.local import LocalStore

from .jobs import bits, job, mesh, train


def save_job(rank, directory, options=None, background=False):
    state = job(seed=0, steps=2)
    with ShardedCheckpoints(directory, **(options or {})) as checkpoints:
        checkpoints.read(lambda file: None)  # So that a second job may save the step again.
        checkpoints.save(2, state, background)
        saved = bits(state)
        train(state, 1)
    return saved, bits(state)


def restore_job(rank, directory):
    state = job(seed=1)
    with ShardedCheckpoints(directory, readonly=True) as checkpoints:
        assert checkpoints.restore(state) == 2
    restored = bits(state)
    train(state, 1)
    return restored, bits(state)


@pytest.mark.parametrize(
    ("options", "background"),
    [({}, False), ({}, True), ({"compress": True, "incremental": True}, True)],
)
def test_saved_on_two_ranks_loads_with_equal_bits_on_one_and_three(
    on, tmp_path, options, background
):
    saved, trained_on = on(2, save_job, tmp_path, options, background)[0]
    assert on(2, restore_job, tmp_path) == [(saved, trained_on)] * 2
    assert [restored for restored, _ in on(3, restore_job, tmp_path)] == [saved] * 3
    plain = job(seed=1, sharded=False)
    with tsf.Checkpoints(tmp_path) as checkpoints:
        assert checkpoints.restore(plain) == 2
        path = checkpoints.path()
    assert bits(plain) == saved
    loaded = tsf.load(path)
    assert bits(loaded) == saved
    assert loaded["model"]["head.weight"].data_ptr() == loaded["model"]["embed.weight"].data_ptr()
    tsf.verify(path)


def test_ranks_open_the_directory_of_a_plain_process(on, tmp_path):
    state = job(seed=0, steps=2, sharded=False)
    with tsf.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(2, state)
    assert [restored for restored, _ in on(3, restore_job, tmp_path)] == [bits(state)] * 3


def whole_tensors():
    generator = torch.Generator().manual_seed(0)
    shapes = {"image": (6, 5, 4, 3), "matrix": (33, 18), "short": (1, 40), "none": (0, 4)}
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    tensors["image"] = tensors["image"].contiguous(memory_format=torch.channels_last)
    tensors["half"] = tensors["matrix"].bfloat16()
    return tensors


def spread(tensors, shape, placements):
    return {
        name: distribute_tensor(tensor, mesh(*shape), placements, src_data_rank=None)
        for name, tensor in tensors.items()
    }


LAYOUTS = [
    ((4,), [Shard(0)]),
    ((4,), [Shard(1)]),
    ((4,), [Replicate()]),
    ((2, 2), [Shard(0), Shard(1)]),
    ((2, 2), [Shard(0), Shard(0)]),
    ((2, 2), [Replicate(), Shard(1)]),
]


def between_layouts(rank, directory):
    tensors = whole_tensors()
    with ShardedCheckpoints(directory, keep_last=0) as checkpoints:
        for step, saved_as in enumerate(LAYOUTS):
            checkpoints.save(step, spread(tensors, *saved_as))
            for wanted in LAYOUTS:
                target = spread({k: torch.zeros_like(t) for k, t in tensors.items()}, *wanted)
                checkpoints.restore(target)
                for name, expected in spread(tensors, *wanted).items():
                    assert torch.equal(target[name].to_local(), expected.to_local())
        # Two rows of ranks hold the same shards, and no placement says so.
        row = mesh(2, 2)["b"]
        sub = {k: distribute_tensor(t, row, [Shard(0)]) for k, t in tensors.items()}
        checkpoints.save(len(LAYOUTS), sub)


def test_every_layout_of_a_mesh_loads_into_every_other_and_is_stored_once(on, tmp_path):
    on(4, between_layouts, tmp_path)
    tensors = whole_tensors()
    paths = list(tmp_path.glob("*.tsf"))
    assert len(paths) == len(LAYOUTS) + 1
    for path in paths:
        assert bits(tsf.load(path)) == bits(tensors)
        stored = 0
        for part in [path, *tmp_path.glob(f"data/{path.stem}-*")]:
            with tsf.open(part) as file:
                own = [entry for entry in file.tensor_lists if not entry.location]
                stored += sum(tensor.byte_length for entry in own for tensor in entry.tensors)
        assert stored == sum(tensor.nbytes for tensor in tensors.values())


def layers(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Linear(32, 16))


def save_fsdp_over_tensor_parallel(rank, directory):
    models = layers(0), layers(1)
    for model in models:
        styles = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh(2, 2)["b"], styles)
        fully_shard(model, mesh=mesh(2, 2)["a"])
    with ShardedCheckpoints(directory) as checkpoints:
        checkpoints.save(0, models[0])
        checkpoints.restore(models[1])
    return bits(models[1])


def test_fsdp_over_tensor_parallelism_keeps_its_rows_in_order(on, tmp_path):
    assert on(4, save_fsdp_over_tensor_parallel, tmp_path) == [bits(layers(0))] * 4
    assert bits(tsf.load(next(tmp_path.glob("*.tsf")))) == bits(layers(0))


def odd_values():
    return {
        "ordered": OrderedDict(b=1, a=[(), {}, None]),
        "keys": {1: Counter("aab"), (2, "x"): {3, 4}},
        "numbers": [2**100, float("inf"), 1j, np.float32(2), torch.bfloat16, torch.Size([2])],
        "sparse": torch.eye(40).to_sparse(),
        "vocabulary": tsf.ByteSegmentEncoding([(b"a", 0)], 1, 63),
        "scalar": torch.tensor(3.0),
        "parameter": torch.nn.Parameter(torch.ones(100)),
    }


def save_odd_values(rank, directory):
    tree = odd_values()
    image = whole_tensors()["image"]
    local = image[rank * 3 : rank * 3 + 3]
    tree["image"] = DTensor.from_local(local, mesh(), [Shard(0)])
    tree["array"] = np.arange(100)
    pair = [("x", torch.full((64,), 1.0)), ("y", torch.full((64,), 2.0))]
    tree["any order"] = dict(pair[::-1] if rank else pair)
    tree["own"] = PerRank({"rank": rank, **odd_values(), "large": torch.full((9000 + rank,), rank)})
    with ShardedCheckpoints(directory) as checkpoints:
        checkpoints.save(0, tree, background=True, metadata={"note": "odd"})


def test_a_sharded_tree_holds_all_that_a_plain_one_does(on, tmp_path):
    on(2, save_odd_values, tmp_path)
    with tsf.open(next(tmp_path.glob("*.tsf"))) as file:
        tree = file.load()
        assert file.metadata == {"note": "odd"}
    for found in (tree, *tree["own"]):
        assert tsf.dumps({key: found[key] for key in odd_values()}) == tsf.dumps(odd_values())
    assert torch.equal(tree["image"], whole_tensors()["image"])
    assert tree["image"].is_contiguous(memory_format=torch.channels_last)
    assert type(tree["array"]) is np.ndarray and tree["array"].tolist() == list(range(100))
    assert {key: set(t.tolist()) for key, t in tree["any order"].items()} == {"x": {1}, "y": {2}}
    for rank, own in enumerate(tree["own"]):
        assert own["rank"] == rank and own["large"].tolist() == [rank] * (9000 + rank)


def save_replicas(rank, directory):
    with ShardedCheckpoints(directory) as checkpoints:
        checkpoints.save(0, [torch.full((10_000 * size,), 1.0) for size in (5, 4, 3, 3, 2, 1)])


def test_replicated_state_is_shared_out_evenly(on, tmp_path):
    on(3, save_replicas, tmp_path)
    sizes = [path.stat().st_size for path in (tmp_path / "data").iterdir()]
    assert [round(size / 40_000) for size in sizes] == [6, 6, 6]


def test_a_rank_with_large_shards_is_spared_the_replicas():
    whole, top, bottom = ((0,), (100,)), ((0,), (900,)), ((900,), (100,))
    cells = [[top, whole, whole], [bottom, whole, whole], [None, None, None]]
    assert [share.written for share in assign_to_ranks({0: 4, 1: 4, 2: 4}, cells)] == [
        [0],
        [0, 1, 2],
        [],
    ]


def own_state(rank, fill):
    return {
        "shard": distribute_tensor(torch.full((300, 8), fill), mesh(), [Shard(0)]),
        "tensors": PerRank({"large": torch.full((20_000,), fill + rank)}),
        "position": PerRank(int(fill) + rank),
    }


def save_own_state(rank, directory):
    with ShardedCheckpoints(directory) as checkpoints:
        checkpoints.save(0, own_state(rank, 10.0))


def restore_own_state(rank, directory):
    state, opened = own_state(rank, 0.0), []
    with pytest.MonkeyPatch.context() as patch, ShardedCheckpoints(directory) as checkpoints:
        real = LocalStore.open_reader
        patch.setattr(LocalStore, "open_reader", lambda s, p: opened.append(p) or real(s, p))
        if dist.get_world_size() == 2:
            checkpoints.restore(state)
        else:
            with pytest.raises(tsf.Mismatch, match="saved on 2 ranks, and this job has 3"):
                checkpoints.restore(state)
            with pytest.warns(UserWarning, match="saved on 2 ranks"):
                checkpoints.restore(state, strict=False)
    assert state["shard"].to_local().unique().tolist() == [10]
    files = sorted({os.path.basename(path)[-9:-4] for path in opened if "rank-0" in path})
    return state["position"].value, state["tensors"].value["large"].unique().item(), files


def test_each_rank_reads_only_what_it_needs(on, tmp_path):
    on(2, save_own_state, tmp_path)
    assert on(2, restore_own_state, tmp_path) == [(10, 10, ["00000"]), (11, 11, ["00001"])]
    assert on(3, restore_own_state, tmp_path) == [
        (0, 0, ["00000"]),
        (1, 1, ["00000", "00001"]),
        (2, 2, ["00001"]),
    ]


def save_bad_trees(rank, directory):
    shard = distribute_tensor(torch.ones(4), mesh(), [Shard(0)])
    pending = DTensor.from_local(torch.ones(4), mesh(), [Partial()])
    refusals = [
        ({"w": torch.ones(2 + rank)}, tsf.Mismatch, r"float32\[2\] on rank 0, float32\[3\] on"),
        ({f"layer{rank}": torch.ones(2)}, tsf.Mismatch, "layer1.*no tensor on rank 0"),
        ({"f": PerRank(print if rank else None)}, tsf.UnsupportedValue, "Cannot save f: "),
        ({"a": PerRank([shard])}, tsf.UnsupportedValue, "a/0: it is a DTensor inside a PerRank"),
        ({"sum": pending}, tsf.UnsupportedValue, "Cannot save sum: "),
    ]
    with ShardedCheckpoints(directory) as checkpoints:
        for tree, kind, message in refusals:
            with pytest.raises(kind, match=message):
                checkpoints.save(0, tree, background=True)
        with pytest.raises(tsf.Mismatch, match=r"Rank 0 is saving step 0 .* rank 1 step 1"):
            checkpoints.save(rank, {})
        with pytest.raises(ValueError, match="whole number"):
            checkpoints.save(-rank, {})
        assert checkpoints.steps() == []
        if rank:
            checkpoints.save(1, {"loader": {"position": rank}})
        else:
            with pytest.warns(UserWarning, match="Rank 1 differs from rank 0 in loader/position"):
                checkpoints.save(1, {"loader": {"position": rank}})
        assert checkpoints.load() == {"loader": {"position": 0}}


def test_a_tree_that_one_rank_cannot_save_is_refused_on_all(on, tmp_path):
    on(2, save_bad_trees, tmp_path)


def test_without_a_process_group_the_error_names_the_plain_manager(tmp_path):
    with pytest.raises(tsf.Error, match=r"init_process_group.*tsf\.Checkpoints"):
        ShardedCheckpoints(tmp_path)
