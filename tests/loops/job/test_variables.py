"""A `Job` names what its script keeps in plain variables, and notices another loop."""

import copy
import itertools
import math
import textwrap
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import loops

from .scripts import crash, network, plain, start, terminate, update, weights

pytestmark = pytest.mark.filterwarnings("error::loops.Notice")


def forgetful(begin, what):
    """No weight depends on what it forgets, so the repeated steps have the same bits."""
    model, optimizer = network()
    count, calls, best, kept, history, average = 0, 0, math.inf, None, [], {"b": torch.zeros(1)}

    def call():
        nonlocal calls
        calls += 1

    with begin(model=model, optimizer=optimizer) as job:
        for epoch in job.epochs(3):
            for _, batch in job.batches(torch.randn(4, 4, 3)):
                job.log(loss=(loss := update(model, optimizer, batch)))
                count += what == "count"
                if what == "average":
                    average = {k: 0.9 * one + model[3].bias.detach() for k, one in average.items()}
                if what == "calls":
                    call()
            if what == "history":
                history.append(loss.item())
            if what == "best, kept" and epoch < best:
                best, kept = epoch, copy.deepcopy(model)
    return job.resume_verified, kept


@pytest.mark.parametrize("what", ["count", "average", "calls", "history", "best, kept"])
def test_state_in_a_plain_variable_is_named_and_fails_the_verdict(tmp_path, what):
    script, name = partial(forgetful, what=what), what.partition(",")[0]
    with pytest.warns(loops.Notice, match=f"no snapshot holds: .*{what}.* job."):
        crash(script, tmp_path, 8, every_steps=6)
    with pytest.warns(loops.Notice) as notices:
        assert start(script, tmp_path, every_steps=6)[0] is False
    assert f"not exact: the variable {name} differs" in str(notices[0].message)


@pytest.mark.parametrize("at", [2, 4, 6, 8])
def test_a_passs_total_is_restored_also_in_the_function_that_has_the_pass(tmp_path, at):
    def one_epoch(job):
        total = 0
        for _, number in job.batches([1, 2, 3, 4]):
            total += number
        return total

    def script(begin):
        with begin(totals=[]) as job:
            for _ in job.epochs(2):
                job.totals.append(one_epoch(job))
        return job.totals

    terminate(script, tmp_path, at)
    assert start(script, tmp_path) == [10, 10]


WITH_RESULTS = """
model, optimizer = network()
with begin(model=model, optimizer=optimizer, lines=[]) as job:
    for epoch in job.epochs(2):
        total = torch.zeros(())
        for index, batch in job.batches(torch.randn(3, 4, 3)):
            loss = update(model, optimizer, batch)
            total += loss.detach()
        job.lines.append((loss.item(), total.item() / (index + 1), batch.tolist()))
        scores = {"last": loss.item(), "epoch": epoch}
result = job.lines, scores, loss.item()
"""


@pytest.mark.parametrize("in_a_function", [False, True])
@pytest.mark.parametrize("stop", [crash, terminate])
@pytest.mark.parametrize("at", [2, 3, 4, 6])
def test_the_code_after_a_loop_finds_its_variables(tmp_path, at, stop, in_a_function):
    def script(begin):
        names = {"torch": torch, "network": network, "update": update, "begin": begin}
        body = textwrap.indent(f"{WITH_RESULTS}return result", "    ")
        exec(f"def main():{body}\nresult = main()" if in_a_function else WITH_RESULTS, names)
        return names["result"]

    stop(script, tmp_path, at, every_steps=1)
    for _ in ("to its end", "once it has finished"):
        assert start(script, tmp_path) == plain(script)


def test_a_count_in_an_object_of_the_scripts_is_never_verified(tmp_path):
    def script(begin):
        (model, optimizer), own = network(), SimpleNamespace(count=0)
        with begin(model=model, optimizer=optimizer) as job:
            for _ in job.steps(8):
                job.log(loss=update(model, optimizer, torch.randn(4, 3)))
                own.count += 1
        return job.resume_verified

    crash(script, tmp_path, 7, every_steps=4)
    assert start(script, tmp_path) is None


def test_clocks_targets_and_an_earlier_folds_temporaries_are_no_state(tmp_path):
    def script(begin):
        for fold in range(2):
            model, optimizer = network()
            with begin(fold, model=model, optimizer=optimizer) as job:
                t0 = time.perf_counter()
                for epoch in job.epochs(2):
                    shift = torch.randn(())
                    for index, batch in job.batches(torch.randn(4, 4, 3)):
                        loss = update(model, optimizer, batch + shift + epoch + index)
                        seconds, t0 = time.perf_counter() - t0, time.perf_counter()
                        job.log(loss=loss, seconds=seconds)
                    print(loss)
        return job.resume_verified

    def begin(fold, dies_at=None, **state):
        def hear(event):
            assert (fold, event.step, type(event)) != (1, dies_at, loops.events.StepEnded)

        snapshots = loops.Snapshots(tmp_path / str(fold), every_steps=5, background=False)
        return loops.Job(snapshots, listeners=[hear], **state)

    loops.seed_everything(0)
    with pytest.raises(AssertionError):
        script(partial(begin, dies_at=7))
    loops.seed_everything(0)
    assert script(begin) is True


def test_a_finished_run_names_what_the_code_after_its_loop_lacks(tmp_path):
    def script(begin):
        last = None
        with begin() as job:
            for step in job.steps(2):
                last = SimpleNamespace(step=step)
        return last

    start(script, tmp_path)
    with pytest.warns(loops.Notice, match="no step left of the loop.*reads: last.*job.last"):
        start(script, tmp_path)


def noise():
    while True:
        yield torch.randn(4, 3)


def repeated(batches):
    while True:
        yield from batches


@pytest.mark.parametrize("make", [repeated, itertools.cycle, None])
def test_an_iterator_of_the_scripts_own_fails_the_verdict_if_it_has_a_position(tmp_path, make):
    def script(begin):
        model, optimizer = network()
        batches = make(torch.randn(3, 4, 3)) if make else noise()
        splits = {"train": iter(range(4))} if make is itertools.cycle else {}
        with begin(model=model, optimizer=optimizer) as job:
            for _ in job.steps(4):
                update(model, optimizer, next(batches) + sum(map(next, splits.values())))
        return weights(model)

    if make is None:
        terminate(script, tmp_path, 2)
        assert start(script, tmp_path) == plain(script)
    else:
        with pytest.warns(loops.Notice, match="A resume would begin the iterator"):
            terminate(script, tmp_path, 2)
        with pytest.warns(
            loops.Notice, match="not exact: the iterator batches .* job.batches"
        ) as told:
            start(script, tmp_path)
        assert ("splits" in str(told[0].message)) == (make is itertools.cycle)


def test_an_edited_loop_gets_a_notice_and_a_finished_run_refuses_it(tmp_path):
    def first(begin):
        with begin(total=0) as job:
            for _ in job.steps(4):
                job.total += 1

    def edited(begin):
        with begin(total=0) as job:
            for _ in job.steps(4):
                job.total += 2

    def with_a_result(begin):
        with begin(total=0) as job:
            for _ in job.steps(4):
                job.total += 2
        return job.total

    terminate(first, tmp_path, 1)
    with pytest.warns(loops.Notice, match="Resuming with changed code: the loop"):
        start(edited, tmp_path)
    assert start(with_a_result, tmp_path) == 7
    with pytest.raises(loops.SettingsChanged, match=r"other code: the loop.*\['code'\]"):
        start(first, tmp_path)
    start(first, tmp_path, allow_changes=["code"])
