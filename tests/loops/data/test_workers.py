import multiprocessing
import os
import signal
import threading

import pytest
from torch.utils.data import DataLoader, Dataset

from loops.data import ResumableLoader
from loops.runtime.signals import STOP_SIGNALS, StopSignal
from tests import processes
from tests.loops.data.support import Noisy, until


class StuckAfterFirst(Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        if index:
            threading.Event().wait()
        return index


def signal_the_group_throughout(method, pipe):
    def make(**options):
        return ResumableLoader(DataLoader(Noisy(12), 2, shuffle=True, **options), 0)

    def signal_group(*_):
        os.killpg(0, signal.SIGTERM)
        os.killpg(0, signal.SIGUSR1)

    got = []
    with StopSignal() as stop, make(num_workers=1, multiprocessing_context=method) as loader:
        # The earliest moment: the worker exists, and has not yet set up its signals.
        os.register_at_fork(after_in_parent=signal_group)
        for batch in loader:
            signal_group()
            for worker in multiprocessing.active_children():
                os.kill(worker.pid, signal.SIGINT)
            got.append(batch.tolist())
        pipe.send((stop.requested, got == until(make(), 1)[0]))


@pytest.mark.sampled
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_outlive_signals_to_the_whole_process_group(method):
    receiver, sender = processes.context.Pipe(duplex=False)
    child = processes.start(signal_the_group_throughout, method, sender)
    child.join()
    assert child.exitcode == 0
    assert receiver.recv() == (True, True)


def start_stuck_workers(pipe, wait):
    global loader
    loader = ResumableLoader(DataLoader(StuckAfterFirst(), num_workers=2))
    next(iter(loader))
    pipe.send("started")
    if wait:
        threading.Event().wait()


@pytest.mark.parametrize("killed", [True, False], ids=["is killed", "ends without close"])
def test_busy_workers_exit_when_their_parent(killed):
    receiver, sender = processes.context.Pipe(duplex=False)
    child = processes.start(start_stuck_workers, sender, killed)
    sender.close()
    assert receiver.recv() == "started"
    if killed:
        child.kill()
    # The workers have inherited the pipe, so it closes when the last of them has gone.
    assert receiver.poll(60)
    with pytest.raises(EOFError):
        receiver.recv()
    child.join()
    assert child.exitcode == (-signal.SIGKILL if killed else 0)


def test_close_ends_even_stuck_workers_and_leaves_the_signal_mask(monkeypatch):
    monkeypatch.setattr("loops.data.workers.GRACE_SECONDS", 0.05)
    others = set(multiprocessing.active_children())
    with ResumableLoader(DataLoader(StuckAfterFirst(), num_workers=2)) as loader:
        next(iter(loader))
        assert len(set(multiprocessing.active_children()) - others) == 2
    assert set(multiprocessing.active_children()) <= others
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, []) & set(STOP_SIGNALS)


@pytest.mark.parametrize("persistent", [True, False])
def test_only_persistent_workers_stay_between_epochs(persistent):
    plain = DataLoader(
        range(2), num_workers=1, persistent_workers=persistent, collate_fn=lambda _: os.getpid()
    )
    with ResumableLoader(plain) as loader:
        pids = set(loader)
        pids |= {pid for _, pid in zip(range(2), loader, strict=False)}
        loader.seek(0)
        pids |= set(loader)
    assert len(pids) == (1 if persistent else 3)
