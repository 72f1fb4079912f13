"""State that nobody named is saved, or else named, and the verdict knows which."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import loops
from loops.events import ResumeChecked, RunStarted, StepEnded
from tests.loops.runs import bits, interrupt, on, outcome, regression
from tools.starts import on_ranks

pytestmark = pytest.mark.filterwarnings("error::loops.Notice")


def arguments(directory, loss, **options):
    snapshots = directory and loops.Snapshots(directory, **options)
    return regression(loops.Simple(steps=9), loss=loss, snapshots=snapshots)


def verdict(given):
    events = []
    loops.fit(**given | {"listeners": [*given["listeners"], on(ResumeChecked, events.append)]})
    return events[-1]


class Loss:
    """`change` is called with it at each step, and gives a factor."""

    def __init__(self, change, **attributes):
        vars(self).update(attributes, change=change)

    def __call__(self, model, batch):
        return F.mse_loss(model(batch[0]), batch[1]) * self.change(self)


class Slotted:
    __slots__ = ("calls",)


def count_in_slots(loss):
    loss.inner.calls = getattr(loss.inner, "calls", 0) + 1
    return 1 / loss.inner.calls


def make_late(loss):
    loss.last = torch.rand(()) + (0 if loss.last is None else loss.last / 2)
    return loss.last


def drift(loss):
    loss.teacher.weight.data += 0.1
    return loss.teacher.weight.detach().sum()


LOSSES = {
    "slots": lambda: Loss(count_in_slots, inner=Slotted()),
    "None at first": lambda: Loss(make_late, last=None),
    "a generator": lambda: Loss(lambda s: torch.rand((), generator=s.own), own=torch.Generator()),
    "a module": lambda: Loss(drift, teacher=nn.Linear(1, 1).requires_grad_(False)),
    "300 tensors": lambda: Loss(
        lambda s: s.all[299].add_(0.1).sum(), all={n: torch.zeros(1) for n in range(300)}
    ),
}


@pytest.mark.parametrize("make", LOSSES.values(), ids=LOSSES)
def test_an_attribute_comes_back_through_two_restarts(make, tmp_path, capsys):
    def given(directory):
        torch.manual_seed(0)
        return arguments(directory, make())

    interrupt(given(tmp_path), 3)
    assert "Snapshots also hold what training has changed in loss." in capsys.readouterr().err
    interrupt(given(tmp_path), 6)
    assert outcome(given(tmp_path)) == outcome(given(None))


def test_weights_that_the_optimizer_trains_outside_the_model_come_back(tmp_path):
    def given(directory):
        scale = nn.Parameter(torch.ones(()))
        found = arguments(
            directory, lambda model, batch: (model(batch[0]) * scale - 1).square().mean()
        )
        found["optimizer"].add_param_group({"params": [scale]})
        return found

    interrupt(given(tmp_path), 4)
    assert outcome(given(tmp_path)) == outcome(given(None))


def test_a_frozen_reference_and_what_a_start_hook_sets_are_never_written(tmp_path):
    loss = Loss(lambda loss: 1, reference=nn.Linear(512, 512).requires_grad_(False))
    hook = on(RunStarted, lambda _: setattr(loss, "table", torch.ones(1 << 18)))
    loops.fit(**arguments(tmp_path, loss) | {"listeners": [hook]})
    assert max(one.stat().st_size for one in tmp_path.glob("*.tsf")) < 100_000


def fill(loss):
    loss.cache.add_(1)
    return 1


def test_what_is_left_out_is_neither_saved_nor_missed(tmp_path):
    def given():
        return arguments(tmp_path, Loss(fill, cache=torch.zeros(1 << 18)), leave_out=["loss.ca*"])

    interrupt(given(), 4)
    assert max(one.stat().st_size for one in tmp_path.glob("*.tsf")) < 100_000
    assert "is restored" in verdict(given()).message


def test_a_cache_past_the_limit_is_named_and_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr("loops.state.found._LEAST_LIMIT_BYTES", 1 << 20)
    with pytest.warns(loops.Notice, match=r"no snapshot holds it: loss.cache \(it has over 1 MiB"):
        interrupt(arguments(tmp_path, Loss(fill, cache=torch.zeros(1 << 19))), 4)


def test_an_average_behind_a_closure_is_named_at_once_and_never_verified(tmp_path):
    def given():
        found = arguments(tmp_path, loops.supervised(F.mse_loss), check_after_signal=True)
        average, weight = copy.deepcopy(found["model"].weight.data), found["model"].weight
        return found | {"listeners": [on(StepEnded, lambda _: average.lerp_(weight.data, 0.1))]}

    with pytest.warns(loops.Notice, match="no snapshot holds it: .*average"):
        interrupt(given(), 4)
    with pytest.warns(loops.Notice, match="no snapshot holds it|is not exact: .*average"):
        assert verdict(given()).verified is False


def test_a_list_that_only_collects_a_log_is_no_alarm(tmp_path):
    def given():
        log = []
        loss = Loss(lambda _: log.append(torch.ones(1)) or 1)
        return arguments(tmp_path, loss, check_after_signal=True)

    interrupt(given(), 4)
    assert verdict(given()).verified is True


def test_an_optimizer_that_loses_state_on_loading_is_found_after_a_signal(tmp_path):
    class Forgets(torch.optim.SGD):
        def load_state_dict(self, state):
            super().load_state_dict(state | {"state": {}})

    def given():
        found = arguments(tmp_path, loops.supervised(F.mse_loss))
        return found | {"optimizer": Forgets(found["model"].parameters(), momentum=0.9)}

    interrupt(given(), 4)
    with pytest.warns(loops.Notice, match="not exact: the optimizer .*momentum_buffer"):
        assert verdict(given()).verified is False


def on_a_rank(rank, directory, stop_at):
    def change(loss):
        loss.own += rank + 1
        loss.shared += 1
        return 1 / (loss.own + loss.shared).sum()

    warnings.simplefilter("error", loops.Notice)
    given = arguments(directory, loss := Loss(change, own=torch.zeros(2), shared=torch.zeros(2)))
    return interrupt(given, stop_at) if stop_at else (outcome(given), bits(loss.own))


def test_each_rank_gets_its_own(tmp_path):
    on_ranks(2, on_a_rank, tmp_path, 4)
    resumed = on_ranks(2, on_a_rank, tmp_path, None)
    assert resumed == on_ranks(2, on_a_rank, None, None) and resumed[0][1] != resumed[1][1]
