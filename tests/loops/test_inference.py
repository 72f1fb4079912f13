import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import loops
from loops import gradients, metrics
from tests.loops.runs import bits, fixed_images, job, network, regression

LOSS = loops.supervised(F.cross_entropy)


def test_evaluate_equals_one_large_batch_in_evaluation_mode():
    model, batches = network(), fixed_images(7, 4)
    score = loops.evaluate(model, batches, loss=LOSS, metrics={"accuracy": metrics.Accuracy()})
    assert model.training
    inputs, targets = fixed_images(7, 7)[0]
    logits = model.eval()(inputs)
    assert score.loss == pytest.approx(F.cross_entropy(logits, targets).item())
    assert score.metrics == {"accuracy": (logits.argmax(1) == targets).sum().item() / 7}


def test_evaluate_gives_the_validation_loss_of_the_final_model():
    arguments = job(seed=3)
    result = loops.fit(**arguments)
    score = loops.evaluate(arguments["model"], arguments["validation"], loss=LOSS, seed=3)
    assert score.loss == result.state.min_validation_loss


@pytest.mark.parametrize(
    "shape", [lambda x, y: (x, y), lambda x, y: [x], lambda x, y: x, lambda x, y: {"input": x}]
)
def test_predict_takes_batches_with_or_without_targets(shape):
    model, batches = network(), fixed_images(7, 4)
    found = loops.predict(model, [shape(*batch) for batch in batches])
    assert not found[0].requires_grad
    assert_close(torch.cat(found), model.eval()(fixed_images(7, 7)[0][0]))


def test_single_batch_calls_agree_with_a_run():
    clip = [gradients.ClipNorm(0.1)]
    arguments, own = regression(loops.Simple(1), gradients=clip), regression(None)
    loops.fit(**arguments)
    model, loss = own["model"], own["loss"]
    for batch in own["train_loader"]:
        before = loops.validate_batch(model, batch, loss=loss)
        assert torch.equal(before.predictions, loops.predict_batch(model, batch))
        trained = loops.train_batch(model, own["optimizer"], batch, loss=loss, gradients=clip)
        assert trained.loss == before.loss
    assert bits(model.state_dict()) == bits(arguments["model"].state_dict())
