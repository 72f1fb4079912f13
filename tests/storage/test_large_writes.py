"""Files large enough for direct writes on a thread, and for early syncs."""

import errno
import fcntl
import os
import threading

import pytest
import torch

import tensorstore_fmt as tsf


@pytest.fixture(scope="module")
def large():
    return torch.randn(9_000_001)


@pytest.mark.parametrize("compress", [False, True])
def test_a_large_file_has_the_same_bytes_as_one_made_in_memory(path, large, compress):
    tsf.save(large, path, compress=compress)
    assert path.read_bytes() == tsf.dumps(large, compress=compress)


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
    write, faults = os.write, []
    # Direct writes are for disks, which the temporary directory may not be on.
    monkeypatch.setattr(os, "major", lambda device: 1)
    monkeypatch.setattr(fcntl, "fcntl", remembering_flags(flags := {}))

    def awkward(descriptor, data):
        if flags.get(descriptor, 0) & os.O_DIRECT:
            faults.append(len(data))
            if fault == "refuses direct writes" or len(faults) > 1:
                raise OSError(errno.EINVAL, "Invalid argument")
        return write(descriptor, data[:3_000_001])

    monkeypatch.setattr(os, "write", awkward)
    tsf.save(large, path, compress=True)
    assert len(faults) == (1 if fault == "refuses direct writes" else 2)
    assert path.read_bytes() == tsf.dumps(large, compress=True)


@pytest.mark.parametrize(
    ("compress", "call", "turn"),
    [(True, "fdatasync", 0), (True, "write", 2), (False, "write", 0), (False, "write", 4)],
)
def test_one_failed_call_on_any_thread_fails_the_save_and_keeps_the_old_file(
    path, large, monkeypatch, compress, call, turn
):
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
