import pytest
import torch
import torch.nn.functional as F
from torch import nn

import loops
from loops import gradients, metrics, schedules
from tests.loops.runs import bits, interrupt, job, outcome, regression


def gan(**options):
    torch.manual_seed(0)
    model = nn.ModuleDict({"maker": nn.Linear(2, 3), "critic": nn.Linear(3, 1)})
    optimizers = {name: torch.optim.Adam(part.parameters(), 0.1) for name, part in model.items()}

    def step(context, batch):
        fake = model["maker"](torch.randn(4, 2))
        context.backward(F.softplus(-model["critic"](fake)).mean())
        context.update("maker")
        context.backward(critic_loss(model, batch[0], fake))
        context.update("critic")

    plan = loops.Simple(2, schedules.decrement(1, 0.5))
    return regression(plan, model=model, optimizer=optimizers, loss=None, step=step, **options)


def critic_loss(model, real, fake):
    critic = model["critic"]
    return F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(real)).mean()


@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_a_gan_with_two_optimizers_has_the_bits_of_a_plain_loop(precision):
    loops.fit(**(arguments := gan(precision=precision)))
    plain = gan()
    model, optimizers = plain["model"], plain["optimizer"]

    def update(name, loss, rate):
        optimizers[name].param_groups[0]["lr"] = rate
        optimizers[name].zero_grad()
        loss.backward()
        optimizers[name].step()

    for rate in (0.1, 0.05):
        for real, _ in plain["train_loader"]:
            with torch.autocast("cpu", torch.bfloat16, enabled=bool(precision)):
                fake = model["maker"](torch.randn(4, 2))
                loss = F.softplus(-model["critic"](fake)).mean()
            update("maker", loss, rate)
            with torch.autocast("cpu", torch.bfloat16, enabled=bool(precision)):
                loss = critic_loss(model, real, fake)
            update("critic", loss, rate)
    assert bits(arguments["model"].state_dict()) == bits(model.state_dict())


def test_a_gan_in_float16_with_transforms_resumes_exactly(tmp_path):
    transforms = [gradients.Multiply({"maker.*": 0.5}), gradients.ClipGlobalNorm(0.1)]
    options = {"precision": "float16", "gradients": transforms}
    interrupt(gan(snapshots=tmp_path, **options), step=4)
    assert outcome(gan(snapshots=tmp_path, **options)) == outcome(gan(**options))
    assert list(loops.read_state(tmp_path).optimizer) == ["maker", "critic"]


def test_one_backward_pass_can_feed_two_optimizers_as_a_plain_loss_does():
    def run(**options):
        arguments = regression(loops.Simple(2), **options)
        model = arguments["model"]
        parts = {"a": torch.optim.Adam([model.weight]), "b": torch.optim.SGD([model.bias], 0.1)}
        return outcome(arguments | {"optimizer": parts})

    def step(context, batch):
        context.backward(F.mse_loss(context.model(batch[0]), batch[1]))
        context.update("a")
        context.update("b")

    assert run(loss=None, step=step) == run()


def test_a_custom_step_gives_metrics_and_works_with_validation_and_swa():
    loss = loops.supervised(F.cross_entropy)

    def step(context, batch):
        output = loss(context.model, batch)
        context.backward(output)
        context.update()
        return output

    options = {"metrics": {"accuracy": metrics.Accuracy()}, "validation_loss": loss}
    custom = outcome(job("simple_then_swa", loss=None, step=step, **options))
    assert custom == outcome(job("simple_then_swa", **options))


def test_a_bad_loss_in_a_custom_step_makes_no_update():
    def step(context, batch):
        context.backward(context.model(batch[0]).mean() * torch.nan)
        context.update()

    arguments = regression(loops.Simple(1), loss=None, step=step)
    with pytest.raises(loops.Diverged, match="at step 1"):
        loops.fit(**arguments)
    assert loops.fit(**arguments | {"non_finite": "skip"}).step == 3
    assert bits(arguments["model"].state_dict()) == bits(regression(None)["model"].state_dict())
