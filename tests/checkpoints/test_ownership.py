"""One owner of a local directory, whatever its lock does. test_model.py has moves and copies."""

import builtins
import errno
import fcntl
import os
import shutil
from unittest import mock

import numpy as np
import pytest

import tensorstore_fmt as tsf
from tensorstore_fmt.checkpoints.run import RunDirectory

from .test_hazards import in_a_child


def on_another_node(directory, kind=tsf.Checkpoints, **options):
    with mock.patch.object(fcntl, "flock"):
        return kind(directory, **options)


@pytest.mark.parametrize("incremental", [False, True])
def test_two_copies_of_one_job_do_not_touch_each_others_file_of_a_step(
    tmp_path, monkeypatch, incremental
):
    rename = os.replace

    def overtaken(source, target):
        if os.path.dirname(target) == str(tmp_path):
            monkeypatch.undo()
            with on_another_node(tmp_path, incremental=incremental) as second:
                second.save(1, np.full(99, 2))
        rename(source, target)

    with tsf.Checkpoints(tmp_path, incremental=incremental) as first:
        monkeypatch.setattr(os, "replace", overtaken)
        for _ in range(2):
            with pytest.raises(tsf.Locked, match="taken over by process"):
                first.save(1, np.full(99, 1))
    assert tsf.load(tmp_path).tolist() == [2] * 99


def test_a_job_that_was_taken_over_leaves_the_new_owners_folder_alone(tmp_path):
    with RunDirectory(tmp_path) as first, on_another_node(tmp_path, RunDirectory) as second:
        (folder := second.begin_folder("checkpoint-1", ".*").path).mkdir()
        with pytest.raises(tsf.Locked):
            first.begin_folder("checkpoint-1", ".*")
        first.close()
        assert folder.exists()


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_copy_of_links_that_was_made_at_rest_is_another_directory(tmp_path, link):
    tsf.Checkpoints(tmp_path / "a").close()
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=link)
    with tsf.Checkpoints(tmp_path / "a") as a, tsf.Checkpoints(tmp_path / "b") as b:
        a.save(1, "a")
        b.save(1, "b")
        for name in "ab":
            with pytest.raises(tsf.Locked, match="in use"):
                tsf.Checkpoints(tmp_path / name)
        assert (a.load(), b.load()) == ("a", "b")


def test_a_live_runs_copy_opens_and_the_run_itself_is_still_refused(tmp_path):
    with tsf.Checkpoints(tmp_path / "a") as a:
        shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=os.link)
        with pytest.raises(tsf.Locked, match="in use"):
            tsf.Checkpoints(tmp_path / "a")
        tsf.Checkpoints(tmp_path / "b").close()
        a.save(1, 1)


def test_an_owner_without_room_for_its_record_reads_and_still_stops_the_one_before(tmp_path):
    with tsf.Checkpoints(tmp_path) as first:
        first.save(1, 1)
        with mock.patch.object(os, "write", side_effect=OSError(errno.ENOSPC, "No room")):
            second = on_another_node(tmp_path)
            assert second.load() == 1
        with second:
            with pytest.raises(tsf.Locked):
                first.save(2, 2)
            second.save(2, 2)
            on_another_node(tmp_path).close()
            with pytest.raises(tsf.Locked):
                second.save(3, 3)


def test_a_disk_too_full_to_empty_a_file_can_be_restored_from_and_pruned(tmp_path):
    with tsf.Checkpoints(tmp_path) as first:
        first.save(1, 1)
    full = mock.patch.object(os, "ftruncate", side_effect=OSError(errno.ENOSPC, "No room"))
    with full, tsf.Checkpoints(tmp_path, keep_last=1) as second:
        assert second.load() == 1
        second.save(2, 2)
        assert second.steps() == [2]


def test_a_lock_that_bars_readers_as_smbs_does_is_no_takeover(tmp_path, monkeypatch):
    def barred(path, *arguments, real=open, **options):
        if str(path).endswith(".lock"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, *arguments, **options)

    monkeypatch.setattr(builtins, "open", barred)
    with tsf.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, 1)
        with pytest.raises(tsf.Locked, match="in use by another job"):
            tsf.Checkpoints(tmp_path)
        assert checkpoints.load() == 1


def use_the_parents(directory):
    with RunDirectory(directory) as run:
        run.save(1, 1)
        (folder := run.begin_folder("checkpoint-2", ".*").path).mkdir()
        if not (child := os.fork()):
            refused = 0
            for call in (
                lambda: run.save(2, 2),
                lambda: run.save(2, 2, background=True),
                lambda: run.keep_weights(2, 2, None),
                lambda: run.begin_folder("checkpoint-3", ".*"),
            ):
                try:
                    call()
                except tsf.Locked as error:
                    refused += "forked" in str(error)
            run.close()
            os._exit(refused)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4
        assert run.steps() == [1] and folder.exists()
        run.save(2, 2)


def test_a_forked_child_cannot_write_through_its_parents_directory(tmp_path):
    in_a_child(use_the_parents, tmp_path)
