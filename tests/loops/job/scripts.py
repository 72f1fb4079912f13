"""Running a hand-written loop as it is, and inside a `Job` that is broken off again and again.

A script takes `begin`, which it calls as it would `loops.Job` but without the directory.
"""

import itertools
import random
import signal
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import loops


class Plain(SimpleNamespace):
    """What a script means without a job: `range` and `enumerate`."""

    is_stopped = False

    def steps(self, count=None):
        numbers = itertools.count() if count is None else range(count)
        return itertools.takewhile(lambda _: not self.is_stopped, numbers)

    epochs = steps

    def batches(self, loader):
        for pair in enumerate(loader):
            yield pair
            if self.is_stopped:
                return

    def stop(self):
        self.is_stopped = True

    def log(self, **values):
        pass


class Crash(Exception):
    pass


def plain(script):
    loops.seed_everything(0)
    return script(lambda config=None, **state: nullcontext(Plain(**state)))


def start(script, directory, after_step=lambda step: None, *, jobs=None, **options):
    """One start. The script's result comes with the generators' next draws."""

    def hear(event):
        if isinstance(event, loops.events.StepEnded):
            after_step(event.step)

    def begin(**state):
        snapshots = loops.Snapshots(directory, **{"every_steps": 1, "background": False} | options)
        job = loops.Job(snapshots, listeners=[hear], **state)
        (jobs if jobs is not None else []).append(job)
        return job

    loops.seed_everything(0)
    return script(begin)


def crash(script, directory, at, **options):
    def after_step(step):
        if step == at:
            raise Crash

    with pytest.raises(Crash):
        start(script, directory, after_step, **options)


def terminate(script, directory, at, **options):
    def after_step(step):
        if step == at:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(loops.Interrupted):
        start(script, directory, after_step, **options)


def require_plain_result(script, directory, stops, **options):
    """After crashes and signals in turn, and once more on the finished run."""
    expected, jobs = (plain(script), draws()), []
    for stop, at in zip(itertools.cycle([crash, terminate]), stops):
        stop(script, directory, at, jobs=jobs, **options)
    for _ in range(2):
        assert (start(script, directory, jobs=jobs, **options), draws()) == expected
    assert False not in [job.resume_verified for job in jobs]


def draws():
    return torch.rand(()).item(), np.random.random(), random.random()


def network():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))
    return model, torch.optim.Adam(model.parameters(), 0.01)


def update(model, optimizer, inputs):
    loss = model(inputs.float()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def weights(*modules):
    return [one.tolist() for module in modules for one in module.state_dict().values()]
