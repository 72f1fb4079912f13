import shutil

import pytest
import torch

import tensorstore_fmt as tsf
from tests.compare import assert_same, flip


def size(directory):
    return sum(path.stat().st_size for path in directory.rglob("*.tsf"))


def data_files(directory):
    return sorted((directory / "data").iterdir())


@pytest.fixture
def tree():
    return {"frozen": torch.randn(500_000), "head": torch.randn(20_000), "step": torch.tensor(0)}


def run(directory, tree, steps, **options):
    with tsf.Checkpoints(directory, incremental=True, **options) as checkpoints:
        for step in steps:
            tree["head"].data.numpy()[:] += 1  # No version counter sees this.
            checkpoints.save(step, tree, background=step % 2)
        checkpoints.wait()
        return checkpoints.path(steps[-1])


@pytest.mark.parametrize("compress", [False, True])
def test_a_later_snapshot_costs_only_what_changed_also_after_a_restart(tmp_path, tree, compress):
    run(tmp_path, tree, [0], compress=compress)
    before = size(tmp_path)
    tree["frozen"] = tree["frozen"].clone()
    tree["best"] = tree["frozen"].clone().view(500, 1000)
    path = run(tmp_path, tree, [1, 2], compress=compress)
    assert size(tmp_path) - before < 2 * (tree["head"].nbytes + 2000)
    assert_same(tsf.load(path), tree)
    with tsf.open(path) as file:
        locations = {tensors.location for tensors in file.tensor_lists}
    assert locations == {"", "data/00000001-step-0.tsf", "data/00000003-step-2.tsf"}


@pytest.mark.parametrize("mmap", [False, True])
def test_equal_tensors_share_bytes_and_come_back_separate(tmp_path, tree, mmap):
    tree |= {"tied": tree["frozen"], "equal": tree["frozen"].clone()}
    found = tsf.load(run(tmp_path, tree, [0]), mmap=mmap)
    assert size(tmp_path) < 1.1 * tree["frozen"].nbytes
    found["frozen"].zero_()
    assert not found["tied"].any() and torch.equal(found["equal"], tree["equal"])


def test_retention_keeps_what_is_referred_to_and_frees_the_rest(tmp_path, tree):
    run(tmp_path, tree, range(8), keep_last=2)
    assert [path.name[:8] for path in data_files(tmp_path)] == ["00000001", "00000007", "00000008"]
    tree["frozen"] += 1
    assert_same(tsf.load(run(tmp_path, tree, [8, 9], keep_last=2)), tree)
    assert [path.name[:8] for path in data_files(tmp_path)] == ["00000009", "00000010"]


def test_a_few_unchanged_bytes_do_not_keep_a_large_file(tmp_path):
    tree = {"head": torch.randn(500_000), "mask": torch.ones(100)}
    run(tmp_path, tree, range(3), keep_last=1)
    assert len(data_files(tmp_path)) == 1


def test_data_left_by_a_crash_is_freed_unless_an_unreadable_manifest_might_need_it(tmp_path, tree):
    run(tmp_path, tree, [0, 1, 2]).unlink()
    flip(tmp_path / "00000002-step-1.tsf", -40)
    tsf.Checkpoints(tmp_path).close()
    assert [path.name[:8] for path in data_files(tmp_path)] == ["00000001", "00000002"]


def test_the_directory_can_be_moved_linked_to_and_packed(tmp_path, tree):
    name = run(tmp_path / "run", tree, [0, 1]).name
    shutil.move(tmp_path / "run", tmp_path / "moved")
    (tmp_path / "latest.tsf").symlink_to(tmp_path / "moved" / name)
    tsf.pack(tmp_path / "latest.tsf", tmp_path / "alone.tsf")
    shutil.rmtree(tmp_path / "moved")
    assert_same(tsf.load(tmp_path / "alone.tsf"), tree)


def test_a_missing_or_swapped_file_is_named_before_the_target_changes(tmp_path, tree):
    path = run(tmp_path, tree, [0, 1])
    first, second = data_files(tmp_path)
    target = {name: torch.zeros_like(tensor) for name, tensor in tree.items()}
    shutil.copy(first, second)
    with pytest.raises(tsf.MissingFile, match=f"{second.name}.*different file"):
        tsf.verify(path)
    second.unlink()
    with pytest.raises(tsf.MissingFile, match=f"{second.name}.*missing"):
        tsf.load_into(target, path)
    assert not any(tensor.any() for tensor in target.values())
    with tsf.Checkpoints(tmp_path) as checkpoints, pytest.warns(UserWarning, match="missing"):
        assert checkpoints.restore(target) == 0


def test_reused_data_is_verified_after_a_start_and_written_afresh_if_it_fails(tmp_path, tree):
    run(tmp_path, tree, [0])
    flip(data_files(tmp_path)[0], 1000)
    with pytest.warns(UserWarning, match="written afresh"):
        path = run(tmp_path, tree, [2])
    assert_same(tsf.load(path), tree)


def test_data_removed_under_a_live_writer_is_written_again(tmp_path, tree):
    with tsf.Checkpoints(tmp_path, incremental=True) as checkpoints:
        checkpoints.save(0, tree)
        data_files(tmp_path)[0].unlink()
        checkpoints.save(1, tree)
        assert_same(checkpoints.load(1), tree)
