"""State that nobody named is saved, or else named, and the verdict knows which."""

import copy
import itertools
import time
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


class Meter:
    def __init__(self):
        self.count, self.seen = 0, []


def meter(loss):
    if loss.meter.count == 2:
        loss.meter = Meter()
    loss.meter.count += 1
    loss.meter.seen.append(torch.rand(()))
    return sum(loss.meter.seen) / loss.meter.count


LOSSES = {
    "an object that is made anew": lambda: Loss(meter, meter=Meter()),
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


class Layers(nn.Module):
    def __init__(self, change, **attributes):
        super().__init__()
        for name, value in (attributes | {"change": change}).items():
            setattr(self, name, value)

    forward = Loss.__call__


def at_the_second_step(put):
    """A loss's `change` that has no effect on the steps, as an average of the weights has none."""

    def change(loss):
        loss.steps += 1
        if loss.steps == 2:
            put(loss, nn.Linear(1, 1))
        return 1

    return change


def assign(loss, module):
    loss.teacher = module


def in_a_closure():
    made = {}
    return Loss(at_the_second_step(lambda _, module: made.update(teacher=module)), steps=0)


LATE_MODULES = {
    "None at first": lambda: Loss(at_the_second_step(assign), steps=0, teacher=None),
    "replaced": lambda: Loss(at_the_second_step(assign), steps=0, teacher=nn.Linear(1, 1)),
    "in a list": lambda: Loss(
        at_the_second_step(lambda loss, module: loss.teachers.append(module)), steps=0, teachers=[]
    ),
    "in a closure": in_a_closure,
    "in a module": lambda: Loss(
        at_the_second_step(lambda loss, module: assign(loss.inner, module)),
        steps=0,
        inner=Layers(None, teacher=None),
    ),
    "replaced in a module": lambda: Loss(
        at_the_second_step(lambda loss, module: assign(loss.inner, module)),
        steps=0,
        inner=Layers(None, teacher=nn.Linear(1, 1)),
    ),
}


@pytest.mark.parametrize("make", LATE_MODULES.values(), ids=LATE_MODULES)
def test_a_module_that_training_makes_is_named_and_never_verified(make, tmp_path):
    with pytest.warns(loops.Notice, match="no snapshot holds it: .*(teacher|made)"):
        interrupt(arguments(tmp_path, make(), check_after_signal=True), 4)
    with pytest.warns(loops.Notice, match="is not exact: .*(teacher|made)"):
        assert verdict(arguments(tmp_path, make())).verified is False


def test_a_module_that_training_drops_stays_dropped(tmp_path):
    def given(directory):
        drop = at_the_second_step(lambda loss, _: assign(loss, None))
        change = lambda loss: drop(loss) + (loss.teacher is None)  # noqa: E731
        return arguments(directory, Loss(change, steps=0, teacher=nn.Linear(1, 1)))

    interrupt(given(tmp_path), 4)
    assert outcome(given(tmp_path)) == outcome(given(None))


def test_a_layer_without_weights_that_is_made_at_its_first_use_is_made_again(tmp_path):
    def change(loss):
        if loss.squash is None:
            loss.squash = nn.Tanh()
        return loss.squash(torch.ones(()))

    def given(directory):
        return arguments(directory, Layers(change, squash=None))

    interrupt(given(tmp_path), 4)
    assert outcome(given(tmp_path)) == outcome(given(None))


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


class Listener:
    """`begin` is called with it and the model at each start, and `step` after each step."""

    def __init__(self, model, step, begin=lambda *_: None):
        self.model, self.step, self.begin, self.value = model, step, begin, None

    def __call__(self, event):
        if isinstance(event, RunStarted):
            self.begin(self, self.model)
        elif isinstance(event, StepEnded):
            self.step(self, self.model, event.step)


def shrink_through_an_alias(self, model, step):
    self.value = model.weight.data if self.value is None else self.value
    self.value.mul_(0.9)


def add_a_hook_once(self, model, step):
    if not self.value:
        model.weight.register_hook(lambda gradient: gradient * 0.5)
        self.value = True


def listened_to(directory, *hooks):
    given = arguments(directory, loops.supervised(F.mse_loss))
    return given | {"listeners": [Listener(given["model"], *hooks)]}


@pytest.mark.parametrize(
    "hooks",
    [
        [shrink_through_an_alias],
        [
            lambda self, model, step: model.weight.data.lerp_(self.value, 0.5 * (step == 8)),
            lambda self, model: setattr(self, "value", model.weight.detach().clone()),
        ],
    ],
    ids=["an alias", "a start hook's copy of the first weights"],
)
def test_what_stands_for_the_weights_comes_back_as_that(hooks, tmp_path):
    interrupt(listened_to(tmp_path, *hooks), 3)
    interrupt(listened_to(tmp_path, *hooks), 6)
    assert outcome(listened_to(tmp_path, *hooks)) == outcome(listened_to(None, *hooks))


def test_a_flag_that_stands_for_a_hook_is_not_restored(tmp_path):
    interrupt(listened_to(tmp_path, add_a_hook_once), 3)
    loops.fit(**(given := listened_to(tmp_path, add_a_hook_once)))
    assert len(given["model"].weight._backward_hooks) == 1


@pytest.mark.parametrize("what", ["clock", "scratch folder", "token"])
def test_what_belongs_to_one_process_is_set_again_by_the_next(what, tmp_path):
    def given(job):
        (scratch := tmp_path / job).mkdir()
        own = {"clock": time.time(), "scratch folder": str(scratch)}
        own = own.get(what, {"Authorization": f"Bearer {job}-secret"})
        step = lambda self, *_: setattr(self, "value", self.value or own)  # noqa: E731
        return listened_to(tmp_path / "run", step), own

    interrupt(given("first")[0], 3)
    (tmp_path / "first").rmdir()
    assert not any(b"first-secret" in one.read_bytes() for one in tmp_path.glob("run/*.tsf"))
    second, own = given("second")
    loops.fit(**second)
    assert second["listeners"][0].value == own


@pytest.mark.parametrize("what", ["iterator", "constant"])
def test_equal_steps_verify_nothing_if_a_later_one_could_differ(what, tmp_path):
    def given(value):
        held = itertools.cycle([1] * 8 + [0]) if what == "iterator" else torch.full((2,), value)
        return arguments(tmp_path, Loss(lambda _: 1, held=held), check_after_signal=True)

    interrupt(given(1.0), 3)
    found = verdict(given(2.0))
    assert found.verified is None and "loss.held" in found.message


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
