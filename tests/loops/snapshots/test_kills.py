"""Real processes, ended by real signals."""

import os
import random
import signal
import threading
import time
from functools import partial

import pytest
import torch

import loops
import tensorstore_fmt as tsf
from tests import processes
from tests.loops.runs import PLANS, everything, job, network, on, outcome
from tools.drills.restarts import by_itself, restarts
from tools.starts import Start


def channels_last_fused(**options):
    arguments = job(
        "simple_then_swa", model=lambda: network().to(memory_format=torch.channels_last), **options
    )
    optimizer = torch.optim.AdamW(arguments["model"].parameters(), lr=0.05, fused=True)
    return {**arguments, "optimizer": optimizer}


def arguments_of(name, **options):
    if name == "everything":
        return everything(**options)
    return channels_last_fused(**options) if name == "fused" else job(name, **options)


def train(name, directory, workers, number, events, delay, rank):
    """Send the signal to the whole process group, some time after that many events."""
    heard = 0

    def listener(event):
        nonlocal heard
        heard += 1
        if heard == events and delay:
            threading.Timer(delay, os.killpg, (0, number)).start()
        elif heard == events:
            os.killpg(0, number)

    listener.observer = True
    snapshots = loops.Snapshots(directory / "run", every_steps=1, every_seconds=0.002, keep_last=2)
    options = {"workers": workers, "snapshots": snapshots, "listeners": [listener]}
    return outcome(arguments_of(name, **options))


def run_until_done(name, directory, number, delays):
    chance = random.Random(name)
    stops = [(n % 2 * 2, number, chance.randrange(8, 30), chance.choice(delays)) for n in range(4)]

    def start():
        stop = stops.pop(0) if stops else (0, number, 0, 0)
        return Start([partial(train, name, directory, *stop)], method="forkserver")

    unbroken = train(name, directory / "unbroken", 0, number, 0, 0, 0)
    return [status for (status,) in restarts(start, [by_itself] * 4, unbroken)]


@pytest.mark.sampled
@pytest.mark.parametrize("name", [*PLANS, "fused", "everything"])
def test_sigkill_at_random_moments_changes_no_bit(name, tmp_path):
    statuses = run_until_done(name, tmp_path, signal.SIGKILL, [0.0001, 0.001, 0.003])
    assert set(statuses) == {-signal.SIGKILL}


@pytest.mark.sampled
@pytest.mark.parametrize("name", [*PLANS, "fused"])
def test_sigterm_to_the_whole_process_group_saves_at_a_boundary_and_changes_no_bit(name, tmp_path):
    statuses = run_until_done(name, tmp_path, signal.SIGTERM, [0])
    assert len(statuses) >= 2 and set(statuses) == {143}


def signal_inside_the_update(directory):
    arguments = job(workers=2, snapshots=directory)
    updates = []

    def hook(*_):
        updates.append(1)
        if len(updates) == 2:
            os.killpg(0, signal.SIGTERM)
            time.sleep(0.05)  # For dying workers to be noticed in here, if they die.

    arguments["optimizer"].register_step_pre_hook(hook)
    loops.fit(**arguments)


def test_a_group_signal_inside_the_update_lets_that_step_finish(tmp_path):
    process = processes.start(signal_inside_the_update, tmp_path)
    process.join()
    assert process.exitcode == 143
    with tsf.Checkpoints(tmp_path, readonly=True) as checkpoints:
        assert checkpoints.steps() == [2]
    assert outcome(job(snapshots=tmp_path)) == outcome(job())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_prints_one_line_raises_interrupted_and_releases_all(number, tmp_path, capsys):
    handler = signal.getsignal(number)
    stop = on(loops.events.StepStarted, lambda e: e.step == 1 and signal.raise_signal(number))
    with pytest.raises(SystemExit) as caught:
        loops.fit(**job(snapshots=tmp_path, listeners=[stop]))
    assert isinstance(caught.value, loops.Interrupted) and caught.value.code == 128 + number
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"Stopped by {number.name} at step 2. Saved in {tmp_path}")
    assert signal.getsignal(number) is handler
    tsf.Checkpoints(tmp_path).close()


def test_a_second_sigint_stops_at_once_and_saves_nothing(tmp_path):
    twice = on(loops.events.StepStarted, lambda _: [signal.raise_signal(2) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        loops.fit(**job(snapshots=tmp_path, listeners=[twice]))
    assert not list(tmp_path.glob("*.tsf"))


def test_a_run_in_a_second_thread_works_and_says_that_it_cannot_be_exact():
    results = []
    with loops.Run(**job()), pytest.warns(loops.Notice, match="Another thread is training"):
        thread = threading.Thread(target=lambda: results.append(loops.fit(**job())))
        thread.start()
        thread.join()
    assert results[0].finished
