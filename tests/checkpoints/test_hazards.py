"""What else may happen during a save: changes, forks and signals' handlers."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch

import tensorstore_fmt as tsf
from tests import processes


def in_a_child(function, *args):
    child = processes.start(function, *args)
    child.join(100)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("options", [{}, {"compress": True}, {"incremental": True}])
def test_a_tensor_that_changes_during_a_save_gives_a_file_that_verifies(tmp_path, options, dtype):
    size, stop = 20 << 20, threading.Event()
    array = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8).view(dtype)

    def change():
        while not stop.is_set():
            np.add(array.view(np.uint8), 1, out=array.view(np.uint8))

    (thread := threading.Thread(target=change)).start()
    try:
        with tsf.Checkpoints(tmp_path, keep_last=1, **options) as checkpoints:
            for step in range(3):
                checkpoints.save(step, {"a": array})
                tsf.verify(checkpoints.path())
    finally:
        stop.set()
        thread.join()


def test_content_that_changed_after_its_hashing_is_never_reused_as_the_old(tmp_path, monkeypatch):
    array, open_file = np.zeros(1000), os.open

    def change_and_open(path, *arguments, **options):
        array[:] = 1 if "partial" in str(path) else array
        return open_file(path, *arguments, **options)

    with tsf.Checkpoints(tmp_path, incremental=True) as checkpoints, monkeypatch.context() as patch:
        patch.setattr(os, "open", change_and_open)
        checkpoints.save(1, array)
    with tsf.Checkpoints(tmp_path, incremental=True) as checkpoints:
        assert checkpoints.load().all()
        checkpoints.save(2, np.zeros(1000))
        assert not checkpoints.load().any()


def fork_at_awkward_moments(directory):
    tsf.save({"a": torch.ones(100), "b": torch.full((100,), 7.0)}, directory / "both.tsf")
    fsync, writing = os.fsync, threading.Event()
    with tsf.open(directory / "both.tsf") as file, tsf.Checkpoints(directory / "run") as run:
        tsf.save(file.lazy("a"), directory / "a.tsf")
        os.fsync = lambda descriptor: writing.wait()
        run.save(1, np.ones(9), background=True)
        if not (child := os.fork()):
            os.fsync = fsync
            tsf.save(file.lazy("b"), directory / "b.tsf")
            run.close()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        writing.set()
        with pytest.raises(tsf.Locked):
            tsf.Checkpoints(directory / "run")
        assert run.load().sum() == 9
    assert tsf.load(directory / "b.tsf").tolist() == [7] * 100


def test_a_forked_child_reads_right_values_and_does_not_wait_for_its_parents_save(tmp_path):
    in_a_child(fork_at_awkward_moments, tmp_path)


def save_in_a_handler(directory, background):
    fsync, signals = os.fsync, [signal.SIGUSR1]

    def signal_once(descriptor):
        while signals:
            os.kill(os.getpid(), signals.pop())
            time.sleep(0.2)
        fsync(descriptor)

    with tsf.Checkpoints(directory) as checkpoints:
        signal.signal(signal.SIGUSR1, lambda *_: checkpoints.save(2, np.full(9, 2), background))
        os.fsync = signal_once
        checkpoints.save(1, np.full(9, 1), background)
        checkpoints.wait()
        assert [checkpoints.load(step).tolist() for step in (1, 2)] == [[1] * 9, [2] * 9]


@pytest.mark.parametrize("background", [False, True])
def test_a_signals_handler_can_save_in_the_middle_of_a_save(tmp_path, background):
    in_a_child(save_in_a_handler, tmp_path, background)


def interrupt_the_close(directory):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    fsync, signals = os.fsync, [signal.SIGINT] * 3

    def interrupt(descriptor):
        while signals:
            time.sleep(0.1)
            os.kill(os.getpid(), signals.pop())
        time.sleep(0.1)
        fsync(descriptor)

    with pytest.raises(KeyboardInterrupt), tsf.Checkpoints(directory) as checkpoints:
        os.fsync = interrupt
        checkpoints.save(1, np.ones(9), background=True)
    with tsf.Checkpoints(directory) as checkpoints:
        assert checkpoints.steps() == [1]


def test_interrupts_of_a_close_neither_lose_the_save_nor_free_the_directory_early(tmp_path):
    in_a_child(interrupt_the_close, tmp_path)


FAILING_AT_EXIT = """
import os, sys, numpy, tensorstore_fmt as tsf
checkpoints = tsf.Checkpoints(sys.argv[1])
tsf.runtime.memory.linux_call = lambda *arguments: None
os.fsync = lambda descriptor: os.close(999)
checkpoints.save(1, numpy.ones(9), background=True)
print("the script's last words")
"""


def test_a_failure_at_exit_sets_the_status_without_linuxs_c_library_too(tmp_path):
    done = subprocess.run([sys.executable, "-c", FAILING_AT_EXIT, tmp_path], capture_output=True)
    assert done.returncode == 1 and b"last words" in done.stdout and b"Bad file" in done.stderr


def test_a_tagged_checkpoint_without_its_data_does_not_push_out_the_one_before(tmp_path):
    with tsf.Checkpoints(tmp_path, keep_last=0, incremental=True) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, np.full(99, step), tag="best")
    (tmp_path / "data" / "00000002-step-2.tsf").unlink()
    with tsf.Checkpoints(tmp_path, keep_last=1) as checkpoints:
        checkpoints.save(3, {})
        assert checkpoints.steps() == [1, 3]


@pytest.mark.sampled
@pytest.mark.parametrize("restarts", [False, True])
def test_incremental_files_hold_at_most_twice_the_state_beside_a_growing_buffer(tmp_path, restarts):
    chance, blocks, written = np.random.default_rng(0), [], {}
    checkpoints = tsf.Checkpoints(tmp_path, keep_last=1, incremental=True)
    for step in range(40):
        blocks.append(chance.random(2500))
        checkpoints.save(step, state := {"weights": chance.random(60_000), "buffer": blocks})
        sizes = {path: path.stat().st_size for path in tmp_path.rglob("*.tsf")}
        assert sum(sizes.values()) < 2 * len(tsf.dumps(state))
        written |= sizes
        if restarts:
            checkpoints.close()
            checkpoints = tsf.Checkpoints(tmp_path, keep_last=1, incremental=True)
    with checkpoints:
        assert tsf.dumps(checkpoints.load()) == tsf.dumps(state)
    assert sum(written.values()) < 1.1 * 40 * (60_000 + 2 * 2500) * 8
