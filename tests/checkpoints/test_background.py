import errno
import os
import subprocess
import sys
import threading
import tracemalloc

import pytest
import torch

import tensorstore_fmt as tsf
from tensorstore_fmt.runtime import core, memory
from tests.compare import assert_same


@pytest.fixture
def gate(monkeypatch):
    """Holds every write back until it is set."""
    event, write = threading.Event(), os.write

    def held(descriptor, data):
        if threading.current_thread() is not threading.main_thread():
            assert event.wait(100)
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", held)
    yield event
    event.set()


@pytest.mark.parametrize("options", [{}, {"compress": True, "incremental": True}])
def test_the_file_holds_the_state_at_the_call(tmp_path, gate, options):
    weights = torch.randn(1500, 1000)
    tree = {"w": weights, "t": weights.t()[1:], "list": [1], "array": torch.ones(3).numpy()}
    expected = tsf.loads(tsf.dumps(tree))
    with tsf.Checkpoints(tmp_path, **options) as checkpoints:
        checkpoints.save(1, tree, background=True)
        weights.zero_()
        tree["list"].append(2)
        tree["array"][:] = 0
        assert checkpoints.steps() == []
        gate.set()
        assert_same(checkpoints.load(), expected)


def test_hundreds_of_saves_reuse_one_arena_and_leave_nothing_behind(tmp_path, monkeypatch):
    sizes, allocate = [], memory.allocate
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    tree = [torch.randn(320_000)]
    monkeypatch.setattr(memory, "allocate", lambda size: sizes.append(size) or allocate(size))
    threads = threading.active_count()
    with tsf.Checkpoints(tmp_path, keep_last=2) as checkpoints:
        for step in range(200):
            checkpoints.save(step, tree, background=True)
            if step == 100:
                tracemalloc.start()
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert sum(size >= tree[0].nbytes for size in sizes) == 1
    assert grown < 300_000 and threading.active_count() == threads


@pytest.mark.parametrize("then", ["save", "wait", "close"])
def test_a_failure_is_raised_once_by_the_next_call_and_nothing_was_pruned(
    tmp_path, monkeypatch, then
):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    checkpoints = tsf.Checkpoints(tmp_path, keep_last=1)
    checkpoints.save(1, "old")
    monkeypatch.setattr(os, "fsync", no_space)
    checkpoints.save(2, "new", background=True)
    with pytest.raises(OSError, match="No space") as caught:
        getattr(checkpoints, then)(*((3, "newer", True) if then == "save" else ()))
    assert "background save" in caught.value.__notes__[0]
    checkpoints.close()
    monkeypatch.undo()
    with tsf.Checkpoints(tmp_path) as again:
        assert again.load() == "old"


EXITING = """
import os, sys, time, numpy, tensorstore_fmt as tsf
fsync = os.fsync
checkpoints = tsf.Checkpoints(sys.argv[1])
os.fsync = lambda fd: (time.sleep(0.2), fsync(fd if sys.argv[2] == "works" else 999))
checkpoints.save(1, numpy.ones(3_000_000), background=True)
del checkpoints
"""


@pytest.mark.parametrize(("disk", "steps"), [("works", [1]), ("fails", [])])
def test_exit_waits_for_the_save_and_reports_its_failure(tmp_path, disk, steps):
    done = subprocess.run([sys.executable, "-c", EXITING, tmp_path, disk], capture_output=True)
    assert tsf.Checkpoints(tmp_path, readonly=True).steps() == steps
    assert (b"Bad file descriptor" in done.stderr) == (disk == "fails")
    assert (done.returncode != 0) == (disk == "fails")


@pytest.mark.parametrize("incremental", [False, True])
def test_a_background_save_hashes_each_byte_once_and_writes_what_any_save_would(
    tmp_path, monkeypatch, incremental
):
    hashed, real = [], core.in_use()

    class Counting:
        def digest(self, data):
            hashed.append(len(data))
            return real.digest(data)

        def copy(self, target, source, streaming):
            hashed.append(len(source))
            return real.copy(target, source, streaming)

    tree = [torch.randn(5 << 20), torch.randn(3), torch.randn(512, 1024).t(), torch.randn(77)]
    with tsf.Checkpoints(tmp_path / "now", incremental=incremental) as checkpoints:
        checkpoints.save(1, tree)
    with tsf.Checkpoints(tmp_path / "later", incremental=incremental, keep_last=1) as checkpoints:
        checkpoints.save(
            0, torch.randn(6 << 20), background=True
        )  # It leaves no zeros for padding.
        checkpoints.wait()
        monkeypatch.setattr(core, "in_use", Counting)
        checkpoints.save(1, tree, background=True)
    assert 0 <= sum(hashed) - (22 << 20) < 1024
    written = (max((tmp_path / name).rglob("*.tsf"), key=str) for name in ("now", "later"))
    assert next(written).read_bytes() == next(written).read_bytes()
