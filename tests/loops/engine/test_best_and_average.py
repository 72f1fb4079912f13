"""The best model, the SWA average and the batch-norm pass."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import loops
from loops import schedules
from loops.events import EpochEnded, EpochStarted
from tests.loops.runs import bits, fixed_images, job, network, on, regression, scripted


def with_weights_by_epoch(arguments):
    weights = []
    keep = on(EpochEnded, lambda _: weights.append(bits(arguments["model"].state_dict())))
    result = loops.fit(**{**arguments, "listeners": [*arguments["listeners"], keep]})
    return result, weights.index(bits(arguments["model"].state_dict()))


@pytest.mark.parametrize(
    ("options", "losses", "best", "final"),
    [
        ({}, [3, 1, 2, 1], 1, 1),
        ({"restore_best": False}, [3, 1, 2, 4], 1, 3),
        ({"eligible": range(2, 4)}, [3, 1, 2, 4], 2, 2),
        ({"eligible": lambda epoch: epoch != 1}, [3, 1, 5, 4], 0, 0),
        ({"validate_every": 2}, [1, 2], 1, 1),
    ],
)
def test_the_best_model_has_the_lowest_loss_of_the_eligible_epochs(options, losses, best, final):
    result, epoch = with_weights_by_epoch(
        regression(loops.Simple(4, **options), **scripted(losses))
    )
    assert (result.state.min_validation_loss_model.epoch, epoch) == (best, final)
    assert result.state.last_validation_loss == losses[-1]


def test_a_validation_loss_of_nan_never_becomes_or_stays_the_best():
    plan = loops.Simple(4, smoothing=0.25)
    result, epoch = with_weights_by_epoch(regression(plan, **scripted([math.nan, 4, math.nan, 2])))
    assert (epoch, result.state.min_validation_loss) == (3, 2)
    assert result.learning_curve[3].smoothed_validation_loss == 0.25 * 2 + 0.75 * 4
    result, epoch = with_weights_by_epoch(regression(loops.Simple(2), **scripted([math.nan] * 2)))
    assert (epoch, result.state.min_validation_loss_model) == (1, None)


@pytest.mark.parametrize(("restore_best", "final"), [(None, 2), (True, 1)])
def test_without_validation_the_last_weights_stay_unless_the_best_are_asked_for(
    restore_best, final
):
    offsets = iter([20, 0, 10])
    arguments = regression(loops.Simple(3, restore_best=restore_best), sizes=[4])
    arguments["loss"] = lambda model, batch: F.mse_loss(model(batch[0]), batch[1]) + next(offsets)
    result, epoch = with_weights_by_epoch(arguments)
    assert epoch == final
    assert result.state.min_validation_loss is result.state.last_validation_loss is None


def test_validation_by_steps_adds_points_to_the_curve_and_keeps_a_row_an_epoch():
    losses = []
    arguments = regression(loops.Simple(steps=7, validate_every_steps=2), sizes=[2, 2, 2])
    arguments["listeners"] = [on(loops.events.StepEnded, lambda e: losses.append(e.loss))]
    result = loops.fit(**arguments | scripted([4, 3, 2, 1]))
    expected = [(0, losses[:2], 4), (0, losses[2:3], None), (1, losses[3:4], 3)]
    expected += [(1, losses[4:6], 2), (2, losses[6:], 1)]
    assert [(p.epoch, p.training_loss, p.validation_loss) for p in result.learning_curve] == [
        (epoch, pytest.approx(sum(part) / len(part)), loss) for epoch, part, loss in expected
    ]
    assert [row.step for row in result.history] == [3, 6, 7]


def test_frozen_parameters_are_in_no_copy_and_thawed_ones_go_back_with_the_best():
    arguments = regression(loops.Simple(3), **scripted([1, 2, 3]))
    model = arguments["model"]
    model.bias.requires_grad_(False)
    frozen = loops.fit(**arguments)
    assert list(frozen.state.min_validation_loss_model.tensors) == ["weight"]

    thaw = on(EpochStarted, lambda event: model.bias.requires_grad_(event.epoch > 0))
    result, epoch = with_weights_by_epoch(arguments | scripted([1, 2, 3]) | {"listeners": [thaw]})
    assert epoch == 0 and not torch.equal(result.state.model["bias"], model.bias)


class Awkward(nn.Module):
    """Has buffers that must not be averaged, and refuses to be copied."""

    def __init__(self):
        super().__init__()
        with pytest.warns(FutureWarning):
            self.linear = nn.utils.weight_norm(nn.Linear(3, 1))
        self.norm = nn.BatchNorm1d(3)
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("latest", torch.tensor(0.0))

    def forward(self, inputs):
        self.calls += self.training
        self.latest = self.calls * 0.5
        return self.linear(self.norm(inputs))

    def __deepcopy__(self, memo):
        raise AssertionError("the model was copied")


def test_swa_keeps_other_buffers_current_and_never_copies_a_model_with_weight_norm():
    model = Awkward()
    arguments = {**regression(loops.SWA(3)), "model": model}
    result = loops.fit(**arguments | {"optimizer": torch.optim.SGD(model.parameters(), 0.01)})
    assert (model.calls.item(), model.latest.item()) == (9, 4.5)
    assert_close(model.linear.weight_v, result.state.averaged_models["linear.weight_v"])


def test_the_average_of_a_bfloat16_model_does_not_stall():
    model = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    nn.init.ones_(model.weight)
    jump = on(EpochStarted, lambda event: event.epoch == 200 and model.weight.data.fill_(1.5))
    result = loops.fit(
        model,
        torch.optim.SGD(model.parameters(), lr=0.0),
        [torch.ones(1, 1, dtype=torch.bfloat16)],
        loss=lambda model, batch: model(batch).sum(),
        plan=loops.SWA(400),
        listeners=[jump],
    )
    assert_close(result.state.averaged_models["weight"], torch.tensor([[1.25]]))
    assert (model.weight.dtype, model.weight.item()) == (torch.bfloat16, 1.25)


def test_the_norm_pass_uses_the_users_forward_weighs_batches_and_leaves_frozen_layers():
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(3, momentum=0.3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    model[1].eval().running_mean.fill_(7)
    frozen = copy.deepcopy(model[1].state_dict())
    batches = [{"x": torch.randn(size, 3) + size} for size in (8, 2, 5)]
    loops.fit(
        model,
        torch.optim.SGD(model[2].parameters(), 0.001),
        batches,
        loss=lambda model, batch: model(batch["x"]).square().mean(),
        validation_loss=lambda model, batch: model(batch["x"] * 2).mean(),
        plan=loops.SWA(2),
        listeners=[],
    )
    doubled = [batch["x"] * 2 for batch in batches]
    assert_close(model[0].running_mean, torch.cat(doubled).mean(0))
    assert_close(model[0].running_var, sum(len(x) * x.var(0) for x in doubled) / 15)
    assert_close(model[1].state_dict(), frozen)
    assert [layer.training for layer in model] == [True, False, True]
    assert (model[0].momentum, model[0]._forward_hooks) == (0.3, {})


def test_a_compiled_model_gets_new_statistics_and_resumes_uncompiled(tmp_path):
    def arguments(epochs, compiled, **options):
        made = job(loops.SWA(epochs), model=lambda: network(0), validation=None, **options)
        made["train_loader"] = fixed_images(8, 4)
        if compiled:
            made["model"] = torch.compile(made["model"], backend="eager")
        return made

    compiled, plain = arguments(2, True, snapshots=tmp_path), arguments(2, False)
    loops.fit(**compiled), loops.fit(**plain)
    assert_close(loops.read_weights(tmp_path), plain["model"].state_dict())
    with pytest.warns(loops.Notice) as notices:
        longer = loops.fit(**arguments(3, False, snapshots=tmp_path))
    assert "torch.compile was True and is False" in str(notices[-1].message)
    assert_close(longer.state.model, loops.fit(**arguments(3, False)).state.model)


def test_swa_that_is_stopped_before_its_first_average_keeps_the_current_weights():
    arguments = regression(loops.SWA(4), stop=loops.StopCriteria(max_steps=2))
    result = loops.fit(**arguments)
    assert result.state.averaged_models is None
    assert bits(result.state.model) == bits(arguments["model"].state_dict())


def test_swa_that_would_never_average_is_refused_and_a_single_model_gets_a_warning():
    with pytest.raises(ValueError, match="would never average"):
        loops.SWA(9, schedules.cyclic(0.01, 1, 10))
    with pytest.raises(ValueError, match="would never average"):
        loops.fit(**regression(loops.SWA(steps=2)))
    with pytest.warns(loops.Notice, match="a single model"):
        loops.fit(**regression(loops.SWA(3, schedules.cyclic(0.1, 1, 2))))


def test_swa_starts_with_the_state_that_adagrad_is_made_with():
    def run(plan):
        arguments = regression(plan)
        optimizer = torch.optim.Adagrad(arguments["model"].parameters(), 0.1, 0, 0, 0.5)
        return loops.fit(**arguments | {"optimizer": optimizer}).state

    idle = loops.Simple(1, schedules.constant(0))
    assert bits(run(loops.SimpleThenSWA(idle, loops.SWA(2))).swa.model) == bits(
        run(loops.SWA(2)).model
    )
