"""The ways of network and FUSE mounts, played by stand-ins for the calls in which they differ."""

import errno
import fcntl
import os
import signal
import socket
import threading

import numpy as np
import pytest

import tensorstore_fmt as tsf
from tensorstore_fmt.storage import appender
from tests import processes

from .test_local import die_while_saving, failing

LUSTRE, NFS, FUSE = 0x0BD00BD0, 0x6969, 0x65735546


@pytest.mark.parametrize("code", [524, 45, errno.EACCES, errno.EPERM, errno.EIO])
def test_any_refusal_of_every_lock_means_that_there_are_none(tmp_path, monkeypatch, code):
    monkeypatch.setattr(fcntl, "flock", failing(code))
    tsf.save(1, tmp_path / "a.tsf")
    assert os.listdir(tmp_path) == ["a.tsf"]
    with pytest.warns(UserWarning, match="without locks"), tsf.Checkpoints(tmp_path) as run:
        run.save(1, 2)
        assert run.load() == 2


@pytest.mark.parametrize("kind", [LUSTRE, NFS, FUSE])
def test_such_a_mount_gets_one_sync_and_no_direct_write(path, monkeypatch, kind):
    write, direct = os.write, []

    def noting(descriptor, data):
        direct.append(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)
        return write(descriptor, data)

    monkeypatch.setattr(appender, "file_system_type", lambda descriptor: kind)
    monkeypatch.setattr(os, "fdatasync", failing(errno.EIO))
    monkeypatch.setattr(os, "write", noting)
    monkeypatch.setattr(os, "pwrite", failing(errno.EIO))
    tsf.save(np.ones(5 << 20), path)
    assert direct and not any(direct)


def test_the_file_systems_type_is_linuxs_own():
    with open("/proc/self/status") as file:
        assert appender.file_system_type(file.fileno()) == 0x9FA0


def test_a_mount_that_cannot_rename_is_refused_when_the_directory_is_opened(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", failing(errno.ENOSYS))
        with pytest.raises(OSError, match=r"renaming it.*URL"):
            tsf.Checkpoints(tmp_path)
        patch.setattr(os, "replace", failing(errno.ENOSPC))
        tsf.Checkpoints(tmp_path).close()
    assert os.listdir(tmp_path) == [".lock"]


def test_a_quota_that_is_reported_on_closing_keeps_the_old_file(path, monkeypatch):
    tsf.save("old", path)
    close = os.close

    def over_the_quota(descriptor):
        is_partial = os.readlink(f"/proc/self/fd/{descriptor}").endswith("partial")
        close(descriptor)
        if is_partial:
            failing(errno.EDQUOT)()

    monkeypatch.setattr(os, "close", over_the_quota)
    with pytest.raises(OSError, match="quota"):
        tsf.save("new", path, durable=False)
    assert tsf.load(path) == "old" and os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(
    "owner",
    ["7 on another-node", f"{os.getpid()} on {socket.gethostname()}"],
    ids=["node", "container"],
)
def test_a_restart_waits_for_the_lease_of_a_dead_machines_lock(tmp_path, monkeypatch, owner):
    with open(tmp_path / ".lock", "w") as lease:
        print(f"process {owner}, since yesterday", file=lease, flush=True)
        fcntl.flock(lease, fcntl.LOCK_EX)
        monkeypatch.setenv("TSF_RETRY_SECONDS", "0.1")
        with pytest.warns(match="waits for up to"), pytest.raises(tsf.Locked, match=owner):
            tsf.Checkpoints(tmp_path)
        monkeypatch.setenv("TSF_RETRY_SECONDS", "60")
        (ending := threading.Timer(0.3, fcntl.flock, (lease, fcntl.LOCK_UN))).start()
        with pytest.warns(UserWarning, match=owner):
            tsf.Checkpoints(tmp_path).close()
        ending.join()


def test_a_save_lists_a_large_directory_only_after_a_kill(path, monkeypatch):
    for number in range(300):
        (path.parent / str(number)).touch()
    listings, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda name: listings.append(name) or listdir(name))
    tsf.save("old", path)
    assert not listings
    (process := processes.start(die_while_saving, path)).join()
    assert process.exitcode == -signal.SIGKILL and len(listdir(path.parent)) > 301
    for _ in range(2):
        tsf.save("new", path)
    assert len(listings) == 1 and len(listdir(path.parent)) == 301


def test_a_root_that_is_not_there_is_an_error_and_no_endless_recursion(monkeypatch, tmp_path):
    monkeypatch.setattr(os.path, "isdir", lambda name: False)
    monkeypatch.setattr(os, "makedirs", failing(errno.ENOENT))
    with pytest.raises(FileNotFoundError):
        tsf.Checkpoints(tmp_path)


def test_a_file_url_loses_the_slash_before_a_drive_on_windows(monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    assert tsf.storage.locate("file:///C:/runs/a.tsf")[1] == "C:/runs/a.tsf"
