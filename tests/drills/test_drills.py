"""A few rounds of each drill, and proof that each can fail."""

import os
import sys
from unittest import mock

import pytest

import loops
import tensorstore_fmt as tsf
from loops.verdict import compare
from tensorstore_fmt.checkpoints.directory import Directory
from tensorstore_fmt.runtime import threads
from tensorstore_fmt.storage import local, remote
from tests import processes
from tools.drills import (
    corruptions,
    endurance,
    interrupts,
    jobs,
    kills,
    places,
    rank_changes,
    resumes,
    storage,
    takeovers,
)
from tools.drills.jobs import Broken, Options, Overwrite, Saves

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the drills need fork and /proc")

SAVES = Saves(Options(background=False, compress=False, incremental=True), steps=6, size=500)


def in_a_fresh_process(function, *args):
    """It has no other threads, so it may fork, and its threads and handles are the drill's own."""
    child = processes.start(function, *args)
    child.join()
    assert child.exitcode == 0


def _kills(root):
    counts = kills.drill(root, rounds=14, seed=1, each=2)
    assert counts["kills"] == 14
    assert all(
        counts[f"kills of {name}"] for name in ("large saves", "sharded saves", "saves on S3")
    )


def test_sigkill_at_random_moments_loses_no_snapshot_and_changes_no_result(tmp_path):
    in_a_fresh_process(_kills, tmp_path)


def _rank_changes(root):
    assert rank_changes.drill(root, rounds=7, seed=1)["kills"] == 7


@pytest.mark.slow
def test_sigkill_and_another_number_of_ranks_change_no_bit(tmp_path):
    in_a_fresh_process(_rank_changes, tmp_path)


def _elastic(root):
    counts = rank_changes.drill(root, rounds=0, seed=1, elastic=1)
    assert counts["jobs on 3, 1 and 2 ranks under elastic torchrun"] == 1


@pytest.mark.slow
def test_machines_that_leave_and_join_under_elastic_torchrun_change_no_bit(tmp_path):
    in_a_fresh_process(_elastic, tmp_path)


def _kills_of_a_history(root):
    assert kills.drill(root, rounds=4, seed=1, only="history")["kills of history"] == 4
    jobs.History().run(root / "run", jobs.Receipts())
    min(root.glob("run/weights/*-from-*")).unlink()
    with pytest.raises(Broken, match="of 18 kept steps"):
        jobs.History().check(root / "run", 18, 2)


def test_sigkill_loses_no_kept_weights_and_the_drill_would_notice(tmp_path):
    in_a_fresh_process(_kills_of_a_history, tmp_path)


def test_the_kill_drill_notices_a_lost_and_a_torn_checkpoint(tmp_path):
    receipts = jobs.Receipts()
    SAVES.run(tmp_path, receipts)
    newest = max(tmp_path.glob("*.tsf"))
    newest.write_bytes(newest.read_bytes()[:-1])
    with pytest.raises(Broken, match="cut short"):
        SAVES.check(tmp_path, *receipts.read())
    newest.unlink()
    with pytest.raises(Broken, match="step 6 was committed and is lost"):
        SAVES.check(tmp_path, *receipts.read())


@pytest.mark.sampled
@pytest.mark.parametrize(("number", "every"), [(0, 3), (2, 41), (9, 47)])
def test_failing_calls_and_power_cuts_lose_nothing_that_was_committed(number, every, tmp_path):
    counts = storage.drill(tmp_path, seed=1, every=every, only=number)
    assert counts["failures"] > 3 and counts["power cuts, distinct"] > 3


def _failures(root, number, every, wanted):
    assert storage.drill(root, seed=1, every=every, only=number)[wanted]


@pytest.mark.parametrize(
    ("number", "every", "wanted"),
    [
        (11, 31, "direct writes"),
        pytest.param(13, 53, "failures on one of two ranks", marks=pytest.mark.slow),
        pytest.param(15, 29, "failures on S3: refusal", marks=pytest.mark.slow),
    ],
)
def test_the_failures_reach_direct_writes_two_ranks_and_s3(number, every, wanted, tmp_path):
    in_a_fresh_process(_failures, tmp_path, number, every, wanted)


def test_a_drill_that_injects_no_fault_fails(tmp_path):
    with pytest.raises(Broken, match="was made to fail"):
        storage.drill(tmp_path, seed=1, every=10_000, only=0)


def _resumes(root, only, count):
    assert resumes.drill(root, kills=1, seed=1, only=only)["set-ups"] == count


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("only", "count"),
    [
        ("hidden|not persistent|any order|listener steps", 8),
        ("^sampler|^stream|torchdata|read once", 9),
        ("lbfgs|teacher|unfrozen|quantization|^loss that|datasets stream with", 6),
    ],
)
def test_a_killed_script_resumes_exactly_or_names_the_cause(only, count, tmp_path):
    in_a_fresh_process(_resumes, tmp_path, only, count)


def _credulous_resumes(root):
    compare.Comparison.difference = lambda comparison: None
    with pytest.raises(Broken, match="no notice"):
        resumes.drill(root, kills=1, seed=1, only="hidden in the loss")


def test_the_resume_drill_catches_a_check_that_sees_no_difference(tmp_path):
    in_a_fresh_process(_credulous_resumes, tmp_path)


def _interrupts(root):
    counts = interrupts.drill(root, seed=5, every=97, signals=16)
    assert counts["SIGINTs"] == 16 and counts["interrupts at a line"] > 50


def test_an_interrupt_at_any_line_or_moment_commits_no_wrong_value(tmp_path):
    in_a_fresh_process(_interrupts, tmp_path)


def _careless_interrupts(root):
    def leave(worker):
        raise KeyboardInterrupt

    threads.Worker.cancel = leave
    with pytest.raises(Broken, match=r"wrote after|holds the values"):
        interrupts.each_line(interrupts.Job("careless", one_file=True), root / "run", 0, 3)


@pytest.mark.slow
def test_the_interrupt_drill_catches_a_worker_that_is_left_running(tmp_path):
    in_a_fresh_process(_careless_interrupts, tmp_path)


@pytest.mark.slow
def test_no_late_request_of_an_earlier_owner_costs_an_acknowledged_save(tmp_path):
    counts = takeovers.drill(tmp_path, seed=3, every=131)
    assert counts["requests that came late"] > 5 and counts["requests that came twice"]


def test_the_takeover_drill_catches_an_owner_that_makes_no_claims(monkeypatch):
    monkeypatch.setattr(remote.RemoteStore, "touch", lambda store, path: None)
    monkeypatch.setattr(remote, "_lives_here", lambda token: False)
    monkeypatch.setattr(Directory, "withdraw", lambda directory, entry: None)
    scenario = takeovers.SCENARIOS[2]
    with places.s3() as server:
        (clean := takeovers.Trial(server, scenario, takeovers.NEVER, takeovers.NEVER, False)).run()
        puts = [n for n, r in enumerate(clean.requests["FIRST"]) if r.method == "PUT"]
        with pytest.raises(Broken, match=r"acknowledged|MissingFile|CorruptFile|missing"):
            takeovers.Trial(server, scenario, puts[-1], takeovers.NEVER, False).run()


def test_a_directory_whose_first_start_failed_is_made_durable_by_the_next(tmp_path):
    counts = storage.failures(SAVES, tmp_path, among=lambda call, fault: call < 12)
    assert counts["failures: failed fsync"]


def test_a_failed_unlock_does_not_lock_the_process_out(tmp_path):
    with mock.patch("fcntl.flock", side_effect=[None, OSError(5, "I/O error")]):
        checkpoints = tsf.Checkpoints(tmp_path)
        handles = len(os.listdir("/proc/self/fd"))
        checkpoints.close()
    assert len(os.listdir("/proc/self/fd")) < handles


def test_the_power_cut_drill_catches_a_save_that_is_not_durable(tmp_path):
    with pytest.raises(Broken, match="a power cut before call"):
        storage.power_cuts(Overwrite(compress=False, durable=False), tmp_path)


def test_the_power_cut_drill_catches_a_commit_that_syncs_directories_only(tmp_path, monkeypatch):
    sync = local._sync_file
    monkeypatch.setattr(local, "_sync_file", lambda fd: os.path.isdir(fd) and sync(fd))
    with pytest.raises(Broken, match="CorruptFile"):
        storage.power_cuts(SAVES, tmp_path)


def test_the_power_cut_drill_catches_a_commit_that_syncs_files_only(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "sync_directory", lambda directory: None)
    with pytest.raises(Broken, match=r"committed and is lost|FileNotFoundError"):
        storage.power_cuts(Overwrite(compress=False), tmp_path)


def test_the_failure_drill_catches_a_failed_fsync_that_is_ignored(tmp_path, monkeypatch):
    def careless(descriptor):
        try:
            os.fsync(descriptor)
        except OSError:
            os.fsync(descriptor)

    monkeypatch.setattr(local, "_sync_file", careless)
    with pytest.raises(Broken, match="failed fsync at call"):
        storage.failures(Overwrite(False), tmp_path, among=lambda _, fault: fault == "failed fsync")


@pytest.mark.slow
def test_the_power_cut_drill_catches_data_freed_before_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorstore_fmt.storage.local.LocalStore.sync", lambda store, path: None)
    with pytest.raises(Broken, match="MissingFile"):
        storage.power_cuts(SAVES, tmp_path, every=3)


def test_no_random_corruption_loads_as_wrong_values(tmp_path):
    assert corruptions.drill(tmp_path, rounds=150, seed=1)["reads refused"] > 100


def test_the_corruption_drill_catches_reads_that_do_not_verify(tmp_path):
    with pytest.raises(Broken, match="wrong values"):
        corruptions.drill(tmp_path, rounds=150, seed=1, verify=False)


def _endurance(root):
    assert endurance.drill(root / "sound", rounds=120, seed=0, timed=False)["snapshots"] >= 120
    leaked = []

    def leak(event):
        if isinstance(event, loops.events.SnapshotEnded):
            leaked.append(os.dup(0))

    with pytest.raises(Broken, match="file handles"):
        endurance.drill(root / "leaky", rounds=20, seed=0, timed=False, listeners=[leak])


def test_many_snapshots_leak_nothing_and_the_drill_catches_a_leak(tmp_path):
    in_a_fresh_process(_endurance, tmp_path)
