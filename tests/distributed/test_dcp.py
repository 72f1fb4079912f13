"""The storage layer for torch.distributed.checkpoint, with DCP's own as the oracle."""

import errno
import io
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import tensorstore_fmt as tsf
from tensorstore_fmt.distributed import StorageReader, StorageWriter
from tensorstore_fmt.storage import local

from .jobs import bits, flip_a_bit, job, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def state_of(state):
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    return {"model": model, "optimizer": optimizer}


def save_both_ways(rank, ours, theirs, background):
    state = job(seed=0, steps=2)
    tree = state_of(state) | {"step": 2, f"rank {rank}": {"seed": rank}}
    saved = bits(state_of(state))
    dcp.save(tree, storage_writer=dcp.FileSystemWriter(theirs))
    if background:
        group = dist.new_group(backend="gloo")
        future = dcp.async_save(tree, storage_writer=StorageWriter(ours), process_group=group)
        train(state, 1)
        future.result()
    else:
        dcp.save(tree, storage_writer=StorageWriter(ours, compress=True))
    return saved


def load_both_ways(rank, ours, theirs):
    found = []
    for reader in StorageReader(ours), dcp.FileSystemReader(theirs):
        state = job(seed=1, sharded=dist.is_initialized())
        tree = state_of(state) | {"step": None, "rank 1": {"seed": None}}
        dcp.load(tree, storage_reader=reader)
        assert (tree["step"], tree["rank 1"]) == (2, {"seed": 1})
        parts = {"model_state_dict": tree["model"], "optim_state_dict": tree["optimizer"]}
        set_state_dict(state["model"], state["optimizer"], **parts)
        found.append(bits(state_of(state)))
    return found


@pytest.mark.sampled
@pytest.mark.parametrize("background", [False, True])
def test_saved_by_dcp_on_two_ranks_loads_with_equal_bits_on_one_and_three(on, tmp_path, background):
    places = tmp_path / "ours", tmp_path / "theirs"
    saved = on(2, save_both_ways, *places, background)[0]
    assert on(3, load_both_ways, *places) == [[saved, saved]] * 3
    assert load_both_ways(0, *places) == [saved, saved]
    tree = tsf.load(places[0] / "checkpoint.tsf")
    assert bits({key: tree[key] for key in ("model", "optimizer")}) == saved
    assert tree["model"]["head.weight"].data_ptr() == tree["model"]["embed.weight"].data_ptr()


def nested(fill):
    return {
        "list": [torch.full((40,), fill), {}, {"deep": [fill, [fill]]}, fill],
        "tuple": (torch.full((40,), fill), fill),
        "array": np.full(40, fill),
        "numbers": {3: 2**100 * int(fill), "dtype": torch.float16 if fill else None},
        "empty": torch.zeros(0, 3),
        "image": torch.full((2, 3, 4, 5), fill).contiguous(memory_format=torch.channels_last),
    }


def test_nested_values_come_back_and_nothing_is_pickled_on_the_way_out(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(torch, "save")
        dcp.save(nested(1.0), storage_writer=StorageWriter(tmp_path))
    target = nested(0.0)
    target["numbers"] = {"3": 0, "dtype": None}  # Beside an int key, DCP would set a str.
    # DCP's planner asks for a value where the list has its empty dict.
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(target, storage_reader=StorageReader(tmp_path), planner=planner)
    expected = nested(1.0) | {"numbers": {"3": 2**100, "dtype": torch.float16}}
    assert tsf.dumps(target) == tsf.dumps(expected)
    assert tsf.dumps(tsf.load(tmp_path / "checkpoint.tsf")) == tsf.dumps(expected)


def test_dcp_loads_from_a_plain_file_or_a_directory_of_checkpoints(tmp_path):
    with tsf.Checkpoints(tmp_path) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"state": {0: torch.full((3,), step)}, "step": step})
        for path, step in (checkpoints.path(1), 1), (tmp_path, 2):
            target = {"state": {0: torch.full((3,), 0)}, "step": 0}
            dcp.load(target, storage_reader=StorageReader(path))
            assert (target["state"][0].tolist(), target["step"]) == ([step] * 3, step)


class Doubling(dcp.DefaultSavePlanner):
    def transform_object(self, item, value):
        return super().transform_object(item, value * 2)


class Pickling(dcp.DefaultSavePlanner):
    def transform_object(self, item, value):
        return io.BytesIO(pickle.dumps(print))


class OneBuffer(dcp.DefaultLoadPlanner):
    buffer = torch.zeros(40)

    def resolve_tensor(self, item):
        return self.buffer

    def commit_tensor(self, item, tensor):
        self.state_dict[item.dest_index.fqn].copy_(tensor)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_planners_of_the_users_own_are_obeyed(tmp_path):
    tree = {"a": torch.ones(40), "b": torch.ones(40) * 2, "n": 3}
    dcp.save(tree, storage_writer=StorageWriter(tmp_path), planner=Doubling())
    dcp.load(tree, storage_reader=StorageReader(tmp_path), planner=OneBuffer())
    assert (tree["a"][0], tree["b"][0], tree["n"]) == (2, 4, 6)
    with pytest.raises(dcp.CheckpointException, match="Cannot save n: Pickling turned it into"):
        dcp.save({"n": 3}, storage_writer=StorageWriter(tmp_path), planner=Pickling())
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    dcp.save({"in": {1: tree["a"]}}, storage_writer=StorageWriter(tmp_path), planner=planner)
    assert StorageReader(tmp_path).read_metadata().state_dict_metadata.keys() == {"in"}


def test_another_dtype_is_refused_unless_a_cast_is_asked_for(tmp_path):
    dcp.save({"w": torch.full((50,), 1.5)}, storage_writer=StorageWriter(tmp_path))
    target = {"w": torch.zeros(50, dtype=torch.bfloat16)}
    with pytest.raises(dcp.CheckpointException, match=r"w: saved as torch\.float32, not torch\.bf"):
        dcp.load(target, storage_reader=StorageReader(tmp_path))
    assert not target["w"].any()
    dcp.load(target, storage_reader=StorageReader(tmp_path, cast=True))
    assert target["w"].tolist() == [1.5] * 50


def test_an_optimizer_that_would_get_no_moments_is_refused(tmp_path):
    saved, fresh = job(0, steps=1, sharded=False), job(1, sharded=False)
    dcp.save(saved, storage_writer=StorageWriter(tmp_path))
    before = tsf.dumps(fresh["model"])
    with pytest.raises(dcp.CheckpointException, match=r"optimizer\.state\.0.* would not be loaded"):
        dcp.load(fresh, storage_reader=StorageReader(tmp_path))
    assert tsf.dumps(fresh["model"]) == before
    saved["optimizer"].state.popitem()  # As for a parameter that has had no gradient yet.
    with pytest.raises(dcp.CheckpointException, match="would not be loaded"):
        dcp.load(saved, storage_reader=StorageReader(tmp_path))
    dcp.load({"model": fresh["model"]}, storage_reader=StorageReader(tmp_path))
    assert tsf.dumps(fresh["model"]) == tsf.dumps(saved["model"])


def test_bad_calls_and_damage_are_named(tmp_path):
    tree = {"w": torch.ones(500)}
    dcp.save(tree, storage_writer=StorageWriter(tmp_path))
    with pytest.raises(dcp.CheckpointException, match="Cannot save f: it is a "):
        dcp.save({"f": print}, storage_writer=StorageWriter(tmp_path))
    with pytest.raises(dcp.CheckpointException, match="overwrite is False"):
        dcp.save(tree, storage_writer=StorageWriter(tmp_path, overwrite=False))
    with pytest.raises(ValueError, match="use_collectives=False"):
        dcp.save(tree, storage_writer=StorageWriter(tmp_path), use_collectives=False)
    flip_a_bit(next((tmp_path / "shards").iterdir()))
    with pytest.raises(dcp.CheckpointException, match=r"fails its checksum \(w\)"):
        dcp.load(tree, storage_reader=StorageReader(tmp_path))
    dcp.save(tree, checkpoint_id=tmp_path / "theirs")
    with pytest.raises(FileNotFoundError, match="DCP's own format"):
        StorageReader(tmp_path / "theirs").read_metadata()


def overwrite(rank, directory):
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)

    def save(fill):
        tree = {f"w{number}": torch.full((99,), fill) for number in range(2)}
        dcp.save(tree, storage_writer=StorageWriter(directory), planner=planner)

    def full(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(1.0)
    with pytest.MonkeyPatch.context() as patch:
        if rank:
            patch.setattr(local.Appender, "write", full)
        with pytest.raises(dcp.CheckpointException, match="No space"):
            save(2.0)
    assert [t[0] for t in tsf.load(directory / "checkpoint.tsf").values()] == [1, 1]
    save(3.0)
    assert [t[0] for t in tsf.load(directory / "checkpoint.tsf").values()] == [3, 3]
    assert len(list((directory / "shards").iterdir())) == 2


def test_a_failed_overwrite_leaves_the_old_checkpoint_and_the_next_one_cleans_up(on, tmp_path):
    on(2, overwrite, tmp_path)


def save_different_values(rank, directory):
    tree = {"same": 1, "loader": {"position": rank}}
    if rank:
        dcp.save(tree, storage_writer=StorageWriter(directory))
        return
    with pytest.warns(UserWarning, match=r"The ranks differ in loader\.position, and"):
        dcp.save(tree, storage_writer=StorageWriter(directory))


def test_plain_values_that_differ_under_one_name_are_pointed_out(on, tmp_path):
    on(2, save_different_values, tmp_path)
