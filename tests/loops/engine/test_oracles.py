"""An unbroken run, beside plain PyTorch on the same batches."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import swa_utils
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

import loops
from loops import gradients, schedules
from tests.loops.runs import bits, fixed_images, job, network, on, regression, scripted


def plain_epoch(model, optimizer, batches, after_step=lambda: None):
    model.train()
    total = 0.0
    for inputs, targets in batches:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        after_step()
        total += loss.item() * len(targets)
    return total / sum(len(targets) for _, targets in batches)


def test_simple_training_has_the_bits_and_the_curve_of_a_plain_loop():
    batches, held_out = fixed_images(14, 4), fixed_images(7, 4)
    plan = loops.Simple(3, restore_best=False)
    arguments = job(plan, train_loader=batches, validation=held_out, seed=5)
    model = copy.deepcopy(arguments["model"])
    result = loops.fit(**arguments)

    loops.seed_everything(5)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    inputs, targets = (torch.cat(part) for part in zip(*held_out, strict=True))
    for epoch, point in enumerate(result.learning_curve):
        training = plain_epoch(model, optimizer, batches)
        validation = F.cross_entropy(model.eval()(inputs), targets).item()
        assert point == pytest.approx((epoch, training, validation, validation))
    assert bits(arguments["model"].state_dict()) == bits(model.state_dict())
    assert bits(result.state.optimizer["state"]["5.weight"]) == bits(
        optimizer.state[model[5].weight]
    )
    assert (result.step, result.epochs, result.stop_reason) == (12, 3, "epochs")


def test_simple_then_swa_agrees_with_swa_utils():
    batches = fixed_images(12, 4)
    plan = loops.SimpleThenSWA(
        loops.Simple(3, schedules.decrement(1, 0.5)), loops.SWA(6, schedules.cyclic(0.2, 1, 2))
    )
    arguments = job(plan, model=lambda: network(0), train_loader=batches)
    arguments |= {"validation": batches, "validation_loss": second_epoch_is_best()}
    model = copy.deepcopy(arguments["model"])
    result = loops.fit(**arguments)

    optimizer = torch.optim.AdamW(model.parameters())
    for factor in (1, 0.5):
        optimizer.param_groups[0]["lr"] = 0.05 * factor
        plain_epoch(model, optimizer, batches)
    optimizer, average = torch.optim.AdamW(model.parameters()), swa_utils.AveragedModel(model)
    for epoch in range(6):
        optimizer.param_groups[0]["lr"] = 0.05 * (0.2 if epoch % 2 else 0.5 + 0.5 * 0.2)
        plain_epoch(model, optimizer, batches)
        if epoch % 2:
            average.update_parameters(model)
    swa_utils.update_bn(batches, average)

    assert_close(arguments["model"].state_dict(), average.module.state_dict())
    assert bits(result.state.swa.model) == bits(model.state_dict())
    assert result.state.swa.number_of_averaged_models == 3
    assert result.state.simple.min_validation_loss_model.epoch == 1
    assert [point.epoch for point in result.learning_curve] == list(range(9))


def second_epoch_is_best():
    def loss(model, batch):
        model(batch[0])
        return (model[1].num_batches_tracked - 6.0).abs()

    return loss


def test_the_moving_average_agrees_with_swa_utils_and_can_be_the_best_model():
    batches = fixed_images(12, 4)
    arguments = job(
        loops.Simple(2, ema=0.8, ema_warmup=False), model=lambda: network(0), train_loader=batches
    )
    model = copy.deepcopy(arguments["model"])
    result = loops.fit(**arguments | scripted([4, 3, 2, 1]))

    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8))
    for _ in range(2):
        plain_epoch(model, optimizer, batches, lambda: average.update_parameters(model))
    assert_close(arguments["model"].state_dict(), average.module.state_dict())
    assert bits(result.state.model) == bits(model.state_dict())
    assert [(r.validation_loss, r.ema_validation_loss) for r in result.history] == [(4, 3), (2, 1)]


def test_uneven_batches_and_a_short_last_group_update_as_large_batches_do():
    arguments = regression(loops.Simple(2), sizes=[5, 1, 3, 2, 4], accumulate=3)
    arguments["gradients"] = [gradients.ClipGlobalNorm(0.5)]
    whole = regression(loops.Simple(2), gradients=arguments["gradients"])
    groups = arguments["train_loader"][:3], arguments["train_loader"][3:]
    whole["train_loader"] = [[*map(torch.cat, zip(*group, strict=True))] for group in groups]
    found, expected = loops.fit(**arguments), loops.fit(**whole)
    assert_close(found.state.model, expected.state.model)
    assert (found.step, found.last_loss) == (4, pytest.approx(expected.last_loss))


def test_tokens_weigh_by_output_weight_even_where_a_batch_has_none(either_device):
    inputs = torch.randn(4, 6, 3, generator=torch.Generator().manual_seed(0))
    targets = torch.tensor([[-100] * 6, [0] + [-100] * 5, [1, 0, 1, 1, 0, 0], [1, 1] + [-100] * 4])

    def loss(model, batch):
        value = F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())
        return loops.Output(value, weight=(batch[1] >= 0).sum())

    def trained(batches, accumulate):
        torch.manual_seed(0)
        model = nn.Linear(3, 2).to(either_device)
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        options = {"plan": loops.Simple(2), "accumulate": accumulate, "listeners": []}
        result = loops.fit(model, optimizer, batches, loss=loss, **options)
        return result.state.model, result.last_loss

    parts = list(zip(inputs.split(1), targets.split(1), strict=True))
    assert_close(trained(parts, 4), trained([(inputs, targets)], 1), rtol=1e-5, atol=1e-6)


def test_transforms_see_whole_unscaled_gradients_in_the_order_given():
    seen = []
    arguments = regression(loops.Simple(1), sizes=[3, 1], accumulate=2, precision="float16")
    inputs, targets = map(torch.cat, zip(*arguments["train_loader"], strict=True))
    model = copy.deepcopy(arguments["model"])
    arguments["loss"] = loops.supervised(lambda a, b: F.mse_loss(a.float(), b) / 16)
    arguments["gradients"] = [
        gradients.Multiply({"weight": 2.0}),
        lambda parameters: seen.append(parameters["weight"].grad.clone()),
    ]
    loops.fit(**arguments)
    (F.mse_loss(model(inputs), targets) / 16).backward()
    assert_close(seen, [2 * model.weight.grad], rtol=1e-2, atol=1e-3)


def test_bfloat16_has_the_bits_of_a_plain_autocast_loop():
    arguments = regression(loops.Simple(1), precision="bfloat16")
    plain = regression(None)
    loops.fit(**arguments)
    for inputs, targets in plain["train_loader"]:
        plain["optimizer"].zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.mse_loss(plain["model"](inputs), targets)
        loss.backward()
        plain["optimizer"].step()
    assert bits(arguments["model"].state_dict()) == bits(plain["model"].state_dict())


def test_listeners_hear_nested_pairs_and_see_the_gradients():
    heard, norms = [], []
    arguments = regression(loops.Simple(1), sizes=[2], **scripted([1]))
    see = on(loops.events.StepEnded, lambda _: norms.append(arguments["model"].bias.grad.norm()))
    loops.fit(**{**arguments, "listeners": [lambda e: heard.append(type(e).__name__), see]})
    assert heard == [
        *["RunStarted", "PhaseStarted", "EpochStarted", "StepStarted", "StepEnded"],
        *["ValidationStarted", "ValidationEnded", "EpochEnded", "PhaseEnded", "RunEnded"],
    ]
    assert norms[0] > 0


def test_optimizer_hooks_and_the_profiler_see_every_update():
    calls = []
    with register_optimizer_step_post_hook(lambda *_: calls.append("global")):
        loops.fit(**regression(loops.Simple(1)))
    arguments = regression(loops.Simple(1))
    arguments["optimizer"].register_step_post_hook(lambda *_: calls.append("own"))
    loops.fit(**arguments)
    with torch.autograd.profiler.profile() as profile:
        loops.fit(**regression(loops.Simple(1)))
    assert calls == ["global"] * 3 + ["own"] * 3
    assert [event.name for event in profile.function_events].count("Optimizer.step#SGD.step") == 3
