"""A `ResumableLoader` that a job was given goes on, however the script iterates over it."""

import itertools
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

import loops

from .scripts import crash, require_plain_result, start

pytestmark = pytest.mark.filterwarnings("error::loops.Notice")


def forever(loader):
    while True:
        yield from loader


def numbers():
    return loops.ResumableLoader(DataLoader(torch.arange(7), shuffle=True), seed=1)


def anew_in_each_epoch(begin, make):
    second, seen = numbers(), []
    with begin(second=second, seen=seen) as job:
        for _ in job.epochs(4):
            batches = make(second)
            for _ in job.batches(range(3)):
                seen.append(next(batches).item())
    return seen


def anew_in_an_attribute(begin, make):
    second, seen, own = numbers(), [], SimpleNamespace()

    def one_epoch(job):
        own.batches = make(second)
        for _ in job.batches(range(3)):
            seen.append(next(own.batches).item())

    with begin(second=second, seen=seen) as job:
        for _ in job.epochs(4):
            one_epoch(job)
    return seen


def one_anew_and_one_kept(begin, make):
    second, third, seen = numbers(), numbers(), []
    kept = forever(third)
    with begin(second=second, third=third, seen=seen) as job:
        for _ in job.epochs(4):
            batches = make(second)
            for _ in job.batches(range(3)):
                seen.append((next(batches).item(), next(kept).item()))
    return seen


def anew_in_epochs_without_a_pass(begin, make):
    second, seen = numbers(), []
    with begin(second=second, seen=seen) as job:
        for _ in job.epochs(12):
            batches = make(second)
            seen += [next(batches).item(), next(batches).item()]
    return seen


def anew_at_some_steps(begin, make):
    second, seen = numbers(), []
    batches = make(second)
    with begin(second=second, seen=seen) as job:
        for step in job.steps(12):
            if step % 3 == 0:
                batches = make(second)
            seen.append(next(batches).item())
    return seen


def made_on_first_use(begin, make):
    second, seen, batches = numbers(), [], None
    with begin(second=second, seen=seen) as job:
        for _ in job.steps(12):
            batches = batches or forever(second)
            seen.append(next(batches).item())
    return seen


def cut_short_in_each_step(begin, make):
    second, seen = numbers(), []
    with begin(second=second, seen=seen) as job:
        for _ in job.steps(12):
            seen += [one.item() for one in itertools.islice(make(second), 2)]
    return seen


@pytest.mark.parametrize("make", [iter, forever])
@pytest.mark.parametrize(
    "script",
    [
        anew_in_each_epoch,
        anew_in_an_attribute,
        one_anew_and_one_kept,
        anew_in_epochs_without_a_pass,
        anew_at_some_steps,
        made_on_first_use,
        cut_short_in_each_step,
    ],
)
def test_a_second_loader_gives_the_unbroken_runs_batches(tmp_path, script, make):
    require_plain_result(partial(script, make=make), tmp_path, [2, 3, 4, 5, 7, 9, 10, 11])


def test_a_cycle_over_it_is_named_before_a_resume_and_fails_the_verdict(tmp_path):
    def script(begin):
        second, seen = numbers(), []
        batches = itertools.cycle(second)
        with begin(second=second, seen=seen) as job:
            for _ in job.steps(12):
                seen.append(next(batches).item())
        return job.resume_verified

    with pytest.warns(loops.Notice, match="begin the iterator batches again.* itertools.cycle"):
        crash(script, tmp_path, 4)
    with pytest.warns(loops.Notice, match="iterator batches"):
        assert start(script, tmp_path) is False
