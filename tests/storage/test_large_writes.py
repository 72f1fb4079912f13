"""Files large enough for direct writes on several threads, and for early syncs."""

import errno
import fcntl
import itertools
import os
import threading
import time

import pytest
import torch

import tensorstore_fmt as tsf
from tensorstore_fmt.storage import appender


@pytest.fixture(scope="module")
def large():
    return torch.randn(9_000_001)


@pytest.mark.parametrize("compress", [False, True])
def test_a_large_file_has_the_same_bytes_as_one_made_in_memory(path, large, compress):
    tsf.save(large, path, compress=compress)
    assert path.read_bytes() == tsf.dumps(large, compress=compress)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("background", [False, True])
def test_writes_that_end_out_of_order_give_the_same_bytes(
    tmp_path, large, monkeypatch, compress, background
):
    # Zeros make batches of no bytes, and the file outgrows the space that was set aside first.
    state = {"zeros": torch.zeros(3 << 20), "large": large, "odd": torch.arange(77)}
    write, turns, ended = os.pwrite, itertools.count(), []

    def uneven(descriptor, data, offset):
        time.sleep(0.2 if next(turns) == 0 else 0)
        ended.append(offset)
        return write(descriptor, data, offset)

    monkeypatch.setattr(os, "major", lambda device: 1)
    monkeypatch.setattr(appender, "file_system_type", lambda descriptor: 0xEF53)
    monkeypatch.setattr(appender, "_ALLOCATE_BYTES", 7 << 20)
    monkeypatch.setattr(os, "pwrite", uneven)
    with tsf.Checkpoints(tmp_path, compress=compress) as run:
        run.save(1, state, background=background)
    (file,) = tmp_path.glob("*.tsf")
    assert ended != sorted(ended)
    assert tsf.dumps(tsf.load(file)) == tsf.dumps(state)
    assert file.stat().st_blocks * 512 < file.stat().st_size + (1 << 20)


def remembering_flags(flags):
    """An fcntl that takes any flag, and leaves it to the test to act on them."""

    def call(descriptor, command, value=0):
        if command == fcntl.F_SETFL:
            flags[descriptor] = value
        return flags.get(descriptor, 0)

    return call


def test_a_mount_without_direct_io_gets_ordinary_writes(path, large, monkeypatch):
    call, refused = fcntl.fcntl, []

    def refusing(descriptor, command, value=0):
        if command == fcntl.F_SETFL and value & os.O_DIRECT:
            refused.append(descriptor)
            raise OSError(errno.EINVAL, "Invalid argument")
        return call(descriptor, command, value)

    monkeypatch.setattr(os, "major", lambda device: 1)
    monkeypatch.setattr(fcntl, "fcntl", refusing)
    tsf.save(large, path)
    assert refused and path.read_bytes() == tsf.dumps(large)


@pytest.mark.parametrize("fault", ["refuses direct writes", "writes short"])
def test_a_mount_that_does_not_take_whole_direct_writes_gets_ordinary_ones(
    path, large, monkeypatch, fault
):
    write, faults = os.pwrite, []
    # Direct writes are for disks, which the temporary directory may not be on.
    monkeypatch.setattr(os, "major", lambda device: 1)
    monkeypatch.setattr(fcntl, "fcntl", remembering_flags(flags := {}))

    def awkward(descriptor, data, offset):
        is_direct = flags.get(descriptor, 0) & os.O_DIRECT
        if is_direct and (fault == "refuses direct writes" or offset % 4096):
            faults.append(offset)
            raise OSError(errno.EINVAL, "Invalid argument")
        return write(descriptor, data[:1_000_001], offset)

    monkeypatch.setattr(os, "pwrite", awkward)
    tsf.save(large, path, compress=True)
    assert 1 <= len(faults) <= 12  # One for each write that was under way.
    assert path.read_bytes() == tsf.dumps(large, compress=True)


@pytest.mark.parametrize(
    ("direct", "compress", "call", "turn"),
    [
        (False, True, "fdatasync", 0),
        (False, True, "write", 2),
        (True, True, "pwrite", 2),
        (True, True, "ftruncate", 0),
        (True, False, "pwrite", 0),
        (True, False, "pwrite", 4),
    ],
)
def test_one_failed_call_on_any_thread_fails_the_save_and_keeps_the_old_file(
    path, large, monkeypatch, direct, compress, call, turn
):
    monkeypatch.setattr(os, "major", lambda device: int(direct))
    monkeypatch.setattr(appender, "file_system_type", lambda descriptor: 0xEF53)
    tsf.save("old", path)
    real, turns, threads = getattr(os, call), iter(range(1000)), threading.active_count()

    def failing_once(*arguments):
        if next(turns) == turn:
            raise OSError(errno.EIO, "Input/output error")
        return real(*arguments)

    monkeypatch.setattr(os, call, failing_once)
    with pytest.raises(OSError, match="Input/output"):
        tsf.save(large, path, compress=compress)
    assert tsf.load(path) == "old" and os.listdir(path.parent) == [path.name]
    assert threading.active_count() == threads
