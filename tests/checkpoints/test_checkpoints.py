import errno
import os
import shutil
import signal
import time

import pytest
import torch

import tensorstore_fmt as tsf
from tests import processes
from tests.compare import assert_same, flip
from tests.format.test_damage import from_the_future


def state(step):
    return {"w": torch.full((100,), float(step)), "step": step}


def fill(directory, steps, **options):
    with tsf.Checkpoints(directory, **options) as checkpoints:
        for step in steps:
            checkpoints.save(step, state(step))
        return {step: checkpoints.path(step) for step in checkpoints.steps()}


def test_an_empty_directory_restores_nothing_and_a_used_one_its_newest(tmp_path):
    target = state(-1)
    with tsf.Checkpoints(tmp_path / "new" / "run") as checkpoints:
        assert checkpoints.restore(target) is None and checkpoints.steps() == []
        with pytest.raises(FileNotFoundError, match="no checkpoint"):
            checkpoints.load()
        for step, value in ((0, 0), (7, 1), (7, 2)):
            checkpoints.save(step, state(value))
        assert checkpoints.restore(target) == 7 and checkpoints.steps() == [0, 7]
        assert_same([target, checkpoints.load(0)], [state(2), state(0)])
        with pytest.raises(FileNotFoundError, match=r"no step 3.*\[0, 7\]"):
            checkpoints.load(3)


def test_retention_counts_earlier_runs_ignores_mtimes_and_spares_other_files(tmp_path):
    others = ["notes.txt", "model.tsf", "1-step-1.tsf", "00000001-step-1.tsf.bak", "data/train.tsf"]
    (tmp_path / "data").mkdir()
    for name in others:
        (tmp_path / name).write_text("mine")
    for step, path in fill(tmp_path, [1, 2, 3], keep_last=3).items():
        os.utime(path, (0, 2e9 - step))
    assert list(fill(tmp_path, [4], keep_last=3)) == [2, 3, 4]
    assert len(list(tmp_path.glob("0000000?-step-?.tsf"))) == 3
    assert all((tmp_path / name).read_text() == "mine" for name in others)
    assert len(fill(tmp_path, range(5, 12), keep_last=0)) == 10


def test_the_newest_of_a_tag_outlives_retention(tmp_path):
    with tsf.Checkpoints(tmp_path, keep_last=2) as checkpoints:
        for step in range(8):
            checkpoints.save(step, state(step), tag="best" if step in (1, 3) else None)
        assert checkpoints.steps() == [3, 6, 7]


def test_one_checkpoint_survives_each_period_also_across_restarts(tmp_path, monkeypatch):
    for minutes in range(0, 300, 25):
        monkeypatch.setattr(time, "time", lambda minutes=minutes: 1e9 + 60 * minutes)
        kept = fill(tmp_path, [minutes], keep_last=1, keep_every_hours=1)
    assert list(kept) == [75, 125, 200, 250, 275]


def test_damage_falls_back_with_a_warning_and_the_file_is_set_aside(tmp_path):
    paths = fill(tmp_path, [1, 2, 3], keep_last=3)
    flip(paths[3], 100)
    target = state(0)
    with tsf.Checkpoints(tmp_path, keep_last=3) as checkpoints:
        with pytest.warns(UserWarning, match="step-3.tsf is damaged.*Using step 2"):
            assert checkpoints.restore(target) == 2
        assert_same(target, state(2))
        checkpoints.save(4, state(4))
        assert checkpoints.steps() == [1, 2, 4]
    assert paths[3].with_suffix(".tsf.damaged").exists()


def test_with_none_intact_every_start_is_an_error(tmp_path):
    for path in fill(tmp_path, [1, 2]).values():
        flip(path, 100)
    for _ in range(2):
        with tsf.Checkpoints(tmp_path) as checkpoints, pytest.raises(tsf.CorruptFile, match="No "):
            checkpoints.restore(state(0))


def test_only_damage_falls_back(tmp_path, monkeypatch):
    paths = fill(tmp_path, [1, 2])
    with tsf.Checkpoints(tmp_path) as checkpoints:
        with pytest.raises(tsf.Mismatch):
            checkpoints.restore({"w": torch.ones(1), "step": 0})
        with monkeypatch.context() as patch, pytest.raises(OSError, match="step-2"):
            patch.setattr(os, "preadv", lambda *_: (_ for _ in ()).throw(OSError(errno.EIO, "I/O")))
            checkpoints.load()
        paths[2].write_bytes(from_the_future(2, 0))
        with pytest.raises(tsf.UnsupportedVersion):
            checkpoints.load()
        assert checkpoints.steps() == [1, 2]


def test_higher_steps_of_an_abandoned_attempt_evict_nothing_and_are_no_fall_back(tmp_path):
    fill(tmp_path, [10, 500, 600], keep_last=3)
    with tsf.Checkpoints(tmp_path, keep_last=3) as checkpoints:
        checkpoints.rewind(10)
        checkpoints.save(20, state(20))
        paths = {step: checkpoints.path(step) for step in checkpoints.steps()}
    assert list(paths) == [10, 20]
    flip(paths[20], 100)
    with tsf.Checkpoints(tmp_path) as checkpoints, pytest.warns(UserWarning, match="Using step 10"):
        assert checkpoints.load()["step"] == 10
    assert list(fill(tmp_path, [700, 710, 720], keep_last=3)) == [700, 710, 720]
    assert len(list(tmp_path.glob("*.tsf"))) == 3


def test_going_back_abandons_later_checkpoints_even_those_with_lower_steps(tmp_path):
    paths = fill(tmp_path, [10, 20, 30])
    with tsf.Checkpoints(tmp_path) as checkpoints:
        with pytest.raises(tsf.Mismatch, match="not one of"):
            checkpoints.rewind(tmp_path / "elsewhere" / paths[10].name)
        checkpoints.rewind(paths[10])
        assert checkpoints.restore(state(0)) == 10
        checkpoints.save(25, state(25))
    assert tsf.Checkpoints(tmp_path, readonly=True).steps() == [10, 25]


def hold_with_a_worker(directory, ready):
    with tsf.Checkpoints(directory):
        if os.fork() == 0:
            ready.set()
        time.sleep(100)


def test_a_second_job_is_refused_by_name_and_a_dead_ones_orphans_block_no_one(tmp_path):
    ready = processes.context.Event()
    owner = processes.start(hold_with_a_worker, tmp_path, ready)
    try:
        assert ready.wait(100)
        with pytest.raises(tsf.Locked, match=f"process {owner.pid} on"):
            tsf.Checkpoints(tmp_path)
        assert tsf.Checkpoints(tmp_path, readonly=True).steps() == []
        owner.kill()
        owner.join()
        os.killpg(owner.pid, 0)  # The worker lives on.
        assert list(fill(tmp_path, [1])) == [1]
    finally:
        os.killpg(owner.pid, signal.SIGKILL)


def test_a_reader_changes_nothing_and_cannot_save(tmp_path):
    flip(fill(tmp_path, [1, 2])[2], 100)
    before = sorted(os.listdir(tmp_path))
    with tsf.Checkpoints(tmp_path, readonly=True) as checkpoints:
        with pytest.warns(UserWarning, match="damaged"):
            assert checkpoints.load()["step"] == 1
        with pytest.raises(tsf.Error, match="readonly"):
            checkpoints.save(3, {})
    assert sorted(os.listdir(tmp_path)) == before
    with pytest.raises(FileNotFoundError):
        tsf.Checkpoints(tmp_path / "absent", readonly=True)


def test_a_reader_finishes_a_checkpoint_that_is_pruned_under_it(tmp_path):
    with tsf.open(fill(tmp_path, [1])[1]) as file:
        fill(tmp_path, [2], keep_last=1)
        assert_same(file.load(), state(1))


def test_a_reader_whose_data_is_pruned_under_it_moves_on_to_the_newer_checkpoint(tmp_path):
    fill(tmp_path, [1], incremental=True)

    def slow_read(file):
        if file.load("step") == 1:
            fill(tmp_path, [2], keep_last=1, incremental=True)
        return file.load()

    assert_same(tsf.Checkpoints(tmp_path, readonly=True).read(slow_read), state(2))


def test_a_relative_directory_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tsf.Checkpoints("run") as checkpoints:
        monkeypatch.chdir(tmp_path / "run")
        checkpoints.save(1, 1)
    shutil.move(tmp_path / "run", tmp_path / "moved")
    assert tsf.Checkpoints(tmp_path / "moved", readonly=True).load() == 1


@pytest.mark.parametrize("step", [-1, 1.5, "1", True])
def test_a_bad_step_is_refused(tmp_path, step):
    with tsf.Checkpoints(tmp_path) as checkpoints, pytest.raises(ValueError, match="step"):
        checkpoints.save(step, {})


def test_run_at_step_stands_for_that_step_unless_such_a_path_exists(tmp_path):
    run = tmp_path / "run"
    with tsf.Checkpoints(run, incremental=True) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"values": torch.full((3,), step)})
    assert tsf.load(f"{run}@1")["values"].tolist() == [1, 1, 1]
    with pytest.raises(FileNotFoundError, match=r"no step 3 .* \[1, 2\]"):
        tsf.load(f"{run}@3")
    tsf.save("a file", f"{run}@1")
    assert tsf.load(f"{run}@1") == "a file"
