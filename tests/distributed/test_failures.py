"""One rank's trouble is raised on all, hangs none, and costs no committed checkpoint."""

import errno
import itertools
import os
import signal
import threading
import time
import warnings
from contextlib import nullcontext, suppress
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

import tensorstore_fmt as tsf
from tensorstore_fmt.checkpoints import staging
from tensorstore_fmt.distributed import PerRank, ShardedCheckpoints
from tensorstore_fmt.storage import local
from tests.gpu.overlap import held_back

from .jobs import flip_a_bit, mesh
from .ranks import Group


def state(fill, device="cpu"):
    shards = distribute_tensor(torch.full((64, 8), float(fill)), mesh(device=device), [Shard(0)])
    return {"shards": shards, "replica": torch.full((100,), float(fill)).to(device), "step": fill}


def values(tree):
    shards = tree["shards"].to_local().flatten()
    return {*shards.tolist(), *tree["replica"].tolist(), tree["step"]}


def data_files(directory):
    return sorted(path.name for path in (directory / "data").iterdir())


def die_in_mid_save(rank, directory, victim, moment, background):
    checkpoints = ShardedCheckpoints(directory, keep_last=1)
    checkpoints.save(1, state(1))
    replace = os.replace

    def replace_or_die(source, target):
        if ("rank-0" in os.path.basename(target)) == (moment == "shard"):
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target)

    tree = state(2)
    dist.barrier()
    if rank == victim:
        os.replace = replace_or_die
    with pytest.raises(tsf.Error, match="lost contact with another rank"), checkpoints:
        checkpoints.save(2, tree, background)
    return "raised"


def restore_and_go_on(rank, directory):
    with ShardedCheckpoints(directory, keep_last=1) as checkpoints:
        step = checkpoints.restore(tree := state(0))
        left = data_files(directory)
        checkpoints.save(3, state(3))
    return step, values(tree), left


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("victim", "moment", "background"), [(1, "shard", True), (0, "manifest", False)]
)
def test_a_rank_killed_in_mid_save_leaves_the_previous_checkpoint(
    on, tmp_path, victim, moment, background
):
    with Group(2) as group:
        outcomes = group.run(die_in_mid_save, tmp_path, victim, moment, background)
    assert (outcomes[victim], outcomes[1 - victim]) == ("died", "raised")
    first = [f"00000001-step-1-rank-0000{rank}.tsf" for rank in range(2)]
    assert on(2, restore_and_go_on, tmp_path) == [(1, {1}, first)] * 2
    assert not list(tmp_path.rglob("*partial"))


def fail(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def fail_on_one_rank(rank, directory, device):
    with ShardedCheckpoints(directory, keep_last=1) as checkpoints:
        checkpoints.save(1, state(1))
        for victim in range(2):
            for owner, name in (local.Appender, "write"), (staging, "OrderedPool"):
                for mode in ("foreground", "background", "overlap")[owner is staging :]:
                    tree = state(2, device)
                    overlap = [tree["shards"]] if mode == "overlap" else []
                    with pytest.MonkeyPatch.context() as patch:
                        if rank == victim:
                            patch.setattr(owner, name, fail)
                        with pytest.raises(OSError, match="No space") as caught:
                            checkpoints.save(2, tree, mode != "foreground", overlap=overlap)
                            checkpoints.wait()
                    assert caught.value.errno == errno.ENOSPC
                    assert (f"On rank {victim}" in str(caught.value)) == (rank != victim)
        assert checkpoints.restore(tree) == 1 and values(tree) == {1}
        checkpoints.save(3, state(3))
        assert checkpoints.steps() == [3] and len(data_files(directory)) == 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(devices=2))])
def test_a_save_that_fails_on_one_rank_raises_on_all_and_prunes_nothing(on, tmp_path, device):
    on(2, fail_on_one_rank, tmp_path, device)


def save_low_and_after_a_move(rank, directory):
    with ShardedCheckpoints(directory / "run", keep_last=1) as checkpoints:
        checkpoints.save(9, state(9))
        with pytest.raises(ValueError, match="as far as step 9"):
            checkpoints.save(1, state(1))
        if not rank:
            (directory / "run").rename(directory / "old")
        with pytest.raises(tsf.Locked, match="moved it"):
            checkpoints.save(10, state(10))


def test_a_lower_step_and_a_moved_directory_stop_all_ranks(on, tmp_path):
    on(2, save_low_and_after_a_move, tmp_path)
    assert os.listdir(tmp_path) == ["old"] and tsf.load(tmp_path / "old")["step"] == 9


def save_steps(rank, directory, *steps):
    with ShardedCheckpoints(directory) as checkpoints:
        for step in steps:
            checkpoints.save(step, state(step))


def restore(rank, directory):
    with warnings.catch_warnings(record=True) as said, ShardedCheckpoints(directory) as checkpoints:
        warnings.simplefilter("always")
        try:
            step = checkpoints.restore(tree := state(0))
        except tsf.CorruptFile as error:
            return str(error)
    return step, values(tree), [str(warning.message) for warning in said]


def test_damage_that_one_rank_meets_makes_all_fall_back_together(on, tmp_path):
    on(2, save_steps, tmp_path, 1, 2, 3)
    (tmp_path / "data/00000003-step-3-rank-00000.tsf").unlink()
    flip_a_bit(tmp_path / "data/00000002-step-2-rank-00001.tsf")
    first, second = on(2, restore, tmp_path)
    assert first[:2] == (1, {1}) and second == (1, {1}, [])
    assert "which is missing" in first[2][0] and "fails its checksum" in first[2][1]
    assert len(list(tmp_path.glob("*.damaged"))) == 2
    flip_a_bit(tmp_path / "data/00000001-step-1-rank-00001.tsf")
    assert all("is intact" in message for message in on(2, restore, tmp_path))


class Own(Exception):
    pass


def raise_in_read(rank, directory):
    def read(file):
        raise (Own("no") if rank else tsf.CorruptFile("damaged"))

    with ShardedCheckpoints(directory) as checkpoints:
        with pytest.raises(Own, match="no"):
            checkpoints.read(read)
        assert checkpoints.read(lambda file: (rank, file.load("step"))) == (rank, 2)


def test_damage_on_one_rank_does_not_hide_another_ranks_error(on, tmp_path):
    on(2, save_steps, tmp_path, 1, 2)
    on(2, raise_in_read, tmp_path)


def overlap_copies(rank, directory):
    with held_back(lambda: time.sleep(0.2)), ShardedCheckpoints(directory) as checkpoints:
        tree = state(1, "cuda")
        checkpoints.save(1, tree, background=True, overlap=[tree["shards"]])
        tree["replica"] += 5
        assert checkpoints.wait_for_copy()
        tree["shards"] += 5
        checkpoints.save(2, tree, background=True, overlap=[tree["shards"]])
        if rank:
            tree["shards"].mul_(2)
        assert not checkpoints.wait_for_copy()
        assert checkpoints.restore(tree) == 1 and values(tree) == {1}
        # Only one of the ranks has to write this tensor.
        checkpoints.save(3, tree, background=True, overlap=[tree["replica"]])
        assert checkpoints.wait_for_copy()
    assert checkpoints.steps() == [1, 3]


@pytest.mark.gpu(devices=2)
def test_a_change_during_one_ranks_copy_drops_that_checkpoint_on_all(on, tmp_path):
    on(2, overlap_copies, tmp_path)


def train_during_a_save(rank, directory):
    go, write = threading.Event(), local.Appender.write
    with pytest.MonkeyPatch.context() as patch, ShardedCheckpoints(directory) as checkpoints:
        patch.setattr(local.Appender, "write", lambda *a: go.wait(60) and write(*a))
        checkpoints.save(1, tree := state(1), background=True)
        for number in range(20):
            tree["shards"] += 1
            dist.all_reduce(tree["replica"])
            if number == 10:
                assert checkpoints.steps() == []
                go.set()
        assert checkpoints.restore(tree) == 1 and values(tree) == {1}


def test_ranks_train_and_talk_during_a_background_save(on, tmp_path):
    on(2, train_during_a_save, tmp_path)


def leave_alone(rank, directory):
    checkpoints, tree = ShardedCheckpoints(directory), state(1, "cuda")
    with suppress(MemoryError), held_back(), checkpoints:
        checkpoints.save(1, tree, background=True, overlap=[tree["shards"]])
        if rank:
            raise MemoryError
        dist.barrier()  # As in a backward pass, until the other rank has left.
    if rank:
        dist.barrier()
    assert checkpoints.steps() == [1]


@pytest.mark.gpu(devices=2)
def test_a_rank_that_leaves_on_an_error_does_not_wait_for_those_that_wait_for_it(on, tmp_path):
    on(2, leave_alone, tmp_path)


def open_taken(rank, directory):
    with pytest.raises(tsf.Locked, match="is in use by process"):
        ShardedCheckpoints(directory)
    with ShardedCheckpoints(directory, readonly=True) as checkpoints:
        assert checkpoints.restore({}) is None


def test_a_second_job_is_refused_on_all_its_ranks(on, tmp_path):
    with tsf.Checkpoints(tmp_path):
        on(2, open_taken, tmp_path)


def save_to_own_disks(rank, directory):
    with ShardedCheckpoints(directory / str(rank)) as checkpoints:
        with pytest.raises(tsf.Error, match="rank 0 cannot see it"):
            checkpoints.save(1, state(1))
        assert checkpoints.steps() == []


def test_ranks_that_share_no_disk_commit_nothing(on, tmp_path):
    on(2, save_to_own_disks, tmp_path)


def keep_and_rewind(rank, directory):
    frozen = distribute_tensor(torch.arange(40_000.0), mesh(), [Shard(0)])
    for steps in (1, 2, 3), (4, 5):
        with ShardedCheckpoints(directory, keep_last=2, incremental=True) as checkpoints:
            for step in steps:
                tag = "best" if step == 2 else None
                checkpoints.save(step, {"frozen": frozen, **state(step)}, True, tag=tag)
    assert checkpoints.steps() == [2, 4, 5]
    large = [path.name for path in (directory / "data").iterdir() if path.stat().st_size > 50_000]
    assert sorted(large) == [f"00000001-step-1-rank-0000{rank}.tsf" for rank in range(2)]
    assert {name[:8] for name in data_files(directory)} == {f"0000000{n}" for n in (1, 2, 4, 5)}
    with ShardedCheckpoints(directory, keep_last=2) as checkpoints:
        checkpoints.rewind(2)
        assert checkpoints.load()["step"] == 2
        checkpoints.save(3, state(3))
        assert checkpoints.steps() == [2, 3] and checkpoints.load(3)["step"] == 3


def test_retention_tags_rewinding_and_incremental_saves_work_across_ranks(on, tmp_path):
    on(2, keep_and_rewind, tmp_path)


def save_in_a_subgroup(rank, directory):
    group = dist.new_group([1, 2], backend="gloo")
    own = PerRank(rank)
    with ShardedCheckpoints(directory, group=group) if rank else nullcontext() as checkpoints:
        if checkpoints:
            checkpoints.save(0, {"own": own})
            own.value = None
            checkpoints.restore({"own": own})
    return own.value


def test_some_of_a_jobs_ranks_can_have_a_directory_to_themselves(on, tmp_path):
    assert on(3, save_in_a_subgroup, tmp_path) == [0, 1, 2]
    assert tsf.load(next(tmp_path.glob("*.tsf"))) == {"own": [1, 2]}


def fail_again_and_again(rank, directory):
    with ShardedCheckpoints(directory, keep_last=1) as checkpoints:
        checkpoints.save(0, state(0))
        with pytest.MonkeyPatch.context() as patch:
            if rank:
                patch.setattr(os, "fsync", lambda descriptor: os.close(999))
            for step in range(1, 4):
                with pytest.raises(OSError, match="Bad file"):
                    checkpoints.save(step, state(step))


def test_failed_saves_leave_no_shards(on, tmp_path):
    on(2, fail_again_and_again, tmp_path)
    assert [name[:8] for name in data_files(tmp_path)] == ["00000001"] * 2


def make_different_calls(rank, directory):
    with ShardedCheckpoints(directory) as checkpoints:
        tree = state(1)
        checkpoints.save(1, tree)
        calls = [
            lambda: checkpoints.save(2, tree, background=True),
            lambda: checkpoints.save(2, tree),
            lambda: checkpoints.restore(tree),
            lambda: checkpoints.rewind(1),
            lambda: checkpoints.load(1),
        ]
        for pair in itertools.permutations(calls, 2):
            with pytest.raises(tsf.Mismatch, match=r"Rank 0 is in .*, and rank 1 in "):
                pair[rank]()
        return checkpoints.restore(tree)


def test_ranks_that_make_different_calls_are_told_so_and_can_go_on(on, tmp_path):
    assert on(2, make_different_calls, tmp_path) == [1, 1]


def outwait_a_rank(rank, directory):
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
    checkpoints = ShardedCheckpoints(directory)
    if rank:
        time.sleep(4)
        return None
    with pytest.raises(tsf.Error, match="longer than the job's timeout") as caught:
        checkpoints.save(1, {})
    return str(caught.value.__cause__)


def test_the_jobs_timeout_ends_the_wait_for_a_rank(tmp_path):
    with Group(2) as group:
        assert "2000ms" in group.run(outwait_a_rank, tmp_path)[0]
