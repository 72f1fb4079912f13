"""A `Job` takes the script's new schedule, or refuses it."""

from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler as lr

import loops

from .scripts import crash, network, plain, start, update

pytestmark = pytest.mark.filterwarnings("error::loops.Notice")

SCHEDULES = {
    "cosine": lambda one, steps, _: [lr.CosineAnnealingLR(one, steps)],
    "one cycle": lambda one, steps, rate: [lr.OneCycleLR(one, rate, total_steps=steps)],
    "function": lambda one, steps, _: [lr.LambdaLR(one, lambda step: 1 - step / steps)],
    "warm-up": lambda one, steps, _: [
        lr.SequentialLR(one, [lr.LinearLR(one, 0.1), lr.CosineAnnealingLR(one, steps - 2)], [2])
    ],
}


def script(begin, make, epochs=2, rate=0.1, is_given=True):
    optimizer = torch.optim.SGD((model := network()[0]).parameters(), rate, momentum=0.9)
    schedulers = make(optimizer, epochs * 3, rate)
    scheduler, given = schedulers[0], {"schedulers": schedulers} if is_given else {}
    with begin(model=model, optimizer=optimizer, rates=[], **given) as job:
        for _ in job.epochs(epochs):
            for _, batch in job.batches(torch.randn(3, 4, 3)):
                job.rates.append([optimizer.param_groups[0][k] for k in ("lr", "momentum")])
                update(model, optimizer, batch)
                scheduler.step()
    return job.rates


@pytest.mark.parametrize("make", SCHEDULES.values(), ids=SCHEDULES)
def test_a_longer_run_has_the_longer_schedules_rates_from_there_on(tmp_path, make):
    start(short := partial(script, make=make), tmp_path, every_steps=None)
    with pytest.warns(loops.Notice, match="optimizer's scheduler.* was "):
        crash(longer := partial(short, epochs=4), tmp_path, 9)
    assert start(longer, tmp_path, every_steps=None) == plain(short) + plain(longer)[6:]


@pytest.mark.parametrize("is_given", [True, False])
def test_another_first_rate_applies_inside_an_epoch_if_it_is_allowed(tmp_path, is_given):
    crash(first := partial(script, make=SCHEDULES["cosine"], is_given=is_given), tmp_path, 5)
    lower = partial(first, rate=0.01)
    with pytest.raises(loops.SettingsChanged, match=r"0.1 and is 0.01.*allow_changes=\['config"):
        start(lower, tmp_path)
    with pytest.warns(loops.Notice, match="was 0.1 and is 0.01"):
        assert start(lower, tmp_path, allow_changes=["config"])[4:] == plain(lower)[4:]


def test_a_change_that_cannot_be_run_up_is_refused_with_a_way_on(tmp_path):
    def make(optimizer, steps, _):
        return [lr.CosineAnnealingLR(optimizer, steps), lr.ExponentialLR(optimizer, 0.9)]

    start(partial(script, make=make), tmp_path, every_steps=None)
    with pytest.raises(loops.SettingsChanged, match=r"T_max was 6 and is 12.*in its param_groups"):
        start(partial(script, make=make, epochs=4), tmp_path)
