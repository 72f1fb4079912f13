import errno
import gc
import mmap
import os
import signal
import stat
import sys
import threading

import pytest
import torch

import tensorstore_fmt as tsf
from tests import processes
from tests.compare import assert_same

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's calls and /proc")


def failing(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


class Halting:
    """A tensor whose second half is never delivered."""

    dims, data_type, nbytes = (8 << 20,), tsf.ScalarType.uint8, 8 << 20

    def __init__(self, halt):
        self.halt = halt

    def read(self, start, out):
        if start >= 4 << 20:
            self.halt()


def die_while_saving(path):
    tsf.save(Halting(lambda: os.kill(os.getpid(), signal.SIGKILL)), path)


def test_a_kill_while_overwriting_keeps_the_old_file_and_the_next_save_tidies_up(path):
    tsf.save("old", path)
    process = processes.start(die_while_saving, path)
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert tsf.load(path) == "old" and len(os.listdir(path.parent)) == 2
    tsf.save("new", path)
    assert os.listdir(path.parent) == [path.name]


def save_beyond_the_quota(path):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (1_500_000, 1_500_000))
    with pytest.raises(OSError, match=r"File too large.*model\.tsf"):
        tsf.save(torch.ones(1_000_000), path)


def test_running_out_of_space_keeps_the_old_file_and_leaves_nothing(path):
    tsf.save("old", path)
    process = processes.start(save_beyond_the_quota, path)
    process.join()
    assert process.exitcode == 0
    assert tsf.load(path) == "old" and os.listdir(path.parent) == [path.name]


def test_an_interrupt_leaves_no_file_and_no_thread(path):
    def interrupt():
        raise KeyboardInterrupt

    threads = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        tsf.save(Halting(interrupt), path)
    assert os.listdir(path.parent) == [] and threading.active_count() == threads


def test_a_save_does_not_remove_the_partial_file_of_a_live_one(path):
    tsf.save(Halting(lambda: tsf.save("inner", path)), path)
    assert tsf.load(path).shape == (8 << 20,)


def test_the_commit_is_sync_rename_sync_and_durable_false_syncs_nothing(path, monkeypatch):
    calls, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: calls.append(stat.S_ISDIR(os.fstat(fd).st_mode)))
    monkeypatch.setattr(os, "replace", lambda *names: (calls.append("rename"), replace(*names)))
    tsf.save(1, path)
    tsf.save(1, path, durable=False)
    assert calls == [False, "rename", True, "rename"]


def test_the_mode_follows_the_umask_and_a_links_target_is_replaced(tmp_path):
    target, link = tmp_path / ("é " * 80 + ".tsf"), tmp_path / "latest.tsf"
    link.symlink_to(target.name)
    before = os.umask(0o002)
    try:
        tsf.save("old", target)
        tsf.save("new", link)
    finally:
        os.umask(before)
    assert link.is_symlink() and tsf.load(target) == "new"
    assert stat.S_IMODE(target.stat().st_mode) == 0o664


def test_a_pipe_is_written_to_and_not_replaced(path):
    os.mkfifo(path)
    tensor, received = torch.randn(700_000), []
    reader = threading.Thread(target=lambda: received.append(path.read_bytes()))
    reader.start()
    tsf.save(tensor, path)
    reader.join()
    assert received == [tsf.dumps(tensor)] and path.is_fifo()
    with pytest.raises(tsf.CorruptFile, match="pipe"):
        tsf.load(path)


def test_wrong_paths_say_what_is_wrong(tmp_path):
    with pytest.raises(FileNotFoundError, match="no directory"):
        tsf.save(1, tmp_path / "absent" / "a.tsf")
    with pytest.raises(FileNotFoundError, match="Holds no checkpoint"):
        tsf.load(tmp_path)
    with pytest.raises(IsADirectoryError):
        tsf.save(1, tmp_path)


def evict(path):
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.parametrize("compress", [False, True])
def test_a_file_that_is_not_cached_reads_the_same(path, compress):
    tree = [torch.randn(size) for size in (5, 3_000_001, 77, 400_000)]
    tsf.save(tree, path, compress=compress)
    evict(path)
    assert_same(tsf.load(path), tree)


def test_a_file_cut_short_while_it_is_open_is_an_error_and_not_a_crash(path):
    tsf.save([torch.randn(1_000_000), torch.randn(1_000_000)], path, durable=False)
    with tsf.open(path) as file:
        file.load(0)
        os.truncate(path, 5_000_000)
        with pytest.raises(tsf.CorruptFile):
            file.load(1)


@pytest.mark.parametrize("lacking", ["mmap", "locks", "directory fsync", "preadv"])
def test_a_mount_or_system_that_lacks_a_call_still_works(tmp_path, monkeypatch, lacking):
    real_fsync, real_mmap = os.fsync, mmap.mmap
    refuse = failing(errno.EINVAL)
    replacements = {
        "mmap": ("mmap.mmap", lambda fd, *a, **k: (real_mmap if fd < 0 else refuse)(fd, *a, **k)),
        "locks": ("fcntl.flock", failing(errno.ENOLCK)),
        "directory fsync": (
            "os.fsync",
            lambda fd: (refuse if stat.S_ISDIR(os.fstat(fd).st_mode) else real_fsync)(fd),
        ),
    }
    if lacking == "preadv":
        monkeypatch.delattr(os, "preadv")
        monkeypatch.setattr(sys, "platform", "other")
    else:
        monkeypatch.setattr(*replacements[lacking])
    tensor = torch.randn(1_500_000)
    if lacking == "locks":
        with pytest.warns(UserWarning, match="without locks"):
            checkpoints = tsf.Checkpoints(tmp_path)
    else:
        checkpoints = tsf.Checkpoints(tmp_path)
    with checkpoints:
        checkpoints.save(1, tensor)
        evict(checkpoints.path(1))
        assert_same(checkpoints.load(), tensor)


def handles(directory):
    found = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    with open("/proc/self/maps") as maps:
        return [name for name in (*found, *maps) if str(directory) in name]


def test_no_handle_outlives_its_call_even_after_an_error(path):
    tensor = torch.randn(2_000_000)
    tsf.save(tensor, path)
    kept = [tsf.load(path), tsf.load_into(tensor, path), tsf.verify(path), tsf.pack(path, path)]
    evict(path)
    kept.append(tsf.load(path))
    with pytest.raises(tsf.Mismatch) as mismatch:
        tsf.load_into(torch.ones(1), path)
    os.truncate(path, 1000)
    with pytest.raises(tsf.CorruptFile) as damage:
        tsf.load(path)
    assert mismatch.tb and damage.tb and handles(path.parent) == []


def work_in_little_memory(path):
    def kibibytes(field):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(field))

    state = [torch.rand(5000, 5000).t(), torch.rand(25_000_000)]
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = kibibytes("VmRSS")
    for compress in (False, True):
        tsf.save(state, path, compress=compress, durable=False)
        tsf.load_into(state, path)
    assert kibibytes("VmHWM") - before < 64 << 10


def test_a_save_and_a_load_into_make_no_second_copy(path):
    process = processes.start(work_in_little_memory, path)
    process.join()
    path.unlink()
    assert process.exitcode == 0


@pytest.mark.parametrize("enabled", [False, True])
def test_the_cycle_collector_is_left_as_it_was_even_after_an_error(path, enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        tsf.loads(tsf.dumps([1]))
        with pytest.raises(FileNotFoundError):
            tsf.load(path)
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux counts a process's disk reads.")
def test_a_file_that_was_read_once_is_not_read_from_the_disk_again(path):
    def from_disk():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        tsf.verify(path)
        return (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before) * 512

    resource = pytest.importorskip("resource")
    tsf.save(torch.randn(5 << 20), path)
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if from_disk() < 20 << 20:
        pytest.skip("This file system does not count its reads.")
    assert from_disk() < 1 << 20
